"""cuBLASLt's matmul, with a bias and ReLU. Its descriptors are kept as the attributes that have been set in them."""

import ctypes
import enum

import numpy as np

from workbench.core.dtypes import DType
from workbench.core.errors import Unavailable
from workbench.dropin.programs.calls import blas
from workbench.dropin.programs.calls.blas_work import INVALID_VALUE, Matrix, Work, issue_in, operand
from workbench.dropin.programs.calls.registry import Int, serves, store
from workbench.dropin.programs.context import Context
from workbench.dropin.programs.status import require
from workbench.dropin.timeline import Stream

_RELU, _BIAS = 2, 4  # bits of cublasLtEpilogue_t, whose default is 1
_HEURISTIC_BYTES = 96  # of a cublasLtMatmulHeuristicResult_t


class _Layout(enum.IntEnum):
    """The values of cublasLtMatrixLayoutAttribute_t that are modelled."""

    TYPE, ORDER, ROWS, COLUMNS, LEADING, BATCH_COUNT, BATCH_STRIDE = range(7)


class _Matmul(enum.IntEnum):
    """The values of cublasLtMatmulDescAttributes_t that are modelled, or on which no result here depends."""

    COMPUTE_TYPE, SCALE_TYPE, POINTER_MODE, OPERATION_A, OPERATION_B = range(5)
    EPILOGUE, BIAS, SM_COUNT, FAST_ACCUMULATION, BIAS_TYPE = 7, 8, 15, 25, 26


def _descriptor(context: Context, handle: int) -> dict[int, int]:
    require(handle in context.descriptors, INVALID_VALUE)
    return context.descriptors[handle]


def _create(context: Context, out: int, attributes: dict[int, int]) -> None:
    store(out, "P", handle := next(context.handles))
    context.descriptors[handle] = attributes


@serves("cublasLtMatrixLayoutCreate")
def create_layout(context: Context, out: int, dtype: Int, rows: int, columns: int, leading: int) -> None:
    _create(context, out, dict(zip(_Layout, (dtype, 0, rows, columns, leading, 1, 0), strict=True)))


@serves("cublasLtMatmulDescCreate")
def create_matmul(context: Context, out: int, compute_type: Int, scale_type: Int) -> None:
    defaults = dict.fromkeys(map(int, _Matmul), 0) | {_Matmul.EPILOGUE: 1, _Matmul.BIAS_TYPE: -1}
    _create(context, out, defaults | {_Matmul.SCALE_TYPE: scale_type})


@serves("cublasLtMatmulPreferenceCreate")
def create_preference(context: Context, out: int) -> None:
    _create(context, out, {})


@serves("cublasLtMatmulPreferenceSetAttribute")
def set_preference(context: Context, handle: int) -> None:
    _descriptor(context, handle)


@serves("cublasLtMatrixLayoutSetAttribute", "cublasLtMatmulDescSetAttribute")
def set_attribute(context: Context, handle: int, attribute: Int, value: int, size: int) -> None:
    attributes = _descriptor(context, handle)
    require(value and size in (1, 4, 8), INVALID_VALUE)
    if attribute not in attributes:
        raise Unavailable(f"the emulator does not model attribute {attribute} of this cuBLASLt descriptor.")
    attributes[attribute] = int.from_bytes(ctypes.string_at(value, size), "little", signed=True)


@serves(
    "cublasLtMatrixLayoutDestroy", "cublasLtMatmulDescDestroy", "cublasLtMatmulPreferenceDestroy", needs_device=False
)
def destroy(context: Context, handle: int) -> None:
    context.descriptors.pop(handle, None)


# fmt: off
@serves("cublasLtMatmulAlgoGetHeuristic")
def heuristic(
    context: Context, handle: int, matmul: int, a: int, b: int, c: int, d: int,
    preference: int, room: Int, out: int, count_out: int,
) -> None:
    """There is one algorithm, which needs no workspace."""
    require(room > 0, INVALID_VALUE)
    store(out, f"{_HEURISTIC_BYTES}x")
    store(count_out, "i", 1)
# fmt: on


def _matrices(name: str, address: int, layout: dict[int, int], op: int = 0) -> list[Matrix]:
    """A matrix that is stored by rows is the transpose of one that is stored by columns."""
    if (order := layout[_Layout.ORDER]) not in (0, 1):
        raise Unavailable(f"the emulator does not model a matrix whose cublasLtOrder_t is {order}.")
    dtype, shape = blas.data_type(layout[_Layout.TYPE]), (layout[_Layout.ROWS], layout[_Layout.COLUMNS])
    rows, columns = shape[::-1] if op else shape
    first = operand(name, address, dtype, rows, columns, layout[_Layout.LEADING], bool(op) ^ order)
    step = layout[_Layout.BATCH_STRIDE] * dtype.itemsize
    return [first._replace(address=address + x * step) for x in range(layout[_Layout.BATCH_COUNT])]


def _bias(options: dict[int, int], rows: int, dtype: DType) -> Matrix:
    chosen = options[_Matmul.BIAS_TYPE]
    return Matrix(options[_Matmul.BIAS], dtype if chosen < 0 else blas.data_type(chosen), rows, 1, rows)


# fmt: off
@serves("cublasLtMatmul")
def multiply(
    context: Context, handle: int, matmul: int, alpha: int, a: int, a_layout: int, b: int, b_layout: int,
    beta: int, c: int, c_layout: int, d: int, d_layout: int, _algorithm: int, _space: int, _size: int, stream: Stream,
) -> None:
    # fmt: on
    options = dict(_descriptor(context, matmul))
    epilogue, mode = options[_Matmul.EPILOGUE], options[_Matmul.POINTER_MODE]
    if epilogue & ~(1 | _RELU | _BIAS):
        raise Unavailable(f"the emulator does not model a matmul whose cublasLtEpilogue_t is {epilogue}.")
    if mode not in (0, 1):
        raise Unavailable(f"the emulator does not model a matmul whose cublasLtPointerMode_t is {mode}.")
    batches = (
        _matrices("a", a, _descriptor(context, a_layout), options[_Matmul.OPERATION_A]),
        _matrices("b", b, _descriptor(context, b_layout), options[_Matmul.OPERATION_B]),
        _matrices("c", c, _descriptor(context, c_layout or d_layout)),
        _matrices("d", d, _descriptor(context, d_layout)),
    )
    require(batches[0] and len({*map(len, batches)}) == 1, INVALID_VALUE)
    shapes = [batch[0].shape for batch in batches]
    (m, k), (_, n) = shapes[:2]
    why = f"cublasLtMatmul fails: the shapes of A, B, C and D do not agree: {shapes}."
    require(shapes == [(m, k), (k, n), (m, n), (m, n)], INVALID_VALUE, why)

    def compute(work: Work, product_scale: float, addend_scale: float) -> None:
        for lhs, rhs, addend, out in zip(*batches, strict=True):
            total = work.product(product_scale, lhs, rhs) + work.scaled(addend_scale, addend)
            total = total + work.scaled(bool(epilogue & _BIAS), _bias(options, m, out.dtype))
            work.write(out, np.maximum(total, 0) if epilogue & _RELU else total)

    issue_in(context, stream, bool(mode), blas.data_type(options[_Matmul.SCALE_TYPE]), (alpha, beta), compute)
