"""Watchers for loads, stores, atomics and `cp.async`. They run after `locate`, and read the addresses that it found.

The operand `how` holds the access flags of `sanitizer/events/state.py`.
"""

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
    scratch,
)
from workbench.emulator.machine.mbarriers import phase_of
from workbench.emulator.machine.memory import STRAY
from workbench.emulator.native import i64, inline, outlined
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.vm.memory import is_covered, queued
from workbench.emulator.ptx.vm.state import has_lane
from workbench.emulator.ptx.watchers.support import gate_of, next_op, run_op, set_mark, status, sync_warp, watcher
from workbench.emulator.sanitizer.events import state as m
from workbench.emulator.sanitizer.events.batches import copy
from workbench.emulator.sanitizer.events.dispatch import access, event, monitor_of
from workbench.emulator.sanitizer.events.undefined import highest

# When `cp.async` copies end: at a wait, at an issue that finds the queue full, or at `cp.async.mbarrier.arrive`.
AT_WAIT, AT_ISSUE, AT_SIGNAL = range(3)


@inline
def _capture_stored_values(warp: Any, store: int, registers: int, mask: int, values: int) -> None:
    """Runs a store with its addresses pointing into the monitor's buffer, so that the monitor sees the values."""
    located, real = at(registers + s.LOCATED, i64), scratch(32, i64)
    for lane in range(hidden(32)):
        real[lane], located[lane] = located[lane], values + m.LANE_BYTES * lane
    run_op(store, warp, registers, mask)
    blend(located, real, s.ALL_LANES)


@watcher("site", "how", "size", "lanes", mover="callback")
def watch_access(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Reports the load or store that comes next, and moves marks as it will move the data.

    `lanes` is how many lanes give an address, or 0 if the active ones do.

    `mover` is a load or store handler, or 0 if no marks move. It runs on the register file's marks in place of the
    register file. There, the addresses that `locate` would have set always point into `monitor.marks`. So it moves
    marks between that buffer and the registers' marks.
    """
    main = next_op(address_of(op))
    monitor, how = monitor_of(warp.watched), i64(op.how)
    if how & m.WRITE and monitor.check:
        _capture_stored_values(warp, main, registers, mask, monitor.values)
        if warp.tainted and op.mover:
            call(op.mover, (address_of(warp), main, registers + warp.shadow, mask))
            how |= m.MARKED
    if how & m.MATRIX:
        sync_warp(warp)
    monitor.strays, warp.strays = warp.strays, 0
    lanes = (1 << op.lanes) - 1 if op.lanes else mask
    if how & m.LINGERS:  # The arrival that follows will settle this store.
        blend(at(monitor.stored, i64), at(registers + s.LOCATED, i64), s.ALL_LANES)
    marked = access(warp.watched, registers + s.LOCATED, lanes, op.size, how, op.site)
    if how & m.MATRIX:
        sync_warp(warp)
    if not how & m.WRITE and (marked or warp.tainted):
        warp.tainted = 1
        # If the loaded bytes are all defined, zeros must still replace the old marks of the results.
        for word in range(0 if marked else 4 * m.LANE_BYTES):
            at(monitor.marks, i64)[word] = 0
        call(op.mover, (address_of(warp), main, registers + warp.shadow, mask))
    return status(warp)


@watcher("site", "how", "size", "old", "old_size", "exchanges")
def watch_atomic(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Reports an atomic, and gives its result, the register `old`, the mark of the memory that it reads.

    An atomic on undefined memory is a fault, unless it only `exchanges` the value.
    """
    marked = access(warp.watched, registers + s.LOCATED, mask, op.size, op.how, op.site)
    warp.tainted |= marked
    for lane in range(32 if warp.tainted else 0):
        if has_lane(mask, lane):
            staged = at(monitor_of(warp.watched).marks + m.LANE_BYTES * lane, u8)
            mark = highest(staged, op.size) if has_lane(marked, lane) else 0
            set_mark(registers + warp.shadow + op.old, op.old_size, lane, mark)
            if mark and not op.exchanges:
                event(warp.watched, m.NOTE, m.UNDEFINED | (m.TO_ATOMIC << 8), op.site, lane, mark)
    return status(warp)


@outlined
def _watch_copies(warp: Any, first: int, lanes: int, groups_left: int, how: int) -> None:
    """Reports the `cp.async` copies that `finish_copies` would choose, from `first` on in the queue.

    The queue has an entry for each lane's copy. Consecutive entries of one instruction are gathered into one access. A
    new access starts where the site or size changes, or the lane's number does not rise.
    """
    targets, sources, lengths = scratch(32, i64), scratch(32, i64), at(monitor_of(warp.watched).lengths, u8)
    gathered = site = size = ragged = 0
    for index in range(first, warp.copy_count + 1):
        entry = queued(warp, min(index, warp.copy_count - 1))
        past_end = index == warp.copy_count  # This extra round reports the final access.
        if gathered and (past_end or gathered >> entry.owner or entry.site != site or entry.size != size):
            copy(warp.watched, address_of(targets), address_of(sources), i64(32), size, how | ragged, site)
            gathered = ragged = 0
        if not past_end and is_covered(entry, lanes, groups_left):
            for lane in range(0 if gathered else 32):
                targets[lane] = sources[lane] = 0
            stray = entry.source == warp.registers + s.SINK  # `locate` points a load from out of bounds at the sink.
            targets[entry.owner], lengths[entry.owner] = entry.to, entry.present
            sources[entry.owner] = 0 if not entry.present else STRAY if stray else entry.source
            ragged |= m.RAGGED if 0 < entry.present < entry.size else 0
            gathered, site, size = gathered | 1 << entry.owner, entry.site, entry.size


@watcher()
def watch_issued_copies(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Runs after a `cp.async`, and reports that its copies have started."""
    warp.strays = 0
    _watch_copies(warp, warp.copy_count - count_ones(mask), mask, i64(-1), i64(m.PENDING))
    return status(warp)


@watcher("when", "groups_left")
def watch_ending_copies(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Reports the copies that the next micro-op will carry out."""
    when, how = op.when, m.COMPLETES
    if when == AT_SIGNAL:
        mbarrier = at(registers + s.LOCATED, i64)[count_trailing_zeros(mask)]
        event(warp.watched, m.SIGNAL, gate_of(warp, mbarrier), phase_of(at(mbarrier, i64)[0]), 1, 0)
        how |= m.BY_SIGNAL
    elif when == AT_WAIT:
        event(warp.watched, m.WAIT_COPIED, 0, 0, 0, 0)
    if when != AT_ISSUE or warp.copy_count + 32 > s.MAX_COPIES:
        _watch_copies(warp, i64(0), s.ALL_LANES if when == AT_ISSUE else mask, i64(op.groups_left), how)
    return status(warp)
