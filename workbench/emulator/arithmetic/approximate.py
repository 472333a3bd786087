"""The `.approx` instructions, which a GPU computes in its special-function unit (SFU).

The SFU picks three coefficients from a table by the argument's high bits, and evaluates a quadratic in integers. The
form is Oberman and Siu's interpolator, with the squarer and segments that the envytools project found on older GPUs.
The coefficients were fitted to recordings of an H100, and hold for all 2**32 inputs.
"""

import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy import float32 as f32
from numpy import uint32 as u32

from workbench.core.dtypes import F16, F32, F64, DType
from workbench.emulator.arithmetic.floats import Modifiers, float_meaning
from workbench.emulator.arithmetic.formats import canonical, format_of, inherit_nan, rounding, widening
from workbench.emulator.arithmetic.meaning import Meaning, meaning
from workbench.emulator.intrinsics import fused_multiply_add, reinterpret
from workbench.emulator.native import i64, inline

with np.load(Path(__file__).with_name("approximate_tables.npz")) as _tables:
    _RCP, _RSQRT, _SQRT, _EX2, _LG2, _SIN, _TANH = (
        _tables[name].ravel() for name in ("rcp", "rsqrt", "sqrt", "ex2", "lg2", "sin", "tanh")
    )
_TANH_ROW_BITS = np.array([0, 0, 0, 1, 1, 2, 2, 2, 3, 4, 3])  # for each exponent from -8 to 2
_TANH_FIRST_ROW = np.cumsum([0, *2**_TANH_ROW_BITS])

_FRACTION = 2**23 - 1
_TINY = f32(2.0**-126)
_INFINITY, _NAN = f32(np.inf), f32(np.nan)


@inline
def _quadratic(table: Any, row: Any, t: Any, t_for_square: Any) -> Any:
    # The squarer drops its 18 low columns. That leaves all of high², none of low², and part of the cross terms.
    high, low, cross = t_for_square >> 9 & 255, t_for_square & 511, 0
    for bit in range(1, 8):
        cross += low >> 9 - bit & -(high >> bit & 1)
    return table[3 * row] + table[3 * row + 1] * t + table[3 * row + 2] * ((high * high >> 1) + cross)


@inline
def _interpolate(table: Any, u: Any) -> Any:
    return _quadratic(table, u >> 17, u & 0x1FFFF, u & 0x1FFFF)


@inline
def _truncated(value: Any, exponent: Any) -> Any:
    """`value * 2**exponent` as an f32, truncated toward zero, and flushed to 0 below the normal range."""
    bits = (reinterpret(np.float64(value), i64) >> 29) + (exponent - 896 << 23)
    return reinterpret(u32(0 if value == 0 or bits <= _FRACTION else min(bits, 0x7F800000)), f32)


@inline
def _parts(x: Any) -> Any:
    """Splits an f32 into its unbiased exponent and the bits of its fraction."""
    bits = i64(reinterpret(x, u32))
    return (bits >> 23 & 255) - 127, bits & _FRACTION


@inline
def _fixed_point(x: Any, bits: Any) -> Any:
    """The low bits of floor(|x| * 2**bits)."""
    e, m = _parts(x)
    shift = e - 23 + bits
    return (m | 2**23) << min(shift, 32) if shift >= 0 else (m | 2**23) >> min(-shift, 32)


@inline
def _rcp(x: Any) -> Any:
    e, m = _parts(x)
    result = _truncated(_quadratic(_RCP, m >> 16, m & 0xFFFF, 2 * (m & 0xFFFF)), -39 - e)
    return x if x != x else math.copysign(_INFINITY if e == -127 else result, x)


@inline
def _rsqrt(x: Any) -> Any:
    e, m = _parts(x)
    u = (e & 1) << 23 | m
    result = f32(0) if e == 128 else _truncated(_interpolate(_RSQRT, u) if u else 2**40, -40 - (e >> 1))
    return math.copysign(_INFINITY, x) if e == -127 else result if x > 0 else _NAN


@inline
def _sqrt(x: Any) -> Any:
    e, m = _parts(x)
    result = x if e == 128 else _truncated(_interpolate(_SQRT, (e & 1) << 23 | m), -40 + (e >> 1))
    return math.copysign(f32(0), x) if e == -127 else result if x > 0 else _NAN


@inline
def _ex2(x: Any) -> Any:
    u = _fixed_point(x, 23)
    if x < 0:
        u = ~u if u & _FRACTION else -u
    result = _truncated(_interpolate(_EX2, u & _FRACTION), (u >> 23) - 38)
    return result if abs(x) < 128 else _INFINITY if x > 0 else f32(0) if x < 0 else x


@inline
def _lg2(x: Any) -> Any:
    e, m = _parts(x)
    value = (_interpolate(_LG2, m) >> 2) + (e << 36)
    result = f32(0) if x == 1 else x if e == 128 else _truncated(value, -36) if value >= 0 else -_truncated(~value, -36)
    return -_INFINITY if e == -127 else result if x > 0 else _NAN


@inline
def _sine(x: Any, quarter_turns: Any) -> Any:
    """sin(|x| + quarter_turns * pi / 2)."""
    e, m = _parts(x)
    turns = f32(0) if e == -127 else _truncated((m | 2**23) * 0xA2F983, e - 49)  # times 1 / (2 pi)
    u = _fixed_point(turns, 25) + (quarter_turns << 23)
    result = _truncated(_interpolate(_SIN, (~u if u & 2**23 else u) & _FRACTION), -37)
    return _NAN if e == 128 else -result if u & 2**24 else result


@inline
def _tanh(x: Any) -> Any:
    e, m = _parts(x)
    segment = min(max(e + 8, 0), 10)
    u = (_TANH_FIRST_ROW[segment] << 17) + (m >> 6 - _TANH_ROW_BITS[segment])
    result = f32(1) if e > 2 else _truncated(_interpolate(_TANH, u), min(e + 1, 0) - 39)
    return x if e < -8 or x != x else math.copysign(result, x)


_SFU: dict[str, Callable[[Any], Any]] = {
    "rcp": _rcp,
    "rsqrt": _rsqrt,
    "sqrt": _sqrt,
    "ex2": _ex2,
    "lg2": _lg2,
    "sin": inline(lambda x: -_sine(x, 0) if np.signbit(x) else _sine(x, 0)),
    "cos": inline(lambda x: _sine(x, 1)),
    "tanh": _tanh,
}


@inline
def _divisor_scale(x: Any, up: bool, down: bool) -> Any:
    return f32(2.0**24) if up and abs(x) < _TINY else f32(0.25) if down and abs(x) > f32(2.0**126) else f32(1)


@inline
def _rcp_with_subnormals(x: Any) -> Any:
    scale = _divisor_scale(x, True, True)
    return scale * _rcp(x * scale)


@inline
def _ex2_with_subnormals(x: Any) -> Any:
    result = _ex2(x * f32(0.5) if x < -126 else x)
    return result * result if x < -126 else result


def _scaled_if_tiny(unit: Callable[[Any], Any], factor: float, addend: float) -> Callable[[Any], Any]:
    @inline
    def scaled(x: Any) -> Any:
        result = unit(x * f32(2.0**24) if abs(x) < _TINY else x)
        return result * f32(factor) + f32(addend) if abs(x) < _TINY else result

    return scaled


# The SFU reads subnormals as zero. Without .ftz, the assembler scales the argument up and the result back.
_WITH_SUBNORMALS = _SFU | {
    "rcp": _rcp_with_subnormals,
    "ex2": _ex2_with_subnormals,
    "rsqrt": _scaled_if_tiny(_rsqrt, 2.0**12, -0.0),
    "sqrt": _scaled_if_tiny(_sqrt, 2.0**-12, -0.0),
    "lg2": _scaled_if_tiny(_lg2, 1, -24),
}


@functools.cache
def approximation(operation: str, dtype: DType, *, ftz: bool) -> Meaning:
    name = f"{operation}.approx.{ftz}"
    if dtype == F64 and not ftz:
        return meaning(name, _refined_rsqrt(), F64)
    if dtype == F64:
        return meaning(name, _on_high_word(_SFU[operation], root=operation == "rsqrt"), F64)
    if dtype == F32:
        function = (_SFU if ftz else _WITH_SUBNORMALS)[operation]
        return meaning(name, lambda a: canonical(function(a)), F32)
    unit, widen, narrow = _SFU[operation], widening(format_of(dtype)), rounding(format_of(dtype), "rz")
    overflow = f32(65536) if dtype == F16 else _INFINITY

    def on_16_bits(a: Any) -> Any:
        result = unit(widen(a))
        return narrow(_INFINITY if result >= overflow else result)

    return meaning(name, on_16_bits, dtype)


def _on_high_word(unit: Callable[[Any], Any], *, root: bool) -> Callable[[Any], Any]:
    """An f64 approximation, which reads and writes the high 32 bits alone, and runs them through the f32 SFU."""

    def approximate(a: Any) -> Any:
        high = reinterpret(a, i64) >> 32
        sign, e, m = high & 2**31, (high >> 20 & 2047) - 1023, high & 0xFFFFF
        taken_out = e & ~1 if root else e
        reduced = reinterpret(u32(127 + e - taken_out << 23 | m << 3), f32)
        result = (i64(reinterpret(unit(reduced), u32)) >> 3) + (896 - (taken_out >> 1 if root else taken_out) << 20)
        result = sign | (0x7FF00000 if e == -1023 else 0 if e == 1024 or result < 2**20 else result)
        invalid = (e == 1024 and m != 0) or (root and sign != 0 and e != -1023)
        return reinterpret((0x7FFFFFFF if invalid else result) << 32, np.float64)

    return approximate


def _refined_rsqrt() -> Callable[[Any], Any]:
    """`rsqrt.approx.f64` without .ftz, for which the assembler refines the SFU's estimate by a third-order step."""
    estimate = inline(_on_high_word(_rsqrt, root=True))

    def refined(a: Any) -> Any:
        tiny = a < 2.0**-1022
        x = a * 2.0**54 if tiny else a
        y = estimate(x)
        error = fused_multiply_add(x, -(y * y), 1.0)
        result = fused_multiply_add(fused_multiply_add(error, 0.375, 0.5), y * error, y) * (2.0**27 if tiny else 1.0)
        return result if 0 < a < np.inf else y if a >= 0 else inherit_nan(np.nan, a, a, a)

    return refined


@functools.cache
def approximate_division(*, full: bool, ftz: bool) -> Meaning:
    multiply = float_meaning("mul", F32, Modifiers(ftz=ftz)).function

    def divide(a: Any, b: Any) -> Any:
        scale = _divisor_scale(b, not ftz, full)
        return multiply(multiply(a, scale), _rcp(b * scale))

    return meaning(f"div.approx.{full}.{ftz}", divide, F32)
