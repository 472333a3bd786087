"""What all figures share: colours, axes and numerals. Nothing here changes matplotlib's global settings."""

import functools
import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection, PolyCollection
from matplotlib.colors import to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.path import Path
from matplotlib.text import Annotation
from matplotlib.textpath import TextPath
from matplotlib.ticker import FuncFormatter, Locator
from matplotlib.transforms import Affine2D, IdentityTransform, ScaledTranslation

from workbench.core.dtypes import NDArray
from workbench.core.layouts import ceil_div, power_of_two_above
from workbench.core.targets import WARP_SIZE

# Okabe and Ito's palette, which the common kinds of colour blindness tell apart.
BLUE, ORANGE, GREEN, PURPLE = "#0072b2", "#e69f00", "#009e73", "#cc79a7"
SKY, RED, YELLOW, SLATE = "#56b4e9", "#d55e00", "#f0e442", "#555555"
PALETTE = (BLUE, ORANGE, GREEN, PURPLE, SKY, RED, YELLOW, SLATE)
INK, GREY, PAPER = "#222222", "#bbbbbb", "#f2f2f2"
WIDTH = 9.0  # of a notebook's column, in inches
_LETTERS_PER_INCH = 18  # of a caption

_SETTINGS: Any = {
    "font.size": 8.5,
    "axes.titlesize": 9.5,
    "axes.titlelocation": "left",
    "legend.frameon": False,
    "legend.fontsize": 8,
    "text.parse_math": False,  # a $ in a user's source is no formula
}
_P = ParamSpec("_P")
_R = TypeVar("_R")


def styled(draw: Callable[_P, _R]) -> Callable[_P, _R]:
    """Decorates a figure's function, so that it draws with our settings."""

    @functools.wraps(draw)
    def in_style(*args: _P.args, **keywords: _P.kwargs) -> _R:
        # `rc_context` would also undo the settings that a notebook's backend makes when its first figure appears.
        before = {name: mpl.rcParams[name] for name in _SETTINGS}
        mpl.rcParams.update(_SETTINGS)
        try:
            return draw(*args, **keywords)
        finally:
            mpl.rcParams.update(before)

    return in_style


def _figure(width: float, height: float) -> Figure:
    import matplotlib.pyplot as plt

    return plt.figure(figsize=(width, height), layout="constrained")


@styled
def compare(
    things: Mapping[str, _R], *, columns: int | None = None, height: float = 3.0, heights: Sequence[float] | None = None
) -> list[tuple[Axes, _R]]:
    """Makes one figure with a titled panel for each named thing, and returns a list of (axes, thing).

    The panels lie in one row, or in `columns` columns. `height` is the figure's height in inches, and `heights` gives
    each row's instead.
    """
    columns = len(things) if columns is None else columns
    if not things or columns < 1:
        raise ValueError("compare needs one thing or more, and one column or more.")
    figure, pairs = _figure(WIDTH, sum(heights) if heights else height), []
    grid = figure.subfigures(ceil_div(len(things), columns), columns, squeeze=False, height_ratios=heights)
    for panel, (name, thing) in zip(grid.flat, things.items(), strict=False):
        panel.suptitle(str(name), size=10, weight="bold")
        pairs.append((panel.subplots(), thing))
    return pairs


def axes(ax: Axes | None, height: float, width: float = WIDTH) -> Axes:
    if not isinstance(ax, Axes | None):
        raise TypeError(f"ax is a {type(ax).__name__}. Pass one matplotlib Axes, or None for a new figure.")
    ax = ax or _figure(width, height).subplots()
    ax.spines[:].set_visible(False)
    ax.tick_params(length=2, labelsize=8, color=GREY)
    for axis in (ax.xaxis, ax.yaxis):
        axis.label.set_fontsize(8.5)
    return ax


def say(ax: Axes | None, words: str) -> Axes:
    """Shows a message in place of a figure that has nothing to draw."""
    ax = axes(ax, 0.8)
    ax.text(0.5, 0.5, textwrap.fill(words, 48), ha="center", va="center", color=SLATE, transform=ax.transAxes)
    ax.set_axis_off()
    return ax


def key_height(entries: int) -> float:
    """The least height, in inches, of a figure whose legend has that many entries."""
    return 0.8 + 0.18 * entries


def key(ax: Axes, colours: Mapping[str, Any], title: str | None = None) -> None:
    """A legend to the right of the axes."""
    patches = [Patch(color=colour, label=label) for label, colour in colours.items()]
    ax.legend(handles=patches, title=title, loc="upper left", bbox_to_anchor=(1, 1), handlelength=1, alignment="left")


def lane_key(ax: Axes, threads: NDArray | None = None, name: str = "lane") -> None:
    """The scale of `thread_colours`, to the right of the axes: a strip of 32 lanes for each warp's hue."""
    warps = np.unique(0 if threads is None else threads // WARP_SIZE)
    sharing = [warps[warps % len(PALETTE) == hue] for hue in dict.fromkeys(warps % len(PALETTE))]
    strips = np.add.outer([each[0] * WARP_SIZE for each in sharing], np.arange(WARP_SIZE))
    corner = ScaledTranslation(1, 1, ax.transAxes)  # type: ignore[arg-type]
    inches, height = ax.figure.dpi_scale_trans + corner, 0.14 * len(strips)
    scale = axes(ax.inset_axes((0.12, -0.32 - height, 0.5, height), transform=inches), height)
    scale.imshow(thread_colours(strips), aspect="auto", interpolation="nearest")
    labels = [", ".join(map(str, each[:2])) + ", …" * (len(each) > 2) for each in sharing]
    scale.set_yticks(range(len(strips)), [f"warp {label}" * bool(warps.any()) for label in labels])
    scale.set_xticks([0, WARP_SIZE - 1])
    scale.set_xlabel(name, size=7.5, labelpad=1)
    scale.xaxis.set_label_position("top")
    scale.tick_params(length=0, labelsize=7, labelleft=False, labelright=True, labelbottom=False, labeltop=True)


def caption(ax: Axes, *sentences: str) -> None:
    """Writes small text under the axes and their label."""
    under = (ax.transAxes, ax.xaxis.label) if ax.axison else ax.transAxes
    text = _Caption(" ".join(sentences), (0, 0), (0, -4), under, "offset points", va="top", size=7.5, color=SLATE)
    ax.add_artist(text).set(clip_on=False, transform=IdentityTransform())


class _Caption(Annotation):
    """It is wrapped whenever it is placed, since the layout has yet to decide the width of the axes."""

    def update_positions(self, renderer: Any) -> None:
        assert self.axes
        letters = int(_LETTERS_PER_INCH * self.axes.bbox.width / self.axes.figure.dpi)
        self.set_text(textwrap.fill(self.get_text(), max(letters, 40), break_on_hyphens=False))
        super().update_positions(renderer)


class _PowersOfTwo(Locator):
    def __init__(self, most: int) -> None:
        self._most = most

    def __call__(self) -> list[float]:
        assert self.axis
        low, high = sorted(self.axis.get_view_interval())
        step = power_of_two_above((high - low) / self._most)
        return [step * count for count in range(math.ceil(low / step), math.floor(high / step) + 1)]


def index_ticks(ax: Axes, most: int = 8) -> None:
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(_PowersOfTwo(most))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.0f}"))


def cycled(numbers: Any) -> NDArray:
    colours: NDArray = to_rgba_array(PALETTE)[np.asarray(numbers) % len(PALETTE)]
    return colours


def paled(colours: NDArray, strength: Any) -> NDArray:
    paler: NDArray = 1 - (1 - colours) * np.asarray(strength)[..., None]
    return paler


def lane_colours(lanes: Any) -> NDArray:
    return np.asarray(mpl.colormaps["viridis"](0.1 + 0.9 * np.asarray(lanes) / (WARP_SIZE - 1)))


def thread_colours(threads: NDArray) -> NDArray:
    """Gives each warp a hue, which deepens with the lane. A single warp gets a whole colour scale."""
    warps, lanes = np.divmod(threads, WARP_SIZE)
    return paled(cycled(warps), 0.3 + 0.7 * lanes / (WARP_SIZE - 1)) if np.ptp(warps) else lane_colours(lanes)


def amount(size: float) -> str:
    """Formats a number of bytes, such as "1.5 MB"."""
    for power, unit in ((12, "TB"), (9, "GB"), (6, "MB"), (3, "kB")):
        if size >= 10**power:
            return f"{size / 10**power:,.1f} {unit}"
    return f"{size:,.0f} B"


def rounded(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= value < 1e12 else f"{value:.3g}"


def counted(count: float, noun: str) -> str:
    return f"{count:,} {noun}{'s' * int(count != 1)}"


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[: length - 1]}…"


def boxes(ax: Axes, left: Any, top: Any, width: Any, height: Any, colours: Any, labels: Any = None) -> None:
    """Draws rectangles, whose outlines and labels appear whenever the zoom leaves room for them."""
    left, top, width, height = np.broadcast_arrays(*map(np.atleast_1d, (left, top, width, height)))
    ax.add_collection(_Boxes(np.stack([left, top], 1), np.stack([width, height], 1), to_rgba_array(colours), labels))


@functools.lru_cache(4096)
def _outline(text: str) -> Path:
    """The glyphs of a text as one centred path, for a font of size 1."""
    path = TextPath((0, 0), text, size=1)
    x = np.asarray(path.vertices)[:, 0]
    return path.transformed(Affine2D().translate(-(x.min() + x.max()) / 2, -0.36))


class _Boxes(PolyCollection):
    """Draws its labels as one collection of outlines: a thousand Text objects would take a second."""

    _LARGEST, _SMALLEST, _DIGIT = 8.5, 4.8, 0.68  # points, and a digit's width in a font of size 1

    def __init__(self, corners: NDArray, extents: NDArray, colours: NDArray, labels: Any) -> None:
        square = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
        polygons: Any = corners[:, None] + square * extents[:, None]
        super().__init__(polygons, facecolors=colours, edgecolors="white")
        self._centres, self._extents = corners + extents / 2, extents
        self.labels = None if labels is None else np.atleast_1d(labels).astype(str)
        self._dark = np.broadcast_to(colours[:, :3] @ [0.3, 0.59, 0.11] < 0.5, len(corners))

    def draw(self, renderer: Any) -> None:
        assert self.axes
        data, dpi = self.axes.transData, self.axes.figure.dpi
        room = self._extents * abs(data.transform((1, 1)) - data.transform((0, 0))) * 72 / dpi
        roomy = room.min(axis=1) >= 3.5
        self.set_linewidth(np.where(roomy, 0.5, 0).tolist())
        self.set_antialiased(roomy.tolist())
        super().draw(renderer)
        if self.labels is None:
            return
        digits = np.char.str_len(self.labels).max(initial=1)
        sizes = np.minimum(room / [self._DIGIT * digits + 0.1, 1], self._LARGEST).min(axis=1)
        if (fits := sizes >= self._SMALLEST).any():
            numerals = PathCollection(
                [_outline(label) for label in self.labels[fits]],
                sizes[fits] ** 2,
                offsets=self._centres[fits],
                offset_transform=data,
                transform=IdentityTransform(),
                facecolors=np.where(self._dark[fits], "white", INK),
                linewidths=0,
                figure=self.axes.figure,
                clip_box=self.axes.bbox,
            )
            numerals.draw(renderer)
