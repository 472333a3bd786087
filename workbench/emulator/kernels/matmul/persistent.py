"""The persistent kernel, with the TMA loader and the wgmma tile; the twin of gpu/kernels/matmul/persistent.cu."""

from typing import Any

from workbench.core.configs.persistent import PersistentConfig
from workbench.emulator.kernels.matmul.pipeline import Consumer, OutputTile, pipeline
from workbench.emulator.lanes import Global, Value, Warp, f32
from workbench.emulator.lanes.boxes import BoundTensorMap


def persistent(
    w: Warp,
    lhs: BoundTensorMap,
    rhs: BoundTensorMap,
    bias: Global,
    out: Global,
    out_map: Any,
    problem: Any,
    out_batch_stride: Value,
    *,
    C: PersistentConfig,
) -> None:
    """out = lhs @ rhs + bias, with the mma tile's bits."""
    SUMS = C.partition * C.tile_n // 2

    def sum_(consumer: Consumer, tile: OutputTile) -> list[Value]:
        acc = [w.zeros(f32) if C.bias is None else tile.bias_of(i, bias, problem) for i in range(SUMS)]
        for step in tile.steps:
            consumer.wait(step)
            consumer.multiply(step, step, acc)
            consumer.release(step)
        return acc

    pipeline(w, lhs, rhs, out, problem, out_batch_stride, sum_, C)
