"""What the sanitizer needs to know of a program before it runs."""

import functools
import heapq
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, TypeVar

from workbench.emulator.ptx.rows import Code, Mark, Row, blocks_of
from workbench.emulator.ptx.scope import Named
from workbench.emulator.ptx.syntax import Address, Instruction, names_in
from workbench.emulator.ptx.vm import state as s

Item = TypeVar("Item", bound=Hashable)


def closure(seeds: Iterable[Item], edges: Mapping[Item, Iterable[Item]]) -> set[Item]:
    found = set(seeds)
    due = list(found)
    while due:
        fresh = set(edges.get(due.pop(), ())) - found
        found |= fresh
        due += fresh
    return found


def read_unset(code: Code, reads: Iterable[Named], results: Iterable[Named]) -> list[Named]:
    """A read of each register that some path through a function leaves unwritten. A guarded write counts as made."""
    steps = defaultdict[int, list[tuple[Named, bool]]](list)  # by instruction: what it reads, then what it writes
    for registers, writes in ((reads, False), (results, True)):
        for register in registers:
            steps[id(register.instruction)].append((register, writes))
    blocks, _, successors = blocks_of(code)
    written, exposed = [set[int]() for _ in blocks], list[tuple[int, Named]]()
    for number, block in enumerate(blocks):
        for instruction in dict.fromkeys(id(row.instruction) for row in block if isinstance(row, Row)):
            for register, writes in steps[instruction]:
                if writes:
                    written[number].add(register.slot)
                elif register.slot not in written[number]:
                    exposed.append((number, register))

    bits = {slot: 1 << bit for bit, slot in enumerate({register.slot for _, register in exposed})}
    kept = [~sum(bits.get(slot, 0) for slot in slots) for slots in written]
    unset, due = [-1] + [0] * len(blocks), [0]  # at the start of each block
    while due:
        number = heapq.heappop(due)
        for successor in successors[number]:
            if more := unset[number] & kept[number] & ~unset[successor]:
                unset[successor] |= more
                heapq.heappush(due, successor)
    return list({x.slot: x for number, x in reversed(exposed) if unset[number] & bits[x.slot]}.values())


class Uses:
    """What becomes of the values that loads and atomics give, whatever the order of the instructions."""

    def __init__(self, code: Code) -> None:
        self._code = code
        self._instructions = list(
            {id(row.instruction): row.instruction for row in code if isinstance(row, Row)}.values()
        )

    @functools.cached_property
    def _feeds(self) -> dict[str, set[str]]:
        """Each name that is read, and those that its readers write."""
        feeds: dict[str, set[str]] = defaultdict(set)
        for instruction in self._instructions:
            operands = instruction.operands
            results = () if not operands or isinstance(operands[0], Address) else operands[:1]
            sources = (
                operands if instruction.opcode.startswith(("bar", "brx", "call", "nano")) else operands[len(results) :]
            )
            for name in names_in(*sources, instruction.guard):
                feeds[name].update(names_in(*results))
        return feeds

    def is_used(self, instruction: Instruction) -> bool:
        return any(name in self._feeds for name in names_in(instruction.operands[0]))

    @functools.cached_property
    def _guesses(self) -> set[str]:
        copied: dict[str, set[str]] = defaultdict(set)
        for instruction in self._instructions:
            if instruction.opcode.startswith("mov."):
                for name in names_in(instruction.operands[0]):
                    copied[name].update(names_in(instruction.operands[1]))
        swaps = (x.operands[2] for x in self._instructions if x.opcode.startswith("atom.") and ".cas" in x.opcode)
        return closure(names_in(*swaps), copied)

    def is_first_guess(self, load: Instruction) -> bool:
        """Whether it starts a loop of compare-and-swap, which does not mind a stale value."""
        return not self._guesses.isdisjoint(names_in(load.operands[0]))

    @functools.cached_property
    def _polling_places(self) -> set[Any]:
        places: dict[Any, int] = {item: place for place, item in enumerate(self._code) if isinstance(item, Mark)}
        branches = [
            (place, places[row.operands[0]], row.instruction.guard)
            for place, row in enumerate(self._code)
            if isinstance(row, Row) and row.kind == s.BRANCH and row.leaves and row.operands[0] in places
        ]
        polling = set()
        for place, row in enumerate(self._code):
            if (
                isinstance(row, Row)
                and row.instruction.opcode.startswith("ld.")
                and ".volatile" in row.instruction.opcode
            ):
                loops = [(start, end) for end, start, _ in branches if start <= place <= end]
                start, end = max(loops, key=lambda loop: (loop[0], loop[1]), default=(0, -1))
                deciding = (guard for at, to, guard in branches if start <= at <= end and not at < to <= end)
                if loops and not closure(names_in(row.instruction.operands[0]), self._feeds).isdisjoint(
                    names_in(*deciding)
                ):
                    polling.add(row.instruction.location or row.instruction.line)
        return polling

    def polls(self, load: Instruction) -> bool:
        """Whether a volatile load decides when its loop ends, or is the compiler's copy of one that does."""
        return (load.location or load.line) in self._polling_places
