"""The text of a fault: its kind, its block and thread, and its lines of source."""

import linecache
from collections.abc import Sequence
from typing import NamedTuple

from workbench.core.errors import FaultKind, KernelFault


class SourceLine(NamedTuple):
    file: str
    number: int
    function: str
    text: str | None = None  # The line's text, if it cannot be read from the file.
    has_library: bool = False  # whether the instruction also has lines in a library's header, which are not shown

    @property
    def source(self) -> str:
        return (linecache.getline(self.file, self.number) if self.text is None else self.text).strip()

    def __str__(self) -> str:
        text = self.source
        return f'  File "{self.file}", line {self.number}, in {self.function}' + (f"\n    {text}" if text else "")


def line_numbers(lines: Sequence[SourceLine]) -> tuple[int, ...]:
    """The numbers of the lines that are in the outermost caller's file. A bare number from another would mislead."""
    return tuple(line.number for line in lines if line.file == lines[-1].file)


def places_of(lines: Sequence[SourceLine]) -> tuple[tuple[str, int], ...]:
    return tuple((line.file, line.number) for line in lines)


def kernel_fault(
    kind: FaultKind, what: str, lines: Sequence[SourceLine], block: tuple[int, int, int], thread: tuple[int, int, int]
) -> KernelFault:
    # A caller that both sides share is shown once, last.
    lines = [line for at, line in enumerate(lines) if line[:2] not in [x[:2] for x in lines[at + 1 :]]]
    message = "\n".join([f"{kind} in block {block}, thread {thread}: {what}", *map(str, lines)])
    return KernelFault(message, kind, line_numbers(lines), block, thread, places_of(lines))
