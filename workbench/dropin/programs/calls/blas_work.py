"""What cuBLAS and cuBLASLt share: the operands of a call, and its turn in a stream."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from workbench.core.dtypes import F64, DType, NDArray
from workbench.dropin.programs.calls.copies import Rows, enqueue
from workbench.dropin.programs.context import Context
from workbench.dropin.programs.status import Misuse, require
from workbench.dropin.timeline import Stream

INVALID_VALUE = 7  # of cublasStatus_t


class Matrix(NamedTuple):
    """It is stored by columns. A vector has one row, and a negative `leading` reverses it."""

    address: int
    dtype: DType
    rows: int
    columns: int
    leading: int
    is_transposed: bool = False  # Its values are those of the transpose of what is stored.

    @property
    def shape(self) -> tuple[int, int]:
        return (self.columns, self.rows) if self.is_transposed else (self.rows, self.columns)


def vector(address: int, dtype: DType, n: int, increment: int) -> Matrix:
    return Matrix(address, dtype, 1, max(n, 0), increment)


def operand(name: str, address: int, dtype: DType, rows: int, columns: int, leading: int, op: int = 0) -> Matrix:
    """The shape is that after `op`, a cublasOperation_t."""
    require(min(rows, columns) >= 0 and op in (0, 1, 2), INVALID_VALUE)
    rows, columns = (columns, rows) if op else (rows, columns)
    why = f"a cuBLAS call fails: ld{name} is {leading:,}, but must be at least {max(rows, 1):,}."
    require(leading >= max(rows, 1), INVALID_VALUE, why)
    return Matrix(address, dtype, rows, columns, leading, bool(op))


class Work:
    """Reads and writes the operands of one call, and keeps the bytes that it has used."""

    def __init__(self, context: Context) -> None:
        self._memory, self.used = context.memory, list[Rows]()

    def _rows(self, of: Matrix, *, write: bool) -> Rows:
        width, pitch = of.rows * of.dtype.itemsize, abs(of.leading) * of.dtype.itemsize
        piece = self._memory.piece(of.address, (of.columns - 1) * pitch + width, write=write, on_device=True)
        self.used.append(Rows(piece, pitch, width, of.columns, write))
        return self.used[-1]

    def read(self, of: Matrix, dtype: DType = F64) -> NDArray:
        values = np.zeros((of.columns, of.rows), dtype)
        if values.size:
            rows = self._rows(of, write=False)
            if rows.piece.allocation and (flags := rows.undefined()) is not None and flags.any():
                name = rows.piece.allocation.name
                raise Misuse("uninitialized", f"reads elements of {name} that nothing has written. Write them first.")
            values[:: -1 if of.leading < 0 else 1] = rows.bytes.view(of.dtype)
        return values if of.is_transposed else values.T

    def scaled(self, factor: float, of: Matrix) -> NDArray | float:
        """What is multiplied by zero is not read, so it may be undefined."""
        return factor * self.read(of) if factor else 0.0

    def product(self, factor: float, a: Matrix, b: Matrix) -> NDArray | float:
        return factor * (self.read(a) @ self.read(b)) if factor else 0.0

    def write(self, to: Matrix, values: NDArray | float) -> None:
        if to.rows and to.columns:
            rows = self._rows(to, write=True)
            stored = rows.bytes.view(to.dtype)[:: -1 if to.leading < 0 else 1]
            (stored if to.is_transposed else stored.T)[...] = values
            rows.note_write()


def issue_in(
    context: Context,
    stream: Stream,
    are_on_device: bool,
    dtype: DType,
    scalars: Sequence[int],
    compute: Callable[..., None],
) -> None:
    """`compute` takes a `Work` and the scalars' values. Those that are on the host are read at once."""
    require(all(scalars), INVALID_VALUE)
    on_device = scalars if are_on_device else ()
    given = [] if on_device else [float(scalar_on_host(context, x, dtype, write=False)[0]) for x in scalars]

    def run(stream: Stream) -> None:
        work = Work(context)
        with np.errstate(all="ignore"):
            compute(work, *given, *(work.read(vector(x, dtype, 1, 1)).item() for x in on_device))
        enqueue(context, stream, "a cuBLAS call", work.used)

    context.issue(stream, run)


def scalar_on_host(context: Context, address: int, dtype: DType, *, write: bool) -> NDArray:
    piece = context.memory.piece(address, dtype.itemsize, write=write)
    if piece.allocation and not piece.allocation.is_on_host:
        what = f"takes a scalar on the host, but was given {piece.allocation.name}. Call cublasSetPointerMode first."
        raise Misuse("out_of_bounds", what)
    return piece.data.view(dtype)
