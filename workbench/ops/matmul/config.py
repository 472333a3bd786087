"""The kernel's compile-time constants. The spec kernel reads these records, and its twin structs of the same names."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from workbench.core.checks import name_of
from workbench.core.cubes import CubeOrder
from workbench.core.dtypes import DType, short_name
from workbench.core.layouts import ceil_div
from workbench.core.stages import LOADERS, Loader, StageLayout
from workbench.core.targets import PLANE
from workbench.ops.matmul.scheme import Size


class Blocks(NamedTuple):
    m: int
    n: int
    batches: int


class Step(NamedTuple):
    """From one corner to the next, down and across."""

    m: int
    n: int


@dataclass(frozen=True)
class Input:
    """How one operand gets from global memory to its stage."""

    dtype: DType
    stage: StageLayout
    start: int  # of its first buffer in shared memory, in bytes
    k_major: bool
    loader: str | Loader
    asynchronous: bool
    units: int  # that load it
    vector: int  # elements of a task
    access: int  # elements of one load from global memory: what the operand's alignment leaves of a vector
    whole_vectors: bool  # whether the matrix's lines end where vectors do
    check_lines: bool  # whether a stage may have lines beyond the matrix; a line runs along its layout
    check_along: bool  # and whether its lines may be longer than the matrix's

    @property
    def slots(self) -> int:
        return self.stage.elements // self.vector

    @property
    def tasks(self) -> int:
        """Of each unit."""
        return ceil_div(self.slots, self.units)

    def slot(self, unit: Any, task: Any) -> Any:
        return (self.loader if callable(self.loader) else LOADERS[self.loader])(unit, task, self.units, self.slots)

    @property
    def in_step(self) -> bool:
        """Whether each task lies at the same distance from every unit's first. One address then serves them all."""
        slots = self.slot(*np.indices((self.units, self.tasks)))
        places = np.array(self.stage.source(slots * self.vector))
        return bool((places == places[:, :, :1] + places[:, :1, :]).all())


@dataclass(frozen=True)
class Output:
    dtype: DType
    by_planes: bool  # which writer
    scratch: StageLayout
    access: int  # elements of one store
    check_rows: bool
    check_columns: bool


@dataclass(frozen=True)
class Config:
    index: DType
    element: DType  # of the stages
    accumulator: DType
    bias: DType | None
    rank: int  # of the batch's loops

    tile: str | type
    tile_size: Size
    tile_units: int
    partition: Size
    partitions_across: int
    partition_step: Step
    tile_step: Step  # within a partition
    partition_buffering: str
    block: Size

    schedule: str
    stages: int
    load_planes: int
    planes: int
    lhs: Input
    rhs: Input
    out: Output

    global_partition: Blocks
    global_partition_order: str
    cube_count: str
    global_order: CubeOrder
    occupancy: int

    @property
    def units(self) -> int:
        return self.planes * PLANE

    @property
    def check_k(self) -> bool:
        return self.lhs.check_along if self.lhs.k_major else self.lhs.check_lines

    def __str__(self) -> str:
        def reading(side: Input) -> str:
            return f"{'async ' * side.asynchronous}{name_of(side.loader)} {side.access} x {short_name(side.dtype)}"

        checked = {"m": self.out.check_rows, "n": self.out.check_columns, "k": self.check_k}
        order = "" if self.cube_count == "from_problem" else f" in {self.global_order.name} order"
        return (
            f"{'x'.join(map(str, self.block))} by {name_of(self.tile)} in {short_name(self.accumulator)}; "
            f"lhs {reading(self.lhs)}, rhs {reading(self.rhs)}, out {self.out.access} x {short_name(self.out.dtype)}; "
            f"checks {', '.join(axis for axis in checked if checked[axis]) or 'no bounds'}; "
            f"{self.cube_count} cubes{order}; {short_name(self.index)} index"
        )
