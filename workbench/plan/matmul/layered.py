"""From a blueprint and a call's arrays to launches: pack what the loaders cannot read, then multiply."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from workbench.plan.axes import Axis, axes_argument, axes_of
from workbench.plan.cubes import CubeOrder, plan_grid
from workbench.plan.dtypes import DType, struct_of
from workbench.plan.launch import NULL, Dim3, Geometry, Operand, Schedule
from workbench.plan.layouts import Layout, ceil_div, index_type
from workbench.plan.matmul.blueprint import Blueprint
from workbench.plan.matmul.config import Blocks, Config, Input, Output
from workbench.plan.matmul.problem import Problem
from workbench.plan.matmul.rules import validate
from workbench.plan.matmul.scheme import Scheme, Side, Size
from workbench.plan.naive import schedule_naive
from workbench.plan.stages import Major
from workbench.plan.targets import PLANE
from workbench.plan.walk import packed


@dataclass(frozen=True)
class Matmul:
    """The operation that a blueprint describes."""

    blueprint: Blueprint

    operation: ClassVar[str] = "matmul"
    inputs: ClassVar[tuple[str, ...]] = ("a", "b", "bias")
    in_place: ClassVar[bool] = False

    def problem(self, *inputs: Layout) -> Problem:
        name = self.blueprint.out_dtype
        return Problem.of(*inputs, out_dtype=None if name is None else np.dtype(name))

    def result(self, *inputs: Layout) -> Layout:
        return self.problem(*inputs).result

    def for_spec(self) -> Self:
        return self

    def schedule(self, schedule: Schedule, *operands: Operand) -> None:
        a, b, *rest, out = operands
        problem = self.problem(*(operand.layout for operand in operands[:-1]))
        validate(scheme := Scheme(self.blueprint, problem.precision), schedule.target)
        bias = rest[0].seen_as(problem.bias) if problem.bias else None
        if self.blueprint.schedule == "naive":
            lhs, rhs = map(Operand.seen_as, (a, b), problem.product.per_output())
            schedule_naive(schedule, lhs, rhs, bias, out, problem.precision, self.blueprint.tile_size[2])
        else:
            _schedule_layered(schedule, scheme, problem, a, b, bias, out)


def _schedule_layered(
    schedule: Schedule, scheme: Scheme, problem: Problem, a: Operand, b: Operand, bias: Operand | None, result: Operand
) -> None:
    blueprint = scheme.blueprint
    lhs = _readable(schedule, a.seen_as(problem.lhs), scheme.sides[0])
    rhs = _readable(schedule, b.seen_as(problem.rhs), scheme.sides[1])
    out = result.seen_as(problem.as_matrices(result.layout))
    layouts = (lhs.layout, rhs.layout, problem.as_matrices(problem.bias or result.layout), out.layout)

    block, (down, across, deep) = scheme.block, blueprint.global_partition
    covered = (block.m * down, block.n * across, deep)
    counts = Dim3(*map(ceil_div, (problem.m, problem.n, problem.batches), covered))
    cube_count, grid = plan_grid(
        counts,
        blueprint.cube_count,
        multiprocessors=schedule.target.multiprocessors,
        sm_usage=blueprint.sm_usage,
        cubes_first=blueprint.cubes_first,
    )
    furthest = max(grid.size, problem.k + block.k, *map(int.__mul__, counts, covered))
    index = index_type(*layouts, count=furthest)
    argument = _problem_argument(problem, layouts, counts, index)
    config = Config(
        index=index,
        element=problem.precision.stage,
        accumulator=problem.precision.accumulator,
        bias=problem.precision.bias,
        rank=len(argument["batches"]["axis"]),
        tile=blueprint.tile,
        tile_size=Size(*blueprint.tile_size),
        tile_units=scheme.tile_units,
        partition=Size(*blueprint.partition),
        partitions_across=blueprint.stage[1],
        partition_buffering=blueprint.partition_buffering,
        block=block,
        schedule=blueprint.schedule,
        stages=scheme.stages,
        load_planes=scheme.load_planes,
        planes=scheme.planes,
        lhs=_input(scheme, scheme.sides[0], lhs.layout, 0),
        rhs=_input(scheme, scheme.sides[1], rhs.layout, scheme.rhs_start),
        out=_output(scheme, out.layout),
        global_partition=Blocks(down, across, deep),
        global_partition_order=blueprint.global_partition_order,
        cube_count=cube_count,
        global_order=CubeOrder(blueprint.global_order, blueprint.global_order_width).fitted(counts),
        occupancy=blueprint.occupancy,
    )
    geometry = Geometry(grid, Dim3(PLANE, scheme.planes), scheme.shared_bytes)
    schedule.add("matmul.batch.matmul", geometry, lhs, rhs, bias or NULL, out, argument, C=config)


def by_lines(layout: Layout, major: Major) -> Layout:
    """With the axis last that `major` calls contiguous. Its own inverse."""
    if major == "row_major":
        return layout
    (*batch, rows, columns), (*steps, down, across) = layout.shape, layout.strides
    return replace(layout, shape=(*batch, columns, rows), strides=(*steps, across, down))


def has_whole_vectors(lines: Layout, vector: int) -> bool:
    return math.gcd(lines.line_alignment, lines.shape[-1]) % vector == 0


def _readable(schedule: Schedule, operand: Operand, side: Side) -> Operand:
    """A synchronous loader narrows its accesses to fit any alignment, but cp.async needs aligned vectors.

    It also needs room for a line's last one: compute-sanitizer counts a shortened copy as whole.
    """
    lines = by_lines(operand.layout, side.stage.layout)
    copyable = not side.asynchronous or has_whole_vectors(lines, side.vector)
    if not lines.size or (lines.has_adjacent_last_axis and copyable):
        return operand
    copy = packed(schedule, operand.seen_as(lines), multiple=side.vector)
    return copy.seen_as(by_lines(copy.layout, side.stage.layout))


def _input(scheme: Scheme, side: Side, layout: Layout, start: int) -> Input:
    stage, lines = side.stage, by_lines(layout, side.stage.layout)
    count, length = (stage.rows, stage.columns)[:: 1 if stage.layout == "row_major" else -1]
    narrowed = math.gcd(side.vector, lines.line_alignment, lines.shape[-1])
    return Input(
        dtype=side.dtype,
        stage=stage,
        start=start,
        k_major=side.k_major,
        loader=side.loader,
        asynchronous=side.asynchronous,
        units=scheme.loading_planes * PLANE,
        vector=side.vector,
        access=side.vector if side.asynchronous else narrowed,
        whole_vectors=lines.shape[-1] % side.vector == 0,
        check_lines=lines.shape[-2] % count != 0,
        check_along=lines.shape[-1] % length != 0,
    )


def _output(scheme: Scheme, layout: Layout) -> Output:
    *_, m, n = layout.shape
    widest = math.gcd(scheme.scratch.run, n, layout.line_alignment)
    return Output(
        dtype=layout.dtype,
        by_planes=scheme.writer == "plane",
        scratch=scheme.scratch,
        access=widest if layout.has_adjacent_last_axis else 1,
        check_rows=m % scheme.block.m != 0,
        check_columns=n % scheme.block.n != 0,
    )


def _problem_argument(problem: Problem, layouts: Sequence[Layout], counts: Dim3, index: DType) -> np.void:
    """The struct `Problem` of gpu/kernels/matmul/batch.cu."""
    batches = axes_argument(axes_of(layouts, range(len(problem.batch))) or [Axis(1, (0,) * len(layouts))], index)
    sizes = {"m": problem.m, "n": problem.n, "k": problem.k, "batch_count": problem.batches}
    fields = [("batches", batches.dtype), ("strides", index, (len(layouts), 2)), ("cubes", index, (3,))]
    strides = [layout.strides[-2:] for layout in layouts]
    return struct_of([*fields, *((name, index) for name in sizes)], batches, strides, counts, *sizes.values())
