"""A product as its kernel sees it: batches of matrices that may have been transposed, folded, split or packed.

A line is a row of a row-major matrix, or a column of a column-major one. To pack an operand is to copy it to scratch
memory, in a layout that the kernel can read.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from workbench.core.axes import Axis, axes_argument, axes_of, positions, reciprocal
from workbench.core.configs.matmul import MatmulConfig
from workbench.core.configs.scaled import LONGEST_STRETCH
from workbench.core.dtypes import U64, DType, struct_of
from workbench.core.launch import NULL, Dim3, Operand, Schedule
from workbench.core.layouts import VECTOR_BYTES, Layout, Shape, ceil_div, index_type, round_up
from workbench.core.precision import Precision
from workbench.core.stages import Major
from workbench.ops.copies import packed
from workbench.ops.matmul.blocks import block_of
from workbench.ops.matmul.blueprint import Blueprint
from workbench.ops.matmul.problem import SCALED_SCHEDULES, Problem

PART_MULTIPLE = 64  # each part of a split K is a multiple of this, and so a whole number of TMA boxes
# The row and column axis of each operand, in the order that kernels take them: the factors, then the epilogue.
OPERAND_AXES = ("mk", "kn", "mn", "mn")


@functools.lru_cache(256)
def by_lines(layout: Layout, major: Major) -> Layout:
    """Views a matrix with its lines as rows. Applying it twice gives the original."""
    return layout if major == "row_major" else layout.transposed()


def widest_vector(lines: Layout, most: int = VECTOR_BYTES) -> int:
    """The most elements per access that cut every line into whole, aligned vectors. It divides `most`."""
    return math.gcd(most, lines.line_alignment, lines.shape[-1]) if lines.has_adjacent_last_axis else 1


def has_whole_vectors(lines: Layout, vector: int) -> bool:
    """Whether every line starts at a multiple of `vector` elements, and is a multiple of that long."""
    return math.gcd(lines.line_alignment, lines.shape[-1]) % vector == 0


def natural_layout(operand: Layout, along_k: Major) -> Major:
    """The layout, row-major or column-major, in which to read an operand.

    It is `along_k`, whose lines run along k, unless only the other layout needs no packing, or lets a packed copy stay
    broadcast.
    """
    other: Major = "row_major" if along_k == "col_major" else "col_major"
    lines = by_lines(operand, along_k)
    across, along = lines.strides[-2:]
    return other if not lines.has_adjacent_last_axis and (across == 1 or along == 0 != across) else along_k


def _seen_by_lines(operand: Operand, major: Major) -> Operand:
    return operand.seen_as(by_lines(operand.layout, major))


def share_of(k: int, split_k: int, multiple: int = PART_MULTIPLE) -> int:
    """The depth of each part of a split K. The last part may be shorter."""
    return min(round_up(ceil_div(k, split_k), multiple), k)


class Epilogue(NamedTuple):
    """The operands with the result's shape: what is added to the product, and where the sum is stored."""

    bias: Operand | None
    out: Operand


@dataclass(frozen=True)
class Matrices:
    """The operands of `out = lhs @ rhs + bias`, each with the shape (*batch, rows, columns)."""

    factors: tuple[Operand, ...]  # what the loop over k reads. Reversed, they are the factors of the transpose
    epilogue: Epilogue
    split_k: int = 1
    part_stride: int = 0  # elements of the output between the sums of one part of K and the next
    part_multiple: int = PART_MULTIPLE
    scales: tuple[Operand | None, ...] = (None, None)  # of each factor, with a `Blocked` layout of its shape

    @staticmethod
    def of(problem: Problem, result: Operand | None = None) -> "Matrices":
        """The matrices of a problem. Without `result`, the output is a new dense array.

        An operand's slot is its position among the call's arguments: lhs, rhs, the bias if there is one, any scales,
        and the output.
        """
        slots = itertools.count(2)
        bias = Operand(next(slots), problem.as_matrices(problem.bias)) if problem.bias else None
        scales = tuple(
            Operand(next(slots), own.broadcast_to(factor.shape)) if own else None
            for own, factor in zip(problem.scales, problem.factors, strict=True)
        )
        result = result or Operand(next(slots), problem.result)
        out = result.seen_as(problem.as_matrices(result.layout))
        return Matrices(
            tuple(itertools.starmap(Operand, enumerate(problem.factors))), Epilogue(bias, out), scales=scales
        )

    @property
    def lhs(self) -> Operand:
        return self.factors[0]

    @property
    def rhs(self) -> Operand:
        return self.factors[-1]

    @property
    def out(self) -> Operand:
        return self.epilogue.out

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
        """The depth of one part of K, which is all of K unless it is split."""
        return share_of(self.k, self.split_k, self.part_multiple)

    @functools.cached_property
    def parts(self) -> int:
        """How many parts K is cut into. Rounding their depth up may leave fewer than `split_k`."""
        return ceil_div(self.k, self.share) if self.k else 1

    @property
    def parts_in_cluster(self) -> int:
        """At a launch: how many parts the kernel must add up itself, since they have no scratch memory to go to."""
        return 1 if self.part_stride else self.parts

    @functools.cached_property
    def layouts(self) -> tuple[Layout, ...]:
        """One for each of OPERAND_AXES. The output's stands in for an operand that is absent."""
        return tuple((operand or self.out).layout for operand in (*self.factors, *self.epilogue))

    @functools.cached_property
    def read_bytes(self) -> int:
        """The bytes of the distinct elements of the factors and their scales."""
        return sum(operand.layout.distinct_bytes for operand in (*self.factors, *self.scales) if operand)

    @functools.cached_property
    def misaligned(self) -> Self:
        """The same product with its operands at the least aligned addresses."""
        return self._viewed(lambda layout, _: replace(layout, alignment=layout.dtype.itemsize))

    @property
    def pointers(self) -> tuple[Operand | np.generic, ...]:
        return tuple(operand or NULL for operand in (*self.factors, *self.epilogue))

    def storing_to(self, out: Operand) -> Self:
        return replace(self, epilogue=self.epilogue._replace(out=out))

    @property
    def _with_axes(self) -> list[tuple[Operand | None, str]]:
        """All operands, with the names of their row and column axes."""
        return [*zip((*self.factors, *self.epilogue, *self.scales), (*OPERAND_AXES, *OPERAND_AXES[:2]), strict=True)]

    def _viewed(self, view: Callable[[Layout, str], Layout]) -> Self:
        """Gives each operand the layout `view(layout, axes)`."""
        seen: list[Any] = [x and x.seen_as(view(x.layout, axes)) for x, axes in self._with_axes]
        return replace(self, factors=tuple(seen[:2]), epilogue=Epilogue(*seen[2:4]), scales=tuple(seen[4:]))

    def arranged(self, blueprint: Blueprint) -> Self:
        """The product as the blueprint's `folded`, `transposed` and `split_k` present it to the kernel."""
        matrices = self.folded() if blueprint.folded else self
        matrices = matrices.transposed() if blueprint.transposed else matrices
        multiple = LONGEST_STRETCH if blueprint.schedule in SCALED_SCHEDULES else PART_MULTIPLE
        return replace(matrices, split_k=blueprint.split_k, part_multiple=multiple)

    def transposed(self) -> Self:
        """The product that gives the transposed result: out.T = rhs.T @ lhs.T + bias.T."""
        turned = self._viewed(lambda layout, _: by_lines(layout, "col_major"))
        return replace(turned, factors=turned.factors[::-1], scales=turned.scales[::-1])

    def folded(self) -> Self:
        """Merges batch axes into M or N, where the strides allow it.

        An axis that rhs is broadcast along becomes more rows, and one that lhs is broadcast along becomes more columns.
        """
        return self._with_more_rows().transposed()._with_more_rows().transposed() if self.batches > 1 else self

    def _with_more_rows(self) -> Self:
        """Joins to M each batch axis that steps through every operand as further rows would."""

        def continues(axis: int, layout: Layout, axes: str) -> bool:
            if "m" not in axes:
                return layout.strides[axis] == 0
            steps_on = self.m == 1 or layout.strides[axis] == self.m * layout.strides[-2]
            return steps_on and block_of(layout)[0] <= 1

        for axis, extent in reversed(list(enumerate(self.batch))):
            if extent > 1 and all(continues(axis, x.layout, axes) for x, axes in self._with_axes if x):
                return self._viewed(functools.partial(_joined, axis))._with_more_rows()
        return self

    def packed(self, schedule: Schedule, blueprint: Blueprint, multiples: Sequence[int]) -> Self:
        """Packs the factors into the blueprint's layouts. `copies.packed` says what the multiples mean."""
        majors = blueprint.lhs_layout, blueprint.rhs_layout
        lines = [*map(_seen_by_lines, self.factors, majors)]
        return replace(self, factors=tuple(map(_seen_by_lines, packed(schedule, lines, multiples), majors)))

    def lines(self, blueprint: Blueprint) -> tuple[Layout, Layout]:
        """lhs and rhs, viewed by the lines that the blueprint reads."""
        return by_lines(self.lhs.layout, blueprint.lhs_layout), by_lines(self.rhs.layout, blueprint.rhs_layout)

    def tile_counts(self, rows: int, columns: int, matrices: int = 1) -> Dim3:
        """How many tiles of this size cover the output: along m, along n, and along the batch and the parts of K."""
        return Dim3(ceil_div(self.m, rows), ceil_div(self.n, columns), ceil_div(self.batches * self.parts, matrices))

    def index_type(self, furthest: int) -> DType:
        """The narrowest integer type that can index every element, and count up to `furthest`."""
        scales = (operand.layout for operand in self.scales if operand)
        return index_type(*self.layouts, *scales, count=max(furthest, self.parts * self.part_stride))

    def batch_axes(self, layouts: Sequence[Layout] | None = None) -> list[Axis]:
        return axes_of(layouts or self.layouts, range(len(self.batch)))

    def argument(self, counts: Dim3, index: DType, layouts: Sequence[Layout] | None = None) -> np.void:
        """The struct `Problem` of gpu/kernels/matmul/problem.cuh. `layouts` overrides the operands' strides."""
        layouts = layouts or self.layouts
        # An axis has a stride for each operand, and a last one that advances the first k of the part.
        parts = Axis(self.parts, (*self._part_strides(layouts), self.share))
        axes = [Axis(axis.extent, (*axis.strides, 0)) for axis in self.batch_axes(layouts)]
        batches = axes_argument([*axes, parts], index)
        sizes = {"m": self.m, "n": self.n, "k": self.k, "batch_count": self.batches * self.parts}
        sizes |= {"share": self.share, "parts": self.parts}
        fields = [("batches", batches.dtype), ("reciprocals", U64, (3,)), ("strides", index, (len(layouts), 2))]
        fields += [("cubes", index, (3,)), *((name, index) for name in sizes)]
        reciprocals = [*map(reciprocal, (counts.x, counts.y, counts.x * counts.y))]
        strides = [layout.strides[-2:] for layout in layouts]
        return struct_of(fields, batches, reciprocals, strides, counts, *sizes.values())

    def tiles(self, rows: int, columns: int, index: DType) -> np.void:
        """The struct `Tiles` of gpu/kernels/matmul/problem.cuh. The parts of K vary fastest, then the columns."""
        layouts = self.layouts
        axes = [
            # An axis has a stride for each operand, and three more that advance the tile's row, column and first k.
            *(Axis(axis.extent, (*axis.strides, 0, 0, 0)) for axis in self.batch_axes()),
            Axis(self.m, (*_strides_along("m", layouts), 1, 0, 0)).in_steps_of(rows),
            Axis(self.n, (*_strides_along("n", layouts), 0, 1, 0)).in_steps_of(columns),
            Axis(self.parts, (*self._part_strides(layouts), 0, 0, self.share)),
        ]
        sizes = {"m": self.m, "n": self.n, "k": self.k, "share": self.share, "count": positions(axes)}
        lowered = axes_argument(axes, index)
        fields = [("axes", lowered.dtype), ("strides", index, (len(layouts), 2)), *((name, index) for name in sizes)]
        return struct_of(fields, lowered, [layout.strides[-2:] for layout in layouts], *sizes.values())

    def _part_strides(self, layouts: Sequence[Layout]) -> tuple[int, ...]:
        """Each operand's stride from one part of K to the next."""
        return *(self.share * stride for stride in _strides_along("k", layouts)[:-1]), self.part_stride

    def constants(self, types: Precision, index: DType, argument: np.void) -> dict[str, Any]:
        """The fields of `MatmulConfig`, for a kernel whose `argument` starts with its loop axes."""
        bias = self.epilogue.bias.layout.dtype if self.epilogue.bias else None
        return vars(MatmulConfig(index, types.stage, types.accumulator, bias, rank=len(argument[0]["axis"])))


def _strides_along(axis: str, layouts: Sequence[Layout]) -> tuple[int, ...]:
    """Each operand's stride along "m", "n" or "k"; 0 for one that lacks the axis."""
    pairs = zip(layouts, OPERAND_AXES, strict=True)
    return tuple(layout.strides[axes.index(axis) - 2] if axis in axes else 0 for layout, axes in pairs)


def _joined(batch_axis: int, layout: Layout, axes: str) -> Layout:
    """Shrinks a batch axis to 1. An operand that has the axis m gets those matrices as further rows."""
    shape, strides = list(layout.shape), list(layout.strides)
    if "m" in axes:
        strides[-2] = strides[batch_axis if shape[-2] == 1 else -2]
        shape[-2] *= shape[batch_axis]
    shape[batch_axis] = 1
    return replace(layout, shape=tuple(shape), strides=tuple(strides))
