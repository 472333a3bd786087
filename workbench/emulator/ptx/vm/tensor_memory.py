"""Handlers that allocate tensor memory, and move data to and from it.

An address has a row from bit 16 up, and a column below. All work is carried out when it is issued, so only the
sanitizer notices a missing wait. `blocks` is an instruction's `.cta_group`: 1, or 2 for a pair.
"""

from typing import Any

from numpy import uint8 as u8
from numpy import uint16 as u16
from numpy import uint32 as u32

from workbench.core.dtypes import POISON
from workbench.core.tensor_memory import BYTES, COLUMN_BYTES, COLUMNS, QUARTER, ROWS, UNIT
from workbench.emulator.intrinsics import address_of, at, count_trailing_zeros, record, scratch, table
from workbench.emulator.native import i64, inline, outlined
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.vm.descriptors import DESCRIBED, describe, piece_place, widened
from workbench.emulator.ptx.vm.effects import Effects
from workbench.emulator.ptx.vm.handlers import Body, handler, handler_family
from workbench.emulator.ptx.vm.memory import host_address
from workbench.emulator.ptx.vm.state import OK, block_of, broadcast, fail, note_progress

# What may be wrong with a use of tensor memory.
(
    NO_PEER,
    BAD_ROWS,
    OTHER_QUARTER,
    NOT_ALLOCATED,
    BAD_COUNT,
    RELINQUISHED,
    NOT_UNIFORM,
    SCALES_DIFFER,
    BAD_DESCRIPTOR,
) = range(9)
ALLOCATE = Effects("tensor_allocation", "control", operation="alloc", lanes=1)
_ROW_MASK = 0x3FFF  # CuTe keeps a byte's position in an address's top two bits.


@outlined
def refuse(warp: Any, why: int, lane: int, address: int, columns: int) -> int:
    warp.fault_space, warp.fault_address, warp.fault_width = why, address & (_ROW_MASK << 16 | 0xFFFF), columns
    return fail(warp, s.BAD_CELLS, lane)


@inline
def _units(first: int, columns: int) -> Any:
    """The bits that stand for these columns in a block's mask."""
    return (2 << (first + columns - 1) // UNIT) - (1 << first // UNIT)


@inline
def member(warp: Any, blocks: int, index: int) -> Any:
    """The rank of one of the blocks for which an instruction acts."""
    return warp.rank if blocks == 1 else warp.rank & ~1 | index


@outlined
def cells(warp: Any, lane: int, rank: int, address: int, rows: int, columns: int) -> int:
    """The host address of a rectangle of cells in one block. If that is not allowed, it records why and returns 0."""
    cluster, row, column = record(warp.cluster, s.CLUSTER), address >> 16 & _ROW_MASK, address & 0xFFFF
    if rank >= cluster.block_count:
        why = NO_PEER
    elif row % rows or row + rows > ROWS:
        why = BAD_ROWS
    elif column + columns > COLUMNS or _units(column, columns) & ~block_of(cluster, rank).columns:
        why = NOT_ALLOCATED
    else:
        return int(cluster.tensor_memory + rank * BYTES + column * COLUMN_BYTES + 4 * row)
    refuse(warp, i64(why), lane, address, columns)
    return 0


@outlined
def _uniform(warp: Any, register: int, mask: int) -> int:
    """The value that all 32 lanes have in a register. Otherwise it records the fault, and returns -1."""
    values, differences = at(register, u32), i64(mask != s.ALL_LANES)
    for lane in range(32):
        differences |= values[lane] ^ values[0]
    if differences:
        refuse(warp, i64(NOT_UNIFORM), count_trailing_zeros(mask), i64(0), i64(0))
    return -1 if differences else int(values[0])


@inline
def _column_count(warp: Any, op: Any, registers: int, mask: int) -> Any:
    """The number of columns to allocate or to free, or 0 after a fault."""
    count = _uniform(warp, registers + op.count, mask)
    has_peer = member(warp, op.blocks, 1) < record(warp.cluster, s.CLUSTER).block_count
    if count >= 0 and (not has_peer or not UNIT <= count <= COLUMNS or count & count - 1):
        return 0 * refuse(warp, i64(BAD_COUNT if has_peer else NO_PEER), i64(0), i64(0), count)
    return max(count, 0)


@handler(ALLOCATE, "blocks", address="defined result", count="control")
def allocate(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Takes the first free columns, or waits for some. The blocks of a pair allocate alike, each for itself."""
    block, cluster = record(warp.block, s.BLOCK), record(warp.cluster, s.CLUSTER)
    count = _column_count(warp, op, registers, mask)
    if not count:
        return s.FAULT
    if block.relinquished:
        return refuse(warp, i64(RELINQUISHED), i64(0), i64(0), count)
    for first in range(0, COLUMNS, count):
        if not block.columns & _units(first, count):
            block.columns |= _units(first, count)
            block.allocator, block.allocated_at = address_of(warp), address_of(op) - cluster.code >> 2
            fresh = at(cluster.tensor_memory + warp.rank * BYTES + first * COLUMN_BYTES, u8)
            for byte in range(count * COLUMN_BYTES):
                fresh[byte] = POISON
            broadcast(registers + op.address, u32, first, mask)
            note_progress(warp)
            return OK
    return s.RETRY


@handler(ALLOCATE._replace(operation="dealloc"), "blocks", address="address", count="control")
def free(warp: Any, op: Any, registers: int, mask: int) -> int:
    count = _column_count(warp, op, registers, mask)
    address = _uniform(warp, registers + op.address, mask) if count else -1
    if address < 0 or not cells(warp, i64(0), warp.rank, address, i64(ROWS), count):
        return s.FAULT
    record(warp.block, s.BLOCK).columns &= ~_units(address & 0xFFFF, count)
    note_progress(warp)
    return OK


@handler(Effects("other", "control"))
def relinquish(warp: Any, op: Any, registers: int, mask: int) -> int:
    record(warp.block, s.BLOCK).relinquished = 1
    return OK


@inline
def accessed_cells(warp: Any, op: Any, registers: int, lanes: int) -> Any:
    """Checks the cells of a `move_cells`, and returns the host address of the first, or 0."""
    address = _uniform(warp, registers + op.address, lanes)
    if address < 0:
        return 0
    address += op.displacement
    if (address >> 16 & _ROW_MASK) // QUARTER != warp.index % 4:
        return 0 * refuse(warp, i64(OTHER_QUARTER), i64(0), address, i64(op.columns))
    if op.second and not cells(warp, i64(0), warp.rank, address + op.second, i64(op.rows), i64(op.columns)):
        return 0
    return cells(warp, i64(0), warp.rank, address, i64(op.rows), i64(op.columns))


@inline
def move_words(op: Any, registers: int, first: int, store: bool) -> None:
    of_lanes = table(op, op.of_lanes)
    for index in range(op.count):
        values, start = at(registers + table(op, op.values)[index], u32), first + table(op, op.of_registers)[index]
        for lane in range(32):
            cell, beside = start + of_lanes[lane], start + of_lanes[lane] + COLUMN_BYTES
            if store and op.packs:
                at(cell, u32)[0], at(beside, u32)[0] = values[lane] & 0xFFFF, values[lane] >> 16
            elif store:
                at(cell, u32)[0] = values[lane]
            else:
                values[lane] = at(cell, u16)[0] | at(beside, u32)[0] << 16 if op.packs else at(cell, u32)[0]


def _access(store: bool) -> Effects:
    completion: Any = "tcgen05 stores" if store else "tcgen05 loads"
    return Effects("tensor_access", "load/store", reads=not store, writes=store, completion=completion)


@handler_family(
    _access,
    *("displacement", "rows", "columns", "second", "packs", "count"),
    address="address",
    values=["transferred"],
    of_lanes=["number"],
    of_registers=["number"],
)
def move_cells(store: bool) -> Body:
    """Runs `tcgen05.ld` or `tcgen05.st` on `rows` by `columns` cells, and on as many more at the column `second`.

    Two tables give offsets in bytes, whose sum is a value's. If it `packs`, a register has the low halves of two cells.
    """

    def move(warp: Any, op: Any, registers: int, mask: int) -> int:
        first = accessed_cells(warp, op, registers, mask)
        if not first:
            return s.FAULT
        move_words(op, registers, first, store)
        return OK

    return move


@inline
def is_valid_descriptor(warp: Any, lane: int, descriptor: int) -> Any:
    """Whether a shared-memory descriptor has tcgen05's constant bits and a known swizzle. If not, it records why."""
    mode = descriptor >> 61 & 7
    if descriptor >> 46 & 7 == 1 and not descriptor >> 52 & 1 and (mode == 1 or not mode & 1):
        return True
    refuse(warp, i64(BAD_DESCRIPTOR), lane, i64(0), i64(0))
    return False


@inline
def copied_cells(warp: Any, op: Any, registers: int, lane: int, index: int, matrix: Any) -> Any:
    """For one block of a `copy_to_cells`: describes its source, and returns its target on the host, or 0."""
    rank, address = member(warp, op.blocks, index), at(registers + op.address, u32)[lane] + op.displacement
    describe(matrix, at(registers + op.descriptor, i64)[lane], rank, 1, 1, op.bits)
    is_valid = is_valid_descriptor(warp, lane, matrix.descriptor)
    return cells(warp, lane, rank, address, i64(ROWS), i64(4 * op.pieces)) if is_valid else 0


@handler(
    Effects("tensor_copy", "tensor", reads=True, space=s.IN_SHARED, proxy="async", completion="tcgen05 commit"),
    *("displacement", "blocks", "pieces", "bits"),
    address="address",
    descriptor="address",
    first_lines=["number"],
)
def copy_to_cells(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Runs `tcgen05.cp`. Each quarter gets 32 lines, from its entry of `first_lines` on, and `pieces` of each."""
    matrix = record(address_of(scratch(8, i64)), DESCRIBED)
    while mask:
        lane = count_trailing_zeros(mask)
        mask &= mask - 1
        for index in range(op.blocks):
            target = copied_cells(warp, op, registers, lane, index, matrix)
            if not target:
                return s.FAULT
            for row in range(ROWS):
                for piece in range(op.pieces):
                    line = table(op, op.first_lines)[row // QUARTER] + row % QUARTER
                    address = piece_place(matrix, 0, 2 * line + piece, 1)[0]
                    source = host_address(warp, lane, address, 16, 16, s.IN_CLUSTER, False)
                    if not source:
                        return s.FAULT
                    for byte in range(16):
                        value = at(source, u8)[byte] if op.bits == 8 else widened(source, byte, i64(op.bits))
                        at(target + (4 * piece + byte // 4) * COLUMN_BYTES + 4 * row, u8)[byte % 4] = value
    return OK
