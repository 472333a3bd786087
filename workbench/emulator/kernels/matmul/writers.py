"""The epilogue: writers round the accumulators and store them; the twin of gpu/kernels/matmul/writers.cuh."""

from workbench.core.configs.layered import LayeredConfig
from workbench.core.targets import WARP_SIZE as PLANE
from workbench.emulator.kernels.matmul.layouts import Matrix, per_lane, widest
from workbench.emulator.kernels.matmul.stage import Partition
from workbench.emulator.kernels.matmul.tile import Tile
from workbench.emulator.kernels.sums import rounded
from workbench.emulator.lanes import Value, Warp


def results(C: LayeredConfig, tile: Tile, acc: list[Value], first: int, COUNT: int) -> list[Value]:
    """COUNT adjacent outputs of one tile, rounded."""
    return [rounded(tile.result(acc, first + i), C.out.dtype) for i in range(COUNT)]


def inside(C: LayeredConfig, out: Matrix, row: Value, column: Value) -> Value | bool:
    return out.holds(row, column, C.out.check_rows, C.out.check_columns)


def unit_writer(w: Warp, C: LayeredConfig, tile: Tile, out: Matrix, top: Value, left: Value, acc: list[Value]) -> None:
    """Each unit stores the outputs that it holds."""
    COUNT = widest(C.out.dtype, tile.RUN, C.out.access)
    with w.where(tile.holds_outputs(w.lane)):
        for output in range(0, tile.OUTPUTS, COUNT):
            row, column = tile.place(w.lane, output)
            with w.where(inside(C, out, top + row, left + column)):
                out.data.store(out.at(top + row, left + column), results(C, tile, acc, output, COUNT))


def plane_writer(w: Warp, C: LayeredConfig, tile: Tile, out: Matrix, top: Value, left: Value, acc: list[Value]) -> None:
    """The plane gathers a tile in shared memory, and its lanes copy out neighbouring vectors."""
    SCRATCH, COUNT, ACCESS = C.out.scratch, widest(C.out.dtype, tile.RUN), C.out.access
    shared, scratch = w.dynamic_shared(C.out.dtype), (w.plane - C.load_planes) * (SCRATCH.bytes // SCRATCH.itemsize)
    with w.where(tile.holds_outputs(w.lane)):
        for output in range(0, tile.OUTPUTS, COUNT):
            offset = per_lane(SCRATCH.offset, *tile.place(w.lane, output))
            shared.store(scratch + offset, results(C, tile, acc, output, COUNT))
    w.sync_plane()  # the scratch tile has been written
    for first in range(0, SCRATCH.elements, PLANE * ACCESS):
        position = first + w.lane * ACCESS
        row, column = per_lane(SCRATCH.source, position)
        with w.where((position < SCRATCH.elements) & inside(C, out, top + row, left + column)):
            values = shared.load(scratch + per_lane(SCRATCH.swizzled, position), ACCESS)
            out.data.store(out.at(top + row, left + column), values)
    w.sync_plane()  # the scratch tile has been read


def write(w: Warp, C: LayeredConfig, out: Matrix, partition: Partition) -> None:
    writer = plane_writer if C.out.by_planes else unit_writer
    for top, left, acc in partition.tiles():
        writer(w, C, partition.tile, out, top, left, acc)
