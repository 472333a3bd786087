"""`Value`, a number in every lane, with CUDA's arithmetic and masked assignment."""

from collections.abc import Callable, Iterable
from types import EllipsisType
from typing import Any, TypeAlias, Union

import numpy as np

from workbench.core.dtypes import BOOL, FLOATS, I32, DType, NDArray, bits_type, short_name
from workbench.core.errors import Unavailable
from workbench.emulator.lanes.promotion import UFUNCS, common_type, convert, lane_type, literal_type, resolve
from workbench.emulator.lanes.state import Flow, current_flow, union
from workbench.emulator.sanitizer.events import state as m

Operand: TypeAlias = Union["Value", int, float, np.generic]


def _operator(operation: str) -> tuple[Callable[["Value", Operand], "Value"], ...]:
    """Makes the three methods of a binary operator, such as __add__, __radd__ and __iadd__."""

    def forward(self: "Value", other: Operand) -> "Value":
        # A fast path for the common case.
        if type(other) is Value and self.undefined is None and other.undefined is None:
            a, b = self.data, other.data
            return derived(resolve(operation, a.dtype, b.dtype)(a, b))
        return apply(operation, self, other) if isinstance(other, _OPERANDS) else NotImplemented

    def reflected(self: "Value", other: Operand) -> "Value":
        return apply(operation, other, self)

    def assigned(self: "Value", other: Operand) -> "Value":
        result = self.copy()  # as in C, `b += 1` after `b = a` leaves `a` alone
        result[...] = apply(operation, self, other)
        return result

    return forward, reflected, assigned


class Value:
    """A number in every lane.

    `data` has the shape (blocks, warps, 32), or is a scalar if all lanes agree. Assignment replaces the array and never
    writes into it, so values may share one.
    """

    __slots__ = ("data", "undefined")

    def __init__(self, data: Any, undefined: NDArray | None = None) -> None:
        self.data = data
        self.undefined = undefined  # see Chunk.mark

    @property
    def dtype(self) -> DType:
        dtype: DType = self.data.dtype
        return dtype

    def copy(self) -> "Value":
        return Value(self.data, self.undefined)

    def astype(self, dtype: Any) -> "Value":
        """A C++ cast. It rounds floats to nearest even, and truncates and saturates them to make integers."""
        return derived(convert(self.data, lane_type(dtype)), (self,))

    def view(self, dtype: Any) -> "Value":
        """The same bits as another type of the same size."""
        if (to := lane_type(dtype)).itemsize != self.dtype.itemsize:
            raise TypeError(f"cannot view {short_name(self.dtype)} as {short_name(to)}: their sizes differ.")
        return derived(self.data.view(to), (self,))

    def __getitem__(self, key: EllipsisType) -> "Value":
        if key is not Ellipsis:
            raise TypeError("a value is one number in each lane, so it has no elements. Index an array as `p[i, j]`.")
        return self.copy()

    def __setitem__(self, key: EllipsisType, value: Operand) -> None:
        """`name[...] = value` assigns in the active lanes, converting as C does."""
        if key is not Ellipsis:
            raise TypeError(
                "a lane can set only its own value. Write `name[...] = value` inside `w.where(...)`, "
                "and index an array as `p[i, j]`."
            )
        flow, new = current_flow(), as_value(value, self.dtype)
        if flow.whole:
            self.data, self.undefined = new.data, new.undefined
        else:
            self.data, self.undefined = _blend(flow.active, new, self)

    def __bool__(self) -> bool:
        return bool(self.astype(BOOL)._agreed("a Python `if`, `and`, `or` or `while`"))

    def __index__(self) -> int:
        if self.dtype in FLOATS:
            raise TypeError(f"{short_name(self.dtype)} is not an integer type. Convert it with .astype().")
        return int(self._agreed("a Python index or count"))

    def __float__(self) -> float:
        return float(self._agreed("a Python number"))

    def _agreed(self, use: str) -> Any:
        flow = current_flow()
        flow.require_defined(self.undefined, m.TO_BRANCH)
        if not self.data.shape:
            return self.data
        seen = self.data[flow.active]
        bits = seen.view(bits_type(self.dtype))
        if (bits != bits[:1]).any():
            raise TypeError(
                f"this value differs between lanes or blocks, so it cannot be {use}. "
                "Use `with w.where(...)`, `w.range`, `w.while_`, `select`, `&` and `|`."
            )
        return seen[0] if len(seen) else 0

    __add__, __radd__, __iadd__ = _operator("add")
    __sub__, __rsub__, __isub__ = _operator("sub")
    __mul__, __rmul__, __imul__ = _operator("mul")
    __truediv__, __rtruediv__, __itruediv__ = _operator("div")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operator("floordiv")
    __mod__, __rmod__, __imod__ = _operator("rem")
    __lshift__, __rlshift__, __ilshift__ = _operator("shl")
    __rshift__, __rrshift__, __irshift__ = _operator("shr")
    __and__, __rand__, __iand__ = _operator("and")
    __or__, __ror__, __ior__ = _operator("or")
    __xor__, __rxor__, __ixor__ = _operator("xor")
    __lt__, __le__, __gt__, __ge__ = (_operator(name)[0] for name in ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = (_operator(name)[0] for name in ("eq", "ne"))  # type: ignore[assignment]

    def __pos__(self) -> "Value":
        return self.astype(common_type(I32, self.dtype))

    def __neg__(self) -> "Value":
        return apply("neg", self)

    def __abs__(self) -> "Value":
        return apply("abs", self)

    def __pow__(self, _: Operand) -> "Value":
        raise TypeError("CUDA has no **. Multiply in the order that the kernel does, or use sqrt, rsqrt or exp2.")

    __rpow__ = __pow__

    def __invert__(self) -> "Value":
        return apply("not", self)

    def __array__(self, *_: Any, **__: Any) -> NDArray:
        raise TypeError(
            "NumPy cannot hold a per-lane value. Cast with `value.astype(f32)`, not `f32(value)`, and pass an array "
            "that lanes index as a positional argument of the launch."
        )

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Operand, **options: Any) -> "Value":
        if ufunc is np.isnan:
            return apply("ne", self, self)
        if ufunc not in UFUNCS or method != "__call__" or options:
            raise Unavailable(
                f"the emulator does not model numpy.{ufunc.__name__} here: its bits would not be a GPU's."
            )
        return apply(UFUNCS[ufunc], *operands)

    def __array_function__(self, function: Any, _: Any, args: Any, options: Any) -> "Value":
        if function is not np.where:
            raise Unavailable(
                f"numpy.{function.__name__} does not take per-lane values. Within a lane use operators, minimum, "
                "maximum and select; across lanes, shuffles, votes or shared memory."
            )
        return select(*args, **options)

    def __repr__(self) -> str:
        return f"Value({short_name(self.dtype)}, {self.data})"


_OPERANDS = (Value, int, float, np.generic)


def _kind(operand: Any) -> Any:
    if type(operand) is Value:
        return operand.data.dtype
    if type(operand) is int:
        return literal_type(operand)
    if isinstance(operand, np.generic) or (isinstance(operand, np.ndarray) and not operand.shape):
        return lane_type(operand.dtype)
    if isinstance(operand, int):
        return BOOL if isinstance(operand, bool) else literal_type(operand)
    if isinstance(operand, float):
        return float
    raise TypeError(f"a lane computes with values and numbers, not with {type(operand).__name__}.")


def as_value(operand: Operand, dtype: DType | None = None) -> Value:
    """A value of `dtype`, or of the type that the operand has by itself."""
    if type(operand) is Value:
        data = operand.data
        return Value(data if dtype is None or dtype is data.dtype else convert(data, dtype), operand.undefined)
    kind = _kind(operand)
    if dtype is None:
        dtype = kind if isinstance(kind, np.dtype) else common_type(kind)
    return Value(convert(operand, dtype))


def derived(data: Any, operands: Iterable[Any] = (), undefined: NDArray | None = None) -> Value:
    """Wraps the result of an operation by the active lanes, and counts the instruction.

    The result is undefined in masked-off lanes, and wherever one of its operands is.
    """
    flow = current_flow()
    chunk = flow.chunk
    if chunk.suspect_loops:
        chunk.fingerprint(data)
    if chunk.watcher is None:
        return Value(data)
    chunk.watcher.count(flow.active)
    undefined = union(undefined, flow.outside)
    for operand in operands:
        if type(operand) is Value:
            undefined = union(undefined, operand.undefined)
    return Value(data, undefined)


def apply(operation: str, *operands: Any) -> Value:
    kinds, inputs = [], []
    for operand in operands:
        inputs.append(data := operand.data if type(operand) is Value else operand)
        kinds.append(data.dtype if data is not operand else _kind(operand))
    result = derived(resolve(operation, *kinds)(*inputs), operands)
    if result.undefined is not None and result.dtype == BOOL and operation in ("and", "or"):
        # As with && and ||, one side can decide: `(i < n) & (loaded > 0)` is defined where i >= n.
        undefined = result.undefined
        for side in map(as_value, operands):
            settles = side.data == (operation == "or")
            undefined = undefined * ~(settles if side.undefined is None else settles & (side.undefined == 0))
        result.undefined = union(undefined, current_flow().outside)
    return result


def _blend(lanes: NDArray, inside: Value, outside: Value) -> tuple[Any, NDArray | None]:
    bits = bits_type(inside.dtype)
    data = np.where(lanes, inside.data.view(bits), outside.data.view(bits)).view(inside.dtype)
    if inside.undefined is None and outside.undefined is None:
        return data, None
    masks = (np.uint8(0) if side.undefined is None else side.undefined for side in (inside, outside))
    undefined = np.where(lanes, *masks)
    return data, undefined if undefined.any() else None


def decide(flow: Flow, condition: Operand) -> NDArray:
    """The active lanes in which a branch's condition holds."""
    value = condition if type(condition) is Value and condition.data.dtype is BOOL else as_value(condition, BOOL)
    if value.undefined is not None:
        flow.require_defined(value.undefined, m.TO_BRANCH)
    lanes: NDArray = value.data if flow.whole and value.data.shape else flow.active & value.data
    return lanes


def select(condition: Operand, if_true: Operand, if_false: Operand) -> Value:
    """`condition ? if_true : if_false`. Python evaluates both sides, so guard a load with `w.where` instead."""
    kinds = _kind(if_true), _kind(if_false)
    dtype = None if isinstance(kinds[0], np.dtype) and kinds[0] is kinds[1] else common_type(*kinds)
    chooser = as_value(condition, BOOL)
    data, undefined = _blend(chooser.data, as_value(if_true, dtype), as_value(if_false, dtype))
    return derived(data, (chooser,), undefined)


def fma(a: Operand, b: Operand, c: Operand) -> Value:
    """a * b + c, rounded once. Nothing else is ever fused."""
    return apply("fma", a, b, c)


def minimum(a: Operand, b: Operand) -> Value:
    """As fmin: -0 is below +0, and one NaN gives the other operand."""
    return apply("min", a, b)


def maximum(a: Operand, b: Operand) -> Value:
    return apply("max", a, b)


def sqrt(a: Operand) -> Value:
    return apply("sqrt", a)


def rsqrt(a: Operand) -> Value:
    """As rsqrtf, which is the hardware's approximation."""
    return apply("rsqrt", a)


def exp2(a: Operand) -> Value:
    """As exp2f, which is the hardware's approximation."""
    return apply("exp2", a)


def popc(a: Operand) -> Value:
    """The number of set bits."""
    return apply("popc", a)


def clz(a: Operand) -> Value:
    """The number of leading zero bits."""
    return apply("clz", a)
