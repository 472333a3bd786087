import numpy as np
import pytest

from workbench import ops
from workbench.plan.dtypes import F32, bits_type
from workbench.testing.assertions import assert_same_bits
from workbench.testing.cases import GemvCase, PowiCase, check_case
from workbench.testing.values import View


@pytest.mark.parametrize(
    ("case", "ulps", "message"),
    [
        (GemvCase("float32", (64,), (64, 4)), 1, "by exact arithmetic"),
        (GemvCase("bfloat16", (64,), (64, 4), cancelling=False), 2, "outside the error bound"),
        (PowiCase("float64", "int32", (8,), (8,)), 2, "ULP from the exact power"),
        (PowiCase("float32", "int32", (8,), (8,), precise=False), 100, "ULP from the exact power"),
    ],
)
def test_a_case_rejects_a_result_that_is_slightly_off(case, ulps, message):
    _, result = next(case.results("spec"))
    case.judge(result)
    with pytest.raises(AssertionError, match=message):
        case.judge((result.view(bits_type(result.dtype)) + ulps).view(result.dtype))


@pytest.mark.parametrize("victim", ["x", "out"])
def test_a_case_notices_a_stray_write(monkeypatch, victim):
    honest = ops.Plan.__call__

    def scribbling(plan, x, exponent, out, **options):
        result = honest(plan, x, exponent, out, **options)
        {"x": x, "out": out}[victim].base[0] ^= 1
        return result

    monkeypatch.setattr(ops.Plan, "__call__", scribbling)
    with pytest.raises(AssertionError, match="memory outside the output"):
        check_case(PowiCase("float32", "int32", (8,), None, out_view=View(offset=1)), ["spec"])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_cancelling_data_shows_the_order(dtype):
    x, w = GemvCase(dtype, (256,), (256, 64)).arrays()
    assert (ops.gemv_ordered(x, w, width=4) != ops.gemv_ordered(x, w, width=8)).mean() > 0.5


def test_a_view_lays_out_the_same_values():
    values = np.arange(6, dtype=F32).reshape(2, 3)
    view = View((1, 0), (-1, 2), padding=1, offset=1).of(values)
    assert (view.strides, view.tolist()) == ((-4, 24), values.tolist())


def test_same_bits_is_stricter_than_equality():
    with pytest.raises(AssertionError, match=r"1 of 2 elements differ. At \[1\], actual has -0.0 \(0x80000000\)"):
        assert_same_bits(np.array([1, -0.0], F32), np.array([1, 0.0], F32))
    with pytest.raises(AssertionError, match="actual is float32"):
        assert_same_bits(np.zeros(1, F32), np.zeros(1, np.int32))
    with pytest.raises(AssertionError, match="differ"):
        assert_same_bits(np.array(np.nan, F32), -np.array(np.nan, F32))
    assert_same_bits(np.array(np.nan), -np.array(np.nan))  # no backend promises an f64 NaN's bits
