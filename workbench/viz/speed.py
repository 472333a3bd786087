"""Figures of timings: under a roofline, beside other libraries, and over a sweep of blueprints."""

import dataclasses
import itertools
import math
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter
from matplotlib.transforms import Bbox

from workbench.bench.matmul_cases import TimedMatmul
from workbench.bench.results import Measurement
from workbench.core.checks import name_of
from workbench.ops.tuner import Tuning
from workbench.runtime.estimates import Estimate
from workbench.viz import style
from workbench.viz.measurements import Results

_MOST_LABELS = 24
# How to read the name of a case, by the first word of its family.
_CASES = {
    "matmul": "Sizes are m x n x k. In NT, a and b have a letter each: N is row-major, and T is stored transposed.",
    "gemv": "Cases are outputs x k. NK weights are contiguous in k, and KN in the outputs. The floor includes the "
    "chain of fma that the promised order needs, and peers need not keep that order.",
    "powi": "After ^ comes the exponent, or how a tensor of exponents is shaped.",
}
_PLAIN = FuncFormatter(lambda value, _: f"{value:,g}")


class Point(NamedTuple):
    label: str
    operations: float
    bytes: float  # the least that must be moved
    microseconds: float

    @property
    def intensity(self) -> float:
        return self.operations / self.bytes

    @property
    def teraflops(self) -> float:
        return self.operations / self.microseconds / 1e6


class Roofline(NamedTuple):
    bandwidth: float  # TB/s
    peaks: dict[str, float]  # TFLOP/s, by type
    points: list[tuple[Point, Point]]  # for each case, our point and the best peer's


def _matmuls(rows: Iterable[Measurement]) -> Iterator[tuple[str, Point, Point]]:
    """Yields each timed matmul's type, our point, and the best peer's."""
    for row in rows:
        if (case := TimedMatmul.parse(row.case)) and row.peers:
            m, n, k, batches = case.m, case.n, case.k, case.batches
            shape = f"{batches:,} of " * (batches > 1) + (f"{m}³" if m == n == k else f"{m}x{n}x{k}")
            label = shape + f" {case.layouts}" * (case.layouts != "NN") if case.algorithm == "auto" else case.algorithm
            ours = Point(label, case.operations, case.least_bytes, row.product)
            peer, time = min(row.peers.items(), key=lambda item: item[1])
            yield case.dtype, ours, ours._replace(label=peer, microseconds=time)


def roofline_of(results: Results) -> Roofline:
    """The roofs are the best rates that anything reached, over the whole run and not just the rows shown."""
    shown = list(_matmuls(_rows(results)))
    every = [(dtype, point) for dtype, *pair in _matmuls(results.whole or results.rows) for point in pair]
    bandwidth = max((point.teraflops / point.intensity for _, point in every), default=0)
    peaks = {dtype: max(point.teraflops for own, point in every if own == dtype) for dtype, *_ in shown}
    if len(peaks) > 1:  # A point must say which roof is its own.
        shown = [(dtype, ours._replace(label=f"{ours.label} {dtype}"), theirs) for dtype, ours, theirs in shown]
    return Roofline(bandwidth, peaks, [(ours, theirs) for _, ours, theirs in shown])


@style.styled
def roofline(
    results: Results | Estimate | Mapping[str, Estimate], points: Iterable[Point] = (), *, ax: Axes | None = None
) -> Axes:
    """Draws the matmuls of `results`, their peers and any `points` of your own, under the roofs of that run.

    An estimate, or a mapping from names to estimates, is drawn under the roofs of its card instead.
    """
    own = list(points)
    if any(min(point[1:]) <= 0 for point in own):
        raise ValueError("a point's operations, bytes and microseconds must be positive.")
    if isinstance(results, Estimate | Mapping):
        return _of_estimates({results.kernel: results} if isinstance(results, Estimate) else results, own, ax)
    bandwidth, peaks, pairs = roofline_of(results)
    if not pairs:
        return style.say(ax, "These results hold no matmul that was timed on a GPU.")
    ours, theirs = zip(*pairs, strict=True)
    peer_names = ", ".join(dict.fromkeys(point.label for point in theirs))
    series = [_Series(ours, "workbench", style.BLUE, "o"), _Series(theirs, peer_names, style.ORANGE, "x", False)]
    ax = _under_roofs(bandwidth, {f"best {dtype}": peak for dtype, peak in peaks.items()}, series, own, ax)
    style.caption(
        ax,
        "The roofs are the best rates that any kernel reached in this whole benchmark. The card's limits lie higher.",
        "Bytes count each array once.",
        _CASES["matmul"],
    )
    ax.set_title(f"roofline: {results.label}")
    return ax


def _of_estimates(estimates: Mapping[str, Estimate], own: Sequence[Point], ax: Axes | None) -> Axes:
    if not all(isinstance(estimate, Estimate) for estimate in estimates.values()):
        raise TypeError("a mapping for a roofline must have estimates as its values, as kernel.estimate gives them.")
    if len(targets := {estimate.target for estimate in estimates.values()}) > 1:
        raise ValueError(f"a roofline is for one card, but these estimates are for {' and '.join(sorted(targets))}.")
    placed = {str(name): x for name, x in estimates.items() if x.roofline.operations and x.roofline.bytes}
    if not placed:
        return style.say(ax, "A roofline places kernels that move bytes and do floating-point arithmetic.")
    points = [Point(name, x.roofline.operations, x.roofline.bytes, x.microseconds) for name, x in placed.items()]
    peaks = {f"peak for {x.roofline.pipe}": x.roofline.peak for x in placed.values()}
    bandwidth = next(iter(placed.values())).roofline.bandwidth
    ax = _under_roofs(bandwidth, peaks, [_Series(points, "estimated", style.BLUE, "o")], own, ax)
    left_out = ", ".join(str(name) for name in estimates if str(name) not in placed)
    style.caption(
        ax,
        "The roofs are the card's limits. Bytes count each array once.",
        *[f"Left out, since they have no arithmetic or no bytes: {left_out}."] * bool(left_out),
    )
    ax.set_title(f"roofline: estimated for {targets.pop()}")
    return ax


class _Series(NamedTuple):
    points: Sequence[Point]
    name: str
    colour: str
    marker: str
    is_labelled: bool = True


def _under_roofs(
    bandwidth: float, peaks: Mapping[str, float], series: Sequence[_Series], own: Sequence[Point], ax: Axes | None
) -> Axes:
    series = [*series, *[_Series(own, "yours", style.GREEN, "D")] * bool(own)]
    ax, every = style.axes(ax, 4.9), [point for each in series for point in each.points]
    left, right = min(point.intensity for point in every) / 2, max(point.intensity for point in every) * 6
    left, right = min(left, min(peaks.values()) / bandwidth / 2), max(right, max(peaks.values()) / bandwidth * 2)
    low, high = min(point.teraflops for point in every) / 2, max(*peaks.values(), *(p.teraflops for p in every)) * 2
    for name, peak in peaks.items():
        ax.plot([left, peak / bandwidth, right], [left * bandwidth, peak, peak], color=style.SLATE, linewidth=1)
        ax.annotate(f"{name}: {peak:,.0f}", (right, peak), (0, 3), textcoords="offset points", ha="right")
    for some, name, colour, marker, _ in series:
        x, y = [point.intensity for point in some], [point.teraflops for point in some]
        ax.scatter(x, y, 26, colour, marker=marker, label=name, zorder=3)
    ax.set(xscale="log", yscale="log", xlim=(left, right), ylim=(low, high))
    roofs = [(x, min(x * bandwidth, peak)) for x in np.geomspace(left, right, 64) for peak in peaks.values()]
    labelled = [point for each in series if each.is_labelled for point in each.points]
    _label_points(ax, labelled, [*roofs, *((point.intensity, point.teraflops) for point in every)])
    for axis in (ax.xaxis, ax.yaxis):
        least, most = axis.get_view_interval()
        axis.set_major_locator(LogLocator(subs=(1,) if most > 200 * least else (1, 2, 5)))
        axis.set_major_formatter(_PLAIN)
        axis.set_minor_formatter(NullFormatter())
    ax.grid(color=style.PAPER)
    ax.set(xlabel=f"operations per byte (the slope is {bandwidth:.1f} TB/s)", ylabel="TFLOP/s")
    ax.legend(loc="lower right")
    return ax


def _label_points(ax: Axes, points: Sequence[Point], obstacles: Iterable[tuple[float, float]]) -> None:
    """Puts each label in the nearest place that is clear of the obstacles and of earlier labels."""
    to_axes, back = ax.transData + ax.transAxes.inverted(), ax.transAxes + ax.transData.inverted()
    taken = [Bbox.from_bounds(x - 0.006, y - 0.01, 0.012, 0.02) for x, y in to_axes.transform(list(obstacles))]
    leader = {"arrowstyle": "-", "color": style.GREY, "linewidth": 0.7, "shrinkA": 0}
    for point in sorted(points, key=lambda point: -point.teraflops) if len(points) <= _MOST_LABELS else ():
        (x, y), width = to_axes.transform(at := (point.intensity, point.teraflops)), 0.0085 * len(point.label)
        places = [(x + dx, y - 0.02 * down) for down in range(16) for dx in (0.02, -0.02 - width)]
        boxes = [Bbox.from_bounds(left, middle - 0.018, width, 0.036) for left, middle in places]
        taken.append(box := min(boxes, key=lambda box: box.count_overlaps(taken) + 9 * (box.x0 < 0 or box.x1 > 1)))
        side, edge = (0, box.x0) if box.x0 > x else (1, box.x1)
        where, arrow = back.transform((edge, box.y0 + 0.018)), leader | {"relpos": (side, 0.5)}
        ax.annotate(point.label, at, tuple(where), ha=("left", "right")[side], va="center", size=8, arrowprops=arrow)


def _rows(results: Results) -> Sequence[Measurement]:
    if not isinstance(results, Results):
        raise TypeError("this figure needs timings. Pass viz.results(suite), or viz.Results.read(path).")
    return tuple(row for row in results.rows if row.peers)


def speeds_of(results: Results) -> dict[str, list[float]]:
    """For each contender and case: its speed as a multiple of the best peer's, or NaN if it did not run."""
    rows = _rows(results)
    times = [{"workbench": row.product, **row.peers} for row in rows]
    return {
        name: [min(row.peers.values()) / own.get(name, math.nan) for row, own in zip(rows, times, strict=True)]
        for name in dict.fromkeys(itertools.chain(*times))
    }


@style.styled
def peers(results: Results, *, ax: Axes | None = None) -> Axes:
    """Draws a bar for each contender's speed in each case, labelled with its time. Ours lies in front of its floor."""
    if not (speeds := speeds_of(results)):
        return style.say(ax, "These results hold no timings.")
    rows, thickness = _rows(results), 0.8 / len(speeds)
    ax = style.axes(ax, 1.6 + 0.16 * len(rows) * len(speeds))
    for number, (name, speed) in enumerate(speeds.items()):
        middles = np.arange(len(rows)) - 0.4 + thickness * (number + 0.5)
        bars = ax.barh(middles, np.nan_to_num(speed), thickness, color=style.cycled(number), label=name)
        times = [row.peers.get(name) if number else row.product for row in rows]
        ax.bar_label(bars, [f"{time:,.1f} µs" if time else "" for time in times], padding=3, size=7)
    floors = {y: row.floor for y, row in enumerate(rows) if row.floor and row.floor <= row.product}
    if floors:
        limits = [min(rows[y].peers.values()) / floor for y, floor in floors.items()]
        middles = np.array(list(floors)) - 0.4 + thickness / 2
        ax.barh(middles, limits, thickness, color="#e0e0e0", label="workbench's floor", zorder=0)
    ax.set_yticks(range(len(rows)), [style.shortened(row.case, 48) for row in rows])
    ax.set(ylim=(len(rows) - 0.5, -0.5), xlim=(0, 1.15 * ax.get_xlim()[1]))
    ax.set_xlabel("speed, where the best peer's is 1 (longer is faster)")
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
    ax.set_title(results.label)
    floor = "The floor estimates our least time, from the measured bandwidth and cuBLAS's rate of arithmetic"
    style.caption(
        ax,
        *[f"{floor}{', and is left out where we beat it' * (len(floors) < len(rows))}."] * any(x.floor for x in rows),
        *(words for suite, words in _CASES.items() if any(row.family.startswith(suite) for row in rows)),
    )
    return ax


def ranking_of(rows: Iterable[tuple[Any, float]], most: int | None = None) -> list[tuple[str, float]]:
    """Ranks the rows by cost and keeps the best `most`.

    Blueprints are labelled with the fields in which they differ.
    """
    finite = ((what, float(value)) for what, value in rows if math.isfinite(value))
    ranked = sorted(finite, key=lambda row: row[1])[:most]
    fields = [vars(what) for what, _ in ranked if dataclasses.is_dataclass(what)]
    varied = [name for name in dict.fromkeys(itertools.chain(*fields)) if len({f"{x.get(name)}" for x in fields}) > 1]

    def named(what: Any) -> str:
        read = getattr(what, "relevant", vars(what)) if dataclasses.is_dataclass(what) else {}
        return ", ".join(f"{name}={name_of(read[name])}".replace(" ", "") for name in varied if name in read) or str(
            what
        )

    return [(named(what), value) for what, value in ranked]


@style.styled
def sweep(
    rows: Iterable[tuple[Any, float | Estimate] | Estimate],
    *,
    unit: str = "µs",
    most: int = 20,
    names: Mapping[str, Any] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draws a bar for each row, the cheapest first. A row is a blueprint or a name, and its time or other cost.

    A cost may be an estimate, and `rows` what `wb.tune` or `kernel.rank` gives.
    `names` maps labels to the blueprints that are to have them.
    """
    if isinstance(rows, Tuning):
        unit = f"{unit}, timed on this GPU" if rows.measured else f"{unit}, estimated by the cost model and not timed"
    label_of = {what: name for name, what in (names or {}).items()}
    pairs = [(str(row.config or row.kernel), row) if isinstance(row, Estimate) else row for row in rows]
    if targets := {value.target for _, value in pairs if isinstance(value, Estimate)}:
        unit = f"{unit}, estimated for {' and '.join(sorted(targets))} and not timed"
    costs = [(what, value.microseconds if isinstance(value, Estimate) else value) for what, value in pairs]
    costs = [(label_of.get(what, what) if names else what, value) for what, value in costs]
    if not (shown := ranking_of(costs, most)):
        return style.say(ax, "The sweep has no finite result.")
    labels, values = [textwrap.wrap(name, 80, max_lines=5) for name, _ in shown], [value for _, value in shown]
    ax = style.axes(ax, 0.9 + (0.1 + 0.14 * max(map(len, labels))) * len(shown))
    bars = ax.barh(range(len(shown)), values, 0.75, color=[style.SKY if x > values[0] else style.BLUE for x in values])
    ax.bar_label(bars, list(map(style.rounded, values)), padding=3, size=8)
    ax.set_yticks(range(len(shown)), ["\n".join(lines) for lines in labels], size=8)
    ax.set_ylim(len(shown) - 0.5, -0.5)
    ax.margins(x=0.1)
    ax.set_xlabel(f"{unit} (shorter is better)")
    ax.set_title(f"the best {len(shown)} of {len(costs):,}" if len(shown) < len(costs) else "the best first")
    return ax
