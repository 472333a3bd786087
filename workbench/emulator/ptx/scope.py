"""What lowering keeps track of: a kernel's registers and constants, and each function's names and stack frame."""

import functools
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from workbench.core.architectures import Architecture
from workbench.core.dtypes import DType
from workbench.core.errors import Unavailable
from workbench.core.layouts import round_up
from workbench.emulator.ptx import syntax
from workbench.emulator.ptx.micro_ops import CodeLabel, Listing, MicroOp, Slot
from workbench.emulator.ptx.syntax import Address, Float, Instruction, Name, Operand, ParsedFunction, Targets, Variable
from workbench.emulator.ptx.variables import LoadedModule, lay_out
from workbench.emulator.ptx.vm import state as s

MAX_REGISTER_BYTES = 2**24  # for a warp, which is about 130,000 32-bit registers and constants
MAX_FRAME_BYTES = 2**19  # for a thread, as on a GPU
MAX_FUNCTIONS = 2**10  # that one kernel can reach
RETURN_SITE = 0  # The offset in a frame of the number of the place to return to. The results and parameters follow.
_NUMBERED = re.compile(r"(.*?)(0|[1-9]\d{0,8})")


class Fixed(NamedTuple):
    """A register that is filled before the launch and never written. `source` and `key` say with what."""

    source: str  # "bits", "parameter", "special", "shared", "variable" or "frame"
    key: Any
    size: int


class Named(NamedTuple):
    """One use of a declared register, which an instruction reads or writes."""

    instruction: Instruction
    name: str
    slot: Slot
    dtype: DType


@dataclass
class ProgramBuilder:
    """The state of lowering for a kernel and the functions that it calls."""

    module: LoadedModule
    entry: ParsedFunction
    architecture: Architecture  # the target's, which may be newer than the module's
    watched: bool
    register_bytes: int = s.FIRST_REGISTER
    fixed: dict[Fixed, Slot] = field(default_factory=dict)
    own: dict[Hashable, Slot] = field(default_factory=dict)
    frames: dict[ParsedFunction, "FunctionFrame"] = field(default_factory=dict)
    shared: dict[Variable, None] = field(default_factory=dict)
    return_sites: list[CodeLabel] = field(default_factory=list)
    address_taken: set[ParsedFunction] = field(default_factory=set)
    # What the launch must provide: queues for `cp.async` ("copies") and for bulk copies ("bulk"), one host thread
    # because blocks may communicate ("ordered"), the reserved shared memory ("reserved"), and the GPU's occupancy
    # ("seats"). With "peers", the kernel makes addresses in other blocks. With "tensor memory", it has tcgen05's
    # instructions, and their .cta_group is listed too.
    features: set[str] = field(default_factory=set)
    reads: list[Named] = field(default_factory=list)
    results: list[Named] = field(default_factory=list)

    def allocate(self, size: int) -> Slot:
        self.register_bytes += 32 * size
        if self.register_bytes > MAX_REGISTER_BYTES:
            raise Unavailable(
                f"{self.entry.name} has over {MAX_REGISTER_BYTES // 128:,} registers, the emulator's limit."
            )
        return Slot(self.register_bytes - 32 * size, size)

    def fixed_slot(self, fixed: Fixed) -> Slot:
        return self.fixed.get(fixed) or self.fixed.setdefault(fixed, self.allocate(fixed.size))

    def own_slot(self, name: Hashable, dtype: DType) -> Slot:
        """A register that the PTX does not declare, such as a temporary, the carry flag or the stack pointer."""
        key = name, dtype.itemsize
        return self.own.get(key) or self.own.setdefault(key, self.allocate(dtype.itemsize))

    def reach(self, function: ParsedFunction) -> "FunctionFrame":
        """Returns a function's frame. A function that is new here will be lowered in its turn."""
        if function not in self.frames:
            if len(self.frames) > MAX_FUNCTIONS:
                raise Unavailable(f"{self.entry.name} calls over {MAX_FUNCTIONS:,} functions, the emulator's limit.")
            self.frames[function] = FunctionFrame(function)
        return self.frames[function]

    def reach_by_pointer(self, passed: Sequence[Variable]) -> None:
        """Reaches each function that takes and returns these, and whose address any kernel may have stored."""
        for function in self._pointed_to:
            if [x.size for x in (*function.results, *function.parameters)] == [x.size for x in passed]:
                self.address_taken.add(function)
                self.reach(function)

    @functools.cached_property
    def _pointed_to(self) -> list[ParsedFunction]:
        module = self.module.syntax
        initial = (
            x.symbol for each in module.variables.values() for x in each.initial if isinstance(x, syntax.Initial)
        )
        instructions = (x for function in module.functions.values() for x in _instructions(function.body))
        moved = (x.operands[-1] for x in instructions if x.opcode.startswith("mov.") and x.operands)
        names = set(syntax.names_in(*initial, *moved))
        return [x for name, x in module.functions.items() if name in names and x.body and not x.is_entry]


class FunctionFrame:
    """One function while it is lowered: its code, the names in scope, its registers and its stack frame."""

    def __init__(self, function: ParsedFunction) -> None:
        self.function = function
        self.start, self.end = CodeLabel(), CodeLabel()
        self.code: Listing = []
        self.scopes: list[dict[str, Variable | CodeLabel | Targets]] = []
        self.registers: dict[tuple[Variable, str], Slot] = {}
        self.callees: set[ParsedFunction] = set()
        self.indirect_calls: list[MicroOp] = []  # These get their targets once all functions are known.
        passed = [*function.results, *function.parameters]
        offsets, self.passed_bytes = lay_out(passed, 0 if function.is_entry else RETURN_SITE + 4)
        self.passed = dict(zip(passed, offsets, strict=True))
        self.offsets: dict[Variable, int] = {}
        self.size = 0 if function.is_entry else self.passed_bytes
        self._definitions: dict[str, Operand] | None = None

    def reserve(self, size: int, alignment: int) -> int:
        self.size = round_up(self.size, alignment) + size
        if self.size > MAX_FRAME_BYTES:
            raise syntax.beyond_limit(
                self.function.line, f"{self.function.name} needs over 512 KiB of local memory, a GPU's limit."
            )
        return self.size - size

    def find(self, name: str) -> Variable | CodeLabel | Targets | None:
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
        """Returns the operand if it is a literal, or the literal that a chain of `mov`s is alone in putting there."""
        if self._definitions is None:
            body = [(i, i.operands[0]) for i in _instructions(self.function.body) if i.operands]
            writes = Counter(
                name for _, first in body for name in syntax.names_in(first) if not isinstance(first, Address)
            )
            moves = [(first, i.operands[-1]) for i, first in body if i.opcode.startswith("mov.") and not i.guard]
            self._definitions = {d.text: value for d, value in moves if isinstance(d, Name) and writes[d.text] == 1}
        for _ in range(64):
            if isinstance(operand, Name):
                operand = self._definitions.get(operand.text, operand)
        return operand if isinstance(operand, int | Float) else None


def _instructions(block: syntax.StatementBlock | None) -> Iterator[Instruction]:
    for statement in block.statements if block else ():
        if isinstance(statement, syntax.StatementBlock):
            yield from _instructions(statement)
        elif isinstance(statement, Instruction):
            yield statement
