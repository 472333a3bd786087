"""The scaled_mma schedule, for quantised operands on any GPU, and for a few rows on Hopper too.

Both operands go through a ring of `cp.async` stages as they are stored, and widen to 16 bits in registers. As in the
skinny schedule, `slices` warps take the chunks of k in turn. A line is a row of lhs or a column of rhs.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from workbench.core.configs.matmul import Size
from workbench.core.configs.scaled import (
    LONGEST_STRETCH,
    SLOT_BYTES,
    STEP,
    ScaledMmaConfig,
    ScalesConfig,
    StagedOperand,
    bits_of,
)
from workbench.core.dtypes import BF16, FP8, I4
from workbench.core.launch import Dim3, Geometry, Schedule
from workbench.core.layouts import VECTOR_BYTES, Layout, ceil_div, power_of_two_above, round_up
from workbench.core.targets import MAX_CLUSTER, RESERVED_SHARED, WARP_SIZE, Target
from workbench.ops.matmul import quantised
from workbench.ops.matmul.blocks import stored
from workbench.ops.matmul.blueprint import Blueprint
from workbench.ops.matmul.kernel import MatmulKernel, block_rules
from workbench.ops.matmul.matrices import Matrices, has_whole_vectors
from workbench.ops.matmul.request import Request
from workbench.ops.matmul.schedules import skinny
from workbench.ops.matmul.sizes import DerivedSizes
from workbench.ops.matmul.work import Work, short_runs, waves_of

TILE_COLUMNS = 16  # the lines of an mma's first operand
MAX_SUMS = 64  # of a thread, which holds as many again for a stretch
_MOST_STAGES = 6
_BYTES_IN_FLIGHT = 28_000, 56_000  # to each SM
_SPARE_REGISTERS = 56  # what a thread needs beside its sums

# The sizes to try: (a warp's columns, its chunk of k, warps along n, slices, blocks per SM).
_FEW_ROWS = [
    *((16, 128, 1, 4, 2), (16, 128, 1, 4, 4), (16, 128, 1, 8, 1), (16, 128, 2, 2, 3), (16, 256, 2, 4, 1)),
    *((32, 128, 1, 2, 4), (32, 128, 1, 4, 2), (32, 128, 1, 4, 4), (32, 128, 1, 8, 1), (32, 128, 2, 2, 2)),
    *((32, 128, 2, 2, 4), (32, 256, 1, 4, 1), (32, 256, 2, 2, 2), (48, 128, 1, 4, 2), (48, 128, 1, 8, 1)),
    *((48, 128, 2, 2, 3), (64, 128, 1, 2, 4), (64, 128, 1, 4, 2), (64, 128, 2, 2, 2)),
    *((80, 128, 1, 4, 2), (80, 128, 1, 8, 1), (96, 128, 1, 4, 2), (112, 128, 1, 4, 2)),
]
_MANY_ROWS = [
    *((16, 128, 2, 4, 1), (16, 128, 4, 2, 1), (32, 128, 1, 4, 1), (32, 128, 2, 2, 1), (32, 128, 2, 4, 1)),
    *((32, 128, 1, 4, 2), (32, 128, 2, 2, 2), (48, 128, 1, 4, 1), (64, 128, 1, 4, 2), (64, 128, 2, 4, 1)),
    *((32, 128, 4, 2, 1), (32, 128, 4, 1, 1), (32, 128, 4, 1, 2), (32, 128, 8, 1, 1), (16, 128, 2, 1, 1)),
]


def candidates(request: Request) -> Iterator[Blueprint]:
    """With `batch_invariant`, Hopper keeps to the other scaled schedule, whose bits differ."""
    if not (request.batch_invariant and "wgmma" in request.target.architecture.features):
        yield from recipe(request)


def recipe(request: Request) -> Iterator[Blueprint]:
    """Proposes sizes with the operand of fewer lines as lhs, each with its useful splits of K."""
    request = request.arranged(schedule="scaled_mma", transposed=request.matrices.n < request.matrices.m)
    matrices = request.matrices
    most_rows = min(power_of_two_above(matrices.m), 64)
    shapes = _FEW_ROWS if most_rows <= 16 else _MANY_ROWS
    if request.batch_invariant:  # Every output is then one chain of stretches.
        shapes = [(columns, 128, across, 1, occupancy) for columns, _, across, _, occupancy in shapes]
    smallest = min(most_rows, 8), 1, (TILE_COLUMNS, LONGEST_STRETCH, 1, 1, 1)
    for rows, down, size in (*itertools.product([most_rows], (1, 2), shapes), smallest):
        columns, chunk, across, slices, occupancy = size
        width, depth = across * columns, slices * chunk
        # Half of the warps or more would have no rows, no columns or no chunk.
        extents = (
            (down, down * rows, matrices.m),
            (width // TILE_COLUMNS, width, matrices.n),
            (slices, depth, matrices.k),
        )
        registers = request.target.architecture.registers // (down * across * slices * occupancy * WARP_SIZE)
        spills = 2 * round_up(rows, 8) * columns // WARP_SIZE + _SPARE_REGISTERS > registers
        if spills or any(count > 1 and covered >= 2 * extent for count, covered, extent in extents):
            continue
        draft = request.base.replace(
            **quantised.ALONG_K,
            tile_size=(rows, columns, chunk),
            stage=(down, across),
            slices=slices,
            occupancy=occupancy,
        )
        yield from _split_and_staged(draft, request)


def _split_and_staged(draft: Blueprint, request: Request) -> Iterator[Blueprint]:
    """The draft with each useful split of K, and for each the numbers of stages that keep the memory busy."""
    matrices, tile, occupancy = request.matrices, _block_tile(draft), draft.occupancy
    blocks, wave = matrices.tile_counts(tile.m, tile.n).size, request.target.multiprocessors * occupancy
    most_blocks = (
        {} if request.batch_invariant else {2: 2 * wave, 3: wave, 4: wave, 8: wave}
    )  # by the size of a cluster
    in_clusters = [parts for parts, most in most_blocks.items() if blocks * parts <= most]
    scale_bytes = _scale_bytes(request.sizes(draft), matrices)
    for parts in (1, *in_clusters, *(x for x in request.parts_for(blocks, (occupancy,)) if x > MAX_CLUSTER)):
        if (steps := ceil_div(matrices.k, parts * tile.k)) > 1 or parts == 1:
            split = draft.replace(split_k=parts)
            most = min(_stages_that_fit(request.sizes(split), request.target, scale_bytes), _MOST_STAGES, steps + 1)
            for wanted in _BYTES_IN_FLIGHT:
                loading = math.ceil(request.stages_in_flight(wanted, tile, parts, occupancy))
                yield split.replace(stages=max(min(most, loading + 1), 2))


def rules(sizes: DerivedSizes, target: Target) -> Iterator[str]:
    b, (m, n, k) = sizes.blueprint, sizes.blueprint.tile_size
    yield from block_rules(b, math.prod(b.stage) * b.slices, target, f"in {b.slices} slices", "fewer slices")
    yield from quantised.type_rules(b, sizes.types)
    whole = (
        round_up(m, 8) if m > 8 else power_of_two_above(m),
        round_up(n, TILE_COLUMNS),
        LONGEST_STRETCH * (1 + (k > LONGEST_STRETCH)),
    )
    if whole != b.tile_size:
        yield (
            f"a tile of {b.schedule} has 1, 2, 4 or a multiple of 8 rows, a multiple of {TILE_COLUMNS} columns, "
            f"and 128 or 256 steps of k, but tile_size is {b.tile_size}. Use tile_size={whole}."
        )
    if (sums := round_up(m, 8) * n // WARP_SIZE) > MAX_SUMS:
        yield f"tile_size {b.tile_size} gives a thread {sums} sums, but it may hold {MAX_SUMS}. Use a smaller tile."
    if sizes.stages < 2:
        yield f"{b.schedule} has two buffers or more. Use stages=2."
    rows, columns, depth = _block_tile(b)
    fits_any_scales = _stages_that_fit(sizes, target, (rows + columns) * depth // STEP * SLOT_BYTES) >= 2
    sums_fit = skinny.sums_bytes(sizes) <= target.shared_bytes
    if (fitting := _stages_that_fit(sizes, target, 0)) < sizes.stages or not (fits_any_scales and sums_fit):
        cure = f"stages={fitting}" if fits_any_scales and sums_fit else "a smaller tile or stage, or fewer slices"
        yield (
            f"{sizes.stages} stages of {rows}x{columns}x{depth}, with their scales and sums, do not fit {b.occupancy} "
            f"times in the shared memory of an SM of {target.name}. Use {cure}."
        )


def _block_tile(b: Blueprint) -> Size:
    return Size(*map(math.prod, zip(b.tile_size, (*b.stage, b.slices), strict=True)))


def _operands(sizes: DerivedSizes, checks: tuple[bool, bool] = (True, True)) -> tuple[StagedOperand, StagedOperand]:
    (rows, columns, depth), (m, n, _) = _block_tile(sizes.blueprint), sizes.blueprint.tile_size
    lhs = StagedOperand(sizes.precision.lhs, rows, m, depth, 0, checks[0])
    return lhs, StagedOperand(sizes.precision.rhs, columns, n, depth, sizes.stages * lhs.bytes, checks[1])


def _scales(sizes: DerivedSizes, matrices: Matrices, start: int = 0) -> list[ScalesConfig]:
    b, (*lines, depth) = sizes.blueprint, _block_tile(sizes.blueprint)
    stretch = quantised.stretch_of(b, matrices, LONGEST_STRETCH)
    return quantised.scales_configs(matrices, stretch, depth, lines, b.tile_size[:2], start, sizes.stages)


def _scale_bytes(sizes: DerivedSizes, matrices: Matrices) -> int:
    return sum(scales.bytes for scales in _scales(sizes, matrices))


def _stages_that_fit(sizes: DerivedSizes, target: Target, scale_bytes: int) -> int:
    room = (target.shared_bytes + RESERVED_SHARED) // sizes.blueprint.occupancy - RESERVED_SHARED
    clusters = range(1, min(sizes.blueprint.split_k, skinny.largest_cluster(target)) + 1)  # A short K has fewer parts.
    inbox = max(skinny.inbox_bytes(sizes, cluster) for cluster in clusters)
    return (room - inbox) // (sum(operand.bytes for operand in _operands(sizes)) + scale_bytes)


def _can_read(lines: Layout) -> bool:
    """A GPU reads all 16 bytes of a padded `cp.async`, so a line must end where a vector does."""
    return lines.has_adjacent_last_axis and has_whole_vectors(lines, VECTOR_BYTES // lines.dtype.itemsize)


def packing(sizes: DerivedSizes, matrices: Matrices) -> list[int]:
    return [
        VECTOR_BYTES // dtype.itemsize * (lines.dtype != dtype or not _can_read(stored(lines)))
        for lines, dtype in zip(
            matrices.lines(sizes.blueprint), (sizes.precision.lhs, sizes.precision.rhs), strict=True
        )
    ]


def launch(schedule: Schedule, sizes: DerivedSizes, matrices: Matrices) -> None:
    # How much room the scales take depends on their blocks, which a blueprint does not know.
    stages = min(sizes.stages, _stages_that_fit(sizes, schedule.target, _scale_bytes(sizes, matrices)))
    sizes = replace(sizes, blueprint=sizes.blueprint.replace(stages=stages))
    matrices = quantised.readable(schedule, matrices, (sizes.precision.lhs, sizes.precision.rhs), _can_read)
    b, (rows, columns, depth) = sizes.blueprint, _block_tile(sizes.blueprint)
    counts, cluster = matrices.tile_counts(rows, columns), matrices.parts_in_cluster
    index = matrices.index_type(max(matrices.m + rows, matrices.n + columns, matrices.k + (stages + 1) * depth))
    # The kernel finds its own place along k, where a 4-bit value takes half a byte.
    (*down, _), (*batch, _, across) = (factor.layout.strides for factor in matrices.factors)
    factors = zip(matrices.factors, ((*down, 0), (*batch, 0, across)), strict=True)
    at_first_k = replace(matrices, factors=tuple(x.seen_as(replace(x.layout, strides=own)) for x, own in factors))
    argument = at_first_k.tiles(rows, columns, index)
    lhs, rhs = _operands(sizes, checks := (matrices.m % rows != 0, matrices.n % columns != 0))
    lhs_scales, rhs_scales = _scales(sizes, matrices, rhs.start + stages * rhs.bytes)
    *pointers, places = quantised.scale_arguments(matrices, counts.x * counts.y * matrices.parts, index)
    config = ScaledMmaConfig(
        **matrices.constants(sizes.types, index, argument),
        out=matrices.out.layout.dtype,
        tile=Size(*b.tile_size),
        down=b.stage[0],
        across=b.stage[1],
        slices=b.slices,
        check_rows=checks[0],
        check_columns=checks[1],
        check_k=math.gcd(matrices.k, matrices.share) % depth != 0,
        cluster=cluster,
        inbox_start=max(rhs_scales.start + stages * rhs_scales.bytes, skinny.sums_bytes(sizes)),
        occupancy=b.occupancy,
        stages=stages,
        lhs=lhs,
        rhs=rhs,
        lhs_scales=lhs_scales,
        rhs_scales=rhs_scales,
        scales_rank=len(places["batches"]["axis"]),
    )
    block, shared = Dim3(WARP_SIZE, config.units // WARP_SIZE), config.inbox_start + skinny.inbox_bytes(sizes, cluster)
    geometry = Geometry(Dim3(counts.size), block, shared, Dim3(cluster) if cluster > 1 else None)
    schedule.add("matmul.scaled_mma.scaled_mma", geometry, *matrices.pointers, argument, *pointers, places, C=config)


def work(sizes: DerivedSizes, matrices: Matrices, target: Target) -> Work:
    """The busiest SM runs `own` blocks of `steps` stages. In a stage, each warp takes `turns` steps of 32 along k.

    In such a step it widens `groups` times 8 lines of lhs, and `tiles` times 16 of rhs.
    """
    b, types, (rows, columns, depth) = sizes.blueprint, sizes.precision, _block_tile(sizes.blueprint)
    cluster = matrices.parts if skinny.sums_in_cluster(sizes, matrices, target) else 1
    blocks, sms = matrices.tile_counts(rows, columns).size, target.clusters(cluster) * cluster
    own, waves, steps = ceil_div(blocks, sms), waves_of(blocks, sms * b.occupancy), ceil_div(matrices.share, depth) or 1
    warps, turns = math.prod(b.stage) * b.slices, b.tile_size[2] // STEP
    groups, tiles = ceil_div(b.tile_size[0], 8), b.tile_size[1] // TILE_COLUMNS
    lhs_scales, rhs_scales = _scales(sizes, matrices)

    def widening(dtype: object) -> float:
        """Roughly how many instructions widen 8 values."""
        if dtype == types.stage:
            return 4 * (I4 in (types.lhs, types.rhs))
        if dtype == I4:
            return 11
        return 16 if types.stage == BF16 else 4 if dtype in FP8 else 12

    in_a_stage = {
        "widening": turns * (groups * widening(types.lhs) + 2 * tiles * widening(types.rhs)),
        "mma": turns * groups * tiles,
        "read": turns * (groups * bits_of(types.lhs) + 2 * tiles * bits_of(types.rhs)) / 4,
        "promotion": b.tile_size[2] // lhs_scales.stretch * groups * tiles,
        "scale": (lhs_scales.copies + rhs_scales.copies) / WARP_SIZE / warps,
        "stage": 1,
    }
    lhs_bytes, rhs_bytes = (
        min(lines, extent) * matrices.share * bits_of(dtype) / 8
        for lines, extent, dtype in ((rows, matrices.m, types.lhs), (columns, matrices.n, types.rhs))
    )
    in_a_stage["copy"] = (lhs_bytes + rhs_bytes) / steps / warps / VECTOR_BYTES / WARP_SIZE
    outputs = rows * columns * b.slices / WARP_SIZE
    return {
        "start": {
            "launch": 1,
            "ramp to full bandwidth": min(matrices.read_bytes / skinny.RAMP_BYTES, 1),
            "cluster": cluster > 1,
            "last sums": outputs * min(own, b.occupancy),
            "byte of the last stage": (lhs_bytes + rhs_bytes) / steps * min(own, b.occupancy),
            "round trip that nothing hides": waves * steps / ((sizes.stages - 1) * min(own, b.occupancy)) ** 2,
            "byte in flight": rhs_bytes / steps * min(steps, sizes.stages - 1) * min(own, b.occupancy),
            **{
                f"{item}, in the last stage": count * warps * min(own, b.occupancy)
                for item, count in in_a_stage.items()
            },
        },
        "instructions": {
            **{item: own * steps * warps * count for item, count in in_a_stage.items()},
            "sum": own * outputs,
            "warp": own * warps,
        },
        "latency": {
            **{f"{item} in turn": waves * steps * count for item, count in in_a_stage.items()},
            "wave": waves,
            "wave of clusters": waves * (cluster > 1),
            "round trip": waves * steps / (sizes.stages - 1),
            "sum in turn": waves * outputs / warps,
        },
        "loads": {"byte of lhs": own * lhs_bytes, "byte of rhs": own * rhs_bytes},
        "memory": {
            **short_runs(stored(matrices.lines(b)[1]), target, depth * bits_of(types.rhs) // 8),
            "tail": min(waves - 1, 1) * rhs_bytes,
            "byte of an uneven share": own * rhs_bytes * (matrices.m <= rows),
        },
    }


KERNEL = MatmulKernel(
    fields=(*quantised.ALONG_K, "stage", "stages", "slices", "split_k", "occupancy"),
    fixed=quantised.ALONG_K,
    algorithms={"scaled_mma": recipe},
    candidates=candidates,
    rules=rules,
    launch=launch,
    work=work,
    prices="scaled_mma",
    on_tensor_cores=lambda sizes: True,
    packing=packing,
    sums_in_cluster=skinny.sums_in_cluster,
)
