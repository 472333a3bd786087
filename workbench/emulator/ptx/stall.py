"""Explains why blocks do not end: where their lanes are, and which fault that amounts to."""

from collections.abc import Iterator, Sequence
from typing import Literal

from workbench.core.errors import KernelFault
from workbench.emulator.ptx.rendezvous import groups_by_pc
from workbench.emulator.ptx.resident import Resident
from workbench.emulator.ptx.stop import LaunchContext, StoppedWarp
from workbench.emulator.ptx.vm.register_pool import SETMAXNREG
from workbench.emulator.ptx.vm.tensor_memory import ALLOCATE

# Parked lanes wait for others of their warp, and blocked lanes wait at a barrier.
State = Literal["parked", "blocked", "running"]
_MOST_PLACES = 6  # A report names at most this many lines.


def _groups(resident: Resident, context: LaunchContext) -> Iterator[tuple[StoppedWarp, State]]:
    """Yields the lanes that have not exited, grouped by warp and pc."""
    pcs = list(resident.program.micro_ops)
    for index, warp in enumerate(resident.warps):
        live, blocked, parked = int(warp["live"]), int(warp["blocked"]), int(warp["parked"])
        states: dict[State, int] = {"parked": parked, "blocked": blocked, "running": live & ~(blocked | parked)}
        for state, lanes in states.items():
            for pc, mask in groups_by_pc(resident, index, lanes).items():
                # Blocked lanes' pcs are already past the barrier.
                at = pcs[pcs.index(pc) - 1] if state == "blocked" else pc
                yield StoppedWarp(resident, context, index, at, mask), state


class Stall:
    def __init__(self, residents: Sequence[Resident], context: LaunchContext) -> None:
        self._resident_count = len(residents)
        self._groups = [group for resident in residents for group in _groups(resident, context)]

    def _stops(self, wanted: State) -> Iterator[StoppedWarp]:
        return (stop for stop, state in self._groups if state == wanted)

    @property
    def _culprit(self) -> StoppedWarp:
        return next(self._stops("running"), self._groups[0][0])

    def place(self) -> str | None:
        """Where a thread that has not exited is, if there is one."""
        if not self._groups:
            return None
        fault = self._culprit.fault("budget", "", self._culprit.lanes[0])
        lines = self._culprit.source_lines(self._culprit.micro_op.instruction)
        return "\n".join([f"in block {fault.block}, thread {fault.thread}:", *map(str, lines)])

    def over_budget(self, budget: int) -> KernelFault:
        what = f"this block has run {budget:,} steps and is still here. If it does end, pass a larger budget=."
        return self._culprit.fault("budget", what, self._culprit.lanes[0])

    def stranded(self) -> KernelFault | None:
        """The fault for lanes that wait for members which never come, if there are any such lanes."""
        if (stop := next(self._stops("parked"), None)) is None:
            return None
        if other := next(filter(stop.same_warp, self._stops("blocked")), None):
            what = (
                "only some lanes of this warp come to this barrier, and the others wait for them further on. "
                "Move the barrier out of the branch or loop."
            )
            return other.fault("divergent_barrier", what, other.lanes[0], (stop.micro_op.instruction,))
        what = "this instruction waits for lanes that its mask names, but that never come to it. Mend the mask."
        return stop.fault("bad_shuffle", what, stop.lanes[0])

    def deadlock(self, left: int) -> KernelFault:
        """The fault for a deadlock. `left` is the number of clusters that have not started."""
        places: dict[tuple[str, int], list[StoppedWarp]] = {}
        for stop, state in self._groups:
            doing = "poll memory that nothing will change" if state == "running" else "wait at a barrier"
            if state == "running" and stop.micro_op.effects == SETMAXNREG:
                doing = "ask setmaxnreg for more registers than the block's other warps leave"
            if state == "running" and stop.micro_op.effects == ALLOCATE:
                doing = "ask for more tensor memory than is free"
            places.setdefault((doing, stop.source_lines(stop.micro_op.instruction)[-1].number), []).append(stop)
        named = list(places.items())[:_MOST_PLACES]
        parts = (f"{sum(len(x.lanes) for x in stops):,} threads {doing} on line {n}" for (doing, n), stops in named)
        what = f"no thread can go on: {'; '.join(parts)}."
        if left:
            most = self._resident_count
            what += f" A GPU holds at most {most:,} of these blocks at once, and {left:,} have yet to start."
        others = tuple(stops[0].micro_op.instruction for _, stops in named)
        return self._culprit.fault("deadlock", what, self._culprit.lanes[0], others)
