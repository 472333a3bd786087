"""Runs the project beside this file, which was written for a GPU. Emulation lasts, so each run is a process."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from tests.runtime.kernels.support import needs_nvcc

PROJECT = Path(__file__).with_name("project")


def needs(*libraries):
    missing = [name for name in libraries if not importlib.util.find_spec(name)]
    return pytest.mark.skipif(bool(missing), reason=f"not installed: {missing}")


def run(*words, **environment):
    command = [sys.executable, "-m", *map(str, words)]
    environment = {name: x for name, x in os.environ.items() if not name.startswith("PYTEST_")} | environment
    return subprocess.run(command, cwd=PROJECT, env=environment, capture_output=True, text=True, timeout=900)


def suite(folder, *words, **environment):
    """The process, and the outcome and message of each test."""
    done = run("pytest", "-p", "no:cacheprovider", "--junitxml", folder / "report.xml", *words, **environment)
    cases = ElementTree.parse(folder / "report.xml").iter("testcase")
    return done, {
        x.get("name"): f"{x[0].tag}: {x[0].get('message')} {x[0].text}" if len(x) else "passed" for x in cases
    }


@needs("torch", "triton")
def test_correct_code_passes_and_leaves_no_timings_behind(tmp_path):
    done, outcomes = suite(
        tmp_path, "--emulate", "check_correct.py", "check_streams.py", TRITON_CACHE_DIR=str(tmp_path)
    )
    assert (done.returncode, set(outcomes.values())) == (0, {"passed"}), done.stdout
    assert "Autotuned configurations not tried: 2." in done.stdout
    assert [*tmp_path.rglob("*.cubin")]
    assert not [*tmp_path.rglob("*.autotune.json")]


@needs("torch", "triton")
def test_each_planted_fault_fails_its_test(tmp_path):
    done, outcomes = suite(tmp_path, "--emulate=A100", "check_faults.py")
    assert re.search(r"5 failed, 2 skipped(, \d+ warnings?)? in", done.stdout), done.stdout
    expected = {
        "test_overrun": r"failure.*out_of_bounds.*y\[100\].*tl\.store.*launched from.*kernels.py.*in scale\b",
        "test_race": r"failure.*race.*launched from.*check_faults.py.*last_wins\[\(2,\)\]",
        "test_unwritten": r"failure.*uninitialized.*x\[90\]",
        "test_tuning": r"failure.*tuner would corrupt total",
        "test_caught": r"failure.*caught a kernel's fault.*out_of_bounds",
        "test_too_large": r"skipped: too large to emulate.*spin.*about \d.*max_steps is 2e\+07",
        "test_too_many_launches": r"skipped: too large to emulate: before this launch of spin it has taken 2e\+07",
    }
    assert outcomes.keys() == expected.keys()
    assert not {name: outcomes[name] for name in expected if not re.match(expected[name], outcomes[name], re.DOTALL)}


@needs("torch", "triton")
def test_a_survey_lists_each_fault_once_also_from_workers(tmp_path):
    words = "--emulate", "--emulate-survey", "--emulate-all-configs", "-n1", "-k", "race or tuning", "check_faults.py"
    done, outcomes = suite(tmp_path, *words)
    assert (done.returncode, set(outcomes.values())) == (1, {"passed"}), done.stdout
    assert re.findall(r"^(\w+)(?::| in block)", done.stdout.partition(" workbench ")[2], re.MULTILINE) == [
        *("race", "out_of_bounds", "uninitialized", "tuning", "Launches")
    ]
    assert "Launches with this fault: 2" in done.stdout


@needs("torch")
@needs_nvcc
def test_an_extension_runs_and_its_faults_are_found(tmp_path):
    done, outcomes = suite(tmp_path, "--emulate", "check_extension.py")
    assert (done.returncode, set(outcomes.values())) == (0, {"passed"}), done.stdout


@needs("torch")
def test_without_the_option_nothing_is_patched():
    done = run("pytest", "-p", "no:cacheprovider", "--collect-only", CUDA_VISIBLE_DEVICES="")
    assert "a conftest.py must see the GPU" in done.stderr


@needs("numba_cuda")
def test_a_broken_library_that_the_project_does_not_use_is_passed_over(tmp_path):
    (package := tmp_path / "numba_cuda/numba/cuda").mkdir(parents=True)
    (tmp_path / "numba_cuda/__init__.py").touch()
    (package / "__init__.py").write_text("print('tried'); raise AttributeError")
    (script := tmp_path / "script.py").write_text("print('ran')")
    assert run("workbench", "run", script, PYTHONPATH=str(tmp_path)).stdout == "tried\nran\n"


def test_the_shipped_operations_plan_for_the_emulated_card():
    code = "import workbench as wb; wb.emulate('A100'); print(wb.plan_matmul([[1.0]], [[1.0]]).target.name)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "A100\n"


@needs("numba_cuda", "torch")
def test_a_numba_project_passes(tmp_path):
    done, outcomes = suite(tmp_path, "--emulate", "check_numba.py")
    assert (done.returncode, set(outcomes.values())) == (0, {"passed"}), done.stdout


@needs("numba_cuda")
def test_a_script_runs_with_its_arguments_and_a_fault_sets_its_status():
    done = run("workbench", "run", "--target", "L40S", "numba_script.py", 8, 8, NUMBA_ENABLE_CUDASIM="1")
    assert (done.returncode, done.stdout) == (0, "(8, 9) [0. 2.] 112.0\n"), done.stderr
    done = run("workbench", "run", "numba_script.py", 7, 8)
    assert (done.returncode, done.stdout) == (1, "")
    assert re.search(r"workbench: uninitialized.*launched from.*double.forall", done.stderr, re.DOTALL)
