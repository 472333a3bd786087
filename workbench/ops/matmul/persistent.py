"""The persistent schedule, with Hopper's TMA and wgmma: its rules, constants, tensor maps and launch."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from workbench.core.cubes import CubeOrder
from workbench.core.dtypes import BF16, F16, F32, U64, DType, short_name, struct_of
from workbench.core.errors import InvalidConfig
from workbench.core.launch import NULL, Dim3, Geometry, Mapped, Operand, Schedule
from workbench.core.layouts import VECTOR_BYTES, Layout, ceil_div, round_up
from workbench.core.precision import Precision
from workbench.core.stages import Major, StageLayout
from workbench.core.targets import MAX_CLUSTER, MAX_THREADS, PLANE, REGISTERS, RESERVED_SHARED, SCHEDULERS, Target
from workbench.core.tensor_maps import DESCRIPTOR, MAX_BOX, Tiling
from workbench.ops.matmul.direct import schedule_direct
from workbench.ops.matmul.matrices import Matrices, by_lines, has_whole_vectors, rank_of, widest_vector
from workbench.ops.matmul.scheme import LINE_BYTES, MMA_BYTES, WARPGROUP, Scheme, Side, Size

ROWS = 64  # of a wgmma
COLUMNS = (16, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256)
PLANE_ROWS = ROWS * PLANE // WARPGROUP
MAX_EXTENT = 2**31 - 2**12  # a box's corner is an i32
_SPARE_REGISTERS = 30  # of a unit, beside its accumulators
_WRITER_BYTES = 2 * PLANE_ROWS * LINE_BYTES  # of a plane

LAYERS: dict[str, Any] = {  # the fields that go with the schedule
    "tile": "wgmma",
    "lhs_loader": "tma",
    "rhs_loader": "tma",
    "lhs_swizzle": LINE_BYTES,
    "rhs_swizzle": LINE_BYTES,
}


@dataclass(frozen=True)
class Boxes:
    """How TMA fills one operand's stages. A line is a row of lhs or a column of rhs."""

    stage: StageLayout
    start: int
    k_major: bool
    lines: int
    sharers: int  # cubes of a cluster that need the same lines, and each load a share for all
    loaded: int  # lines; fewer if the whole operand has fewer, since TMA is slow to fill in zeros

    @staticmethod
    def of(side: Side, start: int, lines: int, sharers: int, extent: int) -> "Boxes":
        loaded = min(round_up(extent, 8), lines) if side.k_major and sharers == 1 else side.stage.bytes // LINE_BYTES
        return Boxes(side.stage, start, side.k_major, lines, sharers, loaded)

    @property
    def box_lines(self) -> int:
        """Of 128 bytes."""
        return (self.loaded if self.k_major else self.stage.run) // self.sharers


@dataclass(frozen=True)
class PersistentConfig:
    index: DType
    element: DType
    bias: DType | None
    out: DType
    rank: int
    consumers: int  # warpgroups
    across: int  # of them, side by side along n
    partition: int  # tiles of each, one below another
    tile_n: int
    stages: int
    lhs: Boxes
    rhs: Boxes
    scratch_start: int
    by_tma: bool  # which writer
    adjacent: bool  # whether the columns of out are
    access: int  # elements of one store by the plane writer
    global_order: CubeOrder
    occupancy: int

    @property
    def units(self) -> int:
        return self.consumers * WARPGROUP + PLANE

    @property
    def block(self) -> Size:
        return Size(self.lhs.lines, self.rhs.lines, self.lhs.stage.run)

    @property
    def out_columns(self) -> int:
        return writer_columns(self.out, self.tile_n)

    @property
    def barriers_start(self) -> int:
        return self.scratch_start + self.consumers * WARPGROUP // PLANE * _WRITER_BYTES

    def __str__(self) -> str:
        writer = "tma" if self.by_tma else f"{self.access} x {short_name(self.out)}"
        return (
            f"{'x'.join(map(str, self.block))} by wgmma in {self.stages} stages; lhs tma, "
            f"rhs tma, out {writer}; {self.global_order.name} order; {short_name(self.index)} index"
        )


def writer_columns(out: DType, tile_n: int) -> int:
    """That the writer moves at a time."""
    return math.gcd(LINE_BYTES // out.itemsize, tile_n)


def shared_bytes(scheme: Scheme, stages: int) -> int:
    """A stage has two mbarriers."""
    return stages * (staged_lines(scheme) * LINE_BYTES + 16) + scheme.compute_planes * _WRITER_BYTES


def tile_widths(rhs_layout: Major, across: int) -> tuple[int, ...]:
    """Across k, a tile starts with a box. So do the ones beside it, if there are so many `across`."""
    return tuple(n for n in COLUMNS if rhs_layout == "col_major" or across == 1 or n % ROWS == 0)


def staged_lines(scheme: Scheme) -> int:
    """Of a stage. Across k, TMA loads whole boxes."""
    return scheme.block.m + round_up(scheme.block.n, 1 if scheme.blueprint.rhs_layout == "col_major" else ROWS)


def takes_types(types: Precision) -> bool:
    return types.lhs == types.rhs in (F16, BF16, F32) and types.accumulator == F32


def persistent_rules(scheme: Scheme, target: Target) -> Iterator[str]:
    b, types = scheme.blueprint, scheme.types
    if target.capability != 90:
        yield f"the persistent schedule needs sm_90, but {target.name} is sm_{target.capability}. Use 'double_mma'."
    if wrong := [f"{name}={value!r}" for name, value in LAYERS.items() if getattr(b, name) != value]:
        yield f"the persistent schedule has TMA feed wgmma through swizzled stages. Use {', '.join(wrong)}."
    if scheme.writer == "unit":
        yield "the persistent schedule writes through shared memory. Use writer='tma' or writer='plane'."
    if not takes_types(types):
        yield f"the wgmma tile sums two operands of f16, bf16 or f32 in f32, but these are {types}. Use 'auto'."
    if types.stage == F32 and not b.tf32:
        yield "the wgmma tile would round f32 operands to tf32, with 10 bits of fraction. Pass tf32=True."
    across_k = (b.lhs_layout, b.rhs_layout) != ("row_major", "col_major")
    if across_k and types.stage == F32:
        yield "wgmma reads f32 along k. Use lhs_layout='row_major' and rhs_layout='col_major'; others are then packed."
    widths = tile_widths(b.rhs_layout, b.stage[1])
    size = (ROWS, min(widths, key=lambda n: abs(n - b.tile_size[1])), MMA_BYTES // types.stage.itemsize)
    if (b.tile_size, b.partition) != (size, partition := (b.partition[0], 1, LINE_BYTES // MMA_BYTES)):
        yield (
            f"a wgmma tile is one instruction, with n in {widths}, and a stage is {LINE_BYTES} bytes deep, but "
            f"tile_size is {b.tile_size} and partition is {b.partition}. Use tile_size={size}, partition={partition}."
        )
    if max(scheme.block[:2]) > MAX_BOX:
        yield f"TMA loads up to {MAX_BOX} lines, but a block is {scheme.block.m}x{scheme.block.n}. Use a smaller stage."
    if (warpgroups := math.prod(b.stage)) > (most := (MAX_THREADS - PLANE) // WARPGROUP):
        yield f"stage {b.stage} has {warpgroups} warpgroups, but a cube has room for {most}. Use a smaller stage."
    if scheme.stages < 2:
        yield "the persistent schedule has two buffers or more. Use stages=2."
    if math.prod(b.cluster) > MAX_CLUSTER or not set(b.cluster) <= {1, 2, 4}:
        yield f"a cluster has up to {MAX_CLUSTER} cubes, 1, 2 or 4 along an axis, not {b.cluster}. Use cluster=(2, 1)."
    if b.rhs_layout == "col_major" and scheme.block.n % (8 * b.cluster[0]):
        yield (
            f"the {b.cluster[0]} cubes in a column of the cluster each load a multiple of 8 lines of rhs, but a block "
            f"has {scheme.block.n}. Use cluster={(math.gcd(b.cluster[0], scheme.block.n // 8), b.cluster[1])}."
        )
    needed = b.partition[0] * b.tile_size[1] // 2 + _SPARE_REGISTERS
    if needed > (most := _registers(scheme)):
        yield (
            f"partition {b.partition} of {b.tile_size} needs {needed} registers, but a unit of stage {b.stage} at "
            f"occupancy {b.occupancy} has {most}. Use a smaller tile, partition, stage or occupancy."
        )
    if (needed := shared_bytes(scheme, scheme.stages)) > target.shared_bytes:
        cure = f"stages={fitting}" if (fitting := stages_that_fit(scheme, target)) > 1 else "a smaller stage"
        yield (
            f"{scheme.stages} stages of {'x'.join(map(str, scheme.block))} need {needed:,} bytes of shared memory, but "
            f"{target.name} allows {target.shared_bytes:,} per block. Use {cure}."
        )


def _registers(scheme: Scheme) -> int:
    """Of a unit, on the scheduler that has most planes."""
    planes = ceil_div(scheme.planes * scheme.blueprint.occupancy, SCHEDULERS)
    return min(REGISTERS // SCHEDULERS // PLANE // planes // 8 * 8, 232)


def stages_that_fit(scheme: Scheme, target: Target) -> int:
    room = (target.shared_bytes + RESERVED_SHARED) // scheme.blueprint.occupancy - RESERVED_SHARED
    fixed = shared_bytes(scheme, 0)
    return (room - fixed) // (shared_bytes(scheme, 1) - fixed)


def is_mappable(lines: Layout) -> bool:
    aligned = lines.line_alignment * lines.dtype.itemsize == VECTOR_BYTES
    reachable = min(lines.strides) >= 0 and _Steps.of(lines).extent <= MAX_EXTENT
    return lines.has_adjacent_last_axis and aligned and reachable


def lines_to_store(scheme: Scheme, out: Layout) -> Layout | None:
    """The output by rows or by columns, if TMA is to write it."""
    lines = by_lines(out, "row_major" if out.has_adjacent_last_axis else "col_major")
    whole = has_whole_vectors(lines, VECTOR_BYTES // out.dtype.itemsize)
    return lines if scheme.writer == "tma" and is_mappable(lines) and whole else None


def packing(scheme: Scheme, matrices: Matrices) -> list[int]:
    return [VECTOR_BYTES // x.dtype.itemsize * (not is_mappable(x)) for x in matrices.lines(scheme.blueprint)]


def reaches(matrices: Matrices) -> bool:
    """The kernel counts lines, k and blocks in 32 bits, whatever its index type."""
    blocks = matrices.block_counts(ROWS, min(COLUMNS)).size
    return max(matrices.m, matrices.n, matrices.k, blocks) <= MAX_EXTENT


def schedule_persistent(schedule: Schedule, scheme: Scheme, matrices: Matrices) -> None:
    if not matrices.k:
        return schedule_direct(schedule, scheme, matrices)
    b, block, (lhs_side, rhs_side) = scheme.blueprint, scheme.block, scheme.sides
    if not reaches(matrices):
        raise InvalidConfig(
            f"the persistent schedule counts lines and blocks up to {MAX_EXTENT:,}, which is too few for "
            f"{matrices.batches * matrices.parts:,} x {matrices.m:,} x {matrices.n:,} outputs with K of "
            f"{matrices.k:,}. Use 'auto'."
        )
    matrices = matrices.packed(schedule, b, packing(scheme, matrices))
    lhs, rhs, out = matrices.lhs, matrices.rhs, matrices.out
    stored_lines = lines_to_store(scheme, out.layout)

    counts = matrices.block_counts(block.m * b.cluster[0], block.n * b.cluster[1])
    index = matrices.index_type(counts.size)
    lhs_steps, rhs_steps = _Steps.of(lhs.layout), _Steps.of(rhs.layout)
    out_steps = _Steps.of(out.layout, matrices.parts, matrices.part_stride)
    layouts = [lhs_steps.counted(lhs.layout), rhs_steps.counted(rhs.layout), matrices.layouts[2]]
    stepped = replace(matrices, part_stride=matrices.part_stride // out_steps.stride)
    argument = stepped.argument(counts, index, [*layouts, out_steps.counted(out.layout, whole=True)])
    config = PersistentConfig(
        index=index,
        element=scheme.precision.stage,
        bias=scheme.precision.bias,
        out=out.layout.dtype,
        rank=rank_of(argument),
        consumers=math.prod(b.stage),
        across=b.stage[1],
        partition=b.partition[0],
        tile_n=b.tile_size[1],
        stages=scheme.stages,
        lhs=Boxes.of(lhs_side, 0, block.m, b.cluster[1], matrices.m),
        rhs=Boxes.of(rhs_side, scheme.rhs_start, block.n, b.cluster[0], matrices.n),
        scratch_start=scheme.stage_bytes,
        by_tma=stored_lines is not None,
        adjacent=out.layout.has_adjacent_last_axis,
        access=widest_vector(out.layout),
        global_order=CubeOrder(b.global_order, b.global_order_width).fitted(counts),
        occupancy=b.occupancy,
    )

    def loaded(operand: Operand, steps: _Steps, boxes: Boxes) -> Mapped:
        lines, box = steps.tensor(by_lines(operand.layout, boxes.stage.layout)), (1, boxes.box_lines, boxes.stage.run)
        return Mapped(operand.slot, Tiling(lines, box, LINE_BYTES, tf32=lines.dtype == F32))

    stored: Mapped | np.generic = struct_of([("unused", U64, (DESCRIPTOR.itemsize // 8,))], 0)
    if stored_lines:
        box, swizzle = (1, PLANE_ROWS, config.out_columns), LINE_BYTES
        if not config.adjacent:
            box, swizzle = (1, config.out_columns, PLANE_ROWS), PLANE_ROWS * out.layout.dtype.itemsize
        stored = Mapped(out.slot, Tiling(out_steps.tensor(stored_lines), box, swizzle))
    cubes = math.prod(b.cluster)
    clusters = min(counts.size, schedule.target.clusters(cubes) * b.occupancy)
    geometry = Geometry(
        Dim3(clusters * cubes),
        Dim3(PLANE, scheme.planes),
        shared_bytes(scheme, scheme.stages),
        Dim3(cubes) if cubes > 1 else None,
    )
    return schedule.add(
        "matmul.persistent.persistent",
        geometry,
        *(loaded(lhs, lhs_steps, config.lhs), loaded(rhs, rhs_steps, config.rhs), matrices.bias or NULL, out, stored),
        *(argument, index.type(out_steps.stride)),
        C=config,
    )


@dataclass(frozen=True)
class _Steps:
    """A tensor map has one axis for all batches. It takes the longest steps that reach each of them."""

    stride: int
    extent: int

    @staticmethod
    def of(layout: Layout, parts: int = 1, part_stride: int = 0) -> "_Steps":
        axes = [*zip(layout.shape[:-2], layout.strides, strict=False), (parts, part_stride)]
        stride = math.gcd(*(stride for _, stride in axes)) or 1
        return _Steps(stride, sum((extent - 1) * step for extent, step in axes) // stride + 1)

    def counted(self, layout: Layout, *, whole: bool = False) -> Layout:
        """With batch strides in steps. Unless `whole`, with no others: a box's corner says where it is."""
        within = layout.strides[-2:] if whole else (0, 0)
        return replace(layout, strides=(*(stride // self.stride for stride in layout.strides[:-2]), *within))

    def tensor(self, lines: Layout) -> Layout:
        return replace(lines, shape=(self.extent, *lines.shape[-2:]), strides=(self.stride, *lines.strides[-2:]))
