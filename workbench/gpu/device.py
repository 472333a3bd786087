"""The real device. It has the same verbs as the emulated one."""

import ctypes
import functools
import math
from typing import Any

from workbench.core.errors import Unavailable
from workbench.core.layouts import Layout
from workbench.core.targets import Target
from workbench.core.tensor_maps import DESCRIPTOR, PADDED_FP4, SWIZZLES, Tiling
from workbench.gpu.driver import Allocation, Context, Event, checked, driver
from workbench.gpu.modules import GpuModule


class Gpu(Context):
    def __init__(self, index: int) -> None:
        super().__init__(index)
        self.target = Target(
            checked(self.cu.cuDeviceGetName(256, self._device)).partition(b"\0")[0].decode(),
            10 * self.attribute("COMPUTE_CAPABILITY_MAJOR") + self.attribute("COMPUTE_CAPABILITY_MINOR"),
            self.attribute("MULTIPROCESSOR_COUNT"),
            self.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        )

    def allocate(self, size: int, stream: int) -> Allocation:
        return Allocation(self, size, stream)

    def upload(self, data: bytes, stream: int, name: str) -> Allocation:
        """New memory with these bytes, in the stream's order. A graph copies them again at each replay."""
        allocation, source = self.allocate(len(data), stream), ctypes.create_string_buffer(data)
        if self.is_capturing(stream):
            self.captured.append(source)
        with self.entered() as cu:  # The driver has staged pageable memory by the time that it returns.
            checked(cu.cuMemcpyHtoDAsync(allocation.address, ctypes.addressof(source), len(data), stream))
        return allocation

    def load(self, cubin: bytes) -> GpuModule:
        return GpuModule(self, self.target, cubin)

    def order(self, first: int, then: int) -> None:
        """Work that the stream `then` gets from now on waits for what `first` has been given so far."""
        Event(self, first).hold_back(then)

    def tensor_map(self, tiling: Tiling, address: int) -> bytes:
        encoded = self.encode(tiling, address)
        return ctypes.string_at(encoded.getPtr(), DESCRIPTOR.itemsize)

    def encode(self, tiling: Tiling, address: int) -> Any:
        cu, layout = self.cu, tiling.layout
        name = "T" * tiling.tf32 + {"f": "FLOAT", "i": "INT", "u": "UINT"}.get(tiling.element_type.kind, "BFLOAT")
        name = "16U4_ALIGN16B" if tiling.narrow == PADDED_FP4 else f"{name}{8 * layout.dtype.itemsize}"
        extents, box = tiling.in_elements()
        # Fetching the next box's cache line too saves DRAM up to 4%. Off such a boundary, it can cost 20%.
        promotion = 256 if tiling.swizzle == 128 and math.gcd(address, *layout.byte_strides[:-1]) % 256 == 0 else 128
        with self.entered():
            encoded = cu.cuTensorMapEncodeTiled(
                getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{name}"),
                len(tiling.box),
                address,
                [*map(cu.cuuint64_t, extents)],
                [*map(cu.cuuint64_t, layout.byte_strides[-2::-1] or [0])],
                [*map(cu.cuuint32_t, box)],
                [cu.cuuint32_t(1)] * len(tiling.box),
                cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                cu.CUtensorMapSwizzle(SWIZZLES.index(tiling.swizzle)),
                getattr(cu.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{promotion}B"),
                cu.CUtensorMapFloatOOBfill(int(tiling.pads_with_nan)),
            )
        encoded = checked(encoded)
        if needs_bit_85_cleared(self.target, layout):
            ctypes.c_uint64.from_address(encoded.getPtr() + 8).value &= ~(1 << 21)
        return encoded

    def fill(self, address: int, byte: int, size: int, stream: int) -> None:
        with self.entered() as cu:
            checked(cu.cuMemsetD8Async(address, byte, size, stream))

    def copy(self, to: int, source: int, size: int, stream: int) -> None:
        """Between this device and the host, after the stream's queued work; returns when done."""
        with self.entered() as cu:
            checked(cu.cuMemcpyAsync(to, source, size, stream))
        self.wait_for(stream)

    def wait_for(self, stream: int) -> None:
        with self.entered() as cu:
            checked(cu.cuStreamSynchronize(stream))


def needs_bit_85_cleared(target: Target, layout: Layout) -> bool:
    """Drivers set a bit in a small tensor's map that can make Blackwell fault (triton-lang/triton issue 10442)."""
    return 100 <= target.capability < 130 and len(layout.span) * layout.dtype.itemsize < 2**17


get_gpu = functools.cache(Gpu)


def current_gpu() -> Gpu:
    """The device of this thread's current context, or else device 0."""
    status, device = driver().cuCtxGetDevice()
    return get_gpu(0 if status else int(device))


def why_no_gpu() -> str | None:
    try:
        current_gpu()
    except Unavailable as error:
        return str(error)
    return None
