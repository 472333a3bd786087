import collections

import numpy as np
import pytest

import workbench as wb
from workbench.core.dtypes import F16, F32
from workbench.runtime.backends import why_unavailable

X, W = np.ones(4, F32), np.ones((4, 4), F32)
OPERATIONS = pytest.mark.parametrize(
    ("operation", "second"), [(wb.gemv_ordered, W), (wb.powi, 2)], ids=["gemv", "powi"]
)


@pytest.mark.parametrize(
    ("operation", "a", "b", "options", "error", "message"),
    [
        (wb.gemv_ordered, X, np.ones((5, 4), F32), {}, ValueError, "K is 4 in one and 5 in the other. Transpose w"),
        (wb.gemv_ordered, np.ones((2, 1, 4), F32), np.ones((3, 4, 4), F32), {}, ValueError, "batch axis"),
        (wb.gemv_ordered, np.float32(1), W, {}, ValueError, "x is a scalar"),
        (wb.gemv_ordered, X, W.astype(F16), {}, TypeError, "x is f32 and w is f16"),
        (wb.gemv_ordered, X.astype(float), W.astype(float), {}, TypeError, "f16, bf16 or f32"),
        (wb.gemv_ordered, X.astype(np.int32), W.astype(np.int32), {}, TypeError, "x is i32"),
        (wb.gemv_ordered, [1j] * 4, W, {}, TypeError, "x is complex128"),
        (wb.gemv_ordered, X, None, {}, TypeError, "w is None"),
        (wb.gemv_ordered, [[1, 2], [3]], W, {}, ValueError, "x is not an array"),
        (wb.gemv_ordered, X, W, {"width": 3}, wb.InvalidConfig, "width=3"),
        (wb.gemv_ordered, X, W, {"width": "8"}, wb.InvalidConfig, "width='8'"),
        (wb.gemv_ordered, X, W, {"width": [8]}, wb.InvalidConfig, "Use one of"),
        (wb.gemv_ordered, X, W, {"warps": 0}, wb.InvalidConfig, "warps=0"),
        (wb.gemv_ordered, X, W, {"algorithm": ""}, wb.InvalidConfig, "unknown algorithm"),
        (wb.gemv_ordered, X, W, {"algorithm": "naive", "warps": 4}, wb.InvalidConfig, "warps belongs to"),
        (wb.powi, X.astype(np.int64), 2, {}, TypeError, "x is i64"),
        (wb.powi, [1, 2, 3, 4], 2, {}, TypeError, "x is i"),
        (wb.powi, X, 2.0, {}, TypeError, "integer exponents"),
        (wb.powi, X, X, {}, TypeError, "exponent is f32"),
        (wb.powi, X, True, {}, TypeError, "exponent is bool"),
        (wb.powi, X, 2**64, {}, OverflowError, "does not fit in 64"),
        (wb.powi, X, [1, 1, 1, 2**64], {}, OverflowError, "no 64-bit type"),
        (wb.powi, X, [1, 1, -1, 2**63], {}, OverflowError, "no 64-bit type"),
        (wb.powi, X, [1, 2, 3], {}, ValueError, r"\(4,\) and exponent of shape \(3,\) do not broadcast"),
        (wb.powi, np.ma.array(X), 2, {}, TypeError, "mask would be lost"),
    ],
)
def test_bad_input_leaves_out_untouched(backend, operation, a, b, options, error, message):
    out = np.full(4, 7, F32)
    with pytest.raises(error, match=message):
        operation(a, b, out=out, backend=backend, **options)
    assert out.tolist() == [7] * 4


@OPERATIONS
@pytest.mark.parametrize(
    ("make_out", "error", "message"),
    [
        (lambda: np.zeros(4, F16), TypeError, "out is f16, but the result is f32"),
        (lambda: np.zeros((1, 4), F32), ValueError, r"shape \(1, 4\), but the result has shape \(4,\)"),
        (lambda: np.frombuffer(bytes(16), F32), ValueError, "read-only"),
        (lambda: np.ndarray(4, F32, bytearray(4), strides=0), ValueError, "overlap itself"),
        (lambda: np.ndarray(4, ">f4", bytearray(4), strides=0), ValueError, "overlap itself"),
        (lambda: np.ndarray(4, F32, bytearray(16), strides=2), ValueError, "overlap itself"),
        (lambda: [0.0] * 4, TypeError, "out is a list"),
        (lambda: collections.deque(np.zeros(4, F32)), TypeError, "out is a deque"),
    ],
)
def test_a_wrong_out_is_untouched(backend, operation, second, make_out, error, message):
    out = make_out()
    with pytest.raises(error, match=message):
        operation(X, second, out=out, backend=backend)
    assert not np.any(out)


@OPERATIONS
def test_an_unknown_backend(operation, second):
    with pytest.raises(ValueError, match="unknown backend 'cuda'"):
        operation(X, second, backend="cuda")


@OPERATIONS
def test_the_gpu_backend_without_a_gpu(operation, second):
    if not why_unavailable("gpu"):
        pytest.skip("this machine has a GPU")
    out = np.zeros(4, F32)
    with pytest.raises(wb.Unavailable, match="backend 'gpu' is unavailable"):
        operation(X, second, out=out, backend="gpu")
    assert not out.any()


def test_a_plan_refuses_other_problems():
    plan = wb.plan_gemv(X, W)
    with pytest.raises(ValueError, match=r"w is f32\[4, 2\].*made for f32\[4, 4\]"):
        plan(X, W[:, :2])
    with pytest.raises(TypeError, match="x is f16"):
        plan(X.astype(F16), W.astype(F16))
    with pytest.raises(TypeError, match="one or the other"):
        wb.plan_gemv(X, W, width=2, blueprint=plan.blueprint)
    with pytest.raises(TypeError, match="blueprint is a Plan"):
        wb.plan_gemv(X, W, blueprint=plan)
