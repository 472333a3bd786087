"""The handler of `setmaxnreg`, by which a block's warps pass registers to each other."""

from typing import Any

from workbench.core.targets import SCHEDULERS
from workbench.emulator.intrinsics import at, record
from workbench.emulator.native import i64
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.vm.effects import Effects
from workbench.emulator.ptx.vm.handlers import handler

SETMAXNREG = Effects("other", "control", operation="setmaxnreg")


@handler(SETMAXNREG, "wanted", "at_launch", "held")
def set_register_count(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Waits until the block has enough registers to spare. The warps of one scheduler share a part of the file.

    The slot `held` has a warp's count in its low 16 bits, if its other bits are the cluster's position plus one.
    Otherwise the warp still has the count that it got at the launch.
    """
    cluster = record(warp.cluster, s.CLUSTER)
    tag, spare = cluster.position + 1, i64(0)
    for index in range(warp.index % SCHEDULERS, cluster.warps_per_block, SCHEDULERS):
        other = s.warp_of(record(warp.block, s.BLOCK), index)
        held = at(other.registers + op.held, i64)[0]
        count = i64(op.wanted) if index == warp.index else held & 0xFFFF if held >> 16 == tag else i64(op.at_launch)
        spare += op.at_launch - (count if other.live else 0)
    if spare < 0:
        return s.RETRY
    at(registers + op.held, i64)[0] = (tag << 16) | op.wanted
    s.note_progress(warp)
    return s.OK
