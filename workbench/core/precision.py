"""The types of a product, from global memory to the accumulators and back."""

import contextlib
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.core.dtypes import BF16, BOOL, F16, F32, F64, FLOATS, INTEGERS, NUMBERS, U32, U64, DType, short_name

_TAKEN = "f16, bf16, f32, f64 or an integer type"


@dataclass(frozen=True)
class Precision:
    lhs: DType  # in global memory, like rhs, bias and out
    rhs: DType
    bias: DType | None
    out: DType
    stage: DType  # of both operands in shared memory
    accumulator: DType  # integers are unsigned, since they wrap

    @staticmethod
    @functools.lru_cache(256)
    def of(lhs: DType, rhs: DType, bias: DType | None = None, out: DType | None = None) -> "Precision":
        for name, dtype in (("a", lhs), ("b", rhs), ("bias", bias)):
            if dtype is not None and dtype not in (*NUMBERS, BOOL):
                raise TypeError(f"{name} is {short_name(dtype)}, but matmul takes {_TAKEN}. Convert it first.")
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

    @property
    def sums_halves(self) -> bool:
        """Two operands of f16, or two of bf16, in f32. Tensor cores take them as they lie in memory."""
        return self.lhs == self.rhs in (F16, BF16) and self.accumulator == F32

    def __str__(self) -> str:
        return f"{short_name(self.lhs)} x {short_name(self.rhs)} in {short_name(self.accumulator)}"


def promoted(first: DType, second: DType) -> DType:
    """As in NumPy. bf16 holds bytes exactly, and meets every other type as f32 does."""
    other = second if first == BF16 else first
    if BF16 not in (first, second):
        return np.promote_types(first, second)
    return BF16 if other == BF16 or other.itemsize == 1 else np.promote_types(F32, other)


def result_type(requested: Any) -> DType:
    """`out_dtype` as NumPy, torch or this package's messages spell it. "i8" is NumPy's, with 64 bits."""
    for dtype in NUMBERS:
        if str(requested) in (f"torch.{dtype.name}", short_name(dtype) if dtype.itemsize > 1 else dtype.name):
            return dtype
    with contextlib.suppress(TypeError):
        if (dtype := np.dtype(requested).newbyteorder("=")) in NUMBERS:
            canonical: DType = np.dtype(dtype.name)
            return canonical
    raise TypeError(f"out_dtype={requested!r} is not supported. Use {_TAKEN}, such as numpy.int32.")
