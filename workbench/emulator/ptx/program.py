"""A lowered kernel: its code, and what its registers and memories must hold at the start."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from workbench.core.dtypes import NDArray
from workbench.emulator.ptx.micro_ops import MicroOp, Slot
from workbench.emulator.ptx.scope import Fixed, Named
from workbench.emulator.ptx.syntax import Instruction, ParsedFunction, Variable
from workbench.emulator.ptx.variables import LoadedModule, SharedArray


class StopPoint(NamedTuple):
    instruction: Instruction
    begins: frozenset[int]  # the lines of which this is the earliest instruction in a straight run
    barrier: bool


@dataclass(eq=False)
class Program:
    module: LoadedModule
    entry: ParsedFunction
    words: NDArray
    micro_ops: dict[int, MicroOp]  # by pc
    start: int
    register_bytes: int
    fixed: dict[Fixed, Slot]
    shared_arrays: list[SharedArray]
    shared_starts: dict[Variable, int]
    dynamic_start: int
    static_shared: int
    frame_sizes: dict[ParsedFunction, int]
    local_bytes: int
    recursive: bool
    features: set[str]
    results: list[Named]
    dynamic_name: str
    sites: list[Instruction]
    stops: list[StopPoint]
    shadow: int  # from a register to its marks; 0 if there are none
    spare: dict[Any, Any] = field(default_factory=dict)  # the executor's state from the latest launch
