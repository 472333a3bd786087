"""How each operation reads its arguments. Lists and numbers have no type or device of their own."""

import numbers
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.core.dtypes import F32, FLOATS, INTEGERS, NUMBERS, U64, DType
from workbench.ops.gemv import GEMV_TYPES
from workbench.ops.scaled import Scaled, ScalesLayout, flattened
from workbench.runtime.arrays import as_array
from workbench.runtime.arrays.base import Array, as_scalar
from workbench.runtime.transfers import adopted


def as_output(out: Any) -> Array:
    """Refuses a list, and any object that hands over a copy, since the result would be written to the copy and lost."""
    if not _is_literal(out) and not (array := as_array(out, "out")).is_hidden_copy:
        return array
    raise TypeError(f"out is a {type(out).__name__}, which cannot be written to. Pass an array, or no out.")


def _is_literal(value: Any) -> bool:
    return isinstance(value, list | tuple | range | numbers.Number | np.generic)


def gemv_inputs(x: Any, w: Any) -> list[Array]:
    """The GEMV's operands as arrays. A nested list takes the other operand's type, or else f32."""
    arrays = [as_array(x, "x"), as_array(w, "w")]
    typed = [array.layout.dtype for array in arrays if not _is_literal(array.owner)]
    dtype = typed[0] if typed and typed[0] in GEMV_TYPES else F32
    for position, array in enumerate(arrays):
        if _is_literal(array.owner) and array.host is not None and np.can_cast(array.host.dtype, np.float64):
            arrays[position] = _converted(array, dtype)
    return _literals_follow_arrays(arrays)


def matmul_inputs(a: Any, b: Any, bias: Any = None) -> list[Array]:
    """The operands as arrays, and then any scales.

    A nested list takes the other operand's type, if that is a float or an integer that holds it.
    """
    scales = [_scales_of(operand, name) for name, operand in (("a", a), ("b", b)) if isinstance(operand, Scaled)]
    arrays = [*map(as_array, flattened(a, b), "ab")]
    for position, (array, other) in enumerate(zip(arrays, arrays[::-1], strict=True)):
        if (
            isinstance(array.owner, list | tuple | range)
            and not _is_literal(other.owner)
            and _fits(array, other.layout.dtype)
        ):
            arrays[position] = _converted(array, other.layout.dtype)
    return _literals_follow_arrays([*arrays, *([] if bias is None else [as_array(bias, "bias")]), *scales])


def _scales_of(operand: Scaled, name: str) -> Array:
    array = as_array(operand.scales, f"{name}.scales")
    own = array.layout
    return replace(
        array, layout=ScalesLayout(own.shape, own.strides, own.dtype, own.alignment, of=name, form=operand.form)
    )


def _fits(literal: Array, dtype: DType) -> bool:
    values = literal.host
    if values is None or values.dtype.kind not in "biuf" or dtype not in NUMBERS:
        return False
    return dtype in FLOATS or not values.size or (values.dtype.kind != "f" and (values.astype(dtype) == values).all())


def _converted(literal: Array, dtype: DType) -> Array:
    assert literal.host is not None
    return replace(as_array(literal.host.astype(dtype), "a list"), owner=literal.owner)


def powi_inputs(x: Any, exponent: Any) -> list[Array]:
    if isinstance(exponent, numbers.Integral) and not isinstance(exponent, bool):
        return [as_array(x, "x"), as_scalar(int(exponent))]
    return _literals_follow_arrays([as_array(x, "x"), _as_exponents(exponent)])


def _as_exponents(exponent: Any) -> Array:
    """Exponents as integers, also from a list that is empty or needs 64 bits, which NumPy makes floats of."""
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
    """Lists and numbers are on no device, so they join the first operand that is an array."""
    lead = next((array for array in arrays if not _is_literal(array.owner)), None)
    return [adopted(array, by=lead) if lead and _is_literal(array.owner) else array for array in arrays]


# By operation: what turns its arguments into arrays.
INPUTS: dict[str, Callable[..., list[Array]]] = {
    "matmul": matmul_inputs,
    "gemv_ordered": gemv_inputs,
    "powi": powi_inputs,
}
