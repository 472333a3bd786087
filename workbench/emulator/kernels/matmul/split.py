"""An f32 product from 16-bit pieces; the twin of gpu/kernels/matmul/split.cu."""

import functools
import math
from typing import Any

from workbench.core.configs.split import SplitConfig
from workbench.emulator.kernels.axes import offsets
from workbench.emulator.kernels.matmul.layouts import Matrix
from workbench.emulator.kernels.matmul.pipeline import Consumer, OutputTile, pipeline
from workbench.emulator.kernels.matmul.promotion import LineScales, UniformScale, add_scaled
from workbench.emulator.lanes import Global, Value, Warp, f32, fma, minimum, select
from workbench.emulator.lanes.boxes import BoundTensorMap


def repair(w: Warp, acc: list[Value], tile: OutputTile, lhs: Matrix, rhs: Matrix) -> None:
    """Infinities, NaNs and overflows all leave a total that is not finite. This sums it again, without pieces.

    The CUDA kernel stops once the chains are NaN, which changes no bits.
    """
    is_finite = [abs(total) < math.inf for total in acc]
    with w.where(~functools.reduce(Value.__and__, is_finite)) as taken:
        if taken:
            rows = [minimum(tile.place(i)[0], lhs.rows - 1) for i in (0, 2)]
            columns = [minimum(tile.place(i)[1], rhs.rows - 1) for i in range(len(acc)) if i % 4 < 2]
            chains = [w.zeros(f32) for _ in acc]
            for k in range(lhs.columns):
                a = [lhs.data[lhs.at(row, k)] for row in rows]
                b = [rhs.data[rhs.at(column, k)] for column in columns]
                chains = [fma(a[i // 2 % 2], b[i // 4 * 2 + i % 2], chain) for i, chain in enumerate(chains)]
            for total, keeps, chain in zip(acc, is_finite, chains, strict=True):
                total[...] = select(keeps, total, chain)


def split(
    w: Warp,
    lhs_pieces: BoundTensorMap,
    rhs_pieces: BoundTensorMap,
    bias: Global,
    out: Global,
    out_map: Any,
    problem: Any,
    out_batch_stride: Value,
    lhs: Global,
    rhs: Global,
    lhs_scales: Global,
    rhs_scales: Global,
    originals: Any,
    *,
    C: SplitConfig,
) -> None:
    """out = lhs @ rhs + bias. Each piece of a stretch takes one stage of the ring, and the bias comes last."""
    N, PIECES = C.tile_n, C.format.pieces

    def sum_(consumer: Consumer, tile: OutputTile) -> list[Value]:
        at = offsets(originals.batches, tile.matrix.astype(C.original_index))

        def scales_of(stretch: int) -> UniformScale | LineScales:
            if not C.format.scales_lines:
                return UniformScale(2.0 ** (-2 * C.format.shift))
            of_lhs = lhs_scales + (at[2] + stretch * originals.strides[2][1])
            of_rhs = rhs_scales + (at[3] + stretch * originals.strides[3][1])
            return LineScales(w, of_lhs, tile.row, problem.m, of_rhs, tile.column, problem.n, N)

        acc = [w.zeros(f32) for _ in range(N // 2)]
        for stretch in range(len(tile.steps) // PIECES):
            scales, steps = scales_of(stretch), tile.steps[stretch * PIECES : (stretch + 1) * PIECES]
            for step in steps:
                consumer.wait(step)
            sums = [w.zeros(f32) for _ in acc]
            for level in reversed(range(PIECES)):  # the product of pieces i and j shrinks with i + j
                for i in range(level + 1):
                    consumer.multiply(steps[i], steps[level - i], sums)
            for step in steps:
                consumer.release(step)
            acc = add_scaled(acc, scales, sums)

        def lines(data: Global, operand: int, count: Value) -> Matrix:
            line_stride, k_stride = originals.strides[operand]
            return Matrix(data, at[operand], line_stride, k_stride, count, originals.k)

        repair(w, acc, tile, lines(lhs, 0, problem.m), lines(rhs, 1, problem.n))
        return acc if C.bias is None else [total + tile.bias_of(i, bias, problem) for i, total in enumerate(acc)]

    pipeline(w, lhs_pieces, rhs_pieces, out, problem, out_batch_stride, sum_, C)
