"""The memory that the monitor allocates during a launch, and its hash table.

All of it is zeroed and counted, and is freed when the launch ends.
"""

from typing import Any

from workbench.emulator.intrinsics import address_of, allocate, at, free
from workbench.emulator.native import i64, inline, outlined
from workbench.emulator.sanitizer.events import state as m

_CHUNK_BYTES = 2**14
_HEADER_BYTES = 16  # before each allocation, to hold its size
# The top bits of a key in the hash table say what it stands for.
# Reports use the last two: the latest site at which a cluster set a flag, and a warp's latest arrival that fell short.
LEARNED, GATE, ORIGIN, FINDING, SEAT, SIGNAL, ARRIVAL = (tag << 60 for tag in range(1, 8))


@inline
def halt(monitor: Any, why: int) -> None:
    """Stops the monitor, and asks Python to deal with the reason."""
    monitor.halt, monitor.attention = why, 1


@outlined
def take(monitor: Any, size: int) -> Any:
    """Allocates zeroed memory. If there is none, it halts the monitor and returns 0."""
    chunk = allocate(size + _HEADER_BYTES)
    if not chunk:
        halt(monitor, m.NO_MEMORY)
        return 0
    at(chunk, i64)[0] = size
    monitor.held += size
    monitor.most_held = max(monitor.most_held, monitor.held)
    return chunk + _HEADER_BYTES


@outlined
def give_back(monitor: Any, address: int) -> None:
    """Frees what `take` returned. An address of 0 is ignored."""
    if address:
        monitor.held -= at(address - _HEADER_BYTES, i64)[0]
        free(address - _HEADER_BYTES)


@outlined
def reserve(monitor: Any, size: int) -> Any:
    """Allocates a small piece that lasts until the launch ends.

    Pieces come from chunks, and each chunk starts with the address of the one before.
    """
    size = (size + 7) & -8  # rounds up to whole words
    if monitor.chunk_left < size:
        chunk = take(monitor, 8 + size + _CHUNK_BYTES)
        if not chunk:
            return monitor.spare  # The monitor has halted, but the caller still needs somewhere to write.
        at(chunk, i64)[0], monitor.chunk, monitor.chunk_left = monitor.chunk, chunk, size + _CHUNK_BYTES
    monitor.chunk_left -= size
    return monitor.chunk + 8 + monitor.chunk_left


@inline
def _probe(table: int, size: int, key: int) -> Any:
    """Finds by linear probing the (key, value) pair that holds a key, or the empty one where it belongs."""
    index = (((key ^ (key >> 24)) * 0x1E3779B97F4A7C15) >> 24) & (size - 1)
    while at(table, i64)[2 * index] != key and at(table, i64)[2 * index]:
        index = (index + 1) & (size - 1)
    return at(table + 16 * index, i64)


@inline
def entry(monitor: Any, key: int) -> Any:
    """Points to a key's (key, value) pair in the hash table, and adds the key with the value 0 if it is new.

    The table may grow, so the pointer is valid only until the next call.
    """
    return at(_entry_address(monitor, key), i64)


@outlined
def _entry_address(monitor: Any, key: int) -> Any:
    if 2 * monitor.table_count >= monitor.table_size:
        size = max(2 * monitor.table_size, 64)
        table, old = take(monitor, 16 * size), at(monitor.table, i64)
        if not table:
            return monitor.spare
        for index in range(monitor.table_size):
            moved = _probe(table, size, old[2 * index])
            moved[0], moved[1] = old[2 * index], old[2 * index + 1]
        give_back(monitor, monitor.table)
        monitor.table, monitor.table_size = table, size
    found = _probe(monitor.table, monitor.table_size, key)
    monitor.table_count += i64(found[0] == 0)
    found[0] = key
    return address_of(found)


@inline
def give_back_all(monitor: Any) -> None:
    """Frees the hash table and all that `reserve` has handed out."""
    give_back(monitor, monitor.table)
    while monitor.chunk:
        chunk, monitor.chunk = monitor.chunk, at(monitor.chunk, i64)[0]
        give_back(monitor, chunk)
    monitor.table = monitor.table_size = monitor.table_count = monitor.chunk_left = 0
