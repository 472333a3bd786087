"""The persistent schedule's launch: its TMA descriptors, constants and grid."""

import math
from dataclasses import replace

import numpy as np

from workbench.core.configs.layered import Side
from workbench.core.configs.matmul import LINE_BYTES
from workbench.core.configs.persistent import PLANE_ROWS, Boxes, PersistentConfig
from workbench.core.cubes import CubeOrder
from workbench.core.dtypes import F32, U64, struct_of
from workbench.core.errors import InvalidConfig
from workbench.core.launch import Dim3, Geometry, Mapped, Operand, Schedule
from workbench.core.layouts import VECTOR_BYTES, round_up
from workbench.core.targets import WARP_SIZE, Target
from workbench.core.tensor_maps import DESCRIPTOR, Tiling
from workbench.ops.matmul.blocks import stored
from workbench.ops.matmul.blueprint import Blueprint
from workbench.ops.matmul.matrices import Matrices, by_lines, widest_vector
from workbench.ops.matmul.schedules.persistent.limits import (
    MAX_EXTENT,
    BatchAxis,
    by_registers,
    is_mappable,
    lines_to_store,
    reaches,
    shared_bytes,
)
from workbench.ops.matmul.sizes import DerivedSizes


def packing(sizes: DerivedSizes, matrices: Matrices) -> list[int]:
    return [
        VECTOR_BYTES // lines.dtype.itemsize * (not is_mappable(lines)) for lines in matrices.lines(sizes.blueprint)
    ]


def fallback(sizes: DerivedSizes, matrices: Matrices, target: Target) -> Blueprint | None:
    """A TMA descriptor cannot describe K = 0."""
    return None if matrices.k else sizes.blueprint.replace(schedule="direct", tile_size=(1, 1, 1))


def _boxes(side: Side, start: int, lines: int, sharers: int, extent: int, *, by_registers: bool = False) -> Boxes:
    loaded = min(round_up(extent, 8), lines) if side.k_major and sharers == 1 else lines
    return Boxes(side.dtype, side.stage, start, side.k_major, lines, sharers, loaded, by_registers)


def launch(schedule: Schedule, sizes: DerivedSizes, matrices: Matrices) -> None:
    require_reach(sizes.blueprint, matrices)
    matrices = matrices.packed(schedule, sizes.blueprint, packing(sizes, matrices))
    geometry, arguments, config = pipeline(sizes, matrices, schedule.target, (matrices.m, matrices.n))
    schedule.add("matmul.persistent.persistent", geometry, *arguments, C=config)


def require_reach(b: Blueprint, matrices: Matrices) -> None:
    if not reaches(matrices):
        raise InvalidConfig(
            f"the {b.schedule} schedule counts lines and tiles up to {MAX_EXTENT:,}, which is too few for "
            f"{matrices.batches * matrices.parts:,} x {matrices.m:,} x {matrices.n:,} outputs with K of "
            f"{matrices.k:,}. Use 'auto'."
        )


def pipeline(
    sizes: DerivedSizes, matrices: Matrices, target: Target, needed: tuple[int, int]
) -> tuple[Geometry, list[Operand | Mapped | np.generic], PersistentConfig]:
    """What gpu/kernels/matmul/pipeline.cuh needs, for operands that TMA can read.

    A stage of lhs, and one of rhs, may be left undefined beyond the `needed` lines.
    """
    b, tile, (lhs_side, rhs_side) = sizes.blueprint, sizes.block_tile, sizes.sides
    lhs, rhs, out = matrices.lhs, matrices.rhs, matrices.out
    stored_lines, parts = lines_to_store(sizes, out.layout), matrices.parts_in_cluster

    counts = matrices.tile_counts(tile.m * b.cluster[0], tile.n * b.cluster[1])
    index = matrices.index_type(counts.size)
    lhs_batches, rhs_batches = BatchAxis.of(lhs.layout), BatchAxis.of(rhs.layout)
    out_batches = BatchAxis.of(out.layout, matrices.parts, matrices.part_stride)
    layouts = [lhs_batches.counted(lhs.layout), rhs_batches.counted(rhs.layout), matrices.layouts[2]]
    stepped = replace(matrices, part_stride=matrices.part_stride // out_batches.stride)
    argument = stepped.argument(counts, index, [*layouts, out_batches.counted(out.layout, whole=True)])
    config = PersistentConfig(
        **matrices.constants(sizes.types, index, argument),
        out=out.layout.dtype,
        consumers=math.prod(b.stage),
        across=b.stage[1],
        partition=b.partition[0],
        tile_n=b.tile_size[1],
        stages=sizes.stages,
        lhs=_boxes(lhs_side, 0, tile.m, b.cluster[1], needed[0], by_registers=by_registers(sizes)),
        rhs=_boxes(rhs_side, sizes.rhs_start, tile.n, b.cluster[0], needed[1]),
        scratch_start=sizes.stage_bytes,
        by_tma=stored_lines is not None,
        adjacent=out.layout.has_adjacent_last_axis,
        access=widest_vector(out.layout),
        global_order=CubeOrder(b.global_order, b.global_order_width).fitted(counts),
        occupancy=b.occupancy,
        parts=parts,
    )

    def loaded(operand: Operand, batches: BatchAxis, boxes: Boxes) -> Mapped:
        lines = batches.tensor(stored(by_lines(operand.layout, boxes.stage.layout)))
        box = (1, boxes.box_lines, boxes.stage.run)
        return Mapped(operand.slot, Tiling(lines, box, boxes.line_bytes, tf32=lines.dtype == F32))

    out_map: Mapped | np.generic = struct_of([("unused", U64, (DESCRIPTOR.itemsize // 8,))], 0)
    if stored_lines:
        box, swizzle = (1, PLANE_ROWS, config.out_columns), LINE_BYTES
        if not config.adjacent:
            box, swizzle = (1, config.out_columns, PLANE_ROWS), PLANE_ROWS * out.layout.dtype.itemsize
        out_map = Mapped(out.slot, Tiling(out_batches.tensor(stored_lines), box, swizzle))
    blocks = math.prod(b.cluster) * parts
    clusters = min(counts.size // parts, target.clusters(blocks) * b.occupancy)
    geometry = Geometry(
        Dim3(clusters * blocks),
        Dim3(WARP_SIZE, sizes.warps),
        shared_bytes(sizes, sizes.stages, parts),
        Dim3(blocks) if blocks > 1 else None,
    )
    factors = loaded(lhs, lhs_batches, config.lhs), loaded(rhs, rhs_batches, config.rhs)
    return geometry, [*factors, *matrices.pointers[2:], out_map, argument, index.type(out_batches.stride)], config
