"""Handlers for indirect jumps, exits, the barriers of blocks and clusters, and the special registers that change."""

from typing import Any

from numpy import int32 as i32
from numpy import uint8 as u8
from numpy import uint32 as u32

from workbench.emulator.intrinsics import at, ballot, count_ones, count_trailing_zeros, record, table
from workbench.emulator.native import i64, inline, outlined
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.vm.effects import Effects
from workbench.emulator.ptx.vm.handlers import Body, handler, handler_family
from workbench.emulator.ptx.vm.state import OK, block_of, broadcast, fail, has_lane, note_progress, warp_of

TICKS_PER_READING = 256


@handler(Effects("other", "control", leaves=True), "count", index="condition", targets=["label"])
def jump(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Sends each lane to the target that its index selects. A target of -1 is not allowed."""
    pcs, targets = at(registers + s.PCS, i32), table(op, op.targets)
    for lane in range(32):
        if has_lane(mask, lane):
            index = at(registers + op.index, u32)[lane]
            if index >= op.count or targets[index] < 0:
                return fail(warp, s.BAD_JUMP, lane)
            pcs[lane] = targets[index]
    return s.JUMPED


@inline
def _settle(block: Any, warps: int, number: int) -> None:
    """Opens a barrier if enough warps have arrived.

    As on a GPU it counts warps, and leaves out those that have exited.
    """
    barrier = record(block.barriers + number * s.BARRIER_BYTES, s.BARRIER)
    if barrier.arrived and barrier.arrived >= (barrier.expected or block.live_warps):
        for index in range(warps):
            warp = warp_of(block, index)
            if warp.counted and warp.barrier == number:
                warp.blocked = warp.counted = 0
                warp.true_lanes, warp.all_lanes = barrier.true_lanes, barrier.all_lanes
        barrier.arrived = barrier.true_lanes = barrier.all_lanes = 0
        barrier.phase += 1


@outlined
def _count_if_whole(warp: Any) -> None:
    """Counts the warp as arrived at its barrier, once all of its live lanes wait there."""
    if warp.blocked and warp.blocked == warp.live and not warp.counted:
        block = record(warp.block, s.BLOCK)
        warp.counted = 1
        record(block.barriers + warp.barrier * s.BARRIER_BYTES, s.BARRIER).arrived += 1
        _settle(block, record(warp.cluster, s.CLUSTER).warps_per_block, warp.barrier)


def _at_barrier(waits: bool) -> Effects:
    return Effects("barrier", "control", order="acq_rel" if waits else "release", scope="cta", converges=not waits)


@handler_family(_at_barrier, members="control", number="control", threads="control", vote="condition")
def barrier(waits: bool) -> Body:
    """bar.sync, bar.red and bar.arrive. `threads` is 0 for the whole block, and `vote` is bar.red's predicate."""

    def arrive(warp: Any, op: Any, registers: int, mask: int) -> int:
        lane = count_trailing_zeros(mask)
        block, warps = record(warp.block, s.BLOCK), record(warp.cluster, s.CLUSTER).warps_per_block
        number, threads = i64(at(registers + op.number, u32)[lane]), i64(at(registers + op.threads, u32)[lane])
        if number >= s.BARRIERS or threads % 32 or (warp.blocked and warp.barrier != number):
            return fail(warp, s.BAD_BARRIER, lane)
        state = record(block.barriers + number * s.BARRIER_BYTES, s.BARRIER)
        state.expected = threads // 32
        state.true_lanes += count_ones(ballot(at(registers + op.vote, u8)) & mask)
        state.all_lanes += count_ones(mask)
        if not waits:
            state.arrived += 1
            _settle(block, warps, number)
            return OK
        warp.barrier = number
        warp.blocked |= mask
        _count_if_whole(warp)
        return s.RESCHEDULE

    return arrive


@handler_family(Effects("other", "none"), d="defined result")
def barrier_result(mode: str) -> Body:
    """Gives the result of the bar.red that the warp has just passed."""
    result, on_all, on_any = u32 if mode == "popc" else u8, mode == "and", mode == "or"

    def read(warp: Any, op: Any, registers: int, mask: int) -> int:
        ayes = warp.true_lanes
        outcome = i64(ayes == warp.all_lanes) if on_all else i64(ayes > 0) if on_any else ayes
        broadcast(registers + op.d, result, outcome, mask)
        return OK

    return read


@handler(Effects("exit", "control", leaves=True))
def exit_lanes(warp: Any, op: Any, registers: int, mask: int) -> int:
    block = record(warp.block, s.BLOCK)
    warp.live &= ~mask
    warp.parked = 0  # The parked lanes may have been waiting for those that exit.
    note_progress(warp)
    _count_if_whole(warp)
    if not warp.live:
        block.live_warps -= 1
        for number in range(s.BARRIERS):
            _settle(block, record(warp.cluster, s.CLUSTER).warps_per_block, number)
    return s.RESCHEDULE


@inline
def _open_cluster_barrier(cluster: Any) -> bool:
    """Opens the barrier if every live thread of the cluster has arrived, and returns whether it did."""
    for rank in range(cluster.block_count - 1, -1, -1):
        for index in range(cluster.warps_per_block - 1, -1, -1):
            warp = warp_of(block_of(cluster, rank), index)
            if warp.live & ~warp.cluster_waiting:
                return False
    for rank in range(cluster.block_count):
        for index in range(cluster.warps_per_block):
            warp_of(block_of(cluster, rank), index).cluster_waiting = 0
    cluster.progress, cluster.phase = 1, cluster.phase + 1
    return True


@handler_family(Effects("cluster_barrier", "control"))
def cluster_barrier(waits: bool) -> Body:
    def meet(warp: Any, op: Any, registers: int, mask: int) -> int:
        if not waits:
            warp.cluster_waiting |= mask
            note_progress(warp)
            return OK
        if warp.cluster_waiting & mask and not _open_cluster_barrier(record(warp.cluster, s.CLUSTER)):
            return s.RETRY
        return OK

    return meet


@handler(Effects("other", "special"), d="defined result")
def read_clock(warp: Any, op: Any, registers: int, mask: int) -> int:
    """The clock advances only when it is read.

    It stands still in a polling loop, so that a time-out cannot hide a deadlock.
    """
    warp.clock += 0 if warp.spinning else TICKS_PER_READING
    broadcast(registers + op.d, i64, warp.clock, mask)
    return OK


@handler(Effects("other", "special"), d="defined result")
def read_seat(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Gives the cluster's seat, its position among those that the GPU holds at once.

    %smid and %warpid follow from it.
    """
    cluster = record(warp.cluster, s.CLUSTER)
    broadcast(registers + op.d, u32, cluster.position % cluster.seats, mask)
    return OK


@handler(Effects("other", "control"), response=["defined result"])
def cancel_cluster(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Tries to take an unstarted cluster off the queue. The response is its first block's x, y and z, and a flag."""
    cluster = record(warp.cluster, s.CLUSTER)
    queue = record(cluster.queue, s.QUEUE)
    while mask:
        lane = count_trailing_zeros(mask)
        mask &= mask - 1
        succeeds = cluster.cancels < cluster.most_cancels and queue.next < queue.stop
        _, x, y, z = s.take_next(queue) if succeeds else (0, 0, 0, 0)
        cluster.cancels += 1
        for word, value in enumerate((x, y, z, i64(succeeds))):
            at(registers + table(op, op.response)[word], u32)[lane] = value
    return OK
