"""Handlers for bulk and tensor (TMA) copies.

Issuing a copy only queues it, so a kernel that omits a wait reads stale data. A copy that signals an mbarrier is
carried out when no warp can run, and one in a bulk group at the wait that covers it. The rest are carried out when the
cluster ends. Bulk groups are committed as those of `cp.async` are, in `memory.py`.
"""

import functools
from typing import Any

from numpy import int32 as i32
from numpy import uint16 as u16
from numpy import uint32 as u32

from workbench.core.tensor_maps import DESCRIPTOR
from workbench.emulator.arithmetic.meaning import Meaning, held_as
from workbench.emulator.intrinsics import address_of, at, call, count_trailing_zeros, record, table
from workbench.emulator.linking import Callback
from workbench.emulator.machine import boxes
from workbench.emulator.machine.addresses import LOCAL, NUMBER_SHIFT, PARAMETERS, SHARED
from workbench.emulator.machine.mbarriers import update
from workbench.emulator.native import callback, i64, inline, outlined
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.vm.effects import Effects
from workbench.emulator.ptx.vm.handlers import handler
from workbench.emulator.ptx.vm.memory import host_address, is_covered, keep_entry, queued, window
from workbench.emulator.ptx.vm.state import OK, fail

_HEADER_BYTES, _MAP_BYTES = s.BULK.itemsize, DESCRIPTOR.itemsize
RECORD_BYTES = _HEADER_BYTES + boxes.BOX_BYTES
# What may be wrong with a copy, beyond what `boxes.clip` finds.
MAP_IN_LOCAL, MAP_IN_SHARED, ODD_SIZE, BEYOND_ARRAY, NO_REDUCTION = range(6, 11)


@functools.cache
def reducer(meaning: Meaning) -> Callback:
    function, element, size = meaning.function, held_as(meaning.result).type, meaning.result.itemsize

    def reduce(target: int, source: int, length: int) -> int:
        for index in range(length // size):
            value = at(source, element)[index]
            at(target, element)[index] = function(at(target, element)[index], value, value)
        return 0

    return callback(reduce, f"reduce.{meaning.name}")


@inline
def numbered(cluster: Any, serial: int) -> Any:
    return record(cluster.bulk + serial % s.MAX_BULK * RECORD_BYTES, s.BULK)


@inline
def box_of(copy: Any) -> Any:
    return record(address_of(copy) + _HEADER_BYTES, boxes.BOX)


@inline
def _is_in_flight(cluster: Any, serial: int) -> Any:
    return serial >= cluster.bulk_oldest and numbered(cluster, serial).stage != s.ENDED


@outlined
def _advance(cluster: Any, copy: Any, stage: int) -> Any:
    """Takes a copy to the stage STORED or ENDED. Returns a status, which is for the warp that issued the copy."""
    warp, box = record(copy.warp, s.WARP), box_of(copy)
    status = call(copy.watcher, (address_of(copy), stage)) if copy.watcher else OK
    if copy.stage == s.ISSUED:
        boxes.carry_out(box, copy.reducer)
        cluster.progress = 1
    copy.stage = stage
    while cluster.bulk_oldest < cluster.bulk_next and numbered(cluster, cluster.bulk_oldest).stage == s.ENDED:
        cluster.bulk_oldest += 1
    _find_due(cluster)
    if copy.mbarrier and not update(copy.mbarrier, 0, -(box.size * box.packed >> 4), 0):  # Padding does not count.
        return fail(warp, s.BAD_SIGNAL, copy.lane)
    return status


@inline
def _find_due(cluster: Any) -> None:
    while cluster.bulk_due < cluster.bulk_next:
        if numbered(cluster, cluster.bulk_due).mbarrier and _is_in_flight(cluster, cluster.bulk_due):
            break
        cluster.bulk_due += 1


def _end_next(cluster: Any, of_any_kind: int) -> int:
    copy = numbered(cluster, cluster.bulk_oldest if of_any_kind else cluster.bulk_due)
    warp, cluster.stopped_warp = record(copy.warp, s.WARP), copy.warp
    warp.pc, warp.mask = copy.pc, 1 << copy.lane
    return int(_advance(cluster, copy, i64(s.ENDED)))


@functools.cache
def ender() -> Callback:
    """The scheduler calls this to end the oldest copy that signals an mbarrier, or the oldest of any kind."""
    return callback(_end_next, "end_bulk", [s.CLUSTER])


@inline
def _refuse(warp: Any, copy: Any, why: int) -> Any:
    warp.fault_address, warp.fault_width = address_of(box_of(copy)), why
    return fail(warp, s.BAD_BOX, copy.lane)


@inline
def _address(registers: int, base: int, displacement: int, lane: int, space: int, rank: int) -> Any:
    """One lane's address. Unless `rank` is -1, it is the same shared address in that block of the cluster."""
    address = at(registers + base, i64)[lane] + displacement
    address &= s.ALL_LANES if space == s.IN_SHARED or space == s.IN_CLUSTER else -1
    return address if rank < 0 else address % (1 << s.RANK_SHIFT) | rank << s.RANK_SHIFT


@outlined
def _translate(warp: Any, lane: int, address: int, size: int, alignment: int, space: int, write: bool) -> Any:
    return host_address(warp, lane, address, size, alignment, space, write)


@outlined
def _find_box(warp: Any, op: Any, registers: int, copy: Any) -> Any:
    """Reads a tensor copy's map and corner, and checks its box against the array. Returns a status."""
    box, lane = box_of(copy), copy.lane
    address = at(registers + op.far, i64)[lane] + op.far_offset
    if address >> NUMBER_SHIFT == LOCAL or address >> NUMBER_SHIFT == SHARED:
        return _refuse(warp, copy, MAP_IN_LOCAL if address >> NUMBER_SHIFT == LOCAL else MAP_IN_SHARED)
    tensor_map = _translate(warp, lane, address, i64(_MAP_BYTES), i64(64), i64(s.GENERIC), box.loads < 0)
    if not tensor_map:
        return s.FAULT
    copy.tensor_map = 0 if address >> NUMBER_SHIFT == PARAMETERS else tensor_map
    for number in range(op.axes):
        boxes.axis_of(box, number).corner = at(registers + table(op, op.corner)[number], i32)[lane]
    wrong = boxes.clip(box, tensor_map)
    if wrong:
        return _refuse(warp, copy, wrong)
    if box.reach:  # Only the two ends are checked, since gaps between the rows do not count.
        first, last, writes = box.tensor, box.tensor + box.reach - box.itemsize, not box.loads
        box.tensor = _translate(
            warp, lane, first, box.itemsize, i64(16 if box.packed == 16 else 4), i64(s.IN_GLOBAL), writes
        )
        if not box.tensor or not _translate(warp, lane, last, box.itemsize, i64(1), i64(s.IN_GLOBAL), writes):
            return s.FAULT
        if last >= window(warp, first, s.IN_GLOBAL, False)[1]:
            return _refuse(warp, copy, BEYOND_ARRAY)
    return OK


@inline
def _check(warp: Any, op: Any, registers: int, copy: Any, rank: int) -> Any:
    """Fills in a copy's box and addresses. Returns a status."""
    box, lane = box_of(copy), copy.lane
    box.loads, box.axes, copy.tensor_map, copy.mbarrier, copy.reducer = op.loads, op.axes, 0, 0, 0
    if op.axes:
        if _find_box(warp, op, registers, copy):
            return s.FAULT
    else:
        boxes.make_plain(box, i64(at(registers + op.size, u32)[lane]))
        if box.size % 16:
            return _refuse(warp, copy, ODD_SIZE)
    tile = _address(registers, op.tile, op.tile_offset, lane, op.tile_space, rank) + op.row * box.pitch
    boxes.place(box, tile)
    if box.size:
        box.tile = _translate(
            warp, lane, tile, box.span, i64(128 if op.axes and not op.row else 16), i64(op.tile_space), op.loads != 0
        )
        if box.tile and not op.axes:
            far = _address(registers, op.far, op.far_offset, lane, op.far_space, -1)
            box.tensor = _translate(warp, lane, far, box.size, i64(16), i64(op.far_space), not op.loads)
        if not box.tile or not (op.axes or box.tensor):
            return s.FAULT
    if op.reduces:
        copy.reducer = at(address_of(table(op, op.reducers)), i64)[box.elemtype]
        if not copy.reducer:
            return _refuse(warp, copy, NO_REDUCTION)
    if op.mbarrier:
        space = s.IN_CLUSTER if op.paired else op.tile_space
        if op.paired and rank >= 0:  # Each target signals the member of its pair that has the mbarrier's parity.
            rank = rank & ~1 | _address(registers, op.mbarrier, op.mbarrier_offset, lane, space, -1) >> s.RANK_SHIFT & 1
        mbarrier = _address(registers, op.mbarrier, op.mbarrier_offset, lane, space, rank)
        copy.mbarrier = _translate(warp, lane, mbarrier, i64(8), i64(8), i64(space), op.loads != 0)
    return OK if copy.mbarrier or not op.mbarrier else s.FAULT


@outlined
def _drop_stale_entries(warp: Any) -> None:
    kept, cluster = 0, record(warp.cluster, s.CLUSTER)
    for index in range(warp.copy_count):
        if queued(warp, index).owner < 32 or _is_in_flight(cluster, queued(warp, index).to):
            kept = keep_entry(warp, index, kept)
    warp.copy_count = kept


@inline
def _join_group(warp: Any, copy: Any, serial: int) -> None:
    """A copy that signals an mbarrier joins a group too, but only with the read of its tensor map."""
    owner = 32 + copy.lane
    for index in range(warp.copy_count if copy.mbarrier else 0):
        entry = queued(warp, index)
        if entry.owner == owner and entry.to < 0 and entry.source == copy.tensor_map and not entry.group:
            return
    if warp.copy_count >= s.QUEUE_LENGTH - 32:
        _drop_stale_entries(warp)
    entry = queued(warp, warp.copy_count)
    entry.to, entry.source = -1 if copy.mbarrier else serial, copy.tensor_map
    entry.owner, entry.group, entry.site = owner, 0, copy.site
    warp.copy_count += 1


@handler(
    Effects("bulk_copy", "tma", reads=True, writes=True, proxy="async"),
    *("tile_offset", "tile_space", "far_offset", "far_space", "mbarrier_offset", "loads", "axes", "reduces", "site"),
    *("paired", "row"),
    tile="address",
    far="address",
    mbarrier="address",
    size="control",
    ranks="control",
    corner=["address"],
    reducers=["number"],
    ender="callback",
    watcher="callback",
)
def issue_bulk(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Queues a copy between `tile`, in shared memory, and `far`, which is a tensor map if the copy has `axes`.

    `ranks` is a multicast's mask of blocks. `reducers` has the 64-bit address of a `reducer` for each element type.
    `paired` is for .cta_group::2, and `row` is this copy's row of the tile in a gather or a scatter.
    """
    cluster, status = record(warp.cluster, s.CLUSTER), OK
    cluster.end_bulk = op.ender
    while mask:
        lane = count_trailing_zeros(mask)
        mask &= mask - 1
        ranks = i64(at(registers + op.ranks, u16)[lane]) if op.ranks else 1
        while ranks:
            if cluster.bulk_next - cluster.bulk_oldest == s.MAX_BULK:
                oldest = numbered(cluster, cluster.bulk_oldest)
                if _advance(cluster, oldest, i64(s.ENDED)) == s.FAULT:
                    return fail(warp, s.BAD_SIGNAL, lane)
            copy = numbered(cluster, cluster.bulk_next)
            copy.warp, copy.lane, copy.pc = address_of(warp), lane, (address_of(op) - cluster.code) >> 2
            copy.site, copy.watcher, copy.stage = op.site, op.watcher, s.ISSUED
            if _check(warp, op, registers, copy, count_trailing_zeros(ranks) if op.ranks else -1):
                return s.FAULT
            ranks &= ranks - 1
            if not copy.mbarrier or (copy.tensor_map and op.watcher):
                _join_group(warp, copy, cluster.bulk_next)
            cluster.bulk_next, cluster.progress = cluster.bulk_next + 1, 1
            _find_due(cluster)
            status = max(status, call(op.watcher, (address_of(copy), i64(s.ISSUED))) if op.watcher else OK)
    return status


@handler(Effects("wait", "tma", completion="bulk group"), "groups_left", "stage", watcher="callback")
def wait_for_bulk(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Takes the covered copies to `stage`. Those that are only STORED stay in the queue, for a full wait."""
    cluster, status, kept = record(warp.cluster, s.CLUSTER), OK, 0
    for index in range(warp.copy_count):
        entry = queued(warp, index)
        stays = not is_covered(entry, mask << 32, op.groups_left)
        if not stays and entry.to < 0:
            stand_in = record(cluster.bulk + s.MAX_BULK * RECORD_BYTES, s.BULK)
            stand_in.warp, stand_in.lane = address_of(warp), entry.owner - 32
            stand_in.tensor_map, stand_in.site = entry.source, entry.site
            status = max(status, call(op.watcher, (address_of(stand_in), i64(s.MAP_READ))))
        elif not stays and _is_in_flight(cluster, entry.to):
            if numbered(cluster, entry.to).stage != op.stage:
                status = max(status, _advance(cluster, numbered(cluster, entry.to), i64(op.stage)))
            stays = op.stage == s.STORED
        kept = keep_entry(warp, index, kept) if stays else kept
    warp.copy_count = kept
    return status
