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
from workbench.emulator.intrinsics import record, staggered
from workbench.emulator.numba_internals import cached_dispatcher, cached_ufunc, numba, register_jitable

Jittable = TypeVar("Jittable", bound=Callable[..., Any])

i64: Any = np.int64  # Native code has no other int, so the type checker should not tell the two apart.

_ROOT = Path(__file__).parents[2]  # the folder that holds the package
_ARITHMETIC = Path(__file__).parent / "arithmetic"
_IMPORT = re.compile(rb"\nfrom (workbench[\w.]*) import (\([^)]*|.*)")


def inline(function: Jittable) -> Jittable:
    """Marks a function that native code may call. Division by zero raises nothing there."""
    return cast(Jittable, register_jitable(forceinline=True, error_model="numpy")(function))


def outlined(function: Jittable) -> Jittable:
    """As `inline`, for a function that is large or seldom run.

    numba compiles it again for each literal argument, so pass `i64(0)` and not `0`.
    """
    return cast(Jittable, register_jitable(error_model="numpy")(function))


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


def _cacheable(function: Jittable, name: str, records: Sequence[DType] = (), *, stagger: bool = False) -> Jittable:
    """Wraps an `inline` function in an entry point that numba caches under `name` and the digest of its sources.

    Left alone, numba watches only the defining file, and keys a closure by a pickle that varies between processes.
    The first arguments are addresses of `records`, and the function receives the records themselves.
    """
    parameters = [f"a{position}" for position in range(function.__code__.co_argcount)]
    record_types = {f"{parameter}_type": dtype for parameter, dtype in zip(parameters, records, strict=False)}
    arguments = [f"record({each}, {each}_type)" if f"{each}_type" in record_types else each for each in parameters]
    text = f"lambda {', '.join(parameters)}: {'staggered' * stagger}(body({', '.join(arguments)}))"
    scope = {"body": function, "record": record, "staggered": staggered, "__name__": __name__, **record_types}
    entry = eval(compile(text, __file__, "eval"), scope)
    digest = _source_digest(function.__code__.co_filename)
    entry.__name__ = entry.__qualname__ = re.sub(r"\W", "_", f"{name}_{digest}")
    return cast(Jittable, entry)


def native(function: Jittable, name: str | None = None) -> Jittable:
    """Makes a function that Python may call. It is compiled on first use and cached on disk."""
    return cast(Jittable, cached_dispatcher(_cacheable(inline(function), name or function.__name__), nogil=True))


def ufunc(function: Callable[..., Any], name: str, result: DType, *operands: DType) -> Callable[..., Any]:
    """Turns an `inline` function of scalars into a NumPy ufunc, which is cached on disk."""
    signature = numba.from_dtype(result)(*map(numba.from_dtype, operands))
    return cast(Callable[..., Any], cached_ufunc(_cacheable(function, name), signature))


class Callback:
    """Native code with an `address`, for `intrinsics.call`. It takes and returns 64-bit integers, and must not raise.

    A `cfunc` would do, but its wrapper is a second indirect call for every instruction.
    """

    def __init__(self, function: Callable[..., int], name: str, records: Sequence[DType] = ()) -> None:
        signature = numba.int64(*[numba.int64] * function.__code__.co_argcount)
        entry = _cacheable(inline(function), name, records, stagger=True)
        self.from_python = cached_dispatcher(entry, no_cfunc_wrapper=True)
        self.from_python.compile(signature)
        self.from_python.disable_compile()
        compiled = self.from_python.overloads[signature.args]
        self.address: int = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
