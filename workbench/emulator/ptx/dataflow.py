"""The sanitizer's static analyses: unset registers, the uses of loaded values, and missing wgmma fences."""

import functools
import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from workbench.emulator.graphs import closure
from workbench.emulator.ptx.micro_ops import CodeLabel, Listing, MicroOp, Slot, basic_blocks
from workbench.emulator.ptx.scope import Named
from workbench.emulator.ptx.syntax import Instruction
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.vm.handlers import BRANCH

MOVES = ("mov", "pack", "unpack")  # The names of `mov`'s meanings start with one of these.


def _is_move(op: MicroOp) -> bool:
    return op.effects.action == "compute" and op.handler.variant[0].operation.startswith(MOVES)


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
            if _is_move(op):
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


def unfenced_wgmmas(code: Listing) -> set[MicroOp]:
    """Finds the wgmmas that some path reaches with no `wgmma.fence` at all, or none since their registers changed.

    A move changes nothing by itself, since compilers put moves where they like.
    """
    blocks, _, successors = basic_blocks(code)
    found, due, never_fenced = set[MicroOp](), [0], -1  # That number stands among the changed registers.
    changed_at = {0: {never_fenced}}
    while due:
        changed = set(changed_at[number := heapq.heappop(due)])
        for op in blocks[number]:
            if not isinstance(op, MicroOp):
                continue
            if op.effects.action == "wgmma":
                if changed & {never_fenced, *op.having(["data", "accumulator"])} - {op.operands.scale_d}:
                    found.add(op)
            elif op.effects.action == "fence" and op.effects.completion == "wgmma group":
                changed.clear()
            elif _is_move(op) and changed.isdisjoint(op.reads):
                changed.difference_update(op.writes)
            else:
                changed.update(op.writes)
        for successor in successors[number]:
            if successor not in changed_at or not changed <= changed_at[successor]:
                changed_at[successor] = changed | changed_at.get(successor, set())
                heapq.heappush(due, successor)
    return found


def zeroed_for_masks(code: Listing) -> dict[int, list[Slot]]:
    """For each of Triton's masked loads without `other=`, by its instruction's id: the registers that it loads.

    Triton first moves the literal 0 to each, under the load's own location. Any `other=` comes from a register.
    """
    zeroed, found = dict[int, Instruction](), {}
    for op in code:
        if isinstance(op, MicroOp) and _is_move(op) and op.instruction.operands[1:] == (0,):
            zeroed[op.operands.result] = op.instruction
        elif isinstance(op, MicroOp):
            moves = [zeroed.pop(slot, None) for slot in (op.writes if zeroed else ())]
            is_masked = op.effects.action == "load" and op.effects.space == s.IN_GLOBAL and op.guard
            if is_masked and moves and all(move and move.location == op.instruction.location for move in moves):
                found[id(op.instruction)] = op.writes
    return found
