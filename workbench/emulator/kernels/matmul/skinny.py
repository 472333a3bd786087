"""The skinny kernel, which streams rhs straight into registers; the twin of gpu/kernels/matmul/skinny.cu.

The CUDA kernel shifts aligned vectors into place, where this one loads single elements.
"""

from collections.abc import Iterator
from typing import Any

from workbench.core.configs.skinny import GROUP, GROUPS, SkinnyConfig
from workbench.core.layouts import VECTOR_BYTES, ceil_div
from workbench.emulator.kernels.axes import offsets
from workbench.emulator.kernels.matmul.layouts import Matrix
from workbench.emulator.kernels.matmul.slices import add_slices, partial
from workbench.emulator.kernels.sums import multiply_add
from workbench.emulator.lanes import Global, Value, Warp, i64, minimum, select
from workbench.emulator.lanes.tensor_cores import mma

Vector = list[Value]


class SkinnyTile:
    """A plane's accumulators. In each step, lane 4g + t holds the t-th vector along k of the columns of group g."""

    def __init__(self, w: Warp, C: SkinnyConfig) -> None:
        self.w, self.C = w, C
        self.VECTOR, self.COLUMNS = VECTOR_BYTES // C.element.itemsize, C.tile.n // GROUPS
        self.ON_TENSOR_CORES = C.element.itemsize == 2
        self.ROWS = ceil_div(C.tile.m, 8) if self.ON_TENSOR_CORES else C.tile.m  # rows of lhs per lane
        self.group, self.within = w.lane // GROUP, w.lane % GROUP
        sums = 4 if self.ON_TENSOR_CORES else C.tile.m
        self.acc = [[w.zeros(C.accumulator) for _ in range(sums)] for _ in range(self.COLUMNS)]

    def row(self, i: int) -> Value:
        return self.group + 8 * i if self.ON_TENSOR_CORES else self.w.full(i)

    def column(self, group: Value, j: int) -> Value:
        return GROUPS * j + group if self.C.k_major else self.VECTOR * group + j

    def multiply(self, rows: list[Vector], columns: list[Vector]) -> None:
        for j, column in enumerate(columns):
            if self.ON_TENSOR_CORES:
                upper, lower = (*rows, [self.w.zeros(self.C.element)] * self.VECTOR)[:2]
                for k in (0, 4):
                    a = [*upper[k : k + 2], *lower[k : k + 2], *upper[k + 2 : k + 4], *lower[k + 2 : k + 4]]
                    self.acc[j] = mma(a, column[k : k + 4], self.acc[j])
            else:
                for k in range(self.VECTOR):
                    self.acc[j] = [
                        multiply_add(row[k].astype(total.dtype), column[k].astype(total.dtype), total)
                        for row, total in zip(rows, self.acc[j], strict=True)
                    ]

    def outputs(self) -> Iterator[tuple[Value, Value, Value, Value]]:
        """For each accumulator: whether this lane holds an output there, its row, its column, and its value."""
        for j, sums in enumerate(self.acc):
            for i, total in enumerate(sums):
                if self.ON_TENSOR_CORES:
                    row = self.row(i // 2)
                    yield row < self.C.tile.m, row, self.column(2 * self.within + i % 2, j), total
                else:
                    total += self.w.shuffle_xor(total, 1)
                    total += self.w.shuffle_xor(total, 2)
                    yield self.within == 0, self.row(i), self.column(self.group, j), total


def load_vector(w: Warp, data: Global, start: Value, present: Value, LENGTH: int, ALIGNED: bool) -> Vector:
    """Loads the first `present` elements of a vector, and fills the rest with zeros."""
    vector, ACCESS = [w.zeros(data.dtype) for _ in range(LENGTH)], LENGTH if ALIGNED else 1
    for first in range(0, LENGTH, ACCESS):
        with w.where(first < present):
            for i, value in enumerate(data.load(start + first, ACCESS), first):
                vector[i][...] = value
    return vector


def skinny(
    w: Warp, lhs: Global, rhs: Global, bias: Global, out: Global, problem: Any, spans: Any, *, C: SkinnyConfig
) -> None:
    """out = lhs @ rhs + bias. The slices take chunks of the cube's part of K in turn, and are then added in order."""
    tile = SkinnyTile(w, C)
    M, CHUNK, VECTOR = C.tile.m, C.tile.k, tile.VECTOR
    at = offsets(problem.axes, w.block_idx.x.astype(C.index))
    m, n, depth = problem.m - at[4], problem.n - at[5], minimum(problem.share, problem.k - at[6]).astype(i64)
    slice_, own = w.plane // C.across, w.plane % C.across * C.tile.n

    def matrix(data: Global, operand: int, rows: Value, columns: Value) -> Matrix:
        row_stride, column_stride = problem.strides[operand]
        return Matrix(data, at[operand], row_stride, column_stride, rows.astype(i64), columns.astype(i64))

    rows, columns = matrix(lhs, 0, m, depth), matrix(rhs, 1, depth, n).from_(0, own.astype(i64))

    def row_vector(row: Value, k: Value) -> Vector:
        present = select(row < minimum(rows.rows, M), depth - k, 0)
        return load_vector(w, lhs, rows.at(row, k), present, VECTOR, C.lhs_aligned)

    def rhs_vector(k: Value, column: Value) -> Vector:
        present = select(column < columns.columns, depth - k, 0)
        if not C.k_major:
            present = select(k < depth, columns.columns - column, 0)
        return load_vector(w, rhs, columns.at(k, column), present, VECTOR, C.rhs_aligned)

    for turn in range(0, problem.share, C.slices * CHUNK):
        for step in range(0, min(CHUNK, int(problem.share) - turn), GROUP * VECTOR):
            k = turn + slice_.astype(i64) * CHUNK + step + tile.within * VECTOR
            if C.k_major:
                held = [rhs_vector(k, tile.column(tile.group, j)) for j in range(tile.COLUMNS)]
            else:
                lines = [rhs_vector(k + i, tile.column(tile.group, 0)) for i in range(VECTOR)]
                held = [*map(list, zip(*lines, strict=True))]
            tile.multiply([row_vector(tile.row(i), k) for i in range(tile.ROWS)], held)

    for has, row, column, total in tile.outputs():
        with w.where(has):
            w.dynamic_shared(C.accumulator)[partial(C, slice_, row, own + column)] = total
    add_slices(w, bias, out, problem, at, C)
