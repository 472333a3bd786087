"""Test cases of the shipped operations.

A case is a small printable record, which makes its own arrays, runs them on a backend, and judges the result.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import ml_dtypes
import numpy as np

from workbench.core.dtypes import NDArray, poison
from workbench.core.errors import Unavailable
from workbench.core.layouts import Shape, ceil_div
from workbench.core.targets import Target
from workbench.gpu.device import current_gpu
from workbench.ops import api as ops
from workbench.ops.gemv import GemvBlueprint
from workbench.ops.gemv_staging import GemvTiling
from workbench.ops.naive import default_width
from workbench.ops.scaled import flattened
from workbench.runtime.arrays.base import NUMPY
from workbench.runtime.backends import Backend
from workbench.testing import oracles, values
from workbench.testing.assertions import assert_same_bits, assert_within_bound, describe_element, mismatch
from workbench.testing.trials import Trial, available_backends
from workbench.testing.values import ExponentStyle, FloatStyle, Random, View

EXACT_DOTS = 2  # outputs of a case that are recomputed in rationals, which is slow


Standing = Literal["same bits", "error bound", "left out"]


class Case(Protocol):
    @property
    def shapes(self) -> tuple[Shape | None, ...]: ...

    def results(self, backend: Backend) -> Iterator[tuple[str, NDArray]]:
        """The result of each kernel that can compute this case."""

    def judge(self, result: NDArray) -> None:
        """Raises AssertionError unless the oracle accepts the result."""

    def standing_on(self, target: Target) -> Standing:
        """How this GPU's result is judged: by its bits, by an error bound, or not at all."""
        return "same bits"

    def judge_loosely(self, result: NDArray) -> None:
        """Like `judge`, for a GPU whose standing is "error bound"."""
        self.judge(result)


@dataclass(frozen=True)
class GemvCase(Case):
    dtype: str
    x_shape: Shape
    w_shape: Shape
    seed: int = 0
    style: FloatStyle = "ordinary"
    cancelling: bool = True
    width: int | None = None
    warps: int = 4
    tiling: GemvTiling | None = None
    x_view: View = View()
    w_view: View = View()
    out_view: View | None = None

    @property
    def shapes(self) -> tuple[Shape | None, ...]:
        return self.x_shape, self.w_shape

    def arrays(self) -> tuple[NDArray, NDArray]:
        random, dtype, odds = Random(self.seed), np.dtype(self.dtype), 2 * self.x_shape[-1] + 1
        x, w = (values.random_floats(random, shape, dtype, self.style, odds) for shape in (self.x_shape, self.w_shape))
        if self.cancelling:
            values.make_cancelling(random, x, w.mT if w.ndim > 1 else w)
        return self.x_view.of(x), self.w_view.of(w)

    @property
    def chains(self) -> int:
        return self.width or default_width(np.dtype(self.dtype), self.x_shape[-1])

    def results(self, backend: Backend) -> Iterator[tuple[str, NDArray]]:
        x, w = self.arrays()
        plans = {
            "warp": ops.plan_gemv(x, w, width=self.width, warps=self.warps),
            "naive": ops.plan_gemv(x, w, width=self.width, algorithm="naive"),
        }
        # The staged kernel has no spec twin of its own, since its order of arithmetic is the warp kernel's.
        if backend != "spec":
            plans["staged"] = ops.plan_gemv(x, w, blueprint=GemvBlueprint(self.chains, tiling=self.tiling))
        for name, plan in plans.items():
            yield name, call_watched(plan, x, w, self.out_view, backend)

    def judge(self, result: NDArray) -> None:
        x, w = self.arrays()
        assert_within_bound(result, x, w, ceil_div(x.shape[-1], self.chains) + self.chains)
        if w.ndim > 1:  # line up a row of x and a column of w at each output's index
            x, w = x[..., None, :], w.mT[..., None, :, :] if x.ndim > 1 else w.mT
        rows, columns = np.broadcast_arrays(x, w)
        for flat in Random(self.seed).permutation(result.size)[:EXACT_DOTS]:
            index = tuple(map(int, np.unravel_index(flat, result.shape)))
            exact = oracles.ordered_dot(rows[index], columns[index], self.chains)
            if exact is not None and float(result[index]) != exact:
                got = describe_element(result, index)
                what = f"{got} at {list(index)} should be {float(exact)}, by exact arithmetic in order."
                raise mismatch(what, index, result)


@dataclass(frozen=True)
class PowiCase(Case):
    dtype: str
    exponent_type: str
    x_shape: Shape
    exponent_shape: Shape | None  # None for a Python integer
    seed: int = 0
    style: FloatStyle | Literal["hardest"] = "ordinary"
    exponents: ExponentStyle | Literal["least"] = "small"
    precise: bool = True
    x_view: View = View()
    exponent_view: View = View()
    out_view: View | Literal["in place"] | None = None

    @property
    def shapes(self) -> tuple[Shape | None, ...]:
        return self.x_shape, self.exponent_shape

    def arrays(self) -> tuple[NDArray, Any]:
        random, dtype, exponent_type = Random(self.seed), np.dtype(self.dtype), np.dtype(self.exponent_type)
        shape = self.exponent_shape or ()
        exponent = values.random_exponents(random, shape, exponent_type, self.exponents)
        if self.style == "hardest":
            x, fitting = values.hardest_powers(random, self.x_shape, dtype, exponent_type)
            exponent = np.resize(fitting, shape)
        else:
            x = values.random_floats(random, self.x_shape, dtype, self.style)
        return self.x_view.of(x), int(exponent) if self.exponent_shape is None else self.exponent_view.of(exponent)

    def results(self, backend: Backend) -> Iterator[tuple[str, NDArray]]:
        x, exponent = self.arrays()
        plan = ops.plan_powi(x, exponent, precise=self.precise)
        out = x if self.out_view == "in place" else self.out_view
        yield "powi", call_watched(plan, x, exponent, out, backend)

    def judge(self, result: NDArray) -> None:
        x, exponent = np.broadcast_arrays(*map(np.asarray, self.arrays()))
        eps = float(ml_dtypes.finfo(x.dtype).eps)
        with np.errstate(invalid="ignore"):
            results, bases = result.astype(float), x.astype(float)
        for index in np.ndindex(result.shape):
            n = int(exponent[index])
            # Without extra precision, the errors of the reciprocal and of the squares each grow up to n times.
            allowed = 1 if self.precise or x.itemsize == 2 else 2 + 2 * math.expm1(min(abs(n) * eps, 99)) / eps
            if not (error := oracles.power_error(results.item(index), bases.item(index), n, x.dtype)) < allowed:
                what = (
                    f"at {list(index)}, {describe_element(x, index)} ** {n} gave {describe_element(result, index)}, "
                    f"which is {error:.3g} ULP from the exact power; {allowed:.3g} are allowed."
                )
                raise mismatch(what, index, result)


def call_watched(plan: ops.Plan, a: Any, b: Any, out: NDArray | View | None, backend: Backend) -> NDArray:
    """Runs the plan, and checks that it changed nothing but the elements of `out`, which a `View` may describe."""
    if isinstance(out, View):
        poison(out := out.of(np.empty(plan.result.shape, plan.result.dtype)))
    elif out is None:  # unpoisoned memory might still hold another backend's correct result
        poison(out := NUMPY.allocator(plan.result, None)())
    arrays = *flattened(a, b), out
    buffers = [array.base for array in arrays if isinstance(array, np.ndarray) and array.base is not None]

    def launch() -> Backend:
        plan(a, b, out=out, backend=backend, check=True)
        return backend

    trial = Trial(plan.operation.operation, launch, lambda on, trace: plan.inspect(a, b, on, False, trace, out=out))
    return trial.outputs([out], buffers)[0]


def check_case(case: Case, backends: Sequence[Backend] | None = None) -> None:
    """Asserts that all kernels give the same bits on these backends, and that the oracle accepts the result.

    The default is every available backend. A GPU that is not Hopper takes part as far as `case.standing_on` says.
    """
    chosen = available_backends() if backends is None else list(backends)
    if "gpu" in chosen and (standing := case.standing_on(target := current_gpu().target)) != "same bits":
        chosen.remove("gpu")
        if standing == "error bound":
            for _, result in case.results("gpu"):
                case.judge_loosely(result)
        elif not chosen:
            raise Unavailable(f"{target.name} cannot run {case}. Add a CPU backend.")
        if not chosen:
            return
    (first, expected), *others = [(f"{name} on {b}", result) for b in chosen for name, result in case.results(b)]
    for name, result in others:
        assert_same_bits(result, expected, (name, first))
    case.judge(expected)
