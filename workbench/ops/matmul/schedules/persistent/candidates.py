"""The persistent schedule's candidate blueprints."""

import math
import operator
from collections.abc import Iterator

from workbench.core.configs.matmul import LINE_BYTES, MMA_BYTES
from workbench.core.configs.persistent import ROWS
from workbench.core.dtypes import F32
from workbench.core.layouts import round_up
from workbench.ops.matmul.blueprint import Blueprint
from workbench.ops.matmul.matrices import Matrices, natural_layout
from workbench.ops.matmul.request import Request
from workbench.ops.matmul.schedules.persistent.limits import (
    COLUMNS,
    LAYERS,
    reaches,
    stages_that_fit,
    takes_types,
)
from workbench.ops.matmul.sizes import DerivedSizes

# The sizes to try: (warpgroups along m, along n, tiles per warpgroup, columns of a tile, blocks per SM).
_SIZES = [
    *((2, 1, 1, columns, 1) for columns in range(256, 48, -16)),
    *((1, 1, 1, columns, 1) for columns in (208, 192, 176, 160, 144, 128, 96, 80, 64, 48, 32, 16)),
    *((3, 1, 1, columns, 1) for columns in (144, 128, 64)),
    *((1, 2, 1, 64, 1), (1, 1, 1, 128, 2), (1, 1, 1, 64, 2), (1, 1, 1, 32, 3)),
]
_RARE_SIZES = [
    *((2, 1, 2, 128, 1), (3, 1, 1, 96, 1), (2, 1, 1, 48, 1), (2, 1, 1, 32, 1), (1, 2, 1, 128, 1)),
    *((1, 1, 1, 112, 1), (1, 1, 1, 16, 2), (1, 1, 1, 64, 4)),
]
_CLUSTERS, _RARE_CLUSTERS = [(1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (1, 4)], [(2, 4), (4, 2)]
_MOST_STAGES = 12
_BAND = 2048  # about how many rows or columns a band of a swizzled order has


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
        yield from split_in_clusters(request, request.sizes(draft))


def split_in_clusters(request: Request, sizes: DerivedSizes, more: int = 0) -> Iterator[Blueprint]:
    """Splits of K whose parts meet in a cluster, each with the stages that leave room for the inbox.

    `more` is for any further bytes that each stage has.
    """
    b, (m, n, k), matrices, target = sizes.blueprint, sizes.block_tile, request.matrices, request.target
    tiles, deepest = matrices.tile_counts(m, n).size, 1 if request.batch_invariant else matrices.k // (2 * k)
    fitting = [parts for parts in (2, 3, 4, 8) if parts <= deepest and tiles <= target.clusters(parts) * b.occupancy]
    for parts in fitting[-2:]:
        if (stages := min(stages_that_fit(sizes, target, more, parts), _MOST_STAGES)) > 2:
            yield b.replace(stages=stages, split_k=parts, **tile_order(matrices, m, n))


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
