"""Turns a block's events into a stream of steps for each warp, in the order of the machine code.

The steps of a run take the events of a *window*: that run, and those after it whose code the assembler has merged into
its own. An unrolled loop's window has several iterations.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from workbench.core.dtypes import NDArray
from workbench.emulator.native import inline, native
from workbench.emulator.timing import events as e
from workbench.emulator.timing.pricing import Prices


class Streams(NamedTuple):
    """Those of several blocks, one after another."""

    pairs: NDArray  # a step, and the index of its event or -1
    starts: NDArray  # (blocks, warps + 1): where each warp's pairs start
    events: NDArray
    lines: NDArray
    signals: NDArray  # (blocks, gates): how many signals each gate needs


def streams_of(blocks: Sequence[e.BlockRecord], warps: int, prices: Prices) -> Streams:
    events, lines = np.concatenate([x.events for x in blocks]), np.concatenate([x.lines for x in blocks])
    pairs, starts, signals = [], [], np.zeros((len(blocks), max(x.gates for x in blocks) + 1), np.int32)
    first_event = first_line = first_pair = 0
    for block, needed in zip(blocks, signals, strict=True):
        own_pairs, own_starts = _of_block(block.events, warps, prices.runs, prices.steps)
        own_pairs[:, 1] += first_event * (own_pairs[:, 1] >= 0)
        pairs.append(own_pairs)
        starts.append(own_starts + first_pair)
        own = events[first_event : first_event + len(block.events)]
        needed[:] = np.bincount(own["value"][(own["kind"] == e.SIGNAL) & (own["value"] >= 0)], minlength=len(needed))
        own["value"] += first_line * (own["kind"] <= e.BULK_STORE)
        first_event += len(own)
        first_line += len(block.lines)
        first_pair += len(own_pairs)
    return Streams(np.concatenate(pairs), np.array(starts), events, lines, signals)


@inline
def _window(events: NDArray, prices: NDArray, start: int, stop: int) -> Any:
    """Returns the end of the window that starts with the RUN at `start`, and the range of its steps."""
    price = prices[events[start].site]
    executions, end, first_end = 1, start + 1, 0
    while end < stop:
        event = events[end]
        if event.kind == e.RUN and prices[event.site].stop > prices[event.site].first:
            first_end = first_end or end
            if event.site != events[start].site or executions >= price.copies:
                break
            executions += 1
        end += 1
    if price.copies > 1 and executions == price.copies:
        return end, price.unrolled, price.stop
    return first_end or end, price.first, price.unrolled


@native
def _of_block(events: NDArray, warps: int, prices: NDArray, steps: NDArray) -> Any:
    """Returns pairs of a step and an event or -1, and where each warp's pairs start."""
    room, last_site = len(events), 0
    for event in events:
        if event.kind == e.RUN:
            price = prices[event.site]
            room += max(price.unrolled - price.first, (price.stop - price.unrolled) // price.copies + 1)
        else:
            last_site = max(last_site, event.site)
    stream, starts, count = np.empty((room, 2), np.int32), np.zeros(warps + 1, np.int64), 0
    # The events that no step has taken yet are linked in a list for each site.
    heads, following = np.full(last_site + 1, -1, np.int32), np.empty(len(events), np.int32)
    taken, start = np.zeros(len(events), np.bool_), 0
    for warp in range(warps):
        stop = earlier = in_order = start
        while stop < len(events) and events[stop].warp == warp:
            stop += 1
        while start < stop:
            end, first_step, stop_step = _window(events, prices, start, stop)
            # An access of the previous window may have been moved into this one.
            for at in range(end - 1, earlier - 1, -1):
                if events[at].kind != e.RUN and not taken[at]:
                    following[at], heads[events[at].site] = heads[events[at].site], at
            for step in range(first_step, stop_step + 1):
                site = steps[step].site if step < stop_step else -1
                found = heads[site] if 0 <= site <= last_site else -1
                while found >= 0 and taken[found]:
                    found = following[found]
                is_ordered = found >= 0 and events[found].kind >= e.COPY
                until = end if step == stop_step else found + 1 if is_ordered else 0
                while is_ordered and until < end and events[until].site == site and events[until].kind >= e.COPY:
                    until += 1  # One instruction has made these too, as a barrier signals and then waits.
                if step < stop_step and not is_ordered:
                    stream[count, 0], stream[count, 1], count = step, found, count + 1
                for at in range(in_order, until):
                    if events[at].kind >= e.COPY:
                        stream[count, 0], stream[count, 1], count = step if at == found else 0, at, count + 1
                        taken[at] = True
                in_order = max(in_order, until)
                if found >= 0:
                    taken[found], heads[site] = True, following[found]
            for at in range(earlier, end):
                if events[at].kind != e.RUN:
                    heads[events[at].site] = -1
                # A leftover access to shared memory was merged into another. One to global memory still moves data.
                if e.LOAD <= events[at].kind < e.COPY and not taken[at] and (at < start or end == stop):
                    stream[count, 0], stream[count, 1], count = 0, at, count + 1
            earlier, start = start, end
        starts[warp + 1] = count
    return stream[:count], starts
