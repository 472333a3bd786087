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
A_SIZE, B_SIZE, C_SIZE = 64 * ROWS, 36 * 256, 256 * ROWS
_ABSENT = -1000  # the exponent of a zero: it takes no part in the alignment


class TensorOp(NamedTuple):
    """The types and the depth (K) of one tensor-core instruction.

    Types go by their PTX names. An element of the type "fp4" is a byte with two e2m1 values.
    """

    a: str
    b: str
    c: str  # D has the same type
    depth: int
    rule: SumRule | None = None  # None for integers and f64
    saturate: bool = False
    scales: int = 0  # for each row of A and column of B. Each is for an equal share of K.
    scale_type: str = "ue8m0"


@functools.cache
def tensor_core(op: TensorOp) -> Any:
    """Compiles an instruction to a `Callback` of (a, b, c, columns), which overwrites C with D.

    The first three are the addresses of a[depth][16], b[columns][depth] and c[columns][16]. Scales follow the elements
    of A and B along k, as if the depth were that much greater.
    """
    return callback(_dense(op), f"tensor.{op.a}.{op.b}.{op.c}.{digest(op)[:16]}")


def _dense(op: TensorOp) -> Callable[..., int]:
    if op.rule:
        return (_on_fp4 if op.a == "fp4" else _through_f16 if op.rule.through_f16 else _on_floats)(op, op.rule)
    return _on_f64(op) if op.c == "f64" else _on_integers(op)


@functools.cache
def sparse_core(op: TensorOp) -> Any:
    """As `tensor_core`, for 8 columns and an A of which `depth` elements are stored. B is twice as deep.

    The bytes of the metadata follow A's elements along k. They pick the element of B that each one meets.
    """
    dense, depth, is_tf32 = inline(_dense(op)), op.depth, op.a == "tf32"

    def multiply(a_at: int, b_at: int, c_at: int, columns: int) -> int:
        a, b, c = at(a_at, u32), at(b_at, u32), at(c_at, u32)
        picked, sums = scratch(A_SIZE, u32), scratch(A_SIZE, u32)
        for m in range(ROWS):
            for k in range(depth):
                bit = 4 * k + 1 if is_tf32 else 2 * k
                index = i64(a[(depth + (bit >> 3)) * ROWS + m]) >> (bit & 7)
                place = 2 * k + (index & 1) if is_tf32 else k // 2 * 4 + (index & 3)
                for n in range(columns):
                    picked[n * depth + k] = b[2 * n * depth + place]
            for i in range(columns * ROWS):
                sums[i] = c[i]
            dense(a_at, address_of(picked), address_of(sums), columns)
            for n in range(columns):
                c[n * ROWS + m] = sums[n * ROWS + m]
        return 0

    return callback(multiply, f"sparse.{op.a}.{op.b}.{op.c}.{digest(op)[:16]}")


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


def _operand_format(name: str) -> Format:
    """A tensor core takes an e2m1 value from the middle of its byte."""
    return FORMATS[name]._replace(unused_bits=2) if name == "e2m1" else FORMATS[name]


def _finishing(op: TensorOp, rule: SumRule) -> Callable[[Any], Any]:
    """Returns the function that rounds an exact sum to the result's bits.

    Even toward zero it can overflow, and a zero is always +0.
    """
    half, to_f16 = op.c == "f16", rounding(FORMATS["f16"])
    toward_zero, result_bits = rule.f32_rounding == "rz", -1 << rule.f32_cleared_bits

    @inline
    def finish(x: Any) -> Any:
        if half:
            bits, magnitude = i32(to_f16(x)), i32(0x7FFF)
        else:
            nearest = f32(x)
            too_far = toward_zero and abs(f64(nearest)) > abs(x) and abs(x) < 2.0**128
            bits, magnitude = i32(reinterpret(nearest, i32) - i32(too_far) & result_bits), i32(0x7FFFFFFF)
        return magnitude if x != x else bits if bits & magnitude else i32(0)

    return finish


@inline
def _wide_power_of_two(exponent: Any) -> Any:
    return reinterpret(i64(exponent + 1023) << 52, f64)


def _on_floats(op: TensorOp, rule: SumRule) -> Callable[..., int]:
    """With a scale, which is a ue8m0, its exponent is added to those of its row or column."""
    forms = [*map(_operand_format, (op.a, op.b, op.c))]
    split_a, split_b, split_c = map(_splitting, forms)
    read_a, read_b, read_c = map(_reading, forms)
    depth, pitch, block, kept = op.depth, op.depth + op.scales, min(op.depth, rule.block), rule.kept_bits
    total_type = i32 if block << kept + 2 <= 2**31 else np.int64  # A block's products are each below 4.
    lowest, finish, is_scaled = rule.f16_floor if op.c == "f16" else rule.f32_floor, _finishing(op, rule), op.scales > 0
    run = min(block, 8)  # LLVM unrolls a loop this short, and can then vectorise the one over rows

    def multiply(a_at: int, b_at: int, c_at: int, columns: int) -> int:
        a, b, c = at(a_at, u32), at(b_at, u32), at(c_at, u32)
        a_value, a_exponent = scratch(A_SIZE, f32), scratch(A_SIZE, i32)
        b_value, b_exponent = scratch(B_SIZE, f32), scratch(B_SIZE, i32)
        specials, largest, totals = scratch(C_SIZE, f32), scratch(C_SIZE, i32), scratch(C_SIZE, total_type)
        special = False
        for i in range(depth * hidden(ROWS)):
            a_value[i], a_exponent[i] = split_a(a[i])
            special |= not abs(read_a(a[i])) < np.inf
        for i in range(pitch * columns):
            b_value[i], b_exponent[i] = split_b(b[i])
            special |= not abs(read_b(b[i])) < np.inf
        for k in range(depth if is_scaled else 0):
            for m in range(ROWS):
                a_exponent[k * ROWS + m] += i32(a[depth * ROWS + m]) - 127
            for n in range(columns):
                b_exponent[n * pitch + k] += i32(b[n * pitch + depth]) - 127

        for start in range(0, depth, block):
            # Infinities and NaNs are summed apart from the finite terms.
            for i in range(columns * ROWS):
                largest[i], totals[i] = max(split_c(c[i])[1], i32(lowest)), 0
                specials[i] = _if_special(read_c(c[i]))
            for n in range(columns if special else 0):
                for k in range(start, start + block):
                    right = _if_special(read_b(b[n * pitch + k]))
                    for m in range(ROWS):
                        specials[n * ROWS + m] += _if_special(read_a(a[k * ROWS + m])) * right
            for n in range(columns if is_scaled else 0):
                for m in range(ROWS):
                    is_nan = max(a[depth * ROWS + m], b[n * pitch + depth]) == 255
                    specials[n * ROWS + m] = f32(np.nan) if is_nan else specials[n * ROWS + m]

            # Find each output's largest exponent, and then add its products in fixed point.
            for n in range(columns):
                for first in range(start, start + block, run):
                    for m in range(hidden(ROWS)):
                        top = largest[n * ROWS + m]
                        for k in range(run):
                            top = max(top, i32(a_exponent[(first + k) * ROWS + m] + b_exponent[n * pitch + first + k]))
                        largest[n * ROWS + m] = top
                for first in range(start, start + block, run):
                    for m in range(hidden(ROWS)):
                        total, base = i32(0), i32(kept - largest[n * ROWS + m])
                        for k in range(run):  # the conversion to an integer truncates toward zero
                            i, j = (first + k) * ROWS + m, n * pitch + first + k
                            scale = _power_of_two(i32(a_exponent[i] + b_exponent[j] + base))
                            total = i32(total + i32(a_value[i] * b_value[j] * scale))
                        totals[n * ROWS + m] = total_type(totals[n * ROWS + m] + total)

            # Add the accumulator, aligned in the same way, and round.
            for i in range(columns * ROWS):
                value, exponent = split_c(c[i])
                units = f64(totals[i]) + f64(i32(value * _power_of_two(i32(exponent + kept - largest[i]))))
                exact = units * _wide_power_of_two(largest[i] - kept)
                c[i] = finish(exact if abs(specials[i]) < np.inf else f64(specials[i]))
        return 0

    return multiply


def _on_fp4(op: TensorOp, rule: SumRule) -> Callable[..., int]:
    """Each 16 products are summed exactly and scaled. That term's exponent is the sum of its scales' alone."""
    widen, split_e4m3, split_c = widening(FORMATS["e2m1"]), _splitting(FORMATS["e4m3"]), _splitting(FORMATS["f32"])
    depth, pitch, scales, by_powers = op.depth, op.depth + op.scales, op.scales, op.scale_type == "ue8m0"
    kept, lowest, finish = rule.kept_bits, rule.f32_floor, _finishing(op, rule)

    @inline
    def split_scale(bits: Any) -> Any:
        value, exponent = (f32(1), i32(i32(bits) - 127)) if by_powers else split_e4m3(bits & 127)
        return f32(np.nan) if (bits == 255 if by_powers else bits & 127 == 127) else value, exponent

    def multiply(a_at: int, b_at: int, c_at: int, columns: int) -> int:
        a, b, c = at(a_at, u32), at(b_at, u32), at(c_at, u32)
        left, right, terms, exponents = scratch(A_SIZE, f32), scratch(64, f32), scratch(64, f32), scratch(64, i32)
        row_scale, row_exponent = scratch(64, f32), scratch(64, i32)
        for k in range(2 * depth):
            for m in range(hidden(ROWS)):
                left[k * ROWS + m] = widen(a[(k >> 1) * ROWS + m] >> 4 * (k & 1))
        for i in range(4 * ROWS):
            row_scale[i], row_exponent[i] = split_scale(a[(depth + i // ROWS * scales // 4) * ROWS + i % ROWS])
        for n in range(columns):
            for k in range(2 * hidden(depth)):
                right[k] = widen(b[n * pitch + (k >> 1)] >> 4 * (k & 1))
            for group in range(4):
                scale, power = split_scale(b[n * pitch + depth + group * scales // 4])
                for m in range(hidden(ROWS)):
                    total = size = f32(0)
                    for k in range(16):
                        product = left[(16 * group + k) * ROWS + m] * right[16 * group + k]
                        total, size = total + product, size + abs(product)
                    i = group * ROWS + m
                    terms[i] = total * row_scale[i] * scale
                    exponents[i] = i32(row_exponent[i] + power) if size * row_scale[i] * scale != 0 else i32(lowest)
            for m in range(hidden(ROWS)):
                value, exponent = split_c(c[n * ROWS + m])
                top = max(exponent, i32(lowest) if value == 0 else exponent)
                for group in range(4):
                    top = max(top, exponents[group * ROWS + m])
                exact = np.trunc(f64(value) * _wide_power_of_two(max(exponent - top, -999) + kept))
                for group in range(4):
                    i = group * ROWS + m
                    exact += np.trunc(f64(terms[i]) * _wide_power_of_two(exponents[i] - top + kept))
                before = reinterpret(c[n * ROWS + m], f32)
                c[n * ROWS + m] = finish(
                    exact * _wide_power_of_two(top - kept) + (0 if abs(before) < np.inf else before)
                )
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
