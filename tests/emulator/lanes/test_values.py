import operator

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import workbench as wb
from tests.emulator.lanes.support import LANES, launch, per_thread
from workbench.emulator.lanes import (
    bf16,
    clz,
    exp2,
    f16,
    f32,
    f64,
    fma,
    i8,
    i16,
    i32,
    i64,
    maximum,
    minimum,
    popc,
    rsqrt,
    select,
    sqrt,
    u8,
    u16,
    u32,
    u64,
)


@pytest.mark.parametrize(
    ("a", "b", "common"),
    [
        (i8, u8, i32),
        (u16, u16, i32),
        (bool, bool, i32),
        (i32, u32, u32),
        (u32, i64, i64),
        (i64, u64, u64),
        (f32, i32, f32),
        (f32, i64, f32),
        (f16, i32, f16),
        (bf16, bf16, bf16),
        (f16, bf16, f32),
        (f32, f64, f64),
    ],
)
def test_operands_promote_as_in_c(a, b, common):
    for first, second in ((a, b), (b, a)):
        result = per_thread(lambda w: w.full(1, first) + w.full(1, second))
        assert result.dtype == common
        assert_array_equal(result, 2)


@pytest.mark.parametrize(
    ("dtype", "literal", "common"),
    [
        (u8, 3, i32),
        (u32, 3, u32),
        (u32, 2**31, u32),
        (i32, 2**31, i64),
        (u32, 2**32, i64),
        (i32, 2**63, u64),
        (i32, 0.5, f32),
        (f16, 0.5, f16),
        (f64, 0.1, f64),
        (f32, f64(0.1), f64),
        (i32, bf16(3), bf16),
        (i32, u64(3), u64),
        (i32, True, i32),
    ],
)
def test_literals_on_either_side(dtype, literal, common):
    for result in per_thread(lambda w: w.full(1, dtype) * literal), per_thread(lambda w: literal * w.full(1, dtype)):
        assert result.dtype == common
        assert_array_equal(result, common(literal))


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        (lambda w: w.full(-7) // 2, -3),
        (lambda w: w.full(-7) / 2, -3),
        (lambda w: w.full(-7) % 2, -1),
        (lambda w: 7 // w.zeros(i32), -1),
        (lambda w: w.full(2**31 - 1) + 1, -(2**31)),
        (lambda w: w.zeros(u32) - 1, 2**32 - 1),
        (lambda w: w.full(-1) < w.zeros(u32), False),
        (lambda w: w.full(-1) < w.zeros(u16), True),
        (lambda w: w.full(1) << 32, 0),
        (lambda w: w.full(-8) >> 40, -1),
        (lambda w: w.full(1) << i64(31), -(2**31)),
        (lambda w: ~w.zeros(u8), -1),
        (lambda w: ~w.full(True), False),
        (lambda w: +w.full(True) + 1, 2),
        (lambda w: abs(w.full(-128, i8)), 128),
        (lambda w: w.full(300).astype(u8), 44),
        (lambda w: w.full(-2.9).astype(i32), -2),
        (lambda w: w.full(1e20).astype(i32), 2**31 - 1),
        (lambda w: w.full(1.5, f16).view(u16), 0x3E00),
        (lambda w: exp2(w.full(-140.0)), 2.0**-140),
        (lambda w: (w.full(np.inf) * 0).view(u32), 0x7FFFFFFF),
        (lambda w: (w.full(1.0) * 0.0).view(u32) ^ (w.full(1.0) * -0.0).view(u32), 2**31),
        (lambda w: minimum(w.full(0.0), -0.0).view(u32), 2**31),
        (lambda w: maximum(w.full(np.nan), 2), 2),
        (lambda w: fma(w.full(1 + 2**-12), 1 + 2**-12, -(1 + 2**-11)), 2**-24),
        (lambda w: w.full(1 + 2**-12) * (1 + 2**-12) - (1 + 2**-11), 0),
        (lambda w: sqrt(w.full(6.25)), 2.5),
        (lambda w: rsqrt(w.full(2.0**-140)), 2.0**70),
        (lambda w: popc(w.full(-1, i64)) + clz(w.full(1)), 95),
        (lambda w: w.full(0.1, f16) == 0.1, True),
        (lambda w: w.full(256, bf16) < 257, False),
        (lambda w: f32(3) < w.full(4), True),
        (lambda w: np.isnan(w.full(np.nan, bf16)), True),
        (lambda w: np.floor(w.full(-0.5)), -1),
        (lambda w: np.where(w.lane < 32, 2, 0.5), 2.0),
    ],
)
def test_expressions_mean_what_they_do_in_cuda(expression, expected):
    assert per_thread(expression).tolist() == [expected] * 32


@pytest.mark.parametrize("dtype", [i32, u32, i64, u64])
@pytest.mark.parametrize("name", ["add", "sub", "mul", "and_", "or_", "xor", "lt", "ge", "eq"])
def test_integer_operators_wrap_as_exact_integers_do(name, dtype):
    a, b = np.random.default_rng(0).integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (2, 32), dtype)
    function, bits = getattr(operator, name), 8 * a.itemsize
    result = per_thread(lambda w, a, b: function(a[w.lane], b[w.lane]), a, b)
    assert [int(r) % 2**bits for r in result] == [function(int(x), int(y)) % 2**bits for x, y in zip(a, b, strict=True)]


def test_assignment_keeps_the_variables_type():
    def kernel(w):
        small = w.full(100, i16)
        small *= 2.509
        small[...] += w.lane
        return small

    result = per_thread(kernel)
    assert result.dtype == i16
    assert_array_equal(result, 250 + LANES)


def test_an_update_leaves_other_names_alone():
    def kernel(w):
        first = w.lane
        second, third = first, first.copy()
        second += 100
        third[...] = 7
        lane = w.lane
        lane[...] = 0
        return first * 1000 + second + third + w.lane

    assert_array_equal(per_thread(kernel), 1002 * LANES + 107)


def test_a_loaded_value_does_not_follow_memory():
    def kernel(w, x):
        old = x[w.lane]
        x[w.lane] = -1
        return old

    assert_array_equal(per_thread(kernel, LANES.copy()), LANES)


def test_select_keeps_a_nans_bits():
    nans = np.full(32, 0xFF800001, u32).view(f32)
    result = per_thread(lambda w, x: select(w.lane < 3, x[w.lane], 1), nans)
    assert_array_equal(result.view(u32), np.where(LANES < 3, 0xFF800001, 0x3F800000))


def test_a_value_that_the_active_lanes_agree_on_is_a_python_number():
    seen = []

    def kernel(w, x):
        with w.where(w.lane == 5):
            seen.extend([int(w.lane), bool(w.lane), [*range(w.lane - 3)]])
        seen.append(np.isnan(float(x[0])))

    launch(kernel, 1, 32, np.array([np.nan]))
    assert seen == [5, True, [0, 1], True]


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda w: 1 if w.lane < 3 else 2, TypeError, "differs between lanes"),
        (lambda w: 0 < w.lane < 3, TypeError, "differs between lanes"),
        (lambda w: range(w.lane), TypeError, "differs between lanes"),
        (lambda w: range(w.full(2.0)), TypeError, "not an integer"),
        (lambda w: f32(w.lane), TypeError, "astype"),
        (lambda w: LANES[w.lane], TypeError, "positional argument"),
        (lambda w: w.lane[0], TypeError, "no elements"),
        (lambda w: operator.setitem(w.lane, 0, 1), TypeError, "only its own"),
        (lambda w: w.full(1.0) % 2, TypeError, "no rem on f32"),
        (lambda w: w.full(1.0) & 2, TypeError, "no and on f32"),
        (lambda w: w.lane.view(f64), TypeError, "sizes differ"),
        (lambda w: w.zeros(complex), TypeError, "cannot hold"),
        (lambda w: w.lane + LANES, TypeError, "not with ndarray"),
        (lambda w: w.lane + 2**64, OverflowError, "does not fit"),
        (lambda w: np.exp(w.full(1.0)), wb.Unavailable, "numpy.exp"),
        (lambda w: np.sum(w.lane), wb.Unavailable, "across lanes"),
    ],
)
def test_misuse_is_explained(misuse, error, message):
    with pytest.raises(error, match=message):
        launch(misuse, 1, 32)
