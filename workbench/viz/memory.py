"""Figures of what a warp's memory requests cost: wavefronts in shared memory, and sectors in global memory."""

from pathlib import PurePath
from typing import NamedTuple, Unpack

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba_array

from workbench.core.dtypes import NDArray
from workbench.core.targets import BANK_BYTES, BANKS, SECTOR_BYTES, WARP_SIZE
from workbench.runtime.runs import Run
from workbench.viz import style, traces

_MOST_ROWS = 16


class Wavefronts(NamedTuple):
    """The wavefront that serves each record of a shared-memory trace."""

    trace: NDArray
    group: NDArray  # the group of lanes that is served together, numbered across all requests
    turn: NDArray  # the wavefront within its group; any but 0 is a conflict

    @property
    def of_groups(self) -> NDArray:
        counts = np.zeros(self.group.max(initial=-1) + 1, int)
        np.maximum.at(counts, self.group, self.turn + 1)
        return counts

    def worst(self) -> "Wavefronts":
        """Keeps the request with the most conflicts, the earliest if several tie."""
        request = traces.requests(self.trace)
        own = request == np.bincount(request[traces.firsts(self.group)], self.of_groups - 1).argmax()
        return Wavefronts(self.trace[own], traces.numbered(self.group[own]), self.turn[own])


def wavefronts_of(trace: NDArray) -> Wavefronts:
    """Lanes that access the same word share a wavefront, unless they are atomics. Other words in its bank must wait."""
    trace = trace[(trace["space"] == "shared") & (trace["group"] > 0)]
    width = np.maximum(trace["size"], BANK_BYTES)
    group = traces.numbered(trace["step"], trace["lane"] // trace["group"])
    queue = traces.numbered(group, trace["address"] % (BANKS * BANK_BYTES) // width)
    word = traces.numbered(queue, trace["address"] // width, trace["lane"] * (trace["op"] == "atomic"))
    return Wavefronts(trace, group, traces.turns(queue[traces.firsts(word)])[word])


@style.styled
def banks(run: Run, array: str | None = None, *, ax: Axes | None = None, **where: Unpack[traces.Filter]) -> Axes:
    """Draws the shared-memory request with the most conflicts: a row for each wavefront, with the lane in each bank."""
    every = wavefronts_of(traces.records(run, array, **where))
    if not len(every.trace):
        return style.say(ax, "The trace has no such request to shared memory." + uncounted(run, "shared"))
    trace, group, turn = request = every.worst()
    counts = request.of_groups
    row, total = (np.cumsum(counts) - counts)[group] + turn, int(counts.sum())
    bank, width = trace["address"] // BANK_BYTES % BANKS, np.maximum(trace["size"] // BANK_BYTES, 1)
    _, first, sharers = np.unique(traces.numbered(row, bank), return_index=True, return_counts=True)
    labels = np.char.add(trace["lane"][first].astype(str), np.where(sharers > 1, "+", ""))
    colours = to_rgba_array([style.SKY, style.RED])[np.minimum(turn[first], 1)]

    ax = style.axes(ax, 1.2 + min(0.22 * total, 3.0))
    style.boxes(ax, bank[first] - 0.5, row[first] + 0.5, width[first], 1, colours, labels)
    ax.set(xlim=(-0.5, BANKS - 0.5), ylim=(total + 0.5, 0.5), facecolor=style.PAPER, xticks=range(0, BANKS, 4))
    ax.set_yticks(range(1, total + 1) if total <= 8 else [1, *range(8, total + 1, 8)])
    ax.set_xlabel("bank (numbers are lanes" + "; + is a broadcast" * bool(sharers.max() > 1) + ")")
    ax.set_ylabel("wavefront")
    cost = f"{style.counted(total, 'wavefront')}, {style.counted(total - len(counts), 'conflict')}"
    ax.set_title(f"{_describe(run, trace[0])}\n{cost}" + " (in red)" * (total > len(counts)))
    meaning = "One warp's request with the most conflicts. In a wavefront, each bank serves one word."
    style.caption(ax, meaning + uncounted(run, "shared"), *traces.scope_of(run))
    return ax


class Sectors(NamedTuple):
    """The 32-byte sector that each record of a global-memory trace lies in."""

    trace: NDArray
    sector: NDArray  # numbered across all requests; two requests never share a number

    def worst_of_each_line(self) -> list["Sectors"]:
        """The request with the most sectors for each line, array and operation, in the order in which they ran."""
        trace = self.trace
        site = traces.numbered(*(trace[field] for field in ("file", "line", "array", "op")))
        request = traces.numbered(traces.requests(trace), site)
        cost, sites = np.bincount(request[traces.firsts(self.sector)]), site[traces.firsts(request)]
        worst = (request == np.where(sites == site[first], cost, 0).argmax() for first in np.sort(traces.firsts(site)))
        return [Sectors(trace[own], traces.numbered(self.sector[own])) for own in worst]

    @property
    def count_and_use(self) -> tuple[int, float]:
        """The number of sectors, and the fraction of their bytes that any lane of their request asked for."""
        count, distinct = int(self.sector.max()) + 1, traces.firsts(traces.numbered(self.sector, self.trace["address"]))
        return count, int(self.trace["size"][distinct].sum()) / (count * SECTOR_BYTES)


def sectors_of(trace: NDArray) -> Sectors:
    trace = trace[(trace["space"] == "global") & (trace["group"] > 0) & (trace["size"] > 0)]
    return Sectors(trace, traces.numbered(trace["step"], trace["array"], trace["address"] // SECTOR_BYTES))


@style.styled
def sectors(run: Run, array: str | None = None, *, ax: Axes | None = None, **where: Unpack[traces.Filter]) -> Axes:
    """Draws each line's costliest global request: the 32-byte sectors that it moves, and the bytes that lanes want."""
    every = sectors_of(traces.records(run, array, **where))
    if not len(every.trace):
        return style.say(ax, "The trace has no such request to global memory." + uncounted(run, "global"))
    requests = every.worst_of_each_line()
    shown, pitch = requests[:_MOST_ROWS], SECTOR_BYTES + 4
    ax = style.axes(ax, 0.7 + 0.52 * len(shown))
    for row, request in enumerate(shown):
        (trace, sector), (count, use) = request, request.count_and_use
        style.boxes(ax, pitch * np.arange(count), row, SECTOR_BYTES, 0.5, "#dddddd")
        own = traces.firsts(trace["address"])
        left, lanes = pitch * sector[own] + trace["address"][own] % SECTOR_BYTES, trace["lane"][own]
        style.boxes(ax, left, row, trace["size"][own], 0.5, style.lane_colours(lanes), lanes)
        words = f"{_describe(run, trace[0])}: {style.counted(count, 'sector')}, {use:.0%} used"
        ax.text(0, row - 0.04, words, va="bottom")
    ax.set(xlim=(0, pitch * WARP_SIZE), ylim=(len(shown) - 0.4, -0.5), xticks=[], yticks=[])
    more = f"; {len(requests) - len(shown)} more lines are left out" * (len(requests) > len(shown))
    ax.set_title(f"the 32-byte sectors of each line's costliest request; grey bytes are wasted{more}")
    style.lane_key(ax)
    style.caption(ax, *traces.scope_of(run), uncounted(run, "global").strip())
    return ax


def uncounted(run: Run, space: str) -> str:
    """A sentence to append if the trace has accesses to this space that are no warp's requests."""
    trace = traces.records(run)
    has_some = ((trace["space"] == space) & (trace["group"] == 0) & (trace["size"] > 0)).any()
    return " What TMA, wgmma and wmma move is not counted." * bool(has_some)


def _describe(run: Run, record: NDArray) -> str:
    action = {"load": "load from", "store": "store to", "atomic": "atomic on"}[str(record["op"])]
    own_file = PurePath(traces.as_run(run).file).name == record["file"]
    place = f"line {record['line']}" if own_file else f"{record['file']}:{record['line']}"
    return f"{place}, {action} {style.shortened(str(record['array']), 24)}"
