"""`workbench verify`: property-test every shipped kernel on every backend that this machine has."""

import collections
import functools
import itertools
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import hypothesis
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from workbench.core.layouts import ceil_div
from workbench.core.targets import Target
from workbench.gpu.device import current_gpu
from workbench.runtime.backends import BACKENDS, Backend, why_unavailable
from workbench.testing.case_strategies import gemv_cases, powi_cases
from workbench.testing.cases import Case, check_case
from workbench.testing.matmul_case import MatmulCase
from workbench.testing.matmul_strategies import matmul_cases
from workbench.testing.scaled_strategies import scaled_cases

OPERATIONS: dict[str, Callable[[], Any]] = {
    "matmul": matmul_cases,
    "matmul, scaled": scaled_cases,
    "gemv_ordered": gemv_cases,
    "powi": powi_cases,
}
BATCH = 50  # examples that a worker checks at a time
DRAWS_PER_EXAMPLE = 3  # about half of hypothesis's draws are small variations of an earlier one


@dataclass
class Outcome:
    passed: set[Case] = field(default_factory=set)
    failure: str | None = None


def run_batch(operation: str, backends: list[Backend], examples: int, seed: int) -> Outcome:
    """Checks up to `examples` cases, no two with the same shapes, and shrinks the first that fails."""
    outcome = Outcome()
    failed: list[Case] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=DRAWS_PER_EXAMPLE * examples,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
    )
    @hypothesis.given(OPERATIONS[operation]())
    def agrees(case: Case) -> None:
        if not failed and (len(outcome.passed) == examples or any(case.shapes == c.shapes for c in outcome.passed)):
            return
        try:
            check_case(case, backends)
        except Exception:
            failed.append(case)
            raise
        if not failed:
            outcome.passed.add(case)

    try:
        agrees()
    except Exception as error:
        if not failed:
            raise
        outcome.failure = f"{type(error).__name__}: {error}\nSmallest case found: {failed[-1]}"
    return outcome


@contextmanager
def _workers(jobs: int) -> Iterator[Callable[..., Iterator[Any]]]:
    """Provides a `map` over `jobs` processes. They are spawned, because a forked process cannot use CUDA."""
    if jobs == 1:
        yield map
        return
    pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"))
    try:
        yield pool.map
    finally:
        pool.shutdown(cancel_futures=True)


def verify(examples: int, seed: int, jobs: int, console: Console) -> bool:
    """Checks at least `examples` distinct cases of each operation, prints a table, and says whether all passed."""
    absent = {backend: reason for backend in BACKENDS if (reason := why_unavailable(backend))}
    backends = [backend for backend in BACKENDS if backend not in absent]
    outcomes = {operation: Outcome() for operation in OPERATIONS}
    seeds = itertools.count(seed << 32)
    progress = Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console, transient=True)
    with progress, _workers(min(jobs, ceil_div(examples, BATCH))) as spread:
        for operation, total in outcomes.items():
            task = progress.add_task(operation, total=examples)
            while not total.failure and (missing := examples - len(total.passed)) > 0:
                batch = functools.partial(run_batch, operation, backends, min(missing + 5, BATCH))
                for outcome in spread(batch, itertools.islice(seeds, ceil_div(missing, BATCH - 5))):
                    total.passed |= outcome.passed
                    total.failure = outcome.failure
                    done = min(len(total.passed), examples)
                    progress.update(task, completed=done)
                    if not console.is_terminal:
                        console.print(f"{operation}: {done} of {examples} examples")
                    if total.failure:
                        break
    _report(console, outcomes, backends, absent)
    return not any(outcome.failure for outcome in outcomes.values())


def _report(
    console: Console, outcomes: dict[str, Outcome], backends: list[Backend], absent: dict[Backend, str]
) -> None:
    table = Table("operation", "examples passed", "compared", "result", title="workbench verify")
    for operation, outcome in outcomes.items():
        result = "[red]FAILED" if outcome.failure else "[green]ok"
        table.add_row(operation, f"{len(outcome.passed):,}", ", ".join([*backends, "exact oracle"]), result)
        if outcome.failure:
            console.print(f"\n{operation} failed. {outcome.failure}\n", markup=False, soft_wrap=True)
    if products := [case for outcome in outcomes.values() for case in outcome.passed if isinstance(case, MatmulCase)]:
        console.print(_shares(products))
    console.print(table)
    if "gpu" in backends:
        console.print(_about_gpu(current_gpu().target, products), markup=False)
    for backend, reason in absent.items():
        console.print(f"{backend} was not tested: {reason}.", markup=False)


def _about_gpu(target: Target, products: list[MatmulCase]) -> str:
    counts = collections.Counter(case.standing_on(target) for case in products)
    if not (counts["error bound"] or counts["left out"]):
        return f"gpu is {target.name}."
    return (
        f"gpu is {target.name}. On it, "
        f"{counts['error bound']} matmul cases were held to the error bound alone, and {counts['left out']} that it "
        "cannot run were left out."
    )


def _shares(cases: list[MatmulCase]) -> Table:
    table = Table("layer", "share of the cases that passed", title="matmul")
    layers = [case.layers for case in cases]
    for layer in dict.fromkeys(name for used in layers for name in used):
        counts = collections.Counter(choice for used in layers for choice in used.get(layer, ()))
        table.add_row(layer, ", ".join(f"{name} {count / len(cases):.0%}" for name, count in counts.most_common()))
    return table
