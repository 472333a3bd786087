"""Repeating a call on a GPU at once. Checking and planning take a hundred microseconds, and a launch takes four.

A call here is `(a, b, out, more)`, where `more` is a tuple of any further operands, such as a bias. The first two are
spelled out, since a loop over them would add a tenth to the time of a call.
"""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from workbench.core.launch import Schedule
from workbench.core.layouts import VECTOR_BYTES, Layout, Scalar
from workbench.emulator.sanitizer.watch import Check
from workbench.gpu.launcher import Launcher
from workbench.ops.problem import Operation
from workbench.ops.scaled import Scaled, flattened
from workbench.runtime.arrays import library_of
from workbench.runtime.arrays.base import GLANCES, Array, scalar_bits

MAX_KEYS = 4096  # for each thread
MAX_ALIKE = 16  # replays under one key

Replay = Callable[[Any, Any, Any, tuple[Any, ...]], Any]
InFull = Callable[[Any, Any, Any, tuple[Any, ...], Any, Check], tuple[Any, Replay | None]]  # with options


class Clashes(NamedTuple):
    """The distances in bytes from an input to the output at which the two overlap."""

    distances: range
    in_place: int | None  # the one at which the output is that very input, if the operation allows that

    def include(self, distance: int) -> bool:
        return distance != self.in_place and distance in self.distances


def clashes(operation: Operation, source: Array, out: Array) -> Clashes:
    if isinstance(source.layout, Scalar):
        return Clashes(range(0), None)
    now = out.address - source.address
    theirs, ours = source.byte_span, out.byte_span
    is_alike = operation.in_place and source.layout.broadcast_to(out.layout.shape) == out.layout
    return Clashes(range(now + theirs.start - ours.stop + 1, now + theirs.stop - ours.start), 0 if is_alike else None)


def _alignment_test(layout: Layout) -> tuple[int, int]:
    """`(mask, value)`, such that `address & mask == value` at exactly this alignment."""
    if isinstance(layout, Scalar):
        return 0, 0
    return (2 * layout.alignment - 1) % VECTOR_BYTES, layout.alignment % VECTOR_BYTES


def replay_of(operation: Operation, schedule: Schedule, launcher: Launcher, arrays: Sequence[Array]) -> Replay:
    """Repeats a call on arrays that look the same. It returns None if their addresses call for other launches."""
    *inputs, result = arrays
    library, device = result.library, launcher.gpu.index
    new_out = library.allocator(operation.result(*(array.layout for array in inputs)), device)
    new_scratch = [library.allocator(layout, device) for layout in schedule.scratch]
    (a_clashes, a_in_place), (b_clashes, b_in_place), *more_clashes = (clashes(operation, x, result) for x in inputs)
    (a_mask, a_value), (b_mask, b_value), *more_tests, (out_mask, out_value) = (
        _alignment_test(x.layout) for x in arrays
    )
    point_at, launch = launcher.point_at, launcher.launch
    address_of, current_stream, mark_written = library.address_of, library.current_stream, library.mark_written
    b_address_of = scalar_bits if isinstance(inputs[1].layout, Scalar) else address_of

    def replay(a: Any, b: Any, out: Any, more: tuple[Any, ...]) -> Any:
        a_at, b_at = address_of(a), b_address_of(b)
        if a_at & a_mask != a_value or b_at & b_mask != b_value:
            return None
        more_at = more and [*map(address_of, more)]
        if more and any(at & mask != value for at, (mask, value) in zip(more_at, more_tests, strict=True)):
            return None
        if out is None:
            to = address_of(out := new_out())
        else:
            to = address_of(out)
            if (
                to & out_mask != out_value
                or a_in_place != to - a_at in a_clashes
                or b_in_place != to - b_at in b_clashes
            ):
                return None
            if more and any(each.include(to - at) for at, each in zip(more_at, more_clashes, strict=True)):
                return None
            mark_written(out)
        if new_scratch or more:
            scratch = [allocate() for allocate in new_scratch]
            point_at(a_at, b_at, *more_at, to, *map(address_of, scratch))
        else:
            point_at(a_at, b_at, to)
        launch(current_stream(device))
        return out

    return replay


class Replays(threading.local):
    """The calls that this thread can repeat. Each is a test that recognises its operands, and its replay."""

    def __init__(self) -> None:
        self._known: dict[Hashable, list[tuple[Callable[..., bool], Replay]]] = {}
        self.latest: tuple[Callable[..., bool], Replay] | None = None  # A plan tries this before any look-up.

    def call(
        self, options: Hashable, a: Any, b: Any, out: Any, more: tuple[Any, ...], in_full: InFull, check: Check
    ) -> Any:
        if type(a) is Scaled or type(b) is Scaled:
            return self._call_scaled(options, a, b, out, more, in_full, check)
        try:
            key = options, a.shape, getattr(b, "shape", None)
            known = self._known.get(key, ())
        except (AttributeError, TypeError, RuntimeError):  # The full path knows what to say of an unusual argument.
            return in_full(a, b, out, more, options, check)[0]
        for entry in known:
            if entry[0](a, b, out, more) and (result := entry[1](a, b, out, more)) is not None:
                self.latest = entry
                return result
        result, replay = in_full(a, b, out, more, options, check)
        if replay and all(type(operand) in GLANCES for operand in (a, b, out, *more)):
            if len(self._known) >= MAX_KEYS:
                self._known.clear()
            self.latest = library_of(a).recogniser(a, b, out, more), replay
            self._known[key] = [self.latest, *known][:MAX_ALIKE]
        return result

    def _call_scaled(
        self, options: Hashable, a: Any, b: Any, out: Any, more: tuple[Any, ...], in_full: InFull, check: Check
    ) -> Any:
        """Repeats the call on the plain arrays that the operands hold."""

        def as_given(*_: Any) -> tuple[Any, Replay | None]:
            return in_full(a, b, out, more, options, check)

        lhs, rhs, *rest = flattened(a, b, *more)
        key = options, getattr(a, "form", None), getattr(b, "form", None)
        result = self.call(key, lhs, rhs, out, tuple(rest), as_given, check)
        self.latest = None  # Its test would not see the blocks.
        return result
