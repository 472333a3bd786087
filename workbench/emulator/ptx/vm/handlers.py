"""How a handler is declared, and the handlers that belong to no family.

A handler is the native function that carries out a micro-op for one warp. It takes the warp's record, the micro-op as
a record with a field for each operand, the address of the warp's registers, and the mask of active lanes. It returns a
status from `state.py`. It does not check its operands, so lowering must.
"""

import functools
from collections import namedtuple
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, ParamSpec

from workbench.core.dtypes import F64
from workbench.emulator.arithmetic.meaning import Meaning, held_as, with_arity
from workbench.emulator.intrinsics import at, blend, hidden, scratch
from workbench.emulator.native import callback
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.vm.effects import Effects, Role

Body = Callable[[Any, Any, int, int], int]
VariantKey = ParamSpec("VariantKey")

DECLARED: dict[str, "Operands"] = {}  # by the name of the handler or family


class Operands:
    """The names and roles of a handler's operands. A role in a list, as in `values=["data"]`, declares a table."""

    def __init__(self, declared: Mapping[str, Role | list[Role]]) -> None:
        self.tables = [isinstance(role, list) for role in declared.values()]
        self.roles = [role[0] if isinstance(role, list) else role for role in declared.values()]
        self.are_words = not any(self.tables) and "callback" not in self.roles  # one word for each operand
        self.make: Any = namedtuple("Named", list(declared))  # type: ignore[misc]
        self.record = s.micro_op_record(**{name: 8 if role == "callback" else 4 for name, role in declared.items()})


class Handler(NamedTuple):
    """One variant of a family, compiled. `variant` holds the arguments that chose it."""

    operands: Operands
    effects: Effects
    variant: tuple[Any, ...] = ()
    code: Any = None  # its `Callback`


def handler_family(
    effects: Effects | Callable[..., Effects], /, *numbers: str, **roles: Role | list[Role]
) -> Callable[[Callable[VariantKey, Body]], Callable[VariantKey, Handler]]:
    """Declares handlers that differ by type or mode. The decorated function takes those and returns a handler's body.

    `numbers` names the operands that are plain numbers, and `roles` gives the role of each of the others. The scheduler
    itself reads an operand `members` or `target`, so that one must be the first of `roles`. `effects` may be a function
    of the decorated function's arguments.

    Calling the result gives the `Handler`, which is compiled on first use and cached on disk under its arguments'
    names.
    """
    operands = Operands(roles | dict.fromkeys(numbers, "number"))

    def declare(factory: Callable[..., Body]) -> Any:
        @functools.cache
        def build(*variant: Any) -> Handler:
            name = ".".join([factory.__name__, *(str(getattr(each, "name", each)) for each in variant)])
            code = callback(factory(*variant), name, (s.WARP, operands.record))
            return Handler(operands, effects(*variant) if callable(effects) else effects, variant, code)

        DECLARED[factory.__name__] = operands
        return build

    return declare


def handler(effects: Effects, /, *numbers: str, **roles: Role | list[Role]) -> Callable[[Body], Callable[[], Handler]]:
    """Declares a handler that has only one variant. The decorated function is its body."""
    return lambda body: handler_family(effects, *numbers, **roles)(functools.wraps(body)(lambda: body))


# The scheduler takes branches itself, so this handler has no code.
BRANCH = Handler(Operands({"target": "label"}), Effects("other", "control", leaves=True))


def _arithmetic(meaning: Meaning) -> Effects:
    """Approximations and conversions of floats run on the special function unit."""
    types = {meaning.result, *meaning.operands}
    if all(dtype.kind in "iu" for dtype in types) and "f16" not in meaning.operation:
        return Effects("compute", "integer")
    if meaning.operation.startswith("cvt") or "approx" in meaning.operation:
        return Effects("compute", "special")
    return Effects("compute", "fp64" if F64 in types else "float")


@handler_family(_arithmetic, result="result", a="data", b="data", c="data", d="data")
def lanewise(meaning: Meaning) -> Body:
    """Applies a scalar function to each lane. One with fewer than four operands repeats them to fill a to d."""
    function, result = with_arity(meaning.function, len(meaning.operands)), held_as(meaning.result).type
    a_type, b_type, c_type, d_type = (held_as(dtype).type for dtype in (meaning.operands * 4)[:4])

    def apply(warp: Any, op: Any, registers: int, mask: int) -> int:
        a, b = at(registers + op.a, a_type), at(registers + op.b, b_type)
        c, d = at(registers + op.c, c_type), at(registers + op.d, d_type)
        results = scratch(32, result)
        for lane in range(hidden(32)):
            results[lane] = function(a[lane], b[lane], c[lane], d[lane])
        blend(at(registers + op.result, result), results, mask)
        return s.OK

    return apply


@handler(Effects("other", "none"), members="control")
def nothing(warp: Any, op: Any, registers: int, mask: int) -> int:
    """For a micro-op that has effects but no work, such as a fence or a wait for the lanes in `members`."""
    return s.OK


@handler(Effects("python", "none"), sources=["data"], results=["defined result"])
def trap(warp: Any, op: Any, registers: int, mask: int) -> int:
    """Stops the native loop, so that the executor calls the micro-op's Python function."""
    return s.TRAP
