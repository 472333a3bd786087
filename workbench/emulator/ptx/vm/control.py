"""Jumps, exits, and the barriers of blocks and clusters."""

from typing import Any

from numpy import int32 as i32
from numpy import uint8 as u8
from numpy import uint32 as u32

from workbench.emulator.intrinsics import at, ballot, count_ones, count_trailing_zeros, record
from workbench.emulator.native import i64, inline
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.vm.handlers import Body, handler
from workbench.emulator.ptx.vm.state import OK, broadcast, cube_of, fail, has_lane, note_progress, operands, warp_of

TICKS_PER_READING = 256


@handler
def jump() -> Body:
    """Operands: an index register, the number of targets, then their pcs; -1 for one that is not allowed."""

    def go(warp: int, row: int, registers: int, mask: int) -> int:
        slots, pcs = operands(row), at(registers + s.PCS, i32)
        for lane in range(32):
            if has_lane(mask, lane):
                index = at(registers + slots[0], u32)[lane]
                if index >= slots[1] or slots[2 + index] < 0:
                    return fail(record(warp, s.WARP), s.BAD_JUMP, lane)
                pcs[lane] = slots[2 + index]
        return s.JUMPED

    return go


@inline
def _settle(cube: Any, warps: int, number: int) -> None:
    """Opens the barrier if enough warps have come. As on the GPU it counts warps, and not those that have exited."""
    barrier = record(cube.barriers + number * s.BARRIER_BYTES, s.BARRIER)
    if barrier.arrived and barrier.arrived >= (barrier.expected or cube.live_warps):
        for index in range(warps):
            warp = warp_of(cube, index)
            if warp.counted and warp.barrier == number:
                warp.blocked = warp.counted = 0
                warp.true_lanes, warp.all_lanes = barrier.true_lanes, barrier.all_lanes
        barrier.arrived = barrier.true_lanes = barrier.all_lanes = 0
        barrier.phase += 1


@inline
def _count_if_whole(warp: Any) -> None:
    """A warp arrives once all of its lanes wait."""
    if warp.blocked and warp.blocked == warp.live and not warp.counted:
        cube = record(warp.cube, s.CUBE)
        warp.counted = 1
        record(cube.barriers + warp.barrier * s.BARRIER_BYTES, s.BARRIER).arrived += 1
        _settle(cube, record(warp.cluster, s.CLUSTER).warps_per_cube, warp.barrier)


@handler
def barrier(waits: bool) -> Body:
    """Operands: members, the barrier's number, its count of threads or 0 for all, and a predicate to reduce."""

    def arrive(address: int, row: int, registers: int, mask: int) -> int:
        warp, slots, lane = record(address, s.WARP), operands(row), count_trailing_zeros(mask)
        cube, warps = record(warp.cube, s.CUBE), record(warp.cluster, s.CLUSTER).warps_per_cube
        number, threads = i64(at(registers + slots[1], u32)[lane]), i64(at(registers + slots[2], u32)[lane])
        if number >= s.BARRIERS or threads % 32 or (warp.blocked and warp.barrier != number):
            return fail(warp, s.BAD_BARRIER, lane)
        state = record(cube.barriers + number * s.BARRIER_BYTES, s.BARRIER)
        state.expected = threads // 32
        state.true_lanes += count_ones(ballot(at(registers + slots[3], u8)) & mask)
        state.all_lanes += count_ones(mask)
        if not waits:
            state.arrived += 1
            _settle(cube, warps, number)
            return OK
        warp.barrier = number
        warp.blocked |= mask
        _count_if_whole(warp)
        return s.RESCHEDULE

    return arrive


@handler
def barrier_result(mode: str) -> Body:
    result, on_all, on_any = u32 if mode == "popc" else u8, mode == "and", mode == "or"

    def read(address: int, row: int, registers: int, mask: int) -> int:
        warp = record(address, s.WARP)
        ayes = warp.true_lanes
        outcome = i64(ayes == warp.all_lanes) if on_all else i64(ayes > 0) if on_any else ayes
        broadcast(registers + operands(row)[0], result, outcome, mask)
        return OK

    return read


@handler
def exit_lanes() -> Body:
    def leave(address: int, row: int, registers: int, mask: int) -> int:
        warp = record(address, s.WARP)
        cube = record(warp.cube, s.CUBE)
        warp.live &= ~mask
        warp.parked = 0  # they may have been waiting for these lanes
        note_progress(warp)
        _count_if_whole(warp)
        if not warp.live:
            cube.live_warps -= 1
            for number in range(s.BARRIERS):
                _settle(cube, record(warp.cluster, s.CLUSTER).warps_per_cube, number)
        return s.RESCHEDULE

    return leave


@inline
def _open_cluster_barrier(cluster: Any) -> bool:
    """If every thread that is left has arrived."""
    for rank in range(cluster.cube_count - 1, -1, -1):
        for index in range(cluster.warps_per_cube - 1, -1, -1):
            warp = warp_of(cube_of(cluster, rank), index)
            if warp.live & ~warp.cluster_waiting:
                return False
    for rank in range(cluster.cube_count):
        for index in range(cluster.warps_per_cube):
            warp_of(cube_of(cluster, rank), index).cluster_waiting = 0
    cluster.progress, cluster.phase = 1, cluster.phase + 1
    return True


@handler
def cluster_barrier(waits: bool) -> Body:
    def meet(address: int, row: int, registers: int, mask: int) -> int:
        warp = record(address, s.WARP)
        if not waits:
            warp.cluster_waiting |= mask
            note_progress(warp)
            return OK
        return (
            s.RETRY
            if warp.cluster_waiting & mask and not _open_cluster_barrier(record(warp.cluster, s.CLUSTER))
            else OK
        )

    return meet


@handler
def read_clock() -> Body:
    """Time passes only by being read, and stands still in a loop that polls: a time-out must not hide a deadlock."""

    def read(address: int, row: int, registers: int, mask: int) -> int:
        warp = record(address, s.WARP)
        warp.clock += 0 if warp.spinning else TICKS_PER_READING
        broadcast(registers + operands(row)[0], i64, warp.clock, mask)
        return OK

    return read


@handler
def read_seat() -> Body:
    """Gives the cluster's place among those that the GPU holds at once, from which %smid and %warpid follow."""

    def read(address: int, row: int, registers: int, mask: int) -> int:
        cluster = record(record(address, s.WARP).cluster, s.CLUSTER)
        broadcast(registers + operands(row)[0], u32, cluster.position % cluster.seats, mask)
        return OK

    return read
