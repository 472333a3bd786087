"""cuBLAS as programs use it for a reference: handles and GEMM.

cuBLAS does not promise an order of arithmetic. Here a product is computed in float64, and then rounded.
"""

import ctypes
from typing import NamedTuple

import numpy as np

from workbench.core.dtypes import BF16, F16, F32, F64, DType, NDArray
from workbench.core.errors import Unavailable
from workbench.dropin.programs.calls.registry import Int, serves, store
from workbench.dropin.programs.context import BlasHandle, Context
from workbench.dropin.programs.memory import Piece
from workbench.dropin.programs.status import Misuse, require

_NOT_INITIALIZED, _INVALID_VALUE = 1, 7  # of cublasStatus_t
_TYPES = {0: F32, 1: F64, 2: F16, 14: BF16}  # by cudaDataType
# The type of alpha and beta, by cublasComputeType_t.
_SCALARS = {**dict.fromkeys((64, 65), F16), **dict.fromkeys((68, 69, 74, 75, 77), F32), **dict.fromkeys((70, 71), F64)}


def _handle(context: Context, handle: int) -> BlasHandle:
    require(handle in context.blas, _NOT_INITIALIZED)
    return context.blas[handle]


@serves("cublasCreate", "cublasLtCreate")
def create(context: Context, out: int) -> None:
    store(out, "P", handle := next(context.handles))
    context.blas[handle] = BlasHandle()


@serves("cublasDestroy", "cublasLtDestroy", needs_device=False)
def destroy(context: Context, handle: int) -> None:
    _handle(context, handle)
    del context.blas[handle]


@serves("cublasSetStream", "cublasSetWorkspace")
def configure(context: Context, handle: int) -> None:
    """No result here depends on these settings."""
    _handle(context, handle)


class _Operand(NamedTuple):
    """A batch of matrices, each stored by columns."""

    address: int
    dtype: DType
    leading: int
    stride: int = 0  # in elements, from one matrix to the next


class _Matrix:
    def __init__(self, context: Context, of: _Operand, index: int, shape: tuple[int, int], *, write: bool) -> None:
        size = of.dtype.itemsize
        self._shape, self._strides = (*shape, size), (size, of.leading * size, 1)
        start = of.address + index * ctypes.c_int64(of.stride).value * size
        self.piece: Piece = context.memory.piece(start, ((shape[1] - 1) * of.leading + shape[0]) * size, write=write)
        if not self.piece.allocation:
            raise Misuse("out_of_bounds", f"was given {start:#x}, which is on the host. Copy it to the device first.")
        self.values: NDArray = np.ndarray(shape, of.dtype, self.piece.data, 0, self._strides[:2])

    def _own(self, flags: NDArray) -> NDArray:
        """The flags of its elements' bytes, without those between its columns."""
        return np.ndarray(self._shape, bool, flags, 0, self._strides)

    def read(self) -> NDArray:
        if self.piece.allocation and (flags := self.piece.undefined()) is not None and self._own(flags).any():
            name = self.piece.allocation.name
            raise Misuse("uninitialized", f"reads elements of {name} that nothing has written. Write them first.")
        return self.values.astype(F64)

    def write(self, values: NDArray) -> None:
        self.values[...] = values
        self._own(written := np.zeros(len(self.piece.data), bool))[...] = True
        self.piece.note_write(written)


def _gemm(
    context: Context,
    problem: tuple[int, int, int, int, int, int],  # the handle, the two operations, and m, n and k
    scalars: tuple[int, int, DType],  # the addresses of alpha and beta, and their type
    operands: tuple[_Operand, _Operand, _Operand],
    count: int,
) -> None:
    (handle, op_a, op_b, m, n, k), (a, b, c) = problem, operands
    _handle(context, handle)
    shapes = (k, m) if op_a else (m, k), (n, k) if op_b else (k, n), (m, n)
    require(min(m, n, k, count) >= 0 and {op_a, op_b} <= {0, 1, 2} and all(scalars[:2]), _INVALID_VALUE)
    for letter, operand, (rows, _) in zip("abc", operands, shapes, strict=True):
        why = f"a cuBLAS GEMM fails: ld{letter} is {operand.leading:,}, but must be at least {max(rows, 1):,}."
        require(operand.leading >= max(rows, 1), _INVALID_VALUE, why)
    dtype = scalars[2]
    alpha, beta = (float(context.memory.piece(x, dtype.itemsize, write=False).data.view(dtype)[0]) for x in scalars[:2])
    for index in range(count if m and n else 0):
        out, total = _Matrix(context, c, index, shapes[2], write=True), np.zeros((m, n))
        with np.errstate(all="ignore"):
            if alpha and k:
                x = _Matrix(context, a, index, shapes[0], write=False).read()
                y = _Matrix(context, b, index, shapes[1], write=False).read()
                total = alpha * ((x.T if op_a else x) @ (y.T if op_b else y))
            out.write(total + beta * out.read() if beta else total)


def _type(known: dict[int, DType], number: int, enumeration: str) -> DType:
    if number not in known:
        raise Unavailable(f"the emulator does not model a cuBLAS GEMM whose {enumeration} is {number}.")
    return known[number]


# fmt: off
def _serve_typed(letter: str, dtype: DType) -> None:
    @serves(f"cublas{letter}gemmStridedBatched")
    def batched(
        context: Context, handle: int, op_a: Int, op_b: Int, m: Int, n: Int, k: Int,
        alpha: int, a: int, lda: Int, a_stride: int, b: int, ldb: Int, b_stride: int,
        beta: int, c: int, ldc: Int, c_stride: int, count: Int,
    ) -> None:
        lhs, rhs = _Operand(a, dtype, lda, a_stride), _Operand(b, dtype, ldb, b_stride)
        out = _Operand(c, dtype, ldc, c_stride)
        _gemm(context, (handle, op_a, op_b, m, n, k), (alpha, beta, dtype), (lhs, rhs, out), count)

    @serves(f"cublas{letter}gemm")
    def single(
        context: Context, handle: int, op_a: Int, op_b: Int, m: Int, n: Int, k: Int,
        alpha: int, a: int, lda: Int, b: int, ldb: Int, beta: int, c: int, ldc: Int,
    ) -> None:
        batched(context, handle, op_a, op_b, m, n, k, alpha, a, lda, 0, b, ldb, 0, beta, c, ldc, 0, Int(1))


@serves("cublasGemmStridedBatchedEx")
def batched_mixed(
    context: Context, handle: int, op_a: Int, op_b: Int, m: Int, n: Int, k: Int,
    alpha: int, a: int, a_type: Int, lda: Int, a_stride: int, b: int, b_type: Int, ldb: Int, b_stride: int,
    beta: int, c: int, c_type: Int, ldc: Int, c_stride: int, count: Int, compute: Int,
) -> None:
    lhs = _Operand(a, _type(_TYPES, a_type, "cudaDataType"), lda, a_stride)
    rhs = _Operand(b, _type(_TYPES, b_type, "cudaDataType"), ldb, b_stride)
    out = _Operand(c, _type(_TYPES, c_type, "cudaDataType"), ldc, c_stride)
    scalars = alpha, beta, _type(_SCALARS, compute, "cublasComputeType_t")
    _gemm(context, (handle, op_a, op_b, m, n, k), scalars, (lhs, rhs, out), count)


@serves("cublasGemmEx")
def single_mixed(
    context: Context, handle: int, op_a: Int, op_b: Int, m: Int, n: Int, k: Int,
    alpha: int, a: int, a_type: Int, lda: Int, b: int, b_type: Int, ldb: Int,
    beta: int, c: int, c_type: Int, ldc: Int, compute: Int,
) -> None:
    batched_mixed(
        context, handle, op_a, op_b, m, n, k,
        alpha, a, a_type, lda, 0, b, b_type, ldb, 0, beta, c, c_type, ldc, 0, Int(1), compute,
    )
# fmt: on


@serves("cublasGetMathMode")
def math_mode(context: Context, handle: int, out: int) -> None:
    store(out, "i", _handle(context, handle).math_mode)


@serves("cublasSetMathMode")
def set_math_mode(context: Context, handle: int, mode: Int) -> None:
    _handle(context, handle).math_mode = mode


_serve_typed("S", F32)
_serve_typed("D", F64)
_serve_typed("H", F16)
