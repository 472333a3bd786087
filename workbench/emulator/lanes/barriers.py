"""Barriers, and roles: planes that run different functions and meet at barriers."""

import contextvars
from collections.abc import Callable, Sequence

import numpy as np

from workbench.emulator.lanes.state import FLOW, Chunk, Flow, call_kernel
from workbench.plan.dtypes import NDArray
from workbench.plan.targets import PLANE

BARRIERS = 16


class Barriers:
    """Each cube's named barriers. They count planes, as the hardware does, and planes that have exited do not count."""

    def __init__(self, chunk: Chunk) -> None:
        self._chunk = chunk
        self._arrived = np.zeros((BARRIERS, chunk.shape[0]), int)
        self._phase = np.zeros_like(self._arrived)
        self._stalls = 0  # turns that roles have spent waiting since one of them last got anywhere
        self._roles = 0

    def arrive(self, flow: Flow, barrier: int, units: int | None, *, wait: bool) -> None:
        chunk = self._chunk
        if not 0 <= barrier < BARRIERS or (units is not None and (units <= 0 or units % PLANE)):
            raise ValueError(f"barriers run from 0 to 15 and count whole planes, so not {barrier} with {units} units.")
        planes = np.asarray(flow.active.any(axis=2))
        self._require_present(flow, planes[..., None])
        arriving = planes.sum(axis=1)
        due = np.where(arriving > 0, self._phase[barrier] + 1, 0)
        self._arrived[barrier] += arriving
        self._stalls = 0
        while (waiting := self._settle(barrier, units) < due).any() and wait:
            if flow.pause is None:
                self._require_present(flow, waiting[:, None, None])
            if flow.pause is None or self._stalls > self._roles:
                what = (
                    f"barrier {barrier} never fills: every role is waiting or has ended. Check that the arrivals "
                    "match, and let a role that has no more barriers to meet call w.exit()."
                )
                raise chunk.fault("deadlock", what, (flow.active & waiting[:, None, None]).argmax())
            self._stalls += 1
            flow.pause(False)
        self._stalls = 0

    def _settle(self, barrier: int, units: int | None) -> NDArray:
        expected = units // PLANE if units else np.maximum(self._chunk.live.any(axis=2).sum(axis=1), 1)
        filled, self._arrived[barrier] = np.divmod(self._arrived[barrier], expected)
        self._phase[barrier] += filled
        phase: NDArray = self._phase[barrier]
        return phase

    def _require_present(self, flow: Flow, among: NDArray) -> None:
        if (absent := among & self._chunk.live & ~flow.active).any():
            what = (
                "this thread is masked off while others of its block wait at a barrier. Move the barrier out of the "
                "branch or loop, let the thread w.exit(), or give its plane a role with w.roles(...)."
            )
            raise self._chunk.fault("divergent_barrier", what, absent.argmax())

    def run_roles(self, flow: Flow, roles: Sequence[tuple[Callable[[], object], NDArray]]) -> None:
        """Runs each function on its lanes, in turns that end where it waits, until all have returned."""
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
        flow.parked = ~self._chunk.live if flow.parked is None else flow.parked | ~self._chunk.live
        flow.activate(flow.active)
