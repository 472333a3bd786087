"""Runs a launch under a monitor, and runs it again where that gives a better report."""

import math
from collections.abc import Callable, Iterable

from workbench.core.errors import KernelFault, KernelWarning, Unavailable, warn
from workbench.emulator.machine.memory import Region
from workbench.emulator.sanitizer.agents import Agents
from workbench.emulator.sanitizer.cures import Words
from workbench.emulator.sanitizer.monitor import Held, Monitor, RunAgain
from workbench.emulator.sanitizer.team import Team
from workbench.emulator.sanitizer.watch import Lines, Observations, Watch

_MOST_PASSED_OVER = 3  # racing loads with unused values that are set aside in search of a race that matters


def observe(
    run: Callable[[Team], None],
    watch: Watch,
    agents: Agents,
    regions: Iterable[Region],
    lines_of: Callable[[int], Lines],
    words: Words,
    eager_bytes: float,
) -> Observations:
    """Runs a launch under a monitor. In four cases its writes are undone, and it starts again.

    Reads of an argument of over `eager_bytes` are remembered only if it is expected to be written, which keeps the
    shadow memory in proportion to what a kernel writes. That guess may be wrong. Or a write races with an earlier load,
    whose value must be followed from the start. Or a racing load's value is not used, and there are other races to
    report. Or it was spread over threads, and `Team` cannot vouch for it.
    """
    if watch.check and not agents.fit_in_stamps:
        raise Unavailable(
            f"the sanitizer follows up to {agents.most_blocks:,} of these blocks. Name fewer with blocks=, "
            "or pass check=False."
        )
    regions, written = list(regions), set[int]()
    followed: Held | None = None
    passed_over: dict[int, KernelFault] = {}  # by the site of the load
    may_grow = watch.check and not (watch.count or watch.stepper) and watch.trace is False

    def new_monitor() -> Monitor:
        monitor = Monitor(watch, agents, lines_of, words, passed_over.keys())
        monitor.areas.add_arguments(regions, math.inf if watch.stepper else eager_bytes, written)
        monitor.areas.compare_with(watch.overlap)
        return monitor

    while True:
        team = Team(new_monitor, may_grow=may_grow)
        try:
            if followed:
                team.leader.follow(followed)
            run(team)
            team.ended()
            if not passed_over:
                team.clear_written()
            seen = team.seen()
            break
        except RunAgain:
            eager_bytes = math.inf if written else eager_bytes  # It has guessed wrongly twice.
            written |= team.restore()
        except Exception as error:
            may_grow = False
            if team.helpers:
                pass
            elif not (held := team.leader.outcome(error)):
                raise
            elif held.finding.follows_a_load and not (followed or watch.stepper):
                followed = held
            elif held.is_unused and held.has_rivals and len(passed_over) < _MOST_PASSED_OVER and not watch.stepper:
                followed, passed_over[held.finding.load_site] = None, held.fault
            else:
                raise next(iter(passed_over.values()), held.fault) if held.is_unused else held.fault from None
            written |= team.restore()
        finally:
            team.close()
    if passed_over:
        raise next(iter(passed_over.values()))
    for fault in () if watch.supervisor else seen.allowed:
        warn(KernelWarning(f"allowed: {fault}"))
    return seen
