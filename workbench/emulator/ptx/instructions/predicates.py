"""Comparisons and selections."""

import numpy as np

from workbench.core.dtypes import F32, U32
from workbench.emulator.arithmetic import integers
from workbench.emulator.arithmetic.floats import ORDERS, PREDICATE, classification, comparison
from workbench.emulator.ptx.emitter import Emitter
from workbench.emulator.ptx.instructions.floats import scalar_type
from workbench.emulator.ptx.instructions.integers import signless
from workbench.emulator.ptx.instructions.registry import BITS, FLOATS, HALVES, INTEGERS, instruction
from workbench.emulator.ptx.micro_ops import Slot
from workbench.emulator.ptx.syntax import TYPES, Float, Name, Operand

_UNSIGNED_ORDERS = {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}
_INTEGER_ORDERS = ("eq", "ne", "lt", "le", "gt", "ge", *_UNSIGNED_ORDERS)
_PLAIN = (*BITS, *INTEGERS, "f32", "f64")
_U16 = TYPES["u16"]


def _compare(op: Emitter, name: str, a: Operand, b: Operand, into: Operand | None = None) -> list[Slot]:
    """Emits a comparison. Returns its predicate, or for a packed pair one predicate for each half."""
    order, ftz = op.choice(ORDERS if name in FLOATS else _INTEGER_ORDERS), name in FLOATS and op.flag("ftz")
    dtype = signless(name) if order in ("eq", "ne") and name not in FLOATS else scalar_type(name)
    meaning = comparison(_UNSIGNED_ORDERS.get(order, order), dtype, ftz=ftz)
    if name.endswith("x2"):
        halves = [integers.extraction(_U16, U32, half) for half in range(2)]
        return [op.value(meaning, op.value(half, a), op.value(half, b)) for half in halves]
    op.apply(meaning, result := op.target(into, PREDICATE) if into else op.temporary(PREDICATE), a, b)
    return [result]


def _combine(op: Emitter, combine: str | None, outcomes: list[Slot], c: Operand) -> list[Slot]:
    return [op.value(integers.arithmetic(combine, PREDICATE), x, c) for x in outcomes] if combine else outcomes


@instruction("setp")
def set_predicate(op: Emitter) -> None:
    name, combine = op.type((*_PLAIN, *HALVES)), op.optional(("and", "or", "xor"))
    result, a, b, c, *_ = (*op.operands(4 if combine else 3), None)
    if isinstance(result, Name) and not combine and not name.endswith("x2"):
        _compare(op, name, a, b, result)
        return
    outcomes = _compare(op, name, a, b)
    if len(outcomes) == 1:
        outcomes.append(op.value(integers.arithmetic("cnot", PREDICATE), *outcomes))
    for target, outcome in zip(op.pair(result), _combine(op, combine, outcomes, c), strict=True):
        op.apply(integers.arithmetic("mov", PREDICATE), target, outcome)


@instruction("set")
def set_value(op: Emitter) -> None:
    to, name = op.type(("u32", "s32", "f32", "u16", "s16", *HALVES)), op.type((*_PLAIN, *HALVES))
    combine = op.optional(("and", "or", "xor"))
    d, a, b, c, *_ = (*op.operands(4 if combine else 3), None)
    outcomes = _combine(op, combine, _compare(op, name, a, b), c)
    part = _U16 if len(outcomes) == 2 else TYPES[to]
    true = op.constant(Float(np.float64(1)), scalar_type(to)) if to in FLOATS else op.constant(-1, part)
    too_narrow = TYPES[to].itemsize < len(outcomes) * part.itemsize
    if too_narrow or (to in FLOATS and to.endswith("x2") != (len(outcomes) == 2)):
        op.fail(f".{to} cannot hold the outcome for .{name}")
    select = integers.selection(signless(f"u{8 * part.itemsize}"))
    if len(outcomes) == 1:
        op.apply(select, d, true, 0, *outcomes)
    else:
        op.apply(integers.concatenation(_U16, 2), d, *(op.value(select, true, 0, outcome) for outcome in outcomes))


@instruction("selp", "slct")
def select(op: Emitter) -> None:
    name = op.type(_PLAIN)
    d, a, b, c = op.operands(4)
    if op.name == "slct":
        by = TYPES[op.type(("s32", "f32"))]
        c = op.value(comparison("ge", by, ftz=by == F32 and op.flag("ftz")), c, 0)
    op.apply(integers.selection(signless(name)), d, op.source(a, TYPES[name]), op.source(b, TYPES[name]), c)


@instruction("testp")
def test(op: Emitter) -> None:
    kind = op.choice(("finite", "infinite", "number", "notanumber", "normal", "subnormal"))
    op.compute(classification(kind, TYPES[op.type(("f32", "f64"))]))
