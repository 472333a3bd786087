"""What the watchers share."""

from typing import Any

from numpy import int32 as i32
from numpy import uint8 as u8

from workbench.emulator.intrinsics import at, call, count_trailing_zeros, record
from workbench.emulator.native import i64, inline, outlined
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.sanitizer.events import state as m
from workbench.emulator.sanitizer.events.dispatch import event, monitor_of
from workbench.emulator.sanitizer.events.undefined import highest


@inline
def next_row(row: int) -> Any:
    return row + 4 * i64(at(row, i32)[s.LENGTH])


@inline
def run_row(row: int, warp: int, registers: int, mask: int) -> None:
    call(at(row, i64)[0], (warp, row, registers, mask))


@inline
def status(warp: Any) -> int:
    """A finding goes to Python at once."""
    return s.TRAP if monitor_of(warp.plane).attention else s.OK


@inline
def mark_of(marks: int, size: int, lane: int) -> Any:
    """Of one lane's value in a register."""
    return highest(at(marks + size * lane, u8), size)


@inline
def set_mark(marks: int, size: int, lane: int, mark: int) -> None:
    for byte in range(size):
        at(marks + size * lane, u8)[byte] = mark


@inline
def any_marks(marks: int, size: int) -> Any:
    found = 0
    for word in range(4 * size):
        found |= at(marks, i64)[word]
    return found != 0


@outlined
def require_defined(plane: int, marks: int, size: int, lanes: int, site: int, use: int) -> None:
    reported = 0
    while lanes:
        lane = count_trailing_zeros(lanes)
        lanes &= lanes - 1
        mark = mark_of(marks, size, lane)
        if mark and mark != reported:
            reported = mark
            event(plane, m.NOTE, m.UNDEFINED | use << 8, site, lane, mark)


@inline
def sync_warp(warp: Any) -> None:
    """For an instruction that the whole warp runs as one."""
    event(warp.plane, m.SYNC_LANES, warp.live, 1, 0, 0)


@inline
def gate_of(warp: Any, mbarrier: int) -> Any:
    return m.mbarrier_gate(mbarrier - record(warp.cluster, s.CLUSTER).shared)
