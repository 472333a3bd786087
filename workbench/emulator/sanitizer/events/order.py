"""Asks the clocks whether an earlier access happens before a lane's next one.

`bridge` is the row of the proxy fence that must also lie between the two, or KNOWN if none is needed. Clusters reuse
the same shared memory, so a stamp there from another cluster is stale and counts as ordered.
"""

from typing import Any

from numpy import int32 as i32

from workbench.emulator.intrinsics import at, record
from workbench.emulator.native import i64, inline, outlined
from workbench.emulator.sanitizer.events import nodes
from workbench.emulator.sanitizer.events import state as m
from workbench.emulator.sanitizer.events.clocks import (
    CLOCK,
    PROXIED,
    TIME_SHIFT,
    agent_of,
    known,
    lane_column,
    lingering_time,
    row_of,
    time_of,
)


@inline
def clock_of(warp: Any, lane: int) -> Any:
    """The lane's own clock if it knows more than its warp, and otherwise the warp's."""
    return at(warp.own, i64)[lane] if (warp.apart >> lane) & 1 else warp.clock


@inline
def before_warp(monitor: Any, warp: Any, stamp: int, in_shared: bool, bridge: int) -> Any:
    """The quick test, by the warp's clock alone. A stamp with no agent and time records no access, and passes."""
    agent, time = agent_of(monitor, stamp) - warp.base, time_of(monitor, stamp)
    if 0 <= agent < monitor.agents:
        bridged = bridge == m.KNOWN or (stamp & PROXIED) != 0 or time <= row_of(monitor, warp.clock, bridge)[agent]
        return time <= known(warp.clock)[agent] and bridged
    return in_shared or (stamp >> TIME_SHIFT) == 0


@inline
def in_row(monitor: Any, warp: Any, clock: int, row: int, stamp: int) -> Any:
    """Whether a row of one clock covers an access, in the column of its agent or of its lane."""
    agent, time, times = agent_of(monitor, stamp) - warp.base, time_of(monitor, stamp), row_of(monitor, clock, row)
    by_lane = lane_column(monitor, agent, stamp & 31) if monitor.strict and agent < monitor.warps else agent
    return 0 <= agent < monitor.agents and (time <= times[agent] or time <= times[by_lane])


@outlined
def knows(monitor: Any, warp: Any, lane: int, row: int, stamp: int) -> bool:
    """Whether a row covers an access: in the warp's clock, in the lane's own, or in the nodes that they hold."""
    own = clock_of(warp, lane)
    if in_row(monitor, warp, warp.clock, row, stamp) or in_row(monitor, warp, own, row, stamp):
        return True
    header = record(own, CLOCK)
    header.node = nodes.joined(monitor, header.node, record(warp.clock, CLOCK).node)
    return header.node != 0 and nodes.reaches(monitor, warp, header.node, row, stamp)


@outlined
def distance(monitor: Any, warp: Any, lane: int, stamp: int, in_shared: bool) -> int:
    """How far away an unordered access is: 1 in the same warp, 2 in the same cluster, and 3 in another cluster.

    It is 0 if the access is ordered before this lane, as far as that shows without a search of the nodes.
    """
    if before_warp(monitor, warp, stamp, in_shared, m.KNOWN):
        return 0
    for clock in (warp.clock, clock_of(warp, lane)):
        if monitor.strict and in_row(monitor, warp, clock, m.KNOWN, stamp):
            return 0
    agent, time = agent_of(monitor, stamp) - warp.base, time_of(monitor, stamp)
    if agent != warp.index:
        return 2 if 0 <= agent < monitor.agents else 3
    if time < lingering_time(monitor) and (stamp & 31) == lane:
        return 0
    return 0 if warp.split and time <= at(warp.lanes, i32)[32 * lane + (stamp & 31)] else 1


@outlined
def ordered(monitor: Any, warp: Any, lane: int, stamp: int, in_shared: bool, bridge: int) -> bool:
    """Whether the access with this stamp happens before the lane's next one."""
    if before_warp(monitor, warp, stamp, in_shared, bridge):
        return True
    if distance(monitor, warp, lane, stamp, in_shared) and not knows(monitor, warp, lane, i64(m.KNOWN), stamp):
        return False
    return bridge == m.KNOWN or (stamp & PROXIED) != 0 or knows(monitor, warp, lane, bridge, stamp)


@outlined
def was_announced(monitor: Any, warp: Any, lane: int, stamp: int) -> bool:
    """Whether the lane has seen a flag or a ticket that follows another warp's volatile store."""
    seen = nodes.joined(monitor, record(clock_of(warp, lane), CLOCK).seen, record(warp.clock, CLOCK).seen)
    is_other = agent_of(monitor, stamp) != warp.base + warp.index
    return is_other and seen != 0 and nodes.reaches(monitor, warp, seen, i64(m.EXECUTED), stamp)
