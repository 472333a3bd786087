"""Conversions to or from a floating-point type, as a C++ cast does them on the GPU."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.emulator.arithmetic.formats import canonical, rounding, sum_to_odd, unchanged, widening
from workbench.emulator.arithmetic.meaning import Meaning
from workbench.emulator.native import inline
from workbench.plan.dtypes import BF16, F32, F64, FLOATS, DType


@functools.cache
def conversion(to: DType, source: DType) -> Meaning:
    build = _from_integer if source not in FLOATS else _between_floats if to in FLOATS else _to_integer
    return Meaning("cvt", inline(build(to, source)), to, (source,))


def _between_floats(to: DType, source: DType) -> Callable[[Any], Any]:
    """A NaN keeps its payload from or to f64, and from bf16 to f32, which is a shift. Otherwise it is canonical."""
    widen = widening(source)
    if to == F64:
        return lambda a: np.float64(widen(a))
    finish: Callable[[Any], Any]
    if to == F32 and source != F64:
        finish = unchanged if source == BF16 else canonical
    else:
        finish = rounding(to, keep_payload=source == F64)
    return lambda a: finish(widen(a))


def _to_integer(to: DType, source: DType) -> Callable[[Any], Any]:
    """Cuts toward zero and saturates."""
    widen, integer = widening(source), to.type
    lowest, highest = integer(np.iinfo(to).min), integer(np.iinfo(to).max)
    top_bit = lowest if to.kind == "i" else integer(highest // 2 + 1)
    for_nan = top_bit if source == F64 or to.itemsize == 8 else integer(0)

    def convert(a: Any) -> Any:
        x = np.float64(widen(a))
        return for_nan if x != x else lowest if x <= lowest else highest if x >= highest else integer(x)

    return convert


def _from_integer(to: DType, source: DType) -> Callable[[Any], Any]:
    if to in (F32, F64):
        floating = to.type
        return lambda a: floating(a)
    narrow = rounding(to)
    if source.itemsize < 8:
        return lambda a: narrow(np.float64(a))
    low_bits = source.type(2**32 - 1)
    return lambda a: narrow(sum_to_odd(np.float64(a & ~low_bits), np.float64(a & low_bits)))
