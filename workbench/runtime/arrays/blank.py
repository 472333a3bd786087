"""Arrays of zeros that take no memory until they are touched."""

import mmap

import numpy as np

from workbench.core.dtypes import NDArray
from workbench.core.errors import Unavailable
from workbench.core.layouts import VECTOR_BYTES, Layout, round_up
from workbench.runtime.arrays.base import BASE_ALIGNMENT, NUMPY, Array


def blank_bytes(size: int) -> NDArray:
    """NumPy's own zeros would come in huge pages, and a block's scattered accesses would then fill many of those."""
    try:
        return np.frombuffer(mmap.mmap(-1, size + 1, access=mmap.ACCESS_COPY), np.uint8)[:size]
    except (OSError, OverflowError):
        raise Unavailable(f"this machine cannot map an array of {size:,} bytes. Estimate a smaller problem.") from None


def blank_array(layout: Layout) -> Array:
    """An array of zeros with exactly this layout."""
    size = layout.dtype.itemsize
    start = layout.alignment % VECTOR_BYTES + round_up(-layout.span.start * size, BASE_ALIGNMENT)
    memory = blank_bytes(start + layout.span.stop * size)
    host = np.ndarray(layout.shape, layout.dtype, memory, start, layout.byte_strides)
    return Array(layout, memory.ctypes.data + start, NUMPY, memory, None, host, start)
