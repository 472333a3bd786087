"""The compact schedule, for small matrices that lie close together: its rules, constants and launch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from workbench.core.axes import Axis, axes_argument, positions
from workbench.core.dtypes import DType, short_name, struct_of
from workbench.core.launch import Dim3, Geometry, Schedule
from workbench.core.layouts import VECTOR_BYTES, Layout, ceil_div, round_up
from workbench.core.targets import MAX_GRID, PLANE, Target
from workbench.ops.copies import schedule_copies
from workbench.ops.matmul.blueprint import Blueprint
from workbench.ops.matmul.direct import Patch, direct_rules, schedule_direct
from workbench.ops.matmul.layered import schedule_layered
from workbench.ops.matmul.matrices import Matrices
from workbench.ops.matmul.scheme import LINE_BYTES, MMA_BYTES, Scheme, Size

MAX_TILE = 64  # rows or columns of a plane
_UNROLLED = 512  # instructions, about


@dataclass(frozen=True)
class Span:
    """A cube's share of one operand, in elements."""

    matrix_stride: int
    row_stride: int
    column_stride: int
    length: int
    aligned: bool  # to 16 bytes, in every cube
    swizzled: bool
    start: int  # of its image in shared memory, in bytes
    stop: int


class Share(NamedTuple):
    """What a cube takes: whole matrices along the last batch axis, or rows of one."""

    matrices: int
    rows: int
    axes: list[Axis]  # over the cubes
    last: Axis  # of the batch
    spans: list[Span]  # of lhs, rhs and out

    @property
    def shared_bytes(self) -> int:
        return self.spans[-1].stop


@dataclass(frozen=True)
class CompactConfig:
    index: DType
    element: DType
    accumulator: DType
    bias: DType | None
    rank: int
    units: int
    tile: str
    tile_size: Size
    steps_at_once: int
    matrices: int
    rows: int
    n: int
    k: int
    whole: bool  # whether `rows` are all
    lhs: Patch
    rhs: Patch
    bias_access: Patch
    out: Patch
    lhs_span: Span
    rhs_span: Span
    out_span: Span

    def __str__(self) -> str:
        return (
            f"{self.matrices} of {self.rows}x{self.n}x{self.k} for each cube, by {self.tile} tiles of "
            f"{'x'.join(map(str, self.tile_size))} in {short_name(self.accumulator)}; {short_name(self.index)} index"
        )


def compact_rules(scheme: Scheme, target: Target) -> Iterator[str]:
    b, (m, n, _) = scheme.blueprint, scheme.blueprint.tile_size
    if b.tile not in ("register", "mma") or (b.tile == "mma" and not scheme.types.sums_halves):
        yield (
            "the compact schedule has a register tile, and an mma tile that sums two operands of f16 or bf16 in f32. "
            f"These are {scheme.types}. Use tile='register'."
        )
    size = (min(round_up(m, 16), MAX_TILE), min(round_up(n, 8), MAX_TILE), MMA_BYTES // 2)
    if b.tile == "mma" and b.tile_size != size:
        yield (
            f"a compact mma tile has up to {MAX_TILE}x{MAX_TILE} outputs, in one layer of 16x8x16 instructions, but "
            f"tile_size is {b.tile_size}. Use tile_size={size}."
        )
    if b.tile == "register":
        yield from direct_rules(scheme, target)


def plain_twin(b: Blueprint) -> Blueprint:
    """It has the same bits, and takes any operands."""
    kept = Blueprint(tile_size=b.tile_size, out_dtype=b.out_dtype, transposed=b.transposed, folded=b.folded)
    return kept.replace(tile="mma", stage=(1, 1)) if b.tile == "mma" else kept.replace(schedule="direct")


def cube_share(scheme: Scheme, matrices: Matrices, target: Target) -> Share | None:
    """None if that would not fit, or would be mostly gaps. The output must be dense."""
    b, (lhs, rhs, bias, out) = scheme.blueprint, matrices.layouts
    if not (0 < matrices.k <= target.shared_bytes and out.size):  # a deeper one fits by being broadcast
        return None
    (m, n, _), (*outer, last) = b.tile_size, matrices.batch_axes()
    down, wanted = ceil_div(matrices.m, m), max(math.prod(b.stage) * b.partition[0] // ceil_div(matrices.n, n), 1)
    count, rows = max(wanted // down, 1) if last.extent > 1 else 1, min(wanted * m, matrices.m)
    axes = [
        *(Axis(axis.extent, (*axis.strides, 0, 0)) for axis in outer),
        Axis(last.extent, (*last.strides, 1, 0)).in_steps_of(count),
        Axis(matrices.m, (lhs.strides[-2], 0, bias.strides[-2], out.strides[-2], 0, 1)).in_steps_of(rows),
    ]
    spans: list[Span] = []
    for operand, layout, height in ((0, lhs, rows), (1, rhs, matrices.k), (3, out, rows)):
        own = Layout((count, height, layout.shape[-1]), (last.strides[operand], *layout.strides[-2:]), layout.dtype)
        size, length, start = layout.dtype.itemsize, len(own.span), spans[-1].stop if spans else 0
        if own.span.start < 0 or length * size > 2 * own.distinct_bytes:
            return None
        steps = (axis.strides[operand] * size for axis in axes if axis.extent > 1)
        aligned = math.gcd(layout.alignment, *steps) == VECTOR_BYTES
        swizzled = b.tile == "mma" and max(own.byte_strides[1:]) % MMA_BYTES == 0
        stop = start + round_up(length * size + VECTOR_BYTES * (not aligned), LINE_BYTES)
        spans.append(Span(own.strides[0], own.strides[1], own.strides[2], length, aligned, swizzled, start, stop))
    fits = spans[-1].stop <= target.shared_bytes and positions(axes) <= MAX_GRID[0]
    return Share(count, rows, axes, last, spans) if fits else None


def patches_of(b: Blueprint, matrices: Matrices) -> list[Patch]:
    """Of lhs, rhs, bias and out. In an mma tile, a lane holds pairs."""
    m, n, k = b.tile_size
    heights, widths = ((1, 2, 1, 1), (2, 1, 1, 2)) if b.tile == "mma" else ((m, k, m, m), (k, n, n, n))
    return [*map(Patch.of, matrices.layouts, heights, widths)]


def schedule_compact(schedule: Schedule, scheme: Scheme, matrices: Matrices) -> None:
    b, out = scheme.blueprint, matrices.out
    dense = Layout.dense(out.layout.shape, out.layout.dtype)
    staged = matrices if out.layout.is_contiguous else replace(matrices, out=out.seen_as(dense))
    if not (share := cube_share(scheme, staged, schedule.target)):
        plain = schedule_layered if b.tile == "mma" else schedule_direct
        return plain(schedule, replace(scheme, blueprint=plain_twin(b)), matrices)
    if staged is not matrices:
        schedule_compact(schedule, scheme, replace(matrices, out=(result := schedule.allocate(dense))))
        return schedule_copies(schedule, (result, out))

    tile, bias = Size(*b.tile_size), matrices.layouts[2]
    patches = patches_of(b, matrices)
    index = matrices.index_type(max(matrices.m, share.last.extent))
    cubes = axes_argument(share.axes, index)
    fields = [("axes", cubes.dtype), ("bias_strides", index, (3,)), ("matrices", index), ("m", index)]
    argument = struct_of(fields, cubes, (share.last.strides[2], *bias.strides[-2:]), share.last.extent, matrices.m)
    config = CompactConfig(
        index=index,
        element=scheme.precision.stage,
        accumulator=scheme.precision.accumulator,
        bias=scheme.precision.bias,
        rank=len(cubes["axis"]),
        units=scheme.compute_planes * PLANE,
        tile=str(b.tile),
        tile_size=tile,
        steps_at_once=max(_UNROLLED // (math.prod(tile) // scheme.tile_units + tile.m + tile.n), 1),
        matrices=share.matrices,
        rows=share.rows,
        n=matrices.n,
        k=matrices.k,
        whole=share.rows == matrices.m,
        lhs=patches[0],
        rhs=patches[1],
        bias_access=patches[2],
        out=patches[3],
        lhs_span=share.spans[0],
        rhs_span=share.spans[1],
        out_span=share.spans[2],
    )
    geometry = Geometry(Dim3(positions(share.axes)), Dim3(PLANE, scheme.compute_planes), share.shared_bytes)
    return schedule.add("matmul.compact.compact", geometry, *matrices.pointers, argument, C=config)
