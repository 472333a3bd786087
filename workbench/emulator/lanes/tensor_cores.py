"""Tensor cores for spec kernels. A warp's fragments are gathered into matrices, multiplied, and dealt out again."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from workbench.core.dtypes import (
    BF16,
    F16,
    F32,
    F64,
    FP8,
    FP8_NAMES,
    I8,
    I32,
    U8,
    U32,
    DType,
    NDArray,
    bits_type,
    short_name,
)
from workbench.core.fragments import Fragment, accumulator_fragment, lhs_fragment, rhs_fragment
from workbench.core.targets import WARP_SIZE
from workbench.emulator.arithmetic.conversions import as_tf32
from workbench.emulator.arithmetic.tensor import ROWS, TensorOp, tensor_core
from workbench.emulator.lanes.pointers import Pointer
from workbench.emulator.lanes.state import Chunk, Flow, current_flow
from workbench.emulator.lanes.value import Value, derived
from workbench.emulator.sanitizer.events.batches import mark_products

COLUMNS, DEPTH_BYTES = 8, 32
_MARK = np.dtype(np.uint8)
_INPUTS = {F16: "f16", BF16: "bf16", F32: "tf32", F64: "f64", I8: "s8", U8: "u8"}
_SUMS = {F32: "f32", F64: "f64", I32: "s32", U32: "s32"}


def to_tf32(value: Value) -> Value:
    """Rounds an f32 to nearest even at 10 bits of fraction. Without this, `mma` would truncate it."""
    return derived(as_tf32(np.asarray(value.astype(F32).data)).view(F32), (value,))


def mma(a: Sequence[Value], b: Sequence[Value], c: Sequence[Value]) -> list[Value]:
    """c + a @ b for 16 x 8 outputs and 32 bytes along k. The values are laid out as in `workbench.core.fragments`.

    A lane gives 16 bytes of a and 8 of b, in f16, bf16, f32 (read as tf32), f64, i8 or u8; and 4 values of c, which
    are f32, or f64 for f64, or i32 or u32 for integers.
    """
    flow, dtype = current_flow(), _input_type(a, b, c)
    flow.require_whole_warps("mma")
    depth = DEPTH_BYTES // dtype.itemsize
    columns = _pooled(flow.chunk, b, _layout(rhs_fragment(max(depth // 8, 1)), depth, COLUMNS))
    return _multiplied(flow, "mma", (dtype, dtype), _pooled_rows(flow.chunk, a), columns, c)


class SharedTile(Protocol):
    """An operand of `wgmma` in shared memory. A line is a row of a, or a column of b."""

    @property
    def shared(self) -> Pointer: ...

    @property
    def K_MAJOR(self) -> bool: ...

    def address(self, line: Value, k: Value) -> Value: ...


def wgmma(a: SharedTile | list[Value], b: SharedTile, c: Sequence[Value]) -> list[Value]:
    """c + a @ b for one warp's 16 of a warpgroup's 64 rows, with 2 * len(c) columns and 32 bytes along k.

    `a` is a tile, or a list of a lane's values as `mma` takes them. Unlike the instruction, it completes at once.
    """
    flow, other = current_flow(), b.shared.dtype
    if isinstance(a, list):
        dtype = a[0].dtype if a else F64
        readable = len(a) * dtype.itemsize == 16 and all(value.dtype == dtype for value in a)
    else:
        dtype = a.shared.dtype
        readable = dtype.itemsize == 2 or a.K_MAJOR
    paired = other in FP8 if dtype in FP8 else other == dtype != F64 and dtype in _INPUTS
    readable &= dtype.itemsize == 2 or b.K_MAJOR
    if not (paired and readable and _are_sums(c, dtype)) or len(c) not in range(8, 129, 8):
        raise TypeError(
            f"wgmma got tiles of {short_name(dtype)} and {short_name(other)}, and {_described(c)}. Pass two of f16 or "
            "bf16, or if both are K_MAJOR of f32, i8, u8 or fp8; and 8, 16, ... or 128 values of c: f32, or i32 for "
            "integers. In place of the first tile, a lane may give 16 bytes."
        )
    flow.require_whole_warps("wgmma")
    flow.sync_lanes()
    rows = _pooled_rows(flow.chunk, a) if isinstance(a, list) else _read(flow.chunk, a, ROWS, transposed=True)
    return _multiplied(flow, "wgmma", (dtype, other), rows, _read(flow.chunk, b, 2 * len(c)), c)


class _Pooled(NamedTuple):
    """Each warp's matrix, column by column as `tensor_core` takes it, in elements of 32 bits or more."""

    bits: NDArray
    marks: NDArray | None


def _multiplied(
    flow: Flow, instruction: str, types: tuple[DType, DType], a: _Pooled, b: _Pooled, c: Sequence[Value]
) -> list[Value]:
    chunk, depth, columns = flow.chunk, DEPTH_BYTES // types[0].itemsize, len(c) * WARP_SIZE // ROWS
    flow.count_instruction(ROWS * columns * depth)
    layout = _layout(accumulator_fragment(ROWS), ROWS, columns)
    sums, marks = _pooled(chunk, c, layout)
    lhs_type, rhs_type = ((_INPUTS | FP8_NAMES)[dtype] for dtype in types)
    rule = chunk.target.architecture.sum_rule(instruction, lhs_type)
    multiply = tensor_core(TensorOp(lhs_type, rhs_type, _SUMS[c[0].dtype], depth, rule))
    warps = np.flatnonzero(flow.active[..., 0])
    starts = [(x.ctypes.data + warps * x.strides[0]).tolist() for x in (a.bits, b.bits, sums)]
    for addresses in zip(*starts, strict=True):
        multiply(*addresses, columns)

    if any(x is not None for x in (a.marks, b.marks, marks)):
        each = ((a.bits, a.marks), (b.bits, b.marks), (sums, marks))
        lhs, rhs, marks = (np.zeros(bits.shape, _MARK) if x is None else np.array(x, order="C") for bits, x in each)
        mark_products(lhs, rhs, marks, depth, columns)
    return [
        derived(
            sums.take(at, axis=1).view(c[0].dtype).reshape(chunk.shape),
            undefined=None if marks is None else marks.take(at, axis=1).reshape(chunk.shape),
        )
        for at in layout.places
    ]


def _read(chunk: Chunk, tile: SharedTile, lines: int, *, transposed: bool = False) -> _Pooled:
    """Reads a tile from shared memory in 16-byte pieces, 16 lines at a time.

    Unless `transposed`, it is stored line by line.
    """
    dtype, lane = tile.shared.dtype, np.arange(WARP_SIZE, dtype=I32)
    depth, warps = DEPTH_BYTES // dtype.itemsize, math.prod(chunk.shape[:2])
    line, k = (lane // 2, lane % 2 * (depth // 2)) if tile.K_MAJOR else (lane % 2 * 8, lane // 2)

    def gathered(pieces: Iterable[NDArray], held_as: DType) -> NDArray:
        elements = np.moveaxis(np.stack([*pieces], axis=-2), 0, -1)
        tiles = elements.reshape(warps, -1, 16, depth)
        return np.ascontiguousarray(tiles.mT if transposed == tile.K_MAJOR else tiles, held_as).reshape(warps, -1)

    places = ((Value(chunk.spread(first + line)), Value(chunk.spread(k))) for first in range(0, lines, 16))
    data, marks = zip(*(tile.shared.load_for_tensor_cores(tile.address(*place)) for place in places), strict=True)
    bits = gathered((piece.view(bits_type(dtype)) for piece in data), U32)
    if all(mark is None for mark in marks):
        return _Pooled(bits, None)
    return _Pooled(bits, gathered((np.zeros(data[0].shape, _MARK) if x is None else x for x in marks), _MARK))


def _input_type(a: Sequence[Value], b: Sequence[Value], c: Sequence[Value]) -> DType:
    dtype = a[0].dtype if a else F16
    counts = (16 // dtype.itemsize, 8 // dtype.itemsize, 4)
    typed = dtype in _INPUTS and all(v.dtype == dtype for v in (*a, *b)) and _are_sums(c, dtype)
    if not typed or (len(a), len(b), len(c)) != counts:
        given = ", ".join(map(_described, (a, b, c)))
        raise TypeError(
            f"mma got {given}. Pass 16 bytes of a and 8 of b, in one of f16, bf16, f32, f64, i8 and u8, "
            "and 4 values of c: f32, or f64 for f64, or i32 for integers."
        )
    return dtype


def _are_sums(c: Sequence[Value], inputs: DType) -> bool:
    sums = (I32, U32) if inputs in (I8, U8) else (F64 if inputs == F64 else F32,)
    return all(value.dtype in sums for value in c)


def _described(values: Sequence[Value]) -> str:
    return f"{len(values)} x {'/'.join(sorted({short_name(value.dtype) for value in values}))}"


class _FragmentIndex(NamedTuple):
    places: NDArray  # for each value and lane, its offset in the matrix
    holders: NDArray  # the inverse


@functools.cache
def _layout(fragment: Fragment, rows: int, columns: int) -> _FragmentIndex:
    value, lane = np.indices((rows * columns // WARP_SIZE, WARP_SIZE))
    row, column = fragment(lane, value)
    return _FragmentIndex(places := column * rows + row, places.argsort(axis=None))


def _pooled_rows(chunk: Chunk, a: Sequence[Value]) -> _Pooled:
    depth = DEPTH_BYTES // a[0].dtype.itemsize
    return _pooled(chunk, a, _layout(lhs_fragment(ROWS, max(depth // 8, 1)), ROWS, depth))


def _pooled(chunk: Chunk, values: Sequence[Value], layout: _FragmentIndex) -> _Pooled:
    def pooled(arrays: Sequence[NDArray | int], dtype: DType) -> NDArray:
        held = np.empty((*chunk.shape[:2], len(values), WARP_SIZE), dtype)
        for number, array in enumerate(arrays):
            held[:, :, number] = array
        return held.reshape(-1, layout.holders.size).take(layout.holders, axis=1)

    bits = bits_type(values[0].dtype)
    marked = any(value.undefined is not None for value in values)
    return _Pooled(
        pooled([value.data.view(bits) for value in values], np.result_type(U32, bits)),
        pooled([0 if value.undefined is None else value.undefined for value in values], _MARK) if marked else None,
    )
