"""The direct kernel, in which each unit computes one tile; the twin of gpu/kernels/matmul/direct.cu."""

import itertools
from collections.abc import Iterator
from typing import Any

from workbench.core.configs.direct import DirectConfig, Patch
from workbench.emulator.kernels.axes import offsets
from workbench.emulator.kernels.matmul.layouts import Matrix
from workbench.emulator.kernels.sums import multiply_add, rounded
from workbench.emulator.lanes import Global, Value, Warp

Element = tuple[int, int]


def vectors(PATCH: Patch, ROWS: int, COLUMNS: int) -> Iterator[list[Element]]:
    """For each load or store of a patch, the (row, column) of its elements."""
    for row, column in itertools.product(range(0, ROWS, PATCH.down), range(0, COLUMNS, PATCH.across)):
        yield [(row + i, column + j) for i in range(PATCH.down) for j in range(PATCH.across)]


def load_patch(w: Warp, C: DirectConfig, PATCH: Patch, ROWS: int, COLUMNS: int, matrix: Matrix) -> dict[Element, Value]:
    patch: dict[Element, Value] = {}
    for places in vectors(PATCH, ROWS, COLUMNS):
        patch |= {place: w.zeros(C.accumulator) for place in places}
        with w.where(matrix.holds(*places[0], PATCH.check_rows, PATCH.check_columns)):
            for place, value in zip(places, matrix.data.load(matrix.at(*places[0]), len(places)), strict=True):
                patch[place][...] = value
    return patch


def direct(w: Warp, lhs: Global, rhs: Global, bias: Global, out: Global, tiles: Any, *, C: DirectConfig) -> None:
    """out = lhs @ rhs + bias. Each output is a chain of fma in rising k, from the bias: the register tile's bits."""
    M, N, K = C.tile_size
    index = w.block_idx.x.astype(C.index) * C.units + w.unit.astype(C.index)
    with w.where(index >= tiles.count):
        w.exit()
    at = offsets(tiles.axes, index)
    rows, columns = tiles.m - at[4], tiles.n - at[5]

    def matrix(data: Global, operand: int, rows: Value, columns: Value) -> Matrix:
        row_stride, column_stride = tiles.strides[operand]
        return Matrix(data, at[operand], row_stride, column_stride, rows, columns)

    acc = dict.fromkeys(itertools.product(range(M), range(N)), w.zeros(C.accumulator))
    if C.bias is not None:
        acc = load_patch(w, C, C.bias_access, M, N, matrix(bias, 2, rows, columns))
    for first in range(0, tiles.k, K):
        a = load_patch(w, C, C.lhs, M, K, matrix(lhs, 0, rows, tiles.k).from_(0, first))
        b = load_patch(w, C, C.rhs, K, N, matrix(rhs, 1, tiles.k, columns).from_(first, 0))
        for k in range(K):
            acc = {(i, j): multiply_add(a[i, k], b[k, j], total) for (i, j), total in acc.items()}
    to = matrix(out, 3, rows, columns)
    for places in vectors(C.out, M, N):
        with w.where(to.holds(*places[0], C.out.check_rows, C.out.check_columns)):
            out.store(to.at(*places[0]), [rounded(acc[place] + 0, C.out.dtype) for place in places])
