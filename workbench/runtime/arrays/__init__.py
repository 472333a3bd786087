"""NumPy, torch, CuPy and DLPack arrays in; the same kind of array out."""

import functools
import importlib
import sys
from typing import Any

import numpy as np

from workbench.runtime.arrays.base import NUMPY, Array, Library
from workbench.runtime.arrays.dlpack import DLPack


def as_array(array: Any, name: str) -> Array:
    return library_of(array).describe(array, name)


def is_intercepted(*operands: Any) -> bool:
    """Whether an operation on these must go through the dispatcher of their library, as for torch's autograd."""
    return any(library_of(operand).is_intercepted(operand) for operand in operands)


def library_of(array: Any) -> Library:
    if isinstance(array, np.ndarray | np.generic):
        return NUMPY
    for module, kind, library in (("torch", "Tensor", "Torch"), ("cupy", "ndarray", "CuPy")):
        if module in sys.modules and isinstance(array, getattr(sys.modules[module], kind)):
            return _own_library(module, library)
    if hasattr(array, "__array_namespace__"):
        return _through_dlpack(array.__array_namespace__())
    if hasattr(array, "__dlpack__") or hasattr(array, "__cuda_array_interface__"):
        return _through_dlpack(sys.modules.get(type(array).__module__.partition(".")[0]))
    return NUMPY


@functools.cache
def _own_library(module: str, name: str) -> Library:
    library: Library = getattr(importlib.import_module(f"{__name__}.{module}"), name)()
    return library


_through_dlpack = functools.cache(DLPack)
