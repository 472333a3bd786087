import numpy as np
import pytest
from numpy.testing import assert_array_equal

import workbench as wb
from tests.emulator.lanes.support import LANES, fault_of, launch, per_thread
from workbench.emulator.lanes import bf16, f16, f32, f64, i8, i32, u8, u32, u64


@pytest.mark.parametrize(("dtype", "count"), [(i8, 16), (f16, 8), (bf16, 2), (f32, 4), (f64, 2), (u64, 1), (bool, 4)])
def test_vectors_keep_every_bit(dtype, count):
    def kernel(w, x, out):
        tile = w.shared(32 * count, dtype)
        tile.store(w.lane * count, x.load(w.lane * count, count))
        w.sync()
        out.store(w.lane * count, tile.load(w.lane * count, count)[::-1])

    raw = np.random.default_rng(0).integers(0, 2 if dtype is bool else 256, (32, count, np.dtype(dtype).itemsize), u8)
    out = np.zeros(32 * count, dtype)
    launch(kernel, 1, 32, raw.ravel().view(dtype), wb.Out(out))
    assert out.tobytes() == raw[:, ::-1].tobytes()


def test_a_store_converts_as_c_does():
    out = np.zeros(32, i32)
    launch(lambda w, out: out.store(w.lane, [w.lane * -0.75]), 1, 32, out)
    assert_array_equal(out, np.trunc(LANES * -0.75))


def test_pointer_arithmetic_and_casts():
    x = np.arange(100, dtype=u32)
    assert_array_equal(per_thread(lambda w, x: (w.lane + (x + 50) - 10)[-1], x), LANES + 39)
    assert_array_equal(per_thread(lambda w, x: (x + 2).view(u8)[4 * w.lane], x), LANES + 2)
    assert_array_equal(per_thread(lambda w, x: x.view(u64)[w.lane] >> 32, x), 2 * LANES + 1)


@pytest.mark.parametrize("check", [False, True])
def test_a_pointer_moves_in_the_active_lanes_alone(check):
    def kernel(w, x):
        start = x
        for _ in w.range(w.lane):
            x += 3
        with w.where(w.lane > 9):
            x -= 1
        return x[0] + start[0]

    assert_array_equal(per_thread(kernel, np.arange(100), check=check), 3 * LANES - (LANES > 9))


def test_an_empty_array_is_not_a_null_pointer():
    assert per_thread(lambda w, x: bool(x), np.zeros(0)).all()


def test_each_cube_has_its_own_shared_memory():
    def kernel(w):
        tile = w.shared((4, 8), i32)
        tile[w.thread_idx.y, w.thread_idx.x] = w.position
        w.sync()
        return tile[w.unit % 4, w.unit // 4]

    expected = np.arange(300 * 32).reshape(300, 4, 8).transpose(0, 2, 1).ravel()
    assert_array_equal(per_thread(kernel, grid=300, block=(8, 4)), expected)


def test_dynamic_shared_memory_is_one_buffer_of_the_launchs_size():
    def kernel(w):
        floats = w.dynamic_shared(f32)
        floats[w.lane] = 1.0
        w.sync()
        return w.dynamic_shared(u32)[31 - w.lane] + len(floats)

    assert_array_equal(per_thread(kernel, shared_bytes=128), 0x3F800000 + 32)
    assert fault_of(kernel, 1, 32, shared_bytes=124).thread == (31, 0, 0)


def test_each_lane_has_its_own_local_array():
    def kernel(w):
        table = w.local(5, i32)
        for i in range(5):
            table[i] = w.position * i
        return table[w.position % 5]

    position = np.arange(3 * 40)
    assert_array_equal(per_thread(kernel, grid=3, block=40), position * (position % 5))


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda w, x: x[1.0], TypeError, "must be an integer"),
        (lambda w, x: x[0:4], TypeError, r"\.load"),
        (lambda w, x: x[0, 0], TypeError, "one flat index"),
        (lambda w, x: [*x], TypeError, "iterated"),
        (lambda w, x: x.load(0, 3), ValueError, "not 3 x f32"),
        (lambda w, x: x.load(0, 8), ValueError, "not 8 x f32"),
        (lambda w, x: w.shared(-1, f32), ValueError, "shape"),
        (lambda w, x: [w.shared(2**15, f32) for _ in range(2)], wb.InvalidConfig, "262,144 bytes of shared"),
        (lambda w, x: w.local(4097, f32), wb.InvalidConfig, "16,388 bytes of local"),
    ],
)
def test_misuse_is_explained(misuse, error, message):
    with pytest.raises(error, match=message):
        launch(misuse, 1, 32, np.zeros(8, f32))


def test_a_copy_in_flight_keeps_its_array_alive():
    later = []

    def kernel(w, x):
        w.shared(128, f32).copy_async(4 * w.lane, x, 4 * w.lane, 4)
        w.commit_copies()
        later.extend(np.zeros(512, u8) for _ in range(8))  # NumPy would hand out the freed memory again
        w.wait_copies(0)

    launch(kernel, 1, 32, np.ones(128, f32), check=False)
    assert not np.any(later)


def test_a_numpy_integer_adds_to_a_pointer_from_the_left():
    assert_array_equal(per_thread(lambda w, x: (np.int32(1) + x)[w.lane], np.arange(33)), LANES + 1)
