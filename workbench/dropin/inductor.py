"""Runs the kernels that `torch.compile` generates on the emulated device.

Dynamo sees the CPU tensors that are really there. Inductor is told to write Triton for them, and to compile that for
the emulated GPU.
"""

import os

import torch
import torch._inductor.config
from torch._dynamo.device_interface import CpuInterface, CudaInterface
from torch._inductor.runtime import cache_dir_utils, hints, triton_helpers, triton_heuristics

from workbench.dropin.residence import CUDA

_ASKED_OF_CUDA = ("current_device", "set_device", "device_count", "synchronize", "get_device_properties", "device")


def install() -> None:
    config = torch._inductor.config
    config.cpu_backend, config.compile_threads, config.use_static_cuda_launcher = "triton", 1, False
    # Inductor keeps the configurations that it has timed, and a real GPU must not find ours.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(cache_dir_utils.cache_dir(), "emulated")  # noqa: PTH118
    config.autotune_remote_cache = config.fx_graph_remote_cache = config.triton.autotune_pointwise = False
    config.dynamic_scale_rblock = False
    triton_helpers.set_driver_to_cpu = triton_helpers.set_driver_to_gpu = lambda: None
    for name in _ASKED_OF_CUDA:  # This class holds torch.cuda's original functions.
        setattr(CudaInterface, name, staticmethod(getattr(torch.cuda, name)))
    CudaInterface.exchange_device = CudaInterface.maybe_exchange_device = staticmethod(lambda device: 0)
    CudaInterface.get_raw_stream = staticmethod(lambda device: 0)
    # Nothing is timed, so the first of a kernel's configurations wins.
    triton_heuristics.CachingAutotuner.bench = lambda *_, **__: 1.0
    CpuInterface.raise_if_triton_unavailable = staticmethod(lambda device=None: None)
    describe = hints.DeviceProperties.create
    hints.DeviceProperties.create = lambda device: describe(CUDA)
