"""What makes a handler, and the one that applies a meaning to all lanes.

A handler takes (warp, row, registers, mask), the first three as addresses, and returns a status. It trusts its row:
lowering has checked the operands.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

from workbench.emulator.arithmetic.meaning import Meaning, held_as, with_arity
from workbench.emulator.intrinsics import at, blend, hidden, scratch
from workbench.emulator.native import Callback
from workbench.emulator.ptx.vm.state import OK, TRAP, operands

Body = Callable[[int, int, int, int], int]
Handler = Any  # has an `address`, the name of its `factory`, and that one's arguments as its `variant`
Arguments = ParamSpec("Arguments")


def handler(factory: Callable[Arguments, Body]) -> Callable[Arguments, Handler]:
    """Each variant is compiled on first use, and cached on disk under the names of the factory and its arguments."""

    @functools.cache
    def build(*args: Any) -> Handler:
        name = ".".join([factory.__name__, *(str(getattr(arg, "name", arg)) for arg in args)])
        built: Handler = Callback(factory(*args), name)  # type: ignore[call-arg]
        built.factory, built.variant = factory.__name__, args
        return built

    return build  # type: ignore[return-value]


@handler
def lanewise(meaning: Meaning) -> Body:
    """Operands: the result, then the meaning's own."""
    function, result = with_arity(meaning.function, len(meaning.operands)), held_as(meaning.result).type
    a_type, b_type, c_type, d_type = (held_as(dtype).type for dtype in (meaning.operands * 4)[:4])
    a_at, b_at, c_at, d_at = (min(position, len(meaning.operands)) for position in (1, 2, 3, 4))

    def apply(warp: int, row: int, registers: int, mask: int) -> int:
        slots, results = operands(row), scratch(32, result)
        a, b = at(registers + slots[a_at], a_type), at(registers + slots[b_at], b_type)
        c, d = at(registers + slots[c_at], c_type), at(registers + slots[d_at], d_type)
        for lane in range(hidden(32)):
            results[lane] = function(a[lane], b[lane], c[lane], d[lane])
        blend(at(registers + slots[0], result), results, mask)
        return OK

    return apply


@handler
def nothing() -> Body:
    return lambda warp, row, registers, mask: OK


@handler
def trap() -> Body:
    """Hands the row to Python."""
    return lambda warp, row, registers, mask: TRAP
