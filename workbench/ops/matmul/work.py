"""The helpers with which the modules in `schedules/` count a kernel's work for the cost model.

A kernel's `work` function counts what it asks of the busiest SM, as {resource: {item: count}}. `costs.py` multiplies
each count by the item's price in microseconds. The resource "start" runs first, and the others overlap.
"""

import math
from collections import defaultdict

from workbench.core.configs.matmul import LINE_BYTES
from workbench.core.launch import Dim3, Geometry
from workbench.core.layouts import VECTOR_BYTES, Layout, ceil_div
from workbench.core.targets import SECTOR_BYTES, WARP_SIZE, Target
from workbench.ops.matmul.matrices import Matrices, widest_vector
from workbench.ops.matmul.sizes import DerivedSizes

Work = dict[str, dict[str, float]]


def resident_blocks(target: Target, warps: int, registers: float, shared_bytes: int) -> int:
    """The occupancy: how many such blocks fit on an SM at once."""
    geometry = Geometry(Dim3(1), Dim3(WARP_SIZE, warps), shared_bytes)
    return max(geometry.blocks_per_multiprocessor(target, registers=min(int(registers), 255)), 1)


def waves_of(blocks: int, slots: int) -> float:
    """How many waves a grid takes. A partial last wave counts less, since idle SMs leave it their bandwidth."""
    return (2 * ceil_div(blocks, slots) + max(blocks / slots, 1)) / 3


def store_width(matrices: Matrices) -> int:
    """Bytes per output store. The parts of a split K go to dense scratch memory."""
    out = matrices.out.layout
    return VECTOR_BYTES if matrices.split_k > 1 and matrices.n % 4 == 0 else out.dtype.itemsize * widest_vector(out)


def short_runs(operand: Layout, target: Target, run: int) -> dict[str, float]:
    """The penalty for reading an operand only `run` contiguous bytes at a time."""
    own = operand.distinct_bytes / target.multiprocessors
    return {"run": own / run, "part of a cache line": own * max(LINE_BYTES / run - 1, 0)}


def stage_lines(sizes: DerivedSizes, matrices: Matrices) -> dict[str, float]:
    """One block's L2 traffic in one step along k, in 128-byte lines and in requests.

    Misaligned lines straddle two cache lines or two sectors. A hot line belongs to an operand so small that all SMs ask
    for it at once.
    """
    b, (m, n, k) = sizes.blueprint, sizes.block_tile
    counts: dict[str, float] = defaultdict(float)
    shares = min(m, matrices.m) / b.cluster[1], min(n, matrices.n) / b.cluster[0]
    along_k = b.lhs_layout == "row_major", b.rhs_layout == "col_major"
    for operand, lines, k_major in zip(matrices.lines(b), shares, along_k, strict=True):
        (pitch, step), size = operand.byte_strides[-2:], operand.dtype.itemsize
        read_in_place = step == size and pitch > LINE_BYTES and pitch % VECTOR_BYTES == 0
        requests = lines if k_major else k * math.ceil(lines * size / LINE_BYTES)
        counts["line"] += (count := lines * k * size / LINE_BYTES)
        counts["request"] += requests
        counts["request of a hot line"] += requests / max(operand.distinct_bytes / (16 * LINE_BYTES), 1)
        counts["line off a cache line"] += count * (read_in_place and pitch % LINE_BYTES > 0)
        counts["line off a sector"] += count * (read_in_place and pitch % SECTOR_BYTES > 0)
    return counts
