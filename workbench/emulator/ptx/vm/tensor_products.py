"""The handlers of `tcgen05.mma`, by which one thread multiplies a whole tile into tensor memory.

The types and the shape come from a descriptor at run time. Python decodes it into a PRODUCT record, which lies in a
register of the instruction's own until the descriptor changes.

The product is made in *parts*. In a pair, each block holds half of B's columns and has its own rows of A and D, so
there are four: each block's rows, times each half. A part is made in *strips* of 16 rows.
"""

from typing import Any

from numpy import float32 as f32
from numpy import uint8 as u8
from numpy import uint32 as u32

from workbench.core.dtypes import DType
from workbench.core.tensor_memory import COLUMN_BYTES, QUARTER
from workbench.core.tensor_memory import ROWS as ALL_ROWS
from workbench.emulator.arithmetic.tensor import A_SIZE, B_SIZE, C_SIZE, ROWS
from workbench.emulator.intrinsics import address_of, at, call, count_trailing_zeros, hidden, record, scratch, table
from workbench.emulator.native import fields, i64, inline, outlined
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.vm.descriptors import DESCRIBED, describe, fetch
from workbench.emulator.ptx.vm.effects import Effects
from workbench.emulator.ptx.vm.handlers import Body, handler, handler_family
from workbench.emulator.ptx.vm.state import OK, has_lane
from workbench.emulator.ptx.vm.tensor_memory import SCALES_DIFFER, cells, is_valid_descriptor, member, refuse

PRODUCT = fields(
    *("descriptor", "core"),  # what it was decoded from, and the address of its arithmetic
    *("rows", "columns"),  # of one part
    "multiply_adds",  # of the whole
    *("a_bits", "b_bits", "a_k_major", "b_k_major"),
    "a_sign",  # the bits to flip in A, to negate the product
    *("scales", "a_scale_byte", "b_scale_byte"),  # how many each line has, and the first one's place in its cell
)
_PRODUCT = Effects(
    "tensor_product", "tensor", reads=True, space=s.IN_SHARED, proxy="async", completion="tcgen05 commit"
)


@handler(Effects("python", "none"), "decoded", descriptor="control")
def decode_if_new(warp: Any, op: Any, registers: int, mask: int) -> int:
    known = record(registers + op.decoded, PRODUCT).descriptor
    for lane in range(32):
        if has_lane(mask, lane) and at(registers + op.descriptor, u32)[lane] != known:
            return s.TRAP
    return OK


@inline
def _address(op: Any, registers: int, lane: int, register: int, index: int) -> Any:
    return i64(at(registers + register, u32)[lane]) + table(op, op.displacements)[index]


@inline
def rank_of(warp: Any, op: Any, part: int) -> Any:
    return member(warp, op.blocks, part & 1)


@inline
def _row_of(op: Any, product: Any, part: int, first: int) -> Any:
    """The row of tensor memory that holds a strip. 64 rows lie in the lower half of each quarter, unless in a pair."""
    if product.rows == ALL_ROWS:
        return first
    return 2 * first if op.blocks == 1 else first + 64 * (part >> 1)


@inline
def d_cells(warp: Any, op: Any, registers: int, lane: int, part: int, first: int) -> Any:
    """The host address of a strip of D, or 0 after a fault. `first` is its first row."""
    product = record(registers + op.decoded, PRODUCT)
    column = (part >> 1) * product.columns if product.rows == ALL_ROWS else 0
    address = _address(op, registers, lane, op.d, 0) + (_row_of(op, product, part, first) << 16) + column
    return cells(warp, lane, rank_of(warp, op, part), address, i64(ROWS), product.columns)


@inline
def a_cells(warp: Any, op: Any, registers: int, lane: int, part: int, first: int) -> Any:
    """The same for an A in tensor memory, which fills eight columns of D's rows."""
    row = _row_of(op, record(registers + op.decoded, PRODUCT), part, first)
    address = _address(op, registers, lane, op.a, 1) + (row << 16)
    return cells(warp, lane, rank_of(warp, op, part), address, i64(ROWS), i64(8))


@inline
def scale_columns(op: Any, product: Any, of_b: bool) -> Any:
    return (op.blocks * product.columns + QUARTER - 1 if of_b else product.rows) // QUARTER


@inline
def scale_cells(warp: Any, op: Any, registers: int, lane: int, part: int, of_b: bool) -> Any:
    """The host address of the first scale of A or B, or 0 after a fault."""
    product = record(registers + op.decoded, PRODUCT)
    address = _address(op, registers, lane, op.b_scales if of_b else op.a_scales, 3 if of_b else 2)
    return cells(warp, lane, rank_of(warp, op, part), address, i64(ALL_ROWS), scale_columns(op, product, of_b))


@inline
def scale_of(first: int, line: int) -> Any:
    """The address of a line's cell of scales, in the first quarter."""
    return first + line // QUARTER * COLUMN_BYTES + 4 * (line % QUARTER)


@outlined
def _fetch_scales(to: Any, start: int, first: int, lines: int, count: int, line_step: int, k_step: int) -> bool:
    """Copies `count` scales for each of these lines. Returns whether all four quarters hold the same."""
    differences = 0
    for line in range(lines):
        cell = at(scale_of(start, first + line), u8)
        for k in range(count):
            to[line * line_step + k * k_step] = cell[k]
            for quarter in range(1, 4):
                differences |= cell[k] ^ cell[k + 4 * QUARTER * quarter]
    return differences == 0


@inline
def describe_operands(warp: Any, op: Any, registers: int, lane: int, part: int, a: Any, b: Any, size: int) -> Any:
    """Fills in the DESCRIBED records of one part. Returns False after a fault."""
    product, holder = record(registers + op.decoded, PRODUCT), member(warp, op.blocks, part >> 1)
    describe(b, at(registers + op.b_descriptor, i64)[lane], holder, product.b_k_major, size, product.b_bits)
    descriptor = at(registers + op.a_descriptor, i64)[lane] if op.a_descriptor else b.descriptor
    describe(a, descriptor, rank_of(warp, op, part), product.a_k_major, size, product.a_bits)
    return is_valid_descriptor(warp, lane, a.descriptor) and is_valid_descriptor(warp, lane, b.descriptor)


@outlined
def _accumulate(op: Any, registers: int, lane: int, a: Any, b: Any, d: int, row: int) -> None:
    """Adds a strip's product to the cells at `d`. `row` is the first one's bit in the mask of disabled rows."""
    product, c = record(registers + op.decoded, PRODUCT), scratch(C_SIZE, u32)
    keeps, columns = u32(-i64(at(registers + op.accumulates, u8)[lane])), product.columns
    for n in range(columns):
        for m in range(hidden(ROWS)):
            c[n * ROWS + m] = at(d + n * COLUMN_BYTES, u32)[m] & keeps
    for i in range(columns * ROWS if op.halvings else 0):
        at(address_of(c), f32)[i] /= f32(1 << op.halvings)
    call(product.core, (address_of(a), address_of(b), address_of(c), columns))
    word = table(op, op.disabled)[row >> 5] if op.is_masked else 0
    disabled = i64(at(registers + word, u32)[lane]) >> (row & 31) if word else 0
    for n in range(columns):
        column = at(d + n * COLUMN_BYTES, u32)
        for m in range(hidden(ROWS)):
            column[m] = column[m] if disabled >> m & 1 else c[n * ROWS + m]


@handler_family(
    _PRODUCT,
    *("decoded", "blocks", "halvings", "is_masked"),
    d="address",
    a="address",
    a_descriptor="address",
    b_descriptor="address",
    a_scales="address",
    b_scales="address",
    accumulates="control",
    disabled=["control"],
    displacements=["number"],
)
def multiply_into_cells(operand: DType) -> Body:
    """A is in tensor memory if `a_descriptor` is 0. `displacements` has those of D, A, A's scales and B's."""
    operand_type, size = operand.type, operand.itemsize
    depth = 32 // size

    @inline
    def make_part(warp: Any, op: Any, registers: int, lane: int, part: int) -> Any:
        product, a, b = record(registers + op.decoded, PRODUCT), scratch(A_SIZE, u32), scratch(B_SIZE, u32)
        left, right = record(address_of(scratch(8, i64)), DESCRIBED), record(address_of(scratch(8, i64)), DESCRIBED)
        columns, scales = product.columns, product.scales
        if not describe_operands(warp, op, registers, lane, part, left, right, size):
            return s.FAULT
        if not fetch(warp, b, right, 0, columns, (depth + scales, 1), operand_type, size):
            return s.FAULT
        a_scales = scale_cells(warp, op, registers, lane, part, False) if scales else 0
        b_scales = scale_cells(warp, op, registers, lane, part, True) if a_scales else 0
        if scales and not b_scales:
            return s.FAULT
        to, start = at(address_of(b) + 4 * depth, u32), b_scales + product.b_scale_byte
        agree = _fetch_scales(to, start, (part >> 1) * columns, columns, scales, depth + scales, i64(1))
        for first in range(0, product.rows, ROWS):
            d = d_cells(warp, op, registers, lane, part, first)
            held = a_cells(warp, op, registers, lane, part, first) if d and not op.a_descriptor else 0
            if not d or not (
                held or (op.a_descriptor and fetch(warp, a, left, first, ROWS, (1, ROWS), operand_type, size))
            ):
                return s.FAULT
            for i in range(depth * ROWS if held else 0):
                byte = i // ROWS * size
                a[i] = at(held + byte // 4 * COLUMN_BYTES + 4 * (i % ROWS) + byte % 4, operand_type)[0]
            for i in range(depth * ROWS):
                a[i] ^= u32(product.a_sign)
            to, start = at(address_of(a) + 4 * depth * ROWS, u32), a_scales + product.a_scale_byte
            if not (agree and _fetch_scales(to, start, first, i64(ROWS), scales, i64(1), i64(ROWS))):
                return refuse(warp, i64(SCALES_DIFFER), lane, i64(0), i64(0))
            row = (d - record(warp.cluster, s.CLUSTER).tensor_memory) % COLUMN_BYTES // 4
            _accumulate(op, registers, lane, a, b, d, row + ALL_ROWS * (part & 1))
        return OK

    def multiply(warp: Any, op: Any, registers: int, mask: int) -> int:
        while mask:
            lane = count_trailing_zeros(mask)
            mask &= mask - 1
            for part in range(op.blocks * op.blocks):
                if make_part(warp, op, registers, lane, part):
                    return s.FAULT
        return OK

    return multiply
