"""What barriers, waits, fences and flags do to the clocks.

Many functions take a mask of `lanes`. At the default level, what those lanes do counts for their whole warp. At the
strict level it counts for them alone.
"""

from typing import Any

from numpy import int32 as i32

from workbench.emulator.intrinsics import at, count_trailing_zeros, record, scratch
from workbench.emulator.native import fields, i64, inline, outlined
from workbench.emulator.sanitizer.events import clocks, nodes
from workbench.emulator.sanitizer.events import state as m
from workbench.emulator.sanitizer.events.clocks import ALL_ROWS, CLOCK, known, next_time, raise_to, row_of, row_to_fill
from workbench.emulator.sanitizer.events.heap import GATE, entry, reserve
from workbench.emulator.sanitizer.events.nodes import NODE, NODE_BYTES
from workbench.emulator.sanitizer.events.order import clock_of

# A gate's header. Two clocks follow. The first joins all arrivals so far, and the second those of the phases that are
# over.
_GATE = fields(
    *("base", "phase"),  # the cluster that uses it, and its phase
    "signal",  # the agent of its copies, or 0
    "unseen",  # whether a phase has ended that no wait has seen yet
)
_GATE_BYTES = _GATE.itemsize
_WHOLE_WARP = -1  # in place of a lane
_RELEASING = (1 << m.FOR_GPU) | (1 << m.FOR_CLUSTER) | (1 << m.FOR_BLOCK)
_UNPUBLISHED = (1 << m.KNOWN) | (1 << m.OBSERVED)  # the rows that a node leaves out


@inline
def _clock_bytes(monitor: Any) -> Any:
    return clocks.clock_bytes(monitor.columns, m.ROWS)


@outlined
def _join_rows(monitor: Any, into: int, other: int, left_out: int) -> None:
    """Raises each row of the clock `into` to that of `other`, except those with a bit in `left_out`."""
    used = (record(other, CLOCK).used | 1) & ~left_out
    record(into, CLOCK).used |= used & ~1
    used &= ALL_ROWS
    while used:
        row = count_trailing_zeros(used)
        used &= used - 1
        raise_to(row_of(monitor, into, row), row_of(monitor, other, row), monitor.columns)


@outlined
def _join(monitor: Any, into: int, other: int, left_out: int) -> None:
    """As `_join_rows`, with the nodes too."""
    ours, theirs = record(into, CLOCK), record(other, CLOCK)
    if theirs.node or theirs.seen:
        ours.node = nodes.joined(monitor, ours.node, theirs.node)
        ours.seen = nodes.joined(monitor, ours.seen, theirs.seen)
        ours.nearby = nodes.joined(monitor, ours.nearby, theirs.nearby)
    _join_rows(monitor, into, other, left_out)


@outlined
def _own_clock(monitor: Any, warp: Any, lane: int) -> Any:
    """The clock for what this lane alone learns. It starts empty."""
    if not (warp.apart >> lane) & 1:
        warp.own = warp.own or reserve(monitor, 8 * 32)
        own = at(warp.own, i64)[lane] or reserve(monitor, _clock_bytes(monitor))
        if monitor.halt:
            return warp.clock
        at(warp.own, i64)[lane], warp.apart = own, warp.apart | (1 << lane)
        clocks.clear(monitor, own)
    return clock_of(warp, lane)


@inline
def _next_clock(monitor: Any, warp: Any, lanes: int, by_lane: bool) -> Any:
    """Steps through the clocks of `lanes`. Returns a clock, its lane or _WHOLE_WARP, and the lanes that are left."""
    if not by_lane:
        return warp.clock, _WHOLE_WARP, 0
    lane = count_trailing_zeros(lanes)
    return _own_clock(monitor, warp, lane), lane, lanes & (lanes - 1)


@inline
def _by_lane(monitor: Any, lanes: int) -> Any:
    return monitor.strict != 0 and lanes != m.ALL_LANES


@outlined
def _add_own_accesses(monitor: Any, warp: Any, times: Any, lane: int) -> None:
    """Puts a lane's accesses so far in a row, with those of the lanes that it has synchronised with."""
    if lane == _WHOLE_WARP:
        times[warp.index] = warp.time
        return
    first = clocks.lane_column(monitor, warp.index, i64(0))
    for other in range(32 if warp.split else 0):
        times[first + other] = max(times[first + other], at(warp.lanes, i32)[32 * lane + other])
    times[first + lane] = warp.time


@outlined
def _join_own_clocks(monitor: Any, warp: Any, into: int, lanes: int, left_out: int) -> None:
    """Joins to the clock `into` the clocks of those `lanes` that have their own."""
    lanes &= warp.apart
    while lanes:
        _join(monitor, into, clock_of(warp, count_trailing_zeros(lanes)), left_out)
        lanes &= lanes - 1


@inline
def begin(monitor: Any, warp: Any, base: int) -> None:
    """Resets a warp's clocks for a new cluster, whose first agent has the number `base`."""
    warp.base, warp.time = base, 1
    warp.split = warp.apart = warp.committed = warp.acquired = warp.published = warp.area = 0
    warp.has_launched = warp.at_cluster_gate = warp.named_arrival = 0
    clocks.clear(monitor, warp.clock)
    clocks.zero(warp.copied, 4 * monitor.agents)
    clocks.zero(warp.times, 4 * monitor.agents + 4)


@outlined
def sync_lanes(monitor: Any, warp: Any, mask: int, whole: bool) -> None:
    """Orders the lanes in `mask`, as `__syncwarp` does. `whole` says that they are all of the warp's live lanes.

    Once only some lanes have synchronised, `warp.lanes` keeps a row for each lane, with a time for every other lane.
    """
    if whole:
        known(warp.clock)[warp.index] = warp.time
    else:
        if not warp.split:
            warp.lanes, warp.split = warp.lanes or reserve(monitor, 4 * 32 * 32), 1
            clocks.zero(warp.lanes, 4 * 32 * 32)
        times = scratch(32, i32)
        for lane in range(32):
            times[lane] = warp.time if (mask >> lane) & 1 else 0
        # The first pass joins the rows of the lanes into `times`, and the second hands that back to each.
        for gathers in (True, False):
            left = mask
            while left:
                own = at(warp.lanes + 128 * count_trailing_zeros(left), i32)
                left &= left - 1
                raise_to(times if gathers else own, own if gathers else times, 32)
    if warp.apart & mask:
        gathered, _, left = _next_clock(monitor, warp, mask, not whole)
        _join_own_clocks(monitor, warp, gathered, mask, i64(0))
        warp.apart, warp.published = 0 if whole else warp.apart, 0
        while left:
            clock, _, left = _next_clock(monitor, warp, left, True)
            _join(monitor, clock, gathered, i64(0))
    warp.time = next_time(monitor, warp.time)


@outlined
def _gate(monitor: Any, warp: Any, number: int, phase: int) -> Any:
    """Returns the address of a gate's record, after bringing it up to `phase`.

    Nothing tells a gate when a phase ends. So at its first use in a new phase, all arrivals so far are copied to the
    clock of the phases that are over.
    """
    found = entry(monitor, GATE | (warp.slot << 32) | number)
    address = found[1] = found[1] or reserve(monitor, _GATE_BYTES + 2 * _clock_bytes(monitor))
    gate, arrivals, over = record(address, _GATE), address + _GATE_BYTES, address + _GATE_BYTES + _clock_bytes(monitor)
    if gate.base != warp.base:  # The record is new, or an earlier cluster left it.
        gate.base, gate.phase, gate.signal, gate.unseen = warp.base, 0, 0, 0
        clocks.clear(monitor, arrivals)
        clocks.clear(monitor, over)
    if gate.phase != phase:
        gate.phase, gate.unseen = phase, 1
        ended, arrived = record(over, CLOCK), record(arrivals, CLOCK)
        ended.node, ended.seen, ended.nearby = arrived.node, arrived.seen, arrived.nearby
        _join_rows(monitor, over, arrivals, i64(0))
    return address


@inline
def arrivals_at(monitor: Any, warp: Any, number: int) -> Any:
    """The clock of all arrivals at a gate that has no phases."""
    return _gate(monitor, warp, number, i64(0)) + _GATE_BYTES


@outlined
def initialise_gate(monitor: Any, warp: Any, number: int) -> None:
    """Takes an mbarrier back to its first phase, which needs no wait before it."""
    record(_gate(monitor, warp, number, i64(0)), _GATE).unseen = 0


@outlined
def arrive(monitor: Any, warp: Any, number: int, phase: int, lanes: int, row: int) -> Any:
    """Adds the accesses of `lanes`, and what their clocks know, to a gate's arrivals.

    An arrival that does not release hands over only a `row` of fenced accesses, and the asynchronous work that it knows
    to be complete. For any other, `row` is KNOWN. Returns whether the previous phase has gone unseen.
    """
    gate = _gate(monitor, warp, number, phase)
    arrivals, left_out = gate + _GATE_BYTES, i64(row != m.KNOWN) << m.KNOWN
    times, by_lane = known(arrivals), _by_lane(monitor, lanes)
    _join(monitor, arrivals, warp.clock, left_out)
    if warp.apart:
        _join_own_clocks(monitor, warp, arrivals, lanes, left_out)
    if left_out or by_lane:
        row_to_fill(monitor, arrivals, m.EXECUTED)[warp.index] = warp.time
    for lane in range(32 if left_out or by_lane else 0):
        if (lanes >> lane) & 1 and not left_out:
            _add_own_accesses(monitor, warp, times, lane)
        elif (lanes >> lane) & 1:
            for clock in (warp.clock, clock_of(warp, lane)):
                raise_to(times, row_of(monitor, clock, row), monitor.columns)
                raise_to(row_of(monitor, arrivals, m.EXECUTED), known(clock), monitor.agents)
                for agent in range(monitor.warps, monitor.agents):
                    times[agent] = max(times[agent], known(clock)[agent])
    if not left_out and not by_lane:
        times[warp.index] = warp.time
    warp.time = next_time(monitor, warp.time)
    return record(gate, _GATE).unseen


@outlined
def pass_gate(monitor: Any, warp: Any, number: int, phase: int, lanes: int, just_arrived: bool) -> None:
    """Orders `lanes` after all arrivals in the phases that are over."""
    if just_arrived:  # The gate has all this already. Joining the nodes again at each barrier would fill the heap.
        header = record(warp.clock, CLOCK)
        header.node = header.seen = header.nearby = warp.apart = 0
    gate, by_lane = _gate(monitor, warp, number, phase), _by_lane(monitor, lanes)
    while lanes:
        clock, _, lanes = _next_clock(monitor, warp, lanes, by_lane)
        _join(monitor, clock, gate + _GATE_BYTES + _clock_bytes(monitor), i64(0))
    warp.published = record(gate, _GATE).unseen = 0


@outlined
def signal(monitor: Any, warp: Any, number: int, phase: int, also_waited_for: bool) -> None:
    """Picks the agent and time for copies that are about to complete on an mbarrier, and counts them as an arrival.

    A warp that sees this phase end is then ordered after them. With `also_waited_for`, so is this warp after its next
    `wait_for_copied`.
    """
    address, times = _gate(monitor, warp, number, phase), at(warp.times, i32)
    gate = record(address, _GATE)
    if not gate.signal:  # Mbarriers take the copies' agents in turn. The last entry of `times` counts them.
        gate.signal = monitor.readers + times[monitor.agents] % (monitor.agents - monitor.readers)
        times[monitor.agents] += 1
    warp.signal, warp.signal_time = gate.signal, next_time(monitor, times[gate.signal])
    times[gate.signal] = known(address + _GATE_BYTES)[gate.signal] = warp.signal_time
    if also_waited_for:
        at(warp.copied, i32)[gate.signal] = warp.signal_time


@outlined
def wait_for_copied(monitor: Any, warp: Any) -> None:
    """Orders the warp after its own `cp.async` copies that have completed through an mbarrier."""
    raise_to(known(warp.clock), at(warp.copied, i32), monitor.agents)


@inline
def commit_group(monitor: Any, warp: Any) -> None:
    """Closes a group of wgmmas. A warpgroup's time is the number of the group that a wgmma belongs to."""
    warp.committed = next_time(monitor, warp.committed)


@inline
def wait_for_group(warp: Any, groups_left: int) -> None:
    """Orders the warp after its warpgroup's wgmmas, except those in the newest `groups_left` groups."""
    known(warp.clock)[warp.group] = max(known(warp.clock)[warp.group], warp.committed - groups_left)


@outlined
def follow_launch(monitor: Any, warp: Any, lanes: int, after: int) -> None:
    """Orders `lanes` after the work of another launch. `after` is one of the bits AFTER_*."""
    by_lane, warp.published = _by_lane(monitor, lanes), 0
    while lanes:
        clock, _, lanes = _next_clock(monitor, warp, lanes, by_lane)
        record(clock, CLOCK).used |= after


@outlined
def fence(monitor: Any, warp: Any, lanes: int, rows: int) -> None:
    """Copies all that `lanes` know to each of `rows`, a mask. With FOR_MAPS, it copies only MAPS_RELEASED to that row.

    With OBSERVED in `rows`, the fence first acquires what strong reads have observed in the cluster. With
    ACQUIRES_FOR_GPU it acquires the rest too.
    """
    while lanes:
        clock, lane, lanes = _next_clock(monitor, warp, lanes, monitor.strict != 0)
        header, left = record(clock, CLOCK), rows & ALL_ROWS & ~(1 << m.OBSERVED)
        if clock != warp.clock:
            _join(monitor, clock, warp.clock, i64(0))
        if (rows & header.used) >> m.OBSERVED & 1:
            raise_to(known(clock), row_of(monitor, clock, m.OBSERVED), monitor.columns)
        if monitor.strict and (rows >> m.OBSERVED) & 1:
            header.node = nodes.joined(
                monitor, header.node, header.seen if rows & m.ACQUIRES_FOR_GPU else header.nearby
            )
        header.node = nodes.behind_fences(monitor, header.node, left & ~_RELEASING)
        while left:
            row = count_trailing_zeros(left)
            left &= left - 1
            times, source = row_to_fill(monitor, clock, row), m.MAPS_RELEASED if row == m.FOR_MAPS else m.KNOWN
            raise_to(times, row_of(monitor, clock, source), monitor.columns)
            if source == m.KNOWN:
                _add_own_accesses(monitor, warp, times, lane)
    warp.published, warp.time = 0, next_time(monitor, warp.time)


@inline
def note_volatile_store(monitor: Any, warp: Any) -> None:
    """Lets the warp's later flags announce a volatile store that it has just made, although they do not release it."""
    row_to_fill(monitor, warp.clock, m.EXECUTED)[warp.index] = warp.time
    warp.published, monitor.has_volatiles = 0, 1


@outlined
def before_signal(monitor: Any, warp: Any) -> None:
    """Gives a strong write a later time than the volatile stores that it announces."""
    if row_of(monitor, warp.clock, m.EXECUTED)[warp.index] == warp.time:
        warp.time = next_time(monitor, warp.time)


@outlined
def release(monitor: Any, warp: Any, lane: int, previous: int) -> Any:
    """Returns the node that a lane's strong write leaves in memory, which publishes its fenced rows.

    `previous` is the node that was there if the write is an atomic, and otherwise 0. The new node links to it, so that
    a chain of atomics hands on all that they published.
    """
    own = clock_of(warp, lane)
    if own != warp.clock:
        _join(monitor, own, warp.clock, i64(0))
    header, before = record(own, CLOCK), record(previous, NODE)
    # Proxy fences publish nothing by themselves, and kernels with wgmmas and atomics should not fill the heap.
    if not header.node and not header.used & (_RELEASING | (monitor.has_volatiles << m.EXECUTED)):
        return previous
    # The last node will do if the warp has learned nothing since, and if that covers `previous`.
    if warp.published and not warp.apart and (previous == warp.published or previous == warp.published_after):
        return warp.published
    merges = previous != 0 and before.base == warp.base  # The rows of a node from the same cluster are joined.
    used, rows = (header.used | (record(previous + NODE_BYTES, CLOCK).used if merges else 0)) & ~_UNPUBLISHED, 0
    while (used & ALL_ROWS) >> rows:
        rows += 1
    address = nodes.new_node(monitor, previous, header.node, max(rows, m.FOR_BLOCK + 1))
    node, clock = record(address, NODE), address + NODE_BYTES
    node.base, node.rank = warp.base, warp.rank
    _join_rows(monitor, clock, own, i64(_UNPUBLISHED))
    if merges:
        _join_rows(monitor, clock, previous + NODE_BYTES, _UNPUBLISHED | (1 << m.FOR_BLOCK))
        released = row_of(monitor, previous + NODE_BYTES, nodes.released_row(before, warp))
        raise_to(row_to_fill(monitor, clock, m.FOR_BLOCK), released, monitor.columns)
    warp.published, warp.published_after = 0 if warp.apart else address, previous
    return address


@outlined
def acquire(monitor: Any, warp: Any, lanes: int, address: int, how: int) -> None:
    """Orders `lanes` after all that a node has published, because a strong read with the flags `how` has seen it.

    At the strict level, a read that does not itself acquire leaves that to a later fence.
    """
    node, published = record(address, NODE), address + NODE_BYTES
    announces = monitor.strict != 0 or (monitor.has_volatiles != 0 and (how & (m.OBSERVES | m.POLLS)) != 0)
    if not address or (address == warp.acquired and not announces):
        return
    too_narrow = how & (m.IN_BLOCK | m.IN_CLUSTER) and node.base != warp.base
    acquires = not monitor.strict or ((how & m.ACQUIRES) != 0 and not too_narrow)
    by_lane, warp.acquired, warp.published = _by_lane(monitor, lanes), address, 0
    while lanes:
        clock, _, lanes = _next_clock(monitor, warp, lanes, by_lane)
        header = record(clock, CLOCK)
        header.used |= record(published, CLOCK).used & ~ALL_ROWS
        header.node = nodes.joined(monitor, header.node, address) if acquires else header.node
        header.seen = nodes.joined(monitor, header.seen, address) if announces else header.seen
        if node.base == warp.base:  # Rows from this cluster fit the clock, so they are joined now.
            header.nearby = header.nearby if acquires else nodes.joined(monitor, header.nearby, address)
            times = known(clock) if acquires else row_to_fill(monitor, clock, m.OBSERVED)
            released = row_of(monitor, published, nodes.released_row(node, warp))
            raise_to(times, released, monitor.columns)
            _join_rows(monitor, clock, published, _UNPUBLISHED | (1 << m.FOR_BLOCK) | (0 if acquires else _RELEASING))
            raise_to(row_to_fill(monitor, clock, m.FOR_BLOCK), released, monitor.columns if acquires else 0)
