"""Watchers that hold single instructions to the rules that the PTX manual states for them."""

from typing import Any

from numpy import uint32 as u32

from workbench.emulator.intrinsics import at, count_trailing_zeros, record
from workbench.emulator.machine.mbarriers import phase_of
from workbench.emulator.native import i64, inline
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.vm.bulk import numbered
from workbench.emulator.ptx.vm.memory import queued
from workbench.emulator.ptx.vm.state import has_lane, warp_of
from workbench.emulator.ptx.watchers.support import status, watcher
from workbench.emulator.sanitizer.events import state as m
from workbench.emulator.sanitizer.events.dispatch import event


@watcher("site", "finding")
def report(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Reports a fault that a static analysis has found, once the instruction runs."""
    event(warp.watched, m.NOTE, op.finding, op.site, count_trailing_zeros(mask), 0)
    return status(warp)


@watcher("site", "base", "displacement", "size", "start", "extent", "is_parameter")
def stay_within(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Reports an access outside the `extent` bytes from offset `start` of the stack or of the parameters."""
    for lane in range(32):
        byte = ((at(registers + op.base, i64)[lane] + op.displacement) & s.ALL_LANES) - op.start
        if has_lane(mask & ~warp.strays, lane) and not 0 <= byte <= op.extent - op.size:
            details = (2 * i64(op.extent) + op.is_parameter) << 8
            event(warp.watched, m.NOTE, m.OVERRUN | details, op.site, lane, byte & m.OFFSET_MASK)
            break
    return status(warp)


@watcher("site", "present", "size")
def limit_source(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Reports a `cp.async` whose register `present` asks for more than its `size` bytes."""
    for lane in range(32):
        if has_lane(mask, lane) and at(registers + op.present, u32)[lane] > op.size:
            event(warp.watched, m.NOTE, m.LONG_SOURCE, op.site, lane, 0)
    return status(warp)


@watcher("site", "state")
def keep_phase(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Runs after an arrival, and reports it if the mbarrier's phase is no longer that of the register `state`."""
    for lane in range(32):
        word = at(at(registers + s.LOCATED, i64)[lane], i64)[0]
        if has_lane(mask, lane) and phase_of(word) != phase_of(at(registers + op.state, i64)[lane]):
            event(warp.watched, m.NOTE, m.MUST_NOT_COMPLETE, op.site, lane, 0)
    return status(warp)


@watcher()
def end_bulk_stores(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Reports the bulk stores for whose sources the exiting lanes have not waited."""
    cluster = record(warp.cluster, s.CLUSTER)
    for index in range(warp.copy_count):
        entry = queued(warp, index)
        is_own = entry.owner >= 32 and has_lane(mask, entry.owner - 32) and entry.to >= cluster.bulk_oldest
        if is_own and numbered(cluster, entry.to).stage == s.ISSUED:
            event(warp.watched, m.NOTE, m.SOURCE_OUTLIVED, entry.site, entry.owner - 32, 0)
    return status(warp)


@inline
def require_warpgroup(warp: Any, mask: int, site: int) -> None:
    """Reports a wgmma by part of a warp, or in a warpgroup of which the block has only a part."""
    record(warp.watched, m.WATCHED_WARP).wgmma_site = site
    if mask != s.ALL_LANES or 32 * ((warp.index | 3) + 1) > record(warp.cluster, s.CLUSTER).threads:
        event(warp.watched, m.NOTE, m.PARTIAL_WARPGROUP, site, count_trailing_zeros(mask), 0)


@inline
def compare_wgmmas(warp: Any) -> None:
    """Reports a warp that exits after more or fewer wgmmas than one of its warpgroup that has exited."""
    for index in range(warp.index & ~3, min((warp.index | 3) + 1, record(warp.cluster, s.CLUSTER).warps_per_block)):
        other = warp_of(record(warp.block, s.BLOCK), index)
        if not other.live and other.wgmmas != warp.wgmmas:
            busier = other.watched if other.wgmmas > warp.wgmmas else warp.watched
            event(busier, m.NOTE, m.PARTIAL_WARPGROUP, record(busier, m.WATCHED_WARP).wgmma_site, 0, 0)
