"""Stamps, which record accesses, and vector clocks, which say what happens before a warp's next access.

An *agent* is whatever makes accesses: a warp, a warpgroup's tensor cores, or the copies that signal one mbarrier. Each
agent counts its own time. A clock has rows, with a *column* for every agent of the cluster. The row KNOWN holds the
time up to which that agent's accesses happen before the warp's next one. A fence copies that row to another, and all
rows travel together through barriers. So each of the other rows holds what lies behind one kind of fence.

At the strict level a row also has a column for every lane, and a lane may have a clock of its own for what the rest of
its warp does not know.
"""

from typing import Any

from numpy import int32 as i32

from workbench.emulator.intrinsics import at, count_trailing_zeros, record
from workbench.emulator.native import fields, inline
from workbench.emulator.sanitizer.events import state as m
from workbench.emulator.sanitizer.events.heap import halt

# A *stamp* describes one access, or none if it is 0. From its top bit down it holds the agent's number in the launch,
# the time, the site, four flags and the lane. So `stamp & 31` is the lane.
TIME_SHIFT, SITE_SHIFT, STAMP_BITS = 25, 9, 63
STRONG = 32
SEVERAL = 64  # Only on a plain write: its cell has further writes. See `shadow.py`.
IN_CLUSTER, IN_BLOCK = 64, 128  # Only on a strong access: its scope is narrower than the GPU.
PROXIED = 256  # An access through another proxy needs no proxy fence after it.

# A clock's header. Its rows follow, each with an i32 for every column.
CLOCK = fields(
    "node",  # for all that it has acquired from other clusters: see `nodes.py`
    "seen",  # for what strong reads have observed, whether or not they have acquired it
    "nearby",  # for the part of that which was published in its own cluster, at the strict level
    "used",  # a bit for each row but KNOWN that holds anything, and the bits AFTER_*
)
HEADER_BYTES, ALL_ROWS = CLOCK.itemsize, (1 << m.ROWS) - 1


@inline
def clock_bytes(columns: int, count: int) -> int:
    """The size of a clock with `count` rows, rounded up to whole words."""
    return HEADER_BYTES + ((4 * count * columns + 7) & -8)


@inline
def known(clock: int) -> Any:
    """A clock's row KNOWN."""
    return at(clock + HEADER_BYTES, i32)


@inline
def row_of(monitor: Any, clock: int, row: int) -> Any:
    return at(clock + HEADER_BYTES + 4 * row * monitor.columns, i32)


@inline
def row_to_fill(monitor: Any, clock: int, row: int) -> Any:
    """As `row_of`, for a caller that will put times in the row."""
    record(clock, CLOCK).used |= 1 << row
    return row_of(monitor, clock, row)


@inline
def lane_column(monitor: Any, index: int, lane: int) -> Any:
    """The column of one lane of the warp with this index in its cluster."""
    return monitor.agents + 32 * index + lane


@inline
def raise_to(ours: Any, theirs: Any, count: int) -> None:
    """Sets `ours` to the elementwise maximum of two rows of times."""
    for column in range(count):
        ours[column] = max(ours[column], theirs[column])


@inline
def zero(address: int, size: int) -> None:
    for word in range(size // 4):
        at(address, i32)[word] = 0


@inline
def clear(monitor: Any, clock: int) -> None:
    header = record(clock, CLOCK)
    rows = (header.used & ALL_ROWS) | 1
    header.node = header.seen = header.nearby = header.used = 0
    while rows:
        zero(clock + HEADER_BYTES + 4 * count_trailing_zeros(rows) * monitor.columns, 4 * monitor.columns)
        rows &= rows - 1


@inline
def pending_time(monitor: Any) -> Any:
    """The time given to an access that is still in flight. It happens before nothing."""
    return (1 << monitor.time_bits) - 1


@inline
def lingering_time(monitor: Any) -> Any:
    """As `pending_time`, for a write whose value the emulator has stored, although the kernel cannot rely on that."""
    return pending_time(monitor) - 1


@inline
def next_time(monitor: Any, time: int) -> Any:
    """Returns `time + 1`, and halts the monitor if that comes too close to `lingering_time`."""
    if time + 2 >= lingering_time(monitor):
        halt(monitor, m.TOO_LONG)
    return time + 1


@inline
def time_of(monitor: Any, stamp: int) -> Any:
    return (stamp >> TIME_SHIFT) & pending_time(monitor)


@inline
def agent_of(monitor: Any, stamp: int) -> Any:
    return stamp >> (TIME_SHIFT + monitor.time_bits)


@inline
def site_of(stamp: int) -> Any:
    return (stamp >> SITE_SHIFT) & (m.MAX_SITES - 1)


@inline
def stamp_of(monitor: Any, agent: int, time: int) -> Any:
    """A stamp with only its agent and time filled in."""
    return ((agent << monitor.time_bits) | time) << TIME_SHIFT
