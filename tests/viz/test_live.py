"""The notebooks' paths that use a GPU."""

import re

import numpy as np
import pytest

import workbench as wb
from tests.viz.support import click, words
from workbench import viz
from workbench.bench import cases, run
from workbench.bench.matmul_cases import TimedMatmul

pytestmark = pytest.mark.gpu


@pytest.fixture
def needs_torch():
    if reason := run.why_no_gpu_suites():
        pytest.skip(reason)


@pytest.mark.parametrize(
    ("suite", "module", "case"),
    [
        ("matmul", run, TimedMatmul(1024, 1024, 1024)),
        ("gemv", cases, cases.TimedGemv(1024, 1024)),
        ("powi", cases, cases.TimedPowi("float32", 3, shape=(1024, 1024))),
    ],
    ids=["matmul", "gemv", "powi"],
)
def test_results_are_measured_and_drawn(needs_torch, suite, module, case, monkeypatch):
    monkeypatch.setattr(module, f"{suite}_families", lambda seed: {suite: [case]})
    results = viz.results.__wrapped__(suite)
    (row,) = results.rows
    assert row.case == str(case)
    assert min(row.product, row.floor, *row.peers.values()) > 0
    assert f"{row.product:,.1f} µs" in words(viz.peers(results))
    assert ("measured here" in words(viz.roofline(results))) == (suite == "matmul")


def test_a_tuning_is_drawn_as_timed():
    a = np.empty((512, 512), "f2")
    names = {name: wb.plan_matmul(a, a, algorithm=name).blueprint for name in ("naive", "simple_mma")}
    tuning = wb.tune(a, a, blueprints=names.values(), progress=False)
    ax = viz.sweep(tuning, names=names)
    assert "timed on this GPU" in ax.get_xlabel()
    assert {label.get_text() for label in ax.get_yticklabels()} == set(names)
    assert [bar.get_width() for bar in ax.patches] == [row.measured for row in tuning.table]


def test_the_check_button_includes_the_gpu():
    blueprint = wb.Blueprint(transposed=True)
    explorer = wb.explore(24, 200, 40, "f32", blueprint=blueprint)
    click(explorer, "Check")
    assert "gpu give the same bits" in explorer.verdict.value


def test_the_time_button_times_it_beside_cublas(needs_torch):
    explorer = wb.explore(512, 512, 512, algorithm="simple_mma")
    click(explorer, "Time on the GPU")
    assert re.search(r"this blueprint: .* TFLOP/s\ncuBLAS: .* TFLOP/s", explorer.verdict.value)
