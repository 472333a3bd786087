"""A kernel that has been lowered before is neither parsed nor lowered, and behaves the same."""

import gc
from types import SimpleNamespace

import numpy as np
import pytest

import workbench as wb
from pytest_workbench import require
from workbench.emulator.ptx import outlines, saving, spares
from workbench.emulator.ptx.micro_ops import MicroOp
from workbench.emulator.ptx.resident import Resident
from workbench.emulator.ptx.syntax import Instruction

SOURCE = """
#include <stdio.h>
__device__ int table[3] = {5, 6, 7};
__noinline__ __device__ int twice(int x) { return 2 * x; }
__global__ void k(int* y, int at) {
  __shared__ int tile[32];
  tile[threadIdx.x] = twice(table[threadIdx.x]++);
  __syncthreads();
  if (!threadIdx.x) printf("%d\\n", table[1]);
  y[threadIdx.x + at] = tile[2 - threadIdx.x];
}"""


@pytest.fixture
def work(tmp_path, monkeypatch):
    """Lists the parsing and lowering that is done."""
    require("ptx")
    monkeypatch.setenv("WORKBENCH_CACHE_DIR", str(tmp_path))
    done = []
    for module, name in ((outlines, "parse"), (saving, "lower")):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *args, f=function: done.append(f.__name__) or f(*args))
    return done


def test_a_saved_program_has_its_own_variables_and_explains_a_fault(work, capsys):
    reports = []
    for expected in (["parse", "lower"], []):
        work.clear()
        outlines._parsed.cache_clear()
        kernel = wb.Kernel.from_cuda(SOURCE)
        kernel.launch(1, 3, y := np.zeros(3, "i4"), 0)
        assert (y.tolist(), capsys.readouterr().out, work) == ([14, 12, 10], "7\n", expected)
        with pytest.raises(wb.KernelFault, match="out_of_bounds") as caught:
            kernel.launch(1, 3, y, 1)
        reports.append((str(caught.value), capsys.readouterr().out))
    assert reports[0] == reports[1]


def test_a_program_whose_native_code_is_gone_is_lowered_again(work, monkeypatch):
    wb.Kernel.from_cuda(SOURCE).launch(1, 3, np.zeros(3, "i4"), 0)
    monkeypatch.setattr(saving, "linking", SimpleNamespace(load=lambda name: None, LOADED=saving.linking.LOADED))
    wb.Kernel.from_cuda(SOURCE).launch(1, 3, y := np.zeros(3, "i4"), 0)
    assert (y.tolist(), work.count("lower")) == ([14, 12, 10], 2)


def test_many_live_kernels_keep_only_a_few_kernels_syntax_and_registers(work, monkeypatch):
    def counts():
        gc.collect()
        kinds = [*map(type, gc.get_objects())]
        return np.array([kinds.count(kind) for kind in (Instruction, MicroOp, Resident)])

    def launched(number):
        source = f"__global__ void k(float* x) {{ {'*x = *x * *x + 1;' * 300} x[1] = {number}; }}"
        (kernel := wb.Kernel.from_cuda(source)).launch(1, 1, np.zeros(2, "f4"))
        return kernel

    monkeypatch.setattr(spares, "_MOST_KEPT", 2)
    kernels, before = [*map(launched, range(6))], counts()
    kernels += map(launched, range(6, 12))
    assert (counts() - before <= [50, 0, 0]).all()
