"""Floating-point arithmetic: IEEE 754 with subnormals, the H100's NaNs, and PTX's modifiers."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy import float32 as f32
from numpy import float64 as f64

from workbench.core.dtypes import F32, F64, DType
from workbench.emulator.arithmetic.formats import (
    CPU_ROUNDINGS,
    Format,
    Rounding,
    canonical,
    format_of,
    inherit_nan,
    rounding,
    sum_to_odd,
    unchanged,
    widening,
)
from workbench.emulator.arithmetic.meaning import Meaning, meaning, with_arity
from workbench.emulator.intrinsics import fused_multiply_add, pinned, set_rounding
from workbench.emulator.native import inline

PREDICATE: DType = np.dtype(np.uint8)  # 0 or 1


class Modifiers(NamedTuple):
    rounding: Rounding = "rn"
    ftz: bool = False  # subnormal operands and results become zeros
    sat: bool = False  # results are clamped to [+0, 1], and a NaN becomes +0
    relu: bool = False  # negative results become +0

    def __str__(self) -> str:
        return ".".join([self.rounding, *(name for name in self._fields[1:] if getattr(self, name))])


PLAIN = Modifiers()


@inline
def _minimum(a: Any, b: Any) -> Any:
    return b if a != a or b < a or (b == a and np.signbit(b)) else a


@inline
def _maximum(a: Any, b: Any) -> Any:
    return b if a != a or b > a or (b == a and np.signbit(a)) else a


def _unless_nan(choose: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: a if a != a else b if b != b else choose(a, b)


def _of_magnitudes(choose: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: -choose(abs(a), abs(b)) if np.signbit(a) != np.signbit(b) else choose(abs(a), abs(b))


_EXACT: dict[str, Callable[..., Any]] = {
    "mov": lambda a: a,
    "neg": lambda a: -a,
    "abs": lambda a: abs(a),
    "floor": lambda a: np.floor(a),
    "ceil": lambda a: np.ceil(a),
    "trunc": lambda a: np.trunc(a),
    "rint": lambda a: np.rint(a),
    "min": lambda a, b: _minimum(a, b),
    "max": lambda a, b: _maximum(a, b),
    "min.NaN": _unless_nan(_minimum),
    "max.NaN": _unless_nan(_maximum),
    "min.xorsign": _of_magnitudes(_minimum),
    "max.xorsign": _of_magnitudes(_maximum),
    "min.NaN.xorsign": _of_magnitudes(inline(_unless_nan(_minimum))),
    "max.NaN.xorsign": _of_magnitudes(inline(_unless_nan(_maximum))),
}
_ROUNDED: dict[str, Callable[..., Any]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: np.divide(a, b),
    "fma": lambda a, b, c: fused_multiply_add(a, b, c),
    "sqrt": lambda a: np.sqrt(a),
}
_FUNCTIONS = {name: inline(function) for name, function in (_EXACT | _ROUNDED).items()}
OPERATIONS = frozenset(_FUNCTIONS)


@functools.cache
def float_meaning(operation: str, dtype: DType, modifiers: Modifiers = PLAIN) -> Meaning:
    count = _FUNCTIONS[operation].__code__.co_argcount
    function = with_arity(_FUNCTIONS[operation], count)
    if dtype == F64:
        on_three = _on_f64(operation, function, modifiers)
    else:
        on_three = _on_narrower(operation, function, format_of(dtype), modifiers)
    forms = (lambda a: on_three(a, a, a), lambda a, b: on_three(a, b, b), lambda a, b, c: on_three(a, b, c))
    return meaning(f"{operation}.{modifiers}", forms[count - 1], dtype)


def _on_f64(operation: str, function: Callable[..., Any], modifiers: Modifiers) -> Callable[[Any, Any, Any], Any]:
    mode, clamp = CPU_ROUNDINGS.index(modifiers.rounding), clamping(modifiers)
    a_first, fused = operation == "div", operation == "fma"

    @inline
    def compute(a: Any, b: Any, c: Any) -> Any:
        if mode == 1:
            result = function(a, b, c, c)
        else:  # no wider type exists to round from, so switch the CPU's rounding mode
            set_rounding(mode)
            result = pinned(function(pinned(a), pinned(b), pinned(c), c))
            set_rounding(1)
        return clamp(inherit_nan(result, a, b, b) if a_first else inherit_nan(result, b, c if fused else a, a))

    return compute


def _on_narrower(
    operation: str, function: Callable[..., Any], form: Format, modifiers: Modifiers
) -> Callable[[Any, Any, Any], Any]:
    widen, finish = widening(form, flush=modifiers.ftz), finishing(form, modifiers)
    # f32 has over twice the digits of a 16-bit type, so rounding to nearest twice is harmless, except in an fma.
    in_f32 = modifiers.rounding == "rn" and (form.dtype == F32 or operation != "fma") and not modifiers.ftz
    if in_f32 or operation in _EXACT:
        return inline(lambda a, b, c: finish(function(widen(a), widen(b), widen(c), 0)))
    if form.dtype == F32 and modifiers == Modifiers(ftz=True):
        return _flushed_in_f32(operation, function, widen)
    downwards = modifiers.rounding == "rm"

    @inline
    def add(a: Any, b: Any) -> Any:
        """Rounding down is the one mode in which opposites add up to -0."""
        return -sum_to_odd(-a, -b) if downwards else sum_to_odd(a, b)

    sums: dict[str, Callable[[Any, Any, Any, Any], Any]] = {
        "add": lambda a, b, c, _: add(a, b),
        "sub": lambda a, b, c, _: add(a, -b),
        "fma": lambda a, b, c, _: add(a * b, c),
    }
    # Sums are rounded to odd. The other operations need no such care: their f64 result is a tie only if it is exact.
    in_f64 = inline(sums[operation]) if operation in sums else function
    return inline(lambda a, b, c: finish(in_f64(f64(widen(a)), f64(widen(b)), f64(widen(c)), 0)))


def _flushed_in_f32(
    operation: str, function: Callable[..., Any], widen: Callable[[Any], Any]
) -> Callable[[Any, Any, Any], Any]:
    """The usual form of fast math, without f64.

    A result is flushed if it would be subnormal with no limit on the exponent. Four times the result shows that, and
    if scaling an operand overflows, the result is not small.
    """
    four, b_scale = f32(4), f32(4 if operation in ("add", "sub") else 1)

    @inline
    def compute(a: Any, b: Any, c: Any) -> Any:
        a, b, c = widen(a), widen(b), widen(c)
        result, is_tiny = function(a, b, c, 0), abs(function(four * a, b_scale * b, four * c, 0)) < f32(2.0**-124)
        return canonical(math.copysign(f32(0), result) if is_tiny else result)

    return compute


def clamping(modifiers: Modifiers) -> Callable[[Any], Any]:
    if modifiers.sat:
        return inline(lambda x: min(f64(x), 1.0) if x > 0 else 0.0)
    return inline(lambda x: 0.0 if x <= 0 else f64(x)) if modifiers.relu else unchanged


def finishing(form: Format, modifiers: Modifiers, **options: bool) -> Callable[[Any], Any]:
    """Returns the function that applies the modifiers to a result, and rounds it to `form`.

    The result must be exact, or rounded to odd.
    """
    clamp, narrow = clamping(modifiers), rounding(form, modifiers.rounding, **options)
    if not modifiers.ftz:
        return narrow if clamp is unchanged else inline(lambda x: narrow(clamp(x)))
    widen, smallest = widening(form), 2.0 ** (1 - form.bias)

    @inline
    def finish(x: Any) -> Any:
        wide = f64(clamp(x))
        tiny = abs(widen(narrow(wide * 4))) < 4 * smallest  # after rounding, as if the exponent had no limit
        return narrow(math.copysign(0.0, wide) if tiny else wide)

    return finish


_ORDERS: dict[str, Callable[[Any, Any], Any]] = {
    "eq": lambda a, b: a == b,
    "ne": lambda a, b: (a < b) | (a > b),
    "lt": lambda a, b: a < b,
    "le": lambda a, b: a <= b,
    "gt": lambda a, b: a > b,
    "ge": lambda a, b: a >= b,
    "equ": lambda a, b: not (a < b) | (a > b),
    "neu": lambda a, b: a != b,
    "ltu": lambda a, b: not a >= b,
    "leu": lambda a, b: not a > b,
    "gtu": lambda a, b: not a <= b,
    "geu": lambda a, b: not a < b,
    "num": lambda a, b: (a == a) & (b == b),
    "nan": lambda a, b: (a != a) | (b != b),
}
ORDERS = {name: inline(function) for name, function in _ORDERS.items()}


@functools.cache
def comparison(order: str, dtype: DType, *, ftz: bool = False) -> Meaning:
    """`setp` on floats or integers. The unordered comparisons, which end in "u", also hold if an operand is a NaN."""
    holds = ORDERS[order]
    widen = unchanged if dtype == F64 or dtype.kind in "iu" else widening(format_of(dtype), flush=ftz)
    return meaning(f"setp.{order}.{ftz}", lambda a, b: np.uint8(holds(widen(a), widen(b))), PREDICATE, dtype)


@functools.cache
def classification(kind: str, dtype: DType) -> Meaning:
    """`testp`, for which zeros count as normal numbers."""
    smallest = np.finfo(dtype).smallest_normal
    tests: dict[str, Callable[[Any], Any]] = {
        "finite": lambda a: abs(a) < np.inf,
        "infinite": lambda a: abs(a) == np.inf,
        "number": lambda a: a == a,
        "notanumber": lambda a: a != a,
        "normal": lambda a: (a == 0) | (smallest <= abs(a) < np.inf),
        "subnormal": lambda a: 0 < abs(a) < smallest,
    }
    return meaning(f"testp.{kind}", tests[kind], PREDICATE, dtype)
