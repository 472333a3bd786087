"""Figures of what warps do: the shuffles between their lanes, and the order of their loads, work and waits."""

from collections import Counter, defaultdict
from typing import NamedTuple, Unpack

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from workbench.core.dtypes import NDArray
from workbench.core.targets import WARP_SIZE
from workbench.runtime.estimates import Estimate
from workbench.runtime.runs import Run
from workbench.viz import style, traces
from workbench.viz.estimates import timeline

INACTIVE = -1
_ACTIVITIES = {
    "global load": style.BLUE,
    "async copy": style.PURPLE,
    "shared store": style.SKY,
    "shared load (compute)": style.ORANGE,
    "shuffle": style.YELLOW,
    "atomic": style.RED,
    "global store": style.GREEN,
    "wait": "#dddddd",
}


def sources_of(run: Run, **where: Unpack[traces.Filter]) -> NDArray:
    """For each shuffle of one warp, and each lane: the lane that it reads, or INACTIVE."""
    trace = traces.of_first(traces.records(run, **(where | {"op": "shuffle"})), "block", "warp")
    number = traces.numbered(trace["step"])
    sources = np.full((number.max(initial=-1) + 1, WARP_SIZE), INACTIVE)
    sources[number, trace["lane"]] = trace["index"]
    return sources


@style.styled
def shuffles(run: Run, *, lane: int = 0, most: int = 8, ax: Axes | None = None, **where: Unpack[traces.Filter]) -> Axes:
    """Draws a warp's first shuffles from the top down, with a line from each source lane to its reader.

    The lines that lead to `lane` are bold.
    """
    every = sources_of(run, **where)
    if not len(sources := every[:most]):
        return style.say(ax, "The trace has no such shuffle.")
    ax = style.axes(ax, 1.1 + 0.45 * len(sources))
    step, reader = np.nonzero((sources != INACTIVE) & (sources != np.arange(WARP_SIZE)))
    source = sources[step, reader]
    segments = np.array([[source, step + 0.16], [reader, step + 0.84]]).transpose(2, 0, 1)
    ax.add_collection(LineCollection(list(segments), colors=style.lane_colours(source), linewidths=0.9))
    ax.add_collection(LineCollection(list(segments[reader == lane]), colors=style.RED, linewidths=2.2))
    row, column = np.indices((len(sources) + 1, WARP_SIZE)).reshape(2, -1)
    style.boxes(ax, column - 0.45, row - 0.16, 0.9, 0.32, style.lane_colours(column), column)
    ax.set(xlim=(-0.6, WARP_SIZE - 0.4), ylim=(len(sources) + 0.2, -0.2), xticks=[])
    ax.set_yticks(np.arange(len(sources)) + 0.5, map(str, range(1, len(sources) + 1)))
    ax.set_ylabel("shuffle")
    count = f"the first {len(sources)} of " * (len(every) > len(sources)) + style.counted(len(every), "shuffle")
    ax.set_title(f"{count} of one warp" + f"; lane {lane} reads along the red lines" * (lane in reader))
    style.caption(
        ax, "Numbers are lanes. A line runs from the lane that is read down to its reader.", *traces.scope_of(run)
    )
    return ax


class Span(NamedTuple):
    warp: int
    activity: str
    start: int
    stop: int


class Timeline(NamedTuple):
    spans: list[Span]
    barriers: list[tuple[int, int]]  # a warp, and the time at which it passes a barrier


def timeline_of(run: Run, *, block: int | None = None) -> Timeline:
    """Lays one block's events out in time, as if its warps ran in parallel and each request took one tick.

    A wait lasts until the last warp has arrived at that barrier.
    """
    trace = traces.of_first(traces.records(run, block=block), "block")
    events = trace[traces.firsts(trace["step"])][["warp", "op", "space", "index", "asynchronous"]].tolist()
    spans: dict[int, list[Span]] = defaultdict(list)
    clock, rounds = Counter[int](), Counter[tuple[int, int]]()
    # The latest arrival for each (barrier, round), where the round None stands for any.
    arrivals = Counter[tuple[int, int | None]]()
    waiting: dict[int, tuple[int, int | None]] = {}
    barriers = []

    def spend(warp: int, activity: str, until: int) -> None:
        if until > clock[warp]:
            own = spans[warp]
            start = own.pop().start if own and own[-1].activity == activity else clock[warp]
            own.append(Span(warp, activity, start, until))
            clock[warp] = until

    def release(warp: int) -> None:
        spend(warp, "wait", arrivals[waiting.pop(warp)])
        barriers.append((warp, clock[warp]))

    for warp, op, space, barrier, asynchronous in events:
        if warp in waiting:  # the warp has moved on, so the trace has shown every arrival that it waited for
            release(warp)
        if op in ("barrier", "arrive"):
            rounds[warp, barrier] += 1
            for meeting in ((barrier, rounds[warp, barrier]), (barrier, None)):
                arrivals[meeting] = max(arrivals[meeting], clock[warp])
        if op in ("barrier", "wait"):
            waiting[warp] = (barrier, rounds[warp, barrier] if op == "barrier" else None)
        elif activity := _activity(op, space, asynchronous):
            spend(warp, activity, clock[warp] + 1)
    for warp in list(waiting):
        release(warp)
    return Timeline([span for warp in sorted(spans) for span in spans[warp]], barriers)


def _activity(op: str, space: str, asynchronous: bool) -> str | None:
    if op not in ("load", "store"):
        return op if op in _ACTIVITIES else None
    if (space, op) == ("shared", "load"):
        return "shared load (compute)"
    return "async copy" if asynchronous else f"{space} {op}"


@style.styled
def pipeline(
    run: Run | Estimate,
    *,
    block: int | None = None,
    microseconds: tuple[float, float] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draws each warp's loads, waits and compute: along a time axis for an estimate, and in order for a traced run.

    Arithmetic is not traced, so a run's compute shows as shared loads.
    microseconds: the stretch of an estimate to show, as (start, stop).
    """
    if (block if isinstance(run, Estimate) else microseconds) is not None:
        raise TypeError("block= chooses from a traced run, and microseconds= from an estimate. Pass the one that fits.")
    if isinstance(run, Estimate):
        return timeline(run, microseconds, ax)
    spans, barriers = timeline_of(run, block=block)
    if not spans:
        return style.say(ax, "The trace has no requests of such a block.")
    warp, activity, start, stop = map(np.array, zip(*spans, strict=True))
    ax = style.axes(ax, max(1.2 + min(0.26 * (warp.max() + 1), 4.0), style.key_height(len(set(activity)))))
    style.boxes(ax, start, warp - 0.38, stop - start, 0.76, [_ACTIVITIES[name] for name in activity])
    if barriers:
        who, when = np.array(barriers).T
        ax.vlines(when, who - 0.5, who + 0.5, color=style.INK, linewidth=1.2, clip_on=False)
    ax.set(xlim=(0, stop.max()), ylim=(warp.max() + 0.5, -0.5))
    style.index_ticks(ax, 8)
    ax.set_xlabel("requests in order (not a timing); black lines are barriers")
    ax.set_ylabel("warp")
    style.key(ax, {name: colour for name, colour in _ACTIVITIES.items() if name in activity})
    ax.set_title("what each warp does")
    style.caption(ax, *traces.scope_of(run))
    return ax
