"""Planning the ordered GEMV: `x @ w`, where each output is `width` interleaved fma chains, added up in order."""

import math
import numbers
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self, get_args

import numpy as np

from workbench.core.axes import Axis, axes_argument, axes_of, positions
from workbench.core.dtypes import BF16, F16, F32, short_name
from workbench.core.errors import InvalidConfig
from workbench.core.launch import Dim3, Geometry, Operand, Schedule
from workbench.core.layouts import VECTOR_BYTES, Layout, ceil_div, index_type
from workbench.core.precision import Precision
from workbench.core.targets import MAX_GRID, PLANE
from workbench.ops.copies import packed
from workbench.ops.gemv_staging import GemvTiling, Lines, choose_tiling, cube_count, schedule_staged
from workbench.ops.naive import default_width, schedule_naive
from workbench.ops.problem import Product

GemvAlgorithm = Literal["staged", "warp", "naive"]

GEMV_TYPES = (F16, BF16, F32)
WIDTHS = (1, 2, 4, 8, 16, 32)
WARPS = (4, 8, 16)
_OVERSHOOT = 2**16  # how far past K or N a kernel may count


@dataclass(frozen=True)
class GemvBlueprint:
    """The bits depend on `width` alone."""

    width: int
    algorithm: GemvAlgorithm = "staged"
    warps: int | None = None  # of the warp algorithm
    tiling: GemvTiling | None = None  # of the staged algorithm; None picks one for the operands' layout

    operation: ClassVar[str] = "gemv_ordered"
    inputs: ClassVar[tuple[str, ...]] = ("x", "w")
    in_place: ClassVar[bool] = False

    def __post_init__(self) -> None:
        if not _is_one_of(self.width, WIDTHS):
            raise InvalidConfig(f"width={self.width!r}, but an output's chains must share a warp. Use one of {WIDTHS}.")
        if self.algorithm not in get_args(GemvAlgorithm):
            raise InvalidConfig(f"unknown algorithm {self.algorithm!r}. Use one of {get_args(GemvAlgorithm)}.")
        if self.algorithm == "warp" and not _is_one_of(self.warps, WARPS):
            raise InvalidConfig(f"warps={self.warps!r} is not supported. Use one of {WARPS}, or None for more speed.")
        for option, owner in (("warps", "warp"), ("tiling", "staged")):
            if getattr(self, option) is not None and self.algorithm != owner:
                raise InvalidConfig(f"{option} belongs to algorithm={owner!r}, not {self.algorithm!r}. Leave one out.")
        # Equal options share entries in the caches of plans and calls, so they must also behave alike.
        object.__setattr__(self, "width", int(self.width))
        object.__setattr__(self, "warps", None if self.warps is None else int(self.warps))
        if self.tiling is not None:
            if not isinstance(self.tiling, GemvTiling):
                raise TypeError(f"tiling is a {type(self.tiling).__name__}. Pass a wb.GemvTiling, or None.")
            self.tiling.validate(self.width)

    @staticmethod
    def choose(
        x: Layout, w: Layout, width: int | None, warps: int | None, algorithm: GemvAlgorithm | None
    ) -> "GemvBlueprint":
        _check_types(x, w)
        if algorithm is None:
            algorithm = "staged" if warps is None else "warp"
        return GemvBlueprint(
            default_width(x.dtype, Product.of(x, w, GemvBlueprint.inputs).k) if width is None else width,
            algorithm,
            WARPS[0] if warps is None and algorithm == "warp" else warps,
        )

    def result(self, x: Layout, w: Layout) -> Layout:
        _check_types(x, w)
        return Layout.dense(Product.of(x, w, self.inputs).shape, x.dtype)

    def for_spec(self) -> Self:
        return replace(self, algorithm="warp", warps=WARPS[0], tiling=None) if self.algorithm == "staged" else self

    def schedule(self, schedule: Schedule, x: Operand, w: Operand, out: Operand) -> None:
        lines = Product.of(x.layout, w.layout, self.inputs).per_output()
        lhs, rhs = x.seen_as(lines[0]), w.seen_as(lines[1])
        if self.algorithm == "naive":
            self._schedule_naive(schedule, lhs, rhs, out)
            return
        # Products commute, so the side with more lines can always be the one that is spread over the lanes.
        if _Nest(rhs, lhs, out).columns.extent > _Nest(lhs, rhs, out).columns.extent:
            lhs, rhs = rhs, lhs
        nest, staged = _Nest(lhs, rhs, out), self.algorithm == "staged"
        packs_lhs = not lhs.layout.has_adjacent_last_axis or (staged and _worth_aligning(nest))
        (lhs,) = packed(schedule, [lhs], [packs_lhs])  # by itself, since it may merge or part the columns
        reads_across = staged and _reads_across(_Nest(lhs, rhs, out), self.width)
        (rhs,) = packed(schedule, [rhs], [not (rhs.layout.has_adjacent_last_axis or reads_across)])
        nest = _Nest(lhs, rhs, out)
        if self.warps is not None:
            self._schedule_warp(schedule, nest, self.warps)
        else:
            self._schedule_staged(schedule, nest)

    def _schedule_staged(self, schedule: Schedule, nest: "_Nest") -> None:
        rows, batches = _take_shared(nest.others, operand=1)
        lines = Lines(nest.lhs, nest.rhs, nest.out, batches, rows, nest.columns, nest.index)
        tiling = self.tiling or choose_tiling(lines, self.width, schedule.target)
        if self.tiling or cube_count(lines, self.width, tiling) <= MAX_GRID[0]:
            schedule_staged(schedule, lines, self.width, tiling)
        else:  # billions of tiny products: too many for a cube each
            self._schedule_naive(schedule, nest.lhs, nest.rhs, nest.out)

    def _schedule_naive(self, schedule: Schedule, lhs: Operand, rhs: Operand, out: Operand) -> None:
        schedule_naive(schedule, lhs, rhs, None, out, Precision.of(lhs.layout.dtype, rhs.layout.dtype), self.width)

    def _schedule_warp(self, schedule: Schedule, nest: "_Nest", warps: int) -> None:
        count = positions(nest.others)
        rows = axes_argument(nest.others or [_UNIT_AXIS], nest.index)
        layers = ceil_div(count, MAX_GRID[1])
        grid = Dim3(ceil_div(nest.columns.extent, warps * PLANE // self.width), ceil_div(count, layers), layers)
        sizes = nest.indices(nest.k, nest.columns.extent, *nest.columns.strides[1:], count)
        constants = {"T": nest.out.layout.dtype, "Index": nest.index}
        args: tuple[Operand | np.generic, ...] = (nest.lhs, nest.rhs, nest.out, *sizes, rows)
        geometry = Geometry(grid, Dim3(PLANE, warps))
        schedule.add(
            "gemv.gemv_ordered", geometry, *args, **constants, WARPS=warps, WIDTH=self.width, RANK=len(rows["axis"])
        )


_UNIT_AXIS = Axis(1, (0, 0, 0))


class _Nest:
    """The loops over the outputs: the columns, which share a line of lhs, and all the others."""

    def __init__(self, lhs: Operand, rhs: Operand, out: Operand) -> None:
        self.lhs, self.rhs, self.out = lhs, rhs, out
        self.k = lhs.layout.shape[-1]
        layouts = (lhs.layout, rhs.layout, out.layout)
        self.columns, self.others = _take_shared(axes_of(layouts, range(len(out.layout.shape))), operand=0)
        self.index = index_type(*layouts, count=max(self.k, out.layout.size) + _OVERSHOOT)

    def indices(self, *values: int) -> list[np.generic]:
        return [self.index.type(value) for value in values]


def _take_shared(axes: list[Axis], operand: int) -> tuple[Axis, list[Axis]]:
    """The longest axis along which `operand` stays put, and the rest."""
    shared = max((axis for axis in axes if axis.strides[operand] == 0), default=_UNIT_AXIS)
    return shared, [axis for axis in axes if axis is not shared]


def _reads_across(nest: _Nest, width: int) -> bool:
    """A cube fetches a line of w for each k, however few columns it has. Deep, narrow weights are better transposed."""
    lines_outlast_chains = width >= 8 and nest.k > 8192 and nest.rhs.layout.distinct_bytes < 512 * nest.k
    return nest.columns.strides[1] == 1 and not lines_outlast_chains


def _worth_aligning(nest: _Nest) -> bool:
    """Every plane reads every row of lhs, and needs eight times as many loads for a misaligned one."""
    rows, _ = _take_shared(nest.others, operand=1)
    itemsize = nest.lhs.layout.dtype.itemsize
    misaligned = math.gcd(nest.lhs.layout.alignment, rows.strides[0] * itemsize) < VECTOR_BYTES
    return misaligned and rows.extent > 1 and rows.extent * nest.k >= 4096 and nest.k > 2 * VECTOR_BYTES


def _is_one_of(value: object, choices: tuple[int, ...]) -> bool:
    return isinstance(value, numbers.Real) and value in choices


def _check_types(x: Layout, w: Layout) -> None:
    if x.dtype != w.dtype or x.dtype not in GEMV_TYPES:
        raise TypeError(
            f"x is {short_name(x.dtype)} and w is {short_name(w.dtype)}, but gemv_ordered takes two operands of "
            "one type: f16, bf16 or f32. Convert them first."
        )
