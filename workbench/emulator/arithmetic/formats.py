"""Floating-point formats: exact widening, rounding, and the NaNs that the GPU makes."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy import float32 as f32
from numpy import float64 as f64
from numpy import uint32 as u32

from workbench.core.dtypes import BF16, F16, F32, U32, DType, short_name
from workbench.emulator.intrinsics import reinterpret
from workbench.emulator.native import i64, inline

Rounding = Literal["rn", "rz", "rm", "rp"]
ROUNDINGS: tuple[Rounding, ...] = ("rn", "rz", "rm", "rp")
CPU_ROUNDINGS: tuple[Rounding, ...] = ("rz", "rn", "rp", "rm")  # as `set_rounding` numbers them

_F64_MAGNITUDE = 2**63 - 1
_F64_INFINITY = 0x7FF << 52
_F64_QUIET = 1 << 51
_F64_INVALID = -(1 << 51)  # 0xFFF8000000000000


class Format(NamedTuple):
    """A floating-point format of up to 32 bits. Native code holds f32 as a float, and the others as their bits."""

    name: str
    dtype: DType
    exponent_bits: int
    fraction_bits: int
    unused_bits: int = 0  # below the fraction
    has_infinity: bool = True  # if False, the top exponent holds numbers too
    has_nan: bool = True  # Without an infinity, all ones is the NaN.

    @property
    def bias(self) -> int:
        return (1 << self.exponent_bits - 1) - 1

    @property
    def sign(self) -> int:
        return 1 << self.exponent_bits + self.fraction_bits

    @property
    def largest(self) -> int:
        """The bits of the largest finite value."""
        return self.sign - 1 - (1 << self.fraction_bits if self.has_infinity else self.has_nan)


FORMATS = {
    form.name: form
    for form in (
        Format("f32", F32, 8, 23),
        Format("tf32", U32, 8, 10, unused_bits=13),
        Format("f16", F16, 5, 10),
        Format("bf16", BF16, 8, 7),
        Format("e5m2", np.dtype(np.uint8), 5, 2),
        Format("e4m3", np.dtype(np.uint8), 4, 3, has_infinity=False),
        Format("e3m2", np.dtype(np.uint8), 3, 2, has_infinity=False, has_nan=False),
        Format("e2m3", np.dtype(np.uint8), 2, 3, has_infinity=False, has_nan=False),
        Format("e2m1", np.dtype(np.uint8), 2, 1, has_infinity=False, has_nan=False),
    )
}


def format_of(dtype: DType) -> Format:
    return FORMATS[short_name(dtype)]


@inline
def canonical(x: Any) -> Any:
    """Replaces any f32 NaN by 0x7FFFFFFF, the one NaN that the GPU's f32 arithmetic produces."""
    return x if x == x else reinterpret(u32(0x7FFFFFFF), f32)


@inline
def inherit_nan(result: Any, first: Any, second: Any, third: Any) -> Any:
    """If an f64 result is a NaN, gives it the payload of the first NaN among the operands, made quiet."""
    if result == result:
        return result
    source = first if first != first else second if second != second else third
    return reinterpret(reinterpret(source, i64) | _F64_QUIET if source != source else i64(_F64_INVALID), f64)


@inline
def sum_to_odd(a: Any, b: Any) -> Any:
    """`a + b` in f64, rounded to odd, so that a second rounding to a narrower format is still correct."""
    total = a + b
    b_part = total - a
    error = (a - (total - b_part)) + (b - b_part)
    bits = reinterpret(total, i64)
    if abs(error) > 0 and bits & 1 == 0:
        bits += 1 if (error > 0) == (total > 0) else -1
    return reinterpret(bits, f64)


@inline
def unchanged(x: Any) -> Any:
    return x


@functools.cache
def widening(form: Format, *, flush: bool = False) -> Callable[[Any], Any]:
    """Returns a function that converts a value of this format to f32 exactly. A NaN keeps its payload."""
    if flush:
        exact, smallest = widening(form), f32(2.0 ** (1 - form.bias))
        return inline(lambda held: math.copysign(f32(0), exact(held)) if abs(exact(held)) < smallest else exact(held))
    if form.name == "f32":
        return unchanged
    fraction, sign, largest, unused = form.fraction_bits, form.sign, form.largest, form.unused_bits
    if form.exponent_bits == 8:
        return inline(lambda held: reinterpret(u32(held >> unused << 23 - fraction), f32))
    smallest, rebias, to_sign = f32(2.0 ** (1 - form.bias - fraction)), 127 - form.bias << 23, 32 - sign.bit_length()

    @inline
    def widen(held: Any) -> Any:
        magnitude = u32(held >> unused & sign - 1)
        if magnitude < 1 << fraction:
            wide = reinterpret(f32(np.int32(magnitude)) * smallest, u32)
        elif magnitude > largest:
            wide = u32(magnitude << 23 - fraction | 0x7F800000)
        else:
            wide = u32((magnitude << 23 - fraction) + rebias)
        return reinterpret(u32(wide | (held >> unused & sign) << to_sign), f32)

    return widen


@functools.cache
def rounding(
    form: Format, mode: Rounding = "rn", *, keep_payload: bool = False, finite: bool = False
) -> Callable[[Any], Any]:
    """Returns a function that rounds an f32 or f64 to this format.

    With `finite`, it saturates in place of overflowing.
    """
    if form.name == "f32" and mode == "rn" and not finite:
        return inline(lambda x: f32(x) if keep_payload else canonical(f32(x)))
    fraction, lowest, largest, sign_bit = form.fraction_bits, 1024 - form.bias, form.largest, form.sign
    unused, nearest, away_if_positive, away_if_negative = form.unused_bits, mode == "rn", mode == "rp", mode == "rm"
    held: Callable[[Any], Any] = np.dtype(f"u{form.dtype.itemsize}").type
    if form.name == "f32":
        held = inline(lambda bits: reinterpret(u32(bits), f32))

    @inline
    def narrow(x: Any) -> Any:
        bits = reinterpret(f64(x), i64)
        sign, magnitude = sign_bit if bits < 0 else 0, bits & _F64_MAGNITUDE
        exponent = magnitude >> 52
        significand = magnitude & 2**52 - 1 | min(exponent, 1) << 52
        dropped = min(52 - fraction + max(lowest - exponent, 0), 62)
        away = away_if_negative if bits < 0 else away_if_positive
        if nearest:
            significand += (1 << dropped - 1) - 1 + (significand >> dropped & 1)
        elif away:
            significand += (1 << dropped) - 1
        overflows = not finite and (nearest or away or magnitude == _F64_INFINITY)
        result = sign | min((max(exponent - lowest, 0) << fraction) + (significand >> dropped), largest + overflows)
        if magnitude > _F64_INFINITY:
            result = sign | (magnitude | _F64_QUIET) >> 52 - fraction & sign_bit - 1 if keep_payload else sign_bit - 1
        return held(result << unused)

    return narrow
