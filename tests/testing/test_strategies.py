import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import Phase, find, given, settings
from hypothesis import strategies as st

from workbench import testing
from workbench.core.dtypes import BF16, F32
from workbench.testing.strategies import DTYPES

QUICK = settings(max_examples=25)


def sample(strategy, count=200):
    drawn = []
    settings(max_examples=count, phases=[Phase.generate])(given(strategy)(lambda value: drawn.append(value)))()
    return drawn


def smallest(strategy, fails):
    with np.errstate(all="ignore"):
        return find(strategy, fails, settings=settings(max_examples=500, database=None))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@QUICK
@given(shape=st.lists(st.integers(0, 5), max_size=3).map(tuple), data=st.data())
def test_arrays_of_every_type_keep_to_their_shape_and_bounds(dtype, shape, data):
    low, high = data.draw(st.sampled_from([(None, None), (1, None), (None, 0), (0, 1), (-3, 12), (1, 1)]))
    array = data.draw(testing.arrays(dtype, shape, finite=True, min_value=low, max_value=high))
    assert (type(array), array.dtype, array.shape, array.flags.c_contiguous) == (np.ndarray, dtype, shape, True)
    for value in array.ravel().tolist():
        assert math.isfinite(value)
        assert low is None or value >= low
        assert high is None or value <= high


@pytest.mark.parametrize("dtype", [dtype for dtype in DTYPES if dtype.kind not in "iub"], ids=str)
def test_floats_reach_the_corners_of_their_type(dtype):
    info = ml_dtypes.finfo(dtype)
    with np.errstate(invalid="ignore"):
        values = np.concatenate(sample(testing.arrays(dtype, 40), 300)).astype(float)
    assert np.isnan(values).any()
    assert np.signbit(values[values == 0]).any()
    assert {float(info.max), float(info.smallest_subnormal)} <= {*abs(values)}
    assert np.isinf(values).any() == (dtype.name != "float8_e4m3fn")
    assert len(np.unique(np.frexp(values)[1])) > min(info.maxexp, 200)


@pytest.mark.parametrize(
    ("fails", "expected"),
    [
        (lambda x: np.isnan(x).any(), [np.nan]),
        (lambda x: x.size > 1 and np.isinf(x[-1]), [np.inf, np.inf]),
        (lambda x: x.size % 128 > 2, [1, 2, 3]),
    ],
)
def test_large_arrays_shrink_to_a_few_plain_elements(fails, expected):
    found = smallest(testing.arrays("bf16", testing.extents(100_000)), fails)
    assert found.size == len(expected)
    np.testing.assert_array_equal(found.astype(float)[-1], expected[-1])


def test_a_cancelling_sum_shows_its_order():
    (x,) = sample(testing.arrays(F32, (50, 101), styles=["cancelling"]), 1)
    assert not x.astype(float).sum(axis=1).any()
    assert (np.cumsum(x, axis=1)[:, -1] != np.cumsum(x[:, ::-1], axis=1)[:, -1]).mean() > 0.5


def test_extents_gather_around_a_tiles_multiples():
    drawn = np.array(sample(testing.extents(1000, tile=128, least=5)))
    assert 5 == drawn.min() < 768 < drawn.max() <= 1000
    assert np.isin(drawn % 128, [0, 1, 127]).mean() > 0.35
    assert {*drawn % 128} > {0, 1, 127}
    assert max(sample(testing.extents(10**6))) > 10**5


@pytest.mark.parametrize("tile", [None, 128])
@pytest.mark.parametrize("bound", [0, 5, 256, 1024])
def test_an_extent_shrinks_to_the_first_that_fails(tile, bound):
    assert smallest(testing.extents(5000, tile=tile), lambda n: n > bound) == bound + 1


def test_views_are_odd_and_hold_their_values():
    dense = np.arange(12, dtype=F32).reshape(3, 4)
    drawn = sample(testing.strided(st.just(dense), writable=True), 60)
    assert all(view.tolist() == dense.tolist() for view in drawn)
    assert len({view.strides for view in drawn}) > 10
    assert any(min(view.strides) < 0 for view in drawn)
    assert any((view.ctypes.data - view.base.ctypes.data) % 16 for view in drawn)
    assert any(0 in view.strides for view in sample(testing.strided(st.just(dense)), 60))


def test_some_products_cancel():
    def cancels(a, b):
        with np.errstate(all="ignore"):
            a, b = a.astype(float), b.astype(float)
            return (abs(a @ b) < 1e-9 * (abs(a) @ abs(b))).all()

    problems = sample(testing.matmul_problems(BF16, k=testing.extents(70, least=2), finite=True), 150)
    assert all(a.shape[1] == b.shape[0] <= 70 for a, b in problems)
    assert 0.1 < np.mean([cancels(a, b) for a, b in problems]) < 0.9


@pytest.mark.parametrize(
    ("strategy", "error", "message"),
    [
        (testing.arrays(complex, 3), TypeError, "complex.* can be drawn. Use one of float32"),
        (testing.arrays(F32, (2, 1.5)), TypeError, "an extent must be an integer, not 1.5"),
        (testing.arrays(F32, 3, styles=["huge"]), ValueError, "one or more of .'counting'"),
        (testing.arrays("u1", 3, min_value=300), ValueError, "no uint8 lies between .* range is 0 to 255"),
        (testing.arrays("i4", 3, min_value=0.2, max_value=0.8), ValueError, "no int32 lies between"),
        (testing.extents(4, least=5), ValueError, "least=5, limit=4"),
        (testing.extents(4, tile=0), ValueError, "tile=0"),
    ],
    ids=range(7),
)
def test_bad_arguments(strategy, error, message):
    with pytest.raises(error, match=message):
        sample(strategy, 1)
