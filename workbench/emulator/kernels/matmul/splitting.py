"""Splits both f32 operands into 16-bit pieces; the twin of gpu/kernels/matmul/splitting.cu."""

from typing import Any

from workbench.core.configs.split import SplittingConfig
from workbench.emulator.kernels.axes import offsets
from workbench.emulator.lanes import Global, Value, Warp, f32, i32, maximum

RUN, APART = 8, 32  # a unit has runs of 8 elements, 32 apart


def power_of_two(exponent: Value) -> Value:
    return (exponent + 127 << 23).view(f32)


def split_share(
    w: Warp, cube: Value, source: Global, pieces: Global, scales: Global, stretches: Any, S: SplittingConfig
) -> None:
    """A cube takes one stretch of 64 lines, and four units share a line."""
    FORMAT, COUNT = S.format, S.format.stretch // 4
    at = offsets(stretches.axes, cube.astype(S.index))
    line, first = w.plane * 8 + w.lane // 4, w.lane % 4 * RUN
    has_line = at[3] + line < stretches.lines

    values = [w.zeros(f32) for _ in range(COUNT)]
    for i in range(0, COUNT, S.vector):
        k = first + i // RUN * APART + i % RUN
        offset = at[0] + line * stretches.line_stride + k * stretches.k_stride
        with w.where(has_line & (at[4] + k < stretches.k)):
            for j, loaded in enumerate(source.load(offset, S.vector)):
                values[i + j][...] = loaded

    shift = w.full(FORMAT.shift, i32)
    if FORMAT.scales_lines:
        largest = power_of_two(shift - 126)  # keeps the scale and its inverse normal
        for value in values:
            largest = maximum(largest, abs(value))
        for mask in (1, 2):
            largest = maximum(largest, w.shuffle_xor(largest, mask))
        shift -= (largest.view(i32) >> 23) - 127
        with w.where(first == 0):
            scales[at[2] + line] = power_of_two(-shift)
    values = [value * power_of_two(shift) for value in values]

    for piece in range(FORMAT.pieces):
        rounded = [value.astype(FORMAT.piece) for value in values]
        values = [value - taken.astype(f32) for value, taken in zip(values, rounded, strict=True)]
        for run in range(COUNT // RUN):
            offset = at[1] + line * stretches.pitch + piece * FORMAT.stretch + run * APART + first
            with w.where(has_line):
                pieces.store(offset, rounded[run * RUN : (run + 1) * RUN])


def split_operands(
    w: Warp,
    lhs: Global,
    lhs_pieces: Global,
    lhs_scales: Global,
    lhs_stretches: Any,
    rhs: Global,
    rhs_pieces: Global,
    rhs_scales: Global,
    rhs_stretches: Any,
    boundary: Value,
    *,
    A: SplittingConfig,
    B: SplittingConfig,
) -> None:
    """Cubes before `boundary` split lhs, and the others rhs."""
    with w.where(w.block_idx.x < boundary) as taken:
        if taken:
            split_share(w, w.block_idx.x, lhs, lhs_pieces, lhs_scales, lhs_stretches, A)
    with w.otherwise() as taken:
        if taken:
            split_share(w, w.block_idx.x - boundary, rhs, rhs_pieces, rhs_scales, rhs_stretches, B)
