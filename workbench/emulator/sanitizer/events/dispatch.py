"""The two entry points. Both backends call them by address, for one plane at a time."""

import functools
from typing import Any

from numpy import bool_
from numpy import uint8 as u8

from workbench.core.dtypes import NDArray
from workbench.emulator.intrinsics import at, ballot, blend, call, count_trailing_zeros, hidden, record, scratch
from workbench.emulator.native import Callback, i64, inline, native, outlined
from workbench.emulator.sanitizer.events import clocks, races, undefined
from workbench.emulator.sanitizer.events import state as m
from workbench.emulator.sanitizer.events.counting import count_access, operation, served_together, touch
from workbench.emulator.sanitizer.events.findings import NOWHERE, is_suspect, note, origin, place_in
from workbench.emulator.sanitizer.events.heap import SEAT, entry, give_back_all, halt, take

_UNUSUAL = m.WRITE | m.STRONG | m.PEEK | m.ONE_LANE | m.PENDING | m.COMPLETES | m.RAGGED


@inline
def _area_of(monitor: Any, plane: Any, address: int) -> Any:
    """0 for memory that nothing watches, such as a kernel's parameters."""
    if plane.area and record(plane.area, m.AREA).start <= address < record(plane.area, m.AREA).stop:
        return plane.area
    low, high = 0, monitor.area_count
    while low < high:
        middle = low + high >> 1
        low, high = (middle + 1, high) if at(monitor.starts, i64)[middle] <= address else (low, middle)
    plane.area = at(monitor.areas, i64)[low - 1] if low else 0
    return plane.area if plane.area and address < record(plane.area, m.AREA).stop else 0


@outlined
def _begin_writing(monitor: Any, area: Any) -> None:
    """Reads of a large array are not kept until it is written. If some were missed, the launch must start again."""
    if area.was_read:
        halt(monitor, m.RUN_AGAIN)
    if area.behind:
        races.drop_empty_reads(monitor, record(area.behind, m.AREA))
    area.tracked, area.behind = 1, 0
    if monitor.keeps_old and not area.old:
        area.old = take(monitor, area.stop - area.start)
        for byte in range(area.stop - area.start if area.old else 0):
            at(area.old, u8)[byte] = at(area.start, u8)[byte]


@inline
def _sanitize(
    monitor: Any, plane: Any, area: Any, addresses: Any, lanes: int, width: int, how: int, site: int, marked: int
) -> Any:
    if area.space == m.GLOBAL:
        how |= m.STRONG if how & m.VOLATILE else 0
        if how & m.WRITE:
            _begin_writing(monitor, area)
        elif not area.tracked:
            area.was_read = 1
            return marked
    if area.space != m.LOCAL:
        bits, start = width, area.start
        for lane in range(hidden(32) if area.origin - start & width - 1 or area.space == m.GLOBAL else 0):
            bits |= addresses[lane] - start if lanes >> lane & 1 else 0
        for lane in range(32 if how & m.RAGGED else 0):
            bits |= at(monitor.lengths, u8)[lane] if lanes >> lane & 1 else 0
        if not area.layers or count_trailing_zeros(bits) < area.shift:
            races.narrow(monitor, area, count_trailing_zeros(bits))
    if monitor.halt:
        return marked
    plain = area.space == m.SHARED and not how & _UNUSUAL
    if plain and races.read_shared_quickly(monitor, plane, area, addresses, lanes, width, how, site):
        return marked
    if not how & m.WRITE or how & m.ATOMIC:
        marked = undefined.load(monitor, plane, area, addresses, lanes, width, how, site, marked)
    if how & m.WRITE and not how & m.PENDING:
        undefined.store(monitor, plane, area, addresses, lanes, width, how, site)
    if area.space == m.LOCAL:
        return marked
    if how & m.WRITE:
        races.write(monitor, plane, area, addresses, lanes, width, how, site)
        return marked
    racing = races.read(monitor, plane, area, addresses, lanes, width, how, site)
    return undefined.mark_lanes(monitor, marked, racing & 0xFFFFFFFF, racing >> 32) if racing else marked


@outlined
def _strays(monitor: Any, plane: Any, lanes: int, site: int, marked: int) -> Any:
    """Lanes that load from out of bounds get undefined values."""
    lane = count_trailing_zeros(lanes)
    note(monitor, plane, i64(m.STRAY), site, lane, i64(0), i64(0), NOWHERE)
    if not monitor.check:
        return marked
    allowed = monitor.allowed != 0 and at(monitor.allowed, u8)[site] >> m.STRAY & 1 != 0
    if not allowed and is_suspect(monitor, m.STRAY, site):
        return undefined.mark_lanes(monitor, marked, lanes, i64(m.SUSPECT))
    return undefined.mark_lanes(monitor, marked, lanes, origin(monitor, plane, i64(m.STRAY), site, lane, NOWHERE))


def _access(address: int, addresses_at: int, mask: int, width: int, how: int, site: int) -> int:
    """Comes before the access. A write's bytes are in `monitor.values`. Returns the lanes that load marks."""
    plane, addresses = record(address, m.PLANE), at(addresses_at, i64)
    monitor = record(plane.monitor, m.MONITOR)
    strays, places, inside = monitor.strays & mask, scratch(32, i64), scratch(32, i64)
    left, marked, in_global, in_shared, monitor.strays = mask & ~strays, 0, 0, 0, 0
    while left:
        found = _area_of(monitor, plane, addresses[count_trailing_zeros(left)])
        if not found:
            left &= left - 1
            continue
        area = record(found, m.AREA)
        start, stop = area.start, area.stop
        for lane in range(hidden(32)):
            inside[lane] = (addresses[lane] >= start) & (addresses[lane] < stop)
        lanes = ballot(inside) & left
        left &= ~lanes
        if (monitor.counters or plane.traced) and area.space != m.LOCAL and not how & m.UNSEEN:
            in_global, in_shared = (
                (in_global | lanes, in_shared) if area.space == m.GLOBAL else (in_global, in_shared | lanes)
            )
            modelled = area.origin
            for lane in range(hidden(32)):
                inside[lane] = addresses[lane] - modelled
            blend(places, inside, lanes)
            group = served_together(area.space, places, lanes, width, how) if plane.traced else 0
            for lane in range(32 if plane.traced else 0):
                if lanes >> lane & 1:
                    length = i64(at(monitor.lengths, u8)[lane]) if how & m.RAGGED else width
                    place, thread = (
                        place_in(area, addresses[lane], length),
                        monitor.lane if how & m.ONE_LANE else lane,
                    )
                    touch(monitor, plane, operation(how) | group, site, thread, place, how & m.ASYNCHRONOUS != 0)
        if monitor.check:
            marked = _sanitize(monitor, plane, area, addresses, lanes, width, how, site, marked)
    monitor.steps += i64(plane.traced != 0 and in_global | in_shared != 0)
    for space, lanes in ((m.GLOBAL, in_global), (m.SHARED, in_shared)):
        if lanes and monitor.counters:
            count_access(monitor, site, space, places, lanes, width, how)
    return int(_strays(monitor, plane, strays, site, marked) if strays else marked)


def _event(address: int, what: int, a: int, b: int, c: int, d: int) -> int:
    plane = record(address, m.PLANE)
    monitor = record(plane.monitor, m.MONITOR)
    if what == m.BEGIN:  # the cluster's place among those of the launch, and the flat index of the plane's block
        clocks.begin(monitor, plane, a * monitor.agents)
        plane.traced, chosen = i64(monitor.trace != 0 and not monitor.trace_blocks), at(monitor.trace_blocks, i64)
        for index in range(chosen[0] if monitor.trace_blocks else 0):
            plane.traced |= i64(chosen[1 + index] == b)
    elif what == m.TRACE:  # an op, a site, lanes, and the address of a number for each
        for lane in range(32 if plane.traced else 0):
            if c >> lane & 1:
                touch(monitor, plane, a, b, lane, (0, at(d, i64)[lane], 0), bool_(False))
        monitor.steps += plane.traced
    elif not monitor.check or monitor.halt:
        pass
    elif what == m.SYNC_LANES:  # lanes, and whether they are all that the plane has left
        clocks.sync_lanes(monitor, plane, a, b != 0)
    elif what == m.ARRIVE:  # a gate, and its phase before the arrival
        clocks.arrive(monitor, plane, a, b)
    elif what == m.PASS:  # a gate, its phase now, and whether the plane has waited since it arrived
        clocks.pass_gate(monitor, plane, a, b, c != 0)
    elif what == m.SIGNAL:  # a gate, its phase, and whether WAIT_COPIED covers the copies too
        clocks.signal(monitor, plane, a, b, c != 0)
    elif what == m.WAIT_COPIED:
        clocks.wait_for_copied(monitor, plane)
    elif what == m.FENCE:  # whether it reaches beyond the cluster
        clocks.fence(monitor, plane, a != 0)
    elif what == m.COMMIT_GROUP:
        clocks.commit_group(monitor, plane)
    elif what == m.WAIT_GROUP:  # the groups that may stay in flight
        clocks.wait_for_group(plane, a)
    elif what == m.TAKE_SEAT:  # a place on an SM, which a block gets only when the one before has exited
        clocks.acquire(monitor, plane, entry(monitor, SEAT | a)[1])
    elif what == m.LEAVE_SEAT:
        clocks.fence(monitor, plane, True)
        node = clocks.release(monitor, plane, entry(monitor, SEAT | a)[1])
        entry(monitor, SEAT | a)[1] = node
    elif what == m.NOTE:  # a kind with its use above bit 8, a site, a lane, and an origin or a second site
        note(monitor, plane, a & 255, b, c, d, a >> 8, NOWHERE)
    elif what == m.ORIGIN:  # a kind, a site and a lane; gives the mark
        return int(origin(monitor, plane, a, b, c, NOWHERE))
    return 0


@functools.cache
def entry_points() -> tuple[Callback, Callback]:
    return Callback(_access, "access"), Callback(_event, "event")


@inline
def monitor_of(plane: int) -> Any:
    return record(record(plane, m.PLANE).monitor, m.MONITOR)


@inline
def access(plane: int, addresses: int, mask: int, width: int, how: int, site: int) -> Any:
    return call(monitor_of(plane).access, (plane, addresses, i64(mask), i64(width), i64(how), i64(site)))


@inline
def event(plane: int, what: int, a: int, b: int, c: int, d: int) -> Any:
    return call(monitor_of(plane).event, (plane, i64(what), i64(a), i64(b), i64(c), i64(d)))


@native
def drop(address: int, areas: NDArray, everything: bool) -> None:
    monitor = record(address, m.MONITOR)
    for area in areas:
        races.forget(monitor, record(area, m.AREA))
    if everything:
        give_back_all(monitor)
