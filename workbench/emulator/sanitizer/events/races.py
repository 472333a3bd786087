"""Finds data races, by comparing each access with the earlier ones that the shadow memory remembers.

`shadow.py` defines cells, layers and pairs, `clocks.py` stamps, and `nodes.py` nodes. Below, `mine` is the stamp of the
access that is being checked.
"""

from typing import Any

from numpy import int32 as i32
from numpy import uint8 as u8
from numpy import uint64 as u64

from workbench.emulator.intrinsics import at, count_trailing_zeros, hidden
from workbench.emulator.native import i64, inline, outlined
from workbench.emulator.sanitizer.events import clocks, lifetimes, synchronisation
from workbench.emulator.sanitizer.events import state as m
from workbench.emulator.sanitizer.events.clocks import PROXIED, SEVERAL, SITE_SHIFT, STRONG, TIME_SHIFT
from workbench.emulator.sanitizer.events.findings import is_suspect, note, place_in, race_origin
from workbench.emulator.sanitizer.events.order import before_warp, distance, knows, ordered, was_announced
from workbench.emulator.sanitizer.events.shadow import (
    NODE,
    OTHER_WRITES,
    READS,
    WRITE,
    WRITERS,
    cells_of,
    clear,
    get,
    layer_of,
    put,
)
from workbench.emulator.sanitizer.events.undefined import are_defined

# Masks for parts of a stamp: its site; its agent, time, SEVERAL and PROXIED; and its agent, time and lane.
_SITE = (m.MAX_SITES - 1) << SITE_SHIFT
_WHO_AND_WHEN = -(1 << TIME_SHIFT) | SEVERAL | PROXIED
_LANE_AND_WHEN = -(1 << TIME_SHIFT) | 31
_FURTHEST = 3  # the `distance` of another cluster


@inline
def stamp_for(monitor: Any, warp: Any, how: int, site: int) -> Any:
    """The stamp of this access for lane 0. Add a lane's number to get that lane's."""
    agent, time = warp.index, clocks.pending_time(monitor) if how & m.PENDING else warp.time
    if how & m.LINGERS:
        time = clocks.lingering_time(monitor)
    elif how & m.BY_GROUP:
        agent, time = warp.group, warp.committed + 1
    elif how & m.BY_SIGNAL:
        agent, time = warp.signal, warp.signal_time
    # Triton and CuTe give the results of cp.async to wgmma without a proxy fence.
    flags = PROXIED if how & (m.ASYNC_PROXY | m.PROXIED | (0 if monitor.strict else m.ASYNCHRONOUS)) else 0
    if how & m.STRONG:
        flags |= STRONG | (clocks.IN_BLOCK if how & m.IN_BLOCK else clocks.IN_CLUSTER if how & m.IN_CLUSTER else 0)
    return clocks.stamp_of(monitor, warp.base + agent, time) | (site << SITE_SHIFT) | flags


@inline
def _bridge(monitor: Any, area: Any, how: int) -> Any:
    """The row of the proxy fence that this access needs after a generic one, or KNOWN if it needs none."""
    if not how & m.ASYNC_PROXY or (how & m.WRITE and not monitor.strict):
        return m.KNOWN
    return m.FOR_MAPS if how & m.TENSOR_MAP else m.FOR_ASYNC_SHARED if area.space == m.SHARED else m.FOR_ASYNC_GLOBAL


@inline
def _in_each_others_scope(monitor: Any, warp: Any, mine: int, other: int) -> Any:
    """Whether two accesses are both strong, each at a scope that includes the other's thread. Those never race."""
    agent, scopes = clocks.agent_of(monitor, other) - warp.base, mine | other
    if scopes & clocks.IN_BLOCK:
        return (mine & other & STRONG) != 0 and agent // monitor.warps_per_block == warp.rank
    return (mine & other & STRONG) != 0 and (not scopes & clocks.IN_CLUSTER or 0 <= agent < monitor.agents)


@outlined
def _remember_in_pair(monitor: Any, warp: Any, area: Any, pair: int, cell: int, mine: int) -> None:
    """Makes `mine` the latest access of a pair.

    The one that it displaces takes the second place, if it is unordered with `mine` and at least as far away as the
    access there.
    """
    latest, lane, in_shared = get(area, pair, cell), mine & 31, area.space == m.SHARED
    away = distance(monitor, warp, lane, latest, in_shared) if (latest ^ mine) & ~_SITE and latest else 0
    if away == _FURTHEST or (away and away >= distance(monitor, warp, lane, get(area, pair + 1, cell), in_shared)):
        put(monitor, area, pair + 1, cell, latest)
    put(monitor, area, pair, cell, mine)


@outlined
def _conflict(monitor: Any, warp: Any, area: Any, pair: int, cell: int, mine: int, needs: int, bridge: int) -> Any:
    """Returns the stamp in a pair that races with this access, or 0. Only stamps with the flags `needs` count."""
    for number in range(pair, pair + 2):
        other = get(area, number, cell)
        races = other != 0 and (other & needs) == needs and not _in_each_others_scope(monitor, warp, mine, other)
        if races and not ordered(monitor, warp, mine & 31, other, area.space == m.SHARED, bridge):
            return other
    return 0


@outlined
def _racing_write(monitor: Any, warp: Any, area: Any, cell: int, mine: int, how: int) -> Any:
    """Returns the stamp of a write that races with this read, or 0."""
    written, lane, in_shared = get(area, WRITE, cell), mine & 31, area.space == m.SHARED
    if how & m.NON_COHERENT:  # No order helps, since a write does not update the cache that this load goes through.
        return written & ~SEVERAL or get(area, OTHER_WRITES, cell)
    bridge = _bridge(monitor, area, how)
    other = 0 if ordered(monitor, warp, lane, written, in_shared, bridge) else written & ~SEVERAL
    if other and how & m.PEEK and knows(monitor, warp, lane, i64(m.INITIALISED), other):
        return 0
    if not written & SEVERAL:
        return other
    writers = get(area, WRITERS, cell)
    if writers:  # If several writes stored the same value, it is enough to be ordered after one.
        any_before = ((writers >> (warp.index & 63)) & 1) != 0 and bridge == m.KNOWN
        for number in range(OTHER_WRITES, OTHER_WRITES + 2):
            also = get(area, number, cell)
            any_before |= also != 0 and ordered(monitor, warp, lane, also, in_shared, bridge)
        if any_before and not how & m.STRONG:
            return 0
    other = other or _conflict(monitor, warp, area, i64(OTHER_WRITES), cell, mine, i64(STRONG), bridge)
    if not how & m.STRONG:
        return other
    # A volatile load may be stale if a flag without a release has announced the store. A load that polls tries again.
    is_volatile_data = (how & (m.VOLATILE | m.POLLS)) == m.VOLATILE and monitor.has_volatiles != 0
    latest = get(area, OTHER_WRITES, cell) if is_volatile_data and not other else 0
    if latest and was_announced(monitor, warp, lane, latest):
        other = 0 if ordered(monitor, warp, lane, latest, in_shared, bridge) else latest
    _observe(monitor, warp, area, cell, mine, how)
    return other


@outlined
def _observe(monitor: Any, warp: Any, area: Any, cell: int, mine: int, how: int) -> None:
    """Lets a strong read see a cell's strong writes, and acquire what they published.

    Their stamps are forgotten, since what follows the read cannot race with them.
    """
    for number in range(OTHER_WRITES, OTHER_WRITES + 2):
        if get(area, number, cell) & STRONG:
            put(monitor, area, number, cell, i64(0))
    if how & m.SIGNALS:
        monitor.has_observed = 1
        monitor.observed_at = warp.waited_at = clocks.site_of(mine)
        synchronisation.acquire(monitor, warp, 1 << (mine & 31), get(area, NODE, cell), how)
        if area.space == m.SHARED and area.rank == warp.rank:
            lifetimes.excuse_signals(monitor, warp)


@outlined
def _report(monitor: Any, warp: Any, area: Any, address: int, width: int, mine: int, other: int, how: int) -> Any:
    """Records a race. Returns the mark to give to a load's value, or 0."""
    site, place = clocks.site_of(mine), place_in(area, address, width)
    agent = clocks.agent_of(monitor, other) - warp.base  # the other agent, numbered within this cluster
    if area.in_step and agent == warp.index:
        return 0
    # A Triton thread may repeat another's load and drop the value. So within a cluster, a load that races with an
    # earlier write is only marked, and is reported if its value is used. A write that races with an earlier load is let
    # pass.
    if how & m.REPLICATED and not how & m.OTHER_WRITES and area.space == m.GLOBAL and 0 <= agent < monitor.readers:
        return 0 if how & m.WRITE else race_origin(monitor, warp, site, mine & 31, other, how, place)
    note(monitor, warp, i64(m.RACE), site, mine & 31, other, how, place)
    allowed = at(monitor.allowed, u8)
    # If the user allows races at either site, the loaded value is not followed.
    if monitor.allowed and ((allowed[site] | allowed[clocks.site_of(other)]) >> m.RACE) & 1:
        return 0
    return m.SUSPECT if not how & (m.WRITE | m.ASYNCHRONOUS | m.PEEK) and is_suspect(monitor, m.RACE, site) else 0


@inline
def _note_shared_read(monitor: Any, warp: Any, how: int, stamp: int) -> Any:
    """Records the time of a reader's latest read of shared memory, and returns the pair for its reads."""
    reader = warp.group if how & m.BY_GROUP else warp.index
    at(warp.times, i32)[reader] = max(at(warp.times, i32)[reader], clocks.time_of(monitor, stamp))
    return READS + 2 * reader


@outlined
def read_shared_quickly(
    monitor: Any, warp: Any, area: Any, addresses: Any, lanes: int, width: int, how: int, site: int
) -> Any:
    """Checks and remembers the usual shared read, whose bytes are all defined and ordered after their writes.

    This is the fast path. For any other read it returns False, and `read` takes over.
    """
    stamp, bridge = stamp_for(monitor, warp, how, site), _bridge(monitor, area, how)
    pair, layers = _note_shared_read(monitor, warp, how, stamp), at(area.layers, i64)
    if not (layers[WRITE] and layers[pair] and layer_of(monitor, area, pair + 1)):
        return False
    writes, latest, earlier = at(layers[WRITE], i64), at(layers[pair], i64), at(layers[pair + 1], i64)
    # This warp's stamps since its lanes last synchronised start at `unsynced`. Those of its copies in flight are the
    # highest, and start `to_in_flight` above that.
    unsynced = clocks.stamp_of(monitor, warp.base + warp.index, clocks.known(warp.clock)[warp.index] + 1)
    to_in_flight = clocks.stamp_of(monitor, warp.base + warp.index, clocks.pending_time(monitor)) - unsynced
    start, shift, marks = area.start, area.shift, area.marks
    low_marks = high_marks = checked_write = last_address = run_length = 0
    for lane in range(hidden(32)):
        offset, repeats = addresses[lane] - start, addresses[lane] == last_address
        run_length, last_address = run_length + 1 if repeats else 0, addresses[lane]
        if run_length > 1 or not (lanes >> lane) & 1:  # A pair has room for only two lanes that read one address.
            continue
        low_marks, high_marks, cell = (
            low_marks | at(marks + offset, i64)[0],
            high_marks | at(marks + offset, i64)[1],
            offset >> shift,
        )
        while True:
            # Neighbouring cells mostly have the same writer and time, which need only one check.
            if (writes[cell] & _WHO_AND_WHEN) != checked_write:
                checked_write = writes[cell] & _WHO_AND_WHEN
                if checked_write & SEVERAL or not before_warp(monitor, warp, checked_write, True, bridge):
                    return False
            displaced = latest[cell]
            # One unsigned comparison asks whether this warp made the displaced read since it last synchronised. A copy
            # in flight is then left to `read`, and another lane's read moves to the pair's second place.
            if u64(displaced - unsynced) < u64(to_in_flight + (1 << TIME_SHIFT)):
                if displaced - unsynced >= to_in_flight:
                    return False
                if (displaced & 31) != lane:
                    earlier[cell] = displaced
            latest[cell], cell = stamp | lane, cell + 1
            if (cell << shift) >= offset + width:
                break
    return are_defined(low_marks, high_marks, width)


@inline
def _is_wanted(monitor: Any, area: Any, address: int, width: int) -> Any:
    """Whether a load overlaps the write for whose sake the launch is running again."""
    number, place, _ = place_in(area, address, width)
    return number == monitor.wanted_area and place - monitor.wanted_width < monitor.wanted_place < place + width


@inline
def _retime(monitor: Any, area: Any, layer: int, access: Any, time: int, stamp: int, kept: int) -> None:
    """Finds an access's stamps that have the agent and time of `time`, and gives them all but `kept` bits of `stamp`.

    `access` is the lanes' addresses, their mask, their width and the flags.
    """
    addresses, lanes, width, how = access
    stamps, start, shift = at(layer, i64), area.start, area.shift
    time, lane_bits = time | monitor.lane * ((how & m.ONE_LANE) != 0), 0 if how & m.ONE_LANE else 31
    while lanes and layer:
        lane = count_trailing_zeros(lanes)
        lanes &= lanes - 1
        offset = addresses[lane] - start
        cell, stop = offset >> shift, (offset + m.length_of(monitor, lane, width, how)) >> shift
        while cell < stop:
            if (stamps[cell] & _LANE_AND_WHEN) == time | (lane & lane_bits):
                stamps[cell] = (stamp & ~kept) | (stamps[cell] & kept)
            cell += 1


@outlined
def complete_read(
    monitor: Any, warp: Any, area: Any, addresses: Any, lanes: int, width: int, how: int, site: int
) -> None:
    """Gives a copy's read its real time. It was checked when it started."""
    stamp, in_flight = stamp_for(monitor, warp, how, site), stamp_for(monitor, warp, m.PENDING, 0) & _LANE_AND_WHEN
    pair = _note_shared_read(monitor, warp, how, stamp) if area.space == m.SHARED else READS
    for number in range(pair, pair + 2):
        layer = at(area.layers, i64)[number]
        _retime(monitor, area, layer, (addresses, lanes, width, how), in_flight, stamp, 31)
        # A wait for a bulk group also covers the tensor maps of copies that signal an mbarrier.
        for lane in range(32 if how & m.TENSOR_MAP and layer else 0):
            for cell in cells_of(monitor, area, addresses[lane], lane, width * ((lanes >> lane) & 1), how):
                if monitor.readers <= clocks.agent_of(monitor, at(layer, i64)[cell]) - warp.base < monitor.agents:
                    at(layer, i64)[cell] = stamp | monitor.lane


@inline
def _own_stamps(monitor: Any, warp: Any, bridge: int) -> Any:
    """The first of the stamps that this warp's finished accesses can have, and how many there are.

    There are none if a proxy fence is needed, since program order is then not enough.
    """
    first = clocks.stamp_of(monitor, warp.base + warp.index, 0)
    return first, clocks.lingering_time(monitor) << TIME_SHIFT if bridge == m.KNOWN else 0


@inline
def _is_own(own: Any, mine: int, other: int) -> Any:
    """Whether `other` is a plain stamp from the same thread, so that program order puts it first."""
    return (u64(other - own[0]) < u64(own[1])) & (((other ^ mine) & 31) | (other & SEVERAL) == 0)


@inline
def are_spaced(addresses: Any, lanes: int, step: int) -> Any:
    """Whether all lanes take part, each `step` bytes after the one before."""
    gaps = lanes ^ m.ALL_LANES
    for lane in range(hidden(32)):
        gaps |= addresses[lane] ^ (addresses[0] + step * lane)
    return gaps == 0


@inline
def _all_own(layer: int, first: int, lane_shift: int, own: Any) -> Any:
    """Whether a coalesced access's cells, from `first` on, each hold nothing or a stamp of the lane that uses them."""
    stamps, foreign = at(layer + 8 * first, i64), 0
    for cell in range(32 << lane_shift if layer else 0):
        foreign |= 0 if _is_own(own, cell >> lane_shift, stamps[cell]) else stamps[cell]
    return foreign == 0


@outlined
def use_own_cells(monitor: Any, warp: Any, area: Any, address: int, width: int, how: int, site: int) -> bool:
    """Checks and remembers the usual global access: a coalesced one, to bytes that no other thread has used.

    This is the fast path. For any other access it returns False, and `read` or `write` takes over.
    """
    layers, own = at(area.layers, i64), _own_stamps(monitor, warp, m.KNOWN)
    first, lane_shift = (address - area.start) >> area.shift, count_trailing_zeros(width) - area.shift
    own_writes = _own_stamps(monitor, warp, -1 if how & m.NON_COHERENT else m.KNOWN)
    if not (_all_own(layers[WRITE], first, lane_shift, own_writes) and _all_own(layers[READS], first, lane_shift, own)):
        return False
    if how & m.WRITE and not _all_own(layers[READS + 1], first, lane_shift, (0, 0)):
        return False
    stamp, layer = stamp_for(monitor, warp, how, site), layer_of(monitor, area, WRITE if how & m.WRITE else READS)
    for cell in range(32 << lane_shift if layer else 0):
        at(layer + 8 * first, i64)[cell] = stamp | (cell >> lane_shift)
    if how & m.WRITE and layers[READS]:
        clocks.zero(layers[READS] + 8 * first, 8 * 32 << lane_shift)
    return True


@outlined
def _mark_for_read(monitor: Any, warp: Any, area: Any, address: int, width: int, cell: int, mine: int, how: int) -> Any:
    """Checks a read of one cell against its writes. Returns the mark to give to the value, or 0."""
    other = _racing_write(monitor, warp, area, cell, mine, how)
    return _report(monitor, warp, area, address, width, mine, other, how) if other else 0


@inline
def _is_displaced_at_once(warp: Any, addresses: Any, lanes: int, lane: int, how: int) -> Any:
    """Whether the next two lanes read the same bytes as this one, and so would push its read out of the pair."""
    if (lanes >> lane) & 6 != 6 or warp.apart or how & m.RAGGED:
        return False
    return addresses[lane] == addresses[lane + 1] == addresses[lane + 2]


@outlined
def read(monitor: Any, warp: Any, area: Any, addresses: Any, lanes: int, width: int, how: int, site: int) -> Any:
    """Checks and remembers a read.

    The value of a load that races may get a mark, so that its use can be followed. The result's low 32 bits are the
    lanes whose values get one, and the bits above them are the mark.
    """
    stamp, bridge, racing = stamp_for(monitor, warp, how, site), _bridge(monitor, area, how), 0
    in_shared, start, shift, wanted = area.space == m.SHARED, area.start, area.shift, monitor.wanted
    pair = _note_shared_read(monitor, warp, how, stamp) if in_shared else READS
    writes, reads = at(area.layers, i64)[WRITE], 0 if how & m.PEEK else layer_of(monitor, area, pair)
    own_reads = _own_stamps(monitor, warp, m.KNOWN)
    own_writes = _own_stamps(monitor, warp, -1 if how & m.NON_COHERENT else bridge)
    stamp, lane_mask = (stamp | monitor.lane, 0) if how & m.ONE_LANE else (stamp, 31)
    if not (writes or wanted or warp.apart or how & (m.RAGGED | m.ONE_LANE)) and are_spaced(addresses, lanes, 0):
        lanes = 3 << 30  # Nothing can race with this broadcast, and a pair has room for only two of its lanes.
    # Neighbouring cells mostly have the same write and read, at the same times. These two are known to be ordered.
    harmless_write = harmless_read = 0
    while lanes:
        lane = count_trailing_zeros(lanes)
        lanes &= lanes - 1
        mine, offset, mark = stamp | (lane & lane_mask), addresses[lane] - start, 0
        cell, stop = offset >> shift, (offset + m.length_of(monitor, lane, width, how)) >> shift
        while cell < stop:
            written = at(writes, i64)[cell] if writes else 0
            if (written & _WHO_AND_WHEN) != harmless_write and not _is_own(own_writes, mine, written):
                is_plain = not written & SEVERAL and not how & m.NON_COHERENT
                if is_plain and before_warp(monitor, warp, written, in_shared, bridge):
                    harmless_write = written & _WHO_AND_WHEN
                else:
                    mark = max(mark, _mark_for_read(monitor, warp, area, offset + start, width, cell, mine, how))
            if reads:
                latest = at(reads, i64)[cell]
                if latest >> TIME_SHIFT == harmless_read or _is_own(own_reads, mine, latest):
                    at(reads, i64)[cell] = mine
                elif before_warp(monitor, warp, latest, in_shared, m.KNOWN):
                    at(reads, i64)[cell], harmless_read = mine, latest >> TIME_SHIFT
                elif not _is_displaced_at_once(warp, addresses, lanes, lane, how):
                    _remember_in_pair(monitor, warp, area, pair, cell, mine)
            cell += 1
        if mine == wanted and (offset >> shift) < stop and _is_wanted(monitor, area, offset + start, width):
            mark, monitor.suspect = m.SUSPECT, m.LOAD_FOUND
        if mark:
            racing = (max(racing >> 32, mark) << 32) | (racing & 0xFFFFFFFF) | (1 << lane)
    return racing


@outlined
def _same_bytes(old: int, new: int, size: int) -> bool:
    differences = 0
    for byte in range(size):
        differences |= at(old, u8)[byte] ^ at(new, u8)[byte]
    return differences == 0


@inline
def _same_value(monitor: Any, area: Any, addresses: Any, lanes: int, lane: int, cell: int, earlier: int) -> bool:
    """Whether a lane's write leaves a cell's value as the write with the stamp `earlier` made it.

    That value is in memory, unless `earlier` is a lower lane of this same access, which has not been carried out yet.
    """
    offset, earlier_lane = area.start + (cell << area.shift) - addresses[lane], earlier & 31
    same_access = (
        earlier_lane < lane and ((lanes >> earlier_lane) & 1) != 0 and addresses[earlier_lane] == addresses[lane]
    )
    old = (monitor.values + m.LANE_BYTES * earlier_lane if same_access else addresses[lane]) + offset
    new = monitor.values + m.LANE_BYTES * lane + offset
    if area.shift == 2:
        return bool(at(old, i32)[0] == at(new, i32)[0])
    return _same_bytes(old, new, 1 << area.shift)


@inline
def _warp_bits(monitor: Any, warp: Any, stamp: int) -> Any:
    """A mask with a bit for this warp and one for the stamp's warp. If that is in another cluster, all bits are set."""
    other = clocks.agent_of(monitor, stamp) - warp.base
    return (1 << (other & 63)) | (1 << (warp.index & 63)) if 0 <= other < monitor.agents else -1


@outlined
def _remember_same_value(monitor: Any, warp: Any, area: Any, cell: int, mine: int) -> None:
    """Remembers a plain write that stores the value which the cell already holds."""
    written = get(area, WRITE, cell)
    put(monitor, area, i64(WRITERS), cell, get(area, WRITERS, cell) | _warp_bits(monitor, warp, written))
    put(monitor, area, i64(WRITE), cell, written | SEVERAL)
    _remember_in_pair(monitor, warp, area, i64(OTHER_WRITES), cell, mine)


@outlined
def _write_strongly(monitor: Any, warp: Any, area: Any, cell: int, mine: int, how: int, joins: bool) -> None:
    """Remembers a strong write, and publishes its node.

    `joins` says that it stores the same value as the earlier writes and is unordered with them, so that a reader need
    be ordered after only one of them.
    """
    writers, latest, monitor.has_atomics = get(area, WRITERS, cell), get(area, OTHER_WRITES, cell), 1
    if how & m.OBSERVES:
        _observe(monitor, warp, area, cell, mine, how)
    put(monitor, area, i64(WRITE), cell, get(area, WRITE, cell) | SEVERAL)
    put(monitor, area, i64(WRITERS), cell, writers | _warp_bits(monitor, warp, latest) if joins else 0)
    _remember_in_pair(monitor, warp, area, i64(OTHER_WRITES), cell, mine)
    if how & m.SIGNALS:
        node = synchronisation.release(monitor, warp, mine & 31, get(area, NODE, cell) if how & m.ATOMIC else 0)
        put(monitor, area, i64(NODE), cell, node)
        if how & m.OBSERVES:
            warp.acquired = node


@inline
def _unsettled_reads(monitor: Any, warp: Any, area: Any, bridge: int) -> Any:
    """Lists the pairs that may hold a read which is unordered with this warp, and returns how many there are.

    The list is in `monitor.spare`. It saves a write from checking every reader of shared memory, since most have been
    waited for since their last read.
    """
    in_shared, count = area.space == m.SHARED, 0
    for reader in range(monitor.readers if in_shared else 1):
        unsettled = not in_shared or bridge != m.KNOWN or at(warp.times, i32)[reader] > clocks.known(warp.clock)[reader]
        if unsettled and at(area.layers, i64)[READS + 2 * reader]:
            at(monitor.spare, i32)[count] = READS + 2 * reader
            count += 1
    return count


@inline
def _decided_later(monitor: Any, written: int, mine: int, how: int) -> Any:
    """Whether this write and the earlier one are copies by different threads, and both are in flight.

    They do not race if they bring the same value, which only their completion shows.
    """
    both_in_flight = clocks.time_of(monitor, written) == clocks.pending_time(monitor) and (how & m.PENDING) != 0
    return both_in_flight and ((written ^ mine) & _LANE_AND_WHEN) != 0


@inline
def _is_lone_read(monitor: Any, warp: Any, area: Any, pair: int, cell: int) -> Any:
    """Whether a pair's read is surely the only one, so that it cannot be a Triton thread's repeat of another's.

    An empty second place does not prove that if there was a recent write, which may have cleared the other read.
    """
    written = get(area, WRITE, cell)
    recent = (written & SEVERAL) != 0 or not before_warp(monitor, warp, written, area.space == m.SHARED, m.KNOWN)
    return not recent and not get(area, pair + 1, cell)


@outlined
def settle(monitor: Any, warp: Any, area: Any, addresses: Any, lanes: int, width: int, how: int, site: int) -> None:
    """Gives a lingering write its real time."""
    stamp = stamp_for(monitor, warp, how, site)
    lingering = clocks.stamp_of(monitor, warp.base + warp.index, clocks.lingering_time(monitor))
    for number in range(WRITE, OTHER_WRITES + 2):
        layer = at(area.layers, i64)[number]
        _retime(monitor, area, layer, (addresses, lanes, width, how), lingering, stamp, (1 << TIME_SHIFT) - 1)


@inline
def _all_before_warp(monitor: Any, warp: Any, area: Any, layer: int, rows: Any, bridge: int) -> bool:
    """Whether a layer holds only plain stamps that precede the whole warp, in the cells of these rows."""
    (addresses, count, length), harmless, in_shared = rows, 0, area.space == m.SHARED
    for row in range(count if layer else 0):
        stamps = at(layer + 8 * ((addresses[row] - area.start) >> area.shift), i64)
        for cell in range(length >> area.shift):
            if (stamps[cell] & _WHO_AND_WHEN) != harmless:
                harmless = stamps[cell] & _WHO_AND_WHEN
                if harmless & SEVERAL or not before_warp(monitor, warp, harmless, in_shared, bridge):
                    return False
    return True


@outlined
def cannot_race(monitor: Any, warp: Any, area: Any, rows: Any, how: int) -> bool:
    """Whether it is plain to see that a copy's access to these rows has nothing to report.

    `rows` is their addresses, their number and their length.
    """
    (addresses, count, length), layers, bridge = rows, at(area.layers, i64), _bridge(monitor, area, how)
    if how & m.COMPLETES:  # It was checked when it started, unless another write has come since.
        in_flight = found = clocks.pending_time(monitor) << TIME_SHIFT
        for row in range(count if how & m.WRITE and layers[WRITE] else 0):
            stamps = at(layers[WRITE] + 8 * ((addresses[row] - area.start) >> area.shift), i64)
            for cell in range(length >> area.shift):
                found &= stamps[cell]
        return bool(found == in_flight)
    for index in range(2 * _unsettled_reads(monitor, warp, area, bridge) if how & m.WRITE else 0):
        reads = layers[at(monitor.spare, i32)[index >> 1] + (index & 1)]
        if not _all_before_warp(monitor, warp, area, reads, rows, bridge):
            return False
    return _all_before_warp(monitor, warp, area, layers[WRITE], rows, bridge)


@outlined
def _check_reads(monitor: Any, warp: Any, area: Any, place: Any, pair: int, mine: int, how: int) -> None:
    """Checks a write against one pair of a cell's reads. A plain write takes their place, so it clears them.

    `place` is the access's address and width, and the cell.
    """
    (address, width, cell), bridge = place, _bridge(monitor, area, how)
    settled = area.space == m.SHARED and before_warp(monitor, warp, get(area, pair, cell), True, bridge)
    if settled and not get(area, pair + 1, cell):
        return
    other = _conflict(monitor, warp, area, pair, cell, mine, i64(0), bridge)
    if other:
        # `_report` excuses a race with a load that Triton may have repeated, but a lone read is no repeat.
        flags = how & ~m.REPLICATED if _is_lone_read(monitor, warp, area, pair, cell) else how
        _report(monitor, warp, area, address, width, mine, other, flags)
    if other or not how & m.STRONG:
        clear(area, pair, pair + 2, cell)


@outlined
def _write_cell(monitor: Any, warp: Any, area: Any, access: Any, lane: int, cell: int, mine: int, how: int) -> None:
    """Checks a write of one cell against the earlier writes and then the earlier reads, and remembers it.

    `access` is the lanes' addresses, their mask, their width, and the count that `_unsettled_reads` has returned.
    """
    addresses, mask, width, pair_count = access
    in_shared, bridge, written = area.space == m.SHARED, _bridge(monitor, area, how), get(area, WRITE, cell)
    # First, the earlier writes. `other` becomes the stamp of one that races.
    # Unordered writes of the same value are no race. That matters only if the cell is contested: several writes already
    # share it, or this write races.
    in_flight = clocks.time_of(monitor, written) == clocks.pending_time(monitor)
    plain = not in_flight and not how & (m.STRONG | m.TENSOR_MEMORY)
    repeats = plain and _same_value(monitor, area, addresses, mask, lane, cell, written)
    other, contested = 0, (written & SEVERAL) != 0 and get(area, WRITERS, cell) != 0
    is_moot = (repeats and contested) or _decided_later(monitor, written, mine, how)
    if not is_moot and not ordered(monitor, warp, mine & 31, written, in_shared, bridge):
        other, contested = written & ~SEVERAL, True
    if repeats and contested:
        if not how & m.PENDING:
            _remember_same_value(monitor, warp, area, cell, mine)
        return
    if written & SEVERAL:
        other = other or _conflict(monitor, warp, area, i64(OTHER_WRITES), cell, mine, i64(0), bridge)
    if other:
        _report(monitor, warp, area, addresses[lane], width, mine, other, how | m.OTHER_WRITES)
    # A strong store that is no atomic *joins* the earlier writes if it is unordered with them and stores the same
    # value. It changes nothing that a read could see, so it is not checked against the reads.
    latest = get(area, OTHER_WRITES, cell) if (how & (m.STRONG | m.ATOMIC)) == m.STRONG else 0
    joins = latest != 0 and _same_value(monitor, area, addresses, mask, lane, cell, latest)
    joins = joins and (contested or not ordered(monitor, warp, mine & 31, latest, in_shared, bridge))

    # Second, the earlier reads.
    for index in range(0 if joins else pair_count):
        _check_reads(monitor, warp, area, (addresses[lane], width, cell), i64(at(monitor.spare, i32)[index]), mine, how)

    # Third, remember this write.
    if how & m.STRONG:
        _write_strongly(monitor, warp, area, cell, mine, how, joins)
        return
    if written & SEVERAL:
        clear(area, i64(OTHER_WRITES), i64(READS), cell)
    put(monitor, area, i64(WRITE), cell, mine)


@outlined
def write(monitor: Any, warp: Any, area: Any, addresses: Any, mask: int, width: int, how: int, site: int) -> None:
    """Checks and remembers a write. A plain one that follows its cell's last write is the usual case, done here."""
    in_shared, stamp, lanes = area.space == m.SHARED, stamp_for(monitor, warp, how, site), mask
    writes, layers, pairs = at(layer_of(monitor, area, WRITE), i64), at(area.layers, i64), at(monitor.spare, i32)
    if monitor.halt:
        return
    bridge, is_plain = _bridge(monitor, area, how), not how & m.STRONG
    pair_count, own = _unsettled_reads(monitor, warp, area, bridge), _own_stamps(monitor, warp, bridge)
    start, shift, cell_count = area.start, area.shift, width >> area.shift
    stamp, lane_mask = (stamp | monitor.lane, 0) if how & m.ONE_LANE else (stamp, 31)
    # A copy was checked when it started. When it completes, its stamps in flight just get their real time.
    in_flight = clocks.pending_time(monitor) << TIME_SHIFT
    completes = in_flight if how & m.COMPLETES else -1
    harmless = 0  # Neighbouring cells mostly have the same writer and time. This one is known to be ordered.
    while lanes:
        lane = count_trailing_zeros(lanes)
        lanes &= lanes - 1
        mine, cell = stamp | (lane & lane_mask), (addresses[lane] - start) >> shift
        stop = cell + cell_count
        while cell < stop:
            written = writes[cell]
            follows = (written & _WHO_AND_WHEN) == harmless or _is_own(own, mine, written)
            if written & in_flight == completes:
                writes[cell] = mine
            elif is_plain and (
                follows or (not written & SEVERAL and before_warp(monitor, warp, written, in_shared, bridge))
            ):
                harmless = harmless if follows else written & _WHO_AND_WHEN
                index = 0
                while index < pair_count:
                    pair, index = i64(pairs[index]), index + 1
                    latest, earlier = (
                        at(layers[pair], i64)[cell],
                        at(layers[pair + 1], i64)[cell] if layers[pair + 1] else 0,
                    )
                    if not earlier and not in_shared and _is_own(own, mine, latest):
                        at(layers[pair], i64)[cell] = 0
                    elif earlier or (latest and not (in_shared and before_warp(monitor, warp, latest, True, bridge))):
                        _check_reads(monitor, warp, area, (addresses[lane], width, cell), pair, mine, how)
                writes[cell] = mine
            else:
                _write_cell(monitor, warp, area, (addresses, mask, width, pair_count), lane, cell, mine, how)
            cell += 1
