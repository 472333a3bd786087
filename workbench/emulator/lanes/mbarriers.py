"""An mbarrier of a spec kernel, and the bulk copies that signal it."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from workbench.core.dtypes import I32, I64, NDArray
from workbench.core.targets import WARP_SIZE
from workbench.emulator.lanes.barriers import Barriers
from workbench.emulator.lanes.state import Chunk, Flow, current_flow
from workbench.emulator.lanes.value import Operand, as_value
from workbench.emulator.lanes.watcher import lane_masks
from workbench.emulator.machine import mbarriers
from workbench.emulator.machine.boxes import Load
from workbench.emulator.sanitizer.events import state as m
from workbench.emulator.sanitizer.events.batches import bulk_copy


class _Started(NamedTuple):
    lane: int  # in the chunk
    copy: Load
    site: int


class MBarrier:
    """An mbarrier in each block. A phase ends after `count` arrivals, and all the bytes that those announced."""

    def __init__(self, chunk: Chunk, barriers: Barriers, count: int, number: int) -> None:
        if not 1 <= count <= mbarriers.MAX_COUNT:
            raise ValueError(f"an mbarrier counts 1 to {mbarriers.MAX_COUNT:,} arrivals, not {count}.")
        self._chunk, self._barriers, self._gate = chunk, barriers, m.FIRST_MBARRIER_GATE + number
        self._words = np.full((chunk.shape[0], 1, 1), mbarriers.word_of(count, count, 0, 0), np.int64)
        self._hosts = self._words.ctypes.data + 8 * np.arange(len(self._words))[:, None, None]
        self._copies: list[_Started] = []

    def arrive(self, expect_bytes: Operand = 0) -> None:
        """Each active lane arrives once, and adds `expect_bytes` to the bytes that the phase waits for."""
        flow, size = current_flow(), as_value(expect_bytes, I64)
        flow.require_defined(size.undefined, m.TO_OPERAND)
        self._meet(flow, m.ARRIVE, "arrive")
        hosts, sizes = (self._hosts * flow.active).ravel(), self._chunk.spread(size.data).ravel()
        self._require_in_range(mbarriers.update_all(hosts, 1, sizes))
        self._barriers.note_progress()

    def wait(self, parity: Operand) -> None:
        """Waits until the phase with this parity is over.

        A new mbarrier is in phase 0, so a wait for parity 1 passes.
        """
        flow, awaited = current_flow(), as_value(parity, I32)
        flow.require_defined(awaited.undefined, m.TO_OPERAND)

        def waiting() -> NDArray:
            while (lanes := flow.active & (mbarriers.phase_of(self._words) == awaited.data & 1)).any() and self._copies:
                self._finish(self._copies.pop(0))
            return np.asarray(lanes)

        self._barriers.wait_while(flow, waiting, "this mbarrier's phase never ends. Check its arrivals and its bytes.")
        self._meet(flow, m.PASS, "wait")

    def start_copies(self, flow: Flow, copies: Mapping[int, Load]) -> None:
        """Starts bulk copies that signal this mbarrier. Their keys are the lanes that issue them."""
        site = self._chunk.watcher.site() if self._chunk.watcher else 0
        for lane, copy in copies.items():
            self._copies.append(_Started(lane, copy, site))
            self._watch(self._copies[-1], m.PENDING)
        self._meet(flow, m.ARRIVE)
        self._barriers.note_progress()

    def _finish(self, started: _Started) -> None:
        lane, copy, _ = started
        block = lane // self._chunk.threads.size
        if watcher := self._chunk.watcher:
            warp = np.arange(len(watcher.warps)) == lane // WARP_SIZE
            watcher.event(warp, m.SIGNAL, self._gate, mbarriers.phase_of(self._words[block]))
        self._watch(started, m.COMPLETES | m.BY_SIGNAL)
        copy.carry_out()
        self._require_in_range(-1 if mbarriers.complete_bytes(int(self._hosts[block, 0, 0]), copy.size) else lane)

    def _watch(self, started: _Started, how: int) -> None:
        if watcher := self._chunk.watcher:
            warp, lane = divmod(started.lane, WARP_SIZE)
            bulk_copy(watcher.warps[warp], lane, *started.copy.pieces(), how, started.site)
            watcher.review()

    def _meet(self, flow: Flow, what: int, op: str | None = None) -> None:
        if watcher := self._chunk.watcher:
            phases = np.broadcast_to(mbarriers.phase_of(self._words)[..., 0], self._chunk.shape[:2])
            details = watcher.site() << 8 if what == m.ARRIVE else 0
            watcher.event(flow.active.any(axis=2), what, self._gate, phases, lane_masks(flow.active), details)
            watcher.count(flow.active)
            if op:
                watcher.trace(op, flow.active, self._gate)

    def _require_in_range(self, lane: int) -> None:
        if lane >= 0:
            what = "a count of this mbarrier has left the range 0 to 2**20 - 1."
            raise self._chunk.fault("uninitialized", what, lane)
