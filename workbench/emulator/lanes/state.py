"""What a running spec kernel knows beside its variables: which cubes are resident, and which lanes are active."""

import contextlib
import contextvars
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import NamedTuple, SupportsInt

import numpy as np

from workbench.emulator.lanes.copies import Copies
from workbench.emulator.machine.faults import SourceLine, kernel_fault
from workbench.plan.dtypes import NDArray
from workbench.plan.errors import FaultKind, KernelFault
from workbench.plan.launch import Geometry
from workbench.plan.layouts import ceil_div
from workbench.plan.targets import PLANE, Target

_HERE = str(Path(__file__).parent)


class Origin(NamedTuple):
    """Where an undefined value came from."""

    kind: FaultKind
    what: str
    lines: tuple[SourceLine, ...]


class Chunk:
    """Cubes that run in lockstep. Every per-lane array has the shape (cubes, planes, 32)."""

    def __init__(self, geometry: Geometry, cubes: NDArray, target: Target, *, check: bool) -> None:
        self.geometry, self.cubes, self.target, self.check = geometry, cubes, target, check
        self.shape = (len(cubes), ceil_div(geometry.block.size, PLANE), PLANE)
        self.units = np.arange(self.shape[1] * PLANE, dtype=np.int32).reshape(self.shape[1:])
        self.live = self.spread(self.units < geometry.block.size)  # lanes that exist and have not exited
        self.tapers = 0  # loops that are suspected of spinning
        self.digest = 0  # of the values and addresses made while there are any
        self.reads = 0
        self.copies = Copies()
        self._origins: dict[Origin, int] = {}

    def spread(self, data: NDArray | np.generic) -> NDArray:
        if data.shape == self.shape:
            return data  # type: ignore[return-value]
        full = np.empty(self.shape, data.dtype)
        full[...] = data
        return full

    def tape(self, data: NDArray | np.generic) -> None:
        self.digest += hash(data.tobytes())

    def mark(self, lanes: NDArray, kind: FaultKind, what: str) -> NDArray | None:
        """An undefined mask for `lanes`: 0 where a value is defined, elsewhere the number of its origin."""
        if not self.check or not lanes.any():
            return None
        number = self._origins.setdefault(Origin(kind, what, kernel_lines()), len(self._origins) + 1)
        return lanes * np.uint16(number)

    def origin(self, number: int) -> Origin:
        return list(self._origins)[number - 1]

    def fault(self, kind: FaultKind, what: str, lane: SupportsInt, earlier: tuple[SourceLine, ...] = ()) -> KernelFault:
        """`lane` counts through the whole chunk."""
        cube, unit = divmod(int(lane), self.units.size)
        block, thread = self.geometry.grid.unravel(int(self.cubes[cube])), self.geometry.block.unravel(unit)
        return kernel_fault(kind, what, list(dict.fromkeys(earlier + kernel_lines())), block, thread)


@dataclass
class Loop:
    broken: NDArray | None = None
    continued: NDArray | None = None


class Flow:
    """One thread of control through a chunk: the kernel itself, or one of its roles."""

    def __init__(self, chunk: Chunk, active: NDArray, pause: Callable[[bool], None] | None = None) -> None:
        self.chunk, self.members = chunk, active
        self.pause = pause  # lets the other roles run; True if this one is busy, False if it is blocked
        self.loops: list[Loop] = []
        self.parked: NDArray | None = None  # lanes that have exited, or left a round of an enclosing loop
        self.passed_over: tuple[NDArray, NDArray] | None = None  # who came to, and who took, the branch just ended
        self.activate(active)

    def activate(self, lanes: NDArray) -> None:
        self.active = active = lanes if self.parked is None else lanes & ~self.parked
        self.count = count = np.count_nonzero(active)
        self.whole = count == active.size
        self.passed_over = None
        self.outside = None  # the undefined mask of a value made now: inactive lanes do not compute it
        if self.chunk.check and not self.whole:
            what = (
                "a value that was made while this lane was masked off. Declare it before the branch or loop, "
                "and assign with `name[...] = value` or `+=`"
            )
            self.outside = self.chunk.mark(self.chunk.live & ~self.active, "uninitialized", what)

    def require_whole_planes(self, operation: str) -> None:
        if not self.whole and (absent := self.active.any(axis=2, keepdims=True) & ~self.active).any():
            what = (
                f"{operation} needs all 32 lanes of a plane, but this one is masked off, has exited or does not exist."
            )
            raise self.chunk.fault("bad_shuffle", what, absent.argmax())

    def require_defined(self, undefined: NDArray | None, use: str) -> None:
        if undefined is not None and (wrong := self.active & (undefined != 0)).any():
            lane = int(wrong.argmax())
            origin = self.chunk.origin(int(undefined.flat[lane]))
            raise self.chunk.fault(origin.kind, f"{use} depends on {origin.what}.", lane, origin.lines)


FLOW: contextvars.ContextVar[Flow] = contextvars.ContextVar("a running spec kernel, which per-lane values need")
current_flow = FLOW.get  # outside a kernel, this raises a LookupError that shows the variable's name


class AllExited(BaseException):
    """Ends a kernel or role that has no lane left, even from a Python loop that never would."""


def call_kernel(function: Callable[..., object], *args: object, **constants: object) -> None:
    """Source lines are collected up to this frame."""
    with contextlib.suppress(AllExited):
        function(*args, **constants)


def kernel_lines() -> tuple[SourceLine, ...]:
    """The lines of the kernel and its helpers that are running now, innermost first."""
    lines = []
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not call_kernel.__code__:
        if not frame.f_code.co_filename.startswith(_HERE):
            lines.append(SourceLine(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
        frame = frame.f_back
    return tuple(lines) if frame else ()
