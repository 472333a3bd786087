"""Compiles numba-cuda kernels to PTX without a driver, and lays out their arguments as that PTX takes them.

This module holds all that we use of numba-cuda's private names: `_can_compile`, the compiler's lock, and the
`get_current_device` of its dispatcher.
"""

import importlib.util
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from workbench.core.errors import CompileError, Unavailable
from workbench.core.layouts import Layout
from workbench.core.signature import Buffer

_OPTIONS = ("fastmath", "debug", "opt", "launch_bounds")  # the options of cuda.jit that compile_ptx takes too


def require_kernel(function: Any) -> None:
    if not importlib.util.find_spec("numba_cuda"):
        raise Unavailable("numba-cuda is not installed. It comes with this project's `numba-cuda` extra.")
    if not hasattr(function, "forall") or not hasattr(function, "targetoptions") or function.targetoptions["device"]:
        raise TypeError(
            f"from_numba takes a kernel under @cuda.jit, with NUMBA_ENABLE_CUDASIM unset; not {function!r}."
        )
    if used := [option for option in ("link", "extensions") if function.targetoptions.get(option)]:
        raise Unavailable(f"{function.__name__} has {used[0]}=, which from_numba does not support.")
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


def compile_numba(function: Any, signature: Sequence[Any], capability: int) -> str:
    from numba import cuda
    from numba.cuda.core.compiler_lock import global_compiler_lock

    options = {name: function.targetoptions.get(name) for name in _OPTIONS}
    options |= {"lineinfo": not options["debug"], "cc": divmod(capability, 10)}
    device = types.SimpleNamespace(compute_capability=options["cc"])
    with global_compiler_lock:
        # To compile a device function, the dispatcher asks the driver for the capability, and ignores `cc`.
        ask_driver, cuda.dispatcher.get_current_device = cuda.dispatcher.get_current_device, lambda: device
        try:
            return str(cuda.compile_ptx(function.py_func, tuple(signature), **options)[0])
        except _errors() as error:
            raise CompileError(f"{function.__name__} does not compile:\n{error}") from None
        finally:
            cuda.dispatcher.get_current_device = ask_driver
