"""`viz.judge`: a launch judged on its faults, its result and its use of memory, with a picture of what is wrong."""

import contextlib
import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from workbench.core.dtypes import NDArray
from workbench.core.errors import KernelFault
from workbench.runtime.runs import LineKey
from workbench.testing.assertions import assert_close
from workbench.testing.call import Call
from workbench.testing.costs import assert_coalesced, assert_no_bank_conflicts
from workbench.viz import accuracy, markup, style
from workbench.viz.memory import banks, sectors, wavefronts_of
from workbench.viz.pages import Page, Picture, Row
from workbench.viz.traces import Excerpt
from workbench.viz.warps import pipeline

_BUDGET = 2**26  # steps of a block, so that an endless loop is a fault within seconds


class Finding(NamedTuple):
    passed: bool
    words: str


@dataclass(frozen=True, repr=False)
class Verdict:
    """It is true if every finding passed. After a fault the other aspects are not judged."""

    findings: dict[str, Finding]
    run: Excerpt | None  # after a fault, an unchecked run of the first block, if that ends
    compared: tuple[NDArray, Any] | None = None  # a wrong result, and the expected one

    def __bool__(self) -> bool:
        return all(finding.passed for finding in self.findings.values())

    @property
    def summary(self) -> str:
        failed = [name for name, finding in self.findings.items() if not finding.passed]
        return f"Not passed: {', '.join(failed)}" if failed else "Passed"

    @property
    def html(self) -> str:
        lines = (f"{'✓' if passed else '✗'} {name}: {words}" for name, (passed, words) in self.findings.items())
        return markup.notice(self.summary, "\n".join(lines), style.GREEN if self else style.RED)

    def rows(self) -> dict[str, Row]:
        """A figure for each aspect that has one."""
        rows = {"result": Row(2.2, functools.partial(accuracy.ulps, *self.compared))} if self.compared else {}
        if run := self.run:
            rows["sanitizer"] = Row(2.6, functools.partial(pipeline, run))
            rows["coalescing"] = Row(2.0, functools.partial(sectors, run))
            if len(wavefronts_of(run.trace).trace):
                rows["bank conflicts"] = Row(3.8, functools.partial(banks, run))
        return rows

    def _ipython_display_(self) -> None:
        """Shows the figure of the first aspect that failed. Failing that, it shows one of how memory is used."""
        rows, failed = self.rows(), [name for name, finding in self.findings.items() if not finding.passed]
        drawn = [name for name in (*failed, "bank conflicts", "coalescing") if name in rows]
        Page(repr(self), self.html, Picture.of(f"a figure of the {drawn[0]}", rows[drawn[0]]) if drawn else None).show()

    def __repr__(self) -> str:
        return "\n".join([self.summary, *(f"{name}: {words}" for name, (_, words) in self.findings.items())])


def judge(
    call: Call, expected: Any = None, *, ulps: float = 0, atol: Any = 0, allow: Collection[LineKey] = ()
) -> Verdict:
    """Runs a `testing.Call` on the CPU, and says whether it is free of faults, right, and economical with memory.

    expected: the value of the call's first output, within `ulps` or `atol`. Without it the result is not judged.
    allow: lines that may have bank conflicts, or be uncoalesced.
    """
    if not isinstance(call, Call):
        raise TypeError(f"judge takes a testing.Call(kernel, grid, block, *args), not a {type(call).__name__}.")

    def keywords(**ours: Any) -> dict[str, Any]:
        return {call.kernel.keyword(name): value for name, value in ours.items()}

    call = call.replace(**keywords(budget=_BUDGET) | call.keywords | keywords(backend=None))
    watched = call.replace(**keywords(count=True, trace=[0]))
    try:
        whole = watched.run(**keywords(check=True))
    except KernelFault as fault:
        first = None
        with contextlib.suppress(KernelFault):
            if fault.kind not in ("budget", "deadlock"):
                unchecked = watched.run(**keywords(check=False, blocks=[0]))
                first = Excerpt.of(unchecked, "This is the first block alone, run again without the sanitizer.")
        return Verdict({"sanitizer": Finding(False, str(fault))}, first)

    run = Excerpt.of(whole, "The trace is of the first block." * (whole.grid.size > 1))
    findings, outputs = {"sanitizer": Finding(True, "no race, overrun or undefined value")}, list[NDArray]()

    def compare() -> None:
        outputs.extend(call.replace(**keywords(check=False)).outputs())
        assert_close(outputs[0], expected, ulps=ulps, atol=atol)

    if expected is not None:
        findings["result"] = _finding(compare, "as expected")
    findings["bank conflicts"] = _finding(lambda: assert_no_bank_conflicts(run, allow=allow), "none")
    findings["coalescing"] = _finding(lambda: assert_coalesced(run, allow=allow), "no line wastes sectors")
    is_wrong = outputs and not findings["result"].passed and outputs[0].shape == np.shape(expected)
    return Verdict(findings, run, (outputs[0], expected) if is_wrong else None)


def _finding(check: Callable[[], None], praise: str) -> Finding:
    try:
        check()
    except AssertionError as error:
        return Finding(False, str(error))
    return Finding(True, praise)
