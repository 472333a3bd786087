"""The tiling of the staged GEMV kernel: how it is chosen, and how its stages lie in shared memory.

The kernel streams both operands through a ring of stages with cp.async. Each lane runs one fma chain for each of a few
outputs, so a warp has 32 / width slots of outputs side by side.
"""

import math
import numbers
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

from workbench.core.axes import Axis, axes_argument, axes_of, positions
from workbench.core.dtypes import struct_of
from workbench.core.errors import InvalidConfig
from workbench.core.launch import Dim3, Geometry, Operand, Schedule
from workbench.core.layouts import VECTOR_BYTES, ceil_div, index_type, power_of_two_above, power_of_two_below, round_up
from workbench.core.targets import SCHEDULERS, WARP_SIZE, Target

GROUP = 8  # steps of a chain that a lane fetches at once
MAX_ROWS = 16  # the most rows that share one pass over the weights
NO_AXIS = Axis(1, (0, 0, 0))
_OVERSHOOT = 2**16  # how far past K or N a kernel may count

# Fitted to sweeps on an H200.
RING_BYTES = 140_000  # shared memory for the stages of all the blocks on an SM
SMALLEST_STAGE, LARGEST_STAGE = 10_000, 20_000  # in bytes
BLOCK_BYTES = 8_192  # the least weights that make a block worth launching
MANY_COLUMNS, LONG_LINE_BYTES = 96, 6_000  # columns per SM, and bytes per column, above which blocks stay small
WIDE_BYTES = 128  # an SM whose columns are wider than this is bound by memory
RUN_COLUMNS = 128  # columns to read side by side from weights that are contiguous in n


@dataclass(frozen=True)
class GemvTiling:
    """The sizes of the staged GEMV kernel. They affect its speed, but never its bits. A plane is a warp."""

    rows: int  # outputs per lane along m
    columns: int  # outputs per lane along n
    row_planes: int
    column_planes: int
    loader_planes: int  # warps that only load; with 0, the warps that compute also load
    depth: int  # elements of k in a stage
    stages: int

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if not isinstance(value, numbers.Integral) or int(value) < 0:
                raise InvalidConfig(f"{name}={value!r}, but a tiling counts things. Use an integer, 0 or more.")
            object.__setattr__(self, name, int(value))

    def validate(self, width: int) -> None:
        if 0 in (self.rows, self.row_planes, self.column_planes) or self.stages < 2:
            raise InvalidConfig(f"{self} needs at least one row, one warp each way and two stages.")
        if self.columns not in (1, 2, 4):
            raise InvalidConfig(f"columns={self.columns} does not make one access. Use 1, 2 or 4.")
        if self.depth == 0 or self.depth % (GROUP * width):
            raise InvalidConfig(
                f"depth={self.depth} does not hold whole groups of {GROUP} steps of {width} chains. "
                f"Use a multiple of {GROUP * width}."
            )


class GemvLoops:
    """A product as loops over its outputs, each of which is the dot product of a line of lhs and a line of rhs.

    lhs and rhs have the shape (*out, K). An axis holds the strides of (lhs, rhs, out). Columns share their line of lhs,
    and rows their line of rhs.
    """

    def __init__(self, lhs: Operand, rhs: Operand, out: Operand) -> None:
        self.lhs, self.rhs, self.out, self.k = lhs, rhs, out, lhs.layout.shape[-1]
        layouts = (lhs.layout, rhs.layout, out.layout)
        self.columns, self.others = _take_shared(axes_of(layouts, range(len(out.layout.shape))), operand=0)
        self.rows, self.batches = _take_shared(self.others, operand=1)
        self.index = index_type(*layouts, count=max(self.k, out.layout.size) + _OVERSHOOT)
        self.k_major = rhs.layout.has_adjacent_last_axis  # otherwise rhs is contiguous along the columns


def _take_shared(axes: list[Axis], operand: int) -> tuple[Axis, list[Axis]]:
    """The longest axis along which `operand` is broadcast, and the other axes."""
    shared = max((axis for axis in axes if axis.strides[operand] == 0), default=NO_AXIS)
    return shared, [axis for axis in axes if axis is not shared]


class _Tile(NamedTuple):
    """The layout of one operand's part of a stage. `pitch` and `size` count elements."""

    pitch: int
    size: int
    aligned: bool


def _tile(operand: Operand, lines: int, length: int, stride: int, origins: Sequence[int], run: int) -> _Tile:
    """Lay out `lines` lines, `stride` apart in global memory, of which a warp reads `run` elements side by side.

    Copies move aligned 16-byte pieces, so the pitch keeps each line's misalignment. Apart from that it is an odd
    number of runs, which puts neighbouring lines in different banks.
    """
    piece = VECTOR_BYTES // operand.layout.dtype.itemsize
    aligned = operand.layout.alignment == VECTOR_BYTES and math.gcd(piece, stride, *origins) == piece
    run = max(run, piece)
    pitch = (ceil_div(length + (0 if aligned else piece), run) | 1) * run + stride % piece
    return _Tile(pitch, round_up(lines * pitch + (0 if aligned else piece), piece), aligned)


def _block_axes(loops: GemvLoops, width: int, tiling: GemvTiling) -> tuple[list[Axis], int, int]:
    """The loops over the grid's blocks, and a block's rows and columns.

    Each axis has two extra strides, which give the block's first row and first column.
    """
    rows = tiling.rows * tiling.row_planes
    columns = tiling.columns * tiling.column_planes * WARP_SIZE // width
    axes = [
        *(Axis(axis.extent, (*axis.strides, 0, 0)) for axis in loops.batches),
        Axis(loops.columns.extent, (*loops.columns.strides, 0, 1)).in_steps_of(columns),
        Axis(loops.rows.extent, (*loops.rows.strides, 1, 0)).in_steps_of(rows),  # fastest: they share rhs in L2
    ]
    return axes, rows, columns


def _tiles(loops: GemvLoops, width: int, tiling: GemvTiling) -> tuple[_Tile, _Tile]:
    axes, rows, columns = _block_axes(loops, width, tiling)
    lhs_origins, rhs_origins = ([axis.strides[side] for axis in axes if axis.extent > 1] for side in (0, 1))
    lhs = _tile(loops.lhs, rows, tiling.depth, loops.rows.strides[0], lhs_origins, 1)
    if loops.k_major:
        run = 2 * width if width == 8 else width  # ldmatrix takes two steps at once
        return lhs, _tile(loops.rhs, columns, tiling.depth, loops.columns.strides[1], rhs_origins, run)
    run = tiling.columns * WARP_SIZE // width
    return lhs, _tile(loops.rhs, tiling.depth, columns, loops.rhs.layout.strides[-1], rhs_origins, run)


def _stage_bytes(loops: GemvLoops, width: int, tiling: GemvTiling) -> int:
    return sum(tile.size for tile in _tiles(loops, width, tiling)) * loops.out.layout.dtype.itemsize


def block_count(loops: GemvLoops, width: int, tiling: GemvTiling) -> int:
    return positions(_block_axes(loops, width, tiling)[0])


def choose_tiling(loops: GemvLoops, width: int, target: Target) -> GemvTiling:
    """Gives every warp scheduler a warp first, then reuses loads across outputs, then keeps enough bytes in flight."""
    itemsize, slots, k = loops.out.layout.dtype.itemsize, WARP_SIZE // width, max(loops.k, 1)
    m, n = min(loops.rows.extent, MAX_ROWS), loops.columns.extent
    load = positions(loops.batches) * ceil_div(loops.rows.extent, m) * n / target.multiprocessors  # columns per SM
    warps = load / slots  # warps per SM, if each lane has one sum
    if m == 1 and loops.k_major and load > MANY_COLUMNS and k * itemsize > LONG_LINE_BYTES:
        # The blocks cannot all be resident with deep stages. Small ones pass in many waves, so the last costs little.
        tiling = GemvTiling(1, 1, 1, 1, 2 if width >= 8 else 4, max(128 * width, 512 // itemsize), 4)
        return _shrunk_to_fit(loops, width, tiling, target)
    crowded = m == 1 and warps > 2.5 * SCHEDULERS  # enough warps to hide each other's loads

    sums = power_of_two_below(1.2 * m * warps / SCHEDULERS)  # sums per lane that leave no scheduler idle
    most_rows = max(power_of_two_above(math.sqrt(sums)), min(sums, 4) if width < 8 else 1, ceil_div(m, 8))
    row_planes = ceil_div(m, min(most_rows, 8))
    rows = ceil_div(m, row_planes)

    # A block's columns: enough to be worth its launch and to read long runs, but not so many that SMs stay empty.
    wanted = max(BLOCK_BYTES // (k * itemsize), slots * (2 if crowded else 1), 1 if loops.k_major else RUN_COLUMNS)
    widest = min(power_of_two_below(1.5 * load), power_of_two_above(n))
    columns = 4 if m > 1 else max(min(wanted, widest) // (8 * slots), 1 if loops.k_major else 2)
    columns = power_of_two_below(min(columns, 4, sums / rows, widest / slots))
    wanted = max(wanted, slots * columns * SCHEDULERS // row_planes) if m > 1 else wanted
    span = max(min(wanted, widest), 1 if loops.k_major else VECTOR_BYTES // itemsize)
    column_planes = power_of_two_below(min(span / (slots * columns), 8 / row_planes))
    block_columns = slots * columns * column_planes

    # All of an SM's blocks should fit at once, which spares the grid a thin last wave.
    ring = min(RING_BYTES, target.shared_bytes * 3 // 4) / math.ceil(load / block_columns)
    step = (block_columns + m) * itemsize  # bytes for each k
    # A chain takes 64 steps in each stage, or 32 if only that fits.
    steps = 32 if 64 * width * step <= 1.5 * ring < 128 * width * step else 64
    shallowest = max(256 // itemsize, steps * width // m) if loops.k_major else SMALLEST_STAGE // step
    deepest = min(ring / 3, LARGEST_STAGE * (1 if m == 1 and (loops.k_major or width < 8) else 1.7)) / step
    depth = min(power_of_two_below(max(min(deepest, k / 3), shallowest)), power_of_two_above(k))
    depth = max(depth, GROUP * width)
    stages = min(max(int(ring / (depth * step)), 2 if loops.k_major else 3), 3 if depth * step > 16_000 else 4)

    loader_planes = (
        0 if crowded and (loops.k_major or k <= depth) else 2 if loops.k_major or column_planes < 4 or m > 1 else 4
    )
    if m == 1 and not loops.k_major and load * itemsize > WIDE_BYTES and k > 2 * depth:
        # Bound by memory, not by the chains: thinner stages, and more of them, keep it busier.
        depth, stages = depth if column_planes > 1 else max(depth // 2, GROUP * width), 4
        column_planes = ceil_div(column_planes, 2)
    tiling = GemvTiling(rows, columns, row_planes, column_planes, loader_planes, depth, stages)
    return _shrunk_to_fit(loops, width, tiling, target)


def _shrunk_to_fit(loops: GemvLoops, width: int, tiling: GemvTiling, target: Target) -> GemvTiling:
    """Halves the tiling's sizes, the cheapest to lose first, until its stages fit in shared memory."""
    least = {"depth": GROUP * width, "stages": 2, "column_planes": 1, "columns": 1, "row_planes": 1, "rows": 1}
    for name, limit in least.items():
        while (
            getattr(tiling, name) > limit and tiling.stages * _stage_bytes(loops, width, tiling) > target.shared_bytes
        ):
            tiling = replace(tiling, **{name: ceil_div(getattr(tiling, name), 2)})
    return tiling


def schedule_staged(schedule: Schedule, loops: GemvLoops, width: int, tiling: GemvTiling) -> None:
    axes, _, _ = _block_axes(loops, width, tiling)
    blocks = axes_argument(axes, loops.index)
    lhs, rhs = _tiles(loops, width, tiling)
    buffers = max(1, min(tiling.stages, ceil_div(loops.k, tiling.depth)))
    geometry = Geometry(
        Dim3(positions(axes)),
        Dim3(WARP_SIZE, tiling.row_planes * tiling.column_planes + tiling.loader_planes),
        buffers * _stage_bytes(loops, width, tiling),
    )
    sizes = (
        *(loops.rows.extent, loops.columns.extent, loops.k),
        loops.rows.strides[0],
        loops.columns.strides[1] if loops.k_major else loops.rhs.layout.strides[-1],
        *(loops.rows.strides[2], loops.columns.strides[2]),
        *(loops.lhs.layout.span.start, loops.lhs.layout.span.stop),
        *(loops.rhs.layout.span.start, loops.rhs.layout.span.stop),
    )
    schedule.add(
        "gemv_staged.gemv_staged",
        geometry,
        *(loops.lhs, loops.rhs, loops.out),
        struct_of([("sizes", loops.index, (len(sizes),))], sizes),
        blocks,
        T=loops.out.layout.dtype,
        Index=loops.index,
        RANK=len(blocks["axis"]),
        WIDTH=width,
        K_MAJOR=loops.k_major,
        **{name.upper(): value for name, value in vars(tiling).items()},
        **{f"LHS_{name.upper()}": value for name, value in lhs._asdict().items()},
        **{f"RHS_{name.upper()}": value for name, value in rhs._asdict().items()},
    )
