"""Compiles numba-cuda kernels to PTX without a driver, and lays out their arguments as that PTX takes them.

This module holds the private names of numba-cuda's compiler that we use: its kernels, code libraries and lock.
"""

import importlib.util
import linecache
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from workbench.core.errors import CompileError, Unavailable
from workbench.core.layouts import Layout
from workbench.core.signature import Buffer

# A GPU gets these two from NVIDIA's device runtime, which comes as machine code.
_GRID_GROUP = """
#include <cooperative_groups.h>
extern "C" __device__ unsigned long long cudaCGGetIntrinsicHandle(cudaCGScope) { return 0; }
extern "C" __device__ cudaError_t cudaCGSynchronize(unsigned long long, unsigned) {
  cooperative_groups::this_grid().sync();
  return cudaSuccess;
}
"""


def require_kernel(function: Any) -> None:
    if not importlib.util.find_spec("numba_cuda"):
        raise Unavailable("numba-cuda is not installed. It comes with this project's `numba-cuda` extra.")
    if not hasattr(function, "forall") or not hasattr(function, "targetoptions") or function.targetoptions["device"]:
        raise TypeError(
            f"from_numba takes a kernel under @cuda.jit, with NUMBA_ENABLE_CUDASIM unset; not {function!r}."
        )
    if function.targetoptions.get("extensions"):
        raise Unavailable(f"{function.__name__} has extensions=, which from_numba does not support.")
    if not function._can_compile:
        raise Unavailable(f"{function.__name__} has a fixed signature. Pass cuda.jit({function.__name__}.py_func).")


def type_of(name: str, arg: Any) -> Any:
    """The numba type of an argument, in which a `Buffer` stands for each array."""
    from numba import cuda

    if isinstance(arg, tuple):
        return cuda.types.BaseTuple.from_types([type_of(name, item) for item in arg], type(arg))
    is_array = isinstance(arg, Buffer) and not arg.tiling
    if not (is_array or isinstance(arg, int | float | complex | np.number | np.bool_)):
        raise TypeError(f"parameter {name} takes an array, a number or a tuple of those, not {type(arg).__name__}.")
    try:
        found = cuda.typing.typeof.typeof(np.empty(0, arg.layout.dtype) if is_array else arg)
    except _errors() as error:
        raise TypeError(f"parameter {name} has a type that numba-cuda does not take: {error}") from None
    return found.copy(ndim=len(arg.layout.shape), layout=_order(arg.layout)) if is_array else found


def _order(layout: Layout) -> str:
    transposed = Layout(layout.shape[::-1], layout.strides[::-1], layout.dtype)
    return "C" if layout.is_contiguous else "F" if transposed.is_contiguous else "A"


def _errors() -> tuple[type[Exception], ...]:
    import numba.cuda

    return ValueError, numba.core.errors.NumbaError, numba.cuda.core.errors.NumbaError


def flattened(arg: Any) -> Iterator[Any]:
    """Yields the PTX parameters that an argument becomes.

    An array becomes two unused pointers, its size, its item size, its address, its shape and its strides.
    """
    if isinstance(arg, tuple):
        for item in arg:
            yield from flattened(item)
    elif isinstance(arg, Buffer):
        layout = arg.layout
        yield from (None, None, layout.size, layout.dtype.itemsize, arg, *layout.shape, *layout.byte_strides)
    elif isinstance(arg, complex | np.complexfloating):
        yield from (arg.real, arg.imag)
    else:
        yield arg.view(np.uint16) if isinstance(arg, np.float16) else arg


def compile_numba(function: Any, signature: Sequence[Any], capability: int) -> Any:
    """Returns the kernel's code library, as the dispatcher would make it on a GPU."""
    from unittest import mock

    from numba import cuda
    from numba.cuda.core.compiler_lock import global_compiler_lock

    options = with_lines(function.py_func, function.targetoptions | {"lto": False})
    device = types.SimpleNamespace(compute_capability=divmod(capability, 10))
    with (
        global_compiler_lock,
        # These two would ask the driver for the capability.
        mock.patch.object(cuda.dispatcher, "get_current_device", return_value=device),
        mock.patch.object(cuda.codegen.CUDACodeLibrary, "_ensure_cc", lambda _, cc: cc or device.compute_capability),
    ):
        try:
            return cuda.dispatcher._Kernel(function.py_func, tuple(signature), **options).library
        except _errors() as error:
            raise CompileError(f"{function.__name__} does not compile:\n{error}") from None


def with_lines(function: Any, options: dict[str, Any]) -> dict[str, Any]:
    """Reports need the lines of Python, which `debug` includes. A function that numba has generated has none."""
    has_source = bool(linecache.getlines(function.__code__.co_filename))
    return options | {"lineinfo": has_source and not options.get("debug")}


def linked_ptx(library: Any) -> str:
    """One module of PTX, with the CUDA sources that the kernel calls into. float16's operators are among those."""
    from numba.cuda import CUSource
    from numba.cuda.memory_management.nrt import NRT_LIBRARY

    cc = next(iter(library._ptx_cache))  # what the kernel was compiled for
    if NRT_LIBRARY in library._linking_files:
        raise Unavailable(
            f"{library.name} allocates arrays in the kernel, with numba's runtime. That is not supported."
        )
    if library.use_cooperative:
        library._linking_files, library.needs_cudadevrt = {*library._linking_files, CUSource(_GRID_GROUP)}, False
    # The linker refuses modules whose flags differ in what to do on a conflict. NVRTC's say to fail.
    flag = '!"Debug Info Version"'
    library._llvm_strs = [text.replace(f"i32 2, {flag}", f"i32 1, {flag}") for text in library.llvm_strs]
    modules = library.get_asm_strs(cc)  # Under `debug`, each device function has its own.
    if len(modules) == 1 and not library._linking_files:
        return str(modules[0])
    library._lto = True
    return str(library.get_lto_ptx(cc).rstrip("\0"))
