"""The end of a kernel whose planes, called slices, each sum a share of K; the twin of gpu/kernels/matmul/slices.cuh.

Here the parts of a split K are always added up by sum.py, and never in a cluster.
"""

from typing import Any

from workbench.core.configs.skinny import SlicedConfig
from workbench.emulator.kernels.matmul.layouts import Matrix
from workbench.emulator.kernels.sums import rounded
from workbench.emulator.lanes import Global, Value, Warp


def partial(C: SlicedConfig, slice_: Value | int, row: Value, column: Value) -> Value:
    """Where a slice keeps its sum for one output, in shared memory."""
    return (slice_ * C.rows + row) * C.pitch + column


def add_slices(w: Warp, bias: Global, out: Global, problem: Any, at: list[Value], C: SlicedConfig) -> None:
    """Adds up, in order, what each slice has written to its `partial` places, and stores it."""
    w.sync()  # every slice has been written
    sums = w.dynamic_shared(C.accumulator)

    def matrix(data: Global, operand: int) -> Matrix:
        row_stride, column_stride = problem.strides[operand]
        return Matrix(data, at[operand], row_stride, column_stride, problem.m - at[4], problem.n - at[5])

    start, to = matrix(bias, 2), matrix(out, 3)
    for output in w.range(w.unit, C.rows * C.columns, C.units):
        row, column = output // C.columns, output % C.columns
        with w.where(to.holds(row, column, True, True)):
            slices = (sums[partial(C, i, row, column)] for i in range(C.slices))
            total = w.zeros(C.accumulator) if C.bias is None else bias[start.at(row, column)].astype(C.accumulator)
            out[to.at(row, column)] = rounded(total + sum(slices, w.zeros(C.accumulator)), C.out)
