"""A slow, plain race checker for the generated programs, in the terms of the PTX manual's memory model.

It has no clocks and no shadow memory. It builds causality order as a set of events for each event, and compares every
pair of accesses. It departs from the manual only as docs/sanitizer.md says:

- The two ends of a release pattern, or of an acquire pattern, may be in different threads if something orders them.
- An acquire at the block's scope counts as one at the cluster's.
- At the default level a warp synchronises as one, every strong read acquires, every arrival releases, and only a read
  through the async proxy needs a proxy fence.

The manual does not say what a fence is worth if it reaches a flag or an access only by way of synchronisation that
falls short. With `generous` it counts, and otherwise not. The sanitizer must lie between the two answers.
"""

import itertools
from dataclasses import dataclass, field

from tests.emulator.sanitizer.programs import BARRIERS, BLOCK, CLUSTER, GPU, THREAD, WARP, Op, Step, group_of

RELEASE_SCOPES = {Op.FENCE_BLOCK: BLOCK, Op.FENCE_CLUSTER: CLUSTER, Op.FENCE_GPU: GPU, Op.SET_RELEASE: GPU}
ACQUIRE_SCOPES = {Op.FENCE_BLOCK: CLUSTER, Op.FENCE_CLUSTER: CLUSTER, Op.FENCE_GPU: GPU}
WRITES, ASYNCHRONOUS = {Op.STORE, Op.COPY_IN}, {Op.COPY_IN, Op.COPY_OUT}
ACCESSES = {Op.LOAD} | WRITES | ASYNCHRONOUS


@dataclass(eq=False)
class Event:
    step: Step
    actor: int
    causes: set = field(default_factory=set)  # all that precedes it in base causality order, and itself
    synchronised: set = field(default_factory=set)  # those of the causes that precede it through synchronisation
    follows: set = field(default_factory=set)  # the same, before a copy's wait for itself
    executed: set = field(default_factory=set)  # all that has surely run before it, whatever orders memory
    observed: set = field(default_factory=set)  # for a read of a flag: the store that it has read

    def synchronise_with(self, other):
        self.causes |= other.causes
        self.synchronised |= other.causes


class Execution:
    def __init__(self, steps, *, strict, generous):
        self.strict, self.generous, self.events = strict, generous, []
        self._unit, latest = THREAD if strict else WARP, {}
        for step in steps:
            events = [Event(step, actor) for actor in step.actors]
            for event in events:
                if before := latest.get(event.actor // self._unit):  # program order
                    event.causes, event.synchronised = set(before.causes), set(before.synchronised)
                    event.executed = set(before.executed)
                event.follows = set(event.synchronised)
                event.causes.add(event)
                event.executed.add(event)
            for event in events:
                self._synchronise(event, events)
                latest[event.actor // self._unit] = event
            self.events += events

    def _before(self, event):
        return event.executed if self.generous else event.causes

    def _signals(self, event, ops):
        return [x for x in self.events if x.step.op in ops and x.step[2:] == event.step[2:]]

    def _synchronise(self, event, together):
        op, arrivals = event.step.op, []
        if op in BARRIERS:
            arrivals = together
        elif op == Op.COPY_IN or (op == Op.COPY_OUT and event.step.block < 0):  # It waits for its own mbarrier.
            arrivals = [event]
        elif op == Op.AWAIT:
            arrivals = self._signals(event, (Op.ARRIVE, Op.ARRIVE_AT_BLOCK_SCOPE))
        elif op in (Op.POLL, Op.POLL_ACQUIRE):
            event.observed = set(self._signals(event, (Op.SET, Op.SET_RELEASE)))
        for signal in [*arrivals, *event.observed]:
            event.executed |= signal.executed
        for arrival in arrivals:
            is_remote = arrival.actor // BLOCK != event.actor // BLOCK
            is_short = op == Op.SYNC_RELAXED or (arrival.step.op == Op.ARRIVE_AT_BLOCK_SCOPE and is_remote)
            if is_short and self.strict:
                self._acquire(event, [arrival], GPU, widest_needed=CLUSTER)
            else:
                event.synchronise_with(arrival)
        if op == Op.POLL_ACQUIRE or not self.strict:
            self._acquire(event, event.observed, GPU)
        if op in ACQUIRE_SCOPES and self.strict:
            self._acquire(event, [x for read in self._before(event) for x in read.observed], ACQUIRE_SCOPES[op])

    def _acquire(self, event, signals, scope, widest_needed=THREAD):
        """Synchronises with each release that leads to one of these signals, if each side's scope has the other."""
        for signal in signals:
            for release in list(self._before(signal)):
                reach = RELEASE_SCOPES.get(release.step.op, 0)
                is_seen = reach and event.actor in group_of(release.actor, reach)
                is_taken = (signal if self.generous else release).actor in group_of(event.actor, scope)
                if is_seen and is_taken and (reach >= widest_needed or self.generous):
                    event.synchronise_with(release)
            # A copy that has been waited for is complete, so no release is needed to hand it on at an arrival.
            if signal.step.op not in (Op.SET, Op.SET_RELEASE) and self.generous:
                for copy in [x for x in signal.causes if x.step.op in ASYNCHRONOUS]:
                    event.synchronise_with(copy)

    def _is_ordered(self, first, second):
        if first.actor != second.actor and first not in second.follows:
            return False
        crosses = first.step.op not in ASYNCHRONOUS and second.step.op in ASYNCHRONOUS
        if not crosses or (second.step.op in WRITES and not self.strict):
            return True
        return any(x.step.op == Op.FENCE_PROXY and first in x.causes for x in self._before(second))

    def has_race(self):
        accesses = [event for event in self.events if event.step.op in ACCESSES]
        return any(
            a.step[2:] == b.step[2:] and WRITES & {a.step.op, b.step.op} and not self._is_ordered(a, b)
            for a, b in itertools.combinations(accesses, 2)
        )
