"""The arithmetic of tensor cores: D = C + A B for one instruction, bit for bit.

`SumRule` in `core/architectures.py` describes how floats are summed, and each architecture supplies the numbers. The
model is that of Xie, Wang, Yang and Yang (MMA-Sim) and of Khattak and Mikaitis.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy import float32 as f32
from numpy import float64 as f64
from numpy import int32 as i32
from numpy import uint32 as u32

from workbench.core.architectures import SumRule
from workbench.core.cache import digest
from workbench.core.dtypes import F64
from workbench.emulator.arithmetic.floats import float_meaning
from workbench.emulator.arithmetic.formats import FORMATS, Format, rounding, widening
from workbench.emulator.arithmetic.integers import clamp
from workbench.emulator.intrinsics import address_of, at, hidden, reinterpret, scratch
from workbench.emulator.native import callback, i64, inline

ROWS = 16  # rows of A in one call; callers split or pad other shapes
# The largest A, B and C, in elements. They are constants because they size arrays on the stack.
A_SIZE, B_SIZE, C_SIZE = 32 * ROWS, 32 * 256, 256 * ROWS
_ABSENT = -1000  # the exponent of a zero: it takes no part in the alignment


class TensorOp(NamedTuple):
    """The types and the depth (K) of one tensor-core instruction. Types go by their PTX names."""

    a: str
    b: str
    c: str  # D has the same type
    depth: int
    rule: SumRule | None = None  # None for integers and f64
    saturate: bool = False


@functools.cache
def tensor_core(op: TensorOp) -> Any:
    """Compiles an instruction to a `Callback` of (a, b, c, columns), which overwrites C with D.

    The first three are the addresses of a[depth][16], b[columns][depth] and c[columns][16].
    """
    if op.rule:
        function = (_through_f16 if op.rule.through_f16 else _on_floats)(op, op.rule)
    else:
        function = _on_f64(op) if op.c == "f64" else _on_integers(op)
    return callback(function, f"tensor.{op.a}.{op.b}.{op.c}.{digest(op)[:16]}")


def _on_f64(op: TensorOp) -> Callable[..., int]:
    fma, depth = float_meaning("fma", F64).function, op.depth

    def multiply(a_at: int, b_at: int, c_at: int, columns: int) -> int:
        a, b, c = at(a_at, f64), at(b_at, f64), at(c_at, f64)
        for n in range(columns):
            for k in range(depth):
                for m in range(hidden(ROWS)):
                    c[n * ROWS + m] = fma(a[k * ROWS + m], b[n * depth + k], c[n * ROWS + m])
        return 0

    return multiply


def _on_integers(op: TensorOp) -> Callable[..., int]:
    a_type, b_type = (np.int8 if name == "s8" else np.uint8 for name in (op.a, op.b))
    depth, saturate = op.depth, op.saturate

    def multiply(a_at: int, b_at: int, c_at: int, columns: int) -> int:
        a, b, c = at(a_at, u32), at(b_at, u32), at(c_at, i32)
        for n in range(columns):
            for m in range(hidden(ROWS)):
                total = i32(0)
                for k in range(depth):
                    total = i32(total + i32(a_type(a[k * ROWS + m])) * i32(b_type(b[n * depth + k])))
                exact = i64(c[n * ROWS + m]) + total
                c[n * ROWS + m] = clamp(exact, -(2**31), 2**31 - 1) if saturate else exact
        return 0

    return multiply


@functools.cache
def _reading(form: Format) -> Callable[[Any], Any]:
    """Returns a function that converts the format's bits to an f32."""
    return inline(lambda bits: reinterpret(bits, f32)) if form.name == "f32" else widening(form)


@functools.cache
def _splitting(form: Format) -> Callable[[Any], Any]:
    """Returns a function that splits the format's bits into a signed significand below 2 and an exponent.

    Subnormals are not normalised.
    """
    fraction, unused, bias, sign = form.fraction_bits, form.unused_bits, form.bias, form.sign
    scale = f32(2.0**-fraction)

    @inline
    def split(bits: Any) -> Any:
        magnitude = i32(bits >> unused & sign - 1)
        exponent = max(i32(magnitude >> fraction), i32(1))
        significand = f32(i32(magnitude - (i32(exponent - 1) << fraction))) * scale
        signed = -significand if bits >> unused & sign else significand
        return signed, i32(exponent - bias) if magnitude else i32(_ABSENT)

    return split


@inline
def _power_of_two(exponent: Any) -> Any:
    """2**exponent as an f32, for exponents up to 127. It is 0 below the normal range."""
    return reinterpret(i32(max(i32(exponent + 127), i32(0)) << 23), f32)


@inline
def _if_special(x: Any) -> Any:
    """Keeps an infinity or a NaN, and reduces a finite value to its sign, which is all that matters beside those."""
    return f32(np.sign(x)) if abs(x) < np.inf else x


def _on_floats(op: TensorOp, rule: SumRule) -> Callable[..., int]:
    forms = [FORMATS[name] for name in (op.a, op.b, op.c)]
    split_a, split_b, split_c = map(_splitting, forms)
    read_a, read_b, read_c = map(_reading, forms)
    depth, block, kept = op.depth, min(op.depth, rule.block), rule.kept_bits
    assert block << kept + 2 <= 2**31, "a block's products, each below 4, are summed in an i32"
    half, to_f16 = op.c == "f16", rounding(FORMATS["f16"])
    lowest = rule.f16_floor if half else rule.f32_floor
    toward_zero, result_bits = rule.f32_rounding == "rz", -1 << rule.f32_cleared_bits
    run = min(block, 8)  # LLVM unrolls a loop this short, and can then vectorise the one over rows

    @inline
    def finish(x: Any) -> Any:
        """Rounds an exact sum to the result's bits. Even toward zero it can overflow, and a zero is always +0."""
        if half:
            bits, magnitude = i32(to_f16(x)), i32(0x7FFF)
        else:
            nearest = f32(x)
            too_far = toward_zero and abs(f64(nearest)) > abs(x) and abs(x) < 2.0**128
            bits, magnitude = i32(reinterpret(nearest, i32) - i32(too_far) & result_bits), i32(0x7FFFFFFF)
        return magnitude if x != x else bits if bits & magnitude else i32(0)

    def multiply(a_at: int, b_at: int, c_at: int, columns: int) -> int:
        a, b, c = at(a_at, u32), at(b_at, u32), at(c_at, u32)
        a_value, a_exponent = scratch(A_SIZE, f32), scratch(A_SIZE, i32)
        b_value, b_exponent = scratch(B_SIZE, f32), scratch(B_SIZE, i32)
        specials, largest, totals = scratch(C_SIZE, f32), scratch(C_SIZE, i32), scratch(C_SIZE, i32)
        special = False
        for i in range(depth * hidden(ROWS)):
            a_value[i], a_exponent[i] = split_a(a[i])
            special |= not abs(read_a(a[i])) < np.inf
        for i in range(depth * columns):
            b_value[i], b_exponent[i] = split_b(b[i])
            special |= not abs(read_b(b[i])) < np.inf

        for start in range(0, depth, block):
            # Infinities and NaNs are summed apart from the finite terms.
            for i in range(columns * ROWS):
                largest[i], totals[i] = max(split_c(c[i])[1], i32(lowest)), 0
                specials[i] = _if_special(read_c(c[i]))
            for n in range(columns if special else 0):
                for k in range(start, start + block):
                    right = _if_special(read_b(b[n * depth + k]))
                    for m in range(ROWS):
                        specials[n * ROWS + m] += _if_special(read_a(a[k * ROWS + m])) * right

            # Find each output's largest exponent, and then add its products in fixed point.
            for n in range(columns):
                for first in range(start, start + block, run):
                    for m in range(hidden(ROWS)):
                        top = largest[n * ROWS + m]
                        for k in range(run):
                            top = max(top, i32(a_exponent[(first + k) * ROWS + m] + b_exponent[n * depth + first + k]))
                        largest[n * ROWS + m] = top
                for first in range(start, start + block, run):
                    for m in range(hidden(ROWS)):
                        total, base = totals[n * ROWS + m], i32(kept - largest[n * ROWS + m])
                        for k in range(run):  # the conversion to an integer truncates toward zero
                            i, j = (first + k) * ROWS + m, n * depth + first + k
                            scale = _power_of_two(i32(a_exponent[i] + b_exponent[j] + base))
                            total = i32(total + i32(a_value[i] * b_value[j] * scale))
                        totals[n * ROWS + m] = total

            # Add the accumulator, aligned in the same way, and round.
            for i in range(columns * ROWS):
                value, exponent = split_c(c[i])
                total = f64(totals[i]) + f64(i32(value * _power_of_two(i32(exponent + kept - largest[i]))))
                exact = total * reinterpret(i64(largest[i] - kept + 1023) << 52, f64)
                c[i] = finish(exact if abs(specials[i]) < np.inf else f64(specials[i]))
        return 0

    return multiply


def _through_f16(op: TensorOp, rule: SumRule) -> Callable[..., int]:
    """fp8 `mma` as the assembler expands it: two f16 instructions that start from zero, and an IEEE addition of C.

    The first takes the k for which k & 2 == 0, and the second takes the rest.
    """
    widen_a, widen_b, to_f16 = widening(FORMATS[op.a]), widening(FORMATS[op.b]), rounding(FORMATS["f16"])
    in_f16, result = inline(_on_floats(TensorOp("f16", "f16", op.c, 16), rule)), FORMATS[op.c]
    read, add = _reading(result), float_meaning("add", FORMATS["f32"].dtype).function
    depth, half = op.depth, op.c == "f16"

    def multiply(a_at: int, b_at: int, c_at: int, columns: int) -> int:
        a, b, c = at(a_at, u32), at(b_at, u32), at(c_at, u32)
        a_part, b_part, sums = scratch(A_SIZE, u32), scratch(B_SIZE, u32), scratch(C_SIZE, u32)
        for i in range(columns * ROWS):
            sums[i] = 0
        for part in range(2):
            for i in range(16):
                k = i // 2 * 4 + i % 2 + 2 * part
                for m in range(ROWS):
                    a_part[i * ROWS + m] = to_f16(widen_a(a[k * ROWS + m])) if k < depth else 0
                for n in range(columns):
                    b_part[n * 16 + i] = to_f16(widen_b(b[n * depth + k])) if k < depth else 0
            in_f16(address_of(a_part), address_of(b_part), address_of(sums), columns)
        for i in range(columns * ROWS):
            total = add(read(sums[i]), read(c[i]))
            c[i] = u32(to_f16(total)) if half else reinterpret(total, u32)
        return 0

    return multiply
