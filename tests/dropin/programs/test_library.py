import subprocess
import sys

import numpy as np
import pytest

import workbench as wb
from tests.dropin.programs.support import SOURCES, line_of
from tests.helpers import ROOT
from tests.runtime.kernels.support import needs_nvcc

pytestmark = needs_nvcc


@pytest.fixture(scope="module")
def library():
    return wb.Library(SOURCES / "launchers.cu", ["-O2"])


@pytest.fixture
def scale(library):
    return library["ops::scale<float>"]


@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("double", np.float64)])
def test_a_launcher_works_on_arrays(library, name, dtype):
    x, y = np.arange(70, dtype=dtype), np.empty(70, dtype)
    assert library[f"ops::scale<{name}>"](x, wb.Out(y), 1.5, x.size, None) is None
    assert np.array_equal(y, 1.5 * x)


def test_a_launcher_works_on_tensors(scale):
    x = pytest.importorskip("torch").ones(3)
    scale(x, x, 2, 3, None)
    assert x.tolist() == [2, 2, 2]


def test_host_code_reaches_the_arrays_too(library):
    assert library.last_doubled(np.float32([1, 21]), 2) == 42
    rows = [np.zeros(1, np.float16), np.zeros(1, np.float16)]
    library.set_on_host(rows, 2)
    assert [row[0] for row in rows] == [1, 2]


@pytest.mark.parametrize("n", [1, 2])
def test_a_timing_loop_runs_only_until_its_state_comes_round_again(library, n):
    launches = library._server.context.ledger.findings.launches
    for feeds_back, expected, runs in ((False, 6, 5), (True, 6**8, 17)):
        launches.clear()
        assert library.in_rounds(8, n, n, feeds_back) == expected
        assert launches.total() == runs


def test_what_a_timing_loop_never_writes_stays_undefined(library):
    with pytest.raises(wb.KernelFault, match="uninitialized"):
        library.in_rounds(8, 1, 2, False)


def test_numbers_arrive_in_registers_and_on_the_stack(library):
    assert library.weigh(-1, 0.5, -3, 2**40, True, 2**31, -7, 2, 0.25, *[1] * 6, 3, 4) == 2**40 + 2**31 + 4316.75


def test_a_kernels_fault_is_raised_and_the_library_stays_usable(scale):
    x = np.ones(4, np.float32)
    with pytest.raises(wb.KernelFault, match=r"(?s)store to y\[3\].*It was launched at:.*scale_kernel<<<"):
        scale(x, np.ones(3, np.float32), 2, 4, None)
    scale(x, x, 2, 4, None)
    assert x.tolist() == [2] * 4


def test_an_output_is_undefined_until_written(scale):
    x, y = np.ones(4, np.float32), np.ones(4, np.float32)
    scale(x, wb.Out(y), 2, 3, None)
    scale(y, x, 2, 3, None)
    with pytest.raises(wb.KernelFault, match="uninitialized"):
        scale(y, x, 2, 4, None)


def test_a_copy_is_bounded_by_the_array(library):
    with pytest.raises(wb.HostFault, match="cudaMemcpy reads 4 bytes at byte 8 of host, which has 8") as raised:
        library.last_doubled(np.float32([1, 2]), 3)
    assert raised.value.kind == "out_of_bounds"


def test_a_failed_launch_that_the_code_ignores_is_raised(scale):
    with pytest.raises(wb.InvalidConfig, match=r"the launch of scale_kernel fails: grid\.x is 0"):
        scale(None, None, 1, 0, None)


@pytest.mark.parametrize(
    ("how", "error", "text"),
    [
        (0, wb.HostFault, f"exit: .*exit\\(3\\).*{line_of('launchers.cu', 'leaves')}"),
        (1, wb.HostFault, "exception: .*a tantrum"),
        (2, wb.Unavailable, "does not model cudaDestroyTextureObject"),
        (3, wb.HostFault, f"crash: .*SIGSEGV.*{line_of('launchers.cu', 'crashes')}"),
    ],
)
def test_python_outlives_the_host_code(library, how, error, text):
    with pytest.raises(error, match=f"(?s){text}"):
        library.leave(how, None)
    assert library.leave(3, np.int32([8])) == 8


def test_python_ends_cleanly_although_the_library_calls_cuda_after_it(library):
    script = f"import workbench as wb; kept = wb.Library({str(SOURCES / 'launchers.cu')!r}, ['-O2'])"
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_wrong_call_is_refused(library, scale):
    x = np.ones(4, np.float32)
    with pytest.raises(TypeError, match=r"scale\(x, y, factor, n, stream\) takes 5 arguments"):
        scale(x, x)
    with pytest.raises(TypeError, match=r"parameter y .* its array holds f64"):
        scale(x, np.ones(4), 1, 4, None)
    with pytest.raises(KeyError, match="several functions"):
        library["ops::scale"]
    with pytest.raises(AttributeError, match="exports no host function scale_kernel"):
        library.scale_kernel()
    with pytest.raises(wb.Unavailable, match="grid of by_value is a struct"):
        library.by_value(1)


def test_a_large_files_kernels_are_read_one_at_a_time_unless_they_share_something(monkeypatch):
    monkeypatch.setattr("workbench.dropin.programs.context._SPLIT_ABOVE", 0)
    library, x = wb.Library(SOURCES / "split.cu"), np.array([1, 10, 3, 4], "i4")
    library.run_all(x)
    assert x.tolist() == [2, 10, 7, 8]
    functions = library._server.context.functions.values()
    assert [each.symbol for each in functions if each.code.module is not each.unit.module] == ["plain"]
    with pytest.raises(wb.KernelFault, match=r"(?s)x > 0.*// insists.*doubled"):
        library.run_all(np.zeros(4, "i4"))
