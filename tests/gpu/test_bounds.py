"""Operands that end where their allocations do, so that a sanitizer sees any access beyond them:

PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --report-api-errors no python -m pytest tests/gpu/test_bounds.py
"""

from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from tests.emulator.kernels.test_scaled_schedules import CORNERS
from tests.tensors import NEEDS_CUDA, assert_holds, shifted, to_device
from workbench.core.precision import Precision
from workbench.testing.cases import GemvCase, PowiCase
from workbench.testing.matmul_case import MatmulCase
from workbench.testing.matmul_strategies import suits

pytestmark = NEEDS_CUDA


def placed(array, start, *, transposed=False):
    return shifted(to_device(array.T).T if transposed else to_device(array), start)


@pytest.mark.parametrize("k_major", [True, False], ids=["NK", "KN"])
@pytest.mark.parametrize(
    ("dtype", "m", "k", "n", "start"),
    [
        ("bfloat16", 1, 1001, 37, 0),
        ("bfloat16", 1, 1001, 37, 3),
        ("bfloat16", 1, 520, 40, 0),
        ("bfloat16", 1, 520, 40, 1),
        ("bfloat16", 17, 259, 33, 7),
        ("float16", 3, 70, 131, 2),
        ("float16", 1, 3, 2, 1),
        ("float32", 1, 333, 65, 0),
        ("float32", 5, 129, 7, 1),
    ],
)
def test_gemv(dtype, m, k, n, start, k_major):
    x, w = GemvCase(dtype, (m, k), (k, n), cancelling=False).arrays()
    expected = wb.gemv_ordered(x, w)
    for algorithm in ("staged", "warp", "naive"):
        out = placed(np.zeros_like(expected), start)
        wb.gemv_ordered(placed(x, start), placed(w, start, transposed=k_major), algorithm=algorithm, out=out)
        assert_holds(out, expected)


@pytest.mark.parametrize("precise", [True, False])
@pytest.mark.parametrize(
    ("dtype", "exponent_type", "shape", "exponent_shape", "start", "transposed"),
    [
        ("bfloat16", "int32", (1027,), (1027,), 0, False),
        ("bfloat16", "int8", (1027,), (1027,), 1, False),
        ("float16", "int64", (7,), None, 0, False),
        ("float16", "int16", (67, 131), (67, 131), 0, True),
        ("float32", "int64", (5, 67), (67,), 0, False),
        ("float32", "int32", (5, 68), (5, 1), 3, False),
        ("float64", "int32", (257,), None, 0, False),
    ],
)
def test_powi(dtype, exponent_type, shape, exponent_shape, start, transposed, precise):
    x, n = PowiCase(dtype, exponent_type, shape, exponent_shape).arrays()
    out = placed(np.zeros(shape, dtype), start)
    exponent = n if exponent_shape is None else placed(n, start)
    wb.powi(placed(x, start, transposed=transposed), exponent, precise=precise, out=out)
    assert_holds(out, wb.powi(x, n, precise=precise))


@pytest.mark.parametrize("algorithm", wb.algorithms())
@pytest.mark.parametrize(
    ("dtype", "m", "n", "k", "start", "transposed"),
    [
        ("bfloat16", 70, 72, 200, 0, False),
        ("bfloat16", 67, 131, 203, 0, True),
        ("float16", 1, 37, 1001, 0, True),
        ("float16", 9, 40, 72, 3, False),
        ("float32", 65, 67, 33, 1, False),
        ("int8", 20, 24, 150, 0, True),
    ],
)
def test_matmul(dtype, m, n, k, start, transposed, algorithm):
    if not suits(algorithm, Precision.of(np.dtype(dtype), np.dtype(dtype)), tf32=True):
        pytest.skip(f"{algorithm} does not take {dtype}")
    a, b, bias = MatmulCase(dtype, dtype, (m, k), (k, n), bias_type=dtype, bias_shape=(n,), cancelling=False).arrays()
    plan = wb.plan_matmul(a, b, bias=bias, algorithm=algorithm, tf32=True)
    out = placed(np.zeros((m, n), dtype), start)
    plan(placed(a, start), placed(b, start, transposed=transposed), out=out, bias=placed(bias, start))
    assert_holds(out, plan(a, b, backend="ptx"))


@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize("name", CORNERS)
def test_scaled_matmul(name, start):
    def on_gpu(operand, *, transposed):
        if not isinstance(operand, wb.Scaled):
            return placed(operand, start, transposed=transposed)
        values, scales = (
            on_gpu(operand.values, transposed=transposed),
            on_gpu(operand.scales, transposed=not transposed),
        )
        return wb.Scaled.of(values, scales, operand.form)

    case = replace(CORNERS[name], bias_type=None)
    plan, (a, b) = case.plan(), case.arrays()
    assert_holds(plan(on_gpu(a, transposed=False), on_gpu(b, transposed=True)), plan(a, b))
