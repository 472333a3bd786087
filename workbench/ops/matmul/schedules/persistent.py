"""The persistent schedule, for Hopper: one warp loads with TMA, and warpgroups multiply with wgmma.

The grid has as many blocks as the GPU holds at once, and each computes output tiles in turn. A line is a row of lhs or
a column of rhs.
"""

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from workbench.core.architectures import HOPPER
from workbench.core.configs.layered import Side
from workbench.core.configs.matmul import LINE_BYTES, MMA_BYTES, WARPGROUP
from workbench.core.configs.persistent import PLANE_ROWS, ROWS, WRITER_BYTES, Boxes, PersistentConfig, writer_columns
from workbench.core.configs.scaled import bits_of, consumer_registers
from workbench.core.cubes import CubeOrder
from workbench.core.dtypes import F32, U64, struct_of
from workbench.core.errors import InvalidConfig
from workbench.core.launch import Dim3, Geometry, Mapped, Operand, Schedule
from workbench.core.layouts import VECTOR_BYTES, Layout, ceil_div, round_up
from workbench.core.precision import Precision
from workbench.core.stages import Major
from workbench.core.targets import MAX_CLUSTER, MAX_THREADS, RESERVED_SHARED, SCHEDULERS, WARP_SIZE, Target
from workbench.core.tensor_maps import DESCRIPTOR, MAX_BOX, Tiling
from workbench.ops.matmul.blocks import stored
from workbench.ops.matmul.blueprint import Blueprint
from workbench.ops.matmul.kernel import MatmulKernel
from workbench.ops.matmul.matrices import Matrices, by_lines, has_whole_vectors, natural_layout, widest_vector
from workbench.ops.matmul.request import Request
from workbench.ops.matmul.sizes import DerivedSizes
from workbench.ops.matmul.work import Work, stage_lines, store_width

COLUMNS = tuple(range(16, 257, 16))
MAX_EXTENT = 2**31 - 2**12  # TMA coordinates are i32
SPARE_REGISTERS = 30  # what a thread needs beside its accumulators
LAYERS: dict[str, Any] = {  # the values that this schedule requires
    "tile": "wgmma",
    "lhs_loader": "tma",
    "rhs_loader": "tma",
    "lhs_swizzle": LINE_BYTES,
    "rhs_swizzle": LINE_BYTES,
}

# The sizes to try: (warpgroups along m, along n, tiles per warpgroup, columns of a tile, blocks per SM).
_SIZES = [
    *((2, 1, 1, columns, 1) for columns in range(256, 48, -16)),
    *((1, 1, 1, columns, 1) for columns in (208, 192, 176, 160, 144, 128, 96, 80, 64, 48, 32, 16)),
    *((3, 1, 1, 128, 1), (1, 2, 1, 64, 1), (1, 1, 1, 128, 2), (1, 1, 1, 64, 2), (1, 1, 1, 32, 3)),
]
_RARE_SIZES = [
    *((2, 1, 2, 128, 1), (3, 1, 1, 96, 1), (3, 1, 1, 64, 1), (2, 1, 1, 48, 1), (2, 1, 1, 32, 1), (1, 2, 1, 128, 1)),
    *((1, 1, 1, 112, 1), (1, 1, 1, 16, 2), (1, 1, 1, 64, 4)),
]
_CLUSTERS, _RARE_CLUSTERS = [(1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 4)], [(2, 4), (4, 2)]
_MOST_STAGES = 12
_BAND = 2048  # about how many rows or columns a band of a swizzled order has


def takes_types(types: Precision) -> bool:
    return types.fits_tensor_cores and types.lhs == types.rhs and types.accumulator == F32


def candidates(request: Request) -> Iterator[Blueprint]:
    ways = request, request.arranged(transposed=True)  # wgmma has many widths but one height, so both are tried
    has_wgmma = (
        request.on_tensor_cores and takes_types(request.types) and "wgmma" in request.target.architecture.features
    )
    if has_wgmma and request.matrices.k >= 16 and all(reaches(way.matrices) for way in ways):
        for way in ways:
            yield from recipe(way)
            if request.types.stage == F32 and natural_layout(way.matrices.layouts[0], "row_major") == "col_major":
                yield from (blueprint.replace(lhs_layout="col_major") for blueprint in recipe(way))


def recipe(request: Request) -> Iterator[Blueprint]:
    """Proposes the tile sizes that suit the problem, each with the clusters and splits of K that may pay."""
    matrices, size = request.matrices, request.types.stage.itemsize
    lhs, rhs, *_ = matrices.layouts
    lhs_layout = natural_layout(lhs, "row_major") if size == 2 else "row_major"
    rhs_layout = natural_layout(rhs, "col_major") if size == 2 else "col_major"
    for down, across, tiles, columns, occupancy in request.among(_SIZES, _RARE_SIZES):
        m, n = down * tiles * ROWS, across * columns
        idle = (m > ROWS and m >= 2 * matrices.m) or (n > min(COLUMNS) and n >= 2 * matrices.n)
        wasteful = rhs_layout == "row_major" and (n < 0.75 * round_up(n, ROWS) and n < matrices.n)
        if idle or wasteful:
            continue
        counts = matrices.tile_counts(m, n)
        if n < min(matrices.n, 64) and counts.size > 4 * request.target.multiprocessors:  # wider tiles fill the GPU too
            continue
        draft = request.base.replace(
            schedule="persistent",
            **LAYERS,
            tile_size=(ROWS, columns, MMA_BYTES // size),
            tf32=request.tf32 and request.types.stage == F32,
            partition=(tiles, 1, LINE_BYTES // MMA_BYTES),
            stage=(down, across),
            lhs_layout=lhs_layout,
            rhs_layout=rhs_layout,
            occupancy=occupancy,
        )
        stages = max(min(stages_that_fit(request.sizes(draft), request.target), _MOST_STAGES), 2)
        for cluster in request.among(_CLUSTERS, _RARE_CLUSTERS):
            clusters, blocks = matrices.tile_counts(m * cluster[0], n * cluster[1]), math.prod(cluster)
            shares = all(map(operator.ge, counts, cluster)) and occupancy == 1 and matrices.k >= 128 * blocks
            if blocks == 1 or (shares and (blocks == 2 or clusters.size <= request.target.clusters(blocks))):
                order = tile_order(matrices, m * cluster[0], n * cluster[1])
                for parts in request.parts_for(counts.size, sorted({1, occupancy})) if blocks <= 2 else [1]:
                    yield draft.replace(stages=stages, cluster=cluster, split_k=parts, **order)


def tile_order(matrices: Matrices, rows: int, columns: int) -> dict[str, object]:
    """Chooses the order of clusters of this size, so that a wave covers a square whose operands stay in L2.

    If one side of the output is short, that side goes fastest: neighbouring blocks then share the large operand.
    """
    counts, widths = matrices.tile_counts(rows, columns), range(max(_BAND // 2 // rows, 2), 2 * _BAND // rows + 1)
    if min(matrices.m, matrices.n) > _BAND // 2:
        for name, count in (("swizzle_row", counts.x), ("swizzle_col", counts.y)):
            if fitting := [width for width in widths if count % width == 0]:
                return {"global_order": name, "global_order_width": min(fitting, key=lambda w: abs(w * rows - _BAND))}
    return {"global_order": "row_major" if matrices.n <= matrices.m else "col_major"}


def rules(sizes: DerivedSizes, target: Target) -> Iterator[str]:
    b, types = sizes.blueprint, sizes.types
    yield from layer_rules(sizes, target)
    if not takes_types(types):
        yield f"the wgmma tile sums two operands of f16, bf16 or f32 in f32, but these are {types}. Use 'auto'."
    if types.stage == F32 and not b.tf32:
        yield "the wgmma tile would round f32 operands to tf32, with 10 bits of fraction. Pass tf32=True."
    if b.rhs_layout != "col_major" and types.stage == F32:
        yield "wgmma reads an rhs of f32 along k. Use rhs_layout='col_major'; another is then packed."
    yield from size_rules(sizes, target)


def layer_rules(sizes: DerivedSizes, target: Target) -> Iterator[str]:
    b = sizes.blueprint
    if "wgmma" not in target.architecture.features:
        yield f"the {b.schedule} schedule needs sm_90, but {target.name} is sm_{target.capability}. Use 'double_mma'."
    if wrong := [f"{name}={value!r}" for name, value in LAYERS.items() if getattr(b, name) != value]:
        yield f"the {b.schedule} schedule has TMA feed wgmma through swizzled stages. Use {', '.join(wrong)}."
    if sizes.writer == "unit":
        yield f"the {b.schedule} schedule writes through shared memory. Use writer='tma' or writer='plane'."


def size_rules(sizes: DerivedSizes, target: Target) -> Iterator[str]:
    """The pipeline's limits, for types that it takes."""
    b, types = sizes.blueprint, sizes.types
    widths = tile_widths(b.rhs_layout, b.stage[1])
    size = (ROWS, min(widths, key=lambda n: abs(n - b.tile_size[1])), MMA_BYTES // types.stage.itemsize)
    if (b.tile_size, b.partition) != (size, partition := (b.partition[0], 1, stage_bytes(sizes) // MMA_BYTES)):
        yield (
            f"a wgmma tile is one instruction, with n in {widths}, and a stage is {stage_bytes(sizes)} bytes deep, but "
            f"tile_size is {b.tile_size} and partition is {b.partition}. Use tile_size={size}, partition={partition}."
        )
    if max(sizes.block_tile[:2]) > MAX_BOX:
        yield f"TMA loads up to {MAX_BOX} lines, but a stage has {max(sizes.block_tile[:2])}. Use a smaller stage."
    if (warpgroups := math.prod(b.stage)) > (most := MAX_THREADS // WARPGROUP - 1):
        yield f"stage {b.stage} has {warpgroups} warpgroups, but a block has room for {most}. Use a smaller stage."
    if sizes.stages < 2:
        yield "the persistent schedule has two buffers or more. Use stages=2."
    if math.prod(b.cluster) > MAX_CLUSTER or not set(b.cluster) <= {1, 2, 4}:
        yield f"a cluster has up to {MAX_CLUSTER} blocks, 1, 2 or 4 along an axis, not {b.cluster}. Use cluster=(2, 1)."
    if b.rhs_layout == "col_major" and (n := sizes.block_tile.n) % (8 * b.cluster[0]):
        yield (
            f"the {b.cluster[0]} blocks in a column of the cluster each load a multiple of 8 lines of rhs, but a stage "
            f"has {n}. Use cluster={(math.gcd(b.cluster[0], n // 8), b.cluster[1])}."
        )
    needed = b.partition[0] * b.tile_size[1] // 2 + SPARE_REGISTERS + 16 * by_registers(sizes)
    if needed > (most := registers(sizes)):
        yield (
            f"partition {b.partition} of {b.tile_size} needs {needed} registers, but a thread of stage {b.stage} at "
            f"occupancy {b.occupancy} has {most}. Use a smaller tile, partition, stage or occupancy."
        )
    if (needed := shared_bytes(sizes, sizes.stages)) > target.shared_bytes:
        cure = f"stages={fitting}" if (fitting := stages_that_fit(sizes, target)) > 1 else "a smaller stage"
        yield (
            f"{sizes.stages} stages of {'x'.join(map(str, sizes.block_tile))} need {needed:,} bytes of shared memory, "
            f"but {target.name} allows {target.shared_bytes:,} per block. Use {cure}."
        )


def tile_widths(rhs_layout: Major, across: int) -> tuple[int, ...]:
    """The valid n of a wgmma tile. In a row-major rhs, tiles that stand side by side must each start a TMA box."""
    return tuple(n for n in COLUMNS if rhs_layout == "col_major" or across == 1 or n % ROWS == 0)


def registers(sizes: DerivedSizes) -> int:
    """The registers per thread, on the scheduler that has the most warps."""
    b = sizes.blueprint
    if sizes.load_warps == SCHEDULERS and (taken := consumer_registers(math.prod(b.stage), b.occupancy)):
        return taken
    warps = ceil_div(sizes.warps * b.occupancy, SCHEDULERS)
    return min(HOPPER.registers // SCHEDULERS // WARP_SIZE // warps // 8 * 8, 232)


def by_registers(sizes: DerivedSizes) -> bool:
    """Whether warps load lhs from its stages, because wgmma cannot."""
    return sizes.widens_lhs or (sizes.types.stage == F32 and sizes.blueprint.lhs_layout == "col_major")


def stage_bytes(sizes: DerivedSizes) -> int:
    """The depth of a stage, in bytes of the type that wgmma takes."""
    return LINE_BYTES * (1 + sizes.widens_lhs)


def staged_lines(sizes: DerivedSizes) -> int:
    """The 128-byte lines of one stage. A row-major rhs is padded to whole TMA boxes."""
    m, n, _ = sizes.block_tile
    if sizes.widens_lhs:
        return m * bits_of(sizes.precision.lhs) // 8 + 2 * n
    return m + round_up(n, 1 if sizes.blueprint.rhs_layout == "col_major" else ROWS)


def shared_bytes(sizes: DerivedSizes, stages: int) -> int:
    """The stages, two mbarriers for each, and the epilogue's buffers."""
    return stages * (staged_lines(sizes) * LINE_BYTES + 16) + sizes.compute_warps * WRITER_BYTES


def stages_that_fit(sizes: DerivedSizes, target: Target, more: int = 0) -> int:
    """`more` is for any further bytes that each stage has."""
    room = (target.shared_bytes + RESERVED_SHARED) // sizes.blueprint.occupancy - RESERVED_SHARED
    fixed = shared_bytes(sizes, 0)
    return (room - fixed) // (shared_bytes(sizes, 1) - fixed + more)


def is_mappable(lines: Layout) -> bool:
    """Whether a TMA descriptor can describe this matrix."""
    aligned = lines.line_alignment * lines.dtype.itemsize == VECTOR_BYTES
    reachable = min(lines.strides) >= 0 and _BatchAxis.of(lines).extent <= MAX_EXTENT
    return lines.has_adjacent_last_axis and aligned and reachable


def lines_to_store(sizes: DerivedSizes, out: Layout) -> Layout | None:
    """The output viewed by its contiguous lines if TMA can store it, and otherwise None."""
    lines = by_lines(out, "row_major" if out.has_adjacent_last_axis else "col_major")
    whole = has_whole_vectors(lines, VECTOR_BYTES // out.dtype.itemsize)
    return lines if sizes.writer == "tma" and is_mappable(lines) and whole else None


def packing(sizes: DerivedSizes, matrices: Matrices) -> list[int]:
    return [
        VECTOR_BYTES // lines.dtype.itemsize * (not is_mappable(lines)) for lines in matrices.lines(sizes.blueprint)
    ]


def reaches(matrices: Matrices) -> bool:
    """Whether the problem fits the kernel's counters of lines, k and tiles, which always have 32 bits."""
    tiles = matrices.tile_counts(ROWS, min(COLUMNS)).size
    return max(matrices.m, matrices.n, matrices.k, tiles) <= MAX_EXTENT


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
    stored_lines = lines_to_store(sizes, out.layout)

    counts = matrices.tile_counts(tile.m * b.cluster[0], tile.n * b.cluster[1])
    index = matrices.index_type(counts.size)
    lhs_batches, rhs_batches = _BatchAxis.of(lhs.layout), _BatchAxis.of(rhs.layout)
    out_batches = _BatchAxis.of(out.layout, matrices.parts, matrices.part_stride)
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
    )

    def loaded(operand: Operand, batches: _BatchAxis, boxes: Boxes) -> Mapped:
        lines = batches.tensor(stored(by_lines(operand.layout, boxes.stage.layout)))
        box = (1, boxes.box_lines, boxes.stage.run)
        return Mapped(operand.slot, Tiling(lines, box, boxes.line_bytes, tf32=lines.dtype == F32))

    out_map: Mapped | np.generic = struct_of([("unused", U64, (DESCRIPTOR.itemsize // 8,))], 0)
    if stored_lines:
        box, swizzle = (1, PLANE_ROWS, config.out_columns), LINE_BYTES
        if not config.adjacent:
            box, swizzle = (1, config.out_columns, PLANE_ROWS), PLANE_ROWS * out.layout.dtype.itemsize
        out_map = Mapped(out.slot, Tiling(out_batches.tensor(stored_lines), box, swizzle))
    blocks = math.prod(b.cluster)
    clusters = min(counts.size, target.clusters(blocks) * b.occupancy)
    geometry = Geometry(
        Dim3(clusters * blocks),
        Dim3(WARP_SIZE, sizes.warps),
        shared_bytes(sizes, sizes.stages),
        Dim3(blocks) if blocks > 1 else None,
    )
    factors = loaded(lhs, lhs_batches, config.lhs), loaded(rhs, rhs_batches, config.rhs)
    return geometry, [*factors, *matrices.pointers[2:], out_map, argument, index.type(out_batches.stride)], config


@dataclass(frozen=True)
class _BatchAxis:
    """The one axis of a TMA descriptor that spans all batch axes, with the longest stride that reaches each matrix."""

    stride: int
    extent: int

    @staticmethod
    def of(layout: Layout, parts: int = 1, part_stride: int = 0) -> "_BatchAxis":
        axes = [*zip(layout.shape[:-2], layout.strides, strict=False), (parts, part_stride)]
        stride = math.gcd(*(stride for _, stride in axes)) or 1
        return _BatchAxis(stride, sum((extent - 1) * step for extent, step in axes) // stride + 1)

    def counted(self, layout: Layout, *, whole: bool = False) -> Layout:
        """The layout with its batch strides counted in steps of this axis.

        Unless `whole`, the row and column strides become 0, since TMA takes those coordinates itself.
        """
        within = layout.strides[-2:] if whole else (0, 0)
        return replace(layout, strides=(*(stride // self.stride for stride in layout.strides[:-2]), *within))

    def tensor(self, lines: Layout) -> Layout:
        return replace(lines, shape=(self.extent, *lines.shape[-2:]), strides=(self.stride, *lines.strides[-2:]))


def work(sizes: DerivedSizes, matrices: Matrices, target: Target) -> Work:
    """The busiest SM computes `own` output tiles, in `turns` rounds of `occupancy` blocks.

    A ring is one pass through all the stages. In a cluster, blocks wait for each other once per ring. Stores are narrow
    where TMA cannot write the output.
    """
    b, (m, n, k), (down, across) = sizes.blueprint, sizes.block_tile, sizes.blueprint.cluster
    counts, clusters = matrices.tile_counts(m, n), matrices.tile_counts(m * down, n * across).size
    own = ceil_div(clusters, target.clusters(down * across))
    turns, steps = ceil_div(own, b.occupancy), ceil_div(matrices.share, k)
    lines, mean = stage_lines(sizes, matrices), clusters * down * across / target.multiprocessors
    tiles, area = math.prod(b.stage) * b.partition[0], m * n / ROWS**2
    written = area * sizes.precision.out.itemsize
    width, by_columns = store_width(matrices), matrices.split_k == 1 and not matrices.out.layout.has_adjacent_last_axis
    by_tma = width == VECTOR_BYTES or (by_columns and lines_to_store(sizes, matrices.out.layout) is not None)
    narrow = written * (not by_tma) * (1 + 4 / width) * (1.5 if by_columns else 1)
    runs = b.partition[0] * b.tile_size[1] / writer_columns(sizes.precision.out, b.tile_size[1])
    coupled_rings = turns * steps / sizes.stages * (down * across > 1)
    read = matrices.read_bytes / target.multiprocessors
    # L2 has two halves, and a byte crosses between them unless every cluster that reads it is on its side.
    readers = ceil_div(counts.y, across), ceil_div(counts.x, down)
    crossing = sum(
        x.layout.distinct_bytes * (1 - 0.5**count) for x, count in zip(matrices.factors, readers, strict=True)
    )
    row, column, _ = CubeOrder(b.global_order, b.global_order_width).fitted(counts).tile(1, counts.x, counts.y)
    apart = [(matrices.lhs, row and counts.y > 1), (matrices.rhs, column and counts.x > 1)]  # not shared by neighbours
    unshared = sum(x.layout.distinct_bytes for x, is_apart in apart if is_apart) * (down * across == 1)
    return {
        "start": {
            "launch": 1,
            "mbarriers of a stage": sizes.stages,
            "cluster": down * across > 1,
            "byte not hidden": read,
            "byte that is read again later": unshared / target.multiprocessors,
            "last narrow stores": narrow * b.occupancy,
            "area of a tile": area,
            "block to start": min(mean, b.occupancy),
            "first step": min(steps, sizes.stages),
        },
        "tensor cores": {
            "wgmma": own * steps * area * stage_bytes(sizes) / LINE_BYTES,
            "tile": turns,
            "bytes written": turns * written,
            "bytes transposed": own * written * (by_tma and by_columns),
            "run of columns": turns * runs,
            "narrow stores": own * narrow,
            "line cut short": own * (m + n) * (matrices.k % k > 0) * (1 + (matrices.k < k)),
        },
        "shared memory": {
            "line read": own * steps * tiles * (ROWS + b.tile_size[1]) * stage_bytes(sizes) / LINE_BYTES,
            "tile through registers": own * steps * tiles * by_registers(sizes),
        },
        "loads": {
            **{item: own * steps * count for item, count in lines.items()},
            "line of the average SM": mean * steps * lines["line"],
            "line beyond the tile": own * steps * (staged_lines(sizes) - m - n) / down,
            "line of zeros": own * steps * (m + n - matrices.m / counts.x - matrices.n / counts.y),
            "wait for the cluster": coupled_rings,
        },
        "latency": {
            "coupled ring": coupled_rings,
            "tile through registers, in turn": turns * steps * b.partition[0] * by_registers(sizes),
            "byte waited for": read / (sizes.stages - 1) / b.occupancy * (1 + (down * across > 1) / 4),
            "ring": turns * steps / sizes.stages,
            "bytes of a warpgroup": turns * (written + narrow) * WARPGROUP / sizes.compute_threads,
        },
        "L2's halves": {
            "byte that neighbours do not share": unshared / target.multiprocessors,
            "byte that crosses": crossing / target.multiprocessors,
            "line that crosses off a cache line": crossing
            / target.multiprocessors
            * lines["line off a cache line"]
            / max(lines["line"], 1),
        },
        "memory": {"byte read by both halves": (2 * crossing - matrices.read_bytes) / target.multiprocessors},
    }


KERNEL = MatmulKernel(
    fields=(
        *LAYERS,
        *("tf32", "partition", "stage", "stages", "lhs_layout", "rhs_layout", "writer"),
        *("split_k", "cluster", "global_order", "global_order_width", "occupancy"),
    ),
    fixed=LAYERS,
    algorithms={"persistent_wgmma": lambda request: recipe(replace(request, batch_invariant=True))},  # K stays whole
    candidates=candidates,
    rules=rules,
    launch=launch,
    work=work,
    prices="persistent",
    packing=packing,
    fallback=fallback,
    for_spec=lambda blueprint: blueprint.replace(cluster=(1, 1)),
)
