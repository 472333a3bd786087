"""The direct schedule, for tiny matrices: each thread computes one tile straight from global memory."""

import itertools
from collections.abc import Iterator

from workbench.core.configs.direct import DirectConfig, Patch
from workbench.core.configs.matmul import LINE_BYTES, Size
from workbench.core.launch import Dim3, Geometry, Schedule
from workbench.core.layouts import Layout, ceil_div
from workbench.core.targets import WARP_SIZE, Target
from workbench.ops.matmul.blueprint import Blueprint
from workbench.ops.matmul.kernel import MatmulKernel
from workbench.ops.matmul.matrices import Matrices, by_lines, widest_vector
from workbench.ops.matmul.request import Request
from workbench.ops.matmul.sizes import DerivedSizes
from workbench.ops.matmul.work import Work, resident_blocks

THREADS = 128
MAX_PATCH = 64  # the most elements of one operand, or of the output, that a thread holds in registers


def candidates(request: Request) -> Iterator[Blueprint]:
    matrices = request.matrices
    narrow, k = min(matrices.m, matrices.n), matrices.k
    is_tiny = (narrow <= 64 and k <= 64) or (narrow <= 4 and k <= 256 and matrices.batches >= 1024)
    if is_tiny and not request.needs_tensor_cores:
        yield from recipe(request)


def recipe(request: Request) -> Iterator[Blueprint]:
    matrices, most = request.matrices, MAX_PATCH * 4 // request.types.accumulator.itemsize

    def extents(extent: int) -> list[int]:
        """Tile extents to try along one axis: whole vectors if they divide it, and otherwise those that pad least."""
        extent = max(extent, 1)
        if extent % 4 == 0:
            return sorted({min(size, extent) for size in (1, 2, 4, 8)})
        return sorted({ceil_div(extent, ceil_div(extent, size)) for size in (1, 2, 3, 4, 6, 9)})

    for m, n, k in itertools.product(extents(matrices.m), extents(matrices.n), extents(matrices.k)[-2:]):
        if m * n + k * (m + n) <= 2 * most and max(m * n, m * k, k * n) <= most:
            yield request.base.replace(schedule="direct", tile_size=(m, n, k))


def rules(sizes: DerivedSizes, target: Target) -> Iterator[str]:
    m, n, k = size = sizes.blueprint.tile_size
    if max(m * n, m * k, k * n) > MAX_PATCH:
        yield (
            f"in the {sizes.blueprint.schedule} schedule a thread holds up to {MAX_PATCH} elements of each matrix, but "
            f"tile_size is {size}. Use tile_size={(min(m, 8), min(n, 8), min(k, 8))}."
        )


def patch_of(layout: Layout, rows: int, columns: int) -> Patch:
    """The widest vectors in which a thread can access `rows` x `columns` elements of a matrix."""
    across = widest_vector(layout, columns)
    down = widest_vector(by_lines(layout, "col_major"), rows) if across == 1 else 1
    ragged = layout.shape[-2] % rows != 0, layout.shape[-1] % columns != 0
    row_stride, column_stride = (stride * (0 < stride <= MAX_PATCH) for stride in layout.strides[-2:])
    return Patch(layout.dtype, down, across, *ragged, row_stride, column_stride)


def launch(schedule: Schedule, sizes: DerivedSizes, matrices: Matrices) -> None:
    tile = Size(*sizes.blueprint.tile_size)
    (lhs, rhs, bias, out), count = matrices.layouts, matrices.tile_counts(tile.m, tile.n).size
    index = matrices.index_type(max(matrices.m, matrices.n, matrices.k, count) + THREADS)
    argument = matrices.tiles(tile.m, tile.n, index)
    config = DirectConfig(
        **matrices.constants(sizes.types, index, argument),
        units=THREADS,
        tile_size=tile,
        one_step=matrices.k == tile.k,
        lhs=patch_of(lhs, tile.m, tile.k),
        rhs=patch_of(rhs, tile.k, tile.n),
        bias_access=patch_of(bias, tile.m, tile.n),
        out=patch_of(out, tile.m, tile.n),
    )
    geometry = Geometry(Dim3(ceil_div(count, THREADS)), Dim3(WARP_SIZE, THREADS // WARP_SIZE))
    schedule.add("matmul.direct.direct", geometry, *matrices.pointers, argument, C=config)


def work(sizes: DerivedSizes, matrices: Matrices, target: Target) -> Work:
    """Each SM runs `warps` warps, whose threads each take `steps` steps along k."""
    m, n, k = sizes.blueprint.tile_size
    down, across, steps = ceil_div(matrices.m, m), ceil_div(matrices.n, n), ceil_div(matrices.k, k)
    warps = matrices.batches * down * across / WARP_SIZE / target.multiprocessors
    words = sizes.types.accumulator.itemsize // 4

    def traffic(layout: Layout, rows: int, columns: int, spread: tuple[bool, bool]) -> tuple[float, float]:
        """A warp's accesses to one operand, and the cache lines that they touch.

        `spread` says whether threads that differ in m, and in n, access different elements.
        """
        patch, size = patch_of(layout, rows, columns), layout.dtype.itemsize
        accesses, lanes, lines = rows * columns / (patch.down * patch.across), float(WARP_SIZE), 1.0
        steps = (columns * layout.strides[-1] * spread[1], rows * layout.strides[-2] * spread[0])
        batch_step = max(map(abs, (0, *layout.strides[:-2])))
        for count, step in zip((across, down, matrices.batches), (*steps, batch_step), strict=True):
            among, lanes = min(count, lanes), max(lanes / count, 1)
            lines = min(lines * among, lines + (among - 1) * abs(step) * size / LINE_BYTES)
        return accesses, accesses * lines

    lhs, rhs = traffic(matrices.lhs.layout, m, k, (True, False)), traffic(matrices.rhs.layout, k, n, (False, True))
    loads, lines = (steps * (a + b) for a, b in zip(lhs, rhs, strict=True))
    stores, store_lines = traffic(matrices.out.layout, m, n, (True, True))
    resident = resident_blocks(target, 1, 20 + words * (m * n + k * (m + n)), 0) * 2
    waves = max(warps / resident, 1)
    return {
        "start": {
            "launch": 1,
            "line not hidden": warps * lines,
            "busy SM": min(warps * WARP_SIZE / THREADS, 1),
            "load of a thread": loads,
            "fma of a thread": steps * m * n * k * words,
            "line of a warp": lines + store_lines,
        },
        "instructions": {
            "fma": warps * steps * m * n * k * words,
            "access": warps * (loads + stores),
            "warp": warps,
        },
        "L1": {"line written": warps * store_lines},
        "latency": {"step": waves * steps},
        "memory": {"byte read in steps": (steps > 1) * matrices.lhs.layout.nbytes / target.multiprocessors},
    }


KERNEL = MatmulKernel(
    fields=(),
    algorithms={"direct": recipe},
    candidates=candidates,
    rules=rules,
    launch=launch,
    work=work,
    prices="direct",
    on_tensor_cores=lambda sizes: False,
)
