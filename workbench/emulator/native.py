"""The emulator's use of numba: decorators, a cache that notices edits, and the few operations that numba lacks."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba import types
from numba.extending import intrinsic, register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])


def inline(function: Function) -> Function:
    """A function that native code may call. Division by zero raises nothing there."""
    return cast(Function, register_jitable(forceinline=True, error_model="numpy")(function))


@functools.cache
def _source_digest() -> str:
    folder = Path(__file__).parent
    sources = [Path(__file__), *sorted(folder.glob("arithmetic/*.py")), *sorted(folder.glob("machine/*.py"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:10]


def cacheable(function: Function, name: str) -> Function:
    """An entry point for an `inline` function, which numba caches under `name` and the digest of our sources.

    Left alone, numba watches only the defining file, and keys a closure by a pickle that varies between processes.
    """
    parameters = ", ".join(f"a{position}" for position in range(function.__code__.co_argcount))
    code = compile(f"lambda {parameters}: body({parameters})", __file__, "eval")
    entry = eval(code, {"body": function, "__name__": __name__})
    entry.__name__ = entry.__qualname__ = f"{name}_{_source_digest()}".replace(".", "_")
    return cast(Function, entry)


def native(function: Function, name: str | None = None) -> Function:
    """A function that Python may call, compiled on first use and cached on disk."""
    jit = numba.njit(cache=True, nogil=True, error_model="numpy")
    return cast(Function, jit(cacheable(inline(function), name or function.__name__)))


def _intrinsic(definition: Callable[..., Any]) -> Any:
    return intrinsic(definition)


@_intrinsic
def fused_multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """Rounds once, with or without fma hardware."""
    return a(a, a, a), lambda context, builder, signature, values: builder.fma(*values)


@_intrinsic
def reinterpret(_: Any, value: Any, to: Any) -> Any:
    """The same bits as the type `to`, which has the same size."""
    target = to.instance_type
    if target.bitwidth != value.bitwidth:
        return None
    return target(value, to), lambda context, builder, signature, values: builder.bitcast(
        values[0], context.get_value_type(target)
    )


@_intrinsic
def at(_: Any, address: Any, like: Any) -> Any:
    """A pointer to host memory, of the type `like` or of the elements of the array `like`. Nothing checks it."""
    pointer = types.CPointer(like.dtype if isinstance(like, types.Array) else like.instance_type)
    return pointer(types.int64, like), lambda context, builder, signature, values: builder.inttoptr(
        values[0], context.get_value_type(pointer)
    )


@_intrinsic
def count_ones(_: Any, value: Any) -> Any:
    return value(value), lambda context, builder, signature, values: builder.ctpop(values[0])


@_intrinsic
def count_leading_zeros(_: Any, value: Any) -> Any:
    return value(value), lambda context, builder, signature, values: builder.ctlz(
        values[0], context.get_constant(types.boolean, False)
    )
