"""Turns a finding into a fault that says what happened, where, and how to mend it."""

import re
from collections.abc import Callable
from typing import Any

from workbench.core.dtypes import NDArray
from workbench.core.errors import FaultKind, KernelFault
from workbench.emulator.machine.faults import kernel_fault, line_numbers
from workbench.emulator.sanitizer.agents import Agents
from workbench.emulator.sanitizer.areas import Areas
from workbench.emulator.sanitizer.cures import TCGEN05, TRITON, Cures, Words, name_of_access
from workbench.emulator.sanitizer.events import state as m
from workbench.emulator.sanitizer.finding import Finding
from workbench.emulator.sanitizer.footprint import READ, WRITTEN, Piece
from workbench.emulator.sanitizer.watch import Lines, Watch

_USES = {m.TO_ADDRESS: "an address", m.TO_BRANCH: "a branch"}
_USES |= {m.TO_ATOMIC: "an atomic", m.TO_OPERAND: "a count or a mask"}
_FIXED_MESSAGES: dict[int, tuple[FaultKind, str]] = {
    m.OWN_LANE_MISSING: ("bad_shuffle", "this lane runs an instruction whose mask does not name it. Mend the mask."),
    m.MASKS_DIFFER: (
        "bad_shuffle",
        "this lane's mask names a lane that passes a different mask. Give the same mask to all lanes that take part.",
    ),
    m.SPLIT_BARRIER: (
        "divergent_barrier",
        "lanes of one warp wait at different barriers. Move the barrier out of the branch or loop.",
    ),
    m.IN_FLIGHT: ("race", "a wgmma's result is used before its wait. Commit its group, and wait for that group."),
    m.OWNER_GONE: (
        "race",
        "this access is to the shared memory of a block that may have exited. End the kernel with a barrier of the "
        "cluster, or let that block wait for an arrival that follows this access.",
    ),
    m.OWNER_ABSENT: (
        "race",
        "this access is to the shared memory of a block that may not have started. Put a barrier of the cluster before "
        "it.",
    ),
    m.COPY_OUTLIVES: (
        "race",
        "a block may exit while this copy still uses its shared memory. Let that block wait for the copy's mbarrier, "
        "or for a block that has, before it exits.",
    ),
    m.SOURCE_OUTLIVED: (
        "race",
        "the block may exit while this copy still reads its shared memory. End with cp.async.bulk.wait_group.read 0.",
    ),
    m.BARRIERS_APART: (
        "divergent_barrier",
        "warps of one block wait at different __syncthreads(). Move the barrier out of the branch or loop.",
    ),
    m.COUNTS_DIFFER: (
        "divergent_barrier",
        "other warps have arrived at this barrier with another thread count. Give each group a barrier of its own "
        "number; __syncthreads() uses number 0.",
    ),
    m.ARRIVES_TWICE: (
        "divergent_barrier",
        "this warp arrives at a barrier again before it has opened. Wait at another barrier between the two arrivals.",
    ),
    m.NEVER_ARRIVED: (
        "divergent_barrier",
        "this thread waits at the cluster's barrier without having arrived. Put barrier.cluster.arrive before it.",
    ),
    m.REMOTE_WAIT: (
        "trap",
        "this is a wait at another block's mbarrier, which allows only arrivals. Wait at one in this block.",
    ),
    m.PHASE_UNSEEN: (
        "race",
        "this arrival belongs to a new phase of the mbarrier, but no thread has waited for the last one. A late waiter "
        "could miss it. Wait for each phase before the next begins.",
    ),
    m.MUST_NOT_COMPLETE: ("trap", "this .noComplete arrival completes its mbarrier's phase. Use a plain arrival."),
    m.LONG_SOURCE: ("out_of_bounds", "this cp.async's src-size is larger than its cp-size. Clamp it to that size."),
    m.PARTIAL_WARPGROUP: (
        "divergent_barrier",
        "only part of a warpgroup runs this wgmma. It needs all 128 threads of four warps, the first of which has a "
        "number that is a multiple of 4.",
    ),
    m.NO_WGMMA_FENCE: (
        "race",
        "this wgmma is the first, or its registers have changed since the last wgmma.fence. Put wgmma.fence before it.",
    ),
}
_BRANCHES = r"\b(if|elif|for|while|switch|\w*assert)\b"  # in a line of source
_WITH_SECOND_SITE = (m.SPLIT_BARRIER, m.IN_FLIGHT, m.BARRIERS_APART, m.ARRIVES_TWICE)


class Reports:
    """Words the findings of one launch. `origins` holds an example access for each mark of an undefined value."""

    def __init__(
        self,
        state: Any,
        watch: Watch,
        agents: Agents,
        areas: Areas,
        origins: NDArray,
        lines_of: Callable[[int], Lines],
        words: Words,
    ) -> None:
        self._watch, self._cures = watch, Cures(state, agents, areas, lines_of, words)
        self._agents, self._areas, self._origins, self._lines_of, self._words = agents, areas, origins, lines_of, words

    def fault(self, finding: Finding, stray: str) -> KernelFault:
        """Builds the fault for a finding. For a load from out of bounds, `stray` is the message."""
        kind: FaultKind
        sites = [finding.site]
        if finding.kind == m.RACE:
            kind, what, sites = "race", self._cures.race(finding), [finding.other_site, finding.site]
        elif finding.kind == m.STRAY:
            kind, what = "out_of_bounds", stray
        elif finding.kind == m.OVERRUN:
            kind, what = "out_of_bounds", self._overrun(finding)
        elif finding.kind in (m.BEFORE_WAIT, m.BESIDE_STREAM):
            kind, what = "race", self._between_launches(finding)
        elif finding.kind == m.UNDEFINED:
            origin = self.origin(finding)
            if origin and origin.kind == m.RACE:  # This race counts only now that its load's value is used.
                return self.fault(origin, stray).adding(self.verdict(finding, finding))
            kind = "bad_shuffle" if origin and origin.kind == m.ABSENT else "uninitialized"
            what = f"{self._use(finding)} depends on {self._source(origin)}."
            sites = [origin.site, finding.site] if origin else sites
        else:
            kind, what = _FIXED_MESSAGES[finding.kind]
            sites = [finding.other, finding.site] if finding.kind in _WITH_SECOND_SITE else sites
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
        lines = self._lines_of((what >> 24) & (m.MAX_SITES - 1))
        return "\n".join([f"{element} was last written by block {block}, thread {thread}:", *map(str, lines)])

    def origin(self, finding: Finding) -> Finding | None:
        """The access that made the undefined value which this finding used, if that is known."""
        return Finding(*self._origins[finding.other].tolist()) if m.UNKNOWN_ORIGIN < finding.other < m.SUSPECT else None

    def is_harmless(self, finding: Finding) -> bool:
        """Whether the finding needs no report, because correct code that the user cannot mend relies on it."""
        origin = self.origin(finding) if finding.kind == m.UNDEFINED else None
        if origin and origin.kind == m.UNSET and finding.how == m.TO_BRANCH and not self._watch.strict:
            # Libraries sort and reduce the unset items of a partial tile, and functions such as tanh branch on them.
            in_library = any(line.has_library for line in self._lines_of(finding.site))
            return in_library or not self._comes_from(finding.site, _BRANCHES)
        if self._words.product == TCGEN05 and not self._watch.strict and self._cures.lacks_only_proxy_fence(finding):
            # CuTe's tutorial and Triton's `tl.dot` give tcgen05 what they have stored, after only a barrier.
            is_dot = self._words.sync == TRITON.sync and self._comes_from(finding.site, r"\bdot(_scaled)?\b")
            return is_dot or any(
                "cooperative_copy" in (line.source or "") for line in self._lines_of(finding.other_site)
            )
        return self._words.sync == TRITON.sync and self._is_tritons_idiom(finding, origin)

    def _is_tritons_idiom(self, finding: Finding, origin: Finding | None) -> bool:
        """Whether it is something that Triton's generated code relies on, which a kernel's author cannot mend."""
        if finding.kind == m.RACE and finding.how & m.WRITE and not finding.how & m.ASYNCHRONOUS:
            if finding.how & m.OTHER_WRITES:
                # A change of layout stores the threads' copies of a value, which may be a rounding apart, to one word.
                is_shared = self._areas.holder(finding.area, finding.place)[0].space == "shared"
                return is_shared and finding.site == finding.other_site
            # A warp's lanes run in step, so all of them have loaded before any stores.
            return self._agents.agent_and_time(finding.other)[0] == finding.agent
        is_lingering = self._agents.agent_and_time(finding.other) == (finding.agent, self._agents.pending_time - 1)
        if finding.kind == m.RACE and finding.how & m.ASYNC_PROXY and is_lingering:
            # A descriptor's store waits only for its source, also if the same warp then copies from or to its target.
            return not self._watch.strict and self._comes_from(finding.other_site, r"\.store\b")
        if finding.kind == m.IN_FLIGHT:
            # Triton leaves some waits of `tl.dot` to the assembler. In Gluon the waits are the author's.
            return self._comes_from(finding.other, r"\bdot\b")
        if origin and origin.kind == m.RACE and finding.how == m.TO_BRANCH:
            # A spare thread's value may go through a function that branches, such as tanh, and still be dropped.
            lines = [line.source for line in self._lines_of(finding.site)]
            return any(lines) and not self._comes_from(finding.site, _BRANCHES)
        return False

    def _comes_from(self, site: int, pattern: str) -> bool:
        """Whether the innermost line of source that made an instruction has this pattern."""
        return bool(re.search(pattern, next(filter(None, (line.source for line in self._lines_of(site))), "")))

    def verdict(self, use: Finding, load: Finding) -> str:
        """The sentence that says where a faulty load's value is used."""
        line = line_numbers(self._lines_of(use.site))[0]
        same_cluster = use.agent // self._agents.count == load.agent // self._agents.count
        subject = (
            "The value"
            if same_cluster or load.how & m.WRITE
            else "In another block this line has the same fault, and its value"
        )
        return f"{subject} is used: {self._use(use)} on line {line} depends on it."

    def within_warp(self, finding: Finding) -> bool:
        """Whether it is a race between the lanes of one warp, in a launch whose blocks or clusters have other warps."""
        other_agent = self._agents.agent_and_time(finding.other)[0]
        return finding.kind == m.RACE and other_agent == finding.agent and self._agents.warps > 1

    def _use(self, finding: Finding) -> str:
        """Names what an undefined value was used for."""
        if finding.how == m.TO_GLOBAL:
            return f"the value stored to {self._areas.name(finding.area, finding.place)}"
        return _USES[finding.how]

    def _source(self, origin: Finding | None) -> str:
        """Says where an undefined value came from, and how to mend that."""
        if origin is None:
            return "an undefined value"
        if origin.kind == m.UNWRITTEN:
            region = self._areas.holder(origin.area, origin.place)[0]
            cure = "Write it first, or pass it without wb.Out" if region.is_out else "Write it first"
            if region.space == "global" and not (region.is_out or region.untyped):
                cure = "An earlier launch had it in wb.Out and left that part unwritten, or it is newly allocated"
            example = self._areas.name(origin.area, origin.place)
            return f"memory that nothing has written, such as {example}. {cure}"
        return {
            m.STRAY: "a load from out of bounds, which is allowed but gives no defined value. Guard its result",
            m.ABSENT: "a shuffle from a lane that is masked off, has exited or does not exist. Guard its result",
            m.UNSET: "a variable that nothing has set. Give it a value where it is declared",
            m.NO_OTHER: "an element that a load has masked off, which is undefined. Pass other= to tl.load",
            m.MASKED: "a value that was made while this lane was masked off. Declare it before the branch or loop, "
            "and assign with `name[...] = value` or `+=`",
        }[origin.kind]

    def _overrun(self, finding: Finding) -> str:
        length, is_parameter = divmod(finding.how, 2)
        byte = finding.other - (m.OFFSET_MASK + 1) * (finding.other > m.OFFSET_MASK // 2)
        what = "a parameter" if is_parameter else "a local array"
        return (
            f"this access is at byte {byte:,} of {what} that has {length:,} bytes, and so in another. Check the index."
        )

    def _between_launches(self, finding: Finding) -> str:
        """Describes a race with the previous launch, or with work in another stream. `other` is that work's use."""
        what = f"this {name_of_access(finding.how)} {self._areas.name(finding.area, finding.place)} races with"
        verb = "writes" if finding.other >= WRITTEN else "reads"
        if finding.kind == m.BEFORE_WAIT and (previous := self._watch.overlap.previous):
            line = self._lines_of(finding.site)[-1].number
            return (
                f"{what} {previous.name}, which {verb} it. With programmatic dependent launch, that "
                f"kernel may still be running: put {self._words.wait} before line {line}."
            )
        place = Piece.of_range(finding.place, finding.place + finding.width, READ)
        work = next(x for x in self._watch.overlap.beside if x.meets(place, slice(finding.other, finding.other + 1)))
        return f"{what} {work.name}, which {verb} it. {work.cure}"
