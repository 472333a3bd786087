"""Conversions to or from a floating-point type."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import float64 as f64

from workbench.core.dtypes import BF16, F32, F64, FLOATS, FP8_NAMES, U32, DType, NDArray
from workbench.emulator.arithmetic.floats import PLAIN, Modifiers, clamping, finishing
from workbench.emulator.arithmetic.formats import (
    CPU_ROUNDINGS,
    FORMATS,
    Format,
    canonical,
    format_of,
    sum_to_odd,
    unchanged,
    widening,
)
from workbench.emulator.arithmetic.meaning import Meaning, meaning
from workbench.emulator.intrinsics import pinned, reinterpret, set_rounding
from workbench.emulator.native import inline

TO_WHOLE: dict[str, Callable[[Any], Any]] = {"rn": np.rint, "rz": np.trunc, "rm": np.floor, "rp": np.ceil}


def conversion(to: DType, source: DType) -> Meaning:
    """The conversion that a C++ cast makes on the GPU."""
    if source not in FLOATS:
        return from_integer(to, source, PLAIN)
    if to not in FLOATS:
        return to_integer(to, source, Modifiers("rz"))
    return between_floats(*(None if dtype == F64 else format_of(dtype) for dtype in (to, source)), PLAIN)


def to_fp8(to: DType, values: Any) -> Any:
    """Rounds f32 or f64 values to nearest even, and saturates them, as a C++ cast to CUDA's fp8 types does."""
    source = None if values.dtype == F64 else FORMATS["f32"]
    return between_floats(FORMATS[FP8_NAMES[to]], source, PLAIN, finite=True).on_arrays(values).view(to)


def as_tf32(values: NDArray) -> NDArray:
    """Rounds f32 values to nearest even at 10 bits of fraction, and returns their bits."""
    with np.errstate(all="ignore"):
        rounded: NDArray = between_floats(FORMATS["tf32"], FORMATS["f32"], PLAIN).on_arrays(values.view(F32))
    return rounded.view(U32)


def _reading(source: Format | None, modifiers: Modifiers) -> Callable[[Any], Any]:
    """Returns the function that widens a conversion's source. In `cvt`, .ftz applies to f32 operands alone."""
    return widening(source, flush=modifiers.ftz and source.dtype == F32) if source else unchanged


@functools.cache
def between_floats(to: Format | None, source: Format | None, modifiers: Modifiers, *, finite: bool = False) -> Meaning:
    """`cvt` between two float formats, where None stands for f64.

    A NaN keeps its payload when converted from or to f64, and from bf16 to f32, which is a shift.
    """
    widen = _reading(source, PLAIN if to == FORMATS["f16"] else modifiers)  # for f16 results the GPU ignores .ftz
    finish: Callable[[Any], Any]
    if to is None:
        clamp, tidy = clamping(modifiers), canonical if modifiers.ftz else unchanged  # .ftz is a product with 1
        finish = inline(lambda x: clamp(f64(tidy(x))))
    elif (to, source, modifiers) == (FORMATS["f32"], FORMATS["bf16"], PLAIN):
        finish = unchanged
    else:
        flush = modifiers.ftz and to.dtype == F32
        finish = finishing(to, modifiers._replace(ftz=flush), keep_payload=source is None, finite=finite)
    name = ".".join(["cvt", str(modifiers), str(finite), *(form.name if form else "f64" for form in (to, source))])
    return meaning(name, lambda a: finish(widen(a)), to.dtype if to else F64, source.dtype if source else F64)


@functools.cache
def to_tf32_away(*, finite: bool) -> Meaning:
    """`cvt.rna.tf32.f32`, which rounds ties away from zero.

    It works on the bits, so a NaN with only its low bits set becomes an infinity, and .satfinite lowers NaNs too.
    """

    def convert(a: Any) -> Any:
        bits = np.int64(reinterpret(a, np.uint32))
        rounded = (bits + 0x1000 if abs(a) < np.inf else bits) & ~0x1FFF
        return rounded - 0x2000 if finite and rounded & 0x7FFFFFFF >= 0x7F800000 else rounded

    return meaning(f"cvt.rna.{finite}", convert, U32, F32)


@functools.cache
def to_ue8m0(source: Format, *, upwards: bool, finite: bool) -> Meaning:
    """Rounds a magnitude to a power of two from 2**-127 to 2**127, and gives its exponent plus 127. 255 is the NaN."""
    widen = widening(source)

    def convert(a: Any) -> Any:
        magnitude = np.int64(reinterpret(widen(a), np.uint32)) & 0x7FFFFFFF
        exponent = (magnitude + (0x7FFFFF if upwards and magnitude > 0x400000 else 0)) >> 23
        return 255 if magnitude > 0x7F800000 else min(exponent, 254 if finite else 255)

    return meaning(f"cvt.ue8m0.{upwards}.{finite}", convert, np.dtype(np.uint8), source.dtype)


FROM_UE8M0 = meaning("cvt.ue8m0", lambda a: 0x7FFF if a == 255 else a << 7 if a else 0x40, BF16, np.dtype(np.uint8))


@functools.cache
def to_integer(to: DType, source: DType, modifiers: Modifiers) -> Meaning:
    """`cvt` from a float to an integer, which saturates at the ends of the integer's range."""
    widen = _reading(None if source == F64 else format_of(source), modifiers)
    integer, whole = to.type, TO_WHOLE[modifiers.rounding]
    lowest, highest = integer(np.iinfo(to).min), integer(np.iinfo(to).max)
    top_bit = lowest if to.kind == "i" else integer(highest // 2 + 1)
    for_nan = top_bit if source == F64 or to.itemsize == 8 else integer(0)

    def convert(a: Any) -> Any:
        x = whole(f64(widen(a)))
        return for_nan if x != x else lowest if x <= lowest else highest if x >= highest else integer(x)

    return meaning(f"cvt.{modifiers}", convert, to, source)


@functools.cache
def from_integer(to: DType, source: DType, modifiers: Modifiers) -> Meaning:
    name, low_bits = f"cvt.{modifiers}", source.type(2**32 - 1 if source.itemsize == 8 else 0)
    if to in (F32, F64) and modifiers == PLAIN:
        floating = to.type
        return meaning(name, lambda a: floating(a), to, source)
    if to != F64:
        finish = finishing(format_of(to), modifiers)
        return meaning(name, lambda a: finish(sum_to_odd(f64(a - (a & low_bits)), f64(a & low_bits))), to, source)
    mode, clamp = CPU_ROUNDINGS.index(modifiers.rounding), clamping(modifiers)

    def convert(a: Any) -> Any:
        high, low = pinned(f64(a - (a & low_bits))), pinned(f64(a & low_bits))  # both are exact
        set_rounding(mode)
        total = pinned(pinned(high) + pinned(low))
        set_rounding(1)
        return clamp(total)

    return meaning(name, convert, to, source)
