"""Watchers for what orders accesses: the start and end of a block, barriers, mbarriers and fences.

The watchers that count instructions and stop for the debugger are here too.
"""

from typing import Any

from numpy import uint8 as u8
from numpy import uint32 as u32

from workbench.emulator.intrinsics import address_of, at, ballot, count_ones, count_trailing_zeros, record, scratch
from workbench.emulator.machine.mbarriers import phase_of
from workbench.emulator.native import i64, inline, outlined
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.vm.handlers import DECLARED
from workbench.emulator.ptx.vm.state import OK, block_of, warp_of
from workbench.emulator.ptx.watchers.support import gate_of, next_op, run_op, status, watcher
from workbench.emulator.sanitizer.events import state as m
from workbench.emulator.sanitizer.events.counting import count_instructions
from workbench.emulator.sanitizer.events.dispatch import access, event, monitor_of

_BARRIER, _ARRIVE, _WAIT = map(m.TRACED.index, ("barrier", "arrive", "wait"))


@inline
def _fill(address: int, size: int, value: int) -> None:
    for byte in range(size):
        at(address, u8)[byte] = value


@outlined
def _begin_cluster(cluster: Any, register_bytes: int, frame_bytes: int) -> None:
    """Tells the monitor of a new cluster, clears its registers' marks, and marks its memory as never written."""
    queue = record(cluster.queue, s.QUEUE)
    for rank in range(cluster.block_count):
        marks = cluster.marks + rank * cluster.shared_size
        _fill(marks, cluster.shared_size if cluster.marks else 0, m.NEVER_WRITTEN)
        _fill(marks, s.RESERVED_SHARED if cluster.marks else 0, 0)
        for index in range(cluster.warps_per_block):
            warp = warp_of(block_of(cluster, rank), index)
            where = at(warp.registers + s.BLOCK_INDEX, u32)
            block = (i64(where[64]) * queue.grid_y * queue.size_y + where[32]) * queue.grid_x * queue.size_x + where[0]
            event(warp.watched, m.BEGIN, cluster.position, block, 0, 0)
            if cluster.seats:
                event(warp.watched, m.TAKE_SEAT, cluster.position % cluster.seats, 0, 0, 0)
            # The words that `follow_flight` keeps lie after the marks, and are always cleared.
            first = warp.shadow + s.FIRST_REGISTER if warp.tainted else 2 * warp.shadow
            _fill(warp.registers + first, register_bytes - first if warp.shadow else 0, 0)
            for lane in range(32 if warp.local_marks else 0):
                _fill(warp.local_marks + lane * warp.local_size, frame_bytes, m.NEVER_WRITTEN)
            warp.tainted = warp.landed = warp.held = warp.released = warp.strays = 0
            warp.stepped = block == cluster.stepped_block


@watcher("register_bytes", "frame_bytes")
def begin(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Prepares all the warps of a cluster for the monitor, when the first of them runs.

    The operands are the sizes of a warp's register file and of a thread's stack frames.
    """
    cluster = record(warp.cluster, s.CLUSTER)
    if not cluster.begun:
        cluster.begun = 1
        _begin_cluster(cluster, i64(op.register_bytes), i64(op.frame_bytes))
    return status(warp)


@inline
def _phase(warp: Any, number: int) -> Any:
    return record(record(warp.block, s.BLOCK).barriers + number * s.BARRIER_BYTES, s.BARRIER).phase


@outlined
def _trace(warp: Any, kind: int, site: int, lanes: int, number: int) -> None:
    if record(warp.watched, m.WATCHED_WARP).traced:
        numbers = scratch(32, i64)
        for lane in range(32):
            numbers[lane] = number
        event(warp.watched, m.TRACE, kind, site, lanes, address_of(numbers))


@watcher("site", "number", "waits", "aligned", "passed")
def watch_barrier(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Reports an arrival at the barrier whose number is in the register `number`, or that the warp has `passed` it."""
    lane = count_trailing_zeros(mask)
    number, site = i64(at(registers + op.number, u32)[lane]) & s.BARRIERS - 1, i64(op.site)
    if op.passed:
        event(warp.watched, m.PASS, s.BARRIERS * warp.rank + number, _phase(warp, number), mask == warp.live, 0)
        return status(warp)
    if op.waits and op.aligned and warp.blocked and warp.barrier_watcher != address_of(op):
        other_site = record(warp.barrier_watcher, _AT_BARRIER).site
        event(warp.watched, m.NOTE, m.SPLIT_BARRIER, site, lane, other_site)
    warp.barrier_watcher = address_of(op) if op.waits else warp.barrier_watcher
    _trace(warp, _BARRIER if op.waits else _ARRIVE, site, mask, number)
    event(warp.watched, m.ARRIVE, s.BARRIERS * warp.rank + number, _phase(warp, number), 0, 0)
    return status(warp)


_AT_BARRIER = DECLARED["watch_barrier"].record


@watcher("site", "passed")
def watch_cluster_barrier(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Reports an arrival at the cluster's barrier, or that the warp has `passed` it."""
    _trace(warp, _WAIT if op.passed else _ARRIVE, i64(op.site), mask, i64(m.CLUSTER_GATE))
    event(warp.watched, m.PASS if op.passed else m.ARRIVE, m.CLUSTER_GATE, record(warp.cluster, s.CLUSTER).phase, 0, 0)
    return status(warp)


@watcher()
def watch_exit(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Lanes that exit count as having arrived at the next barrier of their block, and at that of their cluster."""
    cluster = record(warp.cluster, s.CLUSTER)
    event(warp.watched, m.ARRIVE, s.BARRIERS * warp.rank, _phase(warp, 0), 0, 0)
    if cluster.block_count > 1:
        event(warp.watched, m.ARRIVE, m.CLUSTER_GATE, cluster.phase, 0, 0)
    if cluster.seats:
        event(warp.watched, m.LEAVE_SEAT, cluster.position % cluster.seats, 0, 0, 0)
    return status(warp)


@watcher("site", "over")
def watch_mbarrier(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Reports arrivals at mbarriers, or the tests that find an mbarrier's phase over.

    `over` is the register of a test's result, or 0 for an arrival. A test changes nothing, so the watcher runs it early
    to learn the result.
    """
    located, left = at(registers + s.LOCATED, i64), mask
    if op.over:
        run_op(next_op(address_of(op)), warp, registers, mask)
        left &= ballot(at(registers + op.over, u8))
    while left:
        mbarrier, lanes = located[count_trailing_zeros(left)], 0
        for lane in range(32):
            lanes |= i64(located[lane] == mbarrier) << lane & left
        left &= ~lanes
        access(warp.watched, registers + s.LOCATED, lanes & -lanes, 8, m.PEEK | m.STRONG | m.UNSEEN, op.site)
        gate, phase = gate_of(warp, mbarrier), phase_of(at(mbarrier, i64)[0])
        _trace(warp, _WAIT if op.over else _ARRIVE, i64(op.site), lanes, gate)
        event(warp.watched, m.PASS if op.over else m.ARRIVE, gate, phase, 0, 0)
    return status(warp)


@watcher("event", "argument")
def tell(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Passes an event that has one argument to the monitor."""
    event(warp.watched, op.event, op.argument, 0, 0, 0)
    if op.event == m.WAIT_GROUP:
        warp.landed = max(warp.landed, record(warp.watched, m.WATCHED_WARP).committed - op.argument)
    return status(warp)


@watcher("site", "multiply_adds")
def tally(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Counts an instruction."""
    monitor = monitor_of(warp.watched)
    count_instructions(monitor, op.site, 1, count_ones(mask), op.multiply_adds)
    return OK


@watcher("number")
def stop_point(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Holds the warp if the debugger has armed this stop, so that the rest of its block can catch up."""
    if warp.released == address_of(op):
        warp.released = 0
    elif warp.stepped and at(record(warp.cluster, s.CLUSTER).stops, u8)[op.number]:
        warp.held, warp.held_at = mask, address_of(op)
        warp.yielded |= warp.live
        return s.RETRY
    return OK
