"""Replays the streams of the blocks that one SM runs, step by step, on a model of its pipes and its memories.

Each resource is a queue that serves requests in the order in which they come. A request's finishing time is known when
it is made, so the only thing to schedule is which warp goes next. Times are in cycles.
"""

from typing import Any, NamedTuple

import numpy as np

from workbench.core.dtypes import NDArray
from workbench.core.targets import SCHEDULERS
from workbench.emulator.native import inline, native
from workbench.emulator.timing import caches
from workbench.emulator.timing import events as e
from workbench.emulator.timing import hardware as h
from workbench.emulator.timing.streams import Streams

_GROUPS, _SCOREBOARDS = 16, 6  # A warp remembers the times of this many groups in each queue.
_WARP = np.dtype(
    [
        *((name, "i8") for name in ("next", "stop", "gate", "step")),
        ("span", "i8"),  # its latest span, or -1 before the first, or _UNTRACED
        ("drained", "f8"),  # when its stores are done, after which it can leave the SM
        ("since", "f8"),  # when it began to wait at the gate
        ("scoreboards", "f8", 8),
        ("setters", "i8", 8),  # the step that last set each scoreboard
        ("causes", "i8", 8),  # the activity of waiting for each
        ("pending", "f8", e.QUEUES),  # when the work issued so far to each queue is done
        ("commits", "i8", e.QUEUES),
        ("groups", "f8", (e.QUEUES, _GROUPS)),
    ]
)
_GATE = np.dtype([("missing", "i4"), ("cause", "i4"), ("opened", "f8")])
_ON_QUEUE = h.ON_BARRIER, h.ON_GLOBAL, h.ON_GLOBAL, h.ON_GLOBAL, h.ON_TENSOR_CORES
_PIPE_QUEUE, _L1_QUEUE, _STORE_QUEUE = 8, 32, 1024  # A warp may run ahead of these by so many cycles.
_SIGNAL_INTERVAL = 2  # the cycles in which a barrier counts one warp
_NEVER, _UNTRACED, _MOST_SPANS = np.inf, -2, 2**14


class Replay(NamedTuple):
    cycles: float
    steps: int  # that were taken
    busy: NDArray  # (steps, resources): the cycles for which each step has held each resource
    spent: NDArray  # (steps, activities): the cycles that warps have spent in each step, or waiting for it
    spans: NDArray  # of the first block


def replay(
    sm: NDArray, steps: NDArray, streams: Streams, arrays: NDArray, order: NDArray, slots: int, budget: int
) -> Replay:
    """Runs the recorded blocks in `order`, `slots` at a time, until they end or about `budget` steps are spent."""
    return Replay(*_replay(sm, steps, *streams, arrays, order, slots, budget))


@inline
def _spend(ledger: Any, warp: Any, number: int, step: int, activity: int, start: float, stop: float) -> float:
    """Charges a stretch of a warp's time to a step, and returns its end. In the first block it also makes a span."""
    if stop <= start:
        return start
    spent, spans, count = ledger
    spent[step, activity] += stop - start
    if warp.span != _UNTRACED and count[0] < len(spans):
        if warp.span < 0 or spans[warp.span].activity != activity:
            warp.span, count[0] = count[0], count[0] + 1
            spans[warp.span].warp, spans[warp.span].activity, spans[warp.span].start = number, activity, start
        spans[warp.span].stop = stop
    return stop


@inline
def _issue(step: Any, pipes: NDArray, charges: NDArray, now: float, sm: Any) -> float:
    """Returns when a step's last instruction has been issued."""
    issued = now + step.stall
    for pipe in range(h.PIPES):
        if step.pipes[pipe]:
            pipes[pipe] = max(pipes[pipe], now) + step.pipes[pipe] * (1 + sm.stalls * (pipe == h.ISSUE))
            charges[pipe] += step.pipes[pipe] / SCHEDULERS
            issued = max(issued, pipes[pipe] - (0 if pipe == h.ISSUE else _PIPE_QUEUE))
    return float(issued)


@inline
def _wavefronts(step: Any, event: Any, kind: int, has_instruction: bool, sm: Any) -> float:
    """The cycles that a step takes of L1, which is also shared memory. L1 looks up one line in a cycle."""
    if kind == e.SHARED:
        return float(max(step.wavefronts, event.amount * step.repeats))
    if kind == e.ATOMIC:
        return float(event.count)
    if e.LOAD <= kind <= e.BULK_STORE:
        return float(
            max(step.wavefronts, event.amount, 1 + (event.count - 1) * sm.tag * (kind < e.BULK_LOAD)) * has_instruction
        )
    return float(step.wavefronts if kind != e.RUN or step.site < 0 else 0)


@inline
def _set(warp: Any, scoreboard: int, step: int, cause: int, until: float) -> None:
    if until > warp.scoreboards[scoreboard]:
        warp.scoreboards[scoreboard], warp.setters[scoreboard], warp.causes[scoreboard] = until, step, cause


@native
def _replay(
    machine: NDArray,
    steps: NDArray,
    stream: NDArray,
    starts: NDArray,
    events: NDArray,
    lines: NDArray,
    signals: NDArray,
    arrays: NDArray,
    order: NDArray,
    slots: int,
    budget: int,
) -> Any:
    sm, width = machine[0], starts.shape[1] - 1
    warps, wakes = np.zeros(slots * width, _WARP), np.full(slots * width, _NEVER)
    serials, live = np.zeros(slots, np.int64), np.zeros(slots, np.int64)
    gates = np.zeros((slots, signals.shape[1]), _GATE)
    free, busy = np.zeros((SCHEDULERS, h.RESOURCES)), np.zeros((len(steps), h.RESOURCES))
    ledger = np.zeros((len(steps), len(h.ACTIVITIES))), np.zeros(_MOST_SPANS, h.SPAN), np.zeros(1, np.int64)
    memory = lines, arrays, np.zeros(caches.LINES, caches.LINE), np.zeros(1, caches.FILLS)
    started = taken = vacated = 0
    now = end = next_start = 0.0
    vacant, fetched = slots, np.zeros(len(steps))

    while budget > 0:
        while vacant and started < len(order):
            is_first_wave, block = started < slots, order[started]
            slot, time = (
                (started, next_start) if is_first_wave else (vacated, max(next_start, now + sm.block_turnaround))
            )
            serials[slot], live[slot] = -started - 1 if is_first_wave else started + 1, width
            for phase in range(signals.shape[1]):
                gates[slot, phase].missing, gates[slot, phase].opened = signals[block, phase], 0
            for index in range(width):
                warp, wakes[slot * width + index] = warps[slot * width + index], time
                warp.next, warp.stop, warp.gate = starts[block, index], starts[block, index + 1], -1
                warp.span = _UNTRACED if started else -1
            started, vacant, next_start = started + 1, vacant - 1, time + sm.block_interval
        number = 0
        for other in range(len(wakes)):
            number = other if wakes[other] < wakes[number] else number
        if wakes[number] == _NEVER:
            break
        warp, slot, now = warps[number], number // width, wakes[number]
        if warp.next == warp.stop and warp.drained > now:
            wakes[number] = warp.drained
            continue
        if warp.next == warp.stop:
            wakes[number], live[slot], end = _NEVER, live[slot] - 1, max(end, now)
            vacant, vacated = vacant + (live[slot] == 0), slot
            continue

        index, at = stream[warp.next, 0], stream[warp.next, 1]
        step, charges, pipes = steps[index], busy[index], free[number % SCHEDULERS]
        event, kind = events[max(at, 0)], events[at].kind if at >= 0 else e.RUN
        warp.next, warp.step, taken, budget = warp.next + 1, index or warp.step, taken + 1, budget - 1
        activity = h.ON_TENSOR_CORES if step.pipes[h.TENSOR] or kind == e.PRODUCT else h.ISSUING
        fetched[index] = fetched[index] or now + step.pipes[h.ISSUE]  # New code comes at an instruction a cycle.
        now = _spend(ledger, warp, number, warp.step, h.ISSUING, now, fetched[index])
        issued = _spend(ledger, warp, number, warp.step, activity, now, _issue(step, pipes, charges, now, sm))

        # The last instruction has read its registers at `read`, and its `result` comes later. The warp itself is
        # `ready` to go on when the queues in front of it have room.
        wavefronts = _wavefronts(step, event, kind, index > 0, sm)
        read = h.serve(free[0], charges, h.L1, now, wavefronts * (1 + sm.stalls))
        result, cause = max(issued, read) + step.latency, h.ON_SHARED if wavefronts else h.ISSUING
        ready = read - _L1_QUEUE if kind < e.BULK_LOAD else issued
        if e.LOAD <= kind <= e.BULK_STORE:
            served, result = caches.access(event, memory, serials[slot], now, free[0], charges, sm)
            result += max(max(issued, read) - served, 0)
            cause, budget = h.ON_GLOBAL, budget - event.count // 4
            if kind in (e.STORE, e.ATOMIC, e.BULK_STORE):
                end = max(end, max(served, issued) + sm.l2_latency)
                warp.drained = max(served, issued) + sm.l2_latency / 2
                ready = ready if kind == e.BULK_STORE else max(ready, served - _STORE_QUEUE)
            if kind >= e.COPY:
                queue = e.BULK_STORES if kind == e.BULK_STORE else e.BULK_LOADS if kind == e.BULK_LOAD else e.COPIES
                warp.pending[queue] = max(warp.pending[queue], max(served, read) if kind == e.BULK_STORE else result)
                result = issued
        elif step.local:
            delay = caches.local_access(
                step.local, max(step.wavefronts * e.SECTORS_PER_LINE, wavefronts), now, free[0], charges, sm
            )
            result, ready = result + delay, max(ready, now + delay - _STORE_QUEUE)
        elif kind == e.PRODUCT:
            ready, cause = pipes[h.TENSOR] - step.product, h.ON_TENSOR_CORES
            pipes[h.TENSOR] = max(pipes[h.TENSOR], issued) + step.product
            charges[h.TENSOR] += step.product / SCHEDULERS
            warp.pending[e.PRODUCTS] = max(pipes[h.TENSOR], read) + h.WGMMA_LATENCY
        elif kind == e.COMMIT:
            warp.groups[event.amount, warp.commits[event.amount] % _GROUPS] = warp.pending[event.amount]
            warp.commits[event.amount] += 1
        elif kind == e.WAIT and event.count < _GROUPS:
            group = warp.groups[event.amount, (warp.commits[event.amount] - event.count - 1) % _GROUPS]
            ready, cause = warp.pending[event.amount] if event.count < 0 else group, _ON_QUEUE[event.amount]
        elif kind == e.SIGNAL and event.value >= 0:
            gate, sent = gates[slot, event.value], max(issued, warp.pending[event.amount]) + h.BARRIER_LATENCY
            gate.cause = _ON_QUEUE[event.amount] if sent > gate.opened else gate.cause
            gate.opened = max(gate.opened + _SIGNAL_INTERVAL, sent)
            gate.missing -= 1
            for other in range(slot * width, 0 if gate.missing else (slot + 1) * width):
                waiter = warps[other]
                if waiter.gate == event.value:
                    waiter.gate = -1
                    wakes[other] = _spend(ledger, waiter, other, waiter.step, gate.cause, waiter.since, gate.opened)
        elif kind == e.AWAIT and event.value >= 0:
            gate = gates[slot, event.value]
            if gate.missing:
                warp.gate = event.value
            else:
                ready, cause = gate.opened, gate.cause

        wake = _spend(ledger, warp, number, warp.step, cause, issued, ready)
        _set(warp, step.result_scoreboard, index, cause, result)
        _set(warp, step.source_scoreboard, index, cause, read)
        waits = steps[stream[warp.next, 0]].waits if warp.next < warp.stop else 0
        for board in range(_SCOREBOARDS if waits else 0):
            if waits >> board & 1:
                wake = _spend(
                    ledger, warp, number, warp.setters[board], warp.causes[board], wake, warp.scoreboards[board]
                )
        warp.since, wakes[number] = wake, wake if warp.gate < 0 else _NEVER
    return max(end, now), taken, busy, ledger[0], ledger[1][: ledger[2][0]].copy()
