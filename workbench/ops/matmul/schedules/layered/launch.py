"""The launch of the layered kernel: pack what the loaders cannot read in place, then multiply."""

from workbench.core.configs.layered import InputConfig, LayeredConfig, OutputConfig, Side, TileCounts, TileStep
from workbench.core.configs.matmul import Size
from workbench.core.cubes import CubeOrder, plan_grid
from workbench.core.launch import Dim3, Geometry, Schedule
from workbench.core.layouts import Layout
from workbench.core.targets import WARP_SIZE
from workbench.ops.matmul.matrices import Matrices, by_lines, has_whole_vectors, widest_vector
from workbench.ops.matmul.sizes import DerivedSizes


def launch(schedule: Schedule, sizes: DerivedSizes, matrices: Matrices) -> None:
    blueprint = sizes.blueprint
    matrices = matrices.packed(schedule, blueprint, packing(sizes, matrices))
    lhs, rhs = matrices.lhs, matrices.rhs

    block_tile, (down, across, deep) = sizes.block_tile, blueprint.global_partition
    covered = (block_tile.m * down, block_tile.n * across, deep)
    counts = matrices.tile_counts(*covered)
    cube_count, grid = plan_grid(
        counts,
        blueprint.cube_count,
        multiprocessors=schedule.target.multiprocessors,
        sm_usage=blueprint.sm_usage,
        cubes_first=blueprint.cubes_first,
    )
    index = matrices.index_type(max(grid.size, matrices.k + block_tile.k, *map(int.__mul__, counts, covered)))
    argument = matrices.argument(counts, index)
    tile = TileStep(*blueprint.tile_size[:2])
    config = LayeredConfig(
        **matrices.constants(sizes.types, index, argument),
        tile=blueprint.tile,
        tile_size=Size(*blueprint.tile_size),
        tile_units=sizes.tile_threads,
        partition=Size(*blueprint.partition),
        partitions_across=blueprint.stage[1],
        partition_step=tile if blueprint.interleaved else TileStep(*map(int.__mul__, tile, blueprint.partition)),
        tile_step=TileStep(*map(int.__mul__, tile, blueprint.stage)) if blueprint.interleaved else tile,
        partition_buffering=blueprint.partition_buffering,
        block_tile=block_tile,
        schedule=blueprint.schedule,
        stages=sizes.stages,
        load_planes=sizes.load_warps,
        planes=sizes.warps,
        lhs=_input(sizes, sizes.sides[0], lhs.layout, 0, matrices.share),
        rhs=_input(sizes, sizes.sides[1], rhs.layout, sizes.rhs_start, matrices.share),
        out=_output(sizes, matrices.out.layout),
        global_partition=TileCounts(down, across, deep),
        global_partition_order=blueprint.global_partition_order,
        cube_count=cube_count,
        global_order=CubeOrder(blueprint.global_order, blueprint.global_order_width).fitted(counts),
        occupancy=blueprint.occupancy,
    )
    geometry = Geometry(grid, Dim3(WARP_SIZE, sizes.warps), sizes.shared_bytes)
    schedule.add("matmul.batch.matmul", geometry, *matrices.pointers, argument, C=config)


def packing(sizes: DerivedSizes, matrices: Matrices) -> list[int]:
    """Packs an operand in the wrong layout, or one that cp.async cannot read in whole, aligned vectors.

    A synchronous loader narrows its accesses to fit any alignment. cp.async cannot, and even a line's last vector must
    be whole, because compute-sanitizer counts a shortened copy at its full size.
    """

    def multiple(lines: Layout, side: Side) -> int:
        copyable = not side.asynchronous or has_whole_vectors(lines, side.vector)
        return side.vector * (lines.size > 0 and not (lines.has_adjacent_last_axis and copyable))

    return [*map(multiple, matrices.lines(sizes.blueprint), sizes.sides)]


def _input(sizes: DerivedSizes, side: Side, layout: Layout, start: int, share: int) -> InputConfig:
    stage, lines = side.stage, by_lines(layout, side.stage.layout)
    count, length = (stage.rows, stage.columns)[:: 1 if stage.layout == "row_major" else -1]
    ragged = {"lines": lines.shape[-2] % count != 0, "along": lines.shape[-1] % length != 0}
    if share < (k := lines.shape[-1 if side.k_major else -2]):
        ragged["along" if side.k_major else "lines"] = k % share != 0 or share % sizes.block_tile.k != 0
    return InputConfig(
        **vars(side),
        start=start,
        units=sizes.loading_warps * WARP_SIZE,
        access=side.vector if side.asynchronous else widest_vector(lines, side.vector),
        whole_vectors=lines.shape[-1] % side.vector == 0,
        check_lines=ragged["lines"],
        check_along=ragged["along"],
    )


def _output(sizes: DerivedSizes, layout: Layout) -> OutputConfig:
    *_, m, n = layout.shape
    return OutputConfig(
        dtype=layout.dtype,
        by_planes=sizes.writer == "plane",
        scratch=sizes.scratch,
        access=widest_vector(layout, sizes.scratch.run),
        check_rows=m % sizes.block_tile.m != 0,
        check_columns=n % sizes.block_tile.n != 0,
    )
