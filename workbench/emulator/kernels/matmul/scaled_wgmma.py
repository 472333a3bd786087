"""A product of quantised operands on Hopper; the twin of gpu/kernels/matmul/scaled_wgmma.cu."""

from typing import Any

from workbench.core.configs.matmul import MMA_BYTES
from workbench.core.configs.persistent import ROWS
from workbench.core.configs.scaled import ScaledWgmmaConfig
from workbench.core.dtypes import I8
from workbench.emulator.kernels.matmul.pipeline import Consumer, OutputTile, pipeline
from workbench.emulator.kernels.matmul.promotion import BlockScales, add_scaled
from workbench.emulator.kernels.matmul.scales import scales_of
from workbench.emulator.lanes import Global, Value, Warp, f32, i32
from workbench.emulator.lanes.boxes import BoundTensorMap


def scaled_wgmma(
    w: Warp,
    lhs: BoundTensorMap,
    rhs: BoundTensorMap,
    bias: Global,
    out: Global,
    out_map: Any,
    problem: Any,
    out_batch_stride: Value,
    lhs_scales: Global,
    rhs_scales: Global,
    places: Any,
    *,
    C: ScaledWgmmaConfig,
) -> None:
    """out = lhs @ rhs + bias. Scales that change along k promote each stretch, and the others come last."""
    Sum, COUNT, TILES = i32 if C.element == I8 else f32, C.tile_n // 2, C.partition
    STRETCH, STRETCHES = C.lhs_scales.stretch, C.lhs_scales.stretches
    PARTS = STRETCH * C.element.itemsize // MMA_BYTES

    def sum_(consumer: Consumer, tile: OutputTile) -> list[Value]:
        rows = scales_of(w, C.lhs_scales, 0, lhs_scales, places, tile.matrix, tile.row, problem.m, problem.k)
        columns = scales_of(w, C.rhs_scales, 1, rhs_scales, places, tile.matrix, tile.column, problem.n, problem.k)

        acc = [[w.zeros(f32) for _ in range(COUNT)] for _ in range(TILES)]
        for done, step in enumerate(tile.steps):
            consumer.wait(step)
            for turn in range(STRETCHES * TILES):
                stretch, own = divmod(turn, TILES)
                sums, k = [w.zeros(Sum) for _ in range(COUNT)], tile.at[4] + (done * STRETCHES + stretch) * STRETCH
                for part in range(PARTS):
                    sums = consumer.multiply_part(step, step, own, stretch * PARTS + part, sums)
                acc[own] = add_scaled(acc[own], BlockScales(w, rows.staged(k), columns.staged(k), ROWS * own), sums)
            consumer.release(step)

        result = []
        for own in range(TILES):
            places_of_tile = range(own * COUNT, (own + 1) * COUNT)
            start = [w.zeros(f32) if C.bias is None else tile.bias_of(i, bias, problem) for i in places_of_tile]
            result += add_scaled(start, BlockScales(w, rows.held(), columns.held(), ROWS * own), acc[own])
        return result

    pipeline(w, lhs, rhs, out, problem, out_batch_stride, sum_, C)
