"""A figure of where two results differ, and by how many ULPs."""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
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


def _pooled(grid: NDArray) -> NDArray:
    """Shrinks a grid by taking each neighbourhood's maximum, so that one wrong element among millions still shows."""
    for axis, extent in enumerate(grid.shape):
        grid = np.maximum.reduceat(grid, np.arange(0, extent, ceil_div(extent, _MOST_CELLS)), axis)
    return grid


@style.styled
def ulps(actual: Any, expected: Any, *, ax: Axes | None = None) -> Axes:
    """Draws a map of `ulp_distance`. The leading axes are stacked into rows."""
    distance = np.atleast_2d(ulp_distance(actual, expected))
    if not distance.size:
        return style.say(ax, "The results are empty.")
    distance = distance.reshape(-1, distance.shape[-1])
    rows, columns = distance.shape
    names, colours = zip(*_CLASSES.values(), strict=True)
    classes = np.searchsorted(list(_CLASSES), _pooled(distance))
    ax = style.axes(ax, min(max(1.0 + 5 * rows / columns, style.key_height(len(np.unique(classes)))), 4.0), 6.5)
    extent = (-0.5, columns - 0.5, rows - 0.5, -0.5)
    ax.imshow(to_rgba_array(colours)[classes], extent=extent, aspect="auto", interpolation="nearest")
    style.index_ticks(ax)
    style.key(ax, {names[number]: colours[number] for number in np.unique(classes)}, "ULPs")
    worst = f", by up to {style.rounded(distance.max())} {short_name(as_array(actual, 'actual').layout.dtype)} ULPs"
    ax.set_title(f"{np.count_nonzero(distance):,} of {distance.size:,} differ{worst * bool(distance.any())}")
    return ax
