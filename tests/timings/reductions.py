"""Reductions, scans, row normalisations, atomics and sorting."""

import functools

import numpy as np
import triton
import triton.language as tl

from tests.timings.launches import Array, Output, cuda_launch, family, table, tiles, triton_launch

cuda = functools.partial(cuda_launch, "reductions.cu")


@family(
    problems=table("n", 2**15, 2**16, 2**19, 3 * 2**20, 2**25),
    versions=table(
        "tree threads items",
        *[("DIVERGENT", 1024, 1), ("CONFLICTING", 512, 2), ("SEQUENTIAL", 256, 4)],
        *[("SHUFFLES", 128, 1), ("SHUFFLES", 256, 16), ("SHUFFLES", 64, 256)],
    ),
    reference=lambda x, out: x.sum(keepdims=True),
    tolerance=1e-4,
)
def total(n, tree, threads, items):
    grid = tiles(n, threads * items)
    return cuda(f"total<{tree}, {threads}, {items}>", grid, threads, Array((n,), low=0), Output((1,)))


@triton.jit
def column_sum_kernel(x, out, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for top in range(tl.program_id(1) * ROWS, rows, tl.num_programs(1) * ROWS):
        sums += tl.load(x + (top + tl.arange(0, ROWS))[:, None] * columns + column)
    tl.atomic_add(out + column, tl.sum(sums, 0), sem="relaxed")


@family(
    problems=table("rows columns", (256, 256), (128, 512), (2048, 1024), (65536, 256), (4096, 12288)),
    versions=table(
        "ROWS COLUMNS splits num_warps",
        *[(1, 128, 1, 4), (128, 4, 1, 4), (64, 32, 1, 8), (16, 128, 8, 4), (8, 256, 64, 4), (1, 64, 128, 1)],
    ),
    reference=lambda x, *_: x.sum(0),
    tolerance=1e-4,
)
def column_sum(rows, columns, splits, **version):
    grid = tiles(columns, version["COLUMNS"]), min(splits, tiles(rows, version["ROWS"]))
    return triton_launch(column_sum_kernel, grid, Array((rows, columns)), Output((columns,)), rows, columns, **version)


@family(
    problems=table("rows columns", (32, 1024), (64, 512), (128, 8192), (4096, 512), (16384, 2048)),
    versions=table(
        "scan threads", ("THREAD", 32), ("WARP", 32), ("WARP", 512), ("BLOCK", 64), ("BLOCK", 256), ("BLOCK", 512)
    ),
    reference=lambda x, *_: x.cumsum(1),
    tolerance=1e-4,
)
def row_scan(rows, columns, scan, threads):
    team = {"THREAD": 1, "WARP": 32, "BLOCK": threads}[scan]
    args = Array((rows, columns)), Output((rows, columns)), columns
    return cuda(f"row_scan<{scan}_SCAN, {threads}>", tiles(rows * team, threads), threads, *args)


@triton.jit
def cumsum_kernel(x, out, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    starts = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None] * columns
    carry = tl.zeros((ROWS, 1), tl.int32)
    for left in range(0, columns, COLUMNS):
        column = left + tl.arange(0, COLUMNS)[None, :]
        values = tl.load(x + starts + column, column < columns, 0)
        tl.store(out + starts + column, carry + tl.cumsum(values, 1), column < columns)
        carry += tl.sum(values, 1, keep_dims=True)


@family(
    problems=table("rows columns", (32, 304), (32, 1024), (64, 32768), (8192, 256), (4096, 10000)),
    versions=table(
        "ROWS COLUMNS num_warps", (1, 32, 1), (1, 512, 4), (1, 4096, 8), (4, 256, 4), (32, 16, 4), (16, 512, 8)
    ),
    reference=lambda x, *_: x.cumsum(1),
    tolerance=0,
)
def cumsum(rows, columns, **version):
    args = Array((rows, columns), "int32", 0, 100), Output((rows, columns), "int32"), columns
    return triton_launch(cumsum_kernel, tiles(rows, version["ROWS"]), *args, **version)


@triton.jit
def softmax_kernel(x, out, columns, BLOCK: tl.constexpr, WHOLE_ROW: tl.constexpr):
    x += tl.program_id(0) * columns
    out += tl.program_id(0) * columns
    at = tl.arange(0, BLOCK)
    if WHOLE_ROW:
        row = tl.load(x + at, at < columns, -float("inf"))
        weights = tl.exp(row - tl.max(row))
        tl.store(out + at, weights / tl.sum(weights), at < columns)
    else:
        peak, total = -float("inf"), 0.0
        for left in range(0, columns, BLOCK):
            part = tl.load(x + left + at, left + at < columns, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(part))
            total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(part - new_peak))
            peak = new_peak
        for left in range(0, columns, BLOCK):
            inside = left + at < columns
            tl.store(out + left + at, tl.exp(tl.load(x + left + at, inside) - peak) / total, inside)


@family(
    problems=table("rows columns", (4, 400), (64, 512), (16384, 128), (256, 8192), (12288, 3072)),
    versions=table("chunk num_warps", (None, 1), (None, 4), (None, 16), (64, 1), (256, 8), (2048, 4)),
    reference=lambda x, *_: np.exp(x) / np.exp(x).sum(1, keepdims=True),
)
def softmax(rows, columns, chunk, num_warps):
    args = Array((rows, columns), low=-5, high=5), Output((rows, columns)), columns
    block = chunk or triton.next_power_of_2(columns)
    return triton_launch(softmax_kernel, rows, *args, BLOCK=block, WHOLE_ROW=chunk is None, num_warps=num_warps)


@family(
    problems=table("rows columns", (4, 1100), (32, 768), (8192, 256), (128, 16384), (8192, 5120)),
    versions=table("threads unroll", (32, 1), (32, 8), (128, 1), (128, 4), (512, 4), (1024, 1)),
    reference=lambda x, scale, *_: (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * scale,
)
def layer_norm(rows, columns, threads, unroll):
    args = Array((rows, columns)), Array((columns,)), Output((rows, columns)), columns
    return cuda(f"layer_norm<{threads}, {unroll}>", rows, threads, *args)


@triton.jit
def rms_norm_kernel(x, scale, out, rows, COLUMNS: tl.constexpr, STAGES: tl.constexpr):
    at = tl.arange(0, COLUMNS)
    scales = tl.load(scale + at).to(tl.float32)
    for row in tl.range(tl.program_id(0), rows, tl.num_programs(0), num_stages=STAGES):
        values = tl.load(x + row * COLUMNS + at).to(tl.float32)
        tl.store(out + row * COLUMNS + at, values * tl.rsqrt(tl.sum(values * values) / COLUMNS + 1e-5) * scales)


@family(
    problems=table("rows columns", (144, 256), (16, 4096), (16384, 256), (1024, 4096), (16384, 4096)),
    versions=table(
        "max_blocks STAGES num_warps", (None, 1, 1), (None, 1, 4), (None, 1, 32), (132, 1, 4), (132, 4, 4), (528, 3, 8)
    ),
    reference=lambda x, scale, *_: x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-5) * scale,
    tolerance=1e-2,
)
def rms_norm(rows, columns, max_blocks, **version):
    args = Array((rows, columns), "bfloat16"), Array((columns,), "bfloat16"), Output((rows, columns), "bfloat16"), rows
    return triton_launch(rms_norm_kernel, min(rows, max_blocks or rows), *args, COLUMNS=columns, **version)


@family(
    problems=table("n bins", (5000, 50), (2**15, 256), (2**21, 8), (2**21, 1024), (2**25, 256)),
    versions=table(
        "copies threads max_blocks",
        *[(0, 256, None), (1, 256, None), (1, 128, 132), (1, 512, 528), (8, 1024, 264), (8, 256, 32)],
    ),
    reference=lambda keys, counts, n, bins: np.bincount(keys, minlength=bins),
    tolerance=0,
)
def histogram(n, bins, copies, threads, max_blocks):
    grid = min(triton.cdiv(n, threads), max_blocks or n)
    args = Array((n,), "int32", 0, bins), Output((bins,), "int32"), n, bins
    return cuda(f"histogram<{copies}>", grid, threads, *args, shared_bytes=4 * copies * bins)


@triton.jit
def scatter_add_kernel(x, targets, out, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr, ORDER: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    tl.atomic_add(out + tl.load(targets + rows) * width + columns, tl.load(x + rows * width + columns), sem=ORDER)


@family(
    problems=table(
        "n targets width", (256, 10, 64), (512, 128, 64), (2**14, 16, 64), (2**13, 2**12, 256), (2**18, 2**18, 128)
    ),
    versions=table(
        "ROWS COLUMNS ORDER num_warps",
        *[(1, 64, "relaxed", 1), (16, 64, "relaxed", 4), (16, 64, "acq_rel", 4)],
        *[(128, 1, "relaxed", 4), (64, 8, "relaxed", 4), (256, 32, "relaxed", 4)],
    ),
    reference=lambda x, targets, out, width: np.eye(len(out))[targets].T @ x,
)
def scatter_add(n, targets, width, **version):
    grid = tiles(n, version["ROWS"]), tiles(width, version["COLUMNS"])
    args = Array((n, width)), Array((n,), "int32", 0, targets), Output((targets, width)), width
    return triton_launch(scatter_add_kernel, grid, *args, **version)


@family(
    problems=table("rows columns", (2, 256), (16, 256), (128, 4096), (8192, 128), (16384, 1024)),
    versions=table("shared threads", (1, 32), (1, 128), (1, 512), (1, 1024), (0, 64), (0, 512)),
    reference=lambda x, *_: np.sort(x),
    tolerance=0,
)
def bitonic_sort(rows, columns, shared, threads):
    args = Array((rows, columns)), Output((rows, columns)), columns
    return cuda(f"bitonic_sort<{shared}>", rows, threads, *args, shared_bytes=4 * columns * shared)


FAMILIES = [total, column_sum, row_scan, cumsum, softmax, layer_norm, rms_norm, histogram, scatter_add, bitonic_sort]
