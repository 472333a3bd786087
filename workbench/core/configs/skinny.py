"""The constants of the skinny matmul kernel."""

from dataclasses import dataclass

from workbench.core.configs.matmul import MatmulConfig, Size
from workbench.core.dtypes import DType, short_name
from workbench.core.targets import WARP_SIZE

GROUPS, GROUP = 8, 4  # a warp is 8 groups of 4 lanes; groups take different columns, and their lanes different k


@dataclass(frozen=True)
class SlicedConfig(MatmulConfig):
    """The constants of a kernel whose warps take turns along k, and add up their sums in shared memory."""

    out: DType
    tile: Size  # what one warp multiplies at a time; its k is called a chunk
    down: int  # warps one below another along m
    across: int  # warps side by side along n
    slices: int  # warps that take turns along k
    check_rows: bool
    check_columns: bool
    check_k: bool
    cluster: int  # blocks that add up their parts of K in distributed shared memory; 1 for no cluster
    inbox_start: int  # where in shared memory the other blocks send their sums
    occupancy: int

    @property
    def units(self) -> int:
        return self.down * self.across * self.slices * WARP_SIZE

    @property
    def rows(self) -> int:
        return self.tile.m * self.down

    @property
    def columns(self) -> int:
        return self.tile.n * self.across

    @property
    def pitch(self) -> int:
        return sums_pitch(self.columns)


@dataclass(frozen=True)
class SkinnyConfig(SlicedConfig):
    k_major: bool  # whether rhs is contiguous along k
    lhs_aligned: bool
    rhs_aligned: bool

    def __str__(self) -> str:
        m, n, k = self.tile
        lhs, rhs = ("aligned" if aligned else "shifted" for aligned in (self.lhs_aligned, self.rhs_aligned))
        return (
            f"{m}x{n * self.across} in {self.slices} slices of {k} in {short_name(self.accumulator)}; "
            f"lhs {lhs}, rhs {rhs} along {'k' if self.k_major else 'n'}; {short_name(self.index)} index"
        )


def sums_pitch(columns: int) -> int:
    """The row pitch of a slice's sums in shared memory. The padding avoids bank conflicts."""
    return columns + 1
