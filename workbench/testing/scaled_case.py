"""A test case of `matmul` with fp8 or `Scaled` operands, and how its result is judged."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from workbench.core.dtypes import F32, FLOATS, FP8, U8, NDArray
from workbench.core.layouts import Shape, ceil_div
from workbench.ops.matmul.launches import Matmul
from workbench.ops.matmul.problem import SCALED_SCHEDULES
from workbench.ops.matmul.schedules.naive import MAX_CHAINS
from workbench.ops.scaled import Scaled
from workbench.testing import oracles, values
from workbench.testing.assertions import assert_within_bound
from workbench.testing.matmul_case import MatmulCase
from workbench.testing.values import Random, View


class Scaling(NamedTuple):
    block: tuple[int, int]
    dtype: str = "float32"
    packed: int | None = None  # the axis along which an "int4" operand has two values to a byte
    is_shared: bool = False  # whether one matrix of scales serves the whole batch
    order: tuple[int, int] = (0, 1)  # of the scales' rows and columns in memory
    step: int = 1  # between scales, along their rows
    offset: int = 0


class _Operand(NamedTuple):
    given: Any
    values: NDArray  # one for each element, in f64
    scales: NDArray | float


@dataclass(frozen=True)
class ScaledCase(MatmulCase):
    """Scales are at least 1 in magnitude, so that a sum overflows no sooner before they apply than after."""

    a_scaling: Scaling | None = None
    b_scaling: Scaling | None = None

    def arrays(self) -> tuple[Any, ...]:
        random = Random(self.seed ^ 1)
        bias = [self.bias_view.of(self._drawn(random, self.bias_type, self.bias_shape))] if self.bias_type else []
        return *(operand.given for operand in self._operands()), *bias

    def _operands(self) -> list[_Operand]:
        random = Random(self.seed)
        return [
            self._operand(random, self.a_type, self.a_shape, self.a_view, self.a_scaling),
            self._operand(random, self.b_type, self.b_shape, self.b_view, self.b_scaling),
        ]

    def _drawn(self, random: Random, name: str, shape: Shape) -> NDArray:
        if (dtype := np.dtype(name)) not in (*FLOATS, *FP8):
            return values.random_bits(random, shape, dtype)
        # A bf16 of any size could underflow before it is scaled, which the error bound leaves out.
        style = "wide" if dtype.name == "bfloat16" and self.style in ("bits", "tiny") else self.style
        return values.random_floats(random, shape, dtype, style, 2 * self.a_shape[-1] + 1)

    def _operand(self, random: Random, name: str, shape: Shape, view: View, scaling: Scaling | None) -> _Operand:
        packed, stored_shape = scaling and scaling.packed, list(shape)
        if packed:
            stored_shape[packed] = ceil_div(shape[packed], 2)
        stored = view.of(self._drawn(random, U8.name if packed else name, tuple(stored_shape)))
        with np.errstate(invalid="ignore"):
            elements = oracles.nibbles(stored, packed, shape[packed]) if packed else stored.astype(float)
        if scaling is None:
            return _Operand(stored, elements, 1.0)
        batch = () if scaling.is_shared else shape[:-2]
        counts = (*batch, *map(ceil_div, shape[-2:], scaling.block))
        drawn = (8 * values.random_floats(random, counts, F32, "ordinary")).astype(scaling.dtype)
        order = (*range(len(batch)), *(len(batch) + axis for axis in scaling.order))
        scales = View(order, (*(1,) * len(batch), 1, scaling.step), offset=scaling.offset).of(drawn)
        rows, columns = (np.arange(extent) // size for extent, size in zip(shape[-2:], scaling.block, strict=True))
        given = Scaled(stored, scales, scaling.block, packed=packed, extent=packed and shape[packed])
        return _Operand(given, elements, scales.astype(float)[..., rows[:, None], columns])

    def judge(self, result: NDArray, roundings_per_k: int = 1) -> None:
        plan, operands, bias = self.plan(), self._operands(), self.arrays()[2:]
        b, k, problem = plan.blueprint, self.a_shape[-1], Matmul(plan.blueprint).problem(*plan.inputs)
        types, sides = problem.precision, (problem.precision.lhs, problem.precision.rhs)
        roundings = roundings_per_k * k + MAX_CHAINS + b.slices + b.split_k
        if b.schedule == "scaled_wgmma" and all(dtype in FP8 for dtype in sides):
            roundings += oracles.fp8_roundings(min(problem.stretch, k))
        else:
            sides = types.stage, types.stage
        # Tensor cores do not normalise subnormals. Only the scaled schedules give them unscaled values.
        lhs, rhs = (
            float(ml_dtypes.finfo(dtype).smallest_normal) * np.abs(x.scales if b.schedule in SCALED_SCHEDULES else 1)
            for dtype, x in zip(sides, operands, strict=True)
        )
        with np.errstate(all="ignore"):
            start = bias[0].astype(types.accumulator) if bias else 0.0
            left, right = (x.values * x.scales for x in operands)
        assert_within_bound(result, left, right, roundings, bias=start, least=(lhs, rhs))

    @property
    def layers(self) -> dict[str, set[str]]:
        used, scalings = super().layers, filter(None, (self.a_scaling, self.b_scaling))
        expands = any("expansion" in launch.kernel for launch in self.plan().launches)
        used["with"] |= {"expansion"} if expands else set()
        return used | {"scales": {scaling.dtype for scaling in scalings}}
