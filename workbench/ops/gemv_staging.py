"""The tiling of the staged GEMV: how it is chosen, and how its stages lie in shared memory."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

from workbench.core.axes import Axis, axes_argument, positions
from workbench.core.dtypes import DType, struct_of
from workbench.core.errors import InvalidConfig
from workbench.core.launch import Dim3, Geometry, Operand, Schedule
from workbench.core.layouts import VECTOR_BYTES, ceil_div, power_of_two_above, power_of_two_below, round_up
from workbench.core.targets import PLANE, SCHEDULERS, Target

GROUP = 8  # steps of a chain that a lane fetches at once
MAX_ROWS = 16  # that share one pass over the weights

# Fitted to sweeps on an H200.
RING_BYTES = 140_000  # of all the cubes on an SM
SMALLEST_STAGE, LARGEST_STAGE = 10_000, 20_000
CUBE_BYTES = 8_192
MANY_COLUMNS, LONG_LINE_BYTES = 96, 6_000  # of an SM, and of a column
WIDE_BYTES = 128  # of an SM's columns
RUN_COLUMNS = 128  # read side by side from weights that are contiguous in n


@dataclass(frozen=True)
class GemvTiling:
    rows: int  # of one lane
    columns: int  # of one lane
    row_planes: int
    column_planes: int
    loader_planes: int  # with none, the planes that compute also load
    depth: int  # elements of k in a stage
    stages: int

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if not isinstance(value, numbers.Integral) or int(value) < 0:
                raise InvalidConfig(f"{name}={value!r}, but a tiling counts things. Use an integer, 0 or more.")
            object.__setattr__(self, name, int(value))

    def validate(self, width: int) -> None:
        if 0 in (self.rows, self.row_planes, self.column_planes) or self.stages < 2:
            raise InvalidConfig(f"{self} needs at least one row, one plane each way and two stages.")
        if self.columns not in (1, 2, 4):
            raise InvalidConfig(f"columns={self.columns} does not make one access. Use 1, 2 or 4.")
        if self.depth == 0 or self.depth % (GROUP * width):
            raise InvalidConfig(
                f"depth={self.depth} does not hold whole groups of {GROUP} steps of {width} chains. "
                f"Use a multiple of {GROUP * width}."
            )


class Lines(NamedTuple):
    """A product as loops over lines of k. Strides are those of (lhs, rhs, out)."""

    lhs: Operand
    rhs: Operand
    out: Operand
    batches: Sequence[Axis]
    rows: Axis
    columns: Axis
    index_type: DType

    @property
    def k(self) -> int:
        return self.lhs.layout.shape[-1]

    @property
    def k_major(self) -> bool:
        """Whether rhs is contiguous along k; if not, it is along the columns."""
        return self.rhs.layout.strides[-1] == 1 or self.k <= 1


class _Tile(NamedTuple):
    """One operand's part of a stage, in elements."""

    pitch: int
    size: int
    aligned: bool


def _tile(operand: Operand, lines: int, length: int, stride: int, origins: Sequence[int], run: int) -> _Tile:
    """Lay out `lines` lines, `stride` apart in global memory, of which a plane reads `run` elements side by side.

    Copies move aligned 16-byte pieces, so the pitch keeps each line's misalignment. Apart from that it is an odd
    number of runs, which puts neighbouring lines in different banks.
    """
    piece = VECTOR_BYTES // operand.layout.dtype.itemsize
    aligned = operand.layout.alignment == VECTOR_BYTES and math.gcd(piece, stride, *origins) == piece
    run = max(run, piece)
    pitch = (ceil_div(length + (0 if aligned else piece), run) | 1) * run + stride % piece
    return _Tile(pitch, round_up(lines * pitch + (0 if aligned else piece), piece), aligned)


def _block_axes(lines: Lines, width: int, tiling: GemvTiling) -> tuple[list[Axis], int, int]:
    """The loops over cubes, with two more strides for their first row and column; and a cube's extents."""
    rows = tiling.rows * tiling.row_planes
    columns = tiling.columns * tiling.column_planes * PLANE // width
    axes = [
        *(Axis(axis.extent, (*axis.strides, 0, 0)) for axis in lines.batches),
        Axis(lines.columns.extent, (*lines.columns.strides, 0, 1)).in_steps_of(columns),
        Axis(lines.rows.extent, (*lines.rows.strides, 1, 0)).in_steps_of(rows),  # fastest: they share rhs in L2
    ]
    return axes, rows, columns


def _tiles(lines: Lines, width: int, tiling: GemvTiling) -> tuple[_Tile, _Tile]:
    axes, rows, columns = _block_axes(lines, width, tiling)
    lhs_origins, rhs_origins = ([axis.strides[side] for axis in axes if axis.extent > 1] for side in (0, 1))
    lhs = _tile(lines.lhs, rows, tiling.depth, lines.rows.strides[0], lhs_origins, 1)
    if lines.k_major:
        run = 2 * width if width == 8 else width  # ldmatrix takes two steps at once
        return lhs, _tile(lines.rhs, columns, tiling.depth, lines.columns.strides[1], rhs_origins, run)
    run = tiling.columns * PLANE // width
    return lhs, _tile(lines.rhs, tiling.depth, columns, lines.rhs.layout.strides[-1], rhs_origins, run)


def _stage_bytes(lines: Lines, width: int, tiling: GemvTiling) -> int:
    return sum(tile.size for tile in _tiles(lines, width, tiling)) * lines.out.layout.dtype.itemsize


def cube_count(lines: Lines, width: int, tiling: GemvTiling) -> int:
    return positions(_block_axes(lines, width, tiling)[0])


def choose_tiling(lines: Lines, width: int, target: Target) -> GemvTiling:
    """Give every scheduler a plane first; then share what lanes and planes read; then keep enough bytes in flight."""
    itemsize, slots, k = lines.out.layout.dtype.itemsize, PLANE // width, max(lines.k, 1)
    m, n = min(lines.rows.extent, MAX_ROWS), lines.columns.extent
    load = positions(lines.batches) * ceil_div(lines.rows.extent, m) * n / target.multiprocessors  # columns of an SM
    planes = load / slots  # of an SM, with one sum to a lane
    if m == 1 and lines.k_major and load > MANY_COLUMNS and k * itemsize > LONG_LINE_BYTES:
        # The cubes cannot all be resident with deep stages. Small ones pass in many waves, so the last costs little.
        tiling = GemvTiling(1, 1, 1, 1, 2 if width >= 8 else 4, max(128 * width, 512 // itemsize), 4)
        return _shrunk_to_fit(lines, width, tiling, target)
    crowded = m == 1 and planes > 2.5 * SCHEDULERS  # the planes hide each other's loading

    sums = power_of_two_below(1.2 * m * planes / SCHEDULERS)  # that a lane can take, with no scheduler left idle
    most_rows = max(power_of_two_above(math.sqrt(sums)), min(sums, 4) if width < 8 else 1, ceil_div(m, 8))
    row_planes = ceil_div(m, min(most_rows, 8))
    rows = ceil_div(m, row_planes)

    # A cube's columns: enough to be worth its launch and to read long runs, but not so many that SMs stay empty.
    wanted = max(CUBE_BYTES // (k * itemsize), slots * (2 if crowded else 1), 1 if lines.k_major else RUN_COLUMNS)
    widest = min(power_of_two_below(1.5 * load), power_of_two_above(n))
    columns = 4 if m > 1 else max(min(wanted, widest) // (8 * slots), 1 if lines.k_major else 2)
    columns = power_of_two_below(min(columns, 4, sums / rows, widest / slots))
    wanted = max(wanted, slots * columns * SCHEDULERS // row_planes) if m > 1 else wanted
    span = max(min(wanted, widest), 1 if lines.k_major else VECTOR_BYTES // itemsize)
    column_planes = power_of_two_below(min(span / (slots * columns), 8 / row_planes))
    cube_columns = slots * columns * column_planes

    # All of an SM's cubes should fit at once, which spares the grid a thin last wave.
    ring = min(RING_BYTES, target.shared_bytes * 3 // 4) / math.ceil(load / cube_columns)
    step = (cube_columns + m) * itemsize  # bytes for each k
    steps = 32 if 64 * width * step <= 1.5 * ring < 128 * width * step else 64  # of a chain; fewer if that just fits
    shallowest = max(256 // itemsize, steps * width // m) if lines.k_major else SMALLEST_STAGE // step
    deepest = min(ring / 3, LARGEST_STAGE * (1 if m == 1 and (lines.k_major or width < 8) else 1.7)) / step
    depth = min(power_of_two_below(max(min(deepest, k / 3), shallowest)), power_of_two_above(k))
    depth = max(depth, GROUP * width)
    stages = min(max(int(ring / (depth * step)), 2 if lines.k_major else 3), 3 if depth * step > 16_000 else 4)

    loader_planes = (
        0 if crowded and (lines.k_major or k <= depth) else 2 if lines.k_major or column_planes < 4 or m > 1 else 4
    )
    if m == 1 and not lines.k_major and load * itemsize > WIDE_BYTES and k > 2 * depth:
        # Bound by memory, not by the chains: thinner stages, and more of them, keep it busier.
        depth, stages = depth if column_planes > 1 else max(depth // 2, GROUP * width), 4
        column_planes = ceil_div(column_planes, 2)
    tiling = GemvTiling(rows, columns, row_planes, column_planes, loader_planes, depth, stages)
    return _shrunk_to_fit(lines, width, tiling, target)


def _shrunk_to_fit(lines: Lines, width: int, tiling: GemvTiling, target: Target) -> GemvTiling:
    least = {"depth": GROUP * width, "stages": 2, "column_planes": 1, "columns": 1, "row_planes": 1, "rows": 1}
    for name, limit in least.items():
        while (
            getattr(tiling, name) > limit and tiling.stages * _stage_bytes(lines, width, tiling) > target.shared_bytes
        ):
            tiling = replace(tiling, **{name: ceil_div(getattr(tiling, name), 2)})
    return tiling


def schedule_staged(schedule: Schedule, lines: Lines, width: int, tiling: GemvTiling) -> None:
    tiling.validate(width)
    axes, _, _ = _block_axes(lines, width, tiling)
    cubes = axes_argument(axes, lines.index_type)
    lhs, rhs = _tiles(lines, width, tiling)
    buffers = max(1, min(tiling.stages, ceil_div(lines.k, tiling.depth)))
    geometry = Geometry(
        Dim3(positions(axes)),
        Dim3(PLANE, tiling.row_planes * tiling.column_planes + tiling.loader_planes),
        buffers * _stage_bytes(lines, width, tiling),
    )
    sizes = (
        *(lines.rows.extent, lines.columns.extent, lines.k),
        lines.rows.strides[0],
        lines.columns.strides[1] if lines.k_major else lines.rhs.layout.strides[-1],
        *(lines.rows.strides[2], lines.columns.strides[2]),
        *(lines.lhs.layout.span.start, lines.lhs.layout.span.stop),
        *(lines.rhs.layout.span.start, lines.rhs.layout.span.stop),
    )
    schedule.add(
        "gemv_staged.gemv_staged",
        geometry,
        *(lines.lhs, lines.rhs, lines.out),
        struct_of([("sizes", lines.index_type, (len(sizes),))], sizes),
        cubes,
        T=lines.out.layout.dtype,
        Index=lines.index_type,
        RANK=len(cubes["axis"]),
        WIDTH=width,
        K_MAJOR=lines.k_major,
        **{name.upper(): value for name, value in vars(tiling).items()},
        **{f"LHS_{name.upper()}": value for name, value in lhs._asdict().items()},
        **{f"RHS_{name.upper()}": value for name, value in rhs._asdict().items()},
    )
