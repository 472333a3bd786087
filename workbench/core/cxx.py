"""What the compiler's side and the emulator both read of C++: its text, and its mangled names."""

import re

_NOT_CODE = re.compile(r"""//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'""", re.DOTALL)


def code_of(text: str) -> str:
    """With comments, strings and characters blanked out. All else keeps its position and its line."""
    return _NOT_CODE.sub(lambda found: re.sub(r"[^\n]", " ", found[0]), text)


def source_name(symbol: str) -> str:
    """The plain name in a mangled one: a function's with its namespaces, a variable's inside a function without."""
    if match := re.fullmatch(r"_ZZ.*E(\d+)(.*)", symbol):
        candidates = re.finditer(r"(?=E(\d+)(\w+))", symbol)
        return next(
            (
                m[2][: int(m[1])]
                for m in candidates
                if re.fullmatch(r"(_\d+)?", m[2][int(m[1]) :]) and len(m[2]) >= int(m[1])
            ),
            match[2],
        )
    names: list[str] = []
    if start := re.match(r"_Z(N?)L?", symbol):
        rest = symbol[start.end() :]
        while (length := re.match(r"L?(\d{1,4})", rest)) and (start[1] or not names):
            names.append(rest[length.end() :][: int(length[1])])
            rest = rest[length.end() + int(length[1]) :]
    return "::".join(name for name in names if not name.startswith(("_GLOBAL__N", "_INTERNAL"))) or symbol
