"""The integer operations in which the GPU differs from NumPy, or which NumPy lacks. All wrap around."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.emulator.arithmetic.meaning import Meaning
from workbench.emulator.native import count_leading_zeros, count_ones, inline
from workbench.plan.dtypes import I32, U32, DType, bits_type


@functools.cache
def division(operation: str, dtype: DType) -> Meaning:
    """ "div" cuts toward zero, and "rem" has the dividend's sign. By zero, both give all ones."""
    integer, unsigned = dtype.type, bits_type(dtype).type

    @inline
    def magnitude(a: Any) -> Any:
        return unsigned(unsigned(0) - unsigned(a)) if a < 0 else unsigned(a)

    @inline
    def signed(a: Any, negative: bool) -> Any:
        return integer(unsigned(0) - a) if negative else integer(a)

    functions: dict[str, Callable[[Any, Any], Any]] = {
        "div": lambda a, b: signed(unsigned(magnitude(a) // magnitude(b)), (a < 0) != (b < 0)) if b else integer(-1),
        "rem": lambda a, b: signed(unsigned(magnitude(a) % magnitude(b)), a < 0) if b else integer(-1),
    }
    return Meaning(operation, inline(functions[operation]), dtype, (dtype, dtype))


@functools.cache
def shift(operation: str, dtype: DType) -> Meaning:
    """ "shl" or "shr". The count is unsigned; from the type's width up, all bits are gone."""
    integer, width = dtype.type, 8 * dtype.itemsize
    functions: dict[str, Callable[[Any, Any], Any]] = {
        "shl": lambda a, count: integer(a << integer(count)) if count < width else integer(0),
        "shr": lambda a, count: integer(a >> integer(count)) if count < width else integer(-1 if a < 0 else 0),
    }
    return Meaning(operation, inline(functions[operation]), dtype, (dtype, U32))


@functools.cache
def bit_count(operation: str, dtype: DType) -> Meaning:
    """ "popc" or "clz"."""
    functions: dict[str, Callable[[Any], Any]] = {
        "popc": lambda a: np.int32(count_ones(a)),
        "clz": lambda a: np.int32(count_leading_zeros(a)),
    }
    return Meaning(operation, inline(functions[operation]), I32, (dtype,))
