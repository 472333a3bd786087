"""A numba-cuda project's tests. All of these pass under --emulate."""

import numpy as np
import pytest
import torch
from numba import cuda, guvectorize, vectorize

import workbench as wb

pytestmark = pytest.mark.filterwarnings("ignore:Grid size", "ignore:Host array")
PAIR = np.dtype([("count", "i2"), ("weight", "f8")], align=True)


@cuda.jit
def add_one(x, y):
    at = cuda.grid(1)
    if at < x.size:
        y[at] = x[at] + 1


def test_device_arrays_are_numbas_own():
    x = cuda.to_device(host := np.arange(12.0).reshape(3, 4))
    assert isinstance(x, cuda.devicearray.DeviceNDArray)
    x[1:, ::2] = -1
    host[1:, ::2] = -1
    np.testing.assert_array_equal(x.T.copy_to_host(), host.T)
    add_one[1, 32](x[::-1, 1], cuda.Out(column := np.empty(3)))
    assert column.tolist() == [10, 6, 2]


def test_a_view_is_bounded_and_a_new_array_is_undefined():
    x = cuda.to_device(np.zeros(8))
    with pytest.raises(wb.KernelFault, match=r"(?s)out_of_bounds.*y\[4\].*launched from.*check_numba.py"):
        add_one[1, 32](x, cuda.device_array(8)[:4])
    with pytest.raises(wb.KernelFault, match=r"uninitialized.*x\[0\]"):
        add_one[1, 32](cuda.device_array(8), x)


def test_a_copy_defines_just_what_it_copies_from_defined_bytes():
    like_poison, y = np.full(4, 0xCD, "u1"), cuda.device_array(8, "u1")
    add_one[1, 4](cuda.to_device(like_poison), y)
    (half := cuda.device_array(8, "u1"))[:4].copy_to_device(like_poison)
    (copied := cuda.to_device(np.zeros(8, "u1"))).copy_to_device(half)
    add_one[1, 4](copied, y)
    assert y[:4].copy_to_host().tolist() == [0xCE] * 4
    with pytest.raises(wb.KernelFault, match=r"uninitialized.*x\[4\]"):
        add_one[1, 8](copied, y)


def test_ufuncs_and_reductions():
    @vectorize(["float32(float32, float32)"], target="cuda")
    def hypotenuse(a, b):
        return (a * a + b * b) ** 0.5

    @guvectorize(["void(int64[:], int64[:])"], "(n)->()", target="cuda")
    def row_sums(row, out):
        out[0] = 0
        for value in row:
            out[0] += value

    assert hypotenuse(np.array([3, 0], "f4"), np.float32(4)).tolist() == [5, 4]
    assert row_sums(np.arange(6).reshape(2, 3)).tolist() == [3, 12]
    assert cuda.reduce(lambda a, b: a + b)(np.arange(1000)) == 499_500


def test_records_and_a_captured_array():
    table = cuda.to_device(np.array([0.5, 2.0]))

    @cuda.jit
    def weigh(pair):
        pair.weight = table[pair.count]

    weigh[1, 1]((pairs := np.array([(1, 0)], PAIR))[0])
    assert pairs.tolist() == [(1, 2.0)]


def test_a_grid_synchronises():
    @cuda.jit("void(int32[::1])")
    def rotate(x):
        at = cuda.grid(1)
        value = x[(at + 32) % x.size]
        cuda.cg.this_grid().sync()
        x[at] = value

    rotate[3, 32](x := np.arange(96, dtype="i4"))
    np.testing.assert_array_equal(x, np.roll(np.arange(96), -32))
    (compiled,) = rotate.overloads.values()
    assert compiled.max_cooperative_grid_blocks(1024) == 2 * 132


def test_an_exception_under_debug_is_the_kernels_own():
    @cuda.jit(debug=True, opt=False)
    def require(limit):
        if cuda.threadIdx.x >= limit:
            raise KeyError("too far")

    with pytest.raises(KeyError, match=r"check_numba.py, line \d+, tid=\[0, 0, 3\].*too far"):
        require[1, 4](3)
    require[1, 4](4)


@pytest.mark.parametrize("waits", [True, False])
def test_streams_must_be_ordered(waits):
    first, second, event = cuda.stream(), cuda.stream(), cuda.event()
    x, y = cuda.to_device(np.zeros(4), first), cuda.device_array(4)
    add_one[1, 4, first](x, y)
    if waits:
        event.record(first)
        event.wait(second)
        assert y.copy_to_host(stream=second).tolist() == [1] * 4
    else:
        with pytest.raises(wb.KernelFault, match=r"a copy reads.*races with the kernel add_one"):
            y.copy_to_host(stream=second)
    cuda.synchronize()


def test_memory_that_the_host_shares():
    x, y = cuda.managed_array(4), cuda.mapped_array(4)
    x[:] = 2
    add_one[1, 4](x, y)
    cuda.synchronize()
    assert y.tolist() == [3] * 4


def test_tensors_go_both_ways():
    x, y = torch.arange(8.0, device="cuda"), cuda.device_array(4, "f4")
    add_one[1, 4](x[::2], y)
    add_one[1, 4](y, cuda.as_cuda_array(x)[4:])
    assert x.tolist() == [0, 1, 2, 3, 2, 4, 6, 8]
    assert torch.as_tensor(y, device="cuda").mul_(2).is_cuda
    assert y.copy_to_host().tolist() == [2, 6, 10, 14]
    with pytest.raises(TypeError, match="on the host"):
        add_one[1, 4](x.cpu(), x)


def test_a_call_that_is_not_modelled_is_named():
    with pytest.raises(wb.Unavailable, match="cuIpcGetMemHandle"):
        cuda.device_array(1).get_ipc_handle()
