"""Floating-point arithmetic, exact and approximate."""

from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.core.dtypes import F32, F64, U32, U64, DType, bits_type
from workbench.emulator.arithmetic import integers
from workbench.emulator.arithmetic.approximate import approximate_division, approximation
from workbench.emulator.arithmetic.conversions import conversion
from workbench.emulator.arithmetic.floats import Modifiers, float_meaning
from workbench.emulator.arithmetic.formats import ROUNDINGS
from workbench.emulator.arithmetic.meaning import Meaning, paired
from workbench.emulator.ptx.emitter import Emitter
from workbench.emulator.ptx.instructions.registry import FLOATS, HALVES, instruction
from workbench.emulator.ptx.syntax import TYPES, Float, Operand
from workbench.emulator.ptx.variables import literal_bits

_TINY = 2.0**-126

# ptxas evaluates these itself when the operand is a constant, and then rounds correctly.
_FOLDED: dict[str, Callable[[Any], Any]] = {"rcp": np.reciprocal, "rsqrt": lambda x: 1 / np.sqrt(x), "sqrt": np.sqrt}
_FOLDED |= {"ex2": np.exp2, "lg2": np.log2, "sin": np.sin, "cos": np.cos}


def scalar_type(name: str) -> DType:
    return TYPES[name.removesuffix("x2")]


def on_each_half(meaning: Meaning, name: str) -> Meaning:
    return paired(meaning) if name.endswith("x2") else meaning


@instruction("add", "sub", "mul", "fma", "mad", on_floats=True)
def arithmetic(op: Emitter) -> None:
    """Without a rounding modifier each of these rounds to nearest.

    The `gpu` backend forbids ptxas to fuse them, so the two agree.
    """
    name, fused = op.type((*FLOATS, "f32x2")), op.name in ("fma", "mad")
    roundings = ROUNDINGS[:1] if name in HALVES else ROUNDINGS
    rounding: Any = op.choice(roundings) if fused else op.optional(roundings) or "rn"
    ftz, sat = (name != "f64" and op.flag(flag) for flag in ("ftz", "sat"))
    modifiers = Modifiers(rounding, ftz, sat, fused and name in HALVES and op.flag("relu"))
    scalar = float_meaning("fma" if fused else op.name, scalar_type(name), modifiers)
    d, *sources = op.operands(1 + len(scalar.operands))
    if name == "f32x2":
        halves = ([op.value(integers.extraction(U32, U64, half), x) for x in sources] for half in range(2))
        return op.apply(integers.concatenation(U32, 2), d, *[op.value(scalar, *half) for half in halves])
    if name == "f32" and (narrow := op.optional(("f16", "bf16"))):  # All but the last source have that type.
        sources[:-1] = [op.value(conversion(F32, TYPES[narrow]), x) for x in sources[:-1]]
    return op.apply(on_each_half(scalar, name), d, *sources)


@instruction("abs", "neg", "min", "max", on_floats=True)
def exact(op: Emitter) -> None:
    name, operation, modifiers = op.type(FLOATS), op.name, Modifiers(ftz=op.flag("ftz"))
    if op.name in ("min", "max") and name != "f64":
        operation += ".NaN" * op.flag("NaN") + ".xorsign" * (op.flag("xorsign") and bool(op.choice(["abs"])))
    meaning = on_each_half(float_meaning(operation, scalar_type(name), modifiers), name)
    if op.name in ("abs", "neg") or name != "f32" or len(op.instruction.operands) != 4:
        return op.compute(meaning)
    (d, *sources), of_magnitudes = op.operands(4), op.flag("abs")
    a, b, c = (op.value(float_meaning("abs", F32), x) if of_magnitudes else x for x in sources)
    return op.apply(meaning, d, op.value(meaning, a, b), c)


@instruction("copysign")
def copy_sign(op: Emitter) -> None:
    dtype = TYPES[op.type(("f32", "f64"))]
    d, sign, magnitude = op.operands(3)
    operands = op.source(magnitude, dtype), op.source(sign, dtype), 0, 8 * dtype.itemsize - 1
    op.apply(integers.bit_field("bfi", bits_type(dtype)), d, *operands)


@instruction("div", on_floats=True)
def divide(op: Emitter) -> None:
    dtype = TYPES[op.type(("f32", "f64"))]
    mode = op.choice((*ROUNDINGS, "approx", "full") if dtype == F32 else ROUNDINGS)
    ftz = dtype == F32 and op.flag("ftz")
    d, a, b = op.operands(3)
    if mode in ROUNDINGS:
        op.compute(float_meaning("div", dtype, Modifiers(mode, ftz)))
    elif (divisor := _known(op, b, ftz)) is not None:
        is_tiny, is_huge = abs(divisor) < _TINY and not ftz, abs(divisor) > 1 / _TINY and mode == "full"
        scale = 2.0**24 if is_tiny else 0.25 if is_huge else 1
        multiply = float_meaning("mul", F32, Modifiers(ftz=ftz))
        scaled = a if scale == 1 else op.value(multiply, a, Float(np.float32(scale)))
        op.apply(multiply, d, scaled, _folded("rcp", divisor * scale, ftz=True))
    else:
        op.compute(approximate_division(full=mode == "full", ftz=ftz))


@instruction("rcp", "sqrt", "rsqrt", "sin", "cos", "lg2", "ex2", "tanh")
def special_function(op: Emitter) -> None:
    exact_too, has_halves = op.name in ("rcp", "sqrt"), op.name in ("ex2", "tanh")
    name = op.type(("f32", *HALVES) if has_halves else ("f32", "f64") if exact_too or op.name == "rsqrt" else ["f32"])
    mode, ftz, dtype = op.choice(("approx", *ROUNDINGS * exact_too)), op.flag("ftz"), scalar_type(name)
    d, a = op.operands(2)
    if mode != "approx":
        operands = (Float(np.float64(1)), a) if op.name == "rcp" else (a,)
        op.apply(float_meaning("div" if op.name == "rcp" else "sqrt", dtype, Modifiers(mode, ftz)), d, *operands)
    elif dtype == F64 and (op.name == "sqrt" or (op.name == "rcp" and not ftz)):
        op.fail("there is no such approximation of an .f64")
    elif name == "f32" and op.name in _FOLDED and (known := _known(op, a, ftz or op.name == "sin")) is not None:
        op.apply(float_meaning("mov", F32), d, _folded(op.name, known, ftz=ftz))
    else:
        op.compute(on_each_half(approximation(op.name, dtype, ftz=ftz), name))


def _flushed(x: np.float32, ftz: bool) -> np.float32:
    return x * np.float32(0) if ftz and abs(x) < _TINY else x


def _known(op: Emitter, operand: Operand, ftz: bool) -> float | None:
    """The value of an f32 operand, if it is a constant."""
    if (literal := op.frame.constant_in(operand)) is None:
        return None
    bits = np.uint32(literal % 2**32 if isinstance(literal, int) else literal_bits(literal, F32))
    return float(_flushed(bits.view(np.float32), ftz))


def _folded(name: str, x: float, *, ftz: bool) -> Float:
    with np.errstate(all="ignore"):
        return Float(_flushed(np.float32(_FOLDED[name](np.float64(x))), ftz))
