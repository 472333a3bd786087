"""The instructions on mbarriers."""

from numpy import uint8 as u8
from numpy import uint32 as u32

from workbench.emulator.intrinsics import at, count_trailing_zeros, record
from workbench.emulator.machine.mbarriers import MAX_COUNT, is_valid, phase_of, update, word_of
from workbench.emulator.native import i64
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.vm.handlers import Body, handler
from workbench.emulator.ptx.vm.state import OK, fail, note_progress, operands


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
            at(located[lane], i64)[0] = word_of(count, count, 0, 0) if valid else 0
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
            if not update(located[lane], arrivals, size * slots[3], arrivals * slots[4]):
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
            if not is_valid(word):
                return fail(warp, s.BAD_MBARRIER, lane)
            awaited = (
                i64(at(registers + slots[1], u32)[lane] & 1)
                if by_parity
                else phase_of(at(registers + slots[1], i64)[lane])
            )
            over = phase_of(word) != awaited
            at(registers + slots[0], u8)[lane] = over
            warp.polled |= i64(not over) << lane
        return OK

    return test
