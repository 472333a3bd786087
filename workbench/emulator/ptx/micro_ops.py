"""Micro-ops, the steps that lowering turns instructions into: their form, their order, and their encoding."""

import bisect
import heapq
import itertools
from collections import ChainMap, defaultdict
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, get_args

import numpy as np

from workbench.core.dtypes import NDArray
from workbench.emulator.graphs import closure
from workbench.emulator.ptx.syntax import Instruction
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.vm.effects import Effects, ReadRole, Role, WriteRole
from workbench.emulator.ptx.vm.handlers import BRANCH, Handler

_READ, _WRITTEN = set(get_args(ReadRole)), set(get_args(WriteRole))


class Slot(int):
    """A register, as its byte offset in the warp's register file. Each lane's value has `size` bytes."""

    size: int

    def __new__(cls, offset: int, size: int) -> "Slot":
        slot = super().__new__(cls, offset)
        slot.size = size
        return slot

    def __getnewargs__(self) -> tuple[int, int]:  # type: ignore[override]
        return int(self), self.size


NO_REGISTER = Slot(0, 0)  # for an optional operand that is absent


class CodeLabel:
    """A place in the code, whose pc `assemble` fills in."""

    pc = -1


@dataclass(eq=False, slots=True)
class MicroOp:
    """One call of a handler. An instruction becomes one micro-op or a few."""

    handler: Handler
    operands: Any  # a named tuple with the fields that the handler declares
    effects: Effects
    instruction: Instruction
    guard: int = 0  # 0, or the slot of a predicate plus one if that is negated
    in_python: Callable[[Any], None] | None = None  # is called with a `StoppedWarp`; other traps are for the monitor
    site: int = 0  # the number of its source line, if it runs in Python

    def having(self, roles: Collection[Role]) -> list[Any]:
        """The registers or labels among its operands that have one of these roles."""
        found: list[Any] = []
        declared = self.handler.operands
        for value, role, is_table in zip(self.operands, declared.roles, declared.tables, strict=True):
            if role in roles:
                found += _registers_under(value) if isinstance(value, np.ndarray) else value if is_table else [value]
        return [value for value in found if value is not NO_REGISTER]

    @property
    def reads(self) -> list[Slot]:
        """The registers that it reads, apart from its guard."""
        return self.having(_READ | {"transferred"} if self.effects.writes else _READ)

    @property
    def writes(self) -> list[Slot]:
        """The registers that it writes."""
        return self.having(_WRITTEN if self.effects.writes else _WRITTEN | {"transferred"})


def _registers_under(elements: NDArray) -> list[int]:
    """The 32-bit registers that a table of a matrix's elements covers."""
    places, position, registers = np.unique(elements).tolist(), 0, []
    while position < len(places):
        registers.append(places[position])
        position = bisect.bisect_left(places, places[position] + 128, position)
    return registers


Listing: TypeAlias = list[MicroOp | CodeLabel]


def branch(target: CodeLabel, instruction: Instruction, guard: int = 0) -> MicroOp:
    return MicroOp(BRANCH, BRANCH.operands.make(target), BRANCH.effects, instruction, guard)


class BasicBlocks(NamedTuple):
    """A function's control-flow graph. Each basic block starts with a label, and block 0 is the entry."""

    code: list[Listing]
    falls: list[bool]  # whether lanes may fall through to the next block
    successors: list[set[int]]


def basic_blocks(code: Listing) -> BasicBlocks:
    blocks: list[Listing] = [[CodeLabel()]]
    for before, item in zip([None, *code], code, strict=False):
        if isinstance(before, MicroOp) and (isinstance(item, CodeLabel) or before.effects.leaves):
            blocks.append([CodeLabel()])
        blocks[-1].append(item)
    block_at = {item: number for number, block in enumerate(blocks) for item in block if isinstance(item, CodeLabel)}
    falls = [not (isinstance(last, MicroOp) and last.effects.leaves and not last.guard) for *_, last in blocks]
    successors = [
        {block_at[label] for label in _local_targets(block[-1]) if label in block_at}
        | ({number + 1} if falls[number] and number + 1 < len(blocks) else set())
        for number, block in enumerate(blocks)
    ]
    return BasicBlocks(blocks, falls, successors)


def in_flow_order(code: Listing) -> Listing:
    """Orders a function's code so that each basic block follows all that lead to it, and a loop precedes its exits.

    Lanes with the lowest pc run first, so this order is what makes diverged lanes reconverge where their paths join.
    """
    blocks, falls, successors = basic_blocks(code)
    order, ordered = _order_blocks(successors), []
    for number, following in itertools.pairwise([*order, -1]):
        ordered += blocks[number]
        if falls[number] and following != number + 1:
            target, last = blocks[number + 1][0], blocks[number][-1]
            assert isinstance(target, CodeLabel)
            assert isinstance(last, MicroOp)
            ordered.append(branch(target, last.instruction))
    return ordered


def _local_targets(last: MicroOp | CodeLabel) -> list[CodeLabel]:
    """Where the last item of a basic block may branch to. A call comes back, so it counts as falling through."""
    return last.having(["label"]) if isinstance(last, MicroOp) and last.effects.leaves else []


def _order_blocks(successors: list[set[int]]) -> list[int]:
    """Sorts the basic blocks that block 0 reaches topologically, keeping the given order where it can."""
    forward: dict[int, set[int]] = {0: set()}
    back_edges, path, open_blocks = [], [(0, iter(sorted(successors[0])))], {0}
    predecessors = defaultdict[int, set[int]](set)
    while path:
        block, rest = path[-1]
        if (successor := next(rest, None)) is None:
            open_blocks.remove(path.pop()[0])
        elif successor in open_blocks:
            back_edges.append((block, successor))
        else:
            forward[block].add(successor)
            predecessors[successor].add(block)
            if successor not in forward:
                forward[successor] = set()
                open_blocks.add(successor)
                path.append((successor, iter(sorted(successors[successor]))))

    after = {block: set(targets) for block, targets in forward.items()}
    for latch, header in back_edges:
        body = closure([header, latch], ChainMap({header: set[int]()}, predecessors).get)
        after[latch] |= {target for block in body for target in forward[block]} - body

    waiting = dict.fromkeys(after, 0)
    for target in itertools.chain(*after.values()):
        waiting[target] += 1
    order, ready = [], [0]
    while waiting:
        block = heapq.heappop(ready) if ready else min(waiting)  # Loops that cross each other leave no block ready.
        if waiting.pop(block, None) is not None:
            order.append(block)
            for target in after[block] & waiting.keys():
                waiting[target] -= 1
                if not waiting[target]:
                    heapq.heappush(ready, target)
    return order


def encode(op: MicroOp) -> list[Any]:
    """The 32-bit words of a micro-op, laid out as `micro_op_record` says. Labels are still among them."""
    declared, address = op.handler.operands, op.handler.code.address if op.handler.code else 0
    kind = s.BRANCH if op.handler is BRANCH else s.TOGETHER if op.effects.converges else s.PLAIN
    values = op.operands
    if not declared.are_words:
        values, tables = [], list[Any]()
        for value, role, is_table in zip(op.operands, declared.roles, declared.tables, strict=True):
            if is_table:
                values.append(declared.record.itemsize + 4 * len(tables))
                tables += value.ravel().tolist() if isinstance(value, np.ndarray) else value
            else:
                values += (value, value >> 32) if role == "callback" else (value,)
        values += tables
    length = s.HEADER.itemsize // 4 + len(values)
    padding = length % 2  # keeps the next handler's address aligned
    return [address, address >> 32, op.guard, kind, length + padding, *values, *[0] * padding]


def assemble(code: Listing) -> tuple[NDArray, dict[int, MicroOp]]:
    """Returns the words that the native loop reads, and the micro-op at each pc."""
    words: list[Any] = []
    micro_ops, with_labels = {}, list[int]()
    for item in code:
        pc = len(words)
        if isinstance(item, CodeLabel):
            item.pc = pc
        else:
            micro_ops[pc] = item
            words += encode(item)
            if "label" in item.handler.operands.roles:
                with_labels += range(pc, len(words))
    for position in with_labels:
        words[position] = getattr(words[position], "pc", words[position])
    return np.array(words, np.int64).astype(np.int32), micro_ops
