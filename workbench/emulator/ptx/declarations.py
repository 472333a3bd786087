"""Recovers the types and shapes of shared arrays from the C++ source, since PTX has only their sizes in bytes."""

import ast
import itertools
import math
import operator
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from workbench.core.cxx import code_of, source_name
from workbench.core.dtypes import BF16, DType
from workbench.core.layouts import Layout

_SCALARS = {"char": "i1", "short": "i2", "int": "i4", "long": "i8", "longlong": "i8"}
_SCALARS |= {f"u{name}": f"u{code[1]}" for name, code in _SCALARS.items()} | {"u": "u4", "size_t": "u8", "bool": "u1"}
_SCALARS |= {f"{sign}int{8 * size}_t": f"{sign or 'i'}{size}" for sign in ("", "u") for size in (1, 2, 4, 8)}
_TYPES: dict[str, DType] = {name: np.dtype(code) for name, code in _SCALARS.items()}
_TYPES |= {"float": np.dtype("f4"), "double": np.dtype("f8"), "half": np.dtype("f2"), "nv_bfloat16": BF16}
_MANGLED = {"f": "float", "d": "double", "b": "bool", "c": "char", "a": "char", "h": "uchar", "s": "short"}
_MANGLED |= {"t": "ushort", "i": "int", "j": "uint", "l": "long", "m": "ulong", "x": "long", "y": "ulong"}
_OPERATORS: dict[type, Any] = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
_OPERATORS |= {ast.Div: operator.floordiv, ast.Mod: operator.mod}

_NOISE = re.compile(r"\b(?:__align__|alignas)\s*\([^)]*\)|\b(?:volatile|static|extern|const|signed|std::)\b")
_DECLARATOR = re.compile(r"(\w+)\s*((?:\[[^]]*\]\s*)*)(?:,|$)")
_DEPTH = 8  # how deep macros, aliases and constants are expanded


class Declarations:
    def __init__(self, text: str, kernel: str, line: int | None) -> None:
        """`kernel` is the mangled name. `line` is where the kernel starts, if it is in this text."""
        self._text = text = code_of(text)
        self._body, self._arguments = range(0), dict[str, str]()
        name = source_name(kernel).split("::")[-1]
        heading = re.compile(rf"\b{re.escape(name)}\s*[(<][^;{{}}]*\{{")
        if line and (found := heading.search(text, len("\n".join(text.split("\n")[: line - 1])))):
            self._body = range(found.end(), _closing(text, found.end()))
            if template := re.search(r"\btemplate\s*<([^<>]*)>[^;{}]*\Z", text[: found.start()]):
                names = (re.split(r"\W", x.partition("=")[0].strip())[-1] for x in template[1].split(","))
                values = itertools.chain(_template_arguments(kernel, name), itertools.repeat("?"))
                self._arguments = dict(zip(names, values, strict=False))

    def layouts(self, name: str, size: int) -> Iterator[tuple[bool, Layout | None]]:
        """For each declaration of this name, yields whether it is in the kernel's body, and its layout if known."""
        for statement in re.finditer(r"\b__shared__\b([^;{}=]*);", self._text):
            declared, own = _NOISE.sub(" ", statement[1]).strip(), statement.start() in self._body
            declarators = list(_DECLARATOR.finditer(declared))
            for declarator in declarators:
                if declarator[1] == name:
                    parts = declared[: declarators[0].start()], *re.findall(r"\[\s*([^]]*?)\s*\]", declarator[2])
                    type_name, *extents = (self._expanded(part, own, _DEPTH) for part in parts)
                    yield own, _layout(_NOISE.sub(" ", type_name), extents, size)

    def _expanded(self, expression: str, own: bool, depth: int) -> str:
        """Substitutes template arguments, and the macros, aliases and constants that have only one definition."""

        def meaning(match: re.Match[str]) -> str:
            if own and match[0] in self._arguments:
                return self._arguments[match[0]]
            found = [*self._definitions(match[0])]
            meanings = {text for place, text in found if own and place in self._body} or {text for _, text in found}
            return self._expanded(meanings.pop(), own, depth - 1) if len(meanings) == 1 and depth else match[0]

        return re.sub(r"\b[A-Za-z_]\w*", meaning, expression)

    def _definitions(self, name: str) -> Iterator[tuple[int, str]]:
        for pattern, form in (
            (rf"#[ \t]*define[ \t]+{name}[ \t]+(.*\S)", "{}"),
            (rf"\busing\s+{name}\s*=([^;]*);", "{}"),
            (rf"\btypedef\s([^;{{]*)\b{name}\s*;", "{}"),
            (rf"\bconst(?:expr)?\s[^;{{}}<>]*?\b{name}\s*=([^;,]*)[;,]", "({})"),
        ):
            yield from ((found.start(), form.format(found[1].strip())) for found in re.finditer(pattern, self._text))


def _closing(text: str, start: int) -> int:
    depth = 1
    for brace in re.compile("[{}]").finditer(text, start):
        if not (depth := depth + (1 if brace[0] == "{" else -1)):
            return brace.start()
    return len(text)


def _template_arguments(symbol: str, name: str) -> Iterator[str]:
    """Decodes a mangled name's template arguments, up to the first that is neither a number nor a plain type."""
    rest = symbol.partition(f"{len(name)}{name}I")[2]
    while token := re.match(r"L[a-z](n?\d+)E|([a-z])|(\d+)", rest):
        end = token.end() + int(token[3] or 0)
        if token[2] and token[2] not in _MANGLED:
            return
        yield token[1].replace("n", "-") if token[1] else _MANGLED[token[2]] if token[2] else rest[token.end() : end]
        rest = rest[end:]


def _extent(expression: str) -> int | None:
    def value(node: ast.expr) -> int:
        if isinstance(node, ast.BinOp):
            return int(_OPERATORS[type(node.op)](value(node.left), value(node.right)))
        return operator.index(ast.literal_eval(node))

    try:
        return max(value(ast.parse(re.sub(r"\b(\d+)[uUlL]+\b", r"\1", expression), mode="eval").body), 0) or None
    except (SyntaxError, ValueError, TypeError, KeyError, ZeroDivisionError):
        return None


def _layout(type_name: str, expressions: Sequence[str], size: int) -> Layout | None:
    """The layout of an array of `size` bytes.

    Extents that cannot be evaluated follow from the size if they are all written alike. Otherwise the array is flat.
    """
    word = re.sub(r"(?<=short)int|(?<=long)int", "", "".join(type_name.split()).replace("unsigned", "u").lstrip("_"))
    vector = word not in _TYPES and word[-1:] in ("2", "3", "4")
    if (dtype := _TYPES.get(word[:-1] if vector else word)) is None or size % dtype.itemsize:
        return None
    expressions, count = [*expressions, word[-1]] if vector else expressions, size // dtype.itemsize
    extents = [*map(_extent, expressions)]
    unknown = [expression for expression, extent in zip(expressions, extents, strict=True) if not extent]
    guess = round((count // math.prod(filter(None, extents))) ** (1 / len(unknown))) if len(set(unknown)) == 1 else 0
    shape = tuple(extent or guess for extent in extents)
    return Layout.dense(shape if shape and math.prod(shape) == count else (count,), dtype)
