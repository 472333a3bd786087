import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.emulator.lanes.support import LANES, launch, per_thread
from workbench.emulator.lanes import Value, Warp, i32


def test_nested_branches_pair_with_their_own_otherwise():
    def kernel(w):
        result = w.zeros(i32)
        with w.where(w.lane < 16):
            with w.where(w.lane % 2):
                result[...] = 1
            with w.otherwise():
                result[...] = 2
        with w.otherwise():
            with w.where(w.lane < 24):
                result[...] = 3
            with w.otherwise():
                result += 4
        return result

    assert_array_equal(per_thread(kernel), [2, 1] * 8 + [3] * 8 + [4] * 8)


def test_otherwise_goes_by_the_condition_as_it_was():
    def kernel(w: Warp) -> Value:
        flag = w.lane < 4
        with w.where(flag):
            flag[...] = False
        with w.otherwise():
            flag[...] = True
        return flag

    assert_array_equal(per_thread(kernel), LANES >= 4)


def test_a_branch_kept_for_later_stays_inside_the_mask_around_it():
    def kernel(w):
        result, odd = w.zeros(i32), w.where(w.lane % 2)
        with w.where(w.lane < 4), odd:
            result += 1
        return result

    assert_array_equal(per_thread(kernel).nonzero()[0], [1, 3])


def test_a_branch_that_no_lane_takes_touches_nothing():
    def kernel(w, x):
        with w.where(w.lane > 99) as taken:
            x[1000] = x[-1000]
            w.sync()
            w.trap()
            w.exit()
        return taken

    assert not per_thread(kernel, np.zeros(1)).any()


@pytest.mark.parametrize("seed", range(5))
def test_range_counts_as_pythons_does(seed):
    start, stop, step = np.random.default_rng(seed).integers(-20, 20, (3, 70), i32)
    step[step == 0] = 1

    def kernel(w, start, stop, step):
        total = w.zeros(i32)
        for i in w.range(start[w.unit], stop[w.unit], step[w.unit]):
            total += i * i + 1
        return total

    expected = [sum(i * i + 1 for i in range(*bounds)) for bounds in zip(start, stop, step, strict=True)]
    assert_array_equal(per_thread(kernel, start, stop, step, block=70), expected)


def test_range_does_not_wrap_around():
    def kernel(w):
        rounds = w.zeros(i32)
        for _ in w.range(w.thread_idx.x, -1, -1):
            rounds += 1
        for _ in w.range(2**31 - 2, 2**31 - 1, 5):
            rounds += 100
        return rounds

    assert_array_equal(per_thread(kernel), LANES + 101)


def test_while_runs_each_lane_to_its_own_end():
    def kernel(w):
        n, steps = w.lane + 1, w.zeros(i32)
        for _ in w.while_(lambda: n != 1):
            with w.where(n % 2):
                n[...] = 3 * n + 1
            with w.otherwise():
                n //= 2
            steps += 1
        return steps

    steps = per_thread(kernel)
    assert [*steps[:7], steps[26]] == [0, 1, 7, 2, 5, 8, 16, 111]


@pytest.mark.parametrize("check", [False, True])
@pytest.mark.parametrize("seed", range(4))
def test_jumps_in_nested_loops_match_a_thread_at_a_time(seed, check):
    moves = np.random.default_rng(seed).integers(0, 24, (90, 4, 5))

    def kernel(w, moves, out):
        t = w.position
        for i in w.range(4):
            for j in w.range(t % 6):
                move = moves[t, i, j]
                with w.where(move < 7):
                    with w.where(move < 3):
                        w.continue_()
                    with w.where(move == 3):
                        w.exit()
                    with w.otherwise():
                        out[t] += 1000
                        w.break_()
                    out[t] = -1
                out[t] += move
            with w.where(moves[t, i, 0] > 20):
                w.break_()
            with w.where(moves[t, i, 1] > 16):
                w.continue_()
            out[t] *= 2
        out[t] += 7

    def thread(t):
        total = 0
        for i in range(4):
            for move in moves[t, i, : t % 6]:
                if move == 3:
                    return total
                if 3 < move < 7:
                    total += 1000
                    break
                total += move if move >= 7 else 0
            if moves[t, i, 0] > 20:
                break
            total *= 2 if moves[t, i, 1] <= 16 else 1
        return total + 7

    out = np.zeros(90, np.int64)
    launch(kernel, 2, 45, moves, out, check=check)
    assert_array_equal(out, [thread(t) for t in range(90)])


def test_a_python_loop_ends_when_every_lane_has_exited():
    def kernel(w, out):
        for turn in range(1000):
            turns.append(turn)
            with w.where(w.lane == turn):
                out[w.lane] = turn
                w.exit()

    out, turns = np.zeros(32, i32), []
    launch(kernel, 1, 32, out)
    assert_array_equal(out, LANES)
    assert turns == [*range(32)]


def test_long_loops_that_do_end_raise_no_alarm():
    def scan_by_python_counter(w, x):
        at = iter(range(len(x)))
        for _ in w.while_(lambda: x[next(at)] == 0):
            pass
        return next(at)

    assert_array_equal(per_thread(scan_by_python_counter, np.arange(2000) == 1500), 1501)


def returns(w):
    with w.where(w.lane > 3):
        return


def returns_from_a_loop(w):
    for _ in w.range(w.lane):
        return


def breaks(w):
    for _ in w.range(3):
        with w.where(w.lane > 3):
            break


def breaks_a_python_loop(w):
    for _ in w.range(3):
        for _ in range(3):
            with w.where(w.lane > 3):
                w.break_()


def rebinds(w):
    best, lane = w.zeros(i32), w.lane
    with w.where(lane > 3):
        best = lane
    return best


def rebinds_in_a_loop(w):
    a, b = w.lane, w.full(6)
    for _ in w.while_(lambda: b != 0):
        a, b = b, a % b
    a = a + 1
    return a


def counts_in_python(w):
    count = 0
    for _ in w.range(w.lane):
        count += 1
    return count


def two_otherwises(w):
    with w.where(w.lane > 3):
        pass
    with w.otherwise():
        pass
    with w.otherwise():
        pass


def late_otherwise(w):
    def helper():
        with w.where(w.lane > 9):
            pass

    with w.where(w.lane > 3):
        pass
    helper()
    with w.otherwise():
        pass


def bare_mask(w):
    w.where(w.lane < 2)


@pytest.mark.parametrize("check", [False, True])
@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (returns, r"`return` on line \d+ of returns .* w.exit"),
        (returns_from_a_loop, "`return` on line"),
        (breaks, r"`break` on line .* w.break_"),
        (breaks_a_python_loop, "cannot leave a Python loop"),
        (rebinds, r"Write `best\[...\] = "),
        (rebinds_in_a_loop, r"Write `a\[...\] = "),
        (counts_in_python, "count is a plain number"),
        (two_otherwises, "straight after"),
        (late_otherwise, "straight after"),
        (lambda w: w.otherwise(), "straight after"),
        (lambda w: w.break_(), "enclosing"),
        (lambda w: bool(w.where(True)), "context manager"),
        (bare_mask, "masks nothing by itself"),
        (lambda w: w.lane**2, "CUDA has no"),
        (lambda w: w.shared(i32, 32), "and then a type"),
        (lambda w: bool(w.while_(lambda: True)), "for _ in"),
        (lambda w: w.while_(w.lane < 3), "lambda"),
    ],
)
def test_python_that_would_ignore_the_mask_is_refused(kernel, message, check):
    with pytest.raises(TypeError, match=message):
        launch(kernel, 1, 32, check=check)


def test_names_and_jumps_that_stay_inside_a_mask_are_fine():
    def kernel(w):
        result, step = w.zeros(i32), 4
        with w.where(w.lane < 8):
            term = w.lane
            while True:
                result += term * step
                step //= 2
                if not step:
                    break
        with w.otherwise():
            term = -w.lane
            result += term
        term = sum(step for step in range(3))
        return result + term

    assert_array_equal(per_thread(kernel), np.where(LANES < 8, 7 * LANES, -LANES) + 3)


@pytest.mark.parametrize("bounds", [(0, 4, 0), (0.5,), (2**63, 2**63 + 1)])
def test_range_refuses_what_it_cannot_count(bounds):
    with pytest.raises(ValueError, match=r"w\.range takes"):
        launch(lambda w: [*w.range(*bounds)], 1, 32)
