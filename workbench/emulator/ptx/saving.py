"""Lowered programs in the disk cache.

An entry has what a launch needs. The micro-ops that explain a fault are kept neither there nor in memory, where they
would far outweigh the rest. Lowering again gives the same ones.
"""

import functools
import io
import pickle
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from workbench.core.architectures import Architecture
from workbench.core.cache import read_entry, write_entry
from workbench.emulator import linking
from workbench.emulator.numba_internals import cloudpickle
from workbench.emulator.ptx.lowering import lower
from workbench.emulator.ptx.outlines import entry_of
from workbench.emulator.ptx.program import Program
from workbench.emulator.ptx.syntax import ParsedFunction
from workbench.emulator.ptx.variables import LoadedModule
from workbench.emulator.ptx.variants import Variant


def program_of(module: LoadedModule, name: str, architecture: Architecture, variant: Variant | None) -> Program:
    lowered = functools.partial(lower, module, name, architecture, variant)
    if not (path := entry_of(module.syntax, "program", name, architecture, variant)):
        return lowered()
    if not (program := _load(path, module)):
        _save(path, program := lowered())
    program.details = functools.cache(lambda: lowered().details())
    return program


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """It takes the closures of instructions that run in Python, and refers to the module and its functions by name."""

    def persistent_id(self, value: object) -> str | None:
        return "" if isinstance(value, LoadedModule) else value.name if isinstance(value, ParsedFunction) else None


def _save(path: Path, program: Program) -> None:
    """The addresses of native functions differ in each process, so their places in the code are saved by name."""
    words, names = program.words.astype(np.int64), {x.address: x.name for x in list(linking.LOADED.values())}
    pairs = words[:-1] % 2**32 | words[1:] << 32
    places = np.flatnonzero(np.isin(pairs, list(names)))
    addresses, which = np.unique(pairs[places], return_inverse=True)
    links = [names[address] for address in addresses.tolist()], places, which
    _Pickler(saved := io.BytesIO()).dump((replace(program, details=None), links))  # type: ignore[arg-type]
    write_entry(path, {"program": saved.getvalue()})


def _load(path: Path, module: LoadedModule) -> Program | None:
    if not (members := read_entry(path, "program")):
        return None

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name: Any) -> object:
            return module.syntax.functions[name] if name else module

    program, (names, places, which) = Unpickler(io.BytesIO(members[0])).load()
    addresses = np.array([getattr(linking.load(name), "address", 0) for name in names], np.int64)
    if not addresses.all():
        return None
    program.words[places], program.words[places + 1] = addresses[which], addresses[which] >> 32
    for fixed in program.fixed:
        if fixed.source == "variable":
            module.variable(fixed.key)
    return program  # type: ignore[no-any-return]
