"""A spec kernel's named barriers, and its roles: warps that run different functions, and take turns at barriers."""

import contextvars
from collections.abc import Callable, Sequence

import numpy as np

from workbench.core.dtypes import I32, NDArray
from workbench.core.targets import WARP_SIZE
from workbench.emulator.lanes.frames import call_kernel
from workbench.emulator.lanes.state import FLOW, Chunk, Flow, union
from workbench.emulator.lanes.stepping import offer_stop
from workbench.emulator.lanes.value import Operand, Value, as_value
from workbench.emulator.sanitizer.events import state as m

BARRIERS = 16


class Barriers:
    """Each block's named barriers. They count warps, as the hardware does, and warps that have exited do not count."""

    def __init__(self, chunk: Chunk) -> None:
        self._chunk = chunk
        self._arrived = np.zeros((BARRIERS, chunk.shape[0]), int)
        self._phase = np.zeros_like(self._arrived)
        self._stalls = 0  # consecutive turns in which a role only waited; a full round of them is a deadlock
        self._roles = 0

    def arrive(self, flow: Flow, barrier: Operand, threads: int | None, *, wait: bool) -> None:
        chunk = self._chunk
        if threads is not None and (threads <= 0 or threads % WARP_SIZE):
            raise ValueError(f"a barrier counts whole warps, so it cannot wait for {threads} threads.")
        warps = np.asarray(flow.active.any(axis=2))
        self._require_present(flow, warps[..., None])
        numbers = self._numbers(flow, as_value(barrier, I32))
        arriving = np.zeros_like(self._arrived)  # warps, by barrier and block
        np.add.at(arriving, (numbers[warps], warps.nonzero()[0]), 1)
        if watcher := chunk.watcher:
            if watcher.stepper:
                offer_stop(flow, watcher.stepper)
            watcher.count(flow.active)
            watcher.trace("barrier" if wait else "arrive", flow.active, numbers[..., None])
            self._meet(warps, m.ARRIVE, numbers)
        self._arrived += arriving
        fills = -(-self._arrived // self._expected(threads))  # phases until the last of these warps is released
        due = np.where(arriving, self._phase + fills, 0)

        def waiting() -> NDArray:
            blocks: NDArray = np.asarray((self._settle(arriving > 0, threads) < due).any(axis=0))[:, None, None] & wait
            if flow.pause is None and blocks.any():
                self._require_present(flow, blocks)
            return blocks & flow.active if blocks.any() else blocks

        what = (
            f"barrier {numbers[warps][0] if warps.any() else 0} never fills: all threads are waiting or have "
            "ended. Check that the arrivals match, and let a role with no more barriers to meet call w.exit()."
        )
        self.wait_while(flow, waiting, what)
        if wait:
            self._meet(warps, m.PASS, numbers)

    def leave(self, flow: Flow) -> None:
        """Counts lanes that exit as having arrived at the block's next barrier."""
        self._meet(np.asarray(flow.active.any(axis=2)), m.ARRIVE, np.zeros(self._chunk.shape[:2], int))

    def wait_while(self, flow: Flow, waiting: Callable[[], NDArray], never: str) -> None:
        """Lets the other roles run for as long as any lane is waiting."""
        self.note_progress()
        while (lanes := waiting()).any():
            if flow.pause is None or self._stalls > self._roles:
                raise self._chunk.fault("deadlock", never, lanes.argmax())
            self._stalls += 1
            flow.pause(False)
        self.note_progress()

    def note_progress(self) -> None:
        self._stalls = 0

    def _meet(self, warps: NDArray, what: int, numbers: NDArray) -> None:
        if self._chunk.watcher and self._chunk.check:
            phases = np.take_along_axis(self._phase.T, numbers, axis=1)
            self._chunk.watcher.event(warps, what, numbers, phases, m.ALL_LANES, what == m.PASS)

    def _numbers(self, flow: Flow, barrier: Value) -> NDArray:
        """The number of the barrier that each warp names."""
        flow.require_defined(barrier.undefined, m.TO_OPERAND)
        numbers = self._chunk.spread(barrier.data)
        first = np.take_along_axis(numbers, flow.active.argmax(axis=2)[..., None], axis=2)
        if (wrong := flow.active & ((numbers != first) | (numbers < 0) | (numbers >= BARRIERS))).any():
            raise ValueError(f"barriers run from 0 to 15, and a warp's lanes must agree, not {numbers[wrong][0]}.")
        return np.asarray(first[..., 0].clip(0, BARRIERS - 1))

    def _expected(self, threads: int | None) -> NDArray | int:
        return threads // WARP_SIZE if threads else np.maximum(self._chunk.live.any(axis=2).sum(axis=1), 1)

    def _settle(self, barriers: NDArray, threads: int | None) -> NDArray:
        """Completes the phases of those `barriers` that have filled, and returns every barrier's phase."""
        expected = self._expected(threads)
        filled = self._arrived // expected * barriers
        self._arrived -= filled * expected
        self._phase += filled
        return self._phase

    def _require_present(self, flow: Flow, among: NDArray) -> None:
        if (absent := among & self._chunk.live & ~flow.active).any():
            what = (
                "this thread is masked off while others of its block wait at a barrier. Move the barrier out of the "
                "branch or loop, let the thread w.exit(), or give its warp a role with w.roles(...)."
            )
            raise self._chunk.fault("divergent_barrier", what, absent.argmax())

    def run_roles(self, flow: Flow, roles: Sequence[tuple[Callable[[], object], NDArray]]) -> None:
        """Runs each function on its lanes as a coroutine, which yields where it waits, until all have returned."""
        from greenlet import getcurrent, greenlet

        if flow.pause:
            raise TypeError("roles do not nest. List them all in one w.roles(...).")
        scheduler = getcurrent()

        def pause(busy: bool) -> None:
            self._stalls *= not busy
            scheduler.switch()

        running = []
        for function, lanes in roles:
            context = contextvars.copy_context()
            context.run(FLOW.set, Flow(self._chunk, lanes, pause))
            running.append(role := greenlet(lambda function=function: call_kernel(function)))
            role.gr_context = context
        self._roles = len(running)
        try:
            while running:
                running[0].switch()
                role = running.pop(0)
                if role.dead:
                    self._stalls = 0
                else:
                    running.append(role)
        finally:
            for role in running:
                role.throw()
        flow.parked = union(flow.parked, ~self._chunk.live)
        flow.activate(flow.active)
