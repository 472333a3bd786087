"""What the persistent pipeline needs of an SM and of its operands: registers, shared memory, and what TMA can reach."""

import math
from dataclasses import dataclass, replace
from typing import Any

from workbench.core.architectures import HOPPER
from workbench.core.configs.matmul import LINE_BYTES
from workbench.core.configs.persistent import PLANE_ROWS, ROWS, WRITER_BYTES, writer_columns
from workbench.core.configs.scaled import bits_of, consumer_registers
from workbench.core.dtypes import F32
from workbench.core.layouts import VECTOR_BYTES, Layout, ceil_div, round_up
from workbench.core.precision import Precision
from workbench.core.targets import MAX_CLUSTER, MBARRIER_BYTES, RESERVED_SHARED, SCHEDULERS, WARP_SIZE, Target
from workbench.ops.matmul.matrices import Matrices, by_lines, has_whole_vectors
from workbench.ops.matmul.sizes import DerivedSizes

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


def takes_types(types: Precision) -> bool:
    return types.fits_tensor_cores and types.lhs == types.rhs and types.accumulator == F32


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


def inbox_bytes(sizes: DerivedSizes, parts: int) -> int:
    """A padded mbarrier, and the sums that a block gets from the others of a cluster that adds up `parts` of K."""
    (m, n, _), run = sizes.block_tile, PLANE_ROWS * writer_columns(sizes.types.out, sizes.blueprint.tile_size[1])
    return (VECTOR_BYTES + ceil_div(m * n // run, parts) * (parts - 1) * run * F32.itemsize) * (parts > 1)


def _bytes_per_stage(sizes: DerivedSizes) -> int:
    """A stage's lines, and its two mbarriers."""
    return staged_lines(sizes) * LINE_BYTES + 2 * MBARRIER_BYTES


def shared_bytes(sizes: DerivedSizes, stages: int, parts: int = 1) -> int:
    """The stages, and the epilogue's buffers."""
    return stages * _bytes_per_stage(sizes) + sizes.compute_warps * WRITER_BYTES + inbox_bytes(sizes, parts)


def stages_that_fit(sizes: DerivedSizes, target: Target, more: int = 0, parts: int = 1) -> int:
    """`more` is for any further bytes that each stage has."""
    room = (target.shared_bytes + RESERVED_SHARED) // sizes.blueprint.occupancy - RESERVED_SHARED
    return (room - shared_bytes(sizes, 0, parts)) // (_bytes_per_stage(sizes) + more)


def sums_in_cluster(sizes: DerivedSizes, matrices: Matrices, target: Target) -> bool:
    """Whether a cluster adds up the parts of K. The GPU must hold all such clusters at once, and each an inbox."""
    b, parts = sizes.blueprint, matrices.parts
    if not 1 < parts <= MAX_CLUSTER or b.cluster != (1, 1):
        return False
    # How many clusters of 5 to 7 blocks fit depends on a card's GPCs, but it is no fewer than of 8.
    clusters = target.clusters(parts if parts <= 4 else MAX_CLUSTER) * b.occupancy
    is_one_wave = matrices.tile_counts(*sizes.block_tile[:2]).size <= clusters * parts
    return is_one_wave and sizes.stages <= stages_that_fit(sizes, target, parts=parts)


@dataclass(frozen=True)
class BatchAxis:
    """The one axis of a TMA descriptor that spans all batch axes, with the longest stride that reaches each matrix."""

    stride: int
    extent: int

    @staticmethod
    def of(layout: Layout, parts: int = 1, part_stride: int = 0) -> "BatchAxis":
        axes = [*zip(layout.shape[:-2], layout.strides, strict=False), (parts, part_stride)]
        stride = math.gcd(*(stride for _, stride in axes)) or 1
        return BatchAxis(stride, sum((extent - 1) * step for extent, step in axes) // stride + 1)

    def counted(self, layout: Layout, *, whole: bool = False) -> Layout:
        """The layout with its batch strides counted in steps of this axis.

        Unless `whole`, the row and column strides become 0, since TMA takes those coordinates itself.
        """
        within = layout.strides[-2:] if whole else (0, 0)
        return replace(layout, strides=(*(stride // self.stride for stride in layout.strides[:-2]), *within))

    def tensor(self, lines: Layout) -> Layout:
        return replace(lines, shape=(self.extent, *lines.shape[-2:]), strides=(self.stride, *lines.strides[-2:]))


def is_mappable(lines: Layout) -> bool:
    """Whether a TMA descriptor can describe this matrix."""
    aligned = lines.line_alignment * lines.dtype.itemsize == VECTOR_BYTES
    reachable = min(lines.strides) >= 0 and BatchAxis.of(lines).extent <= MAX_EXTENT
    return lines.has_adjacent_last_axis and aligned and reachable


def lines_to_store(sizes: DerivedSizes, out: Layout) -> Layout | None:
    """The output viewed by its contiguous lines if TMA can store it, and otherwise None."""
    lines = by_lines(out, "row_major" if out.has_adjacent_last_axis else "col_major")
    whole = has_whole_vectors(lines, VECTOR_BYTES // out.dtype.itemsize)
    return lines if sizes.writer == "tma" and is_mappable(lines) and whole else None


def reaches(matrices: Matrices) -> bool:
    """Whether the problem fits the kernel's counters of lines, k and tiles, which always have 32 bits."""
    tiles = matrices.tile_counts(ROWS, min(COLUMNS)).size
    return max(matrices.m, matrices.n, matrices.k, tiles) <= MAX_EXTENT
