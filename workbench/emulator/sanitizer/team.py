"""The monitors of a launch, one for each host thread.

Each checks its own share of the blocks. That proves the launch free of races if the shares have no byte in common that
one of them writes. If they have, or if any thread meets a fault, the launch runs again on one thread, so that reports
do not depend on the number of cores.
"""

import itertools
from collections.abc import Callable

from workbench.core.dtypes import NDArray
from workbench.core.errors import KernelFault
from workbench.emulator.machine.addresses import host_bytes
from workbench.emulator.sanitizer.footprint import Footprint
from workbench.emulator.sanitizer.monitor import Monitor, RunAgain
from workbench.emulator.sanitizer.watch import Observations

_BYTES_PER_STEP = 16  # Saving more of the arguments than this for each step that is left would not pay.


class Entangled(Exception):
    """The threads' shares of the blocks have used the same memory."""


class Team:
    def __init__(self, new_monitor: Callable[[], Monitor], *, may_grow: bool) -> None:
        self._new_monitor, self._may_grow = new_monitor, may_grow
        self.leader = new_monitor()
        self.helpers: list[Monitor] = []
        self._originals: list[tuple[int, NDArray]] = []

    @property
    def _monitors(self) -> list[Monitor]:
        return [self.leader, *self.helpers]

    def grow(self, count: int, steps_left: int) -> bool:
        """Makes it `count` monitors, if that is possible and worth it."""
        areas = self.leader.areas
        if not self._may_grow or self.leader.held or areas.writable_bytes > _BYTES_PER_STEP * steps_left:
            return False
        # A monitor saves an area when it first writes there, but by then another thread may have.
        self._originals = areas.originals()
        self.helpers += (self._new_monitor() for _ in range(count - 1))
        return True

    def ended(self) -> None:
        for monitor in self._monitors:
            monitor.ended()
        for writer, other in itertools.permutations((monitor.areas for monitor in self._monitors), 2):
            if writer.wrote_unremembered_reads(other):
                raise RunAgain
            if writer.wrote_what_is_used_by(other):
                raise Entangled

    def restore(self) -> set[int]:
        """Undoes the launch's writes, and returns the numbers of the arrays that it had written."""
        written = {number for monitor in self._monitors for number in monitor.areas.restore()}
        for start, original in self._originals:
            host_bytes(start, len(original))[:] = original
        return written

    def clear_written(self) -> None:
        for monitor in self._monitors:
            monitor.areas.clear_written()

    def seen(self) -> Observations:
        if not self.helpers:
            return self.leader.seen()
        parts = [monitor.seen() for monitor in self._monitors]
        allowed: dict[tuple[object, ...], KernelFault] = {}
        for fault in (fault for part in parts for fault in part.allowed):
            allowed.setdefault((fault.kind, *sorted(fault.lines)), fault)
        return parts[0]._replace(
            allowed=tuple(allowed.values()),
            shadow_bytes=sum(part.shadow_bytes for part in parts),
            in_any_order=all(part.in_any_order for part in parts),
            footprint=Footprint(tuple(piece for part in parts for piece in part.footprint.pieces)),
        )

    def close(self) -> None:
        for monitor in self._monitors:
            monitor.areas.close()
