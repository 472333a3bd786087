"""A product of quantised operands on sm_80 and later; the twin of gpu/kernels/matmul/scaled_mma.cu."""

from typing import Any, NamedTuple

from workbench.core.configs.scaled import STEP, ScaledMmaConfig, StagedOperand, bits_of
from workbench.core.layouts import VECTOR_BYTES, ceil_div
from workbench.emulator.kernels.axes import offsets
from workbench.emulator.kernels.matmul.promotion import BlockScales, add_scaled
from workbench.emulator.kernels.matmul.scales import scales_of
from workbench.emulator.kernels.matmul.slices import add_slices, partial
from workbench.emulator.kernels.narrow import widen
from workbench.emulator.lanes import Global, Pointer, Value, Warp, f32, i64, maximum, minimum, select, u8
from workbench.emulator.lanes.tensor_cores import mma


class Stages(NamedTuple):
    """One operand's ring of stages, which hold it as it is stored. A line is a row of lhs or a column of rhs."""

    w: Warp
    C: ScaledMmaConfig
    INPUT: StagedOperand
    corner: Pointer
    stride: Value
    lines: Value

    def address(self, step: int, line: Value, byte: Value) -> Value:
        return self.INPUT.start + (step % self.C.stages * self.INPUT.lines + line) * self.INPUT.pitch + byte

    def fetch(self, step: int, k: Value, left: Value) -> None:
        """Zeros follow the `left` steps of k that exist, and fill the lines past the edge."""
        w, BITS = self.w, bits_of(self.INPUT.type)
        VECTORS = self.C.depth * BITS // 8 // VECTOR_BYTES
        for i in w.range(w.unit, self.INPUT.lines * VECTORS, self.C.units):
            line, byte = i // VECTORS, i % VECTORS * VECTOR_BYTES
            present = select(line < self.lines, minimum(maximum(left, 0), self.C.depth) * BITS // 8 - byte, 0)
            source, first = (self.corner + line * self.stride).view(u8), k * BITS // 8 + byte
            w.dynamic_shared(u8).copy_async(self.address(step, line, byte), source, first, VECTOR_BYTES, present)

    def read(self, step: int, line: Value, k: Value) -> list[Value]:
        """The lane's share of a step, widened for the tensor cores."""
        BITS, T = bits_of(self.INPUT.type), self.corner.dtype
        byte = self.address(step, line, (k + self.w.lane % 4 * 8) * BITS // 8)
        elements = self.w.dynamic_shared(T).load(byte // T.itemsize, BITS // T.itemsize)
        return widen(elements, self.C.element, self.INPUT.type, self.C.pairs_apart)


def scaled_mma(
    w: Warp,
    lhs: Global,
    rhs: Global,
    bias: Global,
    out: Global,
    problem: Any,
    lhs_scales: Global,
    rhs_scales: Global,
    places: Any,
    *,
    C: ScaledMmaConfig,
) -> None:
    """out = lhs @ rhs + bias. The slices take chunks of k in turn, and promote each stretch of a chunk.

    rhs is the mma's first operand, so a tile is 16 columns of the output by all the plane's rows, held transposed.
    """
    GROUPS, TILES, STRETCH, group = ceil_div(C.tile.m, 8), C.tile.n // 16, C.lhs_scales.stretch, w.lane // 4
    slice_, column = w.plane // (C.across * C.down), w.plane % C.across * C.tile.n
    row = w.plane // C.across % C.down * C.tile.m
    at = offsets(problem.axes, cube := w.block_idx.x.astype(C.index))
    top, left, first = at[4], at[5], at[6].astype(i64)
    end = first + minimum(problem.share, problem.k - first)

    rows = Stages(w, C, C.lhs, lhs + at[0], problem.strides[0][0], problem.m - top)
    columns = Stages(w, C, C.rhs, rhs + at[1], problem.strides[1][1], problem.n - left)
    of_rows = scales_of(w, C.lhs_scales, 0, lhs_scales, places, cube, top + row, problem.m, end)
    of_columns = scales_of(w, C.rhs_scales, 1, rhs_scales, places, cube, left + column, problem.n, end)
    STEPS = ceil_div(int(problem.share), C.depth)

    def fetch(step: int) -> None:
        if step < STEPS:
            for operand in (columns, rows):
                operand.fetch(step, k := first + step * C.depth, end - k)
        w.commit_copies()

    def zeros() -> list[Value]:
        return [w.zeros(f32) for _ in range(4 * GROUPS)]

    def add_stretch_at(step: int, within: Value) -> None:
        sums = [zeros() for _ in range(TILES)]
        for k in range(0, STRETCH, STEP):
            b = [rows.read(step, row + (8 * i + group) % C.tile.m, within + k) for i in range(GROUPS)]
            for tile, own in enumerate(sums):
                upper, lower = (columns.read(step, column + 16 * tile + i + group, within + k) for i in (0, 8))
                for half in (0, 4):
                    a = [x for i in (half, half + 2) for x in (*upper[i : i + 2], *lower[i : i + 2])]
                    for i in range(GROUPS):
                        own[4 * i : 4 * i + 4] = mma(a, b[i][half : half + 4], own[4 * i : 4 * i + 4])
        start = first + step * C.depth + within
        for tile in range(TILES):
            scales = BlockScales(w, of_columns.staged(start), of_rows.staged(start), 16 * tile)
            acc[tile] = add_scaled(acc[tile], scales, sums[tile])

    acc = [zeros() for _ in range(TILES)]
    for step in range(C.stages - 1):
        fetch(step)
    for step in range(STEPS):
        w.wait_copies(C.stages - 2)
        w.sync()  # this stage has been written, and the one before it has been read
        fetch(step + C.stages - 1)
        for within in range(0, C.tile.k, STRETCH):
            add_stretch_at(step, slice_ * C.tile.k + within)
    w.sync()  # the last stage has been read, so the sums may take its place

    for tile in range(TILES):
        totals = add_scaled(zeros(), BlockScales(w, of_columns.held(), of_rows.held(), 16 * tile), acc[tile])
        for i, total in enumerate(totals):
            with w.where((own := i // 4 * 8 + w.lane % 4 * 2 + i % 2) < C.tile.m):
                w.dynamic_shared(f32)[partial(C, slice_, row + own, column + 16 * tile + i // 2 % 2 * 8 + group)] = (
                    total
                )
    add_slices(w, bias, out, problem, at, C)
