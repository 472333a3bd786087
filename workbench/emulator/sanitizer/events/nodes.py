"""Nodes, which carry order from one cluster to another.

A strong write publishes the fenced rows of its warp's clock as a *node*, and a strong read acquires it. A node links to
the nodes that its writer had acquired. So one node stands for all that a warp knows about other clusters, and it is
searched only when the warp meets an access from one of them.
"""

from typing import Any

from workbench.emulator.intrinsics import record
from workbench.emulator.native import fields, i64, inline, outlined
from workbench.emulator.sanitizer.events import clocks
from workbench.emulator.sanitizer.events import state as m
from workbench.emulator.sanitizer.events.clocks import CLOCK
from workbench.emulator.sanitizer.events.heap import LEARNED, entry, reserve

# What a search notes in a node: twice its own number, plus one if it came there through a proxy fence; and the next
# node on its stack, or _POPPED.
_VISIT = fields("met", "below")
_POPPED = -1
# A node's header, which starts with a visit for each of the monitor's two searches. A clock follows, without its
# trailing empty rows, unless the node only links to others.
NODE = fields(
    *("met_0", "below_0", "met_1", "below_1"),
    *("first", "second"),  # the nodes that it links to, the newer one second
    "serial",  # its place in the order in which nodes were made
    *("base", "rank"),  # the first agent of its writer's cluster, or -1 if it has no clock; its writer's block there
    "fences",  # a bit for the row of each proxy fence that lies between the nodes below it and its holder
)
NODE_BYTES, _VISIT_BYTES, _SEARCH_BYTES = NODE.itemsize, _VISIT.itemsize, m.SEARCH.itemsize


@outlined
def new_node(monitor: Any, first: int, second: int, rows: int) -> Any:
    """Makes a node that links to two others, either of which may be 0. It has room for a clock with `rows` rows."""
    address = reserve(monitor, NODE_BYTES + (clocks.clock_bytes(monitor.columns, rows) if rows else 0))
    node = record(address, NODE)
    monitor.nodes += 1
    newest_last = not first or (second != 0 and record(first, NODE).serial < record(second, NODE).serial)
    node.first, node.second = (first, second) if newest_last else (second, first)
    node.serial, node.base = monitor.nodes, -1
    return address


@outlined
def joined(monitor: Any, a: int, b: int) -> Any:
    """Returns a node that stands for both `a` and `b`.

    It reuses one of them if that links to the other, or the latest join, since the lanes of a warp make the same one.
    """
    if not a or not b or a == b:
        return a or b
    for newer, older in ((a, b), (b, a)):
        if older == record(newer, NODE).first or older == record(newer, NODE).second:
            return newer
    latest = record(monitor.latest_join, NODE)
    if (
        not monitor.latest_join
        or min(a, b) != min(latest.first, latest.second)
        or a + b != latest.first + latest.second
    ):
        monitor.latest_join = new_node(monitor, a, b, i64(0))
    return monitor.latest_join


@inline
def behind_fences(monitor: Any, node: int, rows: int) -> Any:
    """Returns a node that stands for `node` with proxy fences after it. `rows` has a bit for the row of each."""
    if not node or (record(node, NODE).fences & rows) == rows:
        return node
    fenced = new_node(monitor, node, i64(0), i64(0))
    record(fenced, NODE).fences = rows
    return fenced


@inline
def released_row(node: Any, warp: Any) -> Any:
    """The row of a node's clock whose scope includes this warp."""
    return m.FOR_GPU if node.base != warp.base else m.FOR_CLUSTER if node.rank != warp.rank else m.FOR_BLOCK


@inline
def _push(search: Any, which: int, address: int, past_fence: int) -> None:
    """Puts a node on a search's stack, unless the search has met it in this way already."""
    visit, met = record(address + which * _VISIT_BYTES, _VISIT), 2 * search.number + past_fence
    if address and visit.met < met:
        if visit.met < 2 * search.number or visit.below == _POPPED:
            visit.below, search.top = search.top, address
        visit.met = met


@inline
def _learned(monitor: Any, which: int, base: int, column: int) -> Any:
    """Points to the key and the latest time that a search has found for a column of the cluster at `base`."""
    return entry(monitor, LEARNED | (which << 56) | (base // monitor.agents * monitor.columns + column))


@outlined
def reaches(monitor: Any, warp: Any, root: int, row: int, stamp: int) -> bool:
    """Whether the nodes from `root` down put an access in this row of the warp's clock.

    This is a depth-first search, which notes in the hash table the latest time that it has found for each column. While
    the question stays the same, each call resumes the last search. So a block that reads the results of all others
    takes linear time. KNOWN has a search to itself, since an access through a proxy asks about two rows in turn.
    """
    which, asker = i64(row != m.KNOWN), (warp.base * 16 + warp.rank) * m.ROWS + row
    search = record(monitor.searches + which * _SEARCH_BYTES, m.SEARCH)
    if root != search.root or asker != search.asker:
        search.root, search.asker, search.top, search.number = root, asker, 0, search.number + 1
        _push(search, which, root, i64(0))
    agent = clocks.agent_of(monitor, stamp)
    index, base = agent % monitor.agents, agent - agent % monitor.agents
    by_lane = clocks.lane_column(monitor, index, stamp & 31) if monitor.strict and index < monitor.warps else index
    # The search's number lies above each time, so that what earlier searches noted compares as less.
    wanted = (search.number << 32) | clocks.time_of(monitor, stamp)
    while _learned(monitor, which, base, index)[1] < wanted and _learned(monitor, which, base, by_lane)[1] < wanted:
        if not search.top:
            return False
        node, clock = record(search.top, NODE), search.top + NODE_BYTES
        visit = record(search.top + which * _VISIT_BYTES, _VISIT)
        search.top, visit.below, past_fence = visit.below, _POPPED, visit.met & 1
        # What lies behind a proxy fence need only have been released.
        read = released_row(node, warp) if row == m.KNOWN or past_fence else row
        read = m.MAPS_RELEASED if past_fence and row == m.FOR_MAPS else read
        times = clocks.row_of(monitor, clock, read)
        for column in range(monitor.columns if node.base >= 0 and (record(clock, CLOCK).used >> read) & 1 else 0):
            if times[column]:
                learned = _learned(monitor, which, node.base, column)
                learned[1] = max(learned[1], (search.number << 32) | times[column])
        past_fence |= (node.fences >> row) & 1
        _push(search, which, node.first, past_fence)
        _push(search, which, node.second, past_fence)
    return True
