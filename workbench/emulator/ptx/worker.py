"""Runs a range of a launch's clusters on one host thread.

It decides which clusters are resident, serves the native loop whenever that stops, and detects deadlocks and endless
loops.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from workbench.core.dtypes import NDArray
from workbench.core.errors import KernelFault, Unavailable
from workbench.core.launch import Geometry
from workbench.emulator.emulation import REVERSED, Emulation
from workbench.emulator.ptx import spares
from workbench.emulator.ptx.program import Program
from workbench.emulator.ptx.rendezvous import meet_across_instructions
from workbench.emulator.ptx.resident import Resident
from workbench.emulator.ptx.stall import Stall
from workbench.emulator.ptx.stepping import Stops
from workbench.emulator.ptx.stop import LaunchContext, StoppedWarp
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.vm.scheduler import run

BUDGET = 2**30  # the steps that one block or cluster may take; an instruction takes one or two
FUEL = 2**21  # steps between returns to Python, which is where Ctrl-C is noticed
_MOST_WAITING_BYTES = 2**32  # for all the clusters that one host thread keeps resident
_PYTHON_STEPS = 2_000  # A return to Python counts as this many steps, so that the budget bounds the time.
_SHARE_OF_GRACE = 2**-8  # While a fault is held back, each turn of a resident spends this much of its time.


@dataclass
class Launch:
    """What the workers of a launch share. `registers` returns the registers per thread, and may be slow."""

    program: Program
    geometry: Geometry
    how: Emulation
    parameters: NDArray
    chosen: NDArray | None  # the clusters' flat indices in the order in which they run, unless all run in order
    registers: Callable[[], int]

    @property
    def budget(self) -> int:
        return self.how.budget or BUDGET

    @functools.cached_property
    def capacity(self) -> int:
        """How many of these clusters the GPU holds at once."""
        return self.geometry.resident_clusters(self.how.target, self.program.shared.static_bytes, self.registers())


class Worker:
    def __init__(self, launch: Launch, context: LaunchContext, start: int, stop: int) -> None:
        self._launch, self.context, self.steps, geometry = launch, context, 0, launch.geometry
        chosen = 0 if launch.chosen is None else launch.chosen.ctypes.data
        self._queue = np.array([(start, stop, chosen, *geometry.clusters[:2], *geometry.cluster_shape)], s.QUEUE)
        self._stops: dict[Resident, Stops] = {}
        self._watched: list[Resident] = []  # The monitor knows their memory, so it must not be freed and reused.
        self.running: list[Resident] = []
        if context.monitor:
            context.monitor.know_sites(len(launch.program.sites))

    @property
    def next(self) -> int:
        return int(self._queue["next"][0])

    @property
    def left(self) -> int:
        """How many of its clusters have not started."""
        return int(self._queue["stop"][0]) - self.next

    def stop_at(self, position: int) -> None:
        self._queue["stop"] = position

    def steps_of_ended(self) -> tuple[int, int]:
        """For the first worker: the number of clusters that have ended, and the steps that they took."""
        return self.next - len(self.running), self.steps - sum(int(x.cluster["steps"]) for x in self.running)

    def _admit(self) -> Resident:
        resident = spares.take(self._launch.program, self._launch.geometry, self._launch.how.target)
        resident.prepare(
            self._launch.parameters, self.context.space.table, self._queue.ctypes.data, self._launch.how.seed
        )
        resident.cluster["seats"] = self._launch.capacity if "seats" in self._launch.program.features else 0
        if monitor := self.context.monitor:
            resident.watch_with(monitor, self.context.source)
            self._watched.append(resident)
        if self._launch.how.watch.stepper:
            self._stops[resident] = Stops(self._launch.how.watch.stepper, self.context.source, resident)
        self.running.append(resident)
        return resident

    def _retire(self, resident: Resident) -> None:
        self.running.remove(resident)
        spares.keep(resident, self._launch.how.target)

    def turns(self) -> Iterator[None]:
        """Runs the queue, and yields each time the fuel is spent.

        One cluster is resident at first, and more are admitted only when all of the resident ones wait. If the state of
        the residents repeats with no progress, they are deadlocked.
        """
        residents, patience, seen = [self._admit()], 4, set[int]()
        idle_steps, spare = 0, self._launch.how.seed == REVERSED
        while residents:
            waiting, moved = 0, False
            for resident in list(residents):
                before = (int(resident.cluster["current"]), int(resident.cluster["yields"]))
                idle_steps -= int(resident.cluster["steps"])
                status = self._advance(resident, patience)
                idle_steps += int(resident.cluster["steps"]) + _PYTHON_STEPS
                if status == s.DONE:
                    residents.remove(resident)
                    self._retire(resident)
                elif status == s.FUEL:
                    yield
                stayed = resident.cluster["current"] == before[0] >= 0
                polling = status == s.FUEL and stayed and resident.cluster["yields"] > before[1]
                waiting += status == s.STALLED or (polling and "ordered" in self._launch.program.features)
                moved |= status != s.STALLED or bool(resident.cluster["wrote"])
            left = self.left
            if (
                residents
                and waiting == len(residents)
                and left
                and len(residents) < (most := self._launch.capacity + spare)
            ):
                if spare and self._launch.chosen is not None:
                    # A GPU starts blocks in order, and scans rely on that. The block that ran early does not count
                    # against the occupancy.
                    self._launch.chosen[self.next :].sort()
                more = min(len(residents), most - len(residents), left)
                if (len(residents) + more) * residents[0].size > _MOST_WAITING_BYTES:
                    raise Unavailable(
                        f"{len(residents):,} blocks or clusters wait for others, but the emulator has no room for the "
                        "registers and local memory of more. Use a smaller grid."
                    )
                residents += [self._admit() for _ in range(more)]
            elif moved:
                patience, seen, idle_steps = 4, set(), 0
            # Waiting blocks share one budget, or a large grid would take hours to fail.
            elif idle_steps > self._launch.budget:
                raise self._over_budget(residents[0])
            elif (state := hash(tuple(resident.fingerprint() for resident in residents))) in seen:
                self._break_deadlock(residents, left)
                seen.clear()
            else:
                patience = min(2 * patience, 2**14)
                seen.add(state)

    def _advance(self, resident: Resident, patience: int) -> int:
        """Runs a resident until it is out of work or fuel, or waits for another cluster. Returns the status."""
        cluster = resident.cluster
        cluster["wrote"], fuel, monitor, stops = 0, FUEL, self.context.monitor, self._stops.get(resident)
        cluster["patience"], cluster["overdue"] = patience, cluster["current"] >= 0
        if monitor:
            monitor.spend(_SHARE_OF_GRACE)
        while True:
            if stops:
                stops.arm()
            status = run(resident.address, fuel)
            self.steps += fuel - int(cluster["fuel"]) + _PYTHON_STEPS
            if status in (s.TRAP, s.FAULT):
                index = int(cluster["stopped_warp"] - resident.warp_addresses[0]) // s.WARP_BYTES
                pc, mask = int(resident.warps["pc"][index]), int(resident.warps["mask"][index])
                stop = StoppedWarp(resident, self.context, index, pc, mask)
                if status == s.TRAP:
                    stop.serve()
                elif monitor and monitor.held:  # The other warps may yet show what caused the fault that is held back.
                    monitor.held.second = monitor.held.second or stop.reported_fault()
                    resident.warps["live"][index] = 0
                else:
                    raise stop.reported_fault()
            elif status == s.FINISHED:
                cluster["pending"] = 0
                if monitor:
                    monitor.ended([cluster["position"]])
            elif status == s.DONE:
                return status
            elif stops and stops.pause_if_held():
                cluster["wrote"] = 1
            elif not meet_across_instructions(resident):
                return self._within_budget(resident, status)
            cluster["steps"] += _PYTHON_STEPS
            fuel = int(cluster["fuel"]) - _PYTHON_STEPS
            if fuel <= 0:
                return self._within_budget(resident, s.FUEL)

    def _within_budget(self, resident: Resident, status: int) -> int:
        if resident.cluster["steps"] > self._launch.budget and resident.warps["live"].any():
            raise self._over_budget(resident)
        return status

    def _over_budget(self, resident: Resident) -> KernelFault:
        return Stall([resident], self.context).over_budget(self._launch.budget)

    def _break_deadlock(self, residents: Sequence[Resident], left: int) -> None:
        """Raises the deadlock, unless lanes only wait for absent members. Unchecked, those go on, as on a GPU."""
        stall, monitor = Stall(residents, self.context), self.context.monitor
        if (fault := stall.stranded()) is None:
            raise stall.deadlock(left)
        if monitor and self._launch.how.watch.check and not monitor.tolerates(fault):
            raise fault
        for resident in residents:
            resident.warps["forced"] |= resident.warps["parked"]
            resident.warps["parked"] = 0
