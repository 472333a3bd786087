import numpy as np
import pytest

import workbench as wb
from workbench.emulator.kernels.matmul.layouts import per_lane
from workbench.emulator.lanes import f16, f32
from workbench.emulator.lanes.tensor_cores import mma
from workbench.plan.fragments import accumulator_fragment, lhs_fragment, rhs_fragment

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
