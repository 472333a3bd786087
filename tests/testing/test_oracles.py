import math
from fractions import Fraction

import numpy as np
import pytest

from workbench.core.dtypes import BF16, F16, F32, F64
from workbench.testing.oracles import ordered_dot, outside_bound, power_error, round_exactly

INF, NAN = math.inf, math.nan


def test_rounding_is_numpys():
    random = np.random.default_rng(0)
    ties = [1 + 2.0**-11, 1 + 3 * 2.0**-11, 2.0**-25, 3 * 2.0**-25, 65519.0]
    for value in [*ties, *random.standard_normal(300) * 2.0 ** random.integers(-28, 13, 300)]:
        assert round_exactly(Fraction(value), F16) == float(np.float16(value))
    with pytest.raises(OverflowError):
        round_exactly(Fraction(65520), F16)


def test_the_ordered_dot_depends_on_the_width():
    x = np.array([2**24, 1, -(2**24), 1], F32)
    assert [ordered_dot(x, np.ones(4, F32), width) for width in (1, 2, 4)] == [1, 2, 1]
    assert ordered_dot(x, np.full(4, INF, F32), 1) is None


def test_the_ordered_dot_rounds_each_step_once():
    x, w = np.array([-1, 1 + 2**-12], F32), np.array([1, 1 + 2**-12], F32)
    assert ordered_dot(x, w, 1) == 2**-11 + 2**-24


@pytest.mark.parametrize(
    ("x", "right", "wrong"),
    [
        ([1, 2], 3, [3 + 2**-6, -3, 0, INF, NAN]),
        ([0, 0], 0, [2**-126, NAN]),
        ([INF, 1], INF, [-INF, NAN, 1]),
        ([INF, -INF], NAN, [INF, 0]),
        ([NAN, 1], NAN, [1, INF]),
        ([3e38, 3e38], INF, [3e38, 0]),
    ],
)
def test_the_error_bound_rejects_wrong_sums(x, right, wrong):
    results = np.array([right, *wrong], BF16)
    outside = outside_bound(results, np.array(x, BF16), np.ones((2, len(results)), BF16), 3)
    assert outside.tolist() == [False] + [True] * len(wrong)


@pytest.mark.parametrize(
    ("result", "x", "exponent", "dtype", "error"),
    [
        (9, 3, 2, F32, 0),
        (9 + 2**-20, 3, 2, F32, 1),
        (9 + 2**-48, 3, 2, F64, 2),
        (8, -2, 3, F32, INF),
        (0.0, -0.0, 3, F32, INF),
        (0.0, 0.0, -1, F32, INF),
        (NAN, 2, 2, F32, INF),
        (NAN, NAN, 0, F32, INF),
        (1, NAN, 1, F32, INF),
        (0.0, 2, -24, F16, 1),
        (65504, 2, 16, F16, 1),
        (INF, 2, 15, F16, 1024),
        (INF, 2, 2**63, F64, 0),
        (0.0, 2, -(2**63), F64, 0),
    ],
)
def test_power_error(result, x, exponent, dtype, error):
    assert power_error(result, x, exponent, dtype) == error
