"""The batch layer: which output tiles a cube computes; the twin of gpu/kernels/matmul/batch.cu."""

from typing import Any

from workbench.core.configs.layered import LayeredConfig
from workbench.core.layouts import ceil_div
from workbench.emulator.kernels.axes import offsets
from workbench.emulator.kernels.matmul.global_ import global_matmul
from workbench.emulator.kernels.matmul.layouts import Matrix
from workbench.emulator.lanes import Global, Value, Warp, minimum


def matmul(w: Warp, lhs: Global, rhs: Global, bias: Global, out: Global, problem: Any, *, C: LayeredConfig) -> None:
    """out = lhs @ rhs + bias. Every output meets its tiles in rising k; tile.py has the order within a tile."""
    COUNTS = C.global_partition
    x, y, z = (axis.astype(C.index) for axis in (w.block_idx.x, w.block_idx.y, w.block_idx.z))
    if C.cube_count != "from_problem":
        index = (z * w.grid_dim.y + y) * w.grid_dim.x + x
        with w.where(index >= problem.cubes[0] * problem.cubes[1] * problem.cubes[2]):
            w.exit()
        x, y, z = C.global_order.tile(index, problem.cubes[0], problem.cubes[1])

    def matrix(data: Global, operand: int, rows: Value, columns: Value) -> Matrix:
        row_stride, column_stride = problem.strides[operand]
        return Matrix(data, at[operand], row_stride, column_stride, rows, columns)

    for turn in range(COUNTS.batches * COUNTS.m * COUNTS.n):
        within = turn % (COUNTS.m * COUNTS.n)
        i, j = divmod(within, COUNTS.n) if C.global_partition_order == "row_major" else divmod(within, COUNTS.m)[::-1]
        batch = z * COUNTS.batches + turn // (COUNTS.m * COUNTS.n)
        row, column = (x * COUNTS.m + i) * C.block_tile.m, (y * COUNTS.n + j) * C.block_tile.n
        with w.where((batch < problem.batch_count) & (row < problem.m) & (column < problem.n)) as taken:
            if taken:
                if turn > 0:
                    w.sync()  # the previous output tile is done with shared memory
                at = offsets(problem.batches, batch)
                depth = minimum(problem.share, problem.k - at[4])
                global_matmul(
                    w,
                    C,
                    ceil_div(int(problem.share), C.block_tile.k),
                    matrix(lhs, 0, problem.m, depth).from_(row, 0),
                    matrix(rhs, 1, depth, problem.n).from_(0, column),
                    matrix(bias, 2, problem.m, problem.n).from_(row, column),
                    matrix(out, 3, problem.m, problem.n).from_(row, column),
                )
