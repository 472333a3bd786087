"""Device arrays of torch, CuPy and JAX."""

import numpy as np
import pytest

import workbench as wb
from tests.tensors import DEVICE, NEEDS_CUDA, assert_holds, cancelling, to_device, to_host, torch
from workbench.core.dtypes import BF16, F32, bits_type
from workbench.testing.assertions import assert_same_bits
from workbench.testing.cases import GemvCase

pytestmark = NEEDS_CUDA
TYPES = pytest.mark.parametrize("dtype", [BF16, F32], ids=str)


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy", reason="CuPy is not installed")


@pytest.fixture
def jax(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # else it takes most of the card
    jax = pytest.importorskip("jax", reason="JAX is not installed")
    if jax.default_backend() != "gpu":
        pytest.skip("JAX was installed without CUDA")
    return jax


def assert_round_trip(dtype, send, kind, fetch):
    x, w = GemvCase(dtype.name, (2, 64), (64, 24)).arrays()
    n = np.arange(64, dtype=np.int32) % 9 - 4
    for operation, a, b in ((wb.gemv_ordered, x, w), (wb.powi, x, n)):
        for _ in range(2):  # the second call may be a replay
            result = operation(send(a), send(b))
            assert isinstance(result, kind)
            assert_same_bits(fetch(result), operation(a, b))


@TYPES
def test_torch(dtype):
    assert_round_trip(dtype, to_device, torch.Tensor, to_host)
    assert wb.powi(to_device(np.ones(4, dtype)), 2).is_cuda


@TYPES
def test_cupy(cupy, dtype):
    assert_round_trip(
        dtype,
        lambda array: cupy.asarray(array.view(bits_type(array.dtype))).view(array.dtype),
        cupy.ndarray,
        lambda array: array.view(bits_type(array.dtype)).get().view(array.dtype),
    )


@TYPES
def test_jax(jax, dtype):
    assert_round_trip(dtype, jax.numpy.asarray, jax.Array, np.asarray)


def test_a_jax_array_is_immutable(jax):
    x = jax.numpy.full(4, 3, np.float32)
    with pytest.raises(ValueError, match="read-only"):
        wb.powi(x, 2, out=x)
    assert x.tolist() == [3] * 4


def test_reversed_cupy_views(cupy):
    x = cupy.asarray(np.arange(12, dtype=F32).reshape(3, 4))
    assert wb.gemv_ordered(x[:, ::-1], [1, 0, 0, 0]).tolist() == [3, 7, 11]
    wb.powi(x[0], 2, out=x[0, ::-1])
    assert x.get()[0].tolist() == [9, 4, 1, 0]


def test_two_libraries_in_one_call(cupy):
    x, w = torch.ones(8, device=DEVICE), cupy.asarray(np.ones((8, 2), F32))
    assert_holds(wb.gemv_ordered(x, w), np.full(2, 8, F32))


def test_device_arrays_are_not_copied():
    x, w = cancelling(1, 2048, 2048)
    out = x.new_empty(1, 2048)
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    for _ in range(2):
        wb.gemv_ordered(x, w, out=out)
        wb.powi(w, 1, out=w)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
    assert_holds(out, wb.gemv_ordered(x, w, warps=4))


@pytest.mark.parametrize("on_host", ["x", "w", "out"])
def test_mixed_devices_are_refused(on_host):
    operands = {"x": torch.ones(4), "w": torch.ones(4, 4), "out": torch.zeros(4)}
    operands = {name: tensor if name == on_host else tensor.to(DEVICE) for name, tensor in operands.items()}
    with pytest.raises(ValueError, match=f"{on_host} is on the host"):
        wb.gemv_ordered(**operands)
    assert not operands["out"].any()


def test_the_spec_backend_on_device_tensors():
    x, w = cancelling(2, 64, 24)
    result = wb.gemv_ordered(x, w, backend="spec")
    assert result.device == x.device
    assert_holds(result, wb.gemv_ordered(x, w))
    memory = torch.arange(8.0, device=DEVICE)
    wb.powi(memory[:4], 2, out=memory[1::2], backend="spec")
    assert memory.tolist() == [0, 0, 2, 1, 4, 4, 6, 9]


def test_the_gpu_backend_on_host_arrays():
    x, w = cancelling(2, 64, 24)
    result = wb.gemv_ordered(x.cpu(), w.cpu(), backend="gpu")
    assert result.is_cpu
    assert_holds(result, wb.gemv_ordered(x, w))
    assert_holds(result, wb.gemv_ordered(to_host(x), to_host(w), backend="gpu"))


def test_empty_and_0_d_tensors():
    for _ in range(2):
        assert wb.powi(torch.ones(0, 3, device=DEVICE), 2).shape == (0, 3)
        assert wb.powi(torch.tensor(3.0, device=DEVICE), 2).item() == 9
        assert wb.gemv_ordered(torch.ones(0, device=DEVICE), torch.ones(0, 2, device=DEVICE)).tolist() == [0, 0]
