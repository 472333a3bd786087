"""What a launch on the CPU is asked to watch, and what it saw. Importing this loads no native code."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from workbench.core.dtypes import NDArray
from workbench.core.errors import KernelFault
from workbench.core.layouts import Layout
from workbench.emulator.machine.faults import SourceLine
from workbench.emulator.sanitizer.footprint import ALONE, Footprint, Overlap

ALLOWABLE = ("race", "uninitialized", "out_of_bounds", "bad_shuffle", "divergent_barrier")
MAX_TRACE = 2**21  # records

Check = bool | Literal["strict"]
Lines = tuple[SourceLine, ...]  # a site's own line, and then the calls that led to it


class Paused(Protocol):
    """One block of a launch, while the debugger has stopped it."""

    lines: Lines
    active: NDArray  # for each thread: whether it has stopped here

    def shared(self) -> Mapping[str, NDArray]: ...

    def tensor_memory(self) -> NDArray | None: ...

    def values(self, line: int | None) -> Mapping[str, NDArray]: ...


class Stepper(Protocol):
    """The debugger, as a launch sees it. `block` is the flat index of the block to stop."""

    block: int

    def stops_at(self, lines: Lines, barrier: bool) -> bool: ...

    def ask_again(self) -> bool:
        """Says that the program has no such stop. Returns whether the user has asked for another stop."""

    def pause(self, paused: Paused) -> None:
        """Hands the block to the user, and returns when the launch is to go on."""


class Supervisor(Protocol):
    """Decides for a launch that comes from a user's own code, which passes none of our keywords."""

    def allows(self, kind: str, places: Sequence[tuple[str, int]]) -> bool: ...

    def meter(self, steps: int, expected: int) -> None:
        """Hears how many steps the launch has taken, and how many it will take at this rate. It may raise."""


class Watchpoint(NamedTuple):
    """As `trace=`, this keeps only the last write to one byte of an argument, however long the launch is."""

    address: int  # on the host


@dataclass(frozen=True)
class Watch:
    check: bool = False
    allow: Mapping[str, frozenset[int]] = field(default_factory=dict)
    count: bool = False
    trace: bool | Watchpoint | Sequence[int] = False  # or the flat indices of the blocks to trace
    stepper: Stepper | None = None
    supervisor: Supervisor | None = None
    strict: bool = False  # With `check`: it also reports what breaks only the letter of the manual.
    overlap: Overlap = ALONE

    def __bool__(self) -> bool:
        return bool(self.check or self.allow or self.count or self.trace is not False or self.stepper)

    @property
    def forgives(self) -> bool:
        """Whether a load from out of bounds is passed to the monitor. Otherwise it faults at once."""
        return self.check or "out_of_bounds" in self.allow

    def allows(self, kind: str, lines: Iterable[int], places: Sequence[tuple[str, int]]) -> bool:
        if self.supervisor and kind in ALLOWABLE and self.supervisor.allows(kind, places):
            return True
        return not self.allow.get(kind, frozenset()).isdisjoint(lines)


class Observations(NamedTuple):
    counters: Sequence[tuple[Lines, Mapping[str, int]]] | None = None  # for each site that ran
    trace: NDArray | None = None
    allowed: Sequence[KernelFault] = ()
    shadow_bytes: int = 0
    arrays: tuple[tuple[str, Layout], ...] = ()  # the arrays that a trace may name
    last_write: str = ""  # a description of the last write to a watchpoint
    in_any_order: bool = False  # The sanitizer has shown that no order of blocks and warps changes the result.
    footprint: Footprint = Footprint()


def check_level(check: Any) -> Check:
    if isinstance(check, str) and check != "strict":
        raise ValueError(f'check is True, False or "strict", not {check!r}.')
    return "strict" if isinstance(check, str) else bool(check)


def allowed_lines(allow: Any) -> dict[str, frozenset[int]]:
    if allow is None:
        return {}
    try:
        lines = {
            kind: frozenset(map(operator.index, given if isinstance(given, Iterable) else [given]))
            for kind, given in allow.items()
        }
    except (AttributeError, TypeError):
        raise TypeError(f'allow maps fault kinds to line numbers, as in {{"race": [12]}}, not {allow!r}.') from None
    if unknown := [kind for kind in lines if kind not in ALLOWABLE]:
        raise ValueError(f"allow cannot name {unknown[0]!r}. A kernel can go on after: {', '.join(ALLOWABLE)}.")
    return lines
