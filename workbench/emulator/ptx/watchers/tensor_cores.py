"""Fragments and tensor cores. An undefined element spoils its own row or column of a product, and no other."""

from typing import Any

from numpy import bool_
from numpy import int32 as i32
from numpy import uint8 as u8

from workbench.emulator.arithmetic.tensor import ROWS
from workbench.emulator.intrinsics import address_of, at, record, scratch
from workbench.emulator.native import i64, inline, outlined
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.vm.handlers import Body, handler
from workbench.emulator.ptx.vm.matrices import fragment_place, piece_place
from workbench.emulator.ptx.vm.memory import host_address
from workbench.emulator.ptx.vm.state import OK, operands
from workbench.emulator.ptx.watchers.support import mark_of, next_row, set_mark, status, sync_warp
from workbench.emulator.sanitizer.events import state as m
from workbench.emulator.sanitizer.events.dispatch import access, monitor_of
from workbench.emulator.sanitizer.events.undefined import highest

_COLUMNS = 256


@handler
def watch_fragment() -> Body:
    """wmma.load and wmma.store. Operands: a site, how, and the size of an element."""

    def watch(address: int, row: int, registers: int, mask: int) -> int:
        warp, slots, main, hosts = record(address, s.WARP), operands(row), operands(next_row(row)), scratch(32, i64)
        monitor, how, size, values = monitor_of(warp.plane), i64(slots[1]), i64(slots[2]), main[5] // 32
        staged_marks, staged_values, writes = at(monitor.marks, u8), at(monitor.values, u8), how & m.WRITE != 0
        sync_warp(warp)
        for value in range(values):
            if value and main[7 + 3 * value] == main[7] and main[8 + 3 * value] == main[8]:
                how |= m.UNSEEN  # from here on the elements repeat
            for lane in range(32):
                place = fragment_place(main, registers, lane * values + value, size)
                hosts[lane] = host_address(warp, lane, place, size, size, main[3], writes)
                if not hosts[lane]:
                    return OK  # the row itself reports it
                held = at(registers + main[6 + 3 * (lane * values + value)], u8)
                for byte in range(size if writes and monitor.check else 0):
                    staged_values[m.LANE_BYTES * lane + byte] = held[byte]
                    staged_marks[m.LANE_BYTES * lane + byte] = held[warp.shadow + byte]
            marked = access(warp.plane, address_of(hosts), s.ALL_LANES, size, how, slots[0])
            warp.tainted |= marked
            for lane in range(32 if warp.tainted and not writes else 0):
                mark = highest(at(monitor.marks + m.LANE_BYTES * lane, u8), size) if marked else 0
                set_mark(registers + warp.shadow + main[6 + 3 * (lane * values + value)], size, 0, mark)
        sync_warp(warp)
        return status(warp)

    return watch


@inline
def _cleared(marks: Any, count: int) -> Any:
    for line in range(count):
        marks[line] = 0
    return marks


@outlined
def _mark_rows(of_rows: Any, marks: int, table: Any, depth: int, size: int) -> None:
    for i in range(depth * ROWS):
        of_rows[i % ROWS] = max(of_rows[i % ROWS], mark_of(marks + table[i], size, 0))


@outlined
def _mark_sums(
    marks: int, before: Any, after: Any, of_rows: Any, of_columns: Any, columns: int, size: int, adds: Any
) -> None:
    sums = scratch(4096, u8)  # D may be where other elements of C are
    for i in range(columns * ROWS):
        sums[i] = max(of_rows[i % ROWS], of_columns[i // ROWS], mark_of(marks + before[i], size, 0) if adds else 0)
    for i in range(columns * ROWS):
        set_mark(marks + after[i], size, 0, i64(sums[i]))


@handler
def watch_multiply() -> Body:
    """Operands: the sizes of an operand's and of an accumulator's element."""

    def watch(address: int, row: int, registers: int, mask: int) -> int:
        warp, slots, main = record(address, s.WARP), operands(row), operands(next_row(row))
        if not warp.tainted:
            return OK
        marks, depth, columns, lhs = registers + warp.shadow, i64(main[2]), i64(main[3]), address_of(main) + 16
        rhs, of_rows, of_columns = (
            lhs + 4 * depth * ROWS,
            _cleared(scratch(ROWS, i64), ROWS),
            _cleared(scratch(_COLUMNS, i64), columns),
        )
        _mark_rows(of_rows, marks, at(lhs, i32), depth, i64(slots[0]))
        for i in range(depth * columns):
            of_columns[i // depth] = max(of_columns[i // depth], mark_of(marks + at(rhs, i32)[i], slots[0], 0))
        before = rhs + 4 * depth * columns
        after = before + 4 * columns * ROWS
        _mark_sums(marks, at(before, i32), at(after, i32), of_rows, of_columns, columns, i64(slots[1]), bool_(True))
        return OK

    return watch


@outlined
def _read_described(
    warp: Any, of_lines: Any, descriptor: int, first: int, count: int, k_major: bool, size: int, site: int
) -> None:
    hosts, lines, how = scratch(32, i64), scratch(32, i64), m.BY_GROUP | m.ASYNCHRONOUS | m.BYTES_ONLY
    for start in range(0, 2 * count, 32):
        pieces = min(2 * count - start, 32)
        for lane in range(pieces):
            place, lines[lane], _ = piece_place(warp, descriptor, first, start + lane, k_major, size)
            hosts[lane] = host_address(warp, 0, place, 16, 16, s.IN_SHARED, False)
            if not hosts[lane]:
                return
        marked = access(warp.plane, address_of(hosts), (1 << pieces) - 1, 16, how, site)
        warp.tainted |= marked
        for byte in range(m.LANE_BYTES * pieces if marked else 0):
            line = lines[byte >> 4] + (0 if k_major else (byte & 15) // size)
            of_lines[line] = max(of_lines[line], at(monitor_of(warp.plane).marks, u8)[byte])


@handler
def watch_described_multiply() -> Body:
    """Operands: a site, the sizes as for `watch_multiply`; a count, and the words that follow the results in flight."""

    def watch(address: int, row: int, registers: int, mask: int) -> int:
        warp, slots, main = record(address, s.WARP), operands(row), operands(next_row(row))
        site, size, columns, sums = i64(slots[0]), i64(slots[1]), i64(main[2]), address_of(main) + 36
        of_rows, of_columns = _cleared(scratch(ROWS, i64), ROWS), _cleared(scratch(_COLUMNS, i64), columns)
        marks = registers + warp.shadow
        sync_warp(warp)
        if main[3]:
            descriptor = at(registers + main[3], i64)[0]
            _read_described(warp, of_rows, descriptor, warp.index % 4 * ROWS, i64(ROWS), main[6] != 0, size, site)
        elif warp.tainted:
            _mark_rows(of_rows, marks, at(sums + 4 * columns * ROWS, i32), 32 // size, size)
        _read_described(warp, of_columns, at(registers + main[4], i64)[0], i64(0), columns, main[7] != 0, size, site)
        if warp.tainted:
            adds = at(registers + main[5], u8)[0] != 0
            _mark_sums(marks, at(sums, i32), at(sums, i32), of_rows, of_columns, columns, i64(slots[2]), adds)
        for position in range(slots[3]):
            at(registers + slots[4 + position], i64)[0] = record(warp.plane, m.PLANE).committed + 1 << 16 | site
        return status(warp)

    return watch
