"""Element types, and the short names that messages and CUDA sources share."""

from typing import Any, TypeAlias, cast

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]
NDArray: TypeAlias = np.ndarray[Any, DType]

BOOL: DType = np.dtype(np.bool_)
I4: DType = np.dtype(ml_dtypes.int4)  # The shipped kernels take two to a byte.
I8: DType = np.dtype(np.int8)
U8: DType = np.dtype(np.uint8)
I32: DType = np.dtype(np.int32)
U32: DType = np.dtype(np.uint32)
I64: DType = np.dtype(np.int64)
U64: DType = np.dtype(np.uint64)
F16: DType = np.dtype(np.float16)
BF16: DType = np.dtype(ml_dtypes.bfloat16)
F32: DType = np.dtype(np.float32)
F64: DType = np.dtype(np.float64)

FLOATS = (F16, BF16, F32, F64)
FP8: tuple[DType, ...] = (np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2))
FP8_NAMES = dict(zip(FP8, ("e4m3", "e5m2"), strict=True))  # as PTX has them
INTEGERS: tuple[DType, ...] = tuple(np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))
NUMBERS = (*FLOATS, *INTEGERS)
NARROW = (*FP8, I8, I4)  # the types of quantised values, which f16 and bf16 hold exactly

POISON = 0xCD  # fills memory that nothing has written

_SHORT_NAMES = {dtype: f"{dtype.kind}{8 * dtype.itemsize}" for dtype in NUMBERS} | {BF16: "bf16", I4: "i4"}
_UNSIGNED = {dtype.itemsize: dtype for dtype in INTEGERS if dtype.kind == "u"}


def short_name(dtype: DType) -> str:
    return _SHORT_NAMES.get(dtype, dtype.name)


def bits_type(dtype: DType) -> DType:
    """The unsigned integer type that holds the bits of `dtype`."""
    return _UNSIGNED[dtype.itemsize]


def poison(array: NDArray, byte: int = POISON) -> None:
    array[...] = np.full(array.itemsize, byte, np.uint8).view(array.dtype)[0]


def struct_of(fields: Any, *values: Any) -> np.void:
    """Makes a C struct to pass to a kernel. `fields` is as for `numpy.dtype`."""
    struct: Any = np.array(values, np.dtype(fields, align=True))
    return cast(np.void, struct[()])


def integer_type(value: int) -> DType:
    """The type that a Python integer is passed as: the first of i32, i64 and u64 that holds it."""
    if -(2**31) <= value < 2**31:
        return I32
    if -(2**63) <= value < 2**64:
        return I64 if value < 2**63 else U64
    raise OverflowError(f"an integer of {value.bit_length()} bits does not fit in 64: the range is -2**63 to 2**64 - 1")
