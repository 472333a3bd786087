"""The order among a program's streams and its host, and the work that may still be running in each stream.

Work is carried out as it is issued. It counts as running until the host has waited for it, and other streams may not
touch its memory until they have.
"""

import collections
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from workbench.emulator.sanitizer.footprint import Footprint

NON_BLOCKING = 1  # cudaStreamNonBlocking
_REMEMBERED = 64  # launches and copies in each stream

Clock = dict["Stream", int]  # for each stream, how much of its work is known to be done


class Guard(NamedTuple):
    """Whole pages that the host may not write to, or with `is_written` not read either."""

    pages: range
    is_written: bool


class Work(NamedTuple):
    number: int
    footprint: Footprint
    guards: Sequence[Guard]


@dataclass(eq=False)
class Stream:
    flags: int = 0
    priority: int = 0
    clock: Clock = field(default_factory=dict)
    running: collections.deque[Work] = field(default_factory=lambda: collections.deque(maxlen=_REMEMBERED))
    kernel: int = 0  # the number of its latest kernel


def _join(into: Clock, other: Clock) -> None:
    into |= {stream: number for stream, number in other.items() if number > into.get(stream, 0)}


class Timeline:
    def __init__(self, cure: str) -> None:
        """`cure` tells the user how to order two streams."""
        self._cure = cure
        self.legacy = Stream()  # the default stream, which waits for the blocking streams, as they do for it
        self._busy: dict[Stream, None] = {}  # the streams with running work, destroyed ones too

    def now(self, stream: Stream) -> Clock:
        """What the next thing to be issued in a stream comes after."""
        if not stream.flags & NON_BLOCKING:
            for other in self._busy if stream is self.legacy else [self.legacy]:
                _join(stream.clock, {} if other.flags & NON_BLOCKING else other.clock)
        return dict(stream.clock)

    def beside(self, stream: Stream) -> list[Footprint]:
        """The work in other streams that may run at the same time as this stream's next."""
        clock = self.now(stream)
        return [x.footprint for other in self._busy for x in other.running if x.number > clock.get(other, 0)]

    def previous_kernel(self, stream: Stream) -> Footprint:
        """What a dependent launch may overlap: the stream's latest work, if that is a kernel which is still running."""
        is_kernel = stream.running and stream.running[-1].number == stream.kernel
        return stream.running[-1].footprint if is_kernel else Footprint()

    def add(
        self, stream: Stream, footprint: Footprint, guards: Sequence[Guard] = (), *, is_kernel: bool = False
    ) -> None:
        number = stream.clock[stream] = self.now(stream).get(stream, 0) + 1
        # Whatever is unordered with earlier work in this stream is so with this too, so a loop's last round is enough.
        kept = (x for x in stream.running if x.guards != guards or not footprint.repeats(x.footprint))
        stream.running = collections.deque(kept, _REMEMBERED)
        stream.running.append(Work(number, footprint._replace(cure=self._cure), guards))
        stream.kernel = number if is_kernel else stream.kernel
        self._busy[stream] = None

    def order(self, stream: Stream, after: Clock) -> None:
        _join(stream.clock, after)
        self._busy[stream] = None

    def wait(self, clock: Clock) -> None:
        """The host waits. All that it issues afterwards comes after this work too, so the work is forgotten."""
        for stream in list(self._busy):
            while stream.running and stream.running[0].number <= clock.get(stream, 0):
                stream.running.popleft()
            if not stream.running:
                del self._busy[stream]

    def wait_for(self, stream: Stream) -> None:
        self.wait(self.now(stream))

    def all_work(self) -> Clock:
        return {stream: stream.clock.get(stream, 0) for stream in self._busy}

    def wait_for_all(self) -> None:
        self.wait(self.all_work())

    def forget(self, freed: range) -> None:
        """Drops what running work has done to these addresses, which another array may get."""
        for stream in self._busy:
            for place, work in enumerate(list(stream.running)):
                kept = tuple(piece for piece in work.footprint.pieces if not piece.starts_in(freed))
                stream.running[place] = work._replace(footprint=work.footprint._replace(pieces=kept))

    def guards(self) -> list[Guard]:
        return [guard for stream in self._busy for work in stream.running for guard in work.guards]
