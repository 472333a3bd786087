"""The limits of the persistent schedule's blueprints."""

import math
from collections.abc import Iterator

from workbench.core.configs.matmul import MMA_BYTES, WARPGROUP
from workbench.core.configs.persistent import ROWS
from workbench.core.dtypes import F32
from workbench.core.stages import Major
from workbench.core.targets import MAX_CLUSTER, MAX_THREADS, Target
from workbench.core.tensor_maps import MAX_BOX
from workbench.ops.matmul.schedules.persistent.limits import (
    COLUMNS,
    LAYERS,
    SPARE_REGISTERS,
    by_registers,
    registers,
    shared_bytes,
    stage_bytes,
    stages_that_fit,
    takes_types,
)
from workbench.ops.matmul.sizes import DerivedSizes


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
