"""What the kernels for Hopper share: the TMA loader, the ring and wgmma; the twin of gpu/kernels/matmul/pipeline.cuh.

Unlike the CUDA code, it has no clusters, and its units store their own outputs. Neither changes the result's bits.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from workbench.core.configs.matmul import LINE_BYTES, MMA_BYTES, WARPGROUP
from workbench.core.configs.persistent import PLANE_ROWS, ROWS, Boxes, PersistentConfig
from workbench.core.configs.scaled import stored_type
from workbench.core.dtypes import F32, I4
from workbench.core.fragments import accumulator_fragment, lhs_fragment
from workbench.core.layouts import ceil_div
from workbench.emulator.kernels.axes import offsets
from workbench.emulator.kernels.matmul.layouts import Matrix, Window, buffer_of, per_lane
from workbench.emulator.kernels.narrow import value_of
from workbench.emulator.lanes import Global, Pointer, Value, Warp, f32
from workbench.emulator.lanes.boxes import BoundTensorMap
from workbench.emulator.lanes.mbarriers import MBarrier
from workbench.emulator.lanes.tensor_cores import wgmma


def fetch(
    shared: Pointer,
    BOXES: Boxes,
    tensor: BoundTensorMap,
    step: int,
    line: Value,
    k: Value,
    batch: Value,
    full: MBarrier,
) -> None:
    """The TMA loader. The lines of a box run along k if k_major, and otherwise across it."""
    STAGE, along = BOXES.stage, k // 2 if BOXES.element == I4 else k
    for run in range(BOXES.runs):
        corner = (line, along + run * STAGE.run) if BOXES.k_major else (k, line + run * STAGE.run)
        to = buffer_of(BOXES, step) + run * STAGE.tile_elements
        tensor.load_box(shared.view(stored_type(BOXES.element)), to, (batch, *corner), full)


def fragment(w: Warp, C: PersistentConfig, rows: Window, k: int) -> list[Value]:
    """The lane's values of lhs for the instruction that starts at `k`, in the type that it takes."""
    PER_REGISTER, PACKED = 4 // C.element.itemsize, 2 if C.lhs.element == I4 else 1
    places = (per_lane(lhs_fragment(PLANE_ROWS, PER_REGISTER), w.lane, i) for i in range(4 * PER_REGISTER))
    loaded = [rows.load(line, (k + along) // PACKED)[0] for line, along in places]
    return (
        loaded
        if C.element == F32
        else [value_of(x, C.lhs.element, i % 2).astype(C.element) for i, x in enumerate(loaded)]
    )


class Consumer(NamedTuple):
    """A warpgroup's end of the ring. Its accumulators are one list, tile after tile."""

    w: Warp
    C: PersistentConfig
    shared: Pointer
    full: list[MBarrier]
    empty: list[MBarrier]
    row: Value  # the plane's first line in a stage of lhs
    column: Value

    def wait(self, step: int) -> None:
        turn, stage = divmod(step, self.C.stages)
        self.full[stage].wait(turn)

    def multiply_part(self, lhs_step: int, rhs_step: int, tile: int, part: int, sums: list[Value]) -> list[Value]:
        """One instruction, which adds a tile's product over 32 bytes of k."""
        C, k = self.C, part * MMA_BYTES // self.C.element.itemsize
        lhs = self.shared.view(stored_type(C.lhs.element))
        rows = Window(lhs, C.lhs, buffer_of(C.lhs, lhs_step), self.row + tile * ROWS)
        columns = Window(self.shared.view(C.rhs.element), C.rhs, buffer_of(C.rhs, rhs_step), self.column, k)
        return wgmma(fragment(self.w, C, rows, k) if C.lhs.by_registers else rows.moved(0, k), columns, sums)

    def multiply(self, lhs_step: int, rhs_step: int, sums: list[Value]) -> None:
        """Adds one stage of lhs times one stage of rhs, in rising k."""
        for part, tile in itertools.product(range(LINE_BYTES // MMA_BYTES), range(self.C.partition)):
            own = slice(tile * self.C.tile_n // 2, (tile + 1) * self.C.tile_n // 2)
            sums[own] = self.multiply_part(lhs_step, rhs_step, tile, part, sums[own])

    def release(self, step: int) -> None:
        self.w.sync_plane()  # the plane has read the stage
        with self.w.where(self.w.lane == 0):
            self.empty[step % self.C.stages].arrive()


class OutputTile(NamedTuple):
    """A cube's output tile, or a plane's share of it. `matrix` counts along the batch and the parts of K."""

    w: Warp
    C: PersistentConfig
    row: Value
    column: Value
    matrix: Value
    steps: list[int]
    at: list[Value]

    def place(self, i: int) -> tuple[Value, Value]:
        """Where a unit's accumulator `i` lies in the output."""
        tile, value = divmod(i, self.C.tile_n // 2)
        row, column = per_lane(accumulator_fragment(PLANE_ROWS), self.w.lane, value)
        return self.row + tile * ROWS + row, self.column + column

    def bias_of(self, i: int, bias: Global, problem: Any) -> Value:
        row_stride, column_stride = problem.strides[2]
        start = Matrix(bias, self.at[2], row_stride, column_stride, problem.m, problem.n)
        value, place = self.w.zeros(f32), self.place(i)
        with self.w.where(start.holds(*place, True, True)):
            value[...] = bias[start.at(*place)]
        return value


def pipeline(
    w: Warp,
    lhs: BoundTensorMap,
    rhs: BoundTensorMap,
    out: Global,
    problem: Any,
    out_batch_stride: Value,
    sum_: Callable[[Consumer, OutputTile], list[Value]],
    C: PersistentConfig,
) -> None:
    """For each output tile, `sum_` takes the tile's steps from the ring and returns the accumulators.

    The plane after the consumers loads, and runs ahead to the next tile.
    """
    shared, DEPTH = w.dynamic_shared(C.element), C.block_tile.k
    full, empty = ([w.mbarrier(count) for _ in range(C.stages)] for count in (1, 4 * C.consumers))
    STEPS = ceil_div(int(problem.share), DEPTH)

    def for_each_tile(work: Callable[[OutputTile], None]) -> None:
        """Steps are numbered across all of a cube's output tiles, since the ring of stages never restarts."""
        count, steps = problem.cubes[0] * problem.cubes[1] * problem.cubes[2], itertools.count()
        for first in range(0, count, w.grid_dim.x):
            with w.where((index := first + w.block_idx.x.astype(C.index)) < count):
                x, y, z = C.global_order.tile(index, problem.cubes[0], problem.cubes[1])
                own_steps = [*itertools.islice(steps, STEPS)]
                work(OutputTile(w, C, x * C.lhs.lines, y * C.rhs.lines, z, own_steps, offsets(problem.batches, z)))

    def load_tile(tile: OutputTile) -> None:
        for done, step in enumerate(tile.steps):
            (turn, stage), k = divmod(step, C.stages), tile.at[4] + done * DEPTH
            empty[stage].wait(turn - 1)
            full[stage].arrive(C.lhs.loaded_bytes + C.rhs.loaded_bytes)
            fetch(shared, C.lhs, lhs, step, tile.row, k, tile.at[0], full[stage])
            fetch(shared, C.rhs, rhs, step, tile.column, k, tile.at[1], full[stage])

    def compute_tile(tile: OutputTile) -> None:
        warpgroup = w.plane // 4
        own_row = warpgroup // C.across * C.partition * ROWS + w.plane % 4 * PLANE_ROWS
        own_column = warpgroup % C.across * C.tile_n
        tile = tile._replace(row=tile.row + own_row, column=tile.column + own_column)
        acc = sum_(Consumer(w, C, shared, full, empty, own_row, own_column), tile)

        row_stride, column_stride = problem.strides[3]
        to = Matrix(out, tile.at[3] * out_batch_stride, row_stride, column_stride, problem.m, problem.n)
        for i, total in enumerate(acc):
            with w.where(to.holds(*(place := tile.place(i)), True, True)):
                out[to.at(*place)] = total

    def produce(w: Warp) -> None:
        with w.where(w.unit == C.consumers * WARPGROUP):
            for_each_tile(load_tile)

    w.roles(lambda w: for_each_tile(compute_tile), produce, by=w.plane >= 4 * C.consumers)
