import sys

import numpy as np
from numba import cuda


@cuda.jit("float32(float32)", device=True)
def twice(value):
    return 2 * value


@cuda.jit("void(float32[:], float32[:], int32)")
def double(x, y, n):
    at = cuda.grid(1)
    if at < n:
        y[at] = twice(x[at])


if __name__ == "__main__":
    stream, written, read = cuda.stream(), *map(int, sys.argv[1:])
    x, result = cuda.to_device(np.arange(8, dtype="f4"), stream), np.zeros(8, "f4")
    double[1, 32, stream](x, y := cuda.device_array_like(x), written)
    double.forall(read)(y, result, read)
    cuda.synchronize()
    print(cuda.get_current_device().compute_capability, y[:2].copy_to_host(), result.sum())
