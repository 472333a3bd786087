"""The arithmetic of accumulators, which are f32, f64 or unsigned; the twin of gpu/kernels/sums.cuh."""

import numpy as np

from workbench.core.dtypes import F32, F64, FLOATS, DType
from workbench.emulator.lanes import Value, fma, select

_NAN = np.uint32(0x7FFFFFFF).view(F32)


def multiply_add(a: Value, b: Value, c: Value) -> Value:
    return fma(a, b, c) if c.dtype in FLOATS else a * b + c


def rounded(total: Value, out: DType) -> Value:
    """Rounds a sum to the output's type, once.

    An f64 NaN's payload depends on the assembler, so it becomes the canonical NaN when it is narrowed.
    """
    if total.dtype == F64 != out:
        return select(total == total, total.astype(out), Value(_NAN).astype(out))
    return total.astype(out)
