"""The pytest hooks of `--emulate`. They are registered only under that option."""

import collections
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from workbench.dropin.ledger import Findings, Ledger, Sighting, TooMuchWork
from workbench.dropin.settings import Allowance


def _catcher(error: BaseException) -> Path | None:
    """The file in which an exception was caught, which is the outermost in its traceback."""
    return error.__traceback__ and Path(error.__traceback__.tb_frame.f_code.co_filename)


class EmulatedSuite:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def pytest_report_header(self) -> str:
        settings = self._ledger.settings
        return (
            f"workbench: emulating one {settings.target.name}, {'with' if settings.check else 'without'} the sanitizer"
        )

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        ledger = self._ledger
        marked = [Allowance(*marker.args, **marker.kwargs) for marker in item.iter_markers("allow_fault")]
        ledger.allowances, ledger.steps, ledger.max_steps = (
            [*ledger.settings.allow, *marked],
            0,
            ledger.settings.max_steps,
        )
        return (yield from self._within_budget(item))

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, Any, Any]:
        __tracebackhide__ = True
        return (yield from self._within_budget(item))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_teardown(self) -> None:
        """Lets fixtures clean up after a test that has spent its budget."""
        self._ledger.max_steps = 0

    def _within_budget(self, item: pytest.Item) -> Generator[None, Any, Any]:
        """Skips a test that is too large. A fault fails it even if a library has caught that, as a fallback may."""
        __tracebackhide__ = True
        raised = self._ledger.raised = []
        try:
            result = yield
        except TooMuchWork as reason:
            raise pytest.skip.Exception(str(reason), _use_item_location=True) from None
        if hidden := [fault for fault in raised if _catcher(fault) != item.path]:
            pytest.fail(f"The code under test caught a kernel's fault and went on.\n{hidden[0]}", pytrace=False)
        return result

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        """Takes in the findings of one of xdist's workers."""
        if sent := getattr(node, "workeroutput", {}).get("workbench"):
            launches, untried, faults = sent
            faults = {key: Sighting(*sighting) for key, sighting in faults.items()}
            self._ledger.findings.merge(Findings(collections.Counter(launches), untried, faults))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        findings = self._ledger.findings
        if (output := getattr(session.config, "workeroutput", None)) is not None:
            faults = {key: tuple(sighting) for key, sighting in findings.faults.items()}
            output["workbench"] = dict(findings.launches), findings.untried, faults
        elif self._ledger.settings.survey and findings.has_faults and not session.exitstatus:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        findings = self._ledger.findings
        terminalreporter.section("workbench")
        for report in findings.fault_reports() if self._ledger.settings.survey else ():
            terminalreporter.write_line(f"{report}\n")
        terminalreporter.write_line(
            findings.totals() + " --emulate-all-configs tries them." * any(findings.untried.values())
        )
