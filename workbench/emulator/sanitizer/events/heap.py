"""Memory that the monitor takes as it goes: zeroed, counted, and given back when the launch ends."""

from typing import Any

from workbench.emulator.intrinsics import allocate, at, free
from workbench.emulator.native import i64, inline, outlined
from workbench.emulator.sanitizer.events import state as m

_BLOCK_BYTES = 2**14
_HEADER_BYTES = 16
# What a key of the table stands for.
LEARNED, GATE, ORIGIN, FINDING, SEAT = (tag << 60 for tag in range(1, 6))


@inline
def halt(monitor: Any, why: int) -> None:
    monitor.halt, monitor.attention = why, 1


@outlined
def take(monitor: Any, size: int) -> Any:
    """0 if there is no more."""
    block = allocate(size + _HEADER_BYTES)
    if not block:
        halt(monitor, m.NO_MEMORY)
        return 0
    at(block, i64)[0] = size
    monitor.held += size
    monitor.most_held = max(monitor.most_held, monitor.held)
    return block + _HEADER_BYTES


@outlined
def give_back(monitor: Any, address: int) -> None:
    if address:
        monitor.held -= at(address - _HEADER_BYTES, i64)[0]
        free(address - _HEADER_BYTES)


@outlined
def reserve(monitor: Any, size: int) -> Any:
    """A small piece that lasts as long as the launch. Each block starts with the address of the one before."""
    size = size + 7 & -8
    if monitor.block_left < size:
        block = take(monitor, 8 + size + _BLOCK_BYTES)
        if not block:
            return monitor.spare
        at(block, i64)[0], monitor.block, monitor.block_left = monitor.block, block, size + _BLOCK_BYTES
    monitor.block_left -= size
    return monitor.block + 8 + monitor.block_left


@inline
def _probe(table: int, size: int, key: int) -> Any:
    index = (key ^ key >> 24) * 0x1E3779B97F4A7C15 >> 24 & size - 1
    while at(table, i64)[2 * index] != key and at(table, i64)[2 * index]:
        index = index + 1 & size - 1
    return at(table + 16 * index, i64)


@outlined
def entry(monitor: Any, key: int) -> Any:
    """A key and its value, which starts as 0. The next call may move them."""
    if 2 * monitor.table_count >= monitor.table_size:
        size = max(2 * monitor.table_size, 64)
        table, old = take(monitor, 16 * size), at(monitor.table, i64)
        if not table:
            return at(monitor.spare, i64)
        for index in range(monitor.table_size):
            moved = _probe(table, size, old[2 * index])
            moved[0], moved[1] = old[2 * index], old[2 * index + 1]
        give_back(monitor, monitor.table)
        monitor.table, monitor.table_size = table, size
    found = _probe(monitor.table, monitor.table_size, key)
    monitor.table_count += i64(found[0] == 0)
    found[0] = key
    return found


@inline
def give_back_all(monitor: Any) -> None:
    give_back(monitor, monitor.table)
    while monitor.block:
        block, monitor.block = monitor.block, at(monitor.block, i64)[0]
        give_back(monitor, block)
    monitor.table = monitor.table_size = monitor.table_count = monitor.block_left = 0
