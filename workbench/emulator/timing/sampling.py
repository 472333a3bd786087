"""Chooses the blocks to record: a few if they all do the same work, and more if they differ."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from workbench.core.launch import Dim3
from workbench.emulator.timing.events import BlockRecord, Doubling

_FEWEST, _MOST = 4, 256
_EFFORT = 2_500_000  # No more blocks are recorded after this many events and cache lines.
_PRECISION = 0.02  # the standard error of the blocks' mean work that is good enough
# Multiples of these fractions spread evenly over a cube, and fall into step with no period of a grid.
_STEPS = 0.6180339887, 0.7548776662, 0.5698402910


def sample(grid: Dim3, record: Callable[[int], BlockRecord]) -> tuple[dict[int, BlockRecord], list[Doubling]]:
    """Records clusters by their flat indices. Returns a sample of the grid, and the doublings from its first member."""
    known: dict[int, BlockRecord] = {}

    def recorded(index: int) -> BlockRecord:
        return known.get(index) or known.setdefault(index, record(index))

    def can_afford(share: float) -> bool:
        return sum(len(block.events) + len(block.lines) for block in known.values()) < share * _EFFORT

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
    return known if len(known) == grid.size else blocks, doublings


def _partners(grid: Dim3, first: int) -> Iterator[tuple[float, int]]:
    """For each bit of each coordinate: the factor by which it multiplies the grid, and the block that differs in it."""
    for at, extent, stride in zip(grid.unravel(first), grid, (1, grid.x, grid.x * grid.y), strict=True):
        for bit in range((extent - 1).bit_length()):
            other = flipped if (flipped := at ^ 1 << bit) < extent else (at - (1 << bit)) % extent
            yield min(extent / 2**bit, 2), first + (other - at) * stride
