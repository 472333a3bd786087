"""A call that repeats an earlier one skips its checks. Each test first makes that earlier call."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import workbench as wb
from tests.tensors import DEVICE, NEEDS_CUDA, assert_holds, cancelling, shifted, to_host, torch

pytestmark = NEEDS_CUDA


def operands(seed=0):
    x, w = cancelling(1, 256, 256, seed=seed)
    return x, w, torch.full_like(x, torch.nan)


@pytest.fixture(params=["prepared", "function"])
def gemv(request):
    x, w, out = operands()
    call = wb.plan_gemv(x, w) if request.param == "prepared" else wb.gemv_ordered
    call(x, w)
    call(x, w, out=out)
    return call


@pytest.fixture(params=["prepared", "function"])
def powi(request):
    x = torch.ones(2**20, device=DEVICE)
    call = wb.plan_powi(x, 1) if request.param == "prepared" else wb.powi
    call(x, 1, out=torch.empty_like(x))
    return call


def assert_right(gemv, x, w, out):
    expected = wb.gemv_ordered(to_host(x), to_host(w))
    assert_holds(gemv(x, w), expected)
    assert gemv(x, w, out=out) is out
    assert_holds(out, expected)


def test_new_addresses(gemv):
    for x, w, out in [operands(seed) for seed in (1, 2, 3)]:
        assert_right(gemv, x, w, out)


@pytest.mark.parametrize("position", range(3))
def test_a_misaligned_view(gemv, position):
    for elements in (4, 1, 3, 0):
        tensors = list(operands(elements))
        tensors[position] = shifted(tensors[position], elements)
        assert_right(gemv, *tensors)


def test_other_strides(gemv):
    x, w, out = operands(1)
    assert_right(gemv, x, w.contiguous(), out)
    memory = x.new_zeros(1, 512)
    assert_right(gemv, x, w, memory[:, ::2])
    assert not memory[:, 1::2].any()


def test_out_overlapping_an_input(gemv):
    for overlapping in (lambda x, w: x, lambda x, w: x.view(1, 256), lambda x, w: w.T[-1:]):
        x, w, _ = operands(1)
        assert_right(gemv, x, w, overlapping(x, w))


@pytest.mark.parametrize(("source", "target"), [(0, 0), (0, 4), (4, 0), (0, 2**19), (0, 2**20 - 4), (0, 2**20)])
def test_out_overlapping_the_base(powi, source, target):
    memory = torch.arange(2.0**21, device=DEVICE) % 1001
    expected = memory.clone()
    expected[target:][: 2**20] = memory[source:][: 2**20].square()
    powi(memory[source:][: 2**20], 2, out=memory[target:][: 2**20])
    assert_holds(memory, expected)


def test_other_scalars(powi):
    x, out = torch.full((2**20,), -2.0, device=DEVICE), torch.empty(2**20, device=DEVICE)
    for exponent, expected in [
        (3, -8),
        (-1, -0.5),
        (2**32, torch.inf),
        (-(2**32), 0),
        (2**64 - 1, -torch.inf),
        (1, -2),
    ]:
        assert powi(x, exponent, out=out)[-1].item() == expected
    for equal_to_one in (True, 1.0):
        with pytest.raises(TypeError, match="exponent is"):
            powi(x, equal_to_one, out=out)


def test_other_threads(gemv):
    def results(tensors):
        x, w, out = tensors
        return [gemv(x, w, out=out).clone() for _ in range(200)]

    work = [operands(seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        for (x, w, _), made in zip(work, pool.map(results, work), strict=True):
            assert_holds(torch.cat(made), wb.gemv_ordered(to_host(x), to_host(w)).repeat(200, axis=0))


def test_grad_mode_switched_on_later(gemv):
    x, w, out = operands()
    w.requires_grad_()
    for _ in range(2):
        assert gemv(x, w).requires_grad
        with pytest.raises(ValueError, match="w carries a gradient"):
            gemv(x, w, out=out)
        with torch.no_grad():
            assert_right(gemv, x, w, out)


def test_the_version_of_out_rises(gemv):
    x, w, out = operands()
    versions = [out._version, *(gemv(x, w, out=out)._version for _ in range(3))]
    assert versions == sorted(set(versions))


def test_bad_input_is_still_refused(gemv):
    x, w, out = operands()
    with pytest.raises(TypeError, match="out is f16"):
        gemv(x, w, out=out.half())
    with pytest.raises(ValueError, match="out is on the host"):
        gemv(x, w, out=out.cpu())
    with pytest.raises(ValueError, match="unknown backend"):
        gemv(x, w, out=out, backend="cuda")
    assert out.isnan().all()


@pytest.mark.parametrize("prepared", [True, False])
def test_matmul_with_other_biases(prepared):
    a, b = cancelling(64, 256, 64)
    bias = torch.randn(64, 64, device=DEVICE).bfloat16()
    call = wb.plan_matmul(a, b, bias=bias) if prepared else wb.matmul
    out = call(a, b, bias=bias)
    call(a, b, bias=bias, out=out)
    for other in (2 * bias, shifted(bias, 1), bias.T, bias[0].expand(64, 64), out, out.T):
        expected = wb.matmul(to_host(a), to_host(b), bias=to_host(other))
        assert_holds(call(a, b, bias=other), expected)
        assert_holds(call(a, b, bias=other, out=out), expected)
    for number in (1, 2, 2.5):
        assert_holds(wb.matmul(a, b, bias=number), wb.matmul(to_host(a), to_host(b), bias=number))
    assert_holds(wb.matmul(a, b, out_dtype=torch.float32), wb.matmul(to_host(a), to_host(b), out_dtype="f32"))
