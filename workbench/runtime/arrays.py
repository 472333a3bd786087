"""NumPy, torch, CuPy and DLPack arrays in; the same kind of array out."""

import collections
import ctypes
import functools
import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from workbench.core.dtypes import BF16, DType, NDArray, bits_type, integer_type
from workbench.core.layouts import Layout, Scalar, Shape, alignment_of
from workbench.gpu.device import DEFAULT_STREAM, Allocation, Event, get_gpu

BASE_ALIGNMENT = 256  # of cudaMalloc, and by convention of a host array's base
_DLPACK_CPU, _DLPACK_PINNED = 1, 3


@dataclass(frozen=True)
class Array:
    """An operand, whichever library it came from."""

    layout: Layout
    address: int  # of element 0; for a Scalar, its bits
    library: "Library"
    owner: Any  # keeps the memory alive; normally the caller's own object
    device: int | None = None  # None on the host
    host: NDArray | None = None  # the elements, if on the host: native, and aligned to their size
    offset: int = 0  # of element 0 from an address that counts as aligned, in bytes
    writable: bool = True
    original: NDArray | None = None  # the caller's array, if `host` had to be a copy

    @property
    def byte_span(self) -> range:
        span, size = self.layout.span, self.layout.dtype.itemsize
        return range(self.address + span.start * size, self.address + span.stop * size)

    @property
    def place(self) -> str:
        return "the host" if self.device is None else f"GPU {self.device}"

    @property
    def overlaps_itself(self) -> bool:
        if (data := self.original) is None:
            return self.layout.overlaps_itself
        return Layout((*data.shape, data.itemsize), (*data.strides, 1), np.dtype(np.uint8)).overlaps_itself

    @property
    def shares_memory_with_owner(self) -> bool:
        if self.library is not NUMPY or self.layout.size == 0:
            return True
        return bool(np.may_share_memory(self.host if self.original is None else self.original, self.owner))

    def mark_written(self) -> None:
        if self.original is not None:
            self.original[...] = self.host
        self.library.mark_written(self.owner)


class Library:
    """How one family of arrays is read and made. This base class is NumPy, which also takes lists and numbers."""

    def describe(self, array: Any, name: str) -> Array:
        if isinstance(array, np.ma.MaskedArray):
            raise TypeError(f"{name} is a masked array, and its mask would be lost. Pass {name}.filled(value).")
        if array is None:
            raise TypeError(f"{name} is None. Pass an array.")
        try:
            data = np.asarray(array)
        except ValueError as error:
            raise ValueError(f"{name} is not an array: {error}") from None
        return self._on_host(data, array)

    def _on_host(self, data: NDArray, owner: Any, offset: int | None = None) -> Array:
        size = max(data.itemsize, 1)
        if not (data.dtype.isnative and data.flags.aligned) or any(stride % size for stride in data.strides):
            clean = self._on_host(_native_copy(data), owner)
            return replace(clean, original=data, writable=data.flags.writeable)
        address = data.ctypes.data
        offset = address - _base_of(data).ctypes.data if offset is None else offset
        offset -= offset % size
        layout = Layout(data.shape, tuple(stride // size for stride in data.strides), data.dtype, alignment_of(offset))
        return Array(layout, address, self, owner, None, data, offset, data.flags.writeable)

    def _on_device(self, owner: Any, address: int, device: int, shape: Shape, strides: Shape, dtype: DType) -> Array:
        """`strides` count bytes."""
        size = dtype.itemsize
        if not dtype.isnative or any(count % size for count in (address, *strides)):
            raise ValueError(f"a device array of {dtype} is not aligned to its {size}-byte elements. Copy it first.")
        layout = Layout(shape, tuple(stride // size for stride in strides), dtype, alignment_of(address))
        return Array(layout, address, self, owner, device, offset=address)

    def allocator(self, layout: Layout, device: int | None) -> Callable[[], Any]:
        """Makes new arrays of a dense layout."""
        strides = [stride * layout.dtype.itemsize for stride in _usual_strides(layout)]
        return lambda: np.ndarray(layout.shape, layout.dtype, strides=strides)

    def empty(self, layout: Layout, device: int | None) -> Array:
        return self.describe(self.allocator(layout, device)(), "the result")

    def address_of(self, array: Any) -> int:
        """The address of an array from `allocator`."""
        return self.describe(array, "the result").address

    def deliver(self, result: Array) -> Any:
        """What the caller gets for an array that `empty` made."""
        return result.owner

    def recogniser(self, *operands: Any) -> Callable[..., bool]:
        """A quick test that (a, b, out, bias) look like these, addresses apart."""
        expected = [GLANCES[type(operand)](operand) for operand in operands]

        def recognise(*given: Any) -> bool:
            try:
                return [GLANCES[type(operand)](operand) for operand in given] == expected
            except (KeyError, RuntimeError):  # an unusual array: the full path knows what to say
                return False

        return recognise

    def current_stream(self, device: int) -> int:
        return DEFAULT_STREAM

    def keep_until_done(self, array: Array, stream: int) -> None:
        """Keep memory from being reused while work queued on `stream` needs it. Stream-ordered pools see to that."""

    def mark_written(self, array: Any) -> None:
        pass


class Torch(Library):
    def __init__(self) -> None:
        import torch
        from torch.autograd import forward_ad

        self._torch, self._forward_ad = torch, forward_ad
        self.mark_written = torch.autograd.graph.increment_version  # type: ignore[method-assign]
        self.address_of = torch.Tensor.data_ptr  # type: ignore[method-assign]
        if torch.version.cuda:  # torch.cuda.current_stream takes longer than a launch; Triton uses this one too
            self.current_stream = torch._C._cuda_getCurrentRawStream  # type: ignore[method-assign]
        grad_enabled = torch.is_grad_enabled

        def glance(t: Any) -> Hashable:
            gradient = (t.requires_grad and grad_enabled()) or forward_ad._current_level >= 0
            return t.shape, t.stride(), t.dtype, t.get_device(), gradient or t.is_neg()

        GLANCES.update({torch.Tensor: glance, torch.nn.Parameter: glance})

    def describe(self, array: Any, name: str) -> Array:
        torch = self._torch
        if array.layout != torch.strided or array.is_nested or not (array.is_cpu or array.is_cuda):
            raise TypeError(f"{name} is not a dense CPU or CUDA tensor: it is {array.layout} on {array.device}.")
        if (array.requires_grad and torch.is_grad_enabled()) or self._forward_ad.unpack_dual(array).tangent is not None:
            raise ValueError(
                f"{name} carries a gradient, which would be lost: autograd does not see these kernels. "
                f"Pass {name}.detach(), or call under torch.no_grad()."
            )
        if array.is_neg() or array.is_conj():  # the memory does not hold the values
            return replace(self.describe(array.resolve_neg().resolve_conj(), name), writable=False)
        try:
            dtype = np.dtype(str(array.dtype).removeprefix("torch."))
        except TypeError:
            raise TypeError(f"{name} has the element type {array.dtype}, which is not supported.") from None
        if array.numel() and not array.data_ptr():
            raise TypeError(f"{name} has no memory: it wraps other tensors, or was freed. Pass a plain tensor.")
        if array.is_cuda:
            strides = tuple(stride * dtype.itemsize for stride in array.stride())
            return self._on_device(array, array.data_ptr(), array.get_device(), tuple(array.shape), strides, dtype)
        plain = array.detach()
        if dtype.isbuiltin != 1:  # NumPy has no such type of its own, so it crosses as bits
            plain = plain.view(torch.int16 if dtype == BF16 else torch.uint8)
        return self._on_host(plain.numpy().view(dtype), array, array.storage_offset() * dtype.itemsize)

    def allocator(self, layout: Layout, device: int | None) -> Callable[[], Any]:
        torch = self._torch
        like = torch.empty(0, dtype=getattr(torch, layout.dtype.name), device="cpu" if device is None else device)
        shape, strides, dtype = layout.shape, _usual_strides(layout), like.dtype
        anywhere = functools.partial(like.new_empty_strided, shape, strides)
        if device is None:
            return anywhere
        # What torch.compile's own code calls: it takes half the time, but knows just the current device.
        here, current = torch._C._dynamo.guards._empty_strided_cuda, torch._C._cuda_getDevice
        return lambda: here(shape, strides, dtype) if current() == device else anywhere()

    def recogniser(self, *operands: Any) -> Callable[..., bool]:
        """torch.compile's guard compares types, devices, dispatch keys, sizes and strides in one native call."""
        _, second, *others = operands
        tensors = [operand for operand in operands if isinstance(operand, self._torch.Tensor)]
        if len({*map(id, tensors)}) < len(tensors):  # which a guard refuses
            return super().recogniser(*operands)
        sizes, strides = [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors]
        guards = self._torch._C._dynamo.guards
        alike = guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
        tracked, grad_enabled = any(t.requires_grad for t in tensors), self._torch.is_grad_enabled
        scalar, forward_ad = integer_type(second) if type(second) is int else None, self._forward_ad
        no_out, no_bias = (operand is None for operand in others)

        def recognise(a: Any, b: Any, out: Any, bias: Any) -> Any:
            if (out is None) != no_out or (bias is None) != no_bias:
                return False
            if (tracked and grad_enabled()) or forward_ad._current_level >= 0:
                return False
            if scalar is not None:
                return type(b) is int and integer_type(b) is scalar and (alike(a) if no_out else alike(a, out))
            if no_bias:
                return alike(a, b) if no_out else alike(a, b, out)
            return alike(a, b, bias) if no_out else alike(a, b, out, bias)

        return recognise


class CuPy(Library):
    def __init__(self) -> None:
        import cupy

        self._cupy = cupy
        GLANCES[cupy.ndarray] = lambda a: (a.shape, a.strides, a.dtype, a.data.device_id)

    def describe(self, array: Any, name: str) -> Array:
        return self._on_device(array, array.data.ptr, array.data.device_id, array.shape, array.strides, array.dtype)

    def allocator(self, layout: Layout, device: int | None) -> Callable[[], Any]:
        cupy, size = self._cupy, layout.dtype.itemsize
        strides = tuple(stride * size for stride in _usual_strides(layout))

        def allocate() -> Any:
            with cupy.cuda.Device(device):
                return cupy.ndarray(layout.shape, layout.dtype, cupy.cuda.alloc(layout.nbytes), strides)

        return allocate

    def address_of(self, array: Any) -> int:
        return int(array.data.ptr)

    def current_stream(self, device: int) -> int:
        return int(self._cupy.cuda.get_current_stream(device).ptr)


class DLPack(Library):
    """Any other library. The protocol knows no current stream, so work goes on the default stream."""

    def __init__(self, namespace: Any) -> None:
        self._namespace = namespace
        self._in_use: collections.deque[tuple[Event, Any]] = collections.deque()

    def describe(self, array: Any, name: str) -> Array:
        if hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] in (_DLPACK_CPU, _DLPACK_PINNED):
            return self._on_host(np.asarray(array) if hasattr(array, "__array__") else np.from_dlpack(array), array)
        from cuda.core.utils import StridedMemoryView

        view = StridedMemoryView.from_any_interface(array, DEFAULT_STREAM)
        strides = view.strides or Layout.dense(view.shape, view.dtype).strides
        byte_strides = tuple(stride * view.dtype.itemsize for stride in strides)
        described = self._on_device(view, view.ptr, view.device_id, view.shape, byte_strides, view.dtype)
        immutable = getattr(self._namespace, "__name__", "").startswith("jax")  # which its capsules do not say
        return replace(described, writable=not (view.readonly or immutable))

    def empty(self, layout: Layout, device: int | None) -> Array:
        if device is None:
            return replace(NUMPY.empty(layout, None), library=self)
        array = DeviceArray(layout, device)
        return self._on_device(array, array.address, device, layout.shape, layout.byte_strides, layout.dtype)

    def deliver(self, result: Array) -> Any:
        if result.device is None and hasattr(self._namespace, "asarray"):  # unlike DLPack, this carries bf16
            return self._namespace.asarray(result.owner)
        return self._namespace.from_dlpack(result.owner) if hasattr(self._namespace, "from_dlpack") else result.owner

    def keep_until_done(self, array: Array, stream: int) -> None:
        while self._in_use and self._in_use[0][0].reached:
            self._in_use.popleft()
        self._in_use.append((Event(get_gpu(array.device), stream), array.owner))


class DeviceArray:
    """A result for a library that cannot make its own. It speaks DLPack."""

    def __init__(self, layout: Layout, device: int) -> None:
        self.shape, self.dtype, self.device = layout.shape, layout.dtype, device
        self._layout = layout
        self._memory = Allocation(get_gpu(device), layout.nbytes, DEFAULT_STREAM)
        self.address = self._memory.address

    def __dlpack_device__(self) -> tuple[int, int]:
        return 2, self.device  # kDLCUDA

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        from cuda.core import Buffer
        from cuda.core.utils import StridedMemoryView

        gpu = get_gpu(self.device)
        if stream not in (None, -1, DEFAULT_STREAM):
            Event(gpu, DEFAULT_STREAM).hold_back(stream or 0)
        with gpu.entered():
            size = max(self._layout.size, 1) * self.dtype.itemsize
            buffer = Buffer.from_handle(self.address, size, owner=self._memory)
            held = bits_type(BF16) if self.dtype == BF16 else self.dtype
            view = StridedMemoryView.from_buffer(buffer, self.shape, _usual_strides(self._layout), dtype=held)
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


NUMPY = Library()

# By exact type: all that a call's checks and launches depend on, but for addresses.
GLANCES: dict[type, Callable[[Any], Hashable]] = {int: integer_type, type(None): lambda _: None}


def as_array(array: Any, name: str) -> Array:
    return library_of(array).describe(array, name)


def scalar_bits(value: int) -> int:
    return value % 2**64


def as_scalar(value: int) -> Array:
    return Array(Scalar((), (), integer_type(value)), scalar_bits(value), NUMPY, value)


def common_device(arrays: Sequence[Array], names: Sequence[str]) -> int | None:
    placed = [(name, array) for name, array in zip(names, arrays, strict=False) if not isinstance(array.layout, Scalar)]
    for name, array in placed[1:]:
        first_name, first = placed[0]
        if array.device != first.device:
            raise ValueError(f"{first_name} is on {first.place}, but {name} is on {array.place}. Move them together.")
    return placed[0][1].device if placed else None


def library_of(array: Any) -> Library:
    if isinstance(array, np.ndarray | np.generic):
        return NUMPY
    for module, kind, library in (("torch", "Tensor", Torch), ("cupy", "ndarray", CuPy)):
        if module in sys.modules and isinstance(array, getattr(sys.modules[module], kind)):
            return _instance(library)
    if hasattr(array, "__array_namespace__"):
        return _instance(DLPack, array.__array_namespace__())
    if hasattr(array, "__dlpack__") or hasattr(array, "__cuda_array_interface__"):
        return _instance(DLPack, sys.modules.get(type(array).__module__.partition(".")[0]))
    return NUMPY


@functools.cache
def _instance(library: Callable[..., Library], *args: Any) -> Library:
    return library(*args)


def _native_copy(data: NDArray) -> NDArray:
    """What was broadcast stays so, or a small operand could need a huge copy."""
    native = data.dtype.newbyteorder("=")
    if data.flags.writeable:
        return data.astype(native, order="C")
    distinct = data[(*(slice(None if stride else 1) for stride in data.strides), ...)]
    return np.broadcast_to(distinct.astype(native, order="C"), data.shape)


def _base_of(data: NDArray) -> NDArray:
    base: Any = data
    while (base := getattr(base, "base", None)) is not None:
        data = base if isinstance(base, np.ndarray) else data
    return data


def _usual_strides(layout: Layout) -> Shape:
    """A dense layout's strides, with what libraries expect in place of the zeros that address nothing."""
    strides, following = list(layout.strides), 1
    for axis in reversed(range(len(strides))):
        strides[axis] = strides[axis] or following
        following = strides[axis] * max(layout.shape[axis], 1)
    return tuple(strides)
