"""Reports a spec kernel's events to the sanitizer's monitor, for all warps of a chunk at once."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.core.dtypes import NDArray
from workbench.core.targets import WARP_SIZE
from workbench.emulator.lanes.frames import kernel_frames, kernel_lines
from workbench.emulator.machine.memory import Region
from workbench.emulator.sanitizer.events import batches
from workbench.emulator.sanitizer.events import state as m
from workbench.emulator.sanitizer.monitor import Monitor
from workbench.emulator.sanitizer.watch import Lines

_SHARE_OF_GRACE = 2**-14  # for each event while a fault is held


class Sites:
    """Numbers the places where events happen. A site is a stack of the kernel's Python lines."""

    def __init__(self) -> None:
        self.lines: list[Lines] = []
        self._by_lines: dict[Lines, int] = {}
        self._by_frames: dict[tuple[Any, ...], int] = {}

    def here(self) -> int:
        key = tuple([(frame.f_code, frame.f_lasti) for frame in kernel_frames()])
        if key not in self._by_frames:
            self._by_frames[key] = self._by_lines.setdefault(lines := kernel_lines(), len(self.lines))
            self.lines += [lines] * (len(self._by_lines) - len(self.lines))
        return self._by_frames[key]


def lane_masks(lanes: NDArray) -> NDArray:
    """Packs each warp's 32 booleans into one integer."""
    return np.packbits(lanes, axis=-1, bitorder="little").view("<u4").astype(np.int64).ravel()


class Watcher:
    def __init__(self, monitor: Monitor, sites: Sites, most_blocks: int) -> None:
        self.monitor, self._sites, self._state = monitor, sites, monitor.state
        watch = monitor.watch
        self.check, self.stepper = watch.check, watch.stepper
        self._counts, self._traces = watch.count, watch.trace is not False
        self._resident = monitor.warps(most_blocks)
        self.warps = self._resident.addresses
        self.arrays: list[tuple[Region, NDArray]] = []  # shared and local, with their marks
        self._marks: dict[tuple[int, int], int] = {}

    def begin(self, positions: Sequence[int], blocks: NDArray) -> None:
        per_block = self.monitor.agents.per_block
        self.warps = self._resident.addresses[: len(blocks) * per_block]
        everyone = np.ones(len(self.warps), bool)
        self.event(everyone, m.BEGIN, np.repeat(positions, per_block), np.repeat(blocks, per_block))

    def end(self, positions: Sequence[int]) -> None:
        self.monitor.ended(positions)
        if self.arrays:
            self.monitor.areas.forget_all_but_arguments()
            self.arrays.clear()

    def add(self, region: Region) -> None:
        marks = np.full(region.host.size + m.LANE_BYTES if self.check else 0, m.NEVER_WRITTEN, np.uint8)
        self.arrays.append((region, marks))
        self.monitor.areas.add(region, marks.ctypes.data * self.check)
        self.monitor.areas.publish()

    def site(self) -> int:
        site = self._sites.here()
        self.monitor.know_sites(len(self._sites.lines))
        return site

    def review(self, stray: str = "") -> None:
        if self._state["attention"]:
            self.monitor.review(lambda: stray)
        self.monitor.spend(_SHARE_OF_GRACE)

    def event(self, warps: Any, what: int, a: Any = 0, b: Any = 0, c: Any = 0, d: int = 0) -> None:
        """Reports an event for the chosen warps. `a`, `b` and `c` are each one number, or have one for each warp."""
        operands = np.empty((3, len(self.warps)), np.int64)
        operands[0], operands[1], operands[2] = np.ravel(a), np.ravel(b), np.ravel(c)
        batches.event_all(self.warps, warps.ravel(), what, operands, d)
        self.review()

    def sync_lanes(self, active: NDArray, live: NDArray) -> None:
        if self.check:
            self.event(active.any(axis=2), m.SYNC_LANES, lane_masks(active), ~(live & ~active).any(axis=2))

    def load(self, addresses: NDArray, bits: NDArray, how: int, stray: str = "") -> NDArray | None:
        """Reports a load, where `bits` has a row for each element of a vector. Returns the undefined marks, if any."""
        return self._access(addresses, bits, np.zeros(bits.shape, np.uint8), how, stray)

    def store(self, addresses: NDArray, bits: NDArray, undefined: Sequence[NDArray | None], how: int) -> None:
        marks = np.zeros(bits.shape, np.uint8)
        for row, mask in enumerate(undefined):
            if mask is not None:
                marks[row], how = mask.ravel(), how | m.MARKED
        self._access(addresses, bits, marks, how | m.WRITE)

    def _access(self, addresses: NDArray, bits: NDArray, marks: NDArray, how: int, stray: str = "") -> NDArray | None:
        marked = batches.access_all(self.warps, addresses, bits[..., None].view(np.uint8), marks, how, self.site())
        self.review(stray)
        return marks if marked else None

    def origin(self, kind: int) -> int:
        """The mark for the undefined values that this line makes."""
        if (key := (kind, self.site())) not in self._marks:
            self._marks[key] = batches.one_event(self.warps[0], m.ORIGIN, *key, 0, 0)
        return self._marks[key]

    def used_undefined(self, undefined: NDArray, use: int) -> None:
        """Reports a use of undefined values. The marks in `undefined` must be 0 in inactive lanes."""
        marks, site = undefined.ravel(), self.site()
        for lane in sorted(np.unique(marks, return_index=True)[1].tolist()):
            if marks[lane]:
                warp, note = self.warps[lane // WARP_SIZE], m.UNDEFINED | use << 8
                batches.one_event(warp, m.NOTE, note, site, lane % WARP_SIZE, int(marks[lane]))
        self.review()

    def count(self, active: NDArray, multiply_adds: int = 0) -> None:
        """Counts one instruction for each warp that has an active lane."""
        if self._counts:
            warps = int(np.count_nonzero(active.any(axis=2)))
            batches.tally(
                self.monitor.address, self.site(), warps, int(np.count_nonzero(active)), warps * multiply_adds
            )

    def trace(self, op: str, active: NDArray, details: Any = 0) -> None:
        if self._traces:
            each = np.broadcast_to(details, active.shape).astype(np.int64).ravel()
            batches.trace_all(self.warps, lane_masks(active), m.TRACED.index(op), self.site(), each)
            self.review()
