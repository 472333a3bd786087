"""Turns a finding into a fault that says what happened, where, and how to mend it."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from workbench.core.dtypes import NDArray
from workbench.core.errors import FaultKind, KernelFault
from workbench.emulator.machine.faults import kernel_fault, line_numbers
from workbench.emulator.sanitizer.agents import Agents
from workbench.emulator.sanitizer.areas import Areas
from workbench.emulator.sanitizer.events import clocks
from workbench.emulator.sanitizer.events import state as m
from workbench.emulator.sanitizer.watch import Lines


class Finding(NamedTuple):
    kind: int
    site: int
    other: int
    how: int
    agent: int
    lane: int
    area: int
    place: int
    width: int

    @property
    def other_site(self) -> int:
        """The site of a race's other access."""
        return self.other >> clocks.SITE_SHIFT & m.MAX_SITES - 1

    def repeats(self, race: "Finding") -> bool:
        return (self.kind, self.site, self.other_site) == (race.kind, race.site, race.other_site)


class Words(NamedTuple):
    """How a kernel's language spells the synchronisation that a report suggests."""

    sync_warp: str
    sync: str
    fence: str


CUDA = Words("__syncwarp()", "__syncthreads()", "__threadfence()")
TRITON = Words("tl.debug_barrier()", "tl.debug_barrier()", "tl.debug_barrier()")
SPEC = Words("w.sync_plane()", "w.sync()", "w.fence()")

_USES = {m.TO_ADDRESS: "an address", m.TO_BRANCH: "a branch"}
_USES |= {m.TO_ATOMIC: "an atomic", m.TO_OPERAND: "a count or a mask"}
_PLAIN: dict[int, tuple[FaultKind, str]] = {
    m.OWN_LANE_MISSING: ("bad_shuffle", "this lane runs an instruction whose mask does not name it. Mend the mask."),
    m.MASKS_DIFFER: (
        "bad_shuffle",
        "this lane's mask names a lane that passes another mask. Give all that take part the same.",
    ),
    m.SPLIT_BARRIER: (
        "divergent_barrier",
        "lanes of one warp wait at different barriers. Move the barrier out of the branch or loop.",
    ),
    m.IN_FLIGHT: ("race", "a wgmma's result is used before its wait. Commit its group, and wait for that group."),
    m.OWNER_GONE: (
        "race",
        "this access is to the shared memory of a block that has exited. End the kernel with a barrier of the cluster.",
    ),
}


class Reports:
    def __init__(
        self, state: Any, agents: Agents, areas: Areas, origins: NDArray, lines_of: Callable[[int], Lines], words: Words
    ) -> None:
        self._state = state
        self._agents, self._areas, self._origins, self._lines_of, self._words = agents, areas, origins, lines_of, words

    def fault(self, finding: Finding, stray: str) -> KernelFault:
        """The fault for a finding. If that is a load from out of bounds, `stray` describes it."""
        kind: FaultKind
        sites = [finding.site]
        if finding.kind == m.RACE:
            kind, what, sites = "race", self._race(finding), [finding.other_site, finding.site]
        elif finding.kind == m.STRAY:
            kind, what = "out_of_bounds", stray
        elif finding.kind == m.UNDEFINED:
            origin = self.origin(finding)
            if origin and origin.kind == m.RACE:
                return self.fault(origin, stray).adding(self.verdict(finding, finding))
            kind = "bad_shuffle" if origin and origin.kind == m.ABSENT else "uninitialized"
            what = f"{self._use(finding)} depends on {self._source(origin)}."
            sites = [origin.site, finding.site] if origin else sites
        else:
            kind, what = _PLAIN[finding.kind]
            sites = [finding.other, finding.site] if finding.kind in (m.SPLIT_BARRIER, m.IN_FLIGHT) else sites
        lines = [line for site in sites for line in self._lines_of(site)]
        return kernel_fault(kind, what, lines, *self._agents.thread(finding.agent, finding.lane))

    def last_write(self, address: int, touches: NDArray) -> str:
        """Describes the last write to a watchpoint, whose trace has at most one record.

        Returns "" if no argument is at the address.
        """
        if (area := self._areas.number_at(address)) is None:
            return ""
        element = self._areas.name(area, address)
        if not len(touches):
            return f"no thread wrote {element}."
        what, agent = int(touches["what"][0]), int(touches["agent"][0])
        block, thread = self._agents.thread(agent, what & 31)
        lines = self._lines_of(what >> 24 & m.MAX_SITES - 1)
        return "\n".join([f"{element} was last written by block {block}, thread {thread}:", *map(str, lines)])

    def origin(self, finding: Finding) -> Finding | None:
        """The access that made the undefined value which this finding used, if that is known."""
        return Finding(*self._origins[finding.other].tolist()) if m.UNKNOWN_ORIGIN < finding.other < m.SUSPECT else None

    def is_harmless(self, finding: Finding) -> bool:
        """Compilers branch on unset registers where either path is right. Only stores and atomics count for those."""
        origin = self.origin(finding) if finding.kind == m.UNDEFINED else None
        is_unset = origin is not None and origin.kind == m.UNSET and finding.how not in (m.TO_GLOBAL, m.TO_ATOMIC)
        return is_unset or (self._words is TRITON and self._is_tritons_idiom(finding, origin))

    def _is_tritons_idiom(self, finding: Finding, origin: Finding | None) -> bool:
        """Whether it is something that Triton's generated code relies on, which a kernel's author cannot mend."""
        if finding.kind == m.RACE and finding.how & m.WRITE and not finding.how & m.ASYNCHRONOUS:
            if finding.how & m.OTHER_WRITES:
                # A change of layout stores the threads' copies of a value, which may be a rounding apart, to one word.
                is_shared = self._areas.holder(finding.area, finding.place)[0].space == "shared"
                return is_shared and finding.site == finding.other_site
            # A warp's lanes run in step, so all of them have loaded before any stores.
            return finding.other >> clocks.TIME_SHIFT + self._agents.time_bits == finding.agent
        if finding.kind == m.IN_FLIGHT:
            # Triton leaves some waits of `tl.dot` to the assembler. In Gluon the waits are the author's.
            return self._comes_from(finding.other, r"\bdot\b")
        if origin and origin.kind == m.RACE and finding.how == m.TO_BRANCH:
            # A spare thread's value may go through a function that branches, such as tanh, and still be dropped.
            lines = [line.source for line in self._lines_of(finding.site)]
            return any(lines) and not self._comes_from(finding.site, r"\b(if|elif|for|while|\w*assert)\b")
        return False

    def _comes_from(self, site: int, pattern: str) -> bool:
        """Whether the innermost line of source that made an instruction has this pattern."""
        return bool(re.search(pattern, next(filter(None, (line.source for line in self._lines_of(site))), "")))

    def verdict(self, use: Finding, load: Finding) -> str:
        line = line_numbers(self._lines_of(use.site))[0]
        is_own = use.agent // self._agents.count == load.agent // self._agents.count
        subject = "The value" if is_own else "In another block this line has the same fault, and its value"
        return f"{subject} is used: {self._use(use)} on line {line} depends on it."

    def within_warp(self, finding: Finding) -> bool:
        """Whether it is a race between the lanes of one warp, in a launch whose blocks or clusters have other warps."""
        other = finding.other >> clocks.TIME_SHIFT + self._agents.time_bits
        return finding.kind == m.RACE and other == finding.agent and self._agents.warps > 1

    def _use(self, finding: Finding) -> str:
        if finding.how == m.TO_GLOBAL:
            return f"the value stored to {self._areas.name(finding.area, finding.place)}"
        return _USES[finding.how]

    def _source(self, origin: Finding | None) -> str:
        if origin is None:
            return "an undefined value"
        if origin.kind == m.UNWRITTEN:
            region = self._areas.holder(origin.area, origin.place)[0]
            cure = "Write it first, or pass it without wb.Out" if region.is_out else "Write it first"
            if region.space == "global" and not region.is_out:
                cure = "An earlier launch had it in wb.Out and left that part unwritten, or it is newly allocated"
            example = self._areas.name(origin.area, origin.place)
            return f"memory that nothing has written, such as {example}. {cure}"
        return {
            m.STRAY: "a load from out of bounds, which is allowed but gives no defined value. Guard its result",
            m.ABSENT: "a shuffle from a lane that is masked off, has exited or does not exist. Guard its result",
            m.UNSET: "a variable that nothing has set. Give it a value where it is declared",
            m.MASKED: "a value that was made while this lane was masked off. Declare it before the branch or loop, "
            "and assign with `name[...] = value` or `+=`",
        }[origin.kind]

    def _race(self, finding: Finding) -> str:
        """Describes both accesses of a race, and its cure. `finding.other` is the stamp of the earlier access."""
        agents, how = self._agents, finding.how
        agent, time = divmod(finding.other >> clocks.TIME_SHIFT, 1 << agents.time_bits)
        other_writes = not how & m.WRITE or bool(how & m.OTHER_WRITES)
        mine = "atomic on" if how & m.ATOMIC else "store to" if how & m.WRITE else "load of"
        mine = "wgmma read of" if how & m.BY_GROUP else mine
        mine = f"copy {'to' if how & m.WRITE else 'from'}" if how & m.ASYNCHRONOUS and not how & m.BY_GROUP else mine
        what = f"this {mine} {self._areas.name(finding.area, finding.place)} races with"
        if agent % agents.count >= agents.readers:
            return f"{what} a copy to it. Wait for the right phase of the copy's mbarrier."
        if agent % agents.count >= agents.warps:
            return f"{what} a wgmma that reads it. Free a stage only after the wait for its wgmma, and wait for that."
        (block, thread), (own_block, _) = (agents.thread(x, finding.other & 31) for x in (agent, finding.agent))
        who = f"thread {thread}" + (f" of block {block}" if block != own_block else "")
        if time == (1 << agents.time_bits) - 1:
            return f"{what} a copy {'to' if other_writes else 'from'} it by {who}, still in flight. Wait for that copy."
        store = "an atomic or volatile store" if finding.other & clocks.STRONG else "a store"
        theirs = store if other_writes else "a load"
        one_line = block == own_block and self._lines_of(finding.site) == self._lines_of(finding.other_site)
        atomic = " If threads are meant to update one element, use an atomic." * one_line
        return f"{what} {theirs} by {who}. {self._cure(agent, finding, block == own_block)}{atomic}"

    def _cure(self, agent: int, finding: Finding, same_block: bool) -> str:
        words = self._words
        hint = f" If a lock or a flag is to order them, put {words.fence} before it is freed or set."
        fence = hint if self._state["signalled"] else ""
        if agent == finding.agent:
            return f"Lanes do not run in step: put {words.sync_warp} between the two.{fence}"
        if same_block:
            return f"Put {words.sync} between the two.{fence}"
        if agent // self._agents.count == finding.agent // self._agents.count:
            return f"Put a barrier of the cluster between the two.{fence}"
        return f"Blocks run in any order: use atomics, or hand the data over with {words.fence} and an atomic flag."
