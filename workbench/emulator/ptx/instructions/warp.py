"""The instructions that work across a warp's lanes: shuffles, votes, matches, reductions and elections."""

from workbench.core.dtypes import F32, U32
from workbench.emulator.arithmetic import integers
from workbench.emulator.arithmetic.floats import PREDICATE, float_meaning
from workbench.emulator.arithmetic.shuffles import shuffle_source
from workbench.emulator.ptx.emitter import Emitter
from workbench.emulator.ptx.instructions.registry import instruction
from workbench.emulator.ptx.micro_ops import Slot
from workbench.emulator.ptx.syntax import TYPES, Operand
from workbench.emulator.ptx.vm import collectives, handlers


def _collective(op: Emitter, handler: handlers.Handler, members: Operand, **operands: Slot) -> None:
    op.choice(["sync"])
    op.emit(handler, members=op.source(members, U32), **operands)


def _with_predicate(op: Emitter, result: Operand) -> dict[str, Slot]:
    d, p = op.pair(result)
    return {"d": op.target(d, U32), "p": op.target(p, PREDICATE)}


@instruction("shfl")
def shuffle(op: Emitter) -> None:
    op.type(["b32"])
    handler = collectives.shuffle(shuffle_source(op.choice(("up", "down", "bfly", "idx"))))
    result, *sources, members = op.operands(5)
    a, b, c = (op.source(source, U32) for source in sources)
    _collective(op, handler, members, **_with_predicate(op, result), a=a, b=b, c=c)


@instruction("vote")
def vote(op: Emitter) -> None:
    mode = op.choice(("all", "any", "uni", "ballot"))
    dtype = TYPES[op.type(["b32" if mode == "ballot" else "pred"])]
    d, a, members = op.operands(3)
    _collective(op, collectives.vote(mode), members, d=op.target(d, dtype), a=op.source(a, PREDICATE))


@instruction("match")
def match(op: Emitter) -> None:
    on_all, dtype = op.choice(("any", "all")) == "all", TYPES[op.type(("b32", "b64"))]
    result, a, members = op.operands(3)
    _collective(op, collectives.match(dtype, on_all), members, **_with_predicate(op, result), a=op.source(a, dtype))


@instruction("redux")
def reduce(op: Emitter) -> None:
    operation = op.choice(("add", "min", "max", "and", "or", "xor"))
    name, (d, a, members) = op.type(("u32", "s32", "b32", *["f32"] * operation.startswith("m"))), op.operands(3)
    if name == "f32":
        combine = float_meaning(operation + ".NaN" * op.flag("NaN"), F32)
        a = op.value(float_meaning("abs" if op.flag("abs") else "mov", F32), a)  # A lone NaN becomes canonical too.
    else:
        combine = integers.arithmetic(operation, TYPES[name])
    _collective(op, collectives.reduce(combine), members, d=op.target(d, U32), a=op.source(a, U32))


@instruction("elect")
def elect(op: Emitter) -> None:
    result, members = op.operands(2)
    _collective(op, collectives.elect(), members, **_with_predicate(op, result))


@instruction("bar.warp")
def synchronise(op: Emitter) -> None:
    op.choice(["sync"])
    sync_lanes(op, op.operands(1)[0])


def sync_lanes(op: Emitter, members: Operand) -> None:
    facts = {"action": "collective", "pipe": "control", "order": "acq_rel", "converges": True}
    op.emit(handlers.nothing(), facts, members=op.source(members, U32))


@instruction("activemask")
def active_mask(op: Emitter) -> None:
    op.type(["b32"])
    op.emit(collectives.active_mask(), d=op.target(op.operands(1)[0], U32))
