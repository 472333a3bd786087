"""Asynchronous copies. Each happens at the wait that covers it, so a missing wait reads stale data."""

from dataclasses import dataclass

import numpy as np

from workbench.emulator.machine.memory import copy_pieces
from workbench.plan.dtypes import NDArray


@dataclass
class Copy:
    """One `cp.async` of many lanes. All arrays are flat; a target of 0 means that the lane has none in flight."""

    targets: NDArray
    sources: NDArray
    lengths: NDArray  # the bytes to read; zeros follow them
    width: int
    commits: NDArray  # since it was issued


class Copies:
    def __init__(self) -> None:
        self._pending: list[Copy] = []

    def issue(self, targets: NDArray, sources: NDArray, lengths: NDArray, width: int) -> None:
        self._pending.append(Copy(targets, sources, lengths, width, np.zeros(len(targets), np.int32)))

    def commit(self, lanes: NDArray) -> None:
        for copy in self._pending:
            copy.commits += lanes.ravel()

    def wait(self, lanes: NDArray, groups_left: int) -> None:
        for copy in self._pending:
            targets = copy.targets * (lanes.ravel() & (copy.commits > groups_left))
            copy_pieces(targets, copy.sources, copy.lengths, copy.width)
            copy.targets -= targets
        self._pending = [copy for copy in self._pending if copy.targets.any()]
