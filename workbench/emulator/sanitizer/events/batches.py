"""The monitor's entry points for many accesses at once: a warp's copies, and each operation of a spec kernel."""

from typing import Any

import numpy as np
from numpy import uint8 as u8

from workbench.core.dtypes import NDArray
from workbench.emulator.intrinsics import address_of, at, record, scratch
from workbench.emulator.machine.memory import STRAY
from workbench.emulator.native import i64, inline, native, outlined
from workbench.emulator.sanitizer.events import state as m
from workbench.emulator.sanitizer.events.counting import count_instructions
from workbench.emulator.sanitizer.events.dispatch import access, event, monitor_of
from workbench.emulator.sanitizer.events.undefined import mark_product


@inline
def _present(warp: int, addresses: int, count: int) -> int:
    """Returns the mask of the lanes that have an address, and puts those out of bounds in `monitor.strays`."""
    mask = strays = 0
    for lane in range(count):
        mask |= i64(at(addresses, i64)[lane] != 0) << lane
        strays |= i64(at(addresses, i64)[lane] == STRAY) << lane
    monitor_of(warp).strays = strays
    return mask


@inline
def _for_stage(how: int) -> int:
    """A copy that is reported more than once is asynchronous, and is counted and traced only when it starts."""
    return how | (
        m.ASYNCHRONOUS | m.UNSEEN if how & (m.COMPLETES | m.SETTLES) else m.ASYNCHRONOUS if how & m.PENDING else 0
    )


@inline
def copy_rows(warp: int, targets: Any, sources: Any, how: int, site: int) -> bool:
    """As `copy`, for whole rows of a bulk copy. Returns False if they must be reported piece by piece after all.

    Each side is the address of the rows' addresses, their number and their length. Repeating the read does no harm.
    """
    how, monitor_of(warp).strays = _for_stage(how) | m.ROWS_OF_BOX, 0
    if not how & m.SETTLES and access(warp, sources[0], (1 << sources[1]) - 1, sources[2], how & ~m.LINGERS, site):
        return False
    return not access(warp, targets[0], (1 << targets[1]) - 1, targets[2], how | m.WRITE, site)


@outlined
def copy(warp: int, targets: int, sources: int, count: int, width: int, how: int, site: int) -> None:
    """Reports the start or the end of a copy by `count` lanes, or all of one that is not asynchronous.

    A source address of 0 gives zeros, and a target address of 0 takes nothing.
    """
    monitor = monitor_of(warp)
    how = _for_stage(how)
    for lane in range(count if monitor.check and not how & m.SETTLES else 0):
        source = at(sources, i64)[lane]
        length = 0 if source <= 0 else at(monitor.lengths, u8)[lane] if how & m.RAGGED else width
        value = monitor.values + m.LANE_BYTES * lane
        if length == 16:
            at(value, i64)[0], at(value, i64)[1] = at(source, i64)[0], at(source, i64)[1]
        for byte in range(0 if length == 16 else width):
            at(value, u8)[byte] = at(source, u8)[byte] if byte < length else 0
    reading, lanes = how & ~(m.STRONG | m.ATOMIC | m.LINGERS), 0 if how & m.SETTLES else _present(warp, sources, count)
    marked = access(warp, sources, lanes, width, reading, site)
    writing = how & ~m.RAGGED | m.WRITE | (m.MARKED if marked else 0)
    if how & m.STRONG:  # A reduction is one more atomic, which may be in flight beside others. So it lingers at once.
        if how & m.LINGERS:
            return
        writing &= ~(m.PENDING | m.COMPLETES)
        writing |= m.LINGERS if how & m.PENDING else m.SETTLES
    access(warp, targets, _present(warp, targets, count), width, writing, site)


@native
def bulk_copy(warp: int, lane: int, targets: NDArray, sources: NDArray, width: int, how: int, site: int) -> None:
    """Reports one lane's bulk copy, which may have any number of pieces."""
    monitor_of(warp).lane = lane
    for first in range(0, len(targets), 32):
        pieces = i64(targets.ctypes.data) + 8 * first, i64(sources.ctypes.data) + 8 * first
        copy(warp, pieces[0], pieces[1], min(len(targets) - first, 32), width, how | m.ONE_LANE | m.BYTES_ONLY, site)


@native
def copy_all(
    warps: NDArray, targets: NDArray, sources: NDArray, lengths: NDArray, width: int, how: int, site: int
) -> None:
    """Reports the start or the end of one copy by each warp. The other arrays have 32 entries for each warp."""
    for number, warp in enumerate(warps):
        for lane in range(32):
            at(monitor_of(warp).lengths, u8)[lane] = lengths[32 * number + lane]
        offset = 8 * 32 * number
        copy(
            warp, i64(targets.ctypes.data) + offset, i64(sources.ctypes.data) + offset, 32, width, how | m.RAGGED, site
        )


@native
def access_all(warps: NDArray, addresses: NDArray, values: NDArray, marks: NDArray, how: int, site: int) -> bool:
    """Reports one access by each warp. Returns whether a load has put any marks in `marks`.

    `values` and `marks` have a row for each element of a vector.
    """
    count, size, any_marked = values.shape[0], values.shape[2], False
    for number, warp in enumerate(warps):
        monitor, first = monitor_of(warp), 32 * number
        warp_addresses = i64(addresses.ctypes.data) + 8 * first
        mask, monitor_marks = _present(warp, warp_addresses, 32), at(monitor.marks, u8)
        for lane in range(32 if mask and how & m.WRITE else 0):
            for element in range(count):
                for byte in range(size):
                    offset = m.LANE_BYTES * lane + element * size + byte
                    at(monitor.values, u8)[offset] = values[element, first + lane, byte]
                    monitor_marks[offset] = marks[element, first + lane]
        if mask and access(warp, warp_addresses, mask, count * size, how, site):
            any_marked = True
            for lane in range(32):
                for byte in range(count * size):
                    mark = monitor_marks[m.LANE_BYTES * lane + byte]
                    marks[byte // size, first + lane] = max(marks[byte // size, first + lane], mark)
    return any_marked


@native
def one_event(warp: int, what: int, a: int, b: int, c: int, d: int) -> int:
    """Lets Python report one event of one warp."""
    return int(event(warp, what, a, b, c, d))


@native
def event_all(warps: NDArray, chosen: NDArray, what: int, each: NDArray, d: int) -> None:
    """Reports an event for each `chosen` warp. The rows of `each` are the first three arguments, for each warp."""
    for number in np.flatnonzero(chosen):
        event(warps[number], what, each[0, number], each[1, number], each[2, number], d)


@native
def trace_all(warps: NDArray, masks: NDArray, op: int, site: int, details: NDArray) -> None:
    """Traces a shuffle or a synchronisation for the lanes in `masks`. `details` has a number for each lane."""
    own = scratch(32, i64)
    for number in np.flatnonzero(masks):
        for lane in range(32):
            own[lane] = details[32 * number + lane]
        event(warps[number], m.TRACE, op, site, masks[number], address_of(own))


@native
def mark_products(a: NDArray, b: NDArray, c: NDArray, depth: int, columns: int) -> None:
    """`mark_product` for contiguous arrays with one row of marks for each warp."""
    for n in range(len(c)):
        mark_product(at(a[n].ctypes.data, u8), at(b[n].ctypes.data, u8), at(c[n].ctypes.data, u8), depth, columns)


@native
def tally(monitor: int, site: int, count: int, lanes: int, multiply_adds: int) -> None:
    """Lets Python count instructions."""
    count_instructions(record(monitor, m.MONITOR), site, count, lanes, multiply_adds)
