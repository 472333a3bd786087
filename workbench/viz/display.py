"""What the package's objects show when they are the last line of a notebook's cell."""

import functools
import itertools
from typing import Any

import numpy as np
from matplotlib.colors import to_hex

from workbench.core.checks import name_of
from workbench.core.errors import KernelFault
from workbench.core.layouts import ceil_div
from workbench.core.stages import TiledLayout
from workbench.core.targets import WARP_SIZE
from workbench.ops.api import Plan
from workbench.ops.matmul.blueprint import Blueprint
from workbench.runtime.debugger import Debugger
from workbench.runtime.estimates import Estimate
from workbench.runtime.runs import Run
from workbench.viz import markup, style
from workbench.viz.counters import heat_of
from workbench.viz.estimates import table_of
from workbench.viz.first_block import trace_cube
from workbench.viz.levels import levels_of, tiling
from workbench.viz.ownership import NOBODY, Owners, draw_owners, layout, owners_in, size_for
from workbench.viz.pages import Map, Page, Picture, Row


@functools.singledispatch
def html_of(thing: object) -> str:
    return markup.text(repr(thing))


@html_of.register
def _(blueprint: Blueprint) -> str:
    """Lists the fields that the schedule reads, in three columns. Those that differ from the default are bold."""
    changed = blueprint.changes
    pairs = [
        markup.cell(name, "text-align:right;color:#888") + markup.cell(name_of(value), bold=name in changed)
        for name, value in blueprint.relevant.items()
    ]
    height = ceil_div(len(pairs), 3)
    return "<b>Blueprint</b>" + markup.table(pairs[row::height] for row in range(height))


@html_of.register
def _(run: Run) -> str:
    parts = [markup.text("\n".join(run.heading()))]
    if run.seen.counters is not None:
        headings, *rows = run.table()
        colours = heat_of(run).colours
        cells = [[markup.cell(heading, "text-align:right", bold=True) for heading in headings]]
        for (place, instructions, lanes, *counts, source), shades in zip(rows, [*colours, None], strict=True):
            styles = ["font-weight:bold"] * (1 + len(counts))
            if shades is not None:
                styles = [f"color:{style.INK};background-color:{to_hex(shade)}" for shade in shades]
            numbers = zip((place, instructions, lanes, *counts), ("", styles[0], "", *styles[1:]), strict=True)
            row = [markup.cell(number, f"text-align:right;{own}") for number, own in numbers]
            cells.append([*row, markup.cell(source, markup.CODE)])
        parts.append(markup.table(cells))
    if run.seen.trace is not None:
        parts.append(markup.text(f"a trace of {len(run.trace):,} records"))
    return "".join([*parts, *(markup.notice("allowed", fault, style.ORANGE) for fault in run.allowed)])


@html_of.register
def _(fault: KernelFault) -> str:
    where, _, what = str(fault).partition(": ")
    return markup.notice(where, what, style.RED)


html_of.register(Estimate, table_of)


@functools.singledispatch
def picture_of(thing: object) -> Picture | None:
    return None


@picture_of.register
def _(tiled: TiledLayout) -> Picture:
    width, height = size_for(tiled.rows, tiled.columns)
    return Picture.of("the layout's offsets", Row(height, functools.partial(layout, tiled)), width=width)


@picture_of.register
def _(plan: Plan) -> Picture | None:
    drawn = isinstance(plan.blueprint, Blueprint) and levels_of(plan)
    return Picture.of("the plan's tiling", Row(3.4, functools.partial(tiling, plan))) if drawn else None


@picture_of.register
def _(debugger: Debugger) -> Picture | None:
    try:
        active = debugger.active.ravel()
    except RuntimeError:  # it is not stopped
        return None
    threads = np.arange(len(active))
    grid = np.full((ceil_div(len(active), WARP_SIZE), WARP_SIZE), NOBODY)
    grid.flat[threads[active]] = threads[active]
    owners = Owners(grid, "the lanes that have stopped here", axis_names=("warp", "lane"))
    return Picture.of(owners.title, Row(owners.size[1], functools.partial(draw_owners, owners)))


def page_of(thing: object) -> Page:
    return Page(repr(thing), html_of(thing), picture_of(thing))


def hover(source: Run | Plan, *names: str, **filters: Any) -> Page:
    """Shows maps side by side in a notebook. Pointing at an element names its thread, and outlines its others.

    For a run, name its arrays, and narrow the trace as for `lanes`. For a matmul's plan, name "lhs" or "rhs", and
    optionally a `step`.
    """
    if isinstance(source, Plan):
        maps = [*itertools.chain(*(trace_cube(source).owners(side, **filters) for side in names or ["lhs"]))]
    elif names:
        maps = [owners_in(source, name, **filters) for name in names]
    else:
        raise TypeError('name the arrays to show, as in hover(run, "x", "tile").')
    titles, pairs = "; ".join(owners.title for owners in maps), (maps[at : at + 2] for at in range(0, len(maps), 2))
    rows = (Row(min(max(owners.size[1] for owners in pair), 4.2), *map(Map, pair)) for pair in pairs)
    return Page(titles, "", Picture.of(titles, *rows))
