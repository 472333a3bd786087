"""The helpers with which the modules in `schedules/` count a kernel's work for the cost model.

A kernel's `work` function counts what it asks of the busiest SM, as {resource: {item: count}}. `costs.py` multiplies
each count by the item's price in microseconds. The resource "start" runs first, and the others overlap.

An item's name is its key in `prices.json`. Since the prices are fitted, a count need only be proportional to its cost.
An item "in turn" is counted for its latency: it is what one warp does one after another, over all waves. An item that
is "not hidden", or that "nothing hides", is work that does not overlap with other work.
"""

import math
from collections import defaultdict

from workbench.core.configs.matmul import LINE_BYTES
from workbench.core.configs.scaled import bits_of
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


def waves_of(blocks: int, at_once: int) -> float:
    """How many waves a grid takes, if the GPU holds `at_once` of its blocks.

    A partial last wave counts as at least two thirds of a full one. It is shorter because idle SMs leave it their
    bandwidth.
    """
    return (2 * ceil_div(blocks, at_once) + max(blocks / at_once, 1)) / 3


def store_width(matrices: Matrices) -> int:
    """Bytes per output store. The parts of a split K go to dense scratch memory."""
    out = matrices.out.layout
    return VECTOR_BYTES if matrices.split_k > 1 and matrices.n % 4 == 0 else out.dtype.itemsize * widest_vector(out)


def short_runs(operand: Layout, target: Target, run: int) -> dict[str, float]:
    """The cost items for reading an operand only `run` contiguous bytes at a time."""
    bytes_per_sm = operand.distinct_bytes / target.multiprocessors
    return {"run": bytes_per_sm / run, "part of a cache line": bytes_per_sm * max(LINE_BYTES / run - 1, 0)}


def stage_lines(sizes: DerivedSizes, matrices: Matrices) -> dict[str, float]:
    """One block's L2 traffic in one step along k, in 128-byte cache lines and in requests.

    A line is "off" a cache line or a sector if the operand's pitch makes it straddle two. A "hot" line belongs to an
    operand so small that all SMs ask for it at once; beyond 16 cache lines, that count falls with the operand's size.
    """
    b, (m, n, k) = sizes.blueprint, sizes.block_tile
    counts: dict[str, float] = defaultdict(float)
    # The rows of lhs and columns of rhs that this block loads. The blocks of a cluster share the loads.
    shares = min(m, matrices.m) / b.cluster[1], min(n, matrices.n) / b.cluster[0]
    along_k = b.lhs_layout == "row_major", b.rhs_layout == "col_major"
    for operand, lines, k_major in zip(matrices.lines(b), shares, along_k, strict=True):
        (pitch, step), size = operand.byte_strides[-2:], bits_of(operand.dtype) / 8
        read_in_place = step == operand.dtype.itemsize and pitch > LINE_BYTES and pitch % VECTOR_BYTES == 0
        requests = lines if k_major else k * math.ceil(lines * size / LINE_BYTES)
        counts["line"] += (count := lines * k * size / LINE_BYTES)
        counts["request"] += requests
        counts["request of a hot line"] += requests / max(operand.distinct_bytes / (16 * LINE_BYTES), 1)
        counts["line off a cache line"] += count * (read_in_place and pitch % LINE_BYTES > 0)
        counts["line off a sector"] += count * (read_in_place and pitch % SECTOR_BYTES > 0)
    return counts
