"""mbarriers. Their 64 bits hold, from the lowest: pending and expected arrivals, bytes, and the phase."""

from typing import Any

from numpy import uint8 as u8
from numpy import uint32 as u32

from workbench.emulator.intrinsics import at, count_trailing_zeros, record
from workbench.emulator.native import i64, inline, native
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.vm.handlers import Body, handler
from workbench.emulator.ptx.vm.state import OK, fail, note_progress, operands

MAX_COUNT = 2**20 - 1
_BYTES_SHIFT, _PHASE_SHIFT, _VALID_SHIFT = 40, 61, 62
_VALID = 1  # in the top two bits, where neither zeros nor the poison have it


@inline
def fields(word: int) -> Any:
    """Pending arrivals, expected arrivals, pending bytes (which may be negative for a while), and the phase."""
    return (
        word & MAX_COUNT,
        word >> 20 & MAX_COUNT,
        (word >> _BYTES_SHIFT & 2**21 - 1 ^ 2**20) - 2**20,
        word >> _PHASE_SHIFT & 1,
    )


@inline
def _word(pending: int, expected: int, size: int, phase: int) -> Any:
    return (
        pending | expected << 20 | (size & 2**21 - 1) << _BYTES_SHIFT | phase << _PHASE_SHIFT | _VALID << _VALID_SHIFT
    )


@inline
def _update(host: int, arrivals: int, size: int, dropped: int) -> bool:
    """False if it is not initialised, or a count leaves its range."""
    cell = at(host, i64)
    pending, expected, waiting, phase = fields(cell[0])
    pending, expected, waiting = pending - arrivals, expected - dropped, waiting + size
    if cell[0] >> _VALID_SHIFT != _VALID or not 0 <= pending <= MAX_COUNT or expected < 0 or abs(waiting) > MAX_COUNT:
        return False
    complete = pending == 0 and waiting == 0
    cell[0] = _word(expected, expected, 0, 1 - phase) if complete else _word(pending, expected, waiting, phase)
    return True


@native
def complete_bytes(host: int, size: int) -> bool:
    return _update(host, 0, -size, 0)


@handler
def initialise(valid: bool) -> Body:
    """Operand: the count."""

    def write(address: int, row: int, registers: int, mask: int) -> int:
        warp, located = record(address, s.WARP), at(registers + s.LOCATED, i64)
        while mask:
            lane = count_trailing_zeros(mask)
            mask &= mask - 1
            count = i64(at(registers + operands(row)[0], u32)[lane])
            if not 1 <= count <= MAX_COUNT:
                return fail(warp, s.BAD_MBARRIER, lane)
            at(located[lane], i64)[0] = _word(count, count, 0, 0) if valid else 0
        note_progress(warp)
        return OK

    return write


@handler
def arrive() -> Body:
    """Operands: the state before, the arrivals, the bytes, the bytes' sign, and 1 if the arrivals drop out."""

    def count_down(address: int, row: int, registers: int, mask: int) -> int:
        warp, slots, located = record(address, s.WARP), operands(row), at(registers + s.LOCATED, i64)
        while mask:
            lane = count_trailing_zeros(mask)
            mask &= mask - 1
            arrivals, size = i64(at(registers + slots[1], u32)[lane]), i64(at(registers + slots[2], u32)[lane])
            at(registers + slots[0], i64)[lane] = at(located[lane], i64)[0]
            if not _update(located[lane], arrivals, size * slots[3], arrivals * slots[4]):
                return fail(warp, s.BAD_MBARRIER, lane)
        note_progress(warp)
        return OK

    return count_down


@handler
def test_phase(by_parity: bool) -> Body:
    """Operands: whether the phase is over, and the phase's parity or a state from that phase."""

    def test(address: int, row: int, registers: int, mask: int) -> int:
        warp, slots, located = record(address, s.WARP), operands(row), at(registers + s.LOCATED, i64)
        while mask:
            lane = count_trailing_zeros(mask)
            mask &= mask - 1
            word = at(located[lane], i64)[0]
            if word >> _VALID_SHIFT != _VALID:
                return fail(warp, s.BAD_MBARRIER, lane)
            awaited = (
                i64(at(registers + slots[1], u32)[lane] & 1)
                if by_parity
                else fields(at(registers + slots[1], i64)[lane])[3]
            )
            over = fields(word)[3] != awaited
            at(registers + slots[0], u8)[lane] = over
            warp.polled |= i64(not over) << lane
        return OK

    return test
