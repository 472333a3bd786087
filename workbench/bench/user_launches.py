"""The host's time to launch a user's kernel on a GPU, beside the launchers of CuPy and Triton."""

import importlib.util
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from workbench.bench.results import Measurement
from workbench.bench.timing import host_times
from workbench.runtime.kernel import Kernel

_SIZE = 256
_ADD = """extern "C" __global__ void add(const float* x, const float* y, float* z, int n) {
  if (threadIdx.x < n) z[threadIdx.x] = x[threadIdx.x] + y[threadIdx.x];
}"""


def time_user_launches() -> Iterator[Measurement]:
    x, y, z = torch.randn(3, _SIZE, device="cuda")
    contests: dict[str, dict[str, Any]] = {}
    if importlib.util.find_spec("cupy"):
        import cupy

        ours, theirs = Kernel.from_cuda(_ADD), cupy.RawKernel(_ADD, "add")
        a, b, c, n = *map(cupy.asarray, (x, y, z)), np.int32(_SIZE)
        peer = {"CuPy": lambda: theirs((1,), (_SIZE,), (a, b, c, n))}
        contests["a CUDA kernel, torch tensors"] = {"product": lambda: ours.launch(1, _SIZE, x, y, z, _SIZE), **peer}
        contests["a CUDA kernel, CuPy arrays"] = {"product": lambda: ours.launch(1, _SIZE, a, b, c, n), **peer}
    if importlib.util.find_spec("triton"):
        from workbench.bench.triton_add import add

        kernel = Kernel.from_triton(add)
        contests["a Triton kernel"] = {
            "product": lambda: kernel.launch((1,), x, y, z, _SIZE, BLOCK=_SIZE),
            "Triton": lambda: add[(1,)](x, y, z, _SIZE, BLOCK=_SIZE),
        }
    for case, contest in contests.items():
        times = host_times(contest)
        yield Measurement("host time", case, times.pop("product"), times)
