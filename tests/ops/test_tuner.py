import multiprocessing
import pickle
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from threading import current_thread, main_thread
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

import workbench as wb
from workbench.core.targets import H100
from workbench.gpu.device import why_no_gpu
from workbench.ops import trials, tuner
from workbench.testing.assertions import assert_same_bits

A, B = np.ones((200, 512), "f2"), np.ones((512, 136), "f2")
OWN = [wb.Blueprint(partition=(1, 1, depth)) for depth in (1, 2, 4)]
WITHOUT_A_GPU = pytest.mark.skipif(not why_no_gpu(), reason="this machine has a GPU")


@pytest.fixture
def outcomes(monkeypatch):
    """Stands in for the GPU: each blueprint's time, or what its trial raises."""

    def run(trial, too_late=None):
        if isinstance(outcome := by_blueprint[pickle.loads(pickle.dumps(trial)).blueprint], Exception):
            raise outcome
        return outcome

    monkeypatch.setattr(trials.TunerTrial, "run", run)
    return (by_blueprint := {})


@pytest.fixture
def turns(monkeypatch):
    """Stands in for device 1, an H100 under the driver's name. Lists the device of each turn on it."""
    devices = []

    def gpu(index=1):
        return SimpleNamespace(index=index, target=replace(H100, name="NVIDIA H100 80GB HBM3"))

    def replay(gpu, *_):
        devices.append(gpu.index)
        time.sleep(0.05)
        return 100.0

    for module in (tuner, trials):
        monkeypatch.setattr(module, "get_gpu", gpu)
        monkeypatch.setattr(module, "current_gpu", lambda: gpu(int(current_thread() is main_thread())))
    monkeypatch.setattr(tuner, "why_no_gpu", lambda: None)
    monkeypatch.setattr(trials, "compile_kernel", Mock())
    monkeypatch.setattr(trials, "_operands", Mock(return_value=Mock(sets=2)))
    monkeypatch.setattr(trials, "replay_microseconds", replay)
    return devices


def test_it_ranks_by_the_model_for_a_gpu_that_is_not_here():
    tuning = wb.tune(A, B, target=wb.Target("elsewhere", 80, 20, 100_000), out_dtype="f4")
    assert not tuning.measured
    assert "Ranked by the cost model for elsewhere, and not timed" in str(tuning)
    assert [microseconds for _, microseconds in tuning] == sorted(row.estimate for row in tuning.table)
    assert_same_bits(wb.matmul(A, B, blueprint=tuning.best), np.full((200, 136), 512, "f4"))


@WITHOUT_A_GPU
@pytest.mark.parametrize("workers", [0, 2])
def test_with_no_gpu_the_best_is_the_default(workers):
    with ThreadPoolExecutor(workers or 1) as executor:
        tuning = wb.tune(A, B, executor=executor if workers else None)
    assert why_no_gpu() in tuning.method
    assert tuning.best == wb.plan_matmul(A, B).blueprint
    assert len(tuning.table) > 10


def test_a_wrong_result_is_never_the_best(outcomes):
    outcomes.update(zip(OWN, [9.0, trials.WrongResult("wrong in 2 bytes"), 5.0], strict=True))
    with ThreadPoolExecutor() as executor:
        tuning = wb.tune(A, B, blueprints=OWN, executor=executor)
    assert list(tuning) == [(OWN[2], 5), (OWN[0], 9)]
    assert (tuning.best, tuning.table[-1].failure) == (OWN[2], "wrong in 2 bytes")
    assert "Checked and timed 2 of 3" in str(tuning)


def test_no_trial_passes(outcomes):
    outcomes.update(dict.fromkeys(OWN, trials.WrongResult("wrong in 2 bytes")))
    with ThreadPoolExecutor() as executor, pytest.raises(RuntimeError, match="no blueprint passed"):
        wb.tune(A, B, blueprints=OWN, executor=executor)


def test_a_trial_that_runs_out_of_memory_fails_alone(outcomes):
    outcomes.update(zip(OWN, [9.0, MemoryError("the GPU is out of memory"), 5.0], strict=True))
    with ThreadPoolExecutor() as executor:
        assert wb.tune(A, B, blueprints=OWN, executor=executor).table[-1].failure == "the GPU is out of memory"


def test_a_blueprint_with_python_code_fails_alone(turns):
    tuning = wb.tune(A, B, blueprints=[OWN[0].replace(lhs_loader=lambda unit, task, units, _: unit), OWN[1]])
    assert (tuning.measured, tuning.best) == (True, OWN[1])
    assert "no CUDA twin" in tuning.table[-1].failure


@pytest.mark.parametrize("target", [None, "H100", "sm_90"])
def test_it_times_on_the_callers_gpu_under_any_name(turns, target):
    assert wb.tune(A, B, blueprints=OWN[:1], target=target, seconds=float("inf")).measured
    assert turns == [1]


@pytest.mark.parametrize("own_threads", [False, True])
def test_the_budget_ends_the_search_and_no_result_is_lost(turns, monkeypatch, own_threads):
    monkeypatch.setattr(tuner.os, "cpu_count", lambda: 64)
    many = [OWN[0].replace(global_order_width=width) for width in range(1, 61)]
    with ThreadPoolExecutor(2) as executor:
        tuning = wb.tune(A, B, blueprints=many, executor=None if own_threads else executor, seconds=0)
    assert 1 <= len(list(tuning)) == len(turns) < 30


def test_ctrl_c_ends_the_search(turns, monkeypatch):
    monkeypatch.setattr(tuner.os, "cpu_count", lambda: 64)
    monkeypatch.setattr(tuner.Progress, "update", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        wb.tune(A, B, blueprints=[OWN[0].replace(global_order_width=width) for width in range(1, 61)])
    assert len(turns) < 40


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"seconds": -1}, ValueError, "seconds is -1"),
        ({"blueprints": []}, ValueError, "blueprints is empty"),
        ({"blueprints": ["naive"]}, TypeError, "blueprint is a str"),
        ({"blueprints": [wb.Blueprint(stages=3)]}, wb.InvalidConfig, "one buffer"),
        ({"bias": np.ones(3)}, ValueError, "does not broadcast"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        wb.tune(A, B, **options)


def test_an_empty_product_is_not_timed():
    assert "the result is empty" in wb.tune(A[:0], B).method


@pytest.mark.gpu
def test_it_times_on_a_gpu():
    a, bias = A[::-1, 3:], np.ones(136, "f4")
    tuning = wb.tune(a, B[3:], bias=bias, seconds=2)
    assert tuning.measured
    assert not any(row.failure for row in tuning.table)
    assert (wb.matmul(a, B[3:], bias=bias, blueprint=tuning.best, backend="gpu") == 510).all()


@pytest.mark.gpu
def test_trials_run_in_other_processes():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        assert len(list(wb.tune(A, B, blueprints=OWN, executor=executor, seconds=100))) == len(OWN)


@pytest.mark.gpu
def test_a_trial_notices_a_wrong_result(monkeypatch):
    trial, schedule = trials.TunerTrial(wb.plan_matmul(A, B).inputs, OWN[0], 10), trials._schedule
    assert trial.run() > 0
    monkeypatch.setattr(trials, "_schedule", lambda b, _, gpu: schedule(b, wb.plan_matmul(A[1:], B).inputs, gpu))
    with pytest.raises(trials.WrongResult):
        trial.run()
    trials.release_operands()
