"""CuPy's arrays. This module is imported only once CuPy has been."""

from collections.abc import Callable
from typing import Any

import cupy

from workbench.core.layouts import VECTOR_BYTES, Layout
from workbench.runtime.arrays.base import GLANCES, Array, Library, usual_strides

GLANCES[cupy.ndarray] = lambda a: (a.shape, a.strides, a.dtype, a.data.device_id)


class CuPy(Library):
    def describe(self, array: Any, name: str) -> Array:
        return self._on_device(array, array.data.ptr, array.data.device_id, array.shape, array.strides, array.dtype)

    def allocator(self, layout: Layout, device: int | None) -> Callable[[], Any]:
        size = layout.dtype.itemsize
        strides = tuple(stride * size for stride in usual_strides(layout))

        def allocate() -> Any:
            with cupy.cuda.Device(device):
                return cupy.ndarray(layout.shape, layout.dtype, cupy.cuda.alloc(layout.nbytes), strides)

        return allocate

    def address_of(self, array: Any) -> int:
        return int(array.data.ptr)

    def address_reader(self, array: Any) -> Callable[[Any], int | None]:
        dtype, device = array.dtype, array.data.device_id

        def address_of(other: Any) -> int | None:
            is_alike = other.dtype == dtype and other._c_contiguous and (data := other.data).device_id == device
            return data.ptr if is_alike and data.ptr % VECTOR_BYTES == offset else None

        offset = array.data.ptr % VECTOR_BYTES
        return address_of

    def current_stream(self, device: int) -> int:
        return int(cupy.cuda.get_current_stream(device).ptr)
