"""What planes do: shuffles between their lanes, and their work and waits in turn."""

from collections import Counter, defaultdict
from typing import NamedTuple, Unpack

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from workbench.core.dtypes import NDArray
from workbench.core.targets import PLANE
from workbench.runtime.runs import Run
from workbench.viz import style, traces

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
    """For each shuffle of one plane, and each lane: the lane that it reads, or INACTIVE."""
    trace = traces.of_first(traces.records(run, **(where | {"op": "shuffle"})), "block", "warp")
    number = traces.numbered(trace["step"])
    sources = np.full((number.max(initial=-1) + 1, PLANE), INACTIVE)
    sources[number, trace["lane"]] = trace["index"]
    return sources


@style.styled
def shuffles(run: Run, *, lane: int = 0, most: int = 8, ax: Axes | None = None, **where: Unpack[traces.Filter]) -> Axes:
    """A plane's first shuffles, from the top down: a line from each source to its reader, and a bold one to `lane`."""
    every = sources_of(run, **where)
    if not len(sources := every[:most]):
        return style.say(ax, "The trace has no such shuffle.")
    ax = style.axes(ax, 0.9 + 0.45 * len(sources))
    step, reader = np.nonzero((sources != INACTIVE) & (sources != np.arange(PLANE)))
    source = sources[step, reader]
    segments = np.array([[source, step + 0.16], [reader, step + 0.84]]).transpose(2, 0, 1)
    ax.add_collection(LineCollection(list(segments), colors=style.lane_colours(source), linewidths=0.9))
    ax.add_collection(LineCollection(list(segments[reader == lane]), colors=style.RED, linewidths=2.2))
    row, column = np.indices((len(sources) + 1, PLANE)).reshape(2, -1)
    style.boxes(ax, column - 0.45, row - 0.16, 0.9, 0.32, style.lane_colours(column), column)
    ax.set(xlim=(-0.6, PLANE - 0.4), ylim=(len(sources) + 0.2, -0.2), xticks=[])
    ax.set_yticks(np.arange(len(sources)) + 0.5, map(str, range(1, len(sources) + 1)))
    ax.set_ylabel("shuffle")
    count = f"the first {len(sources)} of " * (len(every) > len(sources)) + style.counted(len(every), "shuffle")
    ax.set_title(f"{count} of one plane" + f"; lane {lane} reads along the red lines" * (lane in reader))
    return ax


class Span(NamedTuple):
    plane: int
    activity: str
    start: int
    stop: int


class Timeline(NamedTuple):
    spans: list[Span]
    barriers: list[tuple[int, int]]  # a plane, and when it goes on


def timeline_of(run: Run, *, block: int | None = None) -> Timeline:
    """One block, as if planes ran side by side and a request took a unit of time. A wait ends at the last arrival."""
    trace = traces.of_first(traces.records(run, block=block), "block")
    events = trace[traces.firsts(trace["step"])][["warp", "op", "space", "index", "asynchronous"]].tolist()
    spans: dict[int, list[Span]] = defaultdict(list)
    clock, rounds = Counter[int](), Counter[tuple[int, int]]()
    arrivals = Counter[tuple[int, int | None]]()  # the latest at a gate: in one of its rounds, or in any
    waiting: dict[int, tuple[int, int | None]] = {}
    barriers = []

    def spend(plane: int, activity: str, until: int) -> None:
        if until > clock[plane]:
            own = spans[plane]
            start = own.pop().start if own and own[-1].activity == activity else clock[plane]
            own.append(Span(plane, activity, start, until))
            clock[plane] = until

    def release(plane: int) -> None:
        spend(plane, "wait", arrivals[waiting.pop(plane)])
        barriers.append((plane, clock[plane]))

    for plane, op, space, gate, asynchronous in events:
        if plane in waiting:  # it goes on, so all that it waited for are in the trace by now
            release(plane)
        if op in ("barrier", "arrive"):
            rounds[plane, gate] += 1
            for meeting in ((gate, rounds[plane, gate]), (gate, None)):
                arrivals[meeting] = max(arrivals[meeting], clock[plane])
        if op in ("barrier", "wait"):
            waiting[plane] = (gate, rounds[plane, gate] if op == "barrier" else None)
        elif activity := _activity(op, space, asynchronous):
            spend(plane, activity, clock[plane] + 1)
    for plane in list(waiting):
        release(plane)
    return Timeline([span for plane in sorted(spans) for span in spans[plane]], barriers)


def _activity(op: str, space: str, asynchronous: bool) -> str | None:
    if op not in ("load", "store"):
        return op if op in _ACTIVITIES else None
    if (space, op) == ("shared", "load"):
        return "shared load (compute)"
    return "async copy" if asynchronous else f"{space} {op}"


@style.styled
def pipeline(run: Run, *, block: int | None = None, ax: Axes | None = None) -> Axes:
    """Each plane's loads, waits and computes, in order. Arithmetic is not traced: it shows as reads of the stage."""
    spans, barriers = timeline_of(run, block=block)
    if not spans:
        return style.say(ax, "The trace has no requests of such a block.")
    plane, activity, start, stop = map(np.array, zip(*spans, strict=True))
    ax = style.axes(ax, max(1.0 + min(0.26 * (plane.max() + 1), 4.0), style.key_height(len(set(activity)))))
    style.boxes(ax, start, plane - 0.38, stop - start, 0.76, [_ACTIVITIES[name] for name in activity])
    if barriers:
        who, when = np.array(barriers).T
        ax.vlines(when, who - 0.5, who + 0.5, color=style.INK, linewidth=1.2, clip_on=False)
    ax.set(xlim=(0, stop.max()), ylim=(plane.max() + 0.5, -0.5))
    style.index_ticks(ax, 8)
    ax.set_xlabel("requests in turn (an order, not a timing); black lines are barriers")
    ax.set_ylabel("plane")
    style.key(ax, {name: colour for name, colour in _ACTIVITIES.items() if name in activity})
    ax.set_title("what each plane does")
    return ax
