"""Plans how an elementwise kernel's threads share out the elements, and how wide their accesses are."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.core.axes import Axis, axes_argument, axes_of, positions
from workbench.core.configs.elementwise import Access
from workbench.core.dtypes import DType, struct_of
from workbench.core.launch import Dim3, Geometry
from workbench.core.layouts import VECTOR_BYTES, Layout, ceil_div, index_type, power_of_two_below
from workbench.core.targets import WARP_SIZE

MAX_WARPS = 8
STRIP_BYTES = 128  # the width of the strips in which a transposing walk goes down the output


@dataclass(frozen=True)
class Walk:
    """The order in which threads visit several operands of one shape, the last of which is the output.

    Each thread takes `unroll` vectors of `vector` elements. They are one block's worth of vectors apart.
    """

    layouts: Sequence[Layout]
    axes: Sequence[Axis]  # loops over vectors; an extra last stride gives the vector's position along `line`
    line: Axis  # the axis along which a vector's elements lie
    vector: int
    unroll: int

    @staticmethod
    def in_row_major_order(layouts: Sequence[Layout], vector: int) -> "Walk":
        """Thread i takes vector i of the output, counted in row-major order."""
        *outer, line = axes_of(layouts, range(len(layouts[-1].shape)))
        return Walk(layouts, [*_off_line(outer), _on_line(line).in_steps_of(vector)], line, vector, unroll=1)

    @staticmethod
    def for_speed(layouts: Sequence[Layout]) -> "Walk":
        """Follows the output's order in memory, and gives each thread 16 bytes of it."""
        out = layouts[-1]
        *outer, line = axes_of(layouts, out.axis_order)
        per_thread = VECTOR_BYTES // out.dtype.itemsize
        vector = _widest_access(layouts, outer, -1, per_thread) if line.strides[-1] == 1 else 1
        along = _on_line(line).in_steps_of(vector)
        strip = STRIP_BYTES // (vector * out.dtype.itemsize)
        across = _transposed_axis(outer, line)
        if across is None and 4 * vector <= per_thread and _repeats_down(outer, line, per_thread):
            # Vectors along a line would be short, so a thread goes down a column, and reads the repeated operand once.
            down = outer.pop()
            axes = [*_off_line(outer), _on_line(down).in_steps_of(per_thread), *_off_line([line])]
            return Walk(layouts, axes, down, per_thread, unroll=1)
        if across is None or along.extent <= strip:
            axes = [*_off_line(outer), along]
        else:
            # A block then covers a square patch, and uses whole sectors of both the transposed input and the output.
            outer.remove(across)
            axes = [*_off_line(outer), along.in_steps_of(strip), *_off_line([across]), along._replace(extent=strip)]
        return Walk(layouts, axes, line, vector, unroll=per_thread // vector)

    def access(self, operand: int) -> Access:
        step = self.line.strides[operand]
        if step == 0 and operand != len(self.layouts) - 1:
            return Access.BROADCAST
        if self._is_aligned(operand):
            return Access.VECTOR
        size = self.layouts[operand].dtype.itemsize
        # A shifted load also reads neighbouring elements. If the output is aligned, it is not this operand, so no other
        # thread writes them.
        shifts = (
            step == 1 and size < 4 and self.vector * size == VECTOR_BYTES and self._is_aligned(len(self.layouts) - 1)
        )
        return Access.SHIFTED if shifts else Access.STRIDED

    def _is_aligned(self, operand: int) -> bool:
        wanted = min(self.vector, VECTOR_BYTES // self.layouts[operand].dtype.itemsize)
        return self.line.strides[operand] == 1 and _widest_access(self.layouts, self.axes, operand, wanted) == wanted

    @property
    def threads(self) -> int:
        return ceil_div(positions(self.axes), self.unroll)

    def lowered(self) -> tuple[np.void, dict[str, Any]]:
        """The struct `Walk` of gpu/kernels/walk.cuh, and the constants that go with it."""
        reach = self.vector + sum((axis.extent - 1) * axis.strides[-1] for axis in self.axes)
        index: DType = index_type(*self.layouts, count=max(positions(self.axes), reach))
        axes = axes_argument(self.axes, index)
        fields = [("axes", axes.dtype), ("steps", index, (len(self.layouts),)), ("vectors", index), ("length", index)]
        return struct_of(fields, axes, self.line.strides, positions(self.axes), self.line.extent), {
            "Index": index,
            "RANK": len(axes["axis"]),
            "VECTOR": self.vector,
            "UNROLL": self.unroll,
            "RAGGED": reach != self.line.extent,
        }


def geometry_of(*walks: Walk) -> Geometry:
    """The grid for one launch that runs these walks, each in blocks of its own."""
    block = Dim3(WARP_SIZE, power_of_two_below(min(MAX_WARPS, max(walk.threads for walk in walks) // WARP_SIZE)))
    return Geometry(Dim3(sum(ceil_div(walk.threads, block.size) for walk in walks)), block)


def _on_line(axis: Axis) -> Axis:
    return Axis(axis.extent, (*axis.strides, 1))


def _off_line(axes: Sequence[Axis]) -> list[Axis]:
    return [Axis(axis.extent, (*axis.strides, 0)) for axis in axes]


def _widest_access(layouts: Sequence[Layout], outer: Sequence[Axis], operand: int, limit: int) -> int:
    """How many adjacent elements of an operand are aligned at every position of `outer`."""
    layout = layouts[operand]
    return math.gcd(limit, layout.alignment // layout.dtype.itemsize, *(axis.strides[operand] for axis in outer))


def _transposed_axis(outer: Sequence[Axis], line: Axis) -> Axis | None:
    """An axis along which some input lies closer together than along `line`."""
    for operand, step in enumerate(line.strides):
        closer = [axis for axis in outer if 0 < abs(axis.strides[operand]) < abs(step)]
        if closer:
            return min(closer, key=lambda axis: abs(axis.strides[operand]))
    return None


def _repeats_down(outer: Sequence[Axis], line: Axis, rows: int) -> bool:
    """Whether an operand is the same in so many lines or more, which are long enough for a warp."""
    if not outer or outer[-1].extent < rows or line.extent < WARP_SIZE:
        return False
    return any(along and not down for along, down in zip(line.strides, outer[-1].strides, strict=True))
