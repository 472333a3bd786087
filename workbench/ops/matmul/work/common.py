"""Waves of cubes, and their traffic."""

import math
from collections import defaultdict

from workbench.core.launch import Dim3, Geometry
from workbench.core.layouts import VECTOR_BYTES, Layout, ceil_div
from workbench.core.targets import PLANE, SECTOR_BYTES, Target
from workbench.ops.matmul.matrices import Matrices, by_lines, widest_vector
from workbench.ops.matmul.scheme import LINE_BYTES, Scheme

Work = dict[str, dict[str, float]]  # "start" comes before the others, which overlap


def resident_cubes(target: Target, planes: int, registers: float, shared_bytes: int) -> int:
    geometry = Geometry(Dim3(1), Dim3(PLANE, planes), shared_bytes)
    return max(geometry.blocks_per_multiprocessor(target, registers=min(int(registers), 255)), 1)


def waves_of(cubes: int, slots: int) -> float:
    """A late wave is short, since the SMs that are done leave it their bandwidth."""
    return (2 * ceil_div(cubes, slots) + max(cubes / slots, 1)) / 3


def store_width(x: Matrices) -> int:
    """In bytes. The parts of a split go to dense scratch memory."""
    out = x.out.layout
    return VECTOR_BYTES if x.split_k > 1 and x.n % 4 == 0 else out.dtype.itemsize * widest_vector(out)


def short_runs(operand: Layout, target: Target, run: int) -> dict[str, float]:
    """Memory is slower for a cube that reads a few bytes of each line at a time."""
    own = operand.distinct_bytes / target.multiprocessors
    return {"run": own / run, "part of a cache line": own * max(LINE_BYTES / run - 1, 0)}


def stage_runs(scheme: Scheme, x: Matrices, target: Target) -> dict[str, float]:
    """Of the larger operand, and of the output."""
    b, (m, n, k), (lhs, rhs, _, out) = scheme.blueprint, scheme.block, x.layouts
    is_lhs = lhs.distinct_bytes > rhs.distinct_bytes
    operand, major, runs = (lhs, b.lhs_layout, (k, m)) if is_lhs else (rhs, b.rhs_layout, (n, k))
    run = runs[major == "col_major"]
    whole = by_lines(operand, major).shape[-1] <= run
    written = out.size / n / target.multiprocessors * (x.n > n)
    return short_runs(operand, target, 8 * LINE_BYTES if whole else run * operand.dtype.itemsize) | {
        "run written": written,
        "run written off a cache line": written * (x.n * out.dtype.itemsize % LINE_BYTES > 0),
    }


def stage_lines(scheme: Scheme, x: Matrices) -> dict[str, float]:
    """What a cube gets from L2 in one step, in 128 bytes. Some of them lie across two cache lines, or sectors."""
    b, (m, n, k) = scheme.blueprint, scheme.block
    counts: dict[str, float] = defaultdict(float)
    shares = min(m, x.m) / b.cluster[1], min(n, x.n) / b.cluster[0]
    along_k = b.lhs_layout == "row_major", b.rhs_layout == "col_major"
    for operand, lines, k_major in zip(x.lines(b), shares, along_k, strict=True):
        (pitch, step), size = operand.byte_strides[-2:], operand.dtype.itemsize
        read_in_place = step == size and pitch > LINE_BYTES and pitch % VECTOR_BYTES == 0
        requests = lines if k_major else k * math.ceil(lines * size / LINE_BYTES)
        counts["line"] += (count := lines * k * size / LINE_BYTES)
        counts["request"] += requests
        counts["request of a hot line"] += requests / max(operand.distinct_bytes / (16 * LINE_BYTES), 1)
        counts["line off a cache line"] += count * (read_in_place and pitch % LINE_BYTES > 0)
        counts["line off a sector"] += count * (read_in_place and pitch % SECTOR_BYTES > 0)
    return counts
