"""Kernel.from_numba."""

import numpy as np
import pytest

import workbench as wb

pytest.importorskip("numba_cuda")
from numba import cuda, float32


@cuda.jit(device=True)
def squared(x):
    return x * x


@cuda.jit
def blend(x, out, by, shifts, turn):
    row, column = cuda.grid(2)
    if row < x.shape[0]:
        out[row, column] = squared(x[row, column]) * float32(by) + shifts[0] + shifts[1] + turn.imag


@cuda.jit
def reverse(x, wait):
    tile = cuda.shared.array(64, float32)
    tile[cuda.threadIdx.x] = x[cuda.threadIdx.x]
    if wait:
        cuda.syncthreads()
    x[cuda.threadIdx.x] = tile[63 - cuda.threadIdx.x]


@cuda.jit(debug=True, opt=False)
def checked(limit):
    if cuda.threadIdx.x >= limit:
        raise ValueError


@cuda.jit
def mistyped(x):
    x[0] = x


BLEND, REVERSE = map(wb.Kernel.from_numba, (blend, reverse))
X = np.arange(12, dtype="f4").reshape(3, 4)


@pytest.mark.parametrize("x", [X, X.T, X[::-1, 1::2]], ids=["C", "F", "strided"])
def test_arrays_come_with_their_shapes_and_strides(x, compiled_backend):
    out, args = np.empty(x.shape), (np.float16(2), (100, np.float32(0.5)), 3j)
    run = BLEND.launch(1, (8, x.shape[1]), x, wb.Out(out), *args, backend=compiled_backend)
    np.testing.assert_array_equal(out, 2 * x * x + 103.5)
    assert run.kernel == "blend"


def test_a_race_names_its_lines_in_python():
    REVERSE.launch(1, 64, x := np.arange(64, dtype="f4"), True)
    assert x.tolist() == [*range(63, -1, -1)]
    with pytest.raises(wb.KernelFault, match=r"(?s)__syncthreads.*= tile\[63 - ") as raised:
        REVERSE.launch(1, 64, x, False)
    assert raised.value.kind == "race"


def test_an_exception_under_debug_is_a_fault(compiled_backend):
    kernel = wb.Kernel.from_numba(checked)
    with pytest.raises(wb.KernelFault, match="checked raised") as raised:
        kernel.launch(1, 4, 3, backend=compiled_backend)
    assert (raised.value.kind, raised.value.thread) == ("trap", (3, 0, 0))
    kernel.launch(1, 4, 4, backend=compiled_backend)


def test_a_kernel_is_linked_with_the_cuda_that_it_calls(compiled_backend):
    source = cuda.CUSource('extern "C" __device__ int triple(float* out, float x) { *out = 3 * x; return 0; }')
    triple = cuda.declare_device("triple", "float32(float32)", link=source)

    @cuda.jit
    def halves(x):
        x[0] = triple(float32(x[0] * x[1]))

    wb.Kernel.from_numba(halves).launch(1, 1, x := np.array([2, 5], "f2"), backend=compiled_backend)
    assert x.tolist() == [30, 5]


def test_what_cannot_run_is_refused_clearly():
    for function in (squared, reverse.py_func):
        with pytest.raises(TypeError, match=r"a kernel under @cuda\.jit"):
            wb.Kernel.from_numba(function)
    with pytest.raises(TypeError, match=r"reverse\(x, wait\) takes 2 arguments"):
        REVERSE.launch(1, 64, X)
    with pytest.raises(TypeError, match="parameter x takes an array"):
        REVERSE.launch(1, 64, [1.0], True)
    with pytest.raises(wb.CompileError, match="mistyped does not compile"):
        wb.Kernel.from_numba(mistyped).launch(1, 1, X[0])
