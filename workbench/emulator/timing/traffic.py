"""Works out from the recorded blocks how much of each array moves from and to DRAM.

The *footprint* of some consecutive blocks is the data that they touch. It grows with their number, except where they
share data. Once it fills L2, every further block takes its part of that growth from DRAM.
"""

from typing import Any, NamedTuple

import numpy as np

from workbench.core.dtypes import NDArray
from workbench.core.targets import SECTOR_BYTES
from workbench.emulator.native import inline, native
from workbench.emulator.timing import events as e

ARRAY = np.dtype(
    [
        ("first", "i8"),  # its first cache line
        # The shares of the sectors that a block reads, and of those that it writes, which move from or to DRAM.
        ("read_share", "f8"),
        ("write_share", "f8"),
        ("sharing", "f8"),  # the share of its reads that other blocks make too, at about the same time
        ("partly_written", "f8"),  # the share of its written sectors that the launch does not fill
        ("is_common", "i8"),  # All blocks read the same small part of it, so those on an SM share it in L1.
    ]
)
_COMMON_SECTORS = 2**13
_FILLED = 0.5, 0.9  # If stores cover so much of the sectors that they touch, all or none count as written in part.
_SECTORS_IN_A_SLICE = 16  # Atomics on this many consecutive sectors go to one slice of L2, and take turns there.


class Traffic(NamedTuple):
    arrays: NDArray  # an ARRAY for each
    dram_read: float  # bytes, for the whole launch
    dram_written: float
    atomic_turns: float  # in the busiest slice of L2


class _Touched(NamedTuple):
    """The distinct cache lines of a block."""

    lines: NDArray
    sectors: NDArray  # (lines, 3): masks of those that are read, that are written, and that take room in L2
    turns: NDArray  # of its atomics


@inline
def in_pairs(sectors: int) -> int:
    """Widens a mask of sectors to what DRAM delivers, which is 64 bytes at a time."""
    return sectors | (sectors & 5) << 1 | (sectors & 10) >> 1


@native
def _touched(events: NDArray, lines: NDArray) -> Any:
    size = 1 << int(np.log2(2 * len(lines) + 1) + 1)
    places, distinct, count = np.full(size, -1, np.int32), np.empty(len(lines), np.int64), 0
    sectors, turns = np.zeros((len(lines), 3), np.uint8), np.zeros(len(lines), np.float32)
    for event in events:
        for at in range(event.value, event.value + event.count if e.LOAD <= event.kind <= e.BULK_STORE else 0):
            line, wanted = lines[at] >> e.SECTORS_PER_LINE, lines[at] & 15
            place = line * e.MIXER >> 32 & size - 1
            while places[place] >= 0 and distinct[places[place]] != line:
                place = place + 1 & size - 1
            if places[place] < 0:
                places[place], distinct[count], count = count, line, count + 1
            own, writes = places[place], event.kind in (e.STORE, e.BULK_STORE)
            sectors[own, 0] |= 0 if writes else in_pairs(wanted)
            sectors[own, 1] |= wanted if writes or event.kind == e.ATOMIC else 0
            sectors[own, 2] = 15
            turns[own] += event.amount / event.count if event.kind == e.ATOMIC else 0
    return distinct[:count], sectors[:count], turns[:count]


def traffic_of(
    record: e.Record, blocks: int, resident: int, multiprocessors: int, room: float, *, warm: bool
) -> Traffic:
    """The launch has `blocks`, of which `resident` run at once, and L2 keeps `room` bytes of what they touch.

    warm: all data is in L2 at the start, if it fits.
    """
    firsts, lasts = record.arrays.T
    sizes = (lasts - firsts + 1.0) * e.SECTORS_PER_LINE

    def by_array(lines: NDArray, weights: NDArray) -> NDArray:
        return np.bincount(np.searchsorted(firsts, lines, "right") - 1, weights, len(firsts))

    def counted(lines: NDArray, sectors: NDArray) -> NDArray:
        """(3, arrays): the sectors that are read, that are written, and that take room."""
        return np.array([by_array(lines, own) for own in np.bitwise_count(sectors).T], float)

    sampled = [_Touched(*_touched(block.events, block.lines)) for block in record.blocks]
    first, each = sampled[0], np.mean([counted(x.lines, x.sectors) for x in sampled], axis=0)
    counts, footprints = [1.0], [each]
    for factor, partner in record.doublings:
        overlap: Any = 0
        if partner:
            other = _Touched(*_touched(partner.events, partner.lines))
            lines, here, there = np.intersect1d(first.lines, other.lines, assume_unique=True, return_indices=True)
            smaller = np.minimum(counted(first.lines, first.sectors), counted(other.lines, other.sectors))
            overlap = counted(lines, first.sectors[here] & other.sectors[there]) / np.maximum(smaller, 1)
        counts.append(counts[-1] * factor)
        footprints.append(footprints[-1] * np.maximum(factor * (1 - overlap), 1))
    cluster = blocks / counts[-1]  # The blocks of a cluster are taken to share nothing.
    curve, numbers = np.minimum(np.array(footprints) * cluster, sizes), np.array(counts) * cluster
    moved, totals = curve[-1], curve[:, 2].sum(axis=1) * SECTOR_BYTES
    window = max(np.interp(room, totals, numbers), resident) if totals[-1] > room else blocks
    if window < blocks:
        at = max(int(np.searchsorted(numbers, window, "right")), 1)
        growth = (curve[at] - curve[at - 1]) / (numbers[at] - numbers[at - 1])
        held = curve[at - 1] + growth * (window - numbers[at - 1])
        if record.is_data_dependent:  # Addresses that come from data are taken to be random.
            growth = np.where(growth > each / 4, each * (1 - held / sizes), growth)
        moved = np.maximum(moved, held + growth * (blocks - window))
    shares = np.minimum(moved / np.maximum(blocks * each, 1e-9), 1)
    lost = np.clip(totals[-1] / room - 1, 0, 1) if warm else 1  # by L2, from one launch to the next

    arrays = np.zeros(len(firsts), ARRAY)
    arrays["read_share"], arrays["write_share"], arrays["sharing"] = lost * shares[0], lost * shares[1], 1 - shares[0]
    is_read_by_all = blocks * each[0] > 0.75 * min(blocks, multiprocessors) * curve[-1, 0]
    arrays["first"], arrays["is_common"] = firsts, is_read_by_all & (curve[-1, 0] <= _COMMON_SECTORS)
    stored = blocks * np.mean([block.stored_bytes for block in record.blocks]) / SECTOR_BYTES
    arrays["partly_written"] = np.interp(stored / max(curve[-1, 1].sum(), 1), _FILLED, (1, 0))
    # Atomics are taken to spread evenly over the part of an array that is written.
    turns = blocks * np.mean([by_array(x.lines, x.turns) for x in sampled], axis=0)
    busiest = max(
        (turns / np.maximum(curve[-1, 1] / _SECTORS_IN_A_SLICE, 1)).max(initial=0), first.turns.max(initial=0)
    )
    read, written = lost * moved[:2].sum(axis=1) * SECTOR_BYTES
    return Traffic(arrays, float(read), float(written), float(busiest))
