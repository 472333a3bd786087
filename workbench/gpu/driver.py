"""The CUDA driver, its errors and its contexts. Streams and addresses are plain integers."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from workbench.core.errors import Unavailable
from workbench.core.interrupts import uninterrupted

DEFAULT_STREAM = 1  # CU_STREAM_LEGACY, which is also DLPack's name for it
_OLDEST_DRIVER = 13000  # CUDA 13.0
_FAULTS = (700, 702, 710, *range(714, 720))  # a kernel's statuses, which every later call returns too


class DriverError(RuntimeError):
    """The CUDA driver refused a call."""


class ContextLost(DriverError):
    """A kernel has faulted on the GPU."""


def checked(returned: tuple[Any, ...]) -> Any:
    """The result of a driver call, which comes after its status."""
    status, *results = returned
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise MemoryError("the GPU is out of memory")
    if status in _FAULTS:
        raise ContextLost(
            f"{status.name}: this kernel or an earlier one faulted on the GPU. The context is lost, so all GPU work in "
            "this process fails from now on. Run the same launch with backend='ptx', which names the line and thread."
        )
    if status:
        raise DriverError(status.name)
    return results[0] if results else None


@functools.cache
def _driver_or_reason() -> Any:
    try:
        with uninterrupted():
            from cuda.bindings import driver
    except ImportError:
        return "cuda-bindings is not installed"
    try:
        checked(driver.cuInit(0))
    except DriverError as error:
        return f"the NVIDIA driver found no usable GPU ({error})"
    except RuntimeError:
        return "no NVIDIA driver is installed"
    if checked(driver.cuDriverGetVersion()) < _OLDEST_DRIVER:
        return "the NVIDIA driver is older than 580, which CUDA 13 code needs"
    return driver


def driver() -> Any:
    found = _driver_or_reason()
    if isinstance(found, str):
        raise Unavailable(found)
    return found


class Context:
    """A device's primary context, which torch and CuPy use too."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.cu = driver()
        self._device = checked(self.cu.cuDeviceGet(index))
        self._handle = checked(self.cu.cuDevicePrimaryCtxRetain(self._device))
        self.captured: list[object] = []  # What a graph may use stays for good, since we never see the graph again.

    @contextlib.contextmanager
    def entered(self) -> Iterator[Any]:
        """The driver, with this context current; the caller's current device comes back afterwards."""
        checked(self.cu.cuCtxPushCurrent(self._handle))
        try:
            yield self.cu
        finally:
            self.cu.cuCtxPopCurrent()

    def attribute(self, name: str) -> int:
        attribute = getattr(self.cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked(self.cu.cuDeviceGetAttribute(attribute, self._device)))

    def is_capturing(self, stream: int) -> bool:
        with self.entered() as cu:
            return bool(checked(cu.cuStreamIsCapturing(stream)))

    def release_with(self, owner: object, release: Callable[..., object], *args: Any) -> None:
        """Calls `release(*args)` in this context when `owner` is collected."""
        weakref.finalize(owner, self._release, release, *args).atexit = False

    def _release(self, release: Callable[..., object], *args: Any) -> None:
        """A collection may come in the middle of a capture, which these calls must not invalidate."""
        with contextlib.suppress(DriverError), self.entered() as cu:  # A lost context has freed everything.
            mode = checked(cu.cuThreadExchangeStreamCaptureMode(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
            try:
                release(*args)
            finally:
                cu.cuThreadExchangeStreamCaptureMode(mode)


class Event:
    """The point that a stream's queued work has reached."""

    def __init__(self, context: Context, stream: int) -> None:
        self._context = context
        with context.entered() as cu:
            self._handle = checked(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
            weakref.finalize(self, cu.cuEventDestroy, self._handle).atexit = False
            checked(cu.cuEventRecord(self._handle, stream))

    def hold_back(self, stream: int) -> None:
        """Later work on `stream` waits for this point. The host does not."""
        with self._context.entered() as cu:
            checked(cu.cuStreamWaitEvent(stream, self._handle, 0))

    @property
    def reached(self) -> bool:
        return bool(self._context.cu.cuEventQuery(self._handle)[0].name != "CUDA_ERROR_NOT_READY")


class Allocation:
    """Device memory, taken in a stream's order, and given back after the work of all streams that use it."""

    def __init__(self, context: Context, size: int, stream: int) -> None:
        with context.entered() as cu:
            self.address = int(checked(cu.cuMemAllocAsync(max(size, 1), stream)))
        self.consumers: set[int | None] = set()  # other streams that use it; None for one that is not known
        context.release_with(self, _free, context, self.address, stream, self.consumers)


def _free(context: Context, address: int, stream: int, consumers: set[int | None]) -> None:
    for consumer in consumers - {stream}:
        if consumer is None:
            checked(context.cu.cuCtxSynchronize())
        else:
            Event(context, consumer).hold_back(stream)
    context.cu.cuMemFreeAsync(address, stream)
