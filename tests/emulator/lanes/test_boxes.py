import numpy as np
import pytest

import workbench as wb
from tests.emulator.lanes.support import fault_of, launch
from workbench.core.tensor_maps import swizzled
from workbench.emulator.lanes import f32

X = np.arange(20 * 40, dtype="f4").reshape(20, 40)


@wb.Kernel.from_spec
def fetch(w, tensor, out, row, column, start=0, *, WAITS=True):
    tile, full = w.shared(2 * 256, f32), w.mbarrier(1)
    with w.where(w.unit == 0):
        full.arrive(1024)
        tensor.load_box(tile, start, (row, column), full)
    if WAITS:
        full.wait(0)
    out[w.unit] = tile[w.unit]


def fetched(*corner, swizzle=None, **options):
    fetch.launch(
        1, 256, wb.TensorMap(X, (8, 32), swizzle=swizzle), wb.Out(out := np.empty(256, "f4")), *corner, **options
    )
    return out


@pytest.mark.parametrize("swizzle", [None, 128])
@pytest.mark.parametrize("corner", [(3, 4), (16, 24), (-2, -4), (40, 0)])
def test_a_box_is_clipped_and_swizzled(corner, swizzle):
    row, column = (32 + at for at in corner)
    expected = np.pad(X, 32)[row : row + 8, column : column + 32].ravel()
    np.testing.assert_array_equal(
        fetched(*corner, swizzle=swizzle)[swizzled(4 * np.arange(256), swizzle or 0) // 4], expected
    )


@pytest.mark.parametrize(
    ("corner", "options", "kind"),
    [
        ((0, 0), {"WAITS": False}, "race"),
        ((0, 1), {}, "misaligned"),
        ((0, 0, 4), {}, "misaligned"),
        ((0, 0, 288), {}, "out_of_bounds"),
    ],
)
def test_faults(corner, options, kind):
    with pytest.raises(wb.KernelFault) as caught:
        fetched(*corner, **options)
    assert caught.value.kind == kind


def test_a_short_row_is_bounded_where_the_swizzle_puts_it():
    def kernel(w, tensor, *, SIZE):
        tile, full = w.shared(SIZE, f32), w.mbarrier(1)
        full.arrive(16)
        tensor.load_box(tile, 32, (0, 0), full)  # goes to tile[36:40]
        full.wait(0)

    tensor = wb.TensorMap(X, (1, 4), swizzle=128)
    launch(kernel, 1, 1, tensor, SIZE=40)
    assert fault_of(kernel, 1, 1, tensor, SIZE=36).kind == "out_of_bounds"
