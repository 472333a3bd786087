"""The rules that a blueprint must keep. They depend on the types and the target, never on shapes or addresses."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from workbench.core.checks import name_of
from workbench.core.dtypes import BF16, F16, F32, F64, U32, short_name
from workbench.core.errors import InvalidConfig
from workbench.core.launch import Dim3, Geometry
from workbench.core.layouts import VECTOR_BYTES, power_of_two_below, round_up
from workbench.core.precision import Precision
from workbench.core.targets import MAX_THREADS, PLANE, Target
from workbench.ops.matmul.blueprint import Blueprint
from workbench.ops.matmul.compact import compact_rules, plain_twin
from workbench.ops.matmul.direct import direct_rules
from workbench.ops.matmul.persistent import persistent_rules
from workbench.ops.matmul.scheme import MMA_BYTES, Scheme, Side
from workbench.ops.matmul.skinny import skinny_rules

MAX_COUNT = 255
MAX_ACCUMULATORS = 256  # registers of one unit
MAX_HANDED_OVER = 7  # stages: each takes two of the 15 named barriers
MAX_CHAINS = 32
MIN_REGISTERS = 32  # below this, the assembler ignores a limit
EITHER_LAYOUT = (2, 4, 8)  # sizes that the mma tile also reads across k

_ON_TENSOR_CORES = {F16: F32, BF16: F32, F32: F32, F64: F64, np.dtype(np.int8): U32, np.dtype(np.uint8): U32}


def validate(scheme: Scheme, target: Target) -> None:
    if problem := next(broken_rules(scheme, target), None):
        raise InvalidConfig(problem)


def broken_rules(scheme: Scheme, target: Target) -> Iterator[str]:
    """Only the first counts: each rule takes the earlier ones for granted."""
    b = scheme.blueprint
    for name, schedule in (("slices", "skinny"), ("cluster", "persistent")):
        if b.schedule != schedule and getattr(b, name) != (default := getattr(Blueprint, name)):
            yield f"{name} belongs to the {schedule} schedule, but this one is {b.schedule}. Use {name}={default}."
    if b.split_k > 1 and b.schedule in ("naive", "direct", "compact"):
        yield f"in the {b.schedule} schedule a unit sums all of K, but split_k is {b.split_k}. Use split_k=1."
    own = {
        "naive": _naive_rules,
        "direct": direct_rules,
        "skinny": _skinny_rules,
        "persistent": persistent_rules,
        "compact": _compact_rules,
    }
    yield from own.get(b.schedule, _layered_rules)(scheme, target)


def _naive_rules(scheme: Scheme, target: Target) -> Iterator[str]:
    if (size := scheme.blueprint.tile_size)[:2] != (1, 1) or size[2] > MAX_CHAINS:
        yield (
            f"the naive schedule gives a unit one output, as up to {MAX_CHAINS} chains, but tile_size is {size}. "
            f"Use tile_size=(1, 1, {min(size[2], MAX_CHAINS)})."
        )


def _layered_rules(scheme: Scheme, target: Target) -> Iterator[str]:
    b = scheme.blueprint
    for name, value in (("tile", "wgmma"), ("lhs_loader", "tma"), ("rhs_loader", "tma"), ("writer", "tma")):
        if getattr(b, name) == value:
            yield (
                f"{name}={value!r} needs the mbarriers of the persistent schedule, but this one is {b.schedule}. "
                f"Use {name}={getattr(Blueprint, name)!r}, or start from the blueprint of 'persistent_wgmma'."
            )
    yield from _tile_rules(scheme)
    yield from _stage_rules(scheme)
    yield from _schedule_rules(scheme)
    for side in scheme.sides:
        yield from _loader_rules(scheme, side)
    yield from _hardware_rules(scheme, target)


def why_no_tensor_cores(precision: Precision, *, tf32: bool) -> str | None:
    if precision.stage not in _ON_TENSOR_CORES or _ON_TENSOR_CORES[precision.stage] != precision.accumulator:
        return (
            "the mma tile sums f16, bf16 or tf32 in f32, f64 in f64, and 8-bit integers in 32 bits, "
            f"so it cannot make {short_name(precision.out)} of {short_name(precision.stage)}. "
            "Use the register tile, as 'double_unit' does."
        )
    if precision.stage == F32 and not tf32:
        return (
            "the mma tile would round f32 operands to tf32, with 10 bits of fraction. "
            "Pass tf32=True, or use the register tile, as 'double_unit' does."
        )
    return None


def _tile_rules(scheme: Scheme) -> Iterator[str]:
    b, stage_type = scheme.blueprint, scheme.precision.stage
    m, n, k = b.tile_size
    if scheme.tile_units not in (1, PLANE):
        yield f"tile={name_of(b.tile)} does not say how many units share a tile. Give it `units = 1` or `units = 32`."
    if b.tile == "mma":
        if reason := why_no_tensor_cores(scheme.precision, tf32=b.tf32):
            yield reason
        depth = MMA_BYTES // stage_type.itemsize
        if (whole := (round_up(m, 16), round_up(n, 8), round_up(k, depth))) != b.tile_size:
            yield (
                f"an mma tile of {short_name(stage_type)} is made of 16x8x{depth} instructions, but tile_size is "
                f"{b.tile_size}. Use tile_size={whole}."
            )
    if b.tile == "vecmat":
        vector = power_of_two_below(min(k // PLANE, VECTOR_BYTES // stage_type.itemsize))
        if (m, k) != (1, PLANE * vector):
            yield (
                "a vecmat tile has one row, and gives each of 32 lanes a vector along k of 1, 2, 4, 8 or 16 bytes, "
                f"but tile_size is {b.tile_size} of {short_name(stage_type)}. Use tile_size={(1, n, PLANE * vector)}."
            )
    if (b.lhs_layout, b.rhs_layout) != ("row_major", "col_major") and (
        b.tile == "vecmat" or (b.tile == "mma" and stage_type.itemsize not in EITHER_LAYOUT)
    ):
        yield (
            f"the {b.tile} tile reads {short_name(stage_type)} along k, but the layouts are {b.lhs_layout} and "
            f"{b.rhs_layout}. Use lhs_layout='row_major' and rhs_layout='col_major'; other operands are then packed."
        )
    if scheme.writer == "plane" and scheme.tile_units == 1:
        yield "the plane writer copies out a plane's tile, but each unit has its own. Use writer='unit'."


def _stage_rules(scheme: Scheme) -> Iterator[str]:
    b = scheme.blueprint
    for name in ("partition", "stage", "global_partition"):
        if max(counts := getattr(b, name)) > MAX_COUNT:
            yield f"{name} is {counts}, but may count up to {MAX_COUNT} along an axis. Use larger tiles."
    if scheme.compute_units % PLANE:
        whole = (round_up(b.stage[0], PLANE // math.gcd(PLANE, b.stage[1])), b.stage[1])
        yield (
            f"stage {b.stage} has {scheme.compute_units} partitions for a unit each, which is no whole number of "
            f"planes of {PLANE}. Use stage={whole}."
        )
    if b.partition_buffering == "double" and b.partition[1] < 2:
        yield (
            f"double partition buffering fetches the next column of tiles, but partition {b.partition} has one. "
            "Use partition_buffering='single', or a partition with n of 2 or more."
        )
    outputs = math.prod((*b.tile_size[:2], *b.partition[:2]))
    held = outputs * (b.tile_size[2] if b.tile == "vecmat" else 1) // scheme.tile_units
    if (registers := held * scheme.precision.accumulator.itemsize // 4) > MAX_ACCUMULATORS:
        yield (
            f"tile_size {b.tile_size} and partition {b.partition} need {registers:,} registers for a unit's "
            f"accumulators, but it may have {MAX_ACCUMULATORS}. Use a smaller partition and a larger stage."
        )


def _schedule_rules(scheme: Scheme) -> Iterator[str]:
    b = scheme.blueprint
    if (b.schedule == "simple") != (scheme.stages == 1):
        buffers = "one buffer" if b.schedule == "simple" else "two buffers or more"
        yield f"the {b.schedule} schedule has {buffers}, but stages is {b.stages}. Use stages=None."
    if b.load_planes and b.schedule != "specialized":
        yield (
            f"load_planes is {b.load_planes}, but in the {b.schedule} schedule every plane computes. "
            "Use load_planes=None, or schedule='specialized'."
        )
    if b.schedule == "specialized" and scheme.stages > MAX_HANDED_OVER:
        yield (
            f"{scheme.stages} stages need {2 * scheme.stages} named barriers to change hands, but a cube has 15. "
            f"Use stages={MAX_HANDED_OVER}."
        )
    if b.schedule == "ordered" and (b.lhs_loader, b.lhs_async, b.stage[1]) != ("ordered", False, 1):
        yield (
            "in the ordered schedule a plane holds its next rows of lhs in registers, and no other plane may read "
            f"them, but lhs_loader is {name_of(b.lhs_loader)}, lhs_async is {b.lhs_async} and stage is {b.stage}. "
            f"Use lhs_loader='ordered', lhs_async=False and stage={(math.prod(b.stage), 1)}."
        )
    if b.interleaved and b.lhs_loader == "ordered":
        yield "the ordered loader gives each plane the adjacent rows of its partitions. Use interleaved=False."
    if b.rhs_loader == "ordered":
        yield "the ordered loader gives each plane its rows of lhs, so it cannot load rhs. Use rhs_loader='tilewise'."
    if b.lhs_loader == "ordered" and b.stage[0] % scheme.loading_planes:
        yield (
            f"the ordered loader gives each plane whole partitions of lhs, but {scheme.loading_planes} planes cannot "
            f"share the {b.stage[0]} of stage {b.stage}. Use lhs_loader='cyclic', or a stage with n of 1."
        )


def _loader_rules(scheme: Scheme, side: Side) -> Iterator[str]:
    name, stage, planes, element = side.name, side.stage, scheme.loading_planes, short_name(scheme.precision.stage)
    size = side.vector * stage.itemsize
    if size > VECTOR_BYTES or stage.run % side.vector:
        yield (
            f"{name}_vector is {side.vector} x {element}, but a vector has at most {VECTOR_BYTES} bytes, and must "
            f"divide the {stage.run} adjacent elements of a {'stage' if side.loader == 'strided' else 'tile'}. "
            f"Use {name}_vector=None."
        )
    tiles = math.prod(stage.tiles)
    if side.loader in ("tilewise", "ordered") and (short_by := side.depth_for_equal_shares(planes)) > 1:
        yield (
            f"the {side.loader} loader gives each plane whole tiles and each lane as many vectors, but {name} has "
            f"{tiles} tiles and {side.slots} vectors for {planes} planes of {PLANE} lanes. Use {name}_loader='cyclic', "
            f"or a partition with {short_by} times the k."
        )
    if side.asynchronous and side.dtype != scheme.precision.stage:
        yield (
            f"cp.async copies bytes as they are, but {name} is {short_name(side.dtype)} and its stage is {element}. "
            f"Use {name}_async=False."
        )
    if side.asynchronous and size < 4:
        yield (
            f"cp.async copies 4, 8 or 16 bytes, but a vector of {name} is {side.vector} x {element}. "
            f"Use {name}_async=False, or a larger tile and vector."
        )


def _skinny_rules(scheme: Scheme, target: Target) -> Iterator[str]:
    b = scheme.blueprint
    yield from _cube_rules(b, b.stage[1] * b.slices, target, f"in {b.slices} slices", "fewer slices")
    yield from skinny_rules(scheme, target)


def _compact_rules(scheme: Scheme, target: Target) -> Iterator[str]:
    yield from compact_rules(scheme, target)
    yield from _cube_rules(scheme.blueprint, scheme.compute_planes, target, "of tiles", "a larger partition")
    yield from broken_rules(replace(scheme, blueprint=plain_twin(scheme.blueprint)), target)


def _cube_rules(b: Blueprint, planes: int, target: Target, detail: str, cure: str) -> Iterator[str]:
    if (units := planes * PLANE) > MAX_THREADS:
        yield (
            f"stage {b.stage} {detail} makes a cube of {units:,} units, but it may have {MAX_THREADS:,}. "
            f"Use a smaller stage and {cure}."
        )
    most = Geometry(Dim3(1), Dim3(units)).blocks_per_multiprocessor(target, registers=MIN_REGISTERS)
    if b.occupancy > most:
        yield f"an SM of {target.name} holds {most} cubes of {units} units, not {b.occupancy}. Use occupancy={most}."


def _hardware_rules(scheme: Scheme, target: Target) -> Iterator[str]:
    b = scheme.blueprint
    yield from _cube_rules(b, scheme.planes, target, f"with {scheme.load_planes} load planes", "a larger partition")
    if scheme.shared_bytes > target.shared_bytes:
        each = sum(side.stage.bytes for side in scheme.sides)
        if scheme.shared_bytes > scheme.stage_bytes:
            parts, cure = f"{scheme.compute_planes} scratch tiles x {scheme.scratch.bytes:,}", "writer='unit'"
        else:
            fitting = target.shared_bytes // each
            parts = f"{scheme.stages} x {each:,}" if b.schedule != "ordered" else f"{scheme.stages} buffers of rhs"
            cure = f"stages={fitting}" if fitting > 1 else "a smaller partition"
        yield (
            f"a stage of {'x'.join(map(str, scheme.block))} ({short_name(scheme.precision.stage)}) needs "
            f"{scheme.shared_bytes:,} bytes of shared memory ({parts}), but {target.name} allows "
            f"{target.shared_bytes:,} per block. Use {cure}, or smaller tiles."
        )
