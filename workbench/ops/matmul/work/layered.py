"""The work of the layered kernel."""

from collections import defaultdict

from workbench.core.layouts import VECTOR_BYTES, ceil_div
from workbench.core.targets import PLANE, SCHEDULERS, SECTOR_BYTES, Target
from workbench.ops.matmul.matrices import Matrices, by_lines, widest_vector
from workbench.ops.matmul.recipes import unit_registers
from workbench.ops.matmul.scheme import LINE_BYTES, Scheme, Side
from workbench.ops.matmul.work.common import Work, resident_cubes, stage_lines, stage_runs, store_width, waves_of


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
        step["fma of a large tile"] = step["fma"] * (rows * columns >= 64)
        lanes = max(PLANE // b.stage[1], 1), min(b.stage[1], PLANE)
        for reads in map(_register_reads, scheme.sides, b.tile_size, (rows, columns), lanes, [b.interleaved] * 2):
            step |= {item: step[item] + count for item, count in reads.items()}
    for side, layout in zip(scheme.sides, x.layouts, strict=False):
        lines = by_lines(layout, side.stage.layout)
        whole = side.asynchronous or not lines.has_adjacent_last_axis
        access = side.vector if whole else widest_vector(lines, side.vector)
        accesses = side.stage.elements / access / scheme.compute_units
        step["cp.async" if side.asynchronous else "load"] += accesses
        step["narrow access"] += accesses * (access * size < VECTOR_BYTES)
    return step


def layered_work(scheme: Scheme, x: Matrices, target: Target) -> Work:
    b, (m, n, k), types, planes = scheme.blueprint, scheme.block, scheme.precision, scheme.compute_planes
    cubes, steps = x.block_counts(m, n).size, ceil_div(x.share, k)
    sums = m * n * types.accumulator.itemsize / 4 / scheme.compute_units
    own_size = m // b.stage[0], n // b.stage[1], b.tile_size[2]
    registers = 50 + 1.6 * sums if b.tile == "mma" else unit_registers(*own_size, types.accumulator.itemsize // 4) - 8
    resident = resident_cubes(target, planes, registers, scheme.shared_bytes)
    own, waves = ceil_div(cubes, target.multiprocessors), waves_of(cubes, target.multiprocessors * resident)
    step, run = _plane_step(scheme, x), (b.tile_size[1] if b.interleaved else own_size[1]) * types.out.itemsize
    width = store_width(x)
    stores = m * n * types.out.itemsize / min(width, run) / PLANE
    scattered = stores * (b.tile != "mma") * max(min(run, SECTOR_BYTES) / width - 1, 0)
    side_by_side = run * (1 if b.tile == "mma" else min(b.stage[1], PLANE))  # bytes that a plane stores in a row
    runs = m * n * types.out.itemsize / min(side_by_side, LINE_BYTES)
    ragged = x.n * types.out.itemsize % SECTOR_BYTES > 0
    return {
        "start": {
            "launch": 1,
            "first copy": min(steps, scheme.stages) * step.get("cp.async", 0),
            "store of the last wave": min(own, resident) * (stores + scattered),
        },
        "instructions": {
            "register of a wave": waves * registers,
            **{item: own * steps * planes * count for item, count in step.items()},
            "instruction of the busiest scheduler": ceil_div(own * planes, SCHEDULERS) * steps * sum(step.values()),
            "stage": own * steps * scheme.stages,
            "store": own * stores,
            "scattered store": own * scattered,
            "store that nothing hides": own * (stores + scattered) / resident**2,
            "run that nothing hides": own * runs * (1 + ragged) / resident,
        },
        "loads": {
            **{item: own * steps * count for item, count in stage_lines(scheme, x).items()},
            "start of a cube": own,
            "run of stores": own * runs,
        },
        "latency": {
            **{f"{item} in turn": waves * steps * count for item, count in step.items()},
            "wave": waves,
            "round trip": waves * steps / (1 if "load" in step else max(scheme.stages - 1, 1)),
        },
        "memory": stage_runs(scheme, x, target),
    }
