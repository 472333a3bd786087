"""Handlers that move matrix fragments and feed the tensor cores.

Lowering works out the fragment layouts. For each matrix it gives a table with the byte offset of every element in the
register file, in column-major order.
"""

from typing import Any

import numpy as np
from numpy import int32 as i32
from numpy import uint8 as u8
from numpy import uint16 as u16
from numpy import uint32 as u32

from workbench.core.dtypes import DType
from workbench.emulator.arithmetic.tensor import A_SIZE, B_SIZE, C_SIZE, ROWS
from workbench.emulator.intrinsics import address_of, at, call, record, scratch, table
from workbench.emulator.native import i64, inline
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.vm.descriptors import DESCRIBED, describe, fetch
from workbench.emulator.ptx.vm.effects import Action, Effects
from workbench.emulator.ptx.vm.handlers import Body, handler, handler_family
from workbench.emulator.ptx.vm.memory import host_address
from workbench.emulator.ptx.vm.state import OK, note_progress, warp_of

_MMA = Effects("mma", "tensor")
_WGMMA = Effects("wgmma", "tensor", reads=True, space=s.IN_SHARED, lanes=1, proxy="async", completion="wgmma group")


def _moves(action: Action, store: bool, **more: Any) -> Effects:
    return Effects(action, "load/store", reads=not store, writes=store, **more)


@handler_family(lambda element, store: _moves("move_matrices", store), "rows", elements=["transferred"])
def move_matrices(element: DType, store: bool) -> Body:
    """ldmatrix and stmatrix. Each row has 16 bytes, and its address comes from one lane."""
    element_type, columns = element.type, 16 // element.itemsize

    def move(warp: Any, op: Any, registers: int, mask: int) -> int:
        located, elements = at(registers + s.LOCATED, i64), table(op, op.elements)
        for row in range(op.rows):
            in_memory = at(located[row], element_type)
            for column in range(columns):
                value = at(registers + elements[columns * row + column], element_type)
                if store:
                    in_memory[column] = value[0]
                else:
                    value[0] = in_memory[column]
        if store:
            note_progress(warp)
        return OK

    return move


@handler(Effects("permute", "load/store"), d="result", sources=["data"])
def permute_halves(warp: Any, op: Any, registers: int, mask: int) -> int:
    """movmatrix. `sources` says where each of the 64 16-bit elements of `d` comes from."""
    halves, sources, d = scratch(64, u16), table(op, op.sources), at(registers + op.d, u16)
    for i in range(64):
        halves[i] = at(registers + sources[i], u16)[0]
    for i in range(64):
        d[i] = halves[i]
    return OK


@inline
def fragment_address(op: Any, registers: int, element: int, size: int) -> Any:
    """The kernel's address of one of the elements that a `move_fragment` moves."""
    start, stride = at(registers + op.base, i64)[0] + op.displacement, i64(at(registers + op.stride, i32)[0])
    return start + (table(op, op.lines)[element] * stride + table(op, op.positions)[element]) * size


@handler_family(
    lambda element, store: _moves("move_fragment", store, size=element.itemsize, lanes=1),
    "displacement",
    "space",
    "alignment",
    "count",
    base="address",
    stride="data",
    elements=["transferred"],
    lines=["number"],
    positions=["number"],
)
def move_fragment(element: DType, store: bool) -> Body:
    """wmma.load and wmma.store. Memory holds the matrix as lines (rows or columns) that are `stride` elements apart.

    The tables have `count` entries, lane by lane. They give each element's offset in the registers, its line, and its
    position in that line.
    """
    element_type, size = element.type, element.itemsize

    def move(warp: Any, op: Any, registers: int, mask: int) -> int:
        start, stride = at(registers + op.base, i64)[0] + op.displacement, i64(at(registers + op.stride, i32)[0])
        for line in range(2):  # If the first two lines are aligned, all are.
            if not host_address(warp, 0, start + line * stride * size, size, op.alignment, op.space, store):
                return s.FAULT
        for i in range(op.count):
            address = fragment_address(op, registers, i, size)
            host = host_address(warp, i * 32 // op.count, address, size, size, op.space, store)
            if not host:
                return s.FAULT
            value = at(registers + table(op, op.elements)[i], element_type)
            if store:
                at(host, element_type)[0] = value[0]
            else:
                value[0] = at(host, element_type)[0]
        note_progress(warp)
        return OK

    return move


@inline
def _gather(matrix: Any, registers: int, places: Any, count: int, element_type: Any) -> None:
    for i in range(count):
        matrix[i] = at(registers + places[i], element_type)[0]


@inline
def _scatter(matrix: Any, registers: int, places: Any, count: int, element_type: Any) -> None:
    for i in range(count):
        at(registers + places[i], element_type)[0] = matrix[i]


@handler_family(_MMA, "depth", "columns", core="callback", a=["data"], b=["data"], c=["data"], d=["result"])
def multiply(operand: DType, accumulator: DType) -> Body:
    """mma and wmma.mma: D = A B + C for 16 rows. `core` does the tensor core's arithmetic."""
    operand_type, accumulator_type = operand.type, accumulator.type
    held = np.uint64 if accumulator.itemsize == 8 else u32

    def step(warp: Any, op: Any, registers: int, mask: int) -> int:
        a, b, c = scratch(A_SIZE, held), scratch(A_SIZE, held), scratch(A_SIZE, held)
        depth, columns = i64(op.depth), i64(op.columns)
        _gather(a, registers, table(op, op.a), depth * ROWS, operand_type)
        _gather(b, registers, table(op, op.b), depth * columns, operand_type)
        _gather(c, registers, table(op, op.c), columns * ROWS, accumulator_type)
        call(op.core, (address_of(a), address_of(b), address_of(c), columns))
        _scatter(c, registers, table(op, op.d), columns * ROWS, accumulator_type)
        return OK

    return step


@inline
def describe_for_wgmma(matrix: Any, warp: Any, descriptor: int, k_major: int, size: int) -> None:
    """`descriptor` is the address of a register. Its bit 61 has a meaning only for `tcgen05`."""
    describe(matrix, at(descriptor, i64)[0] & ~(1 << 61), warp.rank, k_major, size, 8 * size)


@handler_family(
    _WGMMA,
    "columns",
    "a_k_major",
    "b_k_major",
    "a_sign",
    core="callback",
    a_descriptor="address",
    b_descriptor="address",
    scale_d="data",
    a=["data"],
    d=["accumulator"],
)
def multiply_described(operand: DType, accumulator: DType) -> Body:
    """One warp's 16 rows of a wgmma. They are computed at once, because compilers copy accumulators in flight.

    A comes from the registers in `a` if `a_descriptor` is 0. To negate the product, `a_sign` holds the sign bit to flip
    in A.
    """
    operand_type, accumulator_type, size = operand.type, accumulator.type, operand.itemsize
    depth = 32 // size

    def step(warp: Any, op: Any, registers: int, mask: int) -> int:
        a, b, c = scratch(A_SIZE, u32), scratch(B_SIZE, u32), scratch(C_SIZE, u32)
        columns, d = i64(op.columns), table(op, op.d)
        matrix = record(address_of(scratch(8, i64)), DESCRIBED)
        if op.a_descriptor:
            describe_for_wgmma(matrix, warp, registers + op.a_descriptor, op.a_k_major, size)
            if not fetch(warp, a, matrix, warp.index % 4 * ROWS, ROWS, (1, ROWS), operand_type, size):
                return s.FAULT
        else:
            _gather(a, registers, table(op, op.a), depth * ROWS, operand_type)
        describe_for_wgmma(matrix, warp, registers + op.b_descriptor, op.b_k_major, size)
        if not fetch(warp, b, matrix, 0, columns, (depth, 1), operand_type, size):
            return s.FAULT
        for i in range(depth * ROWS):
            a[i] ^= u32(op.a_sign)
        if at(registers + op.scale_d, u8)[0]:
            _gather(c, registers, d, columns * ROWS, accumulator_type)
        else:
            for i in range(columns * ROWS):
                c[i] = 0
        call(op.core, (address_of(a), address_of(b), address_of(c), columns))
        _scatter(c, registers, d, columns * ROWS, accumulator_type)
        warp.wgmmas += 1
        note_progress(warp)
        return OK

    return step


@handler(Effects("wait", "tensor", completion="wgmma group"), "groups_left")
def wait_for_warpgroup(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Runs `wgmma.wait_group`.

    It waits until all four warps have done their part, because kernels let one thread free a stage after it. Only the
    sanitizer reads `groups_left`.
    """
    first = warp.index & ~3
    for index in range(first, min(first + 4, record(warp.cluster, s.CLUSTER).warps_per_block)):
        other = warp_of(record(warp.block, s.BLOCK), index)
        if other.live and other.wgmmas < warp.wgmmas:
            return s.RETRY
    return OK
