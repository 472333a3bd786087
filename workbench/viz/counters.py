"""A heat map of a run's counters, beside the source lines that they belong to."""

from typing import NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes

from workbench.core.dtypes import NDArray
from workbench.runtime.runs import Run
from workbench.viz import style, traces


class Heat(NamedTuple):
    places: list[str]
    sources: list[str]
    columns: list[str]
    counts: NDArray  # (lines, columns)

    @property
    def shares(self) -> NDArray:
        """Each count as a fraction of the largest in its column."""
        return np.asarray(self.counts / self.counts.max(axis=0, initial=1))

    @property
    def colours(self) -> NDArray:
        return np.asarray(mpl.colormaps["Oranges"](0.6 * self.shares))

    def hottest(self, most: int) -> "Heat":
        """Keeps the `most` costliest lines, in source order."""
        kept = sorted(np.argsort(-self.shares.max(axis=1, initial=0), kind="stable")[:most])
        return Heat([self.places[i] for i in kept], [self.sources[i] for i in kept], self.columns, self.counts[kept])


def heat_of(run: Run) -> Heat:
    if (run := traces.as_run(run)).seen.counters is None:
        raise ValueError("this figure is drawn from counters. Launch with count=True, on a CPU backend.")
    *lines, total = run.costs()
    counts = np.array([list(line.counts.values()) for line in lines], np.int64).reshape(-1, len(total.counts))
    return Heat([line.place for line in lines], [line.source for line in lines], list(total.counts), counts)


def _count(count: int) -> str:
    return "" if not count else f"{count:,}" if count < 10**7 else f"{count:.2e}"


@style.styled
def heat(run: Run, *, most: int = 24, ax: Axes | None = None) -> Axes:
    """Draws the costliest lines, with each counter shaded by how it compares with the worst line's."""
    every = heat_of(run)
    if not (shown := every.hottest(most)).places:
        return style.say(ax, "No line of this kernel ran.")
    rows, columns = shown.counts.shape
    ax = style.axes(ax, 0.95 + 0.21 * rows)
    row, column = np.indices((rows, columns)).reshape(2, -1)
    style.boxes(ax, column, row - 0.5, 1, 1, shown.colours.reshape(-1, 4))
    for (y, x), count in np.ndenumerate(shown.counts):
        ax.text(x + 0.93, y, _count(count), ha="right", va="center", size=7.5)
    slots = 13.6 - 0.1 * max(map(len, shown.places))  # the figure's width, in columns
    for y, source in enumerate(shown.sources):
        text = style.shortened(source.expandtabs(1), max(int(10 * (slots - columns)) - 2, 8))
        ax.text(columns + 0.15, y, text, va="center", family="monospace", size=7.5, clip_on=True)
    ax.set(xlim=(0, slots), ylim=(rows - 0.5, -0.5))
    ax.set_yticks(range(rows), shown.places)
    ax.set_xticks(np.arange(columns) + 0.5, [name.replace("multiply-", "mul-") for name in shown.columns])
    ax.tick_params(length=0, labelsize=7, labeltop=True, labelbottom=False)
    part = f": the {rows} costliest of {len(every.places)} lines" * (rows < len(every.places))
    ax.set_title(f"{style.shortened(traces.as_run(run).kernel, 50)}{part}")
    style.caption(ax, "A count is darker the nearer it is to the largest in its column.", *traces.scope_of(run))
    return ax
