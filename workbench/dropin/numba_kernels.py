"""numba-cuda's launches, on the emulated device. It types, compiles and packs the arguments as on a GPU."""

import copy
import ctypes
import functools
import inspect
import types
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba.cuda import dispatcher
from numba.cuda.codegen import CUDACodeLibrary
from numba.cuda.cudadrv import devicearray, driver

from workbench.compilers.numba import with_lines
from workbench.core.dtypes import NDArray
from workbench.core.launch import Dim3, Geometry
from workbench.core.targets import Target
from workbench.dropin import numba_driver
from workbench.dropin.ledger import Ledger
from workbench.dropin.numba_driver import MEMORY, stream_of
from workbench.dropin.streams import STREAMS
from workbench.emulator.emulation import Emulation
from workbench.emulator.sanitizer.watch import Watch
from workbench.runtime.arguments import buffers_in, describe
from workbench.runtime.backends import emulator
from workbench.runtime.kernels.compiled import Built, launch_built
from workbench.runtime.kernels.numba import built_from, raised_in
from workbench.runtime.options import Options
from workbench.runtime.runs import Run


def install(ledger: Ledger) -> None:
    numba_driver.install(target := ledger.settings.target)
    kernel, compile_kernel = dispatcher._Kernel, dispatcher._Kernel.__init__

    def compile_with_lines(kernel: Any, function: Any, *args: Any, **options: Any) -> None:
        compile_kernel(kernel, function, *args, **with_lines(function, options))
        kernel.library.python_function = function

    kernel.__init__, kernel.launch = compile_with_lines, _launch
    kernel.bind = lambda kernel: kernel.library.get_cufunc()
    CUDACodeLibrary.get_cufunc = lambda library: _loaded(library, target)
    driver.Context.get_active_blocks_per_multiprocessor = lambda context, function, *args: function.resident(*args)
    devicearray._to_strided_memory_view = _on_device
    # What is compiled here has lines and no machine code, so it stays out of the cache on disk that a GPU reads.
    dispatcher.CUDADispatcher.enable_caching = lambda dispatcher: None


class _Function:
    """Stands for a kernel that the driver has loaded."""

    def __init__(self, library: Any, target: Target) -> None:
        source = library.python_function
        self.target, self.name, self.parameters = target, source.__name__, [*inspect.signature(source).parameters]
        self.built: Built = built_from(library, source)

    @functools.cached_property
    def attrs(self) -> Any:
        how = Emulation(self.target, Watch(check=True))
        return driver.FuncAttr(*self.built.code.attributes(how))

    @property
    def kernel(self) -> Any:
        return types.SimpleNamespace(attributes=types.SimpleNamespace(max_threads_per_block=self.attrs.maxthreads))

    def resident(self, threads: int, shared: int) -> int:
        geometry = Geometry(Dim3(1), Dim3(threads), shared)
        return geometry.blocks_per_multiprocessor(self.target, self.attrs.shared, self.attrs.regs)


def _loaded(library: Any, target: Target) -> _Function:
    if not library._cufunc_cache:
        library._cufunc_cache[0] = _Function(library, target)
    function: _Function = library._cufunc_cache[0]
    return function


class _Address(int):
    """A device array's address among the packed arguments. It brings along the elements that a kernel may reach."""

    array: Any

    @staticmethod
    def of(array: Any) -> "_Address":
        address = _Address(array.device_ctypes_pointer.value or 0)
        address.array = array
        return address

    def elements(self) -> NDArray:
        return MEMORY.view(self, self.array.shape, self.array.dtype, self.array.strides)


def _on_device(value: Any, stream: Any = 0, copy: bool = True, user_explicit: bool = False) -> tuple[Any, bool]:
    """A view of an argument in device memory, and whether that is a copy of the host's."""
    if hasattr(value, "untyped_storage") and not value.is_cuda:
        raise TypeError("a kernel cannot take a tensor that is on the host. Call .cuda() on it.")
    array, is_copy = devicearray.auto_device(value, stream, copy, user_explicit)
    return _with_address(array), is_copy


def _with_address(array: Any) -> Any:
    view = copy.copy(array._strided_memory_view_shim)
    view.ptr = _Address.of(array)
    return view


def _described(name: str, packed: Any) -> Any:
    if isinstance(packed, _Address):
        return describe(name, packed.elements(), strided=True)
    return np.asarray(packed)[()] if isinstance(packed, ctypes._SimpleCData) else packed


def _launch(kernel: Any, args: Sequence[Any], grid: Any, block: Any, stream: Any = 0, shared: int = 0) -> None:
    __tracebackhide__ = True
    library, described, copies_back = kernel.library, [], list[Any]()
    function = library.get_cufunc()
    name, parameters = function.name, function.parameters
    if len(args) != len(kernel.argument_types):
        raise TypeError(f"{name} takes {len(kernel.argument_types)} arguments, but was launched with {len(args)}.")
    for parameter, kind, arg in zip(parameters, kernel.argument_types, args, strict=False):
        kernel._prepare_args(kind, arg, stream, copies_back, packed := list[Any]())
        described += [_described(parameter, value) for value in packed]
    addresses = [x.__cuda_array_interface__["data"][0] for x in library.referenced_objects.values()]
    addresses += [x for x in described if type(x) is int and x >= 2**32]
    reachable = [describe("an array that a pointer leads to", x) for x in map(MEMORY.find, addresses) if x is not None]
    geometry = Geometry(Dim3(*grid), Dim3(*block), shared, cooperative=kernel.cooperative)

    def issue(options: Options) -> Run:
        return launch_built(name, function.built, geometry, described, options, function.target, reachable=reachable)

    STREAMS.launch(name, issue, stream_of(stream.handle), (x.array for x in buffers_in([*described, *reachable])))
    if kernel.debug and (raised := raised_in(function.built.code, emulator())):
        error, details, place = kernel.call_helper.get_exception(raised.code)
        where = "In function {!r}, file {}, line {}, ".format(*place) if place else ""
        where += f"tid={[*raised.thread[::-1]]} ctaid={[*raised.block[::-1]]}"
        raise error(f"{where}: {details[0]}" if details else where, *(details or ())[1:])
    for copy_back in copies_back:
        copy_back()
