"""How the emulator uses numba: the decorators for native code, and a disk cache that notices edits to its sources."""

import functools
import hashlib
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np

from workbench.core.dtypes import DType
from workbench.emulator.graphs import closure
from workbench.emulator.linking import Callback, call_when_needed, compiled
from workbench.emulator.numba_internals import cached_dispatcher, cached_ufunc, numba, register_call, register_helper

Jittable = TypeVar("Jittable", bound=Callable[..., Any])

i64: Any = np.int64  # Native code has no other int, so the type checker should not tell the two apart.

_ROOT = Path(__file__).parents[2]  # the folder that holds the package
_ARITHMETIC = Path(__file__).parent / "arithmetic"
_IMPORT = re.compile(rb"\nfrom (workbench[\w.]*) import (\([^)]*|.*)")


def inline(function: Jittable) -> Jittable:
    """Marks a function that native code may call. Division by zero raises nothing there."""
    return cast(Jittable, register_helper(function))


def outlined(function: Jittable) -> Jittable:
    """As `inline`, for a function that is large or seldom run. It is compiled when native code first calls it.

    It takes integers, pointers, records and tuples of those, and returns an integer, a `bool` or `None`.
    """
    result = {None: numba.void, bool: numba.boolean}.get(function.__annotations__["return"], numba.int64)

    def emit(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        name = _unique(f"{function.__module__}.{function.__name__}", function)
        word = call_when_needed(context, builder, name, function, signature.args, values)
        return context.get_dummy_value() if result == numba.void else context.cast(builder, word, numba.int64, result)

    register_call(function, result, emit)
    return function


def fields(*names: str) -> DType:
    """The type of a record of 64-bit integers, which native code and Python share."""
    return np.dtype([(name, np.int64) for name in names])


@functools.cache
def _dependencies(path: Path) -> set[Path]:
    """The package's files that this one imports."""
    found = set()
    for module, names in _IMPORT.findall(path.read_bytes()):
        imported = _ROOT.joinpath(*module.decode().split("."))
        submodules = (imported / name for name in re.findall(r"\w+", names.decode()))
        found |= {each.with_suffix(".py") for each in (submodules if imported.is_dir() else [imported])}
    if path == _ARITHMETIC / "meaning.py":  # Code that takes a meaning as an argument may be given any of them.
        found |= set(_ARITHMETIC.glob("*.*"))
    return set(filter(Path.is_file, found))


def sources_of(path: Path) -> set[Path]:
    """Every file whose functions, constants or tables can end up in the native code that `path` defines."""
    return closure([path, Path(__file__)], _dependencies)


@functools.cache
def _source_digest(file: str) -> str:
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(sources_of(Path(file)))))).hexdigest()[:10]


def _unique(name: str, function: Callable[..., Any]) -> str:
    return re.sub(r"\W", "_", f"{name}_{_source_digest(function.__code__.co_filename)}")


def _cacheable(function: Jittable, name: str) -> Jittable:
    """Wraps an `inline` function in an entry point that is cached under `name` and the digest of its sources."""
    parameters = ", ".join(f"a{position}" for position in range(function.__code__.co_argcount))
    entry = eval(
        compile(f"lambda {parameters}: body({parameters})", __file__, "eval"), {"body": function, "__name__": __name__}
    )
    entry.__name__ = entry.__qualname__ = _unique(name, function)
    return cast(Jittable, entry)


def native(function: Jittable, name: str | None = None) -> Jittable:
    """Makes a function that Python may call. It is compiled on first use and cached on disk."""
    return cast(Jittable, cached_dispatcher(_cacheable(inline(function), name or function.__name__)))


def ufunc(function: Callable[..., Any], name: str, result: DType, *operands: DType) -> Callable[..., Any]:
    """Turns an `inline` function of scalars into a NumPy ufunc, which is cached on disk."""
    signature = numba.from_dtype(result)(*map(numba.from_dtype, operands))
    return cast(Callable[..., Any], cached_ufunc(_cacheable(function, name), signature))


def callback(function: Callable[..., int], name: str, records: Sequence[DType] = ()) -> Callback:
    """Native code with an address, for `intrinsics.call`. It takes and returns 64-bit integers, and must not raise.

    The first arguments are addresses of `records`, and the function receives the records themselves.
    """
    operands = [*map(numba.from_dtype, records), *[numba.int64] * (function.__code__.co_argcount - len(records))]
    return compiled(_unique(name, function), function, operands)
