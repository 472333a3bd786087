"""The assertions on users' kernels."""

import functools
import importlib

import numpy as np
import pytest
from hypothesis import given, settings

import workbench as wb
from pytest_workbench import require
from workbench import testing
from workbench.emulator.sanitizer import monitor
from workbench.runtime.backends import why_unavailable
from workbench.testing import Call, InOut, assert_backends_agree, assert_matches

SOURCE = """\
__global__ void add(const float* x, const float* y, float* z, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) z[i] = x[i] + y[i];
  if (i == WRONG) z[i] = -1;
}
__global__ void accumulate(float* total, const float* x) {
  atomicAdd(total, x[threadIdx.x]);
}
__global__ void transpose(const float* x, float* y) {
  __shared__ float tile[32][PITCH];
  tile[threadIdx.y][threadIdx.x] = x[32 * threadIdx.y + threadIdx.x];
  __syncthreads();
  y[32 * threadIdx.y + threadIdx.x] = tile[threadIdx.x][threadIdx.y];
}
__global__ void gather(const float* x, float* y, int first, int step) {
  y[threadIdx.x] = x[first + step * threadIdx.x];
}"""
X = np.arange(100, dtype="f4")


@functools.cache
def cuda(name, wrong=-1, pitch=32):
    require("ptx")
    return wb.Kernel.from_cuda(SOURCE, name, options=[f"-DWRONG={wrong}", f"-DPITCH={pitch}"])


@wb.Kernel.from_spec
def spec_add(w, x, y, z, n):
    with w.where(w.position < n):
        z[w.position] = x[w.position] + y[w.position]


def adding(kernel, x=X, n=None, **keywords):
    return Call(kernel, -(-x.size // 32), 32, x, x, wb.Out(np.zeros_like(x)), n or x.size, **keywords)


def failure(assertion, *args, **keywords):
    with pytest.raises(AssertionError) as raised:
        assertion(*args, **keywords)
    return str(raised.value)


@settings(max_examples=15)
@given(x=testing.arrays("f4", testing.extents(200, tile=32)), seed=testing.schedules())
def test_a_right_kernel_matches_its_spec_and_numpy(compiled_backend, x, seed):
    call = adding(cuda("add"), x, backend=compiled_backend, seed=seed)
    for reference in (spec_add, adding(spec_add, x), np.add):
        assert_matches(call, reference)
    assert_backends_agree(call, spec=spec_add)


def test_a_failure_names_the_element_its_bits_and_its_last_writer(compiled_backend):
    assert failure(assert_matches, adding(cuda("add", 70), backend=compiled_backend), spec_add).splitlines() == [
        f"1 of 100 elements differ. At [70], add on {compiled_backend} has -1.0 (0xbf800000) and spec_add on spec has "
        "140.0 (0x430c0000).",
        "On ptx, z[70] was last written by block (2, 0, 0), thread (6, 0, 0):",
        '  File "kernel.cu", line 4, in add',
        "    if (i == WRONG) z[i] = -1;",
        "On spec, z[70] was last written by block (2, 0, 0), thread (6, 0, 0):",
        f'  File "{__file__}", line {spec_add.function.__code__.co_firstlineno + 3}, in spec_add',
        "    z[w.position] = x[w.position] + y[w.position]",
    ]


def test_the_writer_is_found_in_a_launch_too_long_to_trace(monkeypatch):
    monkeypatch.setattr(monitor, "MAX_TRACE", 64)
    call = adding(cuda("add", 70), seed=3)
    with pytest.raises(wb.Unavailable, match="a trace holds at most"):
        call.run(trace=True)
    assert "by block (2, 0, 0), thread (6, 0, 0)" in failure(assert_matches, call, np.add, ulps=4)
    assert "by block (2, 0, 0), thread (6, 0, 0)" in failure(assert_backends_agree, call, spec=spec_add)


def test_an_element_that_both_twins_leave_out_shows(compiled_backend):
    told = failure(assert_matches, adding(cuda("add"), n=97, backend=compiled_backend), spec_add)
    assert "left 3 of 100 elements of an output unwritten, from [97] on" in told
    assert told.endswith("On ptx, no thread wrote z[97].")


def test_a_result_may_look_like_poison():
    half = np.full(4, 0xCDCDCDCD, "u4").view("f4") / 2
    assert_matches(adding(spec_add, half), np.add)


def test_an_array_that_is_updated_must_be_marked_and_is_put_back():
    total, x = np.ones(1, "f4"), X[:32]
    assert_matches(Call(cuda("accumulate"), 1, 32, InOut(total), x), lambda total, x: total + x.sum())
    assert_matches(Call(cuda("accumulate"), 1, 32, InOut(total), x), [497])
    assert total == 1
    with pytest.raises(ValueError, match="this call of accumulate has no output"):
        Call(cuda("accumulate"), 1, 32, total, x).outputs()
    told = failure(Call(cuda("accumulate"), 1, 32, total, InOut(x)).outputs)
    assert "total[0] was last written by block (0, 0, 0), thread (31, 0, 0)" in told
    assert "put it in testing.InOut" in told
    assert total == 1


def test_views_aliases_and_other_byte_orders():
    @wb.Kernel.from_spec
    def square(w, x, y):
        y[w.unit * y.strides[0]] = x[w.unit * x.strides[0]] * x[w.unit * x.strides[0]]

    view, swapped = testing.View(steps=(-2,), offset=1).of(X[:8]), X[:8].astype(">f4")
    assert_matches(Call(square, 1, 8, wb.Strided(view), InOut(wb.Strided(view))), np.multiply)
    assert_matches(Call(square, 1, 8, swapped, y=wb.Out(swapped.copy())), np.square)
    told = failure(assert_matches, Call(square, 1, 8, X[:8], wb.Out(wb.Strided(view))), np.negative)
    assert "At [1]" in told
    assert "thread (1, 0, 0)" in told
    assert view.tolist() == swapped.tolist() == [*range(8)]


def test_a_triton_kernel():
    pytest.importorskip("triton", reason="Triton is not installed")
    kernel = wb.Kernel.from_triton(importlib.import_module("tests.emulator.sanitizer.tritons").drain)
    x = np.arange(1, 129, dtype="i4")
    call = Call(kernel, 2, InOut(x), wb.Out(np.empty_like(x)), SIZE=64, ATOMIC=False)
    assert_matches(call, lambda x: (0 * x, x))
    assert "tl.store(" in failure(assert_matches, call, lambda x: (0 * x, -x))
    first, second, *_ = kernel.function.arg_names
    backwards = {second: wb.Out(np.empty_like(x)), first: InOut(x)}
    assert_matches(Call(kernel, 2, **backwards, SIZE=64, ATOMIC=False), lambda x: (0 * x, x))


def test_a_function_of_the_backend_is_compared_too():
    require("ptx")
    assert_backends_agree(lambda backend: wb.powi(X, 3, backend=backend))
    assert "ptx has 1.0" in failure(assert_backends_agree, lambda backend: np.float32(backend != "spec"))


@pytest.mark.skipif(not why_unavailable("gpu"), reason="there is a GPU to compare with")
def test_one_backend_does_not_agree_with_itself():
    with pytest.raises(wb.Unavailable, match=r"nothing to compare ptx with: .* Pass spec="):
        assert_backends_agree(adding(cuda("add")))


def test_bank_conflicts_are_named_by_line():
    def transposing(pitch):
        return Call(cuda("transpose", pitch=pitch), 1, (32, 32), np.ones(1024, "f4"), wb.Out(np.empty(1024, "f4")))

    testing.assert_no_bank_conflicts(transposing(33))
    testing.assert_no_bank_conflicts(transposing(32), allow=[13])
    for subject in (transposing(32), transposing(32).run(count=True)):
        assert failure(testing.assert_no_bank_conflicts, subject).startswith(
            "transpose, line 13: 32 shared load requests have 992 bank conflicts.\n    y[32 * threadIdx.y"
        )


@pytest.mark.parametrize(("first", "step", "moved"), [(0, 1, 0), (1, 1, 0), (31, -1, 0), (0, 0, 0), (0, 2, 256)])
def test_coalescing_forgives_offsets_and_no_stride(first, step, moved):
    call = Call(cuda("gather"), 1, 32, X, wb.Out(np.empty(32, "f4")), first, step)
    if moved:
        assert f"line 16: 1 global load requests move {moved} bytes for 128" in failure(testing.assert_coalesced, call)
    else:
        testing.assert_coalesced(call)


def test_the_costs_of_a_plan():
    a = np.ones((64, 64), "f2")
    swizzled = wb.plan_matmul(a, a, algorithm="simple_mma")
    plain = wb.plan_matmul(a, a, blueprint=swizzled.blueprint.replace(lhs_swizzle=0))
    testing.assert_no_bank_conflicts(swizzled.inspect(a, a, trace=False))
    assert "bank conflicts" in failure(testing.assert_no_bank_conflicts, plain.inspect(a, a, trace=False))


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: Call(spec_add.function, 1, 32), "a Call takes a wb.Kernel"),
        (lambda: assert_matches(spec_add, np.add), r"Pass testing.Call\(kernel"),
        (lambda: assert_matches(adding(spec_add), lambda x, y: None), "has 1 outputs, but the reference gave 0"),
        (lambda: assert_matches(adding(spec_add), lambda x, y, z, n: x), "gets the call's 2 arrays"),
        (lambda: testing.assert_coalesced(wb.plan_powi(X, 2)), "a Plan has no counters"),
        (lambda: assert_backends_agree(lambda backend: None), "returned nothing to compare"),
        (lambda: assert_backends_agree(lambda backend: X, spec=spec_add), "spec= goes with a testing.Call"),
    ],
)
def test_misuse_is_explained(misuse, message):
    with pytest.raises(TypeError, match=message):
        misuse()


def test_an_unwritten_output_is_found_when_another_goes_by_keyword():
    def half_done(w, y, z):
        z[w.unit] = 1

    y, z = wb.Out(np.empty(8, "f4")), wb.Out(np.empty(8, "f4"))
    call = Call(wb.Kernel.from_spec(half_done), 1, 8, y, z=z)
    assert "left 8 of 8 elements of an output unwritten" in failure(call.outputs)
