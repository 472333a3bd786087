"""Checks that a block's shared memory is used only while the block is sure to be running.

A *visit* is an access to it by another block, or the end of a copy to or from it that signals an mbarrier. A visit must
follow something that the block has done, and some warp of the block must wait for it before exiting. Neither needs a
release, so the row EXECUTED counts as well as KNOWN.
"""

from typing import Any

from workbench.emulator.intrinsics import at
from workbench.emulator.native import i64, inline, outlined
from workbench.emulator.sanitizer.events import clocks
from workbench.emulator.sanitizer.events import state as m
from workbench.emulator.sanitizer.events.findings import NOWHERE, note, note_for
from workbench.emulator.sanitizer.events.order import in_row, knows
from workbench.emulator.sanitizer.events.synchronisation import arrivals_at


@inline
def _visits(monitor: Any, warp: Any, rank: int) -> Any:
    """The stamp of each agent's latest visit to a block. One more entry says whether the block has exited."""
    return at(warp.visits + 8 * rank * (monitor.agents + 1), i64)


@inline
def begin(monitor: Any, warp: Any) -> None:
    """Forgets the visits to the previous block in this one's place."""
    if warp.index == warp.rank * monitor.warps_per_block:
        for agent in range(monitor.agents + 1):
            _visits(monitor, warp, warp.rank)[agent] = 0


@inline
def _has_started(monitor: Any, warp: Any, lane: int, rank: int) -> Any:
    """Whether the lane has heard from any thread of a block."""
    for index in range(rank * monitor.warps_per_block, (rank + 1) * monitor.warps_per_block):
        for row in (m.KNOWN, m.EXECUTED):
            for other in range(32 if monitor.strict else 1):
                if knows(monitor, warp, lane, i64(row), clocks.stamp_of(monitor, warp.base + index, 1) | other):
                    return True
    return False


@outlined
def visit(monitor: Any, warp: Any, rank: int, stamp: int, how: int) -> None:
    """Checks and remembers a visit to the block of this rank."""
    visits, site, lane = _visits(monitor, warp, rank), clocks.site_of(stamp), stamp & 31
    if visits[monitor.agents]:
        kind = m.COPY_OUTLIVES if how & m.BY_SIGNAL else m.OWNER_GONE
        note(monitor, warp, i64(kind), site, lane, i64(0), i64(0), NOWHERE)
    if not how & (m.COMPLETES | m.SETTLES) and not _has_started(monitor, warp, lane, rank):
        note(monitor, warp, i64(m.OWNER_ABSENT), site, lane, i64(0), i64(0), NOWHERE)
    if not how & (m.PENDING | m.LINGERS):
        visits[clocks.agent_of(monitor, stamp) - warp.base] = stamp & ~clocks.STRONG if how & m.PEEK else stamp


@inline
def excuse_signals(monitor: Any, warp: Any) -> None:
    """The warp has read a flag or a counter in its own block. That may be how it waits for the visits that set it."""
    visits = _visits(monitor, warp, warp.rank)
    for agent in range(monitor.warps if monitor.warps > monitor.warps_per_block else 0):
        visits[agent] = 0 if visits[agent] & clocks.STRONG else visits[agent]


@outlined
def end_block(monitor: Any, warp: Any) -> None:
    """Reports the visits that no warp of a block has waited for. All of its warps have arrived at its exit gate."""
    visits, exits = _visits(monitor, warp, warp.rank), arrivals_at(monitor, warp, m.FIRST_EXIT_GATE + warp.rank)
    visits[monitor.agents] = 1
    for agent in range(monitor.agents):
        stamp = visits[agent]
        if not stamp or in_row(monitor, warp, exits, m.EXECUTED, stamp) or in_row(monitor, warp, exits, m.KNOWN, stamp):
            continue
        if not knows(monitor, warp, i64(0), i64(m.KNOWN), stamp):
            is_copy = agent >= monitor.warps
            kind, visitor = (m.COPY_OUTLIVES, warp.index) if is_copy else (m.OWNER_GONE, agent)
            note_for(monitor, warp, visitor, kind, clocks.site_of(stamp), 0 if is_copy else stamp & 31)
