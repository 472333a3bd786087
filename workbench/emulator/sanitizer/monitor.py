"""The monitor of one launch.

It owns the state of the sanitizer, the counters and the trace, and decides which findings to raise.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from workbench.core.dtypes import NDArray
from workbench.core.errors import KernelFault, Unavailable
from workbench.core.targets import WARP_SIZE
from workbench.emulator.machine.faults import line_numbers, places_of
from workbench.emulator.sanitizer.agents import Agents, WatchedWarps
from workbench.emulator.sanitizer.areas import Areas
from workbench.emulator.sanitizer.cures import Words
from workbench.emulator.sanitizer.events import state as m
from workbench.emulator.sanitizer.events.clocks import clock_bytes
from workbench.emulator.sanitizer.events.dispatch import entry_points
from workbench.emulator.sanitizer.finding import Finding
from workbench.emulator.sanitizer.records import trace_records
from workbench.emulator.sanitizer.reports import Reports
from workbench.emulator.sanitizer.watch import MAX_TRACE, Lines, Observations, Watch, Watchpoint

_NEVER_USED = "The value is never used. To go on with a warning, name the line in allow=."


class RunAgain(BaseException):
    """Restarts the launch. It is not an Exception, so that a spec kernel cannot catch it by accident."""


@dataclass
class Held:
    """A fault that is held back until there is no more to learn about it, or until its cluster ends.

    Running on can improve the report. A faulty load's value may be used; an unwritten byte may turn out to be written
    in a race; and a race between lanes may also be one between warps, which needs a different cure.
    """

    fault: KernelFault
    finding: Finding
    unwritten: Finding | None  # where the undefined value came from, if that is unwritten memory which others can write
    followed: bool  # The faulty load's value has a mark, so its use will be seen.
    within_warp: bool
    verdict: str = ""
    second: KernelFault | None = None  # a later fault, which stopped a warp that might have gone on to use the value
    printed: bool = False  # printf has run since, and its arguments are not followed
    grace: float = 1.0  # what is left of the time for which it may be held; see `Monitor.spend`
    has_rivals: bool = False  # Another fault has been found since, which does not involve this one's load.
    is_unused: bool = False  # It is a race, and the launch has ended without using the loaded value.

    @property
    def settled(self) -> bool:
        return not (self.unwritten or self.within_warp or (self.followed and not self.verdict))

    def conclude(self, unused: str) -> None:
        """Completes the report. `unused` is what to say if the value has not been used, and nothing casts doubt."""
        if self.second:
            lines = " and ".join(map(str, self.second.lines[:1]))
            unused = f"A second fault follows{f' on line {lines}' * bool(lines)}: {str(self.second).splitlines()[0]}"
        elif self.printed:
            unused = "The value reaches no memory, address or branch, but may be printed."
        if self.followed:
            self.fault = self.fault.adding(self.verdict or unused)
            self.is_unused = not self.verdict and unused == _NEVER_USED and self.finding.kind == m.RACE


class Monitor:
    def __init__(
        self, watch: Watch, agents: Agents, lines_of: Callable[[int], Lines], words: Words, passed_over: Collection[int]
    ) -> None:
        """Races with the loads at the sites `passed_over` are not reported."""
        self.watch, self.agents, self._lines_of, self._passed_over = watch, agents, lines_of, passed_over
        columns = agents.columns(strict=watch.strict)
        self._record = np.zeros(1, m.MONITOR)
        self.state: Any = self._record[0]
        self.address, self._slots = self._record.ctypes.data, 0
        self.areas = Areas(self.state, self.address)
        self.held: Held | None = None
        self._raised: Held | None = None
        self._allowed: dict[tuple[object, ...], KernelFault] = {}
        buffers: dict[str, NDArray] = {
            "marks": np.zeros(WARP_SIZE * m.LANE_BYTES, np.uint8),
            "values": np.zeros(WARP_SIZE * m.LANE_BYTES, np.uint8),
            "lengths": np.zeros(WARP_SIZE, np.uint8),
            "spare": np.zeros(4 * WARP_SIZE**2 + 3 * clock_bytes(columns, m.ROWS), np.uint8),
            "stored": np.zeros(WARP_SIZE, np.int64),
            "searches": np.zeros(2, m.SEARCH),
            "findings": np.empty(m.MAX_FINDINGS, m.FINDING),
            "origins": np.empty(m.SUSPECT, m.FINDING),
        }
        self._buffers = buffers
        if watch.count:
            buffers["counters"] = np.zeros((m.MAX_SITES, m.COUNTER_COUNT), np.int64)
        if watch.allow or watch.supervisor or passed_over:
            buffers["allowed"] = np.zeros(m.MAX_SITES, np.uint8)
        if watch.trace is not False:
            buffers["trace"] = np.empty(MAX_TRACE, m.TOUCH)
        if not isinstance(watch.trace, bool | Watchpoint):
            buffers["trace_blocks"] = np.array([len(watch.trace), *watch.trace], np.int64)
        access, event = entry_points()
        values = {name: buffer.ctypes.data for name, buffer in buffers.items()}
        values |= {"access": access.address, "event": event.address, "check": watch.check, "trace_limit": MAX_TRACE}
        values |= {"agents": agents.count, "readers": agents.readers, "time_bits": agents.time_bits}
        values |= {"warps": agents.warps, "warps_per_block": agents.per_block, "columns": columns}
        values |= {"strict": watch.strict, "keeps_reads": watch.overlap.keeps_reads}
        values |= {"origin_count": m.UNKNOWN_ORIGIN, "watchpoint": getattr(watch.trace, "address", 0)}
        self._record[0] = tuple(values.get(name, 0) for name in m.MONITOR.names or ())
        self._reports = Reports(self.state, watch, agents, self.areas, buffers["origins"], lines_of, words)
        self._site_count = 0

    def warps(self, clusters: int) -> WatchedWarps:
        """Allocates the state for the warps of this many more resident clusters."""
        self._slots += clusters
        return WatchedWarps(self.agents, self.address, int(self.state["columns"]), self._slots - clusters, clusters)

    def know_sites(self, count: int) -> None:
        """Tells the monitor how many sites there now are, and looks up which faults are allowed at the new ones."""
        if count > m.MAX_SITES:
            raise Unavailable(f"at most {m.MAX_SITES:,} lines of a kernel can be watched. Pass check=False.")
        for site in range(self._site_count, count if "allowed" in self._buffers else 0):
            lines = self._lines_of(site)
            where = line_numbers(lines), places_of(lines)
            races, strays = (self.watch.allows(kind, *where) for kind in ("race", "out_of_bounds"))
            self._buffers["allowed"][site] = (races or site in self._passed_over) << m.RACE | strays << m.STRAY
        self._site_count = count

    def follow(self, earlier: Held) -> None:
        """Follows the value of the load that an earlier run's write raced with, and holds that race from the start."""
        race, state = earlier.finding, self.state
        state["suspect"], state["wanted"] = m.LOAD_AWAITED, race.other
        state["wanted_area"], state["wanted_place"], state["wanted_width"] = race.area, race.place, race.width
        self.held = Held(earlier.fault, race, None, followed=True, within_warp=False)

    def review(self, stray: Callable[[], str] = str) -> None:
        """Raises what native code has found, unless it is allowed or held back.

        `stray` describes the latest load from out of bounds.
        """
        state = self.state
        findings = [Finding(*values) for values in self._buffers["findings"][: state["finding_count"]].tolist()]
        state["attention"] = state["finding_count"] = 0
        if state["halt"] == m.RUN_AGAIN:
            raise RunAgain
        for finding in findings:
            self._judge(finding, stray)
        if state["halt"] == m.NO_MEMORY:
            raise MemoryError("there is no room for the sanitizer's shadow memory. Use blocks=, or check=False.")
        if state["halt"]:
            raise Unavailable(
                f"the sanitizer follows up to 2**{self.agents.time_bits} barriers and fences of one warp in a grid of "
                "this size. Name fewer blocks with blocks=, or pass check=False."
            )
        if state["traced"] > MAX_TRACE:
            raise Unavailable(
                f"a trace holds at most {MAX_TRACE:,} records, one for each lane's access. Trace fewer blocks, as with "
                "trace=[0] or blocks=[0], or use a smaller problem."
            )

    def _judge(self, finding: Finding, stray: Callable[[], str]) -> None:
        """Holds a finding as the fault to report, or lets it improve the held one. Raises that once it is settled."""
        reports, held = self._reports, self.held
        if held and finding.kind == m.UNDEFINED and finding.other == m.SUSPECT:
            held.verdict = held.verdict or reports.verdict(finding, held.finding)
        elif (
            self._is_with(finding, self._passed_over)
            or reports.is_harmless(finding)
            or self.tolerates(fault := reports.fault(finding, stray() if finding.kind == m.STRAY else ""))
        ):
            return
        elif held is None or (
            held.unwritten and finding.kind == m.RACE and held.unwritten.site in (finding.site, finding.other_site)
        ):
            origin = reports.origin(finding) if finding.kind == m.UNDEFINED else None
            shared = origin and origin.kind == m.UNWRITTEN and self.areas.regions[origin.area][0].space != "local"
            is_load = finding.kind in (m.RACE, m.STRAY) and not finding.how & m.WRITE
            followed = is_load and self.state["suspect"] == finding.kind << 24 | finding.site
            held = self.held = Held(fault, finding, origin if shared else None, followed, reports.within_warp(finding))
        elif held.within_warp and finding.repeats(held.finding) and not reports.within_warp(finding):
            held.fault, held.finding, held.within_warp = fault, finding, False
        else:
            held.has_rivals |= not self._is_with(finding, [held.finding.load_site])
        if held.settled:
            self._raise(held, "")

    @staticmethod
    def _is_with(finding: Finding, loads: Collection[int]) -> bool:
        """Whether it is a race with a load at one of these sites."""
        return finding.kind == m.RACE and not finding.how & m.OTHER_WRITES and finding.load_site in loads

    def _conclude(self, held: Held, unused: str) -> None:
        held.followed &= self.state["suspect"] != m.LOAD_AWAITED
        held.conclude(unused)
        self.held, self._raised = None, held

    def _raise(self, held: Held, unused: str) -> NoReturn:
        self._conclude(held, unused)
        raise held.fault

    def outcome(self, error: Exception) -> Held | None:
        """The fault to report for a launch that ended in this error, if the monitor has found one."""
        if held := self.held:
            held.second = held.second or (error if isinstance(error, KernelFault) else None)
            self._conclude(held, "The value had not been used when an error ended the launch.")
        return self._raised

    def tolerates(self, fault: KernelFault) -> bool:
        """Whether the fault is allowed. If it is, it becomes a warning at the end of the launch."""
        if allowed := self.watch.allows(fault.kind, fault.lines, fault.places):
            self._allowed.setdefault((fault.kind, *sorted(fault.lines)), fault)
        return allowed

    def spend(self, share: float) -> None:
        """Uses up a share of the time for which a fault may be held back, and raises the fault when that runs out."""
        if (held := self.held) and self.state["suspect"] != m.LOAD_AWAITED:
            held.grace -= share
            if held.grace < 0:
                self._raise(held, "The value had not been used a long while later.")

    def ended(self, positions: Collection[int] | None = None) -> None:
        """Call this when the clusters at these positions in the launch have ended, or with None when all have."""
        if self.state["attention"]:
            self.review()
        if not (held := self.held):
            return
        anywhere = held.unwritten and self.areas.regions[held.unwritten.area][0].space == "global"
        anywhere = anywhere or (held.followed and not held.verdict)  # Another block may use what this line loads.
        if positions is None or (not anywhere and held.finding.agent // self.agents.count in positions):
            self._raise(held, _NEVER_USED)

    def seen(self) -> Observations:
        counters, trace, last_write = None, None, ""
        if self.watch.count:
            table = self._buffers["counters"][: self._site_count]
            counters = [
                (self._lines_of(site), dict(zip(m.COUNTERS, table[site].tolist(), strict=True)))
                for site in np.flatnonzero(table.any(axis=1)).tolist()
            ]
        if self.watch.trace is not False:
            touches = self._buffers["trace"][: self.state["traced"]]
            trace = trace_records(touches, self.agents, self.areas, self._lines_of)
            if isinstance(self.watch.trace, Watchpoint):
                last_write = self._reports.last_write(self.watch.trace.address, touches)
        arrays = tuple((region.name, region.layout) for group in self.areas.regions for region in group)
        allowed, shadow_bytes = tuple(self._allowed.values()), int(self.state["most_held"])
        in_any_order = self.watch.check and not (allowed or self.state["has_atomics"])
        return Observations(
            counters, trace, allowed, shadow_bytes, arrays, last_write, in_any_order, self.areas.footprint()
        )
