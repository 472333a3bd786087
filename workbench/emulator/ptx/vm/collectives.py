"""Instructions across the lanes of a warp. Operand 0 is each lane's member mask, and the results come next."""

from numpy import int32 as i32
from numpy import uint8 as u8
from numpy import uint32 as u32

from workbench.core.dtypes import DType
from workbench.emulator.arithmetic.meaning import Meaning
from workbench.emulator.intrinsics import at, ballot, blend, count_trailing_zeros, hidden, scratch
from workbench.emulator.native import i64
from workbench.emulator.ptx.vm.handlers import Body, handler
from workbench.emulator.ptx.vm.state import OK, broadcast, has_lane, operands


@handler
def shuffle(source: Meaning) -> Body:
    """Operands: members, d, p, a, b, c. A lane that takes no part gives 0, as on the GPU."""
    source_of = source.function

    def exchange(warp: int, row: int, registers: int, mask: int) -> int:
        slots = operands(row)
        a, b, c = at(registers + slots[3], u32), at(registers + slots[4], i32), at(registers + slots[5], i32)
        lanes, values, valid = scratch(32, i32), scratch(32, u32), scratch(32, u8)
        for lane in range(hidden(32)):
            found = source_of(i32(lane), b[lane], c[lane])
            lanes[lane], valid[lane] = found if found >= 0 else i32(lane), found >= 0
        for lane in range(32):
            values[lane] = a[lanes[lane]] if has_lane(mask, lanes[lane]) else u32(0)
        blend(at(registers + slots[1], u32), values, mask)
        blend(at(registers + slots[2], u8), valid, mask)
        return OK

    return exchange


@handler
def vote(mode: str) -> Body:
    """Operands: members, d, a predicate."""
    result = u32 if mode == "ballot" else u8
    counts, on_any, on_all = mode == "ballot", mode == "any", mode == "all"

    def count(warp: int, row: int, registers: int, mask: int) -> int:
        slots, results = operands(row), scratch(32, result)
        members, ayes = at(registers + slots[0], u32), ballot(at(registers + slots[2], u8))
        for lane in range(hidden(32)):
            voters = members[lane] & mask
            some, every = i64(ayes & voters != 0), i64(ayes & voters == voters)
            results[lane] = ayes & voters if counts else some if on_any else every if on_all else every | 1 - some
        blend(at(registers + slots[1], result), results, mask)
        return OK

    return count


@handler
def match(dtype: DType, on_all: bool) -> Body:
    """Operands: members, d, p, a."""
    value_type = dtype.type

    def compare(warp: int, row: int, registers: int, mask: int) -> int:
        slots, results, agree = operands(row), scratch(32, u32), scratch(32, u8)
        members, a = at(registers + slots[0], u32), at(registers + slots[3], value_type)
        for lane in range(32):
            same = 0
            for other in range(32):
                same |= i64(a[other] == a[lane]) << other
            voters = members[lane] & mask
            agree[lane] = same & voters == voters
            results[lane] = same & voters if agree[lane] or not on_all else 0
        blend(at(registers + slots[1], u32), results, mask)
        blend(at(registers + slots[2], u8), agree, mask)
        return OK

    return compare


@handler
def reduce(combine: Meaning) -> Body:
    """Operands: members, d, a."""
    function, value_type = combine.function, combine.result.type

    def fold(warp: int, row: int, registers: int, mask: int) -> int:
        slots, results = operands(row), scratch(32, value_type)
        members, a = at(registers + slots[0], u32), at(registers + slots[2], value_type)
        total, folded = a[0], 0
        for lane in range(32):
            voters = (members[lane] | 1 << lane) & mask
            if has_lane(mask, lane) and voters != folded:
                folded, total = voters, a[lane]
                for other in range(32):
                    if has_lane(voters, other) and other != lane:
                        total = value_type(function(total, a[other]))
            results[lane] = total
        blend(at(registers + slots[1], value_type), results, mask)
        return OK

    return fold


@handler
def elect() -> Body:
    """Operands: members, d, p. The lowest member leads."""

    def choose(warp: int, row: int, registers: int, mask: int) -> int:
        slots, leaders, leads = operands(row), scratch(32, u32), scratch(32, u8)
        for lane in range(32):
            leaders[lane] = count_trailing_zeros(at(registers + slots[0], u32)[lane] & mask)
            leads[lane] = leaders[lane] == lane
        blend(at(registers + slots[1], u32), leaders, mask)
        blend(at(registers + slots[2], u8), leads, mask)
        return OK

    return choose


@handler
def active_mask() -> Body:
    def report(warp: int, row: int, registers: int, mask: int) -> int:
        broadcast(registers + operands(row)[0], u32, mask, mask)
        return OK

    return report
