"""Accesses. One row turns the kernel's addresses into checked host addresses, and the next moves the data."""

from typing import Any

from numpy import int32 as i32
from numpy import uint8 as u8
from numpy import uint32 as u32

from workbench.core.dtypes import DType, bits_type
from workbench.emulator.arithmetic.meaning import Meaning, held_as
from workbench.emulator.intrinsics import (
    at,
    ballot,
    blend,
    count_trailing_zeros,
    hidden,
    look_up,
    record,
    reinterpret,
    scratch,
)
from workbench.emulator.machine.addresses import FIRST_ALLOCATION, LOCAL, NUMBER_SHIFT, SHARED
from workbench.emulator.machine.memory import in_view
from workbench.emulator.native import i64, inline, native
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.vm.handlers import Body, handler
from workbench.emulator.ptx.vm.state import OK, POLLED, fail, has_lane, note_progress, operands

_OFFSET = (1 << NUMBER_SHIFT) - 1
_IN_CUBE = (1 << s.RANK_SHIFT) - 1


@inline
def _region_below(warp: Any, address: int) -> Any:
    """The record of the last region that starts at or before `address`. The table begins and ends with an empty one."""
    first, count = warp.regions, warp.region_count - 1
    while count > 1:
        middle = first + (count >> 1) * s.REGION_BYTES
        first = middle if record(middle, s.REGION).start <= address else first
        count -= count >> 1
    return first


@inline
def window(warp: Any, address: int, space: int, write: bool) -> Any:
    """The array around `address`: its first address, the one past its last, and what to add for lane 0's on the host.

    Then how far apart the lanes' copies lie, and its view if it has gaps.
    """
    number, origin = address >> NUMBER_SHIFT, 0
    if space == s.GENERIC and SHARED <= number <= LOCAL:
        space, origin = s.IN_CLUSTER if number == SHARED else s.IN_LOCAL, address & ~_OFFSET
    if space == s.IN_LOCAL:
        return origin, origin + warp.local_size, warp.local - origin, warp.local_size, 0
    if space == s.IN_SHARED or space == s.IN_CLUSTER:
        cluster, rank = record(warp.cluster, s.CLUSTER), address - origin >> s.RANK_SHIFT
        rank = warp.rank if space == s.IN_SHARED and rank == 0 else rank
        page = (address & _IN_CUBE) >> s.PAGE_SHIFT
        if page < s.PAGES and (rank == warp.rank or (space == s.IN_CLUSTER and 0 <= rank < cluster.cube_count)):
            array, origin = record(warp.pages + page * s.PAGE_BYTES, s.PAGE), address & ~_IN_CUBE
            return origin + array.start, origin + array.stop, cluster.shared + rank * cluster.shared_size - origin, 0, 0
    else:
        region = record(_region_below(warp, address), s.REGION)
        if not (write and region.read_only):
            if write and not region.written:
                region.written = 1
            return region.start, region.stop, region.to_host, 0, region.gaps
    return 0, 0, 0, 0, 0


@inline
def host_address(warp: Any, lane: int, address: int, size: int, alignment: int, space: int, write: bool) -> Any:
    """Of `size` bytes for one lane; 0, with the fault noted, if the access is not allowed."""
    start, stop, to_host, pitch, gaps = window(warp, address, space, write)
    inside = start <= address <= stop - size and address & alignment - 1 == 0
    if inside and (not gaps or in_view(gaps, address - start, size)):
        return address + to_host + lane * pitch
    warp.fault_address, warp.fault_width, warp.fault_space = address, size, 2 * space + write
    fail(warp, s.BAD_ADDRESS, lane)
    return 0


@inline
def _host_or_sink(
    warp: Any, lane: int, address: int, size: int, alignment: int, space: int, write: bool, forgives: bool
) -> Any:
    """If it `forgives`, a lane that overruns an array goes to the sink, and is noted among the strays."""
    host = host_address(warp, lane, address, size, alignment, space, write)
    if host or not forgives or address & alignment - 1:
        return host
    number, offset = address >> NUMBER_SHIFT, address & _OFFSET
    if space == s.IN_SHARED or space == s.IN_CLUSTER or (space == s.GENERIC and number == SHARED):
        near = (
            offset & _IN_CUBE < s.PAGES << s.PAGE_SHIFT
            and offset >> s.RANK_SHIFT < record(warp.cluster, s.CLUSTER).cube_count
        )
    elif space == s.IN_LOCAL or (space == s.GENERIC and number == LOCAL):
        near = offset < _IN_CUBE
    else:
        below = _region_below(warp, address)
        before, after = record(below, s.REGION).start, record(below + s.REGION_BYTES, s.REGION).start
        near = number >= FIRST_ALLOCATION and (number == before >> NUMBER_SHIFT or number == after >> NUMBER_SHIFT)
    if near and not warp.strays:
        warp.stray_address = address
    warp.strays |= i64(near) << lane
    return warp.registers + s.SINK if near else 0


@native
def locate_for_python(warp: int, lane: int, address: int, size: int, alignment: int, space: int, write: bool) -> int:
    return int(host_address(record(warp, s.WARP), lane, address, size, alignment, space, write))


@handler
def locate(space: int, pointer: DType) -> Body:
    """Operands: the base register, a displacement, the size, whether it writes, 0 or a count of lanes, and whether
    it forgives.

    Idle lanes get the address of a sink, so that the next row needs no mask.
    """
    pointer_type = pointer.type
    # Shared addresses have 32 bits, whatever register holds them.
    wrap = s.ALL_LANES if space in (s.IN_SHARED, s.IN_CLUSTER) else -1

    def find(address: int, row: int, registers: int, mask: int) -> int:
        warp, slots = record(address, s.WARP), operands(row)
        located, base = at(registers + s.LOCATED, i64), at(registers + slots[0], pointer_type)
        displacement, size, write, sink = i64(slots[1]), i64(slots[2]), slots[3] != 0, registers + s.SINK
        mask = (1 << slots[4]) - 1 if slots[4] else mask
        first = i64(base[count_trailing_zeros(mask)]) + displacement & wrap
        start, stop, to_host, pitch, gaps = window(warp, first, space, write)
        last, wrong, found = stop - size, gaps, scratch(32, i64)
        if mask == s.ALL_LANES and not pitch:
            for lane in range(hidden(32)):
                wanted = i64(base[lane]) + displacement & wrap
                wrong |= (wanted - start | last - wanted) & -(2**63) | wanted & size - 1
                found[lane] = wanted + to_host
        else:
            for lane in range(hidden(32)):
                wanted, active = i64(base[lane]) + displacement & wrap, has_lane(mask, lane)
                wrong |= (wanted - start | last - wanted) & -(2**63) | wanted & size - 1 if active else 0
                found[lane] = wanted + to_host + i32(lane) * i32(pitch) if active else sink
        for lane in range(32 if wrong else 0):  # lanes may rightly point into different arrays
            if has_lane(mask, lane):
                wanted = i64(base[lane]) + displacement & wrap
                found[lane] = _host_or_sink(warp, lane, wanted, size, size, space, write, slots[5] != 0)
                if not found[lane]:
                    return s.FAULT
        blend(located, found, s.ALL_LANES)
        return OK

    return find


@handler
def load(element: DType, register: DType, count: int, polls: bool) -> Body:
    """Operands: a register for each element."""
    element_type, register_type, status = element.type, register.type, POLLED if polls else OK

    def gather(warp: int, row: int, registers: int, mask: int) -> int:
        located, values = at(registers + s.LOCATED, i64), scratch(32, register_type)
        for i in range(count):
            target = at(registers + operands(row)[i], register_type)
            if mask == s.ALL_LANES:
                for lane in range(32):
                    target[lane] = at(located[lane], element_type)[i]
            else:
                for lane in range(32):
                    values[lane] = at(located[lane], element_type)[i]
                blend(target, values, mask)
        return status

    return gather


@handler
def load_shared(pointer: DType, element: DType, register: DType, count: int) -> Body:
    """A shortcut past `locate` and `load`, for a whole warp within one shared array.

    Operands: where to go on, the base register, a displacement, and a register for each element.
    """
    pointer_type, element_type, register_type = pointer.type, element.type, register.type
    size, one_word = count * element.itemsize, count == 1 and element.itemsize == register.itemsize == 4

    def gather(address: int, row: int, registers: int, mask: int) -> int:
        slots, offsets, wrong = operands(row), scratch(32, u32), scratch(32, u32)
        base, displacement = at(registers + slots[1], pointer_type), i64(slots[2])
        first = i64(base[0]) + displacement & s.ALL_LANES
        start, stop, to_host, _, _ = window(record(address, s.WARP), first, s.IN_SHARED, False)
        if mask != s.ALL_LANES or not start <= first <= stop - size or first & size - 1:
            return OK
        furthest = min(stop - first, s.NEARBY_BYTES) - size
        if one_word and look_up(at(registers + slots[3], u32), at(first + to_host, u32), base, furthest):
            return s.SKIPPED
        for lane in range(hidden(32)):
            offset = offsets[lane] = u32(u32(base[lane]) + u32(displacement - start))
            wrong[lane] = (offset > u32(stop - start - size)) | (u32(offset + u32(start)) & u32(size - 1) != 0)
        if ballot(wrong):
            return OK
        for i in range(count):
            target = at(registers + slots[3 + i], register_type)
            for lane in range(32):
                target[lane] = at(start + to_host + i64(offsets[lane]), element_type)[i]
        return s.SKIPPED

    return gather


@handler
def store(element: DType, register: DType, count: int) -> Body:
    element_type, register_type = element.type, register.type

    def scatter(warp: int, row: int, registers: int, mask: int) -> int:
        located = at(registers + s.LOCATED, i64)
        for i in range(count):
            values = at(registers + operands(row)[i], register_type)
            for lane in range(32):
                at(located[lane], element_type)[i] = values[lane]
        note_progress(record(warp, s.WARP))
        return OK

    return scatter


@handler
def atomic(in_shared: Meaning, in_global: Meaning) -> Body:
    """Operands: the old value, b, c, and which element of a vector. One that changes nothing counts as a poll."""
    on_shared, on_global = in_shared.function, in_global.function
    held, bits = held_as(in_shared.result).type, bits_type(in_shared.result).type

    def update(address: int, row: int, registers: int, mask: int) -> int:
        warp, slots, located = record(address, s.WARP), operands(row), at(registers + s.LOCATED, i64)
        old, b, c = at(registers + slots[0], held), at(registers + slots[1], held), at(registers + slots[2], held)
        cluster, element = record(warp.cluster, s.CLUSTER), slots[3]
        while mask:
            lane = count_trailing_zeros(mask)
            mask &= mask - 1
            cell = at(located[lane], held)
            before = cell[element]
            if 0 <= located[lane] - cluster.shared < cluster.cube_count * cluster.shared_size:
                cell[element] = on_shared(before, b[lane], c[lane])
            else:
                cell[element] = on_global(before, b[lane], c[lane])
            old[lane] = before
            if reinterpret(cell[element], bits) == reinterpret(before, bits):
                warp.polled |= 1 << lane
            else:
                cluster.progress = 1
        return OK

    return update


@inline
def finish_copies(warp: Any, lanes: int, groups_left: int) -> None:
    """Carries out these lanes' copies, but for those in their newest `groups_left` groups; -1 takes open ones too."""
    kept = 0
    for index in range(warp.copy_count):
        copy = record(warp.copies + index * s.COPY_BYTES, s.COPY)
        if has_lane(lanes, copy.lane) and copy.group > groups_left:
            to, source = at(copy.to, u8), at(copy.source, u8)
            if copy.present == 16:
                at(copy.to, i64)[0], at(copy.to, i64)[1] = at(copy.source, i64)[0], at(copy.source, i64)[1]
            else:
                for byte in range(copy.size):
                    to[byte] = source[byte] if byte < copy.present else 0
            note_progress(warp)
        else:
            for word in range(s.COPY_BYTES // 8):
                at(warp.copies + kept * s.COPY_BYTES, i64)[word] = at(warp.copies + index * s.COPY_BYTES, i64)[word]
            kept += 1
    warp.copy_count = kept


@handler
def issue_copy() -> Body:
    """Operands: the source's register and displacement, the size, the bytes to read, and whether it forgives."""

    def issue(address: int, row: int, registers: int, mask: int) -> int:
        warp, slots, located = record(address, s.WARP), operands(row), at(registers + s.LOCATED, i64)
        sources, size, present = at(registers + slots[0], i64), i64(slots[2]), at(registers + slots[3], u32)
        if warp.copy_count + 32 > s.MAX_COPIES:
            finish_copies(warp, s.ALL_LANES, -1)
        while mask:
            lane = count_trailing_zeros(mask)
            mask &= mask - 1
            copy = record(warp.copies + warp.copy_count * s.COPY_BYTES, s.COPY)
            copy.to, copy.size, copy.present, copy.lane, copy.group = (
                located[lane],
                size,
                min(present[lane], size),
                lane,
                0,
            )
            if copy.present:  # a copy of no bytes may name any address
                copy.source = _host_or_sink(
                    warp, lane, sources[lane] + slots[1], copy.present, size, s.IN_GLOBAL, False, slots[4] != 0
                )
                if not copy.source:
                    return s.FAULT
            warp.copy_count += 1
        return OK

    return issue


@handler
def commit_copies() -> Body:
    """A copy's `group` counts the commits since it was issued."""

    def commit(address: int, row: int, registers: int, mask: int) -> int:
        warp = record(address, s.WARP)
        for index in range(warp.copy_count):
            copy = record(warp.copies + index * s.COPY_BYTES, s.COPY)
            copy.group += has_lane(mask, copy.lane)
        return OK

    return commit


@handler
def wait_for_copies() -> Body:
    def wait(warp: int, row: int, registers: int, mask: int) -> int:
        finish_copies(record(warp, s.WARP), mask, i64(operands(row)[0]))
        return OK

    return wait
