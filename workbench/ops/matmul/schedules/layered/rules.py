"""The limits of the layered kernel. Each message names a change to the blueprint that works."""

import math
from collections.abc import Iterator

from workbench.core.checks import name_of
from workbench.core.configs.layered import Side
from workbench.core.configs.matmul import MMA_BYTES
from workbench.core.dtypes import F32, short_name
from workbench.core.layouts import VECTOR_BYTES, power_of_two_below, round_up
from workbench.core.targets import WARP_SIZE, Target
from workbench.ops.matmul.blueprint import Blueprint
from workbench.ops.matmul.kernel import block_rules
from workbench.ops.matmul.sizes import DerivedSizes

MAX_COUNT = 255  # the most tiles or partitions along one axis
MAX_ACCUMULATORS = 256  # registers per thread
MAX_HANDED_OVER = 7  # stages of the specialized schedule: each takes two of the 15 named barriers
EITHER_LAYOUT = (2, 4, 8)  # the element sizes that the mma tile can read in either layout


def rules(sizes: DerivedSizes, target: Target) -> Iterator[str]:
    b = sizes.blueprint
    for name, value in (("tile", "wgmma"), ("lhs_loader", "tma"), ("rhs_loader", "tma"), ("writer", "tma")):
        if getattr(b, name) == value:
            yield (
                f"{name}={value!r} needs the mbarriers of the persistent schedule, but this one is {b.schedule}. "
                f"Use {name}={getattr(Blueprint, name)!r}, or start from the blueprint of 'persistent_wgmma'."
            )
    yield from _tile_rules(sizes)
    yield from _stage_rules(sizes)
    yield from _schedule_rules(sizes)
    for side in sizes.sides:
        yield from _loader_rules(sizes, side)
    yield from _hardware_rules(sizes, target)


def _tile_rules(sizes: DerivedSizes) -> Iterator[str]:
    """Yields a message for each rule of the tile that the blueprint breaks, with a change that mends it."""
    b, stage_type = sizes.blueprint, sizes.precision.stage
    m, n, k = b.tile_size
    if sizes.tile_threads not in (1, WARP_SIZE):
        yield f"tile={name_of(b.tile)} does not say how many threads share a tile. Give it `units = 1` or `units = 32`."
    if b.tile == "mma":
        if not sizes.precision.fits_tensor_cores:
            yield (
                "the mma tile sums f16, bf16 or tf32 in f32, f64 in f64, and 8-bit integers in 32 bits, "
                f"so it cannot make {short_name(sizes.precision.out)} of {short_name(stage_type)}. "
                "Use the register tile, as 'double_unit' does."
            )
        if stage_type == F32 and not b.tf32:
            yield (
                "the mma tile would round f32 operands to tf32, with 10 bits of fraction. "
                "Pass tf32=True, or use the register tile, as 'double_unit' does."
            )
        depth = MMA_BYTES // stage_type.itemsize
        if (whole := (round_up(m, 16), round_up(n, 8), round_up(k, depth))) != b.tile_size:
            yield (
                f"an mma tile of {short_name(stage_type)} is made of 16x8x{depth} instructions, but tile_size is "
                f"{b.tile_size}. Use tile_size={whole}."
            )
    if b.tile == "vecmat":
        vector = power_of_two_below(min(k // WARP_SIZE, VECTOR_BYTES // stage_type.itemsize))
        if (m, k) != (1, WARP_SIZE * vector):
            yield (
                "a vecmat tile has one row, and gives each of 32 lanes a vector along k of 1, 2, 4, 8 or 16 bytes, "
                f"but tile_size is {b.tile_size} of {short_name(stage_type)}. "
                f"Use tile_size={(1, n, WARP_SIZE * vector)}."
            )
    if (b.lhs_layout, b.rhs_layout) != ("row_major", "col_major") and (
        b.tile == "vecmat" or (b.tile == "mma" and stage_type.itemsize not in EITHER_LAYOUT)
    ):
        yield (
            f"the {b.tile} tile reads {short_name(stage_type)} along k, but the layouts are {b.lhs_layout} and "
            f"{b.rhs_layout}. Use lhs_layout='row_major' and rhs_layout='col_major'; other operands are then packed."
        )
    if sizes.writer == "plane" and sizes.tile_threads == 1:
        yield "the plane writer copies out a warp's tile, but each thread has its own. Use writer='unit'."


def _stage_rules(sizes: DerivedSizes) -> Iterator[str]:
    b = sizes.blueprint
    for name in ("partition", "stage", "global_partition"):
        if max(counts := getattr(b, name)) > MAX_COUNT:
            yield f"{name} is {counts}, but may count up to {MAX_COUNT} along an axis. Use larger tiles."
    if sizes.compute_threads % WARP_SIZE:
        whole = (round_up(b.stage[0], WARP_SIZE // math.gcd(WARP_SIZE, b.stage[1])), b.stage[1])
        yield (
            f"stage {b.stage} has {sizes.compute_threads} partitions for a thread each, which is not a multiple of "
            f"{WARP_SIZE}. Use stage={whole}."
        )
    if b.partition_buffering == "double" and b.partition[1] < 2:
        yield (
            f"double partition buffering fetches the next column of tiles, but partition {b.partition} has one. "
            "Use partition_buffering='single', or a partition with n of 2 or more."
        )
    outputs = math.prod((*b.tile_size[:2], *b.partition[:2]))
    held = outputs * (b.tile_size[2] if b.tile == "vecmat" else 1) // sizes.tile_threads
    if (registers := held * sizes.precision.accumulator.itemsize // 4) > MAX_ACCUMULATORS:
        yield (
            f"tile_size {b.tile_size} and partition {b.partition} need {registers:,} registers for a thread's "
            f"accumulators, but it may have {MAX_ACCUMULATORS}. Use a smaller partition and a larger stage."
        )


def _schedule_rules(sizes: DerivedSizes) -> Iterator[str]:
    b = sizes.blueprint
    if (b.schedule == "simple") != (sizes.stages == 1):
        buffers = "one buffer" if b.schedule == "simple" else "two buffers or more"
        yield f"the {b.schedule} schedule has {buffers}, but stages is {b.stages}. Use stages=None."
    if b.load_planes and b.schedule != "specialized":
        yield (
            f"load_planes is {b.load_planes}, but in the {b.schedule} schedule every warp computes. "
            "Use load_planes=None, or schedule='specialized'."
        )
    if b.schedule == "specialized" and sizes.stages > MAX_HANDED_OVER:
        yield (
            f"{sizes.stages} stages need {2 * sizes.stages} named barriers, two for each, but a block has 15. "
            f"Use stages={MAX_HANDED_OVER}."
        )
    if b.schedule == "ordered" and (b.lhs_loader, b.lhs_async, b.stage[1]) != ("ordered", False, 1):
        yield (
            "in the ordered schedule a warp holds its next rows of lhs in registers, and no other warp may read "
            f"them, but lhs_loader is {name_of(b.lhs_loader)}, lhs_async is {b.lhs_async} and stage is {b.stage}. "
            f"Use lhs_loader='ordered', lhs_async=False and stage={(math.prod(b.stage), 1)}."
        )
    if b.interleaved and b.lhs_loader == "ordered":
        yield "the ordered loader gives each warp the adjacent rows of its partitions. Use interleaved=False."
    if b.rhs_loader == "ordered":
        yield "the ordered loader gives each warp its rows of lhs, so it cannot load rhs. Use rhs_loader='tilewise'."
    if b.lhs_loader == "ordered" and b.stage[0] % sizes.loading_warps:
        yield (
            f"the ordered loader gives each warp whole partitions of lhs, but {sizes.loading_warps} warps cannot "
            f"share the {b.stage[0]} of stage {b.stage}. Use lhs_loader='cyclic', or a stage with n of 1."
        )


def _loader_rules(sizes: DerivedSizes, side: Side) -> Iterator[str]:
    name, stage, warps, element = side.name, side.stage, sizes.loading_warps, short_name(sizes.precision.stage)
    size = side.vector * stage.itemsize
    if size > VECTOR_BYTES or stage.run % side.vector:
        yield (
            f"{name}_vector is {side.vector} x {element}, but a vector has at most {VECTOR_BYTES} bytes, and must "
            f"divide the {stage.run} adjacent elements of a {'stage' if side.loader == 'strided' else 'tile'}. "
            f"Use {name}_vector=None."
        )
    tiles = math.prod(stage.tiles)
    if side.loader in ("tilewise", "ordered") and (short_by := side.depth_for_equal_shares(warps)) > 1:
        yield (
            f"the {side.loader} loader gives each warp whole tiles and each lane as many vectors, but {name} has "
            f"{tiles} tiles and {side.slots} vectors for {warps} warps of {WARP_SIZE} lanes. "
            f"Use {name}_loader='cyclic', "
            f"or a partition with {short_by} times the k."
        )
    if side.asynchronous and side.dtype != sizes.precision.stage:
        yield (
            f"cp.async copies bytes as they are, but {name} is {short_name(side.dtype)} and its stage is {element}. "
            f"Use {name}_async=False."
        )
    if side.asynchronous and size < 4:
        yield (
            f"cp.async copies 4, 8 or 16 bytes, but a vector of {name} is {side.vector} x {element}. "
            f"Use {name}_async=False, or a larger tile and vector."
        )


def _hardware_rules(sizes: DerivedSizes, target: Target) -> Iterator[str]:
    b = sizes.blueprint
    yield from block_rules(b, sizes.warps, target, f"with {sizes.load_warps} load warps", "a larger partition")
    if sizes.shared_bytes > target.shared_bytes:
        each = sum(side.stage.bytes for side in sizes.sides)
        if sizes.shared_bytes > sizes.stage_bytes:
            parts, cure = f"{sizes.compute_warps} scratch tiles x {sizes.scratch.bytes:,}", "writer='unit'"
        else:
            fitting = target.shared_bytes // each
            parts = f"{sizes.stages} x {each:,}" if b.schedule != "ordered" else f"{sizes.stages} buffers of rhs"
            cure = f"stages={fitting}" if fitting > 1 else "a smaller partition"
        yield (
            f"a stage of {'x'.join(map(str, sizes.block_tile))} ({short_name(sizes.precision.stage)}) needs "
            f"{sizes.shared_bytes:,} bytes of shared memory ({parts}), but {target.name} allows "
            f"{target.shared_bytes:,} per block. Use {cure}, or smaller tiles."
        )
