"""Reference results, by exact arithmetic and rigorous error bounds. Nothing here uses the emulator."""

import decimal
import math
from decimal import Decimal
from fractions import Fraction

import ml_dtypes
import numpy as np

from workbench.core.dtypes import F32, DType, NDArray

_EXACT_ENOUGH = decimal.Context(prec=60, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN, traps=[])


def ulp_exponent(magnitude: float | Fraction, dtype: DType) -> int:
    """log2 of the spacing of `dtype` at `magnitude`."""
    info = ml_dtypes.finfo(dtype)
    exponent = math.frexp(magnitude)[1] - 1 if magnitude else info.minexp
    exponent -= magnitude < Fraction(2) ** exponent  # in case frexp's conversion to a float rounded up
    return int(min(max(exponent, info.minexp), info.maxexp - 1) - info.nmant)


def round_exactly(value: Fraction, dtype: DType) -> Fraction:
    """Rounds to the nearest value of `dtype`, ties to even. Raises OverflowError where that would be infinite."""
    ulp = Fraction(2) ** ulp_exponent(abs(value), dtype)
    rounded = round(value / ulp) * ulp
    if abs(rounded) > float(ml_dtypes.finfo(dtype).max):
        raise OverflowError
    return rounded


def ordered_dot(x: NDArray, w: NDArray, width: int) -> Fraction | None:
    """The ordered GEMV's definition, in rationals; None if an infinity or a NaN comes up."""
    try:
        products = [Fraction(float(a)) * Fraction(float(b)) for a, b in zip(x, w, strict=True)]
        total = Fraction(0)
        for first in range(width):
            chain = Fraction(0)
            for product in products[first::width]:
                chain = round_exactly(chain + product, F32)
            total = round_exactly(total + chain, F32)
        return round_exactly(total, x.dtype)
    except (OverflowError, ValueError):
        return None


def outside_bound(
    result: NDArray,
    a: NDArray,
    b: NDArray,
    roundings: int,
    *,
    bias: NDArray | float = 0.0,
    accumulator: DType = F32,
    least: float | tuple[NDArray, NDArray] = 0,
) -> NDArray:
    """True for each element of `result` that is further from `a @ b + bias` than rounding can explain.

    The bound allows `roundings` successive roundings in the accumulator's type, and a last one to the result's. A
    nonzero operand counts as at least `least` in magnitude, because a tensor core does not normalise subnormals.
    A pair gives that least magnitude for each element of `a` and of `b`.
    """
    info, sums, k = ml_dtypes.finfo(result.dtype), np.finfo(accumulator), a.shape[-1]
    with np.errstate(all="ignore"):
        got, left, right, start = (np.asarray(array, np.float64) for array in (result, a, b, bias))
        finite_left, finite_right, finite_start = (np.where(np.isfinite(x), x, 0) for x in (left, right, start))
        floors = least if isinstance(least, tuple) else (np.asarray(least),) * 2
        sizes = [np.maximum(abs(side), floors[i]) * (side != 0) for i, side in enumerate((finite_left, finite_right))]
        exact, magnitude = finite_left @ finite_right + finite_start, sizes[0] @ sizes[1] + abs(finite_start)
        # The second term is the error of `exact`.
        growth = math.expm1(roundings * float(sums.eps) / 2 + (k + 1) * 2.0**-52)
        summed = growth * magnitude + (roundings + k) * float(sums.smallest_subnormal)
        bound = summed + (abs(exact) + summed) * float(info.eps) / 2 + float(info.smallest_subnormal) / 2
        may_overflow = magnitude + summed > float(sums.max)
        rounds_to_infinity = np.isinf(got) & (exact * np.sign(got) + summed > float(info.max))
        fine = (abs(got - exact) <= bound) | rounds_to_infinity | (may_overflow & ~np.isfinite(got + exact))
        special = _special_products(left, right) + (start - finite_start)
        agrees = (got == special) | (np.isnan(got) & (np.isnan(special) | may_overflow))
        return np.asarray(~np.where(np.isfinite(special), fine, agrees))


def split_roundings(algorithm: str, k: int) -> int:
    """How many roundings bound the error of "split_bf16" or "split_f16", unless an output falls back to fma.

    An instruction cuts its d products and the sum so far by half a rounding each, and truncates by two. That is under
    3/4 for each k of a stretch, and 2 more for a last, short instruction. Each promotion rounds once, and so does the
    bias. The small pieces' sums and the products that are left out take 2 more in bf16. In f16, what the pieces lose
    of each operand and the product that is left out take 4 each.
    """
    return math.ceil(0.75 * min(k, 64)) + math.ceil(k / 64) + {"split_bf16": 5, "split_f16": 16}[algorithm]


def split_f16_least(a: NDArray, b: NDArray) -> tuple[NDArray, NDArray]:
    """`least` for "split_f16": 2**-17 of the largest element in the same 64 steps of a row or column, or 2**-120."""

    def along_rows(rows: NDArray) -> NDArray:
        sizes, k = np.where(np.isfinite(rows), abs(rows), 0).astype(np.float64), rows.shape[-1]
        largest = np.maximum.reduceat(sizes, np.arange(0, k, 64), axis=-1).repeat(64, axis=-1)[..., :k]
        return np.asarray(np.maximum(largest * 2.0**-17, 2.0**-120))

    return along_rows(a), along_rows(b.mT).mT if b.ndim > 1 else along_rows(b)


def fp8_roundings(stretch: int) -> int:
    """How many roundings in f32 bound the error of a stretch of k that Hopper's tensor cores sum from fp8.

    An instruction keeps 13 bits of fraction. It cuts its 32 products and the sum so far to those, and then its result.
    """
    return (stretch + 2 * math.ceil(stretch / 32)) * 2**11


def nibbles(pairs: NDArray, axis: int, extent: int) -> NDArray:
    """The first `extent` signed 4-bit integers along an axis of bytes, in f64. A byte's low half comes first."""
    places = np.arange(extent)
    halves = np.moveaxis(pairs, axis, -1).astype(int)[..., places // 2] // 16 ** (places % 2) % 16
    return np.asarray(np.moveaxis(np.where(halves < 8, halves, halves - 16), -1, axis), float)


def as_tf32(values: NDArray) -> NDArray:
    """f32 values, rounded to nearest even at 10 bits of fraction."""
    with np.errstate(all="ignore"):
        wide = values.astype(np.float64)
        spacing = np.ldexp(1.0, np.maximum(np.frexp(wide)[1] - 1, -126) - 10)
        return np.asarray(np.rint(wide / spacing) * spacing, F32)


def _special_products(left: NDArray, right: NDArray) -> NDArray:
    """The infinity or NaN that special operands force on each output, or else some finite number.

    This avoids BLAS, which may skip zeros and so miss 0 * inf.
    """
    left, right = (np.where(np.isfinite(side), np.sign(side), side) for side in (left, right))
    rows, columns = "m" * (left.ndim > 1), "n" * (right.ndim > 1)
    return np.asarray(np.einsum(f"...{rows}k,...k{columns}->...{rows}{columns}", left, right))


def power_error(result: float, x: float, exponent: int, dtype: DType) -> float:
    """The distance from `x ** exponent` in ULPs of `dtype`; infinite for a wrong sign, NaN, zero or infinity."""
    if exponent == 0 or math.isnan(x):
        return 0 if (result == 1 if exponent == 0 else math.isnan(result)) else math.inf
    if math.isnan(result) or math.copysign(1, result) != (math.copysign(1, x) if exponent % 2 else 1):
        return math.inf
    if x == 0 or math.isinf(x):
        return 0 if abs(result) == (0 if (x == 0) == (exponent > 0) else math.inf) else math.inf
    with decimal.localcontext(_EXACT_ENOUGH):
        beyond = Decimal(2) ** int(ml_dtypes.finfo(dtype).maxexp)  # where infinity stands
        exact, got = (min(value, beyond) for value in (Decimal(abs(x)) ** exponent, Decimal(abs(result))))
        return float(abs(got - exact) / Decimal(2) ** ulp_exponent(min(float(exact), np.finfo(float).max), dtype))
