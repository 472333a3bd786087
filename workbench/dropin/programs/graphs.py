"""CUDA graphs, and the capture of streams into them.

A graph runs each of its branches in a stream of its own, so a missing edge is reported as a missing wait would be.
"""

import graphlib
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn

from workbench.dropin.programs.status import Failure, Status, require
from workbench.dropin.timeline import NON_BLOCKING, Clock, Stream, Timeline
from workbench.emulator.sanitizer.footprint import Footprint

Action = Callable[[Stream], None]  # It carries a launch, a copy or the like out in a stream.


@dataclass
class Graph:
    """Both tables are by the handles of the nodes, in the order in which those were added."""

    actions: dict[int, Action] = field(default_factory=dict)
    dependencies: dict[int, set[int]] = field(default_factory=dict)

    def add(self, node: int, action: Action, dependencies: Iterable[int]) -> None:
        self.dependencies[node], self.actions[node] = {*dependencies}, action

    def copy(self) -> "Graph":
        return Graph(dict(self.actions), {node: {*before} for node, before in self.dependencies.items()})

    def shape(self) -> list[set[int]]:
        """The dependencies, with the nodes numbered in order."""
        numbers = {node: number for number, node in enumerate(self.dependencies)}
        return [{numbers[x] for x in before} for before in self.dependencies.values()]

    def leaves(self) -> set[int]:
        return set(self.actions).difference(*self.dependencies.values())


class Executable:
    """A graph as it was when it was instantiated."""

    def __init__(self, graph: Graph, timeline: Timeline) -> None:
        self.graph, self._timeline = graph.copy(), timeline
        try:
            order = [*graphlib.TopologicalSorter(graph.dependencies).static_order()]
        except graphlib.CycleError:
            raise Failure(Status.INVALID_VALUE, "a graph cannot be instantiated, because it has a cycle.") from None
        self._streams: dict[int, Stream] = {}  # by node, in the order of running
        continued = set[int]()
        for node in order:
            if free := graph.dependencies[node] - continued:
                continued.add(min(free))
            self._streams[node] = self._streams[min(free)] if free else Stream(NON_BLOCKING)
        self._ended: Clock = {}

    def run(self, stream: Stream) -> None:
        """It comes after the stream's earlier work, and after its own previous launch."""
        timeline, ended = self._timeline, dict[int, Clock]()
        timeline.order(stream, self._ended)
        start = timeline.now(stream)
        for node, branch in self._streams.items():
            for clock in (start, *(ended[x] for x in self.graph.dependencies[node])):
                timeline.order(branch, clock)
            self.graph.actions[node](branch)
            ended[node] = timeline.now(branch)
        for clock in ended.values():
            timeline.order(stream, clock)
        timeline.add(stream, Footprint())  # The stream counts as running for as long as the graph does.
        self._ended = timeline.now(stream)


@dataclass(eq=False)
class Capture:
    origin: Stream
    is_relaxed: bool
    graph: Graph = field(default_factory=Graph)
    thread: int = field(default_factory=threading.get_native_id)
    is_valid: bool = True

    def fail(self, status: Status, why: str) -> NoReturn:
        self.is_valid = False
        raise Failure(status, f"the capture of a stream fails: {why}")


class Position(NamedTuple):
    """Where a stream or an event stands in a capture: after these nodes."""

    capture: Capture
    nodes: frozenset[int] = frozenset()


class Captures:
    def __init__(self, legacy: Stream) -> None:
        self._legacy = legacy
        self.positions: dict[Stream, Position] = {}  # of the streams that are being captured

    def position(self, stream: Stream) -> Position | None:
        """For a stream that is about to be used. It is None unless the stream is being captured."""
        for other, (capture, _) in self.positions.items():
            if stream is self._legacy and not other.flags & NON_BLOCKING:
                why = "this call uses the default stream, which would wait for it. Pass the captured stream."
                capture.fail(Status.CAPTURE_IMPLICIT, why)
        position = self.positions.get(stream)
        require(not position or position.capture.is_valid, Status.CAPTURE_INVALIDATED)
        return position

    def forbid_waiting(self, streams: Iterable[Stream]) -> None:
        for position in filter(None, map(self.position, streams)):
            position.capture.fail(Status.CAPTURE_UNSUPPORTED, "the host cannot wait for work that is only recorded.")

    def forbid_allocating(self) -> None:
        for capture, _ in self.positions.values():
            if capture.thread == threading.get_native_id() and not capture.is_relaxed:
                why = "a graph would not repeat this call. Allocate before the capture."
                capture.fail(Status.CAPTURE_UNSUPPORTED, why)

    def begin(self, stream: Stream, *, is_relaxed: bool) -> None:
        why = "the default stream cannot be captured. Create a stream for it."
        require(stream is not self._legacy, Status.CAPTURE_UNSUPPORTED, why)
        require(stream not in self.positions, Status.ILLEGAL_STATE)
        self.positions[stream] = Position(Capture(stream, is_relaxed))

    def join(self, stream: Stream, event: Position) -> None:
        """The stream waits for a captured event, and so is captured too."""
        require(any(x.capture is event.capture for x in self.positions.values()), Status.CAPTURED_EVENT)
        own = self.position(stream) or Position(event.capture)
        if stream is self._legacy:
            event.capture.fail(Status.CAPTURE_IMPLICIT, "the default stream cannot wait for one of its events.")
        if own.capture is not event.capture:
            own.capture.fail(Status.CAPTURE_MERGE, "it waits for an event of another capture.")
        self.positions[stream] = own._replace(nodes=own.nodes | event.nodes)

    def end(self, stream: Stream) -> Graph:
        require(stream in self.positions, Status.ILLEGAL_STATE)
        capture, last = self.positions[stream]
        require(capture.origin is stream, Status.CAPTURE_UNMATCHED)
        self.positions = {other: x for other, x in self.positions.items() if x.capture is not capture}
        require(capture.is_valid, Status.CAPTURE_INVALIDATED)
        if capture.graph.leaves() - last:
            capture.fail(Status.CAPTURE_UNJOINED, "another stream has work that this one has not waited for.")
        return capture.graph
