"""Follows undefined values through memory.

Each shared or local byte has a mark, and a global byte is defined once it has been written.
"""

from typing import Any

from numpy import uint8 as u8
from numpy import uint16 as u16
from numpy import uint32 as u32

from workbench.emulator.intrinsics import address_of, at, count_trailing_zeros, scratch
from workbench.emulator.native import i64, inline, outlined
from workbench.emulator.sanitizer.events import state as m
from workbench.emulator.sanitizer.events.findings import note, origin, place_in
from workbench.emulator.sanitizer.events.shadow import WRITE, cells_of, get


@inline
def highest(marks: Any, count: int) -> Any:
    """The highest of `count` marks, which is 0 only if all those bytes are defined."""
    mark = 0
    for byte in range(count):
        mark = max(mark, i64(marks[byte]))
    return mark


@outlined
def mark_lanes(monitor: Any, marked: int, lanes: int, mark: int) -> Any:
    """Gives `lanes` this mark in `monitor.marks`, and adds them to the mask `marked`.

    The first call for an access clears the marks of the other lanes.
    """
    for lane in range(32):
        if (lanes >> lane) & 1 or not marked:
            for byte in range(m.LANE_BYTES):
                at(monitor.marks, u8)[m.LANE_BYTES * lane + byte] = mark if (lanes >> lane) & 1 else 0
    return marked | lanes


@outlined
def mark_product(a: Any, b: Any, c: Any, depth: int, columns: int) -> None:
    """Marks each element of C that an undefined element of A or B reaches in C += A B.

    An element of A reaches its row of C, and one of B its column. The matrices have one mark for each element, in
    column-major order. A and C have 16 rows.
    """
    of_rows = scratch(16, u8)
    for row in range(16):
        of_rows[row] = 0
    for i in range(16 * depth):
        of_rows[i % 16] = max(of_rows[i % 16], a[i])
    for column in range(columns):
        of_column = highest(at(address_of(b) + column * depth, u8), depth)
        for row in range(16):
            c[16 * column + row] = max(c[16 * column + row], of_rows[row], of_column)


@inline
def are_defined(low: int, high: int, width: int) -> Any:
    """Whether the first `width` of the sixteen marks in two words are 0."""
    return (low << (8 * (8 - min(width, 8)))) == 0 and (width <= 8 or high << (8 * (16 - width)) == 0)


@inline
def copy_piece(to: int, source: int, size: int) -> None:
    """Copies 1 to 16 bytes, as two words that may overlap. A loop over the bytes would become a call."""
    if size >= 8:
        at(to, i64)[0], at(to + size - 8, i64)[0] = at(source, i64)[0], at(source + size - 8, i64)[0]
    elif size >= 4:
        at(to, u32)[0], at(to + size - 4, u32)[0] = at(source, u32)[0], at(source + size - 4, u32)[0]
    elif size >= 2:
        at(to, u16)[0], at(to + size - 2, u16)[0] = at(source, u16)[0], at(source + size - 2, u16)[0]
    else:
        at(to, u8)[0] = at(source, u8)[0]


@inline
def _all_defined(area: Any, addresses: Any, lanes: int, width: int) -> Any:
    """Whether none of these lanes' bytes has a mark. It reads 16 marks for each lane, and drops those past `width`."""
    to_marks, low, high = area.marks - area.start, 0, 0
    while lanes:
        marks = at(addresses[count_trailing_zeros(lanes)] + to_marks, i64)
        lanes &= lanes - 1
        low, high = low | marks[0], high | marks[1]
    return are_defined(low, high, width)


@inline
def _mark_at_launch(area: Any, address: int) -> Any:
    """The mark of a global byte when the launch began."""
    bit = address - area.unwritten_start
    return m.NEVER_WRITTEN * (
        0 <= bit < area.unwritten_count and ((at(area.unwritten, u8)[bit >> 3] >> (bit & 7)) & 1) != 0
    )


@inline
def _was_defined_at_launch(area: Any, address: int, width: int) -> Any:
    """The quick test of a lane's global bytes, by one word of their marks. It fails near the ends of the marks."""
    bit = address - area.unwritten_start
    if not 0 <= bit <= area.unwritten_count - 32:
        return False
    return (i64(at(area.unwritten + (bit >> 3), u32)[0]) >> (bit & 7)) & ((1 << width) - 1) == 0


@inline
def are_rows_defined(area: Any, rows: Any) -> Any:
    """The quick test of a copy's rows, which are given by their addresses, their number and their length."""
    (addresses, count, length), found = rows, 0
    for row in range(count):
        marks = at(area.marks + addresses[row] - area.start, i64)
        for word in range(length >> 3 if area.marks else 0):
            found |= marks[word]
        for piece in range(length >> 4 if area.unwritten else 0):
            found |= i64(not _was_defined_at_launch(area, addresses[row] + 16 * piece, 16))
    return found == 0


@outlined
def load(
    monitor: Any, warp: Any, area: Any, addresses: Any, lanes: int, width: int, how: int, site: int, marked: int
) -> Any:
    """Puts the marks of a load's bytes in `monitor.marks`. Returns `marked` plus the lanes that load undefined bytes.

    An area without marks of its own is global memory. A byte there keeps the mark that it had at the launch until the
    shadow memory shows a write to it.
    """
    if area.marks and _all_defined(area, addresses, lanes, width):
        return marked
    unwritten_mark = 0
    while lanes:
        lane = count_trailing_zeros(lanes)
        lanes &= lanes - 1
        address, length = addresses[lane], width
        if not area.marks and _was_defined_at_launch(area, address, width):
            continue
        if not area.marks:
            # Look only as far as the end of the last cell that has not been written.
            length = 0
            for cell in cells_of(monitor, area, address, lane, width, how):
                length = length if get(area, WRITE, cell) else area.start + ((cell + 1) << area.shift) - address
        for byte in range(length):
            offset = address + byte - area.start
            mark = i64(at(area.marks, u8)[offset]) if area.marks else _mark_at_launch(area, address + byte)
            if not mark or (not area.marks and get(area, WRITE, offset >> area.shift)):
                continue
            if mark == m.NEVER_WRITTEN:
                place = place_in(area, address + byte, 1)
                mark = unwritten_mark = unwritten_mark or origin(monitor, warp, i64(m.UNWRITTEN), site, lane, place)
            if not (marked >> lane) & 1:
                marked = mark_lanes(monitor, marked, 1 << lane, i64(0))
            at(monitor.marks, u8)[m.LANE_BYTES * lane + byte] = mark
        # Atomics on one address take turns, so the later lanes find this lane's value.
        for other in range(32 if how & m.ATOMIC else 0):
            lanes &= ~(i64(addresses[other] == address) << other)
    return marked


@outlined
def store(monitor: Any, warp: Any, area: Any, addresses: Any, lanes: int, width: int, how: int, site: int) -> None:
    """Copies the marks of a store's bytes to shared or local memory.

    Global memory keeps no marks. There, storing an undefined byte is a finding, unless the byte is a struct's padding.
    """
    defined = scratch(2, i64)
    defined[0] = defined[1] = 0
    first, pitch = (monitor.marks, m.LANE_BYTES) if how & m.MARKED else (address_of(defined), 0)
    has_marks, to_marks = area.marks != 0, area.marks - area.start
    while lanes:
        lane = count_trailing_zeros(lanes)
        lanes &= lanes - 1
        staged = first + pitch * lane
        if has_marks:
            copy_piece(addresses[lane] + to_marks, staged, width)
        elif not are_defined(at(staged, i64)[0], at(staged, i64)[1], width):
            mark, marks = 0, at(staged, u8)
            for byte in range(width):
                if not (area.padding and at(area.padding, u8)[(addresses[lane] + byte) % area.item_bytes]):
                    mark = max(mark, i64(marks[byte]))
            if mark:
                place, thread = place_in(area, addresses[lane], width), monitor.lane if how & m.ONE_LANE else lane
                note(monitor, warp, i64(m.UNDEFINED), site, thread, mark, i64(m.TO_GLOBAL), place)
