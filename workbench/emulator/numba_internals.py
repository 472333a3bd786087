"""The only module that imports numba, and the only one that uses its private names.

Cached code stays in numba's folders, but in our own format, with one checksummed file for each signature. numba's
format, an index and numbered entries, has two faults. It raises on a truncated file. And two processes that add
different signatures at once can take the same number, after which one signature loads the other's code.
"""

import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

from workbench.core.cache import digest, read_entry, write_entry
from workbench.core.interrupts import uninterrupted

with uninterrupted():
    import numba
    from llvmlite import ir
    from numba import types
    from numba.core import caching, cgutils, event, registry, serialize
    from numba.extending import intrinsic, register_jitable

    registry.cpu_target.target_context.refresh()  # The rest of numba's imports would come with the first function.

__all__ = ["cgutils", "event", "intrinsic", "ir", "numba", "register_jitable", "types"]


class _Entries:
    """Replaces numba's IndexDataCacheFile. The function's name already holds the digest of its sources."""

    def __init__(self, folder: str, function: str) -> None:
        self._folder, self._function = Path(folder), function

    def _path(self, key: object) -> Path:
        return self._folder / f"{self._function}.{digest((key, numba.__version__))[:16]}.zip"

    def load(self, key: object) -> Any:
        members = read_entry(self._path(key), "code")
        return members and pickle.loads(members[0])

    def save(self, key: object, code: object) -> None:
        write_entry(self._path(key), {"code": serialize.dumps(code)})


def _cache_for(function: Callable[..., Any]) -> Any:
    try:
        cache = caching.FunctionCache(function)
    except RuntimeError:  # None of numba's folders can be written.
        return caching.NullCache()
    cache._cache_file = _Entries(cache.cache_path, cache._impl.filename_base)
    return cache


def cached_dispatcher(function: Callable[..., Any], **options: object) -> Any:
    dispatcher = numba.njit(error_model="numpy", **options)(function)
    dispatcher._cache = _cache_for(function)
    return dispatcher


def cached_ufunc(function: Callable[..., Any], signature: object) -> Any:
    vectorized = numba.vectorize(function)
    vectorized._dispatcher.cache = _cache_for(function)
    vectorized.add(signature)
    return vectorized.ufunc
