"""numba-cuda's `kernel[grid, block]`, device arrays and streams, on the emulated device."""

import contextlib
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numba import cuda
from numba.cuda.dispatcher import CUDADispatcher

from workbench.core.dtypes import NDArray
from workbench.core.launch import Geometry, as_dim3
from workbench.core.layouts import ceil_div
from workbench.core.targets import MAX_STATIC_SHARED, MAX_THREADS, WARP_SIZE
from workbench.dropin.ledger import Ledger, seeing_host_memory
from workbench.dropin.streams import STREAMS, Event, Use
from workbench.dropin.timeline import Stream
from workbench.emulator.sanitizer.footprint import READ, WRITTEN
from workbench.runtime.arguments import same_kind
from workbench.runtime.arrays import as_array
from workbench.runtime.kernels.numba import Numba
from workbench.runtime.storages import make_undefined

_FORALL_THREADS = 256  # On a GPU the driver picks this, by the kernel's occupancy.
_signatures = weakref.WeakKeyDictionary[Any, list[Any]]()  # of the kernels that declare some


class DeviceArray:
    """Stands for a `DeviceNDArray`. As with that, the host gets copies of its elements and shares none."""

    __cuda_ndarray__ = True

    def __init__(self, memory: NDArray, stream: Any = 0) -> None:
        self.memory, self.stream = memory, stream

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "strides", "dtype", "ndim", "size", "nbytes"):
            return getattr(self.memory, name)
        if name in ("reshape", "ravel", "view", "squeeze", "transpose"):
            return lambda *args, stream=0, **keywords: DeviceArray(
                getattr(self.memory, name)(*args, **keywords), self.stream
            )
        raise AttributeError(f"an emulated device array has no attribute {name!r}")

    def __len__(self) -> int:
        return len(self.memory)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(part := self.memory[key], np.ndarray):
            return DeviceArray(part, self.stream)
        STREAMS.wait(_own(self.stream))
        return part.copy()

    def __setitem__(self, key: Any, value: Any) -> None:
        self.memory[key] = value

    def __array__(self, dtype: Any = None, copy: Any = None) -> NDArray:
        return np.asarray(self.copy_to_host(), dtype)

    def copy_to_host(self, ary: NDArray | None = None, stream: Any = 0) -> NDArray:
        STREAMS.wait(self._copied(READ, stream))
        return np.array(self.memory) if ary is None else _copy(ary, self.memory)

    def copy_to_device(self, ary: Any, stream: Any = 0) -> None:
        self._copied(WRITTEN, stream)
        _copy(self.memory, np.asarray(ary))

    def _copied(self, kind: int, stream: Any) -> Stream:
        own = _own(stream or self.stream)
        if STREAMS.is_followed and self.memory.size and (array := as_array(self.memory, "an array")).original is None:
            STREAMS.operate("a copy", own, [Use.of(kind, array)])
        return own


def _copy(to: NDArray, source: NDArray) -> NDArray:
    if to.dtype != source.dtype:
        raise TypeError(f"incompatible dtype: {to.dtype} vs. {source.dtype}")
    if to.squeeze().shape != source.squeeze().shape:
        raise ValueError(f"incompatible shape: {to.shape} vs. {source.shape}")
    to[...] = source.reshape(to.shape)
    return to


def _host_array(shape: Any, dtype: Any = np.float64, strides: Any = None, order: Any = "C", **_: Any) -> NDArray:
    return np.ndarray(shape, dtype, strides=strides, order=order)


def _undefined(memory: NDArray, stream: Any) -> DeviceArray:
    make_undefined(as_array(memory, "a device array"))
    return DeviceArray(memory, stream)


def _to_device(obj: Any, stream: Any = 0, copy: bool = True, to: DeviceArray | None = None) -> DeviceArray:
    if to is None and isinstance(obj, DeviceArray):
        return obj
    if to is None:
        to = DeviceArray(np.empty_like(obj), stream) if copy else _undefined(_like(obj), stream)
    if copy:
        to.copy_to_device(obj, stream)
    return to


def _like(ary: Any, *_: Any, **__: Any) -> NDArray:
    like: NDArray = np.empty_like(_memory(ary))
    return like


def _memory(arg: Any) -> Any:
    """An argument as the launch takes it. numba-cuda tells autograd nothing, so a tensor goes as a NumPy view."""
    if isinstance(arg, tuple):
        return same_kind(arg, [*map(_memory, arg)])
    if hasattr(arg, "untyped_storage"):
        if not arg.is_cuda:
            raise TypeError("a kernel cannot take a tensor that is on the host. Call .cuda() on it.")
        with seeing_host_memory():
            return as_array(arg.data, "a tensor").host
    return arg.memory if isinstance(arg, DeviceArray) else arg


class _Stream:
    def __init__(self, own: Stream) -> None:
        self.own = own

    def synchronize(self) -> None:
        STREAMS.wait(self.own)

    @contextlib.contextmanager
    def auto_synchronize(self) -> Iterator["_Stream"]:
        yield self
        self.synchronize()


def _own(stream: Any) -> Stream:
    return stream.own if stream else STREAMS.default


class _Event(Event):
    def __init__(self, timing: bool = True) -> None:
        pass

    def record(self, stream: Any = 0) -> None:
        self._record_in(_own(stream))

    def wait(self, stream: Any = 0) -> None:
        self._hold_up(_own(stream))


def _as_declared(arg: Any, declared: Any) -> Any:
    """Converts a number to its type in the kernel's signature. An array must have its type already."""
    if isinstance(declared, cuda.types.Number | cuda.types.Boolean):
        return np.dtype(str(declared)).type(arg)
    is_array = isinstance(declared, cuda.types.Array)
    if is_array and (getattr(found := cuda.typing.typeof.typeof(arg), "dtype", None), np.ndim(arg)) != (
        declared.dtype,
        declared.ndim,
    ):
        raise TypeError(f"No matching definition: the kernel takes {declared}, and was given {found}.")
    return arg


def _configured(dispatcher: Any, grid: Any, block: Any, stream: Any = 0, shared: int = 0) -> Any:
    geometry = Geometry(as_dim3("grid", grid), as_dim3("block", block), shared)
    kernel = vars(dispatcher).get("_emulated") or vars(dispatcher).setdefault("_emulated", Numba(dispatcher))

    def launch(*given: Any) -> None:
        __tracebackhide__ = True
        args, refusals = [*map(_memory, given)], []
        for signature in (signatures := _signatures.get(dispatcher, ())):
            try:
                args = [*map(_as_declared, args, signature), *args[len(signature) :]]
                break
            except TypeError as error:
                refusals.append(error)
        if signatures and len(refusals) == len(signatures):
            raise refusals[0]
        arrays = (as_array(arg, "an argument") for arg in args if isinstance(arg, np.ndarray))
        STREAMS.launch(kernel.name, lambda options: kernel.launch(geometry, args, {}, options), _own(stream), arrays)
        if any(isinstance(arg, np.ndarray) for arg in given):  # numba-cuda would copy these back.
            STREAMS.wait(_own(stream))

    return launch


def _forall(dispatcher: Any, ntasks: int, tpb: int = 0, stream: Any = 0, sharedmem: int = 0) -> Callable[..., None]:
    threads = tpb or _FORALL_THREADS
    return dispatcher[ceil_div(ntasks, threads), threads, stream, sharedmem] if ntasks else lambda *_: None


def install(ledger: Ledger) -> None:
    target = ledger.settings.target
    device = types.SimpleNamespace(
        id=0,
        name=f"NVIDIA {target.name} (emulated)",
        compute_capability=divmod(target.capability, 10),
        MULTIPROCESSOR_COUNT=target.multiprocessors,
        WARP_SIZE=WARP_SIZE,
        MAX_THREADS_PER_BLOCK=MAX_THREADS,
        MAX_SHARED_MEMORY_PER_BLOCK=MAX_STATIC_SHARED,
    )
    vars(cuda).update(
        dict.fromkeys(("is_available", "detect", "is_float16_supported", "is_bfloat16_supported"), lambda: True),
        **dict.fromkeys(("get_current_device", "select_device"), lambda device_id=0: device),
        **dict.fromkeys(("synchronize", "close"), STREAMS.wait),
        **dict.fromkeys(("pinned", "defer_cleanup"), lambda *_: contextlib.nullcontext()),
        **dict.fromkeys(("pinned_array", "mapped_array", "managed_array"), _host_array),
        **dict.fromkeys(("pinned_array_like", "mapped_array_like"), _like),
        gpus=[device],
        list_devices=lambda: [device],
        stream=lambda: _Stream(STREAMS.new(0)),
        default_stream=lambda: _Stream(STREAMS.default),
        event=_Event,
        event_elapsed_time=_Event.elapsed_time,
        to_device=_to_device,
        device_array=lambda *args, stream=0, **keywords: _undefined(_host_array(*args, **keywords), stream),
        device_array_like=lambda ary, stream=0: _undefined(_like(ary), stream),
        as_cuda_array=lambda obj, sync=True: DeviceArray(_memory(obj)),
        is_cuda_array=lambda obj: isinstance(obj, DeviceArray) or getattr(obj, "is_cuda", False),
    )
    cuda.dispatcher.get_current_device = cuda.get_current_device
    CUDADispatcher.configure = _configured
    CUDADispatcher.forall = _forall
    # A kernel with signatures would be compiled and loaded at once. Here each launch compiles for its arguments.
    CUDADispatcher.compile = lambda kernel, types: _signatures.setdefault(kernel, []).append(types)
    CUDADispatcher.disable_compile = lambda dispatcher, val=True: None
