"""The compact schedule, for many small matrices that lie close together.

A block copies the memory that holds a few whole matrices, or a few rows of one, to shared memory in aligned 16-byte
pieces, and multiplies there. It has no spec twin: `plain_twin` gives the same bits.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from workbench.core.axes import Axis, axes_argument, positions
from workbench.core.configs.compact import CompactConfig, SharedImage
from workbench.core.configs.direct import Patch
from workbench.core.configs.matmul import LINE_BYTES, MMA_BYTES, Size
from workbench.core.dtypes import NDArray, struct_of
from workbench.core.launch import Dim3, Geometry, Schedule
from workbench.core.layouts import VECTOR_BYTES, Layout, ceil_div, power_of_two_below, round_up
from workbench.core.targets import BANK_BYTES, BANKS, MAX_GRID, WARP_SIZE, Target
from workbench.ops.copies import schedule_copies
from workbench.ops.matmul.blueprint import Blueprint
from workbench.ops.matmul.kernel import MatmulKernel, block_rules
from workbench.ops.matmul.matrices import Matrices
from workbench.ops.matmul.request import Request
from workbench.ops.matmul.schedules import direct, layered
from workbench.ops.matmul.sizes import DerivedSizes
from workbench.ops.matmul.work import Work, resident_blocks, waves_of

MAX_TILE = 64  # the most rows or columns of an mma tile
_UNROLLED = 512  # about how many instructions the unrolled loop over k may have
_COMPACT_BYTES = (10_000, 20_000)  # the shared memory per block to aim for


class BlockShare(NamedTuple):
    """What one block computes: several whole matrices along the last batch axis, or some rows of one."""

    matrices: int
    rows: int
    axes: list[Axis]  # the loops over the grid's blocks
    last: Axis  # the last batch axis
    spans: list[SharedImage]  # for lhs, rhs and out

    @property
    def shared_bytes(self) -> int:
        return self.spans[-1].stop


def candidates(request: Request) -> Iterator[Blueprint]:
    matrices = request.matrices
    m, n, k = matrices.m, matrices.n, matrices.k
    are_many_and_small = min(m, n) <= 256 and k <= 128 and matrices.batches * m * (n + k) >= 2**17
    if are_many_and_small and (request.types.sums_halves or not request.needs_tensor_cores):
        yield from (b for b in recipe(request) if block_share(request.sizes(b), matrices, request.target))


def recipe(request: Request) -> Iterator[Blueprint]:
    """Sizes a block so that its tiles add up to about _COMPACT_BYTES of operands."""
    matrices, size = request.matrices, request.types.stage.itemsize
    m, n, k = (max(extent, 1) for extent in (matrices.m, matrices.n, matrices.k))
    drafts: list[Blueprint] = []
    filled = m * n * k / (round_up(m, 16) * round_up(n, 8) * round_up(k, 16))  # the useful share of mma work
    if not request.types.sums_halves or (not request.batch_invariant and (request.thorough or filled < 0.2)):
        drafts += direct.recipe(request)
        largest = max(math.prod(b.tile_size[:2]) for b in drafts)
        drafts = [b for b in drafts if 6 * math.prod(b.tile_size[:2]) >= largest]
    if request.types.sums_halves:
        heights = {min(round_up(m, 16), most) for most in (16, 32)}
        widths = {round_up(ceil_div(n, ceil_div(n, most)), 8) for most in (24, 48)}
        tiles = itertools.product(sorted(heights), sorted(widths), [MMA_BYTES // size])
        drafts += (request.base.replace(tile="mma", tile_size=tile) for tile in tiles)
    for draft in drafts:
        (rows, columns, _), by_threads = draft.tile_size, draft.tile == "register"
        each = size * (m * k + k * n + m * n) / (ceil_div(m, rows) * ceil_div(n, columns))  # bytes of a tile
        for sharers in request.among([64, 128], [256]) if by_threads else request.among([2, 4], [8]):
            for turns in sorted({min(power_of_two_below(wanted / (each * sharers)), 8) for wanted in _COMPACT_BYTES}):
                yield draft.replace(schedule="compact", stage=(sharers, 1), partition=(turns, 1, 1))


def rules(sizes: DerivedSizes, target: Target) -> Iterator[str]:
    b, (m, n, _) = sizes.blueprint, sizes.blueprint.tile_size
    if b.tile not in ("register", "mma") or (b.tile == "mma" and not sizes.types.sums_halves):
        yield (
            "the compact schedule has a register tile, and an mma tile that sums two operands of f16 or bf16 in f32. "
            f"These are {sizes.types}. Use tile='register'."
        )
    size = (min(round_up(m, 16), MAX_TILE), min(round_up(n, 8), MAX_TILE), MMA_BYTES // 2)
    if b.tile == "mma" and b.tile_size != size:
        yield (
            f"a compact mma tile has up to {MAX_TILE}x{MAX_TILE} outputs, in one layer of 16x8x16 instructions, but "
            f"tile_size is {b.tile_size}. Use tile_size={size}."
        )
    if b.tile == "register":
        yield from direct.rules(sizes, target)
    yield from block_rules(b, sizes.compute_warps, target, "of tiles", "a larger partition")
    if b.tile == "mma":
        yield from layered.KERNEL.rules(replace(sizes, blueprint=plain_twin(b)), target)


def plain_twin(b: Blueprint) -> Blueprint:
    """The same tile in the direct or the simple schedule, which gives the same bits and takes any operands."""
    kept = Blueprint(tile_size=b.tile_size, out_dtype=b.out_dtype, transposed=b.transposed, folded=b.folded)
    return kept.replace(tile="mma", stage=(1, 1)) if b.tile == "mma" else kept.replace(schedule="direct")


def fallback(sizes: DerivedSizes, matrices: Matrices, target: Target) -> Blueprint | None:
    dense = matrices.out.seen_as(Layout.dense(matrices.out.layout.shape, matrices.out.layout.dtype))
    return None if block_share(sizes, matrices.storing_to(dense), target) else plain_twin(sizes.blueprint)


def block_share(sizes: DerivedSizes, matrices: Matrices, target: Target) -> BlockShare | None:
    """Works out which matrices or rows a block computes, and where their memory lies in shared memory.

    Returns None if that memory would not fit, or would be mostly gaps between elements. The output must be dense.
    """
    b, (lhs, rhs, bias, out) = sizes.blueprint, matrices.layouts
    if not (0 < matrices.k <= target.shared_bytes and out.size):  # a broadcast K may fit, but is too deep to unroll
        return None
    (m, n, _), (*outer, last) = b.tile_size, matrices.batch_axes()
    down, wanted = ceil_div(matrices.m, m), max(math.prod(b.stage) * b.partition[0] // ceil_div(matrices.n, n), 1)
    count, rows = max(wanted // down, 1) if last.extent > 1 else 1, min(wanted * m, matrices.m)
    axes = [
        *(Axis(axis.extent, (*axis.strides, 0, 0)) for axis in outer),
        Axis(last.extent, (*last.strides, 1, 0)).in_steps_of(count),
        Axis(matrices.m, (lhs.strides[-2], 0, bias.strides[-2], out.strides[-2], 0, 1)).in_steps_of(rows),
    ]
    spans: list[SharedImage] = []
    for operand, layout, height in ((0, lhs, rows), (1, rhs, matrices.k), (3, out, rows)):
        own = Layout((count, height, layout.shape[-1]), (last.strides[operand], *layout.strides[-2:]), layout.dtype)
        size, length, start = layout.dtype.itemsize, len(own.span), spans[-1].stop if spans else 0
        if own.span.start < 0 or length * size > 2 * own.distinct_bytes:
            return None
        steps = (axis.strides[operand] * size for axis in axes if axis.extent > 1)
        aligned = math.gcd(layout.alignment, *steps) == VECTOR_BYTES
        swizzled = b.tile == "mma" and max(own.byte_strides[1:]) % MMA_BYTES == 0
        stop = start + round_up(length * size + VECTOR_BYTES * (not aligned), LINE_BYTES)
        by_matrix, by_row, by_column = own.strides
        spans.append(SharedImage(by_matrix, by_row, by_column, length, aligned, swizzled, start, stop))
    fits = spans[-1].stop <= target.shared_bytes and positions(axes) <= MAX_GRID[0]
    return BlockShare(count, rows, axes, last, spans) if fits else None


def patches_of(b: Blueprint, matrices: Matrices) -> list[Patch]:
    """How a thread accesses each operand. A lane of an mma tile holds pairs of elements."""
    m, n, k = b.tile_size
    heights, widths = ((1, 2, 1, 1), (2, 1, 1, 2)) if b.tile == "mma" else ((m, k, m, m), (k, n, n, n))
    return [*map(direct.patch_of, matrices.layouts, heights, widths)]


def launch(schedule: Schedule, sizes: DerivedSizes, matrices: Matrices) -> None:
    b, out = sizes.blueprint, matrices.out
    if not out.layout.is_contiguous:
        result = schedule.allocate(Layout.dense(out.layout.shape, out.layout.dtype))
        launch(schedule, sizes, matrices.storing_to(result))
        return schedule_copies(schedule, (result, out))
    share = block_share(sizes, matrices, schedule.target)
    assert share  # or the fallback would run

    tile, bias = Size(*b.tile_size), matrices.layouts[2]
    patches = patches_of(b, matrices)
    index = matrices.index_type(max(matrices.m, share.last.extent))
    blocks = axes_argument(share.axes, index)
    fields = [("axes", blocks.dtype), ("bias_strides", index, (3,)), ("matrices", index), ("m", index)]
    argument = struct_of(fields, blocks, (share.last.strides[2], *bias.strides[-2:]), share.last.extent, matrices.m)
    config = CompactConfig(
        **matrices.constants(sizes.types, index, argument),
        units=sizes.compute_warps * WARP_SIZE,
        tile=str(b.tile),
        tile_size=tile,
        steps_at_once=max(_UNROLLED // (math.prod(tile) // sizes.tile_threads + tile.m + tile.n), 1),
        matrices=share.matrices,
        rows=share.rows,
        n=matrices.n,
        k=matrices.k,
        whole=share.rows == matrices.m,
        lhs=patches[0],
        rhs=patches[1],
        bias_access=patches[2],
        out=patches[3],
        lhs_span=share.spans[0],
        rhs_span=share.spans[1],
        out_span=share.spans[2],
    )
    geometry = Geometry(Dim3(positions(share.axes)), Dim3(WARP_SIZE, sizes.compute_warps), share.shared_bytes)
    return schedule.add("matmul.compact.compact", geometry, *matrices.pointers, argument, C=config)


def _wavefronts(starts: NDArray, size: int) -> int:
    """The shared-memory wavefronts of a warp whose lanes access `size` bytes at these byte offsets."""
    words = np.unique(starts[:, None] // BANK_BYTES + np.arange(max(size // BANK_BYTES, 1)))
    return int(np.bincount(words % BANKS).max())


def _tile_work(sizes: DerivedSizes, matrices: Matrices, share: BlockShare) -> dict[str, float]:
    """What a warp does for one mma tile, or for one register tile in each lane."""
    b, (m, n, k), lane = sizes.blueprint, sizes.blueprint.tile_size, np.arange(WARP_SIZE)
    down, across, steps = ceil_div(share.rows, m), ceil_div(matrices.n, n), ceil_div(matrices.k, k)
    matrix, row, column = lane // (down * across), lane // across % down * m, lane % across * n
    places = (row, 0 * lane), (0 * lane, column), (row, column)
    tile: dict[str, float] = defaultdict(float, tile=1)
    if b.tile == "mma":
        matrix, line, pair = 0 * lane, lane // 4, lane % 4 * 2
        places = (line, pair), (pair, line), (line, pair)
        tile["mma"] = steps * m * n / 128
    else:
        tile["fma"] = steps * m * n * k * sizes.types.accumulator.itemsize / 4
        tile["conversion"] = steps * k * (m + n) * (sizes.types.stage.itemsize < 4)
    (lhs, rhs, _, out), areas = patches_of(b, matrices), (m * matrices.k, matrices.k * n, m * n)
    for patch, span, (rows, columns), elements in zip((lhs, rhs, out), share.spans, places, areas, strict=True):
        size, vector = patch.dtype.itemsize, patch.down * patch.across
        starts = size * (matrix * span.matrix_stride + rows * span.row_stride + columns * span.column_stride)
        tile[f"access of the {b.tile} tile"] += (accesses := elements / vector / sizes.tile_threads)
        tile["wavefront"] += accesses * (1 if span.swizzled else _wavefronts(starts, size * vector))
    return tile


def work(sizes: DerivedSizes, matrices: Matrices, target: Target) -> Work:
    """The busiest SM runs `own` blocks, and each warp of a block computes `turns` tiles one after another."""
    (m, n, k), warps, share = sizes.blueprint.tile_size, sizes.compute_warps, block_share(sizes, matrices, target)
    assert share
    tile, words = _tile_work(sizes, matrices, share), sizes.types.accumulator.itemsize // 4
    in_block = min(share.matrices, share.last.extent) * ceil_div(share.rows, m) * ceil_div(matrices.n, n)
    tiles = in_block * sizes.tile_threads / WARP_SIZE  # counted in warps
    registers = 32 + (1.5 * m * n / WARP_SIZE if sizes.tile_threads > 1 else words * (m * n + k * (m + n)) / 1.5)
    blocks, resident = positions(share.axes), resident_blocks(target, warps, registers, share.shared_bytes)
    own, waves = ceil_div(blocks, target.multiprocessors), waves_of(blocks, target.multiprocessors * resident)
    turns, together = math.ceil(tiles / warps), min(own, resident)
    misaligned = not all(span.aligned for span in share.spans)
    return {
        "start": {
            "launch": 1,
            **{f"{item}, in the last wave": together * tiles * count for item, count in tile.items()},
            **{f"{item}, in the last block": turns * count for item, count in tile.items()},
            "wave that nothing hides": waves / resident,
            "misaligned late wave": (own > resident) * misaligned * tile["wavefront"] * turns,
            "misaligned warp": own * warps * misaligned,
            "first use of an access": own * warps * tile["access of the mma tile"],
            "byte per warp": share.shared_bytes / warps,
        },
        "instructions": {
            **{item: own * math.ceil(tiles) * count for item, count in tile.items()},
            "byte staged": own * share.shared_bytes,
        },
        "latency": {"wave": waves, **{f"{item} in turn": waves * turns * count for item, count in tile.items()}},
        "memory": {},
    }


KERNEL = MatmulKernel(
    fields=("tile", "partition", "stage"),
    algorithms={"compact": recipe},
    candidates=candidates,
    rules=rules,
    launch=launch,
    work=work,
    prices="compact",
    fallback=fallback,
    for_spec=plain_twin,
)
