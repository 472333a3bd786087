import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.emulator.lanes.support import LANES, launch, per_thread
from workbench.emulator.lanes import bf16, f64, i32, popc, u8, u64


def source_lane(method, lane, operand, width):
    """As the CUDA programming guide words it."""
    first = lane // width * width
    if method == "shuffle":
        return first + operand % width
    if method == "shuffle_xor":
        return lane ^ operand if lane ^ operand < first + width else lane
    source = lane - operand if method == "shuffle_up" else lane + operand
    return source if first <= source < first + width else lane


@pytest.mark.parametrize("width", [1, 2, 4, 8, 16, 32])
@pytest.mark.parametrize("method", ["shuffle", "shuffle_up", "shuffle_down", "shuffle_xor"])
def test_every_shuffle_by_every_operand(method, width):
    result = per_thread(lambda w: getattr(w, method)(w.position, w.index, width), grid=16, block=64)
    assert_array_equal(result, [32 * b + source_lane(method, lane, b, width) for b in range(32) for lane in range(32)])


def test_operands_wrap_at_32_and_may_differ_between_lanes():
    assert_array_equal(per_thread(lambda w: w.shuffle(w.lane, w.lane - 1)), np.roll(LANES, 1))
    assert_array_equal(per_thread(lambda w: w.shuffle_down(w.lane, 33)), np.minimum(LANES + 1, 31))


@pytest.mark.parametrize("dtype", [bool, u8, bf16, f64, u64])
def test_a_shuffle_moves_any_type(dtype):
    x = (LANES % 3).astype(dtype)
    result = per_thread(lambda w, x: w.shuffle_xor(x[w.lane], 31), x)
    assert result.dtype == dtype
    assert_array_equal(result, x[::-1])


def test_a_butterfly_of_shuffles_adds_up_the_plane():
    def kernel(w):
        total = w.lane
        for delta in (16, 8, 4, 2, 1):
            total += w.shuffle_down(total, delta)
        return total

    assert per_thread(kernel)[0] == 496


def test_a_guarded_shuffle_from_an_absent_lane_is_no_fault():
    def kernel(w):
        total = w.unit
        for delta in (16, 8, 4, 2, 1):
            other = w.shuffle_down(total, delta)
            with w.where(w.unit + delta < 41):
                total += other
        return total

    assert_array_equal(per_thread(kernel, block=41)[[0, 32]], [496, sum(range(32, 41))])


def test_unchecked_an_absent_lane_gives_zero():
    assert_array_equal(per_thread(lambda w: w.shuffle_down(w.lane + 1, 2), block=4, check=False), [3, 4, 0, 0])


@pytest.mark.parametrize("width", [0, 3, 64])
def test_a_wrong_width_is_refused(width):
    with pytest.raises(ValueError, match=f"not {width}"):
        launch(lambda w: w.shuffle(1, 0, width), 1, 32)


def test_votes_are_taken_in_each_plane():
    assert_array_equal(per_thread(lambda w: w.ballot(w.lane < 3)), 7)
    assert_array_equal(per_thread(lambda w: w.any(w.unit == 40), block=70)[::32], [False, True, False])
    assert_array_equal(per_thread(lambda w: w.all(w.unit != 40), block=70)[::32], [True, False, True])


def test_masked_lanes_do_not_vote():
    def kernel(w):
        result = w.zeros(i32)
        with w.where(w.lane % 4 == 1):
            result[...] = popc(w.ballot(w.lane < 16)) + 10 * popc(w.active_mask()) + 100 * w.all(w.lane % 2)
        return result

    assert_array_equal(per_thread(kernel), [0, 184, 0, 0] * 8)
