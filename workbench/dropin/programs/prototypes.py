"""Reads the prototypes of a library's functions from its debugging information.

Mangled names would not do: they lack the result's type and the parameters' names, and C functions have none.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from workbench.core.cxx import full_name, source_name
from workbench.core.dtypes import BF16, BOOL, F16, DType
from workbench.core.errors import Unavailable
from workbench.core.signature import Parameter, Type, number_type, pointer_to
from workbench.dropin.programs.build import binutil

_ENTRY = re.compile(r" <(\d+)><(\w+)>: Abbrev Number: \d+ \(DW_TAG_(\w+)\)\n((?:    <.*\n)*)")
_ATTRIBUTE = re.compile(r"DW_AT_(\w+) *: (?:\(.*?\):? )*(.*)")
_ALIASES = ("typedef", "const_type", "volatile_type", "restrict_type", "enumeration_type")
_POINTERS = ("pointer_type", "reference_type")
_KINDS = {2: "b", 4: "f", 5: "i", 6: "i", 7: "u", 8: "u", 16: "u"}  # NumPy's, by DWARF's encoding of a number
_HALVES = {"__half": F16, "__nv_bfloat16": BF16}


class Prototype(NamedTuple):
    symbol: str
    parameters: list[Parameter]
    result: DType | None  # None for void; a pointer counts as an unsigned integer
    writes: list[bool]  # for each parameter, whether it points to something that is not const


@dataclass
class _Entry:
    tag: str
    text: str
    children: list["_Entry"] = field(default_factory=list)

    def __getitem__(self, attribute: str) -> str:
        return str(dict(_ATTRIBUTE.findall(self.text)).get(attribute, ""))


class Prototypes:
    """Those of the functions that a library exports, without its kernels."""

    def __init__(self, library: Path, kernels: set[str]) -> None:
        lines = (line.split() for line in binutil("nm", "-DP", "--defined-only", library).splitlines())
        exported = {name for name, kind, *_ in lines if kind in "TW" and "__device_stub_" not in name} - kernels
        self._entries: dict[str, _Entry] = {}
        self._functions: dict[str, _Entry] = {}
        parents = [_Entry("", "")]
        for depth, offset, tag, text in _ENTRY.findall(binutil("readelf", "--debug-dump=info", library)):
            self._entries[f"<0x{offset}>"] = entry = _Entry(tag, text)
            parents[int(depth)].children.append(entry)
            parents[int(depth) + 1 :] = [entry]
            if tag == "subprogram" and (symbol := entry["linkage_name"] or entry["name"]) in exported:
                self._functions.setdefault(symbol, entry)
        # A function that is declared apart from its definition has its parameters' names only in the definition.
        for entry in self._entries.values():
            if entry.tag == "subprogram" and (declared := self._entries.get(entry["specification"])):
                declared.children = entry.children

    def named(self, name: str) -> list[str]:
        """The symbols of the functions with this plain name, or with these template arguments or parameters too."""
        wanted = name.replace(" ", "")
        return [symbol for symbol in self._functions if wanted in _spellings(symbol)]

    def of(self, symbol: str) -> Prototype:
        function = self._functions[symbol]
        declared = [x for x in function.children if x.tag == "formal_parameter"]
        parameters = [Parameter(x["name"] or f"#{at + 1}", self._type(x)) for at, x in enumerate(declared)]
        result = self._type(function) if function["type"] else None
        for name, passed in (*((x.name, x.type) for x in parameters), ("the result", result)):
            if passed and passed.kind == "struct":
                raise Unavailable(
                    f"{name} of {source_name(symbol)} is a struct, which cannot be passed by value. Add a function "
                    "to the file that takes numbers and pointers, and call that."
                )
        writes = [self._points_to_mutable(x) for x in declared]
        return Prototype(symbol, parameters, result and (result.dtype or np.dtype(np.uint64)), writes)

    def _chain(self, typed: _Entry) -> Iterator[_Entry]:
        """The entries of its type, through aliases and up to the first that is none."""
        while entry := self._entries.get(typed["type"]):
            yield entry
            if entry.tag not in _ALIASES:
                return
            typed = entry

    def _points_to_mutable(self, typed: _Entry) -> bool:
        *_, last = self._chain(typed)
        return last.tag in _POINTERS and all(entry.tag != "const_type" for entry in self._chain(last))

    def _type(self, typed: _Entry) -> Type:
        *_, last = self._chain(typed)
        if last.tag in _POINTERS:
            return pointer_to(self._pointee(last))
        size = int(last["byte_size"] or "0", 0)
        kind = _KINDS.get(int(last["encoding"].split()[0], 0)) if last.tag == "base_type" else None
        if kind and size <= 8:
            return number_type(BOOL if kind == "b" else np.dtype(f"{kind}{size}"))
        return Type("struct", size, 1)

    def _pointee(self, pointer: _Entry) -> Type | None:
        """None where any array will do: for void, and for a struct."""
        chain = [entry for entry in self._chain(pointer) if entry.tag not in _ALIASES]
        if chain and (half := _HALVES.get(chain[0]["name"])):
            return number_type(half)
        return self._type(pointer) if chain and chain[0].tag == "base_type" else None


def _spellings(symbol: str) -> set[str]:
    """Such as `scale`, `scale<float>` and `scale<float>(float*,int)`."""
    plain = source_name(symbol)
    full = plain + full_name(symbol).partition(plain)[2].replace(" ", "")
    return {plain, full.partition("(")[0], full}
