"""Adds up the parts of a split K; the twin of gpu/kernels/matmul/sum.cu."""

from typing import Any

from workbench.core.precision import Precision
from workbench.emulator.kernels.axes import offsets
from workbench.emulator.kernels.sums import rounded
from workbench.emulator.lanes import Global, Value, Warp


def sum_parts(
    w: Warp,
    parts: Global,
    bias: Global,
    out: Global,
    part_count: Value,
    count: Value,
    outputs: Any,
    *,
    Types: Precision,
    Index: Any,
    OUTPUTS: int,
    CHAINS: int,
    **_: Any,
) -> None:
    """Chain c takes parts c, c + CHAINS, ..., chain 0 from the bias. The chains add up from c = 0."""
    index, chain = w.block_idx.x.astype(Index) * OUTPUTS + w.thread_idx.x, w.thread_idx.y
    with w.where(index >= count):
        w.exit()
    at = offsets(outputs, index)

    total = w.zeros(Types.accumulator)
    if Types.bias is not None:
        with w.where(chain == 0):
            total[...] = bias[at[0]]
    for part in w.range(chain, part_count, CHAINS):
        total[...] = total + parts[part * count + index]
    if CHAINS > 1:
        chains = w.shared((CHAINS, OUTPUTS), Types.accumulator)
        chains[chain, w.thread_idx.x] = total
        w.sync()  # every chain has been written
        with w.where(chain > 0):
            w.exit()
        for other in range(1, CHAINS):
            total += chains[other, w.thread_idx.x]
    out[at[1]] = rounded(total, Types.out)
