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
from workbench.emulator.ptx.watchers.rules import compare_wgmmas
from workbench.emulator.ptx.watchers.support import gate_of, next_op, run_op, status, watcher
from workbench.emulator.sanitizer.events import state as m
from workbench.emulator.sanitizer.events.counting import count_instructions
from workbench.emulator.sanitizer.events.dispatch import access, event, monitor_of

_BARRIER, _ARRIVE, _WAIT = map(m.TRACED.index, ("barrier", "arrive", "wait"))
_FOR_ALL = m.releasing_rows("gpu")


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
        # The reserved bytes at the start count as defined.
        _fill(marks, s.RESERVED_SHARED if cluster.marks else 0, 0)
        for index in range(cluster.warps_per_block):
            warp = warp_of(block_of(cluster, rank), index)
            # The block's x, y and z are three registers of 32 lanes. `block` is its flat index in the grid.
            xyz = at(warp.registers + s.BLOCK_INDEX, u32)
            block = (i64(xyz[64]) * queue.grid_y * queue.size_y + xyz[32]) * queue.grid_x * queue.size_x + xyz[0]
            event(warp.watched, m.BEGIN, cluster.position, block, 0, 0)
            if cluster.seats:
                event(warp.watched, m.TAKE_SEAT, cluster.position % cluster.seats, 0, 0, 0)
            # The register file holds the registers, their marks, and then the words of `follow_flight`. Those words are
            # always cleared, and the marks only if the previous cluster may have left some.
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
    """The phase of the block's barrier with this number."""
    return record(record(warp.block, s.BLOCK).barriers + number * s.BARRIER_BYTES, s.BARRIER).phase


@outlined
def _trace(warp: Any, kind: int, site: int, lanes: int, number: int) -> None:
    """Traces a synchronisation by these lanes, with the number of its barrier or gate."""
    if record(warp.watched, m.WATCHED_WARP).traced:
        numbers = scratch(32, i64)
        for lane in range(32):
            numbers[lane] = number
        event(warp.watched, m.TRACE, kind, site, lanes, address_of(numbers))


@inline
def _check_arrival(warp: Any, op: Any, number: int, threads: int, lane: int) -> None:
    """Reports an arrival at a named barrier that does not agree with the earlier ones in its phase."""
    block, warps = record(warp.block, s.BLOCK), record(warp.cluster, s.CLUSTER).warps_per_block
    barrier, watched = (
        record(block.barriers + number * s.BARRIER_BYTES, s.BARRIER),
        record(warp.watched, m.WATCHED_WARP),
    )
    # An aligned barrier needs all lanes at one instruction, but some of them already wait at another.
    if op.waits and op.aligned and warp.blocked and warp.barrier_watcher != address_of(op):
        event(warp.watched, m.NOTE, m.SPLIT_BARRIER, op.site, lane, record(warp.barrier_watcher, _AT_BARRIER).site)
    if barrier.arrived and (barrier.expected or warps) != (threads // 32 or warps):
        event(warp.watched, m.NOTE, m.COUNTS_DIFFER, op.site, lane, 0)
    if not monitor_of(warp.watched).strict:
        return
    arrival = 1 + number + s.BARRIERS * barrier.phase
    if watched.named_arrival >> 16 == arrival:
        event(warp.watched, m.NOTE, m.ARRIVES_TWICE, op.site, lane, watched.named_arrival & 0xFFFF)
    watched.named_arrival = watched.named_arrival if op.waits else (arrival << 16) | op.site
    for index in range(warps if op.waits and op.aligned and not threads else 0):
        other = warp_of(block, index)
        if other.counted and other.barrier == number and other.barrier_watcher != address_of(op):
            other_site = record(other.barrier_watcher, _AT_BARRIER).site
            event(warp.watched, m.NOTE, m.BARRIERS_APART, op.site, lane, other_site)


@watcher("site", "number", "threads", "waits", "aligned", "passed")
def watch_barrier(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Reports an arrival at the barrier whose number is in the register `number`, or that the warp has `passed` it."""
    lane = count_trailing_zeros(mask)
    number = i64(at(registers + op.number, u32)[lane]) & (s.BARRIERS - 1)
    gate = s.BARRIERS * warp.rank + number
    if op.passed:
        event(warp.watched, m.PASS, gate, _phase(warp, number), s.ALL_LANES, mask == warp.live)
        return status(warp)
    _check_arrival(warp, op, number, i64(at(registers + op.threads, u32)[lane]), lane)
    warp.barrier_watcher = address_of(op) if op.waits else warp.barrier_watcher
    _trace(warp, _BARRIER if op.waits else _ARRIVE, i64(op.site), mask, number)
    event(warp.watched, m.ARRIVE, gate, _phase(warp, number), s.ALL_LANES, 0)
    return status(warp)


# The layout of that watcher's own operands, through which it reads the site of another barrier.
_AT_BARRIER = DECLARED["watch_barrier"].record


@watcher("site", "passed", "cause")
def watch_cluster_barrier(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Reports an arrival at the cluster's barrier, or that the warp has `passed` it. `cause` is as for ARRIVE."""
    watched, phase = record(warp.watched, m.WATCHED_WARP), record(warp.cluster, s.CLUSTER).phase
    _trace(warp, _WAIT if op.passed else _ARRIVE, i64(op.site), mask, i64(m.CLUSTER_GATE))
    if not op.passed:
        watched.at_cluster_gate |= mask
        event(warp.watched, m.ARRIVE, m.CLUSTER_GATE, phase, s.ALL_LANES, op.cause | (i64(op.site) << 8))
        return status(warp)
    if mask & ~watched.at_cluster_gate:
        event(warp.watched, m.NOTE, m.NEVER_ARRIVED, op.site, count_trailing_zeros(mask & ~watched.at_cluster_gate), 0)
    watched.at_cluster_gate &= ~mask
    event(warp.watched, m.PASS, m.CLUSTER_GATE, phase, s.ALL_LANES, 0)
    return status(warp)


@watcher("has_visits")
def watch_exit(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Reports lanes that exit as arrivals at barrier 0 of their block, and at the barrier of their cluster.

    `has_visits` says that the kernel has bulk copies or can reach other blocks, so that a block's end matters.
    """
    cluster = record(warp.cluster, s.CLUSTER)
    event(warp.watched, m.ARRIVE, s.BARRIERS * warp.rank, _phase(warp, 0), s.ALL_LANES, 0)
    if cluster.block_count > 1:
        event(warp.watched, m.ARRIVE, m.CLUSTER_GATE, cluster.phase, s.ALL_LANES, 0)
    if cluster.seats:
        event(warp.watched, m.SYNC_LANES, mask, 1, 0, 0)
        event(warp.watched, m.FENCE, _FOR_ALL, mask, 0, 0)
        event(warp.watched, m.LEAVE_SEAT, cluster.position % cluster.seats, count_trailing_zeros(mask), 0, 0)
    if mask == warp.live:
        compare_wgmmas(warp)
    if mask == warp.live and op.has_visits:
        event(warp.watched, m.ARRIVE, m.FIRST_EXIT_GATE + warp.rank, 0, s.ALL_LANES, 0)
        if record(warp.block, s.BLOCK).live_warps == 1:
            event(warp.watched, m.END_BLOCK, 0, 0, 0, 0)
    return status(warp)


@watcher()
def watch_new_mbarrier(warp: Any, op: Any, registers: int, mask: int) -> int:
    for lane in range(32):
        if s.has_lane(mask, lane):
            event(warp.watched, m.INITIALISE_GATE, gate_of(warp, at(registers + s.LOCATED, i64)[lane]), 0, 0, 0)
    return OK


@watcher("site", "over", "cause", "needs_seen", "stored")
def watch_mbarrier(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Reports arrivals at mbarriers, or the tests that find that an mbarrier's phase has ended.

    `over` is the register of a test's result, or 0 for an arrival. A test changes nothing, so the watcher runs it early
    to learn the result. The rest is for the strict level. `cause` is as for ARRIVE, and NARROW_ARRIVAL holds only for
    another block's mbarrier. `needs_seen` demands a wait for the previous phase. `stored` is the size of the st.async
    that this arrival completes, or 0.
    """
    located, left, cluster = at(registers + s.LOCATED, i64), mask, record(warp.cluster, s.CLUSTER)
    own_start = cluster.shared + warp.rank * cluster.shared_size
    if op.over:
        lane = count_trailing_zeros(mask)
        if 0 <= located[lane] - cluster.shared < cluster.block_count * cluster.shared_size and not (
            0 <= located[lane] - own_start < cluster.shared_size
        ):
            event(warp.watched, m.NOTE, m.REMOTE_WAIT, op.site, lane, 0)
        run_op(next_op(address_of(op)), warp, registers, mask)
        left &= ballot(at(registers + op.over, u8))
    while left:
        mbarrier, lanes = located[count_trailing_zeros(left)], 0
        for lane in range(32):
            lanes |= (i64(located[lane] == mbarrier) << lane) & left
        left &= ~lanes
        # Check, for the lowest of these lanes, that the mbarrier's initialisation is ordered before this use.
        access(warp.watched, registers + s.LOCATED, lanes & -lanes, 8, m.PEEK | m.STRONG | m.UNSEEN, op.site)
        gate, phase = gate_of(warp, mbarrier), phase_of(at(mbarrier, i64)[0])
        _trace(warp, _WAIT if op.over else _ARRIVE, i64(op.site), lanes, gate)
        if op.over:
            record(warp.watched, m.WATCHED_WARP).waited_at = op.site
            event(warp.watched, m.PASS, gate, phase, lanes, 0)
            continue
        if op.stored:
            event(warp.watched, m.SIGNAL, gate, phase, 0, 0)
            how = m.WRITE | m.SETTLES | m.BY_SIGNAL | m.UNSEEN
            access(warp.watched, monitor_of(warp.watched).stored, lanes, op.stored, how, op.site)
        cause = 0 if op.cause == m.NARROW_ARRIVAL and 0 <= mbarrier - own_start < cluster.shared_size else op.cause
        if event(warp.watched, m.ARRIVE, gate, phase, lanes, cause | (i64(op.site) << 8)) and op.needs_seen:
            event(warp.watched, m.NOTE, m.PHASE_UNSEEN, op.site, count_trailing_zeros(lanes), 0)
    return status(warp)


@watcher("event", "argument")
def tell(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Passes an event to the monitor, with one argument and then the active lanes."""
    event(warp.watched, op.event, op.argument, mask, 0, 0)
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
