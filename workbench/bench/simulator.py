"""The GEMV in Numba's CUDA simulator. It runs as a script, because the simulator is chosen before numba is imported."""

import sys
import time
from typing import Any

import numpy as np
from numba import cuda

WIDTH, WARPS = 8, 4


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


if __name__ == "__main__":
    n, k = map(int, sys.argv[1:])
    random = np.random.default_rng(0)
    x, w, out = (
        random.standard_normal(k, np.float32),
        random.standard_normal((n, k), np.float32),
        np.zeros(n, np.float32),
    )
    start = time.perf_counter()
    cuda.jit(gemv)[n * WIDTH // (32 * WARPS), (32, WARPS)](x, w, out, k)
    print(1e6 * (time.perf_counter() - start))
    np.testing.assert_allclose(out, w @ x, atol=1e-3)
