"""Handlers for loads, stores, atomics, `cp.async`, and the queue that it shares with bulk copies.

An access takes two micro-ops. `locate` turns the kernel's addresses into checked host addresses, which it leaves at
LOCATED in the register file, and the next micro-op moves the data.
"""

from typing import Any

from numpy import int32 as i32
from numpy import uint8 as u8
from numpy import uint32 as u32

from workbench.core.dtypes import DType, bits_type
from workbench.emulator.arithmetic.meaning import Meaning, held_as
from workbench.emulator.intrinsics import (
    are_near,
    at,
    blend,
    count_trailing_zeros,
    gather_near,
    hidden,
    record,
    reinterpret,
    scratch,
    table,
)
from workbench.emulator.machine.addresses import FIRST_ALLOCATION, LOCAL, NUMBER_SHIFT, SHARED
from workbench.emulator.machine.memory import in_view
from workbench.emulator.native import i64, inline, native, outlined
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.vm.effects import Effects
from workbench.emulator.ptx.vm.handlers import Body, handler, handler_family
from workbench.emulator.ptx.vm.state import OK, POLLED, fail, has_lane, note_progress

_OFFSET = (1 << NUMBER_SHIFT) - 1
_IN_BLOCK = (1 << s.RANK_SHIFT) - 1
_LOAD = Effects("load", "load/store", reads=True)
_COPY = Effects("copy", "load/store", reads=True, writes=True, source_space=s.IN_GLOBAL, completion="cp.async group")


@inline
def _region_below(warp: Any, address: int) -> Any:
    """Finds the record of the last region that starts at or before `address`.

    The table of regions begins and ends with an empty one.
    """
    first, count = warp.regions, warp.region_count - 1
    while count > 1:
        middle = first + (count >> 1) * s.REGION_BYTES
        first = middle if record(middle, s.REGION).start <= address else first
        count -= count >> 1
    return first


@inline
def window(warp: Any, address: int, space: int, write: bool) -> Any:
    """Finds the array around `address`, and returns five numbers that describe it.

    They are its first address, the address after its last, the offset to lane 0's copy on the host, the distance
    between the lanes' copies (for local memory), and the address of its view if it has gaps.
    """
    number, origin = address >> NUMBER_SHIFT, 0
    if space == s.GENERIC and SHARED <= number <= LOCAL:
        space, origin = s.IN_CLUSTER if number == SHARED else s.IN_LOCAL, address & ~_OFFSET
    if space == s.IN_LOCAL:
        return origin, origin + warp.local_size, warp.local - origin, warp.local_size, 0
    if space == s.IN_SHARED or space == s.IN_CLUSTER:
        cluster, rank = record(warp.cluster, s.CLUSTER), address - origin >> s.RANK_SHIFT
        rank = warp.rank if space == s.IN_SHARED and rank == 0 else rank
        page = (address & _IN_BLOCK) >> s.PAGE_SHIFT
        if page < s.PAGES and (rank == warp.rank or (space == s.IN_CLUSTER and 0 <= rank < cluster.block_count)):
            array, origin = record(warp.pages + page * s.PAGE_BYTES, s.PAGE), address & ~_IN_BLOCK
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
    """Translates one lane's access of `size` bytes. If that is not allowed, it records the fault and returns 0."""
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
    """As `host_address`, but if it `forgives`, a lane that overruns an array gets the sink and joins `warp.strays`."""
    host = host_address(warp, lane, address, size, alignment, space, write)
    if host or not forgives or address & alignment - 1:
        return host
    number, offset = address >> NUMBER_SHIFT, address & _OFFSET
    if space == s.IN_SHARED or space == s.IN_CLUSTER or (space == s.GENERIC and number == SHARED):
        in_cluster = offset >> s.RANK_SHIFT < record(warp.cluster, s.CLUSTER).block_count
        near = in_cluster and offset & _IN_BLOCK < s.PAGES << s.PAGE_SHIFT
    elif space == s.IN_LOCAL or (space == s.GENERIC and number == LOCAL):
        near = offset < _IN_BLOCK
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


@outlined
def _locate_each(warp: Any, op: Any, found: Any, base: int, pointer_bytes: int, space: int, mask: int) -> bool:
    """Checks lane by lane, since lanes may point into different arrays. Returns False on a fault."""
    size, wrap = i64(op.size), s.ALL_LANES if space == s.IN_SHARED or space == s.IN_CLUSTER else -1
    for lane in range(32):
        if has_lane(mask, lane):
            wanted = (at(base, i64)[lane] if pointer_bytes == 8 else i64(at(base, u32)[lane])) + op.displacement & wrap
            found[lane] = _host_or_sink(warp, lane, wanted, size, size, space, op.write != 0, op.forgives != 0)
            if not found[lane]:
                return False
    return True


@handler_family(Effects("locate", "none"), "displacement", "size", "write", "lanes", "forgives", base="address")
def locate(space: int, pointer: DType) -> Body:
    """Checks and translates each lane's address. `lanes` is as in `Effects`.

    Inactive lanes get the address of the sink, so that the next micro-op needs no mask.
    """
    pointer_type, pointer_bytes = pointer.type, pointer.itemsize
    # Shared addresses have 32 bits, whatever register holds them.
    wrap = s.ALL_LANES if space in (s.IN_SHARED, s.IN_CLUSTER) else -1

    def find(warp: Any, op: Any, registers: int, mask: int) -> int:
        located, base = at(registers + s.LOCATED, i64), at(registers + op.base, pointer_type)
        displacement, size, write, sink = i64(op.displacement), i64(op.size), op.write != 0, registers + s.SINK
        mask = (1 << op.lanes) - 1 if op.lanes else mask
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
        if wrong and not _locate_each(warp, op, found, registers + op.base, i64(pointer_bytes), i64(space), mask):
            return s.FAULT
        blend(located, found, s.ALL_LANES)
        return OK

    return find


@handler_family(_LOAD, values=["result"])
def load(element: DType, register: DType, count: int, polls: bool) -> Body:
    """Loads `count` elements into as many registers, extending each if `register` is wider than `element`."""
    element_type, register_type, status = element.type, register.type, POLLED if polls else OK

    def gather(warp: Any, op: Any, registers: int, mask: int) -> int:
        located, values = at(registers + s.LOCATED, i64), scratch(32, register_type)
        for i in range(count):
            target = at(registers + table(op, op.values)[i], register_type)
            if mask == s.ALL_LANES:
                for lane in range(32):
                    target[lane] = at(located[lane], element_type)[i]
            else:
                for lane in range(32):
                    values[lane] = at(located[lane], element_type)[i]
                blend(target, values, mask)
        return status

    return gather


@handler_family(_LOAD, "lowest", "reach", "count", target="label", base="address", steps=["number"], values=["result"])
def load_shared(pointer: DType, element: DType, register: DType, vector: int) -> Body:
    """A fast path for a whole warp that makes `count` loads from one shared array, with one base register.

    Their displacements are `lowest` plus each of `steps`, and span `reach` bytes. If it succeeds it skips to `target`,
    past the `locate` and `load` of each.
    """
    pointer_type, element_type, register_type = pointer.type, element.type, register.type
    size, one_word = vector * element.itemsize, vector == 1 and element.itemsize == register.itemsize == 4

    def gather(warp: Any, op: Any, registers: int, mask: int) -> int:
        offsets = scratch(32, u32)
        base, lowest = at(registers + op.base, pointer_type), i64(op.lowest)
        start, stop, to_host, _, _ = window(warp, i64(base[0]) + lowest & s.ALL_LANES, s.IN_SHARED, False)
        furthest, wrong = stop - start - op.reach, u32(0)
        for lane in range(hidden(32)):
            offset = offsets[lane] = u32(u32(base[lane]) + u32(lowest - start))
            wrong = u32(wrong | u32(offset > u32(furthest)) | u32(offset + u32(start)) & u32(size - 1))
        if mask != s.ALL_LANES or furthest < 0 or wrong:
            return OK
        is_near = one_word and are_near(offsets)
        for load in range(op.count):
            host = start + to_host + table(op, op.steps)[load]
            for i in range(vector):
                target = registers + table(op, op.values)[load * vector + i]
                if is_near:
                    gather_near(target, host, offsets)
                else:
                    for lane in range(32):
                        at(target, register_type)[lane] = at(host + i64(offsets[lane]), element_type)[i]
        return s.SKIPPED

    return gather


@handler_family(Effects("store", "load/store", writes=True), values=["data"])
def store(element: DType, register: DType, count: int) -> Body:
    element_type, register_type = element.type, register.type

    def scatter(warp: Any, op: Any, registers: int, mask: int) -> int:
        located = at(registers + s.LOCATED, i64)
        for i in range(count):
            values = at(registers + table(op, op.values)[i], register_type)
            for lane in range(32):
                at(located[lane], element_type)[i] = values[lane]
        note_progress(warp)
        return OK

    return scatter


@handler_family(
    Effects("atomic", "load/store", reads=True, writes=True),
    "element",
    old="result",
    b="atomic operand",
    c="atomic operand",
)
def atomic(in_shared: Meaning, in_global: Meaning) -> Body:
    """Updates one `element` of each lane's vector, lane by lane. An update that changes nothing counts as a poll."""
    on_shared, on_global = in_shared.function, in_global.function
    held, bits = held_as(in_shared.result).type, bits_type(in_shared.result).type

    def update(warp: Any, op: Any, registers: int, mask: int) -> int:
        located = at(registers + s.LOCATED, i64)
        old, b, c = at(registers + op.old, held), at(registers + op.b, held), at(registers + op.c, held)
        cluster, element = record(warp.cluster, s.CLUSTER), op.element
        while mask:
            lane = count_trailing_zeros(mask)
            mask &= mask - 1
            cell = at(located[lane], held)
            before = cell[element]
            if 0 <= located[lane] - cluster.shared < cluster.block_count * cluster.shared_size:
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


@handler(
    Effects("atomic", "load/store", reads=True, writes=True),
    *("element", "count"),
    old="result",
    high="defined result",
    b="atomic operand",
    values=["atomic operand"],
)
def exchange_wide(warp: Any, op: Any, registers: int, mask: int) -> int:
    """A 128-bit `exch`, whose `values` are two halves. For a `cas`, two that must match come first, from `b` on."""
    values, last = table(op, op.values), op.count - 2
    while mask:
        lane = count_trailing_zeros(mask)
        mask &= mask - 1
        cell = at(at(registers + s.LOCATED, i64)[lane], i64)
        old = cell[0], cell[1]
        if not last or old == (at(registers + values[0], i64)[lane], at(registers + values[1], i64)[lane]):
            cell[0], cell[1] = at(registers + values[last], i64)[lane], at(registers + values[last + 1], i64)[lane]
        at(registers + op.old, i64)[lane], at(registers + op.high, i64)[lane] = old
        if old == (cell[0], cell[1]):
            warp.polled |= 1 << lane
        else:
            note_progress(warp)
    return OK


@inline
def queued(warp: Any, index: int) -> Any:
    return record(warp.copies + index * s.COPY_BYTES, s.COPY)


@inline
def is_covered(copy: Any, owners: int, groups_left: int) -> Any:
    """Whether a copy belongs to one of these owners, and is older than its newest `groups_left` groups.

    With -1, copies that are not committed yet are covered too.
    """
    return owners >> copy.owner & 1 != 0 and copy.group > groups_left


@inline
def keep_entry(warp: Any, index: int, kept: int) -> Any:
    """Moves an entry of the queue up behind the `kept` ones before it, and returns their new number."""
    for word in range(s.COPY_BYTES // 8 if index != kept else 0):
        at(warp.copies + kept * s.COPY_BYTES, i64)[word] = at(warp.copies + index * s.COPY_BYTES, i64)[word]
    return kept + 1


@inline
def finish_copies(warp: Any, owners: int, groups_left: int) -> None:
    """Takes the covered `cp.async` copies out of the queue, and carries them out."""
    kept = 0
    for index in range(warp.copy_count):
        copy = queued(warp, index)
        if is_covered(copy, owners, groups_left):
            to, source = at(copy.to, u8), at(copy.source, u8)
            if copy.present == 16:
                at(copy.to, i64)[0], at(copy.to, i64)[1] = at(copy.source, i64)[0], at(copy.source, i64)[1]
            else:
                for byte in range(copy.size):
                    to[byte] = source[byte] if byte < copy.present else 0
            note_progress(warp)
        else:
            kept = keep_entry(warp, index, kept)
    warp.copy_count = kept


@handler(_COPY, "displacement", "size", "forgives", "site", base="address", present="control")
def issue_copy(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Queues a `cp.async` for each lane.

    `base` and `displacement` give its source, of which it reads `present` bytes.
    """
    located = at(registers + s.LOCATED, i64)
    sources, size, present = at(registers + op.base, i64), i64(op.size), at(registers + op.present, u32)
    if warp.copy_count + 32 > s.MAX_COPIES:
        finish_copies(warp, s.ALL_LANES, -1)
    while mask:
        lane = count_trailing_zeros(mask)
        mask &= mask - 1
        copy = queued(warp, warp.copy_count)
        copy.to, copy.size, copy.present = located[lane], size, min(present[lane], size)
        copy.owner, copy.group, copy.site = lane, 0, op.site
        if copy.present:  # A copy of no bytes may name any address.
            source = sources[lane] + op.displacement
            copy.source = _host_or_sink(warp, lane, source, copy.present, size, s.IN_GLOBAL, False, op.forgives != 0)
            if not copy.source:
                return s.FAULT
        warp.copy_count += 1
    return OK


@handler(Effects("commit", "load/store", completion="cp.async group"), "bulk")
def commit_copies(warp: Any, op: Any, registers: int, mask: int) -> int:
    owners = mask << 32 * op.bulk
    for index in range(warp.copy_count):
        copy = queued(warp, index)
        copy.group += owners >> copy.owner & 1
    return OK


@handler(Effects("wait", "load/store", completion="cp.async group"), "groups_left")
def wait_for_copies(warp: Any, op: Any, registers: int, mask: int) -> int:
    finish_copies(warp, mask, i64(op.groups_left))
    return OK
