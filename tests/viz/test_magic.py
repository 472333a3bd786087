import re

import numpy as np
import pytest

import workbench as wb
from pytest_workbench import require
from tests.helpers import stored_by

STORE = "%%cuda\n__global__ void {}(int* x) {{ *x = {}; }}"


@pytest.fixture(autouse=True)
def needs_a_compiler():
    require("ptx")


@pytest.mark.parametrize("options", ["-DSTART=5", "-D START=5 -I include -arch sm_80 -std c++17"])
def test_a_cuda_cell_defines_its_kernels(shell, options):
    cell = """ "twice=scale<int, 2>"
    namespace own { __global__ void lambda(int* x) { x[threadIdx.x] = START; } }
    template <class T, int N> __global__ void scale(T* x) {
      x[threadIdx.x] *= N;
    }"""
    shell.run_cell(f"%%cuda {options}{cell}").raise_error()
    x = np.zeros(4, "i4")
    shell.user_ns["lambda_"].launch(1, 4, x)
    shell.user_ns["twice"].launch(1, 4, x)
    assert x.tolist() == [10] * 4
    with pytest.raises(wb.KernelFault, match=r"x\[threadIdx.x\] \*= N") as caught:
        shell.user_ns["twice"].launch(1, 5, x)
    assert caught.value.lines == (4,)
    assert (".target sm_80" in shell.user_ns["twice"].ptx) == ("sm_80" in options)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("%%cuda\n__global__ void k() {\n  missing = 1;\n}", r'cell\.cu\(3\): error: identifier "missing"'),
        ("%%cuda\nint x;", "no kernel"),
        ("\n\n%%cuda\n__global__ void k() {\n  missing = 1;\n}", r"cell\.cu\(5\): error"),
        ("%%cuda\n__global__ void k(int) {} __global__ void k(float) {}", "k is ambiguous"),
        ("%%cuda fast\n__global__ void k() {}", "not 'fast'"),
    ],
)
def test_a_cuda_cells_errors_have_its_lines_and_no_traceback(shell, capsys, cell, message):
    assert isinstance(shell.run_cell(cell).error_in_exec, wb.CompileError)
    assert re.search(message, printed := capsys.readouterr().out)
    assert "Traceback" not in printed


def test_a_cell_that_fails_leaves_no_old_kernel_bound(shell, capsys):
    for name in ("kept", "edited"):
        shell.run_cell(STORE.format(name, 1)).raise_error()
    assert not shell.run_cell(STORE.format("edited", "kept(missing)")).success
    assert "No longer defined: edited." in capsys.readouterr().out
    assert shell.user_ns.keys() & {"kept", "edited"} == {"kept"}


def test_a_renamed_kernel_loses_its_old_name(shell, capsys):
    for name in ("before", "after"):
        shell.run_cell(STORE.format(name, 1), cell_id="one").raise_error()
    assert shell.user_ns.keys() & {"before", "after"} == {"after"}
    assert "No longer defined: before." in capsys.readouterr().out


def test_no_kernel_is_skipped_in_silence(shell, capsys):
    cell = """%%cuda "whole=overloaded(int*)"
    __global__ void overloaded(int* x) { *x = 1; }
    __global__ void overloaded(float* x) { *x = 2; }
    namespace a { __global__ void twin() {} }
    namespace b { __global__ void twin() {} }
    template <int A, int B = 3> __global__ void generic(int* x) { *x = 10 * A + B; }"""
    shell.run_cell(cell).raise_error()
    printed, names = capsys.readouterr().out, shell.user_ns
    assert "overloaded is ambiguous. Name overloaded(float*), as in" in printed
    assert "twin is ambiguous. Name a::twin and b::twin" in printed
    assert (stored_by(names["whole"]), stored_by(names["generic"].instance(A=4))) == (1, 43)
    with pytest.raises(TypeError, match=r"generic.instance\(A=..., B=...\)"):
        names["generic"].launch(1, 1, np.zeros(1, "i4"))
    with pytest.raises(TypeError, match="needs a value for its template parameter A"):
        names["generic"].instance(B=1)
