"""What the emulated card says of itself, to CUDA programs and to Python's libraries."""

import functools
from typing import Any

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

VERSION = 13_000  # of the driver and the runtime
PITCH_ALIGNMENT = 512
MEMORY_BYTES = 8 << 30  # Tests in Python size their problems by the card's memory, so it claims little.


def name_of(target: Target) -> str:
    return f"NVIDIA {target.name} (emulated)"


def facts(target: Target) -> list[tuple[str, str, Any]]:
    """Each fact with its name in cudaDeviceProp and in cudaDeviceAttr. Some have only one of the two."""
    limits = target.architecture
    return [
        ("name", "", name_of(target).encode().ljust(256, b"\0")),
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
        ("", "SingleToDoublePrecisionPerfRatio", 2),
        ("", "ClockRate", 10**6),
        ("", "MemoryClockRate", 10**6),
        ("memoryBusWidth", "GlobalMemoryBusWidth", 1024),
        ("l2CacheSize", "L2CacheSize", 2**20),
    ]


@functools.cache
def attribute(target: Target, name: str) -> int:
    """`name` is a member's of cudaDeviceAttr."""
    known = {f"cudaDevAttr{short}": value for _, short, value in facts(target)}
    if name not in known:
        raise Unavailable(f"the emulator does not model {name}.")
    return int(known[name])
