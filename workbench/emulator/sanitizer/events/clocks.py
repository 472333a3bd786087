"""Vector clocks, which say whether one access happens before another.

An *agent* is whatever makes accesses: a warp, a warpgroup's tensor cores, or the copies that signal one mbarrier. Each
agent counts its own time. A warp's clock holds, for every agent of its cluster, the time up to which that agent's
accesses happen before the warp's next one. The clock has three such rows: all that the warp knows, the part that has
been fenced for the cluster, and the part that has been fenced for the whole GPU.

Between clusters, a strong write publishes the two fenced rows as a *node*, and a strong read acquires it. A node links
to the nodes that its writer had acquired. So one node stands for all that a warp knows about other clusters, and it is
searched only when the warp meets an access from one of them.
"""

from typing import Any

from numpy import int32 as i32

from workbench.emulator.intrinsics import at, count_trailing_zeros, record, scratch
from workbench.emulator.native import fields, i64, inline, outlined
from workbench.emulator.sanitizer.events import state as m
from workbench.emulator.sanitizer.events.heap import GATE, LEARNED, entry, halt, reserve

# A *stamp* describes one access, or none if it is 0. From its top bit down it holds the agent's number in the launch,
# the time, the site, two flags and the lane.
TIME_SHIFT, SITE_SHIFT, STAMP_BITS = 24, 8, 63
STRONG, SEVERAL = 32, 64  # the flags; SEVERAL says that the cell has further writes in other layers

_CLOCK = fields("node", "fenced")  # The three rows follow.
_NODE = fields("first", "second", "search", "below", "serial", "base")  # Two rows follow, unless `base` is -1.
# Two clocks follow: one joins all arrivals, and the other those of the phases that are over.
_GATE = fields("base", "phase", "signal")
_CLOCK_BYTES, _NODE_BYTES, _GATE_BYTES = _CLOCK.itemsize, _NODE.itemsize, _GATE.itemsize


@inline
def clock_bytes(agents: int) -> int:
    return _CLOCK_BYTES + (12 * agents + 7 & -8)


@inline
def rows(clock: int) -> Any:
    return at(clock + _CLOCK_BYTES, i32)


@inline
def pending_time(monitor: Any) -> Any:
    """The time given to an access that is still in flight. It happens before nothing."""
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
def _next_time(monitor: Any, time: int) -> Any:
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
def _joined_node(monitor: Any, a: int, b: int) -> Any:
    """A node that stands for all that two nodes do."""
    if not a or not b or a == b:
        return a or b
    for newer, older in ((a, b), (b, a)):
        if older == record(newer, _NODE).first or older == record(newer, _NODE).second:
            return newer
    return _new_node(monitor, a, b, i64(-1))


@outlined
def _join(monitor: Any, into: int, other: int) -> None:
    """Adds to the clock `into` all that the clock `other` knows."""
    ours, theirs = record(into, _CLOCK), record(other, _CLOCK)
    ours.node, ours.fenced = _joined_node(monitor, ours.node, theirs.node), ours.fenced | theirs.fenced
    _raise_to(rows(into), rows(other), monitor.agents * (3 if theirs.fenced else 1))


@inline
def begin(monitor: Any, warp: Any, base: int) -> None:
    if base + monitor.agents >> STAMP_BITS - TIME_SHIFT - monitor.time_bits:
        halt(monitor, m.TOO_LONG)
    warp.base, warp.time = base, 1
    warp.split = warp.committed = warp.acquired = warp.published = warp.area = 0
    _zero(warp.clock, clock_bytes(monitor.agents))
    _zero(warp.copied, 4 * monitor.agents)
    _zero(warp.times, 4 * monitor.agents + 4)


@inline
def sync_lanes(monitor: Any, warp: Any, mask: int, whole: bool) -> None:
    """Orders the lanes in `mask`, as `__syncwarp` does. `whole` says that they are all of the warp's live lanes.

    Once only some lanes have synchronised, `warp.lanes` keeps a clock for each lane, with an entry for every other
    lane.
    """
    if whole:
        rows(warp.clock)[warp.index] = warp.time
    else:
        if not warp.split:
            warp.lanes, warp.split = warp.lanes or reserve(monitor, 4 * 32 * 32), 1
            _zero(warp.lanes, 4 * 32 * 32)
        known = scratch(32, i32)
        for lane in range(32):
            known[lane] = warp.time if mask >> lane & 1 else 0
        for gathers in (True, False):
            left = mask
            while left:
                own = at(warp.lanes + 128 * count_trailing_zeros(left), i32)
                left &= left - 1
                _raise_to(known if gathers else own, own if gathers else known, 32)
    warp.time = _next_time(monitor, warp.time)


@outlined
def _gate(monitor: Any, warp: Any, number: int, phase: int) -> Any:
    """The address of a gate's record. A gate learns that a phase is over only when it is next used."""
    found, size = entry(monitor, GATE | warp.slot << 32 | number), clock_bytes(monitor.agents)
    address = found[1] = found[1] or reserve(monitor, _GATE_BYTES + 2 * size)
    gate = record(address, _GATE)
    if gate.base != warp.base:
        _zero(address, _GATE_BYTES + 2 * size)
        gate.base = warp.base
    if gate.phase != phase:
        gate.phase = phase
        for word in range(size // 8):
            at(address + _GATE_BYTES + size, i64)[word] = at(address + _GATE_BYTES, i64)[word]
    return address


@inline
def arrive(monitor: Any, warp: Any, number: int, phase: int) -> None:
    arrivals = _gate(monitor, warp, number, phase) + _GATE_BYTES
    _join(monitor, arrivals, warp.clock)
    rows(arrivals)[warp.index] = warp.time
    warp.time = _next_time(monitor, warp.time)


@inline
def pass_gate(monitor: Any, warp: Any, number: int, phase: int, just_arrived: bool) -> None:
    """Orders the warp after all arrivals in the phases that are over."""
    if just_arrived:  # The gate has this node already. Joining the two again at each barrier would fill the heap.
        record(warp.clock, _CLOCK).node = 0
    _join(monitor, warp.clock, _gate(monitor, warp, number, phase) + _GATE_BYTES + clock_bytes(monitor.agents))
    warp.published = 0


@inline
def signal(monitor: Any, warp: Any, number: int, phase: int, also_waited_for: bool) -> None:
    """Call this just before copies complete. A warp that sees this phase of the mbarrier end is ordered after them."""
    address, times = _gate(monitor, warp, number, phase), at(warp.times, i32)
    gate = record(address, _GATE)
    if not gate.signal:
        gate.signal = monitor.readers + times[monitor.agents] % (monitor.agents - monitor.readers)
        times[monitor.agents] += 1
    warp.signal, warp.signal_time = gate.signal, _next_time(monitor, times[gate.signal])
    times[gate.signal] = rows(address + _GATE_BYTES)[gate.signal] = warp.signal_time
    if also_waited_for:
        at(warp.copied, i32)[gate.signal] = warp.signal_time


@inline
def wait_for_copied(monitor: Any, warp: Any) -> None:
    """Orders the warp after its own `cp.async` copies that have completed through an mbarrier."""
    _raise_to(rows(warp.clock), at(warp.copied, i32), monitor.agents)


@inline
def commit_group(monitor: Any, warp: Any) -> None:
    warp.committed = _next_time(monitor, warp.committed)


@inline
def wait_for_group(warp: Any, groups_left: int) -> None:
    """Orders the warp after its warpgroup's wgmmas, except those in the newest `groups_left` groups."""
    rows(warp.clock)[warp.group] = max(rows(warp.clock)[warp.group], warp.committed - groups_left)


@inline
def fence(monitor: Any, warp: Any, for_the_gpu: bool) -> None:
    for row in range(1, 2 + for_the_gpu):
        fenced = rows(warp.clock + 4 * row * monitor.agents)
        _raise_to(fenced, rows(warp.clock), monitor.agents)
        fenced[warp.index] = warp.time
    record(warp.clock, _CLOCK).fenced, warp.published = 1, 0
    warp.time = _next_time(monitor, warp.time)


@outlined
def release(monitor: Any, warp: Any, previous: int) -> Any:
    """Returns the node that a strong write leaves in memory.

    An atomic also keeps what the `previous` node published.
    """
    clock = record(warp.clock, _CLOCK)
    if not clock.fenced and not clock.node:
        return previous
    if not warp.published or (previous != warp.published and previous != warp.published_after):
        warp.published, warp.published_after = _new_node(monitor, previous, clock.node, warp.base), previous
        published = at(warp.published + _NODE_BYTES, i32)
        _raise_to(published, rows(warp.clock + 4 * monitor.agents), 2 * monitor.agents)
        if previous and record(previous, _NODE).base == warp.base:
            _raise_to(published, at(previous + _NODE_BYTES, i32), 2 * monitor.agents)
    return warp.published


@outlined
def acquire(monitor: Any, warp: Any, node: int) -> None:
    """Orders the warp after all that a node has published."""
    if not node or node == warp.acquired:
        return
    clock = record(warp.clock, _CLOCK)
    clock.node, warp.acquired, warp.published = _joined_node(monitor, clock.node, node), node, 0
    if record(node, _NODE).base == warp.base:
        clock.fenced = 1
        _raise_to(rows(warp.clock), at(node + _NODE_BYTES, i32), monitor.agents)
        _raise_to(rows(warp.clock + 4 * monitor.agents), at(node + _NODE_BYTES, i32), 2 * monitor.agents)


@inline
def _push(monitor: Any, address: int) -> None:
    if address and record(address, _NODE).search != monitor.searches:
        node = record(address, _NODE)
        node.search, node.below, monitor.search_top = monitor.searches, monitor.search_top, address


@outlined
def _reaches(monitor: Any, warp: Any, agent: int, time: int) -> bool:
    """Searches the warp's nodes for one that orders an agent's access before it.

    Each search resumes where the last one stopped, so a block that reads the results of all others takes linear time.
    """
    root = record(warp.clock, _CLOCK).node
    if root != monitor.search_root or warp.base != monitor.search_base:
        monitor.search_root, monitor.search_base, monitor.search_top = root, warp.base, 0
        monitor.searches += 1
        _push(monitor, root)
    while entry(monitor, LEARNED | agent)[1] < monitor.searches << 32 | time:
        if not monitor.search_top:
            return False
        node = record(monitor.search_top, _NODE)
        times = at(monitor.search_top + _NODE_BYTES + (0 if node.base == warp.base else 4 * monitor.agents), i32)
        monitor.search_top = node.below
        for other in range(monitor.agents if node.base >= 0 else 0):
            if times[other]:
                learned = entry(monitor, LEARNED | node.base + other)
                learned[1] = max(learned[1], monitor.searches << 32 | times[other])
        _push(monitor, node.first)
        _push(monitor, node.second)
    return True


@inline
def before_warp(monitor: Any, warp: Any, stamp: int, in_shared: bool) -> Any:
    """Whether the warp's clock alone orders an access before all of its lanes.

    Shared memory is reused from cluster to cluster, so a stamp there from another cluster is out of date.
    """
    agent = agent_of(monitor, stamp) - warp.base
    if 0 <= agent < monitor.agents:
        return time_of(monitor, stamp) <= rows(warp.clock)[agent]
    return in_shared or stamp >> TIME_SHIFT == 0


@outlined
def distance(monitor: Any, warp: Any, lane: int, stamp: int, in_shared: bool) -> int:
    """How far away an unordered access is: 1 in the same warp, 2 in the same cluster, and 3 in another cluster.

    It is 0 if the warp's clocks order the access before this lane.
    """
    if before_warp(monitor, warp, stamp, in_shared):
        return 0
    agent, time = agent_of(monitor, stamp) - warp.base, time_of(monitor, stamp)
    if agent != warp.index:
        return 2 if 0 <= agent < monitor.agents else 3
    if time != pending_time(monitor) and stamp & 31 == lane:
        return 0
    return 0 if warp.split and time <= at(warp.lanes, i32)[32 * lane + (stamp & 31)] else 1


@outlined
def ordered(monitor: Any, warp: Any, lane: int, stamp: int, in_shared: bool) -> bool:
    """Whether the access with this stamp happens before the lane's next one."""
    return not distance(monitor, warp, lane, stamp, in_shared) or (
        record(warp.clock, _CLOCK).node != 0
        and _reaches(monitor, warp, agent_of(monitor, stamp), time_of(monitor, stamp))
    )
