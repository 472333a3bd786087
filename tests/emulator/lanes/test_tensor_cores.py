from types import SimpleNamespace

import numpy as np
import pytest

import workbench as wb
from tests.emulator.lanes.support import per_thread
from workbench.core.fragments import accumulator_fragment, lhs_fragment, rhs_fragment
from workbench.emulator.kernels.matmul.layouts import per_lane
from workbench.emulator.lanes import f16, f32, f64, i8, i32
from workbench.emulator.lanes.tensor_cores import mma, wgmma

A, B = np.arange(256).reshape(16, 16).astype(f16) % 7, np.arange(128).reshape(16, 8).astype(f16) % 5


def fragment(w, matrix, layout, count):
    return [matrix[per_lane(layout, w.lane, value)] for value in range(count)]


@wb.Kernel.from_spec
def product(w, a, b, d, *, ROWS=16, STORED=16, LANES=32):
    staged = w.shared((16, 16), f16)
    for i in w.range(w.lane, 16 * ROWS, 32):
        staged[i] = a[i]
    w.sync()
    lhs, rhs = fragment(w, staged, lhs_fragment(16, 2), 8), fragment(w, b, rhs_fragment(2), 4)
    with w.where(w.lane < LANES):
        for value, result in enumerate(mma(lhs, rhs, [w.full(1, f32)] * 4)):
            row, column = per_lane(accumulator_fragment(16), w.lane, value)
            with w.where(row < STORED):
                d[row, column] = result


def run(**constants):
    product.launch(1, 32, A, B, d := np.zeros((16, 8), f32), **constants)
    return d


def test_lanes_pool_their_fragments():
    np.testing.assert_array_equal(run(), A @ B + 1)


def test_an_undefined_row_spoils_that_row_alone():
    np.testing.assert_array_equal(run(ROWS=5, STORED=5)[:5], A[:5] @ B + 1)
    with pytest.raises(wb.KernelFault) as caught:
        run(ROWS=5, STORED=6)
    assert caught.value.kind == "uninitialized"


def test_the_whole_plane_must_take_part():
    with pytest.raises(wb.KernelFault, match="mma"):
        run(LANES=31)


def test_wrong_fragments():
    with pytest.raises(TypeError, match="mma got 4 x f16, 4 x f16, 4 x f32"):
        wb.Kernel.from_spec(lambda w: mma(*([w.zeros(dtype)] * 4 for dtype in (f16, f16, f32)))).launch(1, 32)


def product_of_ones(a_type, b_type, c_type, count, k_major=True):
    def tile(w, lines, dtype):
        shared = w.shared((lines, 32 // np.dtype(dtype).itemsize), dtype)
        for i in w.range(w.lane, shared.size, 32):
            shared[i] = 1
        return SimpleNamespace(shared=shared, K_MAJOR=k_major, address=lambda line, k: line * shared.shape[1] + k)

    def kernel(w):
        return wgmma(tile(w, 16, a_type), tile(w, 2 * count, b_type), [w.zeros(c_type)] * count)[-1]

    return per_thread(kernel)


@pytest.mark.parametrize(("dtype", "sums", "count", "depth"), [(f16, f32, 8, 16), (f32, f32, 128, 8), (i8, i32, 8, 32)])
def test_wgmma_takes_32_bytes_along_k(dtype, sums, count, depth):
    np.testing.assert_array_equal(product_of_ones(dtype, dtype, sums, count), depth)


@pytest.mark.parametrize(
    "operands",
    [
        (f16, f16, f32, 1024),
        (f16, f16, f32, 4),
        (f16, f32, f32, 8),
        (f16, f16, f16, 8),
        (f16, f16, i32, 8),
        (f64, f64, f64, 8),
        (f32, f32, f32, 8, False),
    ],
)
def test_wrong_operands_of_wgmma(operands):
    with pytest.raises(TypeError, match="wgmma got"):
        product_of_ones(*operands)
