"""Reports, warnings and interrupts say what is so."""

import subprocess
import sys
import warnings

import numpy as np
import pytest

import workbench as wb
from tests.helpers import ROOT
from tests.runtime.kernels.support import each_compiler


def report(body, *, size=40, **keywords):
    kernel = wb.Kernel.from_cuda(
        f"__global__ void k(const float* x, float* y, int n) {{ int i = threadIdx.x; {body}; }}"
    )
    x = size if isinstance(size, np.ndarray) else np.ones(size, "f4")
    with pytest.raises(wb.KernelFault) as caught:
        kernel.launch(1, 64, x, np.ones(40, "f4"), 40, **keywords)
    return str(caught.value)


@pytest.mark.parametrize(
    ("body", "says"),
    [
        (
            "y[i] = x[i] + 1",
            "A second fault follows on line 1: out_of_bounds in block (0, 0, 0), thread (40, 0, 0): store",
        ),
        ("float v = x[i]; __syncthreads(); y[i] = v", "A second fault follows"),
        ("atomicAdd(y, x[i])", "The value is used"),
        ("y[i % 8] = x[i]", "The value is used"),
        ('printf("%f", x[i])', "may be printed"),
    ],
)
def test_a_value_that_may_be_used_is_not_called_unused(body, says):
    message = report(body)
    assert says in message
    assert "never used" not in message
    assert "allow=" not in message


def test_a_spec_kernel_without_its_guard_names_both_faults():
    @wb.Kernel.from_spec
    def unguarded(w, x, y):
        y[w.unit] = x[w.unit]

    with pytest.raises(wb.KernelFault, match=r"load of x\[40\].*second fault.*store to y\[40\]"):
        unguarded.launch(1, 64, np.ones(40, "f4"), np.ones(40, "f4"))


@pytest.mark.parametrize(
    ("body", "says"),
    [
        ("y[0] = x[threadIdx.x - 1]", "-1 is 4,294,967,295 as an unsigned integer"),
        ("y[0] = x[(i + 1) * n * 60000000]", "2,400,000,000 overflows an int to -1,894,967,296"),
        ("y[0] = *(const float*)((const char*)x + n * 100000001)", "4,000,000,040 overflows"),
    ],
)
def test_a_wrapped_offset_is_named(body, says):
    assert says in report(body)


@pytest.mark.parametrize("body", ["y[0] = x[i - 1]", "y[0] = x[i + 100000]"])
def test_a_plain_overrun_is_not_called_wrapped(body):
    assert "wrapped" not in report(body)


@each_compiler
def test_the_compilers_warnings_are_shown_once_also_from_the_cache(compiler):
    text = "__device__ int f(int v) { if (v) return v; }\n__global__ void k(int* y) { *y = f(*y); }"
    for _ in range(2):
        with pytest.warns(wb.CompileWarning, match=r"(?s)kernel\.cu\(1\).*missing return.*if \(v\)") as caught:
            wb.Kernel.from_cuda(text, compiler=compiler).launch(1, 1, np.ones(1, "i4"), target="A100")
        assert [warning.filename for warning in caught] == [__file__]


@each_compiler
def test_clean_code_gives_no_warning(compiler):
    text = """#include <cuda/std/cmath>
    struct P { int a; };
    template <int N> __global__ void k(P p, int* y, int n = N) { *y = p.a + n; }"""
    with warnings.catch_warnings(action="error"):
        wb.Kernel.from_cuda(text, "k<2>", compiler=compiler).launch(1, 1, (1,), y := np.ones(1, "i4"))
    assert y == 3


@each_compiler
@pytest.mark.parametrize("name", ["José", "数据 (2)", "it's", 'say "so"', "back\\slash"])
def test_any_path_keeps_its_lines(name, compiler, tmp_path):
    (folder := tmp_path / name).mkdir()
    (folder / "püt.h").write_text("__device__ void put(float* y) {\n  y[threadIdx.x] = 5;\n}")
    (file := folder / f"{name}.cu").write_text('#include "püt.h"\n\n__global__ void k(float* y) { put(y); }', "utf-8")
    with pytest.raises(wb.KernelFault, match=r'(?s)püt\.h", line 2.*y\[threadIdx\.x\] = 5;.*put\(y\);') as caught:
        wb.Kernel.from_cuda(file, compiler=compiler).launch(1, 2, np.zeros(1, "f4"))
    assert caught.value.lines == (3,)


INTERRUPTED = """
import signal, sys
import numpy as np

class Interrupter:
    def find_spec(self, name, *_):
        if name == sys.argv[1]:
            sys.meta_path.remove(self)
            signal.raise_signal(signal.SIGINT)

def launch():
    import workbench as wb
    wb.Kernel.from_cuda("__global__ void k(float* x) { *x += 1; }").launch(1, 1, x := np.zeros(1, "f4"))
    return x[0]

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Interrupter())
try:
    launch()
except KeyboardInterrupt:
    print("interrupted, then", launch())
"""


@pytest.mark.parametrize(
    "module",
    ["numba.core.cpu", "numba.np.arraymath", "workbench.emulator.ptx.instructions.matrices", "workbench.ops.api"],
)
def test_ctrl_c_during_an_import_spares_later_launches(module):
    output = subprocess.check_output([sys.executable, "-c", INTERRUPTED, module], cwd=ROOT, text=True)
    assert output == "interrupted, then 1.0\n"


def test_a_value_that_only_a_later_block_uses_is_not_called_unused():
    kernel = wb.Kernel.from_cuda("""__global__ void k(const volatile float* x, float* y, int n) {
      int i = blockIdx.x * 32 + threadIdx.x;
      float left = x[i - 1], right = x[i + 1];
      y[i] = (i > 0 ? left : 0) + right;
    }""")
    with pytest.raises(wb.KernelFault, match=r"x\[-1\].*In another block.*stored to y\[95\]"):
        kernel.launch(3, 32, np.ones(96, "f4"), np.ones(96, "f4"), 96)
