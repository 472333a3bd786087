"""HTML for notebooks. An untrusted notebook strips the styles, and what remains still reads as pictures and text."""

import base64
import io
from collections.abc import Iterable, Sequence
from html import escape

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from workbench.core.targets import WARP_SIZE
from workbench.viz.ownership import Owners

_PIXELS, _DPI = 96, 128  # pixels per inch on the page, and in the PNG
_MOST_PATCHES = 4096
_HOVER = """
.wb-picture{position:relative;display:inline-block;line-height:0;max-width:100%}
.wb-picture img{max-width:100%;margin:0}
.wb-cells,.wb-cells i{position:absolute;box-sizing:border-box}
.wb-cells i:hover{z-index:2}
.wb-cells i:hover::after{content:attr(data-tip);position:absolute;bottom:calc(100% + 6px);left:0;padding:3px 7px;
white-space:pre;font:12px/1.4 sans-serif;color:#fff;background:#222;border-radius:3px;pointer-events:none}
.wb-right i:hover::after{left:auto;right:0}
"""


def text(words: object) -> str:
    style = "white-space:pre-wrap;word-break:normal;line-height:1.3;margin:4px 0"
    return f'<pre style="{style}">{escape(str(words))}</pre>'


def notice(heading: str, words: object, colour: str) -> str:
    return (
        f'<div class="wb-notice" style="border-left:4px solid {colour};padding:2px 10px;margin:4px 0">'
        f"<b>{escape(heading)}</b>{text(words)}</div>"
    )


def cell(content: object, style: str = "text-align:left", tag: str = "td") -> str:
    return f'<{tag} style="padding:1px 8px;line-height:1.5;{style}">{escape(str(content))}</{tag}>'


def table(rows: Iterable[Iterable[str]]) -> str:
    """A table whose rows are made of `cell`s."""
    body = "".join(f"<tr>{''.join(row)}</tr>" for row in rows)
    return f'<table style="margin:4px 0;border-collapse:collapse;table-layout:auto">{body}</table>'


def facts(pairs: Iterable[tuple[str, object]]) -> str:
    return table([cell(name, "text-align:right", "th"), cell(value)] for name, value in pairs)


def picture(figure: Figure, alt: str, hovering: Sequence[tuple[Axes, Owners]] = ()) -> str:
    """Embeds a figure as a PNG. Over the axes in `hovering`, pointing at an element shows its thread."""
    figure.savefig(png := io.BytesIO(), format="png", dpi=_DPI, metadata={"Software": None})
    source = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    image = f'<img alt="{escape(alt)}" width="{figure.get_figwidth() * _PIXELS:.0f}" src="{source}">'
    if not (layers := "".join(_layer(ax, owners) for ax, owners in hovering if owners.threads.size)):
        return f"<div>{image}</div>"
    threads = np.unique(np.concatenate([owners.threads.ravel() for _, owners in hovering]))
    marked = ",".join(f".wb-picture:has(.t{thread}:hover) .t{thread}" for thread in threads[threads >= 0])
    rules = f"{_HOVER}{marked}{{outline:2px solid #000}}"
    return f'<style>{rules}</style><div class="wb-picture">{image}{layers}</div>'


def _layer(ax: Axes, owners: Owners) -> str:
    box, (x0, x1), (y1, y0) = ax.get_position(), np.add(ax.get_xlim(), 0.5), np.add(ax.get_ylim(), 0.5)
    patches, cells = owners.patches(), []
    visible = np.transpose(patches)[(patches.left < x1) & (patches.top < y1)]
    for top, left, height, width, thread in visible[:_MOST_PATCHES].tolist():
        warp, lane = divmod(thread, WARP_SIZE)
        tip = f"{owners.name}[{_span(top, height)}, {_span(left, width)}]: warp {warp}, lane {lane}"
        tip += f"\n{owners.note(top, left)}" if owners.note else ""
        edges = np.array([left - x0, top - y0, min(width, x1 - left), min(height, y1 - top)])
        place = _place(*edges / ([x1 - x0, y1 - y0] * 2))
        cells.append(f'<i class="t{thread}" style="{place}" data-tip="{escape(tip)}"></i>')
    side = " wb-right" * bool(box.x1 > 0.6)  # tooltips near the right edge open to the left
    place = _place(box.x0, 1 - box.y1, box.width, box.height)
    return f'<div class="wb-cells{side}" style="{place}">{"".join(cells)}</div>'


def _span(start: int, count: int) -> str:
    return f"{start}:{start + count}" if count > 1 else str(start)


def _place(left: float, top: float, width: float, height: float) -> str:
    return f"left:{left:.2%};top:{top:.2%};width:{width:.2%};height:{height:.2%}"
