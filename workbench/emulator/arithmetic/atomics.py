"""Atomic operations: the value that each leaves in memory, given the old value and up to two operands."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.core.dtypes import BF16, F16, F32, FLOATS, I32, I64, U32, U64, DType, short_name
from workbench.emulator.arithmetic.floats import Modifiers, float_meaning
from workbench.emulator.arithmetic.meaning import Meaning
from workbench.emulator.native import inline

_WORDS = (I32, U32, I64, U64)
_UPDATES: dict[str, tuple[Callable[[Any, Any, Any], Any], tuple[DType, ...]]] = {
    "add": (inline(lambda old, b, _: old + b), (*_WORDS, *FLOATS)),
    "min": (inline(lambda old, b, _: min(old, b)), (*_WORDS, F16, BF16)),
    "max": (inline(lambda old, b, _: max(old, b)), (*_WORDS, F16, BF16)),
    "and": (inline(lambda old, b, _: old & b), _WORDS),
    "or": (inline(lambda old, b, _: old | b), _WORDS),
    "xor": (inline(lambda old, b, _: old ^ b), _WORDS),
    "inc": (inline(lambda old, b, _: 0 if old >= b else int(old) + 1), (U32,)),
    "dec": (inline(lambda old, b, _: b if old == 0 or old > b else int(old) - 1), (U32,)),
    "exch": (inline(lambda old, b, _: b), (*_WORDS, F32)),
    "cas": (inline(lambda old, b, c: c if old == b else old), (*_WORDS, np.dtype(np.uint16))),
}


@functools.cache
def atomic_update(operation: str, dtype: DType, *, in_global_memory: bool) -> Meaning:
    update, dtypes = _UPDATES[operation]
    if dtype not in dtypes:
        names = ", ".join(map(short_name, dtypes))
        raise TypeError(f"the GPU has no atomic {operation} on {short_name(dtype)}. It takes {names}.")
    if operation != "exch" and dtype in FLOATS:
        flush = dtype == F32 and in_global_memory  # the L2 cache's adder has no subnormals
        arithmetic = float_meaning(operation, dtype, Modifiers(ftz=flush))
        operation, combine = arithmetic.operation, arithmetic.function
        update = inline(lambda old, b, _: combine(old, b))
    return Meaning(f"atom.{operation}", update, dtype, (dtype,) * 3)
