"""What a user sees when a kernel faults or is interrupted."""

import _thread
import itertools
import signal
import traceback

import numpy as np
import pytest

import workbench as wb
from pytest_workbench import require

RACY = """__global__ void racy(int* x) {
  x[0] = threadIdx.x;
}"""
BARRIER = "__global__ void wait() { __syncthreads(); }"
ENDLESS = """__global__ void endless(volatile int* x) {
  x[1] = 0;
  for (;;) x[2] = x[2] + 1;
}"""


def functions_in(error):
    return [frame.name for frame in traceback.extract_tb(error.__traceback__)][1:]


def test_a_fault_has_none_of_our_frames():
    require("ptx")
    kernel = wb.Kernel.from_cuda(RACY)
    for launch in (kernel.launch, lambda *args: kernel.debug(*args).finish()):
        with pytest.raises(wb.KernelFault, match="race") as caught:
            launch(1, 64, np.zeros(1, "i4"))
        assert set(functions_in(caught.value)) <= {"<lambda>"}
        assert len("".join(traceback.format_exception(caught.value)).splitlines()) < 12


def test_a_spec_kernels_own_frame_stays():
    @wb.Kernel.from_spec
    def overrun(w, x):
        x[w.lane] = 1

    with pytest.raises(wb.KernelFault) as caught:
        overrun.launch(1, 32, np.zeros(4, "i4"))
    assert functions_in(caught.value) == ["overrun"]


@pytest.mark.parametrize("check", [True, False])
def test_an_interrupt_names_the_kernels_line(check, monkeypatch, request):
    require("ptx")
    from workbench.emulator.ptx import executor

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    spend, calls = executor.Execution._show_progress, itertools.count()
    monkeypatch.setattr(
        executor.Execution, "_show_progress", lambda *x: _thread.interrupt_main() if next(calls) else spend(*x)
    )
    with pytest.raises(KeyboardInterrupt) as caught:
        wb.Kernel.from_cuda(ENDLESS).launch(1, 1, np.zeros(3, "i4"), check=check)
    assert "line 3, in endless\n    for (;;)" in caught.value.__notes__[0]
    assert set(functions_in(caught.value)) <= {"<lambda>"}


def test_a_fault_names_the_users_loader_and_its_flaw():
    def forgetful(thread, task, threads, slots):
        return thread * (slots // threads)

    a = np.ones((32, 32), "f4")
    with pytest.raises(wb.KernelFault, match=r"Your lhs_loader, forgetful, fills slot 0 of 128 2 times\.") as caught:
        wb.matmul(a, a, blueprint=wb.Blueprint(partition=(1, 1, 4), lhs_loader=forgetful), check=True)
    assert functions_in(caught.value) == []


def test_the_debugger_says_when_a_line_is_the_ptxs():
    require("ptx")
    ptx = "\n".join(line for line in wb.Kernel.from_cuda(BARRIER).ptx.splitlines() if ".loc" not in line)
    with wb.Kernel.from_ptx(ptx).debug(1, 32) as debugger:
        debugger.to_barrier()
        assert debugger.file == "PTX"
        assert "bar.sync" in ptx.splitlines()[debugger.line - 1]
        assert f"line {debugger.line} of the PTX" in repr(debugger)
