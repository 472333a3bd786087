"""Words a race: its two accesses, and the synchronisation that it lacks."""

from collections.abc import Callable
from typing import Any, NamedTuple

from workbench.emulator.sanitizer.agents import Agents
from workbench.emulator.sanitizer.areas import Areas
from workbench.emulator.sanitizer.events import clocks
from workbench.emulator.sanitizer.events import state as m
from workbench.emulator.sanitizer.events.causes import diagnose
from workbench.emulator.sanitizer.finding import Finding
from workbench.emulator.sanitizer.watch import Lines


class Words(NamedTuple):
    """How a kernel's language spells the synchronisation that a report suggests."""

    sync_warp: str
    sync: str
    fence: str
    wait: str = "cudaGridDependencySynchronize()"
    product: str = "wgmma"  # the instruction by which the kernel's tensor cores read shared memory


TCGEN05 = "tcgen05.mma or .cp"
CUDA = Words("__syncwarp()", "__syncthreads()", "__threadfence()")
TRITON = Words("tl.debug_barrier()", "tl.debug_barrier()", "tl.debug_barrier()", "gdc_wait()")
SPEC = Words("w.sync_plane()", "w.sync()", "w.fence()")

# `line` is that of the site which `diagnose` names.
_CURES = {
    m.NARROW_FENCE: "The fence or release for the flag on line {line} does not reach this block. Use {fence}, or a "
    "release at a wider scope.",
    m.NO_ACQUIRE: "The read on line {line} sees the hand-over, but does not acquire it. Put {fence} after that read, "
    "or make it an acquire whose scope includes the writer.",
    m.RELAXED_ARRIVAL: "The arrival on line {line} is .relaxed, so it orders no memory. Make it .release.",
    m.NARROW_ARRIVAL: "The arrival on line {line} is at another block's mbarrier, but releases only to its own block. "
    "Make it .release.cluster.",
    m.ONE_LANE_ARRIVES: "The lane that arrives on line {line} does so only for itself. Put {sync_warp} before it.",
    m.ONE_LANE_WAITS: "Only another lane of this warp has waited, on line {line}. Put {sync_warp} after that.",
}


def name_of_access(how: int, product: str = "") -> str:
    """What to call an access with these flags, before the name of its place."""
    if how & m.TENSOR_MAP:
        return "copy's read of the tensor map at"
    if how & m.BY_GROUP:
        return f"{product} {'write to' if how & m.WRITE else 'read of'}"
    if how & m.ASYNCHRONOUS:
        return f"copy {'to' if how & m.WRITE else 'from'}"
    if how & m.TENSOR_MEMORY and how & m.UNSEEN:
        return "dealloc of"
    return "atomic on" if how & m.ATOMIC else "store to" if how & m.WRITE else "load of"


class Cures:
    def __init__(
        self, state: Any, agents: Agents, areas: Areas, lines_of: Callable[[int], Lines], words: Words
    ) -> None:
        self._state, self._agents, self._areas, self._lines_of, self._words = state, agents, areas, lines_of, words

    def _line(self, site: int) -> int:
        """The line in the kernel's own body."""
        return self._lines_of(site)[-1].number

    def _in_shared(self, finding: Finding) -> bool:
        return self._areas.holder(finding.area, finding.place)[0].space == "shared"

    def lacks_only_proxy_fence(self, finding: Finding) -> bool:
        is_async = finding.kind == m.RACE and finding.how & m.ASYNC_PROXY
        return bool(
            is_async
            and diagnose(finding.warp, finding.lane, finding.other, self._in_shared(finding))[0] == m.NO_PROXY_FENCE
        )

    def race(self, finding: Finding) -> str:
        """Describes both accesses of a race, and its cure."""
        agents, how = self._agents, finding.how
        agent, time = agents.agent_and_time(finding.other)
        other_writes = not how & m.WRITE or bool(how & m.OTHER_WRITES)
        place = self._areas.name(finding.area, finding.place)
        what = f"this {name_of_access(how, self._words.product)} {place} races with"
        if how & m.NON_COHERENT:
            return (
                f"{what} a store in the same launch, since it goes through the read-only cache, which stores do not "
                "update. Use a plain load: no __ldg or ld.global.nc, and no const __restrict__ on this pointer."
            )
        # A cluster's agents are its warps, then its warpgroups, and then its mbarriers' copies.
        if agent % agents.count >= agents.readers:
            copy = "a copy to it" if other_writes else "a copy that reads it"
            return f"{what} {copy}. Wait for the right phase of the copy's mbarrier."
        if agent % agents.count >= agents.warps and self._words.product == TCGEN05:
            return (
                f"{what} a {TCGEN05} that {'writes' if other_writes else 'reads'} it. Follow that with tcgen05.commit, "
                "and wait for the right phase of the commit's mbarrier."
            )
        if agent % agents.count >= agents.warps:
            return (
                f"{what} a wgmma that reads it. Wait for the wgmma before its stage is freed, and write to the stage "
                "only once it is free."
            )
        (block, thread), (own_block, _) = (agents.thread(x, finding.other & 31) for x in (agent, finding.agent))
        who = f"thread {thread}" + (f" of block {block}" if block != own_block else "")
        if how & m.TENSOR_MEMORY and time >= agents.pending_time - 1:
            kind = "st" if other_writes else "ld"
            return f"{what} a tcgen05.{kind} by the warp of {who}, still in flight. Put tcgen05.wait::{kind} after it."
        if time == agents.pending_time:
            return f"{what} a copy {'to' if other_writes else 'from'} it by {who}, still in flight. Wait for that copy."
        is_lingering = time == agents.pending_time - 1
        if is_lingering and self._in_shared(finding):
            return f"{what} an asynchronous store by {who}. Wait for the mbarrier that it signals."
        if other_writes and finding.other & clocks.PROXIED and not self._in_shared(finding):
            return (
                f"{what} a bulk copy to it by {who}. Wait for that copy before the hand-over, with "
                "cp.async.bulk.wait_group and no .read, which covers only the source."
                + f" If it is waited for: {self._cure(finding, agent, same_block=block == own_block)}"
                * (not is_lingering)
            )
        store = "an atomic or volatile store" if finding.other & clocks.STRONG else "a store"
        cure = self._cure(finding, agent, same_block=block == own_block)
        return f"{what} {store if other_writes else 'a load'} by {who}. {cure}"

    def _cure(self, finding: Finding, agent: int, *, same_block: bool) -> str:
        """Suggests the synchronisation that would order the access of `agent` and that of the finding."""
        how, other, words = finding.how, finding.other, self._words
        in_shared = self._in_shared(finding)
        both_strong = how & m.STRONG and other & clocks.STRONG
        if both_strong and (how & (m.IN_BLOCK | m.IN_CLUSTER) or other & (clocks.IN_BLOCK | clocks.IN_CLUSTER)):
            return "The scope of one does not include the other's thread. Use the GPU's scope: no _block, and no .cta."
        cause, site = m.NO_BARRIER, 0
        if how & m.ASYNC_PROXY or self._state["strict"] or self._state["has_observed"]:
            cause, site = diagnose(finding.warp, finding.lane, other, in_shared)
        if cause == m.NO_PROXY_FENCE and how & m.ASYNC_PROXY:
            return self._proxy_fence(finding, in_shared=in_shared)
        if cause in _CURES:
            return _CURES[cause].format(line=self._line(site), **words._asdict())
        if both_strong:
            return (
                f"A volatile load may be stale: the flag or ticket on line {self._line(site)} does not release the "
                f"store. Put {words.fence} before that line."
            )
        if agent == finding.agent:
            cure = f"Lanes do not run in step: put {words.sync_warp} between the two."
        elif same_block:
            cure = f"Put {words.sync} between the two."
        elif agent // self._agents.count == finding.agent // self._agents.count:
            cure = "Put a barrier of the cluster between the two."
        else:
            cure = f"Blocks run in any order: use atomics, or hand the data over with {words.fence} and an atomic flag."
        if how & m.TENSOR_MEMORY and how & m.BY_GROUP and how & m.WRITE:
            cure += " If the other should come second, let it wait for the mbarrier of a tcgen05.commit."
        if cause == m.NO_RELEASE:
            both = f"{words.sync} and then {words.fence}" if words.sync != words.fence else words.sync
            cure += (
                f" If the lock or flag on line {self._line(site)} should order them, put {words.fence} before it, or "
                f"{both} if one thread signals for others."
            )
        if same_block and self._lines_of(finding.site) == self._lines_of(finding.other_site):
            cure += " If threads are meant to update one element, use an atomic."
        return cure

    def _proxy_fence(self, finding: Finding, *, in_shared: bool) -> str:
        first, second = self._line(finding.other_site), self._line(finding.site)
        if finding.how & m.TENSOR_MAP:
            return (
                "Copies read tensor maps through a cache of their own. Put fence.proxy.tensormap::generic.release "
                f"after line {first}, and its .acquire before line {second}."
            )
        fence = "fence.proxy.async" + (".shared::cta" if in_shared else ".global")
        return (
            f"A barrier is not enough, since this access goes through the async proxy. Put {fence} after line {first}, "
            f"before the barrier that leads to line {second}."
        )
