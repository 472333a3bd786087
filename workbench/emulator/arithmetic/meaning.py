"""A meaning is a scalar function with its types. Here it becomes an operation on arrays."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numba

from workbench.emulator.native import cacheable
from workbench.plan.dtypes import BF16, F16, DType, bits_type, short_name


def held_as(dtype: DType) -> DType:
    """The type in which native code holds `dtype`: numba has no 16-bit floats, so those are bits."""
    return bits_type(dtype) if dtype in (F16, BF16) else dtype


@dataclass(frozen=True, eq=False)
class Meaning:
    operation: str
    function: Callable[..., Any]
    result: DType
    operands: tuple[DType, ...]

    @property
    def name(self) -> str:
        return ".".join([self.operation, *map(short_name, (self.result, *self.operands))])

    @functools.cached_property
    def on_arrays(self) -> Callable[..., Any]:
        """Takes arrays or NumPy scalars of exactly the operand types, and broadcasts them."""
        result, *operands = held = [held_as(dtype) for dtype in (self.result, *self.operands)]
        signature = numba.from_dtype(result)(*map(numba.from_dtype, operands))
        ufunc: Callable[..., Any] = numba.vectorize([signature], cache=True)(cacheable(self.function, self.name)).ufunc
        if held == [self.result, *self.operands]:
            return ufunc
        if len(operands) == 1 and result == self.result:  # widening follows nearly every 16-bit load
            return lambda array: ufunc(array.view(operands[0]))
        return lambda *arrays: ufunc(*[a.view(t) for a, t in zip(arrays, operands, strict=True)]).view(self.result)
