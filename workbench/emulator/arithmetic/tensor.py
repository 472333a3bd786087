"""Tensor cores: D = C + A B for one instruction, bit for bit as on Hopper.

Each output is one step over the whole depth: the products and C are aligned to the largest exponent among them, cut
to a fixed number of fraction bits, added exactly, and rounded once. The form is that of Xie, Wang, Yang and Yang
(MMA-Sim) and of Khattak and Mikaitis.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy import float32 as f32
from numpy import float64 as f64
from numpy import int32 as i32
from numpy import uint32 as u32

from workbench.core.dtypes import F64
from workbench.emulator.arithmetic.floats import float_meaning
from workbench.emulator.arithmetic.formats import FORMATS, Format, rounding, widening
from workbench.emulator.arithmetic.integers import clamp
from workbench.emulator.intrinsics import address_of, at, hidden, reinterpret, scratch
from workbench.emulator.native import Callback, i64, inline

ROWS = 16  # of a call; other shapes are cut up or padded
# The most elements of A, B and C; constants, since they size arrays on the stack.
A_SIZE, B_SIZE, C_SIZE = 32 * ROWS, 32 * 256, 256 * ROWS
_ABSENT = -1000  # the exponent of a zero: it takes no part in the alignment


class Step(NamedTuple):
    """One instruction's arithmetic. Types go by their PTX names."""

    a: str
    b: str
    c: str  # and D's
    depth: int
    saturate: bool = False
    native_fp8: bool = False  # wgmma has an fp8 unit; for mma the assembler goes through f16


@functools.cache
def tensor_core(step: Step) -> Any:
    """A Callback of (a, b, c, columns): the addresses of a[depth][16], b[columns][depth] and c[columns][16].

    D replaces C.
    """
    if step.c == "f64":
        function = _on_f64(step)
    elif step.c == "s32":
        function = _on_integers(step)
    elif step.a in ("e4m3", "e5m2") and not step.native_fp8:
        function = _through_f16(step)
    else:
        function = _on_floats(step)
    return Callback(function, "tensor." + ".".join(map(str, step)))


def _on_f64(step: Step) -> Callable[..., int]:
    fma, depth = float_meaning("fma", F64).function, step.depth

    def multiply(a_at: int, b_at: int, c_at: int, columns: int) -> int:
        a, b, c = at(a_at, f64), at(b_at, f64), at(c_at, f64)
        for n in range(columns):
            for k in range(depth):
                for m in range(hidden(ROWS)):
                    c[n * ROWS + m] = fma(a[k * ROWS + m], b[n * depth + k], c[n * ROWS + m])
        return 0

    return multiply


def _on_integers(step: Step) -> Callable[..., int]:
    a_type, b_type = (np.int8 if name == "s8" else np.uint8 for name in (step.a, step.b))
    depth, saturate = step.depth, step.saturate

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
    """From bits to an f32."""
    return inline(lambda bits: reinterpret(bits, f32)) if form.name == "f32" else widening(form)


@functools.cache
def _splitting(form: Format) -> Callable[[Any], Any]:
    """From bits to a signed significand below 2 and an exponent. A subnormal is not normalised."""
    fraction, unused, bias, sign = form.fraction_bits, form.unused_bits, form.bias, form.sign
    scale = f32(2.0**-fraction)

    @inline
    def split(bits: Any) -> Any:
        magnitude = i32(bits >> unused & sign - 1)
        exponent = max(i32(magnitude >> fraction), i32(1))
        significand = f32(i32(magnitude - (i32(exponent - 1) << fraction))) * scale
        return -significand if bits >> unused & sign else significand, i32(exponent - bias) if magnitude else i32(
            _ABSENT
        )

    return split


@inline
def _power_of_two(exponent: Any) -> Any:
    """As an f32, for exponents up to 127; all that are too small give 0."""
    return reinterpret(i32(max(i32(exponent + 127), i32(0)) << 23), f32)


@inline
def _if_special(x: Any) -> Any:
    """What decides a sum of infinities and NaNs: finite values count by their sign alone."""
    return f32(np.sign(x)) if abs(x) < np.inf else x


def _on_floats(step: Step) -> Callable[..., int]:
    forms = [FORMATS[name] for name in (step.a, step.b, step.c)]
    (split_a, split_b, split_c), (read_a, read_b, read_c) = map(_splitting, forms), map(_reading, forms)
    depth, kept, half = step.depth, 13 if step.native_fp8 else 25, step.c == "f16"
    lowest, to_f16 = -21 if half else -133, rounding(FORMATS["f16"])
    run = min(depth, 8)  # LLVM unrolls a loop this short, and can then vectorise the one over rows
    result_bits = ~0x3FF if step.native_fp8 else -1

    @inline
    def finish(x: Any) -> Any:
        """To nearest for f16, and toward zero for f32, except that it overflows. A zero is +0."""
        if half:
            bits, magnitude = i32(to_f16(x)), i32(0x7FFF)
        else:
            nearest = f32(x)
            too_far = abs(f64(nearest)) > abs(x) and abs(x) < 2.0**128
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
        for i in range(columns * ROWS):
            largest[i], totals[i] = max(split_c(c[i])[1], i32(lowest)), 0
            specials[i] = _if_special(read_c(c[i]))
        for n in range(columns if special else 0):
            for k in range(depth):
                for m in range(ROWS):
                    specials[n * ROWS + m] += _if_special(read_a(a[k * ROWS + m])) * _if_special(
                        read_b(b[n * depth + k])
                    )

        for n in range(columns):
            for first in range(0, depth, run):
                for m in range(hidden(ROWS)):
                    top = largest[n * ROWS + m]
                    for k in range(run):
                        top = max(top, i32(a_exponent[(first + k) * ROWS + m] + b_exponent[n * depth + first + k]))
                    largest[n * ROWS + m] = top
            for first in range(0, depth, run):
                for m in range(hidden(ROWS)):
                    total, base = totals[n * ROWS + m], i32(kept - largest[n * ROWS + m])
                    for k in range(run):  # making an integer cuts toward zero
                        i, j = (first + k) * ROWS + m, n * depth + first + k
                        scale = _power_of_two(i32(a_exponent[i] + b_exponent[j] + base))
                        total = i32(total + i32(a_value[i] * b_value[j] * scale))
                    totals[n * ROWS + m] = total

        for i in range(columns * ROWS):
            value, exponent = split_c(c[i])
            total = f64(totals[i]) + f64(i32(value * _power_of_two(i32(exponent + kept - largest[i]))))
            exact = total * reinterpret(i64(largest[i] - kept + 1023) << 52, f64)
            c[i] = finish(exact if abs(specials[i]) < np.inf else f64(specials[i]))
        return 0

    return multiply


def _through_f16(step: Step) -> Callable[..., int]:
    """Two f16 steps from zero, over the k with k & 2 == 0 and then the rest, and an IEEE addition of C."""
    widen_a, widen_b, to_f16 = widening(FORMATS[step.a]), widening(FORMATS[step.b]), rounding(FORMATS["f16"])
    in_f16, result = inline(_on_floats(Step("f16", "f16", step.c, 16))), FORMATS[step.c]
    read, add = _reading(result), float_meaning("add", FORMATS["f32"].dtype).function
    depth, half = step.depth, step.c == "f16"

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
