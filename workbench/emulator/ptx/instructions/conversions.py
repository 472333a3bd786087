"""The cvt instructions. Their registers may be wider than their types."""

from typing import Any

from workbench.core.dtypes import bits_type
from workbench.emulator.arithmetic import conversions, integers
from workbench.emulator.arithmetic.floats import Modifiers, float_meaning
from workbench.emulator.arithmetic.formats import FORMATS, ROUNDINGS
from workbench.emulator.arithmetic.meaning import Meaning, paired
from workbench.emulator.ptx.emitter import Emitter
from workbench.emulator.ptx.instructions.registry import INTEGERS, instruction
from workbench.emulator.ptx.syntax import TYPES

_INTEGERS = (*INTEGERS, "u8", "s8")
_SCALARS = ("f32", "f64", "f16", "bf16")
_PAIRS = ("f16x2", "bf16x2", "e4m3x2", "e5m2x2")
_TO_WHOLE = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}


@instruction("cvt")
def convert(op: Emitter) -> None:
    to, source = op.type((*_INTEGERS, *_SCALARS, *_PAIRS, "tf32")), op.type((*_INTEGERS, *_SCALARS, *_PAIRS))
    if to in _PAIRS or source in _PAIRS:
        _convert_pair(op, to, source)
    else:
        op.apply(_scalar(op, to, source), *op.operands(2), may_be_wider=True)


def _scalar(op: Emitter, to: str, source: str) -> Meaning:
    ftz, sat = "f32" in (to, source) and op.flag("ftz"), op.flag("sat")
    if to in _INTEGERS and source in _INTEGERS:
        return integers.resize(TYPES[to], TYPES[source], saturate=sat)
    if to in _INTEGERS:
        return conversions.to_integer(TYPES[to], TYPES[source], Modifiers(op.choice(_TO_WHOLE)[:2], ftz))
    if to == "tf32" and source != "f32":
        op.fail("only .f32 converts to .tf32")
    if source in _INTEGERS:
        return conversions.from_integer(TYPES[to], TYPES[source], Modifiers(op.choice(ROUNDINGS), sat=sat))
    if to == source and to in ("f32", "f64") and not (ftz or sat or op.modifiers):
        return integers.resize(TYPES[to], TYPES[to])  # A NaN keeps its bits.
    if to == source:
        return float_meaning(_TO_WHOLE.get(op.optional(_TO_WHOLE), "mov"), TYPES[to], Modifiers("rn", ftz, sat))
    if to == "tf32" and op.flag("rna"):
        return conversions.to_tf32_away(finite=op.flag("satfinite"))
    return _between_floats(op, to, source, ftz=ftz, sat=sat)


def _between_floats(op: Emitter, to: str, source: str, *, ftz: bool = False, sat: bool = False) -> Meaning:
    narrows = TYPES[to].itemsize < TYPES[source].itemsize or to == "tf32"
    rounding: Any = op.choice(ROUNDINGS) if narrows else op.optional(ROUNDINGS) or "rn"
    finite = bool(op.choice(["satfinite"])) if to in ("e4m3", "e5m2") else to != "f64" and op.flag("satfinite")
    modifiers = Modifiers(rounding, ftz, sat, op.flag("relu"))
    return conversions.between_floats(FORMATS.get(to), FORMATS.get(source), modifiers, finite=finite)


def _convert_pair(op: Emitter, to: str, source: str) -> None:
    if to not in _PAIRS or source not in ("f32", *_PAIRS) or TYPES[to].itemsize == TYPES[source].itemsize == 2:
        op.fail(f".{source} does not convert to .{to}")
    scalar = _between_floats(op, to.removesuffix("x2"), source.removesuffix("x2"))
    if source != "f32":
        return op.compute(paired(scalar))
    d, high, low = op.operands(3)
    halves = op.value(scalar, low), op.value(scalar, high)
    return op.apply(integers.concatenation(bits_type(scalar.result), 2), d, *halves)


@instruction("cvt.pack")
def pack(op: Emitter) -> None:
    op.choice(["sat"])
    to = op.choice([f"{kind}{bits}" for kind in "us" for bits in (16, 8, 4, 2)])
    bits = int(to[1:])
    op.type(["s32"])
    op.ignore("b32")
    op.apply(integers.packed_pair(bits, signed=to[0] == "s"), *(*op.operands(3 if bits == 16 else 4), 0)[:4])
