"""The skinny schedule, for a few rows: its rules, constants and launch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from workbench.core.dtypes import I64, DType, short_name, struct_of
from workbench.core.launch import Dim3, Geometry, Schedule
from workbench.core.layouts import VECTOR_BYTES, round_up
from workbench.core.precision import Precision
from workbench.core.targets import MAX_CLUSTER, PLANE, Target
from workbench.ops.matmul.blueprint import Blueprint
from workbench.ops.matmul.matrices import Matrices, by_lines, has_whole_vectors, rank_of
from workbench.ops.matmul.scheme import Scheme, Size

MAX_ROWS = 16
MAX_LOADS = 32  # vectors of rhs that a lane holds
GROUPS, GROUP = 8, 4  # of a plane's lanes: the groups take different columns, and a group's lanes different k


@dataclass(frozen=True)
class SkinnyConfig:
    index: DType
    element: DType
    accumulator: DType
    bias: DType | None
    out: DType
    rank: int
    tile: Size  # of a plane; its k is a chunk
    across: int  # planes side by side along n
    slices: int
    k_major: bool  # of rhs
    lhs_aligned: bool
    rhs_aligned: bool
    check_rows: bool
    check_columns: bool
    check_k: bool
    cluster: int  # the parts of K, if they meet in shared memory
    occupancy: int

    @property
    def units(self) -> int:
        return self.across * self.slices * PLANE

    @property
    def pitch(self) -> int:
        return _pitch(self.tile.n * self.across)

    def __str__(self) -> str:
        m, n, k = self.tile
        lhs, rhs = ("aligned" if aligned else "shifted" for aligned in (self.lhs_aligned, self.rhs_aligned))
        return (
            f"{m}x{n * self.across} in {self.slices} slices of {k} in {short_name(self.accumulator)}; "
            f"lhs {lhs}, rhs {rhs} along {'k' if self.k_major else 'n'}; {short_name(self.index)} index"
        )


def _pitch(columns: int) -> int:
    """Between the rows of a slice's sums; it spreads them over the banks."""
    return columns + 1


def takes_types(types: Precision) -> bool:
    return types.sums_halves or (types.lhs == types.rhs and types.stage.itemsize >= 4)


def meets_in_cluster(blueprint: Blueprint, matrices: Matrices, target: Target) -> bool:
    """Whether one launch adds up the parts of K."""
    return blueprint.schedule == "skinny" and matrices.parts <= (MAX_CLUSTER if target.capability >= 90 else 1)


def shared_bytes(scheme: Scheme, cluster: int) -> int:
    b = scheme.blueprint
    rows, columns = b.tile_size[0], b.tile_size[1] * b.stage[1]
    inbox = round_up(rows * columns, PLANE * cluster) if cluster > 1 else 0
    return (b.slices * rows * _pitch(columns) + inbox) * scheme.types.accumulator.itemsize


def skinny_rules(scheme: Scheme, target: Target) -> Iterator[str]:
    b, types = scheme.blueprint, scheme.types
    if not takes_types(types):
        yield (
            "the skinny schedule takes two operands of one type, which is f16 or bf16 with sums in f32, or has 32 bits "
            f"or more, but these are {types}. Use another schedule."
        )
    (m, n, k), vector = b.tile_size, VECTOR_BYTES // types.stage.itemsize
    columns = round_up(n, GROUPS) if b.rhs_layout == "col_major" else GROUPS * vector
    if (whole := (min(m, MAX_ROWS), columns, round_up(k, GROUP * vector))) != b.tile_size:
        yield (
            f"a skinny tile has up to {MAX_ROWS} rows, and each lane loads whole vectors of rhs, but tile_size is "
            f"{b.tile_size} of {b.rhs_layout} {short_name(types.stage)}. Use tile_size={whole}."
        )
    if (loads := n * k // (vector * PLANE)) > MAX_LOADS:
        yield f"tile_size {b.tile_size} gives a lane {loads} vectors, but it may hold {MAX_LOADS}. Use a smaller tile."
    if (b.stage[0], b.lhs_layout) != (1, "row_major"):
        yield (
            f"in the skinny schedule all planes read the same rows along k, but stage is {b.stage} and lhs_layout is "
            f"{b.lhs_layout}. Use stage={(1, b.stage[1])} and lhs_layout='row_major'."
        )
    if (needed := max(shared_bytes(scheme, cluster + 1) for cluster in range(MAX_CLUSTER))) > target.shared_bytes:
        yield (
            f"{b.slices} slices of {m}x{n * b.stage[1]} sums need {needed:,} bytes of shared memory, but {target.name} "
            f"allows {target.shared_bytes:,} per block. Use fewer slices or a smaller stage."
        )


def packing(scheme: Scheme, matrices: Matrices) -> list[int]:
    return [lines.size > 0 and not lines.has_adjacent_last_axis for lines in matrices.lines(scheme.blueprint)]


def schedule_skinny(schedule: Schedule, scheme: Scheme, matrices: Matrices) -> None:
    b, vector = scheme.blueprint, VECTOR_BYTES // scheme.types.stage.itemsize
    matrices = matrices.packed(schedule, b, packing(scheme, matrices))
    lhs, rhs, _, out = matrices.layouts
    tile, cluster = Size(*b.tile_size), 1 if matrices.part_stride else matrices.parts
    columns = tile.n * b.stage[1]
    grid = Dim3(matrices.block_counts(tile.m, columns).size)
    index = matrices.index_type(max(matrices.m + tile.m, matrices.n + columns, matrices.k + tile.k * b.slices))
    argument = matrices.tiles(tile.m, columns, index)
    config = SkinnyConfig(
        index=index,
        element=scheme.types.stage,
        accumulator=scheme.types.accumulator,
        bias=matrices.bias.layout.dtype if matrices.bias else None,
        out=out.dtype,
        rank=rank_of(argument),
        tile=tile,
        across=b.stage[1],
        slices=b.slices,
        k_major=b.rhs_layout == "col_major",
        lhs_aligned=has_whole_vectors(lhs, vector),
        rhs_aligned=has_whole_vectors(by_lines(rhs, b.rhs_layout), vector),
        check_rows=matrices.m % tile.m != 0,
        check_columns=matrices.n % columns != 0,
        check_k=math.gcd(matrices.k, matrices.share) % tile.k != 0,
        cluster=cluster,
        occupancy=b.occupancy,
    )
    spans = struct_of([("of", I64, (2, 2))], [(side.span.start, side.span.stop) for side in (lhs, rhs)])
    block = Dim3(PLANE, config.units // PLANE)
    geometry = Geometry(grid, block, shared_bytes(scheme, cluster), Dim3(cluster) if cluster > 1 else None)
    schedule.add("matmul.skinny.skinny", geometry, *matrices.pointers, argument, spans, C=config)
