"""Watchers that follow undefined values, and the results of wgmmas that are still in flight, through registers."""

from typing import Any

from numpy import int32 as i32
from numpy import uint8 as u8
from numpy import uint32 as u32

from workbench.emulator.arithmetic.meaning import Meaning
from workbench.emulator.intrinsics import address_of, at, call, count_trailing_zeros, hidden, record, scratch, table
from workbench.emulator.native import i64, inline, outlined
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.vm.effects import Effects
from workbench.emulator.ptx.vm.handlers import DECLARED, Body, handler_family
from workbench.emulator.ptx.vm.state import OK, has_lane
from workbench.emulator.ptx.watchers.support import any_marks, mark_of, next_op, run_op, set_mark, status, watcher
from workbench.emulator.sanitizer.events import state as m
from workbench.emulator.sanitizer.events.dispatch import event

ROUTED = 0  # As the operand `parts` of `propagate`, this says that an operation only picks and moves bits.
_REGISTER_BYTES = 256  # the widest register: 32 lanes of 8 bytes
_LANEWISE = DECLARED["lanewise"].record
# A collective's watcher names its registers, so that `rendezvous.py` can gather them as it does the collective's own.
_TOGETHER = Effects("collective", "none", converges=True)
_SHUFFLE = m.TRACED.index("shuffle")
_SYNCWARP = m.TRACED.index("syncwarp")


@outlined
def _route(warp: Any, op: Any, registers: int, mask: int) -> None:
    """Finds which bytes of a result depend on undefined bytes, by running the operation twice on copies of its sources.

    The undefined bytes are all zeros the first time, and all ones the second. Bytes that differ are undefined.
    """
    trial = scratch(1536, u8)  # a register file with the two results, and then the four sources
    trial_op = record(address_of(scratch(16, i32)), _LANEWISE)
    trial_op.a, trial_op.b, trial_op.c, trial_op.d = (
        2 * _REGISTER_BYTES,
        3 * _REGISTER_BYTES,
        4 * _REGISTER_BYTES,
        5 * _REGISTER_BYTES,
    )
    sources, sizes, size, shadow = table(op, op.sources), table(op, op.sizes), i64(op.size), warp.shadow
    operation = record(next_op(address_of(op)), s.HEADER).handler
    for ones in range(2):
        for position in range(op.count):
            source, width = registers + sources[position], sizes[position]
            filler = 1 if width == 1 and size == 1 else 255  # A predicate holds 0 or 1.
            for byte in range(32 * width):
                value = ones * filler if at(source + shadow, u8)[byte] else at(source, u8)[byte]
                trial[_REGISTER_BYTES * (2 + position) + byte] = value
        trial_op.result = _REGISTER_BYTES * ones
        call(operation, (address_of(warp), address_of(trial_op), address_of(trial), s.ALL_LANES))
    for lane in range(32):
        if has_lane(mask, lane):
            mark = selector_mark = 0
            for position in range(op.count):
                found = mark_of(registers + shadow + sources[position], sizes[position], lane)
                mark, selector_mark = max(mark, found), max(selector_mark, found if position >= op.data_count else 0)
            for byte in range(size * lane, size * lane + size):
                # An undefined selector makes the whole result undefined.
                differs = trial[byte] != trial[_REGISTER_BYTES + byte]
                at(registers + shadow + op.result, u8)[byte] = mark if differs or selector_mark else 0


@watcher("result", "size", "parts", "count", "data_count", sources=["number"], sizes=["number"])
def propagate(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Gives a result the marks of its `count` sources. With no sources, it marks the result as defined.

    A value has `parts` that are computed independently, such as the halves of an f16x2. If that is ROUTED, the first
    `data_count` sources supply the bits and the others select them.
    """
    if not warp.tainted:
        return OK
    marks, parts, size, marked = registers + warp.shadow, i64(op.parts), i64(op.size), False
    sources, sizes = table(op, op.sources), table(op, op.sizes)
    for position in range(op.count):
        marked |= any_marks(marks + sources[position], i64(sizes[position]))
    if marked and parts == ROUTED:
        _route(warp, op, registers, mask)
    elif marked or any_marks(marks + op.result, size):
        parts = max(parts, 1)
        for part in range(32 * parts):
            if has_lane(mask, part // parts):
                mark = 0
                for position in range(op.count):
                    mark = max(mark, mark_of(marks + sources[position], sizes[position] // parts, part))
                set_mark(marks + op.result, size // parts, part, mark)
    return OK


@watcher("site", "use", "register", "size", "lanes")
def require(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Reports an undefined value in a register.

    `use` is what the kernel uses it for, such as `TO_ADDRESS`. The first `lanes` lanes are checked, or the active ones
    if that is 0.
    """
    marks = registers + warp.shadow + op.register
    if not warp.tainted or not any_marks(marks, i64(op.size)):
        return OK
    lanes, reported = (1 << op.lanes) - 1 if op.lanes else mask, 0
    for lane in range(32):
        mark = mark_of(marks, i64(op.size), lane) if has_lane(lanes, lane) else 0
        if mark and mark != reported:
            reported = mark
            event(warp.watched, m.NOTE, m.UNDEFINED | (op.use << 8), op.site, lane, mark)
    return status(warp)


@watcher("origin", "count", unset=["number"], sizes=["number"], sites=["number"])
def mark_unset(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Marks registers that may be read unset. `origin` is the kind of mark, and `sites` has a line for each."""
    for position in range(op.count):
        mark = event(warp.watched, m.ORIGIN, op.origin, table(op, op.sites)[position], 0, 0)
        if mark != m.UNKNOWN_ORIGIN:  # That mark would hide the kind UNSET, whose branches are harmless.
            warp.tainted |= mark
            marks = registers + warp.shadow + table(op, op.unset)[position]
            set_mark(marks, 32 * i64(table(op, op.sizes)[position]), 0, mark)
    return OK


@watcher()
def move_marks(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Runs the next micro-op, which only moves data, on the marks."""
    if warp.tainted:
        run_op(next_op(address_of(op)), warp, registers + warp.shadow, mask)
    return OK


@watcher("site", "result", "copies", "count", sources=["number"])
def follow_flight(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Reports the use of a wgmma's result before its wait. A micro-op that only `copies` the value is allowed.

    Each register that may hold such a result has a *flight word*, with the wgmma's group from bit 16 up and its site
    below. `sources` and `result` are offsets of these words, and `result` is 0 if it has none.
    """
    newest = 0
    for position in range(op.count):
        newest = max(newest, at(registers + table(op, op.sources)[position], i64)[0])
    if op.result:
        at(registers + op.result, i64)[0] = newest if op.copies else 0
    if op.copies or newest >> 16 <= warp.landed:
        return OK
    event(warp.watched, m.NOTE, m.IN_FLIGHT, op.site, count_trailing_zeros(mask), newest & 0xFFFF)
    return status(warp)


@inline
def _check_members(warp: Any, members: Any, mask: int, site: int) -> None:
    """Reports a lane that is missing from its own member mask, or whose members pass a different mask."""
    first, differences = members[count_trailing_zeros(mask)], u32(0)
    for lane in range(hidden(32)):
        differences |= members[lane] ^ first if has_lane(mask, lane) else u32(0)
    # Usually all active lanes pass one mask that names them all, and this loop is skipped.
    for lane in range(32 if differences or mask & ~i64(first) else 0):
        if has_lane(mask, lane) and not has_lane(members[lane], lane):
            event(warp.watched, m.NOTE, m.OWN_LANE_MISSING, site, lane, 0)
            return
        for other in range(32 if has_lane(mask, lane) else 0):
            if has_lane(mask & members[lane], other) and (members[other] ^ members[lane]) & warp.live:
                event(warp.watched, m.NOTE, m.MASKS_DIFFER, site, lane, 0)
                return


@handler_family(
    _TOGETHER,
    "site",
    "check",
    members="control",
    d_marks="result",
    p_marks="result",
    a_marks="data",
    b_marks="data",
    c_marks="data",
    b="data",
    c="data",
)
def watch_shuffle(source: Meaning) -> Body:
    """Traces a shuffle. With `check` it also moves the marks, and marks a value that comes from an absent lane.

    The operands have the PTX manual's names: `a` is the value, `b` and `c` select its lane, and `d` and `p` are the
    results. `source` computes the lane to read from.
    """
    source_of = source.function

    def watch(warp: Any, op: Any, registers: int, mask: int) -> int:
        sources = scratch(32, i64)
        members, b, c = at(registers + op.members, u32), at(registers + op.b, i32), at(registers + op.c, i32)
        absent, site, results, common = 0, i64(op.site), scratch(32, u32), u32(mask)
        for lane in range(hidden(32)):
            common = u32(common & members[lane])
        if common == s.ALL_LANES and not warp.tainted and not record(warp.watched, m.WATCHED_WARP).traced:
            return status(warp)
        for lane in range(hidden(32)):
            found = source_of(i32(lane), b[lane], c[lane])
            sources[lane] = found if found >= 0 else lane
            absent |= i64(not has_lane(mask & members[lane], sources[lane])) << lane
        if record(warp.watched, m.WATCHED_WARP).traced:
            event(warp.watched, m.TRACE, _SHUFFLE, site, mask, address_of(sources))
        if not op.check:
            return status(warp)
        _check_members(warp, members, mask, site)
        mark = event(warp.watched, m.ORIGIN, m.ABSENT, site, 0, 0) if absent & mask else 0
        warp.tainted |= mark
        for lane in range(32 if warp.tainted else 0):
            selector_mark = max(mark_of(registers + op.b_marks, 4, lane), mark_of(registers + op.c_marks, 4, lane))
            for_all_bytes = max(selector_mark, mark if has_lane(absent, lane) else 0)
            # Multiplying by 0x01010101 repeats a mark in all four bytes.
            results[lane] = (
                for_all_bytes * 0x01010101 if for_all_bytes else at(registers + op.a_marks, u32)[sources[lane]]
            )
        for lane in range(32 if warp.tainted else 0):
            if has_lane(mask, lane):
                at(registers + op.d_marks, u32)[lane], at(registers + op.p_marks, u8)[lane] = results[lane], 0
        return status(warp)

    return watch


@handler_family(
    _TOGETHER,
    "d_size",
    "p_size",
    "a_size",
    "site",
    members="control",
    d_marks="result",
    p_marks="result",
    a_marks="data",
)
def watch_collective(has_result: bool, has_source: bool) -> Body:
    """Marks the results of a vote, match or reduction if any member's source is marked. Absent operands have size 0.

    Without a result the instruction is `__syncwarp`, which orders the lanes.
    """

    def watch(warp: Any, op: Any, registers: int, mask: int) -> int:
        members, marks = at(registers + op.members, u32), scratch(32, i64)
        _check_members(warp, members, mask, i64(op.site))
        for lane in range(32):
            marks[lane] = mark_of(registers + op.a_marks, op.a_size, lane) if has_source and warp.tainted else 0
        left = mask
        while left and (warp.tainted or not has_result):
            # Each round takes the lowest lane that is left, and the active members of its mask.
            lanes, mark = (i64(members[count_trailing_zeros(left)]) | (left & -left)) & mask, 0
            left &= ~lanes
            if not has_result:
                event(warp.watched, m.SYNC_LANES, lanes, lanes == warp.live, 0, 0)
                event(warp.watched, m.TRACE, _SYNCWARP, op.site, lanes, address_of(marks))
            for lane in range(32):
                mark = max(mark, marks[lane] if has_lane(lanes, lane) else 0)
            for lane in range(32 if has_result else 0):
                if has_lane(lanes, lane):
                    set_mark(registers + op.d_marks, op.d_size, lane, mark)
                    set_mark(registers + op.p_marks, op.p_size, lane, mark)
        return status(warp)

    return watch
