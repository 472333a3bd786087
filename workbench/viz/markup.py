"""HTML for notebooks.

JupyterLab's default export strips all styles, and turns any tag but a few into text. So these use div, pre, b, table,
tr and td alone, and pictures are outputs of their own.
"""

from collections.abc import Iterable
from html import escape

CODE = "text-align:left;font-family:monospace;white-space:pre-wrap"  # the style of a cell of source code


def text(words: object) -> str:
    style = "white-space:pre-wrap;word-break:normal;line-height:1.3;margin:4px 0"
    return f'<pre style="{style}">{escape(str(words))}</pre>'


def notice(heading: str, words: object, colour: str) -> str:
    return (
        f'<div class="wb-notice" style="border-left:4px solid {colour};padding:2px 10px;margin:4px 0">'
        f"<b>{escape(heading)}</b>{text(words)}</div>"
    )


def cell(content: object, style: str = "text-align:left", *, bold: bool = False) -> str:
    words = escape(str(content))
    return f'<td style="padding:1px 8px;line-height:1.5;{style}">{f"<b>{words}</b>" if bold else words}</td>'


def table(rows: Iterable[Iterable[str]]) -> str:
    """A table whose rows are made of `cell`s."""
    body = "".join(f"<tr>{''.join(row)}</tr>" for row in rows)
    return f'<table style="margin:4px 0;border-collapse:collapse;table-layout:auto">{body}</table>'


def facts(pairs: Iterable[tuple[str, object]]) -> str:
    return table([cell(name, "text-align:right;white-space:nowrap", bold=True), cell(value)] for name, value in pairs)
