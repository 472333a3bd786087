"""Handlers for the instructions that work across a warp's lanes. `members` holds each lane's member mask.

As in the PTX manual, `d` is the result, `p` is a predicate result, and `a`, `b` and `c` are the sources.
"""

from typing import Any

from numpy import int32 as i32
from numpy import uint8 as u8
from numpy import uint32 as u32

from workbench.core.dtypes import DType
from workbench.emulator.arithmetic.meaning import Meaning
from workbench.emulator.intrinsics import at, ballot, blend, count_trailing_zeros, hidden, scratch
from workbench.emulator.native import i64
from workbench.emulator.ptx.vm.effects import Effects
from workbench.emulator.ptx.vm.handlers import Body, handler, handler_family
from workbench.emulator.ptx.vm.state import ALL_LANES, OK, broadcast, has_lane

_COLLECTIVE = Effects("collective", "integer", converges=True)
_SHUFFLE = Effects("shuffle", "load/store", converges=True)


@handler_family(_SHUFFLE, members="control", d="result", p="result", a="data", b="data", c="data")
def shuffle(source: Meaning) -> Body:
    """shfl.sync. Reading from a lane that takes no part gives 0, as on a GPU."""
    source_of = source.function

    def exchange(warp: Any, op: Any, registers: int, mask: int) -> int:
        a, b, c = at(registers + op.a, u32), at(registers + op.b, i32), at(registers + op.c, i32)
        lanes, values, valid = scratch(32, i32), scratch(32, u32), scratch(32, u8)
        for lane in range(hidden(32)):
            found = source_of(i32(lane), b[lane], c[lane])
            lanes[lane], valid[lane] = found if found >= 0 else i32(lane), found >= 0
        for lane in range(32):
            values[lane] = a[lanes[lane]]
        for lane in range(0 if mask == ALL_LANES else hidden(32)):
            values[lane] = values[lane] if has_lane(mask, lanes[lane]) else u32(0)
        blend(at(registers + op.d, u32), values, mask)
        blend(at(registers + op.p, u8), valid, mask)
        return OK

    return exchange


@handler_family(_COLLECTIVE, members="control", d="result", a="data")
def vote(mode: str) -> Body:
    """Runs `vote.sync` in the mode "all", "any", "uni" or "ballot"."""
    result = u32 if mode == "ballot" else u8
    counts, on_any, on_all = mode == "ballot", mode == "any", mode == "all"

    def count(warp: Any, op: Any, registers: int, mask: int) -> int:
        results = scratch(32, result)
        members, ayes = at(registers + op.members, u32), ballot(at(registers + op.a, u8))
        for lane in range(hidden(32)):
            voters = members[lane] & mask
            some, every = i64(ayes & voters != 0), i64(ayes & voters == voters)
            results[lane] = ayes & voters if counts else some if on_any else every if on_all else every | 1 - some
        blend(at(registers + op.d, result), results, mask)
        return OK

    return count


@handler_family(_COLLECTIVE, members="control", d="result", p="result", a="data")
def match(dtype: DType, on_all: bool) -> Body:
    """Runs `match.any.sync`, or `match.all.sync` if `on_all`."""
    value_type = dtype.type

    def compare(warp: Any, op: Any, registers: int, mask: int) -> int:
        results, agree = scratch(32, u32), scratch(32, u8)
        members, a = at(registers + op.members, u32), at(registers + op.a, value_type)
        for lane in range(32):
            same = 0
            for other in range(32):
                same |= i64(a[other] == a[lane]) << other
            voters = members[lane] & mask
            agree[lane] = same & voters == voters
            results[lane] = same & voters if agree[lane] or not on_all else 0
        blend(at(registers + op.d, u32), results, mask)
        blend(at(registers + op.p, u8), agree, mask)
        return OK

    return compare


@handler_family(_COLLECTIVE, members="control", d="result", a="data")
def reduce(combine: Meaning) -> Body:
    """Runs `redux.sync`, which combines the members' values."""
    function, value_type = combine.function, combine.result.type

    def fold(warp: Any, op: Any, registers: int, mask: int) -> int:
        results = scratch(32, value_type)
        members, a = at(registers + op.members, u32), at(registers + op.a, value_type)
        total, folded = a[0], 0
        for lane in range(32):
            voters = (members[lane] | 1 << lane) & mask
            if has_lane(mask, lane) and voters != folded:
                folded, total = voters, a[lane]
                for other in range(32):
                    if has_lane(voters, other) and other != lane:
                        total = value_type(function(total, a[other]))
            results[lane] = total
        blend(at(registers + op.d, value_type), results, mask)
        return OK

    return fold


@handler(_COLLECTIVE, members="control", d="defined result", p="defined result")
def elect(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Runs `elect.sync`, which elects the member with the lowest lane number."""
    leaders, leads = scratch(32, u32), scratch(32, u8)
    for lane in range(32):
        leaders[lane] = count_trailing_zeros(at(registers + op.members, u32)[lane] & mask)
        leads[lane] = leaders[lane] == lane
    blend(at(registers + op.d, u32), leaders, mask)
    blend(at(registers + op.p, u8), leads, mask)
    return OK


@handler(Effects("other", "integer"), d="defined result")
def active_mask(warp: Any, op: Any, registers: int, mask: int) -> int:
    broadcast(registers + op.d, u32, mask, mask)
    return OK
