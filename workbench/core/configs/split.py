"""The constants of the kernels that multiply f32 on 16-bit tensor cores."""

from dataclasses import dataclass

from workbench.core.configs.matmul import LINE_BYTES
from workbench.core.configs.persistent import PersistentConfig
from workbench.core.dtypes import BF16, F16, DType, short_name

SPLIT_LINES = 64  # the rows of lhs, or columns of rhs, that one block splits


@dataclass(frozen=True)
class Format:
    """How an f32 becomes a sum of 16-bit pieces. It is first multiplied by a power of two, which promotion undoes."""

    piece: DType
    pieces: int
    scales_lines: bool  # whether each stretch of each line has its own scale
    shift: int  # if so, the exponent that its largest element gets; otherwise that of the one scale

    @property
    def stretch(self) -> int:
        """How many steps of k the tensor cores sum from zero. One piece of them fills a stage."""
        return LINE_BYTES // self.piece.itemsize

    @property
    def products(self) -> int:
        """How many pairs of pieces are multiplied. The other pairs are too small to matter."""
        return self.pieces * (self.pieces + 1) // 2


FORMATS = {
    # Times 2**24, even the last bit of a subnormal f32 is a normal bf16, so the pieces add up exactly.
    "split_bf16": Format(BF16, 3, scales_lines=False, shift=24),
    # Below 2**15, nothing rounds up to an f16's infinity.
    "split_f16": Format(F16, 2, scales_lines=True, shift=14),
}


@dataclass(frozen=True)
class SplittingConfig:
    """How one operand is split."""

    format: Format
    index: DType
    rank: int
    vector: int  # elements per load

    def __str__(self) -> str:
        return f"{self.vector} x f32 to {self.format.pieces} pieces of {short_name(self.format.piece)}"


@dataclass(frozen=True)
class SplitConfig(PersistentConfig):
    """The pipeline's constants describe the product of the pieces, which lie one after another along k."""

    format: Format
    original_index: DType  # the type of offsets into the f32 operands and the scales
    original_rank: int

    def __str__(self) -> str:
        return f"{self.format.products} products of {short_name(self.element)} pieces, {super().__str__()}"
