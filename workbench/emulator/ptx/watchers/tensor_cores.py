"""Watchers for wmma's loads and stores, and for the tensor cores."""

from typing import Any

from numpy import uint8 as u8

from workbench.emulator.arithmetic.tensor import A_SIZE, B_SIZE, C_SIZE, ROWS
from workbench.emulator.intrinsics import address_of, at, record, scratch, table
from workbench.emulator.native import i64, outlined
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.vm.descriptors import DESCRIBED, piece_place
from workbench.emulator.ptx.vm.handlers import DECLARED
from workbench.emulator.ptx.vm.matrices import describe_for_wgmma, fragment_address
from workbench.emulator.ptx.vm.memory import host_address
from workbench.emulator.ptx.vm.state import OK
from workbench.emulator.ptx.watchers.rules import require_warpgroup
from workbench.emulator.ptx.watchers.support import mark_of, next_op, set_mark, status, sync_warp, watcher
from workbench.emulator.sanitizer.events import state as m
from workbench.emulator.sanitizer.events.dispatch import access, monitor_of
from workbench.emulator.sanitizer.events.undefined import highest, mark_product

_FRAGMENT, _MMA, _WGMMA = (DECLARED[name].record for name in ("move_fragment", "multiply", "multiply_described"))


@watcher("site", "how", "size")
def watch_fragment(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Reports a wmma.load or wmma.store, as one access for each of the values that a lane holds."""
    main, host_addresses = record(next_op(address_of(op)), _FRAGMENT), scratch(32, i64)
    # For each value of each lane: its offset in the register file, and its line and position in the matrix.
    elements, lines, positions = table(main, main.elements), table(main, main.lines), table(main, main.positions)
    monitor, how, size, values = monitor_of(warp.watched), i64(op.how), i64(op.size), main.count // 32
    staged_marks, staged_values, writes = at(monitor.marks, u8), at(monitor.values, u8), (how & m.WRITE) != 0
    sync_warp(warp)
    for value in range(values):
        if value and lines[value] == lines[0] and positions[value] == positions[0]:
            how |= m.UNSEEN  # From here on the fragment repeats its elements.
        for lane in range(32):
            address = fragment_address(main, registers, lane * values + value, size)
            host_addresses[lane] = host_address(warp, lane, address, size, size, main.space, writes)
            if not host_addresses[lane]:
                return OK  # The access itself will report the fault.
            element = at(registers + elements[lane * values + value], u8)
            for byte in range(size if writes and monitor.check else 0):
                staged_values[m.LANE_BYTES * lane + byte] = element[byte]
                staged_marks[m.LANE_BYTES * lane + byte] = element[warp.shadow + byte]
        marked = access(warp.watched, address_of(host_addresses), s.ALL_LANES, size, how, op.site)
        warp.tainted |= marked
        for lane in range(32 if warp.tainted and not writes else 0):
            mark = highest(at(monitor.marks + m.LANE_BYTES * lane, u8), size) if marked else 0
            set_mark(registers + warp.shadow + elements[lane * values + value], size, 0, mark)
    sync_warp(warp)
    return status(warp)


@outlined
def _gather_marks(matrix: Any, marks: int, places: Any, count: int, size: int) -> None:
    """Fills `matrix` with one mark for each element of a matrix in registers."""
    for i in range(count):
        matrix[i] = mark_of(marks + places[i], size, 0)


@outlined
def _mark_sums(a: Any, b: Any, marks: int, c_places: Any, d_places: Any, depth: int, columns: int, size: int) -> None:
    """Sets the marks of D = A B + C. `c_places` and `d_places` say where each element lies in the register file."""
    c = scratch(C_SIZE, u8)
    _gather_marks(c, marks, c_places, columns * ROWS, size)
    mark_product(a, b, c, depth, columns)
    for i in range(columns * ROWS):
        set_mark(marks + d_places[i], size, 0, i64(c[i]))


@watcher("operand_size", "accumulator_size")
def watch_multiply(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Carries marks through an mma. The watcher's two operands are sizes of elements, in bytes."""
    if warp.tainted:
        main, marks, size = record(next_op(address_of(op)), _MMA), registers + warp.shadow, i64(op.operand_size)
        a, b, depth, columns = scratch(A_SIZE, u8), scratch(A_SIZE, u8), i64(main.depth), i64(main.columns)
        _gather_marks(a, marks, table(main, main.a), depth * ROWS, size)
        _gather_marks(b, marks, table(main, main.b), depth * columns, size)
        _mark_sums(a, b, marks, table(main, main.c), table(main, main.d), depth, columns, i64(op.accumulator_size))
    return OK


@outlined
def watch_shared_operand(warp: Any, line_marks: Any, matrix: Any, first: int, count: int, how: int, site: int) -> None:
    """Reports the tensor cores' reads of `count` lines of a DESCRIBED matrix, from line `first` on.

    `line_marks` gets the highest mark in each line. With the flag RAGGED, only each line's first piece is read.
    """
    hosts, lines, step = scratch(32, i64), scratch(32, i64), 2 if how & m.RAGGED else 1
    how = how & ~m.RAGGED | m.BY_GROUP | m.ASYNCHRONOUS | m.ASYNC_PROXY | m.BYTES_ONLY
    for line in range(count):
        line_marks[line] = 0
    for start in range(0, 2 * count // step, 32):
        pieces = min(2 * count // step - start, 32)
        for lane in range(pieces):
            place, lines[lane], _ = piece_place(matrix, first, (start + lane) * step, matrix.size)
            hosts[lane] = host_address(warp, 0, place, 16, 16, s.IN_CLUSTER, False)
            if not hosts[lane]:
                return
        marked = access(warp.watched, address_of(hosts), (1 << pieces) - 1, 16, how, site)
        warp.tainted |= marked
        for element in range(16 * pieces if marked else 0):  # Padding after narrow elements does not count.
            byte = element & 15 if matrix.bits >= 8 else (element & 15) * matrix.bits // 8
            line = lines[element >> 4] + (0 if matrix.k_major else (element & 15) // matrix.size)
            line_marks[line] = max(line_marks[line], at(monitor_of(warp.watched).marks, u8)[element & ~15 | byte])


@watcher("site", "operand_size", "accumulator_size", "count", flights=["number"])
def watch_described_multiply(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Reports a wgmma's reads, carries marks through it, and sets its results' flight words (see `follow_flight`).

    Each line of A and B is reduced to its highest mark, so the marks multiply as matrices of depth 1.
    """
    main, marks = record(next_op(address_of(op)), _WGMMA), registers + warp.shadow
    site, size, columns, d = i64(op.site), i64(op.operand_size), i64(main.columns), table(main, main.d)
    a, b = scratch(A_SIZE, u8), scratch(B_SIZE, u8)
    require_warpgroup(warp, mask, site)
    sync_warp(warp)
    matrix = record(address_of(scratch(8, i64)), DESCRIBED)
    if main.a_descriptor:
        describe_for_wgmma(matrix, warp, registers + main.a_descriptor, main.a_k_major, size)
        watch_shared_operand(warp, a, matrix, warp.index % 4 * ROWS, i64(ROWS), i64(0), site)
    describe_for_wgmma(matrix, warp, registers + main.b_descriptor, main.b_k_major, size)
    watch_shared_operand(warp, b, matrix, i64(0), columns, i64(0), site)
    if warp.tainted:
        in_registers = 0 if main.a_descriptor else 32 // size * ROWS
        _gather_marks(a, marks, table(main, main.a), in_registers, size)
        for i in range(in_registers):
            a[i % ROWS] = max(a[i % ROWS], a[i])
        for i in range(0 if at(registers + main.scale_d, u8)[0] else columns * ROWS):  # The old sums are not read.
            set_mark(marks + d[i], op.accumulator_size, 0, 0)
        _mark_sums(a, b, marks, d, d, i64(1), columns, i64(op.accumulator_size))
    flight = record(warp.watched, m.WATCHED_WARP).committed + 1 << 16 | site
    for position in range(op.count):
        at(registers + table(op, op.flights)[position], i64)[0] = flight
    return status(warp)
