"""CUDA's types for per-lane arithmetic: promotion, conversion, and which function an operator stands for."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.core.dtypes import BOOL, F16, F32, F64, FLOATS, FP8, I32, INTEGERS, U32, DType, integer_type, short_name
from workbench.emulator.arithmetic import floats, integers
from workbench.emulator.arithmetic.approximate import approximation
from workbench.emulator.arithmetic.conversions import conversion, to_fp8

LANE_TYPES = frozenset({BOOL, *INTEGERS, *FLOATS, *FP8})

_COMPARISONS = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}
_LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert}
_WRAPPING = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
}
# The operation that each NumPy ufunc stands for, when a kernel applies it to a per-lane value.
UFUNCS: dict[np.ufunc, str] = {
    **{ufunc: name for table in (_COMPARISONS, _LOGIC, _WRAPPING) for name, ufunc in table.items()},
    **{ufunc: ufunc.__name__ for ufunc in (np.sqrt, np.floor, np.ceil, np.trunc, np.rint)},
    np.divide: "div",
    np.floor_divide: "floordiv",
    np.remainder: "rem",
    np.left_shift: "shl",
    np.right_shift: "shr",
    np.fmin: "min",
    np.fmax: "max",
}


@functools.cache
def lane_type(dtype: Any) -> DType:
    """Checks that a lane can hold this type, and returns its dtype. Python's int, float and bool stand for C's."""
    found: DType = I32 if dtype is int else F32 if dtype is float else np.dtype(dtype)
    if found not in LANE_TYPES:
        raise TypeError(f"a lane cannot hold {found}. Use bool, an integer type, e4m3, e5m2, f16, bf16, f32 or f64.")
    return found


def literal_type(value: int) -> Any:
    """The type of a Python integer.

    As for a hexadecimal literal in C, one that needs all 32 bits is a u32 beside a u32, and an i64 elsewhere.
    """
    return "u32 or i64" if 2**31 <= value < 2**32 else integer_type(value)


def common_type(*kinds: Any) -> DType:
    """C's usual arithmetic conversions. A kind is a dtype, a `literal_type`, or `float` for a Python float."""
    typed = [kind for kind in kinds if isinstance(kind, np.dtype)]
    if narrow := [dtype for dtype in typed if dtype in FP8]:
        raise TypeError(f"CUDA has no arithmetic on {short_name(narrow[0])}. Convert with .astype(f32).")
    if any(isinstance(kind, str) for kind in kinds):
        typed.append(U32 if U32 in typed else integer_type(2**32))
    floating = {dtype for dtype in typed if dtype in FLOATS}
    if floating or any(kind is float for kind in kinds):
        return floating.pop() if len(floating) == 1 else F64 if F64 in floating else F32
    if all(dtype == BOOL for dtype in typed):
        return BOOL
    return max([I32, *typed], key=lambda dtype: (dtype.itemsize, dtype.kind == "u"))


def convert(data: Any, to: DType) -> Any:
    """Converts an array, a NumPy scalar or a Python number, as a C++ cast would."""
    if not hasattr(data, "dtype"):
        return _convert_number(data, to) if data == data != 0 else convert(_as_numpy(data), to)
    return data if data.dtype == to else _converter(to, data.dtype)(data)


@functools.lru_cache(4096, typed=True)
def _convert_number(number: float, to: DType) -> Any:
    return convert(_as_numpy(number), to)


def _as_numpy(number: float) -> np.generic:
    scalar: np.generic = (F64 if isinstance(number, float) else integer_type(number)).type(number)
    return scalar


@functools.cache
def _converter(to: DType, source: DType) -> Callable[[Any], Any]:
    if source in FP8:  # An f16 holds each fp8 value exactly.
        return lambda data: convert(data.astype(F16), to)
    if to in FP8:
        return lambda data: to_fp8(to, convert(data, data.dtype if data.dtype == F64 else F32))
    if to == BOOL or source == BOOL or (to in INTEGERS and source in INTEGERS):
        return lambda data: data.astype(to)
    return conversion(to, source).on_arrays


@functools.cache
def resolve(operation: str, *kinds: Any) -> Callable[..., Any]:
    """Returns the function that computes an operation on operands of these kinds, with C's conversions."""
    function, dtypes = _typed_operation(operation, kinds)
    if all(isinstance(kind, np.dtype) and kind == dtype for kind, dtype in zip(kinds, dtypes, strict=True)):
        return function
    return lambda *operands: function(*map(convert, operands, dtypes))


def _typed_operation(operation: str, kinds: tuple[Any, ...]) -> tuple[Callable[..., Any], tuple[DType, ...]]:
    dtype = common_type(*kinds)
    if operation in _COMPARISONS:
        compare = _COMPARISONS[operation]
        if dtype in FLOATS and dtype.itemsize == 2:
            return lambda a, b: compare(convert(a, F32), convert(b, F32)), (dtype, dtype)
        return compare, (dtype, dtype)
    if operation in _APPROXIMATE and dtype == F32:
        return approximation(_APPROXIMATE[operation], F32, ftz=False).on_arrays, (F32,)
    if dtype in FLOATS:
        if operation in floats.OPERATIONS:
            meaning = floats.float_meaning(operation, dtype)
            return meaning.on_arrays, meaning.operands
    elif operation in _LOGIC:
        return _LOGIC[operation], (dtype,) * len(kinds)
    else:
        dtype = common_type(I32, *(kinds[:1] if operation in ("shl", "shr") else kinds))
        if operation in _WRAPPING:
            return _WRAPPING[operation], (dtype,) * len(kinds)
        if operation in _INTEGER_MEANINGS:
            meaning = _INTEGER_MEANINGS[operation](operation.replace("floordiv", "div"), dtype)
            return meaning.on_arrays, meaning.operands
    raise TypeError(
        f"CUDA has no {operation} on {short_name(dtype)}. Convert with .astype(), or take bits with .view()."
    )


_APPROXIMATE = {"exp2": "ex2", "rsqrt": "rsqrt"}
_INTEGER_MEANINGS = {
    **dict.fromkeys(("div", "floordiv", "rem"), integers.division),
    **dict.fromkeys(("shl", "shr"), integers.shift),
    **dict.fromkeys(("popc", "clz"), integers.bit_count),
}
