"""The constants of the persistent matmul kernel."""

import math
from dataclasses import dataclass

from workbench.core.configs.matmul import LINE_BYTES, WARPGROUP, MatmulConfig, Size
from workbench.core.cubes import CubeOrder
from workbench.core.dtypes import DType, short_name
from workbench.core.stages import StageLayout
from workbench.core.targets import MBARRIER_BYTES, WARP_SIZE

ROWS = 64  # the m of a wgmma instruction
PLANE_ROWS = ROWS * WARP_SIZE // WARPGROUP
WRITER_BYTES = 2 * PLANE_ROWS * LINE_BYTES  # a warp's two epilogue buffers in shared memory


@dataclass(frozen=True)
class Boxes:
    """How TMA fills one operand's stages. A line is a row of lhs or a column of rhs."""

    element: DType
    stage: StageLayout
    start: int
    k_major: bool
    lines: int
    sharers: int  # blocks of a cluster that need the same lines; each loads its share and multicasts it
    loaded: int  # lines that are really loaded: TMA fills in zeros slowly, so a small operand gets a small box
    by_registers: bool  # whether warps load it, since wgmma cannot widen a type or read f32 across k

    @property
    def line_bytes(self) -> int:
        """The width of a TMA box, and of its swizzle."""
        return self.stage.swizzle

    @property
    def runs(self) -> int:
        """How many boxes lie side by side in a stage: along k if k_major, and otherwise across it."""
        return math.prod(self.stage.tiles)

    @property
    def loaded_bytes(self) -> int:
        return self.loaded * self.runs * self.line_bytes if self.k_major else self.stage.bytes

    @property
    def box_lines(self) -> int:
        """How many lines one TMA copy loads."""
        return (self.loaded if self.k_major else self.stage.run) // self.sharers


@dataclass(frozen=True)
class PersistentConfig(MatmulConfig):
    out: DType
    consumers: int  # warpgroups that multiply
    across: int  # how many of them stand side by side along n
    partition: int  # wgmma tiles per warpgroup, one below another
    tile_n: int
    stages: int
    lhs: Boxes
    rhs: Boxes
    scratch_start: int
    by_tma: bool  # whether TMA stores the output; otherwise the plane writer does
    adjacent: bool  # whether the output's columns are adjacent in memory
    access: int  # elements per store of the plane writer
    global_order: CubeOrder
    occupancy: int
    parts: int  # of a split K, if the blocks of a cluster add them up, and otherwise 1

    @property
    def units(self) -> int:
        return self.consumers * WARPGROUP + WARP_SIZE

    @property
    def stages_scales(self) -> bool:
        """Whether a stage also holds scales."""
        return False

    @property
    def planes_read_stages(self) -> bool:
        """Whether each warp reads a stage by itself, and so must release it by itself."""
        return self.stages_scales or self.lhs.by_registers

    @property
    def consumer_registers(self) -> int:
        """The registers of a consumer's thread, if the loading warpgroup gives some of its own up, and otherwise 0."""
        return 0

    @property
    def block_tile(self) -> Size:
        return Size(self.lhs.lines, self.rhs.lines, self.rhs.stage.rows)

    @property
    def out_columns(self) -> int:
        return writer_columns(self.out, self.tile_n)

    @property
    def barriers_start(self) -> int:
        return self.scratch_start + self.consumers * WARPGROUP // WARP_SIZE * WRITER_BYTES

    @property
    def inbox_start(self) -> int:
        return self.barriers_start + 2 * MBARRIER_BYTES * self.stages

    @property
    def runs(self) -> int:
        """How many runs of `out_columns` all the warps have together."""
        return self.lhs.lines // PLANE_ROWS * self.rhs.lines // self.out_columns

    def __str__(self) -> str:
        writer = "tma" if self.by_tma else f"{self.access} x {short_name(self.out)}"
        return (
            f"{'x'.join(map(str, self.block_tile))} by wgmma in {self.stages} stages; "
            f"lhs tma{' to registers' * self.lhs.by_registers}, rhs tma, out {writer}; "
            f"{self.global_order.name} order; {short_name(self.index)} index"
        )


def writer_columns(out: DType, tile_n: int) -> int:
    """Output columns per epilogue store."""
    return math.gcd(LINE_BYTES // out.itemsize, tile_n)
