"""The start and end of a block, barriers, mbarriers and fences; counting instructions, and stopping at them."""

from typing import Any

from numpy import uint8 as u8
from numpy import uint32 as u32

from workbench.emulator.intrinsics import address_of, at, ballot, count_ones, count_trailing_zeros, record, scratch
from workbench.emulator.machine.mbarriers import phase_of
from workbench.emulator.native import i64, inline, outlined
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.vm.handlers import Body, handler
from workbench.emulator.ptx.vm.state import OK, cube_of, operands, warp_of
from workbench.emulator.ptx.watchers.support import gate_of, next_row, run_row, status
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
    queue = record(cluster.queue, s.QUEUE)
    for rank in range(cluster.cube_count):
        marks = cluster.marks + rank * cluster.shared_size
        _fill(marks, cluster.shared_size if cluster.marks else 0, m.NEVER_WRITTEN)
        _fill(marks, s.RESERVED_SHARED if cluster.marks else 0, 0)
        for index in range(cluster.warps_per_cube):
            warp = warp_of(cube_of(cluster, rank), index)
            where = at(warp.registers + s.BLOCK_INDEX, u32)
            block = (i64(where[64]) * queue.grid_y * queue.size_y + where[32]) * queue.grid_x * queue.size_x + where[0]
            event(warp.plane, m.BEGIN, cluster.position, block, 0, 0)
            if cluster.seats:
                event(warp.plane, m.TAKE_SEAT, cluster.position % cluster.seats, 0, 0, 0)
            first = warp.shadow + s.FIRST_REGISTER if warp.tainted else 2 * warp.shadow  # then the words of flights
            _fill(warp.registers + first, register_bytes - first if warp.shadow else 0, 0)
            for lane in range(32 if warp.local_marks else 0):
                _fill(warp.local_marks + lane * warp.local_size, frame_bytes, m.NEVER_WRITTEN)
            warp.tainted = warp.landed = warp.held = warp.released = warp.strays = 0
            warp.stepped = block == cluster.stepped_block


@handler
def begin() -> Body:
    """The first warp to run readies them all. Operands: the bytes of a warp's registers, and of a thread's frames."""

    def start(address: int, row: int, registers: int, mask: int) -> int:
        warp = record(address, s.WARP)
        cluster = record(warp.cluster, s.CLUSTER)
        if not cluster.begun:
            cluster.begun = 1
            _begin_cluster(cluster, i64(operands(row)[0]), i64(operands(row)[1]))
        return status(warp)

    return start


@inline
def _phase(warp: Any, number: int) -> Any:
    return record(record(warp.cube, s.CUBE).barriers + number * s.BARRIER_BYTES, s.BARRIER).phase


@outlined
def _trace(warp: Any, op: int, site: int, lanes: int, number: int) -> None:
    if record(warp.plane, m.PLANE).traced:
        numbers = scratch(32, i64)
        for lane in range(32):
            numbers[lane] = number
        event(warp.plane, m.TRACE, op, site, lanes, address_of(numbers))


@handler
def watch_barrier() -> Body:
    """Operands: a site, the barrier's number, whether it waits, whether it is aligned, and whether it is over."""

    def watch(address: int, row: int, registers: int, mask: int) -> int:
        warp, slots, lane = record(address, s.WARP), operands(row), count_trailing_zeros(mask)
        number, site = i64(at(registers + slots[1], u32)[lane]) & s.BARRIERS - 1, i64(slots[0])
        if slots[4]:
            event(warp.plane, m.PASS, s.BARRIERS * warp.rank + number, _phase(warp, number), mask == warp.live, 0)
            return status(warp)
        if slots[2] and slots[3] and warp.blocked and warp.barrier_row != row:
            event(warp.plane, m.NOTE, m.SPLIT_BARRIER, site, lane, operands(warp.barrier_row)[0])
        warp.barrier_row = row if slots[2] else warp.barrier_row
        _trace(warp, _BARRIER if slots[2] else _ARRIVE, site, mask, number)
        event(warp.plane, m.ARRIVE, s.BARRIERS * warp.rank + number, _phase(warp, number), 0, 0)
        return status(warp)

    return watch


@handler
def watch_cluster_barrier() -> Body:
    """Operands: a site, and whether a wait is over."""

    def watch(address: int, row: int, registers: int, mask: int) -> int:
        warp, slots = record(address, s.WARP), operands(row)
        _trace(warp, _WAIT if slots[1] else _ARRIVE, i64(slots[0]), mask, i64(m.CLUSTER_GATE))
        event(warp.plane, m.PASS if slots[1] else m.ARRIVE, m.CLUSTER_GATE, record(warp.cluster, s.CLUSTER).phase, 0, 0)
        return status(warp)

    return watch


@handler
def watch_exit() -> Body:
    """Lanes that exit count as having come to the next barrier of their block, and of their cluster."""

    def watch(address: int, row: int, registers: int, mask: int) -> int:
        warp = record(address, s.WARP)
        cluster = record(warp.cluster, s.CLUSTER)
        event(warp.plane, m.ARRIVE, s.BARRIERS * warp.rank, _phase(warp, 0), 0, 0)
        if cluster.cube_count > 1:
            event(warp.plane, m.ARRIVE, m.CLUSTER_GATE, cluster.phase, 0, 0)
        if cluster.seats:
            event(warp.plane, m.LEAVE_SEAT, cluster.position % cluster.seats, 0, 0, 0)
        return status(warp)

    return watch


@handler
def watch_mbarrier() -> Body:
    """Operands: a site, and whether the row tests a phase. A test changes nothing, so it can run twice."""

    def watch(address: int, row: int, registers: int, mask: int) -> int:
        warp, slots, located, left = record(address, s.WARP), operands(row), at(registers + s.LOCATED, i64), mask
        if slots[1]:
            run_row(next_row(row), address, registers, mask)
            left &= ballot(at(registers + operands(next_row(row))[0], u8))
        while left:
            mbarrier, lanes = located[count_trailing_zeros(left)], 0
            for lane in range(32):
                lanes |= i64(located[lane] == mbarrier) << lane & left
            left &= ~lanes
            access(warp.plane, registers + s.LOCATED, lanes & -lanes, 8, m.PEEK | m.STRONG | m.UNSEEN, slots[0])
            _trace(warp, _WAIT if slots[1] else _ARRIVE, i64(slots[0]), lanes, gate_of(warp, mbarrier))
            event(
                warp.plane,
                m.PASS if slots[1] else m.ARRIVE,
                gate_of(warp, mbarrier),
                phase_of(at(mbarrier, i64)[0]),
                0,
                0,
            )
        return status(warp)

    return watch


@handler
def tell() -> Body:
    """Operands: an event, and its one number."""

    def pass_on(address: int, row: int, registers: int, mask: int) -> int:
        warp, slots = record(address, s.WARP), operands(row)
        event(warp.plane, slots[0], slots[1], 0, 0, 0)
        if slots[0] == m.WAIT_GROUP:
            warp.landed = max(warp.landed, record(warp.plane, m.PLANE).committed - slots[1])
        return status(warp)

    return pass_on


@handler
def tally() -> Body:
    """Operands: a site, and the instruction's multiply-adds."""

    def count(address: int, row: int, registers: int, mask: int) -> int:
        slots, monitor = operands(row), monitor_of(record(address, s.WARP).plane)
        count_instructions(monitor, slots[0], 1, count_ones(mask), slots[1])
        return OK

    return count


@handler
def stop_point() -> Body:
    """Holds the warp, so that the rest of its block can catch up. Operand: this place's number among the stops."""

    def hold(address: int, row: int, registers: int, mask: int) -> int:
        warp = record(address, s.WARP)
        if warp.released == row:
            warp.released = 0
        elif warp.stepped and at(record(warp.cluster, s.CLUSTER).stops, u8)[operands(row)[0]]:
            warp.held, warp.held_row = mask, row
            warp.yielded |= warp.live
            return s.RETRY
        return OK

    return hold
