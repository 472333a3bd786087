"""A figure of how a matmul is divided, level by level."""

import itertools
from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from workbench.core.configs.matmul import WARPGROUP, Size
from workbench.core.layouts import ceil_div
from workbench.core.targets import WARP_SIZE
from workbench.ops.api import Plan
from workbench.viz import notes, style
from workbench.viz.plans import as_given, matrices_of, sizes_of

_MOST_LINES = 64


def levels_of(plan: Plan) -> dict[str, Size]:
    """The (m, n, k) that each level of the plan covers, from the whole problem down to a tile."""
    if not (sizes := sizes_of(plan)):
        return {}
    matrices, blueprint = matrices_of(plan), sizes.blueprint
    owner = {1: ", of a thread", WARP_SIZE: ", of a warp", WARPGROUP: ", of a warpgroup"}.get(sizes.tile_threads, "")
    levels = {
        "problem": Size(matrices.m, matrices.n, matrices.k),
        "stage, of a block": sizes.block_tile,
        f"partition{owner}": Size(*map(int.__mul__, blueprint.tile_size, blueprint.partition)),
        "tile": Size(*blueprint.tile_size),
    }
    return {name: as_given(plan, size) for name, size in levels.items()}


@style.styled
def tiling(levels: Plan | Mapping[str, tuple[int, int, int]], *, step: int = 0, ax: Axes | None = None) -> Axes:
    """Draws each level as a, b and their product, to scale, with grid lines for the next level.

    Takes a matmul's plan, or a mapping from the levels' names to their (m, n, k), the largest first.
    """
    if isinstance(levels, Mapping):
        if len(levels) < 2 or any(len(size) != 3 or min(size) < 1 for size in levels.values()):
            raise ValueError("name two levels or more, the largest first, each with a positive (m, n, k).")
        sizes = {name: Size(*size) for name, size in levels.items()}
    elif not (sizes := levels_of(levels)):
        return style.say(ax, " ".join(["This plan has no stages to draw.", *notes.on_problem(levels)]))
    ax, pitch = style.axes(ax, 3.4), 1.35
    for number, ((name, whole), (part_name, part)) in enumerate(itertools.pairwise(sizes.items())):
        _draw_level(ax, number * pitch, whole, part, step if number == 0 else 0)
        ax.text(number * pitch, -0.04, f"{name}\n{' x '.join(map(str, whole))}", va="bottom", weight="bold", size=8)
        down, across, deep = map(ceil_div, whole, part)
        last = f"\nof {' x '.join(map(str, part))}" * (number == len(sizes) - 2)
        parts = f"{down} x {across} x {deep} {part_name.partition(',')[0]}s{last}"
        ax.text(number * pitch, 1.04, parts, va="top", size=8)
    ax.set(xlim=(-0.01, pitch * (len(sizes) - 1) - 0.25), ylim=(1.24, -0.22), aspect="equal")
    ax.set_axis_off()
    key = "Sizes are m x n x k: a is blue, b is orange and their product is green. The filled parts are the next level."
    style.caption(ax, key, *(() if isinstance(levels, Mapping) else notes.on_problem(levels)))
    return ax


def _draw_level(ax: Axes, x: float, whole: Size, part: Size, step: int) -> None:
    """Draws a on the left, b on top, and their product in the corner. One part of the next level is filled in."""
    gap = 0.03
    scale = (1 - gap) / (max(whole.m, whole.n) + whole.k or 1)
    far, k = whole.k * scale + gap, step * part.k
    matrices = (
        ("a", style.BLUE, (x, far), (whole.k, whole.m), (part.k, part.m), (k, 0)),
        ("b", style.ORANGE, (x + far, 0), (whole.n, whole.k), (part.n, part.k), (0, k)),
        ("out", style.GREEN, (x + far, far), (whole.n, whole.m), (part.n, part.m), (0, 0)),
    )
    for name, colour, (left, top), (columns, rows), (across, down), (column, row) in matrices:
        width, height = columns * scale, rows * scale
        ax.add_patch(Rectangle((left, top), width, height, facecolor=(colour, 0.12), edgecolor=colour, linewidth=0.6))
        if columns <= _MOST_LINES * across:
            ax.vlines(left + scale * np.arange(across, columns, across), top, top + height, colour, linewidth=0.25)
        if rows <= _MOST_LINES * down:
            ax.hlines(top + scale * np.arange(down, rows, down), left, left + width, colour, linewidth=0.25)
        marked = scale * np.clip([columns - column, rows - row], 0, [across, down])
        ax.add_patch(Rectangle((left + scale * column, top + scale * row), *marked, color=colour, lw=1, zorder=3))
        if min(width, height) > 0.1:
            ax.text(left + width - 0.015, top + height - 0.015, name, ha="right", va="bottom", zorder=4)
