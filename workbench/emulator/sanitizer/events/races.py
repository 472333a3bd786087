"""Finds data races, with shadow memory that remembers the latest accesses to each place.

An area is cut into *cells* as narrow as its narrowest access. Each *layer* of its shadow has one word for each cell,
and is allocated when first needed. The layers hold, in order: the stamp of the latest plain write; a pair of stamps for
the strong writes, or writes of the same value, since then; a mask of the warps that wrote that value; the node that
strong writes published; and pairs of stamps for reads. Shared memory has a pair of reads for each warp and each
warpgroup, and global memory has one pair in all.

A *pair* keeps the latest access and one that is unordered with it, preferring one from further away: another
cluster over another warp, and another warp over another lane. `clocks.py` defines stamps and nodes.
"""

from typing import Any

from numpy import int32 as i32
from numpy import uint8 as u8
from numpy import uint64 as u64

from workbench.emulator.intrinsics import at, count_trailing_zeros, hidden
from workbench.emulator.native import i64, inline, outlined
from workbench.emulator.sanitizer.events import clocks
from workbench.emulator.sanitizer.events import state as m
from workbench.emulator.sanitizer.events.clocks import SEVERAL, SITE_SHIFT, STRONG, TIME_SHIFT, before_warp, ordered
from workbench.emulator.sanitizer.events.findings import is_suspect, note, place_in, race_origin
from workbench.emulator.sanitizer.events.heap import give_back, take

WRITE, _OTHER_WRITES, _WRITERS, _NODE, _READS = 0, 1, 3, 4, 5
_SITE = m.MAX_SITES - 1 << SITE_SHIFT
_WHO_AND_WHEN = -(1 << TIME_SHIFT) | SEVERAL


@inline
def _layer_count(monitor: Any, area: Any) -> Any:
    return _READS + 2 * (monitor.readers if area.space == m.SHARED else 1)


@inline
def _cell_count(area: Any, shift: int) -> Any:
    return (area.stop - area.start + m.LANE_BYTES >> shift) + 1


@outlined
def _new_layer(monitor: Any, area: Any, number: int) -> Any:
    layer = at(area.layers, i64)[number] = take(monitor, 8 * _cell_count(area, area.shift))
    return layer


@inline
def _layer(monitor: Any, area: Any, number: int) -> Any:
    return at(area.layers, i64)[number] or _new_layer(monitor, area, i64(number))


@inline
def get(area: Any, number: int, cell: int) -> Any:
    layer = at(area.layers, i64)[number]
    return at(layer, i64)[cell] if layer else 0


@inline
def _put(monitor: Any, area: Any, number: int, cell: int, value: int) -> None:
    if get(area, number, cell) != value and _layer(monitor, area, number):
        at(at(area.layers, i64)[number], i64)[cell] = value


@outlined
def narrow(monitor: Any, area: Any, shift: int) -> None:
    """Splits an area's cells into cells of 1 << shift bytes."""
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
    """Frees an area's shadow memory."""
    for number in range(_layer_count(monitor, area) if area.layers else 0):
        give_back(monitor, at(area.layers, i64)[number])
    give_back(monitor, area.layers)
    give_back(monitor, area.old)
    area.layers = area.old = 0


@inline
def drop_empty_reads(monitor: Any, area: Any) -> None:
    """Frees an area's layers of reads if they are empty.

    A kernel that works in place leaves them empty, since each write clears the reads before it.
    """
    for number in (_READS + 1, _READS):
        layer, left = at(area.layers, i64)[number] if area.layers else 0, 0
        for cell in range(_cell_count(area, area.shift) if layer else 0):
            left |= at(layer, i64)[cell]
        if left:
            return
        if layer:
            give_back(monitor, layer)
            at(area.layers, i64)[number] = 0


@inline
def cells_of(monitor: Any, area: Any, address: int, lane: int, width: int, how: int) -> Any:
    length = at(monitor.lengths, u8)[lane] if how & m.RAGGED else width
    return range(address - area.start >> area.shift, address - area.start + length >> area.shift)


@inline
def _stamp(monitor: Any, warp: Any, how: int, site: int) -> Any:
    """The stamp of this access for lane 0. Add a lane's number to get that lane's."""
    agent, time = warp.index, clocks.pending_time(monitor) if how & m.PENDING else warp.time
    if how & m.BY_GROUP:
        agent, time = warp.group, warp.committed + 1
    elif how & m.BY_SIGNAL:
        agent, time = warp.signal, warp.signal_time
    return clocks.stamp_of(monitor, warp.base + agent, time) | site << SITE_SHIFT | (STRONG if how & m.STRONG else 0)


@outlined
def _remember_in_pair(monitor: Any, warp: Any, area: Any, pair: int, cell: int, mine: int) -> None:
    """Remembers an access in a pair."""
    latest, lane, in_shared = get(area, pair, cell), mine & 31, area.space == m.SHARED
    away = clocks.distance(monitor, warp, lane, latest, in_shared) if (latest ^ mine) & ~_SITE and latest else 0
    if away and away >= clocks.distance(monitor, warp, lane, get(area, pair + 1, cell), in_shared):
        _put(monitor, area, pair + 1, cell, latest)
    _put(monitor, area, pair, cell, mine)


@outlined
def _conflict(monitor: Any, warp: Any, area: Any, pair: int, cell: int, mine: int, needs: int) -> Any:
    """Returns the stamp in a pair that races with this access, or 0. Only stamps with the flags `needs` count."""
    for number in range(pair, pair + 2):
        other = get(area, number, cell)
        races = other != 0 and other & needs == needs and not other & mine & STRONG
        if races and not ordered(monitor, warp, mine & 31, other, area.space == m.SHARED):
            return other
    return 0


@outlined
def _racing_write(monitor: Any, warp: Any, area: Any, cell: int, mine: int, how: int) -> Any:
    """Returns the stamp of a write that races with this read, or 0."""
    written, lane, in_shared = get(area, WRITE, cell), mine & 31, area.space == m.SHARED
    other = 0 if ordered(monitor, warp, lane, written, in_shared) else written
    if not written & SEVERAL:
        return other
    writers = get(area, _WRITERS, cell)
    if writers:  # If several writes stored the same value, it is enough to be ordered after one.
        any_before = writers >> (warp.index & 63) & 1 != 0
        for number in range(_OTHER_WRITES, _OTHER_WRITES + 2):
            also = get(area, number, cell)
            any_before |= also != 0 and ordered(monitor, warp, lane, also, in_shared)
        if any_before and not how & m.STRONG:
            return 0
    if not how & m.STRONG:
        return other or _conflict(monitor, warp, area, _OTHER_WRITES, cell, mine, i64(STRONG))
    _observe(monitor, warp, area, cell, how)
    return other


@outlined
def _observe(monitor: Any, warp: Any, area: Any, cell: int, how: int) -> None:
    """Forgets the strong writes that a strong read has seen, since what follows the read cannot race with them."""
    for number in range(_OTHER_WRITES, _OTHER_WRITES + 2):
        if get(area, number, cell) & STRONG:
            _put(monitor, area, number, cell, i64(0))
    if how & m.SIGNALS:
        clocks.acquire(monitor, warp, get(area, _NODE, cell))


@outlined
def _report(monitor: Any, warp: Any, area: Any, address: int, width: int, mine: int, other: int, how: int) -> Any:
    """Records a race. Returns the mark to give to a load's value, or 0."""
    site, place = mine >> SITE_SHIFT & m.MAX_SITES - 1, place_in(area, address, width)
    agent = clocks.agent_of(monitor, other) - warp.base
    if area.in_step and agent == warp.index:
        return 0
    if how & m.REPLICATED and not how & m.OTHER_WRITES and area.space == m.GLOBAL and 0 <= agent < monitor.readers:
        return 0 if how & m.WRITE else race_origin(monitor, warp, site, mine & 31, other, how, place)
    note(monitor, warp, i64(m.RACE), site, mine & 31, other, how, place)
    allowed = at(monitor.allowed, u8)
    if monitor.allowed and (allowed[site] | allowed[other >> SITE_SHIFT & m.MAX_SITES - 1]) >> m.RACE & 1:
        return 0
    return m.SUSPECT if not how & (m.WRITE | m.ASYNCHRONOUS | m.PEEK) and is_suspect(monitor, m.RACE, site) else 0


@inline
def _note_shared_read(monitor: Any, warp: Any, how: int, stamp: int) -> Any:
    """Records the time of a reader's latest read of shared memory, and returns the pair for its reads."""
    reader = warp.group if how & m.BY_GROUP else warp.index
    at(warp.times, i32)[reader] = max(at(warp.times, i32)[reader], clocks.time_of(monitor, stamp))
    return _READS + 2 * reader


@inline
def read_shared_quickly(
    monitor: Any, warp: Any, area: Any, addresses: Any, lanes: int, width: int, how: int, site: int
) -> Any:
    """The fast path for the usual shared read, whose bytes are all defined and ordered after their writes.

    For any other read it returns False, and `read` takes over.
    """
    stamp = _stamp(monitor, warp, how, site)
    pair, layers = _note_shared_read(monitor, warp, how, stamp), at(area.layers, i64)
    if not (layers[WRITE] and layers[pair] and _layer(monitor, area, pair + 1)):
        return False
    writes, latest, earlier = at(layers[WRITE], i64), at(layers[pair], i64), at(layers[pair + 1], i64)
    # The range of this warp's stamps since its lanes last synchronised. Those of copies in flight come last.
    first = clocks.stamp_of(monitor, warp.base + warp.index, clocks.rows(warp.clock)[warp.index] + 1)
    in_flight = clocks.stamp_of(monitor, warp.base + warp.index, clocks.pending_time(monitor)) - first
    start, shift, marks, low, high, trusted, before, same = area.start, area.shift, area.marks, 0, 0, 0, 0, 0
    for lane in range(hidden(32)):
        offset, repeats = addresses[lane] - start, addresses[lane] == before
        same, before = same + 1 if repeats else 0, addresses[lane]
        if same > 1 or not lanes >> lane & 1:  # A pair has room for only two lanes that read one address.
            continue
        low, high, cell = low | at(marks + offset, i64)[0], high | at(marks + offset, i64)[1], offset >> shift
        while True:
            if writes[cell] & _WHO_AND_WHEN != trusted:
                trusted = writes[cell] & _WHO_AND_WHEN
                if trusted & SEVERAL or not before_warp(monitor, warp, trusted, True):
                    return False
            kept = latest[cell]
            if u64(kept - first) < u64(in_flight + (1 << TIME_SHIFT)):
                if kept - first >= in_flight:
                    return False
                if kept & 31 != lane:
                    earlier[cell] = kept
            latest[cell], cell = stamp | lane, cell + 1
            if cell << shift >= offset + width:
                break
    return low << 8 * (8 - min(width, 8)) == 0 and (width <= 8 or high == 0)


@inline
def read(monitor: Any, warp: Any, area: Any, addresses: Any, lanes: int, width: int, how: int, site: int) -> Any:
    """Checks and remembers a read.

    The value of a load that races may get a mark, so that its use can be followed. The result's low 32 bits are the
    lanes whose values get one, and the bits above them are the mark.
    """
    stamp, racing = _stamp(monitor, warp, how, site), 0
    pair = _note_shared_read(monitor, warp, how, stamp) if area.space == m.SHARED else _READS
    in_flight = clocks.stamp_of(monitor, warp.base + warp.index, clocks.pending_time(monitor))
    while lanes:
        lane = count_trailing_zeros(lanes)
        lanes &= lanes - 1
        mine = stamp | (monitor.lane if how & m.ONE_LANE else lane)
        for cell in cells_of(monitor, area, addresses[lane], lane, width, how):
            if how & m.COMPLETES:  # A copy's read was checked when it started. Now it only gets its real time.
                for number in range(pair, pair + 2):
                    if get(area, number, cell) & (-(1 << TIME_SHIFT) | 31) == in_flight | mine & 31:
                        _put(monitor, area, number, cell, mine)
                continue
            written = get(area, WRITE, cell)
            if written & SEVERAL or not before_warp(monitor, warp, written, area.space == m.SHARED):
                other = _racing_write(monitor, warp, area, cell, mine, how)
                mark = _report(monitor, warp, area, addresses[lane], width, mine, other, how) if other else 0
                if mark:
                    racing = max(racing >> 32, mark) << 32 | racing & 0xFFFFFFFF | 1 << lane
            if not how & m.PEEK:
                _remember_in_pair(monitor, warp, area, pair, cell, mine)
    return racing


@outlined
def _same_value(monitor: Any, area: Any, addresses: Any, lanes: int, lane: int, cell: int, earlier: int) -> bool:
    """Whether a lane writes to a cell what is there, or what an earlier lane of this access is about to put there."""
    offset, other = area.start + (cell << area.shift) - addresses[lane], earlier & 31
    together = other < lane and lanes >> other & 1 != 0 and addresses[other] == addresses[lane]
    old = at((monitor.values + m.LANE_BYTES * other if together else addresses[lane]) + offset, u8)
    new = at(monitor.values + m.LANE_BYTES * lane + offset, u8)
    differences = 0
    for byte in range(1 << area.shift):
        differences |= old[byte] ^ new[byte]
    return differences == 0


@inline
def _warp_bits(monitor: Any, warp: Any, stamp: int) -> Any:
    """A mask with a bit for this warp and one for the stamp's warp. If that is in another cluster, all bits are set."""
    other = clocks.agent_of(monitor, stamp) - warp.base
    return 1 << (other & 63) | 1 << (warp.index & 63) if 0 <= other < monitor.agents else -1


@outlined
def _remember_same_value(monitor: Any, warp: Any, area: Any, cell: int, mine: int) -> None:
    """Remembers a plain write that stores the value which the cell already holds."""
    written = get(area, WRITE, cell)
    _put(monitor, area, i64(_WRITERS), cell, get(area, _WRITERS, cell) | _warp_bits(monitor, warp, written))
    _put(monitor, area, i64(WRITE), cell, written | SEVERAL)
    _remember_in_pair(monitor, warp, area, i64(_OTHER_WRITES), cell, mine)


@outlined
def _write_strongly(monitor: Any, warp: Any, area: Any, cell: int, mine: int, how: int, joins: bool) -> None:
    """Remembers a strong write. It `joins` the earlier ones if it stores the same value and is unordered with them."""
    writers, latest, monitor.has_atomics = get(area, _WRITERS, cell), get(area, _OTHER_WRITES, cell), 1
    if how & m.OBSERVES:
        _observe(monitor, warp, area, cell, how)
    _put(monitor, area, i64(WRITE), cell, get(area, WRITE, cell) | SEVERAL)
    _put(monitor, area, i64(_WRITERS), cell, writers | _warp_bits(monitor, warp, latest) if joins else 0)
    _remember_in_pair(monitor, warp, area, i64(_OTHER_WRITES), cell, mine)
    if how & m.SIGNALS:
        monitor.signalled = 1
        node = clocks.release(monitor, warp, get(area, _NODE, cell) if how & m.ATOMIC else 0)
        _put(monitor, area, i64(_NODE), cell, node)
        if how & m.OBSERVES:
            warp.acquired = node


@inline
def _unsettled_reads(monitor: Any, warp: Any, area: Any) -> Any:
    """Lists in `monitor.spare` the pairs that may hold a read which is unordered with this warp, and counts them.

    Most readers of shared memory have been waited for since their last read.
    """
    in_shared, count = area.space == m.SHARED, 0
    for reader in range(monitor.readers if in_shared else 1):
        unsettled = not in_shared or at(warp.times, i32)[reader] > clocks.rows(warp.clock)[reader]
        if unsettled and at(area.layers, i64)[_READS + 2 * reader]:
            at(monitor.spare, i32)[count] = _READS + 2 * reader
            count += 1
    return count


@inline
def _decided_later(monitor: Any, written: int, mine: int, how: int) -> Any:
    """Whether two threads' copies are both in flight. Only their completion shows if they bring the same value."""
    both_in_flight = clocks.time_of(monitor, written) == clocks.pending_time(monitor) and how & m.PENDING != 0
    return both_in_flight and (written ^ mine) & (-(1 << TIME_SHIFT) | 31) != 0


@inline
def _is_lone_read(monitor: Any, warp: Any, area: Any, pair: int, cell: int) -> Any:
    """Whether a pair's read cannot be Triton's repeat of another. A recent write may have cleared that other one."""
    written = get(area, WRITE, cell)
    recent = written & SEVERAL != 0 or not before_warp(monitor, warp, written, area.space == m.SHARED)
    return not recent and not get(area, pair + 1, cell)


@inline
def _clear(area: Any, first: int, stop: int, cell: int) -> None:
    """Forgets what a range of layers holds for a cell."""
    for number in range(first, stop):
        if get(area, number, cell):
            at(at(area.layers, i64)[number], i64)[cell] = 0


@inline
def write(monitor: Any, warp: Any, area: Any, addresses: Any, mask: int, width: int, how: int, site: int) -> None:
    """For each cell, checks a write against the earlier writes and then the earlier reads, and remembers it.

    The three steps stay in one function because numba optimises a function together with all that it calls. Another
    level of calls above `_report` and `_conflict` makes a cold checked launch a tenth slower to compile.
    """
    in_shared, stamp, lanes = area.space == m.SHARED, _stamp(monitor, warp, how, site), mask
    writes = at(_layer(monitor, area, WRITE), i64)
    if monitor.halt:
        return
    pair_count = _unsettled_reads(monitor, warp, area)
    while lanes:
        lane = count_trailing_zeros(lanes)
        lanes &= lanes - 1
        mine = stamp | (monitor.lane if how & m.ONE_LANE else lane)
        for cell in cells_of(monitor, area, addresses[lane], lane, width, how & ~m.RAGGED):
            written, other = writes[cell], 0
            in_flight = clocks.time_of(monitor, written) == clocks.pending_time(monitor)
            if in_flight and how & m.COMPLETES:
                writes[cell] = mine
                continue
            if not before_warp(monitor, warp, written, in_shared) and not _decided_later(monitor, written, mine, how):
                other = 0 if ordered(monitor, warp, mine & 31, written, in_shared) else written

            # Unordered writes of the same value are no race.
            repeats = other != 0 or (written & SEVERAL != 0 and get(area, _WRITERS, cell) != 0)
            plain = not in_flight and not how & m.STRONG
            if repeats and plain and _same_value(monitor, area, addresses, mask, lane, cell, written):
                if not how & m.PENDING:
                    _remember_same_value(monitor, warp, area, cell, mine)
                continue
            if written & SEVERAL:
                other = other or _conflict(monitor, warp, area, i64(_OTHER_WRITES), cell, mine, i64(0))
            if other:
                _report(monitor, warp, area, addresses[lane], width, mine, other, how | m.OTHER_WRITES)
            latest = get(area, _OTHER_WRITES, cell) if how & (m.STRONG | m.ATOMIC) == m.STRONG else 0
            joins = latest != 0 and _same_value(monitor, area, addresses, mask, lane, cell, latest)
            joins = joins and (repeats or not ordered(monitor, warp, mine & 31, latest, in_shared))

            for index in range(0 if joins else pair_count):
                pair = i64(at(monitor.spare, i32)[index])
                settled = in_shared and before_warp(monitor, warp, get(area, pair, cell), in_shared)
                if settled and not get(area, pair + 1, cell):
                    continue
                other = _conflict(monitor, warp, area, pair, cell, mine, i64(0))
                if other:
                    flags = how & ~m.REPLICATED if _is_lone_read(monitor, warp, area, pair, cell) else how
                    _report(monitor, warp, area, addresses[lane], width, mine, other, flags)
                if other or not how & m.STRONG:
                    _clear(area, pair, pair + 2, cell)

            if how & m.STRONG:
                _write_strongly(monitor, warp, area, cell, mine, how, joins)
                continue
            if written & SEVERAL:
                _clear(area, i64(_OTHER_WRITES), i64(_READS), cell)
            writes[cell] = mine
