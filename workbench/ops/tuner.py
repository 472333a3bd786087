"""`wb.tune`: times a matmul's candidate blueprints on a GPU, or without one ranks them by the cost model."""

import concurrent.futures as futures
import contextlib
import math
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any, NamedTuple

from rich.console import Console
from rich.progress import Progress

from workbench.core.errors import CompileError, InvalidConfig, Unavailable
from workbench.core.targets import Target
from workbench.gpu.device import current_gpu, get_gpu, why_no_gpu
from workbench.ops.eager import target_for
from workbench.ops.matmul.algorithms import estimated, ranked, request_for, select
from workbench.ops.matmul.blueprint import Blueprint
from workbench.ops.matmul.launches import Matmul
from workbench.ops.operands import matmul_inputs
from workbench.ops.trials import TunerTrial, WrongResult, release_operands

_SHOWN = 10


class TuningRow(NamedTuple):
    blueprint: Blueprint
    estimate: float  # microseconds, by the cost model
    measured: float | None = None
    failure: str | None = None


@dataclass(frozen=True)
class Tuning:
    """The result of `wb.tune`. `table` has the best blueprint first, and `method` says how they were ranked.

    Iterating gives pairs of a blueprint and its microseconds, which `viz.sweep` draws.
    """

    table: tuple[TuningRow, ...]
    method: str

    @property
    def best(self) -> Blueprint:
        return self.table[0].blueprint

    @property
    def measured(self) -> bool:
        return self.table[0].measured is not None

    def __iter__(self) -> Iterator[tuple[Blueprint, float]]:
        times = ((row.blueprint, row.measured if self.measured else row.estimate) for row in self.table)
        return ((blueprint, microseconds) for blueprint, microseconds in times if microseconds is not None)

    def __repr__(self) -> str:
        lines = [self.method, "measured  estimate  (microseconds)"]
        for row in (*self.table[:_SHOWN], *(row for row in self.table[_SHOWN:] if row.failure)):
            measured = "" if row.measured is None else f"{row.measured:,.1f}"
            failure = f": {row.failure}" if row.failure else ""
            lines.append(f"{measured:>8}  {row.estimate:>8,.1f}  {row.blueprint}{failure}")
        return "\n".join(lines)


def tune(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    out_dtype: Any = None,
    batch_invariant: bool = False,
    tf32: bool = False,
    target: Target | str | None = None,
    blueprints: Iterable[Blueprint] | None = None,
    seconds: float = 20,
    executor: futures.Executor | None = None,
    progress: bool = True,
) -> Tuning:
    """Times blueprints for `matmul(a, b)`, the most promising first. It reads the arrays' layouts, not their values.

    blueprints: your own candidates, in place of the built-in ones.
    seconds: no trial starts after this. The first always runs.
    executor: runs the trials, each on the GPU that is current where it runs. By default, threads of this process.
    """
    if not seconds >= 0:
        raise ValueError(f"seconds is {seconds!r}, but must be 0 or more.")
    inputs, no_gpu = matmul_inputs(a, b, bias), why_no_gpu()
    layouts, device = tuple(array.layout for array in inputs), inputs[0].device
    if device is None and not no_gpu:
        device = current_gpu().index  # the pool's threads would not inherit this thread's current GPU
    here = None if device is None else get_gpu(device).target
    target = target_for(inputs, Matmul.inputs, target or here)
    request = request_for(layouts, target, out_dtype, batch_invariant, tf32)
    if isinstance(blueprints, Blueprint):
        raise TypeError("blueprints takes a list of them, even of one.")
    if (own := None if blueprints is None else list(blueprints)) == []:
        raise ValueError("blueprints is empty. Pass some, or None for the built-in candidates.")

    def completed(blueprint: Blueprint | None) -> Blueprint:
        return select(layouts, target, "auto", blueprint, out_dtype, batch_invariant, tf32)

    def rows(*, thorough: bool) -> list[TuningRow]:
        found = own or [candidate.blueprint for candidate in ranked("auto", replace(request, thorough=thorough))]
        chosen = dict.fromkeys(map(completed, found) if found else [completed(None)])
        return sorted((TuningRow(b, estimated(b, request).microseconds) for b in chosen), key=lambda row: row.estimate)

    is_here = here and replace(here, name=target.name) == target  # the driver's names are longer than ours
    why_not = None if executor or is_here else no_gpu or f"this machine's GPU is no {target.name}"
    if not request.problem.result.size:
        why_not = "the result is empty"
    if not why_not:
        untried = rows(thorough=True)
        trials = [TunerTrial(layouts, row.blueprint, row.estimate, None if executor else device) for row in untried]
        try:
            return _measured(untried, trials, executor, seconds, progress)
        except Unavailable as error:
            why_not = str(error)
    return Tuning(tuple(rows(thorough=False)), f"Ranked by the cost model for {target.name}, and not timed: {why_not}.")


def _measured(
    rows: list[TuningRow],
    trials: Sequence[TunerTrial],
    executor: futures.Executor | None,
    seconds: float,
    progress: bool,
) -> Tuning:
    start, too_late, later = monotonic(), threading.Event(), list[futures.Future[float]]()

    def stop() -> None:
        too_late.set()
        for future in reversed(later):
            future.cancel()

    with contextlib.ExitStack() as stack:
        stack.callback(release_operands)
        pool = executor or stack.enter_context(futures.ThreadPoolExecutor(os.cpu_count()))
        stack.callback(stop)  # before the pool waits for its threads
        bar = stack.enter_context(Progress(console=Console(stderr=True), transient=True, disable=not progress))
        task = bar.add_task("tuning", total=len(trials))
        stack.callback((first := pool.submit(trials[0].run)).cancel)
        # Our own threads start long before their turn on the GPU, so they get an event that calls them off. Another
        # executor's trials get none, since an event cannot be pickled.
        later.extend(pool.submit(trial.run, None if executor else too_late) for trial in trials[1:])
        stack.callback((timer := threading.Timer(min(seconds, threading.TIMEOUT_MAX), stop)).cancel)
        timer.start()
        for number, future in enumerate((first, *later)):
            try:
                rows[number] = rows[number]._replace(measured=future.result())
            except (WrongResult, CompileError, InvalidConfig, MemoryError) as error:
                rows[number] = rows[number]._replace(failure=str(error))
            except futures.CancelledError:
                continue
            bar.update(task, completed=max(number + 1, (monotonic() - start) / (seconds or 1) * len(trials)))
    rows.sort(key=lambda row: (bool(row.failure), row.measured or math.inf))
    if not (timed := sum(row.measured is not None for row in rows)):
        raise RuntimeError(f"no blueprint passed its trial. The last was {rows[-1].blueprint}: {rows[-1].failure}")
    return Tuning(tuple(rows), f"Checked and timed {timed} of {len(rows)} blueprints.")
