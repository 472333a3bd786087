"""Figures of which thread has which element, in a traced array or a tensor-core fragment, and figures of layouts."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Unpack

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba

from workbench.core.checks import require_choice
from workbench.core.dtypes import NDArray
from workbench.core.fragments import Fragment
from workbench.core.layouts import Layout, round_up
from workbench.core.stages import StageLayout, TiledLayout
from workbench.core.targets import BANK_BYTES, BANKS, WARP_SIZE
from workbench.core.tensor_memory import ROWS as TENSOR_ROWS
from workbench.core.tensor_memory import UNIT
from workbench.runtime.runs import Run
from workbench.viz import style, traces

NOBODY = -1
MAX_CELLS = 2**22
_TENSOR_MEMORY = "tensor memory"
_CLOSE_UP = 16  # patches along an axis
_MOST_BOXES = 2**13  # with more, none has room for a label, and an image is quicker to draw


class Patches(NamedTuple):
    """Rectangles of elements that have one owner."""

    top: NDArray
    left: NDArray
    height: NDArray
    width: NDArray
    owner: NDArray


@dataclass(frozen=True)
class Owners:
    """A map of which thread has each cell, or NOBODY, over a window of an array that starts at `corner`."""

    threads: NDArray
    title: str
    name: str = ""
    corner: tuple[int, int] = (0, 0)
    axis_names: tuple[str, str] = ("row", "column")
    note: Callable[[int, int], str] | None = None  # more about a (row, column), to show on hovering
    remarks: tuple[str, ...] = ()  # for the caption

    @staticmethod
    def nobody(why: str) -> "Owners":
        return Owners(np.empty((0, 0), int), why)

    @staticmethod
    def at(rows: NDArray, columns: NDArray, threads: NDArray, title: str, name: str = "") -> "Owners":
        """Builds the map from lists of cells and threads. If a cell is listed twice, its first thread has it."""
        top, left = int(rows.min()), int(columns.min())
        shape = (int(rows.max()) - top + 1, int(columns.max()) - left + 1)
        if math.prod(shape) > MAX_CELLS:
            raise ValueError(
                f"these elements are spread over {shape[0]:,} x {shape[1]:,} cells, but a figure has at most "
                f"{MAX_CELLS:,}. Use a smaller problem."
            )
        grid, cells = np.full(shape, NOBODY), (rows - top) * shape[1] + columns - left
        first = traces.firsts(cells)
        grid.flat[cells[first]] = threads[first]
        return Owners(grid, title, name, (top, left))

    @property
    def hues(self) -> int:
        return min(len(np.unique(self.threads[self.threads != NOBODY] // WARP_SIZE)), len(style.PALETTE))

    @property
    def size(self) -> tuple[float, float]:
        return size_for(self.threads.shape[0], self.threads.shape[1], self.hues)

    @property
    def close_up_shape(self) -> tuple[int, int]:
        """The rows and columns of a corner in which lane numbers can be read."""
        patches, (rows, columns) = self.patches(), self.threads.shape
        return min(rows, _CLOSE_UP * int(patches.height.min())), min(columns, _CLOSE_UP * int(patches.width.min()))

    def patches(self) -> Patches:
        """Merges the cells into rectangles: first into runs along each row, and then equal runs downwards."""
        grid = self.threads
        starts = np.flatnonzero(np.diff(grid, axis=1, prepend=NOBODY - 1))
        row, left = np.divmod(starts, grid.shape[1])
        width, owner = np.diff(starts, append=grid.size), grid.flat[starts]
        kind = traces.numbered(left, width, owner)
        stack = traces.numbered(kind, row - traces.turns(kind))
        first, height = np.unique(stack, return_index=True, return_counts=True)[1:]
        first, height = first[owner[first] != NOBODY], height[owner[first] != NOBODY]
        return Patches(row[first] + self.corner[0], left[first] + self.corner[1], height, width[first], owner[first])


def places(layout: Layout, offsets: NDArray) -> tuple[NDArray, NDArray]:
    """Converts offsets to (row, column).

    Leading axes are stacked, and a flat array is folded into rows of 128 bytes.
    """
    rest, index = offsets - layout.span.start, [np.zeros_like(offsets)] * len(layout.shape)
    for axis in layout.axis_order:
        if stride := layout.strides[axis]:
            steps, rest = np.divmod(rest, abs(stride))
            index[axis] = steps if stride > 0 else layout.shape[axis] - 1 - steps
    flat = np.ravel_multi_index(index, layout.shape, mode="clip") if index else offsets
    width = layout.shape[-1] if len(layout.shape) > 1 else BANKS * BANK_BYTES // layout.dtype.itemsize
    row, column = np.divmod(flat, width)
    return row, column


def owners_in(run: Run, array: str, *, columns: int | None = None, **where: Unpack[traces.Filter]) -> Owners:
    """Maps the thread that first touches each element, within one block: by default the lowest that touches any."""
    if array == _TENSOR_MEMORY:
        raise ValueError("a trace follows tensor memory by warp, and not by lane. Draw it with viz.tensor_memory.")
    layout = traces.layout_of(run, array)
    trace = traces.of_first(traces.records(run, array, **where), "block")
    op = where.get("op")
    record, offsets = traces.elements(trace, layout.dtype.itemsize)
    if not len(record):
        return Owners.nobody(f"The trace has no such {op or 'access'} of {array}.")
    if columns is not None and columns < 1:
        raise ValueError(f"columns must be 1 or more, not {columns}.")
    verb = {"load": "loads", "store": "stores"}.get(op or "", "touches")
    block = f", in block {trace['block'][0]}" * (traces.as_run(run).grid.size > 1)
    title = f"{style.shortened(array, 24)}: the lane that first {verb} each element{block}"
    row, column = places(layout, offsets) if columns is None else np.divmod(offsets, columns)
    owners = Owners.at(row, column, trace["thread"][record], title, array)
    if columns is None and len(layout.shape) > 1:
        return owners
    width = columns or BANKS * BANK_BYTES // layout.dtype.itemsize
    names = (f"row of {width}", "element" if layout.dtype.itemsize > 1 else "byte")
    return replace(owners, axis_names=names, note=lambda row, column: f"at offset {row * width + column}")


def holders_of(fragment: Fragment, values: int) -> Owners:
    if values < 1:
        raise ValueError(f"values must be 1 or more, not {values}.")
    lane, value = np.indices((WARP_SIZE, values)).reshape(2, -1)
    row, column = np.broadcast_arrays(*fragment(lane, value), lane)[:2]
    return Owners.at(row, column, lane, "the lane that holds each element")


def offsets_of(layout: TiledLayout) -> NDArray:
    """Each element's offset in a stage's buffer, or for a plain tiled layout its position within its tile."""
    if isinstance(layout, StageLayout):
        return np.asarray(layout.offset(*np.indices((layout.rows, layout.columns))))
    grid = np.empty((layout.rows, layout.columns), int)
    *tile, position = np.indices((*layout.tiles, layout.tile_elements))
    grid[layout.to_source(tile[0], tile[1], position)] = position
    return grid


def size_for(rows: int, columns: int, keys: int = 0) -> tuple[float, float]:
    """The width and height of a figure of cells, in inches."""
    cell = min(0.3, 7.0 / max(columns, 1), max(5 / max(rows, 1), 0.07))
    return max(cell * columns + 2.0, 5.0), max(min(max(cell, 0.17) * rows, 5.0) + 1.1, style.key_height(keys))


def _cells(
    ax: Axes | None, shape: tuple[int, ...], corner: tuple[int, int], names: tuple[str, str], keys: int = 0
) -> Axes:
    """Makes axes for a grid, on which each cell is centred on its own row and column number."""
    width, height = size_for(shape[0], shape[1], keys)
    ax = style.axes(ax, height, width)
    top, left = corner[0] - 0.5, corner[1] - 0.5
    ax.set(xlim=(left, left + shape[1]), ylim=(top + shape[0], top), facecolor=style.PAPER)
    ax.set_ylabel(names[0])
    ax.set_xlabel(names[1])
    style.index_ticks(ax)
    return ax


def _image(ax: Axes, colours: NDArray) -> None:
    ax.imshow(colours, extent=(*ax.get_xlim(), *ax.get_ylim()), aspect="auto", interpolation="nearest")


@style.styled
def draw_owners(owners: Owners, ax: Axes | None = None, *, close_up: bool = False) -> Axes:
    """Draws a map of owners. With `close_up` it shows a corner, at a size where the lane numbers can be read."""
    owned = owners.threads != NOBODY
    if not owned.any():
        return style.say(ax, owners.title)
    patches, (rows, columns) = owners.patches(), owners.close_up_shape if close_up else owned.shape
    inside = (patches.top < owners.corner[0] + rows) & (patches.left < owners.corner[1] + columns)
    ax = _cells(ax, (rows, columns), owners.corner, owners.axis_names, owners.hues)
    if close_up or len(patches.owner) <= _MOST_BOXES:
        top, left, height, width, owner = (field[inside] for field in patches)
        colours = style.thread_colours(patches.owner)[inside]
        style.boxes(ax, left - 0.5, top - 0.5, width, height, colours, owner % WARP_SIZE)
    else:
        image = np.zeros((*owned.shape, 4))
        image[owned] = style.thread_colours(owners.threads[owned])
        _image(ax, image)
    style.lane_key(ax, patches.owner)
    style.caption(ax, *owners.remarks)
    ax.set_title(owners.title)
    return ax


def lanes(
    run: Run,
    array: str,
    *,
    columns: int | None = None,
    close_up: bool = False,
    ax: Axes | None = None,
    **where: Unpack[traces.Filter],
) -> Axes:
    """Draws the lane that first touches each element of a global or shared array. `columns` sets the rows' length."""
    return draw_owners(owners_in(run, array, columns=columns, **where), ax, close_up=close_up)


@style.styled
def tensor_memory(run: Run, *, ax: Axes | None = None, **where: Unpack[traces.Filter]) -> Axes:
    """Draws who first touches each cell of one block's tensor memory: the tensor cores, or a warp."""
    trace = traces.records(run, **where)
    trace = traces.of_first(trace[trace["space"] == "tensor"], "block")
    if not len(trace):
        return style.say(ax, f"The trace has no such {where.get('op') or 'access'} of tensor memory.")
    record, cells = traces.elements(trace, 4)
    column, row = np.divmod(cells, TENSOR_ROWS)
    who = np.where(trace["asynchronous"], 0, trace["warp"] + 1)[record]
    owners, first = np.full((TENSOR_ROWS, round_up(int(column.max()) + 1, UNIT)), NOBODY), traces.firsts(cells)
    owners[row[first], column[first]] = who[first]
    colours = np.vstack([to_rgba(style.INK), style.cycled(np.arange(owners.max())), to_rgba(style.PAPER)])
    ax = _cells(ax, owners.shape, (0, 0), ("row", "column"))
    _image(ax, colours[owners])
    names = {each: f"warp {each - 1}" if each else "tensor cores" for each in np.unique(who[first]).tolist()}
    style.key(ax, {name: colours[each] for each, name in names.items()})
    verb = {"load": "reads", "store": "writes"}.get(where.get("op") or "", "touches")
    ax.set_title(f"tensor memory: who first {verb} each cell")
    style.caption(ax, "A cell has 32 bits. Warp w reaches only the 32 rows from 32 (w % 4) on.")
    return ax


def fragment(fragment: Fragment, values: int, *, ax: Axes | None = None) -> Axes:
    """Draws the lane that holds each element of a fragment such as `wb.lhs_fragment(16, 2)`, with `values` per lane."""
    return draw_owners(holders_of(fragment, values), ax)


@style.styled
def layout(layout: TiledLayout, *, show: str = "offset", ax: Axes | None = None) -> Axes:
    """Draws each element's offset, shaded tile by tile, or with show="bank" its bank in shared memory."""
    if not isinstance(layout, TiledLayout):
        raise TypeError(f"this figure needs a wb.TiledLayout or a wb.StageLayout, not a {type(layout).__name__}.")
    staged = isinstance(layout, StageLayout)
    require_choice("show", show, ("offset", "bank")[: 1 + staged])
    if layout.rows * layout.columns > MAX_CELLS:
        return style.say(ax, f"{layout.rows:,} x {layout.columns:,} elements are too many to draw.")
    numbers, (row, column) = offsets_of(layout), np.indices((layout.rows, layout.columns))
    if show == "bank" and isinstance(layout, StageLayout):
        numbers = numbers * layout.itemsize // BANK_BYTES % BANKS
        colours, title = style.lane_colours(numbers), "the bank of each element"
    else:
        tile, position = np.divmod(numbers, layout.tile_elements)
        tile = tile if staged else row // layout.tile[0] * layout.tiles[1] + column // layout.tile[1]
        colours = style.paled(style.cycled(tile), 0.2 + 0.6 * position / layout.tile_elements)
        title = "the offset of each element" if staged else "the position of each element in its tile"
    ax = _cells(ax, numbers.shape, (0, 0), ("row", "column"))
    if numbers.size <= _MOST_BOXES:
        style.boxes(ax, column.ravel() - 0.5, row.ravel() - 0.5, 1, 1, colours.reshape(-1, 4), numbers.ravel())
    else:
        _image(ax, colours)
    if show == "bank":
        style.lane_key(ax, name="bank")
    else:
        style.caption(ax, "A tile has one hue, which deepens along it.")
    ax.set_title(title)
    return ax
