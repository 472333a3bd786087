"""Sizes and constants that all the matmul kernels share."""

from dataclasses import dataclass
from typing import NamedTuple

from workbench.core.dtypes import DType
from workbench.core.targets import WARP_SIZE

MMA_BYTES = 32  # the depth along k of one tensor-core instruction
LINE_BYTES = 128  # a cache line, one row of the shared-memory banks, and the widest swizzle
WARPGROUP = 4 * WARP_SIZE


class Size(NamedTuple):
    m: int
    n: int
    k: int


@dataclass(frozen=True)
class MatmulConfig:
    """The constants that every matmul kernel takes. Each kernel's own record extends it."""

    index: DType  # the type of offsets into global memory
    element: DType  # the type that both operands are converted to before they multiply
    accumulator: DType
    bias: DType | None
    rank: int  # how many loop axes the kernel's `Axes` argument has
