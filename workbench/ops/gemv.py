"""Plans the ordered GEMV, `x @ w`: each output is `width` interleaved fma chains, which are added up in order."""

import math
import numbers
from dataclasses import dataclass, replace
from typing import ClassVar, Literal, Self, get_args

import numpy as np

from workbench.core.axes import axes_argument, positions
from workbench.core.dtypes import BF16, F16, F32, short_name
from workbench.core.errors import InvalidConfig
from workbench.core.launch import Dim3, Geometry, Operand, Schedule
from workbench.core.layouts import VECTOR_BYTES, Layout, ceil_div
from workbench.core.precision import Precision
from workbench.core.targets import MAX_GRID, WARP_SIZE
from workbench.ops.copies import packed
from workbench.ops.gemv_staging import NO_AXIS, GemvLoops, GemvTiling, block_count, choose_tiling, schedule_staged
from workbench.ops.naive import default_width, schedule_naive
from workbench.ops.problem import Product

GemvAlgorithm = Literal["staged", "warp", "naive"]

GEMV_TYPES = (F16, BF16, F32)
WIDTHS = (1, 2, 4, 8, 16, 32)
WARPS = (4, 8, 16)


@dataclass(frozen=True)
class GemvBlueprint:
    """The choices of `gemv_ordered`. The result's bits depend on `width` alone."""

    width: int
    algorithm: GemvAlgorithm = "staged"
    warps: int | None = None  # warps per block, for algorithm="warp"
    tiling: GemvTiling | None = None  # for algorithm="staged"; None picks one for the operands' layout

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
        # Products commute, so swap the operands if that gives the lanes more columns to share out.
        if GemvLoops(rhs, lhs, out).columns.extent > GemvLoops(lhs, rhs, out).columns.extent:
            lhs, rhs = rhs, lhs
        loops, staged = GemvLoops(lhs, rhs, out), self.algorithm == "staged"
        packs_lhs = not lhs.layout.has_adjacent_last_axis or (staged and _worth_aligning(loops))
        (lhs,) = packed(schedule, [lhs], [packs_lhs])  # first, since packing lhs may change which axis is the columns
        reads_across = staged and _reads_across(GemvLoops(lhs, rhs, out), self.width)
        (rhs,) = packed(schedule, [rhs], [not (rhs.layout.has_adjacent_last_axis or reads_across)])
        loops = GemvLoops(lhs, rhs, out)
        if self.warps is not None:
            self._schedule_warp(schedule, loops, self.warps)
        else:
            self._schedule_staged(schedule, loops)

    def _schedule_staged(self, schedule: Schedule, loops: GemvLoops) -> None:
        tiling = self.tiling or choose_tiling(loops, self.width, schedule.target)
        if self.tiling or block_count(loops, self.width, tiling) <= MAX_GRID[0]:
            schedule_staged(schedule, loops, self.width, tiling)
        else:  # billions of tiny products: too many for a block each
            self._schedule_naive(schedule, loops.lhs, loops.rhs, loops.out)

    def _schedule_naive(self, schedule: Schedule, lhs: Operand, rhs: Operand, out: Operand) -> None:
        schedule_naive(schedule, lhs, rhs, None, out, Precision.of(lhs.layout.dtype, rhs.layout.dtype), self.width)

    def _schedule_warp(self, schedule: Schedule, loops: GemvLoops, warps: int) -> None:
        count = positions(loops.others)
        rows = axes_argument(loops.others or [NO_AXIS], loops.index)
        layers = ceil_div(count, MAX_GRID[1])
        grid = Dim3(ceil_div(loops.columns.extent, warps * WARP_SIZE // self.width), ceil_div(count, layers), layers)
        sizes = map(loops.index.type, (loops.k, loops.columns.extent, *loops.columns.strides[1:], count))
        constants = {"T": loops.out.layout.dtype, "Index": loops.index}
        args: tuple[Operand | np.generic, ...] = (loops.lhs, loops.rhs, loops.out, *sizes, rows)
        geometry = Geometry(grid, Dim3(WARP_SIZE, warps))
        schedule.add(
            "gemv.gemv_ordered", geometry, *args, **constants, WARPS=warps, WIDTH=self.width, RANK=len(rows["axis"])
        )


def _reads_across(loops: GemvLoops, width: int) -> bool:
    """Whether to read weights that are contiguous in n in place.

    A block fetches a cache line for each k, however few columns it has, so deep and narrow weights are transposed
    first.
    """
    lines_outlast_chains = width >= 8 and loops.k > 8192 and loops.rhs.layout.distinct_bytes < 512 * loops.k
    return loops.columns.strides[1] == 1 and not lines_outlast_chains


def _worth_aligning(loops: GemvLoops) -> bool:
    """Whether to pack a misaligned lhs. Every warp reads all of it, and misalignment takes eight times the loads."""
    rows, itemsize = loops.rows, loops.lhs.layout.dtype.itemsize
    misaligned = math.gcd(loops.lhs.layout.alignment, rows.strides[0] * itemsize) < VECTOR_BYTES
    return misaligned and rows.extent > 1 and rows.extent * loops.k >= 4096 and loops.k > 2 * VECTOR_BYTES


def _is_one_of(value: object, choices: tuple[int, ...]) -> bool:
    return isinstance(value, numbers.Real) and value in choices


def _check_types(x: Layout, w: Layout) -> None:
    if x.dtype != w.dtype or x.dtype not in GEMV_TYPES:
        raise TypeError(
            f"x is {short_name(x.dtype)} and w is {short_name(w.dtype)}, but gemv_ordered takes two operands of "
            "one type: f16, bf16 or f32. Convert them first."
        )
