import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.emulator.lanes.support import LANES, fault_of, launch, line_of, per_thread
from workbench.emulator.lanes import i32


def test_threads_that_exited_do_not_hold_up_a_barrier():
    def kernel(w):
        tile = w.shared(40, i32)
        with w.where(w.unit >= 40):
            w.exit()
        tile[w.unit] = w.unit
        w.sync()
        return tile[39 - w.unit]

    assert_array_equal(per_thread(kernel, block=128)[:40], np.arange(40)[::-1])


def test_named_barriers_join_some_of_the_planes():
    def kernel(w, units):
        tile, result = w.shared(32, i32), w.zeros(i32)
        with w.where(w.plane == 0):
            tile[w.lane] = w.lane
            w.arrive(1, units)
        with w.where(w.plane == 2):
            w.sync(1, units)
            result[...] = tile[w.lane]
        return result

    assert_array_equal(per_thread(kernel, i32(64), block=96)[64:], LANES)


def test_a_plane_left_over_at_a_named_barrier_is_a_deadlock():
    assert fault_of(lambda w: w.sync(1, 64), 1, 96).kind == "deadlock"
    assert fault_of(lambda w: w.sync(1, 128), 1, 96).kind == "deadlock"


def test_groups_of_planes_name_barriers_of_their_own():
    def kernel(w, units):
        tile = w.shared(128, i32)
        tile[w.unit] = w.unit
        w.sync(1 + w.plane // 2 + w.cube, units)
        return tile[w.unit ^ 63]

    assert_array_equal(per_thread(kernel, 64, grid=3, block=128), np.tile(np.arange(128) ^ 63, 3))
    assert "barrier 1 never fills" in str(fault_of(kernel, 3, 128, 128))


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda w: w.sync(16), "not 16"),
        (lambda w: w.sync(-1), "not -1"),
        (lambda w: w.sync(w.lane % 2), "lanes must agree"),
        (lambda w: w.sync(1, 48), "48 threads"),
        (lambda w: w.arrive(1, 0), "0 threads"),
    ],
)
def test_a_barrier_that_cannot_exist_is_refused(misuse, message):
    with pytest.raises(ValueError, match=message):
        launch(misuse, 1, 64)


@pytest.mark.parametrize("writer", [0, 1])
def test_roles_meet_at_different_sync_statements(writer):
    def kernel(w):
        tile, result = w.shared(32, i32), w.full(-1)

        def write(w):
            tile[w.lane] = w.lane + w.cube
            w.sync()

        def read(w):
            w.sync()
            result[...] = tile[31 - w.lane]

        w.roles(*([read, write] if writer else [write, read]), by=w.plane)
        return result

    result = per_thread(kernel, grid=2, block=64).reshape(2, 2, 32)
    assert_array_equal(result[:, writer], -1)
    assert_array_equal(result[:, 1 - writer], [31 - LANES, 32 - LANES])


def test_a_role_may_poll_for_another():
    def kernel(w, flag):
        result = w.zeros(i32)

        def poll(w):
            for _ in w.while_(lambda: flag.volatile[0] == 0):
                pass
            result[...] = flag[0]

        def work(w):
            count = w.zeros(i32)
            for _ in w.while_(lambda: count < 1500):
                count += 1
            flag.volatile[0] = count

        w.roles(poll, work, by=w.plane)
        return result

    assert_array_equal(per_thread(kernel, np.zeros(1, i32), block=64)[:32], 1500)


def test_a_role_that_exits_frees_the_barrier_and_stays_out():
    def kernel(w, out):
        w.roles(lambda w: w.sync(), lambda w: w.exit(), by=w.plane)
        w.sync()
        out[w.unit] = 1

    out = np.zeros(64, i32)
    launch(kernel, 1, 64, out)
    assert_array_equal(out, [1] * 32 + [0] * 32)


def test_roles_that_wait_for_each_other_are_a_deadlock():
    def first(w):
        w.sync(1, 64)

    def second(w):
        w.sync(2, 64)

    fault = fault_of(lambda w: w.roles(first, second, by=w.plane), 1, 64)
    assert fault.kind == "deadlock"
    assert (fault.lines, fault.thread) in [
        ((line_of(first, "sync"),), (0, 0, 0)),
        ((line_of(second, "sync"),), (32, 0, 0)),
    ]


def test_a_fault_in_one_role_ends_the_others():
    def wait(w):
        try:
            w.sync()
        finally:
            ended.append("waiting")

    ended = []
    fault = fault_of(lambda w: w.roles(wait, lambda w: w.trap(), lambda w: ended.append("late"), by=w.plane), 1, 96)
    assert (fault.kind, fault.thread, ended) == ("trap", (32, 0, 0), ["waiting"])


def test_roles_do_not_nest():
    with pytest.raises(TypeError, match="do not nest"):
        launch(lambda w: w.roles(lambda w: w.roles(print, by=0), by=0), 1, 32)
