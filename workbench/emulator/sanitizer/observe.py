"""Runs a launch under a monitor, and runs it again where that gives a better report."""

import math
from collections.abc import Callable, Iterable

from workbench.core.errors import KernelFault, KernelWarning, warn
from workbench.emulator.machine.memory import Region
from workbench.emulator.sanitizer.agents import Agents
from workbench.emulator.sanitizer.cures import Words
from workbench.emulator.sanitizer.monitor import Held, Monitor, RunAgain
from workbench.emulator.sanitizer.watch import Lines, Observations, Watch

_MOST_PASSED_OVER = 3  # racing loads with unused values that are set aside in search of a race that matters


def observe(
    run: Callable[[Monitor], None],
    watch: Watch,
    agents: Agents,
    regions: Iterable[Region],
    lines_of: Callable[[int], Lines],
    words: Words,
    eager_bytes: int,
) -> Observations:
    """Runs a launch under a monitor. In three cases its writes are undone, and it starts again.

    An argument of over `eager_bytes` has no shadow memory until it is written, which keeps the shadow memory in
    proportion to what a kernel writes. It may have been read by then. Or a write races with an earlier load, whose
    value must be followed from the start. Or a racing load's value is not used, and there are other races to report.
    """
    regions, written = list(regions), set[int]()
    followed: Held | None = None
    passed_over: dict[int, KernelFault] = {}  # by the site of the load
    while True:
        monitor = Monitor(watch, agents, lines_of, words, passed_over.keys())
        try:
            monitor.areas.add_arguments(regions, math.inf if watch.stepper else eager_bytes, written)
            monitor.areas.compare_with(watch.overlap)
            if followed:
                monitor.follow(followed)
            run(monitor)
            monitor.ended()
            if not passed_over:
                monitor.areas.clear_written()
            seen = monitor.seen()
            break
        except RunAgain:
            written |= monitor.areas.restore()
        except Exception as error:
            if not (held := monitor.outcome(error)):
                raise
            if held.finding.follows_a_load and not (followed or watch.stepper):
                followed = held
            elif held.is_unused and held.has_rivals and len(passed_over) < _MOST_PASSED_OVER and not watch.stepper:
                followed, passed_over[held.finding.load_site] = None, held.fault
            else:
                raise next(iter(passed_over.values()), held.fault) if held.is_unused else held.fault from None
            written |= monitor.areas.restore()
        finally:
            monitor.areas.close()
    if passed_over:
        raise next(iter(passed_over.values()))
    for fault in () if watch.supervisor else seen.allowed:
        warn(KernelWarning(f"allowed: {fault}"))
    return seen
