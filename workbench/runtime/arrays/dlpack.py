"""Arrays of any library that speaks DLPack or the CUDA array interface."""

import collections
import ctypes
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.core.dtypes import BF16, NDArray, bits_type
from workbench.core.layouts import Layout
from workbench.gpu.device import get_gpu
from workbench.gpu.driver import DEFAULT_STREAM, Event
from workbench.runtime.arrays.base import NUMPY, Array, Library, Root, bytes_spanned, usual_strides

_DLPACK_CPU, _DLPACK_PINNED = 1, 3


class DLPack(Library):
    """Any other library. The protocol knows no current stream, so work goes on the default stream."""

    def __init__(self, namespace: Any) -> None:
        self._namespace = namespace
        self._in_use: collections.deque[tuple[Event, Any]] = collections.deque()

    def describe(self, array: Any, name: str) -> Array:
        if hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] in (_DLPACK_CPU, _DLPACK_PINNED):
            return self._on_host(_exported(array), array)
        from cuda.core.utils import StridedMemoryView

        view = StridedMemoryView.from_any_interface(array, DEFAULT_STREAM)
        strides = view.strides or Layout.dense(view.shape, view.dtype).strides
        byte_strides = tuple(stride * view.dtype.itemsize for stride in strides)
        described = self._on_device(view, view.ptr, view.device_id, view.shape, byte_strides, view.dtype)
        immutable = getattr(self._namespace, "__name__", "").startswith("jax")  # Its capsules do not say so.
        return replace(described, writable=not (view.readonly or immutable))

    def root_of(self, array: Array) -> Root:
        """A capsule hides where its memory came from, so the caller's object stands for it."""
        if not type(array.owner).__weakrefoffset__:
            return super().root_of(array)
        return Root(array.owner, lambda owner: bytes_spanned(_exported(owner)))

    def empty(self, layout: Layout, device: int | None) -> Array:
        if device is None:
            return replace(NUMPY.empty(layout, None), library=self)
        array = DeviceArray(layout, device)
        return self._on_device(array, array.address, device, layout.shape, layout.byte_strides, layout.dtype)

    def deliver(self, result: Array) -> Any:
        if result.device is None and hasattr(self._namespace, "asarray"):  # Unlike DLPack, this carries bf16.
            return self._namespace.asarray(result.owner)
        return self._namespace.from_dlpack(result.owner) if hasattr(self._namespace, "from_dlpack") else result.owner

    def keep_until_done(self, array: Array, stream: int) -> None:
        while self._in_use and self._in_use[0][0].reached:
            self._in_use.popleft()
        self._in_use.append((Event(get_gpu(array.device), stream), array.owner))


def _exported(array: Any) -> NDArray:
    """DLPack promises the array's own memory, which `__array__` does not. But NumPy takes no bf16 or fp8 through it."""
    try:
        return np.from_dlpack(array)
    except (BufferError, RuntimeError, TypeError):
        if not hasattr(array, "__array__"):
            raise
        return np.asarray(array)


class DeviceArray:
    """A result for a library that cannot make its own. It speaks DLPack."""

    def __init__(self, layout: Layout, device: int) -> None:
        self.shape, self.dtype, self.device = layout.shape, layout.dtype, device
        self._layout = layout
        self._memory = get_gpu(device).allocate(layout.nbytes, DEFAULT_STREAM)
        self.address = self._memory.address

    def __dlpack_device__(self) -> tuple[int, int]:
        return 2, self.device  # kDLCUDA

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        from cuda.core import Buffer
        from cuda.core.utils import StridedMemoryView

        gpu = get_gpu(self.device)
        if stream not in (None, -1, DEFAULT_STREAM):
            gpu.order(DEFAULT_STREAM, stream or 0)
        self._memory.consumers.add(None if stream == -1 else stream or DEFAULT_STREAM)
        with gpu.entered():
            size = max(self._layout.size, 1) * self.dtype.itemsize
            buffer = Buffer.from_handle(self.address, size, owner=self._memory)
            held = bits_type(BF16) if self.dtype == BF16 else self.dtype
            view = StridedMemoryView.from_buffer(buffer, self.shape, usual_strides(self._layout), dtype=held)
            capsule = view.__dlpack__(**options)
        if self.dtype == BF16:
            _relabel_as_bf16(capsule)
        return capsule


def _relabel_as_bf16(capsule: Any) -> None:
    """cuda.core does not export bf16, so set the type code in the DLTensor. The offsets are those of dlpack.h."""
    name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    managed = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)
    tensor = managed + (32 if name == b"dltensor_versioned" else 0)
    ctypes.c_uint8.from_address(tensor + 20).value = 4  # kDLBfloat
