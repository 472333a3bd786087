import numpy as np
import pytest

from workbench.core.dtypes import BF16, F32, FP8
from workbench.testing import assert_close, assert_same_bits, assert_within_bound

NAN, INF = np.nan, np.inf


def test_same_bits_is_stricter_than_equality():
    with pytest.raises(AssertionError, match=r"1 of 2 elements differ. At \[1\], actual has -0.0 \(0x80000000\)"):
        assert_same_bits(np.array([1, -0.0], F32), np.array([1, 0.0], F32))
    with pytest.raises(AssertionError, match="actual is float32"):
        assert_same_bits(np.zeros(1, F32), np.zeros(1, np.int32))
    with pytest.raises(AssertionError, match="differ"):
        assert_same_bits(np.array(NAN, F32), -np.array(NAN, F32))
    assert_same_bits(np.array(NAN), -np.array(NAN))  # no backend promises an f64 NaN's bits


def test_same_bits_takes_structs_other_byte_orders_and_tensors():
    struct = np.dtype([("tag", "u1"), ("xy", "f4", 2)], align=True)
    first, second = (np.full(24, padding, np.uint8).view(struct) for padding in (0, 1))
    second["tag"], second["xy"] = 0, 0
    assert_same_bits(first, second)
    second["xy"][1, 0] = -0.0
    with pytest.raises(AssertionError, match=r"1 of 2 elements differ. At \[1\]"):
        assert_same_bits(first, second)
    assert_same_bits(np.arange(3, dtype=">f4"), np.arange(3, dtype="<f4"))
    torch = pytest.importorskip("torch", reason="torch is not installed")
    assert_same_bits(torch.arange(3, dtype=torch.bfloat16), np.arange(3).astype(BF16))


@pytest.mark.parametrize(
    ("dtype", "ulp"), [(F32, 2**-23), (BF16, 2**-7), (FP8[0], 2**-3), (np.dtype("i1"), 1)], ids=str
)
def test_close_counts_ulps_of_the_results_type(dtype, ulp):
    actual, expected = np.array([1, 1 + 2 * ulp]).astype(dtype), np.ones(2)
    assert_close(actual, expected, ulps=2)
    assert_close(actual, expected, atol=[0, 2 * ulp])
    for tolerance in ({}, {"ulps": 1.9}, {"atol": [2 * ulp, ulp]}):
        with pytest.raises(AssertionError, match=r"At \[1\], actual has .* \(0x3ff0000000000000\). That is 2 ULPs"):
            assert_close(actual, expected, **tolerance)


@pytest.mark.parametrize(("actual", "expected"), [(NAN, 1), (1, NAN), (INF, 1), (INF, -INF), (3e38, INF)])
def test_no_tolerance_hides_a_nan_or_an_infinity(actual, expected):
    assert_close(np.float32(actual), np.float32(actual))
    with pytest.raises(AssertionError, match="too far apart"):
        assert_close(np.float32(actual), expected, ulps=1e30, atol=1e300)


def test_close_refuses_other_shapes_and_tolerances_that_mean_nothing():
    with pytest.raises(AssertionError, match=r"actual is float64\(2,\), but expected is float64\(2, 1\)"):
        assert_close(np.ones(2), np.ones((2, 1)))
    for tolerance in ({"ulps": NAN}, {"ulps": -1}, {"atol": [0, -1]}):
        with pytest.raises(ValueError, match="must be 0 or more"):
            assert_close(np.ones(2), np.ones(2), **tolerance)


def test_the_error_bound_takes_any_order_and_no_lost_term():
    a, b = np.random.default_rng(0).uniform(1, 2, (2, 64, 64)).astype(F32)
    assert_within_bound(a @ b, a, b)
    with pytest.raises(
        AssertionError, match=r"outside the error bound. At \[0, 0\], the result has .* f64 product has"
    ):
        assert_within_bound(a[:, 1:] @ b[1:], a, b)
