"""From PTX back to its source: the lines of an instruction, and the types of shared arrays."""

import functools
import math
import re
from collections.abc import Iterator, Mapping

import numpy as np

from workbench.emulator.machine.faults import SourceLine
from workbench.emulator.machine.watch import Lines
from workbench.emulator.ptx.syntax import Function, Instruction, Module
from workbench.plan.dtypes import BF16, DType
from workbench.plan.layouts import Layout
from workbench.plan.signature import source_name

_SCALARS = {"char": "i1", "short": "i2", "int": "i4", "long": "i8", "longlong": "i8"}
_SCALARS |= {f"u{name}": f"u{code[1]}" for name, code in _SCALARS.items()} | {"u": "u4", "size_t": "u8", "bool": "u1"}
_SCALARS |= {f"{sign}int{8 * size}_t": f"{sign or 'i'}{size}" for sign in ("", "u") for size in (1, 2, 4, 8)}
_TYPES: dict[str, DType] = {name: np.dtype(code) for name, code in _SCALARS.items()}
_TYPES |= {"float": np.dtype("f4"), "double": np.dtype("f8"), "half": np.dtype("f2"), "nv_bfloat16": BF16}
_NOISE = re.compile(r"\b(?:__align__|alignas)\s*\([^)]*\)|\b(?:volatile|static|extern|const|signed|std::)\b")
_DECLARATOR = re.compile(r"(\w+)\s*((?:\[[^]]*\]\s*)*)(?:,|$)")


class Source:
    def __init__(self, module: Module, entry: Function, texts: Mapping[str, str]) -> None:
        """`texts`: of source files, by name; the PTX itself is under "PTX"."""
        self._module, self._entry, self._texts = module, entry, texts
        self._split = functools.cache(lambda file: texts[file].split("\n"))
        self.shared_layout = functools.cache(self._shared_layout)

    def lines(self, instruction: Instruction) -> Lines:
        """Its own line and the calls at which it was inlined, less those in headers; else its line in the PTX."""
        chain, location = [], instruction.location
        while location:
            chain += [(self._file(location.file), location.line)] * (location.line > 0)
            location = location.inlined_at
        places = [place for place in chain if place[0] == chain[-1][0] or place[0] in self._texts]
        return tuple(
            SourceLine(file, number, source_name(self._entry.name), self._text(file, number))
            for file, number in places or [("PTX", instruction.line)]
        )

    @property
    def own_file(self) -> str:
        """The one that holds the kernel."""
        return self._file(self._entry.location.file) if self._entry.location else "PTX"

    @property
    def triton(self) -> bool:
        """Whether the kernel was written in Python. Triton lays a small block out over its threads more than once."""
        return self.own_file.endswith(".py") or self.own_file.startswith("<")

    def _file(self, number: int) -> str:
        """The compiler puts its working directory before the name of a text."""
        file = self._module.files.get(number, "?")
        return next((name for name in self._texts if file.replace("\\", "/").endswith(f"/{name}")), file)

    def _text(self, file: str, number: int) -> str | None:
        return "".join(self._split(file)[number - 1 : number]) if file in self._texts else None

    def _shared_layout(self, name: str, size: int) -> Layout | None:
        """PTX has only bytes, so this reads the declaration: the kernel's own, or one that all others agree with."""
        found = [
            (file == self.own_file and line >= (self._entry.location or (0, 0))[1], layout)
            for file, text in self._texts.items()
            if file != "PTX"
            for line, layout in _declarations(text, name, size)
        ]
        own = [layout for follows, layout in found if follows][:1] or {layout for _, layout in found}
        return next(iter(own)) if len(own) == 1 else None


def _declarations(text: str, name: str, size: int) -> Iterator[tuple[int, Layout | None]]:
    for statement in re.finditer(r"\b__shared__\b([^;{}=]*);", text):
        declared = _NOISE.sub(" ", statement[1]).strip()
        declarators = list(_DECLARATOR.finditer(declared))
        for declarator in declarators:
            if declarator[1] == name:
                extents = re.findall(r"\[\s*([^]]*?)\s*\]", declarator[2])
                layout = _layout(declared[: declarators[0].start()], [_constant(text, x) for x in extents], size)
                yield text.count("\n", 0, statement.start()) + 1, layout


def _constant(text: str, expression: str) -> int | None:
    """A literal, or a name that the text defines once, as a literal."""
    word = re.escape(expression)
    values = re.findall(
        rf"(?:#define\s+{word}\s+|\b(?:constexpr|const)\s+\w+\s+{word}\s*=\s*)(.*?)\s*(?:;|$)", text, re.M
    )
    literal = values[0] if len(values) == 1 and expression.isidentifier() else expression
    return int(literal) if re.fullmatch(r"[1-9][0-9]{0,8}", literal) else None


def _layout(type_name: str, extents: list[int | None], size: int) -> Layout | None:
    """An extent that is not known follows from the size. With several such, the array is flat."""
    word = re.sub(r"(?<=short)int|(?<=long)int", "", "".join(type_name.split()).replace("unsigned", "u").lstrip("_"))
    vector = word not in _TYPES and word[-1:] in ("2", "3", "4")
    if (dtype := _TYPES.get(word[:-1] if vector else word)) is None or size % dtype.itemsize:
        return None
    extents, count = [*extents, int(word[-1])] if vector else extents, size // dtype.itemsize
    shape = tuple(extent or count // math.prod(filter(None, extents)) for extent in extents)
    fits = shape and extents.count(None) < 2 and math.prod(shape) == count
    return Layout.dense(shape if fits else (count,), dtype)
