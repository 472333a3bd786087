"""Tells the monitor of each stage of a bulk copy. The handlers of `vm/bulk.py` call this themselves."""

import functools
from typing import Any

from numpy import uint8 as u8

from workbench.core.tensor_maps import DESCRIPTOR
from workbench.emulator.intrinsics import address_of, at, record, scratch
from workbench.emulator.linking import Callback
from workbench.emulator.machine.boxes import has_whole_rows, list_pieces, list_rows, piece_width
from workbench.emulator.machine.mbarriers import phase_of
from workbench.emulator.native import callback, i64, inline, outlined
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.vm.bulk import box_of, numbered
from workbench.emulator.ptx.watchers.support import gate_of, status
from workbench.emulator.sanitizer.events import batches
from workbench.emulator.sanitizer.events import state as m
from workbench.emulator.sanitizer.events.dispatch import event, monitor_of

_BULK, _MAP_PIECES = m.ASYNC_PROXY | m.ONE_LANE | m.BYTES_ONLY, DESCRIPTOR.itemsize // 16


@outlined
def _tell_rows(warp: Any, copy: Any, first: int, count: int, how: int) -> bool:
    """Tries to report up to 32 rows at once. In the tile they make one stretch."""
    box, in_tile, in_tensor = box_of(copy), scratch(32, i64), scratch(32, i64)
    list_rows(box, first, count, in_tensor)
    in_tile[0] = box.tile + first * box.row
    tile, tensor = (address_of(in_tile), i64(1), count * box.row), (address_of(in_tensor), count, box.row)
    targets, sources = (tile, tensor) if box.loads else (tensor, tile)
    return batches.copy_rows(warp.watched, targets, sources, how, copy.site)


@outlined
def _tell_copy(warp: Any, copy: Any, how: int) -> None:
    box, targets, sources = box_of(copy), scratch(32, i64), scratch(32, i64)
    width, how = piece_width(box), how | _BULK | (m.STRONG | m.ATOMIC if copy.reducer else 0)
    for lane in range(32 if box.packed < 16 else 0):
        at(monitor_of(warp.watched).lengths, u8)[lane], how = box.packed, how | m.RAGGED
    rows, by_rows = box.size // box.row if box.size else 0, has_whole_rows(box) and not copy.reducer
    for row in range(0, rows, 32):
        if by_rows and _tell_rows(warp, copy, row, min(rows - row, 32), how):
            continue
        stop = min(row + 32, rows) * box.row // width
        for first in range(row * box.row // width, stop, 32):
            count = min(stop - first, 32)
            list_pieces(box, first, count, targets, sources)
            batches.copy(warp.watched, address_of(targets), address_of(sources), count, width, how, copy.site)


@outlined
def _tell_map(warp: Any, copy: Any, how: int) -> None:
    nowhere, pieces = scratch(32, i64), scratch(32, i64)
    for piece in range(32):
        nowhere[piece], pieces[piece] = 0, copy.tensor_map + 16 * piece
    how |= _BULK | m.TENSOR_MAP | m.UNSEEN
    batches.copy(warp.watched, address_of(nowhere), address_of(pieces), i64(_MAP_PIECES), i64(16), how, copy.site)


@inline
def _is_last_with_its_map(warp: Any, copy: Any) -> Any:
    """The shadow memory has one record for all of a lane's copies with a map, so only the last to end is told."""
    cluster = record(warp.cluster, s.CLUSTER)
    for serial in range(cluster.bulk_next - 1, cluster.bulk_oldest - 1, -1):
        other = numbered(cluster, serial)
        is_alike = other.tensor_map == copy.tensor_map and other.warp == copy.warp and other.lane == copy.lane
        if is_alike and other.stage == s.ISSUED and address_of(other) != address_of(copy):
            return False
    return True


def _watch(copy: Any, stage: int) -> int:
    """Hears that a copy is about to reach this stage, or has been ISSUED."""
    warp = record(copy.warp, s.WARP)
    monitor_of(warp.watched).lane = copy.lane
    if stage == s.MAP_READ:
        _tell_map(warp, copy, i64(m.COMPLETES))
        return status(warp)
    gate, phase = (gate_of(warp, copy.mbarrier), phase_of(at(copy.mbarrier, i64)[0])) if copy.mbarrier else (0, 0)
    if stage == s.ISSUED:
        if copy.tensor_map:
            _tell_map(warp, copy, i64(m.PENDING))
        _tell_copy(warp, copy, i64(m.PENDING))
        if copy.mbarrier:  # Whoever waits for the copy is also ordered after what came before it.
            event(warp.watched, m.ARRIVE, gate, phase, 1 << copy.lane, copy.site << 8)
    elif copy.stage == s.STORED:
        _tell_copy(warp, copy, i64(m.SETTLES))
    else:
        how = m.COMPLETES | (m.BY_SIGNAL if copy.mbarrier else 0)
        if copy.mbarrier:
            event(warp.watched, m.SIGNAL, gate, phase, 0, 0)
        _tell_copy(warp, copy, how | (m.LINGERS if stage == s.STORED else 0))
        if copy.tensor_map and _is_last_with_its_map(warp, copy):
            _tell_map(warp, copy, how)
    return status(warp)


@functools.cache
def bulk_watcher() -> Callback:
    return callback(_watch, "watch_bulk", [s.BULK])
