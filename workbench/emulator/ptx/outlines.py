"""What a launch needs of a module's text, cached on disk, so that a later process need not parse it."""

import functools
import hashlib
import pickle
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from workbench.core.cache import entry_for, read_entry, write_entry
from workbench.emulator.ptx.parser import parse
from workbench.emulator.ptx.pointers import PointerUses, pointer_uses
from workbench.emulator.ptx.syntax import ParsedFunction, ParsedModule, StatementBlock

Value = TypeVar("Value")
_PACKAGE = Path(__file__).parents[2]
_LEAST_CHARACTERS = 1000  # Shorter PTX is parsed and lowered as quickly as an entry is written.


@functools.cache
def _emulator_digest() -> str:
    files = sorted(file for part in ("core", "emulator") for file in (_PACKAGE / part).rglob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def entry_of(module: ParsedModule, *key: object) -> Path | None:
    """Where to cache something that follows from a module's text. None if that is not worth it."""
    return entry_for((module.digest, _emulator_digest(), sys.version, np.__version__, key)) if module.digest else None


def _remembered(path: Path | None, make: Callable[[], Value]) -> Value:
    if path and (members := read_entry(path, "value")):
        return pickle.loads(members[0])  # type: ignore[no-any-return]
    value = make()
    if path:
        write_entry(path, {"value": pickle.dumps(value)})
    return value


@functools.lru_cache(4)
def _parsed(text: str) -> ParsedModule:
    """Syntax takes far more memory than its text, and a suite may hold thousands of kernels. So few are kept."""
    return parse(text)


class _Unparsed(StatementBlock):
    def __init__(self, text: str, function: str) -> None:
        self._text, self._function = text, function

    @property
    def statements(self) -> Any:  # type: ignore[override]
        return (_parsed(self._text).functions[self._function].body or StatementBlock()).statements


def outline(text: str) -> ParsedModule:
    """As `parse`, but if the text has been seen before, it is parsed only when a function's body is needed."""
    if len(text) < _LEAST_CHARACTERS:
        return parse(text)
    digest = hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()

    def without_bodies() -> ParsedModule:
        whole = _parsed(text)
        bare = {x: replace(x, body=x.body and StatementBlock()) for x in whole.functions.values()}
        return replace(whole, functions={name: bare[x] for name, x in whole.functions.items()}, digest=digest)

    module = _remembered(entry_of(ParsedModule(digest=digest)), without_bodies)
    for function in module.functions.values():
        function.body = function.body and _Unparsed(text, function.name)
    return module


def known_pointer_uses(module: ParsedModule, entry: ParsedFunction) -> PointerUses:
    return _remembered(entry_of(module, "pointers", entry.name), lambda: pointer_uses(module, entry))
