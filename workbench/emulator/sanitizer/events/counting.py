"""Counts what each access costs, by the rules of Nsight Compute's counters on Hopper, and writes the trace."""

from typing import Any

from numpy import int32 as i32
from numpy import uint8 as u8

from workbench.core.targets import BANK_BYTES, BANKS
from workbench.emulator.intrinsics import at, ballot, count_ones, count_trailing_zeros, hidden, record, scratch
from workbench.emulator.native import i64, inline, outlined
from workbench.emulator.sanitizer.events import state as m

_GLOBAL, _SHARED = m.COUNTERS.index("global_load_requests"), m.COUNTERS.index("shared_load_requests")
_TENSOR_MEMORY = m.COUNTERS.index("tensor_memory_load_bytes")
_INSTRUCTIONS, _LANES, _TENSOR_INSTRUCTIONS, _MULTIPLY_ADDS = range(4)
_SECTOR_SHIFT = 5  # A sector of global memory has 32 bytes.


@inline
def operation(how: int) -> Any:
    """The index in `TRACED` of an access: a load, a store or an atomic."""
    return 2 if how & m.ATOMIC else how & m.WRITE


@inline
def _counters(monitor: Any, site: int, first: int) -> Any:
    """Points to a site's counters, from the one with the index `first` in `COUNTERS` on."""
    return at(monitor.counters + 8 * (site * m.COUNTER_COUNT + first), i64)


@inline
def count_instructions(monitor: Any, site: int, count: int, lanes: int, multiply_adds: int) -> None:
    counters = _counters(monitor, site, 0)
    counters[_INSTRUCTIONS] += count
    counters[_LANES] += lanes
    counters[_TENSOR_INSTRUCTIONS] += count if multiply_adds else 0
    counters[_MULTIPLY_ADDS] += multiply_adds


@inline
def count_product(monitor: Any, site: int, multiply_adds: int) -> None:
    """For an instruction whose shape is not known before it runs."""
    _counters(monitor, site, _TENSOR_INSTRUCTIONS)[0] += 1
    _counters(monitor, site, _MULTIPLY_ADDS)[0] += multiply_adds


@outlined
def _busiest_bank(places: Any, lanes: int, shift: int, banks: int, count_repeats: bool) -> int:
    """Returns how many accesses the busiest bank must serve.

    Memory is cut into granules of 1 << shift bytes, which are dealt out in turn to the banks. Lanes that access the
    same granule count once, unless `count_repeats` is set.
    """
    # For each bank, `load` counts its accesses, and `newest` and `older` form a linked list of their lanes.
    load, newest, older, most = scratch(32, i32), scratch(32, i32), scratch(32, i32), 0
    for bank in range(hidden(32)):
        load[bank], newest[bank] = 0, -1
    while lanes:
        lane = count_trailing_zeros(lanes)
        lanes &= lanes - 1
        granule = places[lane] >> shift
        bank = granule & (banks - 1)
        other = newest[bank]
        while other >= 0 and (count_repeats or (places[other] >> shift) != granule):
            other = older[other]
        if other < 0:
            older[lane], newest[bank], load[bank] = newest[bank], lane, load[bank] + 1
            most = max(most, load[bank])
    return most


@inline
def _lanes_with(places: Any, lanes: int, shift: int, lane: int) -> Any:
    """The mask of those `lanes` that access the same granule of 1 << shift bytes as `lane`."""
    same, granule = scratch(32, i64), places[lane] >> shift
    for other in range(hidden(32)):
        same[other] = (places[other] >> shift) == granule
    return ballot(same) & lanes


@inline
def sectors_of(places: Any, lanes: int, atomic: bool) -> Any:
    """Counts the sectors of a global access. Atomics on one address take turns, and each turn counts."""
    count = 0
    while lanes:
        sector = _lanes_with(places, lanes, _SECTOR_SHIFT, count_trailing_zeros(lanes))
        lanes &= ~sector
        count += _busiest_bank(places, sector, i64(0), i64(32), atomic) if atomic else 1
    return count


@inline
def _in_pairs(places: Any, lanes: int, distance: int) -> Any:
    """Whether every two active lanes whose numbers differ by the bit `distance` have the same address."""
    paired = True
    for lane in range(32):
        paired &= not (lanes >> lane) & (lanes >> (lane ^ distance)) & 1 or places[lane] == places[lane ^ distance]
    return paired


@inline
def served_together(space: int, places: Any, lanes: int, width: int, how: int) -> Any:
    """How many consecutive lanes the hardware serves as a group: 8, 16 or 32. It is 0 if only bytes are counted.

    In shared memory a group is as many lanes as fill all banks once. A load of 8 or 16 bytes doubles that if its lanes
    read the same addresses in pairs.
    """
    if how & m.BYTES_ONLY:
        return 0
    granule = max(width, BANK_BYTES) if space == m.SHARED else BANK_BYTES
    group = BANK_BYTES * BANKS // granule
    if (
        granule > BANK_BYTES
        and not how & (m.WRITE | m.MATRIX)
        and (_in_pairs(places, lanes, 1) or _in_pairs(places, lanes, 2))
    ):
        group *= 2
    return group


@inline
def wavefronts_of(places: Any, lanes: int, width: int, how: int) -> Any:
    """Returns the wavefronts and the bank conflicts of an access to shared memory.

    It serves a group of lanes in as many wavefronts as the group's busiest bank has words.
    """
    granule, group = max(width, BANK_BYTES), served_together(m.SHARED, places, lanes, width, how)
    total = conflicts = 0
    for first in range(0, 32, group):
        members = lanes & (((1 << group) - 1) << first)
        wavefronts = _busiest_bank(
            places, members, count_trailing_zeros(granule), BANK_BYTES * BANKS // granule, (how & m.ATOMIC) != 0
        )
        total, conflicts = total + wavefronts, conflicts + max(wavefronts - 1, 0)
    return total, conflicts


@outlined
def count_access(monitor: Any, site: int, space: int, places: Any, lanes: int, width: int, how: int) -> None:
    """Adds an access to its site's counters."""
    if how & m.TENSOR_MEMORY:
        _counters(monitor, site, _TENSOR_MEMORY)[how & m.WRITE] += width * count_ones(lanes)
        return
    # Shared memory has a fourth operation, the asynchronous store. An operation's counters are requests [0], bytes [1],
    # and then sectors [2] in global memory, or wavefronts [2] and bank conflicts [3] in shared memory.
    op = 3 if space == m.SHARED and how & m.ASYNCHRONOUS and how & m.WRITE else operation(how)
    counters = _counters(monitor, site, _GLOBAL + 3 * op if space == m.GLOBAL else _SHARED + 4 * op)
    for lane in range(32 if how & m.RAGGED else 0):
        counters[1] -= (width - at(monitor.lengths, u8)[lane]) * ((lanes >> lane) & 1)
    counters[1] += width * count_ones(lanes)
    if how & m.BYTES_ONLY:
        return
    counters[0] += 1
    if space == m.GLOBAL:
        counters[2] += sectors_of(places, lanes, (how & m.ATOMIC) != 0)
        return
    wavefronts, conflicts = wavefronts_of(places, lanes, width, how)
    counters[2] += wavefronts
    counters[3] += conflicts


@outlined
def touch(
    monitor: Any, warp: Any, op: int, site: int, lane: int, place: tuple[int, int, int], asynchronous: Any
) -> None:
    """Adds a record to the trace.

    `op` has an index in `TRACED` in its low three bits, ORed with the result of `served_together`. Past the trace's
    limit records are only counted, so that Python can tell that it overflowed.
    """
    if monitor.watchpoint:
        # Skip a load, or an access that misses the watchpoint. Any other replaces the trace's one record.
        if not op & 7 or not place[1] <= monitor.watchpoint < place[1] + place[2]:
            return
        monitor.traced = 0
    if monitor.traced < monitor.trace_limit:
        entry = record(monitor.trace + monitor.traced * m.TOUCH_BYTES, m.TOUCH)
        entry.what = (place[0] << 40) | (site << 24) | (place[2] << 16) | (op << 8) | (asynchronous << 7) | lane
        entry.step, entry.agent, entry.place = monitor.steps, warp.base + warp.index, place[1]
    else:
        monitor.attention = 1
    monitor.traced += 1
