"""`viz.judge` and `wb.explore_kernel`."""

import html

import numpy as np
import pytest
from IPython.display import display

import workbench as wb
from pytest_workbench import require
from tests.viz.support import click, tips, transpose
from workbench import viz
from workbench.testing import Call

X = np.arange(1024, dtype="f4").reshape(32, 32)
TRANSPOSE = """
#ifndef SYNC
#define SYNC 1
#endif
#define WIDTH 32
template <class T, int PAD = 0> __global__ void transpose(const T* x, T* y) {
  __shared__ T tile[32][WIDTH + PAD];
  for (int row = threadIdx.y; row < 32; row += blockDim.y) tile[row][threadIdx.x] = x[32 * row + threadIdx.x];
  if (SYNC) __syncthreads();
  for (int row = threadIdx.y; row < 32; row += blockDim.y) y[32 * row + threadIdx.x] = tile[threadIdx.x][row];
}"""


def out():
    return wb.Out(np.empty_like(X))


@wb.Kernel.from_spec
def copy(w, x, y, *, STRIDE=1, COUNT=1024):
    at = w.position * STRIDE % 1024 + w.position * STRIDE // 1024
    with w.where(at < COUNT):
        y[at] = x[at]


@pytest.mark.parametrize(
    ("kernel", "constants", "expected", "failed", "words"),
    [
        (transpose, {"PITCH": 33}, X.T, None, "result: as expected"),
        (transpose, {"PITCH": 32}, X.T, "bank conflicts", "992 bank conflicts"),
        (transpose, {"PITCH": 33}, X, "result", "992 of 1,024 elements"),
        (transpose, {"PITCH": 16}, X.T, "sanitizer", "out_of_bounds"),
        (copy, {"STRIDE": 32}, X, "coalescing", "move 32,768 bytes for 4,096"),
        (copy, {"COUNT": 1000}, X, "result", "left 24 of 1,024 elements"),
    ],
)
def test_a_verdict_names_what_is_wrong(kernel, constants, expected, failed, words, published):
    verdict = viz.judge(Call(kernel, 1, 1024, X, out(), **constants), expected)
    assert (bool(verdict), verdict.summary) == (not failed, f"Not passed: {failed}" if failed else "Passed")
    assert words in repr(verdict)
    display(verdict)
    assert any("image/png" in output for output in published) == (failed != "sanitizer")


def test_a_cuda_kernel_is_explored_by_template_argument_macro_and_block():
    require("ptx")
    kernel, choices = wb.Kernel.from_cuda(TRANSPOSE, "transpose<float>"), {"PAD": [0, 1], "SYNC": [1, 0], "rows": [8]}
    explorer = wb.explore_kernel(kernel, 1, lambda rows: (32, rows), X, out(), choices=choices, expected=X.T)
    assert "Not passed: bank conflicts" in explorer.page.html
    assert "x[9, 3]: warp 1, lane 3" in tips(explorer.page)
    explorer.controls["SYNC"].value = "0"
    assert "race in block" in explorer.page.html
    click(explorer, "Try every setting")
    assert "1 of 4 settings pass" in explorer.verdict.value
    direct = wb.Kernel.from_cuda(TRANSPOSE, "transpose<float, 0>").launch(1, (32, 8), X, out(), count=True)
    assert explorer.tried["0", "1", "8"][::2][:2] == [f"{direct.counters['instructions']:,}", "992"]
    assert explorer.tried["1", "1", "8"][-1] == "Passed"

    refused = wb.explore_kernel(kernel, 1, 32, X, out(), choices={"WIDTH": [64]})
    assert "Put that line inside #ifndef WIDTH" in refused.page.html


def test_a_triton_kernel_is_explored_by_constexpr_and_warps():
    triton = pytest.importorskip("triton", reason="Triton is an extra")
    import triton.language as tl

    @triton.jit
    def double(x, y, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(y + at, 2 * tl.load(x + at))

    kernel, choices = wb.Kernel.from_triton(double), {"BLOCK": [256, 2048], "num_warps": [2]}
    grid = lambda meta: (triton.cdiv(1024, meta["BLOCK"]),)  # noqa: E731
    explorer = wb.explore_kernel(kernel, grid, X, out(), choices=choices, expected=2 * X)
    assert "grid (4, 1, 1), block (64, 1, 1)" in explorer.page.html
    assert explorer.judge()
    explorer.set(BLOCK=2048)
    assert "out_of_bounds" in explorer.page.html


def test_a_spec_kernel_is_explored_by_its_constants_and_names_stay_text():
    explorer = wb.explore_kernel(transpose, 1, 1024, X, out(), choices={"PITCH": [33, "<i>"]})
    assert explorer.judge().summary == "Passed"
    with pytest.raises(wb.InvalidConfig, match="choice='PITH' is not known"):
        explorer.judge(PITH=32)
    explorer.set(PITCH="<i>")
    assert "does not work" in explorer.page.html
    explorer.set(PITCH=33)
    assert html.escape("<i>") in explorer.page.html
    assert "<i>" not in explorer.page.html


@pytest.mark.parametrize(
    ("kernel", "choices", "message"),
    [
        (transpose, {"PITH": [32]}, "nothing reads the choice PITH"),
        (transpose, {"PITCH": 32}, "List one value or more"),
        (transpose, [32, 33], "choices maps names to their values"),
        (print, {"PITCH": [32]}, "takes a wb.Kernel"),
    ],
)
def test_wrong_choices_are_errors(kernel, choices, message):
    with pytest.raises((TypeError, ValueError), match=message):
        wb.explore_kernel(kernel, 1, 1024, X, out(), choices=choices)
