"""Parses a user's compiler options into include folders, macros, pre-included headers and the rest."""

import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_SHORT = {
    **dict.fromkeys(("-I", "--include-path", "-isystem", "--system-include"), "-I"),
    **dict.fromkeys(("-D", "--define-macro"), "-D"),
    **dict.fromkeys(("-U", "--undefine-macro"), "-U"),
    **dict.fromkeys(("-include", "--pre-include"), "-include"),
}
_WITH_VALUE = re.compile(rf"({'|'.join(_SHORT)})=?(.*)", re.DOTALL)


class Flags(NamedTuple):
    folders: tuple[Path, ...]
    macros: tuple[str, ...]  # such as -DN=4 and -UN, in order
    included: tuple[str, ...]  # headers to include ahead of the source
    others: tuple[str, ...]

    @staticmethod
    def of(options: str | Sequence[str]) -> "Flags":
        words = iter(shlex.split(options) if isinstance(options, str) else map(os.fspath, options))
        folders, macros, included, others = [], [], [], []
        for word in words:
            if not (found := _WITH_VALUE.fullmatch(word)):
                others.append(word)
            elif not (value := found[2] or next(words, "")):
                raise ValueError(f"the option {word} needs a value after it.")
            elif (flag := _SHORT[found[1]]) == "-I":
                folders.append(Path(value).absolute())
            elif flag == "-include":
                included.append(str(Path(value).absolute()) if Path(value).is_file() else value)
            else:
                macros.append(flag + value)
        return Flags(tuple(folders), tuple(macros), tuple(included), tuple(others))
