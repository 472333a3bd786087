"""`Meaning`, which is what an instruction computes: a scalar function with its operand and result types.

The PTX executor inlines the function in its native code, and spec kernels apply it to arrays as a ufunc.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.core.dtypes import BF16, F16, DType, bits_type, short_name
from workbench.emulator.native import inline, ufunc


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
        """The function as a broadcasting ufunc. It takes arrays or NumPy scalars of exactly the operand types."""
        result, *operands = held = [held_as(dtype) for dtype in (self.result, *self.operands)]
        apply = ufunc(self.function, self.name, result, *operands)
        if held == [self.result, *self.operands]:
            return apply
        if len(operands) == 1 and result == self.result:  # widening follows nearly every 16-bit load
            return lambda array: apply(array.view(operands[0]))
        return lambda *arrays: apply(*[a.view(t) for a, t in zip(arrays, operands, strict=True)]).view(self.result)


def meaning(operation: str, function: Callable[..., Any], result: DType, *operands: DType) -> Meaning:
    """Makes a `Meaning`. A single operand type applies to all operands, and with none they have the result's type.

    Compiled code is cached under `operation` and the types, so functions that differ need different names.
    """
    count = function.__code__.co_argcount
    return Meaning(
        operation, inline(function), result, operands if len(operands) > 1 else (operands or (result,)) * count
    )


@functools.cache
def paired(scalar: Meaning) -> Meaning:
    """The packed form of an operation, such as f16x2, which applies it to both halves of each operand."""
    function, count = scalar.function, len(scalar.operands)
    (operand, operand_bits), (result, result_bits) = (
        (held_as(dtype).type, 8 * dtype.itemsize) for dtype in (scalar.operands[0], scalar.result)
    )
    on_three = with_arity(function, count)

    @inline
    def both(a: Any, b: Any, c: Any) -> Any:
        low = on_three(operand(a), operand(b), operand(c), 0)
        high = on_three(operand(a >> operand_bits), operand(b >> operand_bits), operand(c >> operand_bits), 0)
        return result(low) & (1 << result_bits) - 1 | result(high) << result_bits

    functions = (lambda a: both(a, a, a), lambda a, b: both(a, b, b), lambda a, b, c: both(a, b, c))
    result_pair, operand_pair = (np.dtype(f"u{2 * dtype.itemsize}") for dtype in (scalar.result, scalar.operands[0]))
    return meaning(f"{scalar.name}.x2", functions[count - 1], result_pair, operand_pair)


def with_arity(function: Callable[..., Any], count: int) -> Callable[[Any, Any, Any, Any], Any]:
    """Wraps a function of `count` operands as one of four, which ignores the extra ones."""
    forms: tuple[Callable[[Any, Any, Any, Any], Any], ...] = (
        lambda a, b, c, d: function(a),
        lambda a, b, c, d: function(a, b),
        lambda a, b, c, d: function(a, b, c),
        lambda a, b, c, d: function(a, b, c, d),
    )
    return inline(forms[count - 1])
