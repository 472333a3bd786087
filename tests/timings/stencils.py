"""Stencils and convolutions in one, two and three dimensions."""

import functools

import numpy as np
import triton
import triton.language as tl
from numpy.lib.stride_tricks import sliding_window_view

from tests.timings.launches import Array, Output, cuda_launch, family, table, tiles, triton_launch

cuda = functools.partial(cuda_launch, "stencils.cu")


def correlate(x, weights):
    return np.tensordot(sliding_window_view(x, weights.shape), weights, weights.ndim)


def neighbours(dimensions):
    """Return weights that are 1 for the points that share a face with the centre."""
    return np.abs(np.indices((3,) * dimensions) - 1).sum(0) == 1


@family(
    problems=table("height width", (128, 256), (256, 256), (768, 768), (1024, 2048), (6144, 6144)),
    versions=table("across down rows", (32, 8, 1), (256, 1, 1), (2, 64, 1), (8, 4, 1), (128, 2, 8), (32, 1, 32)),
    reference=lambda x, *_: correlate(x, neighbours(2) / 4),
)
def jacobi(height, width, across, down, rows):
    args = Array((height + 2, width + 2)), Output((height, width)), width
    return cuda(f"jacobi<{rows}>", (tiles(width, across), tiles(height, down * rows)), (across, down), *args)


@family(
    problems=table("size side", (128, 5), (128, 7), (1024, 5), (1280, 15), (5120, 7)),
    versions=table("rows shared", (1, 0), (4, 0), (16, 0), (1, 1), (4, 1), (16, 1)),
    reference=lambda x, weights, *_: correlate(x, weights),
)
def convolution(size, side, rows, shared):
    args = Array((size + side - 1,) * 2), Array((side, side)), Output((size, size)), size
    return cuda(f"convolution<{side}, {rows}, {shared}>", (tiles(size, 32), tiles(size, 8 * rows)), (32, 8), *args)


@family(
    problems=table("side", 32, 32, 64, 96, 288),
    versions=table("across down depth", (32, 8, 1), (32, 1, 1), (2, 32, 1), (16, 16, 4), (32, 4, 32), (4, 8, 16)),
    reference=lambda x, *_: correlate(x, neighbours(3)) - 6 * x[1:-1, 1:-1, 1:-1],
    tolerance=1e-12,
)
def laplacian(side, across, down, depth):
    grid = tiles(side, across), tiles(side, down), tiles(side, depth)
    args = Array((side + 2,) * 3, "float64"), Output((side,) * 3, "float64"), side
    return cuda(f"laplacian<{depth}>", grid, (across, down), *args)


@triton.jit
def fir_kernel(x, weights, out, taps, BLOCK: tl.constexpr, UNROLL: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    sums = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, taps, UNROLL):
        for tap in tl.static_range(UNROLL):
            sums += tl.load(weights + first + tap) * tl.load(x + at + first + tap)
    tl.store(out + at, sums)


@family(
    problems=table("n taps", (8192, 16), (2**14, 32), (2**17, 512), (2**21, 16), (2**25, 16)),
    versions=table(
        "BLOCK UNROLL num_warps", (32, 1, 1), (128, 8, 4), (1024, 1, 4), (1024, 8, 8), (4096, 1, 2), (4096, 4, 16)
    ),
    reference=lambda x, weights, *_: correlate(x, weights),
)
def fir(n, taps, **version):
    args = Array((n + taps - 1,)), Array((taps,)), Output((n,)), taps
    return triton_launch(fir_kernel, tiles(n, version["BLOCK"]), *args, **version)


FAMILIES = [jacobi, convolution, laplacian, fir]
