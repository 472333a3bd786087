"""The HTML that the package's objects show when they are the last line of a notebook's cell."""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.figure import Figure

from workbench.core.checks import name_of
from workbench.core.errors import KernelFault
from workbench.core.layouts import ceil_div
from workbench.core.stages import TiledLayout
from workbench.core.targets import WARP_SIZE
from workbench.ops.api import Plan
from workbench.ops.matmul.blueprint import Blueprint
from workbench.runtime.debugger import Debugger
from workbench.runtime.runs import Run
from workbench.viz import markup, style
from workbench.viz.blocks import levels_of, tiling
from workbench.viz.counters import heat_of
from workbench.viz.first_block import trace_cube
from workbench.viz.ownership import NOBODY, Owners, draw_owners, layout, owners_in, size_for

_CODE = "text-align:left;font-family:monospace;white-space:pre-wrap"


def _picture(draw: Callable[[Axes], object], alt: str, size: tuple[float, float]) -> str:
    draw((figure := Figure(size, layout="constrained")).subplots())
    return markup.picture(figure, alt)


@functools.singledispatch
def html_of(thing: object) -> str:
    return markup.text(repr(thing))


@html_of.register
def _(tiled: TiledLayout) -> str:
    size = size_for(tiled.rows, tiled.columns)
    return markup.text(repr(tiled)) + _picture(lambda ax: layout(tiled, ax=ax), "the layout's offsets", size)


@html_of.register
def _(blueprint: Blueprint) -> str:
    """Lists the fields that the schedule reads, in three columns. Those that differ from the default are bold."""
    changed = blueprint.changes
    pairs = [
        markup.cell(name, "text-align:right;color:#888")
        + markup.cell(name_of(value), "text-align:left" + ";font-weight:bold" * (name in changed))
        for name, value in blueprint.relevant.items()
    ]
    height = ceil_div(len(pairs), 3)
    return "<b>Blueprint</b>" + markup.table(pairs[row::height] for row in range(height))


@html_of.register
def _(plan: Plan) -> str:
    drawn = isinstance(plan.blueprint, Blueprint) and levels_of(plan)
    picture = _picture(lambda ax: tiling(plan, ax=ax), "the plan's tiling", (style.WIDTH, 3)) if drawn else ""
    return markup.text(repr(plan)) + picture


@html_of.register
def _(run: Run) -> str:
    parts = [markup.text("\n".join(run.heading()))]
    if run.seen.counters is not None:
        headings, *rows = run.table()
        colours = heat_of(run).colours
        cells = [[markup.cell(heading, "text-align:right", "th") for heading in headings]]
        for (place, instructions, lanes, *counts, source), shades in zip(rows, [*colours, None], strict=True):
            styles = ["font-weight:bold"] * (1 + len(counts))
            if shades is not None:
                styles = [f"color:{style.INK};background-color:{to_hex(shade)}" for shade in shades]
            numbers = zip((place, instructions, lanes, *counts), ("", styles[0], "", *styles[1:]), strict=True)
            row = [markup.cell(number, f"text-align:right;{own}") for number, own in numbers]
            cells.append([*row, markup.cell(source, _CODE)])
        parts.append(markup.table(cells))
    if run.seen.trace is not None:
        parts.append(markup.text(f"a trace of {len(run.trace):,} records"))
    return "".join([*parts, *(markup.notice("allowed", fault, style.ORANGE) for fault in run.allowed)])


@html_of.register
def _(fault: KernelFault) -> str:
    where, _, what = str(fault).partition(": ")
    return markup.notice(where, what, style.RED)


@html_of.register
def _(debugger: Debugger) -> str:
    try:
        active = debugger.active.ravel()
    except RuntimeError:  # it is not stopped
        return markup.text(repr(debugger))
    threads = np.arange(len(active))
    grid = np.full((ceil_div(len(active), WARP_SIZE), WARP_SIZE), NOBODY)
    grid.flat[threads[active]] = threads[active]
    owners = Owners(grid, "the lanes that have stopped here", axis_names=("warp", "lane"))
    return markup.text(repr(debugger)) + _picture(lambda ax: draw_owners(owners, ax), owners.title, owners.size)


@dataclass(frozen=True, repr=False)
class Hover:
    maps: tuple[Owners, ...]

    def _repr_html_(self) -> str:
        height = max(owners.size[1] for owners in self.maps)
        figure = Figure((style.WIDTH, min(height, 4.2)), layout="constrained")
        panels = figure.subplots(1, len(self.maps), squeeze=False)[0]
        drawn = [(draw_owners(owners, ax), owners) for owners, ax in zip(self.maps, panels, strict=True)]
        return markup.picture(figure, repr(self), drawn)

    def __repr__(self) -> str:
        return "; ".join(owners.title for owners in self.maps)


def hover(source: Run | Plan, *names: str, **filters: Any) -> Hover:
    """Shows maps side by side in a notebook. Pointing at an element names its thread, and outlines that thread's
    others.

    For a run, name its arrays, and narrow the trace as for `lanes`. For a matmul's plan, name "lhs" or "rhs", and
    optionally a `step`.
    """
    if isinstance(source, Plan):
        maps = (trace_cube(source).owners(side, **filters) for side in names or ["lhs"])
        return Hover(tuple(itertools.chain(*maps)))
    if not names:
        raise TypeError('name the arrays to show, as in hover(run, "x", "tile").')
    return Hover(tuple(owners_in(source, name, **filters) for name in names))
