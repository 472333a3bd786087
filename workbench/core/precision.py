"""The types of a matrix product: of its operands, its stages in shared memory, its accumulators and its result."""

import contextlib
import functools
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from workbench.core.dtypes import (
    BF16,
    BOOL,
    F16,
    F32,
    F64,
    FLOATS,
    INTEGERS,
    NARROW,
    NUMBERS,
    U32,
    U64,
    DType,
    short_name,
)

_TAKEN = "f16, bf16, f32, f64 or an integer type"
# The (operand, accumulator) pairs that the shipped kernels give to tensor cores. An f32 operand is rounded to tf32.
TENSOR_CORE_TYPES = {(F16, F32), (BF16, F32), (F32, F32), (F64, F64), (np.dtype("i1"), U32), (np.dtype("u1"), U32)}


@dataclass(frozen=True)
class Precision:
    lhs: DType  # lhs, rhs, bias and out are the types in global memory
    rhs: DType
    bias: DType | None
    out: DType
    stage: DType  # the type that both operands are converted to
    accumulator: DType  # unsigned for integers, so that sums wrap

    @staticmethod
    @functools.lru_cache(256)
    def of(lhs: DType, rhs: DType, bias: DType | None = None, out: DType | None = None) -> "Precision":
        for name, dtype in (("a", lhs), ("b", rhs), ("bias", bias)):
            if dtype is not None and dtype not in (*NUMBERS, BOOL):
                raise TypeError(
                    f"{name} is {short_name(dtype)}, but matmul takes {_TAKEN}, and operands in e4m3 or e5m2. "
                    "Convert it first."
                )
        if (stage := promoted(lhs, rhs)) == BOOL:
            raise TypeError(f"a and b are both bool, but matmul adds numbers. Convert one of them to {_TAKEN}.")
        out = stage if out is None else out
        if out in INTEGERS and stage in FLOATS:
            raise TypeError(
                f"out_dtype is {short_name(out)}, but the operands multiply as {short_name(stage)}. "
                "Ask for a float type, and round the result yourself."
            )
        if out in INTEGERS and bias is not None and bias in FLOATS:
            raise TypeError(
                f"bias is {short_name(bias)}, but the result is {short_name(out)}. "
                "Convert the bias to an integer type, or pass a float out_dtype."
            )
        if out in FLOATS:
            return Precision(lhs, rhs, bias, out, stage, F64 if F64 in (stage, out) else F32)
        return Precision(lhs, rhs, bias, out, stage, U64 if 8 in (stage.itemsize, out.itemsize) else U32)

    @staticmethod
    def of_quantised(lhs: DType, rhs: DType, bias: DType | None, out: DType | None) -> "Precision":
        """For a product with fp8 or scaled values. They widen to the other operand's float type, or else to f16."""
        wide = [F16 if dtype in NARROW else dtype for dtype in (lhs, rhs)]
        if (lhs in NARROW) != (rhs in NARROW) and (other := rhs if lhs in NARROW else lhs) in FLOATS:
            wide = [other, other]
        return replace(Precision.of(*wide, bias, out), lhs=lhs, rhs=rhs)

    @property
    def widens_to_halves(self) -> bool:
        """Whether the scaled kernels take these types: each is narrow, or the 16-bit float that the other becomes."""
        is_half = self.stage in (F16, BF16) and self.accumulator == F32
        return is_half and all(dtype in (*NARROW, self.stage) for dtype in (self.lhs, self.rhs))

    @property
    def fits_tensor_cores(self) -> bool:
        return (self.stage, self.accumulator) in TENSOR_CORE_TYPES

    @property
    def sums_halves(self) -> bool:
        """Whether both operands have one 16-bit type, which tensor cores take without a conversion."""
        return self.fits_tensor_cores and self.lhs == self.rhs and self.stage.itemsize == 2

    def __str__(self) -> str:
        return f"{short_name(self.lhs)} x {short_name(self.rhs)} in {short_name(self.accumulator)}"


def promoted(first: DType, second: DType) -> DType:
    """The common type, as in NumPy. bf16 stays bf16 beside 8-bit types, and otherwise promotes as f32 does."""
    other = second if first == BF16 else first
    if BF16 not in (first, second):
        return np.promote_types(first, second)
    return BF16 if other == BF16 or other.itemsize == 1 else np.promote_types(F32, other)


def quantised_result(unscaled: Iterable[DType]) -> DType:
    """The default result of a product with fp8 or scaled values: the type of a plain float operand, or else f32."""
    return next((dtype for dtype in unscaled if dtype in FLOATS), F32)


def result_type(requested: Any) -> DType:
    """Reads `out_dtype` as NumPy, torch or this package's messages spell it. "i8" is NumPy's 64-bit type."""
    for dtype in NUMBERS:
        if str(requested) in (f"torch.{dtype.name}", short_name(dtype) if dtype.itemsize > 1 else dtype.name):
            return dtype
    with contextlib.suppress(TypeError):
        if (dtype := np.dtype(requested).newbyteorder("=")) in NUMBERS:
            canonical: DType = np.dtype(dtype.name)
            return canonical
    raise TypeError(f"out_dtype={requested!r} is not supported. Use {_TAKEN}, such as numpy.int32.")
