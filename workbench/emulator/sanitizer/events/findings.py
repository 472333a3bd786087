"""Records the faults that native code finds, for Python to review, and the origins of undefined values."""

from typing import Any

from workbench.emulator.intrinsics import address_of, record
from workbench.emulator.native import i64, inline, outlined
from workbench.emulator.sanitizer.events import state as m
from workbench.emulator.sanitizer.events.clocks import agent_of, site_of
from workbench.emulator.sanitizer.events.heap import FINDING, ORIGIN, entry

NOWHERE = (0, 0, 0)  # the place of a finding that involves no memory


@inline
def place_in(area: Any, address: int, width: int) -> tuple[int, int, int]:
    """What Python needs to name an access: its area's number, its position, and its size.

    The position is a host address in global memory, and otherwise an offset in the block's or thread's copy of the
    array.
    """
    return area.number, address if area.space == m.GLOBAL else (address - area.start) % area.pitch, width


@inline
def _fill(address: int, warp: Any, kind: int, site: int, lane: int, place: tuple[int, int, int]) -> Any:
    """Writes the fields that all findings have to the record at `address`, and returns that record."""
    finding = record(address, m.FINDING)
    finding.kind, finding.site, finding.agent, finding.lane = kind, site, warp.base + warp.index, lane
    finding.area, finding.place, finding.width = place
    finding.warp = address_of(warp)
    return finding


@outlined
def note(
    monitor: Any, warp: Any, kind: int, site: int, lane: int, other: int, how: int, place: tuple[int, int, int]
) -> None:
    """Records a finding, once for each kind and pair of sites.

    `other` is the stamp of the access that a race is with, the origin of an undefined value, or a second site.
    """
    second = other
    if kind == m.RACE:  # A race between warps needs a different cure from one between lanes, so both are kept.
        second = site_of(other) | ((agent_of(monitor, other) == warp.base + warp.index) << 16)
    # `entry` gives a (key, value) pair. The value is 1 once this finding has been recorded.
    seen = entry(monitor, FINDING | (kind << 48) | (site << 24) | second)
    if not seen[1] and monitor.finding_count < m.MAX_FINDINGS:
        finding = _fill(monitor.findings + monitor.finding_count * m.FINDING_BYTES, warp, kind, site, lane, place)
        finding.other, finding.how = other, how
        monitor.finding_count += 1
        seen[1] = monitor.attention = 1


@inline
def note_for(monitor: Any, warp: Any, index: int, kind: int, site: int, lane: int) -> None:
    """Records a finding for the warp with this index in the cluster. A cluster's records of warps are adjacent."""
    other = record(address_of(warp) + (index - warp.index) * m.WATCHED_WARP_BYTES, m.WATCHED_WARP)
    note(monitor, other, i64(kind), site, i64(lane), i64(0), i64(0), NOWHERE)


@outlined
def origin(monitor: Any, warp: Any, kind: int, site: int, lane: int, place: tuple[int, int, int]) -> Any:
    """Returns the mark for the undefined values of one kind that a site gets from one area.

    The mark is an index in `monitor.origins`, where the first such access is kept as an example for the report. Once
    the marks run out, it is UNKNOWN_ORIGIN.
    """
    known = entry(monitor, ORIGIN | (kind << 48) | (site << 24) | place[0])
    if not known[1]:
        known[1] = m.UNKNOWN_ORIGIN
        if monitor.origin_count + 1 < m.SUSPECT:
            known[1] = monitor.origin_count = monitor.origin_count + 1
            _fill(monitor.origins + known[1] * m.FINDING_BYTES, warp, kind, site, lane, place)
    return known[1]


@inline
def race_origin(
    monitor: Any, warp: Any, site: int, lane: int, other: int, how: int, place: tuple[int, int, int]
) -> Any:
    """Returns the mark for a load whose race is reported only if its value is used."""
    count, mark = monitor.origin_count, origin(monitor, warp, i64(m.RACE), site, lane, place)
    if mark > count:  # The origin is new.
        example = record(monitor.origins + mark * m.FINDING_BYTES, m.FINDING)
        example.other, example.how = other, how
    return mark


@inline
def is_suspect(monitor: Any, kind: int, site: int) -> Any:
    """Whether this is the faulty load that will be reported, which is the first one to ask.

    Its value gets the mark SUSPECT, so that the report can say whether the value is used.
    """
    if not monitor.suspect:
        monitor.suspect = (kind << 24) | site
    return monitor.suspect == ((kind << 24) | site)
