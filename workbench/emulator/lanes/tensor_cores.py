"""`mma.sync` for spec kernels: the lanes of a plane pool their fragments, and each gets its share of the product."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from workbench.emulator.arithmetic.conversions import between_floats
from workbench.emulator.arithmetic.floats import PLAIN
from workbench.emulator.arithmetic.formats import FORMATS
from workbench.emulator.arithmetic.tensor import ROWS, Step, tensor_core
from workbench.emulator.lanes.state import Chunk, current_flow
from workbench.emulator.lanes.value import Value, derived
from workbench.plan.dtypes import BF16, F16, F32, F64, I32, U32, DType, NDArray, bits_type, short_name
from workbench.plan.fragments import Fragment, accumulator_fragment, lhs_fragment, rhs_fragment
from workbench.plan.targets import PLANE

COLUMNS = 8
_INPUTS = {F16: "f16", BF16: "bf16", F32: "tf32", F64: "f64", np.dtype(np.int8): "s8", np.dtype(np.uint8): "u8"}
_SUMS = {F32: "f32", F64: "f64", I32: "s32", U32: "s32"}


def to_tf32(value: Value) -> Value:
    """An f32, rounded to nearest even at 10 bits of fraction. `mma` by itself would cut the others off."""
    rounded = between_floats(FORMATS["tf32"], FORMATS["f32"], PLAIN).on_arrays(value.astype(F32).data)
    return derived(rounded.view(F32), (value,))


def mma(a: Sequence[Value], b: Sequence[Value], c: Sequence[Value]) -> list[Value]:
    """c + a @ b for 16 x 8 outputs and 32 bytes along k. The values are laid out as in `workbench.plan.fragments`.

    A lane gives 16 bytes of a and 8 of b, in f16, bf16, f32 (read as tf32), f64, i8 or u8; and 4 values of c, which
    are f32, or f64 for f64, or i32 or u32 for integers.
    """
    flow, dtype = current_flow(), _input_type(a, b, c)
    chunk, depth = flow.chunk, 32 // dtype.itemsize
    flow.require_whole_planes("mma")
    flow.count_instruction(ROWS * COLUMNS * depth)
    operands = list(zip((a, b, c), _layouts(depth), strict=True))
    lhs, rhs, sums = (_pooled(chunk, [v.data.view(bits_type(v.dtype)) for v in values], at) for values, at in operands)
    name = _INPUTS[dtype]
    multiply = tensor_core(Step(name, name, _SUMS[c[0].dtype], depth)).from_python
    planes = np.flatnonzero(flow.active[..., 0])
    starts = [(x.ctypes.data + planes * x.strides[0]).tolist() for x in (lhs, rhs, sums)]
    for addresses in zip(*starts, strict=True):
        multiply(*addresses, COLUMNS)

    undefined = None
    if masks := [value.undefined for value in (*a, *b, *c) if value.undefined is not None]:
        # An output needs its own row and column alone.
        rows, columns, own = (
            _pooled(chunk, [0 if v.undefined is None else v.undefined for v in values], at) for values, at in operands
        )
        rows, columns = rows.reshape(len(own), -1, ROWS).max(axis=1), columns.reshape(len(own), COLUMNS, -1).max(axis=2)
        undefined = np.maximum(own, np.maximum(rows[:, None, :], columns[:, :, None]).reshape(own.shape))
        undefined = undefined.astype(masks[0].dtype)
    return [
        derived(
            sums.take(at, axis=1).view(c[0].dtype).reshape(chunk.shape),
            undefined=None if undefined is None else undefined.take(at, axis=1).reshape(chunk.shape),
        )
        for at in operands[2][1].places
    ]


def _input_type(a: Sequence[Value], b: Sequence[Value], c: Sequence[Value]) -> DType:
    dtype = a[0].dtype if a else F16
    sums = (I32, U32) if dtype.itemsize == 1 else (F64 if dtype == F64 else F32,)
    counts = (16 // dtype.itemsize, 8 // dtype.itemsize, 4)
    typed = dtype in _INPUTS and all(v.dtype == dtype for v in (*a, *b)) and all(v.dtype in sums for v in c)
    if not typed or (len(a), len(b), len(c)) != counts:
        given = ", ".join(f"{len(x)} x {'/'.join(sorted({short_name(v.dtype) for v in x}))}" for x in (a, b, c))
        raise TypeError(
            f"mma got {given}. Pass 16 bytes of a and 8 of b, in one of f16, bf16, f32, f64, i8 and u8, "
            "and 4 values of c: f32, or f64 for f64, or i32 for integers."
        )
    return dtype


class _Layout(NamedTuple):
    places: NDArray  # for each value and lane, its offset in the matrix
    holders: NDArray  # the inverse


@functools.cache
def _layouts(depth: int) -> tuple[_Layout, _Layout, _Layout]:
    """Of a, b and c. The tensor core takes each of them column by column."""

    def layout(fragment: Fragment, rows: int, columns: int) -> _Layout:
        value, lane = np.indices((rows * columns // PLANE, PLANE))
        row, column = fragment(lane, value)
        return _Layout(places := column * rows + row, places.argsort(axis=None))

    per_register = max(depth // 8, 1)
    return (
        layout(lhs_fragment(ROWS, per_register), ROWS, depth),
        layout(rhs_fragment(per_register), depth, COLUMNS),
        layout(accumulator_fragment(ROWS), ROWS, COLUMNS),
    )


def _pooled(chunk: Chunk, values: Sequence[NDArray | int], layout: _Layout) -> NDArray:
    """Each plane's matrix, in elements of 32 bits or more."""
    held = np.empty((*chunk.shape[:2], len(values), PLANE), np.result_type(U32, *values))
    for number, value in enumerate(values):
        held[:, :, number] = value
    return held.reshape(-1, layout.holders.size).take(layout.holders, axis=1)
