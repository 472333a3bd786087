"""`Kernel`: a user's own spec, CUDA, PTX, Triton or numba-cuda kernel."""

from workbench.runtime.kernels.base import Kernel

__all__ = ["Kernel"]
