"""The account of a project's launches: the faults that they may survive, what they found, and the work they did."""

import collections
import contextlib
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from workbench.core.errors import KernelFault
from workbench.dropin.settings import Allowance, Settings
from workbench.emulator.sanitizer.footprint import Footprint, Overlap
from workbench.runtime.options import Options
from workbench.runtime.runs import Run

_LAUNCHERS = ("triton", "torch", "numba", "numba_cuda")
_LIBRARIES = (str(Path(__file__).parents[1]), *(f"-packages{os.sep}{name}{os.sep}" for name in _LAUNCHERS))


class TooMuchWork(BaseException):
    """A test is too large to emulate. It is no Exception, so that the code under test cannot catch it by accident."""


class Sighting(NamedTuple):
    """One distinct fault."""

    report: str
    is_allowed: bool
    launches: int


@dataclass
class Findings:
    """What a process has to report at its end. It holds plain data, so that workers can send theirs."""

    launches: collections.Counter[str] = field(default_factory=collections.Counter)  # by kernel
    untried: dict[str, int] = field(default_factory=dict)  # the configurations not checked, by kernel
    faults: dict[str, Sighting] = field(default_factory=dict)  # by kernel, kind and lines

    def note(self, key: str, new: Sighting) -> None:
        old = self.faults.get(key, new._replace(launches=0))
        self.faults[key] = Sighting(old.report, old.is_allowed and new.is_allowed, old.launches + new.launches)

    def merge(self, other: "Findings") -> None:
        self.launches += other.launches
        self.untried |= other.untried
        for key, sighting in other.faults.items():
            self.note(key, sighting)

    @property
    def has_faults(self) -> bool:
        return not all(sighting.is_allowed for sighting in self.faults.values())

    def fault_reports(self) -> list[str]:
        return [
            f"{x.report}\n  Launches with this fault: {x.launches:,}" for x in self.faults.values() if not x.is_allowed
        ]

    def totals(self) -> str:
        allowed = sum(sighting.is_allowed for sighting in self.faults.values())
        text = (
            f"Launches: {self.launches.total():,}. Kernels: {len(self.launches):,}. "
            f"Distinct faults: {len(self.faults) - allowed:,}{f', and {allowed:,} allowed' * bool(allowed)}."
        )
        untried = sum(self.untried.values())
        return text + f" Autotuned configurations not tried: {untried:,}." * bool(untried)


class Ledger:
    """`allowances`, `max_steps` and `steps` are those of the test that is running.

    names_site: add the line of Python that launched a kernel to its faults.
    """

    def __init__(self, settings: Settings, *, names_site: bool = True) -> None:
        self.settings, self.findings, self._names_site = settings, Findings(), names_site
        self.allowances: Sequence[Allowance] = settings.allow
        self.max_steps = self.steps = 0
        self._overrunning = set[str]()
        self.raised: list[KernelFault] = []  # The user's code may have caught these.
        self.survived: list[KernelFault] = []  # each distinct fault that a survey has gone on from

    def launch(self, kernel: str, issue: Callable[[Options], Run], overlap: Overlap) -> Footprint:
        __tracebackhide__ = True
        if self.max_steps and self.steps > self.max_steps:  # A short launch ends before its size is estimated.
            raise TooMuchWork(
                f"too large to emulate: before this launch of {kernel} it has taken {self.steps:.2g} steps, "
                f"and max_steps is {self.max_steps:.2g}"
            )
        supervisor, settings = _Supervisor(self, kernel), self.settings
        self.findings.launches[kernel] += 1
        try:
            run = issue(Options("ptx", settings.check, target=settings.target, supervisor=supervisor, overlap=overlap))
        except KernelFault as fault:
            raise self._noted(kernel, fault, is_fatal=True) from None
        finally:
            self.steps += supervisor.steps
        for survived in run.allowed:
            self._noted(kernel, survived, is_fatal=False)
        return run.seen.footprint._replace(name=f"the kernel {kernel}")

    def repeat(self, kernel: str, issue: Callable[[Options], Run]) -> None:
        """Repeats a launch that has been checked, without counting it or reporting on it.

        It takes the sanitizer to go on from a load that is out of bounds, so a kernel that has made one keeps that on.
        """
        has_overrun = kernel in self._overrunning
        supervisor = _Supervisor(self, kernel) if has_overrun else None
        issue(Options("ptx", has_overrun, target=self.settings.target, supervisor=supervisor))

    def report(self, kernel: str, fault: KernelFault) -> None:
        """Takes a fault that was found after its launch, and raises it unless it may be survived."""
        __tracebackhide__ = True
        is_fatal = not self.survives(kernel, fault.kind, fault.places)
        fault = self._noted(kernel, fault, is_fatal=is_fatal)
        if is_fatal:
            raise fault

    def survives(self, kernel: str, kind: str, places: Sequence[tuple[str, int]]) -> bool:
        return self.settings.survey or any(rule.covers(kernel, kind, places) for rule in self.allowances)

    def _noted(self, kernel: str, fault: KernelFault, *, is_fatal: bool) -> KernelFault:
        if self._names_site:
            fault = KernelFault(f"{fault}\n{_launch_site(kernel)}", *fault.args[1:])
        is_allowed = not is_fatal and any(rule.covers(kernel, fault.kind, fault.places) for rule in self.allowances)
        key = repr((kernel, fault.kind, sorted(fault.places)))
        self.survived += [fault] * (not (is_fatal or is_allowed or key in self.findings.faults))
        self.findings.note(key, Sighting(str(fault), is_allowed, 1))
        self.raised += [fault] * is_fatal
        if fault.kind == "out_of_bounds":
            self._overrunning.add(kernel)
        return fault


class _Supervisor:
    def __init__(self, ledger: Ledger, kernel: str) -> None:
        self._ledger, self._kernel, self.steps = ledger, kernel, 0

    def allows(self, kind: str, places: Sequence[tuple[str, int]]) -> bool:
        return self._ledger.survives(self._kernel, kind, places)

    def meter(self, steps: int, expected: int) -> None:
        self.steps, total, most = steps, self._ledger.steps + expected, self._ledger.max_steps
        if most and total > most and expected > steps:
            raise TooMuchWork(
                f"too large to emulate: with this launch of {self._kernel} it needs about {total:.2g} steps, "
                f"and max_steps is {most:.2g}"
            )


def seeing_host_memory() -> Any:
    """A context in which torch's tensors are the CPU tensors that they really are, as a launch needs them."""
    return sys.modules["torch"]._C.DisableTorchFunction() if "torch" in sys.modules else contextlib.nullcontext()


def users_frame() -> traceback.FrameSummary:
    """The innermost line of Python outside this package and the libraries that launch for the user."""
    stack = traceback.extract_stack()
    return next((x for x in reversed(stack) if not any(part in x.filename for part in _LIBRARIES)), stack[0])


def _launch_site(kernel: str) -> str:
    frame = users_frame()
    return (
        f'{kernel} was launched from\n  File "{frame.filename}", line {frame.lineno}, in {frame.name}\n    {frame.line}'
    )
