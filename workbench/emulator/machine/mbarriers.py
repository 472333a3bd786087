"""The state of an mbarrier and how it changes.

From the lowest bit up, its 64 bits hold the pending arrivals, the expected arrivals, the pending bytes and the phase.
"""

from typing import Any

from workbench.core.dtypes import NDArray
from workbench.emulator.intrinsics import at
from workbench.emulator.native import i64, inline, native

MAX_COUNT = 2**20 - 1
_BYTES_SHIFT, _PHASE_SHIFT, _VALID_SHIFT = 40, 61, 62
_VALID = 1  # This value in the top two bits marks an initialised mbarrier. Neither zeros nor the poison have it.


@inline
def _fields(word: int) -> Any:
    """Unpacks the pending arrivals, expected arrivals, pending bytes (negative for a while, at times) and phase."""
    return (
        word & MAX_COUNT,
        word >> 20 & MAX_COUNT,
        (word >> _BYTES_SHIFT & 2**21 - 1 ^ 2**20) - 2**20,
        word >> _PHASE_SHIFT & 1,
    )


@inline
def word_of(pending: int, expected: int, size: int, phase: int) -> Any:
    return (
        pending | expected << 20 | (size & 2**21 - 1) << _BYTES_SHIFT | phase << _PHASE_SHIFT | _VALID << _VALID_SHIFT
    )


@inline
def is_valid(word: int) -> bool:
    return word >> _VALID_SHIFT == _VALID


@inline
def phase_of(word: Any) -> Any:
    return _fields(word)[3]


@inline
def update(host: int, arrivals: int, size: int, dropped: int) -> bool:
    """Counts arrivals and adds `size` to the pending bytes.

    Returns False if the mbarrier is not initialised, or a count leaves its range.
    """
    cell = at(host, i64)
    pending, expected, waiting, phase = _fields(cell[0])
    pending, expected, waiting = pending - arrivals, expected - dropped, waiting + size
    if not is_valid(cell[0]) or not 0 <= pending <= MAX_COUNT or expected < 0 or abs(waiting) > MAX_COUNT:
        return False
    complete = pending == 0 and waiting == 0
    cell[0] = word_of(expected, expected, 0, 1 - phase) if complete else word_of(pending, expected, waiting, phase)
    return True


@native
def complete_bytes(host: int, size: int) -> bool:
    return update(host, 0, -size, 0)


@native
def update_all(hosts: NDArray, arrivals: int, sizes: NDArray) -> int:
    """Updates the mbarrier at each address that is not 0. Returns the position of the first that fails, or -1."""
    for lane in range(len(hosts)):
        if hosts[lane] and not update(hosts[lane], arrivals, sizes[lane], 0):
            return lane
    return -1
