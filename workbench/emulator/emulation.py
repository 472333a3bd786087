"""The options of a launch on the CPU. Importing this loads no native code."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from workbench.core.dtypes import NDArray
from workbench.core.targets import Target
from workbench.emulator.sanitizer.watch import Watch

REVERSED = 2**64 - 1  # the seed -1, which runs blocks and warps from the last to the first


class Emulation(NamedTuple):
    target: Target
    watch: Watch
    clusters: Sequence[int] | None = None  # the flat indices of the clusters to run, or None for all
    seed: int = 0
    budget: int | None = None


def reordered(items: NDArray, seed: int) -> NDArray:
    """Puts blocks or warps in the order that a seed stands for. The seed 0 keeps their order."""
    if seed == REVERSED:
        return items[::-1].copy()
    return np.random.default_rng(seed).permutation(items) if seed else items
