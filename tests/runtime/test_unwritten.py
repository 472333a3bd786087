"""What a launch leaves unwritten in a `wb.Out` stays undefined, until something writes it."""

import functools

import numpy as np
import pytest

import workbench as wb

SOURCE = """
template <class T> __global__ void produce(T* t, int first, int stop) {
  for (int i = first + threadIdx.x; i < stop; i += 32) t[i] = T(1);
}
template <class T> __global__ void consume(const T* t, T* y, int n) {
  for (int i = threadIdx.x; i < n; i += 32) y[i] = t[i] + T(1);
}"""
TYPES = {"f4": "float", "u1": "unsigned char", "i2": "short", "f8": "double"}


@functools.cache
def kernel(name, dtype):
    return wb.Kernel.from_cuda(SOURCE, f"{name}<{TYPES[dtype]}>")


def produced(stop, size=32, dtype="f4", **keywords):
    kernel("produce", dtype).launch(1, 32, wb.Out(t := np.zeros(size, dtype)), 0, stop, **keywords)
    return t


def is_undefined(t, dtype="f4"):
    try:
        kernel("consume", dtype).launch(1, 32, t, np.zeros(len(t), dtype), len(t))
    except wb.KernelFault as fault:
        message = str(fault)
    else:
        return False
    assert message.startswith("uninitialized")
    assert "An earlier launch" in message
    return True


@pytest.mark.parametrize("dtype", TYPES)
def test_one_unwritten_element_is_found_however_it_is_viewed(dtype):
    t = produced(31, dtype=dtype)
    assert [is_undefined(view, dtype) for view in (t, t[:31], t[31:], t)] == [True, False, True, True]


@pytest.mark.parametrize("dtype", TYPES)
def test_the_host_can_define_it(dtype):
    t = produced(28, dtype=dtype)
    t[28:] = 3
    assert not is_undefined(t, dtype)


def test_the_host_defines_only_what_it_writes():
    t = produced(29)
    t[0], t[29], t[31] = 5, 6, 7
    assert [is_undefined(t[at : at + 1]) for at in (0, 29, 30, 31)] == [False, False, True, False]


@pytest.mark.parametrize("dtype", TYPES)
def test_the_host_may_store_the_poisons_own_bytes(dtype):
    t = produced(16, dtype=dtype)
    t.view("u1")[:] = t.view("u1")[-1]
    assert not is_undefined(t, dtype)


@pytest.mark.parametrize("dtype", ["u1", "i2"])
def test_random_narrow_data_raises_no_alarm(dtype):
    t = produced(1, 200_000, dtype)
    t.view("u1")[:] = np.random.default_rng(0).integers(0, 256, t.nbytes)
    assert not is_undefined(t, dtype)


@pytest.mark.parametrize("check", [True, False])
def test_a_later_launch_can_define_it(check):
    t = produced(10)
    kernel("produce", "f4").launch(1, 32, t, 10, 30, check=check)
    assert [is_undefined(t[:30]), is_undefined(t)] == [False, True]


def test_it_is_found_after_an_unchecked_launch_and_after_a_gpu(compiled_backend):
    assert is_undefined(produced(31, check=False, backend=compiled_backend))
    assert not is_undefined(produced(32, check=False, backend=compiled_backend))


def test_it_is_found_far_into_a_large_array():
    t = produced(600_000, 600_001)
    assert [is_undefined(t[599_000:600_000]), is_undefined(t[599_000:])] == [False, True]


def test_a_new_array_in_the_same_memory_is_defined():
    poison = produced(0).copy()
    assert not any(is_undefined(poison.copy()) for _ in range(4))


def test_spec_kernels_and_the_shipped_operations_share_it():
    @wb.Kernel.from_spec
    def every_other(w, t):
        t[4 * w.unit] = 1

    every_other.launch(1, 8, wb.Out(wb.Strided((t := np.zeros(32, "f4"))[::2])))
    assert [is_undefined(t[at : at + 1]) for at in range(4)] == [False, False, True, False]
    for backend in ("spec", "ptx"):
        with pytest.raises(wb.KernelFault, match="uninitialized"):
            wb.powi(t, 2, backend=backend, check=True)


def test_it_survives_a_trip_between_libraries_and_a_copy_for_byte_order():
    torch = pytest.importorskip("torch")
    assert is_undefined(torch.from_numpy(produced(31)))
    tensor, swapped = torch.zeros(32), np.zeros(32, ">f4")
    for t in (tensor, swapped):
        kernel("produce", "f4").launch(1, 32, wb.Out(t), 0, 31)
    assert [is_undefined(t) for t in (tensor.numpy(), tensor[:31], swapped, swapped[:31])] == [True, False] * 2
