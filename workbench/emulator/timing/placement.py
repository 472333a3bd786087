"""Deals a launch's blocks out to the SMs as a GPU does, and finds the SM that has the most to do."""

import heapq
from typing import NamedTuple

import numpy as np

from workbench.core.dtypes import NDArray
from workbench.core.launch import Dim3

_DEALT_WAVES = 4  # Only the last waves decide how unevenly the SMs end.
_MOST_EARLIER = 4096


class Busiest(NamedTuple):
    """Work is counted in steps."""

    order: NDArray  # the recorded blocks that stand for its first blocks, or for all of them
    work: float
    idle: float  # the work that its slots could have done while it waits for its last block


def busiest_sm(grid: Dim3, indices: list[int], lengths: NDArray, sms: int, slots: int) -> Busiest:
    """The recorded blocks have these flat `indices` and `lengths`. Any other counts as the nearest of them."""
    waves = max(grid.size // (sms * slots) - _DEALT_WAVES, 0)
    dealt = _nearest(grid, np.arange(waves * sms * slots, grid.size), np.array(indices), lengths)
    free = [(0, slot) for slot in range(sms * slots)]
    owners, ends = np.empty(len(dealt), int), np.zeros(sms)
    for block, length in enumerate(lengths[dealt].tolist()):
        time, slot = free[0]
        heapq.heapreplace(free, (time + length, slot))
        owners[block], ends[slot % sms] = slot % sms, max(ends[slot % sms], time + length)
    works = np.bincount(owners, lengths[dealt], sms)
    sm = int((works + slots * ends).argmax())
    earlier = max(grid.size * lengths.mean() - works.sum(), 0) / sms * bool(waves)
    order, total = list[int](), 0
    for count in range(1, min(waves * slots, _MOST_EARLIER) + 1):
        order.append(int(np.abs(total + lengths - count * earlier / (waves * slots)).argmin()))
        total += lengths[order[-1]]
    return Busiest(np.array([*order, *dealt[owners == sm]]), earlier + works[sm], slots * ends[sm] - works[sm])


def _nearest(grid: Dim3, blocks: NDArray, recorded: NDArray, lengths: NDArray) -> NDArray:
    if lengths.min() == lengths.max():
        return blocks % len(recorded)
    axes = zip(grid.unravel(blocks), grid.unravel(recorded), grid, strict=True)
    distances = sum(np.subtract.outer(own / extent, other / extent, dtype="f4") ** 2 for own, other, extent in axes)
    return np.asarray(np.argmin(distances, axis=1))
