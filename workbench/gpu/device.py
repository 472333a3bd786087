"""Devices, memory and launches, through the driver. Streams and addresses are plain integers."""

import contextlib
import ctypes
import functools
import struct
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from workbench.compilers.binary import Binary, Source
from workbench.compilers.nvrtc import compile_kernel
from workbench.compilers.shipped import KERNELS, shipped_source
from workbench.core.errors import InvalidConfig, Unavailable
from workbench.core.launch import Geometry, Launch, Mapped, Operand
from workbench.core.targets import Target
from workbench.core.tensor_maps import DESCRIPTOR, SWIZZLES, Tiling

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


def why_no_gpu() -> str | None:
    try:
        current_gpu()
    except Unavailable as error:
        return str(error)
    return None


class Gpu:
    """A device and its primary context, which torch and CuPy use too."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.cu = cu = driver()
        self._device = checked(cu.cuDeviceGet(index))
        self.target = Target(
            checked(cu.cuDeviceGetName(256, self._device)).partition(b"\0")[0].decode(),
            10 * self.attribute("COMPUTE_CAPABILITY_MAJOR") + self.attribute("COMPUTE_CAPABILITY_MINOR"),
            self.attribute("MULTIPROCESSOR_COUNT"),
            self.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        )
        self._context = checked(cu.cuDevicePrimaryCtxRetain(self._device))
        self._functions: dict[Source, Function] = {}

    def attribute(self, name: str) -> int:
        attribute = getattr(self.cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(checked(self.cu.cuDeviceGetAttribute(attribute, self._device)))

    @contextlib.contextmanager
    def entered(self) -> Iterator[Any]:
        """The driver, with this context current; the caller's current device comes back afterwards."""
        checked(self.cu.cuCtxPushCurrent(self._context))
        try:
            yield self.cu
        finally:
            self.cu.cuCtxPopCurrent()

    def function(self, source: Source) -> "Function":
        """A shipped kernel, which stays loaded."""
        if source not in self._functions:
            self._functions.setdefault(source, Function(self, compile_kernel(source, self.target.arch)))
        return self._functions[source]

    def tensor_map(self, tiling: Tiling, address: int) -> bytes:
        encoded = self.encode(tiling, address)
        return ctypes.string_at(encoded.getPtr(), DESCRIPTOR.itemsize)

    def encode(self, tiling: Tiling, address: int) -> Any:
        cu, layout = self.cu, tiling.layout
        name = "T" * tiling.tf32 + {"f": "FLOAT", "i": "INT", "u": "UINT"}.get(tiling.element_type.kind, "BFLOAT")
        with self.entered():
            encoded = cu.cuTensorMapEncodeTiled(
                getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{name}{8 * layout.dtype.itemsize}"),
                len(tiling.box),
                address,
                [*map(cu.cuuint64_t, layout.shape[::-1])],
                [*map(cu.cuuint64_t, layout.byte_strides[-2::-1] or [0])],
                [*map(cu.cuuint32_t, tiling.box[::-1])],
                [cu.cuuint32_t(1)] * len(tiling.box),
                cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                cu.CUtensorMapSwizzle(SWIZZLES.index(tiling.swizzle)),
                cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        return checked(encoded)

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


class Function:
    """A kernel on a device, with its module's variables."""

    def __init__(self, gpu: Gpu, binary: Binary) -> None:
        self._gpu = gpu
        with gpu.entered() as cu:
            self._module = module = checked(cu.cuModuleLoadData(binary.cubin))
            weakref.finalize(self, _release, gpu, cu.cuModuleUnload, module).atexit = False
            self.handle = checked(cu.cuModuleGetFunction(module, binary.entry.encode()))
            names = cu.CUfunction_attribute
            self.static_shared = int(
                checked(cu.cuFuncGetAttribute(names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, self.handle))
            )
            dynamic = gpu.target.shared_bytes - self.static_shared
            checked(cu.cuFuncSetAttribute(self.handle, names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic))

    def variable(self, symbol: str) -> int:
        """Its address, once the launches that may use it have ended."""
        with self._gpu.entered() as cu:
            checked(cu.cuCtxSynchronize())
            return int(checked(cu.cuModuleGetGlobal(self._module, symbol.encode())))

    def launch(self, geometry: Geometry, arguments: Sequence[bytes], stream: int) -> None:
        table = (ctypes.c_char_p * max(len(arguments), 1))(*arguments)
        with self._gpu.entered() as cu:
            config = _configuration(cu, geometry)
            config.hStream = stream
            returned = cu.cuLaunchKernelEx(config, self.handle, ctypes.addressof(table), 0)
        if returned[0].name in _REFUSALS:
            raise InvalidConfig(f"{self._gpu.target.name} refuses this launch: {_REFUSALS[returned[0].name]}.")
        checked(returned)


_REFUSALS = {
    "CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES": "a block needs too many registers. Use fewer threads, or __launch_bounds__",
    "CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE": "its registers keep the grid from being resident. Use fewer blocks",
}


def _configuration(cu: Any, geometry: Geometry) -> Any:
    config, attributes = cu.CUlaunchConfig(), []
    config.gridDimX, config.gridDimY, config.gridDimZ = geometry.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = geometry.block
    config.sharedMemBytes = geometry.shared_bytes
    if geometry.cluster:
        attributes.append(attribute := cu.CUlaunchAttribute())
        attribute.id, extents = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, attribute.value.clusterDim
        extents.x, extents.y, extents.z = geometry.cluster
    if geometry.cooperative:
        attributes.append(attribute := cu.CUlaunchAttribute())
        attribute.id, attribute.value.cooperative = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE, 1
    if attributes:
        config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def _release(gpu: Gpu, free: Callable[..., Any], *args: Any) -> None:
    with contextlib.suppress(DriverError), gpu.entered():  # a lost context has freed everything
        free(*args)


class Event:
    """The point that a stream's queued work has reached."""

    def __init__(self, gpu: Gpu, stream: int) -> None:
        self._gpu = gpu
        with gpu.entered() as cu:
            self._handle = checked(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
            weakref.finalize(self, cu.cuEventDestroy, self._handle).atexit = False
            checked(cu.cuEventRecord(self._handle, stream))

    def hold_back(self, stream: int) -> None:
        """Later work on `stream` waits for this point. The host does not."""
        with self._gpu.entered() as cu:
            checked(cu.cuStreamWaitEvent(stream, self._handle, 0))

    @property
    def reached(self) -> bool:
        return bool(self._gpu.cu.cuEventQuery(self._handle)[0].name != "CUDA_ERROR_NOT_READY")


class Allocation:
    """Device memory, taken and given back in a stream's order."""

    def __init__(self, gpu: Gpu, size: int, stream: int) -> None:
        with gpu.entered() as cu:
            self.address = int(checked(cu.cuMemAllocAsync(max(size, 1), stream)))
        weakref.finalize(self, _release, gpu, cu.cuMemFreeAsync, self.address, stream).atexit = False


get_gpu = functools.cache(Gpu)


def current_gpu() -> Gpu:
    """The device of this thread's current context, or else device 0."""
    status, device = driver().cuCtxGetDevice()
    return get_gpu(0 if status else int(device))


class _Map:
    """A tensor map among a launch's parameters. It cannot be encoded before its address is known."""

    def __init__(self, gpu: Gpu, argument: Mapped, table: Any, position: int) -> None:
        self._gpu, self._table, self._position = gpu, table, position
        self.slot, self._tiling = argument
        self.address = -1
        self._encoded: Any = None

    def move_to(self, address: int) -> None:
        if self._encoded is None or self._gpu.cu.cuTensorMapReplaceAddress(self._encoded, address)[0]:
            self._encoded = self._gpu.encode(self._tiling, address)
            self._table[self._position] = self._encoded.getPtr()
        self.address = address


class Launcher:
    """Launches with everything prepared but the stream and the operands' addresses. For one thread's use."""

    def __init__(self, gpu: Gpu, launches: Sequence[Launch], slots: int, folder: Path = KERNELS) -> None:
        self.gpu = gpu
        self._launch_kernel = gpu.cu.cuLaunchKernelEx
        self._slots = (ctypes.c_uint64 * slots)()
        # Takes an address for each operand. For a scalar it takes the bits, of which the kernel reads the low ones.
        self.point_at = functools.partial(struct.Struct(f"{slots}Q").pack_into, memoryview(self._slots), 0)
        self._stream = -1
        self._memory: list[object] = []  # what the parameter tables point at
        self._maps: list[_Map] = []
        self.calls = [self._prepare(launch, folder) for launch in launches]

    def _prepare(self, launch: Launch, folder: Path) -> tuple[Any, Any, int]:
        function = self.gpu.function(shipped_source(launch.kernel, launch.constants, folder))
        table = (ctypes.c_void_p * len(launch.args))()
        for position, argument in enumerate(launch.args):
            if isinstance(argument, Operand):
                table[position] = ctypes.addressof(self._slots) + 8 * argument.slot
            elif isinstance(argument, Mapped):
                self._maps.append(_Map(self.gpu, argument, table, position))
            else:
                self._memory.append(value := np.array(argument))
                table[position] = value.ctypes.data
        self._memory.append(table)
        return _configuration(self.gpu.cu, launch.geometry), function.handle, ctypes.addressof(table)

    def launch(self, stream: int) -> None:
        if stream != self._stream:
            for config, _, _ in self.calls:
                config.hStream = stream
            self._stream = stream
        for tensor_map in self._maps:
            if (address := self._slots[tensor_map.slot]) != tensor_map.address:
                tensor_map.move_to(address)
        for config, function, table in self.calls:
            if self._launch_kernel(config, function, table, 0)[0]:
                # Another context, or none, is current. Asking first would slow down every launch.
                with self.gpu.entered():
                    checked(self._launch_kernel(config, function, table, 0))
