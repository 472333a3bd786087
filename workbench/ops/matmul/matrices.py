"""A product as its kernels see it: four batches of matrices, which may be transposed, folded, split or packed."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np

from workbench.core.axes import Axis, axes_argument, axes_of, positions, reciprocal
from workbench.core.dtypes import U64, DType, struct_of
from workbench.core.launch import NULL, Dim3, Operand, Schedule
from workbench.core.layouts import VECTOR_BYTES, Layout, Shape, ceil_div, index_type, round_up
from workbench.core.stages import Major
from workbench.ops.copies import packed
from workbench.ops.matmul.blueprint import Blueprint
from workbench.ops.matmul.problem import Problem

PART_MULTIPLE = 64  # of K; a whole number of the boxes that TMA loads


@functools.lru_cache(256)
def by_lines(layout: Layout, major: Major) -> Layout:
    """With the axis last that `major` calls contiguous. Its own inverse."""
    if major == "row_major":
        return layout
    (*batch, rows, columns), (*steps, down, across) = layout.shape, layout.strides
    return replace(layout, shape=(*batch, columns, rows), strides=(*steps, across, down))


def widest_vector(lines: Layout, most: int = VECTOR_BYTES) -> int:
    """In elements, and a divisor of `most`: every line is made of such vectors, whole and aligned."""
    return math.gcd(most, lines.line_alignment, lines.shape[-1]) if lines.has_adjacent_last_axis else 1


def has_whole_vectors(lines: Layout, vector: int) -> bool:
    return math.gcd(lines.line_alignment, lines.shape[-1]) % vector == 0


def _seen_by_lines(operand: Operand, major: Major) -> Operand:
    return operand.seen_as(by_lines(operand.layout, major))


def share_of(k: int, split_k: int) -> int:
    """The depth of each part of K but the last."""
    return min(round_up(ceil_div(k, split_k), PART_MULTIPLE), k)


class Arrangement(Protocol):
    """The fields of a blueprint that say how its kernel sees the problem."""

    @property
    def folded(self) -> bool: ...

    @property
    def transposed(self) -> bool: ...

    @property
    def split_k(self) -> int: ...


@dataclass(frozen=True)
class Matrices:
    """`out = lhs @ rhs + bias`, each with the shape (*batch, rows, columns)."""

    lhs: Operand
    rhs: Operand
    bias: Operand | None
    out: Operand
    split_k: int = 1
    part_stride: int = 0  # of out

    @staticmethod
    def of(problem: Problem, result: Operand | None = None) -> "Matrices":
        """The inputs have a call's slots. Without `result`, for a new output."""
        result = result or Operand(2 + bool(problem.bias), problem.result)
        bias = Operand(2, problem.as_matrices(problem.bias)) if problem.bias else None
        out = result.seen_as(problem.as_matrices(result.layout))
        return Matrices(Operand(0, problem.lhs), Operand(1, problem.rhs), bias, out)

    @property
    def batch(self) -> Shape:
        return self.out.layout.shape[:-2]

    @functools.cached_property
    def batches(self) -> int:
        return math.prod(self.batch)

    @functools.cached_property
    def m(self) -> int:
        return self.out.layout.shape[-2]

    @functools.cached_property
    def n(self) -> int:
        return self.out.layout.shape[-1]

    @functools.cached_property
    def k(self) -> int:
        return self.lhs.layout.shape[-1]

    @functools.cached_property
    def share(self) -> int:
        return share_of(self.k, self.split_k)

    @functools.cached_property
    def parts(self) -> int:
        return ceil_div(self.k, self.share) if self.k else 1

    @functools.cached_property
    def layouts(self) -> tuple[Layout, Layout, Layout, Layout]:
        """Without a bias, out stands in for it."""
        return self.lhs.layout, self.rhs.layout, (self.bias or self.out).layout, self.out.layout

    @functools.cached_property
    def misaligned(self) -> Self:
        """With lhs and rhs at the worst addresses."""
        lhs, rhs = (x.seen_as(replace(x.layout, alignment=x.layout.dtype.itemsize)) for x in (self.lhs, self.rhs))
        return replace(self, lhs=lhs, rhs=rhs)

    @property
    def pointers(self) -> tuple[Operand | np.generic, ...]:
        return self.lhs, self.rhs, self.bias or NULL, self.out

    def arranged(self, how: Arrangement) -> Self:
        matrices = self.folded() if how.folded else self
        return replace(matrices.transposed() if how.transposed else matrices, split_k=how.split_k)

    def transposed(self) -> Self:
        turned = functools.partial(_seen_by_lines, major="col_major")
        bias = self.bias and turned(self.bias)
        return replace(self, lhs=turned(self.rhs), rhs=turned(self.lhs), bias=bias, out=turned(self.out))

    def folded(self) -> Self:
        """Batch axes that one operand is broadcast along join the other's lines, where the strides allow."""
        return self._with_more_rows().transposed()._with_more_rows().transposed() if self.batches > 1 else self

    def _with_more_rows(self) -> Self:
        for axis, extent in reversed(list(enumerate(self.batch))):
            lhs, rhs, bias, out = self.layouts
            continues_rows = self.m == 1 or all(x.strides[axis] == self.m * x.strides[-2] for x in (lhs, bias, out))
            if extent > 1 and rhs.strides[axis] == 0 and continues_rows:
                return replace(
                    self,
                    lhs=_joined(self.lhs, axis, extent),
                    rhs=_joined(self.rhs, axis, 1),
                    bias=self.bias and _joined(self.bias, axis, extent),
                    out=_joined(self.out, axis, extent),
                )._with_more_rows()
        return self

    def packed(self, schedule: Schedule, blueprint: Blueprint, multiples: Sequence[int]) -> Self:
        """With copies of lhs and rhs in the blueprint's layouts; `copies.packed` says what the multiples mean."""
        majors = blueprint.lhs_layout, blueprint.rhs_layout
        lines = [*map(_seen_by_lines, (self.lhs, self.rhs), majors)]
        lhs, rhs = map(_seen_by_lines, packed(schedule, lines, multiples), majors)
        return replace(self, lhs=lhs, rhs=rhs)

    def lines(self, blueprint: Blueprint) -> tuple[Layout, Layout]:
        """Of lhs and rhs, as the blueprint would read them."""
        return by_lines(self.lhs.layout, blueprint.lhs_layout), by_lines(self.rhs.layout, blueprint.rhs_layout)

    def block_counts(self, rows: int, columns: int, matrices: int = 1) -> Dim3:
        """How many blocks of this size cover the output: down, across, and through each matrix's parts of K."""
        return Dim3(ceil_div(self.m, rows), ceil_div(self.n, columns), ceil_div(self.batches * self.parts, matrices))

    def index_type(self, furthest: int) -> DType:
        """`furthest` is the most that the kernel counts to."""
        return index_type(*self.layouts, count=max(furthest, self.parts * self.part_stride))

    def batch_axes(self, layouts: Sequence[Layout] | None = None) -> list[Axis]:
        return axes_of(layouts or self.layouts, range(len(self.batch)))

    def argument(self, counts: Dim3, index: DType, layouts: Sequence[Layout] | None = None) -> np.void:
        """The struct `Problem` of gpu/kernels/matmul/problem.cuh. `layouts` may give other strides."""
        layouts = lhs, rhs, _, _ = layouts or self.layouts
        share = self.share
        parts = Axis(self.parts, (share * lhs.strides[-1], share * rhs.strides[-2], 0, self.part_stride, share))
        axes = [Axis(axis.extent, (*axis.strides, 0)) for axis in self.batch_axes(layouts)]
        batches = axes_argument([*axes, parts], index)
        sizes = {"m": self.m, "n": self.n, "k": self.k, "batch_count": self.batches * self.parts}
        sizes |= {"share": share, "parts": self.parts}
        fields = [("batches", batches.dtype), ("reciprocals", U64, (3,)), ("strides", index, (4, 2))]
        fields += [("cubes", index, (3,)), *((name, index) for name in sizes)]
        reciprocals = [*map(reciprocal, (counts.x, counts.y, counts.x * counts.y))]
        strides = [layout.strides[-2:] for layout in layouts]
        return struct_of(fields, batches, reciprocals, strides, counts, *sizes.values())

    def tiles(self, rows: int, columns: int, index: DType) -> np.void:
        """The struct `Tiles` of the same file. The parts of K run fastest, then the columns."""
        lhs, rhs, bias, out = (layout.strides[-2:] for layout in self.layouts)
        axes = [
            *(Axis(axis.extent, (*axis.strides, 0, 0, 0)) for axis in self.batch_axes()),
            Axis(self.m, (lhs[0], 0, bias[0], out[0], 1, 0, 0)).in_steps_of(rows),
            Axis(self.n, (0, rhs[1], bias[1], out[1], 0, 1, 0)).in_steps_of(columns),
            Axis(self.parts, (self.share * lhs[1], self.share * rhs[0], 0, self.part_stride, 0, 0, self.share)),
        ]
        sizes = {"m": self.m, "n": self.n, "k": self.k, "share": self.share, "count": positions(axes)}
        lowered = axes_argument(axes, index)
        fields = [("axes", lowered.dtype), ("strides", index, (4, 2)), *((name, index) for name in sizes)]
        return struct_of(fields, lowered, [lhs, rhs, bias, out], *sizes.values())


def _joined(operand: Operand, axis: int, factor: int) -> Operand:
    """Without a batch axis, and with `factor` times the rows."""
    shape, strides = list(operand.layout.shape), list(operand.layout.strides)
    if shape[-2] == 1:
        strides[-2] = strides[axis]
    shape[axis], shape[-2] = 1, shape[-2] * factor
    return operand.seen_as(replace(operand.layout, shape=tuple(shape), strides=tuple(strides)))


def rank_of(argument: np.void) -> int:
    return len(argument[0]["axis"])
