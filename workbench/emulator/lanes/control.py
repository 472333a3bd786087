"""Divergence: branches, loops and exits, as masks over lanes that all run in lockstep."""

import sys
from collections.abc import Callable, Iterator

from workbench.core.dtypes import NDArray
from workbench.emulator.lanes.frames import AllExited
from workbench.emulator.lanes.source import require_maskable
from workbench.emulator.lanes.state import Flow, Loop, current_flow, union
from workbench.emulator.lanes.value import Operand, decide

MAX_ROUNDS = 2**20  # of one `while_` loop
MAX_REPEATS = 2**10  # identical rounds in a row, after which a loop counts as spinning
_FIRST_SPIN_CHECK = 64


class Branch:
    def __init__(self, flow: Flow, lanes: NDArray, *, is_else: bool = False) -> None:
        self._flow, self._lanes, self._is_else = flow, lanes, is_else
        self._made_among = flow.active

    def __enter__(self) -> bool:
        """Returns whether any lane takes the branch. The kernel may skip the body if none does, to save time."""
        require_maskable(sys._getframe(1))
        self._before = before = self._flow.active
        self._flow.activate(self._lanes if before is self._made_among else self._lanes & before)
        return bool(self._flow.count)

    def __exit__(self, *_: object) -> None:
        self._flow.activate(self._before)
        self._flow.passed_over = None if self._is_else else (self._before, self._lanes)

    def __bool__(self) -> bool:
        raise TypeError("a branch is a context manager: write `with w.where(...):`, not `if w.where(...):`.")


def otherwise(flow: Flow) -> Branch:
    if flow.passed_over is None:
        raise TypeError("`with w.otherwise():` must come straight after a `with w.where(...):` block.")
    before, taken = flow.passed_over
    return Branch(flow, before & ~taken, is_else=True)


class While:
    def __init__(self, condition: Callable[[], Operand]) -> None:
        self._condition = condition

    def __iter__(self) -> Iterator[None]:
        require_maskable(sys._getframe(1))
        return rounds(self._condition)

    def __bool__(self) -> bool:
        raise TypeError("write `for _ in w.while_(...):`, not `while w.while_(...):`.")


def rounds(condition: Callable[[], Operand], advance: Callable[[], None] | None = None) -> Iterator[None]:
    """Yields once for each round of a loop, with the lanes whose condition has failed masked off.

    `advance` steps a counted loop, which must end, so it gets no spin detector.
    """
    flow = current_flow()
    entry, loop = flow.active, Loop()
    watch = None if advance else _SpinDetector(flow)
    flow.loops.append(loop)
    try:
        while (staying := decide(flow, condition())).any():
            flow.activate(staying)
            yield
            _unpark(flow, loop.continued)
            loop.continued = None
            flow.activate(staying)
            if not flow.count:
                break
            if advance:
                advance()
            if watch:
                watch.after_round()
    finally:
        flow.loops.pop()
        _unpark(flow, union(loop.broken, loop.continued))
        flow.activate(entry)
        if watch:
            watch.stand_down()


class _SpinDetector:
    """Raises a fault for a `w.while_` loop that would never end.

    After 64 rounds, and at every doubling of that, it fingerprints the values and addresses that each round makes. A
    long run of equal fingerprints means that the loop is spinning.
    """

    def __init__(self, flow: Flow) -> None:
        self._flow = flow
        self._round = self._reads = self._repeats = 0
        self._next_check = _FIRST_SPIN_CHECK
        self._mark: int | None = None  # while comparing rounds: the chunk's digest at the start of this one
        self._last: int | None = None  # the previous round's fingerprint

    def after_round(self) -> None:
        flow, chunk = self._flow, self._flow.chunk
        self._round += 1
        if flow.pause:
            flow.pause(True)
        if self._mark is not None:
            chunk.fingerprint(flow.active)
            self._compare(chunk.digest - self._mark)
        elif self._round >= self._next_check:
            chunk.suspect_loops += 1
            self._mark, self._last, self._reads, self._repeats = chunk.digest, None, chunk.reads, 0
        if self._round >= MAX_ROUNDS:
            what = f"this loop has run {MAX_ROUNDS:,} rounds. If it does end, count it with w.range."
            raise chunk.fault("budget", what, flow.active.argmax())

    def _compare(self, this: int) -> None:
        chunk = self._flow.chunk
        if self._last not in (None, this):
            self.stand_down()
            return
        self._mark, self._last = chunk.digest, this
        self._repeats += 1
        if self._repeats < MAX_REPEATS:
            return
        if chunk.reads == self._reads:
            what = f"this loop has changed nothing in {MAX_REPEATS:,} rounds. Update what its condition tests."
            raise chunk.fault("budget", what, self._flow.active.argmax())
        what = (
            "this loop waits for memory that never changes. Spec blocks and lanes run in lockstep, so they cannot wait "
            "for each other, and warps can only as w.roles(...)."
        )
        raise chunk.fault("deadlock", what, self._flow.active.argmax())

    def stand_down(self) -> None:
        if self._mark is not None:
            self._flow.chunk.suspect_loops -= 1
            self._mark, self._next_check = None, 2 * self._round


def leave_loop(flow: Flow, *, for_good: bool) -> None:
    if not flow.loops:
        raise TypeError("w.break_() and w.continue_() need an enclosing w.range or w.while_ loop.")
    loop = flow.loops[-1]
    if for_good:
        loop.broken = union(loop.broken, flow.active)
    else:
        loop.continued = union(loop.continued, flow.active)
    _park(flow)


def leave_kernel(flow: Flow) -> None:
    flow.chunk.live = flow.chunk.live & ~flow.active
    if not (flow.chunk.live & flow.members).any():
        raise AllExited
    _park(flow)


def _park(flow: Flow) -> None:
    if flow.count:
        flow.parked = union(flow.parked, flow.active)
        flow.activate(flow.active)


def _unpark(flow: Flow, lanes: NDArray | None) -> None:
    if flow.parked is not None and lanes is not None:
        flow.parked = flow.parked & ~lanes
