"""The constants of the compact matmul kernel."""

from dataclasses import dataclass

from workbench.core.configs.direct import Patch
from workbench.core.configs.matmul import MatmulConfig, Size
from workbench.core.dtypes import short_name


@dataclass(frozen=True)
class SharedImage:
    """A block's share of one operand, copied to shared memory as it lies. Strides and `length` count elements."""

    matrix_stride: int
    row_stride: int
    column_stride: int
    length: int
    aligned: bool  # whether every block's share starts at a multiple of 16 bytes
    swizzled: bool
    start: int  # byte offsets in shared memory, like `stop`
    stop: int


@dataclass(frozen=True)
class CompactConfig(MatmulConfig):
    units: int
    tile: str
    tile_size: Size
    steps_at_once: int  # steps along k that are unrolled
    matrices: int  # per block, like `rows`
    rows: int
    n: int
    k: int
    whole: bool  # whether `rows` covers whole matrices
    lhs: Patch
    rhs: Patch
    bias_access: Patch
    out: Patch
    lhs_span: SharedImage
    rhs_span: SharedImage
    out_span: SharedImage

    def __str__(self) -> str:
        return (
            f"{self.matrices} of {self.rows}x{self.n}x{self.k} for each block, by {self.tile} tiles of "
            f"{'x'.join(map(str, self.tile_size))} in {short_name(self.accumulator)}; {short_name(self.index)} index"
        )
