import pickle

import numpy as np
import pytest

import workbench as wb
from pytest_workbench import require
from tests.runtime import pickled_kernels


def copy_of(kernel):
    return pickle.loads(pickle.dumps(kernel))


def test_a_cuda_kernel_keeps_its_options_and_assigned_variables():
    require("ptx")
    kernel = wb.Kernel.from_cuda("__device__ int v; __global__ void k(int* y) { *y = v + N; }", options=["-DN=3"])
    kernel.variables["v"] = 4
    copy_of(kernel).launch(1, 1, y := np.zeros(1, "i4"))
    copy_of(wb.Kernel.from_ptx(kernel.ptx, "k")).launch(1, 1, z := np.zeros(1, "i4"))
    assert (y[0], z[0]) == (7, 3)


@pytest.mark.parametrize("kernel", [wb.Kernel.from_spec(pickled_kernels.plain), pickled_kernels.decorated])
def test_a_spec_kernel(kernel):
    copy_of(kernel).launch(1, 32, y := np.zeros(32, "i4"))
    assert y.tolist() == [*range(32)]


def test_a_triton_kernel():
    pytest.importorskip("triton")
    from workbench.bench.triton_add import add

    copy_of(wb.Kernel.from_triton(add)).launch(1, x := np.ones(4, "f4"), x, z := np.zeros(4, "f4"), 4, BLOCK=4)
    assert z.tolist() == [2] * 4
