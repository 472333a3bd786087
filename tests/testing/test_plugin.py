"""The plugin, in suites of its own."""

import enum

import pytest

from workbench.gpu import device
from workbench.runtime import backends

SUITE = """
import pytest

def test_each(backend):
    assert backend in ("spec", "ptx", "gpu")

@pytest.mark.gpu
def test_marked():
    pass
"""
Status = enum.IntEnum("Status", {"CUDA_ERROR_ILLEGAL_ADDRESS": 700})


def test_without_a_gpu_its_tests_are_skipped_or_fail(suite, monkeypatch):
    monkeypatch.setattr(backends, "why_unavailable", {"gpu": "it is away"}.get)
    suite.makepyfile(SUITE)
    result = suite.runpytest("-rs", "--strict-markers")
    result.assert_outcomes(passed=2, skipped=2)
    result.stdout.fnmatch_lines(["SKIPPED [[]2] *backend 'gpu' is unavailable: it is away"])
    result = suite.runpytest("--require-gpu")
    result.assert_outcomes(passed=2, errors=2)
    result.stdout.fnmatch_lines(["--require-gpu is given, but backend 'gpu' is unavailable: it is away"])
    suite.runpytest("--require-gpu", "-m", "not gpu").assert_outcomes(passed=2, deselected=2)


def test_under_xdist(suite, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    pytest.importorskip("xdist", reason="pytest-xdist is not installed")
    suite.makepyfile(SUITE)
    result = suite.runpytest_subprocess("-p", "xdist.plugin", "-n", "2", "--require-gpu", "-k", "not ptx")
    result.assert_outcomes(passed=1, errors=2)


def test_another_suite_loads_nothing_and_keeps_its_own_marker(suite):
    suite.makeini("[pytest]\nmarkers = gpu: any maker's")
    suite.makepyfile("""
        import sys, pytest

        @pytest.mark.gpu
        def test_light():
            assert not {"workbench", "numpy", "hypothesis"} & set(sys.modules)
    """)
    suite.runpytest_subprocess().assert_outcomes(passed=1)


def test_a_slow_first_example_trips_only_a_deadline_of_the_tests_own(suite):
    suite.makepyfile("""
        import time, workbench
        from hypothesis import given, settings, strategies as st

        settings.register_profile("strict", deadline=1, max_examples=1, database=None)
        settings.load_profile("strict")

        @given(st.none())
        def test_default(_):
            time.sleep(0.01)

        @settings(deadline=2)
        @given(st.none())
        def test_with_a_backend(backend, _):
            time.sleep(0.01)

        @settings(deadline=2)
        @given(st.none())
        def test_own(_):
            time.sleep(0.01)
    """)
    result = suite.runpytest_subprocess("-p", "_hypothesis_pytestplugin", "-k", "not ptx and not gpu")
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(["E *DeadlineExceeded*", "FAILED *test_own*"])


def test_a_fault_fails_its_own_test_and_spares_the_rest(suite, monkeypatch):
    class Faulted:
        def wait_for(self, stream):
            device.checked((Status.CUDA_ERROR_ILLEGAL_ADDRESS,))

    monkeypatch.setattr(backends, "why_unavailable", lambda backend: None)
    monkeypatch.setattr(device, "current_gpu", Faulted)
    suite.makepyfile(SUITE)
    result = suite.runpytest("-rs")
    result.assert_outcomes(passed=2, failed=1, skipped=1)
    result.stdout.fnmatch_lines(
        ["E *ILLEGAL_ADDRESS: *context is lost*backend='ptx'*", "*lost to a fault in *test_each*"]
    )


@pytest.mark.gpu
def test_a_fault_on_a_gpu_says_that_the_context_is_lost(suite):
    suite.makepyfile("""
        import pytest, workbench as wb

        @pytest.mark.gpu
        @pytest.mark.parametrize("attempt", [1, 2])
        def test_null(attempt):
            wb.Kernel.from_cuda("__global__ void store(int* p) { *p = 1; }").launch(1, 1, None, backend="gpu")
    """)
    result = suite.runpytest_subprocess("-rs")
    result.assert_outcomes(failed=1, skipped=1)
    result.stdout.fnmatch_lines(["E *context is lost*backend='ptx'*", "*lost to a fault in *test_null*"])
