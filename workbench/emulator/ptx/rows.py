"""Rows of code: the order in which they lie, and the words that the machine reads."""

import heapq
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from workbench.core.dtypes import DType, NDArray
from workbench.emulator.ptx.syntax import Instruction
from workbench.emulator.ptx.vm import state as s


class Mark:
    """A place in the code."""

    pc = -1


@dataclass(eq=False)
class Row:
    handler: Any
    operands: Sequence[int | Mark | NDArray]
    instruction: Instruction
    guard: int = 0
    kind: int = s.PLAIN
    leaves: bool = False  # lanes that run it do not go on to the next row
    action: Callable[[Any], None] | None = None  # what Python does, if the handler traps
    exchange: tuple[Sequence[DType], int] | None = None  # of a collective: its operands' types, and a count of results
    site: int = 0  # of one that runs in Python


Code: TypeAlias = list[Row | Mark]


def branch(target: Mark, instruction: Instruction, guard: int = 0) -> Row:
    return Row(None, [target], instruction, guard, s.BRANCH, leaves=True)


class Blocks(NamedTuple):
    """A function's straight runs of code. Each starts with a mark, and the function with the first."""

    code: list[Code]
    falls: list[bool]  # whether lanes may go on to the next
    successors: list[set[int]]


def blocks_of(code: Code) -> Blocks:
    blocks: list[Code] = [[Mark()]]
    for before, item in zip([None, *code], code, strict=False):
        if isinstance(before, Row) and (isinstance(item, Mark) or before.leaves):
            blocks.append([Mark()])
        blocks[-1].append(item)
    block_at = {item: number for number, block in enumerate(blocks) for item in block if isinstance(item, Mark)}
    falls = [not (isinstance(last, Row) and last.leaves and not last.guard) for *_, last in blocks]
    successors = [
        {block_at[mark] for mark in _local_targets(block[-1]) if mark in block_at}
        | ({number + 1} if falls[number] and number + 1 < len(blocks) else set())
        for number, block in enumerate(blocks)
    ]
    return Blocks(blocks, falls, successors)


def in_flow_order(code: Code) -> Code:
    """A function's code with each block after all that lead to it, and each loop before its exits.

    The lanes with the lowest pc run first, so this is what makes lanes wait for each other where paths join.
    """
    blocks, falls, successors = blocks_of(code)
    order, ordered = _order_blocks(successors), []
    for number, following in itertools.pairwise([*order, -1]):
        ordered += blocks[number]
        if falls[number] and following != number + 1:
            target, last = blocks[number + 1][0], blocks[number][-1]
            assert isinstance(target, Mark)
            assert isinstance(last, Row)
            ordered.append(branch(target, last.instruction))
    return ordered


def _local_targets(last: Row | Mark) -> list[Mark]:
    """A call comes back, so it counts as falling through."""
    return [x for x in last.operands if isinstance(x, Mark)] if isinstance(last, Row) and last.leaves else []


def _order_blocks(successors: list[set[int]]) -> list[int]:
    """The blocks that block 0 reaches, in a topological order that otherwise keeps the given one."""
    forward: dict[int, set[int]] = {0: set()}
    back_edges, path, open_blocks = [], [(0, iter(sorted(successors[0])))], {0}
    predecessors: list[set[int]] = [set() for _ in successors]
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
        body, due = {header}, [latch]
        while due:
            if (block := due.pop()) not in body:
                body.add(block)
                due += predecessors[block]
        after[latch] |= {target for block in body for target in forward[block]} - body

    waiting = dict.fromkeys(after, 0)
    for target in itertools.chain(*after.values()):
        waiting[target] += 1
    order, ready = [], [0]
    while waiting:
        block = heapq.heappop(ready) if ready else min(waiting)  # loops that cross each other leave none ready
        if waiting.pop(block, None) is not None:
            order.append(block)
            for target in after[block] & waiting.keys():
                waiting[target] -= 1
                if not waiting[target]:
                    heapq.heappush(ready, target)
    return order


def assemble(code: Code) -> tuple[NDArray, dict[int, Row]]:
    """The words, and the row at each pc."""
    rows, lengths, pc = {}, [], 0
    for item in code:
        if isinstance(item, Mark):
            item.pc = pc
        else:
            length = s.OPERANDS + sum(x.size if isinstance(x, np.ndarray) else 1 for x in item.operands)
            lengths.append(length + length % 2)  # keeps handlers' addresses aligned
            rows[pc] = item
            pc += lengths[-1]
    words: list[int] = []
    for (start, row), length in zip(rows.items(), lengths, strict=True):
        address = row.handler.address if row.handler else 0
        words += (address, address >> 32, row.guard, row.kind, length)
        for operand in row.operands:
            words += operand.ravel().tolist() if isinstance(operand, np.ndarray) else [getattr(operand, "pc", operand)]
        words += [0] * (start + length - len(words))
    return np.array(words, np.int64).astype(np.int32), rows
