"""The launch of the layered kernel: pack what the loaders cannot read, then multiply."""

from workbench.core.cubes import CubeOrder, plan_grid
from workbench.core.launch import Dim3, Geometry, Schedule
from workbench.core.layouts import Layout
from workbench.core.targets import PLANE
from workbench.ops.matmul.config import Blocks, Config, Input, Output, Step
from workbench.ops.matmul.matrices import Matrices, by_lines, has_whole_vectors, rank_of, widest_vector
from workbench.ops.matmul.scheme import Scheme, Side, Size


def schedule_layered(schedule: Schedule, scheme: Scheme, matrices: Matrices) -> None:
    blueprint = scheme.blueprint
    matrices = matrices.packed(schedule, blueprint, packing(scheme, matrices))
    lhs, rhs = matrices.lhs, matrices.rhs

    block, (down, across, deep) = scheme.block, blueprint.global_partition
    covered = (block.m * down, block.n * across, deep)
    counts = matrices.block_counts(*covered)
    cube_count, grid = plan_grid(
        counts,
        blueprint.cube_count,
        multiprocessors=schedule.target.multiprocessors,
        sm_usage=blueprint.sm_usage,
        cubes_first=blueprint.cubes_first,
    )
    index = matrices.index_type(max(grid.size, matrices.k + block.k, *map(int.__mul__, counts, covered)))
    argument = matrices.argument(counts, index)
    tile = Step(*blueprint.tile_size[:2])
    config = Config(
        index=index,
        element=scheme.precision.stage,
        accumulator=scheme.precision.accumulator,
        bias=scheme.precision.bias,
        rank=rank_of(argument),
        tile=blueprint.tile,
        tile_size=Size(*blueprint.tile_size),
        tile_units=scheme.tile_units,
        partition=Size(*blueprint.partition),
        partitions_across=blueprint.stage[1],
        partition_step=tile if blueprint.interleaved else Step(*map(int.__mul__, tile, blueprint.partition)),
        tile_step=Step(*map(int.__mul__, tile, blueprint.stage)) if blueprint.interleaved else tile,
        partition_buffering=blueprint.partition_buffering,
        block=block,
        schedule=blueprint.schedule,
        stages=scheme.stages,
        load_planes=scheme.load_planes,
        planes=scheme.planes,
        lhs=_input(scheme, scheme.sides[0], lhs.layout, 0, matrices.share),
        rhs=_input(scheme, scheme.sides[1], rhs.layout, scheme.rhs_start, matrices.share),
        out=_output(scheme, matrices.out.layout),
        global_partition=Blocks(down, across, deep),
        global_partition_order=blueprint.global_partition_order,
        cube_count=cube_count,
        global_order=CubeOrder(blueprint.global_order, blueprint.global_order_width).fitted(counts),
        occupancy=blueprint.occupancy,
    )
    geometry = Geometry(grid, Dim3(PLANE, scheme.planes), scheme.shared_bytes)
    schedule.add("matmul.batch.matmul", geometry, *matrices.pointers, argument, C=config)


def packing(scheme: Scheme, matrices: Matrices) -> list[int]:
    """A synchronous loader narrows its accesses to fit any alignment, but cp.async needs aligned vectors.

    It also needs room for a line's last one: compute-sanitizer counts a shortened copy as whole.
    """

    def multiple(lines: Layout, side: Side) -> int:
        copyable = not side.asynchronous or has_whole_vectors(lines, side.vector)
        return side.vector * (lines.size > 0 and not (lines.has_adjacent_last_axis and copyable))

    return [*map(multiple, matrices.lines(scheme.blueprint), scheme.sides)]


def _input(scheme: Scheme, side: Side, layout: Layout, start: int, share: int) -> Input:
    stage, lines = side.stage, by_lines(layout, side.stage.layout)
    count, length = (stage.rows, stage.columns)[:: 1 if stage.layout == "row_major" else -1]
    ragged = {"lines": lines.shape[-2] % count != 0, "along": lines.shape[-1] % length != 0}
    if share < (k := lines.shape[-1 if side.k_major else -2]):
        ragged["along" if side.k_major else "lines"] = k % share != 0 or share % scheme.block.k != 0
    return Input(
        dtype=side.dtype,
        stage=stage,
        start=start,
        k_major=side.k_major,
        loader=side.loader,
        asynchronous=side.asynchronous,
        units=scheme.loading_planes * PLANE,
        vector=side.vector,
        access=side.vector if side.asynchronous else widest_vector(lines, side.vector),
        whole_vectors=lines.shape[-1] % side.vector == 0,
        check_lines=ragged["lines"],
        check_along=ragged["along"],
    )


def _output(scheme: Scheme, layout: Layout) -> Output:
    *_, m, n = layout.shape
    return Output(
        dtype=layout.dtype,
        by_planes=scheme.writer == "plane",
        scratch=scheme.scratch,
        access=widest_vector(layout, scheme.scratch.run),
        check_rows=m % scheme.block.m != 0,
        check_columns=n % scheme.block.n != 0,
    )
