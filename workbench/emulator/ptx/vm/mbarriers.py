"""Handlers for the mbarrier instructions. The `locate` before each has found the mbarriers' addresses."""

from typing import Any

from numpy import uint8 as u8
from numpy import uint32 as u32

from workbench.emulator.intrinsics import at, count_trailing_zeros
from workbench.emulator.machine.mbarriers import MAX_COUNT, is_valid, phase_of, update, word_of
from workbench.emulator.native import i64
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.vm.effects import Effects
from workbench.emulator.ptx.vm.handlers import Body, handler, handler_family
from workbench.emulator.ptx.vm.state import OK, fail, note_progress


@handler_family(Effects("mbarrier_init", "load/store", writes=True), count="control")
def initialise(valid: bool) -> Body:
    """Runs `mbarrier.init`, or `mbarrier.inval` if not `valid`."""

    def write(warp: Any, op: Any, registers: int, mask: int) -> int:
        located = at(registers + s.LOCATED, i64)
        while mask:
            lane = count_trailing_zeros(mask)
            mask &= mask - 1
            count = i64(at(registers + op.count, u32)[lane])
            if not 1 <= count <= MAX_COUNT:
                return fail(warp, s.BAD_MBARRIER, lane)
            at(located[lane], i64)[0] = word_of(count, count, 0, 0) if valid else 0
        note_progress(warp)
        return OK

    return write


@handler(
    Effects("mbarrier_arrive", "load/store", reads=True, writes=True),
    "sign",
    "drops",
    state="defined result",
    arrivals="control",
    size="control",
)
def arrive(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Counts arrivals, and adds `sign` times `size` to the bytes that are expected.

    `state` gets the mbarrier's earlier state. If `drops` is 1, later phases expect that many fewer arrivals.
    """
    located = at(registers + s.LOCATED, i64)
    while mask:
        lane = count_trailing_zeros(mask)
        mask &= mask - 1
        arrivals, size = i64(at(registers + op.arrivals, u32)[lane]), i64(at(registers + op.size, u32)[lane])
        at(registers + op.state, i64)[lane] = at(located[lane], i64)[0]
        if not update(located[lane], arrivals, size * op.sign, arrivals * op.drops):
            return fail(warp, s.BAD_MBARRIER, lane)
    note_progress(warp)
    return OK


@handler_family(Effects("mbarrier_test", "load/store", reads=True), over="defined result", phase="control")
def test_phase(by_parity: bool) -> Body:
    """Tests whether a phase is over. `phase` is its parity, or a state that an arrival in that phase returned."""

    def test(warp: Any, op: Any, registers: int, mask: int) -> int:
        located = at(registers + s.LOCATED, i64)
        while mask:
            lane = count_trailing_zeros(mask)
            mask &= mask - 1
            word = at(located[lane], i64)[0]
            if not is_valid(word):
                return fail(warp, s.BAD_MBARRIER, lane)
            if by_parity:
                awaited = i64(at(registers + op.phase, u32)[lane] & 1)
            else:
                awaited = phase_of(at(registers + op.phase, i64)[lane])
            over = phase_of(word) != awaited
            at(registers + op.over, u8)[lane] = over
            warp.polled |= i64(not over) << lane
        return OK

    return test
