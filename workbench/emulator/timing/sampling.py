"""Chooses the blocks to record: a few if they all do the same work, and more if they differ."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from workbench.core.launch import Dim3
from workbench.emulator.timing.events import BlockRecord, Doubling

_FEWEST, _MOST = 4, 256
_EFFORT = 3_000_000  # No more blocks are recorded after this, which takes a few tenths of a second.
_OUTLIER = 2  # times the events of the longest other block
_PRECISION = 0.02  # the standard error of the blocks' mean work that is good enough
# Multiples of these fractions spread evenly over a cube, and fall into step with no period of a grid.
_STEPS = 0.6180339887, 0.7548776662, 0.5698402910


class Sample(NamedTuple):
    blocks: dict[int, BlockRecord]  # by index
    doublings: list[Doubling]  # from the first of those
    outlier: BlockRecord | None


def sample(grid: Dim3, record: Callable[[int], BlockRecord]) -> Sample:
    """Records clusters by their flat indices."""
    known: dict[int, BlockRecord] = {}

    def recorded(index: int) -> BlockRecord:
        return known.get(index) or known.setdefault(index, record(index))

    def can_afford(share: float) -> bool:
        return sum(block.effort for block in known.values()) < share * _EFFORT

    def is_precise() -> bool:
        lengths = np.array([len(block.events) for block in known.values()])
        return bool(lengths.std() <= _PRECISION * lengths.mean() * math.sqrt(len(blocks)))

    def spread(turn: int) -> int:
        x, y, z = (int((0.382 + turn * step) % 1 * extent) for step, extent in zip(_STEPS, grid, strict=True))
        return (z * grid.y + y) * grid.x + x

    blocks = {spread(0): recorded(spread(0))}
    doublings: list[Doubling] = []
    for factor, partner in _partners(grid, spread(0)):
        doublings.append(Doubling(factor, recorded(partner) if can_afford(0.5) or not doublings else None))
    for turn in range(1, _MOST):
        if not can_afford(1) or (turn >= _FEWEST and is_precise()):
            break
        blocks[spread(turn)] = recorded(spread(turn))
    if len(known) == grid.size:
        return Sample(known, doublings, None)
    edges = [recorded(index) for index in (0, grid.size - 1) if can_afford(1)]
    longest = max([*blocks.values(), *edges], key=lambda block: len(block.events))
    is_outlier = len(longest.events) > _OUTLIER * max(len(block.events) for block in blocks.values())
    return Sample(blocks, doublings, longest if is_outlier else None)


def _partners(grid: Dim3, first: int) -> Iterator[tuple[float, int]]:
    """For each bit of each coordinate: the factor by which it multiplies the grid, and the block that differs in it."""
    for at, extent, stride in zip(grid.unravel(first), grid, (1, grid.x, grid.x * grid.y), strict=True):
        for bit in range((extent - 1).bit_length()):
            other = flipped if (flipped := at ^ 1 << bit) < extent else (at - (1 << bit)) % extent
            yield min(extent / 2**bit, 2), first + (other - at) * stride
