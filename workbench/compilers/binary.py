"""What goes into a compiler and what comes out, and the cache of results on disk."""

import re
from collections.abc import Callable
from typing import NamedTuple

from workbench.core.cache import entry_for, read_entry, write_entry
from workbench.core.progress import Task, shown

# Left to itself, the assembler fuses multiplies and adds that the PTX keeps apart, which changes bits.
ASSEMBLER_OPTIONS = ("--ptxas-options=--fmad=false", "--ptxas-options=-v")

# Warnings about our additions to a source, about our stand-in for math.h, and from within installed libraries.
_NOT_THE_USERS = re.compile(r"workbench_|describe_types|of \"?math\.h|\A[^\n]*-packages[/\\](nvidia|torch|cutlass)")


class Binary(NamedTuple):
    names: tuple[str, ...]  # mangled: one for each of the source's expressions
    ptx: str
    log: str  # with the assembler's report of registers and spills
    cubin: bytes

    @property
    def entry(self) -> str:
        return self.names[0]

    @property
    def warnings(self) -> list[str]:
        """The warnings in the log, each with the lines of source that the compiler quotes after it."""
        found = re.finditer(r"^\S.*?\bwarning\b[^:\n]*:.*(?:\n[ \t].*)*", self.log, re.MULTILINE)
        return [warning[0].rstrip() for warning in found if not _NOT_THE_USERS.search(warning[0])]

    def registers(self, entry: str) -> int:
        """The registers that one thread of the kernel needs; 0 if the log does not say."""
        found = re.search(rf"entry function '{re.escape(entry)}'.*?Used (\d+) registers", self.log, re.DOTALL)
        return int(found[1]) if found else 0

    def stack_bytes(self, entry: str) -> int:
        """The local memory that one thread of the kernel needs; 0 if the log does not say."""
        found = re.search(rf"for {re.escape(entry)}\s.*?(\d+) bytes stack frame", self.log, re.DOTALL)
        return int(found[1]) if found else 0

    def spills(self, entry: str) -> tuple[int, int]:
        """The bytes of a thread's spill stores, and of its spill loads."""
        found = re.search(rf"for {re.escape(entry)}\s.*?(\d+) bytes spill stores, (\d+)", self.log, re.DOTALL)
        return (int(found[1]), int(found[2])) if found else (0, 0)


class Source(NamedTuple):
    """One kernel to compile. The first expression names it, with its template arguments."""

    file: str
    text: str
    expressions: tuple[str, ...]
    headers: tuple[tuple[str, str], ...]  # Names and texts, so that no path reaches the PTX or the cache's key.
    options: tuple[str, ...] = ()
    included: str | None = ""  # a digest of what the compiler will read from the user's folders; None if not known


def for_architecture(options: tuple[str, ...], arch: str) -> tuple[str, ...]:
    """Adds the option that selects the architecture, unless the user's options select one."""
    named = any(option.startswith(("-arch", "--gpu-architecture", "-gencode", "--generate-code")) for option in options)
    return options if named else (*options, f"--gpu-architecture={arch}")


def c_text(data: bytes | bytearray) -> str:
    return data.rstrip(b"\0").decode(errors="replace")


def cached(inputs: object, make: Callable[[], Binary]) -> Binary:
    path = entry_for(inputs)
    if members := read_entry(path, *Binary._fields):
        names, ptx, log, cubin = members
        return Binary(tuple(names.decode().split()), ptx.decode(), log.decode(), cubin)
    with shown(Task("compiling a kernel, once")):
        binary = make()
    write_entry(path, binary._asdict() | {"names": " ".join(binary.names)})
    return binary
