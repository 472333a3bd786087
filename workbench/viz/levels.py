"""Figures of how a matmul is divided: its nested tiling, and the order in which blocks take the output tiles."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from workbench.core.configs.layered import LayeredConfig, TileCounts
from workbench.core.configs.matmul import WARPGROUP, Size
from workbench.core.configs.persistent import PersistentConfig
from workbench.core.dtypes import NDArray
from workbench.core.errors import Unavailable
from workbench.core.layouts import ceil_div
from workbench.core.targets import SECTOR_BYTES, WARP_SIZE
from workbench.ops.api import Plan
from workbench.runtime.runs import Run
from workbench.viz import style, traces
from workbench.viz.ownership import NOBODY, Owners, places
from workbench.viz.plans import config_of, main_launch, matrices_of, problem_of, sizes_of

_MOST_BLOCKS, _MOST_LABELS, _MOST_LINES = 2**18, 1024, 64


def levels_of(plan: Plan) -> dict[str, Size]:
    """The (m, n, k) that each level of the plan covers, from the whole problem down to a tile."""
    if not (sizes := sizes_of(plan)):
        return {}
    matrices, blueprint = matrices_of(plan), sizes.blueprint
    owner = {1: ", of a thread", WARP_SIZE: ", of a warp", WARPGROUP: ", of a warpgroup"}.get(sizes.tile_threads, "")
    return {
        "problem": Size(matrices.m, matrices.n, matrices.k),
        "stage, of a block": sizes.block_tile,
        f"partition{owner}": Size(*map(int.__mul__, blueprint.tile_size, blueprint.partition)),
        "tile": Size(*blueprint.tile_size),
    }


@style.styled
def tiling(levels: Plan | Mapping[str, tuple[int, int, int]], *, step: int = 0, ax: Axes | None = None) -> Axes:
    """Draws each level as a, b and their product, to scale, with grid lines for the next level.

    Takes a matmul's plan, or a mapping from the levels' names to their (m, n, k), the largest first.
    """
    if isinstance(levels, Mapping):
        if len(levels) < 2 or any(len(size) != 3 or min(size) < 1 for size in levels.values()):
            raise ValueError("name two levels or more, the largest first, each with a positive (m, n, k).")
        sizes = {name: Size(*size) for name, size in levels.items()}
    elif not (sizes := levels_of(levels)):
        return style.say(ax, "This plan has no blocks or stages to draw.")
    ax, pitch = style.axes(ax, 3.0), 1.35
    for number, ((name, whole), (part_name, part)) in enumerate(itertools.pairwise(sizes.items())):
        _draw_level(ax, number * pitch, whole, part, step if number == 0 else 0)
        ax.text(number * pitch, -0.04, f"{name}\n{' x '.join(map(str, whole))}", va="bottom", weight="bold", size=8)
        down, across, deep = map(ceil_div, whole, part)
        last = f"\nof {' x '.join(map(str, part))}" * (number == len(sizes) - 2)
        parts = f"{down} x {across} x {deep} {part_name.partition(',')[0]}s{last}"
        ax.text(number * pitch, 1.04, parts, va="top", size=8)
    ax.set(xlim=(-0.01, pitch * (len(sizes) - 1) - 0.25), ylim=(1.24, -0.22), aspect="equal")
    ax.set_axis_off()
    return ax


def _draw_level(ax: Axes, x: float, whole: Size, part: Size, step: int) -> None:
    """Draws a on the left, b on top, and their product in the corner. One part of the next level is filled in."""
    gap = 0.03
    scale = (1 - gap) / (max(whole.m, whole.n) + whole.k or 1)
    far, k = whole.k * scale + gap, step * part.k
    matrices = (
        ("a", style.BLUE, (x, far), (whole.k, whole.m), (part.k, part.m), (k, 0)),
        ("b", style.ORANGE, (x + far, 0), (whole.n, whole.k), (part.n, part.k), (0, k)),
        ("out", style.GREEN, (x + far, far), (whole.n, whole.m), (part.n, part.m), (0, 0)),
    )
    for name, colour, (left, top), (columns, rows), (across, down), (column, row) in matrices:
        width, height = columns * scale, rows * scale
        ax.add_patch(Rectangle((left, top), width, height, facecolor=(colour, 0.12), edgecolor=colour, linewidth=0.6))
        if columns <= _MOST_LINES * across:
            ax.vlines(left + scale * np.arange(across, columns, across), top, top + height, colour, linewidth=0.25)
        if rows <= _MOST_LINES * down:
            ax.hlines(top + scale * np.arange(down, rows, down), left, left + width, colour, linewidth=0.25)
        marked = scale * np.clip([columns - column, rows - row], 0, [across, down])
        ax.add_patch(Rectangle((left + scale * column, top + scale * row), *marked, color=colour, lw=1, zorder=3))
        if min(width, height) > 0.1:
            ax.text(left + width - 0.015, top + height - 0.015, name, ha="right", va="bottom", zorder=4)


@dataclass(frozen=True)
class Waves:
    """A grid divided into waves, which are the sets of blocks that are resident together.

    A wave fetches each byte that its blocks read once from memory. Further reads of it can hit in the L2 cache.
    """

    blocks: NDArray  # the block that computes each output tile; in a batch, those of the first matrix
    size: int  # blocks in a wave
    fetched: NDArray  # bytes, for each wave


def waves_of(source: Plan | Run, array: str = "out", *, wave: int | None = None) -> Waves:
    """Works out the waves from a plan's block order, or from a traced run's loads and its writes to `array`.

    wave: the number of blocks in a wave. For a plan the default is as many as shared memory and threads allow, and for
    a run it is a quarter of the grid.
    """
    if wave is not None and wave < 1:
        raise ValueError(f"wave must be 1 or more, not {wave}.")
    if not isinstance(source, Plan):
        return _traced_waves(source, array, wave or max(traces.as_run(source).grid.size // 4, 1))
    problem_of(source)
    if not (config := config_of(source)) or not (launch := main_launch(source)):
        raise Unavailable("This plan's kernel has no order of blocks. To see its order, trace a small problem.")
    persistent = isinstance(config, PersistentConfig)  # its whole grid is resident
    resident = launch.geometry.clusters.size if persistent else launch.geometry.resident_clusters(source.target)
    return _planned_waves(source, config, wave or resident)


def _planned_waves(plan: Plan, config: LayeredConfig | PersistentConfig, wave: int) -> Waves:
    """A cluster counts as one block, and each part of a split K as one matrix of the batch."""
    whole = matrices_of(plan)
    cluster = TileCounts._make((*plan.blueprint.cluster, 1))
    turns = config.global_partition if isinstance(config, LayeredConfig) else cluster  # output tiles of one block
    extents = whole.m, whole.n, whole.batches * whole.parts
    covered = config.block_tile.m * turns.m, config.block_tile.n * turns.n
    counts = whole.tile_counts(*covered, turns.batches)
    if counts.size > _MOST_BLOCKS:
        raise Unavailable(f"{counts.size:,} blocks are too many to draw.")
    index = np.arange(counts.size)
    plain = isinstance(config, LayeredConfig) and config.cube_count == "from_problem"
    x, y, z = counts.unravel(index) if plain else config.global_order.tile(index, counts.x, counts.y)
    blocks = np.empty(counts[:2], int)
    blocks[x[z == 0], y[z == 0]] = index[z == 0]
    fetched = np.zeros(ceil_div(counts.size, wave), np.int64)
    for strip, lines, extent, operand in zip((x, y), covered, extents, whole.layouts[:2], strict=False):
        batched = any(operand.strides[:-2]) or whole.parts > 1  # else all matrices of the batch share it
        matrices = np.minimum(turns.batches, extents[2] - z * turns.batches) if batched else 1
        sizes = matrices * np.minimum(lines, extent - strip * lines) * whole.share * operand.dtype.itemsize
        first = traces.firsts(traces.numbered(index // wave, z * batched, strip))
        np.add.at(fetched, first // wave, sizes[first])
    return Waves(blocks, wave, fetched)


def _traced_waves(run: Run, array: str, wave: int) -> Waves:
    layout, writes = traces.layout_of(run, array), traces.records(run, array)
    writes = writes[writes["op"] != "load"]
    record, offsets = traces.elements(writes, layout.dtype.itemsize)
    if not len(record):
        raise Unavailable(f"Nothing in the trace writes {array}.")
    blocks = Owners.at(*places(layout, offsets), writes["block"][record], "").threads
    for axis in (0, 1):  # merge equal rows and columns, which leaves one cell for each output tile
        blocks = blocks.compress(np.diff(blocks, axis=axis, prepend=NOBODY - 1).any(axis=1 - axis), axis)
    loads = traces.records(run, op="load")
    loads = loads[(loads["space"] == "global") & (loads["size"] > 0)]
    first = traces.firsts(traces.numbered(loads["block"] // wave, loads["array"], loads["address"] // SECTOR_BYTES))
    count = ceil_div(traces.as_run(run).grid.size, wave)
    return Waves(blocks, wave, SECTOR_BYTES * np.bincount(loads["block"][first] // wave, minlength=count))


@style.styled
def cube_order(source: Plan | Run, array: str = "out", *, wave: int | None = None, ax: Axes | None = None) -> Axes:
    """Draws the output tiles, numbered by block and coloured by wave, with the bytes that each wave must fetch."""
    try:
        waves = waves_of(source, array, wave=wave)
    except Unavailable as reason:
        return style.say(ax, str(reason))
    ax = style.axes(ax, 3.8, 5.2)
    rows, columns = waves.blocks.shape
    number, within = np.divmod(waves.blocks, waves.size)
    colours = style.paled(style.cycled(number), 0.35 + 0.55 * within / min(waves.size, waves.blocks.max() + 1))
    colours[waves.blocks == NOBODY] = 1
    if waves.blocks.size <= _MOST_LABELS:
        row, column = np.nonzero(waves.blocks != NOBODY)
        style.boxes(ax, column - 0.5, row - 0.5, 1, 1, colours[row, column], waves.blocks[row, column])
    else:
        ax.imshow(colours, aspect="auto", interpolation="nearest")
    ax.set(xlim=(-0.5, columns - 0.5), ylim=(rows - 0.5, -0.5))
    style.index_ticks(ax, 4)
    ax.set_xlabel("output tiles")
    listed = zip(itertools.count(1), waves.fetched, style.PALETTE, strict=False)
    heading = "wave" if len(waves.fetched) <= len(style.PALETTE) else f"wave, of {len(waves.fetched):,}"
    style.key(ax, {f"{count}: {style.amount(size)}": colour for count, size, colour in listed}, heading)
    ax.set_title(f"waves of {style.counted(waves.size, 'block')} fetch {style.amount(waves.fetched.sum())}")
    return ax
