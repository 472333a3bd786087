"""The shipped operations: describe the arrays, plan, run."""

import numbers
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.arrays import Array, as_array, as_scalar, common_device
from workbench.backends import Backend
from workbench.calls import Replay, Replays, run_call
from workbench.gpu.runtime import get_gpu
from workbench.plan.dtypes import F32, INTEGERS, U64
from workbench.plan.gemv import GEMV_TYPES, GemvAlgorithm, GemvBlueprint
from workbench.plan.launch import Launch
from workbench.plan.layouts import Layout, Scalar
from workbench.plan.powi import PowiBlueprint
from workbench.plan.problem import Blueprint, schedule_call
from workbench.plan.targets import H100, Target, as_target
from workbench.transfers import adopted

_replays = Replays()


class Plan:
    """An operation with its choices made. It gives the same bits on every backend, however its arrays are strided."""

    def __init__(self, blueprint: Blueprint, inputs: Sequence[Layout], target: Target) -> None:
        self.blueprint = blueprint
        self.inputs = tuple(inputs)
        self.target = target
        self.result = blueprint.result(*inputs)
        self.schedule = schedule_call(blueprint, target, (*inputs, self.result), overlap=False)
        self._replays = Replays()

    @property
    def launches(self) -> list[Launch]:
        """What a GPU runs for the arrays that were planned for, and a new output."""
        return self.schedule.launches

    def __call__(self, a: Any, b: Any, out: Any = None, backend: Backend | None = None, check: bool = False) -> Any:
        latest = self._replays.latest
        if (
            latest
            and backend in (None, "gpu")
            and latest[0](a, b, out)
            and (result := latest[1](a, b, out)) is not None
        ):
            return result
        return self._replays.call(backend, a, b, out, self._call_in_full, backend, check)

    def _call_in_full(
        self, a: Any, b: Any, out: Any, backend: Backend | None, check: bool
    ) -> tuple[Any, Replay | None]:
        inputs = _powi_inputs(a, b) if isinstance(self.blueprint, PowiBlueprint) else _gemv_inputs(a, b)
        for name, planned, array in zip(self.blueprint.inputs, self.inputs, inputs, strict=True):
            given = array.layout
            if isinstance(planned, Scalar) and isinstance(given, Scalar):
                continue
            if given.dtype != planned.dtype or given.shape != planned.shape:
                error = ValueError if given.dtype == planned.dtype else TypeError
                raise error(f"{name} is {given}, but the plan was made for {planned}. Make a plan for these arrays.")
        return _run(self.blueprint, self.target, (a, b), inputs, out, backend, check)

    def __reduce__(self) -> tuple[Any, ...]:
        return Plan, (self.blueprint, self.inputs, self.target)  # replays belong to one process

    def __repr__(self) -> str:
        operands = ", ".join(
            f"{name}: {layout}" for name, layout in zip(self.blueprint.inputs, self.inputs, strict=True)
        )
        lines = [f"{self.blueprint.operation}({operands}) -> {self.result}, on {self.target.name}", f"{self.blueprint}"]
        lines += [f"scratch: {layout}" for layout in self.schedule.scratch]
        lines += [f"launch {number}: {launch}" for number, launch in enumerate(self.launches, 1)]
        return "\n  ".join(lines)


def gemv_ordered(
    x: Any,
    w: Any,
    *,
    width: int | None = None,
    warps: int | None = None,
    algorithm: GemvAlgorithm | None = None,
    out: Any = None,
    backend: Backend | None = None,
    check: bool = False,
) -> Any:
    """`x @ w` in a fixed order, for f16, bf16 or f32; shapes as in `numpy.matmul`, so `w` is (K, N).

    Each output is `width` chains of f32 fma, where chain c takes k = c, c + width, ...; they add up from c = 0.
    Nothing else affects its bits: not the other rows, the strides, `warps`, `algorithm` or the backend.

    width: 1, 2, 4, 8, 16 or 32. The default is the largest of 8, 4, 2 and 1 that divides K, and 1 for f32.
    warps: 4, 8 or 16 runs the plain kernel, a lane per chain, with that many warps in a block.
    algorithm: "staged" (tuned; the default), "warp" (the plain kernel) or "naive" (a thread per output).
    check: run the sanitizer, on a CPU backend.
    """
    options = (width, warps, algorithm, backend)
    return _replays.call(options, x, w, out, _gemv_in_full, options, check)


def powi(
    x: Any,
    exponent: Any,
    *,
    precise: bool = True,
    out: Any = None,
    backend: Backend | None = None,
    check: bool = False,
) -> Any:
    """`x ** exponent` for an f16, bf16, f32 or f64 base and integer exponents of up to 64 bits, broadcast together.

    precise: within 1 ULP for every exponent. False multiplies in f32 (f64 for f64), so errors grow with the exponent.
    out: may be `x` itself.
    check: run the sanitizer, on a CPU backend.
    """
    return _replays.call(("powi", precise, backend), x, exponent, out, _powi_in_full, precise, backend, check)


def plan_gemv(
    x: Any,
    w: Any,
    *,
    width: int | None = None,
    warps: int | None = None,
    algorithm: GemvAlgorithm | None = None,
    blueprint: GemvBlueprint | None = None,
    target: Target | str | None = None,
) -> Plan:
    """The plan of `gemv_ordered`. The default target is the arrays' GPU, or an H100 for host arrays."""
    if not isinstance(blueprint, GemvBlueprint | None):
        raise TypeError(f"blueprint is a {type(blueprint).__name__}. Pass a wb.GemvBlueprint, such as plan.blueprint.")
    if blueprint is not None and (width, warps, algorithm) != (None, None, None):
        raise TypeError("a blueprint already says which width, warps and algorithm to use. Pass one or the other.")
    inputs = _gemv_inputs(x, w)
    return _plan(
        blueprint or GemvBlueprint.choose(inputs[0].layout, inputs[1].layout, width, warps, algorithm), inputs, target
    )


def plan_powi(x: Any, exponent: Any, *, precise: bool = True, target: Target | str | None = None) -> Plan:
    """The plan of `powi`. One made for a scalar exponent takes any other scalar."""
    return _plan(PowiBlueprint(bool(precise)), _powi_inputs(x, exponent), target)


def _plan(blueprint: Blueprint, inputs: Sequence[Array], target: Target | str | None) -> Plan:
    device = common_device(inputs, blueprint.inputs)
    default = H100 if device is None else get_gpu(device).target
    return Plan(blueprint, [array.layout for array in inputs], as_target(target or default))


def _gemv_in_full(x: Any, w: Any, out: Any, options: tuple[Any, ...], check: bool) -> tuple[Any, Replay | None]:
    width, warps, algorithm, backend = options
    inputs = _gemv_inputs(x, w)
    blueprint = GemvBlueprint.choose(inputs[0].layout, inputs[1].layout, width, warps, algorithm)
    return _run(blueprint, H100, (x, w), inputs, out, backend, check)


def _powi_in_full(
    x: Any, exponent: Any, out: Any, precise: bool, backend: Backend | None, check: bool
) -> tuple[Any, Replay | None]:
    return _run(PowiBlueprint(bool(precise)), H100, (x, exponent), _powi_inputs(x, exponent), out, backend, check)


def _run(
    blueprint: Blueprint,
    target: Target,
    given: Sequence[Any],
    inputs: Sequence[Array],
    out: Any,
    backend: Backend | None,
    check: bool,
) -> tuple[Any, Replay | None]:
    result, replay = run_call(blueprint, target, inputs, None if out is None else _as_output(out), backend, check)
    as_given = all(array.owner is original for array, original in zip(inputs, given, strict=True))
    return result if out is None else out, replay if as_given else None


def _as_output(out: Any) -> Array:
    """What NumPy can only copy would take the result and lose it."""
    if not _is_literal(out) and (array := as_array(out, "out")).shares_memory_with_owner:
        return array
    raise TypeError(f"out is a {type(out).__name__}, which cannot be written to. Pass an array, or no out.")


def _is_literal(value: Any) -> bool:
    return isinstance(value, list | tuple | range | numbers.Number | np.generic)


def _gemv_inputs(x: Any, w: Any) -> list[Array]:
    """A nested list has no type of its own: it takes the other operand's, or f32."""
    arrays = [as_array(x, "x"), as_array(w, "w")]
    typed = [array.layout.dtype for array in arrays if not _is_literal(array.owner)]
    dtype = typed[0] if typed and typed[0] in GEMV_TYPES else F32
    for position, array in enumerate(arrays):
        if _is_literal(array.owner) and array.host is not None and np.can_cast(array.host.dtype, np.float64):
            arrays[position] = replace(as_array(array.host.astype(dtype), "a list"), owner=array.owner)
    return _literals_follow_arrays(arrays)


def _powi_inputs(x: Any, exponent: Any) -> list[Array]:
    if isinstance(exponent, numbers.Integral) and not isinstance(exponent, bool):
        return [as_array(x, "x"), as_scalar(int(exponent))]
    return _literals_follow_arrays([as_array(x, "x"), _as_exponents(exponent)])


def _as_exponents(exponent: Any) -> Array:
    """NumPy makes floats or objects of a list that is empty, or that holds integers of over 63 bits."""
    array = as_array(exponent, "exponent")
    if not isinstance(exponent, list | tuple | range) or array.layout.dtype in INTEGERS:
        return array
    items = np.array(exponent, object)
    if not all(type(item) is int for item in items.flat):
        return array
    try:
        return replace(as_array(items.astype(U64), "exponent"), owner=exponent)
    except OverflowError:
        raise OverflowError(f"no 64-bit type holds exponents from {items.min()} to {items.max()}.") from None


def _literals_follow_arrays(arrays: list[Array]) -> list[Array]:
    """Lists and numbers are on no device, so they join the other operand on its own."""
    for position, (array, other) in enumerate(zip(arrays, reversed(arrays), strict=True)):
        if _is_literal(array.owner) and not _is_literal(other.owner):
            arrays[position] = adopted(array, by=other)
    return arrays
