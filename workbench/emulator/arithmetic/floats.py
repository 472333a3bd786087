"""Floating-point arithmetic: IEEE 754 to nearest even, with subnormals, and the H100's NaNs."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.emulator.arithmetic.formats import inherit_nan, rounding, sum_to_odd, widening
from workbench.emulator.arithmetic.meaning import Meaning
from workbench.emulator.native import fused_multiply_add, inline
from workbench.plan.dtypes import F32, F64, DType


@inline
def _minimum(a: Any, b: Any) -> Any:
    return b if a != a or b < a or (b == a and np.signbit(b)) else a


@inline
def _maximum(a: Any, b: Any) -> Any:
    return b if a != a or b > a or (b == a and np.signbit(a)) else a


# For 16-bit types these run in f32, which has over twice their digits: rounding twice then does no harm.
_UNARY: dict[str, Callable[[Any], Any]] = {
    "neg": inline(lambda a: -a),
    "abs": inline(lambda a: abs(a)),
    "sqrt": inline(lambda a: np.sqrt(a)),
    "floor": inline(lambda a: np.floor(a)),
    "ceil": inline(lambda a: np.ceil(a)),
    "trunc": inline(lambda a: np.trunc(a)),
    "rint": inline(lambda a: np.rint(a)),
}
_BINARY: dict[str, Callable[[Any, Any], Any]] = {
    "add": inline(lambda a, b: a + b),
    "sub": inline(lambda a, b: a - b),
    "mul": inline(lambda a, b: a * b),
    "div": inline(lambda a, b: np.divide(a, b)),
    "min": _minimum,
    "max": _maximum,
}
OPERATIONS = frozenset({*_UNARY, *_BINARY, "fma"})


@functools.cache
def float_meaning(operation: str, dtype: DType) -> Meaning:
    function = _on_f64(operation) if dtype == F64 else _on_narrower(operation, dtype)
    return Meaning(operation, inline(function), dtype, (dtype,) * function.__code__.co_argcount)


def _on_f64(operation: str) -> Callable[..., Any]:
    if operation == "fma":
        return lambda a, b, c: inherit_nan(fused_multiply_add(a, b, c), b, c, a)
    if operation in _UNARY:
        unary = _UNARY[operation]
        return lambda a: inherit_nan(unary(a), a, a, a)
    binary = _BINARY[operation]
    if operation == "div":
        return lambda a, b: inherit_nan(binary(a, b), a, b, b)
    return lambda a, b: inherit_nan(binary(a, b), b, a, a)


def _on_narrower(operation: str, dtype: DType) -> Callable[..., Any]:
    widen, narrow = widening(dtype), rounding(dtype)
    if operation == "fma" and dtype == F32:
        return lambda a, b, c: narrow(fused_multiply_add(a, b, c))
    if operation == "fma":
        return lambda a, b, c: narrow(sum_to_odd(np.float64(widen(a)) * widen(b), np.float64(widen(c))))
    if operation in _UNARY:
        unary = _UNARY[operation]
        return lambda a: narrow(unary(widen(a)))
    binary = _BINARY[operation]
    return lambda a, b: narrow(binary(widen(a), widen(b)))


@inline
def flush_subnormal(x: Any) -> Any:
    """Of an f32."""
    return np.float32(math.copysign(0.0, x)) if abs(x) < 2.0**-126 else x
