"""`cp.async` for spec kernels. A copy happens at the wait that covers it, so a missing wait reads stale data."""

from dataclasses import dataclass

import numpy as np

from workbench.core.dtypes import NDArray
from workbench.emulator.lanes.watcher import Watcher
from workbench.emulator.machine.memory import copy_pieces
from workbench.emulator.sanitizer.events import state as m
from workbench.emulator.sanitizer.events.batches import copy_all


@dataclass
class _Copy:
    """One `cp.async` of many lanes. All arrays are flat; a target of 0 means that the lane has none in flight."""

    targets: NDArray
    sources: NDArray
    lengths: NDArray  # the bytes to read; zeros follow them
    width: int
    commits: NDArray  # the groups that each lane has committed since the copy was issued
    site: int


class Copies:
    def __init__(self, watcher: Watcher | None) -> None:
        self._watcher = watcher
        self._pending: list[_Copy] = []

    def issue(self, targets: NDArray, sources: NDArray, lengths: NDArray, width: int, stray: str) -> None:
        site = self._watcher.site() if self._watcher else 0
        copy = _Copy(targets, sources, lengths, width, np.zeros(len(targets), np.int32), site)
        self._pending.append(copy)
        self._watch(copy, targets, m.PENDING, stray)

    def commit(self, lanes: NDArray) -> None:
        for copy in self._pending:
            copy.commits += lanes.ravel()

    def wait(self, lanes: NDArray, groups_left: int) -> None:
        for copy in self._pending:
            if (targets := copy.targets * (lanes.ravel() & (copy.commits > groups_left))).any():
                self._watch(copy, targets, m.COMPLETES)
                copy_pieces(targets, copy.sources, copy.lengths, copy.width)
                copy.targets -= targets
        self._pending = [copy for copy in self._pending if copy.targets.any()]

    def _watch(self, copy: _Copy, targets: NDArray, how: int, stray: str = "") -> None:
        if watcher := self._watcher:
            copy_all(watcher.warps, targets, copy.sources * (targets != 0), copy.lengths, copy.width, how, copy.site)
            watcher.review(stray)
