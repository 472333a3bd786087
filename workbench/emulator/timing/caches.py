"""The path of a warp's access to global memory: through L1, its SM's share of L2, and its share of DRAM."""

from typing import Any

import numpy as np

from workbench.core.dtypes import NDArray
from workbench.emulator.intrinsics import count_ones
from workbench.emulator.native import inline
from workbench.emulator.timing import events as e
from workbench.emulator.timing import hardware as h
from workbench.emulator.timing.traffic import in_pairs

# What the caches know of a line. The stamps are the fills of each cache at its last use, and the rest are sector masks.
LINE = np.dtype(
    [
        ("key", "i8"),
        *((name, "f4") for name in ("arrival", "opened", "l1_stamp", "l2_stamp")),
        *((name, "u1") for name in ("in_l1", "in_l2", "dirty")),
    ],
    align=True,
)
LINES = 2**16
# How much has entered L1, in lines, and L2, in cycles of DRAM; and the state of a random number generator.
FILLS = np.dtype([("l1", "f8"), ("l2", "f8"), ("seed", "i8")])
_ON_ITS_WAY = -1
_ROW_STAYS_OPEN = 100  # cycles


@inline
def _key(line: int, array: Any, serial: int) -> int:
    """A recorded block stands for many, which each have lines of their own unless the array is common to them."""
    return (line >> e.SECTORS_PER_LINE) + (0 if array.is_common else serial * 0x9E3779B97F4A7)


@inline
def _place(key: int) -> int:
    return key * e.MIXER >> 40 & LINES - 1


@inline
def _look_up(
    kind: int, lines: NDArray, array: Any, cache: NDArray, fills: Any, serial: int, now: float, sm: Any
) -> Any:
    """Passes an access through the caches.

    Returns the sectors, the halves of lines and the lines that go on to L2; the cycles that they take of DRAM; when the
    hits in L1 arrive; and whether this SM asks for any data for the first time.
    """
    sectors, halves, requests, dram, arrival, is_new = 0, 0, 0, 0.0, 0.0, False
    for line in lines:
        wanted, key = line & 15, _key(line, array, serial)
        entry = cache[_place(key)]
        if entry.key != key or fills.l2 - entry.l2_stamp > sm.l2_lifetime:
            entry.key, entry.in_l1, entry.in_l2, entry.dirty = key, 0, 0, 0
        if fills.l1 - entry.l1_stamp > sm.l1_lines:
            entry.in_l1 = 0
        if kind in (e.LOAD, e.COPY):
            arrival = max(arrival, entry.arrival if wanted & entry.in_l1 else 0)
            fills.l1 += entry.in_l1 == 0
            wanted, entry.in_l1, entry.l1_stamp = wanted & ~entry.in_l1, entry.in_l1 | wanted, fills.l1
            entry.arrival = _ON_ITS_WAY if wanted else entry.arrival
        sectors, halves = sectors + count_ones(wanted), halves + count_ones(in_pairs(wanted)) // 2
        requests += wanted != 0
        if kind not in (e.STORE, e.BULK_STORE) and wanted & ~entry.in_l2:
            fetched = count_ones(in_pairs(wanted) & ~entry.in_l2)
            # A line's second half costs no more than it would have with the first, if it follows that closely.
            opens = (
                int(fetched < e.SECTORS_PER_LINE) if entry.in_l2 == 0 else -int(now - entry.opened < _ROW_STAYS_OPEN)
            )
            entry.opened = now
            dram += (fetched + sm.row_opening * opens) * array.read_share * sm.dram
            entry.in_l2, is_new = entry.in_l2 | in_pairs(wanted), True
        if kind in (e.STORE, e.BULK_STORE, e.ATOMIC):
            # A sector that is written in part has to be read first.
            fresh = wanted & ~entry.dirty
            merging = count_ones(in_pairs(fresh)) + 2 * sm.row_opening * (0 < fresh < 15)
            dram += (count_ones(fresh) + merging * array.partly_written) * array.write_share * sm.dram
            entry.dirty |= wanted
        entry.in_l2, entry.l2_stamp = entry.in_l2 | wanted, fills.l2
    fills.l2 += dram
    return sectors, halves, requests, dram, arrival, is_new


@inline
def _latency(requests: int, from_dram: float, now: float, fills: Any, sm: Any) -> float:
    """The latency of the slowest of some requests. Each has an exponential part, from a reproducible random number."""
    fills.seed = fills.seed * 6364136223846793005 + 1442695040888963407
    draw = ((fills.seed >> 40 & 65535) + 0.5) / 65536
    jitter, dram_load = -np.log(1 - draw ** (1 / requests)) - 1, min(fills.l2 / (now + sm.dram_latency), 1)
    far = sm.dram_latency * (1 + sm.jitter * jitter + sm.queueing * dram_load)
    near = sm.l2_latency * (1 + sm.jitter * jitter)
    return float(near + from_dram * (far - near))


@inline
def local_access(kind: int, sectors: float, now: float, free: NDArray, charges: NDArray, sm: Any) -> float:
    """Returns the delay of an access to local memory, beyond that of a hit in L1. Stores are written through to L2."""
    if kind == e.STORE:
        served = h.serve(free, charges, h.WRITE_PORT, now, sectors * sm.write_port)
        served = max(served, h.serve(free, charges, h.L2, now, sectors * sm.l2_write))
    else:
        served = h.serve(free, charges, h.L2, now, sectors * sm.local_l1_misses * sm.l2_read)
    served = max(served, h.serve(free, charges, h.DRAM, now, sectors * sm.local_l2_misses * sm.dram))
    latency = sm.l2_latency + sm.local_l2_misses * (sm.dram_latency - sm.l2_latency)
    return float(served - now + sm.local_l1_misses * latency)


@inline
def access(event: Any, memory: Any, serial: int, now: float, free: NDArray, charges: NDArray, sm: Any) -> Any:
    """Returns when an access has been served, and when its data arrives. `serial` is negative in the first wave."""
    every, arrays, cache, fills = memory
    kind, lines, number = event.kind, every[event.value : event.value + event.count], len(arrays) - 1
    if not event.count:
        return now, now + sm.l1_latency
    while number and arrays[number].first > lines[0] >> e.SECTORS_PER_LINE:
        number -= 1
    array, served = arrays[number], now
    sectors, halves, requests, dram, arrival, is_new = _look_up(kind, lines, array, cache, fills[0], serial, now, sm)
    if not sectors:
        return now, max(now + sm.l1_latency, arrival)
    if kind in (e.STORE, e.BULK_STORE, e.ATOMIC):
        served = h.serve(free, charges, h.WRITE_PORT, now, sectors * sm.write_port)
        l2 = event.amount * sm.l2_atomic if kind == e.ATOMIC else 2 * halves * sm.l2_write
    else:
        served = h.serve(free, charges, h.L1, now, requests * sm.fill * (kind == e.LOAD))
        served = max(served, h.serve(free, charges, h.READ_PORT, now, requests * h.REQUEST_INTERVAL))
        # Requests of neighbouring SMs for the same line are merged on their way to L2.
        l2 = 2 * halves * sm.l2_read * (1 - sm.coalescing * array.sharing)
    served = max(served, h.serve(free, charges, h.L2, now, l2), h.serve(free, charges, h.DRAM, now, dram))
    # The blocks of the first wave run in step, so all wait for the data that any of them is first to ask for.
    from_dram = (
        min(array.read_share * (sm.waves if serial < 0 else 1), 1) * is_new * (1 - sm.head_start * array.sharing)
    )
    result = max(served + _latency(requests, from_dram, now, fills[0], sm), arrival)
    for line in lines:
        entry = cache[_place(_key(line, array, serial))]
        entry.arrival = result if entry.arrival == _ON_ITS_WAY else entry.arrival
    return served, result
