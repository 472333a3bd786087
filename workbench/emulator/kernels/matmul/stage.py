"""The stage layer: multiplies one step along k from shared memory; the twin of gpu/kernels/matmul/stage.cuh."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from workbench.core.configs.layered import LayeredConfig
from workbench.emulator.kernels.matmul.layouts import Matrix, Window, buffer_of
from workbench.emulator.kernels.matmul.tile import TILES, Tile
from workbench.emulator.lanes import Value, Warp


class Fragments(NamedTuple):
    rows: list[Any]
    columns: list[Any]


class Partition:
    """The share of a cube's output tile that one plane, or one unit, computes."""

    def __init__(self, w: Warp, C: LayeredConfig, unit: Value) -> None:
        self.w, self.C, self.shared = w, C, w.dynamic_shared(C.element)
        self.tile: Tile = (TILES[C.tile] if isinstance(C.tile, str) else C.tile)(w, C)
        index, tile, size = unit // C.tile_units, self.tile, C.partition
        self.row = index // C.partitions_across * C.partition_step.m  # within the cube's output tile
        self.column = index % C.partitions_across * C.partition_step.n
        self.acc = {
            (i, j): [w.zeros(C.accumulator) for _ in range(tile.OUTPUTS * tile.CHAINS)]
            for i in range(size.m)
            for j in range(size.n)
        }
        self.deferred: Fragments | None = None  # multiplied while the next ones load

    def tiles(self) -> Iterator[tuple[Value, Value, list[Value]]]:
        """The corner of each tile, and its accumulators."""
        for (i, j), acc in self.acc.items():
            yield self.row + i * self.C.tile_step.m, self.column + j * self.C.tile_step.n, acc

    def start_at(self, bias: Matrix) -> None:
        w, tile, OUT = self.w, self.tile, self.C.out
        for top, left, acc in self.tiles():
            for output in range(tile.OUTPUTS):
                row, column = tile.place(w.lane, output)
                with w.where(bias.holds(top + row, left + column, OUT.check_rows, OUT.check_columns)):
                    acc[output * tile.CHAINS][...] = bias.data[bias.at(top + row, left + column)]

    def multiply(self, step: int, accompany: Callable[[int], None] = lambda part: None) -> None:
        """Multiplies one stage.

        `accompany(part)` is called for each tile along k, so that loads can overlap products.
        """
        C, tile, size = self.C, self.tile, self.C.partition
        lhs = Window(self.shared, C.lhs, buffer_of(C.lhs, step), self.row)
        rhs = Window(self.shared, C.rhs, buffer_of(C.rhs, step), self.column)
        AHEAD = C.partition_buffering == "double"  # columns fetched before they are needed
        DEFERS = C.partition_buffering == "deferred"
        for part in range(size.k):
            k = part * tile.K
            loaded = Fragments([tile.load(lhs.moved(i * C.tile_step.m, k), tile.M) for i in range(size.m)], [])
            for j in range(size.n + AHEAD):
                if j < size.n:
                    loaded.columns.append(tile.load(rhs.moved(j * C.tile_step.n, k), tile.N))
                if j == 0:
                    accompany(part)
                if j >= AHEAD:
                    self.multiply_column(self.deferred if DEFERS else loaded, j - AHEAD)
            self.deferred = loaded if DEFERS else None

    def finish(self) -> None:
        """Multiplies the fragments that are still deferred after the last step."""
        for j in range(self.C.partition.n):
            self.multiply_column(self.deferred, j)

    def multiply_column(self, fragments: Fragments | None, j: int) -> None:
        if fragments:
            for i, row in enumerate(fragments.rows):
                self.tile.multiply(row, fragments.columns[j], self.acc[i, j])
