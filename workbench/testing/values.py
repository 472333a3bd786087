"""Seeded test data. It is made from integers alone, so a seed gives the same bits on every machine."""

import math
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

import ml_dtypes
import numpy as np

from workbench.core.dtypes import BOOL, DType, NDArray, bits_type
from workbench.core.layouts import Layout, Shape

FloatStyle = Literal["ordinary", "wide", "special", "tiny", "bits"]
FLOAT_STYLES: tuple[FloatStyle, ...] = get_args(FloatStyle)
ExponentStyle = Literal["small", "medium", "extreme"]
EXPONENT_STYLES: tuple[ExponentStyle, ...] = get_args(ExponentStyle)
Style = Literal["counting", "ordinary", "cancelling", "wide", "tiny", "bits"]
STYLES: tuple[Style, ...] = get_args(Style)

Random = np.random.RandomState  # unlike Generator, its streams never change


def random_bits(random: Random, shape: Shape, dtype: DType) -> NDArray:
    unsigned = bits_type(dtype)
    return np.asarray(random.randint(0, 2 ** (8 * dtype.itemsize), shape, unsigned)).view(dtype)


def random_floats(random: Random, shape: Shape, dtype: DType, style: FloatStyle, special_odds: int = 4) -> NDArray:
    """Draws an array of floats in the given style.

    "tiny" values have products near the smallest subnormal. In the style "special", one value in `special_odds` is a
    zero, an infinity, a NaN or the like.
    """
    info = ml_dtypes.finfo(dtype)
    bits = random_bits(random, shape, bits_type(dtype))
    if style == "bits":
        return bits.view(dtype)
    bias, fraction = 1 - int(info.minexp), int(info.nmant)
    half_way_down = max(bias - max(bias + fraction, 149) // 2, 3)
    centre, reach = {"wide": (bias, bias // 2), "tiny": (half_way_down, 3)}.get(style, (bias, 3))
    exponent = np.asarray(random.randint(centre - reach, centre + reach + 1, shape, np.int64)).astype(bits.dtype)
    sign_and_fraction = bits.dtype.type(2 ** (8 * dtype.itemsize - 1) + 2**fraction - 1)
    values = np.asarray(bits & sign_and_fraction | exponent << bits.dtype.type(fraction)).view(dtype)
    if style == "special":
        specials = special_values(dtype)
        chosen = specials[random.randint(0, len(specials), shape, np.int64)]
        values = np.where(random.randint(0, special_odds, shape, np.int64) == 0, chosen, values)
    return values


def special_values(dtype: DType) -> NDArray:
    if dtype.kind in "iub":
        low, high = Bounds.of(dtype)
        return np.array([0, 1, max(low, -1), high, low, high - 1, low + 1], dtype)
    info = ml_dtypes.finfo(dtype)
    specials = np.array([0, np.inf, np.nan, 1, info.max, info.smallest_normal, info.smallest_subnormal], dtype)
    return np.concatenate([specials, negated(specials)])


def random_values(random: Random, shape: Shape, dtype: DType, style: Style) -> NDArray:
    """Finite values of any type. In the style "cancelling", floats sum to zero along the last axis."""
    if style == "counting":
        exact = 2**62 if dtype.kind in "iub" else 2 ** int(ml_dtypes.finfo(dtype).nmant + 1) - 1
        return np.asarray(np.arange(math.prod(shape)) % exact + 1, np.int64).astype(dtype).reshape(shape)
    if dtype == BOOL:
        return np.asarray(random.randint(0, 2, shape, BOOL))
    if dtype.kind in "iu" and style == "bits":
        return random_bits(random, shape, dtype)
    if dtype.kind in "iu":
        return random_exponents(random, shape, dtype, "extreme" if style == "wide" else "small")
    array = random_floats(random, shape, dtype, "ordinary" if style == "cancelling" else style)
    if style == "cancelling" and shape and shape[-1] > 1:
        make_cancelling(random, weights := np.ones(shape[-1], bool), array)
        array[..., ~weights] = 0
    with np.errstate(invalid="ignore"):
        array[~np.isfinite(array)] = 1
    return array


class Bounds(NamedTuple):
    """A range of finite values of one type, with its ends as Python numbers."""

    low: Any
    high: Any

    @staticmethod
    def of(dtype: DType, low: float | None = None, high: float | None = None) -> "Bounds":
        if dtype.kind in "iub":
            first, last = (0, 1) if dtype == BOOL else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        else:
            first, last = -(largest := float(ml_dtypes.finfo(dtype).max)), largest  # type: ignore[assignment]
        ends = [first if low is None else max(low, first), last if high is None else min(high, last)]
        if ends[0] <= ends[1]:
            ends = [math.ceil(ends[0]), math.floor(ends[1])] if dtype.kind in "iub" else np.array(ends, dtype).tolist()
        if not ends[0] <= ends[1]:
            raise ValueError(
                f"no {dtype} lies between min_value={low} and max_value={high}. Its range is {first} to {last}."
            )
        return Bounds(*ends)

    def holds(self, values: NDArray) -> NDArray:
        low, high = np.array(self, values.dtype)
        with np.errstate(invalid="ignore"):
            return np.asarray((values >= low) & (values <= high))

    def edges(self, specials: NDArray) -> NDArray:
        """The special values that lie within the bounds, followed by the bounds themselves."""
        return np.concatenate([specials[self.holds(specials)], np.array(self, specials.dtype)])

    def confine(self, random: Random, values: NDArray) -> NDArray:
        """Moves values into the bounds.

        Integers are drawn again. Floats are reflected at the bound nearer to zero, and wrap around.
        """
        values, outside = values.copy(), ~self.holds(values)
        if values.dtype.kind in "iub":
            values[outside] = random.randint(self.low, self.high + 1, outside.sum(), values.dtype)
        else:
            near, far = sorted(self, key=abs)
            with np.errstate(all="ignore"):
                moved = near + np.copysign(np.fmod(values[outside].astype(float) - near, far - near), far - near)
            values[outside] = np.clip(np.nan_to_num(moved), *self)
        return values


def negated(values: NDArray) -> NDArray:
    unsigned = bits_type(values.dtype)
    return np.asarray(values.view(unsigned) ^ unsigned.type(2 ** (8 * values.itemsize - 1))).view(values.dtype)


def make_cancelling(random: Random, x: NDArray, w: NDArray) -> None:
    """Changes x and w so that along the last axis, the second half's products cancel the first's, in another order.

    The computed sum is then pure rounding error, which reveals the order of summation. On Gaussian data, nearly every
    order gives the same bf16.
    """
    half = x.shape[-1] // 2
    order = random.permutation(half)
    x[..., half : 2 * half] = x[..., order]
    w[..., half : 2 * half] = negated(w[..., order])
    x[..., 2 * half :] = 0


def random_exponents(random: Random, shape: Shape, dtype: DType, style: ExponentStyle | Literal["least"]) -> NDArray:
    info = np.iinfo(dtype)
    if style == "extreme":
        edges = np.array([info.min, info.min + 1, info.max, info.max - 1, info.max // 2 + 1, 0, 1], dtype)
        anywhere = random_bits(random, shape, dtype) >> random.randint(0, info.bits, shape, dtype)
        return np.where(random.randint(0, 2, shape, np.int64), anywhere, edges[random.randint(0, 7, shape, np.int64)])
    reach = {"least": 2, "small": 16, "medium": 1000}[style]
    return np.asarray(random.randint(max(-reach, info.min), min(reach, info.max) + 1, shape, dtype))


def hardest_powers(random: Random, shape: Shape, dtype: DType, exponent_type: DType) -> tuple[NDArray, NDArray]:
    """Bases close to ±1, with exponents that take them anywhere in the type's range, and often to its ends."""
    info, limits = ml_dtypes.finfo(dtype), np.iinfo(exponent_type)
    fraction, one = int(info.nmant), int(np.ones((), dtype).view(bits_type(dtype)))
    top, bottom = int(info.maxexp), int(info.minexp) - fraction
    bases, exponents = [], []
    for _ in range(int(np.prod(shape))):
        size, sign, side, place, spread = map(int, random.randint(0, 2**62, 5, np.int64))
        steps = (1 + size % 2 ** (size % fraction)) * (1 if side % 2 else -1)
        bases.append(one + steps + (sign % 2 << 8 * dtype.itemsize - 1))
        ends = (top - spread % 3, bottom + spread % (fraction + 3), bottom + spread % (top - bottom))
        log2_of_result = ends[place % 3]  # and log2(1 + d) is about d / ln 2
        ulp_bits = fraction if steps > 0 else fraction + 1
        exponents.append(min(max((log2_of_result * 709 << ulp_bits) // (1024 * steps), limits.min), limits.max))
    x = np.array(bases, bits_type(dtype)).view(dtype)
    return x.reshape(shape), np.array(exponents, exponent_type).reshape(shape)


@dataclass(frozen=True)
class View:
    """A way to lay values out in memory. The default is dense and row-major."""

    order: tuple[int, ...] = ()  # the axes from slowest to fastest
    steps: tuple[int, ...] = ()  # for each axis: 2 leaves gaps, -1 reverses, and 0 repeats the first slice
    padding: int = 0  # elements after each run of the fastest axis
    offset: int = 0  # elements before it all

    def of(self, values: NDArray) -> NDArray:
        """Lays `values` out in a new buffer. The gaps have all bits set, which for floats is a NaN."""
        steps = self.steps or (1,) * values.ndim
        strides, size = [0] * values.ndim, 1
        for position, axis in enumerate(reversed(self.order or range(values.ndim))):
            strides[axis] = size * steps[axis]
            size = size * max(values.shape[axis] * abs(steps[axis]), 1) + (self.padding if position == 0 else 0)
        layout = Layout(values.shape, tuple(strides), values.dtype)
        first = (self.offset - layout.span.start) * values.itemsize  # a reversed axis starts at its far end
        buffer = np.full((self.offset + size) * values.itemsize, 0xFF, np.uint8)
        view = np.ndarray(values.shape, values.dtype, buffer, first, [s * values.itemsize for s in strides])
        distinct = (*(slice(None if step else 1) for step in steps), ...)
        view[distinct] = values[distinct]
        return view
