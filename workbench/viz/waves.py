"""A figure of which block computes which part of an output, and of what each wave of blocks must fetch."""

import itertools
import math
from dataclasses import dataclass, replace

import numpy as np
from matplotlib.axes import Axes

from workbench.core.configs.layered import LayeredConfig, TileCounts
from workbench.core.configs.persistent import PersistentConfig
from workbench.core.dtypes import NDArray
from workbench.core.errors import Unavailable
from workbench.core.launch import Geometry
from workbench.core.layouts import ceil_div, round_up
from workbench.core.targets import SECTOR_BYTES
from workbench.ops.api import Plan
from workbench.runtime.runs import Run
from workbench.viz import notes, style, traces
from workbench.viz.ownership import NOBODY, Owners, places
from workbench.viz.plans import as_given, config_of, main_launch, matrices_of, problem_of

_MOST_TILES, _MOST_LABELS = 2**18, 1024


@dataclass(frozen=True)
class Waves:
    """A grid divided into waves, which are the sets of blocks that are resident together.

    A wave fetches each byte that its blocks read once from memory. Further reads of it can hit in the L2 cache.
    """

    blocks: NDArray  # the block that computes each output tile; in a batch, those of the first matrix
    order: NDArray  # the same, but a persistent block counts anew for each tile that it takes
    edges: tuple[NDArray, NDArray]  # of the tiles, as rows and as columns of the output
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
    waves = _planned_waves(source, config, launch.geometry, wave)
    if source.blueprint.transposed:
        return replace(waves, blocks=waves.blocks.T, order=waves.order.T, edges=waves.edges[::-1])
    return waves


def _planned_waves(plan: Plan, config: LayeredConfig | PersistentConfig, geometry: Geometry, wave: int | None) -> Waves:
    """The order deals out groups of tiles: those of one block, or of one cluster. A part of K counts as a matrix."""
    whole, tile, cluster = matrices_of(plan), config.block_tile, geometry.cluster_shape.size
    if isinstance(config, LayeredConfig):
        group, wave = config.global_partition, wave or geometry.resident_clusters(plan.target)
    else:  # the whole grid is resident
        group, wave = TileCounts._make((*plan.blueprint.cluster, 1)), round_up(wave or geometry.grid.size, cluster)
    extents, covered = (whole.m, whole.n, whole.batches * whole.parts), (tile.m * group.m, tile.n * group.n)
    counts, tiles = whole.tile_counts(*covered, group.batches), whole.tile_counts(tile.m, tile.n)
    if (most := max(counts.size, tiles.x * tiles.y)) > _MOST_TILES:
        raise Unavailable(f"{most:,} output tiles are too many to draw.")
    index = np.arange(counts.size)
    plain = isinstance(config, LayeredConfig) and config.cube_count == "from_problem"
    x, y, z = counts.unravel(index) if plain else config.global_order.tile(index, counts.x, counts.y)

    number = index * cluster // wave
    fetched = np.zeros(number[-1] + 1, np.int64)
    for strip, lines, extent, operand in zip((x, y), covered, extents, whole.layouts[:2], strict=False):
        batched = any(operand.strides[:-2]) or whole.parts > 1  # else all matrices of the batch share it
        matrices = np.minimum(group.batches, extents[2] - z * group.batches) if batched else 1
        sizes = matrices * np.minimum(lines, extent - strip * lines) * whole.share * operand.dtype.itemsize
        first = traces.firsts(traces.numbered(number, z * batched, strip))
        np.add.at(fetched, number[first], sizes[first])

    groups, (row, column) = np.empty(counts[:2], int), np.indices(tiles[:2])
    groups[x[z == 0], y[z == 0]] = index[z == 0]
    rank = (row % group.m + column % group.n * group.m) % cluster
    order = groups[row // group.m, column // group.n] * cluster + rank
    edges = np.r_[: whole.m : tile.m, whole.m], np.r_[: whole.n : tile.n, whole.n]
    return Waves(order % geometry.grid.size, order, edges, wave, fetched)


def _traced_waves(run: Run, array: str, wave: int) -> Waves:
    layout, writes = traces.layout_of(run, array), traces.records(run, array)
    writes = writes[writes["op"] != "load"]
    record, offsets = traces.elements(writes, layout.dtype.itemsize)
    if not len(record):
        raise Unavailable(f"Nothing in the trace writes {array}.")
    owners = Owners.at(*places(layout, offsets), writes["block"][record], "")
    # Equal rows and columns merge, which leaves one cell for each rectangle of a block.
    rows, columns = (
        np.flatnonzero(np.diff(owners.threads, axis=axis, prepend=NOBODY - 1).any(axis=1 - axis)) for axis in (0, 1)
    )
    blocks, (height, width), (top, left) = owners.threads[np.ix_(rows, columns)], owners.threads.shape, owners.corner
    loads = traces.records(run, op="load")
    loads = loads[(loads["space"] == "global") & (loads["size"] > 0)]
    first = traces.firsts(traces.numbered(loads["block"] // wave, loads["array"], loads["address"] // SECTOR_BYTES))
    sectors = np.bincount(loads["block"][first] // wave, minlength=ceil_div(traces.as_run(run).grid.size, wave))
    edges = top + np.r_[rows, height], left + np.r_[columns, width]
    return Waves(blocks, blocks, edges, wave, SECTOR_BYTES * sectors)


@style.styled
def cube_order(source: Plan | Run, array: str = "out", *, wave: int | None = None, ax: Axes | None = None) -> Axes:
    """Draws the output's tiles, numbered by block and coloured by wave, with the bytes that each wave must fetch."""
    try:
        waves = waves_of(source, array, wave=wave)
    except Unavailable as reason:
        return style.say(ax, str(reason))
    ax, (rows, columns) = style.axes(ax, 4.4, 5.6), waves.edges
    number, within = np.divmod(waves.order, waves.size)
    colours = style.paled(style.cycled(number), 0.35 + 0.55 * within / min(waves.size, waves.order.max() + 1))
    colours[waves.blocks == NOBODY] = 1
    if waves.blocks.size <= _MOST_LABELS:
        y, x = at = np.nonzero(waves.blocks != NOBODY)
        style.boxes(ax, columns[x], rows[y], np.diff(columns)[x], np.diff(rows)[y], colours[at], waves.blocks[at])
    else:
        ax.pcolormesh(columns, rows, colours)
    ax.set(xlim=columns[[0, -1]], ylim=rows[[-1, 0]], xlabel=f"column of {array}", ylabel="row")
    style.index_ticks(ax, 4)
    listed = zip(itertools.count(1), waves.fetched, style.PALETTE, strict=False)
    style.key(ax, {f"{count}: {style.amount(size)}": colour for count, size, colour in listed}, "wave: fetched")
    ax.set_title(f"{style.amount(waves.fetched.sum())} fetched by {style.counted(len(waves.fetched), 'wave')}")
    repeats = f" Colours repeat after {len(style.PALETTE)} waves." * (len(waves.fetched) > len(style.PALETTE))
    where = f" on {source.target.name}" if isinstance(source, Plan) and not wave else ""
    style.caption(
        ax,
        f"A wave is up to {style.counted(waves.size, 'block')} that run at once{where}.",
        f"Later ones are darker. Tiles show their block's number if it fits.{repeats}",
        *(_on_plan(source) if isinstance(source, Plan) else traces.scope_of(source)),
    )
    return ax


def _on_plan(plan: Plan) -> list[str]:
    config = config_of(plan)
    assert config
    m, n, _ = as_given(plan, config.block_tile)
    share = f"A block takes one {m} x {n} tile in each wave."
    if isinstance(config, LayeredConfig):
        counts = as_given(plan, config.global_partition)
        tiles = f"{counts.m} x {counts.n} tiles" if math.prod(counts[:2]) > 1 else "one tile"
        share = f"A block computes {tiles} of {m} x {n}."
    return [share, *notes.on_order(plan), *notes.on_problem(plan)]
