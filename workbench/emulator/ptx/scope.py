"""What lowering keeps track of: a kernel's registers and constants, and a function's names and frame."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from workbench.core.architectures import Architecture
from workbench.core.dtypes import DType
from workbench.core.errors import Unavailable
from workbench.core.layouts import round_up
from workbench.emulator.ptx.rows import Code, Mark, Row
from workbench.emulator.ptx.syntax import (
    Block,
    Float,
    Function,
    Group,
    Instruction,
    Name,
    Operand,
    Targets,
    Variable,
    beyond_limit,
)
from workbench.emulator.ptx.variables import LoadedModule, lay_out
from workbench.emulator.ptx.vm import state as s

MAX_REGISTER_BYTES = 2**24  # of a warp: some 130,000 registers and constants of 32 bits
MAX_FRAME_BYTES = 2**19  # of a thread, as on a GPU
MAX_FUNCTIONS = 2**10  # that one kernel reaches
RETURN_SITE = 0  # in a function's frame. Its results and parameters follow
_NUMBERED = re.compile(r"(.*?)(0|[1-9]\d{0,8})")


class Fixed(NamedTuple):
    """A register that is filled before the launch, with a value that `source` and `key` name."""

    source: str  # "bits", "parameter", "special", "shared" or "frame"
    key: Any
    size: int


class Named(NamedTuple):
    """A register that an instruction reads or writes."""

    instruction: Instruction
    name: str
    slot: int
    dtype: DType


@dataclass
class Unit:
    """A kernel and the functions that it reaches, while they are lowered."""

    module: LoadedModule
    entry: Function
    architecture: Architecture  # the target's, which may be newer than the module's
    watched: bool
    register_bytes: int = s.FIRST_REGISTER
    fixed: dict[Fixed, int] = field(default_factory=dict)
    own: dict[Hashable, int] = field(default_factory=dict)
    frames: dict[Function, "Frame"] = field(default_factory=dict)
    shared: dict[Variable, None] = field(default_factory=dict)
    return_sites: list[Mark] = field(default_factory=list)
    address_taken: set[Function] = field(default_factory=set)
    features: set[str] = field(default_factory=set)  # "copies", "ordered", "reserved"
    reads: list[Named] = field(default_factory=list)
    results: list[Named] = field(default_factory=list)

    def allocate(self, size: int) -> int:
        self.register_bytes += 32 * size
        if self.register_bytes > MAX_REGISTER_BYTES:
            raise Unavailable(
                f"{self.entry.name} has over {MAX_REGISTER_BYTES // 128:,} registers, the emulator's limit."
            )
        return self.register_bytes - 32 * size

    def fixed_slot(self, fixed: Fixed) -> int:
        return self.fixed.get(fixed) or self.fixed.setdefault(fixed, self.allocate(fixed.size))

    def own_slot(self, name: Hashable, dtype: DType) -> int:
        """A register of the machine's own."""
        key = name, dtype.itemsize
        return self.own.get(key) or self.own.setdefault(key, self.allocate(dtype.itemsize))

    def reach(self, function: Function) -> "Frame":
        if function not in self.frames:
            if len(self.frames) > MAX_FUNCTIONS:
                raise Unavailable(f"{self.entry.name} calls over {MAX_FUNCTIONS:,} functions, the emulator's limit.")
            self.frames[function] = Frame(function)
        return self.frames[function]


class Frame:
    """One function: its code, the names in scope, its registers, and its part of a thread's stack."""

    def __init__(self, function: Function) -> None:
        self.function = function
        self.start, self.end = Mark(), Mark()
        self.code: Code = []
        self.scopes: list[dict[str, Variable | Mark | Targets]] = []
        self.registers: dict[tuple[Variable, str], int] = {}
        self.callees: set[Function] = set()
        self.indirect_calls: list[Row] = []  # that still need their targets
        passed = [*function.results, *function.parameters]
        offsets, self.passed_bytes = lay_out(passed, 0 if function.is_entry else RETURN_SITE + 4)
        self.passed = dict(zip(passed, offsets, strict=True))
        self.offsets: dict[Variable, int] = {}
        self.size = 0 if function.is_entry else self.passed_bytes
        self._definitions: dict[str, Operand] | None = None

    def reserve(self, size: int, alignment: int) -> int:
        self.size = round_up(self.size, alignment) + size
        if self.size > MAX_FRAME_BYTES:
            raise beyond_limit(
                self.function.line, f"{self.function.name} needs over 512 KiB of local memory, a GPU's limit."
            )
        return self.size - size

    def find(self, name: str) -> Variable | Mark | Targets | None:
        numbered = _NUMBERED.fullmatch(name)
        for scope in reversed(self.scopes):
            if name in scope:
                return scope[name]
            if numbered:  # %r12 may be number 12 of %r<20>, or number 2 of %r1<5>
                stem, digits = numbered.groups()
                for cut in range(len(digits)):
                    family = scope.get(f"{stem}{digits[:cut]}<")
                    if isinstance(family, Variable) and int(digits[cut:]) < (family.count or 0):
                        return family
        return None

    def constant_in(self, operand: Operand) -> int | Float | None:
        """The literal that an operand is, or that a chain of single `mov`s has put in it."""
        if self._definitions is None:
            body = [(i, i.operands[0]) for i in _instructions(self.function.body) if i.operands]
            writes = Counter(
                name for _, first in body for name in (first.items if isinstance(first, Group) else [first])
            )
            self._definitions = {
                first.text: i.operands[-1]
                for i, first in body
                if i.opcode.startswith("mov.") and not i.guard and isinstance(first, Name) and writes[first] == 1
            }
        for _ in range(64):
            if isinstance(operand, Name):
                operand = self._definitions.get(operand.text, operand)
        return operand if isinstance(operand, int | Float) else None


def _instructions(block: Block | None) -> Iterator[Instruction]:
    for statement in block.statements if block else ():
        if isinstance(statement, Block):
            yield from _instructions(statement)
        elif isinstance(statement, Instruction):
            yield statement
