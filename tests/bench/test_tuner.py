import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest

import workbench as wb
from workbench.bench import trials, tuner
from workbench.gpu.runtime import why_no_gpu
from workbench.testing.assertions import assert_same_bits

A, B = np.ones((200, 512), "f2"), np.ones((512, 136), "f2")
OWN = [wb.Blueprint(partition=(1, 1, depth)) for depth in (1, 2, 4)]
WITHOUT_A_GPU = pytest.mark.skipif(not why_no_gpu(), reason="this machine has a GPU")


@pytest.fixture
def outcomes(monkeypatch):
    """Stands in for the GPU: each blueprint's time, or what its trial raises."""

    def run(trial):
        if isinstance(outcome := by_blueprint[pickle.loads(pickle.dumps(trial)).blueprint], Exception):
            raise outcome
        return outcome

    monkeypatch.setattr(trials.Trial, "run", run)
    return (by_blueprint := {})


def test_it_ranks_by_the_model_for_a_gpu_that_is_not_here():
    tuning = wb.tune(A, B, target=wb.Target("elsewhere", 80, 20, 100_000), out_dtype="f4")
    assert not tuning.measured
    assert "Ranked by the cost model for elsewhere, and not timed" in str(tuning)
    assert [time for _, time in tuning] == sorted(row.estimate for row in tuning.table)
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


def test_the_budget_ends_the_search_after_the_first_trial(outcomes, monkeypatch):
    outcomes.update(dict.fromkeys(OWN, 1.0))
    monkeypatch.setattr(tuner, "monotonic", iter(range(0, 1000, 10)).__next__)
    with ThreadPoolExecutor() as executor:
        assert len(list(wb.tune(A, B, blueprints=OWN, executor=executor, seconds=5))) == 1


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
    trial, schedule = trials.Trial(wb.plan_matmul(A, B).inputs, OWN[0], 10), trials._schedule
    assert trial.run() > 0
    monkeypatch.setattr(trials, "_schedule", lambda b, _, gpu: schedule(b, wb.plan_matmul(A[1:], B).inputs, gpu))
    with pytest.raises(trials.WrongResult):
        trial.run()
    trials.release_operands()
