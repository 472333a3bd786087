"""What notebooks show of an estimate: its table, and what a block's warps do along a time axis."""

import numpy as np
from matplotlib.axes import Axes

from workbench.emulator.timing.hardware import ACTIVITIES
from workbench.runtime.estimates import Estimate, time_text
from workbench.viz import markup, style

_COLOURS = style.ORANGE, style.GREEN, style.SKY, style.BLUE, "#dddddd"  # of each activity


def table_of(estimate: Estimate) -> str:
    """The summary, and under it the costliest lines."""
    heading, *remarks = estimate.heading()
    rows = (
        [*(markup.cell(x, "text-align:right") for x in (place, time_text(time))), markup.cell(source, markup.CODE)]
        for place, time, source in estimate.costliest()
    )
    headings = [markup.cell(heading, "text-align:right", bold=True) for heading in ("line", "estimated", "")]
    lines = markup.table([headings, *rows]) * bool(estimate.lines)
    return markup.notice(heading, "\n".join([*remarks, *estimate.conditions()]), style.BLUE) + lines


def timeline(estimate: Estimate, microseconds: tuple[float, float] | None, ax: Axes | None) -> Axes:
    if (spans := estimate.spans) is None or not len(spans):
        return style.say(ax, "This estimate has no block that does any work.")
    warp, activity, start, stop = (spans[name] for name in ("warp", "activity", "start", "stop"))
    shown = {ACTIVITIES[number]: _COLOURS[number] for number in np.unique(activity)}
    ax = style.axes(ax, max(1.5 + min(0.26 * (warp.max() + 1), 4.0), style.key_height(len(shown))))
    style.boxes(ax, start, warp - 0.38, stop - start, 0.76, np.array(_COLOURS)[activity])
    ax.set(xlim=microseconds or (0, stop.max()), ylim=(warp.max() + 0.5, -0.5), ylabel="warp")
    ax.set_yticks(range(0, warp.max() + 1, 1 + warp.max() // 8))
    ax.set_xlabel(f"estimated µs on {estimate.target}")
    style.key(ax, shown)
    ax.set_title(f"{style.shortened(estimate.kernel, 40)}: {estimate.summary}")
    style.caption(
        ax, "This is the first block of the busiest SM, which it shares with others. A long block is cut short."
    )
    return ax
