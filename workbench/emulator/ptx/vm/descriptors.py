"""Reads the matrices that descriptors place in shared memory, for `wgmma` and `tcgen05`.

A *line* is a row of A or a column of B, and has 32 bytes. A matrix is read in *pieces* of 16 bytes. Sixteen elements of
4 or 6 bits fill the start of a piece.
"""

from typing import Any

from numpy import uint8 as u8

from workbench.emulator.intrinsics import at
from workbench.emulator.native import fields, i64, inline, outlined
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.vm.memory import host_address, window

# `rank` is the block that holds it, and `size` the bytes of an element, or 1 if that has fewer than 8 `bits`.
DESCRIBED = fields("descriptor", "rank", "k_major", "size", "bits")


@inline
def describe(matrix: Any, descriptor: int, rank: int, k_major: int, size: int, bits: int) -> None:
    matrix.descriptor, matrix.rank, matrix.k_major, matrix.size, matrix.bits = descriptor, rank, k_major, size, bits


@inline
def piece_place(matrix: Any, first: int, piece: int, size: int) -> Any:
    """Returns a piece's shared address, its first line counted from `first`, and its first k."""
    descriptor = matrix.descriptor
    start, leading = (descriptor & 0x3FFF) << 4, (descriptor >> 16 & 0x3FFF) << 4
    stride, mode, base_offset = (descriptor >> 32 & 0x3FFF) << 4, descriptor >> 61 & 7, descriptor >> 49 & 7
    wide = mode & 1  # The swizzle moves 32 bytes as one, and repeats after four lines.
    span_bits = 8 - (mode + wide >> 1) if mode else 4  # log2 of the bytes in a row of the swizzle's pattern
    span = 1 << span_bits
    if matrix.k_major:
        line, k = piece >> 1, (piece & 1) * (16 >> (size >> 1))
        offset = (first + line >> 3) * stride + (line & 7) * span + (piece & 1) * (16 if mode else leading)
    else:
        line, k = piece >> 5 - (size >> 1) << 4 - (size >> 1), piece & (32 >> (size >> 1)) - 1
        along, across = (leading, stride) if mode else (stride, leading)
        byte = size * (first + line)
        offset = (byte >> span_bits) * along + (byte & span - 1) + (k & 7 >> wide) * span + (k >> 3 - wide) * across
    address = start + offset
    twist = ((address >> 7) - base_offset & (span >> 4 + wide) - 1) << 4 + wide
    return matrix.rank << s.RANK_SHIFT | address ^ twist, line, k


@outlined
def widened(piece: int, index: int, bits: int) -> int:
    """One of a piece's 16 elements as a byte. Four bits go in the middle of it, and six at the bottom."""
    first, last = index * bits >> 3, index * bits + bits - 1 >> 3
    value = (i64(at(piece, u8)[first]) | i64(at(piece, u8)[last]) << 8) >> (index * bits & 7) & (1 << bits) - 1
    return int(value << 2 if bits == 4 else value)


@inline
def fetch(warp: Any, to: Any, matrix: Any, first: int, count: int, steps: Any, element_type: Any, size: int) -> bool:
    """Copies `count` lines, from `first` on. Returns False on a fault.

    `steps` holds the distances in `to` between neighbouring lines and between neighbouring values of k.
    """
    lowest = highest = to_host = 0
    step = steps[1 if matrix.k_major else 0]
    for piece in range(2 * count):
        address, line, k = piece_place(matrix, first, piece, size)
        if not lowest <= address <= highest - 16:
            if not host_address(warp, 0, address, 16, 16, s.IN_CLUSTER, False):
                return False
            lowest, highest, to_host, _, _ = window(warp, address, s.IN_CLUSTER, False)
        elements, at_first = at(address + to_host, element_type), line * steps[0] + k * steps[1]
        for i in range(16 // size):
            to[at_first + i * step] = elements[i]
        for i in range(16 if size == 1 and matrix.bits < 8 else 0):
            to[at_first + i * step] = widened(address + to_host, i, matrix.bits)
    return True
