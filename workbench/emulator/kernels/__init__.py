"""The shipped kernels as spec kernels: lane-level NumPy that the spec backend runs.

Each has a CUDA twin of the same name in gpu/kernels, with the same arguments, steps and bits. In both, a cube is a
thread block, a plane is a warp, a unit is a thread, and upper-case names are compile-time constants.
"""

import importlib
from collections.abc import Callable


def shipped_kernel(kernel: str) -> Callable[..., None]:
    """The function that a launch names as "file.function"."""
    module, name = kernel.rsplit(".", 1)
    function: Callable[..., None] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    return function
