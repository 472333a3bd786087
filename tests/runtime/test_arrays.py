import array

import numpy as np
import pytest

import workbench as wb
from workbench.core.dtypes import F16, F32, F64, FLOATS
from workbench.runtime.arrays import as_array
from workbench.testing.assertions import assert_same_bits

VALUES = np.arange(12).reshape(3, 4)


@pytest.fixture
def torch():
    return pytest.importorskip("torch", reason="torch is not installed")


class Tagged(np.ndarray):
    pass


class OnlyDLPack:
    def __init__(self, data):
        self.__dlpack__, self.__dlpack_device__ = data.__dlpack__, data.__dlpack_device__


def off_by_a_byte(values):
    view = np.ndarray(values.shape, values.dtype, bytearray(values.nbytes + 1), offset=1)
    view[...] = values
    return view


def field_of_records(values):
    records = np.zeros(values.shape, [("tag", np.uint8), ("value", values.dtype)])
    records["value"] = values
    return records["value"]


DISGUISES = [
    pytest.param(lambda values: values.astype(values.dtype.newbyteorder()), id="other byte order"),
    pytest.param(lambda values: values.copy().view(Tagged), id="subclass"),
    pytest.param(lambda values: values.copy().view(np.matrix), id="matrix"),
    off_by_a_byte,
    field_of_records,
]


@pytest.mark.parametrize("dtype", [F16, F32], ids=str)
@pytest.mark.parametrize("disguise", DISGUISES)
def test_unusual_arrays_as_inputs_and_outputs(backend, disguise, dtype):
    x, out = disguise(VALUES.astype(dtype)), disguise(np.zeros((3, 3), dtype))
    assert wb.gemv_ordered(x, x.T, out=out, backend=backend) is out
    assert out.tolist() == (VALUES @ VALUES.T).tolist()
    assert x.tolist() == VALUES.tolist()
    assert wb.powi(x, disguise(np.full((3, 4), 2, np.int32)), out=x, backend=backend) is x
    assert x.tolist() == (VALUES**2).tolist()


def test_a_broadcast_array_is_not_expanded_to_swap_its_bytes():
    layout = as_array(np.broadcast_to(np.ones(4, F32.newbyteorder()), (2**40, 4)), "x").layout
    assert (layout.strides, layout.dtype) == ((0, 1), F32)


def test_read_only_inputs(backend):
    x = np.frombuffer(VALUES.astype(F32).tobytes(), F32)
    assert wb.gemv_ordered(x, x, backend=backend) == 506
    assert wb.powi(x, 2, backend=backend).sum() == 506


def test_buffers_and_dlpack_are_written_in_place(backend):
    buffer, data = array.array("d", [2, 3]), np.array([2, 3], F64)
    wb.powi(buffer, 2, out=buffer, backend=backend)
    assert_same_bits(wb.powi(OnlyDLPack(data), 2, backend=backend), np.array(buffer))
    assert buffer.tolist() == [4, 9]


def test_a_view_keeps_its_offset_within_its_base():
    base = np.zeros(64, F16)
    assert [as_array(base[start:], "x").layout.alignment for start in (0, 1, 2, 4, 8)] == [16, 2, 4, 8, 16]


def test_a_power_keeps_its_bases_memory_order():
    assert wb.powi(np.ones((3, 4), F32).T, 2).flags.f_contiguous


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_torch_in_and_torch_out(torch, backend, dtype):
    x = torch.tensor(VALUES).to(getattr(torch, dtype.name))[:, 1:].T
    torch.testing.assert_close(wb.powi(x, torch.tensor(2), backend=backend), x * x, rtol=0, atol=0)
    if dtype != F64:
        torch.testing.assert_close(wb.gemv_ordered([1, 1, 1], x, backend=backend), x.sum(0), rtol=0, atol=0)


def test_a_lazily_negated_tensor(torch):
    x = torch.tensor([1 + 2j, 3 + 4j]).conj().imag
    assert wb.powi(x, 3).tolist() == [-8, -64]


@pytest.mark.parametrize("tracked", ["x", "w", "out"])
def test_a_gradient_is_never_lost_silently(torch, backend, tracked):
    operands = {"x": torch.ones(4), "w": torch.ones(4, 4), "out": torch.zeros(4)}
    operands[tracked].requires_grad_()
    with pytest.raises(ValueError, match=f"{tracked} carries a gradient"):
        wb.gemv_ordered(**operands, backend=backend)
    assert not operands["out"].any()
    with torch.no_grad():
        assert wb.gemv_ordered(**operands, backend=backend).tolist() == [4] * 4


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_forward_gradient_is_never_lost_silently(torch):
    forward_ad = torch.autograd.forward_ad
    with forward_ad.dual_level(), pytest.raises(ValueError, match="x carries a gradient"):
        wb.powi(forward_ad.make_dual(torch.ones(2), torch.ones(2)), 2)


def test_autograd_learns_that_out_was_overwritten(torch):
    saved = torch.ones(4)
    loss = (torch.ones(4, requires_grad=True) * saved).sum()
    wb.powi(saved, 2, out=saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_tensors(torch):
    with torch.inference_mode():
        x = torch.full((2,), 3.0)
        assert wb.powi(x, 2, out=x).tolist() == [9, 9]


def test_tensors_that_cannot_be_read(torch):
    with pytest.raises(TypeError, match="not a dense CPU or CUDA tensor"):
        wb.powi(torch.ones(2).to_sparse(), 2)
    freed = torch.ones(2)
    freed.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match="x has no memory"):
        wb.powi(freed, 2)
    with pytest.raises(TypeError, match="float8_e4m3fn"):
        wb.powi(torch.ones(2).to(torch.float8_e4m3fn), 2)
