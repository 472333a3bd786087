"""The calls that numba-cuda makes of CUDA's driver, on the emulated device. Its arrays and streams are its own."""

import bisect
import contextlib
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
from cuda.bindings import driver as binding
from cuda.bindings.runtime import cudaDeviceAttr
from numba.cuda.cudadrv import driver

from workbench.core.dtypes import NDArray
from workbench.core.errors import Unavailable
from workbench.core.targets import Target
from workbench.dropin import properties
from workbench.dropin.ledger import seeing_host_memory
from workbench.dropin.streams import STREAMS, Event, Use
from workbench.dropin.timeline import Stream
from workbench.emulator.machine.addresses import host_bytes
from workbench.emulator.sanitizer.footprint import READ, WRITTEN
from workbench.runtime.arrays import as_array
from workbench.runtime.storages import make_undefined, overwriting

_CONTEXT = binding.CUcontext(1)
_ALIGNMENT = 256
_events: dict[int, Event] = {}


class _Memory:
    """The allocations that the device can reach, each as an array of bytes. Their addresses are the host's."""

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._blocks: dict[int, NDArray] = {}
        self._lock = threading.RLock()  # The garbage collector may free memory in the middle of any call.

    def allocate(self, size: int, flags: int | None = None) -> int:
        """The calls that take flags give memory that the host can write, which counts as defined from the start."""
        if not 0 < size <= properties.MEMORY_BYTES:
            status = binding.CUresult.CUDA_ERROR_OUT_OF_MEMORY if size else binding.CUresult.CUDA_ERROR_INVALID_VALUE
            raise driver.CudaAPIError(status, f"Allocating {size:,} bytes results in {status.name}")
        padded = np.zeros(size + _ALIGNMENT, np.uint8)
        block = padded[-padded.ctypes.data % _ALIGNMENT :][:size]
        if flags is None:
            make_undefined(as_array(block, "a device array"))
        return self.add(block)

    def add(self, block: NDArray) -> int:
        with self._lock:
            if (start := int(block.ctypes.data)) not in self._blocks:
                bisect.insort(self._starts, start)
            self._blocks[start] = block
        return start

    def free(self, address: Any) -> None:
        with self._lock:
            if self._blocks.pop(int(address), None) is not None:
                del self._starts[bisect.bisect_left(self._starts, int(address))]

    def find(self, address: int) -> NDArray | None:
        """The allocation that holds this address, which may be one of torch's."""
        with self._lock:
            after = bisect.bisect(self._starts, address)
            block = self._blocks[self._starts[after - 1]] if after else None
        if block is not None and address < block.ctypes.data + block.size:
            return block
        if "torch" not in sys.modules:
            return None
        from workbench.dropin.residence import pointed_to

        with seeing_host_memory():
            return next((as_array(x, "a tensor").host for x in pointed_to(np.array([address], np.uint64))), None)

    def view(self, address: Any, shape: tuple[int, ...], dtype: Any = np.uint8, strides: Any = None) -> NDArray:
        if 0 in shape:
            return np.empty(shape, dtype)
        block = self.holding(address)
        return np.ndarray(shape, dtype, block, int(address) - block.ctypes.data, strides)

    def holding(self, address: Any) -> NDArray:
        if (block := self.find(int(address))) is None:
            raise ValueError(f"no device array lies at {int(address):#x}. It may have been freed.")
        return block

    def extent(self, address: Any) -> tuple[int, int]:
        block = self.holding(address)
        return block.ctypes.data, block.size


MEMORY = _Memory()


def stream_of(handle: Any) -> Stream:
    return STREAMS.named(int(handle or 0))


def _copy(to: Any, source: Any, size: int, stream: Any = None) -> None:
    with _writing("a copy", stream, int(to), size, int(source)) as data:
        data[:] = host_bytes(int(source), size) if size else 0


def _copy_to_host(to: Any, source: Any, size: int, stream: Any = None) -> None:
    """It is done when its call returns, unless it is asynchronous and the memory is pinned."""
    _copy(to, source, size, stream)
    if stream is None or MEMORY.find(int(to)) is None:
        STREAMS.wait(stream_of(stream))


def _fill(to: Any, byte: int, size: int, stream: Any = None) -> None:
    with _writing("a memset", stream, int(to), size) as data:
        data[:] = byte % 256


@contextlib.contextmanager
def _writing(name: str, stream: Any, to: int, size: int, source: int = 0) -> Iterator[NDArray]:
    """Checks an operation against other streams, and gives the bytes that it is to write."""
    sides = {WRITTEN: to, READ: source} if size else {}
    reached = {kind: as_array(MEMORY.view(x, (size,)), name) for kind, x in sides.items() if MEMORY.find(x) is not None}
    if STREAMS.is_followed:
        STREAMS.operate(name, stream_of(stream), [Use.of(kind, array) for kind, array in reached.items()])
    with overwriting(reached[WRITTEN], reached.get(READ)) if WRITTEN in reached else contextlib.nullcontext():
        yield host_bytes(to, size) if size else np.empty(0, np.uint8)


def _new_event(flags: int) -> int:
    event = Event()
    _events[id(event)] = event
    return id(event)


class _Contexts(threading.local):
    """Each thread has a stack of contexts. There is just one context, so its depth says all."""

    depth = 0

    def current(self) -> Any:
        return _CONTEXT if self.depth else binding.CUcontext(0)

    def push(self, context: Any) -> None:
        self.depth += 1

    def pop(self) -> Any:
        self.depth -= 1
        return _CONTEXT


def _calls(target: Target) -> dict[str, Callable[..., Any]]:
    contexts = _Contexts()
    return {
        "cuDriverGetVersion": lambda: properties.VERSION,
        "cuDeviceGetCount": lambda: 1,
        # The driver and the runtime give each attribute the same number.
        "cuDeviceGetAttribute": lambda number, device: properties.attribute(target, cudaDeviceAttr(int(number)).name),
        "cuCtxGetDevice": lambda: 0,
        "cuCtxGetCurrent": contexts.current,
        "cuCtxPushCurrent": contexts.push,
        "cuCtxPopCurrent": contexts.pop,
        "cuCtxSynchronize": STREAMS.wait,
        **dict.fromkeys(("cuDevicePrimaryCtxRelease", "cuDevicePrimaryCtxReset"), lambda device: STREAMS.wait()),
        **dict.fromkeys(("cuProfilerStart", "cuProfilerStop"), lambda: None),
        "cuMemGetInfo": lambda: (properties.MEMORY_BYTES, properties.MEMORY_BYTES),
        **dict.fromkeys(("cuMemAlloc", "cuMemHostAlloc", "cuMemAllocManaged"), MEMORY.allocate),
        **dict.fromkeys(("cuMemFree", "cuMemFreeHost", "cuMemHostUnregister"), MEMORY.free),
        "cuMemGetAddressRange": MEMORY.extent,
        "cuMemHostRegister": lambda address, size, flags: MEMORY.add(host_bytes(address, size)),
        "cuMemHostGetDevicePointer": lambda address, flags: address,
        **dict.fromkeys(("cuMemcpyDtoH", "cuMemcpyDtoHAsync"), _copy_to_host),
        **dict.fromkeys(("cuMemcpyHtoD", "cuMemcpyHtoDAsync", "cuMemcpyDtoD", "cuMemcpyDtoDAsync"), _copy),
        **dict.fromkeys(("cuMemsetD8", "cuMemsetD8Async"), _fill),
        "cuStreamCreate": lambda flags: binding.CUstream(STREAMS.new(flags)),
        "cuStreamDestroy": lambda handle: None,
        "cuStreamSynchronize": lambda handle: STREAMS.wait(stream_of(handle)),
        "cuStreamWaitEvent": lambda stream, event, flags: _events[event].hold_up(stream_of(stream)),
        "cuEventCreate": _new_event,
        "cuEventDestroy": lambda handle: _events.pop(handle),
        "cuEventRecord": lambda handle, stream: _events[handle].record_in(stream_of(stream)),
        **dict.fromkeys(("cuEventSynchronize", "cuEventQuery"), lambda handle: _events[handle].synchronize()),
        "cuEventElapsedTime": lambda start, end: _events[start].elapsed_time(_events[end]),
    }


def _refusing(name: str) -> Callable[..., NoReturn]:
    def refuse(*_: object) -> NoReturn:
        raise Unavailable(f"numba-cuda has called {name}, which the emulator does not model.")

    return refuse


def _call_back(stream: Any, callback: Callable[..., Any], arg: Any = None) -> None:
    callback(stream, 0, arg)


def install(target: Target) -> None:
    device = types.SimpleNamespace(
        device_id=0,
        name=properties.name_of(target),
        uuid="00000000-0000-0000-0000-000000000000",
        compute_capability=divmod(target.capability, 10),
        context=types.SimpleNamespace(handle=_CONTEXT, _handle=_CONTEXT),
        set_current=lambda: None,
    )
    driver.ExperimentalDevice = lambda number: device
    driver._logger = driver.make_logger()
    driver._to_core_stream = lambda stream: stream or driver.Stream(binding.CUstream(0))
    driver.Stream.add_callback = _call_back
    vars(driver.driver).update(
        _calls(target), is_initialized=True, initialization_error=None, _cuda_python_wrap_fn=_refusing
    )
