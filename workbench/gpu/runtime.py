"""Devices, memory and launches, through the driver. Streams and addresses are plain integers."""

import contextlib
import ctypes
import functools
import struct
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from workbench.gpu.compiler import KERNELS, Source, compile_kernel, shipped_source
from workbench.plan.errors import Unavailable
from workbench.plan.launch import Launch, Operand
from workbench.plan.targets import Target

DEFAULT_STREAM = 1  # CU_STREAM_LEGACY, which is also DLPack's name for it
_OLDEST_DRIVER = 13000  # CUDA 13.0


class DriverError(RuntimeError):
    """The CUDA driver refused a call."""


def checked(returned: tuple[Any, ...]) -> Any:
    """The result of a driver call, which comes after its status."""
    status, *results = returned
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise MemoryError("the GPU is out of memory")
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
        self._functions: dict[Source, Any] = {}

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

    def function(self, source: Source) -> Any:
        if source not in self._functions:
            binary = compile_kernel(source, self.target.arch)
            with self.entered() as cu:
                module = checked(cu.cuModuleLoadData(binary.cubin))
                function = checked(cu.cuModuleGetFunction(module, binary.entry.encode()))
                names = cu.CUfunction_attribute
                static = checked(cu.cuFuncGetAttribute(names.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
                dynamic = self.target.shared_bytes - static
                checked(cu.cuFuncSetAttribute(function, names.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic))
            self._functions[source] = function
        return self._functions[source]

    def copy(self, to: int, source: int, size: int, stream: int) -> None:
        """Between this device and the host, after the stream's queued work; returns when done."""
        with self.entered() as cu:
            checked(cu.cuMemcpyAsync(to, source, size, stream))
            checked(cu.cuStreamSynchronize(stream))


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
        weakref.finalize(self, self._free, gpu, self.address, stream).atexit = False

    @staticmethod
    def _free(gpu: Gpu, address: int, stream: int) -> None:
        with contextlib.suppress(DriverError), gpu.entered() as cu:  # a lost context has freed everything
            cu.cuMemFreeAsync(address, stream)


get_gpu = functools.cache(Gpu)


def current_gpu() -> Gpu:
    """The device of this thread's current context, or else device 0."""
    status, device = driver().cuCtxGetDevice()
    return get_gpu(0 if status else int(device))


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
        self.calls = [self._prepare(launch, folder) for launch in launches]

    def _prepare(self, launch: Launch, folder: Path) -> tuple[Any, Any, int]:
        function = self.gpu.function(shipped_source(launch.kernel, launch.constants, folder))
        config = self.gpu.cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = launch.geometry.grid
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.geometry.block
        config.sharedMemBytes = launch.geometry.shared_bytes
        table = (ctypes.c_void_p * len(launch.args))()
        for position, argument in enumerate(launch.args):
            if isinstance(argument, Operand):
                table[position] = ctypes.addressof(self._slots) + 8 * argument.slot
            else:
                self._memory.append(value := np.array(argument))
                table[position] = value.ctypes.data
        self._memory.append(table)
        return config, function, ctypes.addressof(table)

    def launch(self, stream: int) -> None:
        if stream != self._stream:
            for config, _, _ in self.calls:
                config.hStream = stream
            self._stream = stream
        for config, function, table in self.calls:
            if self._launch_kernel(config, function, table, 0)[0]:
                # Another context, or none, is current. Asking first would slow down every launch.
                with self.gpu.entered():
                    checked(self._launch_kernel(config, function, table, 0))
