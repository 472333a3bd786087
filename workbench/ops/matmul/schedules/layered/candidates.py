"""Candidate blueprints for the layered kernel: each recipe proposes several sizes, and the cost model picks one."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from workbench.core.configs.layered import Side
from workbench.core.configs.matmul import LINE_BYTES, MMA_BYTES
from workbench.core.dtypes import F32
from workbench.core.launch import Dim3, Geometry
from workbench.core.layouts import VECTOR_BYTES, Layout, ceil_div, power_of_two_above, power_of_two_below
from workbench.core.targets import RESERVED_SHARED, WARP_SIZE
from workbench.ops.matmul.blueprint import Blueprint, ScheduleName
from workbench.ops.matmul.kernel import Recipe
from workbench.ops.matmul.matrices import by_lines, natural_layout, share_of, widest_vector
from workbench.ops.matmul.request import Request
from workbench.ops.matmul.schedules.layered.rules import EITHER_LAYOUT

# An operand is packed to align it, or to transpose it, only if each of its elements is used at least this often.
WORTH_PACKING, WORTH_TRANSPOSING = 64, 1024
_SHALLOW = 256  # up to this K, the stores matter as much as the loop over k
# A warp reads 32 bytes of f64 from each of 4 runs at once. Swizzled runs of an odd multiple of this have no conflicts.
F64_RUN = 256
_MOST_REGISTERS = 208  # the limit on `thread_registers`
_LOAD_REGISTERS = 24  # allowed on top of `thread_registers` if cp.async copies narrowed vectors
_FEWEST_REGISTERS = 96  # an interleaved tile's `occupancy` leaves each thread at least this many

# The sizes to try: the (m, n) outputs of a partition, then the (m, n) partitions of a stage. A partition is a thread's
# share with register tiles, and a warp's with mma tiles. Only the tuner tries the rare sizes.
_THREAD_SIZES = [
    *((16, 8, 16, 16), (8, 8, 16, 8), (8, 8, 8, 16), (8, 8, 4, 32), (8, 8, 8, 8), (8, 4, 8, 16), (8, 4, 16, 8)),
    *((8, 4, 4, 16), (8, 4, 4, 32), (16, 2, 4, 32), (8, 2, 8, 16), (4, 4, 8, 8), (8, 1, 2, 32), (2, 2, 8, 8)),
    *((1, 4, 32, 1), (1, 1, 4, 8)),
]
_RARE_THREAD_SIZES = [(8, 8, 16, 16), (4, 4, 16, 16), (4, 4, 32, 4), (4, 1, 1, 32), (1, 1, 1, 32), (1, 1, 32, 1)]
_MMA_FOUR_WARPS = [(64, 64, 2, 2), (32, 64, 2, 2), (16, 32, 2, 2), (16, 16, 1, 4), (16, 8, 1, 4), (16, 8, 4, 1)]
_MMA_SIZES = {
    "simple": _MMA_FOUR_WARPS,  # only another block on its SM can hide a block's loads
    "double": [(32, 64, 4, 2), (32, 32, 4, 2), (16, 64, 4, 1), (32, 32, 2, 2), *_MMA_FOUR_WARPS],
    "ordered": [(32, 128, 4, 1), (32, 64, 4, 1), (16, 64, 4, 1)],
    "specialized": _MMA_FOUR_WARPS,  # load warps take as many registers as the others
}
# f64 is bound by arithmetic even in small tiles, so it gains most from sizes that share the output out evenly.
_F64_SIZES = [
    *((32, n, 2, 2) for n in (24, 40, 48, 56)),
    *((48, n, 2, across) for n in (24, 32, 40) for across in (2, 4)),
    *((32, 40, 4, 2), (32, 48, 4, 2), (32, 24, 2, 4), (32, 32, 4, 1), (48, 16, 1, 4)),
    *((16, 32, 4, 1), (16, 24, 2, 2), (16, 16, 2, 2)),
]
_RARE_MMA_SIZES = [(64, 64, 2, 4), (32, 32, 4, 1), (16, 32, 4, 1), (16, 8, 1, 1)]


def candidates(request: Request) -> Iterator[Blueprint]:
    """`auto` tries the double schedule, on tensor cores if it may, with and without packing."""
    matrices, on_tensor_cores = request.matrices, request.on_tensor_cores
    m, n, k = matrices.m, matrices.n, matrices.k
    # Types of one or two bytes, with extents that are all multiples of 8, are tried only with packing allowed.
    packing = (True, False) if request.types.stage.itemsize > 2 or any(extent % 8 for extent in (m, n, k)) else (True,)
    ways = [request]
    if k >= 1024 and min(m, n) <= 32 and not on_tensor_cores:  # a deep K makes up for the scattered stores
        ways.append(request.arranged(transposed=True))
    for way, packs in itertools.product(ways, packing):
        yield from (mma if on_tensor_cores else register_tiles)("double", replace(way, splits=True, packs=packs))


def vecmat(schedule: ScheduleName, request: Request) -> Iterator[Blueprint]:
    """Proposes a vecmat tile: a warp computes a vector of outputs, and a lane multiplies a vector of lhs at a time."""
    matrices, types = request.matrices, request.types
    vector = math.gcd(VECTOR_BYTES // types.stage.itemsize, matrices.k)
    if matrices.lhs.layout.has_adjacent_last_axis and not request.batch_invariant:  # strides vary with the batch
        vector = math.gcd(vector, *matrices.lhs.layout.strides[:-1])
    yield Blueprint(
        tile="vecmat",
        tile_size=(1, math.gcd(VECTOR_BYTES // types.out.itemsize, matrices.n), WARP_SIZE * vector),
        stage=(1, 1),
        schedule=schedule,
        rhs_layout="col_major",
        rhs_order="col_major",
        lhs_vector=vector,
        rhs_vector=vector,
        cube_count="sm",
        global_order="swizzle_row",
        global_order_width=2,
    )


def thread_registers(m: int, n: int, k: int, words: int) -> int:
    """Estimates a thread's registers: a base, m x n accumulators, and operands that are read k deep at a time.

    Each value takes `words` registers.
    """
    return 40 + words * (m * n + max(k, 2) * (m + min(n, 4)))


def register_tiles(schedule: ScheduleName, request: Request) -> Iterator[Blueprint]:
    """Proposes register tiles, in which each thread computes its own outputs.

    They are fastest as outer products, with a column-major lhs and a row-major rhs. So an operand is packed into that
    layout if each of its elements is used often enough.
    """
    matrices, lhs, rhs = request.matrices, *request.matrices.layouts[:2]
    draft = request.base.replace(
        schedule=schedule,
        lhs_layout="col_major"
        if request.packs and matrices.n >= WORTH_TRANSPOSING
        else natural_layout(lhs, "row_major"),
        rhs_layout="row_major" if request.packs and matrices.m >= WORTH_PACKING else natural_layout(rhs, "col_major"),
        lhs_loader="strided",
        rhs_loader="strided",
        cube_count="flattened",
        global_order="swizzle_row",
    )
    is_outer = (draft.lhs_layout, draft.rhs_layout) == ("col_major", "row_major")
    k, words = 1 if is_outer else _thread_vector(request), request.types.accumulator.itemsize // 4
    # For a small M, add sizes in which one block covers all the rows.
    all_rows = [(8, n, ceil_div(matrices.m, 8), WARP_SIZE) for n in (2, 4) if 4 < matrices.m <= 64]
    # The simple schedule skips the first and largest of _THREAD_SIZES.
    for m, n, *stage in request.among([*all_rows, *_THREAD_SIZES[schedule == "simple" :]], _RARE_THREAD_SIZES):
        # With so small a K the stores dominate, and fewer than 16 threads along n would store short runs.
        short_stores = matrices.k <= 32 and stage[1] < 16 and matrices.n > 16 * n
        if thread_registers(m, n, k, words) <= _MOST_REGISTERS and not short_stores:
            form = _one_tile if is_outer and matrices.k > _SHALLOW else _interleaved
            yield from form(draft.replace(tile_size=(m, n, k), stage=stage), request)


def _thread_vector(request: Request) -> int:
    """How many elements a thread reads from shared memory at a time."""
    return min(VECTOR_BYTES // request.types.stage.itemsize, 4)


def _one_tile(draft: Blueprint, request: Request) -> Iterator[Blueprint]:
    """Gives each thread one large tile, which makes the fastest loop over k."""
    m, n, _ = draft.tile_size
    swizzle = _swizzle(n * request.types.stage.itemsize)
    draft = draft.replace(partition=(1, 1, 16 if m * n >= 64 else 32), rhs_swizzle=swizzle)
    return _pipelined(draft, request, most_stages=2 if m * n >= 32 else 8)


def _interleaved(draft: Blueprint, request: Request) -> Iterator[Blueprint]:
    """Cuts a thread's outputs into small interleaved tiles, for conflict-free reads along k and coalesced stores.

    The draft's `tile_size` holds all of a thread's m x n outputs, and the k that it reads at a time.
    """
    matrices, (m, n, k), vector = request.matrices, draft.tile_size, _thread_vector(request)
    depth = max(min(power_of_two_above(matrices.k), 16 if m * n >= 32 else 32), k)
    swizzle = _swizzle(depth * request.types.stage.itemsize)
    draft = draft.replace(
        interleaved=True,
        lhs_swizzle=swizzle * (draft.lhs_layout == "row_major" and draft.stage[1] < 16),  # else reads are broadcasts
        rhs_swizzle=swizzle * (draft.rhs_layout == "col_major"),
    )
    height = min(m, vector) if draft.lhs_layout == "col_major" else 1
    widths = {min(n, vector) if draft.rhs_layout == "row_major" else 1}
    registers = thread_registers(m, n, k, request.types.accumulator.itemsize // 4)
    registers += 8 * (draft.lhs_layout == "row_major" and draft.rhs_layout == "col_major")  # Both are read along k.
    # If N is no multiple of the vector and the stores matter, also try tiles that are one column wide.
    for width in sorted(widths | {1} if matrices.n % vector and matrices.k <= _SHALLOW else widths):
        sized = draft.replace(tile_size=(height, width, k), partition=(m // height, n // width, depth // k))
        # The more outputs a thread has, the fewer stages it gets.
        for b in _pipelined(sized, request, most_stages=2 if m * n > 32 else 3 if m * n == 32 else 8):
            # `occupancy` becomes the launch bound that limits registers. Without it the compiler spends every register
            # on early loads, which only help without cp.async.
            wanted = max(registers + _LOAD_REGISTERS * bool(b.lhs_vector or b.rhs_vector), _FEWEST_REGISTERS)
            fitting = Geometry(Dim3(1), Dim3(*b.stage)).blocks_per_multiprocessor(request.target, registers=wanted)
            yield b.replace(occupancy=max(fitting, 1) if b.lhs_async and b.rhs_async else 1)


def mma(schedule: ScheduleName, request: Request) -> Iterator[Blueprint]:
    """Proposes mma tiles, in which each warp computes its outputs on the tensor cores."""
    matrices, size = request.matrices, request.types.stage.itemsize
    ordered = schedule == "ordered"
    k = MMA_BYTES // size * (2 if ordered else 1)  # the ordered loader reads lhs tile by tile
    is_tuned_f64 = size == 8 and schedule == "double"
    deepest = (LINE_BYTES, F64_RUN) if is_tuned_f64 else (LINE_BYTES,)
    depths = sorted({max(min(power_of_two_above(matrices.share), most // size), k) for most in deepest})
    # Whether operands keep their own layouts. f32 that lies across k is read element by element, so it is packed along
    # k if that is allowed.
    in_place = size in EITHER_LAYOUT and not (size == 4 and request.packs)
    lhs_layout = natural_layout(matrices.lhs.layout, "row_major") if in_place else "row_major"
    rhs_layout = natural_layout(matrices.rhs.layout, "col_major") if in_place else "col_major"

    def loading(side: str, k_major: bool, stage_lines: int, tile_lines: int, depth: int) -> dict[str, Any]:
        """The loader and swizzle for one operand that keep ldmatrix free of bank conflicts.

        ldmatrix reads 16 bytes from each of 8 lines. A swizzle spreads them over the banks if no line is longer than
        it.
        """
        stage_run, tile_run = (depth, k) if k_major else (stage_lines, tile_lines)
        if ordered and side == "lhs":
            loader, swizzle = "ordered", _swizzle(tile_run * size)
        elif size == 8 and stage_run * size % (2 * F64_RUN) == F64_RUN:
            loader, swizzle = "strided", LINE_BYTES
        elif size == 8 and k_major and tile_lines >= 32:  # f64 is read 32 bytes at a time, from 4 lines of a tile
            loader, swizzle = "cyclic", 0
        elif stage_run * size <= LINE_BYTES:
            loader, swizzle = "strided", _swizzle(stage_run * size)
        else:
            loader, swizzle = "cyclic", _swizzle(tile_run * size)
        return {f"{side}_loader": loader, f"{side}_swizzle": swizzle}

    likely = [*_MMA_SIZES[schedule], *_F64_SIZES * is_tuned_f64, (16, 16, 1, 1)]
    for (m, n, down, across), depth in itertools.product(request.among(likely, _RARE_MMA_SIZES), depths):
        tile_n = F64_RUN // size if is_tuned_f64 and n == 64 and rhs_layout == "row_major" else min(n, 64)
        draft = request.base.replace(
            tile="mma",
            tile_size=(m, tile_n, k),
            tf32=request.tf32 and request.types.stage == F32,
            partition=(1, n // tile_n, depth // k),
            stage=(down, across),
            schedule=schedule,
            lhs_layout=lhs_layout,
            rhs_layout=rhs_layout,
            out_swizzle=_swizzle(tile_n * request.types.out.itemsize),
            cube_count="flattened",
            global_order="swizzle_row",
            **loading("lhs", lhs_layout == "row_major", m * down, m, depth),
            **loading("rhs", rhs_layout == "col_major", n * across, tile_n, depth),
        )
        # A thread's accumulators may take 128 registers, or 64 if synchronous loads need registers too.
        registers = m * n * request.types.accumulator.itemsize // (4 * WARP_SIZE)
        for blueprint in _pipelined(draft, request, most_stages=4 if schedule == "specialized" else 8):
            both = blueprint.lhs_async and blueprint.rhs_async
            if registers <= (128 if both or (ordered and blueprint.rhs_async) else 64):
                yield blueprint.replace(partition_buffering="deferred" if both else "single")


def _swizzle(line_bytes: int) -> int:
    """The swizzle in bytes for lines of this length. A line of one vector needs none."""
    return power_of_two_below(min(line_bytes, LINE_BYTES)) if line_bytes >= 2 * VECTOR_BYTES else 0


def _pipelined(blueprint: Blueprint, request: Request, most_stages: int) -> Iterator[Blueprint]:
    """Completes a blueprint with cp.async, its number of stages, and each split of K that is worth trying.

    An operand gets cp.async if that can read it in place, or if it is worth packing. If both operands get it, there
    are as many stages as fit in shared memory, up to `most_stages`.
    """
    matrices, target, sizes = request.matrices, request.target, request.sizes(blueprint)

    def async_fields(side: Side, operand: Layout, uses: int) -> dict[str, Any]:
        lines, vector = by_lines(operand, side.stage.layout), side.vector
        if lines.has_adjacent_last_axis and not (request.packs and uses >= WORTH_PACKING):
            vector = widest_vector(lines, vector)
        if side.dtype != request.types.stage or side.loader == "ordered" or vector * side.dtype.itemsize < 4:
            return {}  # cp.async cannot convert types, fill the ordered loader's registers, or copy under 4 bytes.
        return {f"{side.name}_async": True, f"{side.name}_vector": vector if vector < side.vector else None}

    lhs, rhs = map(async_fields, sizes.sides, matrices.layouts, (matrices.n, matrices.m))
    blueprint = blueprint.replace(**lhs, **rhs)
    blocks = matrices.tile_counts(sizes.block_tile.m, sizes.block_tile.n).size
    accumulators = sizes.block_tile.m * sizes.block_tile.n * request.types.accumulator.itemsize // 4
    # How many blocks an SM's registers hold, if a thread needs twice its accumulators. At most 4 are planned for.
    blocks_by_registers = max(
        target.architecture.registers // (2 * accumulators * sizes.warps // sizes.compute_warps), 1
    )
    stage_bytes = sum(side.stage.bytes for side in sizes.sides)
    for parts in request.parts_for(blocks, range(1, min(blocks_by_registers, 4) + 1)) if request.splits else [1]:
        resident = max(min(ceil_div(blocks * parts, target.multiprocessors), blocks_by_registers, 4), 1)
        fitting = (target.shared_bytes // resident - RESERVED_SHARED) // stage_bytes
        stages = max(min(fitting, most_stages, ceil_div(share_of(matrices.k, parts), sizes.block_tile.k)), 2)
        yield blueprint.replace(
            split_k=parts, stages=stages if blueprint.schedule != "simple" and lhs and rhs else None
        )


ALGORITHMS: dict[str, Recipe] = {
    "simple_vecmat": functools.partial(vecmat, "simple"),
    "double_vecmat": functools.partial(vecmat, "double"),
    "simple_unit": functools.partial(register_tiles, "simple"),
    "double_unit": functools.partial(register_tiles, "double"),
    "simple_mma": functools.partial(mma, "simple"),
    "double_mma": functools.partial(mma, "double"),
    "ordered_mma": functools.partial(mma, "ordered"),
    "specialized_mma": functools.partial(mma, "specialized"),
}
