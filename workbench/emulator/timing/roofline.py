"""A plain roofline over a launch's counts, which knows nothing of latency, occupancy or the size of the caches."""

from typing import NamedTuple

import numpy as np

from workbench.core.targets import SCHEDULERS, SECTOR_BYTES, WARP_SIZE
from workbench.emulator.timing import events as e
from workbench.emulator.timing.card import Card

_PIPES = "f32", "f64", "tensor cores"


class Roofline(NamedTuple):
    """A launch's place under a card's roofs."""

    microseconds: float  # the launch, and the longest of the times for the arithmetic, the wavefronts and the bytes
    operations: float  # on its pipe
    bytes: float  # the sectors that are asked for, up to each array's size
    pipe: str  # the one that its operations keep busiest: "f32", "f64" or "tensor cores"
    peak: float  # TFLOP/s, of that pipe
    bandwidth: float  # TB/s


def roofline_of(record: e.Record, blocks: int, card: Card) -> Roofline:
    scale, (firsts, lasts) = blocks / len(record.blocks), record.arrays.T
    lines = np.concatenate([block.lines for block in record.blocks])
    arrays = np.searchsorted(firsts, lines >> e.SECTORS_PER_LINE, "right") - 1
    sectors = scale * np.bincount(arrays, np.bitwise_count(lines & 15), len(firsts))
    size = np.minimum(sectors, (lasts - firsts + 1) * e.SECTORS_PER_LINE).sum() * SECTOR_BYTES
    wavefronts = scale * sum(x.events["amount"][x.events["kind"] == e.SHARED].sum() for x in record.blocks)
    operations = scale * record.executions @ np.array([run.operations for run in record.runs], float)
    cycles_per_microsecond, bandwidth = 1000 * card.clock * card.multiprocessors, 1000 * card.dram_read_bandwidth
    rates = np.array([2 * WARP_SIZE * SCHEDULERS, 2 * card.fp64_rate, card.wgmma_rate]) * cycles_per_microsecond
    pipe = int((operations / rates).argmax())
    longest = max(operations[pipe] / rates[pipe], wavefronts / cycles_per_microsecond, size / bandwidth)
    time, peak = float(card.launch + longest), float(rates[pipe] / 1e6)
    return Roofline(time, float(operations[pipe]), float(size), _PIPES[pipe], peak, bandwidth / 1e6)
