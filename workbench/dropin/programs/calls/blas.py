"""cuBLAS as programs use it for a reference: handles, copies, and the common operations on real vectors and matrices.

cuBLAS does not promise an order of arithmetic. Here a result is computed in float64, and then rounded.
"""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from workbench.core.dtypes import BF16, F16, F32, F64, I8, I32, U64, DType, NDArray
from workbench.core.errors import Unavailable
from workbench.dropin.programs.calls import copies
from workbench.dropin.programs.calls.blas_work import (
    INVALID_VALUE,
    Matrix,
    Work,
    issue_in,
    operand,
    scalar_on_host,
    vector,
)
from workbench.dropin.programs.calls.registry import Int, lasting_text, serves, store
from workbench.dropin.programs.context import BlasHandle, Context
from workbench.dropin.programs.status import require
from workbench.dropin.timeline import Stream

_NOT_INITIALIZED, _EXECUTION_FAILED = 1, 13  # of cublasStatus_t
_STATUSES = {0: "SUCCESS", 1: "NOT_INITIALIZED", 7: "INVALID_VALUE", 13: "EXECUTION_FAILED"}
_TYPES = {0: F32, 1: F64, 2: F16, 3: I8, 10: I32, 14: BF16}  # by cudaDataType
# The type of alpha and beta, by cublasComputeType_t.
_SCALARS = {
    number: dtype
    for dtype, numbers in {F16: (64, 65), F32: (68, 69, 74, 75, 77), F64: (70, 71), I32: (72, 73)}.items()
    for number in numbers
}


def _handle(context: Context, handle: int) -> BlasHandle:
    require(handle in context.blas, _NOT_INITIALIZED)
    return context.blas[handle]


@serves("cublasCreate", "cublasLtCreate")
def create(context: Context, out: int) -> None:
    store(out, "P", handle := next(context.handles))
    context.blas[handle] = BlasHandle()


@serves("cublasDestroy", "cublasLtDestroy", needs_device=False)
def destroy(context: Context, handle: int) -> None:
    require(context.blas.pop(handle, None), _NOT_INITIALIZED)


@serves("cublasSetWorkspace", "cublasSetAtomicsMode")
def configure(context: Context, handle: int) -> None:
    """No result here depends on these settings."""
    _handle(context, handle)


@serves("cublasSetStream")
def set_stream(context: Context, handle: int, stream: int) -> None:
    _handle(context, handle).stream = stream


@serves("cublasGetStream")
def get_stream(context: Context, handle: int, out: int) -> None:
    store(out, "P", _handle(context, handle).stream)


@serves("cublasSetMathMode")
def set_math_mode(context: Context, handle: int, mode: Int) -> None:
    _handle(context, handle).math_mode = mode


@serves("cublasGetMathMode")
def math_mode(context: Context, handle: int, out: int) -> None:
    store(out, "i", _handle(context, handle).math_mode)


@serves("cublasSetPointerMode")
def set_pointer_mode(context: Context, handle: int, mode: Int) -> None:
    require(mode in (0, 1), INVALID_VALUE)
    _handle(context, handle).has_scalars_on_device = bool(mode)


@serves("cublasGetPointerMode")
def pointer_mode(context: Context, handle: int, out: int) -> None:
    store(out, "i", _handle(context, handle).has_scalars_on_device)


@serves("cublasGetStatusName", "cublasGetStatusString", needs_device=False)
def status_name(context: Context, status: Int) -> int:
    return lasting_text(f"CUBLAS_STATUS_{_STATUSES.get(status, status)}")


def _copy(
    context: Context,
    shape: Sequence[int],
    size: int,
    source: tuple[int, int],
    to: tuple[int, int],
    stream: Stream | None,
) -> None:
    """`source` and `to` are each an address and a leading dimension."""
    rows, columns = shape
    require(min(shape) >= 0 and min(size, source[1], to[1]) > 0, INVALID_VALUE)
    pitches = [max(x, rows * (columns == 1)) * size for _, x in (to, source)]
    copies.copy_rows(context, to[0], pitches[0], source[0], pitches[1], rows * size, columns, copies.DEFAULT, stream)


# fmt: off
@serves("cublasSetMatrix", "cublasGetMatrix")
def copy_matrix(context: Context, rows: Int, columns: Int, size: Int, a: int, lda: Int, b: int, ldb: Int) -> None:
    _copy(context, (rows, columns), size, (a, lda), (b, ldb), None)


@serves("cublasSetMatrixAsync", "cublasGetMatrixAsync")
def copy_matrix_in_stream(
    context: Context, rows: Int, columns: Int, size: Int, a: int, lda: Int, b: int, ldb: Int, stream: Stream,
) -> None:
    _copy(context, (rows, columns), size, (a, lda), (b, ldb), stream)


@serves("cublasSetVector", "cublasGetVector")
def copy_vector(context: Context, n: Int, size: Int, x: int, incx: Int, y: int, incy: Int) -> None:
    _copy(context, (1, n), size, (x, incx), (y, incy), None)


@serves("cublasSetVectorAsync", "cublasGetVectorAsync")
def copy_vector_in_stream(
    context: Context, n: Int, size: Int, x: int, incx: Int, y: int, incy: Int, stream: Stream,
) -> None:
    _copy(context, (1, n), size, (x, incx), (y, incy), stream)
# fmt: on


def _issue(context: Context, handle: int, dtype: DType, scalars: Sequence[int], compute: Callable[..., None]) -> None:
    blas = _handle(context, handle)
    issue_in(context, _stream(context, blas), blas.has_scalars_on_device, dtype, scalars, compute)


def _stream(context: Context, blas: BlasHandle) -> Stream:
    require(blas.stream in context.streams, _EXECUTION_FAILED, "a cuBLAS call fails: its stream has been destroyed.")
    return context.stream(blas.stream)


def _reduce(context: Context, handle: int, out: int, dtype: DType, compute: Callable[[Work], float]) -> None:
    """The host waits for a result that goes to the host."""
    blas = _handle(context, handle)
    require(out, INVALID_VALUE)
    if blas.has_scalars_on_device:
        _issue(context, handle, dtype, (), lambda work: work.write(vector(out, dtype, 1, 1), compute(work)))
    else:
        context.captures.forbid_waiting([stream := _stream(context, blas)])
        _issue(
            context, handle, dtype, (), lambda work: scalar_on_host(context, out, dtype, write=True).fill(compute(work))
        )
        context.timeline.wait_for(stream)


def _multiply(work: Work, alpha: float, beta: float, a: Matrix, b: Matrix, c: Matrix) -> None:
    if c.rows and c.columns:
        work.write(c, work.product(alpha, a, b) + work.scaled(beta, c))


class _Batch(NamedTuple):
    address: int
    dtype: DType
    leading: int
    stride: int | None = 0  # in elements, from one matrix to the next; None if `address` is that of a table of pointers

    def addresses(self, work: Work, count: int) -> list[int]:
        if self.stride is None:
            return [*map(int, work.read(vector(self.address, U64, count, 1), U64).flat)]
        return [self.address + x * ctypes.c_int64(self.stride).value * self.dtype.itemsize for x in range(count)]


def _gemm(
    context: Context,
    problem: tuple[int, int, int, int, int, int],  # the handle, the two operations, and m, n and k
    scalars: tuple[int, int, DType],  # the addresses of alpha and beta, and their type
    batches: tuple[_Batch, _Batch, _Batch],
    count: int,
) -> None:
    handle, op_a, op_b, m, n, k = problem
    require(count >= 0, INVALID_VALUE)
    forms = zip("abc", batches, ((m, k), (k, n), (m, n)), (op_a, op_b, 0), strict=True)
    operands = [operand(name, 0, x.dtype, *shape, x.leading, op) for name, x, shape, op in forms]

    def compute(work: Work, alpha: float, beta: float) -> None:
        for addresses in zip(*(x.addresses(work, count) for x in batches), strict=True):
            _multiply(work, alpha, beta, *(x._replace(address=at) for x, at in zip(operands, addresses, strict=True)))

    _issue(context, handle, scalars[2], scalars[:2], compute)


def _type(known: dict[int, DType], number: int, enumeration: str) -> DType:
    if number not in known:
        raise Unavailable(f"the emulator does not model a cuBLAS GEMM whose {enumeration} is {number}.")
    return known[number]


def data_type(number: int) -> DType:
    return _type(_TYPES, number, "cudaDataType")


def _serve_vectors(letter: str, dtype: DType) -> None:
    """As in BLAS, a function of one vector takes it as empty unless its increment is positive."""

    @serves(f"cublas{letter}axpy")
    def axpy(context: Context, handle: int, n: Int, alpha: int, x: int, incx: Int, y: int, incy: Int) -> None:
        xs, ys = vector(x, dtype, n, incx), vector(y, dtype, n, incy)
        _issue(context, handle, dtype, [alpha], lambda work, by: work.write(ys, work.scaled(by, xs) + work.read(ys)))

    @serves(f"cublas{letter}scal")
    def scale(context: Context, handle: int, n: Int, alpha: int, x: int, incx: Int) -> None:
        xs = vector(x, dtype, n * (incx > 0), incx)
        _issue(context, handle, dtype, [alpha], lambda work, by: work.write(xs, by * work.read(xs)))

    @serves(f"cublas{letter}copy")
    def copy(context: Context, handle: int, n: Int, x: int, incx: Int, y: int, incy: Int) -> None:
        xs, ys = vector(x, dtype, n, incx), vector(y, dtype, n, incy)
        _issue(context, handle, dtype, [], lambda work: work.write(ys, work.read(xs, dtype)))

    @serves(f"cublas{letter}dot")
    def dot(context: Context, handle: int, n: Int, x: int, incx: Int, y: int, incy: Int, out: int) -> None:
        xs, ys = vector(x, dtype, n, incx), vector(y, dtype, n, incy)
        _reduce(context, handle, out, dtype, lambda work: (work.read(xs) * work.read(ys)).sum())

    def serve_reduction(name: str, result: DType, function: Callable[[NDArray], float]) -> None:
        @serves(name)
        def reduce(context: Context, handle: int, n: Int, x: int, incx: Int, out: int) -> None:
            xs = vector(x, dtype, n * (incx > 0), incx)
            _reduce(context, handle, out, result, lambda work: function(abs(work.read(xs)[0])) if xs.columns else 0)

    serve_reduction(f"cublas{letter}asum", dtype, np.sum)
    serve_reduction(f"cublas{letter}nrm2", dtype, np.hypot.reduce)
    serve_reduction(f"cublasI{letter.lower()}amax", I32, lambda x: int(x.argmax()) + 1)
    serve_reduction(f"cublasI{letter.lower()}amin", I32, lambda x: int(x.argmin()) + 1)


# fmt: off
def _serve_matrices(letter: str, dtype: DType) -> None:
    @serves(f"cublas{letter}gemv")
    def gemv(
        context: Context, handle: int, op: Int, m: Int, n: Int,
        alpha: int, a: int, lda: Int, x: int, incx: Int, beta: int, y: int, incy: Int,
    ) -> None:
        require(incx and incy, INVALID_VALUE)
        outer, inner = (n, m) if op else (m, n)
        matrix = operand("a", a, dtype, inner, outer, lda, not op)  # The product is taken of rows: y = x @ matrix.
        xs, ys = vector(x, dtype, inner, incx), vector(y, dtype, outer * bool(inner), incy)
        _issue(context, handle, dtype, [alpha, beta], functools.partial(_multiply, a=xs, b=matrix, c=ys))

    @serves(f"cublas{letter}geam")
    def geam(
        context: Context, handle: int, op_a: Int, op_b: Int, m: Int, n: Int,
        alpha: int, a: int, lda: Int, beta: int, b: int, ldb: Int, c: int, ldc: Int,
    ) -> None:
        lhs, rhs = operand("a", a, dtype, m, n, lda, op_a), operand("b", b, dtype, m, n, ldb, op_b)
        out = operand("c", c, dtype, m, n, ldc)
        _issue(
            context, handle, dtype, [alpha, beta],
            lambda work, first, second: work.write(out, work.scaled(first, lhs) + work.scaled(second, rhs)),
        )


def _serve_gemm(letter: str, dtype: DType) -> None:
    @serves(f"cublas{letter}gemmStridedBatched")
    def strided(
        context: Context, handle: int, op_a: Int, op_b: Int, m: Int, n: Int, k: Int,
        alpha: int, a: int, lda: Int, a_stride: int, b: int, ldb: Int, b_stride: int,
        beta: int, c: int, ldc: Int, c_stride: int, count: Int,
    ) -> None:
        batches = _Batch(a, dtype, lda, a_stride), _Batch(b, dtype, ldb, b_stride), _Batch(c, dtype, ldc, c_stride)
        _gemm(context, (handle, op_a, op_b, m, n, k), (alpha, beta, dtype), batches, count)

    @serves(f"cublas{letter}gemmBatched")
    def from_tables(
        context: Context, handle: int, op_a: Int, op_b: Int, m: Int, n: Int, k: Int,
        alpha: int, a: int, lda: Int, b: int, ldb: Int, beta: int, c: int, ldc: Int, count: Int,
    ) -> None:
        batches = _Batch(a, dtype, lda, None), _Batch(b, dtype, ldb, None), _Batch(c, dtype, ldc, None)
        _gemm(context, (handle, op_a, op_b, m, n, k), (alpha, beta, dtype), batches, count)

    @serves(f"cublas{letter}gemm")
    def single(
        context: Context, handle: int, op_a: Int, op_b: Int, m: Int, n: Int, k: Int,
        alpha: int, a: int, lda: Int, b: int, ldb: Int, beta: int, c: int, ldc: Int,
    ) -> None:
        strided(context, handle, op_a, op_b, m, n, k, alpha, a, lda, 0, b, ldb, 0, beta, c, ldc, 0, Int(1))


@serves("cublasGemmStridedBatchedEx")
def strided_mixed(
    context: Context, handle: int, op_a: Int, op_b: Int, m: Int, n: Int, k: Int,
    alpha: int, a: int, a_type: Int, lda: Int, a_stride: int, b: int, b_type: Int, ldb: Int, b_stride: int,
    beta: int, c: int, c_type: Int, ldc: Int, c_stride: int, count: Int, compute: Int,
) -> None:
    lhs = _Batch(a, data_type(a_type), lda, a_stride)
    rhs = _Batch(b, data_type(b_type), ldb, b_stride)
    out = _Batch(c, data_type(c_type), ldc, c_stride)
    scalars = alpha, beta, _type(_SCALARS, compute, "cublasComputeType_t")
    _gemm(context, (handle, op_a, op_b, m, n, k), scalars, (lhs, rhs, out), count)


@serves("cublasGemmEx")
def single_mixed(
    context: Context, handle: int, op_a: Int, op_b: Int, m: Int, n: Int, k: Int,
    alpha: int, a: int, a_type: Int, lda: Int, b: int, b_type: Int, ldb: Int,
    beta: int, c: int, c_type: Int, ldc: Int, compute: Int,
) -> None:
    strided_mixed(
        context, handle, op_a, op_b, m, n, k,
        alpha, a, a_type, lda, 0, b, b_type, ldb, 0, beta, c, c_type, ldc, 0, Int(1), compute,
    )
# fmt: on


for _letter, _dtype in (("S", F32), ("D", F64)):
    _serve_vectors(_letter, _dtype)
    _serve_matrices(_letter, _dtype)
    _serve_gemm(_letter, _dtype)
_serve_gemm("H", F16)
