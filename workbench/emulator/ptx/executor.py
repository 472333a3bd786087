"""Runs a program over a grid, and spreads a long launch over host threads."""

import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from workbench.core.cxx import source_name
from workbench.core.errors import Unavailable
from workbench.core.launch import Geometry
from workbench.core.progress import Task, shown
from workbench.emulator.emulation import Emulation, reordered
from workbench.emulator.machine.addresses import PARAMETERS, WORKSPACE, base_address
from workbench.emulator.machine.memory import Region
from workbench.emulator.ptx.program import Program
from workbench.emulator.ptx.source import SourceMap
from workbench.emulator.ptx.space import AddressSpace, MappedRegion
from workbench.emulator.ptx.stall import Stall
from workbench.emulator.ptx.stop import LaunchContext
from workbench.emulator.ptx.syntax import ParsedFunction
from workbench.emulator.ptx.variables import lay_out
from workbench.emulator.ptx.worker import Launch, Worker
from workbench.emulator.sanitizer.agents import Agents
from workbench.emulator.sanitizer.cures import CUDA, TCGEN05, TRITON
from workbench.emulator.sanitizer.observe import observe
from workbench.emulator.sanitizer.team import Team
from workbench.emulator.sanitizer.watch import Lines, Observations

_MOST_SHUFFLED = 2**26
_MOST_THREADS = 64
_STEPS_FOR_A_THREAD = 2**19  # Less work than this is not worth another host thread.
_EAGER_BYTES = 2**14  # The sanitizer remembers reads from the start in arguments up to this size.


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
        parameters = Region.of_bytes("the kernel's parameters", _packed(program.entry, arguments))
        own = [(base_address(PARAMETERS), parameters)]
        if geometry.cooperative:
            own.append((base_address(WORKSPACE), Region.of_bytes("the grid's workspace", bytearray(256))))
        self._context, self._watch = LaunchContext(AddressSpace([*own, *memory]), source), how.watch
        self._count = geometry.clusters.size if how.clusters is None else len(how.clusters)
        chosen = None if how.clusters is None else np.array(how.clusters, np.int64)
        if how.seed and self._count > _MOST_SHUFFLED:
            raise Unavailable(
                f"seed shuffles at most {_MOST_SHUFFLED:,} blocks. Name some with blocks=, or pass seed=0."
            )
        if how.seed:
            chosen = reordered(np.arange(self._count) if chosen is None else chosen, how.seed)
        self._launch = Launch(program, geometry, how, parameters.host, chosen, registers)
        self._task: Task | None = None
        self._showing = contextlib.ExitStack()
        self._first: Worker | None = None

    def run(self) -> Observations:
        context, source, program = self._context, self._context.source, self._launch.program

        def lines_of(site: int) -> Lines:
            return source.lines(program.sites[site])

        try:
            if not self._watch:
                self._run(None)
                return Observations()
            agents = Agents(self._launch.geometry, self._count, self._launch.chosen)
            words = TRITON if source.triton else CUDA
            words = words._replace(product=TCGEN05) if "tensor memory" in program.features else words
            seen = observe(self._run, self._watch, agents, context.space.regions, lines_of, words, _EAGER_BYTES)
            return seen._replace(in_any_order=False) if "seats" in program.features else seen
        except KeyboardInterrupt as interrupt:
            if self._first and (place := Stall(self._first.running, context).place()):
                interrupt.add_note(f"The kernel was interrupted {place}")
            raise
        finally:
            self._showing.close()
            context.space.note_writes()

    def _run(self, team: Team | None) -> None:
        self._context.monitor, self._context.prints = team.leader if team else None, 0
        self._first = first = Worker(self._launch, self._context, 0, self._count)
        supervisor, turns, others = self._watch.supervisor, first.turns(), list[Worker]()
        for _ in turns:
            self._show_progress(first)
            # The estimate counts only clusters that have ended, so that an endless one is not taken for a large launch.
            ended, steps = first.steps_of_ended()
            if supervisor and ended:
                supervisor.meter(steps, steps * self._count // ended)
            if (ended or not team) and (others := self._hire(first, team, first.steps * first.left // first.next)):
                self._spread(first, turns, others)
        if supervisor:
            supervisor.meter(steps := sum(worker.steps for worker in (first, *others)), steps)

    def _hire(self, first: Worker, team: Team | None, steps_left: int) -> list[Worker]:
        """Gives shares of the remaining clusters to more workers, if blocks do not communicate."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        count = min(cores, _MOST_THREADS, first.left, 1 + steps_left // _STEPS_FOR_A_THREAD)
        if count < 2 or "ordered" in self._launch.program.features or (team and not team.grow(count, steps_left)):
            return []
        bounds = np.linspace(first.next, self._count, count + 1).astype(np.int64).tolist()[1:]
        first.stop_at(bounds[0])
        contexts = [replace(self._context, monitor=x) for x in (team.helpers if team else [None] * (count - 1))]
        return [Worker(self._launch, x, *ends) for x, ends in zip(contexts, itertools.pairwise(bounds), strict=True)]

    def _spread(self, first: Worker, turns: Iterator[None], others: Sequence[Worker]) -> None:
        stopping = threading.Event()

        def finish(worker: Worker) -> None:
            for _ in worker.turns():
                if stopping.is_set():
                    return

        with ThreadPoolExecutor(len(others)) as pool:
            try:
                futures = [pool.submit(finish, worker) for worker in others]
                for _ in turns:
                    self._show_progress(first)
                # Go in order, so that the fault raised is the one that a single thread would meet.
                for future in futures:
                    future.result()
            finally:
                stopping.set()

    def _show_progress(self, first: Worker) -> None:
        if not (self._task or self._watch.stepper):
            name = source_name(self._launch.program.entry.name)
            self._task = self._showing.enter_context(shown(Task(f"emulating {name}")))
        if self._task:
            self._task.done = (first.next - 1) / (first.next + first.left)
