"""Integer and bit operations, all of which wrap around on overflow.

numba computes in 64 bits, and where one branch gives a u64 and another a signed type, it makes the result an f64. That
is why the branches here are cast.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import int32 as i32
from numpy import uint32 as u32
from numpy import uint64 as u64

from workbench.core.dtypes import I32, U32, DType, bits_type
from workbench.emulator.arithmetic.floats import PREDICATE
from workbench.emulator.arithmetic.meaning import Meaning, meaning
from workbench.emulator.intrinsics import count_leading_zeros, count_ones, multiply_high, reverse_bits
from workbench.emulator.native import i64, inline


@inline
def clamp(value: Any, lowest: Any, highest: Any) -> Any:
    return min(max(i64(value), lowest), highest)


@inline
def _low_24(a: Any, signed: bool) -> Any:
    return i64(a) << 40 >> 40 if signed else i64(a) & 0xFFFFFF


@functools.cache
def arithmetic(operation: str, dtype: DType) -> Meaning:
    """Operations whose operands and result all have one type."""
    integer, signed = dtype.type, dtype.kind == "i"
    functions: dict[str, Callable[..., Any]] = {
        "mov": lambda a: a,
        "neg": lambda a: integer(0) - a,
        "abs": lambda a: integer(integer(0) - a) if a < 0 else a,
        "not": lambda a: ~a,
        "cnot": lambda a: a == 0,
        "brev": lambda a: reverse_bits(a),
        "and": lambda a, b: a & b,
        "or": lambda a, b: a | b,
        "xor": lambda a, b: a ^ b,
        "add": lambda a, b: a + b,
        "sub": lambda a, b: a - b,
        "add.sat": lambda a, b: clamp(a + b, -(2**31), 2**31 - 1),
        "sub.sat": lambda a, b: clamp(a - b, -(2**31), 2**31 - 1),
        "min": lambda a, b: min(a, b),
        "max": lambda a, b: max(a, b),
        "min.relu": lambda a, b: max(min(a, b), integer(0)),
        "max.relu": lambda a, b: max(max(a, b), integer(0)),
        "mul.lo": lambda a, b: a * b,
        "mul.hi": lambda a, b: multiply_high(a, b),
        "mul24.lo": lambda a, b: _low_24(a, signed) * _low_24(b, signed),
        "mul24.hi": lambda a, b: _low_24(a, signed) * _low_24(b, signed) >> 16,
        "mad.lo": lambda a, b, c: a * b + c,
        "sad": lambda a, b, c: u64(c) + u64(max(a, b)) - u64(min(a, b)),
    }
    return meaning(operation, functions[operation], dtype)


@functools.cache
def wide_product(dtype: DType, *, add: bool) -> Meaning:
    wide = np.dtype(f"{dtype.kind}{2 * dtype.itemsize}")
    if add:
        return meaning("mad.wide", lambda a, b, c: a * b + c, wide, dtype, dtype, wide)
    return meaning("mul.wide", lambda a, b: a * b, wide, dtype)


@functools.cache
def with_carry(dtype: DType) -> tuple[Meaning, Meaning]:
    """Two operations on unsigned (a, b, carry in): one gives the sum, and the other the carry out."""
    integer, operands = dtype.type, (dtype, dtype, PREDICATE)
    return (
        meaning("addc", lambda a, b, carry: a + b + carry, dtype, *operands),
        meaning("add.cc", lambda a, b, carry: (a > integer(~b)) | (carry & (a == integer(~b))), PREDICATE, *operands),
    )


@functools.cache
def selection(dtype: DType) -> Meaning:
    return meaning("selp", lambda a, b, chosen: a if chosen else b, dtype, dtype, dtype, PREDICATE)


@functools.cache
def resize(to: DType, source: DType, *, saturate: bool = False) -> Meaning:
    if not saturate:
        return meaning("cvt", lambda a: a, to, source)
    (a, b), (c, d) = ((np.iinfo(dtype).min, np.iinfo(dtype).max) for dtype in (to, source))
    lowest, highest = source.type(max(a, c)), source.type(min(b, d))
    return meaning("cvt.sat", lambda a: min(max(a, lowest), highest), to, source)


@functools.cache
def concatenation(part: DType, count: int) -> Meaning:
    """Packs two or four unsigned parts into one value, the first in the lowest bits."""
    bits, whole = 8 * part.itemsize, np.dtype(f"u{count * part.itemsize}")
    if count == 2:
        return meaning("pack", lambda a, b: a | u64(b) << bits, whole, part)
    return meaning("pack", lambda a, b, c, d: a | u64(b) << bits | u64(c) << 2 * bits | u64(d) << 3 * bits, whole, part)


@functools.cache
def extraction(part: DType, whole: DType, index: int) -> Meaning:
    bits = 8 * part.itemsize * index
    return meaning(f"unpack{index}", lambda a: a >> bits, part, whole)


@functools.cache
def spread(bits: int) -> Meaning:
    """Gives a byte to each of the first four fields of this many bits."""
    low, gap = (1 << bits) - 1, 8 - bits
    return meaning(
        f"spread{bits}",
        lambda a: a & low | a << gap & low << 8 | a << 2 * gap & low << 16 | a << 3 * gap & low << 24,
        U32,
    )


JOIN_NIBBLES = meaning("nibbles", lambda a: a & 15 | a >> 4 & 0xF0, np.dtype(np.uint8), np.dtype(np.uint16))


@functools.cache
def division(operation: str, dtype: DType) -> Meaning:
    """`div` truncates toward zero, and `rem` has the dividend's sign. With a divisor of zero, both give all ones."""
    integer, unsigned = dtype.type, bits_type(dtype).type

    @inline
    def magnitude(a: Any) -> Any:
        return unsigned(unsigned(0) - unsigned(a)) if a < 0 else unsigned(a)

    @inline
    def signed(a: Any, negative: bool) -> Any:
        return integer(unsigned(0) - a) if negative else integer(a)

    @inline
    def quotient(a: Any, b: Any) -> Any:
        return unsigned(a // b)

    @inline
    def quotient_in_f64(a: Any, b: Any) -> Any:
        """Divides in f64, which is exact for 32 bits and, unlike an integer division, vectorises."""
        return unsigned(i64(np.float64(a) / np.float64(b)))

    divide = quotient if dtype.itemsize == 8 else quotient_in_f64

    @inline
    def cut(a: Any, b: Any) -> Any:
        return signed(divide(magnitude(a), max(magnitude(b), unsigned(1))), (a < 0) != (b < 0))

    functions: dict[str, Callable[[Any, Any], Any]] = {
        "div": lambda a, b: cut(a, b) if b else integer(-1),
        "rem": lambda a, b: integer(a - cut(a, b) * b) if b else integer(-1),
    }
    return meaning(operation, functions[operation], dtype)


@functools.cache
def shift(operation: str, dtype: DType) -> Meaning:
    """`shl` or `shr`. The count is unsigned, and a count of the type's width or more shifts every bit out."""
    integer, width = dtype.type, 8 * dtype.itemsize
    functions: dict[str, Callable[[Any, Any], Any]] = {
        "shl": lambda a, count: integer(a << integer(count & width - 1)) if count < width else integer(0),
        "shr": lambda a, count: (
            integer(a >> integer(count & width - 1)) if count < width else integer(-1 if a < 0 else 0)
        ),
    }
    return meaning(operation, functions[operation], dtype, dtype, U32)


@functools.cache
def funnel_shift(*, left: bool, wrap: bool) -> Meaning:
    def shifted(low: Any, high: Any, count: Any) -> Any:
        both, by = u64(high) << 32 | u64(low), i64(count) & 31 if wrap else min(i64(count), 32)
        return both << by >> 32 if left else both >> by

    return meaning(f"shf.{left}.{wrap}", shifted, U32)


@functools.cache
def bit_count(operation: str, dtype: DType) -> Meaning:
    """`popc`, `clz` or `bfind`. The last gives the position of the highest bit that differs from the sign, or -1."""
    integer, top = dtype.type, 8 * dtype.itemsize - 1

    @inline
    def leading(a: Any) -> Any:
        return i64(count_leading_zeros(integer(~a) if a < 0 else a))

    functions: dict[str, Callable[[Any], Any]] = {
        "popc": lambda a: i32(count_ones(a)),
        "clz": lambda a: i32(count_leading_zeros(a)),
        "bfind": lambda a: top - leading(a),
        "bfind.shiftamt": lambda a: -1 if leading(a) > top else leading(a),
    }
    return meaning(operation, functions[operation], I32, dtype)


@inline
def _ones(count: Any) -> Any:
    return -1 if count >= 64 else (1 << count) - 1


@functools.cache
def bit_field(operation: str, dtype: DType) -> Meaning:
    width, signed = 8 * dtype.itemsize, dtype.kind == "i"
    read = 255 if width == 32 else 2**32 - 1  # PTX says 255 for both, but the assembler's 64-bit code does not mask

    def extract(a: Any, position: Any, length: Any) -> Any:
        start, count = i64(position) & read, i64(length) & read
        kept = _ones(max(min(count, width - start), 0))
        negative = signed and count > 0 and i64(a) >> min(start + count - 1, width - 1) & 1 != 0
        return i64(a) >> min(start, 63) & kept | (~kept if negative else 0)

    def insert(field: Any, into: Any, position: Any, length: Any) -> Any:
        start, count = i64(position) & read, i64(length) & read
        chosen = _ones(start + count) & ~_ones(start)
        return i64(into) & ~chosen | i64(field) << min(start, 63) & chosen

    if operation == "bfe":
        return meaning("bfe", extract, dtype, dtype, U32, U32)
    return meaning("bfi", insert, dtype, dtype, dtype, U32, U32)


@functools.cache
def bit_mask(*, wrap: bool) -> Meaning:
    def mask(position: Any, length: Any) -> Any:
        start, count = (i64(position) & 31, i64(length) & 31) if wrap else (i64(position), i64(length))
        return _ones(start + count) & ~_ones(start)

    return meaning(f"bmsk.{wrap}", mask, U32)


@functools.cache
def extension(dtype: DType, *, wrap: bool) -> Meaning:
    """`szext`, which keeps the low `count` bits, and extends them by their sign or by zeros."""
    signed = dtype.kind == "i"

    def extend(a: Any, count: Any) -> Any:
        kept = i64(count) & 31 if wrap else min(i64(count), 32)
        negative = signed and kept > 0 and i64(a) >> max(kept - 1, 0) & 1 != 0
        return i64(a) & _ones(kept) | (~_ones(kept) if negative else 0)

    return meaning(f"szext.{wrap}", extend, dtype, dtype, U32)


def _nth_set_bit(mask: Any, base: Any, offset: Any) -> Any:
    if offset == -(2**31):
        return 0
    if offset == 0:
        return i64(base) if base < 32 and mask >> (base & 31) & 1 else -1
    position, left = i64(base), abs(i64(offset))
    while 0 <= position < 32:
        left -= i64(mask >> position & 1)
        if left == 0:
            return position
        position += 1 if offset > 0 else -1
    return -1


NTH_SET_BIT = meaning("fns", _nth_set_bit, U32, U32, U32, I32)


def _look_up(a: Any, b: Any, c: Any, table: Any) -> Any:
    result = u32(0)
    for entry in range(8):
        chosen = (a if entry & 4 else ~a) & (b if entry & 2 else ~b) & (c if entry & 1 else ~c)
        result = u32(result | chosen) if table >> entry & 1 else result
    return result


LOOK_UP = meaning("lop3", _look_up, U32)

# For each value of c's low two bits, the selector that a mode of prmt stands for.
PERMUTATION_MODES = {
    "f4e": 0x6543_5432_4321_3210,
    "b4e": 0x0123_7012_6701_5670,
    "rc8": 0x3333_2222_1111_0000,
    "ecl": 0x3333_3222_3211_3210,
    "ecr": 0x3210_2210_1110_0000,
    "rc16": 0x3232_1010_3232_1010,
}


@functools.cache
def permutation(mode: str | None) -> Meaning:
    selectors = PERMUTATION_MODES[mode] if mode else 0

    def permute(a: Any, b: Any, c: Any) -> Any:
        both, selector, result = i64(b) << 32 | i64(a), selectors >> 16 * (i64(c) & 3) if selectors else i64(c), 0
        for byte in range(4):
            choice = selector >> 4 * byte
            value = both >> 8 * (choice & 7) & 255
            result |= (255 * (value >> 7) if choice & 8 else value) << 8 * byte
        return result

    return meaning(f"prmt.{mode}", permute, U32)


@inline
def _part(word: Any, index: Any, bits: Any, signed: bool) -> Any:
    value = i64(word) >> index * bits & (1 << bits) - 1
    return value - (value >> bits - 1 << bits) if signed else value


@functools.cache
def packed_dot(count: int, first: int, *, a_signed: bool, b_signed: bool) -> Meaning:
    """`dp2a` and `dp4a`: c plus the dot product of a's `count` parts with b's bytes, starting at byte `first`."""

    def dot(a: Any, b: Any, c: Any) -> Any:
        total = i64(c)
        for i in range(count):
            total += _part(a, i, 32 // count, a_signed) * _part(b, first + i, 8, b_signed)
        return total

    return meaning(f"dp{count}a.{first}.{a_signed}.{b_signed}", dot, U32)


@functools.cache
def packed_pair(bits: int, *, signed: bool) -> Meaning:
    """`cvt.pack`, which saturates a and b to `bits` each, and shifts them into c from below."""
    lowest = -(1 << bits - 1) if signed else 0
    highest, ones = lowest + (1 << bits) - 1, (1 << bits) - 1
    return meaning(
        f"cvt.pack.{bits}.{signed}",
        lambda a, b, c: (i64(c) << bits | clamp(a, lowest, highest) & ones) << bits | clamp(b, lowest, highest) & ones,
        I32,
    )


VIDEO_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "vadd": inline(lambda a, b: a + b),
    "vsub": inline(lambda a, b: a - b),
    "vavrg": inline(lambda a, b: a + b + (a + b >= 0) >> 1),
    "vabsdiff": inline(lambda a, b: abs(a - b)),
    "vmin": inline(lambda a, b: min(a, b)),
    "vmax": inline(lambda a, b: max(a, b)),
}


@functools.cache
def video(name: str, function: Callable[[Any, Any], Any], count: int, signs: tuple[bool, ...], mode: str) -> Meaning:
    """A SIMD video instruction, which applies `function` to each of a word's `count` parts.

    `signs` says whether d, a and b are signed. `mode` is "add", "sat" or "wrap".
    """
    bits, (d_signed, a_signed, b_signed), summed, saturated = 32 // count, signs, mode == "add", mode == "sat"
    lowest, ones = -(1 << bits - 1) if d_signed else 0, (1 << bits) - 1

    def combine(a: Any, b: Any, c: Any) -> Any:
        result = i64(c) if summed else 0
        for i in range(count):
            part = i64(function(_part(a, i, bits, a_signed), _part(b, i, bits, b_signed)))
            part = clamp(part, lowest, lowest + ones) if saturated else part
            result += part if summed else (part & ones) << i * bits
        return result

    return meaning(f"{name}{count}.{''.join('us'[sign] for sign in signs)}.{mode}", combine, U32)
