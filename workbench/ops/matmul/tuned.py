"""Recipes for the persistent, skinny, direct and compact schedules, and the ways to arrange a problem for them."""

import itertools
import math
import operator
from collections.abc import Iterator
from dataclasses import replace

from workbench.core.dtypes import F32
from workbench.core.layouts import VECTOR_BYTES, ceil_div, power_of_two_above, power_of_two_below, round_up
from workbench.core.targets import MAX_CLUSTER, PLANE
from workbench.ops.matmul import direct as direct_schedule
from workbench.ops.matmul.blueprint import Blueprint
from workbench.ops.matmul.persistent import COLUMNS, LAYERS, ROWS, stages_that_fit
from workbench.ops.matmul.recipes import natural_layout
from workbench.ops.matmul.request import Request
from workbench.ops.matmul.scheme import LINE_BYTES, MMA_BYTES
from workbench.ops.matmul.skinny import GROUP, GROUPS, MAX_ROWS

# Warpgroups down and across, the tiles of each, a tile's columns, and the cubes of an SM.
_PERSISTENT_SIZES = [
    *((2, 1, 1, columns, 1) for columns in (256, 224, 192, 160, 128, 112, 96, 80, 64)),
    *((1, 1, 1, columns, 1) for columns in (192, 160, 128, 96, 80, 64, 48, 32, 16)),
    *((3, 1, 1, 128, 1), (1, 2, 1, 64, 1), (1, 1, 1, 128, 2), (1, 1, 1, 64, 2), (1, 1, 1, 32, 3)),
]
_RARE_PERSISTENT_SIZES = [
    *((2, 1, 2, 128, 1), (3, 1, 1, 96, 1), (3, 1, 1, 64, 1), (2, 1, 1, 48, 1), (2, 1, 1, 32, 1), (1, 2, 1, 128, 1)),
    *((1, 1, 1, 112, 1), (1, 1, 1, 16, 2), (1, 1, 1, 64, 4)),
]
_CLUSTERS, _RARE_CLUSTERS = [(1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 4)], [(2, 4), (4, 2)]
_MOST_STAGES = 12
_RESIDENT_PLANES = 16
_COMPACT_BYTES = (10_000, 20_000)  # of a cube, at most


def persistent(request: Request) -> Iterator[Blueprint]:
    matrices, size = request.matrices, request.types.stage.itemsize
    lhs, rhs, _, _ = matrices.layouts
    lhs_layout = natural_layout(lhs, "row_major") if size == 2 else "row_major"
    rhs_layout = natural_layout(rhs, "col_major") if size == 2 else "col_major"
    for down, across, tiles, columns, occupancy in request.among(_PERSISTENT_SIZES, _RARE_PERSISTENT_SIZES):
        m, n = down * tiles * ROWS, across * columns
        idle = (m > ROWS and m >= 2 * matrices.m) or (n > min(COLUMNS) and n >= 2 * matrices.n)
        wasteful = rhs_layout == "row_major" and (n < 0.75 * round_up(n, ROWS) and n < matrices.n)
        if idle or wasteful:
            continue
        counts = matrices.block_counts(m, n)
        if n < min(matrices.n, 64) and counts.size > 4 * request.target.multiprocessors:  # wider ones fill the GPU too
            continue
        draft = request.blueprint(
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
        stages = max(min(stages_that_fit(request.scheme(draft), request.target), _MOST_STAGES), 2)
        for cluster in request.among(_CLUSTERS, _RARE_CLUSTERS):
            clusters, cubes = matrices.block_counts(m * cluster[0], n * cluster[1]), math.prod(cluster)
            shares = all(map(operator.ge, counts, cluster)) and occupancy == 1 and matrices.k >= 128 * cubes
            if cubes == 1 or (shares and (cubes == 2 or clusters.size <= request.target.clusters(cubes))):
                order = _order(clusters.x, clusters.y, m * cluster[0])
                for parts in request.parts_for(counts.size, sorted({1, occupancy})) if cubes <= 2 else [1]:
                    yield draft.replace(stages=stages, cluster=cluster, split_k=parts, **order)


def _order(down: int, across: int, rows: int) -> dict[str, object]:
    """A wave of cubes should cover a square, whose operands stay in L2."""
    widths = range(max(1024 // rows, 2), 4096 // rows + 1)
    for name, count in (("swizzle_row", down), ("swizzle_col", across)):
        if fitting := [width for width in widths if count % width == 0]:
            return {"global_order": name, "global_order_width": min(fitting, key=lambda w: abs(w * rows - 2048))}
    return {"global_order": "row_major" if across <= down else "col_major"}


def skinny(request: Request) -> Iterator[Blueprint]:
    if request.matrices.n < request.matrices.m and request.matrices.n <= 2 * MAX_ROWS:
        request = replace(request, transposed=not request.batch_invariant)
    matrices, vector = request.matrices, VECTOR_BYTES // request.types.stage.itemsize
    rows, layout = min(power_of_two_above(matrices.m), MAX_ROWS), natural_layout(matrices.rhs.layout, "col_major")
    if request.batch_invariant and vector < 8 and layout == "row_major":
        rows = min(rows, 4)  # wide types have no registers for many rows of its chunks
    for (columns, depth), (across, slices) in _skinny_sizes(request, layout == "col_major", vector):
        planes, few_loads = across * slices, columns * depth <= 8 * vector * PLANE
        lean = few_loads and (vector == 8 or rows <= 4)  # so that 128 registers do
        spills = not lean and (planes > 8 or (rows > 4 and vector < 8 and not few_loads))
        idle = (across > 1 and across * columns >= 2 * matrices.n) or (slices > 2 and slices * depth >= 2 * matrices.k)
        if spills or (idle and not request.batch_invariant):
            continue
        draft = request.blueprint(
            schedule="skinny",
            tile_size=(rows, columns, depth),
            stage=(1, across),
            slices=slices,
            rhs_layout=layout,
            occupancy=_RESIDENT_PLANES // planes if lean and request.target.capability == 90 else 1,
        )
        yield draft
        cubes = matrices.block_counts(rows, across * columns).size
        in_clusters = [parts for parts in (2, 4, 8) if cubes * parts <= 16 * request.target.multiprocessors]
        for parts in (*in_clusters, *(parts for parts in request.parts_for(cubes, (1, 2, 4)) if parts > MAX_CLUSTER)):
            if parts * slices * depth <= 1.25 * matrices.k and not request.batch_invariant:
                yield draft.replace(split_k=parts)


def _skinny_sizes(request: Request, k_major: bool, vector: int) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
    """A plane's columns and chunk; and the planes across, and the slices."""
    step = GROUP * vector
    if k_major:  # columns of a lane, and steps
        loads = request.among([(1, 4), (1, 8), (2, 4), (4, 2)], [(2, 2), (4, 4)])
        tiles = [(GROUPS * wide, deep * step) for wide, deep in loads]
    else:
        tiles = [(GROUPS * vector, ceil_div(count, vector) * step) for count in request.among([8], [16])]
    if request.batch_invariant:  # one order for all
        return iter([((tiles[0][0], 4 * step), (1, 8))])
    shapes = request.among([(1, 2), (1, 4), (1, 8), (1, 16), (4, 1)], [(2, 2), (2, 4), (2, 8), (4, 2), (4, 4)])
    return itertools.product(tiles, shapes)


def direct(request: Request) -> Iterator[Blueprint]:
    matrices, most = request.matrices, direct_schedule.MAX_PATCH * 4 // request.types.accumulator.itemsize

    def sizes(extent: int) -> list[int]:
        """Whole vectors, or else those that waste least."""
        extent = max(extent, 1)
        if extent % 4 == 0:
            return sorted({min(size, extent) for size in (1, 2, 4, 8)})
        return sorted({ceil_div(extent, ceil_div(extent, size)) for size in (1, 2, 3, 4, 6, 9)})

    for m, n, k in itertools.product(sizes(matrices.m), sizes(matrices.n), sizes(matrices.k)[-2:]):
        if m * n + k * (m + n) <= 2 * most and max(m * n, m * k, k * n) <= most:
            yield request.blueprint(schedule="direct", tile_size=(m, n, k))


def compact(request: Request) -> Iterator[Blueprint]:
    """A cube takes as many tiles as make a few kilobytes."""
    matrices, size = request.matrices, request.types.stage.itemsize
    m, n, k = (max(extent, 1) for extent in (matrices.m, matrices.n, matrices.k))
    drafts: list[Blueprint] = []
    filled = m * n * k / (round_up(m, 16) * round_up(n, 8) * round_up(k, 16))  # of the tensor cores' instructions
    if not request.types.sums_halves or (not request.batch_invariant and (request.thorough or filled < 0.2)):
        drafts += direct(request)
        largest = max(math.prod(b.tile_size[:2]) for b in drafts)
        drafts = [b for b in drafts if 6 * math.prod(b.tile_size[:2]) >= largest]
    if request.types.sums_halves:
        heights = {min(round_up(m, 16), most) for most in (16, 32)}
        widths = {round_up(ceil_div(n, ceil_div(n, most)), 8) for most in (24, 48)}
        sizes = itertools.product(sorted(heights), sorted(widths), [MMA_BYTES // size])
        drafts += (request.blueprint(tile="mma", tile_size=tile) for tile in sizes)
    for draft in drafts:
        (rows, columns, _), by_units = draft.tile_size, draft.tile == "register"
        each = size * (m * k + k * n + m * n) / (ceil_div(m, rows) * ceil_div(n, columns))  # bytes of a tile
        for sharers in request.among([64, 128], [256]) if by_units else request.among([2, 4], [8]):
            for turns in sorted({min(power_of_two_below(wanted / (each * sharers)), 8) for wanted in _COMPACT_BYTES}):
                yield draft.replace(schedule="compact", stage=(sharers, 1), partition=(turns, 1, 1))
