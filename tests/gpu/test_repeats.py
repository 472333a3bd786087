"""A user's launch that is repeated skips its checks. It must still do what the first one would."""

import numpy as np
import pytest

import workbench as wb
from workbench.runtime.kernels import compiled

torch, triton, tl = map(pytest.importorskip, ("torch", "triton", "triton.language"))
pytestmark = pytest.mark.gpu

SOURCE = """
__constant__ float bias;
__global__ void scale(const float* x, float* y, float by, int n, bool negate = false) {
  if (threadIdx.x < n) y[threadIdx.x] = (negate ? -by : by) * x[threadIdx.x] + bias;
}"""
STEP = tl.constexpr(1)


@triton.jit
def shifted(x, y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, tl.load(x + at, at < n) + STEP, at < n)


@pytest.fixture
def full_launches(monkeypatch):
    calls, launch = [], compiled.launch
    monkeypatch.setattr(compiled, "launch", lambda *args: calls.append(0) or launch(*args))
    return calls


def ramp(n=64):
    return torch.arange(n, dtype=torch.float32, device="cuda")


def warmed():
    kernel = wb.Kernel.from_cuda(SOURCE)
    for _ in range(3):
        kernel.launch(1, 64, ramp(), ramp(), 2.0, 64)
    return kernel


def test_a_repeat_takes_new_arrays_numbers_and_variables(full_launches):
    kernel = warmed()
    full_launches.clear()
    kernel.variables["bias"] = 1
    kernel.launch(1, 64, ramp(40), y := ramp(50), 0.1, 40)
    assert torch.allclose(y, torch.cat([0.1 * ramp(40) + 1, ramp(50)[40:]]))
    assert (y._version, full_launches) == (1, [])


def test_a_repeat_refuses_what_the_first_launch_would():
    kernel = warmed()
    for x, n, error in [
        (ramp().double(), 64, "holds f64"),
        (ramp(128)[::2], 64, "not contiguous"),
        (ramp().requires_grad_(), 64, "gradient"),
        (ramp().cpu(), 64, "Move them together"),
        (ramp(), 2**31, "outside its range"),
    ]:
        with pytest.raises((TypeError, ValueError), match=error):
            kernel.launch(1, 64, x, ramp(), 2.0, n)


def test_numbers_that_the_quick_path_cannot_pack():
    kernel = warmed()
    for by, negate in [(1e300, False), *[(2.0, True)] * 3, (2.0, False), *[(3, True)] * 3, (4, True)]:
        kernel.launch(1, 64, ramp() + 1, y := ramp(), by, 64, negate)
        assert y[0].item() == (-1) ** negate * (by if by < 9 else np.inf)


def test_a_repeat_follows_the_stream_into_a_graph():
    kernel, graph, x, y = warmed(), torch.cuda.CUDAGraph(), ramp(), ramp()
    with torch.cuda.graph(graph):
        kernel.launch(1, 64, x, y, 3.0, 64)
    assert y.equal(x)
    del kernel
    graph.replay()
    assert y.equal(3 * x)


def test_cupy_arrays(full_launches):
    cupy, kernel = pytest.importorskip("cupy"), wb.Kernel.from_cuda(SOURCE)
    for by in range(5):
        kernel.launch(1, 64, x := cupy.ones(64, "f4"), y := cupy.zeros(64, "f4"), np.float32(by), np.int32(64), False)
        assert (y == by * x).all()
    assert len(full_launches) == 2


@pytest.mark.parametrize("by_function", [False, True])
def test_triton_repeats_only_what_it_would_compile_alike(full_launches, monkeypatch, by_function):
    kernel = wb.Kernel.from_triton(shifted)

    def check(n, start=0, block=512):
        grid = (lambda meta: (triton.cdiv(meta["n"], meta["BLOCK"]),)) if by_function else (triton.cdiv(n, block),)
        kernel.launch(grid, x := ramp(2000)[start:], y := -ramp(2000), n, BLOCK=block)
        assert y.equal(torch.cat([x[:n] + STEP.value, -ramp(2000)[n:]]))

    for n in (16, 32, 48, 64):
        check(n)
    assert len(full_launches) == 2
    for case in [(1,), (17,), (32, 1), (32, 0, 256), (1024,)] * 3:
        check(*case)
    monkeypatch.setitem(globals(), "STEP", tl.constexpr(5))
    check(64)
