"""How quantised values widen, which is always exact; the twin of gpu/kernels/narrow.cuh."""

from workbench.core.dtypes import I4, DType
from workbench.emulator.lanes import Value, f32, i8, i32


def value_of(element: Value, T: DType, half: Value | int) -> Value:
    """One element as an f32. `half` picks one of two 4-bit integers."""
    return (element.view(i8).astype(i32) << 28 - 4 * half >> 28 if T == I4 else element.view(T)).astype(f32)


def widen(elements: list[Value], To: DType, From: DType, APART: bool) -> list[Value]:
    """Eight adjacent elements as four pairs. Pair i is elements 2i and 2i + 1, or if APART, i and i + 4."""
    values = [value_of(elements[i * len(elements) // 8], From, i % 2).astype(To) for i in range(8)]
    return [values[i // 2 + i % 2 * 4] for i in range(8)] if APART else values
