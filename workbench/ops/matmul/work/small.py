"""The work of the direct and compact schedules."""

import math
from collections import defaultdict

import numpy as np

from workbench.core.axes import positions
from workbench.core.dtypes import NDArray
from workbench.core.layouts import Layout, ceil_div
from workbench.core.targets import BANK_BYTES, BANKS, PLANE, Target
from workbench.ops.matmul import compact, direct
from workbench.ops.matmul.matrices import Matrices
from workbench.ops.matmul.scheme import LINE_BYTES, Scheme
from workbench.ops.matmul.work.common import Work, resident_cubes, waves_of


def direct_work(scheme: Scheme, x: Matrices, target: Target) -> Work:
    m, n, k = scheme.blueprint.tile_size
    down, across, steps = ceil_div(x.m, m), ceil_div(x.n, n), ceil_div(x.k, k)
    planes = x.batches * down * across / PLANE / target.multiprocessors
    words = scheme.types.accumulator.itemsize // 4

    def traffic(layout: Layout, rows: int, columns: int, spread: tuple[bool, bool]) -> tuple[float, float]:
        """Of a plane: its accesses, and the lines that they touch."""
        patch, size = direct.Patch.of(layout, rows, columns), layout.dtype.itemsize
        accesses, lanes, lines = rows * columns / (patch.down * patch.across), float(PLANE), 1.0
        steps = (columns * layout.strides[-1] * spread[1], rows * layout.strides[-2] * spread[0])
        for count, step in zip(
            (across, down, x.batches), (*steps, max(map(abs, (0, *layout.strides[:-2])))), strict=True
        ):
            among, lanes = min(count, lanes), max(lanes / count, 1)
            lines = min(lines * among, lines + (among - 1) * abs(step) * size / LINE_BYTES)
        return accesses, accesses * lines

    lhs, rhs = traffic(x.lhs.layout, m, k, (True, False)), traffic(x.rhs.layout, k, n, (False, True))
    loads, lines = (steps * (a + b) for a, b in zip(lhs, rhs, strict=True))
    stores, store_lines = traffic(x.out.layout, m, n, (True, True))
    resident = resident_cubes(target, 1, 20 + words * (m * n + k * (m + n)), 0) * 2
    waves = max(planes / resident, 1)
    return {
        "start": {
            "launch": 1,
            "load of a unit": loads,
            "fma of a unit": steps * m * n * k * words,
            "line of a plane": lines + store_lines,
        },
        "instructions": {
            "fma": planes * steps * m * n * k * words,
            "access": planes * (loads + stores),
            "plane": planes,
        },
        "L1": {"line read": planes * lines, "line written": planes * store_lines},
        "latency": {"wave": waves, "step": waves * steps},
        "memory": {
            "byte read in steps": (steps > 1) * x.lhs.layout.size * x.lhs.layout.dtype.itemsize / target.multiprocessors
        },
    }


def _wavefronts(starts: NDArray, size: int) -> int:
    """Of a plane's accesses of `size` bytes."""
    words = np.unique(starts[:, None] // BANK_BYTES + np.arange(max(size // BANK_BYTES, 1)))
    return int(np.bincount(words % BANKS).max())


def _compact_tile(scheme: Scheme, x: Matrices, share: compact.Share) -> dict[str, float]:
    """What a plane does for its tile, or for a tile in each lane."""
    b, (m, n, k), lane = scheme.blueprint, scheme.blueprint.tile_size, np.arange(PLANE)
    down, across, steps = ceil_div(share.rows, m), ceil_div(x.n, n), ceil_div(x.k, k)
    matrix, row, column = lane // (down * across), lane // across % down * m, lane % across * n
    places = (row, 0 * lane), (0 * lane, column), (row, column)
    tile: dict[str, float] = defaultdict(float, tile=1)
    if b.tile == "mma":
        matrix, line, pair = 0 * lane, lane // 4, lane % 4 * 2
        places = (line, pair), (pair, line), (line, pair)
        tile["mma"] = steps * m * n / 128
    else:
        tile["fma"] = steps * m * n * k * scheme.types.accumulator.itemsize / 4
        tile["conversion"] = steps * k * (m + n) * (scheme.types.stage.itemsize < 4)
    (lhs, rhs, _, out), sizes = compact.patches_of(b, x), (m * x.k, x.k * n, m * n)
    for patch, span, (rows, columns), elements in zip((lhs, rhs, out), share.spans, places, sizes, strict=True):
        size, vector = patch.dtype.itemsize, patch.down * patch.across
        starts = size * (matrix * span.matrix_stride + rows * span.row_stride + columns * span.column_stride)
        tile[f"access of the {b.tile} tile"] += (accesses := elements / vector / scheme.tile_units)
        tile["wavefront"] += accesses * (1 if span.swizzled else _wavefronts(starts, size * vector))
    return tile


def compact_work(scheme: Scheme, x: Matrices, target: Target) -> Work:
    (m, n, k), planes, share = scheme.blueprint.tile_size, scheme.compute_planes, compact.cube_share(scheme, x, target)
    assert share
    tile, words = _compact_tile(scheme, x, share), scheme.types.accumulator.itemsize // 4
    in_cube = min(share.matrices, share.last.extent) * ceil_div(share.rows, m) * ceil_div(x.n, n)
    tiles = in_cube * scheme.tile_units / PLANE  # in planes
    registers = 32 + (1.5 * m * n / PLANE if scheme.tile_units > 1 else words * (m * n + k * (m + n)) / 1.5)
    cubes, resident = positions(share.axes), resident_cubes(target, planes, registers, share.shared_bytes)
    own, waves = ceil_div(cubes, target.multiprocessors), waves_of(cubes, target.multiprocessors * resident)
    turns, together, late = math.ceil(tiles / planes), min(own, resident), own > resident
    misaligned = not all(span.aligned for span in share.spans)
    return {
        "start": {
            "launch": 1,
            **{f"{item}, in the last wave": together * tiles * count for item, count in tile.items()},
            **{f"{item}, in the last cube": turns * count for item, count in tile.items()},
            "wave that nothing hides": waves / resident,
            "misaligned late wave": late * misaligned * tile["wavefront"] * turns,
            "misaligned plane": own * planes * misaligned,
            "first use of an access": own * planes * tile["access of the mma tile"],
            "piece of a unit": share.shared_bytes / planes,
        },
        "instructions": {
            **{item: own * math.ceil(tiles) * count for item, count in tile.items()},
            "byte staged": own * share.shared_bytes,
        },
        "latency": {"wave": waves, **{f"{item} in turn": waves * turns * count for item, count in tile.items()}},
        "memory": {},
    }
