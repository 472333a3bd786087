"""Shuffles, votes, matches, reductions and elections."""

from collections.abc import Sequence
from typing import Any

from workbench.core.dtypes import U32, DType
from workbench.emulator.arithmetic import integers
from workbench.emulator.arithmetic.floats import PREDICATE
from workbench.emulator.arithmetic.shuffles import shuffle_source
from workbench.emulator.ptx.instructions.registry import instruction
from workbench.emulator.ptx.operation import Operation
from workbench.emulator.ptx.syntax import TYPES, Operand
from workbench.emulator.ptx.vm import collectives, handlers
from workbench.emulator.ptx.vm import state as s

Typed = Sequence[tuple[Operand, DType]]


def _collective(op: Operation, handler: Any, members: Operand, results: Typed, sources: Typed) -> None:
    op.choice(["sync"])
    slots = [op.source(members, U32), *(op.target(*result) for result in results), *(op.source(*x) for x in sources)]
    types = [U32, *(dtype for _, dtype in (*results, *sources))]
    op.emit(handler, *slots, kind=s.TOGETHER, exchange=(types, len(results)))


def _with_predicate(op: Operation, result: Operand) -> Typed:
    return list(zip(op.pair(result), (U32, PREDICATE), strict=True))


@instruction("shfl")
def shuffle(op: Operation) -> None:
    op.type(["b32"])
    handler = collectives.shuffle(shuffle_source(op.choice(("up", "down", "bfly", "idx"))))
    result, *sources, members = op.operands(5)
    _collective(op, handler, members, _with_predicate(op, result), [(source, U32) for source in sources])


@instruction("vote")
def vote(op: Operation) -> None:
    mode = op.choice(("all", "any", "uni", "ballot"))
    dtype = TYPES[op.type(["b32" if mode == "ballot" else "pred"])]
    d, a, members = op.operands(3)
    _collective(op, collectives.vote(mode), members, [(d, dtype)], [(a, PREDICATE)])


@instruction("match")
def match(op: Operation) -> None:
    on_all, dtype = op.choice(("any", "all")) == "all", TYPES[op.type(("b32", "b64"))]
    result, a, members = op.operands(3)
    _collective(op, collectives.match(dtype, on_all), members, _with_predicate(op, result), [(a, dtype)])


@instruction("redux")
def reduce(op: Operation) -> None:
    combine = integers.arithmetic(
        op.choice(("add", "min", "max", "and", "or", "xor")), TYPES[op.type(("u32", "s32", "b32"))]
    )
    d, a, members = op.operands(3)
    _collective(op, collectives.reduce(combine), members, [(d, U32)], [(a, U32)])


@instruction("elect")
def elect(op: Operation) -> None:
    result, members = op.operands(2)
    _collective(op, collectives.elect(), members, _with_predicate(op, result), [])


@instruction("bar.warp")
def synchronise(op: Operation) -> None:
    _collective(op, handlers.nothing(), op.operands(1)[0], [], [])


@instruction("activemask")
def active_mask(op: Operation) -> None:
    op.type(["b32"])
    op.emit(collectives.active_mask(), op.target(op.operands(1)[0], U32))
