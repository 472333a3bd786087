"""The scaled_wgmma schedule, for quantised operands on Hopper: the persistent pipeline, with promotion.

Tensor cores take two operands of fp8, or two of int8, as they are. Otherwise they take 16-bit values: warps widen a
narrow lhs in registers, and a narrow rhs is expanded first.
"""

import math
import operator
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from workbench.core.configs.matmul import MMA_BYTES
from workbench.core.configs.persistent import PLANE_ROWS, ROWS
from workbench.core.configs.scaled import LONGEST_STRETCH, SLOT_BYTES, STEP, ScaledWgmmaConfig, ScalesConfig
from workbench.core.dtypes import FP8, I4, I8, NARROW
from workbench.core.launch import Schedule
from workbench.core.layouts import VECTOR_BYTES, ceil_div
from workbench.core.targets import WARP_SIZE, Target
from workbench.ops.matmul import quantised
from workbench.ops.matmul.blocks import stored
from workbench.ops.matmul.blueprint import Blueprint
from workbench.ops.matmul.kernel import MatmulKernel
from workbench.ops.matmul.matrices import Matrices
from workbench.ops.matmul.request import Request
from workbench.ops.matmul.schedules import persistent
from workbench.ops.matmul.schedules.persistent import limits
from workbench.ops.matmul.schedules.persistent.candidates import split_in_clusters, tile_order
from workbench.ops.matmul.schedules.persistent.launch import pipeline, require_reach
from workbench.ops.matmul.schedules.persistent.rules import layer_rules, size_rules
from workbench.ops.matmul.schedules.persistent.work import parts_and_tiles
from workbench.ops.matmul.sizes import DerivedSizes
from workbench.ops.matmul.work import Work

LAYERS: dict[str, Any] = limits.LAYERS | quantised.ALONG_K  # the values that this schedule requires
# The sizes to try: (warpgroups along m, along n, tiles per warpgroup, columns of a tile, blocks per SM).
_SIZES = [
    *((2, 1, 2, 128, 1), (1, 2, 2, 128, 1), (2, 1, 2, 112, 1), (2, 1, 2, 96, 1), (2, 1, 2, 80, 1), (2, 1, 2, 64, 1)),
    *((3, 1, 1, columns, 1) for columns in (96, 64, 32)),
    *((2, 1, 1, columns, 1) for columns in (192, 176, 160, 144, 128, 112, 96, 80, 64, 48, 32, 16)),
    *((1, 1, 1, columns, 1) for columns in (128, 64, 48, 32, 16)),
    *((1, 2, 1, 64, 1), (1, 2, 1, 32, 1), (1, 2, 1, 16, 1), (1, 1, 1, 64, 2), (1, 1, 1, 32, 2), (1, 1, 1, 16, 2)),
    *((1, 1, 1, 32, 3), (1, 1, 1, 16, 3), (2, 1, 1, 32, 2), (2, 1, 1, 16, 2)),
]
_WIDENING_SIZES = [(3, 1, 1, 128, 1), (3, 1, 1, 112, 1), (3, 1, 1, 80, 1)]  # these pay only if warps widen lhs
_CLUSTERS = [(1, 1), (2, 1), (1, 2)]
_MOST_STAGES = 12
_BYTES_IN_FLIGHT = 72_000  # to each SM


def candidates(request: Request) -> Iterator[Blueprint]:
    if "wgmma" in request.target.architecture.features and limits.reaches(request.matrices):
        yield from recipe(request)


def recipe(request: Request) -> Iterator[Blueprint]:
    """Proposes the tile sizes that suit the problem either way round, with their clusters and splits of K."""
    narrow = [dtype in NARROW for dtype in (request.types.lhs, request.types.rhs)]
    # A widened operand has longer stretches than an expanded one, and so other bits.
    for transposed in [narrow[1]] if request.batch_invariant and sum(narrow) == 1 else [False, True]:
        way = request.arranged(schedule="scaled_wgmma", transposed=transposed)
        matrices, staged = way.matrices, _as_staged(way.sizes(way.base))
        for down, across, tiles, columns, occupancy in _SIZES + _WIDENING_SIZES * staged.widens_lhs:
            m, n = down * tiles * ROWS, across * columns
            counts = matrices.tile_counts(m, n)
            idle = (m > ROWS and m >= 2 * matrices.m) or (n > min(limits.COLUMNS) and n >= 2 * matrices.n)
            if idle or (n < min(matrices.n, 64) and counts.size > 4 * way.target.multiprocessors):
                continue
            draft = way.base.replace(
                **LAYERS,
                tile_size=(ROWS, columns, MMA_BYTES // staged.types.stage.itemsize),
                partition=(tiles, 1, limits.stage_bytes(staged) // MMA_BYTES),
                stage=(down, across),
                occupancy=occupancy,
            )
            scale_bytes = _scale_bytes(sizes := _as_staged(way.sizes(draft)), matrices)
            stages = max(min(limits.stages_that_fit(sizes, way.target, scale_bytes), _MOST_STAGES), 2)
            found = [*split_in_clusters(way, sizes, scale_bytes)]
            for cluster in _CLUSTERS:
                if cluster == (1, 1) or (occupancy == 1 and all(map(operator.ge, counts, cluster))):
                    order = tile_order(matrices, m * cluster[0], n * cluster[1])
                    for parts in way.parts_for(counts.size, (occupancy,)) if cluster == (1, 1) else [1]:
                        found.append(draft.replace(stages=stages, cluster=cluster, split_k=parts, **order))
            for b in found:
                loading = way.stages_in_flight(_BYTES_IN_FLIGHT, sizes.block_tile, b.split_k, occupancy)
                yield b.replace(stages=min(b.stages or stages, max(int(loading), 4)))


def _as_staged(sizes: DerivedSizes) -> DerivedSizes:
    """The sizes with the types that the operands have in shared memory."""
    types = sizes.types
    if (types.lhs in FP8 and types.rhs in FP8) or types.lhs == types.rhs == I8:
        return replace(sizes, types=replace(types, stage=types.lhs))
    side = "lhs" if sizes.blueprint.transposed else "rhs"
    return replace(sizes, types=replace(types, **{side: types.stage}))


def rules(sizes: DerivedSizes, target: Target) -> Iterator[str]:
    b = sizes.blueprint
    if "wgmma" not in target.architecture.features:
        yield f"{b.schedule} needs sm_90, but {target.name} is sm_{target.capability}. Use 'scaled_mma'."
    yield from quantised.type_rules(b, sizes.types)
    yield from layer_rules(sizes := _as_staged(sizes), target)
    if b.partition[0] > 2:
        yield f"a warpgroup of {b.schedule} has one or two tiles, not {b.partition[0]}. Use a smaller partition."
    yield from size_rules(sizes, target)
    needed = (b.partition[0] + 1) * b.tile_size[1] // 2 + limits.SPARE_REGISTERS + 2 * sizes.widens_lhs
    if needed > (most := limits.registers(sizes)):
        yield (
            f"partition {b.partition} of {b.tile_size} and a stretch's sums need {needed} registers, but a thread of "
            f"stage {b.stage} at occupancy {b.occupancy} has {most}. Use a smaller tile, partition or occupancy."
        )
    if not _fits_any_scales(sizes, target):
        m, n, k = sizes.block_tile
        yield f"two stages of {m}x{n}x{k} with scales do not fit {b.occupancy} times in an SM. Use a smaller stage."


def _scales(sizes: DerivedSizes, matrices: Matrices, start: int = 0) -> list[ScalesConfig]:
    b, (m, n, k) = sizes.blueprint, sizes.block_tile
    stretch = quantised.stretch_of(b, matrices, k)
    return quantised.scales_configs(matrices, stretch, k, (m, n), (PLANE_ROWS, b.tile_size[1]), start, sizes.stages)


def _scale_bytes(sizes: DerivedSizes, matrices: Matrices) -> int:
    return sum(scales.bytes for scales in _scales(sizes, matrices))


def _fits_any_scales(sizes: DerivedSizes, target: Target, parts: int = 1) -> bool:
    """Whether two stages fit, with the smallest blocks of scales."""
    m, n, k = sizes.block_tile
    return limits.stages_that_fit(sizes, target, (m + n) * k // STEP * SLOT_BYTES, parts) >= 2


def sums_in_cluster(sizes: DerivedSizes, matrices: Matrices, target: Target) -> bool:
    sizes = _as_staged(sizes)
    return limits.sums_in_cluster(sizes, matrices, target) and _fits_any_scales(sizes, target, matrices.parts)


def packing(sizes: DerivedSizes, matrices: Matrices) -> list[int]:
    """Expansion is priced as packing."""
    types = _as_staged(sizes).precision
    return [
        VECTOR_BYTES // dtype.itemsize * (lines.dtype != dtype or not limits.is_mappable(stored(lines)))
        for lines, dtype in zip(matrices.lines(sizes.blueprint), (types.lhs, types.rhs), strict=True)
    ]


def launch(schedule: Schedule, sizes: DerivedSizes, matrices: Matrices) -> None:
    require_reach(sizes.blueprint, matrices)
    sizes = _as_staged(sizes)
    # How much room the scales take depends on their blocks, which a blueprint does not know.
    fitting = limits.stages_that_fit(sizes, schedule.target, _scale_bytes(sizes, matrices), matrices.parts_in_cluster)
    stages = min(sizes.stages, fitting)
    sizes = replace(sizes, blueprint=sizes.blueprint.replace(stages=stages))
    matrices = quantised.readable(schedule, matrices, (sizes.precision.lhs, sizes.precision.rhs), limits.is_mappable)
    geometry, arguments, shared = pipeline(sizes, matrices, schedule.target, (matrices.m, matrices.n))
    lhs, rhs = _scales(sizes, matrices, geometry.shared_bytes)
    *pointers, places = quantised.scale_arguments(matrices, matrices.parts, shared.index)
    config = ScaledWgmmaConfig(
        **vars(shared), lhs_scales=lhs, rhs_scales=rhs, scales_rank=len(places["batches"]["axis"])
    )
    geometry = replace(geometry, shared_bytes=rhs.start + stages * rhs.bytes)
    schedule.add("matmul.scaled_wgmma.scaled_wgmma", geometry, *arguments, *pointers, places, C=config)


def work(sizes: DerivedSizes, matrices: Matrices, target: Target) -> Work:
    """The pipeline's work, and promotion. A warpgroup promotes each stretch before it starts the next."""
    b, staged = sizes.blueprint, _as_staged(sizes)
    counted, (lhs, rhs) = persistent.KERNEL.work(staged, matrices, target), _scales(staged, matrices)
    m, n, k = staged.block_tile
    (_, own), steps = parts_and_tiles(staged, matrices, target), ceil_div(matrices.share, k)
    in_turn = ceil_div(own, b.occupancy) * steps * lhs.stretches * b.partition[0]
    columns = matrices.lines(b)[1]
    counted["start"]["element expanded"] = (
        columns.size / target.multiprocessors * (columns.dtype != staged.precision.rhs)
    )
    counted["tensor cores"]["promotion"] = own * steps * lhs.stretches * m * n / ROWS**2
    counted["shared memory"]["scale staged"] = own * steps * (lhs.copies + rhs.copies)
    counted["loads"]["round of scales"] = (
        own * steps * (ceil_div(lhs.copies, WARP_SIZE) + ceil_div(rhs.copies, WARP_SIZE))
    )
    counted["promotion"] = {
        "stretch in turn": in_turn,
        "stretch widened in turn": (widened := in_turn * lhs.stretch / LONGEST_STRETCH * staged.widens_lhs),
        "stretch of bytes widened in turn": widened * (staged.precision.lhs != I4),
        "stretch widened by another warpgroup": widened * (math.prod(b.stage) * min(own, b.occupancy) - 1),
        "column in turn": in_turn * b.tile_size[1],
        "scale of a column in turn": in_turn * b.tile_size[1] * rhs.is_read_late,
        "column of another warpgroup": in_turn * b.tile_size[1] * (math.prod(b.stage) * b.occupancy - 1),
        "tile in turn": ceil_div(own, b.occupancy) * b.partition[0] * b.tile_size[1],
    }
    return counted


KERNEL = MatmulKernel(
    fields=(
        *LAYERS,
        *("partition", "stage", "stages", "writer"),
        *("split_k", "cluster", "global_order", "global_order_width", "occupancy"),
    ),
    fixed=LAYERS,
    algorithms={"scaled_wgmma": lambda request: recipe(replace(request, batch_invariant=True))},  # K stays whole
    candidates=candidates,
    rules=rules,
    launch=launch,
    work=work,
    prices="scaled_wgmma",
    packing=packing,
    sums_in_cluster=sums_in_cluster,
    fallback=persistent.KERNEL.fallback,
    for_spec=persistent.KERNEL.for_spec,
)
