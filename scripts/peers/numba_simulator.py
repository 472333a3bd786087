"""Kernels for Numba's CUDA simulator. This runs as a script, because the simulator is chosen when numba is imported."""

import sys
import time
from typing import Any

import numpy as np
from numba import cuda

WIDTH, WARPS, TILE = 8, 4, 16


def gemv(x: Any, w: Any, out: Any, k: int) -> None:
    """The warp kernel's launch and order. The simulator has no shuffles, no bf16 and no fma."""
    chains = cuda.shared.array((WARPS, 32), np.float32)
    lane, plane = cuda.threadIdx.x, cuda.threadIdx.y
    column = (cuda.blockIdx.x * WARPS + plane) * (32 // WIDTH) + lane // WIDTH
    acc = np.float32(0)
    for position in range(lane % WIDTH, k, WIDTH):
        acc += x[position] * w[column, position]
    chains[plane, lane] = acc
    cuda.syncthreads()
    if lane % WIDTH == 0:
        out[column] = sum(chains[plane, lane + source] for source in range(WIDTH))


def matmul(a: Any, b: Any, out: Any, size: int) -> None:
    """The textbook kernel: a thread per output, and a square tile of each operand in shared memory."""
    lhs = cuda.shared.array((TILE, TILE), np.float32)
    rhs = cuda.shared.array((TILE, TILE), np.float32)
    x, y = cuda.threadIdx.x, cuda.threadIdx.y
    row, column = cuda.blockIdx.y * TILE + y, cuda.blockIdx.x * TILE + x
    acc = np.float32(0)
    for base in range(0, size, TILE):
        lhs[y, x], rhs[y, x] = a[row, base + x], b[base + y, column]
        cuda.syncthreads()
        for k in range(TILE):
            acc += lhs[y, k] * rhs[k, x]
        cuda.syncthreads()
    out[row, column] = acc


if __name__ == "__main__":
    name, (n, k) = sys.argv[1], map(int, sys.argv[2:])
    random = np.random.default_rng(0)
    a, b = random.standard_normal((2, n, k), np.float32)
    if name == "gemv":
        launch, a, expected = cuda.jit(gemv)[n * WIDTH // (32 * WARPS), (32, WARPS)], a[0], b @ a[0]
    else:
        launch, expected = cuda.jit(matmul)[(n // TILE, n // TILE), (TILE, TILE)], a @ b
    out = np.zeros_like(expected)
    start = time.perf_counter()
    launch(a, b, out, k)
    print(1e6 * (time.perf_counter() - start))
    np.testing.assert_allclose(out, expected, atol=1e-3)
