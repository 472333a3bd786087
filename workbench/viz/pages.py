"""Text and pictures as a notebook's outputs.

HTML, a PNG and the script for hovering are three outputs, because an export that sanitizes HTML keeps a picture only if
it stands alone. Such an export, and a notebook that is not trusted, lose the hovering and nothing else.
"""

import base64
import io
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from IPython.display import display
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.image import imsave

from workbench.core.targets import WARP_SIZE
from workbench.viz import markup, style
from workbench.viz.ownership import Owners, draw_owners

_PIXELS, _DPI = 96, 128  # pixels per inch on the page, and in the PNG
_SCRIPT = Path(__file__).with_suffix(".js").read_text("utf-8")


@dataclass(frozen=True)
class Map:
    """A panel in which the pointer names each element's thread."""

    owners: Owners
    close_up: bool = False

    def __call__(self, *, ax: Axes) -> Axes:
        return draw_owners(self.owners, ax, close_up=self.close_up)

    def for_script(self, figure: Figure, ax: Axes) -> dict[str, Any]:
        """Where the drawn axes lie in the picture, which elements they show, and the rectangle of each tip."""
        (x0, x1), (y1, y0) = np.add(ax.get_xlim(), 0.5), np.add(ax.get_ylim(), 0.5)
        box, patches = ax.bbox.transformed(figure.transFigure.inverted()), self.owners.patches()
        visible = np.transpose(patches)[(patches.left < x1) & (patches.top < y1)].tolist()
        return {
            "box": [box.x0, 1 - box.y1, box.width, box.height],
            "window": [x0, y0, x1 - x0, y1 - y0],
            "patches": [[*patch, self._tip(*patch)] for patch in visible],
        }

    def _tip(self, top: int, left: int, height: int, width: int, thread: int) -> str:
        (warp, lane), note = divmod(thread, WARP_SIZE), self.owners.note
        tip = f"{self.owners.name}[{_span(top, height)}, {_span(left, width)}]: warp {warp}, lane {lane}"
        return f"{tip}\n{note(top, left)}" if note else tip


def _span(start: int, count: int) -> str:
    return f"{start}:{start + count}" if count > 1 else str(start)


class Row:
    """Panels side by side, `height` inches high. A panel is a figure's function, which is called with `ax=`."""

    def __init__(self, height: float, *panels: Callable[..., object]) -> None:
        self.height, self.panels = height, panels


@dataclass(frozen=True, repr=False)
class Picture:
    alt: str
    figure: Figure
    png: bytes
    maps: Sequence[dict[str, Any]] = ()

    @staticmethod
    def of(alt: str, *rows: Row, width: float = style.WIDTH) -> "Picture":
        heights, drawn = [row.height for row in rows], []
        figure = Figure((width, sum(heights)), _DPI, layout="constrained")
        for row, strip in zip(
            rows, figure.subfigures(len(rows), squeeze=False, height_ratios=heights).flat, strict=True
        ):
            for panel, part in zip(row.panels, strip.subfigures(1, len(row.panels), squeeze=False).flat, strict=True):
                panel(ax=(ax := part.subplots()))
                drawn.append((panel, ax))
        figure.savefig(png := io.BytesIO(), format="png", dpi=_DPI, metadata={"Software": None})
        maps = [panel.for_script(figure, ax) for panel, ax in drawn if isinstance(panel, Map) and ax.axison]
        return Picture(alt, figure, png.getvalue(), maps)

    def blanked(self) -> "Picture":
        """An empty picture of the same size, so that the page does not jump while the next one is drawn."""
        width, height = (16 * self.figure.get_size_inches()).astype(int)
        imsave(png := io.BytesIO(), np.full((height, width, 4), (0.5, 0.5, 0.5, 0.08)), format="png")
        return replace(self, alt="", png=png.getvalue(), maps=())


class Output(NamedTuple):
    data: dict[str, str]
    metadata: dict[str, Any]


@dataclass(frozen=True, repr=False)
class Page:
    text: str  # for a terminal
    html: str
    picture: Picture | None = None

    @staticmethod
    def notice(heading: str, words: object, colour: str, picture: Picture | None = None) -> "Page":
        return Page(f"{heading}: {words}", markup.notice(heading, words, colour), picture)

    def outputs(self) -> list[Output]:
        """The HTML, the picture and the script. An output with nothing to show is empty text."""
        picture, image = self.picture, Output({"text/plain": ""}, {})
        if picture:
            width, height = (_PIXELS * picture.figure.get_size_inches()).round().astype(int).tolist()
            data = {"image/png": base64.b64encode(picture.png).decode(), "text/plain": picture.alt}
            image = Output(data, {"image/png": {"width": width, "height": height, "alt": picture.alt}})
        maps = json.dumps(picture.maps if picture else [], separators=(",", ":")).replace("<", r"\u003c")
        return [
            Output({"text/html": self.html, "text/plain": self.text}, {}),
            image,
            Output({"application/javascript": f"({_SCRIPT})(element, {maps});", "text/plain": ""}, {}),
        ]

    def show(self) -> None:
        wanted = self.html, self.picture, self.picture and self.picture.maps
        for (data, metadata), is_wanted in zip(self.outputs(), wanted, strict=True):
            if is_wanted:
                display(data, metadata=metadata, raw=True)

    _ipython_display_ = show

    def __repr__(self) -> str:
        return self.text
