"""Moving fragments, and feeding the tensor cores. Tables in the rows say where each matrix element lies."""

from typing import Any

import numpy as np
from numpy import int32 as i32
from numpy import uint8 as u8
from numpy import uint16 as u16
from numpy import uint32 as u32

from workbench.core.dtypes import DType
from workbench.emulator.arithmetic.tensor import A_SIZE, B_SIZE, C_SIZE, ROWS
from workbench.emulator.intrinsics import address_of, at, call, record, scratch
from workbench.emulator.native import i64, inline
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.vm.handlers import Body, handler
from workbench.emulator.ptx.vm.memory import host_address, window
from workbench.emulator.ptx.vm.state import OK, note_progress, operands, warp_of


@handler
def move_matrices(store: bool) -> Body:
    """ldmatrix and stmatrix. Operands: the number of rows, then for each 16-bit element its place in the registers."""

    def move(warp: int, row: int, registers: int, mask: int) -> int:
        slots, located = operands(row), at(registers + s.LOCATED, i64)
        for line in range(slots[0]):
            elements = at(located[line], u16)
            for column in range(8):
                value = at(registers + slots[1 + 8 * line + column], u16)
                if store:
                    elements[column] = value[0]
                else:
                    value[0] = elements[column]
        if store:
            note_progress(record(warp, s.WARP))
        return OK

    return move


@handler
def permute_halves() -> Body:
    """movmatrix. Operands: the result, then for each of its 64 halves the place that it comes from."""

    def move(warp: int, row: int, registers: int, mask: int) -> int:
        slots, halves = operands(row), scratch(64, u16)
        for i in range(64):
            halves[i] = at(registers + slots[1 + i], u16)[0]
        for i in range(64):
            at(registers + slots[0], u16)[i] = halves[i]
        return OK

    return move


@inline
def fragment_place(slots: Any, registers: int, value: int, size: int) -> Any:
    stride = i64(at(registers + slots[2], i32)[0])
    return at(registers + slots[0], i64)[0] + slots[1] + (slots[7 + 3 * value] * stride + slots[8 + 3 * value]) * size


@handler
def move_fragment(element: DType, store: bool) -> Body:
    """wmma.load and wmma.store.

    Operands: the address, a displacement, the stride, the space, the alignment, the number of values, and for each
    its place in the registers, its line and its position in the line.
    """
    element_type, size = element.type, element.itemsize

    def move(address: int, row: int, registers: int, mask: int) -> int:
        warp, slots = record(address, s.WARP), operands(row)
        base, stride = at(registers + slots[0], i64)[0] + slots[1], i64(at(registers + slots[2], i32)[0]) * size
        for line in range(2):  # the matrix and its lines must be aligned
            if not host_address(warp, 0, base + line * stride, size, slots[4], slots[3], store):
                return s.FAULT
        for i in range(slots[5]):
            place = fragment_place(slots, registers, i, size)
            host = host_address(warp, i * 32 // slots[5], place, size, size, slots[3], store)
            if not host:
                return s.FAULT
            value = at(registers + slots[6 + 3 * i], element_type)
            if store:
                at(host, element_type)[0] = value[0]
            else:
                value[0] = at(host, element_type)[0]
        note_progress(warp)
        return OK

    return move


@inline
def _gather(matrix: Any, registers: int, table: Any, count: int, element_type: Any) -> None:
    for i in range(count):
        matrix[i] = at(registers + table[i], element_type)[0]


@inline
def _scatter(matrix: Any, registers: int, table: Any, count: int, element_type: Any) -> None:
    for i in range(count):
        at(registers + table[i], element_type)[0] = matrix[i]


@handler
def multiply(operand: DType, accumulator: DType) -> Body:
    """mma and wmma.mma. Operands: the tensor core's address in two, depth, columns, and tables for A, B, C, D."""
    operand_type, accumulator_type = operand.type, accumulator.type
    held = np.uint64 if accumulator.itemsize == 8 else u32

    def step(warp: int, row: int, registers: int, mask: int) -> int:
        slots, a, b, c = operands(row), scratch(A_SIZE, held), scratch(A_SIZE, held), scratch(A_SIZE, held)
        depth, columns, table = i64(slots[2]), i64(slots[3]), address_of(slots) + 16
        _gather(a, registers, at(table, i32), depth * ROWS, operand_type)
        table += 4 * depth * ROWS
        _gather(b, registers, at(table, i32), depth * columns, operand_type)
        table += 4 * depth * columns
        _gather(c, registers, at(table, i32), columns * ROWS, accumulator_type)
        call(i64(slots[1]) << 32 | i64(u32(slots[0])), (address_of(a), address_of(b), address_of(c), columns))
        _scatter(c, registers, at(table + 4 * columns * ROWS, i32), columns * ROWS, accumulator_type)
        return OK

    return step


@inline
def piece_place(warp: Any, descriptor: int, first: int, piece: int, k_major: bool, size: int) -> Any:
    """The address of one of a described matrix's pieces of 16 bytes, its first line after `first`, and its first k."""
    start, leading = (descriptor & 0x3FFF) << 4, (descriptor >> 16 & 0x3FFF) << 4
    stride, mode, base_offset = (descriptor >> 32 & 0x3FFF) << 4, descriptor >> 62 & 3, descriptor >> 49 & 7
    span_bits = 8 - mode if mode else 4  # log2 of the bytes in a row of the swizzle's pattern
    span = 1 << span_bits
    if k_major:
        line, k = piece >> 1, (piece & 1) * (16 // size)
        offset = (first + line >> 3) * stride + (line & 7) * span + (piece & 1) * (16 if mode else leading)
    else:
        line, k = piece >> 4 << 3, piece & 15
        along, across = (leading, stride) if mode else (stride, leading)
        byte = 2 * (first + line)
        offset = (byte >> span_bits) * along + (byte & span - 1) + (k & 7) * span + (k >> 3) * across
    address = start + offset
    return warp.rank << s.RANK_SHIFT | address ^ ((address >> 7) - base_offset & (span >> 4) - 1) << 4, line, k


@inline
def _fetch_described(
    warp: Any,
    matrix: Any,
    descriptor: int,
    first: int,
    count: int,
    steps: Any,
    k_major: bool,
    element_type: Any,
    size: int,
) -> bool:
    """Lines `first` to `first + count` of a matrix in shared memory. `steps`: of a line and of k in `matrix`."""
    lowest = highest = to_host = 0
    for piece in range(2 * count):
        address, line, k = piece_place(warp, descriptor, first, piece, k_major, size)
        if not lowest <= address <= highest - 16:
            if not host_address(warp, 0, address, 16, 16, s.IN_SHARED, False):
                return False
            lowest, highest, to_host, _, _ = window(warp, address, s.IN_SHARED, False)
        elements, at_first, step = (
            at(address + to_host, element_type),
            line * steps[0] + k * steps[1],
            steps[1 if k_major else 0],
        )
        for i in range(16 // size):
            matrix[at_first + i * step] = elements[i]
    return True


@handler
def multiply_described(operand: DType, accumulator: DType) -> Body:
    """A warp's 16 rows of a wgmma, done at once: compilers copy accumulators while they are in flight.

    Operands: the tensor core's address in two, the columns, the descriptors of A (or 0) and B, the predicate scale-d,
    whether A and B run along k, bits to flip in A; then tables for D and, if it is in registers, A.
    """
    operand_type, accumulator_type, size = operand.type, accumulator.type, operand.itemsize
    depth = 32 // size

    def step(address: int, row: int, registers: int, mask: int) -> int:
        warp, slots = record(address, s.WARP), operands(row)
        a, b, c = scratch(A_SIZE, u32), scratch(B_SIZE, u32), scratch(C_SIZE, u32)
        columns, table = i64(slots[2]), address_of(slots) + 36
        if not slots[3]:
            _gather(a, registers, at(table + 4 * columns * ROWS, i32), depth * ROWS, operand_type)
        elif not _fetch_described(
            warp,
            a,
            at(registers + slots[3], i64)[0],
            warp.index % 4 * ROWS,
            ROWS,
            (1, ROWS),
            slots[6] != 0,
            operand_type,
            size,
        ):
            return s.FAULT
        if not _fetch_described(
            warp, b, at(registers + slots[4], i64)[0], 0, columns, (depth, 1), slots[7] != 0, operand_type, size
        ):
            return s.FAULT
        for i in range(depth * ROWS):
            a[i] ^= u32(slots[8])
        if at(registers + slots[5], u8)[0]:
            _gather(c, registers, at(table, i32), columns * ROWS, accumulator_type)
        else:
            for i in range(columns * ROWS):
                c[i] = 0
        call(i64(slots[1]) << 32 | i64(u32(slots[0])), (address_of(a), address_of(b), address_of(c), columns))
        _scatter(c, registers, at(table, i32), columns * ROWS, accumulator_type)
        warp.wgmmas += 1
        note_progress(warp)
        return OK

    return step


@handler
def wait_for_warpgroup() -> Body:
    """A wait covers the reads of all four warps: kernels let one thread free a stage after it.

    Operand: the groups that stay in flight, for the watchers.
    """

    def wait(address: int, row: int, registers: int, mask: int) -> int:
        warp = record(address, s.WARP)
        first = warp.index & ~3
        for index in range(first, min(first + 4, record(warp.cluster, s.CLUSTER).warps_per_cube)):
            other = warp_of(record(warp.cube, s.CUBE), index)
            if other.live and other.wgmmas < warp.wgmmas:
                return s.RETRY
        return OK

    return wait
