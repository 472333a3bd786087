"""Loops over several operands at once, in the form that kernels take: one flat index gives every operand's offset."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from workbench.core.dtypes import U64, DType, struct_of
from workbench.core.layouts import Layout, ceil_div


class Axis(NamedTuple):
    extent: int
    strides: tuple[int, ...]  # one for each operand

    def in_steps_of(self, step: int) -> "Axis":
        """The axis that visits every `step`-th position of this one."""
        return Axis(ceil_div(self.extent, step), tuple(stride * step for stride in self.strides))


def axes_of(layouts: Sequence[Layout], order: Iterable[int]) -> list[Axis]:
    """Merges the axes of equally shaped layouts into as few loops as possible, but at least one.

    `order` lists the axes from slowest to fastest, and so does the result.
    """
    merged: list[Axis] = []
    for index in order:
        axis = Axis(layouts[0].shape[index], tuple(layout.strides[index] for layout in layouts))
        if merged and merged[-1].strides == tuple(stride * axis.extent for stride in axis.strides):
            merged[-1] = Axis(merged[-1].extent * axis.extent, axis.strides)
        elif axis.extent != 1:
            merged.append(axis)
    return merged or [Axis(1, (0,) * len(layouts))]


def positions(axes: Sequence[Axis]) -> int:
    """How many iterations the loops make in all."""
    return math.prod(axis.extent for axis in axes)


def reciprocal(extent: int) -> int:
    """The multiplier with which `quotient` in gpu/kernels/axes.cuh divides by `extent`."""
    return (2**64 // extent + 1) % 2**64


def axes_argument(axes: Sequence[Axis], index: DType) -> np.void:
    """The struct `Axes` of gpu/kernels/axes.cuh. Its rank is `len(argument["axis"])`."""
    kept = [axis for axis in axes if axis.extent != 1] or [Axis(1, (0,) * len(axes[0].strides))]
    rows = [(reciprocal(axis.extent), axis.extent, axis.strides) for axis in kept]
    return struct_of(_axes_type(len(kept), len(kept[0].strides), index), rows)


@functools.cache
def _axes_type(rank: int, operands: int, index: DType) -> DType:
    axis = np.dtype([("reciprocal", U64), ("extent", index), ("strides", index, (operands,))], align=True)
    return np.dtype([("axis", axis, (rank,))], align=True)
