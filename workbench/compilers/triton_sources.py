"""All that a Triton function's code depends on, as it stands now.

Triton hashes a function, its helpers and its global constants once, at the first compile. After an edit, as in a
notebook, that hash names the old code. So we key compiled code by a fingerprint that is taken at each launch.
"""

import ast
import functools
import inspect
import marshal
import types
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, NamedTuple

_ABSENT = object()


class _Names(NamedTuple):
    read: tuple[tuple[str, ...], ...]  # dotted names, less those that start with a parameter
    assigned: frozenset[str]


class Sources:
    """Fingerprints values, and collects the files of the user's functions among them."""

    def __init__(self) -> None:
        self.files: dict[str, None] = {}
        # Functions that read what the code depends on, with what they gave. None if that may change in place.
        self.readings: dict[Hashable, tuple[Callable[[], object], object]] | None = {}
        self._seen: dict[int, tuple[int, object]] = {}  # The object is kept, so that no other takes its id.

    def fingerprint(self, value: Any) -> Hashable:
        if isinstance(value, bool | int | float | str | None):
            return repr(value)
        if isinstance(value, tuple | list):
            return getattr(value, "_fields", None), *map(self.fingerprint, value)
        if isinstance(value, dict):
            return tuple((repr(key), self.fingerprint(item)) for key, item in value.items())
        if isinstance(value, types.ModuleType):
            return value.__name__
        if id(value) in self._seen:
            return self._seen[id(value)][0]
        self._seen[id(value)] = len(self._seen), value
        if _is_tritons_own(value) and hasattr(value, "__qualname__"):  # Triton's version is in its cache's key.
            return value.__module__, value.__qualname__
        if _is_compiled(value):
            return self._function(value)
        if isinstance(value, types.FunctionType):
            cells = [cell.cell_contents for cell in value.__closure__ or ()]
            return marshal.dumps(value.__code__, 2), self.fingerprint([value.__defaults__, cells])
        if isinstance(value, type):
            members = {
                name: x for kind in value.__mro__[-2::-1] for name, x in vars(kind).items() if _is_member(name, x)
            }
            return value.__qualname__, self.fingerprint(members)
        if isinstance(value, set | frozenset):
            return tuple(sorted(map(repr, value)))
        state = getattr(value, "__func__", None) or getattr(value, "__dict__", None)
        kind = type(value).__qualname__ if type(value).__module__ == "builtins" else self.fingerprint(type(value))
        return kind, self.fingerprint(state) if state else repr(value)

    def _function(self, function: Any) -> Hashable:
        python = function.fn
        self.files[python.__code__.co_filename] = None
        scope, names = inspect.getclosurevars(python).nonlocals if python.__closure__ else {}, _names_in(function.src)
        values = {}
        for first, *attributes in names.read:
            value = self._read(dict.get, scope if first in scope else python.__globals__, first)
            if value is _ABSENT or (first in names.assigned and not _is_code(value)):
                continue
            while attributes and not _is_code(value) and hasattr(value, attributes[0]):
                first, value = f"{first}.{attributes[0]}", self._read(getattr, value, attributes.pop(0))
            values[first] = value
        self._read(getattr, function, "src")
        if scope or not all(map(self._is_frozen, [*values.values(), python.__defaults__])):
            self.readings = None
        place = Path(python.__code__.co_filename).name, python.__code__.co_firstlineno  # which the PTX's lines name
        options = [getattr(function, name, None) for name in ("noinline", "debug", "_repr")]
        return function.src, python.__qualname__, place, self.fingerprint([values, python.__defaults__, options])

    def _read(self, get: Callable[[Any, str, object], Any], owner: Any, name: str) -> Any:
        value = get(owner, name, _ABSENT)
        if self.readings is not None and not (
            isinstance(owner, types.ModuleType) and owner.__name__.startswith("triton")
        ):
            self.readings[id(owner), name] = functools.partial(get, owner, name, _ABSENT), value
        return value

    def _is_frozen(self, value: Any) -> bool:
        if isinstance(value, tuple):
            return all(map(self._is_frozen, value))
        if type(value).__name__ == "constexpr":
            return self._is_frozen(self._read(getattr, value, "value"))
        return (
            isinstance(value, int | float | str | types.ModuleType | None)
            or _is_compiled(value)
            or _is_tritons_own(value)
        )


def _is_compiled(value: Any) -> bool:
    """Whether it is under `triton.jit`, `gluon.jit` or `triton.constexpr_function`."""
    return any(kind.__name__ == "JITCallable" for kind in type(value).__mro__)


def _is_code(value: Any) -> bool:
    kinds = types.FunctionType, staticmethod, classmethod
    return _is_compiled(value) or isinstance(value, kinds) or type(value).__name__ == "constexpr"


def _is_member(name: str, value: Any) -> bool:
    """Whether a class's attribute can affect code. Python's own bookkeeping would differ between processes."""
    return _is_code(value) or not (name.startswith(("__", "_abc")) or inspect.isdatadescriptor(value))


def _is_tritons_own(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).startswith("triton.")


@functools.lru_cache(1024)
def _names_in(source: str) -> _Names:
    (function,) = ast.parse(source).body
    parameters = {node.arg for node in ast.walk(function) if isinstance(node, ast.arg)}
    inner = {id(node.value) for node in ast.walk(function) if isinstance(node, ast.Attribute)}
    read, assigned = dict[tuple[str, ...], None](), set()
    for outermost in ast.walk(function):
        node, attributes = outermost, list[str]()
        while isinstance(node, ast.Attribute):
            attributes.insert(0, node.attr)
            node = node.value
        if isinstance(node, ast.Name) and id(outermost) not in inner and node.id not in parameters:
            if isinstance(node.ctx, ast.Store):
                assigned.add(node.id)
            else:
                read[node.id, *attributes] = None
    return _Names(tuple(read), frozenset(assigned))
