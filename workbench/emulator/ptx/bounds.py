"""Finds the local array or the parameter that an access is meant for, so that an overrun into the next one shows.

The compiler packs a thread's local arrays into one depot, and takes each array's address as `%SPL` plus a constant. So
those constants are the arrays' bounds.
"""

from collections import defaultdict
from typing import NamedTuple

from workbench.emulator.graphs import closure
from workbench.emulator.ptx.micro_ops import MicroOp
from workbench.emulator.ptx.scope import FunctionFrame
from workbench.emulator.ptx.syntax import Address, Instruction, Name, names_in

_DEPOT = Name("%SPL")
# For each instruction that keeps a pointer in its array: the operands that may be that pointer.
_POINTERS = {"mov": slice(1, 2), "cvta": slice(1, 2), "sub": slice(1, 2), "add": slice(1, 3), "mad": slice(3, 4)}


class Bounds(NamedTuple):
    start: int  # in the stack, or in the parameters
    extent: int
    is_parameter: bool


def _roots(frame: FunctionFrame, instructions: list[Instruction]) -> dict[int, Bounds]:
    """The instructions that take the address of a whole array or parameter, by their ids."""
    parameters = {x.name: Bounds(offset, x.size, True) for x, offset in frame.passed.items()}
    depot = next((x for x in frame.offsets if x.name.startswith("__local_depot")), None)
    roots, offsets = {}, {}
    for instruction in instructions:
        match instruction.opcode.partition(".")[0], instruction.operands:
            case "mov", (_, Name(text, 0)) if text in parameters:
                roots[id(instruction)] = parameters[text]
            case "add", (_, base, int(offset)) if base == _DEPOT:
                offsets[id(instruction)] = offset
    if depot:
        for key, offset in offsets.items():
            stop = min((other for other in offsets.values() if other > offset), default=depot.size)
            roots[key] = Bounds(frame.offsets[depot] + offset, stop - offset, False)
    return roots


def bounds_of_accesses(frame: FunctionFrame) -> dict[int, Bounds]:
    """For each of a kernel's accesses whose address can come from only one array: its id, and that array's bounds."""
    instructions = list({id(op.instruction): op.instruction for op in frame.code if isinstance(op, MicroOp)}.values())
    if not (roots := _roots(frame, instructions)):
        return {}
    definitions, feeds = list[tuple[Instruction, str, set[str]]](), defaultdict[str, list[str]](list)
    for instruction in instructions:
        operands = instruction.operands
        pointers = set(names_in(*operands[_POINTERS.get(instruction.opcode.partition(".")[0], slice(0))]))
        for result in names_in(operands[0]) if operands and not isinstance(operands[0], Address) else ():
            definitions.append((instruction, result, pointers))
            for pointer in pointers:
                feeds[pointer].append(result)
    arrays = defaultdict[str, set[Bounds]](set)  # that each register may point into
    for instruction, result, _ in definitions:
        for register in closure([result], feeds.get) if id(instruction) in roots else ():
            arrays[register].add(roots[id(instruction)])

    # A register is in doubt if it may also hold another pointer, or the distance between two.
    doubts = [register for register, found in arrays.items() if len(found) > 1]
    for instruction, result, pointers in definitions:
        is_distance = instruction.opcode.startswith("sub") and arrays.keys() & names_in(instruction.operands[-1])
        if result in arrays and id(instruction) not in roots and (is_distance or not arrays.keys() & pointers):
            doubts.append(result)
    sure = arrays.keys() - closure(doubts, feeds.get)
    return {
        id(instruction): min(arrays[operand.base])
        for instruction in instructions
        for operand in instruction.operands
        if isinstance(operand, Address) and operand.base and operand.base in sure
    }
