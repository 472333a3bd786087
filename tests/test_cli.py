import functools
import os
import re
from unittest.mock import Mock

import pytest

from workbench.bench import results, run
from workbench.cli import main
from workbench.core.errors import Unavailable
from workbench.emulator.kernels import gemv, naive, powi
from workbench.runtime import backends
from workbench.runtime.backends import BACKENDS, why_unavailable
from workbench.testing import verify


def test_verify_passes_and_names_what_it_left_out(capsys):
    assert main(["verify", "--examples", "12", "--jobs", "1"]) == 0
    report = capsys.readouterr().out
    for operation in verify.OPERATIONS:
        assert re.search(rf"{operation} .* spec, .*exact oracle .* ok", report)
    for backend in BACKENDS:
        assert (f"{backend} was not tested: " in report) == bool(why_unavailable(backend))


def test_verify_spreads_over_processes(capsys, monkeypatch):
    monkeypatch.setattr(verify, "BATCH", 8)
    assert main(["verify", "--examples", "9", "--jobs", "2"]) == 0
    assert "FAILED" not in capsys.readouterr().out


def with_half_the_chains(kernel):
    @functools.wraps(kernel)
    def mutant(*args, WIDTH, **constants):
        kernel(*args, WIDTH=max(WIDTH // 2, 1), **constants)

    return mutant


def failure_report(capsys, monkeypatch, operation):
    monkeypatch.setattr(verify, "OPERATIONS", {operation: verify.OPERATIONS[operation]})
    monkeypatch.setattr(verify, "BACKENDS", ["spec"])
    assert main(["verify", "--jobs", "1"]) == 1
    report = capsys.readouterr().out
    assert re.search(f"{operation} .*FAILED", report)
    assert "Smallest case found: " in report
    return report


@pytest.mark.parametrize(
    ("kernels", "symptom"),
    [
        ([(naive, "naive")], "naive on spec has"),
        ([(naive, "naive"), (gemv, "gemv_ordered")], "by exact arithmetic in order"),
    ],
    ids=["one kernel", "all kernels alike"],
)
def test_verify_catches_a_changed_order(capsys, monkeypatch, kernels, symptom):
    for module, name in kernels:
        monkeypatch.setattr(module, name, with_half_the_chains(getattr(module, name)))
    assert symptom in failure_report(capsys, monkeypatch, "gemv_ordered")


def test_verify_catches_a_loss_of_precision(capsys, monkeypatch):
    honest = powi.powi
    monkeypatch.setattr(powi, "powi", lambda *args, **constants: honest(*args, **constants | {"PRECISE": False}))
    assert "ULP from the exact power" in failure_report(capsys, monkeypatch, "powi")


def test_bench_runs_what_it_can_and_saves_it(capsys, monkeypatch, tmp_path):
    row = results.Measurement("spec backend", "small", 2.0, {})
    monkeypatch.setattr(run.cpu, "time_spec", lambda: [row])
    monkeypatch.setattr(run.cpu, "time_ptx", lambda: [row])
    monkeypatch.setattr(run.cpu, "why_no_ptx_suite", lambda: None)
    monkeypatch.setattr(run, "why_no_gpu", lambda: "there is no GPU")
    assert main(["bench", "--output", str(tmp_path / "all.json")]) == 0
    assert results.load(tmp_path / "all.json") == [row, row]
    assert "Not timed: matmul, scaled, gemv, powi, host; there is no GPU." in capsys.readouterr().out
    assert main(["bench", "gemv", "--output", str(tmp_path / "gemv.json")]) == 1
    assert not (tmp_path / "gemv.json").exists()


@pytest.mark.parametrize("missing", ["NVRTC", "affinity"])
def test_bench_leaves_out_the_ptx_suite_where_it_cannot_run(capsys, monkeypatch, tmp_path, missing):
    row = results.Measurement("spec backend", "small", 2.0, {})
    monkeypatch.setattr(run.cpu, "time_spec", lambda: [row])
    monkeypatch.setattr(run, "why_no_gpu", lambda: "there is no GPU")
    if missing == "NVRTC":
        monkeypatch.setattr(backends, "require_nvrtc", Mock(side_effect=Unavailable("NVRTC is missing")))
    else:
        monkeypatch.delattr(os, "sched_setaffinity", raising=False)
    assert main(["bench", "--output", str(tmp_path / "all.json")]) == 0
    assert results.load(tmp_path / "all.json") == [row]
    assert "Not timed: ptx; " in capsys.readouterr().out
    assert main(["bench", "ptx", "--output", str(tmp_path / "ptx.json")]) == 1


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([], "required"),
        (["verify", "--examples", "0"], "not a positive integer"),
        (["verify", "--jobs", "many"], "not a positive integer"),
        (["bench", "gemm"], "unknown suite 'gemm'"),
        (["bench", "--output", "."], "cannot write"),
        (["bench", "--output", f"{__file__}/results.json"], "cannot write"),
    ],
)
def test_bad_arguments(capsys, argv, message):
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert message in capsys.readouterr().err
