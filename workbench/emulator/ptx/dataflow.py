"""The sanitizer's static analyses: which registers may be read unset, and what loaded values are used for."""

import functools
import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from workbench.emulator.graphs import closure
from workbench.emulator.ptx.micro_ops import CodeLabel, Listing, MicroOp, basic_blocks
from workbench.emulator.ptx.scope import Named
from workbench.emulator.ptx.syntax import Instruction
from workbench.emulator.ptx.vm.handlers import BRANCH

MOVES = ("mov", "pack", "unpack")  # The names of `mov`'s meanings start with one of these.


def read_unset(code: Listing, reads: Iterable[Named], results: Iterable[Named]) -> list[Named]:
    """Finds the registers that some path through a function reads before writing, and returns one read of each.

    A guarded write counts as a write.
    """
    steps = defaultdict[int, list[tuple[Named, bool]]](list)  # by instruction: what it reads, then what it writes
    for registers, writes in ((reads, False), (results, True)):
        for register in registers:
            steps[id(register.instruction)].append((register, writes))
    blocks, _, successors = basic_blocks(code)
    written, exposed = [set[int]() for _ in blocks], list[tuple[int, Named]]()
    for number, block in enumerate(blocks):
        for instruction in dict.fromkeys(id(op.instruction) for op in block if isinstance(op, MicroOp)):
            for register, writes in steps[instruction]:
                if writes:
                    written[number].add(register.slot)
                elif register.slot not in written[number]:
                    exposed.append((number, register))

    bits: dict[int, int] = {slot: 1 << bit for bit, slot in enumerate({register.slot for _, register in exposed})}
    kept = [~sum(bits.get(slot, 0) for slot in slots) for slots in written]
    unset, due = [-1] + [0] * len(blocks), [0]  # `unset` has a mask of registers for the start of each basic block.
    while due:
        number = heapq.heappop(due)
        for successor in successors[number]:
            if more := unset[number] & kept[number] & ~unset[successor]:
                unset[successor] |= more
                heapq.heappush(due, successor)
    return list({x.slot: x for number, x in reversed(exposed) if unset[number] & bits[x.slot]}.values())


class Uses:
    """What becomes of the values that loads and atomics return. The order of the instructions is ignored."""

    def __init__(self, code: Listing, reads: Sequence[Named], results: Sequence[Named]) -> None:
        self._code, self._reads, self._results = code, reads, results
        self._micro_ops = [(place, op) for place, op in enumerate(code) if isinstance(op, MicroOp)]

    @functools.cached_property
    def _written_by(self) -> dict[int, list[int]]:
        """The declared registers that each instruction writes, by its id."""
        written = defaultdict[int, list[int]](list)
        for result in self._results:
            written[id(result.instruction)].append(result.slot)
        return written

    @functools.cached_property
    def _feeds(self) -> dict[int, set[int]]:
        """For each declared register that is read, the registers that its readers write."""
        feeds = defaultdict[int, set[int]](set)
        for read in self._reads:
            feeds[read.slot].update(self._written_by[id(read.instruction)])
        return feeds

    def is_used(self, instruction: Instruction) -> bool:
        return any(slot in self._feeds for slot in self._written_by[id(instruction)])

    @functools.cached_property
    def _guesses(self) -> set[int]:
        """The registers that hold the expected value of a compare-and-swap, or are moved to one that does."""
        expected = [op.operands.b for _, op in self._micro_ops if op.effects.operation == "cas"]
        moved_from = defaultdict[int, list[int]](list)
        for _, op in self._micro_ops if expected else ():
            if op.effects.action == "compute" and op.handler.variant[0].operation.startswith(MOVES):
                moved_from[op.operands.result] += op.reads
        return closure(expected, moved_from.get)

    def is_first_guess(self, load: MicroOp) -> bool:
        """Whether the load starts a compare-and-swap loop, for which a stale value does no harm."""
        return not self._guesses.isdisjoint(load.operands.values)

    @functools.cached_property
    def _polling_lines(self) -> set[Any]:
        labels = {item: place for place, item in enumerate(self._code) if isinstance(item, CodeLabel)}
        branches = [
            (place, labels[op.operands.target], op.guard & ~1)
            for place, op in self._micro_ops
            if op.handler is BRANCH and op.effects.leaves
        ]
        polling = set()
        for place, op in self._micro_ops:
            if op.effects.action == "load" and op.effects.order == "volatile":
                loops = [(start, end) for end, start, _ in branches if start <= place <= end]
                start, end = max(loops, default=(0, -1))  # the innermost
                deciding = [guard for at, to, guard in branches if start <= at <= end and not at < to <= end]
                if deciding and not closure(op.operands.values, self._feeds.get).isdisjoint(deciding):
                    polling.add(op.instruction.location or op.instruction.line)
        return polling

    def polls(self, load: Instruction) -> bool:
        """Whether a volatile load decides when its loop ends, or is the compiler's copy of one that does."""
        return (load.location or load.line) in self._polling_lines
