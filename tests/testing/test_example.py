"""docs/example, as the outside project that it stands for."""

import shutil
from importlib.util import find_spec

import pytest

from pytest_workbench import require
from tests.helpers import ROOT
from workbench.runtime.backends import why_unavailable


@pytest.fixture
def example(suite):
    require("ptx")
    shutil.copytree(ROOT / "docs" / "example", suite.path, dirs_exist_ok=True)
    return lambda *options: suite.runpytest_subprocess(
        "-p", "_hypothesis_pytestplugin", "--hypothesis-profile=ci", *options
    )


def test_it_passes(example):
    skipped = 2 * bool(why_unavailable("gpu")) + (not all(map(find_spec, ("torch", "triton"))))
    example("--emulate").assert_outcomes(passed=6 - skipped, skipped=skipped)


def test_it_reports_a_bug_as_the_docs_say(example, suite):
    source = suite.path / "softmax.cu"
    source.write_text(
        source.read_text("utf-8").replace("i < n; i += THREADS) total", "i < n - 1; i += THREADS) total"), "utf-8"
    )
    result = example("test_softmax.py", "-k", "spec and ptx")
    result.assert_outcomes(failed=1, deselected=4)
    shown = (ROOT / "docs" / "testing-your-kernel.md").read_text("utf-8").split("```text\n")[1].split("```")[0]
    printed = result.stdout.str().replace(f"{suite.path.resolve()}/", "")
    assert [line for line in shown.splitlines() if line not in printed] == []
