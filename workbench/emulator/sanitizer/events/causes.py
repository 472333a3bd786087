"""Works out which synchronisation a race lacks, so that its report can name the cure."""

from typing import Any

from workbench.emulator.intrinsics import record
from workbench.emulator.native import i64, inline, native
from workbench.emulator.sanitizer.events import clocks, nodes
from workbench.emulator.sanitizer.events import state as m
from workbench.emulator.sanitizer.events.clocks import CLOCK
from workbench.emulator.sanitizer.events.heap import ARRIVAL, SIGNAL, entry
from workbench.emulator.sanitizer.events.order import clock_of, in_row, knows, ordered


@inline
def _diagnose(monitor: Any, warp: Any, lane: int, stamp: int, in_shared: bool) -> Any:
    own, agent = clock_of(warp, lane), clocks.agent_of(monitor, stamp)
    if ordered(monitor, warp, lane, stamp, in_shared, i64(m.KNOWN)):
        return m.NO_PROXY_FENCE, 0
    seen = nodes.joined(monitor, record(own, CLOCK).seen, record(warp.clock, CLOCK).seen)
    if monitor.strict and seen and nodes.reaches(monitor, warp, seen, i64(m.KNOWN), stamp):
        return m.NO_ACQUIRE, monitor.observed_at
    for other in range(32 if warp.apart and agent != warp.base + warp.index else 0):
        seen_there = record(clock_of(warp, other), CLOCK).seen
        if knows(monitor, warp, other, i64(m.KNOWN), stamp) or (
            seen_there and nodes.reaches(monitor, warp, seen_there, i64(m.KNOWN), stamp)
        ):
            return m.ONE_LANE_WAITS, warp.waited_at
    arrival = entry(monitor, ARRIVAL | agent)[1]
    if arrival and (
        in_row(monitor, warp, own, m.EXECUTED, stamp) or knows(monitor, warp, lane, i64(m.EXECUTED), stamp)
    ):
        return arrival & 255, arrival >> 8
    signal = entry(monitor, SIGNAL | (agent - agent % monitor.agents))[1]
    if not signal or not monitor.has_observed:
        return m.NO_BARRIER, 0
    root = nodes.joined(monitor, seen, nodes.joined(monitor, record(own, CLOCK).node, record(warp.clock, CLOCK).node))
    is_fenced = root != 0 and nodes.reaches(monitor, warp, root, i64(m.FOR_BLOCK), stamp)
    return m.NARROW_FENCE if is_fenced else m.NO_RELEASE, signal - 1


@native
def diagnose(address: int, lane: int, stamp: int, in_shared: bool) -> tuple[int, int]:
    """Returns the cause of a race between a lane's next access and an earlier one, and the site that lacks the cure.

    `address` is that of the lane's warp, whose clocks must not have moved on.
    """
    warp = record(address, m.WATCHED_WARP)
    cause, site = _diagnose(record(warp.monitor, m.MONITOR), warp, lane, stamp, in_shared)
    return cause, site
