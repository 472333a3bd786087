"""Numbers the agents of a launch, which are what makes accesses, and allocates each warp's clocks.

`events/clocks.py` explains agents and clocks.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.core.dtypes import NDArray
from workbench.core.launch import Geometry
from workbench.core.layouts import ceil_div
from workbench.core.targets import WARP_SIZE
from workbench.emulator.sanitizer.events import state as m
from workbench.emulator.sanitizer.events.clocks import STAMP_BITS, TIME_SHIFT, clock_bytes

_TIME_BITS = range(10, 32)
_GROUP = 4  # warps in a warpgroup


class Agents:
    """Numbers the agents of a launch, cluster by cluster.

    A cluster has `count` agents. The first `warps` are its warps, and the first `readers` include its warpgroups too.
    The rest stand for the copies that signal its mbarriers.
    """

    def __init__(self, geometry: Geometry, total: int, clusters: Sequence[int] | NDArray | None) -> None:
        """The launch runs `total` clusters. `clusters` has their flat indices, or is None if all run in order."""
        self.geometry, self._clusters = geometry, clusters
        self.per_block, blocks = ceil_div(geometry.block.size, WARP_SIZE), geometry.cluster_shape.size
        self.warps = blocks * self.per_block
        self.readers = self.warps + blocks * ceil_div(self.per_block, _GROUP)
        self.count = self.readers + blocks * m.SIGNALS_PER_BLOCK
        spare_bits = STAMP_BITS - TIME_SHIFT - (total * self.count).bit_length()  # after the agents' numbers
        self.time_bits = min(max(spare_bits, _TIME_BITS[0]), _TIME_BITS[-1])

    def block_and_warp(self, agent: Any) -> tuple[Any, Any]:
        """For a warp's agent number, or an array of them, returns its block's coordinates and its index there."""
        position, index = divmod(agent, self.count)
        rank, warp = divmod(index, self.per_block)
        geometry = self.geometry
        cluster = geometry.clusters.unravel(position if self._clusters is None else np.take(self._clusters, position))
        places = zip(cluster, geometry.cluster_shape, geometry.cluster_shape.unravel(rank), strict=True)
        return tuple(first * size + within for first, size, within in places), warp

    def thread(self, agent: int, lane: int) -> tuple[Any, Any]:
        """Returns the coordinates of a lane's block, and of its thread in that block."""
        block, warp = self.block_and_warp(agent)
        return tuple(map(int, block)), self.geometry.block.unravel(warp * WARP_SIZE + lane)


class WatchedWarps:
    """The monitor's state for the warps of some resident clusters."""

    def __init__(self, agents: Agents, monitor: int, first_slot: int, clusters: int) -> None:
        count, size = clusters * agents.warps, clock_bytes(agents.count)
        self.records = np.zeros(count, m.WATCHED_WARP)
        self._clocks = np.zeros((2 * count + clusters) * size, np.uint8)
        number, clocks = np.arange(count), self._clocks.ctypes.data
        slot, index = np.divmod(number, agents.warps)
        rank, warp = np.divmod(index, agents.per_block)
        records = self.records
        records["monitor"], records["slot"], records["index"] = monitor, first_slot + slot, index
        records["group"] = agents.warps + rank * ceil_div(agents.per_block, _GROUP) + warp // _GROUP
        records["clock"], records["copied"] = clocks + size * number, clocks + size * (count + number)
        records["times"] = clocks + size * (2 * count + slot)
        self.addresses = records.ctypes.data + m.WATCHED_WARP_BYTES * number
