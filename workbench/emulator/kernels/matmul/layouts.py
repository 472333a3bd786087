"""Matrices in global memory and stages in shared memory; the twin of gpu/kernels/matmul/layouts.cuh."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from workbench.core.configs.layered import InputConfig
from workbench.core.configs.persistent import Boxes
from workbench.core.dtypes import I32, DType
from workbench.core.layouts import VECTOR_BYTES
from workbench.emulator.lanes import Pointer, Value
from workbench.emulator.lanes.value import Operand, derived


def per_lane(function: Callable[..., Any], *indices: Operand) -> Any:
    """Applies a NumPy function of indices, such as a layout, in every lane. Returns a value, or a tuple of values."""
    arrays = [index.data if isinstance(index, Value) else index for index in indices]
    shape = max(map(np.shape, arrays))

    def held(result: Any) -> Value:
        result = np.asarray(result if np.shape(result) == shape else np.full(shape, result))
        return derived(result.astype(I32, casting="same_kind", copy=False), indices)

    results = function(*arrays)
    return tuple(map(held, results)) if isinstance(results, tuple) else held(results)


def widest(dtype: DType, *runs: int) -> int:
    """The most elements, up to 16 bytes, that divide the runs."""
    return math.gcd(VECTOR_BYTES // dtype.itemsize, *runs)


class Matrix(NamedTuple):
    """The part of a matrix in global memory from some corner to its far edges."""

    data: Pointer
    corner: Value
    row_stride: Value
    column_stride: Value
    rows: Value
    columns: Value

    def from_(self, row: Operand, column: Operand) -> "Matrix":
        return self._replace(corner=self.at(row, column), rows=self.rows - row, columns=self.columns - column)

    def at(self, row: Operand, column: Operand) -> Value:
        return self.corner + row * self.row_stride + column * self.column_stride

    def holds(self, row: Operand, column: Operand, CHECK_ROWS: bool, CHECK_COLUMNS: bool) -> Value | bool:
        return (self.rows > row if CHECK_ROWS else True) & (self.columns > column if CHECK_COLUMNS else True)


def buffer_of(INPUT: InputConfig | Boxes, step: int) -> int:
    """The offset in shared memory of the buffer that holds a step along k."""
    stage = INPUT.stage
    return (INPUT.start + step % stage.buffers * stage.bytes) // stage.itemsize


class Window(NamedTuple):
    """A view of one tile in a stage. A line is a row of lhs or a column of rhs, so both operands are read alike."""

    shared: Pointer
    INPUT: InputConfig | Boxes
    buffer: int
    line: Value
    k: Value | int = 0

    @property
    def K_MAJOR(self) -> bool:
        return self.INPUT.k_major

    @property
    def IS_LHS(self) -> bool:
        return self.INPUT.stage.ident == "lhs"

    def moved(self, line: Value | int, k: Value | int) -> "Window":
        return self._replace(line=self.line + line, k=self.k + k)

    def address(self, line: Value | int, k: Value | int) -> Value:
        place = (self.line + line, self.k + k)[:: 1 if self.IS_LHS else -1]
        offset: Value = per_lane(self.INPUT.stage.offset, *place)
        return self.buffer + offset

    def load(self, line: Value | int, k: Value | int, count: int = 1) -> list[Value]:
        """Loads `count` adjacent elements: along k if K_MAJOR, and otherwise across the lines."""
        return self.shared.load(self.address(line, k), count)
