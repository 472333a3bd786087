"""The work of the layered kernel, for the cost model."""

import math
from collections import defaultdict

from workbench.core.configs.layered import Side
from workbench.core.configs.matmul import LINE_BYTES
from workbench.core.dtypes import F64
from workbench.core.layouts import VECTOR_BYTES, ceil_div
from workbench.core.targets import SCHEDULERS, SECTOR_BYTES, WARP_SIZE, Target
from workbench.ops.matmul.matrices import Matrices, by_lines, widest_vector
from workbench.ops.matmul.schedules.layered.candidates import F64_RUN, thread_registers
from workbench.ops.matmul.sizes import DerivedSizes
from workbench.ops.matmul.work import Work, resident_blocks, short_runs, stage_lines, store_width, waves_of


def _register_reads(side: Side, tile: int, lines: int, lanes: int, interleaved: bool) -> dict[str, float]:
    """A thread's shared-memory reads of one operand in one step, and their wavefronts.

    The thread reads `lines` rows or columns, in tiles of `tile`. Within a warp, `lanes` threads read different ones.
    """
    stage = side.stage
    depth = stage.columns if side.name == "lhs" else stage.rows
    vector = min((depth if side.k_major else tile) * stage.itemsize, VECTOR_BYTES)
    reads = lines * depth * stage.itemsize / vector
    # Interleaved tiles put neighbouring lanes in different banks. Otherwise a lane's tiles are adjacent, and conflict.
    conflicts = 1 if interleaved else min(lanes, 4 if side.k_major else ceil_div(lines * stage.itemsize, vector))
    return {
        "read": reads,
        f"wavefront {'along' if side.k_major else 'across'} k": reads * lanes * vector / LINE_BYTES * conflicts,
    }


def _warp_step(sizes: DerivedSizes, matrices: Matrices) -> dict[str, float]:
    """The instructions of one warp in one step along k."""
    b, size, k = sizes.blueprint, sizes.precision.stage.itemsize, sizes.block_tile.k
    rows, columns = sizes.block_tile.m // b.stage[0], sizes.block_tile.n // b.stage[1]
    step: dict[str, float] = defaultdict(float, step=1)
    if b.tile == "mma":
        step["mma"] = rows * columns * k * size / 4096  # 16x8 outputs, 32 bytes of k
        step["fragment"] = (rows + columns) * k * size / 512  # 16 bytes for each lane
        if size == 4:  # tf32 must be rounded, and ldmatrix cannot transpose it.
            step["fragment of tf32"] = step["fragment"]
            step["line of tf32 across k"] = k * (
                rows * (not sizes.sides[0].k_major) + columns * (not sizes.sides[1].k_major)
            )
        for side, read in zip(sizes.sides, (rows, columns), strict=True) if size == 8 else ():
            run = side.stage.run * size
            step["bank conflict"] += read * k / 64 * (run != SECTOR_BYTES and run % (2 * F64_RUN) != F64_RUN)
            step["copy of single sectors"] += (
                side.stage.bytes / sizes.compute_threads / VECTOR_BYTES * (run == SECTOR_BYTES)
            )
    else:
        step["fma"] = rows * columns * k * sizes.precision.accumulator.itemsize / 4
        lanes = max(WARP_SIZE // b.stage[1], 1), min(b.stage[1], WARP_SIZE)
        for reads in map(_register_reads, sizes.sides, b.tile_size, (rows, columns), lanes, [b.interleaved] * 2):
            step |= {item: step[item] + count for item, count in reads.items()}
    for side, layout in zip(sizes.sides, matrices.layouts, strict=False):
        lines = by_lines(layout, side.stage.layout)
        # cp.async and packed operands are read in full vectors. Other loads narrow to fit the alignment.
        full_vectors = side.asynchronous or not lines.has_adjacent_last_axis
        access = side.vector if full_vectors else widest_vector(lines, side.vector)
        accesses = side.stage.elements / access / sizes.compute_threads
        step["cp.async" if side.asynchronous else "load"] += accesses
        step["narrow access"] += accesses * (access * size < VECTOR_BYTES)
    return step


def _stage_runs(sizes: DerivedSizes, matrices: Matrices, target: Target) -> dict[str, float]:
    """The penalties for short contiguous runs, in reading the larger operand and in writing the output."""
    b, (m, n, k), (lhs, rhs, *_, out) = sizes.blueprint, sizes.block_tile, matrices.layouts
    is_lhs = lhs.distinct_bytes > rhs.distinct_bytes
    operand, major, runs = (lhs, b.lhs_layout, (k, m)) if is_lhs else (rhs, b.rhs_layout, (n, k))
    run = runs[major == "col_major"]
    spans_lines = by_lines(operand, major).shape[-1] <= run
    written = out.size / n / target.multiprocessors * (matrices.n > n)
    # If a stage spans whole lines of the operand, they count as one long run.
    return short_runs(operand, target, 8 * LINE_BYTES if spans_lines else run * operand.dtype.itemsize) | {
        "run written": written,
        "run written off a cache line": written * (matrices.n * out.dtype.itemsize % LINE_BYTES > 0),
    }


def work(sizes: DerivedSizes, matrices: Matrices, target: Target) -> Work:
    """The busiest SM runs `own_blocks` blocks in `waves` waves, and each block takes `steps` steps along k."""
    b, (m, n, k), types, warps = sizes.blueprint, sizes.block_tile, sizes.precision, sizes.compute_warps
    blocks, steps = matrices.tile_counts(m, n).size, ceil_div(matrices.share, k)
    sums = m * n * types.accumulator.itemsize / 4 / sizes.compute_threads
    partition_size = m // b.stage[0], n // b.stage[1], b.tile_size[2]
    # An estimate of a thread's registers, of which `sums` are accumulators.
    registers = (
        50 + 1.6 * sums if b.tile == "mma" else thread_registers(*partition_size, types.accumulator.itemsize // 4) - 8
    )
    resident = resident_blocks(target, warps, registers, sizes.shared_bytes)
    own_blocks, waves = ceil_div(blocks, target.multiprocessors), waves_of(blocks, target.multiprocessors * resident)
    step = _warp_step(sizes, matrices)
    # How much of a row of the output one tile, or one partition of adjacent tiles, covers.
    run_bytes = (b.tile_size[1] if b.interleaved else partition_size[1]) * types.out.itemsize
    store_bytes = store_width(matrices)
    stores = m * n * types.out.itemsize / min(store_bytes, run_bytes) / WARP_SIZE
    # A thread whose run takes several stores fills a sector only piece by piece.
    scattered = stores * (b.tile != "mma") * max(min(run_bytes, SECTOR_BYTES) / store_bytes - 1, 0)
    # The adjacent bytes of one row that a warp stores together.
    side_by_side = run_bytes * (1 if b.tile == "mma" else min(b.stage[1], WARP_SIZE))
    runs = m * n * types.out.itemsize / min(side_by_side, LINE_BYTES)
    ragged = matrices.n * types.out.itemsize % SECTOR_BYTES > 0
    counted: Work = {
        "start": {
            "launch": 1,
            "ramp to full bandwidth": math.sqrt(matrices.read_bytes / target.multiprocessors),
            "byte of the first stage": (m + n) * k * types.stage.itemsize,
            "first copy": min(steps, sizes.stages) * step.get("cp.async", 0),  # the copies that fill the pipeline
            "store of the last wave": min(own_blocks, resident) * (stores + scattered),
        },
        "instructions": {
            # A cost for each wave, which grows with the registers of a thread.
            "register of a wave": waves * registers,
            **{item: own_blocks * steps * warps * count for item, count in step.items()},
            # An SM's warps are dealt out to its warp schedulers, and the one with the most sets the pace.
            "instruction of the busiest scheduler": ceil_div(own_blocks * warps, SCHEDULERS)
            * steps
            * sum(step.values()),
            "stage": own_blocks * steps * sizes.stages,  # a cost for each step, which grows with the number of buffers
            "store": own_blocks * stores,
            "byte stored": matrices.out.layout.distinct_bytes / target.multiprocessors,
            "scattered store": own_blocks * scattered,
            # Runs of stores, which count less the more blocks share the SM, and double if rows straddle sectors.
            "run that nothing hides": own_blocks * runs * (1 + ragged) / resident,
        },
        "loads": {
            **{item: own_blocks * steps * count for item, count in stage_lines(sizes, matrices).items()},
            "run of stores": own_blocks * runs,
        },
        "latency": {
            **{f"{item} in turn": waves * steps * count for item, count in step.items()},
            "block": blocks / target.multiprocessors,
            # Waits for global memory. With cp.async, the loads of all stages but one are in flight together.
            "round trip": waves * steps / (1 if "load" in step else max(sizes.stages - 1, 1)),
        },
        "memory": _stage_runs(sizes, matrices, target),
    }
    if b.tile != "mma" or types.stage != F64:
        return counted
    # An f64 mma takes so long that it hides much of the rest, so its kernels have prices of their own.
    counted["tensor cores"] = {
        "mma of the busiest scheduler": ceil_div(own_blocks * warps, SCHEDULERS) * steps * step["mma"]
    }
    return {resource: {f"f64 {item}": count for item, count in items.items()} for resource, items in counted.items()}
