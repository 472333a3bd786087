"""The naive product: out = lhs @ rhs + bias, with both operands contiguous along k."""

from typing import Any

from workbench.core.precision import Precision
from workbench.emulator.kernels.axes import offsets
from workbench.emulator.kernels.sums import multiply_add, rounded
from workbench.emulator.lanes import Global, Value, Warp


def naive(
    w: Warp,
    lhs: Global,
    rhs: Global,
    bias: Global,
    out: Global,
    k: Value,
    count: Value,
    outputs: Any,
    *,
    Types: Precision,
    Index: Any,
    WIDTH: int,
    ACCESS: int,
    **_: Any,
) -> None:
    """Each unit computes one output, as WIDTH fma chains that are added up in order.

    Chain c takes k = c, c + WIDTH, ..., and chain 0 starts from the bias.
    """
    Accumulator = Types.accumulator
    index = (w.block_idx.x.astype(Index) * w.block_dim.y + w.thread_idx.y) * 32 + w.thread_idx.x
    with w.where(index >= count):
        w.exit()
    at = offsets(outputs, index)

    acc = [w.zeros(Accumulator) for chain in range(WIDTH)]
    if Types.bias is not None:
        acc[0] = bias[at[2]].astype(Accumulator)
    for position in range(0, k, ACCESS):
        vectors = lhs.load(at[0] + position, ACCESS), rhs.load(at[1] + position, ACCESS)
        for i, (a, b) in enumerate(zip(*vectors, strict=True)):
            chain = (position + i) % WIDTH
            acc[chain] = multiply_add(a.astype(Accumulator), b.astype(Accumulator), acc[chain])
    total = acc[0]
    if WIDTH > 1:
        total = w.zeros(Accumulator)
        for chain in range(WIDTH):
            total += acc[chain]
    out[at[3]] = rounded(total, Types.out)
