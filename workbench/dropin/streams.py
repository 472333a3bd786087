"""The streams of a Python project, which torch, Triton and numba-cuda share.

Nothing is remembered until the project makes a stream or starts an asynchronous copy, so most projects pay nothing.
"""

import contextlib
import itertools
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from workbench.core.errors import KernelFault
from workbench.dropin.ledger import Ledger, users_frame
from workbench.dropin.timeline import NON_BLOCKING, Clock, Stream, Timeline
from workbench.emulator.sanitizer.footprint import ALONE, READ, Footprint, Overlap, Piece
from workbench.runtime import predecessor
from workbench.runtime.arrays.base import Array
from workbench.runtime.options import Options
from workbench.runtime.runs import Run


class Memory(NamedTuple):
    """An allocation, and the object with which it is freed."""

    owner: Any
    span: range


def memory_behind(arrays: Iterable[Array]) -> Iterator[Memory]:
    for root in (array.library.root_of(array) for array in arrays if array.original is None):
        yield Memory(root.owner, root.measure(root.owner))


class Use(NamedTuple):
    """What an operation does to one array. `kind` is READ or WRITTEN."""

    kind: int
    description: str
    memory: Memory
    piece: Piece

    @staticmethod
    def of(kind: int, array: Array) -> "Use":
        layout = array.layout
        piece = Piece.of_view(array.address, layout.shape, layout.byte_strides, layout.dtype.itemsize, kind)
        return Use(kind, f"an array ({layout})", next(memory_behind([array])), piece)


class _Current(threading.local):
    def __init__(self) -> None:
        self.streams: list[Any] = []  # torch's, innermost last


class Streams:
    def __init__(self) -> None:
        self.ledger: Ledger
        self.is_followed, self.current = False, _Current()
        self._timeline = Timeline("Order the two streams with an event or wait_stream, or synchronise the first.")
        self.default = self._timeline.legacy
        self._handles, self._by_handle = itertools.count(0x1000, 16), dict[int, Stream]()
        self._lock, self._watched, self._freed = threading.RLock(), set[range](), list[range]()

    def new(self, flags: int) -> int:
        """Makes a stream, and returns its handle, which one library may lend to another."""
        self.is_followed = bool(self.ledger.settings.check)
        self._by_handle[handle := next(self._handles)] = Stream(flags)
        return handle

    def named(self, handle: int) -> Stream:
        """The null handle and the other small ones stand for the default stream."""
        return self._by_handle.get(handle, self.default)

    def now(self) -> Stream:
        """The stream in which torch and Triton issue this thread's work."""
        return self.current.streams[-1].own if self.current.streams else self.default

    @contextlib.contextmanager
    def timeline(self, memory: Iterable[Memory] = ()) -> Iterator[Timeline]:
        """Locks the timeline, and sees to it that this memory loses its history when it is freed."""
        with self._lock:
            while self._freed:
                self._watched.discard(span := self._freed.pop())
                self._timeline.forget(span)
            for owner, span in memory:
                if span not in self._watched:
                    self._watched.add(span)
                    weakref.finalize(owner, self._freed.append, span)
            yield self._timeline

    def launch(self, kernel: str, issue: Callable[[Options], Run], stream: Stream, arrays: Iterable[Array]) -> None:
        """`arrays` is not read unless streams are followed."""
        __tracebackhide__ = True
        if not self.is_followed:
            self.ledger.launch(kernel, issue, ALONE)
            return
        with self.timeline(memory := [*memory_behind(arrays)]) as timeline:
            footprint = self.ledger.launch(kernel, issue, Overlap(timeline.beside(stream), keeps_reads=True))
            pieces = tuple(x for x in footprint.pieces if any(x.starts_in(span) for _, span in memory))
            timeline.add(stream, footprint._replace(pieces=pieces))

    def operate(self, name: str, stream: Stream | None, uses: Sequence[Use]) -> None:
        """Checks a library's own operation or a copy against running work. It is the host's if `stream` is None."""
        __tracebackhide__ = True
        with self.timeline(use.memory for use in uses) as timeline:
            for other in timeline.beside(stream or Stream(NON_BLOCKING)):
                for use in uses:
                    if clash := Footprint((use.piece,)).clash(other):
                        cure = other.cure if stream else "Synchronise with that stream or an event first."
                        self._report(name, use, f"{other.name}, which {clash[1]} it. {cure}")
            if stream:
                timeline.add(stream, Footprint(tuple(use.piece for use in uses), name))

    def _report(self, name: str, use: Use, rival: str) -> None:
        __tracebackhide__ = True
        frame, verb = users_frame(), "reads" if use.kind == READ else "writes"
        text, line = f"race: {name} {verb} {use.description}, and races with {rival}", frame.lineno or 0
        self.ledger.report(name, KernelFault(text, "race", (line,), (0, 0, 0), (0, 0, 0), ((frame.filename, line),)))

    def order(self, stream: Stream, after: Stream | None = None) -> None:
        """Puts a stream's later work after what has been issued in another, or in any."""
        with self.timeline() as timeline:
            timeline.order(stream, timeline.now(after) if after else timeline.all_work())

    def wait(self, stream: Stream | None = None) -> None:
        """The host waits for a stream, or for the device."""
        predecessor.forget()
        with self.timeline() as timeline:
            timeline.wait(timeline.now(stream) if stream else timeline.all_work())


STREAMS = Streams()


class Event:
    """What the events of torch and of numba-cuda have in common."""

    _time = 0.0
    _clock: Clock = {}  # noqa: RUF012  It is replaced, and never changed.

    def record_in(self, stream: Stream) -> None:
        with STREAMS.timeline() as timeline:
            self._time, self._clock = time.perf_counter(), timeline.now(stream)

    def hold_up(self, stream: Stream) -> None:
        with STREAMS.timeline() as timeline:
            timeline.order(stream, self._clock)

    def synchronize(self) -> None:
        predecessor.forget()
        with STREAMS.timeline() as timeline:
            timeline.wait(self._clock)

    def query(self) -> bool:
        """Work is carried out as it is issued, so it is always done, and the host now knows that."""
        self.synchronize()
        return True

    def elapsed_time(self, end_event: "Event") -> float:
        """The host's milliseconds, which say nothing of a GPU's."""
        return 1000 * (end_event._time - self._time)
