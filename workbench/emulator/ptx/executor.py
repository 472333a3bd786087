"""Runs a program over a grid.

It decides which clusters are resident, serves the native loop whenever that stops, detects deadlocks and endless loops,
and spreads a long launch over host threads.
"""

import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from workbench.core.cxx import source_name
from workbench.core.dtypes import NDArray
from workbench.core.errors import KernelFault, Unavailable
from workbench.core.launch import Geometry
from workbench.core.progress import Task, shown
from workbench.emulator.emulation import REVERSED, Emulation, reordered
from workbench.emulator.machine.addresses import PARAMETERS, WORKSPACE, base_address
from workbench.emulator.machine.memory import Region
from workbench.emulator.ptx.program import Program
from workbench.emulator.ptx.rendezvous import meet_across_instructions
from workbench.emulator.ptx.resident import Resident
from workbench.emulator.ptx.source import SourceMap
from workbench.emulator.ptx.space import AddressSpace, MappedRegion
from workbench.emulator.ptx.stall import Stall
from workbench.emulator.ptx.stepping import Stops
from workbench.emulator.ptx.stop import LaunchContext, StoppedWarp
from workbench.emulator.ptx.syntax import ParsedFunction
from workbench.emulator.ptx.variables import lay_out
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.vm.scheduler import run
from workbench.emulator.sanitizer.agents import Agents
from workbench.emulator.sanitizer.cures import CUDA, TRITON
from workbench.emulator.sanitizer.monitor import Monitor
from workbench.emulator.sanitizer.observe import observe
from workbench.emulator.sanitizer.watch import Lines, Observations

BUDGET = 2**30  # the steps that one block or cluster may take; an instruction takes one or two
FUEL = 2**21  # steps between returns to Python, which is where Ctrl-C is noticed
_MOST_SHUFFLED = 2**26
_MOST_WAITING_BYTES = 2**32  # for all the clusters that one host thread keeps resident
_KEPT_BYTES = 2**24  # A resident larger than this is not kept for the next launch.
_PYTHON_STEPS = 2_000  # A return to Python counts as this many steps, so that the budget bounds the time.
_EAGER_BYTES = 2**14  # The sanitizer remembers reads from the start in arguments up to this size.
_SHARE_OF_GRACE = 2**-8  # While a fault is held back, each turn of a resident spends this much of its time.


def _packed(entry: ParsedFunction, values: Sequence[bytes]) -> bytes:
    offsets, size = lay_out(entry.parameters)
    packed = bytearray(size)
    for offset, value in zip(offsets, values, strict=True):
        packed[offset : offset + len(value)] = value
    return bytes(packed)


class Execution:
    """One launch. `registers` returns the registers per thread, and is called only if occupancy matters."""

    def __init__(
        self,
        program: Program,
        geometry: Geometry,
        arguments: Sequence[bytes],
        memory: Iterable[MappedRegion],
        how: Emulation,
        source: SourceMap,
        registers: Callable[[], int],
    ) -> None:
        self._program, self._geometry, self._target, self._watch = program, geometry, how.target, how.watch
        self._seed, self._budget, self._registers = how.seed, how.budget or BUDGET, registers
        parameters = Region.of_bytes("the kernel's parameters", _packed(program.entry, arguments))
        own = [(base_address(PARAMETERS), parameters)]
        if geometry.cooperative:
            own.append((base_address(WORKSPACE), Region.of_bytes("the grid's workspace", bytearray(256))))
        self._parameters, self._context = parameters.host, LaunchContext(AddressSpace([*own, *memory]), source)
        self._count = geometry.clusters.size if how.clusters is None else len(how.clusters)
        self._chosen = None if how.clusters is None else np.array(how.clusters, np.int64)
        if how.seed and self._count > _MOST_SHUFFLED:
            raise Unavailable(
                f"seed shuffles at most {_MOST_SHUFFLED:,} blocks. Name some with blocks=, or pass seed=0."
            )
        if how.seed:
            self._chosen = reordered(np.arange(self._count) if self._chosen is None else self._chosen, how.seed)
        self._stopping, self._steps = threading.Event(), 0
        self._task: Task | None = None
        self._showing = contextlib.ExitStack()
        self._stops: dict[Resident, Stops] = {}
        # The monitor knows these residents' memory, so it must not be freed and reused.
        self._watched: list[Resident] = []
        self._running: list[Resident] = []

    def run(self) -> Observations:
        context, source, sites = self._context, self._context.source, self._program.sites

        def lines_of(site: int) -> Lines:
            return source.lines(sites[site])

        try:
            if not self._watch:
                self._run(None)
                return Observations()
            agents, words = Agents(self._geometry, self._count, self._chosen), TRITON if source.triton else CUDA
            seen = observe(self._run, self._watch, agents, context.space.regions, lines_of, words, _EAGER_BYTES)
            return seen._replace(in_any_order=False) if "seats" in self._program.features else seen
        except KeyboardInterrupt as interrupt:
            if place := Stall(self._running, context).place():
                interrupt.add_note(f"The kernel was interrupted {place}")
            raise
        finally:
            self._showing.close()
            context.space.note_writes()

    @functools.cached_property
    def _capacity(self) -> int:
        """How many of these clusters the GPU holds at once."""
        return self._geometry.resident_clusters(self._target, self._program.shared.static_bytes, self._registers())

    def _run(self, monitor: Monitor | None) -> None:
        self._context.monitor, self._context.prints, self._running = monitor, 0, []
        if monitor:
            monitor.know_sites(len(self._program.sites))
        queue = self._queue(0, self._count)
        worker = self._work(queue)
        workers = min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, 64)
        independent = not monitor and "ordered" not in self._program.features and workers > 1
        for _ in worker:
            self._show_progress(queue)
            if independent and queue["stop"][0] - queue["next"][0] > 1:
                return self._spread(worker, queue, workers)
        if supervisor := self._watch.supervisor:
            supervisor.meter(self._steps, self._steps)
        return None

    def _spread(self, first: Iterator[None], queue: NDArray, workers: int) -> None:
        """Shares the remaining clusters among host threads.

        The launch has proved long, and its blocks do not communicate.
        """
        bounds = np.linspace(queue["next"][0], queue["stop"][0], workers + 1).astype(np.int64).tolist()
        queue["stop"] = bounds[1]
        others = [self._work(self._queue(start, stop)) for start, stop in itertools.pairwise(bounds[1:])]

        def finish(worker: Iterator[None]) -> None:
            for _ in worker:
                if self._stopping.is_set():
                    return

        with ThreadPoolExecutor(workers - 1) as pool:
            try:
                futures = [pool.submit(finish, worker) for worker in others]
                for _ in first:
                    self._show_progress(queue)
                # Go in order, so that the fault raised is the one that a single thread would meet.
                for future in futures:
                    future.result()
            finally:
                self._stopping.set()

    def _show_progress(self, queue: NDArray) -> None:
        if not (self._task or self._watch.stepper):
            self._task = self._showing.enter_context(shown(Task(f"emulating {source_name(self._program.entry.name)}")))
        if self._task:
            self._task.done = max(int(queue["next"][0]) - 1, 0) / max(int(queue["stop"][0]), 1)

    def _queue(self, start: int, stop: int) -> NDArray:
        chosen = 0 if self._chosen is None else self._chosen.ctypes.data
        return np.array([(start, stop, chosen, *self._geometry.clusters[:2], *self._geometry.cluster_shape)], s.QUEUE)

    def _admit(self, queue: NDArray) -> Resident:
        resident = self._program.spare.pop((self._geometry, self._target), None)
        resident = resident or Resident(self._program, self._geometry, self._target)
        resident.prepare(self._parameters, self._context.space.table, queue.ctypes.data, self._seed)
        resident.cluster["seats"] = self._capacity if "seats" in self._program.features else 0
        if monitor := self._context.monitor:
            resident.watch_with(monitor, self._context.source)
            self._watched.append(resident)
        if self._watch.stepper:
            self._stops[resident] = Stops(self._watch.stepper, self._context.source, resident)
        self._running.append(resident)
        return resident

    def _retire(self, resident: Resident) -> None:
        self._running.remove(resident)
        if resident.size <= _KEPT_BYTES:
            self._program.spare = {(self._geometry, self._target): resident}

    def _work(self, queue: NDArray) -> Iterator[None]:
        """Runs the queue, and yields each time the fuel is spent.

        One cluster is resident at first, and more are admitted only when all of the resident ones wait. If the state of
        the residents repeats with no progress, they are deadlocked.
        """
        residents, patience, seen = [self._admit(queue)], 4, set[int]()
        idle_steps, spare = 0, self._seed == REVERSED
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
                    self._meter(queue, residents)
                    yield
                stayed = resident.cluster["current"] == before[0] >= 0
                polling = status == s.FUEL and stayed and resident.cluster["yields"] > before[1]
                waiting += status == s.STALLED or (polling and "ordered" in self._program.features)
                moved |= status != s.STALLED or bool(resident.cluster["wrote"])
            left = int(queue["stop"][0] - queue["next"][0])
            if residents and waiting == len(residents) and left and len(residents) < (most := self._capacity + spare):
                if spare and self._chosen is not None:
                    # A GPU starts blocks in order, and scans rely on that. The block that ran early does not count
                    # against the occupancy.
                    self._chosen[queue["next"][0] :].sort()
                more = min(len(residents), most - len(residents), left)
                if (len(residents) + more) * residents[0].size > _MOST_WAITING_BYTES:
                    raise Unavailable(
                        f"{len(residents):,} blocks or clusters wait for others, but the emulator has no room for the "
                        "registers and local memory of more. Use a smaller grid."
                    )
                residents += [self._admit(queue) for _ in range(more)]
            elif moved:
                patience, seen, idle_steps = 4, set(), 0
            # Waiting blocks share one budget, or a large grid would take hours to fail.
            elif idle_steps > self._budget:
                raise self._over_budget(residents[0])
            elif (state := hash(tuple(resident.fingerprint() for resident in residents))) in seen:
                self._break_deadlock(residents, left)
                seen.clear()
            else:
                patience = min(2 * patience, 2**14)
                seen.add(state)

    def _meter(self, queue: NDArray, residents: Sequence[Resident]) -> None:
        """Extrapolates from the clusters that have ended, so that an endless one is not taken for a large launch."""
        if (supervisor := self._watch.supervisor) and (ended := int(queue["next"][0]) - len(residents)) > 0:
            steps = self._steps - sum(int(resident.cluster["steps"]) for resident in residents)
            supervisor.meter(steps, steps * self._count // ended)

    def _advance(self, resident: Resident, patience: int) -> int:
        """Runs a resident until it is out of work or fuel, or waits for another cluster. Returns the status."""
        cluster = resident.cluster
        cluster["wrote"], fuel, monitor, stops = 0, FUEL, self._context.monitor, self._stops.get(resident)
        if monitor:
            monitor.spend(_SHARE_OF_GRACE)
        while True:
            if stops:
                stops.arm()
            cluster["patience"] = 0 if resident.when_idle else patience
            status = run(resident.address, fuel)
            self._steps += fuel - int(cluster["fuel"]) + _PYTHON_STEPS
            if status in (s.TRAP, s.FAULT):
                index = int(cluster["stopped_warp"] - resident.warp_addresses[0]) // s.WARP_BYTES
                pc, mask = int(resident.warps["pc"][index]), int(resident.warps["mask"][index])
                stop = StoppedWarp(resident, self._context, index, pc, mask)
                if status == s.TRAP:
                    stop.serve()
                elif monitor and monitor.held:  # The other warps may yet show what caused the fault that is held back.
                    monitor.held.second = monitor.held.second or stop.reported_fault()
                    resident.warps["live"][index] = 0
                else:
                    raise stop.reported_fault()
            elif status == s.FINISHED:
                resident.drain()
                cluster["pending"] = 0
                if monitor:
                    monitor.ended([cluster["position"]])
            elif status == s.DONE:
                return status
            elif resident.when_idle:
                resident.when_idle.popleft()()
                cluster["wrote"] = 1
            elif stops and stops.pause_if_held():
                cluster["wrote"] = 1
            elif not meet_across_instructions(resident):
                return self._within_budget(resident, status)
            cluster["steps"] += _PYTHON_STEPS
            fuel = int(cluster["fuel"]) - _PYTHON_STEPS
            if fuel <= 0:
                return self._within_budget(resident, s.FUEL)

    def _within_budget(self, resident: Resident, status: int) -> int:
        if resident.cluster["steps"] > self._budget and resident.warps["live"].any():
            raise self._over_budget(resident)
        return status

    def _over_budget(self, resident: Resident) -> KernelFault:
        return Stall([resident], self._context).over_budget(self._budget)

    def _break_deadlock(self, residents: Sequence[Resident], left: int) -> None:
        """Raises the deadlock, unless lanes only wait for absent members. Unchecked, those go on, as on a GPU."""
        stall, monitor = Stall(residents, self._context), self._context.monitor
        if (fault := stall.stranded()) is None:
            raise stall.deadlock(left)
        if monitor and self._watch.check and not monitor.tolerates(fault):
            raise fault
        for resident in residents:
            resident.warps["forced"] |= resident.warps["parked"]
            resident.warps["parked"] = 0
