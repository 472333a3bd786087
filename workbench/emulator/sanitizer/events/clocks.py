"""Happens-before.

An *agent* is a warp, a warpgroup's tensor cores, or the copies that signal one mbarrier. Each counts its own time, and
each warp has a clock: for every agent of its cluster, the time up to which that agent's accesses are ordered before it.
A clock has that row three times: what is known, what is also fenced for the cluster, and what is fenced for the GPU.
A strong write publishes the fenced rows as a *node*. Nodes link to those that they knew of, so one node stands for all
that a warp knows of other clusters, and is searched when an access of theirs is met.
"""

from typing import Any

from numpy import int32 as i32

from workbench.emulator.intrinsics import at, count_trailing_zeros, record, scratch
from workbench.emulator.native import fields, i64, inline, outlined
from workbench.emulator.sanitizer.events import state as m
from workbench.emulator.sanitizer.events.heap import GATE, LEARNED, entry, halt, reserve

# A stamp tells of one access: from the top, its agent in the launch, time, site, flags and lane. 0 is no access.
TIME_SHIFT, SITE_SHIFT, STAMP_BITS = 24, 8, 63
STRONG, SEVERAL = 32, 64

_CLOCK = fields("node", "fenced")  # and then the rows
_NODE = fields("first", "second", "search", "below", "serial", "base")  # and then two rows, unless `base` is -1
_GATE = fields("base", "phase", "signal")  # and then the clock of all arrivals, and that of the phases that are over
_CLOCK_BYTES, _NODE_BYTES, _GATE_BYTES = _CLOCK.itemsize, _NODE.itemsize, _GATE.itemsize


@inline
def clock_bytes(agents: int) -> int:
    return _CLOCK_BYTES + (12 * agents + 7 & -8)


@inline
def rows(clock: int) -> Any:
    return at(clock + _CLOCK_BYTES, i32)


@inline
def pending_time(monitor: Any) -> Any:
    """That of an access in flight, which is ordered before nothing."""
    return (1 << monitor.time_bits) - 1


@inline
def time_of(monitor: Any, stamp: int) -> Any:
    return stamp >> TIME_SHIFT & pending_time(monitor)


@inline
def agent_of(monitor: Any, stamp: int) -> Any:
    return stamp >> TIME_SHIFT + monitor.time_bits


@inline
def stamp_of(monitor: Any, agent: int, time: int) -> Any:
    return (agent << monitor.time_bits | time) << TIME_SHIFT


@inline
def _later(monitor: Any, time: int) -> Any:
    if time + 2 >= pending_time(monitor):
        halt(monitor, m.TOO_LONG)
    return time + 1


@inline
def _zero(address: int, size: int) -> None:
    for word in range(size // 4):
        at(address, i32)[word] = 0


@inline
def _raise_to(ours: Any, theirs: Any, count: int) -> None:
    for agent in range(count):
        ours[agent] = max(ours[agent], theirs[agent])


@outlined
def _new_node(monitor: Any, first: int, second: int, base: int) -> Any:
    address = reserve(monitor, _NODE_BYTES + (8 * monitor.agents if base >= 0 else 0))
    node = record(address, _NODE)
    monitor.nodes += 1
    newest_last = not first or (second != 0 and record(first, _NODE).serial < record(second, _NODE).serial)
    node.first, node.second = (first, second) if newest_last else (second, first)
    node.serial, node.base = monitor.nodes, base
    return address


@outlined
def _both(monitor: Any, a: int, b: int) -> Any:
    if not a or not b or a == b:
        return a or b
    for newer, older in ((a, b), (b, a)):
        if older == record(newer, _NODE).first or older == record(newer, _NODE).second:
            return newer
    return _new_node(monitor, a, b, i64(-1))


@outlined
def _join(monitor: Any, into: int, other: int) -> None:
    ours, theirs = record(into, _CLOCK), record(other, _CLOCK)
    ours.node, ours.fenced = _both(monitor, ours.node, theirs.node), ours.fenced | theirs.fenced
    _raise_to(rows(into), rows(other), monitor.agents * (3 if theirs.fenced else 1))


@inline
def begin(monitor: Any, plane: Any, base: int) -> None:
    if base + monitor.agents >> STAMP_BITS - TIME_SHIFT - monitor.time_bits:
        halt(monitor, m.TOO_LONG)
    plane.base, plane.time = base, 1
    plane.split = plane.committed = plane.acquired = plane.published = plane.area = 0
    _zero(plane.clock, clock_bytes(monitor.agents))
    _zero(plane.copied, 4 * monitor.agents)
    _zero(plane.times, 4 * monitor.agents + 4)


@inline
def sync_lanes(monitor: Any, plane: Any, mask: int, whole: bool) -> None:
    """`plane.lanes` is a clock for each lane, with an entry for each other. It is kept once some have met alone."""
    if whole:
        rows(plane.clock)[plane.index] = plane.time
    else:
        if not plane.split:
            plane.lanes, plane.split = plane.lanes or reserve(monitor, 4 * 32 * 32), 1
            _zero(plane.lanes, 4 * 32 * 32)
        known = scratch(32, i32)
        for lane in range(32):
            known[lane] = plane.time if mask >> lane & 1 else 0
        for gathers in (True, False):
            left = mask
            while left:
                own = at(plane.lanes + 128 * count_trailing_zeros(left), i32)
                left &= left - 1
                _raise_to(known if gathers else own, own if gathers else known, 32)
    plane.time = _later(monitor, plane.time)


@outlined
def _gate(monitor: Any, plane: Any, number: int, phase: int) -> Any:
    """A gate learns that a phase is over when it is next used."""
    found, size = entry(monitor, GATE | plane.slot << 32 | number), clock_bytes(monitor.agents)
    address = found[1] = found[1] or reserve(monitor, _GATE_BYTES + 2 * size)
    gate = record(address, _GATE)
    if gate.base != plane.base:
        _zero(address, _GATE_BYTES + 2 * size)
        gate.base = plane.base
    if gate.phase != phase:
        gate.phase = phase
        for word in range(size // 8):
            at(address + _GATE_BYTES + size, i64)[word] = at(address + _GATE_BYTES, i64)[word]
    return address


@inline
def arrive(monitor: Any, plane: Any, number: int, phase: int) -> None:
    arrivals = _gate(monitor, plane, number, phase) + _GATE_BYTES
    _join(monitor, arrivals, plane.clock)
    rows(arrivals)[plane.index] = plane.time
    plane.time = _later(monitor, plane.time)


@inline
def pass_gate(monitor: Any, plane: Any, number: int, phase: int, just_arrived: bool) -> None:
    if just_arrived:  # the gate has its node already, and joining them anew at each barrier would fill the heap
        record(plane.clock, _CLOCK).node = 0
    _join(monitor, plane.clock, _gate(monitor, plane, number, phase) + _GATE_BYTES + clock_bytes(monitor.agents))
    plane.published = 0


@inline
def signal(monitor: Any, plane: Any, number: int, phase: int, also_waited_for: bool) -> None:
    """Copies are about to end, and whoever sees this phase of the mbarrier pass will be ordered after them."""
    address, times = _gate(monitor, plane, number, phase), at(plane.times, i32)
    gate = record(address, _GATE)
    if not gate.signal:
        gate.signal = monitor.banks + times[monitor.agents] % (monitor.agents - monitor.banks)
        times[monitor.agents] += 1
    plane.signal, plane.signal_time = gate.signal, _later(monitor, times[gate.signal])
    times[gate.signal] = rows(address + _GATE_BYTES)[gate.signal] = plane.signal_time
    if also_waited_for:
        at(plane.copied, i32)[gate.signal] = plane.signal_time


@inline
def wait_for_copied(monitor: Any, plane: Any) -> None:
    _raise_to(rows(plane.clock), at(plane.copied, i32), monitor.agents)


@inline
def commit_group(monitor: Any, plane: Any) -> None:
    plane.committed = _later(monitor, plane.committed)


@inline
def wait_for_group(plane: Any, groups_left: int) -> None:
    rows(plane.clock)[plane.group] = max(rows(plane.clock)[plane.group], plane.committed - groups_left)


@inline
def fence(monitor: Any, plane: Any, for_the_gpu: bool) -> None:
    for row in range(1, 2 + for_the_gpu):
        fenced = rows(plane.clock + 4 * row * monitor.agents)
        _raise_to(fenced, rows(plane.clock), monitor.agents)
        fenced[plane.index] = plane.time
    record(plane.clock, _CLOCK).fenced, plane.published = 1, 0
    plane.time = _later(monitor, plane.time)


@outlined
def release(monitor: Any, plane: Any, previous: int) -> Any:
    """The node of a place after a strong write. An atomic keeps what the `previous` one published."""
    clock = record(plane.clock, _CLOCK)
    if not clock.fenced and not clock.node:
        return previous
    if not plane.published or (previous != plane.published and previous != plane.published_after):
        plane.published, plane.published_after = _new_node(monitor, previous, clock.node, plane.base), previous
        published = at(plane.published + _NODE_BYTES, i32)
        _raise_to(published, rows(plane.clock + 4 * monitor.agents), 2 * monitor.agents)
        if previous and record(previous, _NODE).base == plane.base:
            _raise_to(published, at(previous + _NODE_BYTES, i32), 2 * monitor.agents)
    return plane.published


@outlined
def acquire(monitor: Any, plane: Any, node: int) -> None:
    if not node or node == plane.acquired:
        return
    clock = record(plane.clock, _CLOCK)
    clock.node, plane.acquired, plane.published = _both(monitor, clock.node, node), node, 0
    if record(node, _NODE).base == plane.base:
        clock.fenced = 1
        _raise_to(rows(plane.clock), at(node + _NODE_BYTES, i32), monitor.agents)
        _raise_to(rows(plane.clock + 4 * monitor.agents), at(node + _NODE_BYTES, i32), 2 * monitor.agents)


@inline
def _push(monitor: Any, address: int) -> None:
    if address and record(address, _NODE).search != monitor.searches:
        node = record(address, _NODE)
        node.search, node.below, monitor.search_top = monitor.searches, monitor.search_top, address


@outlined
def _reaches(monitor: Any, plane: Any, agent: int, time: int) -> bool:
    """A search goes on from where it stopped, so a block that reads the results of all others takes linear time."""
    root = record(plane.clock, _CLOCK).node
    if root != monitor.search_root or plane.base != monitor.search_base:
        monitor.search_root, monitor.search_base, monitor.search_top = root, plane.base, 0
        monitor.searches += 1
        _push(monitor, root)
    while entry(monitor, LEARNED | agent)[1] < monitor.searches << 32 | time:
        if not monitor.search_top:
            return False
        node = record(monitor.search_top, _NODE)
        times = at(monitor.search_top + _NODE_BYTES + (0 if node.base == plane.base else 4 * monitor.agents), i32)
        monitor.search_top = node.below
        for other in range(monitor.agents if node.base >= 0 else 0):
            if times[other]:
                learned = entry(monitor, LEARNED | node.base + other)
                learned[1] = max(learned[1], monitor.searches << 32 | times[other])
        _push(monitor, node.first)
        _push(monitor, node.second)
    return True


@inline
def before_plane(monitor: Any, plane: Any, stamp: int, in_shared: bool) -> Any:
    """Whether its clock shows an access to be ordered before all its lanes. Shared memory outlives its clusters."""
    agent = agent_of(monitor, stamp) - plane.base
    if 0 <= agent < monitor.agents:
        return time_of(monitor, stamp) <= rows(plane.clock)[agent]
    return in_shared or stamp >> TIME_SHIFT == 0


@outlined
def distance(monitor: Any, plane: Any, lane: int, stamp: int, in_shared: bool) -> int:
    """0 if its clocks order an access before this lane; else 1 in the same warp, 2 in the same cluster, or 3."""
    if before_plane(monitor, plane, stamp, in_shared):
        return 0
    agent, time = agent_of(monitor, stamp) - plane.base, time_of(monitor, stamp)
    if agent != plane.index:
        return 2 if 0 <= agent < monitor.agents else 3
    if time != pending_time(monitor) and stamp & 31 == lane:
        return 0
    return 0 if plane.split and time <= at(plane.lanes, i32)[32 * lane + (stamp & 31)] else 1


@outlined
def ordered(monitor: Any, plane: Any, lane: int, stamp: int, in_shared: bool) -> bool:
    return not distance(monitor, plane, lane, stamp, in_shared) or (
        record(plane.clock, _CLOCK).node != 0
        and _reaches(monitor, plane, agent_of(monitor, stamp), time_of(monitor, stamp))
    )
