"""Loads, stores, atomics and `cp.async`. The row before has located them."""

from typing import Any

from numpy import uint8 as u8

from workbench.emulator.intrinsics import (
    address_of,
    at,
    blend,
    call,
    count_ones,
    count_trailing_zeros,
    hidden,
    record,
    scratch,
)
from workbench.emulator.machine.mbarriers import phase_of
from workbench.emulator.machine.memory import STRAY
from workbench.emulator.native import i64, inline, outlined
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.vm.handlers import Body, handler
from workbench.emulator.ptx.vm.state import cube_of, has_lane, operands
from workbench.emulator.ptx.watchers.support import gate_of, next_row, run_row, set_mark, status, sync_warp
from workbench.emulator.sanitizer.events import state as m
from workbench.emulator.sanitizer.events.batches import copy
from workbench.emulator.sanitizer.events.dispatch import access, event, monitor_of
from workbench.emulator.sanitizer.events.undefined import highest

AT_WAIT, AT_ISSUE, AT_SIGNAL = range(3)  # when copies end: the second makes room in a full queue


@inline
def _stage_values(address: int, row: int, registers: int, mask: int, values: int) -> None:
    """Runs a store towards the monitor's buffer."""
    located, real = at(registers + s.LOCATED, i64), scratch(32, i64)
    for lane in range(hidden(32)):
        real[lane], located[lane] = located[lane], values + m.LANE_BYTES * lane
    run_row(row, address, registers, mask)
    blend(located, real, s.ALL_LANES)


@outlined
def _require_owners(warp: Any, lanes: int, site: int) -> None:
    """A block's shared memory goes when its last thread exits."""
    cluster = record(warp.cluster, s.CLUSTER)
    for lane in range(32 if cluster.cube_count > 1 else 0):
        offset = at(warp.registers + s.LOCATED, i64)[lane] - cluster.shared
        in_shared = has_lane(lanes, lane) and 0 <= offset < cluster.cube_count * cluster.shared_size
        if in_shared and not cube_of(cluster, offset // cluster.shared_size).live_warps:
            event(warp.plane, m.NOTE, m.OWNER_GONE, site, lane, 0)


@handler
def watch_access() -> Body:
    """Operands: a site, how, the size, 0 or a count of lanes, and in two the handler that moves marks, or 0.

    Among the marks, the located addresses always point into the monitor's buffer.
    """

    def watch(address: int, row: int, registers: int, mask: int) -> int:
        warp, slots, main = record(address, s.WARP), operands(row), next_row(row)
        monitor, how = monitor_of(warp.plane), i64(slots[1])
        mover = i64(slots[5]) << 32 | i64(slots[4]) & s.ALL_LANES
        if how & m.WRITE and monitor.check:
            _stage_values(address, main, registers, mask, monitor.values)
            if warp.tainted and mover:
                call(mover, (address, main, registers + warp.shadow, mask))
                how |= m.MARKED
        if how & m.MATRIX:
            sync_warp(warp)
        monitor.strays, warp.strays = warp.strays, 0
        lanes = (1 << slots[3]) - 1 if slots[3] else mask
        _require_owners(warp, lanes, i64(slots[0]))
        marked = access(warp.plane, registers + s.LOCATED, lanes, slots[2], how, slots[0])
        if how & m.MATRIX:
            sync_warp(warp)
        if not how & m.WRITE and (marked or warp.tainted):
            warp.tainted = 1
            for word in range(0 if marked else 4 * m.LANE_BYTES):
                at(monitor.marks, i64)[word] = 0
            call(mover, (address, main, registers + warp.shadow, mask))
        return status(warp)

    return watch


@handler
def watch_atomic() -> Body:
    """Operands: a site, how, the size of the vector and of an element, and whether it ignores the old value."""

    def watch(address: int, row: int, registers: int, mask: int) -> int:
        warp, slots, old = record(address, s.WARP), operands(row), operands(next_row(row))[0]
        _require_owners(warp, mask, i64(slots[0]))
        marked = access(warp.plane, registers + s.LOCATED, mask, slots[2], slots[1], slots[0])
        warp.tainted |= marked
        for lane in range(32 if warp.tainted else 0):
            if has_lane(mask, lane):
                staged = at(monitor_of(warp.plane).marks + m.LANE_BYTES * lane, u8)
                mark = highest(staged, slots[2]) if has_lane(marked, lane) else 0
                set_mark(registers + warp.shadow + old, slots[3], lane, mark)
                if mark and not slots[4]:
                    event(warp.plane, m.NOTE, m.UNDEFINED | m.TO_ATOMIC << 8, slots[0], lane, mark)
        return status(warp)

    return watch


@outlined
def _watch_copies(warp: Any, first: int, lanes: int, groups_left: int, how: int) -> None:
    """Those in the queue from `first` on that `finish_copies` would choose, an instruction's at a time."""
    targets, sources, lengths = scratch(32, i64), scratch(32, i64), at(monitor_of(warp.plane).lengths, u8)
    gathered = site = size = 0
    for index in range(first, warp.copy_count + 1):
        entry, last = (
            record(warp.copies + min(index, warp.copy_count - 1) * s.COPY_BYTES, s.COPY),
            index == warp.copy_count,
        )
        if gathered and (last or gathered >> entry.lane or entry.site != site or entry.size != size):
            copy(warp.plane, address_of(targets), address_of(sources), i64(32), size, how | m.RAGGED, site)
            gathered = 0
        if not last and has_lane(lanes, entry.lane) and entry.group > groups_left:
            for lane in range(0 if gathered else 32):
                targets[lane] = sources[lane] = 0
            stray = entry.source == warp.registers + s.SINK
            targets[entry.lane], lengths[entry.lane] = entry.to, entry.present
            sources[entry.lane] = 0 if not entry.present else STRAY if stray else entry.source
            gathered, site, size = gathered | 1 << entry.lane, entry.site, entry.size


@handler
def watch_issued_copies() -> Body:
    """After the row. Operand: a site."""

    def watch(address: int, row: int, registers: int, mask: int) -> int:
        warp = record(address, s.WARP)
        first, warp.strays = warp.copy_count - count_ones(mask), 0
        for index in range(first, warp.copy_count):
            record(warp.copies + index * s.COPY_BYTES, s.COPY).site = operands(row)[0]
        _watch_copies(warp, first, mask, i64(-1), i64(m.PENDING))
        return status(warp)

    return watch


@handler
def watch_ending_copies() -> Body:
    """Operands: when, and the groups that stay in flight."""

    def watch(address: int, row: int, registers: int, mask: int) -> int:
        warp, when, how = record(address, s.WARP), operands(row)[0], m.COMPLETES
        if when == AT_SIGNAL:
            mbarrier = at(registers + s.LOCATED, i64)[count_trailing_zeros(mask)]
            event(warp.plane, m.SIGNAL, gate_of(warp, mbarrier), phase_of(at(mbarrier, i64)[0]), 1, 0)
            how |= m.BY_SIGNAL
        elif when == AT_WAIT:
            event(warp.plane, m.WAIT_COPIED, 0, 0, 0, 0)
        if when != AT_ISSUE or warp.copy_count + 32 > s.MAX_COPIES:
            _watch_copies(warp, i64(0), s.ALL_LANES if when == AT_ISSUE else mask, i64(operands(row)[1]), how)
        return status(warp)

    return watch
