"""Integer powers by squaring and multiplying.

A rounding error made at x**m grows n / m times on the way to x**n. But a large n leaves a finite result only for a
base close to 1, whose first powers are nearly exact: so a working type with some two and a half times the digits
keeps every result within 1 ULP. That is f32 for f16 and bf16, f64 for f32, and a pair of f64 for f64.
"""

import functools
import operator
from typing import Any, NamedTuple

from workbench.core.configs.elementwise import Access
from workbench.emulator.kernels.walk import load, locate, store
from workbench.emulator.lanes import Global, Value, Warp, clz, f32, f64, fma, select, u32, u64


def power(w: Warp, x: list[Value], n: list[Value], negative: list[Value], any_bit: Value, Wide: Any) -> list[Value]:
    """Squares and multiplies from the exponent's lowest bit, starting from 1 / x if the exponent is negative."""
    square = [value.astype(Wide) for value in x]
    square = [select(sign, 1 / value, value) for value, sign in zip(square, negative, strict=True)]
    product = [select(bits & 1, 1 * value, 1) for value, bits in zip(square, n, strict=True)]
    bit = w.full(2, any_bit.dtype)
    for _ in w.while_(lambda: any_bit > 1):
        for i in range(len(x)):
            square[i] *= square[i]
            product[i][...] = select(n[i] & bit, product[i] * square[i], product[i])
        any_bit >>= 1
        bit <<= 1
    return product


class Pair(NamedTuple):
    """A double-double number, high + low.

    It is not renormalised, so `low` may outgrow half an ULP of `high`, and a product must keep all its terms.
    """

    high: Value
    low: Value

    def squared(self) -> "Pair":
        high = self.high * self.high
        return Pair(high, fma(self.low, fma(2.0, self.high, self.low), fma(self.high, self.high, -high)))

    def times_if(self, wanted: Value, b: Value) -> "Pair":
        high = self.high * b
        low = fma(self.low, b, fma(self.high, b, -high))
        return Pair(select(wanted, high, self.high), select(wanted, low, self.low))


def power_in_pairs(w: Warp, x: list[Value], n: list[Value], negative: list[Value], any_bit: Value) -> list[Value]:
    """Squares and multiplies in double-double, from the exponent's highest bit.

    The reciprocal comes last, since 1 / x would not be precise enough for a 64-bit exponent.
    """
    bit = u64(1) << 63 - clz(any_bit.astype(u64) | 2)
    product = [Pair(select(bits & bit, value, 1.0), w.zeros(f64)) for value, bits in zip(x, n, strict=True)]
    for _ in w.while_(lambda: bit > 2):
        bit >>= 1
        for i, pair in enumerate(product):
            pair.high[...], pair.low[...] = pair.squared().times_if(n[i] & bit, x[i])

    results = []
    for i, pair in enumerate(product):
        # The last squaring is scaled toward 1, so that neither half leaves the range while the result is inside it.
        large = abs(x[i]) > 1
        scale = select(large, f64(2.0**-64), 2.0**64)
        p = Pair(pair.high * scale, pair.low * scale).squared().times_if(n[i] & 1, x[i])
        total = p.high + p.low
        total = select((total != total) | (p.high == 0), p.high, total)  # keeps infinities and the sign of zero
        low = p.low - (total - p.high)
        guess = 1 / total
        refined = fma(guess, fma(-guess, low, fma(-guess, total, 1.0)), guess)
        total = select(negative[i], select(refined != refined, guess, refined), total)
        results.append(total * select(large != negative[i], f64(2.0**128), 2.0**-128))
    return results


def powi(
    w: Warp,
    x: Global,
    exponent: Global | Value,
    out: Global,
    walk: Any,
    *,
    VECTOR: int,
    UNROLL: int,
    RAGGED: bool,
    X: Access,
    EXPONENT: Access,
    OUT: Access,
    PRECISE: bool,
    **_: Any,
) -> None:
    """out = x ** exponent. Without PRECISE, f32 and f64 are multiplied in their own type."""
    Magnitude = u64 if exponent.dtype.itemsize == 8 else u32

    places = [locate(w, walk, w.block_idx.x, turn, VECTOR, UNROLL, RAGGED) for turn in range(UNROLL)]
    values, exponents = [], []
    for place in places:
        values += load(w, x, place.offsets[0], walk.steps[0], place.present, X, VECTOR)
        exponents += load(w, exponent, place.offsets[1], walk.steps[1], place.present, EXPONENT, VECTOR)

    negative = [e < 0 for e in exponents]
    n = [select(sign, -e.astype(Magnitude), e.astype(Magnitude)) for e, sign in zip(exponents, negative, strict=True)]
    any_bit = functools.reduce(operator.or_, n)
    if PRECISE and x.dtype == f64:
        values = power_in_pairs(w, values, n, negative, any_bit)
    else:
        values = power(w, values, n, negative, any_bit, f64 if x.dtype == f64 or (PRECISE and x.dtype == f32) else f32)

    for turn, place in enumerate(places):
        store(w, values[turn * VECTOR :][:VECTOR], out, place.offsets[2], walk.steps[2], place.present, OUT)
