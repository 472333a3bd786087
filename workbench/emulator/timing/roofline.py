"""A plain roofline over a launch's counts, which knows nothing of latency, occupancy or the size of the caches."""

from typing import NamedTuple

import numpy as np

from workbench.core.targets import SCHEDULERS, SECTOR_BYTES, WARP_SIZE
from workbench.emulator.timing import events as e
from workbench.emulator.timing.card import Card


class Roofline(NamedTuple):
    """A launch's place under a card's roofs."""

    microseconds: float  # the launch, and the longest of the times for the arithmetic, the wavefronts and the bytes
    operations: float  # floating-point operations, and those of the tensor cores
    bytes: float  # the sectors that are asked for, up to each array's size
    peak: float  # TFLOP/s, for this mix of operations
    bandwidth: float  # TB/s


def roofline_of(record: e.Record, blocks: int, card: Card) -> Roofline:
    scale, (firsts, lasts) = blocks / len(record.blocks), record.arrays.T
    lines = np.concatenate([block.lines for block in record.blocks])
    arrays = np.searchsorted(firsts, lines >> e.SECTORS_PER_LINE, "right") - 1
    sectors = scale * np.bincount(arrays, np.bitwise_count(lines & 15), len(firsts))
    size = np.minimum(sectors, (lasts - firsts + 1) * e.SECTORS_PER_LINE).sum() * SECTOR_BYTES
    wavefronts = scale * sum(x.events["amount"][x.events["kind"] == e.SHARED].sum() for x in record.blocks)
    f32, f64, tensor = scale * record.executions @ np.array([run.operations for run in record.runs], float)
    rates = 2 * WARP_SIZE * SCHEDULERS, 2 * card.fp64_rate, card.wgmma_rate
    cycles_per_microsecond = 1000 * card.clock * card.multiprocessors
    arithmetic = max(f32 / rates[0], f64 / rates[1], tensor / rates[2]) / cycles_per_microsecond
    longest = max(arithmetic, wavefronts / cycles_per_microsecond, size / card.dram_read_bandwidth / 1000)
    operations = f32 + f64 + tensor
    peak = operations / arithmetic if operations else rates[0] * cycles_per_microsecond
    return Roofline(*map(float, (card.launch + longest, operations, size, peak / 1e6, card.dram_read_bandwidth / 1000)))
