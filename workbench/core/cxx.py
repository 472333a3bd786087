"""Reading C++ source text and mangled names, for the compilers and the emulator.

There are two demanglers. `source_name` recovers the plain name in pure Python, so messages and look-ups by name are the
same on every system. `full_name` also spells out template arguments and parameters. That takes the whole Itanium
grammar, so it calls libstdc++, and falls back to `source_name` on macOS and Windows, which lack it.
"""

import ctypes
import functools
import re
from typing import Any

_NOT_CODE = re.compile(r"""//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'""", re.DOTALL)


def code_of(text: str) -> str:
    """Blanks out comments and string and character literals. Everything else keeps its position and its line."""
    return _NOT_CODE.sub(lambda found: re.sub(r"[^\n]", " ", found[0]), text)


@functools.lru_cache(1024)
def source_name(symbol: str) -> str:
    """The plain name in a mangled symbol. A function keeps its namespaces, and a function's own variable has none."""
    if match := re.fullmatch(r"_ZZ.*E(\d+)(.*)", symbol):
        # The variable's name comes last, after an E and its length, and may be followed by a number such as _0.
        for digits, rest in re.findall(r"(?=E(\d+)(\w+))", symbol):
            if re.fullmatch(r"(_\d+)?", rest[int(digits) :]) and len(rest) >= int(digits):
                return str(rest[: int(digits)])
        return match[2]
    names: list[str] = []
    if start := re.match(r"_Z(N?)L?", symbol):
        rest = symbol[start.end() :]
        while (length := re.match(r"L?(\d{1,4})", rest)) and (start[1] or not names):
            names.append(rest[length.end() :][: int(length[1])])
            rest = rest[length.end() + int(length[1]) :]
    return "::".join(name for name in names if not name.startswith(("_GLOBAL__N", "_INTERNAL"))) or symbol


def full_name(symbol: str) -> str:
    """The name with its template arguments and parameters. It stays mangled if C++ source could not spell it."""
    library, status = _cxx_runtime(), ctypes.c_int()
    if not (library and symbol.startswith("_Z")):
        return source_name(symbol)
    if not (address := library.__cxa_demangle(symbol.encode(), None, None, ctypes.byref(status))):
        return symbol  # the demangler stops at about 1,000 characters
    text = ctypes.string_at(address).decode()
    library.free(ctypes.c_void_p(address))
    if "{" in text:  # a lambda, or another type without a name
        return symbol
    return re.sub(r"^void |\(anonymous namespace\)::|\b_INTERNAL_\w+::", "", text)


@functools.cache
def _cxx_runtime() -> Any:
    try:
        library = ctypes.CDLL("libstdc++.so.6")
    except OSError:  # not Linux
        return None
    library.__cxa_demangle.restype = ctypes.c_void_p
    return library
