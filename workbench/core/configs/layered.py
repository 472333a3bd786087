"""The constants of the layered matmul kernel."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from workbench.core.checks import name_of
from workbench.core.configs.matmul import MatmulConfig, Size
from workbench.core.cubes import CubeOrder
from workbench.core.dtypes import DType, short_name
from workbench.core.layouts import ceil_div
from workbench.core.stages import LOADERS, Loader, StageLayout
from workbench.core.targets import WARP_SIZE


class TileCounts(NamedTuple):
    """How many output tiles one thread block computes along each axis."""

    m: int
    n: int
    batches: int


class TileStep(NamedTuple):
    """The distance in rows and columns from one tile's corner to the next."""

    m: int
    n: int


@dataclass(frozen=True)
class Side:
    """A blueprint's choices for one operand, lhs or rhs."""

    name: Literal["lhs", "rhs"]
    dtype: DType  # in global memory
    loader: str | Loader
    asynchronous: bool  # cp.async
    vector: int  # elements per slot
    stage: StageLayout

    @property
    def slots(self) -> int:
        return self.stage.elements // self.vector

    @property
    def k_major(self) -> bool:
        """Whether its lines run along k."""
        return (self.name == "lhs") == (self.stage.layout == "row_major")

    def depth_for_equal_shares(self, warps: int) -> int:
        """The factor by which the stage must deepen for warps to get equal tiles, and lanes equal vectors."""
        shared = ((math.prod(self.stage.tiles), warps), (self.slots, WARP_SIZE * warps))
        return math.lcm(*(sharers // math.gcd(sharers, count) for count, sharers in shared))


@dataclass(frozen=True)
class InputConfig(Side):
    """How one operand gets from global memory to its stage in shared memory.

    The stage is cut into slots of one vector each. In a task, every loading thread fills one slot. A line is a row of a
    row-major operand, or a column of a column-major one.
    """

    start: int  # the byte offset of its first buffer in shared memory
    units: int  # how many threads load it
    access: int  # elements per global load: fewer than `vector` if the operand is misaligned
    whole_vectors: bool  # whether a line's length is a multiple of `vector`
    check_lines: bool  # whether a stage can reach past the operand's last line
    check_along: bool  # whether a stage can reach past the end of a line

    @property
    def tasks(self) -> int:
        """How many vectors each thread loads for one stage."""
        return ceil_div(self.slots, self.units)

    def slot(self, unit: Any, task: Any) -> Any:
        return (self.loader if callable(self.loader) else LOADERS[self.loader])(unit, task, self.units, self.slots)

    def flaw(self) -> str:
        """The first way in which the loader fails to fill each slot once, or nothing."""
        slots = np.broadcast_to(self.slot(*np.indices((self.units, self.tasks))), (self.units, self.tasks))
        if slots.min() < 0:
            return f"gives the slot {slots.min()}"
        counts = np.bincount(slots[slots < self.slots], minlength=self.slots)
        wrong = int(np.argmax(counts != 1))
        flaws = {0: f"never fills slot {wrong} of {self.slots}", 1: ""}
        return flaws.get(counts[wrong], f"fills slot {wrong} of {self.slots} {counts[wrong]} times")

    @property
    def in_step(self) -> bool:
        """Whether a task's offset from the first task is the same in every thread, so that one address serves all."""
        slots = self.slot(*np.indices((self.units, self.tasks)))
        places = np.array(self.stage.source(slots * self.vector))
        return bool((places == places[:, :, :1] + places[:, :1, :]).all())


@dataclass(frozen=True)
class OutputConfig:
    """How the epilogue stores the accumulators."""

    dtype: DType
    by_planes: bool  # True for the plane writer, which goes through `scratch`; False stores from registers
    scratch: StageLayout
    access: int  # elements per global store
    check_rows: bool
    check_columns: bool


@dataclass(frozen=True)
class LayeredConfig(MatmulConfig):
    tile: str | type
    tile_size: Size
    tile_units: int
    partition: Size
    partitions_across: int
    partition_step: TileStep
    tile_step: TileStep  # between the tiles of one partition
    partition_buffering: str
    block_tile: Size  # what a thread block computes in one step along k

    schedule: str
    stages: int
    load_planes: int
    planes: int
    lhs: InputConfig
    rhs: InputConfig
    out: OutputConfig

    global_partition: TileCounts
    global_partition_order: str
    cube_count: str
    global_order: CubeOrder
    occupancy: int

    @property
    def units(self) -> int:
        return self.planes * WARP_SIZE

    @property
    def check_k(self) -> bool:
        return self.lhs.check_along if self.lhs.k_major else self.lhs.check_lines

    def own_parts(self) -> list[str]:
        """A sentence on each part that is the user's Python."""
        parts: dict[str, tuple[object, str]] = {"tile": (self.tile, "")}
        for side in (self.lhs, self.rhs):
            parts |= {f"{side.name}_loader": (side.loader, side.flaw()), f"{side.name}_order": (side.stage.order, "")}
        return [
            f"Your {field}, {name_of(part)}, {flaw or 'is part of this kernel'}."
            for field, (part, flaw) in parts.items()
            if callable(part)
        ]

    def __str__(self) -> str:
        def reading(side: InputConfig) -> str:
            return f"{'async ' * side.asynchronous}{name_of(side.loader)} {side.access} x {short_name(side.dtype)}"

        checked = {"m": self.out.check_rows, "n": self.out.check_columns, "k": self.check_k}
        order = "" if self.cube_count == "from_problem" else f" in {self.global_order.name} order"
        return (
            f"{'x'.join(map(str, self.block_tile))} by {name_of(self.tile)} in {short_name(self.accumulator)}; "
            f"lhs {reading(self.lhs)}, rhs {reading(self.rhs)}, out {self.out.access} x {short_name(self.out.dtype)}; "
            f"checks {', '.join(axis for axis in checked if checked[axis]) or 'no bounds'}; "
            f"{self.cube_count} grid{order}; {short_name(self.index)} index"
        )
