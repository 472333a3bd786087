"""Links the PTX of files that nvcc compiled with -rdc into one module, and cuts single kernels out of large modules.

It relies on how nvcc lays PTX out: each function and variable starts a line.
"""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from workbench.core.cxx import source_name
from workbench.core.errors import CompileError
from workbench.emulator.graphs import closure

_HEADER = re.compile(r"\.address_size.*\n")
_SYMBOL = re.compile(
    r"""^(?:\.(?P<linkage>visible|weak|extern|common)\s+)?(?P<text>
        \.(?:entry|func)\s+(?:\([^)]*\)\s*)?(?P<function>[\w$]+)[^{;]*[{;]
        | \.(?:global|const|shared)\s[^=;\[]*?(?P<variable>[\w$]+)\s*(?:[=\[][^;]*)?;
    )""",
    re.MULTILINE | re.VERBOSE,
)
_BRACE = re.compile(r"//.*|[{}]")
_DEBUGGING = re.compile(r"^\s*(?:\.file\s[^\n]*|\.section\s+\.debug_str\s*\{[^}]*\})", re.MULTILINE)
_DEBUG_STRING = re.compile(r"(\$L__info_string[\d$]+):[^$}]*")
_MOVED = re.compile(r"\bmov\.\w+\s+%\w+,\s*([\w$]+)")
_READ_ONLY = re.compile(r"\$str|__unnamed_|__cudart_")  # nvcc's own strings and tables
_FILE_NUMBER = re.compile(r"(\.loc\s+|\.file\s+|inlined_at\s+)(\d+)")
_NAME = re.compile(r"(?<![\w$%.])[A-Za-z_$][\w$]*")
_MOST_FILES = 10_000  # that one source includes


class _Symbol(NamedTuple):
    name: str
    linkage: str | None
    text: str
    is_function: bool
    is_definition: bool


def link(texts: Sequence[str]) -> str:
    files = [_set_apart(text, number) for number, text in enumerate(texts) if text]
    if len(files) < 2:
        return "".join(files)
    chosen: dict[str, _Symbol] = {}
    for symbol in (symbol for file in files for symbol in _symbols(file)):
        known = chosen.setdefault(symbol.name, symbol)
        if known is not symbol and _strength(known) == _strength(symbol) == 2:
            raise CompileError(f"two files define {source_name(symbol.name)} for the device. Keep one definition.")
        if _strength(symbol) > _strength(known):
            del chosen[symbol.name]  # A variable must follow those that its initial value points to.
            chosen[symbol.name] = symbol
    return _module(files[0], [*chosen.values()], [text for file in files for text in _DEBUGGING.findall(file)])


def _module(original: str, symbols: Sequence[_Symbol], debugging: Sequence[str]) -> str:
    functions = [x for x in symbols if x.is_function]
    parts = [
        *(re.sub(r"(?s)\{.*", ";", x.text) for x in functions if x.text.split()[0] != ".entry"),
        *(x.text for x in symbols if not x.is_function),
        *(x.text for x in functions if x.is_definition),
        *debugging,
    ]
    header = _HEADER.search(original)
    assert header
    return original[: header.end()] + "\n".join(parts) + "\n"


class Splitter:
    """A library of templates may have hundreds of kernels in one file, which is too much to parse and to assemble."""

    def __init__(self, text: str) -> None:
        self._text, self._symbols = text, {x.name: x for x in _symbols(text)}
        debugging = "\n".join(_DEBUGGING.findall(text))
        self._files = re.findall(r"\.file\s.*", debugging)
        self._strings = {found[1]: found[0] for found in _DEBUG_STRING.finditer(debugging)}

    def alone(self, kernel: str) -> str | None:
        """A module of one kernel. None if it may share variables or pointers to functions with other kernels."""
        names = closure([kernel], self._named_by)
        symbols = [symbol for name, symbol in self._symbols.items() if name in names]
        for symbol in symbols:
            if symbol.is_function:
                if ".callprototype" in symbol.text or any(map(self._is_function, _MOVED.findall(symbol.text))):
                    return None
            elif ".shared" not in symbol.text and not _READ_ONLY.match(symbol.name):
                return None
        strings = "\n".join(text for label, text in self._strings.items() if label in names)
        return _module(
            self._text, symbols, [*self._files, *[f".section .debug_str\n{{\n{strings}\n}}"] * bool(strings)]
        )

    def _named_by(self, name: str) -> set[str]:
        return {*_NAME.findall(self._symbols[name].text)} if name in self._symbols else set()

    def _is_function(self, name: str) -> bool:
        return name in self._symbols and self._symbols[name].is_function


def _symbols(text: str) -> Iterator[_Symbol]:
    end = 0
    while found := _SYMBOL.search(text, end):
        linkage, is_function, has_body = found["linkage"], bool(found["function"]), found[0].endswith("{")
        end = _end_of_body(text, found.end()) if has_body else found.end()
        kept = text[found.start(0 if linkage == "extern" else "text") : end]
        is_definition = has_body if is_function else linkage != "extern"
        yield _Symbol(found["function"] or found["variable"], linkage, kept, is_function, is_definition)


def _end_of_body(text: str, start: int) -> int:
    depth = 1
    for found in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(found[0], 0)
        if not depth:
            return found.end()
    return len(text)


def _strength(symbol: _Symbol) -> int:
    """A weak definition, such as a template's, replaces a declaration, and any other definition replaces both."""
    return symbol.is_definition * (1 if symbol.linkage in ("weak", "common") else 2)


def _set_apart(text: str, number: int) -> str:
    """Gives a file its own numbers for sources, and its own names for what nvcc has made up, such as strings.

    nvcc has put the file's name into those of the user's static functions and variables.
    """
    if not number:
        return text
    made_up = {x.name for x in _symbols(text) if not x.linkage and not re.search("_INTERNAL_|__nv_static_", x.name)}
    made_up.update(re.findall(r"\$L__info_string\d+", text))
    text = _NAME.sub(lambda found: found[0] + f"${number}$" * (found[0] in made_up), text)
    return _FILE_NUMBER.sub(lambda found: f"{found[1]}{int(found[2]) + number * _MOST_FILES}", text)
