"""Nodes, which carry order from one cluster to another.

A strong write publishes the fenced rows of its warp's clock as a *node*, and a strong read acquires it. A node links to
the nodes that its writer had acquired. So one node stands for all that a warp knows about other clusters, and it is
searched only when the warp meets an access from one of them.
"""

from typing import Any

from workbench.emulator.intrinsics import address_of, at, record, scratch
from workbench.emulator.native import fields, i64, inline, outlined
from workbench.emulator.sanitizer.events import clocks
from workbench.emulator.sanitizer.events import state as m
from workbench.emulator.sanitizer.events.clocks import CLOCK
from workbench.emulator.sanitizer.events.heap import LEARNED, entry, reserve

# What a search notes in a node: twice its own number, plus one if it came there through a proxy fence; the node's
# priority in the search's skew heap, or 0 once it has left that; and its children there.
_VISIT = fields("met", "priority", "left", "right")
_LEFT_AT, _URGENT = 16, 2**62
# A node's header, which starts with a visit for each of the monitor's two searches. A clock follows, without its
# trailing empty rows, unless the node only links to others.
NODE = fields(
    *(f"{name}_{which}" for which in range(2) for name in _VISIT.names or ()),
    *("first", "second"),  # the nodes that it links to
    "shortcut",  # a node far below it, at which a search has ended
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
    node.first, node.second, node.serial, node.base = first, second, monitor.nodes, -1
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


@outlined
def _merged(which: int, a: int, b: int) -> Any:
    """Merges two skew heaps of nodes, and returns the top."""
    top = scratch(1, i64)
    link = address_of(top)
    while a and b:
        if _visit(a, which).priority < _visit(b, which).priority:
            a, b = b, a
        at(link, i64)[0], visit = a, _visit(a, which)
        a, visit.right, link = visit.right, visit.left, address_of(visit) + _LEFT_AT
    at(link, i64)[0] = a or b
    return top[0]


@inline
def _visit(node: int, which: int) -> Any:
    return record(node + which * _VISIT_BYTES, _VISIT)


@outlined
def _push(search: Any, which: int, address: int, past_fence: int, bonus: int) -> None:
    """Puts a node in a search's heap, unless the search has met it in this way already."""
    visit, met = _visit(address, which), 2 * search.number + past_fence
    if address and visit.met < met:
        if visit.met < 2 * search.number or not visit.priority:
            visit.priority, visit.left, visit.right = record(address, NODE).serial + bonus, 0, 0
            search.top = _merged(which, search.top, address)
        visit.met = met


@inline
def _learned(monitor: Any, which: int, base: int, column: int) -> Any:
    """Points to the key and the latest time that a search has found for a column of the cluster at `base`."""
    return entry(monitor, LEARNED | (which << 56) | (base // monitor.agents * monitor.columns + column))


@outlined
def reaches(monitor: Any, warp: Any, root: int, row: int, stamp: int) -> bool:
    """Whether the nodes from `root` down put an access in this row of the warp's clock.

    It searches the newest nodes first, and notes in the hash table the latest time that it has found for each column.
    While the question stays the same, each call resumes the last search. So a block that reads the results of all
    others takes linear time. So does a chain of blocks that all read what the first wrote, since a search leaves a
    shortcut. KNOWN has a search to itself, since an access through a proxy asks about two rows in turn.
    """
    which, asker = i64(row != m.KNOWN), (warp.base * 16 + warp.rank) * m.ROWS + row
    search = record(monitor.searches + which * _SEARCH_BYTES, m.SEARCH)
    if root != search.root or asker != search.asker:
        search.root, search.asker, search.top, search.number = root, asker, 0, search.number + 1
        _push(search, which, root, i64(0), i64(0))
    agent = clocks.agent_of(monitor, stamp)
    index, base = agent % monitor.agents, agent - agent % monitor.agents
    by_lane = clocks.lane_column(monitor, index, stamp & 31) if monitor.strict and index < monitor.warps else index
    # The search's number lies above each time, so that what earlier searches noted compares as less.
    wanted = (search.number << 32) | clocks.time_of(monitor, stamp)
    last = steps = 0
    while _learned(monitor, which, base, index)[1] < wanted and _learned(monitor, which, base, by_lane)[1] < wanted:
        if not search.top:
            return False
        node, clock, last, steps = record(search.top, NODE), search.top + NODE_BYTES, search.top, steps + 1
        visit = _visit(search.top, which)
        search.top, visit.priority, past_fence = _merged(which, visit.left, visit.right), 0, visit.met & 1
        # What lies behind a proxy fence need only have been released.
        read = released_row(node, warp) if row == m.KNOWN or past_fence else row
        read = m.MAPS_RELEASED if past_fence and row == m.FOR_MAPS else read
        times = clocks.row_of(monitor, clock, read)
        for column in range(monitor.columns if node.base >= 0 and (record(clock, CLOCK).used >> read) & 1 else 0):
            if times[column]:
                learned = _learned(monitor, which, node.base, column)
                learned[1] = max(learned[1], (search.number << 32) | times[column])
        past_fence |= (node.fences >> row) & 1
        _push(search, which, node.first, past_fence, i64(0))
        _push(search, which, node.second, past_fence, i64(0))
        _push(search, which, node.shortcut, past_fence, i64(_URGENT))
    if steps > 2:
        record(root, NODE).shortcut = last
    return True
