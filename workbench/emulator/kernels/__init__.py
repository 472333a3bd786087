"""The shipped spec kernels. Each has a twin of the same name in gpu/kernels."""

import importlib
from collections.abc import Callable


def shipped_kernel(kernel: str) -> Callable[..., None]:
    """The function that a launch names as "file.function"."""
    module, name = kernel.rsplit(".", 1)
    function: Callable[..., None] = getattr(importlib.import_module(f"{__name__}.{module}"), name)
    return function
