"""The cvt instructions. Their registers may be wider than their types."""

from typing import Any

from workbench.core.dtypes import U32, bits_type
from workbench.emulator.arithmetic import conversions, integers
from workbench.emulator.arithmetic.floats import Modifiers, float_meaning
from workbench.emulator.arithmetic.formats import FORMATS, ROUNDINGS
from workbench.emulator.arithmetic.meaning import Meaning, paired
from workbench.emulator.ptx.emitter import Emitter
from workbench.emulator.ptx.instructions.registry import INTEGERS, instruction
from workbench.emulator.ptx.syntax import TYPES

_INTEGERS = (*INTEGERS, "u8", "s8")
_SCALARS = ("f32", "f64", "f16", "bf16")
_NARROW = ("e4m3", "e5m2", "e2m3", "e3m2", "e2m1")
_PAIRS = tuple(f"{name}x2" for name in ("f16", "bf16", "ue8m0", *_NARROW))
_TO_WHOLE = {"rni": "rint", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}


@instruction("cvt")
def convert(op: Emitter) -> None:
    if {"rs", "s2f6x2"} & set(op.modifiers):
        op.refuse("stochastic rounding, or the type .s2f6x2")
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
    if source == "ue8m0":
        op.choice(["rn"])
        return conversions.FROM_UE8M0 if to == "bf16" else op.fail(".ue8m0x2 converts only to .bf16x2")
    if to == "ue8m0":
        return conversions.to_ue8m0(
            FORMATS[source], upwards=op.choice(("rz", "rp")) == "rp", finite=op.flag("satfinite")
        )
    narrows = TYPES[to].itemsize < TYPES[source].itemsize or to == "tf32"
    rounding: Any = op.choice(ROUNDINGS) if narrows else op.optional(ROUNDINGS) or "rn"
    finite = bool(op.choice(["satfinite"])) if to in _NARROW else to != "f64" and op.flag("satfinite")
    modifiers = Modifiers(rounding, ftz, sat, op.flag("relu"))
    return conversions.between_floats(FORMATS.get(to), FORMATS.get(source), modifiers, finite=finite)


def _convert_pair(op: Emitter, to: str, source: str) -> None:
    if to not in _PAIRS or source not in ("f32", *_PAIRS) or max(TYPES[to].itemsize, TYPES[source].itemsize) < 4:
        op.fail(f".{source} does not convert to .{to}")
    scalar, byte = _between_floats(op, to.removesuffix("x2"), source.removesuffix("x2")), TYPES["u8"]
    d, *sources = op.operands(3 if source == "f32" else 2)
    if source == "e2m1x2":  # Its elements are the two halves of one byte.
        whole = op.source(sources[0], byte, may_be_wider=True)
        sources = [op.value(integers.spread(4), op.value(integers.resize(U32, byte), whole))]
        sources = [op.value(integers.resize(TYPES["u16"], U32), *sources)]
    if source == "f32":
        halves = [op.value(scalar, x) for x in reversed(sources)]
        pair = op.value(integers.concatenation(bits_type(scalar.result), 2), *halves)
    else:
        pair = op.value(paired(scalar), *sources)
    last = integers.JOIN_NIBBLES if to == "e2m1x2" else integers.resize(TYPES[to], TYPES[to])
    op.apply(last, d, pair, may_be_wider=to == "e2m1x2")


@instruction("cvt.pack")
def pack(op: Emitter) -> None:
    op.choice(["sat"])
    to = op.choice([f"{kind}{bits}" for kind in "us" for bits in (16, 8, 4, 2)])
    bits = int(to[1:])
    op.type(["s32"])
    op.ignore("b32")
    op.apply(integers.packed_pair(bits, signed=to[0] == "s"), *(*op.operands(3 if bits == 16 else 4), 0)[:4])
