"""The work of the persistent schedule."""

import math

from workbench.core.layouts import VECTOR_BYTES, ceil_div
from workbench.core.targets import Target
from workbench.ops.matmul import persistent
from workbench.ops.matmul.matrices import Matrices
from workbench.ops.matmul.scheme import WARPGROUP, Scheme
from workbench.ops.matmul.work.common import Work, stage_lines, stage_runs, store_width


def persistent_work(scheme: Scheme, x: Matrices, target: Target) -> Work:
    b, (m, n, k), (down, across) = scheme.blueprint, scheme.block, scheme.blueprint.cluster
    clusters = x.block_counts(m * down, n * across).size
    own = ceil_div(clusters, target.clusters(down * across))
    turns, steps = ceil_div(own, b.occupancy), ceil_div(x.share, k)
    lines, mean = stage_lines(scheme, x), clusters * down * across / target.multiprocessors
    tiles, area = math.prod(b.stage) * b.partition[0], m * n / persistent.ROWS**2
    written = area * scheme.precision.out.itemsize
    width, by_columns = store_width(x), x.split_k == 1 and not x.out.layout.has_adjacent_last_axis
    by_tma = width == VECTOR_BYTES or (by_columns and persistent.lines_to_store(scheme, x.out.layout) is not None)
    narrow = written * (not by_tma) * (1 + 4 / width) * (1.5 if by_columns else 1)
    runs = b.partition[0] * b.tile_size[1] / persistent.writer_columns(scheme.precision.out, b.tile_size[1])
    read = (x.lhs.layout.distinct_bytes + x.rhs.layout.distinct_bytes) / target.multiprocessors
    return {
        "start": {
            "launch": 1,
            "cluster": down * across > 1,
            "byte not hidden": read,
            "last narrow stores": narrow * b.occupancy,
            "size of a block": area,
            "cube to start": min(mean, b.occupancy),
            "first step": min(steps, scheme.stages),
        },
        "tensor cores": {
            "product": own * steps * area,
            "block": turns,
            "bytes written": turns * written,
            "bytes turned": own * written * (by_tma and by_columns),
            "run of columns": turns * runs,
            "narrow stores": own * narrow,
            "coupled step": turns * steps * (down * across > 1),
            "line cut short": own * (m + n) * (x.k % k > 0) * (1 + (x.k < k)),
            "line of zeros": own * steps * (m + n - x.m / ceil_div(x.m, m) - x.n / ceil_div(x.n, n)),
        },
        "shared memory": {"line read": own * steps * tiles * (persistent.ROWS + b.tile_size[1])},
        "loads": {
            **{item: own * steps * count for item, count in lines.items()},
            **{f"{item}, among all": mean * steps * count for item, count in lines.items()},
            "line beyond the block": own * steps * (persistent.staged_lines(scheme) - m - n) / down,
            "shared step": mean * steps * (1 - 1 / (down * across)),
        },
        "latency": {
            "line of a turn": turns * steps * (m + n),
            "coupled ring": turns * steps / scheme.stages * (down * across > 1),
            "byte waited for": read / (scheme.stages - 1) / b.occupancy * (1 + (down * across > 1) / 4),
            "ring": turns * steps / scheme.stages,
            "bytes of a warpgroup": turns * (written + narrow) * WARPGROUP / scheme.compute_units,
        },
        "memory": stage_runs(scheme, x, target),
    }
