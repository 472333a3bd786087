"""What a kernel asks of its busiest SM, resource by resource. `costs.py` puts a price on each item."""

import math
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from workbench.plan.axes import positions
from workbench.plan.dtypes import NDArray
from workbench.plan.launch import Dim3, Geometry
from workbench.plan.layouts import VECTOR_BYTES, Layout, ceil_div
from workbench.plan.matmul import compact, direct, persistent, skinny
from workbench.plan.matmul.matrices import Matrices, by_lines, has_whole_vectors, widest_vector
from workbench.plan.matmul.recipes import unit_registers
from workbench.plan.matmul.scheme import LINE_BYTES, WARPGROUP, Scheme, Side
from workbench.plan.targets import PLANE, REGISTERS, SCHEDULERS, SECTOR_BYTES, Target

Work = dict[str, dict[str, float]]  # "start" comes before the others, which overlap


def _resident(target: Target, planes: int, registers: float, shared_bytes: int) -> int:
    geometry = Geometry(Dim3(1), Dim3(PLANE, planes), shared_bytes)
    return max(geometry.blocks_per_multiprocessor(target, registers=min(int(registers), 255)), 1)


def _waves(cubes: int, slots: int) -> float:
    """A late wave is short, since the SMs that are done leave it their bandwidth."""
    return (2 * ceil_div(cubes, slots) + max(cubes / slots, 1)) / 3


def _store_width(x: Matrices) -> int:
    """In bytes. The parts of a split go to dense scratch memory."""
    out = x.out.layout
    return VECTOR_BYTES if x.split_k > 1 and x.n % 4 == 0 else out.dtype.itemsize * widest_vector(out)


def _short_runs(operand: Layout, target: Target, run: int) -> dict[str, float]:
    """Memory is slower for a cube that reads a few bytes of each line at a time."""
    own = operand.distinct_bytes / target.multiprocessors
    return {"run": own / run, "part of a cache line": own * max(LINE_BYTES / run - 1, 0)}


def _stage_runs(scheme: Scheme, x: Matrices, target: Target) -> dict[str, float]:
    b, (m, n, k), is_lhs = scheme.blueprint, scheme.block, x.lhs.layout.distinct_bytes > x.rhs.layout.distinct_bytes
    operand, major, runs = (x.lhs.layout, b.lhs_layout, (k, m)) if is_lhs else (x.rhs.layout, b.rhs_layout, (n, k))
    run = runs[major == "col_major"]
    whole = by_lines(operand, major).shape[-1] <= run
    return _short_runs(operand, target, 8 * LINE_BYTES if whole else run * operand.dtype.itemsize)


def _stage_lines(scheme: Scheme, x: Matrices) -> dict[str, float]:
    """What a cube gets from L2 in one step, in 128 bytes. Some of them lie across two cache lines, or sectors."""
    b, (m, n, k) = scheme.blueprint, scheme.block
    counts: dict[str, float] = defaultdict(float)
    shares = min(m, x.m) / b.cluster[1], min(n, x.n) / b.cluster[0]
    for operand, major, lines in zip(x.layouts, (b.lhs_layout, b.rhs_layout), shares, strict=False):
        (pitch, step), size = by_lines(operand, major).byte_strides[-2:], operand.dtype.itemsize
        read_in_place = step == size and pitch > LINE_BYTES and pitch % VECTOR_BYTES == 0
        counts["line"] += (count := lines * k * size / LINE_BYTES)
        counts["line off a cache line"] += count * (read_in_place and pitch % LINE_BYTES > 0)
        counts["line off a sector"] += count * (read_in_place and pitch % SECTOR_BYTES > 0)
    return counts


def skinny_work(scheme: Scheme, x: Matrices, target: Target) -> Work:
    b, size = scheme.blueprint, scheme.types.stage.itemsize
    (rows, columns, depth), planes, vector = b.tile_size, b.stage[1] * b.slices, VECTOR_BYTES // size
    cluster = x.parts if skinny.meets_in_cluster(b, x, target) else 1
    cubes = x.block_counts(rows, columns * b.stage[1]).size
    units = target.clusters(cluster) * cluster
    along = "k" if b.rhs_layout == "col_major" else "n"
    aligned = has_whole_vectors(by_lines(x.rhs.layout, b.rhs_layout), vector)
    lhs_aligned, steps = has_whole_vectors(x.lhs.layout, vector), depth // (skinny.GROUP * vector)
    loads, lhs_loads = columns * depth // (vector * PLANE), steps * (ceil_div(rows, 8) if size == 2 else rows)
    sums = columns // skinny.GROUPS * (4 if size == 2 else rows * size // 4)
    registers = 34 + sums + 4.5 * loads * (1 if aligned else 1.8) + 3 * lhs_loads * (1 if lhs_aligned else 1.5)
    registers = min(registers, REGISTERS // (PLANE * planes * b.occupancy))
    waves = _waves(cubes, units * _resident(target, planes, registers, skinny.shared_bytes(scheme, cluster)))
    own, turns = ceil_div(cubes, units), ceil_div(x.share, depth * b.slices)
    chunks = own * b.stage[1] * x.share / depth
    products = 0 if size == 2 else loads * vector * rows * size // 4
    outputs = rows * columns * b.stage[1]
    return {
        "start": {
            "launch": 1,
            "cluster": cluster > 1,
            "shifting": not (aligned and lhs_aligned),
            "sum of a part": waves * sums * (b.split_k > 1),
        },
        "loads": {
            f"{'aligned' if aligned else 'shifted'} along {along}": chunks * loads,
            "line of lhs": chunks * steps * min(rows, x.m) * (size == 2),
            "shifted lhs": chunks * lhs_loads * (not lhs_aligned),
            "chunk": chunks,
            "fma": chunks * products,
            "plane": own * planes,
            "sum": own * (outputs * b.slices / PLANE + planes * sums * (size > 2)),
            "cube of a cluster": own * (cluster > 1),
            "cube of a large cluster": own * (cluster > 4),
        },
        "latency": {
            "wave": waves,
            "wave of clusters": waves * (cluster > 1),
            "turn": waves * turns,
            "load in a turn": waves * turns * (loads + lhs_loads) * (1 if aligned else 3),
            "fma in a turn": waves * turns * products,
            "output": waves * outputs / (planes * PLANE),
            "byte of a burst": x.rhs.layout.distinct_bytes / units * planes * loads,  # its planes all wait at once
            "edge": waves * (not (aligned and lhs_aligned)) * steps,
        },
        "memory": {
            **_short_runs(x.rhs.layout, target, size * (depth * b.slices if along == "k" else columns * b.stage[1])),
            "cluster in the way": own * math.log2(cluster),
            "tail": min(waves - 1, 1) * x.share * columns * b.stage[1] * size,
        },
    }


def persistent_work(scheme: Scheme, x: Matrices, target: Target) -> Work:
    b, (m, n, k), (down, across) = scheme.blueprint, scheme.block, scheme.blueprint.cluster
    clusters = x.block_counts(m * down, n * across).size
    own = ceil_div(clusters, target.clusters(down * across))
    turns, steps = ceil_div(own, b.occupancy), ceil_div(x.share, k)
    lines, mean = _stage_lines(scheme, x), clusters * down * across / target.multiprocessors
    tiles, area = math.prod(b.stage) * b.partition[0], m * n / persistent.ROWS**2
    written = area * scheme.precision.out.itemsize
    width, by_columns = _store_width(x), x.split_k == 1 and not x.out.layout.has_adjacent_last_axis
    by_tma = width == VECTOR_BYTES or (by_columns and persistent.lines_to_store(scheme, x.out.layout) is not None)
    narrow = written * (not by_tma) * (1 + 4 / width) * (1.5 if by_columns else 1)
    runs = b.partition[0] * b.tile_size[1] / math.gcd(LINE_BYTES // scheme.precision.out.itemsize, b.tile_size[1])
    return {
        "start": {
            "launch": 1,
            "cluster": down * across > 1,
            "cube of a cluster": down * across - 1,
            "size of a block": area,
        },
        "tensor cores": {
            "product": own * steps * area,
            "line in shared memory": own * steps * (tiles * (persistent.ROWS + b.tile_size[1]) + m + n),
            "block": turns,
            "bytes written": turns * written,
            "bytes turned": own * written * (by_tma and by_columns),
            "run of columns": turns * runs,
            "narrow stores": own * narrow,
            "narrow stores, short of registers": own * narrow * (b.partition[0] * b.tile_size[1] > 192),
            "step of a block": turns * steps,
            "coupled step": turns * steps * (down * across > 1),
            "line cut short": own * (m + n) * (x.k % k > 0) * (1 + (x.k < k)),
            "line of zeros": own * steps * (m + n - x.m / ceil_div(x.m, m) - x.n / ceil_div(x.n, n)),
        },
        "loads": {
            **{item: own * steps * count for item, count in lines.items()},
            **{f"{item}, among all": mean * steps * count for item, count in lines.items()},
            "shared step": mean * steps * (1 - 1 / (down * across)),
            "bytes stored": own * written,
        },
        "latency": {
            "step": turns * steps,
            "step of a cluster": turns * steps * (down * across > 1),
            "line of a turn": turns * steps * (m + n),
            "ring": turns * steps / scheme.stages,
            "turn": turns,
            "bytes of a warpgroup": turns * (written + narrow) * WARPGROUP / scheme.compute_units,
        },
        "memory": _stage_runs(scheme, x, target),
    }


def _register_reads(side: Side, tile: int, lines: int, lanes: int, interleaved: bool) -> dict[str, float]:
    """Of shared memory, for a step of a unit with so many `lines` in such tiles; a plane has `lanes` different ones."""
    stage = side.stage
    depth = stage.columns if side.name == "lhs" else stage.rows
    vector = min((depth if side.k_major else tile) * stage.itemsize, VECTOR_BYTES)
    reads = lines * depth * stage.itemsize / vector
    conflicts = 1 if interleaved else min(lanes, 4 if side.k_major else ceil_div(lines * stage.itemsize, vector))
    return {
        "read": reads,
        f"wavefront {'along' if side.k_major else 'across'} k": reads * lanes * vector / LINE_BYTES * conflicts,
    }


def _plane_step(scheme: Scheme, x: Matrices) -> dict[str, float]:
    """The instructions of one plane in one step along k."""
    b, size, k = scheme.blueprint, scheme.precision.stage.itemsize, scheme.block.k
    rows, columns = scheme.block.m // b.stage[0], scheme.block.n // b.stage[1]
    step: dict[str, float] = defaultdict(float, step=1)
    if b.tile == "mma":
        step["f64 mma" if size == 8 else "mma"] = rows * columns * k * size / 4096
        step["f64 fragment" if size == 8 else "fragment"] = (rows + columns) * k * size / 512
    else:
        step["fma"] = rows * columns * k * scheme.precision.accumulator.itemsize / 4
        lanes = max(PLANE // b.stage[1], 1), min(b.stage[1], PLANE)
        for reads in map(_register_reads, scheme.sides, b.tile_size, (rows, columns), lanes, [b.interleaved] * 2):
            step |= {item: step[item] + count for item, count in reads.items()}
    for side, layout in zip(scheme.sides, x.layouts, strict=False):
        lines = by_lines(layout, side.stage.layout)
        whole = side.asynchronous or not lines.has_adjacent_last_axis
        access = side.vector if whole else widest_vector(lines, side.vector)
        step["cp.async" if side.asynchronous else "load"] += side.stage.elements / access / scheme.compute_units
    return step


def layered_work(scheme: Scheme, x: Matrices, target: Target) -> Work:
    b, (m, n, k), types, planes = scheme.blueprint, scheme.block, scheme.precision, scheme.compute_planes
    cubes, steps = x.block_counts(m, n).size, ceil_div(x.share, k)
    sums = m * n * types.accumulator.itemsize / 4 / scheme.compute_units
    own_size = m // b.stage[0], n // b.stage[1], b.tile_size[2]
    registers = 50 + 1.6 * sums if b.tile == "mma" else unit_registers(*own_size, types.accumulator.itemsize // 4) - 8
    resident = _resident(target, planes, registers, scheme.shared_bytes)
    own, waves = ceil_div(cubes, target.multiprocessors), _waves(cubes, target.multiprocessors * resident)
    step, run = _plane_step(scheme, x), (b.tile_size[1] if b.interleaved else own_size[1]) * types.out.itemsize
    width = _store_width(x)
    stores = m * n * types.out.itemsize / min(width, run) / PLANE
    scattered = stores * (b.tile != "mma") * max(min(run, SECTOR_BYTES) / width - 1, 0)
    return {
        "start": {"launch": 1, "store of the last wave": min(own, resident) * (stores + scattered)},
        "instructions": {
            "register of a wave": waves * registers,
            **{item: own * steps * planes * count for item, count in step.items()},
            "instruction of the busiest scheduler": ceil_div(own * planes, SCHEDULERS) * steps * sum(step.values()),
            "stage": own * steps * scheme.stages,
            "store": own * stores,
            "scattered store": own * scattered,
            "store that nothing hides": own * (stores + scattered) / resident**2,
            "cube": own,
            "plane": own * planes,
            "part of a sector": own * m * (n * types.out.itemsize < SECTOR_BYTES and x.n > n),
        },
        "loads": {
            **{item: own * steps * count for item, count in _stage_lines(scheme, x).items()},
            "start of a cube": own,
        },
        "latency": {
            **{f"{item} in turn": waves * steps * count for item, count in step.items()},
            "wave": waves,
            "round trip": waves * steps / (1 if "load" in step else max(scheme.stages - 1, 1)),
            "first cp.async": waves * min(steps, scheme.stages) * step.get("cp.async", 0),
            "store in turn": waves * stores / planes,
        },
        "memory": _stage_runs(scheme, x, target),
    }


def direct_work(scheme: Scheme, x: Matrices, target: Target) -> Work:
    m, n, k = scheme.blueprint.tile_size
    down, across, steps = ceil_div(x.m, m), ceil_div(x.n, n), ceil_div(x.k, k)
    planes = x.batches * down * across / PLANE / target.multiprocessors
    words = scheme.types.accumulator.itemsize // 4

    def traffic(layout: Layout, rows: int, columns: int, spread: tuple[bool, bool]) -> tuple[float, float, float]:
        """Of a plane: its accesses, the lines that they touch, and its guards."""
        patch, size = direct.Patch.of(layout, rows, columns), layout.dtype.itemsize
        accesses, lanes, lines = rows * columns / (patch.down * patch.across), float(PLANE), 1.0
        steps = (columns * layout.strides[-1] * spread[1], rows * layout.strides[-2] * spread[0])
        for count, step in zip(
            (across, down, x.batches), (*steps, max(map(abs, (0, *layout.strides[:-2])))), strict=True
        ):
            among, lanes = min(count, lanes), max(lanes / count, 1)
            lines = min(lines * among, lines + (among - 1) * abs(step) * size / LINE_BYTES)
        return accesses, accesses * lines, accesses * (patch.check_rows or patch.check_columns)

    lhs, rhs = traffic(x.lhs.layout, m, k, (True, False)), traffic(x.rhs.layout, k, n, (False, True))
    loads, lines, guards = (steps * (a + b) for a, b in zip(lhs, rhs, strict=True))
    stores, store_lines, store_guards = traffic(x.out.layout, m, n, (True, True))
    resident = _resident(target, 1, 20 + words * (m * n + k * (m + n)), 0) * 2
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
            "conversion": planes * steps * k * (m + n) * (scheme.types.stage.itemsize < 4),
            "access": planes * (loads + stores),
            "guard": planes * (guards + store_guards),
            "plane": planes,
        },
        "L1": {"line read": planes * lines, "line written": planes * store_lines},
        "latency": {"wave": waves, "step": waves * steps, "instruction": waves * (steps * m * n * k + 4 * loads)},
        "memory": {
            "byte read in steps": (steps > 1) * x.lhs.layout.size * x.lhs.layout.dtype.itemsize / target.multiprocessors
        },
    }


def _wavefronts(starts: NDArray, size: int) -> int:
    """Of a plane's accesses of `size` bytes."""
    words = np.unique(starts[:, None] // 4 + np.arange(max(size // 4, 1)))
    return int(np.bincount(words % PLANE).max())


def compact_work(scheme: Scheme, x: Matrices, target: Target) -> Work:
    b, (m, n, k), planes = scheme.blueprint, scheme.blueprint.tile_size, scheme.compute_planes
    share = compact.share_of(scheme, x, target)
    assert share
    down, across, steps, words = (
        ceil_div(share.rows, m),
        ceil_div(x.n, n),
        ceil_div(x.k, k),
        scheme.types.accumulator.itemsize // 4,
    )
    tiles = min(share.matrices, share.last.extent) * down * across * scheme.tile_units / PLANE  # in planes
    lane, (lhs, rhs, _, out) = np.arange(PLANE), compact.patches_of(b, x)
    matrix, row, column = lane // (down * across), lane // across % down * m, lane % across * n
    places = (row, 0 * lane), (0 * lane, column), (row, column)
    if b.tile == "mma":
        matrix, line, pair = 0 * lane, lane // 4, lane % 4 * 2
        places = (line, pair), (pair, line), (line, pair)
    tile: dict[str, float] = defaultdict(float, tile=1)
    tile["mma" if b.tile == "mma" else "fma"] = steps * m * n * (1 / 128 if b.tile == "mma" else k * words)
    tile["conversion"] = steps * k * (m + n) * (b.tile != "mma" and scheme.types.stage.itemsize < 4)
    for patch, span, (rows, columns), elements in zip(
        (lhs, rhs, out), share.spans, places, (m * x.k, x.k * n, m * n), strict=True
    ):
        size, vector = patch.dtype.itemsize, patch.down * patch.across
        starts = size * (matrix * span.matrix_stride + rows * span.row_stride + columns * span.column_stride)
        accesses = elements / vector / scheme.tile_units
        tile[f"access of the {b.tile} tile"] += accesses
        tile["wavefront"] += accesses * (1 if span.swizzled else _wavefronts(starts, size * vector))
        tile["guard"] += accesses * (patch.check_rows or patch.check_columns)
    registers = 32 + (m * n / PLANE * 1.5 if b.tile == "mma" else words * (m * n + k * (m + n)) / 1.5)
    cubes, resident = positions(share.axes), _resident(target, planes, registers, share.shared_bytes)
    own, waves = ceil_div(cubes, target.multiprocessors), _waves(cubes, target.multiprocessors * resident)
    turns, together = ceil_div(math.ceil(tiles), planes), min(own, resident)
    return {
        "start": {
            "launch": 1,
            **{f"{item}, in the last wave": together * tiles * count for item, count in tile.items()},
            **{f"{item}, in the last cube": turns * count for item, count in tile.items()},
            "wave that nothing hides": waves / resident,
            "piece of a unit": share.shared_bytes / planes,
        },
        "instructions": {
            **{item: own * math.ceil(tiles) * count for item, count in tile.items()},
            "plane": own * planes,
            "cube": own,
            "byte staged": own * share.shared_bytes,
        },
        "latency": {"wave": waves, **{f"{item} in turn": waves * turns * count for item, count in tile.items()}},
        "memory": {},
    }


MODELS: dict[str, Callable[[Scheme, Matrices, Target], Work]] = {
    "skinny": skinny_work,
    "persistent": persistent_work,
    "direct": direct_work,
    "compact": compact_work,
    "layered": layered_work,
}
