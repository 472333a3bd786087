"""Floating-point formats: exact widening, rounding, and the NaNs that the GPU makes."""

import functools
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
from numpy import float32 as f32
from numpy import float64 as f64
from numpy import int64 as i64
from numpy import uint16 as u16
from numpy import uint32 as u32

from workbench.emulator.native import inline, reinterpret
from workbench.plan.dtypes import BF16, F16, F32, DType

_F64_MAGNITUDE = 2**63 - 1
_F64_INFINITY = 0x7FF << 52
_F64_QUIET = 1 << 51
_F64_INVALID = -(1 << 51)  # 0xFFF8000000000000


@inline
def canonical(x: Any) -> Any:
    """Every f32 NaN that arithmetic makes has the same bits."""
    return x if x == x else reinterpret(u32(0x7FFFFFFF), f32)


@inline
def inherit_nan(result: Any, first: Any, second: Any, third: Any) -> Any:
    """An f64 NaN result is the first NaN among these operands, made quiet."""
    if result == result:
        return result
    source = first if first != first else second if second != second else third
    return reinterpret(reinterpret(source, i64) | _F64_QUIET if source != source else i64(_F64_INVALID), f64)


@inline
def made_odd(rounded: Any, error: Any) -> Any:
    """`rounded + error` rounded to odd in f64: rounding that to a narrower format is then the same as rounding once."""
    bits = reinterpret(rounded, i64)
    if abs(error) > 0 and bits & 1 == 0:
        bits += 1 if (error > 0) == (rounded > 0) else -1
    return reinterpret(bits, f64)


@inline
def sum_to_odd(a: Any, b: Any) -> Any:
    total = a + b
    b_part = total - a
    return made_odd(total, (a - (total - b_part)) + (b - b_part))


@inline
def unchanged(x: Any) -> Any:
    return x


@inline
def _bf16_to_f32(bits: Any) -> Any:
    return reinterpret(u32(u32(bits) << 16), f32)


@inline
def _f16_to_f32(bits: Any) -> Any:
    magnitude = u32(bits & 0x7FFF)
    if magnitude < 0x400:
        wide = reinterpret(f32(magnitude) * f32(2.0**-24), u32)
    else:
        wide = u32((magnitude << 13) + ((224 if magnitude >= 0x7C00 else 112) << 23))
    return reinterpret(u32(wide | u32(bits & 0x8000) << 16), f32)


def widening(dtype: DType) -> Callable[[Any], Any]:
    """From how a float is held to an f32 or f64 of the same value. A NaN keeps its payload."""
    return _f16_to_f32 if dtype == F16 else _bf16_to_f32 if dtype == BF16 else unchanged


@functools.cache
def rounding(dtype: DType, *, keep_payload: bool = False) -> Callable[[Any], Any]:
    """From an f32 or f64 to the nearest f16, bf16 or f32, ties to even."""
    if dtype == F32:
        return inline(lambda x: f32(x) if keep_payload else canonical(f32(x)))
    info = ml_dtypes.finfo(dtype)
    fraction, lowest = int(info.nmant), int(info.minexp) + 1023
    infinity = 0x7FFF >> fraction << fraction

    @inline
    def narrow(x: Any) -> Any:
        bits = reinterpret(np.float64(x), i64)
        sign, magnitude = bits >> 48 & 0x8000, bits & _F64_MAGNITUDE
        if magnitude > _F64_INFINITY:
            return u16(sign | (magnitude | _F64_QUIET) >> 52 - fraction & 0x7FFF if keep_payload else 0x7FFF)
        exponent = magnitude >> 52
        significand = magnitude & 2**52 - 1 | 2**52
        dropped = min(52 - fraction + max(lowest - exponent, 0), 62)
        kept = significand + (1 << dropped - 1) - 1 + (significand >> dropped & 1) >> dropped
        return u16(sign | min((max(exponent - lowest, 0) << fraction) + kept, infinity))

    return narrow
