"""Events for many lanes at once: the copies of one plane, and whatever a whole chunk of a spec kernel does."""

import numpy as np
from numpy import uint8 as u8

from workbench.core.dtypes import NDArray
from workbench.emulator.intrinsics import address_of, at, record, scratch
from workbench.emulator.machine.memory import STRAY
from workbench.emulator.native import i64, inline, native, outlined
from workbench.emulator.sanitizer.events import state as m
from workbench.emulator.sanitizer.events.counting import count_instructions
from workbench.emulator.sanitizer.events.dispatch import access, event, monitor_of


@inline
def _present(plane: int, addresses: int, count: int) -> int:
    """The lanes that have an address."""
    mask = strays = 0
    for lane in range(count):
        mask |= i64(at(addresses, i64)[lane] != 0) << lane
        strays |= i64(at(addresses, i64)[lane] == STRAY) << lane
    monitor_of(plane).strays = strays
    return mask


@outlined
def copy(plane: int, targets: int, sources: int, count: int, width: int, how: int, site: int) -> None:
    """The start or the end of a copy by `count` lanes. A source of 0 gives zeros, and a target of 0 takes nothing.

    A read of global memory counts as made at once; one of shared memory lasts until the copy ends.
    """
    monitor, how = monitor_of(plane), how | m.ASYNCHRONOUS | (m.UNSEEN if how & m.COMPLETES else 0)
    for lane in range(count if monitor.check else 0):
        source = at(sources, i64)[lane]
        length = 0 if source <= 0 else at(monitor.lengths, u8)[lane] if how & m.RAGGED else width
        for byte in range(width):
            at(monitor.values, u8)[m.LANE_BYTES * lane + byte] = at(source, u8)[byte] if byte < length else 0
    reading = how & ~(m.BY_SIGNAL | m.STRONG | m.ATOMIC | (0 if how & m.FROM_SHARED else m.PENDING))
    marked = access(plane, sources, _present(plane, sources, count), width, reading, site)
    writing = how & ~m.RAGGED | m.WRITE | (m.MARKED if marked else 0)
    if how & m.STRONG:  # a reduction is one more atomic, and may be in flight beside others
        writing &= ~(m.PENDING | m.COMPLETES)
    access(plane, targets, _present(plane, targets, count), width, writing, site)


@native
def bulk_copy(plane: int, lane: int, targets: NDArray, sources: NDArray, width: int, how: int, site: int) -> None:
    """Any number of pieces, for one lane."""
    monitor_of(plane).lane = lane
    for first in range(0, len(targets), 32):
        pieces = i64(targets.ctypes.data) + 8 * first, i64(sources.ctypes.data) + 8 * first
        copy(plane, pieces[0], pieces[1], min(len(targets) - first, 32), width, how | m.ONE_LANE | m.BYTES_ONLY, site)


@native
def copy_all(
    planes: NDArray, targets: NDArray, sources: NDArray, lengths: NDArray, width: int, how: int, site: int
) -> None:
    for number, plane in enumerate(planes):
        for lane in range(32):
            at(monitor_of(plane).lengths, u8)[lane] = lengths[32 * number + lane]
        offset = 8 * 32 * number
        copy(
            plane, i64(targets.ctypes.data) + offset, i64(sources.ctypes.data) + offset, 32, width, how | m.RAGGED, site
        )


@native
def access_all(planes: NDArray, addresses: NDArray, values: NDArray, marks: NDArray, how: int, site: int) -> bool:
    """`values` and `marks` have a row for each element of a vector. Says whether a load has filled any marks."""
    count, size, any_marked = values.shape[0], values.shape[2], False
    for number, plane in enumerate(planes):
        monitor, first = monitor_of(plane), 32 * number
        where = i64(addresses.ctypes.data) + 8 * first
        mask, staged = _present(plane, where, 32), at(monitor.marks, u8)
        for lane in range(32 if mask and how & m.WRITE else 0):
            for element in range(count):
                for byte in range(size):
                    offset = m.LANE_BYTES * lane + element * size + byte
                    at(monitor.values, u8)[offset] = values[element, first + lane, byte]
                    staged[offset] = marks[element, first + lane]
        if mask and access(plane, where, mask, count * size, how, site):
            any_marked = True
            for lane in range(32):
                for byte in range(count * size):
                    mark = staged[m.LANE_BYTES * lane + byte]
                    marks[byte // size, first + lane] = max(marks[byte // size, first + lane], mark)
    return any_marked


@native
def one_event(plane: int, what: int, a: int, b: int, c: int, d: int) -> int:
    return int(event(plane, what, a, b, c, d))


@native
def event_all(planes: NDArray, chosen: NDArray, what: int, a: NDArray, b: NDArray, c: int) -> None:
    for number in np.flatnonzero(chosen):
        event(planes[number], what, a[number], b[number], c, 0)


@native
def trace_all(planes: NDArray, masks: NDArray, op: int, site: int, details: NDArray) -> None:
    own = scratch(32, i64)
    for number in np.flatnonzero(masks):
        for lane in range(32):
            own[lane] = details[32 * number + lane]
        event(planes[number], m.TRACE, op, site, masks[number], address_of(own))


@native
def tally(monitor: int, site: int, count: int, lanes: int, multiply_adds: int) -> None:
    count_instructions(record(monitor, m.MONITOR), site, count, lanes, multiply_adds)
