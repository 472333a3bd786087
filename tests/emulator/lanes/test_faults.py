import pickle

import numpy as np
import pytest
from hypothesis import find, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import workbench as wb
from tests.emulator.lanes.support import LANES, fault_of, launch, line_of, per_thread
from workbench.emulator.lanes import f32, i32, select


def overrun(w, out):
    out[w.position] = 1  # fault


def underrun(w, out):
    out[w.unit] = out[w.unit - 1]  # fault


def shared_overrun(w, out):
    tile, _ = w.shared(35, f32), w.shared(35, f32)
    tile[w.unit] = 0  # fault


def local_overrun(w, out):
    w.local(3, f32)[w.unit] = 0  # fault


def misaligned(w, out):
    out.load(w.unit * 2, 4)  # fault


def unwritten(w, out):
    tile = w.shared(40, f32)
    with w.where(w.unit < 9):
        tile[w.unit] = 1
    value = tile[w.unit]  # origin
    out[w.unit] = value * 2  # fault


def unwritten_address(w, out):
    index = w.local(1, i32)[0]  # origin
    out[index] = 0  # fault


def unwritten_condition(w, out):
    value = w.shared(1, f32)[0]  # origin
    with w.where(value > 0):  # fault
        pass


def made_under_a_mask(w, out):
    with w.where(w.unit < 5):  # origin
        value = w.full(1)
    out[w.unit] = value  # fault


def absent_lane(w, out):
    value = w.shuffle_down(w.unit, 1)  # origin
    out[w.unit] = value  # fault


def divergent_barrier(w, out):
    with w.where((w.cube == 0) | (w.unit < 32)):
        w.sync()  # fault


def barrier_in_a_ragged_loop(w, out):
    for _ in w.range(w.unit, 45, 40):
        w.sync()  # fault


def waits_for_another_cube(w, out):
    for _ in w.while_(lambda: (w.cube == 1) & (out[0] == 0)):  # fault
        pass
    out[0] = 1


def never_advances(w, out):
    for _ in w.while_(lambda: w.unit == 3):  # fault
        pass


def traps(w, out):
    with w.where(w.position == 47):
        w.trap("a bad position")  # fault


@pytest.mark.parametrize(
    ("kernel", "kind", "block", "thread"),
    [
        (overrun, "out_of_bounds", (0, 1, 0), (4, 2, 0)),
        (underrun, "out_of_bounds", (0, 0, 0), (0, 0, 0)),
        (shared_overrun, "out_of_bounds", (0, 0, 0), (5, 3, 0)),
        (local_overrun, "out_of_bounds", (0, 0, 0), (3, 0, 0)),
        (misaligned, "misaligned", (0, 0, 0), (1, 0, 0)),
        (unwritten, "uninitialized", (0, 0, 0), (9, 0, 0)),
        (unwritten_address, "uninitialized", (0, 0, 0), (0, 0, 0)),
        (unwritten_condition, "uninitialized", (0, 0, 0), (0, 0, 0)),
        (made_under_a_mask, "uninitialized", (0, 0, 0), (5, 0, 0)),
        (absent_lane, "bad_shuffle", (0, 0, 0), (9, 3, 0)),
        (divergent_barrier, "divergent_barrier", (0, 1, 0), (2, 3, 0)),
        (barrier_in_a_ragged_loop, "divergent_barrier", (0, 0, 0), (5, 0, 0)),
        (waits_for_another_cube, "deadlock", (0, 1, 0), (0, 0, 0)),
        (never_advances, "budget", (0, 0, 0), (3, 0, 0)),
        (traps, "trap", (0, 1, 0), (7, 0, 0)),
    ],
)
def test_a_fault_names_its_kind_lines_block_and_thread(kernel, kind, block, thread):
    fault = fault_of(kernel, (1, 2), (10, 4), np.zeros(64, f32))
    origin = [line_of(kernel, "# origin")] if kind in ("uninitialized", "bad_shuffle") else []
    assert (fault.kind, fault.block, fault.thread) == (kind, block, thread)
    assert fault.lines == (*origin, line_of(kernel, "# fault"))
    assert "# fault" in str(fault)
    assert_array_equal(per_thread(lambda w: w.lane), LANES)


def test_a_wild_store_is_a_fault_and_the_next_launch_works():
    def kernel(w, out, at):
        out[at] = 1

    out = np.zeros(4, f32)
    fault = fault_of(kernel, 1, 1, out, 1 << 28, check=False)
    assert "store to out[268435456]" in str(fault)
    assert fault.lines == (line_of(kernel, "out[at]"),)
    assert pickle.loads(pickle.dumps(fault)).lines == fault.lines
    launch(kernel, 1, 1, out, 3)
    assert out.tolist() == [0, 0, 0, 1]


def test_a_fault_in_a_helper_names_its_caller_too():
    def kernel(w, out):
        overrun(w, out)

    assert fault_of(kernel, 1, 2, np.zeros(1)).lines == (line_of(overrun, "# fault"), line_of(kernel, "overrun"))


def test_a_missing_tail_guard_shrinks_under_hypothesis():
    def faults(n):
        try:
            launch(overrun, -(-n // 32), 32, np.zeros(n, f32))
        except wb.KernelFault:
            return True
        return False

    assert find(st.integers(1, 5000), faults, settings=settings(database=None, derandomize=True, deadline=None)) == 1


def test_a_loop_that_never_ends_runs_out_of_budget(monkeypatch):
    monkeypatch.setattr("workbench.emulator.lanes.control.MAX_ROUNDS", 200)

    def kernel(w):
        i = w.thread_idx.x
        for _ in w.while_(lambda: i >= 0):
            i -= 1

    assert "has run 200 rounds" in str(fault_of(kernel, 1, 32))


def test_a_spin_inside_a_long_loop_is_still_a_deadlock():
    def kernel(w, flag):
        i = w.zeros(i32)
        for _ in w.while_(lambda: i < 100):
            for _ in w.while_(lambda: (i == 64) & (flag[0] == 0)):
                pass
            i += 1

    assert fault_of(kernel, 1, 32, np.zeros(1)).kind == "deadlock"


def test_undefined_values_that_are_dropped_raise_no_alarm():
    def kernel(w):
        tile, copy, inside = w.shared(32, i32), w.shared(32, i32), w.lane < 10
        with w.where(inside):
            tile[w.lane] = w.lane
            doubled = w.lane * 2
        copy[w.lane] = tile[w.lane]
        value = copy[w.lane]
        result = select(inside, value, -1)
        with w.where(inside & (value > 4)):
            result += doubled
        with w.where(~inside | (value == 0)):
            value[...] = 100
        return result + value

    assert_array_equal(per_thread(kernel), [100, 2, 4, 6, 8, 20, 24, 28, 32, 36] + [99] * 22)


@pytest.mark.parametrize(
    "carry",
    [
        lambda w, value: w.shuffle(value, 31),
        lambda w, value: w.ballot(value),
        lambda w, value: select(w.shuffle_xor(value, 31), 1, 1),
        lambda w, value: w.shuffle(1, w.shuffle_xor(value, 31)),
    ],
)
def test_undefined_values_travel_between_lanes(carry):
    def kernel(w, out):
        tile = w.shared(32, i32)
        with w.where(w.lane < 31):
            tile[w.lane] = 1
        value = carry(w, tile[w.lane])
        with w.where(w.lane == 0):
            out[0] = value

    assert fault_of(kernel, 1, 32, np.zeros(1)).kind == "uninitialized"
