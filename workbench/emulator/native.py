"""The emulator's use of numba: decorators, and a cache that notices edits."""

import functools
import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from workbench.core.dtypes import DType
from workbench.emulator.intrinsics import staggered
from workbench.emulator.numba_internals import cached_dispatcher, cached_ufunc, numba, register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])

i64: Any = np.int64  # native code has no other int, so the type checker should not tell the two apart

_PLAIN = (
    "intrinsics.py",
    "arithmetic/*.*",
    "machine/addresses.py",
    "machine/memory.py",
    "machine/mbarriers.py",
    "ptx/vm/*.py",
)
_EVENTS = ("intrinsics.py", "sanitizer/events/*.py")
_SOURCES = {".events.": _EVENTS, ".watchers.": (*_PLAIN, *_EVENTS, "ptx/watchers/*.py"), "": _PLAIN}


def inline(function: Function) -> Function:
    """A function that native code may call. Division by zero raises nothing there."""
    return cast(Function, register_jitable(forceinline=True, error_model="numpy")(function))


def outlined(function: Function) -> Function:
    """As `inline`, for one that is large or seldom run. numba compiles it anew for each literal, so pass `i64(0)`."""
    return cast(Function, register_jitable(error_model="numpy")(function))


def fields(*names: str) -> DType:
    """The type of a record that native code and Python share."""
    return np.dtype([(name, np.int64) for name in names])


@functools.cache
def _source_digest(module: str) -> str:
    """Of the sources that a module's native code may call."""
    folder = Path(__file__).parent
    patterns = next(patterns for part, patterns in _SOURCES.items() if part in module)
    sources = [Path(__file__), *(path for pattern in patterns for path in sorted(folder.glob(pattern)))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:10]


def _cacheable(function: Function, name: str, *, stagger: bool = False) -> Function:
    """An entry point for an `inline` function, which numba caches under `name` and the digest of our sources.

    Left alone, numba watches only the defining file, and keys a closure by a pickle that varies between processes.
    """
    parameters = ", ".join(f"a{position}" for position in range(function.__code__.co_argcount))
    code = compile(f"lambda {parameters}: {'staggered' * stagger}(body({parameters}))", __file__, "eval")
    entry = eval(code, {"body": function, "staggered": staggered, "__name__": __name__})
    entry.__name__ = entry.__qualname__ = re.sub(r"\W", "_", f"{name}_{_source_digest(function.__module__)}")
    return cast(Function, entry)


def native(function: Function, name: str | None = None) -> Function:
    """A function that Python may call, compiled on first use and cached on disk."""
    return cast(Function, cached_dispatcher(_cacheable(inline(function), name or function.__name__), nogil=True))


def ufunc(function: Callable[..., Any], name: str, result: DType, *operands: DType) -> Callable[..., Any]:
    """An `inline` function of scalars as a NumPy ufunc, cached on disk."""
    signature = numba.from_dtype(result)(*map(numba.from_dtype, operands))
    return cast(Callable[..., Any], cached_ufunc(_cacheable(function, name), signature))


class Callback:
    """Native code with an `address`, for `intrinsics.call`. It takes and returns 64-bit integers, and must not raise.

    A `cfunc` would do, but its wrapper is a second indirect call for every instruction.
    """

    def __init__(self, function: Callable[..., int], name: str) -> None:
        signature = numba.int64(*[numba.int64] * function.__code__.co_argcount)
        self.from_python = cached_dispatcher(_cacheable(inline(function), name, stagger=True), no_cfunc_wrapper=True)
        self.from_python.compile(signature)
        self.from_python.disable_compile()
        compiled = self.from_python.overloads[signature.args]
        self.address: int = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
