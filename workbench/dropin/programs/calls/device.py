"""The device and its properties, and the calls that tell of errors."""

import ctypes
import functools

from cuda.bindings.runtime import cudaDeviceAttr, cudaDeviceProp, cudaLimit
from cuda.pathfinder import load_nvidia_dynamic_lib

from workbench.core.errors import Unavailable
from workbench.dropin import properties
from workbench.dropin.programs.calls.registry import Int, serves, store
from workbench.dropin.programs.context import Context
from workbench.dropin.programs.memory import CAPACITY
from workbench.dropin.programs.status import Status, require

_PROPERTIES_BYTES = 1008  # sizeof(cudaDeviceProp), which reserved fields keep the same throughout CUDA 13
_FOUR_BYTE_BANKS = 1  # cudaSharedMemBankSizeFourByte
_DEFAULT_LIMITS = {"cudaLimitStackSize": 1024, "cudaLimitPrintfFifoSize": 2**20, "cudaLimitMallocHeapSize": 2**23}


@serves("cudaSetDevice", "cudaInitDevice")
def choose_device(context: Context, device: Int) -> None:
    require(device == 0, Status.INVALID_DEVICE)


@serves("cudaGetDevice", "cudaChooseDevice", needs_device=False)
def current_device(context: Context, out: int) -> None:
    store(out, "i", 0)


@serves("cudaGetDeviceCount", needs_device=False)
def device_count(context: Context, out: int) -> None:
    store(out, "i", 1)


@serves("cudaGetDeviceProperties", needs_device=False)
def get_properties(context: Context, out: int, device: Int) -> None:
    choose_device(context, device)
    found = cudaDeviceProp()
    found.totalGlobalMem = CAPACITY
    for name, _, value in properties.facts(context.target):
        if name:
            setattr(found, name, value)
    store(out, f"{_PROPERTIES_BYTES}s", ctypes.string_at(found.getPtr(), _PROPERTIES_BYTES))


@serves("cudaDeviceGetAttribute", needs_device=False)
def attribute(context: Context, out: int, number: Int, device: Int) -> None:
    choose_device(context, device)
    require(number in [*cudaDeviceAttr])
    store(out, "i", properties.attribute(context.target, cudaDeviceAttr(number).name))


@serves("cudaDriverGetVersion", "cudaRuntimeGetVersion", needs_device=False)
def version(context: Context, out: int) -> None:
    store(out, "i", properties.VERSION)


@serves("cudaDeviceSynchronize")
def wait_for_device(context: Context) -> None:
    context.captures.forbid_waiting(context.captures.positions)
    context.timeline.wait_for_all()


@serves(
    "cudaSetDeviceFlags", "cudaDeviceSetCacheConfig", "cudaDeviceSetSharedMemConfig", "cudaCtxResetPersistingL2Cache"
)
@serves("cudaProfilerStart", "cudaProfilerStop")
def check_device(context: Context) -> None:
    """There is nothing to tune or to profile. These fail only after a kernel's fault."""


@serves("cudaDeviceGetSharedMemConfig")
def bank_size(context: Context, out: int) -> None:
    store(out, "i", _FOUR_BYTE_BANKS)


@serves("cudaDeviceCanAccessPeer")
def can_access_peer(context: Context, out: int, device: Int, peer: Int) -> None:
    choose_device(context, device or peer)
    store(out, "i", 0)  # A device is not its own peer.


@serves("cudaDeviceReset", needs_device=False)
def reset(context: Context) -> None:
    context.reset()


@serves("cudaDeviceSetLimit")
def set_limit(context: Context, limit: Int, value: int) -> None:
    require(limit in [*cudaLimit])
    context.limits[limit] = value


@serves("cudaDeviceGetLimit")
def get_limit(context: Context, out: int, limit: Int) -> None:
    require(limit in [*cudaLimit])
    if (value := context.limits.get(limit, _DEFAULT_LIMITS.get(cudaLimit(limit).name))) is None:
        raise Unavailable(f"the emulator does not model {cudaLimit(limit).name}.")
    store(out, "N", value)


@serves("cudaPeekAtLastError", needs_device=False)
def peek_at_last_error(context: Context) -> int:
    last = context.thread.last_error
    return context.sticky_error or (last.status if last else Status.SUCCESS)


@serves("cudaGetLastError", needs_device=False)
def take_last_error(context: Context) -> int:
    status, context.thread.last_error = peek_at_last_error(context), None
    return status


@functools.cache
def _real_runtime() -> ctypes.CDLL:
    """NVIDIA's library knows the texts of its errors without a driver."""
    library = ctypes.CDLL(load_nvidia_dynamic_lib("cudart").abs_path)
    library.cudaGetErrorName.restype = library.cudaGetErrorString.restype = ctypes.c_void_p
    return library


@serves("cudaGetErrorName", needs_device=False)
def error_name(context: Context, status: Int) -> int:
    return int(_real_runtime().cudaGetErrorName(status))


@serves("cudaGetErrorString", needs_device=False)
def error_string(context: Context, status: Int) -> int:
    return int(_real_runtime().cudaGetErrorString(status))
