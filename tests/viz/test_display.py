import re

import numpy as np
import pytest
from IPython.core.formatters import DisplayFormatter
from IPython.core.interactiveshell import InteractiveShell

import workbench as wb
from pytest_workbench import require
from tests.viz.support import operands, transpose, transposed
from workbench import viz

MARKUP = "<script>&"


def shown(thing):
    data, _ = DisplayFormatter().format(thing)
    assert data["text/plain"] == repr(thing)
    return data["text/html"]


def test_objects_show_themselves():
    a, b = operands(64, 64, 64, "f4")
    for thing in (
        wb.TiledLayout((2, 2), (2, 2)),
        wb.StageLayout((8, 8), (1, 2), itemsize=2),
        wb.plan_matmul(a, b, algorithm="simple_unit"),
    ):
        assert "<img" in shown(thing)
    for plan in (wb.plan_gemv(a, b), wb.plan_powi(a, 2), wb.plan_matmul(a[:0], b), wb.plan_matmul(a[:, :0], b[:0])):
        assert plan.operation.operation in shown(plan)
    assert re.search(r'stages</td><td[^>]*bold">3<', shown(wb.Blueprint(stages=3)))
    assert re.search(r"background-color[^>]*>992<", shown(transposed()))
    assert "<table" not in shown(transposed(count=False, trace=False))


def test_a_debugger_shows_where_it_is():
    with transpose.debug(1, 1000, *np.zeros((2, 32, 32), "f4"), PITCH=32) as debugger:
        assert "yet to start" in shown(debugger)
        debugger.to_barrier()
        assert "w.sync()" in shown(debugger)
        assert "<img" in shown(debugger)


def test_source_and_names_are_escaped():
    def kernel(w, x):
        x[w.lane] = len("<script>&")

    kernel.__name__ = MARKUP
    launch = wb.Kernel.from_spec(kernel).launch
    with pytest.raises(wb.KernelFault) as caught:
        launch(1, 32, np.zeros(4, "i4"))
    for thing in (caught.value, launch(1, 32, np.zeros(32, "i4"), count=True), wb.Blueprint(lhs_loader=kernel)):
        assert "&lt;script&gt;&amp;" in (html := shown(thing))
        assert MARKUP not in html


def test_hovering_names_the_traces_thread():
    html = shown(viz.hover(transposed(), "tile", "y", warp=3, op="store"))
    assert len(re.findall("<i ", html)) == 64
    assert re.search(r'<i class="t101"[^>]*data-tip="tile\[3, 5\]: warp 3, lane 5"', html)
    assert ".wb-picture:has(.t101:hover) .t101" in html


@pytest.fixture
def shell(tmp_path):
    require("ptx")
    shell = InteractiveShell.instance(ipython_dir=str(tmp_path))
    shell.run_cell("%load_ext workbench").raise_error()
    yield shell
    InteractiveShell.clear_instance()


@pytest.mark.parametrize("options", ["-DSTART=5", "-D START=5 -I include"])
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


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("%%cuda\n__global__ void k() {\n  missing = 1;\n}", r'cell\.cu\(3\): error: identifier "missing"'),
        ("%%cuda\nint x;", "no kernel"),
        ("%%cuda\ntemplate <int N> __global__ void k() {}", "Name an instance"),
        ("%%cuda fast\n__global__ void k() {}", "not 'fast'"),
    ],
)
def test_a_cuda_cells_errors_have_its_lines_and_no_traceback(shell, capsys, cell, message):
    assert isinstance(shell.run_cell(cell).error_in_exec, wb.CompileError)
    assert re.search(message, printed := capsys.readouterr().out)
    assert "Traceback" not in printed
