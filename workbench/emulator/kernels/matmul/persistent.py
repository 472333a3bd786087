"""The persistent kernel, with the TMA loader and the wgmma tile; the twin of gpu/kernels/matmul/persistent.cu.

Unlike the CUDA kernel, it has no clusters, and its units store their own outputs. Neither changes the result's bits.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from workbench.core.configs.matmul import LINE_BYTES, MMA_BYTES
from workbench.core.configs.persistent import PLANE_ROWS, ROWS, Boxes, PersistentConfig
from workbench.core.fragments import accumulator_fragment
from workbench.core.layouts import ceil_div
from workbench.emulator.kernels.axes import offsets
from workbench.emulator.kernels.matmul.layouts import Matrix, Window, buffer_of, per_lane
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
    """The TMA loader. Each line of a box has 128 bytes, which run along k if k_major, and otherwise across it."""
    buffer, RUN = buffer_of(BOXES, step), BOXES.stage.run
    if BOXES.k_major:
        tensor.load_box(shared, buffer, (batch, line, k), full)
    else:
        for run in range(0, BOXES.lines, RUN):
            tensor.load_box(shared, buffer + run * RUN, (batch, k, line + run), full)


def persistent(
    w: Warp,
    lhs: BoundTensorMap,
    rhs: BoundTensorMap,
    bias: Global,
    out: Global,
    out_map: Any,
    problem: Any,
    out_batch_stride: Value,
    *,
    C: PersistentConfig,
) -> None:
    """out = lhs @ rhs + bias, with the mma tile's bits. The last plane loads, and runs ahead to the next tile."""
    shared, DEPTH = w.dynamic_shared(C.element), C.lhs.stage.run
    full, empty = ([w.mbarrier(count) for _ in range(C.stages)] for count in (1, 4 * C.consumers))
    STEPS = ceil_div(int(problem.share), DEPTH)

    def for_each_tile(work: Callable[[Value, Value, list[Value], Iterator[int]], None]) -> None:
        """Steps are numbered across all of a cube's output tiles, since the ring of stages never restarts."""
        count, steps = problem.cubes[0] * problem.cubes[1] * problem.cubes[2], itertools.count()
        for first in range(0, count, w.grid_dim.x):
            with w.where((index := first + w.block_idx.x.astype(C.index)) < count):
                x, y, z = C.global_order.tile(index, problem.cubes[0], problem.cubes[1])
                work(x * C.lhs.lines, y * C.rhs.lines, offsets(problem.batches, z), itertools.islice(steps, STEPS))

    def load_tile(top: Value, left: Value, at: list[Value], steps: Iterator[int]) -> None:
        for done, step in enumerate(steps):
            (turn, stage), k = divmod(step, C.stages), at[4] + done * DEPTH
            empty[stage].wait(turn - 1)
            full[stage].arrive((C.lhs.loaded + C.rhs.loaded) * LINE_BYTES)
            fetch(shared, C.lhs, lhs, step, top, k, at[0], full[stage])
            fetch(shared, C.rhs, rhs, step, left, k, at[1], full[stage])

    def compute_tile(top: Value, left: Value, at: list[Value], steps: Iterator[int]) -> None:
        warpgroup = w.plane // 4
        own_row = warpgroup // C.across * C.partition * ROWS + w.plane % 4 * PLANE_ROWS
        own_column = warpgroup % C.across * C.tile_n
        acc = [[w.zeros(f32) for _ in range(C.tile_n // 2)] for _ in range(C.partition)]

        def outputs(data: Global, operand: int, corner: Value) -> Iterator[tuple[Value | bool, Value, Value]]:
            """For each accumulator: whether it lies in the matrix, its offset there, and its value."""
            row_stride, column_stride = problem.strides[operand]
            matrix = Matrix(data, corner, row_stride, column_stride, problem.m, problem.n)
            for tile, sums in enumerate(acc):
                for value, total in enumerate(sums):
                    row, column = per_lane(accumulator_fragment(PLANE_ROWS), w.lane, value)
                    place = top + own_row + tile * ROWS + row, left + own_column + column
                    yield matrix.holds(*place, True, True), matrix.at(*place), total

        for inside, place, total in outputs(bias, 2, at[2]) if C.bias is not None else ():
            with w.where(inside):
                total[...] = bias[place]
        for step in steps:
            turn, stage = divmod(step, C.stages)
            full[stage].wait(turn)
            for k in range(0, DEPTH, MMA_BYTES // C.element.itemsize):
                columns = Window(shared, C.rhs, buffer_of(C.rhs, step), own_column, k)
                for tile in range(C.partition):
                    rows = Window(shared, C.lhs, buffer_of(C.lhs, step), own_row + tile * ROWS, k)
                    acc[tile] = wgmma(rows, columns, acc[tile])
            w.sync_plane()  # the plane has read the stage
            with w.where(w.lane == 0):
                empty[stage].arrive()
        for inside, place, total in outputs(out, 3, at[3] * out_batch_stride):
            with w.where(inside):
                out[place] = total

    def produce(w: Warp) -> None:
        with w.where(w.lane == 0):
            for_each_tile(load_tile)

    w.roles(lambda w: for_each_tile(compute_tile), produce, by=w.plane == 4 * C.consumers)
