"""A lowered kernel: its code, and what its registers and memories must hold at the start."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from workbench.core.dtypes import NDArray
from workbench.emulator.ptx.micro_ops import MicroOp, Slot
from workbench.emulator.ptx.scope import Fixed, Named
from workbench.emulator.ptx.syntax import Instruction, ParsedFunction
from workbench.emulator.ptx.variables import LoadedModule, SharedMemory

# A recursive kernel gets this much more stack for each thread. A frame holds every register of its function.
RECURSION_BYTES = 2**16


class StopPoint(NamedTuple):
    """A place where the debugger can stop."""

    instruction: Instruction
    begins: frozenset[int]  # the source lines whose first instruction in a straight run of code this is
    barrier: bool


class Details(NamedTuple):
    """What only a fault or the debugger needs."""

    micro_ops: dict[int, MicroOp]  # by pc
    results: list[Named]


@dataclass(eq=False)
class Program:
    module: LoadedModule
    entry: ParsedFunction
    words: NDArray  # the code that the native loop reads
    details: Callable[[], Details]
    in_python: dict[int, MicroOp]  # by pc, those that are carried out in Python, without handlers and operands
    start: int  # the first pc
    fixed: dict[Fixed, Slot]
    features: set[str]  # as in `ProgramBuilder`
    shared: SharedMemory
    frame_sizes: dict[ParsedFunction, int]
    recursive: bool
    register_bytes: int
    sites: Sequence[Instruction] = ()  # an instruction of each source line that is watched
    stops: Sequence[StopPoint] = ()
    shadow: int = 0  # the distance from a register to its marks, or 0 if there are no marks
    spare: dict[Any, Any] = field(default_factory=dict)  # the latest launch's resident, kept for reuse

    @property
    def micro_ops(self) -> dict[int, MicroOp]:
        return self.details().micro_ops

    @functools.cached_property
    def local_bytes(self) -> int:
        """The size of a thread's stack."""
        return sum(self.frame_sizes.values()) + RECURSION_BYTES * self.recursive
