"""The skinny schedule, for a few rows as in decoding: rhs streams from global memory straight into registers.

A warp multiplies a *chunk* of k at a time, which is the tile's k. A block has `stage[1]` warps side by side along n,
times `slices` warps that take the chunks in turn. The slices' sums are then added up in shared memory. A *vector* is 16
bytes, so it has 8 elements of f16 or bf16, which run on the tensor cores, and fewer of the wider types.
"""

import itertools
import math
from collections.abc import Iterator

from workbench.core.architectures import HOPPER
from workbench.core.configs.matmul import LINE_BYTES, Size
from workbench.core.configs.skinny import GROUP, GROUPS, SkinnyConfig, sums_pitch
from workbench.core.dtypes import I64, short_name, struct_of
from workbench.core.launch import Dim3, Geometry, Schedule
from workbench.core.layouts import VECTOR_BYTES, ceil_div, power_of_two_above, round_up
from workbench.core.precision import Precision
from workbench.core.targets import MAX_CLUSTER, MBARRIER_BYTES, WARP_SIZE, Target
from workbench.ops.matmul.blueprint import Blueprint
from workbench.ops.matmul.kernel import MatmulKernel, block_rules
from workbench.ops.matmul.matrices import Matrices, has_whole_vectors, natural_layout
from workbench.ops.matmul.request import Request
from workbench.ops.matmul.sizes import DerivedSizes
from workbench.ops.matmul.work import Work, resident_blocks, short_runs, waves_of

MAX_ROWS = 16
MAX_LOADS = 32  # the most 16-byte vectors of rhs that a lane holds
RAMP_BYTES = 16_000_000  # a shorter read ends before memory reaches its full bandwidth
_RESIDENT_WARPS = 16  # per SM, which leaves each thread 128 registers


def takes_types(types: Precision) -> bool:
    return types.sums_halves or (types.lhs == types.rhs and types.stage.itemsize >= 4)


def candidates(request: Request) -> Iterator[Blueprint]:
    """Offers the schedule to `auto` if M or N is at most two tiles high."""
    matrices = request.matrices
    has_few_lines = min(matrices.m, matrices.n) <= 2 * MAX_ROWS
    if has_few_lines and matrices.k >= 16 and takes_types(request.types) and not request.batch_invariant:
        yield from recipe(request)


def recipe(request: Request) -> Iterator[Blueprint]:
    """Proposes the sizes that neither spill registers nor leave warps idle, each with its useful splits of K."""
    if request.matrices.n < request.matrices.m and request.matrices.n <= 2 * MAX_ROWS:
        request = request.arranged(transposed=not request.batch_invariant)
    matrices, vector = request.matrices, VECTOR_BYTES // request.types.stage.itemsize
    rows, layout = min(power_of_two_above(matrices.m), MAX_ROWS), natural_layout(matrices.rhs.layout, "col_major")
    if request.batch_invariant and vector < 8 and layout == "row_major":
        rows = min(rows, 4)  # more rows of a wide type would not fit in registers
    for (columns, depth), (across, slices) in _shapes(request, layout == "col_major", vector):
        warps = across * slices
        few_loads = columns * depth <= 8 * vector * WARP_SIZE  # a lane holds at most 8 vectors of rhs
        fits_128_registers = few_loads and (vector == 8 or rows <= 4)
        spills = not fits_128_registers and (warps > 8 or (rows > 4 and vector < 8 and not few_loads))
        # Half of the warps or more would have no columns, or no chunk.
        idle = (across > 1 and across * columns >= 2 * matrices.n) or (slices > 2 and slices * depth >= 2 * matrices.k)
        if spills or (idle and not request.batch_invariant):
            continue
        draft = request.base.replace(
            schedule="skinny",
            tile_size=(rows, columns, depth),
            stage=(1, across),
            slices=slices,
            rhs_layout=layout,
            occupancy=_RESIDENT_WARPS // warps if fits_128_registers and request.target.architecture is HOPPER else 1,
        )
        yield draft
        blocks = matrices.tile_counts(rows, across * columns).size
        # Splits that a cluster adds up are tried up to 16 blocks per SM. Larger ones need a second launch.
        in_clusters = [parts for parts in (2, 4, 8) if blocks * parts <= 16 * request.target.multiprocessors]
        for parts in (*in_clusters, *(parts for parts in request.parts_for(blocks, (1, 2, 4)) if parts > MAX_CLUSTER)):
            # One chunk for every slice of every part may overshoot K by at most a quarter.
            if parts * slices * depth <= 1.25 * matrices.k and not request.batch_invariant:
                yield draft.replace(split_k=parts)


def _shapes(request: Request, k_major: bool, vector: int) -> Iterator[tuple[tuple[int, int], tuple[int, int]]]:
    """The sizes to try, as ((a warp's columns, its chunk of k), (warps side by side, slices))."""
    step = GROUP * vector
    if k_major:  # (columns per lane, steps per chunk)
        loads = request.among([(1, 4), (1, 8), (2, 4), (4, 2)], [(2, 2), (4, 4)])
        tiles = [(GROUPS * wide, deep * step) for wide, deep in loads]
    else:
        tiles = [(GROUPS * vector, ceil_div(count, vector) * step) for count in request.among([8], [16])]
    if request.batch_invariant:  # the same order of summation for every problem
        return iter([((tiles[0][0], 4 * step), (1, 8))])
    warp_grids = request.among([(1, 2), (1, 4), (1, 8), (1, 16), (4, 1)], [(2, 2), (2, 4), (2, 8), (4, 2), (4, 4)])
    return itertools.product(tiles, warp_grids)


def rules(sizes: DerivedSizes, target: Target) -> Iterator[str]:
    b, types = sizes.blueprint, sizes.types
    yield from block_rules(b, b.stage[1] * b.slices, target, f"in {b.slices} slices", "fewer slices")
    if not takes_types(types):
        yield (
            "the skinny schedule takes two operands of one type, which is f16 or bf16 with sums in f32, or has 32 bits "
            f"or more, but these are {types}. Use another schedule."
        )
    (m, n, k), vector = b.tile_size, VECTOR_BYTES // types.stage.itemsize
    columns = round_up(n, GROUPS) if b.rhs_layout == "col_major" else GROUPS * vector
    if (whole := (min(m, MAX_ROWS), columns, round_up(k, GROUP * vector))) != b.tile_size:
        yield (
            f"a skinny tile has up to {MAX_ROWS} rows, and each lane loads whole vectors of rhs, but tile_size is "
            f"{b.tile_size} of {b.rhs_layout} {short_name(types.stage)}. Use tile_size={whole}."
        )
    if (loads := n * k // (vector * WARP_SIZE)) > MAX_LOADS:
        yield f"tile_size {b.tile_size} gives a lane {loads} vectors, but it may hold {MAX_LOADS}. Use a smaller tile."
    if (b.stage[0], b.lhs_layout) != (1, "row_major"):
        yield (
            f"in the skinny schedule all warps read the same rows along k, but stage is {b.stage} and lhs_layout is "
            f"{b.lhs_layout}. Use stage={(1, b.stage[1])} and lhs_layout='row_major'."
        )
    if (needed := sums_bytes(sizes)) > target.shared_bytes:
        yield (
            f"{b.slices} slices of {m}x{n * b.stage[1]} sums need {needed:,} bytes of shared memory, but {target.name} "
            f"allows {target.shared_bytes:,} per block. Use fewer slices or a smaller stage."
        )


def sums_in_cluster(sizes: DerivedSizes, matrices: Matrices, target: Target) -> bool:
    """Whether the parts of K fit in one cluster, which then adds them up in distributed shared memory."""
    return matrices.parts <= largest_cluster(target) and shared_bytes(sizes, matrices.parts) <= target.shared_bytes


def largest_cluster(target: Target) -> int:
    return MAX_CLUSTER if "clusters" in target.architecture.features else 1


def sums_bytes(sizes: DerivedSizes) -> int:
    """The shared memory for the sums of each slice."""
    b = sizes.blueprint
    rows, columns = b.tile_size[0] * b.stage[0], b.tile_size[1] * b.stage[1]
    return round_up(b.slices * rows * sums_pitch(columns) * sizes.types.accumulator.itemsize, MBARRIER_BYTES)


def inbox_bytes(sizes: DerivedSizes, cluster: int) -> int:
    """The shared memory for an mbarrier, and for the sums that the blocks of a cluster send."""
    outputs = math.prod((*sizes.blueprint.tile_size[:2], *sizes.blueprint.stage))
    return (MBARRIER_BYTES + round_up(outputs, WARP_SIZE * cluster) * sizes.types.accumulator.itemsize) * (cluster > 1)


def shared_bytes(sizes: DerivedSizes, cluster: int) -> int:
    return sums_bytes(sizes) + inbox_bytes(sizes, cluster)


def packing(sizes: DerivedSizes, matrices: Matrices) -> list[int]:
    """Packs a factor only if its lines are not contiguous. The kernel reads any alignment."""
    return [lines.size > 0 and not lines.has_adjacent_last_axis for lines in matrices.lines(sizes.blueprint)]


def launch(schedule: Schedule, sizes: DerivedSizes, matrices: Matrices) -> None:
    b, vector = sizes.blueprint, VECTOR_BYTES // sizes.types.stage.itemsize
    matrices = matrices.packed(schedule, b, packing(sizes, matrices))
    lhs, rhs, *_, out = matrices.layouts
    tile, cluster = Size(*b.tile_size), matrices.parts_in_cluster
    columns = tile.n * b.stage[1]
    grid = Dim3(matrices.tile_counts(tile.m, columns).size)
    index = matrices.index_type(max(matrices.m + tile.m, matrices.n + columns, matrices.k + tile.k * b.slices))
    argument = matrices.tiles(tile.m, columns, index)
    config = SkinnyConfig(
        **matrices.constants(sizes.types, index, argument),
        out=out.dtype,
        tile=tile,
        down=1,
        across=b.stage[1],
        slices=b.slices,
        k_major=b.rhs_layout == "col_major",
        lhs_aligned=has_whole_vectors(lhs, vector),
        rhs_aligned=has_whole_vectors(matrices.lines(b)[1], vector),
        check_rows=matrices.m % tile.m != 0,
        check_columns=matrices.n % columns != 0,
        check_k=math.gcd(matrices.k, matrices.share) % tile.k != 0,
        cluster=cluster,
        inbox_start=sums_bytes(sizes),
        occupancy=b.occupancy,
    )
    # The range of elements that each factor's memory covers, beyond which the kernel must not read.
    spans = struct_of([("of", I64, (2, 2))], [(side.span.start, side.span.stop) for side in (lhs, rhs)])
    block = Dim3(WARP_SIZE, config.units // WARP_SIZE)
    geometry = Geometry(grid, block, shared_bytes(sizes, cluster), Dim3(cluster) if cluster > 1 else None)
    schedule.add("matmul.skinny.skinny", geometry, *matrices.pointers, argument, spans, C=config)


def work(sizes: DerivedSizes, matrices: Matrices, target: Target) -> Work:
    """The busiest SM runs `own_blocks` blocks, and each warp loads `turns` chunks of k one after another.

    A chunk has `steps` steps, in each of which a group of 4 lanes covers 4 vectors along k. For each chunk, a lane
    makes `loads` loads of rhs and `lhs_loads` of lhs. Loads are "shifted" if the lines are not whole, aligned vectors.
    A lane's accumulators take `sums` registers. Elements whose `size` is 2 use the tensor cores, and wider ones use
    fma.
    """
    b, size = sizes.blueprint, sizes.types.stage.itemsize
    (rows, columns, depth), warps, vector = b.tile_size, b.stage[1] * b.slices, VECTOR_BYTES // size
    width, rhs_lines = columns * b.stage[1], matrices.lines(b)[1]
    cluster = matrices.parts if sums_in_cluster(sizes, matrices, target) else 1
    blocks = matrices.tile_counts(rows, width).size
    sms = target.clusters(cluster) * cluster  # the SMs that clusters of this size can use
    along = "k" if b.rhs_layout == "col_major" else "n"
    aligned = has_whole_vectors(rhs_lines, vector)
    lhs_aligned, steps = has_whole_vectors(matrices.lhs.layout, vector), depth // (GROUP * vector)
    loads, lhs_loads = columns * depth // (vector * WARP_SIZE), steps * (ceil_div(rows, 8) if size == 2 else rows)
    sums = columns // GROUPS * (4 if size == 2 else rows * size // 4)
    # An estimate: a base, the accumulators, and the loads in flight, which take more if they are shifted.
    registers = 34 + sums + 4.5 * loads * (1 if aligned else 1.8) + 3 * lhs_loads * (1 if lhs_aligned else 1.5)
    registers = min(registers, target.architecture.registers // (WARP_SIZE * warps * b.occupancy))
    waves = waves_of(blocks, sms * resident_blocks(target, warps, registers, shared_bytes(sizes, cluster)))
    own_blocks, turns = ceil_div(blocks, sms), ceil_div(matrices.share, depth * b.slices)
    chunks = own_blocks * b.stage[1] * matrices.share / depth
    fmas = 0 if size == 2 else loads * vector * rows * size // 4
    outputs = rows * width
    ragged = rhs_lines.byte_strides[-2] % LINE_BYTES > 0  # then neighbouring blocks share cache lines
    straddling_bytes = ragged * (along == "n") * rhs_lines.distinct_bytes / sms / b.stage[1]
    return {
        "start": {
            "launch": 1,
            "ramp to full bandwidth": min(matrices.read_bytes / RAMP_BYTES, 1),
            # Misaligned operands whose last chunk is partial.
            "step at an edge": steps * (not (aligned and lhs_aligned)) * (matrices.k % depth > 0),
            "sum of a part": waves * sums * (b.split_k > 1),
        },
        "loads": {
            f"{'aligned' if aligned else 'shifted'} along {along}": chunks * loads,
            "line of lhs": chunks * steps * min(rows, matrices.m) * (size == 2),
            "fma": chunks * fmas,
            "warp": own_blocks * warps,
            "sum": own_blocks * (outputs * b.slices / WARP_SIZE + warps * sums * (size > 2)),
        },
        "latency": {
            "wave": waves,
            "byte from L2": own_blocks * (min(rows, matrices.m) + min(width, matrices.n)) * matrices.share * size,
            "wave of clusters": waves * (cluster > 1),
            "turn": waves * turns,
            "load in a turn": waves * turns * (loads + lhs_loads) * (1 if aligned else 3),
            "output": waves * outputs / (warps * WARP_SIZE),
            # Bytes of rhs, weighted by the loads that a block issues together, since its warps all wait at once.
            "byte of a burst": rhs_lines.distinct_bytes / sms * warps * loads,
        },
        "memory": {
            **short_runs(rhs_lines, target, size * (depth * b.slices if along == "k" else width)),
            "byte off a cache line, between clusters": straddling_bytes * math.log2(cluster),
            # A cost for each block, which grows with the size of its cluster.
            "cluster in the way": own_blocks * math.log2(cluster),
            # One block's bytes of rhs, counted if the grid takes more than one wave.
            "tail": min(waves - 1, 1) * matrices.share * width * size,
        },
    }


KERNEL = MatmulKernel(
    fields=("stage", "slices", "rhs_layout", "split_k", "occupancy"),
    algorithms={"skinny": recipe},
    candidates=candidates,
    rules=rules,
    launch=launch,
    work=work,
    prices="skinny",
    on_tensor_cores=lambda sizes: sizes.types.sums_halves,
    packing=packing,
    sums_in_cluster=sums_in_cluster,
)
