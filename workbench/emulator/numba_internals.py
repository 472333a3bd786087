"""The only module that imports numba, and the only one that uses its private names.

numba optimises every function and makes machine code of it, and does so again in each caller that it is linked into.
Here a helper gets only LLVM's function passes, without which its callers' loops would not be vectorised.

Cached code is in our own format, with one checksummed file for each signature. numba's format, an index and numbered
entries, has two faults. It raises on a truncated file. And two processes that add different signatures at once can take
the same number, after which one signature loads the other's code.
"""

import functools
import os
import pickle
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from workbench.core.cache import cache_folder, entry_for, read_entry, write_entry
from workbench.core.interrupts import uncollected, uninterrupted

with uninterrupted(), uncollected():
    import numba
    from llvmlite import binding, ir
    from numba import cloudpickle, types
    from numba.core import caching, cgutils, codegen, compiler, registry, serialize
    from numba.core.compiler_lock import global_compiler_lock
    from numba.core.typing import templates
    from numba.extending import intrinsic, lower_builtin, register_jitable

    _CONTEXT = registry.cpu_target.target_context
    _CONTEXT.refresh()  # The rest of numba's imports would come with the first function.

__all__ = ["binding", "cgutils", "cloudpickle", "global_compiler_lock", "intrinsic", "ir", "numba", "types"]

_CODEGEN = _CONTEXT.codegen()
HAS_AVX2 = "+avx2" in _CODEGEN.magic_tuple()[2].split(",")
_FOLDER = Path(os.environ["NUMBA_CACHE_DIR"], "workbench") if os.environ.get("NUMBA_CACHE_DIR") else cache_folder()


def native_entry(*key: object) -> Path:
    """Where to cache code for this processor and this numba."""
    return entry_for((key, numba.__version__, _CODEGEN.magic_tuple()), _FOLDER)


class _Unloaded(codegen.JITCodeLibrary):  # type: ignore[misc]
    """A library that numba links and optimises, but does not turn into machine code."""

    def _finalize_final_module(self) -> None:
        self._finalize_dynamic_globals()
        self._finalized = True


class _Helper(_Unloaded):
    """A library that is only linked into others."""

    def _optimize_final_module(self) -> None:
        pass

    def get_pointer_to_function(self, name: str) -> int:
        return 0

    def set_env(self, name: str, environment: object) -> None:
        """numba asks this of the library's `codegen`. Only Python objects need an environment."""

    codegen = property(lambda self: self)


class _HelperCompiler(compiler.Compiler):  # type: ignore[misc]
    def __init__(self, typing: Any, target: Any, library: Any, *rest: Any) -> None:
        super().__init__(typing, target, library or _Helper(_CODEGEN, "helper"), *rest)


_AS_HELPER = {"error_model": "numpy", "pipeline_class": _HelperCompiler, "no_cfunc_wrapper": True}


def register_helper(function: Callable[..., Any]) -> Any:
    return register_jitable(forceinline=True, **_AS_HELPER)(function)


def register_call(function: Callable[..., Any], result: Any, emit: Callable[..., Any]) -> None:
    """Lets native code call a function that numba does not look at. `emit` writes the IR of each call."""

    def generic(_: object, operands: Sequence[Any], keywords: object) -> Any:
        return None if keywords else result(*map(types.unliteral, operands))

    template = type("Call", (templates.AbstractTemplate,), {"key": staticmethod(function), "generic": generic})
    templates.infer_global(function, types.Function(template))
    lower_builtin(function, types.VarArg(types.Any))(emit)


def as_words(context: Any, builder: Any, kinds: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    """Flattens integers, booleans, pointers, records and tuples of those to 64-bit integers."""
    words = []
    for kind, value in zip(kinds, values, strict=True):
        if isinstance(kind, types.BaseTuple):
            words += as_words(context, builder, list(kind), cgutils.unpack_tuple(builder, value))
        elif isinstance(kind, types.Record | types.CPointer):
            words.append(builder.ptrtoint(value, cgutils.intp_t))
        elif isinstance(kind, types.Integer | types.Boolean):
            words.append(context.cast(builder, value, kind, types.int64))
        else:
            raise TypeError(f"a {kind} cannot be passed to or from a separately compiled function.")
    return words


def _from_words(builder: Any, kind: Any, words: Any) -> Any:
    if isinstance(kind, types.BaseTuple):
        return _CONTEXT.make_tuple(builder, kind, [_from_words(builder, item, words) for item in kind])
    if isinstance(kind, types.Record | types.CPointer):
        return builder.inttoptr(next(words), _CONTEXT.get_value_type(kind))
    return builder.trunc(next(words), _CONTEXT.get_value_type(kind))


def _word_count(kind: Any) -> int:
    return sum(map(_word_count, kind)) if isinstance(kind, types.BaseTuple) else 1


def optimised(function: Callable[..., Any], operands: Sequence[Any], symbol: str, attribute: str) -> Any:
    """An LLVM module with a C function of 64-bit integers, which does what `function` does with these types."""
    dispatcher = numba.njit(forceinline=True, no_cpython_wrapper=True, **_AS_HELPER)(function)
    dispatcher.compile(operands := tuple(operands))
    body, library = dispatcher.overloads[operands], _Unloaded(_CODEGEN, symbol)
    module, word = library.create_ir_module(symbol), cgutils.intp_t
    entry = ir.Function(module, ir.FunctionType(word, [word] * sum(map(_word_count, operands))), symbol)
    set.add(entry.attributes, attribute)  # llvmlite would refuse one that it does not know.
    builder, words = ir.IRBuilder(entry.append_basic_block()), iter(entry.args)
    values = [_from_words(builder, kind, words) for kind in operands]
    result = _CONTEXT.call_internal_no_propagate(builder, body.fndesc, body.signature, values)[1]
    kind = body.signature.return_type
    builder.ret(word(0) if kind == types.none else as_words(_CONTEXT, builder, [kind], [result])[0])
    library.add_ir_module(module)
    library.add_linking_library(body.library)
    library.finalize()
    return library._final_module


def machine_code(module: Any) -> bytes:
    return bytes(_CODEGEN._tm.emit_object(module))


def load_code(code: bytes, symbol: str) -> int:
    """Returns the address of the function."""
    engine = _CODEGEN._engine._ee
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return int(engine.get_function_address(symbol))


class _Cache(caching._Cache):  # type: ignore[misc]
    """Takes the place of numba's. The function's name already holds the digest of its sources."""

    cache_path = enable = disable = flush = None

    def __init__(self, function: Callable[..., Any]) -> None:
        self._entry = functools.partial(native_entry, function.__name__)

    def load_overload(self, signature: object, context: Any) -> Any:
        context.refresh()
        members = read_entry(self._entry(str(signature)), "code")
        return members and compiler.CompileResult._rebuild(context, *pickle.loads(members[0]))

    def save_overload(self, signature: object, result: Any) -> None:
        if not result.library.has_dynamic_globals:
            write_entry(self._entry(str(signature)), {"code": serialize.dumps(result._reduce())})


def cached_dispatcher(function: Callable[..., Any]) -> Any:
    dispatcher = numba.njit(error_model="numpy", nogil=True, no_cfunc_wrapper=True)(function)
    dispatcher._cache = _Cache(function)
    return dispatcher


def cached_ufunc(function: Callable[..., Any], signature: object) -> Any:
    vectorized = numba.vectorize(function)
    vectorized._dispatcher.cache = _Cache(function)
    vectorized.add(signature)
    return vectorized.ufunc
