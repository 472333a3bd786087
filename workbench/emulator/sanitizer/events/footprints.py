"""Records which bytes of global memory a launch touches, and checks them against the work that may run beside it.

An area's footprint is a bitmap for each of the uses in `sanitizer/footprint.py`, with a bit for each byte. The bitmaps
start at the multiple of 8 at or below the area's start.
"""

from typing import Any

from numpy import uint64 as u64

from workbench.emulator.intrinsics import at, count_ones, count_trailing_zeros, record
from workbench.emulator.native import i64, inline, outlined
from workbench.emulator.sanitizer.events import state as m
from workbench.emulator.sanitizer.events.clocks import CLOCK
from workbench.emulator.sanitizer.events.findings import note, place_in
from workbench.emulator.sanitizer.events.heap import take
from workbench.emulator.sanitizer.events.order import clock_of
from workbench.emulator.sanitizer.footprint import READ, READ_LATE, STRONGLY_WRITTEN, USES, WRITTEN


@inline
def bitmap_bytes(start: Any, stop: Any) -> Any:
    """The size of one bitmap. It has spare bytes, for an access that runs past the area's end."""
    return ((stop - (start & -8)) >> 3) + 8


@inline
def _bits_at(area: Any, footprint: int, use: int, address: int) -> Any:
    """Points to the 64 bits of a bitmap that start at or up to 7 bytes below `address`."""
    return at(footprint + use * bitmap_bytes(area.start, area.stop) + ((address - (area.start & -8)) >> 3), i64)


@inline
def _bytes_of(monitor: Any, address: int, lane: int, width: int, how: int) -> Any:
    """The bits that one lane's access covers, among those of `_bits_at`."""
    return ((1 << m.length_of(monitor, lane, width, how)) - 1) << (address & 7)


@outlined
def _remember_rows(area: Any, use: int, addresses: Any, count: int, length: int) -> None:
    for row in range(count):
        for done in range(0, length, 48):
            bits = (1 << min(length - done, 48)) - 1
            _bits_at(area, area.footprint, use, addresses[row] + done)[0] |= bits << (addresses[row] & 7)


@inline
def remember(monitor: Any, warp: Any, area: Any, addresses: Any, lanes: int, width: int, how: int) -> None:
    """Adds an access to the launch's footprint. Most launches need not record their plain reads."""
    if how & m.WRITE:
        use = STRONGLY_WRITTEN if how & m.STRONG else WRITTEN
    elif (warp.has_launched or monitor.keeps_reads) and not how & m.STRONG:
        use = READ_LATE if warp.has_launched else READ
    else:
        return
    area.footprint = area.footprint or take(monitor, USES * bitmap_bytes(area.start, area.stop))
    if how & m.ROWS_OF_BOX and area.footprint:
        _remember_rows(area, use, addresses, count_ones(lanes), width)
        return
    # Neighbouring lanes' bits are gathered into one word, for the 64 bytes from `first` on.
    first, bits = addresses[count_trailing_zeros(lanes)] & -8, 0
    while lanes and area.footprint:
        lane = count_trailing_zeros(lanes)
        lanes &= lanes - 1
        address = addresses[lane]
        if u64(address - first) > u64(64 - width):
            _bits_at(area, area.footprint, use, first)[0] |= bits
            first, bits = address & -8, 0
        bits |= _bytes_of(monitor, address, lane, width, how) << ((address - first) & -8)
    if area.footprint:
        _bits_at(area, area.footprint, use, first)[0] |= bits


@outlined
def check(monitor: Any, warp: Any, area: Any, addresses: Any, lanes: int, width: int, how: int, site: int) -> None:
    """Reports an access that races with another launch or a copy."""
    while lanes:
        lane = count_trailing_zeros(lanes)
        lanes &= lanes - 1
        address, thread = addresses[lane], monitor.lane if how & m.ONE_LANE else lane
        after = record(warp.clock, CLOCK).used | record(clock_of(warp, thread), CLOCK).used
        for kind, footprint in ((m.BESIDE_STREAM, area.beside), (m.BEFORE_WAIT, area.previous)):
            waited = m.AFTER_FLAG | (m.AFTER_WAIT if kind == m.BEFORE_WAIT else 0)
            for use in range(0 if how & m.WRITE else WRITTEN, USES if footprint and not after & waited else 0):
                if not _bits_at(area, footprint, use, address)[0] & _bytes_of(monitor, address, lane, width, how):
                    continue
                if use != STRONGLY_WRITTEN or not how & m.STRONG:
                    note(monitor, warp, i64(kind), site, thread, use, how, place_in(area, address, width))
                elif how & m.OBSERVES or not how & m.WRITE:  # The kernels may hand data over through this flag.
                    record(warp.clock, CLOCK).used |= m.AFTER_FLAG
