"""The monitor's two entry points, `access` and `event`. Both CPU backends call them for one warp at a time."""

import functools
from typing import Any

from numpy import bool_
from numpy import uint8 as u8

from workbench.core.dtypes import NDArray
from workbench.emulator.intrinsics import (
    at,
    ballot,
    blend,
    call,
    count_ones,
    count_trailing_zeros,
    hidden,
    record,
    scratch,
)
from workbench.emulator.linking import Callback
from workbench.emulator.native import callback, i64, inline, native, outlined
from workbench.emulator.sanitizer.events import clocks, footprints, lifetimes, races, shadow, synchronisation, undefined
from workbench.emulator.sanitizer.events import state as m
from workbench.emulator.sanitizer.events.counting import count_access, operation, served_together, touch
from workbench.emulator.sanitizer.events.findings import NOWHERE, is_suspect, note, origin, place_in
from workbench.emulator.sanitizer.events.heap import ARRIVAL, SEAT, SIGNAL, entry, give_back_all, halt, take

# An access with any of these flags cannot take `races.read_shared_quickly`.
_UNUSUAL = m.WRITE | m.STRONG | m.PEEK | m.ONE_LANE | m.PENDING | m.COMPLETES | m.RAGGED
# Nor can one with any of these take `races.use_own_cells`.
_NOT_PLAIN = _UNUSUAL & ~m.WRITE | m.ASYNC_PROXY | m.ASYNCHRONOUS | m.LINGERS | m.SIGNALS | m.ROWS_OF_BOX


@inline
def _area_of(monitor: Any, warp: Any, address: int) -> Any:
    """The address of the area that holds a host address.

    It is 0 for unwatched memory, such as a kernel's parameters.
    """
    if warp.area and record(warp.area, m.AREA).start <= address < record(warp.area, m.AREA).stop:
        return warp.area
    low, high = 0, monitor.area_count
    while low < high:
        middle = (low + high) >> 1
        low, high = (middle + 1, high) if at(monitor.starts, i64)[middle] <= address else (low, middle)
    warp.area = at(monitor.areas, i64)[low - 1] if low else 0
    return warp.area if warp.area and address < record(warp.area, m.AREA).stop else 0


@outlined
def _begin_writing(monitor: Any, area: Any) -> None:
    """Prepares a global area for its first write.

    Reads of a large array are not remembered until it is written. If any were missed, the launch must start again. It
    may also do so to follow a load, so the area's old bytes are saved.
    """
    if area.was_read:
        halt(monitor, m.RUN_AGAIN)
    if area.behind:
        shadow.drop_empty_reads(monitor, record(area.behind, m.AREA))
    area.tracked, area.behind = 1, 0
    start, size = area.start, area.stop - area.start
    old = area.old = take(monitor, size)
    for byte in range(size if old else 0):
        at(old, u8)[byte] = at(start, u8)[byte]


@outlined
def _sanitize_rows(
    monitor: Any, warp: Any, area: Any, addresses: Any, lanes: int, length: int, how: int, site: int
) -> Any:
    """Remembers an access to the ROWS_OF_BOX, and returns 0. If it may have something to report, it returns `lanes`."""
    rows = addresses, count_ones(lanes), length
    if how & m.SETTLES:
        races.settle(monitor, warp, area, addresses, lanes, length, how, site)
    elif not races.cannot_race(monitor, warp, area, rows, how):
        return lanes
    elif how & m.WRITE:
        for row in range(count_ones(lanes) if area.marks and not how & m.PENDING else 0):
            clocks.zero(area.marks + addresses[row] - area.start, length)
        races.write(monitor, warp, area, addresses, lanes, length, how, site)
    elif not undefined.are_rows_defined(area, rows):
        return lanes
    elif how & m.COMPLETES:
        races.complete_read(monitor, warp, area, addresses, lanes, length, how, site)
    else:
        races.read(monitor, warp, area, addresses, lanes, length, how, site)
    return 0


@outlined
def _takes_rows(monitor: Any, area: Any, addresses: Any, count: int, length: int) -> bool:
    """Whether rows lie one after another in this area, and nothing needs to see them piece by piece."""
    end = area.start
    for row in range(count):
        end = addresses[row] + length if addresses[row] >= end else area.stop + 1
    return not (end > area.stop or area.beside or area.previous or monitor.wanted or monitor.counters or monitor.trace)


@inline
def _sanitize(
    monitor: Any, warp: Any, area: Any, addresses: Any, lanes: int, width: int, how: int, site: int, marked: int
) -> Any:
    """Checks the lanes of an access that fall in one area for undefined values and races.

    Returns the mask `marked`, plus the lanes whose loaded values get a mark.
    """
    is_coalesced = False
    if area.space == m.GLOBAL:
        how |= m.STRONG if how & m.VOLATILE else 0
        is_coalesced = not (how & _NOT_PLAIN or width & (width - 1)) and races.are_spaced(addresses, lanes, width)
        if not how & (m.COMPLETES | m.SETTLES):
            rows, length, as_rows = (1, 32 * width, m.ROWS_OF_BOX) if is_coalesced else (lanes, width, 0)
            footprints.remember(monitor, warp, area, addresses, rows, length, how | as_rows)
            if area.beside or area.previous:
                footprints.check(monitor, warp, area, addresses, lanes, width, how, site)
        if how & m.WRITE and not area.old:
            _begin_writing(monitor, area)
        elif not area.tracked:
            area.was_read = 1
            return marked
    elif area.space == m.SHARED and (area.rank != warp.rank or (how & m.BY_SIGNAL and how & m.ASYNC_PROXY)):
        lane = monitor.lane if how & m.ONE_LANE else count_trailing_zeros(lanes)
        lifetimes.visit(monitor, warp, area.rank, races.stamp_for(monitor, warp, how, site) | lane, how)
    if how & m.SETTLES and not how & m.ROWS_OF_BOX:
        races.settle(monitor, warp, area, addresses, lanes, width, how, site)
        return marked
    if area.space != m.LOCAL:
        # A cell must divide every width and offset. So OR them together, and take the lowest set bit. Offsets in shared
        # memory are already multiples of the width, if the area's start is aligned.
        sizes_and_offsets, start = width, area.start
        is_aligned = area.space == m.SHARED and not (area.origin - start) & (width - 1) and not how & m.ROWS_OF_BOX
        for lane in range(0 if is_aligned else hidden(32)):
            sizes_and_offsets |= addresses[lane] - start if (lanes >> lane) & 1 else 0
        for lane in range(32 if how & m.RAGGED else 0):
            sizes_and_offsets |= at(monitor.lengths, u8)[lane] if (lanes >> lane) & 1 else 0
        if not area.layers or count_trailing_zeros(sizes_and_offsets) < area.shift:
            shadow.narrow(monitor, area, count_trailing_zeros(sizes_and_offsets))
    if monitor.halt:
        return marked
    if how & m.ROWS_OF_BOX:
        return _sanitize_rows(monitor, warp, area, addresses, lanes, width, how, site)
    usual = area.space == m.SHARED and not how & _UNUSUAL and not monitor.wanted
    if usual and races.read_shared_quickly(monitor, warp, area, addresses, lanes, width, how, site):
        return marked
    if (not how & m.WRITE or how & m.ATOMIC) and (area.marks or area.unwritten):
        marked = undefined.load(monitor, warp, area, addresses, lanes, width, how, site, marked)
    if how & m.WRITE and not how & m.PENDING and (area.marks or how & m.MARKED):
        undefined.store(monitor, warp, area, addresses, lanes, width, how, site)
    if area.space == m.LOCAL:
        return marked
    if is_coalesced and not monitor.wanted and races.use_own_cells(monitor, warp, area, addresses[0], width, how, site):
        return marked
    if how & m.WRITE:
        if how & m.SIGNALS:
            synchronisation.before_signal(monitor, warp)
            entry(monitor, SIGNAL | warp.base)[1] = site + 1
        races.write(monitor, warp, area, addresses, lanes, width, how, site)
        if how & m.VOLATILE and area.space == m.GLOBAL:
            synchronisation.note_volatile_store(monitor, warp)
        return marked
    if how & m.COMPLETES:
        races.complete_read(monitor, warp, area, addresses, lanes, width, how, site)
        return marked
    racing = races.read(monitor, warp, area, addresses, lanes, width, how, site)
    return undefined.mark_lanes(monitor, marked, racing & 0xFFFFFFFF, racing >> 32) if racing else marked


@outlined
def _report_strays(monitor: Any, warp: Any, lanes: int, site: int, marked: int) -> Any:
    """Records a load from out of bounds, and marks the values of its lanes as undefined."""
    lane = count_trailing_zeros(lanes)
    note(monitor, warp, i64(m.STRAY), site, lane, i64(0), i64(0), NOWHERE)
    if not monitor.check:
        return marked
    allowed = monitor.allowed != 0 and ((at(monitor.allowed, u8)[site] >> m.STRAY) & 1) != 0
    if not allowed and is_suspect(monitor, m.STRAY, site):
        return undefined.mark_lanes(monitor, marked, lanes, i64(m.SUSPECT))
    return undefined.mark_lanes(monitor, marked, lanes, origin(monitor, warp, i64(m.STRAY), site, lane, NOWHERE))


@outlined
def _measure(
    monitor: Any, warp: Any, area: Any, addresses: Any, places: Any, lanes: int, width: int, how: int, site: int
) -> None:
    """Traces the lanes of an access that fall in one area, and puts their addresses for the counters in `places`."""
    offsets, area_origin = scratch(32, i64), area.origin
    for lane in range(hidden(32)):
        offsets[lane] = addresses[lane] - area_origin
    blend(places, offsets, lanes)
    group = served_together(area.space, places, lanes, width, how) if warp.traced else 0
    for lane in range(32 if warp.traced else 0):
        if (lanes >> lane) & 1:
            place = place_in(area, addresses[lane], m.length_of(monitor, lane, width, how))
            thread = monitor.lane if how & m.ONE_LANE else lane
            touch(monitor, warp, operation(how) | group, site, thread, place, (how & m.ASYNCHRONOUS) != 0)


def _access(warp: Any, addresses_at: int, mask: int, width: int, how: int, site: int) -> int:
    """Counts, traces and checks an access before it is made. Returns the lanes that load undefined bytes.

    The bytes of a write are in `monitor.values`.
    """
    monitor, addresses = record(warp.monitor, m.MONITOR), at(addresses_at, i64)
    # `places` gets each lane's address as the counters see it, aligned as the kernel's is.
    strays, places, per_lane = monitor.strays & mask, scratch(32, i64), scratch(32, i64)
    left, marked, in_global, in_shared, monitor.strays = mask & ~strays, 0, 0, 0, 0
    while left:  # Each round takes the lanes that fall in one area.
        found = _area_of(monitor, warp, addresses[count_trailing_zeros(left)])
        if not found and how & m.ROWS_OF_BOX:
            return mask
        if not found:
            left &= left - 1
            continue
        area = record(found, m.AREA)
        if how & m.ROWS_OF_BOX and not _takes_rows(monitor, area, addresses, count_ones(mask), width):
            return mask
        start, stop = area.start, area.stop
        for lane in range(hidden(32)):
            per_lane[lane] = (addresses[lane] >= start) & (addresses[lane] < stop)
        lanes = ballot(per_lane) & left
        left &= ~lanes
        if (monitor.counters or warp.traced) and area.space != m.LOCAL and not how & m.UNSEEN:
            in_global |= lanes if area.space == m.GLOBAL else 0
            in_shared |= lanes if area.space == m.SHARED else 0
            _measure(monitor, warp, area, addresses, places, lanes, width, how, site)
        if monitor.check:
            marked = _sanitize(monitor, warp, area, addresses, lanes, width, how, site, marked)
    monitor.steps += i64(warp.traced != 0 and (in_global | in_shared) != 0)
    for space, lanes in ((m.GLOBAL, in_global), (m.SHARED, in_shared)):
        if lanes and monitor.counters:
            count_access(monitor, site, space, places, lanes, width, how)
    return int(_report_strays(monitor, warp, strays, site, marked) if strays else marked)


@outlined
def _arrive(monitor: Any, warp: Any, gate: int, phase: int, lanes: int, cause: int, site: int) -> Any:
    """Counts an arrival. If it does not release, `cause` says why. Returns whether the last phase has gone unseen."""
    if monitor.strict and (cause or lanes != m.ALL_LANES):
        entry(monitor, ARRIVAL | (warp.base + warp.index))[1] = (cause or m.ONE_LANE_ARRIVES) | (site << 8)
    row = m.KNOWN if not cause else m.FOR_CLUSTER if monitor.warps > monitor.warps_per_block else m.FOR_BLOCK
    return synchronisation.arrive(monitor, warp, gate, phase, lanes, row)


def _event(warp: Any, what: int, a: int, b: int, c: int, d: int) -> int:
    """Handles anything but an access. The comment on each case lists its arguments."""
    monitor = record(warp.monitor, m.MONITOR)
    if what == m.BEGIN:  # the cluster's position in the launch, and the flat index of the warp's block
        synchronisation.begin(monitor, warp, a * monitor.agents)
        lifetimes.begin(monitor, warp)
        warp.traced, chosen = i64(monitor.trace != 0 and not monitor.trace_blocks), at(monitor.trace_blocks, i64)
        for index in range(chosen[0] if monitor.trace_blocks else 0):  # The list of blocks starts with its length.
            warp.traced |= i64(chosen[1 + index] == b)
    elif what == m.TRACE:  # an op, a site, lanes, and the address of a number for each
        for lane in range(32 if warp.traced else 0):
            if (c >> lane) & 1:
                touch(monitor, warp, a, b, lane, (0, at(d, i64)[lane], 0), bool_(False))
        monitor.steps += warp.traced
    elif not monitor.check or monitor.halt:  # The remaining events matter only to the sanitizer.
        pass
    elif what == m.SYNC_LANES:  # a mask of lanes, and whether they are all of the warp's live lanes
        synchronisation.sync_lanes(monitor, warp, a, b != 0)
    elif what == m.ARRIVE:  # a gate, its phase before the arrival, lanes, and cause | (site << 8): see `_arrive`
        return int(_arrive(monitor, warp, a, b, c, d & 255, d >> 8))
    elif what == m.PASS:  # a gate, its phase now, lanes, and whether the whole warp has only waited since it arrived
        synchronisation.pass_gate(monitor, warp, a, b, c, d != 0)
    elif what == m.SIGNAL:  # a gate, its phase, and whether WAIT_COPIED covers the copies too
        synchronisation.signal(monitor, warp, a, b, c != 0)
    elif what == m.INITIALISE_GATE:  # a gate
        synchronisation.initialise_gate(monitor, warp, a)
    elif what == m.WAIT_COPIED:
        synchronisation.wait_for_copied(monitor, warp)
    elif what == m.FENCE:  # a mask of rows, and lanes
        synchronisation.fence(monitor, warp, b, a)
    elif what == m.COMMIT_GROUP:
        synchronisation.commit_group(monitor, warp)
    elif what == m.WAIT_GROUP:  # the groups that may stay in flight
        synchronisation.wait_for_group(warp, a)
    elif what == m.LAUNCH_DEPENDENTS:
        warp.has_launched = 1
    elif what == m.WAIT_FOR_LAUNCH:  # AFTER_WAIT, and lanes
        synchronisation.follow_launch(monitor, warp, b, a)
    elif what == m.NEEDS_BLOCK:  # the rank of a block that must have started, and a site
        lifetimes.visit(monitor, warp, a, races.stamp_for(monitor, warp, m.PENDING, b), i64(m.PENDING))
    elif what == m.END_BLOCK:
        lifetimes.end_block(monitor, warp)
    elif what == m.TAKE_SEAT:  # a seat, which orders this cluster after the last one that held it
        synchronisation.acquire(monitor, warp, i64(m.ALL_LANES), entry(monitor, SEAT | a)[1], i64(m.ACQUIRES))
    elif what == m.LEAVE_SEAT:  # a seat, and a lane that has just run a fence
        node = synchronisation.release(monitor, warp, b, entry(monitor, SEAT | a)[1])
        entry(monitor, SEAT | a)[1] = node
    elif what == m.NOTE:  # kind | (use << 8), a site, a lane, and a mark or a second site
        note(monitor, warp, a & 255, b, c, d, a >> 8, NOWHERE)
    elif what == m.ORIGIN:  # a kind, a site and a lane; returns the mark
        return int(origin(monitor, warp, a, b, c, NOWHERE))
    return 0


@functools.cache
def entry_points() -> tuple[Callback, Callback]:
    """Compiles `_access` and `_event`. Native code calls them by address, through `access` and `event`."""
    return callback(_access, "access", [m.WATCHED_WARP]), callback(_event, "event", [m.WATCHED_WARP])


@inline
def monitor_of(warp: int) -> Any:
    return record(record(warp, m.WATCHED_WARP).monitor, m.MONITOR)


@inline
def access(warp: int, addresses: int, mask: int, width: int, how: int, site: int) -> Any:
    return call(monitor_of(warp).access, (warp, addresses, i64(mask), i64(width), i64(how), i64(site)))


@inline
def event(warp: int, what: int, a: int, b: int, c: int, d: int) -> Any:
    return call(monitor_of(warp).event, (warp, i64(what), i64(a), i64(b), i64(c), i64(d)))


@native
def drop(address: int, areas: NDArray, everything: bool) -> None:
    """Frees the shadow memory of these areas, and with `everything` the rest of the monitor's heap too."""
    monitor = record(address, m.MONITOR)
    for area in areas:
        shadow.forget(monitor, record(area, m.AREA))
    if everything:
        give_back_all(monitor)
