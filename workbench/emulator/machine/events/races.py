"""Races. An area is cut into cells as narrow as its narrowest access, and each layer holds one word for each cell.

The layers are the latest plain write; a pair of strong writes, or of writes of the same value, since then; the warps
that wrote that value; the node that strong writes published; and pairs of reads. Shared memory has a pair of reads for
each warp and warpgroup, global memory one in all. A pair is the latest access, and the furthest that it is not after.
"""

from typing import Any

from numpy import int32 as i32
from numpy import uint8 as u8

from workbench.emulator.intrinsics import at, count_trailing_zeros
from workbench.emulator.machine.events import state as m
from workbench.emulator.machine.events.clocks import (
    SEVERAL,
    SITE_SHIFT,
    STRONG,
    TIME_SHIFT,
    acquire,
    agent_of,
    before_plane,
    distance,
    ordered,
    pending_time,
    release,
    rows,
    stamp_of,
    time_of,
)
from workbench.emulator.machine.events.findings import note, place_in
from workbench.emulator.machine.events.heap import give_back, take
from workbench.emulator.native import i64, inline, outlined

WRITE, _OTHER_WRITES, _WRITERS, _NODE, _READS = 0, 1, 3, 4, 5
_WHO_AND_WHEN = -(1 << TIME_SHIFT) | SEVERAL


@inline
def _layer_count(monitor: Any, area: Any) -> Any:
    return _READS + 2 * (monitor.banks if area.space == m.SHARED else 1)


@inline
def _cell_count(area: Any, shift: int) -> Any:
    return (area.stop - area.start + m.LANE_BYTES >> shift) + 1


@inline
def _layer(monitor: Any, area: Any, number: int) -> Any:
    layers = at(area.layers, i64)
    if not layers[number]:
        layers[number] = take(monitor, 8 * _cell_count(area, area.shift))
    return layers[number]


@inline
def get(area: Any, number: int, cell: int) -> Any:
    layer = at(area.layers, i64)[number]
    return at(layer, i64)[cell] if layer else 0


@outlined
def _put(monitor: Any, area: Any, number: int, cell: int, value: int) -> None:
    if get(area, number, cell) != value and _layer(monitor, area, number):
        at(at(area.layers, i64)[number], i64)[cell] = value


@outlined
def narrow(monitor: Any, area: Any, shift: int) -> None:
    """Makes the cells of an area this small."""
    area.layers = area.layers or take(monitor, 8 * _layer_count(monitor, area))
    for number in range(_layer_count(monitor, area) if area.layers else 0):
        old = at(area.layers, i64)[number]
        if old:
            new = at(area.layers, i64)[number] = take(monitor, 8 * _cell_count(area, shift))
            for cell in range(_cell_count(area, shift) if new else 0):
                if at(old, i64)[cell >> area.shift - shift]:
                    at(new, i64)[cell] = at(old, i64)[cell >> area.shift - shift]
            give_back(monitor, old)
    area.shift = shift


@inline
def forget(monitor: Any, area: Any) -> None:
    for number in range(_layer_count(monitor, area) if area.layers else 0):
        give_back(monitor, at(area.layers, i64)[number])
    give_back(monitor, area.layers)
    give_back(monitor, area.old)
    area.layers = area.old = 0


@inline
def cells_of(monitor: Any, area: Any, address: int, lane: int, width: int, how: int) -> Any:
    length = at(monitor.lengths, u8)[lane] if how & m.RAGGED else width
    return range(address - area.start >> area.shift, address - area.start + length >> area.shift)


@inline
def _stamp(monitor: Any, plane: Any, how: int, site: int) -> Any:
    """For lane 0."""
    agent, time = plane.index, pending_time(monitor) if how & m.PENDING else plane.time
    if how & m.BY_GROUP:
        agent, time = plane.group, plane.committed + 1
    elif how & m.BY_SIGNAL:
        agent, time = plane.signal, plane.signal_time
    return stamp_of(monitor, plane.base + agent, time) | site << SITE_SHIFT | (STRONG if how & m.STRONG else 0)


@outlined
def _keep(monitor: Any, plane: Any, area: Any, pair: int, cell: int, mine: int) -> None:
    latest, lane, in_shared = get(area, pair, cell), mine & 31, area.space == m.SHARED
    away = distance(monitor, plane, lane, latest, in_shared) if latest else 0
    if away and away >= distance(monitor, plane, lane, get(area, pair + 1, cell), in_shared):
        _put(monitor, area, pair + 1, cell, latest)
    _put(monitor, area, pair, cell, mine)


@outlined
def _conflict(monitor: Any, plane: Any, area: Any, pair: int, cell: int, mine: int, needs: int) -> Any:
    """The access of a pair, among those with the flags `needs`, that races with this one; or 0."""
    for number in range(pair, pair + 2):
        other = get(area, number, cell)
        races = other != 0 and other & needs == needs and not other & mine & STRONG
        if races and not ordered(monitor, plane, mine & 31, other, area.space == m.SHARED):
            return other
    return 0


@outlined
def _write_under_read(monitor: Any, plane: Any, area: Any, cell: int, mine: int, how: int) -> Any:
    """The write that a read races with, or 0."""
    written, lane, in_shared = get(area, WRITE, cell), mine & 31, area.space == m.SHARED
    other = 0 if ordered(monitor, plane, lane, written, in_shared) else written
    if not written & SEVERAL:
        return other
    if other and get(area, _WRITERS, cell):  # of writes of one value, any will do
        for number in range(_OTHER_WRITES, _OTHER_WRITES + 2):
            also = get(area, number, cell)
            other = 0 if also and ordered(monitor, plane, lane, also, in_shared) else other
        other = 0 if get(area, _WRITERS, cell) >> (plane.index & 63) & 1 else other
    if not how & m.STRONG:
        return other or _conflict(monitor, plane, area, _OTHER_WRITES, cell, mine, i64(STRONG))
    _observe(monitor, plane, area, cell, how)
    return other


@outlined
def _observe(monitor: Any, plane: Any, area: Any, cell: int, how: int) -> None:
    """A strong read has seen the strong writes, so what follows it cannot race with them."""
    for number in range(_OTHER_WRITES, _OTHER_WRITES + 2):
        if get(area, number, cell) & STRONG:
            _put(monitor, area, number, cell, i64(0))
    if how & m.SIGNALS:
        acquire(monitor, plane, get(area, _NODE, cell))


@outlined
def _report(monitor: Any, plane: Any, area: Any, address: int, width: int, mine: int, other: int, how: int) -> bool:
    """Says whether the race is a fault, or one that the user allows."""
    site = mine >> SITE_SHIFT & m.MAX_SITES - 1
    note(monitor, plane, i64(m.RACE), site, mine & 31, other, how, place_in(area, address, width))
    allowed = at(monitor.allowed, u8)
    return not (monitor.allowed and (allowed[site] | allowed[other >> SITE_SHIFT & m.MAX_SITES - 1]) >> m.RACE & 1)


@inline
def read(monitor: Any, plane: Any, area: Any, addresses: Any, lanes: int, width: int, how: int, site: int) -> Any:
    """Returns the lanes that race."""
    in_shared, bank = area.space == m.SHARED, plane.group if how & m.BY_GROUP else plane.index
    pair, stamp = _READS + 2 * bank * in_shared, _stamp(monitor, plane, how, site)
    writes, latest = at(_layer(monitor, area, WRITE), i64), at(_layer(monitor, area, pair), i64)
    earlier = at(_layer(monitor, area, pair + in_shared), i64)
    if monitor.halt:
        return 0
    if in_shared:
        at(plane.times, i32)[bank] = max(at(plane.times, i32)[bank], time_of(monitor, stamp))
    # This warp's stamps since its lanes last met.
    first = stamp_of(monitor, plane.base + plane.index, rows(plane.clock)[plane.index] + 1)
    last = stamp_of(monitor, plane.base + plane.index, pending_time(monitor))
    quick = in_shared and not how & (m.PEEK | m.ONE_LANE | m.COMPLETES)
    trusted = racing = 0
    while lanes:
        lane = count_trailing_zeros(lanes)
        lanes &= lanes - 1
        mine = stamp | (monitor.lane if how & m.ONE_LANE else lane)
        for cell in cells_of(monitor, area, addresses[lane], lane, width, how):
            if writes[cell] & _WHO_AND_WHEN != trusted and not how & m.COMPLETES:
                if not writes[cell] & SEVERAL and before_plane(monitor, plane, writes[cell], in_shared):
                    trusted = writes[cell] & _WHO_AND_WHEN
                else:
                    other = _write_under_read(monitor, plane, area, cell, mine, how)
                    if other and _report(monitor, plane, area, addresses[lane], width, mine, other, how):
                        racing |= 1 << lane
            if quick:
                before = latest[cell]
                if first <= before < last and (before ^ mine) & 31:
                    earlier[cell] = before
                elif last <= before < last + (1 << TIME_SHIFT):
                    continue  # a copy is still reading it
                latest[cell] = mine
            elif how & m.COMPLETES:
                for number in range(pair, pair + 2):
                    if get(area, number, cell) & (-(1 << TIME_SHIFT) | 31) == last | mine & 31:
                        _put(monitor, area, number, cell, mine)
            elif not how & m.PEEK:
                _keep(monitor, plane, area, pair, cell, mine)
    return racing


@outlined
def _same_value(monitor: Any, area: Any, addresses: Any, lanes: int, lane: int, cell: int) -> bool:
    """Whether a lane writes to a cell what is there, or what an earlier lane of this access is about to put there."""
    offset, other = area.start + (cell << area.shift) - addresses[lane], get(area, WRITE, cell) & 31
    together = other < lane and lanes >> other & 1 != 0 and addresses[other] == addresses[lane]
    old = at((monitor.values + m.LANE_BYTES * other if together else addresses[lane]) + offset, u8)
    new = at(monitor.values + m.LANE_BYTES * lane + offset, u8)
    differences = 0
    for byte in range(1 << area.shift):
        differences |= old[byte] ^ new[byte]
    return differences == 0


@outlined
def _write_too(monitor: Any, plane: Any, area: Any, cell: int, mine: int) -> None:
    written = get(area, WRITE, cell)
    first = agent_of(monitor, written) - plane.base
    writers = 1 << (first & 63) | 1 << (plane.index & 63) if 0 <= first < monitor.agents else -1
    _put(monitor, area, i64(_WRITERS), cell, get(area, _WRITERS, cell) | writers)
    _put(monitor, area, i64(WRITE), cell, written | SEVERAL)
    _keep(monitor, plane, area, i64(_OTHER_WRITES), cell, mine)


@outlined
def _write_strongly(monitor: Any, plane: Any, area: Any, cell: int, mine: int, how: int) -> None:
    if how & m.OBSERVES:
        _observe(monitor, plane, area, cell, how)
    _put(monitor, area, i64(WRITE), cell, get(area, WRITE, cell) | SEVERAL)
    _put(monitor, area, i64(_WRITERS), cell, i64(0))
    _keep(monitor, plane, area, i64(_OTHER_WRITES), cell, mine)
    if how & m.SIGNALS:
        node = release(monitor, plane, get(area, _NODE, cell) if how & m.ATOMIC else 0)
        _put(monitor, area, i64(_NODE), cell, node)
        if how & m.OBSERVES:
            plane.acquired = node


@inline
def write(monitor: Any, plane: Any, area: Any, addresses: Any, mask: int, width: int, how: int, site: int) -> None:
    in_shared, stamp, lanes = area.space == m.SHARED, _stamp(monitor, plane, how, site), mask
    writes, readers, reader_count = at(_layer(monitor, area, WRITE), i64), at(monitor.spare, i32), 0
    if monitor.halt:
        return
    for bank in range(monitor.banks if in_shared else 1):  # most have been waited for since their last read
        unsettled = not in_shared or at(plane.times, i32)[bank] > rows(plane.clock)[bank]
        if unsettled and at(area.layers, i64)[_READS + 2 * bank]:
            readers[reader_count], reader_count = _READS + 2 * bank, reader_count + 1
    while lanes:
        lane = count_trailing_zeros(lanes)
        lanes &= lanes - 1
        mine = stamp | (monitor.lane if how & m.ONE_LANE else lane)
        for cell in cells_of(monitor, area, addresses[lane], lane, width, how & ~m.RAGGED):
            written, other = writes[cell], 0
            in_flight = time_of(monitor, written) == pending_time(monitor)
            if in_flight and how & m.COMPLETES:
                writes[cell] = mine
                continue
            if not before_plane(monitor, plane, written, in_shared):
                # Whether two threads' copies bring the same value shows when they end.
                deferred = in_flight and how & m.PENDING != 0 and (written ^ mine) & (-(1 << TIME_SHIFT) | 31) != 0
                other = 0 if deferred or ordered(monitor, plane, mine & 31, written, in_shared) else written
            repeats = other != 0 or (written & SEVERAL != 0 and get(area, _WRITERS, cell) != 0)
            if (
                repeats
                and not in_flight
                and not how & m.STRONG
                and _same_value(monitor, area, addresses, mask, lane, cell)
            ):
                if not how & m.PENDING:
                    _write_too(monitor, plane, area, cell, mine)
                continue
            if written & SEVERAL:
                other = other or _conflict(monitor, plane, area, i64(_OTHER_WRITES), cell, mine, i64(0))
            if other:
                _report(monitor, plane, area, addresses[lane], width, mine, other, how | m.OTHER_WRITES)
            for index in range(reader_count):
                pair = i64(readers[index])
                if before_plane(monitor, plane, get(area, pair, cell), in_shared) and not get(area, pair + 1, cell):
                    continue
                other = _conflict(monitor, plane, area, pair, cell, mine, i64(0))
                if other:
                    _report(monitor, plane, area, addresses[lane], width, mine, other, how)
                if other or not how & m.STRONG:
                    _put(monitor, area, pair, cell, i64(0))
                    _put(monitor, area, pair + 1, cell, i64(0))
            if how & m.STRONG:
                _write_strongly(monitor, plane, area, cell, mine, how)
                continue
            for number in range(_OTHER_WRITES, _READS if written & SEVERAL else 0):
                _put(monitor, area, number, cell, i64(0))
            writes[cell] = mine
