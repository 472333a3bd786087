"""The ordered GEMV: out = lhs @ rhs, with both operands contiguous along k.

Chain c of an output takes k = c, c + WIDTH, ... with fma in f32, from +0. The chains then add up from c = 0, again
from +0; a single chain is the result as it is. That order is the contract, so a tree reduction would be wrong.
"""

from typing import Any

from workbench.emulator.kernels.axes import offsets
from workbench.emulator.lanes import Global, Value, Warp, f32, fma


def gemv_ordered(
    w: Warp,
    lhs: Global,
    rhs: Global,
    out: Global,
    k: Value,
    n: Value,
    rhs_stride: Value,
    out_stride: Value,
    row_count: Value,
    rows: Any,
    *,
    Index: Any,
    WARPS: int,
    WIDTH: int,
    **_: Any,
) -> None:
    """Each lane runs one chain, so a plane computes 32 / WIDTH columns."""
    row = w.block_idx.z.astype(Index) * w.grid_dim.y + w.block_idx.y
    with w.where(row >= row_count):
        w.exit()
    at = offsets(rows, row)
    lane = w.thread_idx.x
    chain = lane % WIDTH
    column = (w.block_idx.x.astype(Index) * WARPS + w.thread_idx.y) * (32 // WIDTH) + lane // WIDTH
    line = at[1] + column * rhs_stride
    inside = column < n

    acc = w.zeros(f32)
    for base in range(0, k, WIDTH):
        position = chain + Index.type(base)
        with w.where(inside & (position < k)):
            acc[...] = fma(lhs[at[0] + position].astype(f32), rhs[line + position].astype(f32), acc)
    total = acc
    if WIDTH > 1:
        total = w.zeros(f32)
        for source in range(WIDTH):
            total += w.shuffle(acc, lane - chain + source)
    with w.where(inside & (chain == 0)):
        out[at[2] + column * out_stride] = total
