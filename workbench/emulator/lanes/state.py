"""The state of a running spec kernel, apart from its variables: the resident blocks, and the active lanes."""

import contextvars
from collections.abc import Callable
from dataclasses import dataclass
from typing import SupportsInt

import numpy as np

from workbench.core.dtypes import NDArray
from workbench.core.errors import FaultKind, KernelFault
from workbench.core.launch import Geometry
from workbench.core.layouts import ceil_div
from workbench.core.targets import WARP_SIZE, Target
from workbench.emulator.lanes.copies import Copies
from workbench.emulator.lanes.frames import kernel_lines
from workbench.emulator.lanes.watcher import Watcher
from workbench.emulator.machine.faults import kernel_fault
from workbench.emulator.sanitizer.events import state as m


def union(first: NDArray | None, second: NDArray | None) -> NDArray | None:
    """Combines two masks of lanes, or two arrays of undefined marks. None stands for an empty one."""
    return second if first is None or first is second else first if second is None else np.maximum(first, second)


class Chunk:
    """A group of blocks that run in lockstep. Every per-lane array has the shape (blocks, warps, 32)."""

    def __init__(self, geometry: Geometry, blocks: NDArray, target: Target, watcher: Watcher | None) -> None:
        self.geometry, self.blocks, self.target, self.watcher = geometry, blocks, target, watcher
        self.check = bool(watcher and watcher.check)
        self.shape = (len(blocks), ceil_div(geometry.block.size, WARP_SIZE), WARP_SIZE)
        self.threads = np.arange(self.shape[1] * WARP_SIZE, dtype=np.int32).reshape(self.shape[1:])
        self.live = self.spread(self.threads < geometry.block.size)  # lanes that exist and have not exited
        self.suspect_loops = 0  # loops that are suspected of spinning
        self.digest = 0  # a hash of the values and addresses made while any loop is suspected
        self.reads = 0
        self.copies = Copies(watcher)

    def spread(self, data: NDArray | np.generic) -> NDArray:
        if data.shape == self.shape:
            return data  # type: ignore[return-value]
        full = np.empty(self.shape, data.dtype)
        full[...] = data
        return full

    def fingerprint(self, data: NDArray | np.generic) -> None:
        self.digest += hash(data.tobytes())

    def mark(self, lanes: NDArray, kind: int) -> NDArray | None:
        """Marks `lanes` as undefined. The result is 0 in the other lanes, and in these a number for the origin."""
        return lanes * np.uint8(self.watcher.origin(kind)) if self.watcher and self.check and lanes.any() else None

    def fault(self, kind: FaultKind, what: str, lane: SupportsInt) -> KernelFault:
        """Makes a fault at the kernel's current line. `lane` is a flat index into the whole chunk."""
        resident, thread = divmod(int(lane), self.threads.size)
        block_idx = self.geometry.grid.unravel(int(self.blocks[resident]))
        return kernel_fault(kind, what, kernel_lines(), block_idx, self.geometry.block.unravel(thread))


@dataclass
class Loop:
    broken: NDArray | None = None
    continued: NDArray | None = None


class Flow:
    """One thread of control through a chunk: the kernel itself, or one of its roles."""

    def __init__(self, chunk: Chunk, active: NDArray, pause: Callable[[bool], None] | None = None) -> None:
        self.chunk, self.members = chunk, active
        self.pause = pause  # yields to the other roles; pass True if this one is busy, and False if it is blocked
        self.loops: list[Loop] = []
        self.parked: NDArray | None = None  # lanes that have exited, or left a round of an enclosing loop
        # For `otherwise`: the lanes that reached the last branch, and those that took it.
        self.passed_over: tuple[NDArray, NDArray] | None = None
        self.activate(active)

    def activate(self, lanes: NDArray) -> None:
        self.active = active = lanes if self.parked is None else lanes & ~self.parked
        self.count = count = np.count_nonzero(active)
        self.whole = count == active.size
        self.passed_over = None
        self.outside = None  # the undefined mask of a value made now: inactive lanes do not compute it
        if self.chunk.check and not self.whole:
            self.outside = self.chunk.mark(self.chunk.live & ~self.active, m.MASKED)

    def require_whole_warps(self, operation: str) -> None:
        if not self.whole and (absent := self.active.any(axis=2, keepdims=True) & ~self.active).any():
            what = f"{operation} needs all 32 lanes of a warp, but this one is masked off, has exited or is absent."
            raise self.chunk.fault("bad_shuffle", what, absent.argmax())

    def require_defined(self, undefined: NDArray | None, use: int) -> None:
        if undefined is not None and self.chunk.watcher and (used := undefined * self.active).any():
            self.chunk.watcher.used_undefined(used, use)

    def sync_lanes(self) -> None:
        if self.chunk.watcher:
            self.chunk.watcher.sync_lanes(self.active, self.chunk.live)

    def count_instruction(self, multiply_adds: int = 0) -> None:
        if self.chunk.watcher:
            self.chunk.watcher.count(self.active, multiply_adds)


FLOW: contextvars.ContextVar[Flow] = contextvars.ContextVar("a running spec kernel, which per-lane values need")
current_flow = FLOW.get  # outside a kernel, this raises a LookupError that shows the variable's name
