"""A test case of `matmul`, and how its result is judged."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from workbench.core.checks import name_of
from workbench.core.configs.layered import LayeredConfig
from workbench.core.configs.persistent import PersistentConfig
from workbench.core.dtypes import F32, FLOATS, U64, NDArray, short_name
from workbench.core.errors import InvalidConfig, Unavailable
from workbench.core.layouts import Shape
from workbench.core.precision import Precision
from workbench.core.targets import H100, Target
from workbench.ops import api as ops
from workbench.ops.matmul.blueprint import Blueprint
from workbench.ops.matmul.launches import Matmul
from workbench.ops.matmul.schedules import on_tensor_cores
from workbench.ops.matmul.schedules.naive import MAX_CHAINS
from workbench.ops.matmul.sizes import DerivedSizes
from workbench.runtime.backends import Backend
from workbench.testing import oracles, values
from workbench.testing.assertions import assert_same_bits, assert_within_bound
from workbench.testing.cases import Case, Standing, call_watched
from workbench.testing.values import FloatStyle, Random, View


def standing_of(plan: ops.Plan, target: Target) -> Standing:
    """How such a GPU's result is judged: by its bits, by an error bound, or not at all if it cannot run the plan."""
    try:
        ops.Plan(plan.blueprint, plan.inputs, target, plan.bias)
    except (InvalidConfig, Unavailable):
        return "left out"
    types = Matmul(plan.blueprint).problem(*plan.inputs).precision
    inexact = types.stage in FLOATS and on_tensor_cores(DerivedSizes(plan.blueprint, types))
    return "error bound" if inexact and not target.architecture.is_recorded else "same bits"


@dataclass(frozen=True)
class MatmulCase(Case):
    a_type: str
    b_type: str
    a_shape: Shape
    b_shape: Shape
    recipe: Blueprint | str = "auto"  # or an algorithm
    out_type: str | None = None
    bias_type: str | None = None
    bias_shape: Shape = ()
    tf32: bool = False
    multiprocessors: int = H100.multiprocessors
    seed: int = 0
    style: FloatStyle = "ordinary"
    cancelling: bool = True
    a_view: View = View()
    b_view: View = View()
    bias_view: View = View()
    out_view: View | None = None

    @property
    def shapes(self) -> tuple[Shape | None, ...]:
        return self.a_shape, self.b_shape

    def arrays(self) -> tuple[NDArray, ...]:
        """a and b, and the bias if there is one."""
        random = Random(self.seed)

        def drawn(name: str, shape: Shape) -> NDArray:
            if (dtype := np.dtype(name)) not in FLOATS:
                return values.random_bits(random, shape, dtype)
            return values.random_floats(random, shape, dtype, self.style, 2 * self.a_shape[-1] + 1)

        a, b = drawn(self.a_type, self.a_shape), drawn(self.b_type, self.b_shape)
        if self.cancelling and b.dtype in FLOATS:
            values.make_cancelling(random, a, b.mT if b.ndim > 1 else b)
        bias = [self.bias_view.of(drawn(self.bias_type, self.bias_shape))] if self.bias_type else []
        return self.a_view.of(a), self.b_view.of(b), *bias

    def plan(self) -> ops.Plan:
        a, b, *bias = self.arrays()
        algorithm, blueprint = (self.recipe, None) if isinstance(self.recipe, str) else ("auto", self.recipe)
        return ops.plan_matmul(
            a,
            b,
            algorithm=algorithm,
            blueprint=blueprint,
            bias=next(iter(bias), None),
            out_dtype=self.out_type,
            tf32=self.tf32,
            target=replace(H100, multiprocessors=self.multiprocessors),
        )

    def results(self, backend: Backend) -> Iterator[tuple[str, NDArray]]:
        a, b, *_ = self.arrays()
        yield "matmul", call_watched(self.plan(), a, b, self.out_view, backend)

    def standing_on(self, target: Target) -> Standing:
        return standing_of(self.plan(), target)

    def judge_loosely(self, result: NDArray) -> None:
        self.judge(result, roundings_per_k=4)  # other cards' tensor cores truncate to fewer bits

    def judge(self, result: NDArray, roundings_per_k: int = 1) -> None:
        operands = self.arrays()
        precision = Precision.of(operands[0].dtype, operands[1].dtype, None, result.dtype)
        with np.errstate(all="ignore"):
            a, b, *bias = (x.astype(precision.accumulator if result.dtype in FLOATS else U64) for x in operands)
            if result.dtype not in FLOATS:
                exact = np.asarray(sum(bias, a @ b)).astype(result.dtype)
                return assert_same_bits(result, exact, ("the result", "exact arithmetic"))
        least: float | tuple[NDArray, NDArray] = 0.0
        blueprint, k = self.plan().blueprint, a.shape[-1]
        if blueprint.schedule == "split_f16":
            least = oracles.split_f16_least(a, b)
        elif blueprint.schedule != "split_bf16" and on_tensor_cores(DerivedSizes(blueprint, precision)):
            # Tensor cores truncate, by less than one rounding per k.
            least = float(ml_dtypes.finfo(precision.stage).smallest_normal)
            a, b = (oracles.as_tf32(side) if precision.stage == F32 else side for side in (a, b))
        roundings = roundings_per_k * k + MAX_CHAINS + blueprint.slices + blueprint.split_k
        return assert_within_bound(
            result, a, b, roundings, bias=bias[0] if bias else 0.0, accumulator=precision.accumulator, least=least
        )

    @property
    def layers(self) -> dict[str, set[str]]:
        """Which kernel features the case really exercises, for the coverage table of `workbench verify`."""
        plan = self.plan()
        launches, blueprint = plan.launches, plan.blueprint
        used = {
            "recipe": {self.recipe if isinstance(self.recipe, str) else "drawn blueprint"},
            "operands": {short_name(np.dtype(name)) for name in (self.a_type, self.b_type)},
        }
        extras = {
            "bias": self.bias_type,
            "out_dtype": self.out_type,
            "mixed types": self.a_type != self.b_type,
            "packing": any(launch.kernel.startswith("copy.") for launch in launches),
            "split K": blueprint.split_k > 1,
            "interleaved": blueprint.interleaved,
            "transposed": blueprint.transposed,
            "cluster": any(launch.geometry.cluster for launch in launches),
            "empty": not launches,
        }
        if isinstance(config := next((x.constants["C"] for x in launches if "C" in x.constants), None), LayeredConfig):
            inputs = (config.lhs, config.rhs)
            used |= {
                "tile": {name_of(config.tile)},
                "partition buffering": {config.partition_buffering},
                "schedule": {config.schedule},
                "loader": {"async " * side.asynchronous + name_of(side.loader) for side in inputs},
                "layout": {side.stage.layout for side in inputs},
                "tiling order": {name_of(side.stage.order) for side in inputs},
                "swizzle": {str(side.stage.swizzle) for side in inputs},
                "writer": {"plane" if config.out.by_planes else "unit"},
                "cube_count": {config.cube_count},
                "global order": set() if config.cube_count == "from_problem" else {config.global_order.name},
                "global partition": {config.global_partition_order} if max(config.global_partition) > 1 else set(),
                "index": {short_name(config.index)},
            }
            extras |= {
                "ragged m": config.out.check_rows,
                "ragged n": config.out.check_columns,
                "ragged k": config.check_k,
            }
        elif launches:
            used["schedule"] = {blueprint.schedule}
            used |= {"tile": {"wgmma"}, "loader": {"tma"}} if isinstance(config, PersistentConfig) else {}
        return used | {"with": {name for name, present in extras.items() if present}}
