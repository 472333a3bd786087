"""The records that the parser makes of PTX, and the errors for PTX that cannot be run."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import NamedTuple, TypeAlias

import numpy as np

from workbench.core.dtypes import BF16, F16, F32, F64, U32, DType
from workbench.core.errors import CompileError, Unavailable

# How a register holds each type. Untyped bits are unsigned, and so are packed pairs and formats that NumPy lacks.
TYPES: dict[str, DType] = {
    **{f"{name}{8 * size}": np.dtype(f"{kind}{size}") for name, kind in ("bu", "uu", "si") for size in (1, 2, 4, 8)},
    "f16": F16,
    "bf16": BF16,
    "f32": F32,
    "f64": F64,
    **dict.fromkeys(("tf32", "f16x2", "bf16x2", "s16x2", "u16x2"), U32),
    **dict.fromkeys(("e4m3x2", "e5m2x2", "e2m3x2", "e3m2x2", "ue8m0x2"), np.dtype(np.uint16)),
    **dict.fromkeys(("pred", "e4m3", "e5m2", "e2m3", "e3m2", "e2m1", "e2m1x2"), np.dtype(np.uint8)),
    "f32x2": np.dtype(np.uint64),
}


def as_signed(value: int) -> int:
    """The low 64 bits of a value, as a signed integer."""
    return (value + 2**63) % 2**64 - 2**63


class NotUnderstood(CompileError):
    """PTX that the emulator cannot read. Only the assembler can tell whether it is malformed."""

    def __init__(self, line: int, what: str, source: str = "") -> None:
        super().__init__(f"PTX line {line}: {what}")
        self.line, self.what, self.source = line, what, source


def beyond_limit(line: int, what: str) -> CompileError:
    """The error for PTX that exceeds a limit. The assembler is not asked about such PTX, since it can take hours."""
    return CompileError(f"PTX line {line}: {what}")


def unmodelled(line: int, what: str, source: str = "") -> Unavailable:
    return Unavailable(f"PTX line {line}{source}: the emulator does not model {what}. Use backend='gpu'.")


class Name(NamedTuple):
    """A register, variable, label or function; a variable may have an offset, and a predicate a `!`."""

    text: str
    offset: int = 0
    negated: bool = False


class Float(NamedTuple):
    """A floating-point literal. One that is written as 0f... or 0d... keeps its exact bits."""

    value: np.float32 | np.float64


class Address(NamedTuple):
    base: str | None
    offset: int
    coordinates: "tuple[Operand, ...] | None" = None  # for a tensor copy


class Group(NamedTuple):
    """`{a, b}`, `(a, b)` or `a|b`."""

    bracket: str
    items: "tuple[Operand, ...]"


Operand: TypeAlias = Name | int | Float | Address | Group


def names_in(*operands: Operand | None) -> Iterator[str]:
    for operand in operands:
        if isinstance(operand, Name):
            yield operand.text
        elif isinstance(operand, Group):
            yield from names_in(*operand.items)
        elif isinstance(operand, Address):
            yield from (*[operand.base or ""], *names_in(*operand.coordinates or ()))


class Location(NamedTuple):
    """A line of the source, with the call at which it was inlined."""

    file: int
    line: int
    inlined_at: "Location | None" = None


class Instruction(NamedTuple):
    opcode: str
    operands: tuple[Operand, ...]
    guard: Name | None
    line: int
    location: Location | None
    implicit: bool = False  # It is not in the PTX, and stands for a function's prologue or epilogue.


class Label(NamedTuple):
    name: str
    line: int


class Targets(NamedTuple):
    """The labels of an indexed branch."""

    name: str
    labels: tuple[str, ...]


class Initial(NamedTuple):
    """An address in a variable's initialiser. With `byte`, it stands for only that byte of the address."""

    symbol: Name
    byte: int | None = None


@dataclass(eq=False)
class Variable:
    name: str
    space: str
    type: str
    line: int
    count: int | None = None  # For `name<count>`, which declares the registers name0, name1 and so on.
    shape: tuple[int, ...] = ()
    declared_alignment: int = 1
    external: bool = False
    unmodelled: str | None = None  # If a kernel that uses it must be refused, this names the feature.
    points_to: str | None = None  # the state space in a parameter's .ptr attribute
    initial: list[int | Float | Initial] = field(default_factory=list)

    @property
    def size(self) -> int:
        return math.prod(self.shape) * TYPES[self.type].itemsize

    @property
    def alignment(self) -> int:
        return max(self.declared_alignment, TYPES[self.type].itemsize)


@dataclass
class StatementBlock:
    statements: "list[Instruction | Label | Targets | Variable | StatementBlock]" = field(default_factory=list)


@dataclass(eq=False)
class ParsedFunction:
    name: str
    is_entry: bool
    line: int
    results: list[Variable]
    parameters: list[Variable]
    directives: dict[str, tuple[int, ...]]  # such as maxntid
    body: StatementBlock | None  # None if it is only declared
    location: Location | None = None


@dataclass
class ParsedModule:
    capability: int = 0
    arch: str = ""  # as in "sm_90a"
    files: dict[int, str] = field(default_factory=dict)
    variables: dict[str, Variable] = field(default_factory=dict)
    functions: dict[str, ParsedFunction] = field(default_factory=dict)
    digest: str = ""  # of its text, if what follows from that is cached

    @property
    def entries(self) -> list[str]:
        return [name for name, function in self.functions.items() if function.is_entry and function.body]

    def source_of(self, instruction: Instruction) -> str:
        """Names an instruction's source line for a message.

        It takes the outermost call, since the inner ones are likely to be in headers.
        """
        place = instruction.location
        while place and place.inlined_at:
            place = place.inlined_at
        return f" ({PurePath(self.files.get(place.file, '?')).name}, line {place.line})" if place else ""

    def refusal(self, instruction: Instruction, what: str) -> Unavailable:
        return unmodelled(instruction.line, what, self.source_of(instruction))
