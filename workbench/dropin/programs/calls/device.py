"""The device and its properties, and the calls that tell of errors."""

import ctypes
import functools
from typing import Any

from cuda.bindings.runtime import cudaDeviceAttr, cudaDeviceProp, cudaLimit
from cuda.pathfinder import load_nvidia_dynamic_lib

from workbench.core.errors import Unavailable
from workbench.core.targets import (
    MAX_BLOCK,
    MAX_GRID,
    MAX_STATIC_SHARED,
    MAX_THREADS,
    RESERVED_SHARED,
    WARP_SIZE,
    Target,
)
from workbench.dropin.programs.calls.allocation import PITCH_ALIGNMENT
from workbench.dropin.programs.calls.registry import Int, serves, store
from workbench.dropin.programs.context import Context
from workbench.dropin.programs.memory import CAPACITY
from workbench.dropin.programs.status import Status, require

_VERSION = 13_000
_PROPERTIES_BYTES = 1008  # sizeof(cudaDeviceProp), which reserved fields keep the same throughout CUDA 13
_DEFAULT_LIMITS = {"cudaLimitStackSize": 1024, "cudaLimitPrintfFifoSize": 2**20, "cudaLimitMallocHeapSize": 2**23}


def _facts(target: Target) -> list[tuple[str, str, Any]]:
    """Each fact with its name in cudaDeviceProp and in cudaDeviceAttr. Some have only one of the two."""
    limits = target.architecture
    return [
        ("name", "", f"Emulated {target.name}".encode().ljust(256, b"\0")),
        ("major", "ComputeCapabilityMajor", target.capability // 10),
        ("minor", "ComputeCapabilityMinor", target.capability % 10),
        ("multiProcessorCount", "MultiProcessorCount", target.multiprocessors),
        ("warpSize", "WarpSize", WARP_SIZE),
        ("maxThreadsPerBlock", "MaxThreadsPerBlock", MAX_THREADS),
        ("maxThreadsDim", "", [*MAX_BLOCK]),
        ("maxGridSize", "", [*MAX_GRID]),
        *(("", f"MaxBlockDim{axis}", extent) for axis, extent in zip("XYZ", MAX_BLOCK, strict=True)),
        *(("", f"MaxGridDim{axis}", extent) for axis, extent in zip("XYZ", MAX_GRID, strict=True)),
        ("maxThreadsPerMultiProcessor", "MaxThreadsPerMultiProcessor", limits.resident_threads),
        ("maxBlocksPerMultiProcessor", "MaxBlocksPerMultiprocessor", limits.resident_blocks),
        ("regsPerBlock", "MaxRegistersPerBlock", limits.registers),
        ("regsPerMultiprocessor", "MaxRegistersPerMultiprocessor", limits.registers),
        ("sharedMemPerBlock", "MaxSharedMemoryPerBlock", MAX_STATIC_SHARED),
        ("sharedMemPerBlockOptin", "MaxSharedMemoryPerBlockOptin", target.shared_bytes),
        ("sharedMemPerMultiprocessor", "MaxSharedMemoryPerMultiprocessor", target.shared_bytes + RESERVED_SHARED),
        ("reservedSharedMemPerBlock", "ReservedSharedMemoryPerBlock", RESERVED_SHARED),
        ("totalGlobalMem", "", CAPACITY),
        ("totalConstMem", "TotalConstantMemory", 2**16),
        ("memPitch", "MaxPitch", 2**31 - 1),
        ("textureAlignment", "TextureAlignment", PITCH_ALIGNMENT),
        ("clusterLaunch", "ClusterLaunch", "clusters" in limits.features),
        ("cooperativeLaunch", "CooperativeLaunch", 1),
        ("concurrentKernels", "ConcurrentKernels", 1),
        ("asyncEngineCount", "AsyncEngineCount", 1),
        ("", "GpuOverlap", 1),
        ("streamPrioritiesSupported", "StreamPrioritiesSupported", 1),
        ("unifiedAddressing", "UnifiedAddressing", 1),
        ("canMapHostMemory", "CanMapHostMemory", 1),
        ("hostRegisterSupported", "HostRegisterSupported", 1),
        ("canUseHostPointerForRegisteredMem", "CanUseHostPointerForRegisteredMem", 1),
        ("managedMemory", "ManagedMemory", 1),
        ("concurrentManagedAccess", "ConcurrentManagedAccess", 1),
        ("memoryPoolsSupported", "MemoryPoolsSupported", 1),
        *(("", name, 0) for name in ("ComputeMode", "KernelExecTimeout", "Integrated", "EccEnabled", "TccDriver")),
        *(("", name, 0) for name in ("PageableMemoryAccess", "HostNativeAtomicSupported", "IsMultiGpuBoard")),
        *(("", name, 0) for name in ("PciBusId", "PciDeviceId", "PciDomainId")),
        # The emulator has no clocks, bus or cache. Programs divide by these, and fill the cache to flush it.
        ("", "ClockRate", 10**6),
        ("", "MemoryClockRate", 10**6),
        ("memoryBusWidth", "GlobalMemoryBusWidth", 1024),
        ("l2CacheSize", "L2CacheSize", 2**20),
    ]


@serves("cudaSetDevice", "cudaInitDevice")
def choose_device(context: Context, device: Int) -> None:
    require(device == 0, Status.INVALID_DEVICE)


@serves("cudaGetDevice", needs_device=False)
def current_device(context: Context, out: int) -> None:
    store(out, "i", 0)


@serves("cudaGetDeviceCount", needs_device=False)
def device_count(context: Context, out: int) -> None:
    store(out, "i", 1)


@serves("cudaGetDeviceProperties", needs_device=False)
def properties(context: Context, out: int, device: Int) -> None:
    choose_device(context, device)
    found = cudaDeviceProp()
    for name, _, value in _facts(context.target):
        if name:
            setattr(found, name, value)
    store(out, f"{_PROPERTIES_BYTES}s", ctypes.string_at(found.getPtr(), _PROPERTIES_BYTES))


@serves("cudaDeviceGetAttribute", needs_device=False)
def attribute(context: Context, out: int, number: Int, device: Int) -> None:
    choose_device(context, device)
    require(number in [*cudaDeviceAttr])
    known = {f"cudaDevAttr{name}": value for _, name, value in _facts(context.target)}
    if (name := cudaDeviceAttr(number).name) not in known:
        raise Unavailable(f"the emulator does not model {name}.")
    store(out, "i", known[name])


@serves("cudaDriverGetVersion", "cudaRuntimeGetVersion", needs_device=False)
def version(context: Context, out: int) -> None:
    store(out, "i", _VERSION)


@serves("cudaDeviceSynchronize")
def wait_for_device(context: Context) -> None:
    context.timeline.wait_for_all()


@serves("cudaSetDeviceFlags", "cudaDeviceSetCacheConfig")
@serves("cudaProfilerStart", "cudaProfilerStop")
def check_device(context: Context) -> None:
    """There is nothing to tune or to profile. These fail only after a kernel's fault."""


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
