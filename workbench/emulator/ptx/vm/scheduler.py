"""The native loop. It knows branches and rendezvous; every other row is a call to its handler.

Each lane has a pc, and the ready lanes with the lowest run together until they split or meet others. That alone would
starve a lock's holder, so lanes that have polled and then branch backwards yield until the next round.
"""

from typing import Any

import numpy as np
from numpy import int32 as i32
from numpy import uint8 as u8
from numpy import uint32 as u32

from workbench.core.dtypes import POISON
from workbench.emulator.intrinsics import at, ballot, blend, call, count_trailing_zeros, hidden, record, scratch
from workbench.emulator.native import i64, inline, native
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.vm.state import cube_of, has_lane, operands, warp_of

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
def _move(pcs: Any, lanes: int, pc: int) -> None:
    same = scratch(32, i32)
    for lane in range(hidden(32)):
        same[lane] = pc
    blend(pcs, same, lanes)


@inline
def _missing_members(members: Any, present: int, live: int) -> Any:
    """The lanes present that must wait for others."""
    missing = scratch(32, u32)
    for lane in range(hidden(32)):
        missing[lane] = members[lane] & u32(live & ~present)
    return ballot(missing) & present


@inline
def _run_group(address: int, code: int, fuel: int) -> Any:
    """Runs the lowest ready lanes until they split, meet others or must wait. Returns a status and the fuel left."""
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
        row = code + 4 * pc
        header = at(row, i32)
        here, mask, guard, kind = pc, group, i64(header[s.GUARD]), header[s.KIND]
        pc += header[s.LENGTH]
        fuel -= 1
        if guard:  # a predicate's offset, plus one if it is negated
            mask &= ballot(at(registers + (guard & ~1), u8)) ^ -(guard & 1)
            if not mask:
                continue
        if kind == s.BRANCH:
            target = i64(operands(row)[0])
            if target <= here:
                warp.spinning = mask & warp.polled
                if warp.spinning or fuel <= 0:
                    warp.yielded |= mask
                    warp.polled &= ~mask
            if mask == group and not warp.yielded & mask:
                pc = target
                continue
            _move(pcs, mask, target)
            group &= ~mask
            break
        if kind == s.TOGETHER and mask != warp.live:
            joining = warp.parked & _lanes_at(pcs, here)
            group, mask = group | joining, mask | joining
            waiting = _missing_members(at(registers + operands(row)[0], u32), mask, warp.live) & ~warp.forced
            warp.parked = warp.parked & ~joining | waiting
            warp.forced &= ~mask
            _move(pcs, waiting, here)
            group, mask = group & ~waiting, mask & ~waiting
            if not mask:
                break
        status = call(at(row, i64)[0], (address, row, registers, mask))
        if status == s.OK:
            continue
        if status == s.SKIPPED:
            pc = i64(operands(row)[0])
            continue
        if status == s.POLLED:
            warp.polled |= mask
            continue
        if status == s.RETRY:
            warp.yielded |= mask
            _move(pcs, mask, here)
        if status == s.RETRY or status == s.JUMPED:
            group &= ~mask
        warp.pc, warp.mask = here, mask
        break
    _move(pcs, group, pc)
    return status, fuel


@inline
def _start_next(cluster: Any) -> bool:
    queue = record(cluster.queue, s.QUEUE)
    if queue.next >= queue.stop:
        return False
    flat = cluster.current = at(queue.chosen, i64)[queue.next] if queue.chosen else queue.next
    cluster.position, queue.next = queue.next, queue.next + 1
    cluster.steps = cluster.turn = cluster.begun = cluster.phase = 0
    shared = at(cluster.shared, u8)
    for byte in range(cluster.cube_count * cluster.shared_size):
        shared[byte] = POISON
    for rank in range(cluster.cube_count):
        cube = cube_of(cluster, rank)
        cube.live_warps = cluster.warps_per_cube
        for byte in range(s.RESERVED_SHARED):
            shared[rank * cluster.shared_size + byte] = 0
        for word in range(s.BARRIERS * s.BARRIER_BYTES // 8):
            at(cube.barriers, i64)[word] = 0
        x = flat % queue.grid_x * queue.size_x + cube.x
        y = flat // queue.grid_x % queue.grid_y * queue.size_y + cube.y
        z = flat // queue.grid_x // queue.grid_y * queue.size_z + cube.z
        for index in range(cluster.warps_per_cube):
            warp = warp_of(cube, index)
            warp.live = (1 << min(cluster.threads - 32 * index, 32)) - 1
            warp.blocked = warp.yielded = warp.parked = warp.polled = warp.forced = warp.counted = 0
            warp.cluster_waiting = warp.copy_count = warp.wgmmas = warp.spinning = warp.clock = 0
            words = at(warp.registers, i32)
            for lane in range(hidden(32)):
                words[s.PCS // 4 + lane] = cluster.entry
                words[s.BLOCK_INDEX // 4 + lane] = x
                words[s.BLOCK_INDEX // 4 + 32 + lane] = y
                words[s.BLOCK_INDEX // 4 + 64 + lane] = z
    return True


@native
def run(address: int, fuel: int) -> int:
    """Runs clusters from the queue, their warps in turn, until Python is needed. It can resume wherever it stops."""
    cluster = record(address, s.CLUSTER)
    order, count = at(cluster.order, i64), cluster.cube_count * cluster.warps_per_cube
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
        if not live:
            cluster.current, idle_rounds = -1, 0
            if cluster.pending:
                return s.FINISHED
        elif not ready | yielded or idle_rounds > cluster.patience:
            return s.STALLED
    return s.DONE
