import itertools
import operator

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import workbench as wb
from tests.emulator.lanes.support import LANES, fault_of, launch, per_thread
from workbench.emulator.lanes import bf16, f16, f32, f64, i32, i64, u8, u32, u64

UPDATES = {
    "add": operator.add,
    "sub": operator.sub,
    "min": min,
    "max": max,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "exch": lambda old, b: b,
    "inc": lambda old, b: 0 if old >= b else old + 1,
    "dec": lambda old, b: b if old == 0 or old > b else old - 1,
}
CASES = [(name, u32) for name in UPDATES] + [("min", i32), ("max", i64), ("max", u64), ("add", u64), ("sub", i32)]


@pytest.mark.parametrize(("name", "dtype"), CASES)
def test_lanes_update_in_turn_and_get_the_old_value(name, dtype):
    operands = np.random.default_rng(1).integers(-3, 9, 40).astype(dtype)
    cell = np.array([5], dtype)
    old = per_thread(lambda w, cell, b: getattr(cell, f"atomic_{name}")(0, b[w.unit]), cell, operands, block=40)
    with np.errstate(over="ignore"):
        assert [*old, *cell] == [*itertools.accumulate(operands, UPDATES[name], initial=dtype(5))]


def test_tickets_are_a_permutation():
    cell = np.array([10], i32)
    assert sorted(per_thread(lambda w, p: p.atomic_add(0, 1), cell, block=64)) == [*range(10, 74)]
    assert cell[0] == 74


def test_one_lane_wins_a_compare_and_swap():
    cell = np.array([-1], i32)
    assert_array_equal(per_thread(lambda w, p: p.atomic_cas(0, -1, w.lane + 7), cell), [-1] + [7] * 31)
    assert cell[0] == 7


@pytest.mark.parametrize(("dtype", "total"), [(f16, 512), (bf16, 256), (f32, 512), (f64, 512)])
def test_float_adds_round_at_each_turn(dtype, total):
    cell = np.zeros(1, dtype)
    launch(lambda w, p: p.atomic_add(0, 1), 2, 256, cell)
    assert cell[0] == total


def test_f32_adds_flush_subnormals_in_global_memory_alone():
    def kernel(w, out):
        tile = w.shared(1, f32)
        tile[0] = 0
        for memory in (out, tile):
            memory.atomic_add(0, 2.0**-140)
        out[1] = tile[0]

    out = np.zeros(2, f32)
    launch(kernel, 1, 1, out)
    assert out.tolist() == [0, 2.0**-140]


def test_a_lock_works_if_it_is_freed_inside_the_loop():
    def kernel(w, lock, count):
        for _ in w.while_(lambda: True):
            with w.where(lock.atomic_cas(0, 0, 1) == 0):
                count[0] += 1
                w.fence()
                lock.atomic_exch(0, 0)
                w.break_()

    count = np.zeros(1, i32)
    launch(kernel, 3, 50, np.zeros(1, i32), count)
    assert count[0] == 150


def test_an_exchange_may_replace_undefined_contents_but_not_use_them():
    def kernel(w, cell, out, first):
        old = cell.atomic_exch(0, w.lane)
        with w.where(w.lane >= first):
            out[w.lane] = old

    cell, out = np.zeros(1, i32), np.full(32, -1, i32)
    launch(kernel, 1, 32, wb.Out(cell), out, 1)
    assert_array_equal(out, LANES - 1)
    assert fault_of(kernel, 1, 32, wb.Out(cell), out, 0).kind == "uninitialized"
    assert fault_of(lambda w: w.shared(1, i32).atomic_add(0, 1), 1, 32).kind == "uninitialized"


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda w: w.shared(1, f32).atomic_max(0, 1), "no atomic max on f32"),
        (lambda w: w.shared(1, u8).atomic_add(0, 1), "no atomic add on u8"),
        (lambda w: w.local(1, i32).atomic_exch(0, 1), "local memory"),
    ],
)
def test_atomics_that_the_gpu_lacks_are_refused(misuse, message):
    with pytest.raises(TypeError, match=message):
        launch(misuse, 1, 32)
