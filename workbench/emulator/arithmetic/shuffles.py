"""Warp shuffles: which lane each lane of a `shfl.sync` reads from."""

import functools
from typing import Any, Literal

import numpy as np

from workbench.core.dtypes import I32
from workbench.core.targets import WARP_SIZE
from workbench.emulator.arithmetic.meaning import Meaning
from workbench.emulator.native import inline

ShuffleMode = Literal["idx", "up", "down", "bfly"]


def shuffle_control(mode: ShuffleMode, width: int) -> int:
    """The operand c that CUDA's intrinsics pass for a `width`."""
    return (WARP_SIZE - width) << 8 | (0 if mode == "up" else WARP_SIZE - 1)


@functools.cache
def shuffle_source(mode: ShuffleMode) -> Meaning:
    """Maps (lane, b, c), with the operands of `shfl.sync`, to the source lane, or -1 if the lane keeps its value."""
    up, down, butterfly = mode == "up", mode == "down", mode == "bfly"

    def source(lane: Any, b: Any, c: Any) -> Any:
        b &= 31
        segment = c >> 8 & 31
        limit = lane & segment | c & 31 & ~segment
        j = lane - b if up else lane + b if down else lane ^ b if butterfly else lane & segment | b & ~segment
        return np.int32(j if (j >= limit if up else j <= limit) else -1)

    return Meaning(f"shfl.{mode}", inline(source), I32, (I32, I32, I32))
