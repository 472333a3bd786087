"""Undefined values, and results of `wgmma` that are still in flight, on their way through registers."""

from typing import Any

from numpy import int32 as i32
from numpy import uint8 as u8
from numpy import uint32 as u32

from workbench.emulator.arithmetic.meaning import Meaning
from workbench.emulator.intrinsics import address_of, at, call, count_trailing_zeros, hidden, record, scratch
from workbench.emulator.native import i64, inline, outlined
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.vm.handlers import Body, handler
from workbench.emulator.ptx.vm.state import OK, has_lane, operands
from workbench.emulator.ptx.watchers.support import (
    any_marks,
    mark_of,
    next_row,
    require_defined,
    run_row,
    set_mark,
    status,
)
from workbench.emulator.sanitizer.events import state as m
from workbench.emulator.sanitizer.events.dispatch import event

ROUTED = 0  # in place of a number of parts: the operation only picks and moves bits
_SLOT = 256  # bytes of the widest register
_SHUFFLE = m.TRACED.index("shuffle")
_SYNCWARP = m.TRACED.index("syncwarp")


@outlined
def _route(address: int, row: int, registers: int, shadow: int, mask: int) -> None:
    """A byte of the result is undefined if it differs when the undefined bytes of the data are zeros and ones."""
    slots, trial, words = operands(row), scratch(1536, u8), scratch(10, i32)  # two results, then four operands
    size, count, data = i64(slots[2]), i64(slots[3]), i64(slots[4])
    for position in range(count):
        words[s.OPERANDS + 1 + position] = _SLOT * (2 + position)
    for ones in range(2):
        for position in range(count):
            source, width = registers + slots[5 + 2 * position], slots[6 + 2 * position]
            for byte in range(32 * width):
                filler = 1 if width == 1 and slots[1] == ROUTED and size == 1 else 255  # a predicate holds 0 or 1
                value = ones * filler if at(source + shadow, u8)[byte] else at(source, u8)[byte]
                trial[_SLOT * (2 + position) + byte] = value
        words[s.OPERANDS] = _SLOT * ones
        call(at(next_row(row), i64)[0], (address, address_of(words), address_of(trial), s.ALL_LANES))
    for lane in range(32):
        if has_lane(mask, lane):
            mark = control = 0
            for position in range(count):
                found = mark_of(registers + shadow + slots[5 + 2 * position], slots[6 + 2 * position], lane)
                mark, control = max(mark, found), max(control, found if position >= data else 0)
            for byte in range(size * lane, size * lane + size):
                differs = trial[byte] != trial[_SLOT + byte]
                at(registers + shadow + slots[0], u8)[byte] = mark if differs or control else 0


@handler
def propagate() -> Body:
    """Operands: the result, its independent parts, its size, the count of sources and of those that are data; then
    each source and its size.
    """

    def spread(address: int, row: int, registers: int, mask: int) -> int:
        warp, slots = record(address, s.WARP), operands(row)
        if not warp.tainted:
            return OK
        marks, parts, size, marked = registers + warp.shadow, i64(slots[1]), i64(slots[2]), False
        for position in range(slots[3]):
            marked |= any_marks(marks + slots[5 + 2 * position], i64(slots[6 + 2 * position]))
        if marked and parts == ROUTED:
            _route(address, row, registers, warp.shadow, mask)
        elif marked or any_marks(marks + slots[0], size):
            parts = max(parts, 1)
            for part in range(32 * parts):
                if has_lane(mask, part // parts):
                    mark = 0
                    for position in range(slots[3]):
                        mark = max(
                            mark, mark_of(marks + slots[5 + 2 * position], slots[6 + 2 * position] // parts, part)
                        )
                    set_mark(marks + slots[0], size // parts, part, mark)
        return OK

    return spread


@handler
def require() -> Body:
    """Operands: a site, the use, a register, its size, and 0 or the count of lanes that matter."""

    def check(address: int, row: int, registers: int, mask: int) -> int:
        warp, slots = record(address, s.WARP), operands(row)
        if not warp.tainted or not any_marks(registers + warp.shadow + slots[2], i64(slots[3])):
            return OK
        lanes = (1 << slots[4]) - 1 if slots[4] else mask
        require_defined(
            warp.plane, registers + warp.shadow + slots[2], i64(slots[3]), lanes, i64(slots[0]), i64(slots[1])
        )
        return status(warp)

    return check


@handler
def mark_unset() -> Body:
    """Operands: a count; and for each register a site that reads it, itself, and its size."""

    def mark_all(address: int, row: int, registers: int, mask: int) -> int:
        warp, slots = record(address, s.WARP), operands(row)
        for position in range(1, 3 * slots[0], 3):
            mark = event(warp.plane, m.ORIGIN, m.UNSET, slots[position], 0, 0)
            if mark != m.UNKNOWN_ORIGIN:  # which would pass for another kind, with stricter rules
                warp.tainted |= mark
                set_mark(registers + warp.shadow + slots[position + 1], 32 * i64(slots[position + 2]), 0, mark)
        return OK

    return mark_all


@handler
def move_marks() -> Body:
    def move(address: int, row: int, registers: int, mask: int) -> int:
        if record(address, s.WARP).tainted:
            run_row(next_row(row), address, registers + record(address, s.WARP).shadow, mask)
        return OK

    return move


@handler
def follow_flight() -> Body:
    """A register that may hold an accumulator has a word: the group of its `wgmma` above bit 16, and that one's site.

    Operands: a site, the result's word or 0, whether the row only copies; a count, and the words of the sources.
    """

    def follow(address: int, row: int, registers: int, mask: int) -> int:
        warp, slots, newest = record(address, s.WARP), operands(row), 0
        for position in range(slots[3]):
            newest = max(newest, at(registers + slots[4 + position], i64)[0])
        if slots[1]:
            at(registers + slots[1], i64)[0] = newest if slots[2] else 0
        if slots[2] or newest >> 16 <= warp.landed:
            return OK
        event(warp.plane, m.NOTE, m.IN_FLIGHT, slots[0], count_trailing_zeros(mask), newest & 0xFFFF)
        return status(warp)

    return follow


@inline
def _check_members(warp: Any, members: Any, mask: int, site: int) -> None:
    first, differences = members[count_trailing_zeros(mask)], u32(0)
    for lane in range(hidden(32)):
        differences |= members[lane] ^ first if has_lane(mask, lane) else u32(0)
    for lane in range(32 if differences or mask & ~i64(first) else 0):
        if has_lane(mask, lane) and not has_lane(members[lane], lane):
            event(warp.plane, m.NOTE, m.OWN_LANE_MISSING, site, lane, 0)
            return
        for other in range(32 if has_lane(mask, lane) else 0):
            if has_lane(mask & members[lane], other) and (members[other] ^ members[lane]) & warp.live:
                event(warp.plane, m.NOTE, m.MASKS_DIFFER, site, lane, 0)
                return


@handler
def watch_shuffle(source: Meaning) -> Body:
    """Operands: members; the marks of d, p, a, b and c; b and c; a site, and whether to check."""
    source_of = source.function

    def watch(address: int, row: int, registers: int, mask: int) -> int:
        warp, slots, sources = record(address, s.WARP), operands(row), scratch(32, i64)
        members, b, c = at(registers + slots[0], u32), at(registers + slots[6], i32), at(registers + slots[7], i32)
        absent, site, results = 0, i64(slots[8]), scratch(32, u32)
        for lane in range(hidden(32)):
            found = source_of(i32(lane), b[lane], c[lane])
            sources[lane] = found if found >= 0 else lane
            absent |= i64(not has_lane(mask & members[lane], sources[lane])) << lane
        if record(warp.plane, m.PLANE).traced:
            event(warp.plane, m.TRACE, _SHUFFLE, site, mask, address_of(sources))
        if not slots[9]:
            return status(warp)
        _check_members(warp, members, mask, site)
        mark = event(warp.plane, m.ORIGIN, m.ABSENT, site, 0, 0) if absent & mask else 0
        warp.tainted |= mark
        for lane in range(32 if warp.tainted else 0):
            control = max(mark_of(registers + slots[4], 4, lane), mark_of(registers + slots[5], 4, lane))
            whole = max(control, mark if has_lane(absent, lane) else 0)
            results[lane] = whole * 0x01010101 if whole else at(registers + slots[3], u32)[sources[lane]]
        for lane in range(32 if warp.tainted else 0):
            if has_lane(mask, lane):
                at(registers + slots[1], u32)[lane], at(registers + slots[2], u8)[lane] = results[lane], 0
        return status(warp)

    return watch


@handler
def watch_collective(results: int, sources: int) -> Body:
    """Every result depends on all members. Operands: members, the marks of the results and of a source; a site, and
    the size of each of those. With neither, it is `__syncwarp`.
    """

    def watch(address: int, row: int, registers: int, mask: int) -> int:
        warp, slots, marks = record(address, s.WARP), operands(row), scratch(32, i64)
        members, site, sizes = at(registers + slots[0], u32), i64(slots[1 + results + sources]), 2 + results + sources
        _check_members(warp, members, mask, site)
        for lane in range(32):
            marks[lane] = (
                mark_of(registers + slots[1 + results], slots[sizes + results], lane) if sources and warp.tainted else 0
            )
        left = mask
        while left and (warp.tainted or not results):
            lanes, mark = (i64(members[count_trailing_zeros(left)]) | left & -left) & mask, 0
            left &= ~lanes
            if not results:
                event(warp.plane, m.SYNC_LANES, lanes, lanes == warp.live, 0, 0)
                event(warp.plane, m.TRACE, _SYNCWARP, site, lanes, address_of(marks))
            for lane in range(32):
                mark = max(mark, marks[lane] if has_lane(lanes, lane) else 0)
            for lane in range(32):
                for result in range(results if has_lane(lanes, lane) else 0):
                    set_mark(registers + slots[1 + result], slots[sizes + result], lane, mark)
        return status(warp)

    return watch
