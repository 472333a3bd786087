"""A figure of where two results differ, and by how many ULPs."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import to_rgba_array

from workbench.core.dtypes import NDArray, short_name
from workbench.core.layouts import ceil_div
from workbench.runtime.arrays import as_array
from workbench.testing.distances import ulp_distance
from workbench.viz import style

# Each band of distances by its upper end, with its label and its colour.
_CLASSES = {
    0: ("equal", style.PAPER),
    0.5: ("up to ½", "#c6dbef"),
    1: ("up to 1", style.SKY),
    4: ("up to 4", style.YELLOW),
    16: ("up to 16", style.ORANGE),
    64: ("up to 64", style.RED),
    float(np.finfo(float).max): ("over 64", "#67210a"),
    math.inf: ("NaN or ∞", "black"),
}
_MOST_CELLS = 192  # along an axis

Scale = str | tuple[str, Any]


def _pooled(grid: NDArray) -> NDArray:
    """Shrinks a grid by taking each neighbourhood's maximum, so that one wrong element among millions still shows."""
    for axis, extent in enumerate(grid.shape):
        grid = np.maximum.reduceat(grid, np.arange(0, extent, ceil_div(extent, _MOST_CELLS)), axis)
    return grid


def _label(axis: Axis, scale: Scale, count: int) -> None:
    if not isinstance(scale, str):
        scale, values = scale[0], np.ravel(scale[1])
        if len(values) != count:
            raise ValueError(f"{scale} has {len(values):,} values, but that axis of the results has {count:,}.")
        ticks = np.unique(np.linspace(0, count - 1, 5).round().astype(int))
        axis.set_ticks(ticks, [style.rounded(float(values[tick])) for tick in ticks])
    axis.set_label_text(scale)


@style.styled
def ulps(actual: Any, expected: Any, *, rows: Scale = "row", columns: Scale = "column", ax: Axes | None = None) -> Axes:
    """Draws a map of `ulp_distance`. The leading axes are stacked into rows.

    `rows` and `columns` name the axes. A pair such as ("base", x) also gives the value at each row or column.
    """
    distance = np.atleast_2d(ulp_distance(actual, expected))
    if not distance.size:
        return style.say(ax, "The results are empty.")
    distance = distance.reshape(-1, distance.shape[-1])
    height, width = distance.shape
    names, colours = zip(*_CLASSES.values(), strict=True)
    classes = np.searchsorted(list(_CLASSES), _pooled(distance))
    ax = style.axes(ax, min(max(1.4 + 5 * height / width, style.key_height(len(np.unique(classes)))), 4.0), 6.5)
    extent = (-0.5, width - 0.5, height - 0.5, -0.5)
    ax.imshow(to_rgba_array(colours)[classes], extent=extent, aspect="auto", interpolation="nearest")
    style.index_ticks(ax)
    _label(ax.yaxis, rows, height)
    _label(ax.xaxis, columns, width)
    pooling = ["A cell shows the worst of its elements."] * (classes.size < distance.size)
    style.caption(ax, "A ULP is the spacing of the result's type at that value.", *pooling)
    style.key(ax, {names[number]: colours[number] for number in np.unique(classes)}, "ULPs")
    worst = f", by up to {style.rounded(distance.max())} {short_name(as_array(actual, 'actual').layout.dtype)} ULPs"
    ax.set_title(f"{np.count_nonzero(distance):,} of {distance.size:,} differ{worst * bool(distance.any())}")
    return ax
