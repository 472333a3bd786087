"""What all watchers need: their declaration, the neighbouring micro-op, and access to marks."""

import functools
from typing import Any

from numpy import uint8 as u8

from workbench.emulator.intrinsics import address_of, at, call, record
from workbench.emulator.native import i64, inline
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.vm.effects import Effects
from workbench.emulator.ptx.vm.handlers import handler
from workbench.emulator.sanitizer.events import state as m
from workbench.emulator.sanitizer.events.dispatch import event, monitor_of
from workbench.emulator.sanitizer.events.undefined import highest

# Declares a watcher. It changes nothing that the kernel can see, so even a register's offset is only a number to it.
watcher = functools.partial(handler, Effects("other", "none"))


@inline
def next_op(op: int) -> Any:
    """The address of the micro-op after the one at this address."""
    return op + 4 * i64(record(op, s.HEADER).length)


@inline
def run_op(op: int, warp: Any, registers: int, mask: int) -> None:
    """Runs the micro-op at the address `op` on these registers, and ignores its status."""
    call(record(op, s.HEADER).handler, (address_of(warp), op, registers, mask))


@inline
def status(warp: Any) -> int:
    """What a watcher returns. It traps if the monitor has a finding, so that Python reviews that at once."""
    return s.TRAP if monitor_of(warp.watched).attention else s.OK


@inline
def mark_of(marks: int, size: int, lane: int) -> Any:
    """The highest mark among the `size` bytes of one lane's value."""
    return highest(at(marks + size * lane, u8), size)


@inline
def set_mark(marks: int, size: int, lane: int, mark: int) -> None:
    """Gives a mark to all `size` bytes of one lane's value."""
    for byte in range(size):
        at(marks + size * lane, u8)[byte] = mark


@inline
def any_marks(marks: int, size: int) -> Any:
    """Whether any lane of a register has a mark. Its 32 values of `size` bytes make `4 * size` words."""
    found = 0
    for word in range(4 * size):
        found |= at(marks, i64)[word]
    return found != 0


@inline
def sync_warp(warp: Any) -> None:
    """Orders the warp's lanes as `__syncwarp` does, for an instruction that the whole warp runs as one."""
    event(warp.watched, m.SYNC_LANES, warp.live, 1, 0, 0)


@inline
def gate_of(warp: Any, mbarrier: int) -> Any:
    """The gate's number for the mbarrier at this host address."""
    return m.mbarrier_gate(mbarrier - record(warp.cluster, s.CLUSTER).shared)
