"""The constants of the kernels for quantised operands. A line is a row of lhs or a column of rhs."""

import math
from dataclasses import dataclass

from workbench.core.architectures import HOPPER
from workbench.core.configs.matmul import WARPGROUP
from workbench.core.configs.persistent import PersistentConfig
from workbench.core.configs.skinny import SlicedConfig
from workbench.core.dtypes import I4, U8, DType, short_name
from workbench.core.layouts import VECTOR_BYTES, round_up

STEP = 32  # Every stretch is a multiple of this, which is the depth of an 8-bit tensor-core instruction.
LONGEST_STRETCH = 128
SLOT_BYTES = 4  # of a scale in shared memory, whatever its type, unless it is copied as part of a vector
RUN = 8  # the steps of k that one thread of the expansion takes


def bits_of(dtype: DType) -> int:
    return 4 if dtype == I4 else 8 * dtype.itemsize


def stored_type(dtype: DType) -> DType:
    return U8 if dtype == I4 else dtype


@dataclass(frozen=True)
class ScaleFormat:
    """An operand's scales. A block that spans a whole axis has the extent 0."""

    type: DType | None = None  # None if the operand has no scales
    lines: int = 0
    depth: int = 0

    def __str__(self) -> str:
        if self.type is None:
            return "unscaled"
        return f"{short_name(self.type)} scales of {self.lines or 'all'} lines by {self.depth or 'all'} k"


@dataclass(frozen=True, kw_only=True)
class ScalesConfig(ScaleFormat):
    """How a kernel reads an operand's scales. Those that change along k are staged in shared memory."""

    k_major: bool  # whether they lie closer together along k than across the lines
    vector: int  # how many one copy takes: 16 bytes of them if each line has its own, side by side, and otherwise 1
    stretch: int  # the steps of k that tensor cores sum from zero
    stretches: int  # in a stage
    cube_lines: int
    plane_lines: int
    start: int  # in shared memory

    @property
    def granule(self) -> int:
        """How many lines share one staged scale."""
        return math.gcd(self.lines, self.plane_lines)

    @property
    def entries(self) -> int:
        """The staged scales of one stretch."""
        return self.cube_lines // self.granule

    @property
    def slot_bytes(self) -> int:
        return VECTOR_BYTES // self.vector if self.vector > 1 else SLOT_BYTES

    @property
    def copies(self) -> int:
        """Of one stage."""
        return self.entries // self.vector * self.stretches if self.depth else 0

    @property
    def bytes(self) -> int:
        """Of one stage."""
        return round_up(self.copies * self.vector * self.slot_bytes, VECTOR_BYTES)

    @property
    def is_read_late(self) -> bool:
        """Whether a warp needs several of them as it promotes, and so cannot give up the stage before."""
        return self.depth > 0 and self.granule < self.plane_lines


@dataclass(frozen=True)
class ScaledWgmmaConfig(PersistentConfig):
    lhs_scales: ScalesConfig
    rhs_scales: ScalesConfig
    scales_rank: int

    @property
    def units(self) -> int:
        return (self.consumers + 1) * WARPGROUP

    @property
    def stages_scales(self) -> bool:
        return bool(self.lhs_scales.depth or self.rhs_scales.depth)

    @property
    def consumer_registers(self) -> int:
        return consumer_registers(self.consumers, self.occupancy)

    @property
    def producer_registers(self) -> int:
        return 40 if self.consumers == 2 else 32

    @property
    def widened_at_once(self) -> int:
        """How many instructions' operands are widened together: 4, if 32 registers are left for two such groups."""
        registers = self.consumer_registers or HOPPER.registers // (self.units * self.occupancy)
        return 4 if (self.partition + 1) * self.tile_n // 2 + 64 <= registers else 2

    def __str__(self) -> str:
        return f"{_described(self, self.lhs.element, self.rhs.element)}; {super().__str__()}"


def consumer_registers(consumers: int, occupancy: int) -> int:
    """What `setmaxnreg` gives each of two or three consumers, or 0 where it is not used."""
    return {2: 232, 3: 160}.get(consumers, 0) if occupancy == 1 else 0


@dataclass(frozen=True)
class StagedOperand:
    """One operand's stages, which hold it as it is stored."""

    type: DType
    lines: int
    plane_lines: int
    depth: int
    start: int
    checks: bool  # whether a block's lines may reach past the edge

    @property
    def pitch(self) -> int:
        """The bytes from one line to the next. Padding by one step keeps a warp's reads free of bank conflicts."""
        return (self.depth + STEP) * bits_of(self.type) // 8

    @property
    def bytes(self) -> int:
        return self.lines * self.pitch


@dataclass(frozen=True)
class ScaledMmaConfig(SlicedConfig):
    stages: int
    lhs: StagedOperand
    rhs: StagedOperand
    lhs_scales: ScalesConfig
    rhs_scales: ScalesConfig
    scales_rank: int

    @property
    def depth(self) -> int:
        """The steps of k in a stage."""
        return self.slices * self.tile.k

    @property
    def pairs_apart(self) -> bool:
        """Whether a register holds elements i and i + 4 of a lane's eight, and not neighbours."""
        return I4 in (self.lhs.type, self.rhs.type)

    def __str__(self) -> str:
        return (
            f"{_described(self, self.lhs.type, self.rhs.type)}; {self.rows}x{self.columns} in {self.slices} slices of "
            f"{self.tile.k} by mma in {self.stages} stages; {short_name(self.index)} index"
        )


def _described(config: ScaledWgmmaConfig | ScaledMmaConfig, lhs: DType, rhs: DType) -> str:
    sides = f"lhs {short_name(lhs)}, {config.lhs_scales}; rhs {short_name(rhs)}, {config.rhs_scales}"
    return f"{sides}; stretches of {config.lhs_scales.stretch}"


@dataclass(frozen=True, kw_only=True)
class ExpansionConfig(ScaleFormat):
    """How an operand is copied to a wider type, and multiplied by these scales."""

    source: DType
    out: DType
    packed_lines: int  # 2 along the axis on which 4-bit values share a byte, and otherwise 1
    packed_depth: int
    by_vectors: bool  # whether a thread loads its run at once
    index: DType
    rank: int

    def __str__(self) -> str:
        return f"{short_name(self.source)} to {short_name(self.out)}, {super().__str__()}"
