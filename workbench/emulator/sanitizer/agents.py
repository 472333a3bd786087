"""Numbers the agents of a launch, and allocates each warp's vector clock.

An agent is whatever makes accesses. `events/clocks.py` explains agents and clocks.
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

_TIME_BITS = range(10, 32)  # the widths that a stamp's time may have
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
        self.fit_in_stamps = spare_bits >= _TIME_BITS[0]
        self.most_blocks = ((1 << STAMP_BITS - TIME_SHIFT - _TIME_BITS[0]) - 1) // self.count * blocks
        self.pending_time = (1 << self.time_bits) - 1

    def columns(self, *, strict: bool) -> int:
        """The length of a clock's rows."""
        return self.count + WARP_SIZE * self.warps * strict

    def agent_and_time(self, stamp: int) -> tuple[int, int]:
        return divmod(stamp >> TIME_SHIFT, 1 << self.time_bits)

    def block_and_warp(self, agent: Any) -> tuple[Any, Any]:
        """Returns the coordinates of a warp's block, and its index in that block. `agent` may be an array."""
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
    """The monitor's state for the warps of some resident clusters.

    Each resident cluster takes a *cluster slot*, numbered from `first_slot`. Later clusters reuse the slot and its
    state.
    """

    def __init__(self, agents: Agents, monitor: int, columns: int, first_slot: int, clusters: int) -> None:
        count, blocks = clusters * agents.warps, agents.warps // agents.per_block
        self.records = records = np.zeros(count, m.WATCHED_WARP)
        number = np.arange(count)
        slot, index = np.divmod(number, agents.warps)
        rank, warp = np.divmod(index, agents.per_block)
        records["monitor"], records["slot"], records["index"], records["rank"] = monitor, first_slot + slot, index, rank
        records["group"] = agents.warps + rank * ceil_div(agents.per_block, _GROUP) + warp // _GROUP
        # Each warp has a `clock` and a buffer `copied`. Each cluster has the buffers `times` and `visits`.
        row = 8 * (agents.count + 1)
        sizes = {"clock": clock_bytes(columns, m.ROWS), "copied": row, "times": row, "visits": blocks * row}
        self._buffers = np.zeros(count * (sizes["clock"] + row) + clusters * (1 + blocks) * row, np.uint8)
        address = self._buffers.ctypes.data
        for (name, size), owners in zip(sizes.items(), (number, number, slot, slot), strict=True):
            records[name] = address + size * owners
            address += size * (count if owners is number else clusters)
        self.addresses = records.ctypes.data + m.WATCHED_WARP_BYTES * number
