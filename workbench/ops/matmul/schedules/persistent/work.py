"""The work of the persistent pipeline, for the cost model."""

import math
from dataclasses import replace

from workbench.core.configs.matmul import LINE_BYTES, WARPGROUP
from workbench.core.configs.persistent import ROWS, writer_columns
from workbench.core.cubes import CubeOrder
from workbench.core.layouts import VECTOR_BYTES, ceil_div
from workbench.core.targets import Target
from workbench.ops.matmul.matrices import Matrices
from workbench.ops.matmul.schedules.persistent.limits import (
    by_registers,
    inbox_bytes,
    lines_to_store,
    stage_bytes,
    staged_lines,
    sums_in_cluster,
)
from workbench.ops.matmul.sizes import DerivedSizes
from workbench.ops.matmul.work import Work, stage_lines, store_width

_GPC = 18  # the most SMs in a GPC


def parts_and_tiles(sizes: DerivedSizes, matrices: Matrices, target: Target) -> tuple[int, int]:
    """The parts of K that a cluster adds up, and the output tiles of the busiest SM."""
    (m, n, _), (down, across) = sizes.block_tile, sizes.blueprint.cluster
    parts = matrices.parts if sums_in_cluster(sizes, matrices, target) else 1
    clusters = matrices.tile_counts(m * down, n * across).size // parts
    return parts, ceil_div(clusters, target.clusters(down * across * parts))


def work(sizes: DerivedSizes, matrices: Matrices, target: Target) -> Work:
    """The busiest SM computes `own` output tiles, in `turns` rounds of `occupancy` blocks.

    A ring is one pass through all the stages. In a cluster, blocks wait for each other once per ring. Stores are narrow
    where TMA cannot write the output.
    """
    b, (m, n, k), (down, across) = sizes.blueprint, sizes.block_tile, sizes.blueprint.cluster
    counts, clusters = matrices.tile_counts(m, n), matrices.tile_counts(m * down, n * across).size
    parts, own = parts_and_tiles(sizes, matrices, target)
    turns, steps = ceil_div(own, b.occupancy), ceil_div(matrices.share, k)
    lines, mean = stage_lines(sizes, matrices), clusters * down * across / target.multiprocessors
    in_gpc = ceil_div(clusters // parts, ceil_div(target.multiprocessors, _GPC)) * down * across * parts
    tiles, area = math.prod(b.stage) * b.partition[0], m * n / ROWS**2
    result, out = (replace(matrices, split_k=1), sizes.types.out) if parts > 1 else (matrices, sizes.precision.out)
    written = area * out.itemsize / parts
    width, by_columns = store_width(result), result.split_k == 1 and not matrices.out.layout.has_adjacent_last_axis
    by_tma = width == VECTOR_BYTES or (by_columns and lines_to_store(sizes, matrices.out.layout) is not None)
    narrow = written * (not by_tma) * (1 + 4 / width) * (1.5 if by_columns else 1)
    runs = b.partition[0] * b.tile_size[1] / writer_columns(out, b.tile_size[1]) / parts
    coupled_rings = turns * steps / sizes.stages * (down * across > 1)
    read = matrices.read_bytes / target.multiprocessors
    # L2 has two halves, and a byte crosses between them unless every cluster that reads it is on its side.
    readers = ceil_div(counts.y, across), ceil_div(counts.x, down)
    crossing = sum(
        x.layout.distinct_bytes * (1 - 0.5**count) for x, count in zip(matrices.factors, readers, strict=True)
    )
    row, column, _ = CubeOrder(b.global_order, b.global_order_width).fitted(counts).tile(1, counts.x, counts.y)
    apart = [(matrices.lhs, row and counts.y > 1), (matrices.rhs, column and counts.x > 1)]  # not shared by neighbours
    unshared = sum(x.layout.distinct_bytes for x, is_apart in apart if is_apart) * (down * across == 1)
    return {
        "start": {
            "launch": 1,
            "mbarriers of a stage": sizes.stages,
            "cluster": down * across > 1,
            "byte not hidden": read,
            "byte that is read again later": unshared / target.multiprocessors,
            "last narrow stores": narrow * b.occupancy,
            "area of a tile": area,
            "block to start": min(mean, b.occupancy),
            "first step": min(steps, sizes.stages),
            "byte in flight": min(steps, sizes.stages) * min(mean, b.occupancy) * read / (mean * steps or 1),
            "parts in a cluster": parts > 1,
            "part in a cluster": parts - 1,
            "byte of an inbox": inbox_bytes(sizes, parts) * own,
        },
        "tensor cores": {
            "wgmma": own * steps * area * stage_bytes(sizes) / LINE_BYTES,
            "tile": turns,
            "bytes written": turns * written,
            "bytes transposed": own * written * (by_tma and by_columns),
            "run of columns": turns * runs,
            "narrow stores": own * narrow,
            "line cut short": own * (m + n) * (matrices.k % k > 0) * (1 + (matrices.k < k)),
        },
        "shared memory": {
            "line read": own * steps * tiles * (ROWS + b.tile_size[1]) * stage_bytes(sizes) / LINE_BYTES,
            "tile through registers": own * steps * tiles * by_registers(sizes),
        },
        "loads": {
            **{item: own * steps * count for item, count in lines.items()},
            "line of the average SM": mean * steps * lines["line"],
            "line beyond the tile": own * steps * (staged_lines(sizes) - m - n) / down,
            "line of zeros": own * steps * (m + n - matrices.m / counts.x - matrices.n / counts.y),
            "wait for the cluster": coupled_rings,
        },
        # The blocks of a cluster are in one GPC, and share its link to L2. Neighbours that load the same lines share
        # some of that traffic too, but the parts of K have no lines in common.
        "GPC": {
            **{
                f"{item}, in the busiest GPC": in_gpc * steps * lines[item]
                for item in ("line", "line off a cache line")
            },
            "line of a part, in the busiest GPC": in_gpc * steps * lines["line"] * (parts > 1),
            "line of a part off a cache line": in_gpc * steps * lines["line off a cache line"] * (parts > 1),
        },
        "latency": {
            "coupled ring": coupled_rings,
            "tile through registers, in turn": turns * steps * b.partition[0] * by_registers(sizes),
            "byte waited for": read / (sizes.stages - 1) / b.occupancy * (1 + (down * across > 1) / 4),
            "ring": turns * steps / sizes.stages,
            "bytes of a warpgroup": turns * (written + narrow) * WARPGROUP / sizes.compute_threads,
        },
        "L2's halves": {
            "byte that neighbours do not share": unshared / target.multiprocessors,
            "byte that crosses": crossing / target.multiprocessors,
            "line that crosses off a cache line": crossing
            / target.multiprocessors
            * lines["line off a cache line"]
            / max(lines["line"], 1),
        },
        "memory": {"byte read by both halves": (2 * crossing - matrices.read_bytes) / target.multiprocessors},
    }
