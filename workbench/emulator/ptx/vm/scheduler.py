"""The native loop that runs a cluster's warps. It handles branches and convergence, and calls handlers for the rest.

Each lane has its own pc. The ready lanes with the lowest pc run together until they diverge or catch up with others.
That alone would starve the holder of a lock, so lanes that poll memory and then branch backwards yield until the next
round.
"""

from typing import Any

import numpy as np
from numpy import int32 as i32
from numpy import uint8 as u8
from numpy import uint32 as u32

from workbench.core.dtypes import POISON
from workbench.emulator.intrinsics import at, ballot, call, count_trailing_zeros, hidden, record, scratch
from workbench.emulator.native import i64, inline, native
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.vm.state import block_of, broadcast, has_lane, warp_of

_NOWHERE = 2**31 - 1


@inline
def _lanes_at(pcs: Any, pc: int) -> Any:
    same = scratch(32, i32)
    for lane in range(hidden(32)):
        same[lane] = -i32(pcs[lane] == i32(pc))
    return ballot(same)


@inline
def _lowest(pcs: Any, lanes: int) -> Any:
    lowest = i32(_NOWHERE)
    for lane in range(hidden(32)):
        lowest = min(lowest, pcs[lane] if has_lane(lanes, lane) else i32(_NOWHERE))
    return i64(lowest)


@inline
def _missing_members(members: Any, present: int, live: int) -> Any:
    """Returns those of the `present` lanes whose member masks name a live lane that has not arrived."""
    missing = scratch(32, u32)
    for lane in range(hidden(32)):
        missing[lane] = members[lane] & u32(live & ~present)
    return ballot(missing) & present


@inline
def _run_group(address: int, code: int, fuel: int) -> Any:
    """Runs the ready lanes with the lowest pc until they diverge, catch up or wait.

    Returns a status and the fuel left.
    """
    warp = record(address, s.WARP)
    registers = warp.registers
    pcs = at(registers + s.PCS, i32)
    ready = warp.live & ~(warp.blocked | warp.yielded | warp.parked)
    pc, others = i64(pcs[count_trailing_zeros(ready)]), _NOWHERE
    group = _lanes_at(pcs, pc) & ready
    if group != ready:
        pc = _lowest(pcs, ready)
        group = _lanes_at(pcs, pc) & ready
        others = _lowest(pcs, ready & ~group)

    status = s.OK
    while pc < others:
        op = code + 4 * pc
        header = record(op, s.HEADER)
        here, mask, guard, kind = pc, group, i64(header.guard), header.kind
        pc += header.length
        fuel -= 1
        if guard:  # This is a predicate's offset, plus one if it is negated.
            mask &= ballot(at(registers + (guard & ~1), u8)) ^ -(guard & 1)
            if not mask:
                continue
        if kind == s.BRANCH:
            target = i64(record(op, s.WITH_TARGET).target)
            if target <= here:
                warp.spinning = mask & warp.polled
                if warp.spinning or fuel <= 0:
                    warp.yielded |= mask
                    warp.polled &= ~mask
            if mask == group and not warp.yielded & mask:
                pc = target
                continue
            broadcast(registers + s.PCS, i32, target, mask)
            group &= ~mask
            break
        if kind == s.TOGETHER and mask != warp.live:
            joining = warp.parked & _lanes_at(pcs, here)
            group, mask = group | joining, mask | joining
            members = at(registers + record(op, s.WITH_MEMBERS).members, u32)
            waiting = _missing_members(members, mask, warp.live) & ~warp.forced
            warp.parked = warp.parked & ~joining | waiting
            warp.forced &= ~mask
            broadcast(registers + s.PCS, i32, here, waiting)
            group, mask = group & ~waiting, mask & ~waiting
            if not mask:
                break
        status = call(header.handler, (address, op, registers, mask))
        if status == s.OK:
            continue
        if status == s.SKIPPED:
            pc = i64(record(op, s.WITH_TARGET).target)
            continue
        if status == s.POLLED:
            warp.polled |= mask
            continue
        if status == s.RETRY:
            warp.yielded |= mask
            broadcast(registers + s.PCS, i32, here, mask)
        if status == s.RETRY or status == s.JUMPED:
            group &= ~mask
        warp.pc, warp.mask = here, mask
        break
    broadcast(registers + s.PCS, i32, pc, group)
    return status, fuel


@inline
def _start_next(cluster: Any) -> bool:
    """Resets the cluster's state for the next cluster in the queue. Returns False if there is none."""
    queue = record(cluster.queue, s.QUEUE)
    if queue.next >= queue.stop:
        return False
    cluster.position = queue.next
    cluster.current, first_x, first_y, first_z = s.take_next(queue)
    cluster.steps = cluster.turn = cluster.begun = cluster.phase = cluster.cancels = 0
    cluster.bulk_next = cluster.bulk_oldest = cluster.bulk_due = 0
    shared = at(cluster.shared, u8)
    for byte in range(cluster.block_count * cluster.shared_size):
        shared[byte] = POISON
    for rank in range(cluster.block_count):
        block = block_of(cluster, rank)
        block.live_warps, block.columns, block.relinquished = cluster.warps_per_block, 0, 0
        for byte in range(s.RESERVED_SHARED):
            shared[rank * cluster.shared_size + byte] = 0
        for word in range(s.BARRIERS * s.BARRIER_BYTES // 8):
            at(block.barriers, i64)[word] = 0
        x, y, z = first_x + block.x, first_y + block.y, first_z + block.z
        for index in range(cluster.warps_per_block):
            warp = warp_of(block, index)
            warp.live = (1 << min(cluster.threads - 32 * index, 32)) - 1
            warp.blocked = warp.yielded = warp.parked = warp.polled = warp.forced = warp.counted = 0
            warp.cluster_waiting = warp.copy_count = warp.wgmmas = warp.spinning = warp.clock = warp.unfinished = 0
            words = at(warp.registers, i32)
            for lane in range(hidden(32)):
                words[s.PCS // 4 + lane] = cluster.entry
                words[s.BLOCK_INDEX // 4 + lane] = x
                words[s.BLOCK_INDEX // 4 + 32 + lane] = y
                words[s.BLOCK_INDEX // 4 + 64 + lane] = z
    return True


@inline
def _has_left_columns(cluster: Any) -> bool:
    """Records a fault if a block of this finished cluster still holds tensor memory."""
    for rank in range(cluster.block_count):
        block = block_of(cluster, rank)
        if block.columns:
            warp, cluster.stopped_warp, block.columns = record(block.allocator, s.WARP), block.allocator, 0
            warp.pc, warp.mask = block.allocated_at, 1
            s.fail(warp, s.COLUMNS_HELD, 0)
            return True
    return False


@native
def run(address: int, fuel: int) -> int:
    """Runs clusters from the queue, giving their warps turns, until Python is needed. A later call resumes there.

    Each micro-op uses one unit of `fuel`.
    """
    cluster = record(address, s.CLUSTER)
    order, count = at(cluster.order, i64), cluster.block_count * cluster.warps_per_block
    cluster.fuel, idle_rounds = fuel, 0
    while cluster.current >= 0 or _start_next(cluster):
        while cluster.turn < count:
            warp = record(order[cluster.turn], s.WARP)
            while warp.live & ~(warp.blocked | warp.yielded | warp.parked):
                status, left = _run_group(order[cluster.turn], cluster.code, fuel)
                cluster.steps += fuel - left
                cluster.fuel = fuel = left
                if status == s.TRAP or status == s.FAULT:
                    cluster.stopped_warp = order[cluster.turn]
                    return int(status)
                if fuel <= 0:
                    cluster.turn += 1
                    return s.FUEL
            cluster.turn += 1

        live = ready = yielded = 0
        for turn in range(count):
            warp = record(order[turn], s.WARP)
            live, yielded = live | warp.live, yielded | warp.yielded
            ready |= warp.live & ~(warp.blocked | warp.yielded | warp.parked)
            warp.yielded = 0
        idle_rounds = 0 if cluster.progress or ready else idle_rounds + 1
        cluster.yields += np.int64(yielded != 0)
        cluster.wrote |= cluster.progress
        cluster.turn = cluster.progress = 0
        is_idle = not ready | yielded or idle_rounds > 0 or cluster.overdue != 0
        if cluster.bulk_due < cluster.bulk_next and is_idle if live else cluster.bulk_oldest < cluster.bulk_next:
            status = call(cluster.end_bulk, (address, i64(live == 0)))
            cluster.overdue = idle_rounds = 0
            if status:
                return int(status)
        elif not live:
            if cluster.tensor_memory and _has_left_columns(cluster):
                return s.FAULT
            cluster.current, idle_rounds = -1, 0
            if cluster.pending:
                return s.FINISHED
        elif not ready | yielded or idle_rounds > cluster.patience:
            return s.STALLED
    return s.DONE
