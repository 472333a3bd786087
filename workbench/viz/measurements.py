"""Timings for the figures.

They are measured now if there is a GPU, and otherwise read from the package's saved ones.
"""

import functools
import json
import os
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from rich.console import Console

from workbench import bench as bench_package
from workbench.bench.results import Measurement, load
from workbench.bench.run import bench, why_no_gpu_suites
from workbench.core.checks import require_choice
from workbench.core.errors import Unavailable

SAVED = Path(bench_package.__file__).with_name("saved")
SUITES = ("matmul", "scaled", "gemv", "powi")


@dataclass(frozen=True, repr=False)
class Results:
    rows: tuple[Measurement, ...]
    label: str  # the card and the date
    whole: tuple[Measurement, ...] = ()  # all rows, before `where` dropped any

    @staticmethod
    def read(path: str | os.PathLike[str]) -> "Results":
        """Reads a file that `workbench bench` saved."""
        rows, record = load(Path(path)), json.loads(Path(path).read_text("utf-8"))
        return Results(tuple(rows), f"{record['card'] or 'CPU'}, saved on {record['date']}")

    def where(self, family: str = "", case: str = "") -> "Results":
        """The rows whose family and case contain these words."""
        rows = tuple(row for row in self.rows if family in row.family and case in row.case)
        return replace(self, rows=rows, whole=self.whole or self.rows)

    def __repr__(self) -> str:
        families = "; ".join(dict.fromkeys(row.family for row in self.rows))
        return f"{len(self.rows)} timings ({self.label}): {families}"


@functools.cache
def results(suite: str, *, live: bool | None = None) -> Results:
    """The timings of a suite of `workbench bench`.

    By default the suite runs now, for some minutes, if there is a GPU and a CUDA build of torch.
    """
    require_choice("suite", suite, SUITES)
    if live is False or (live is None and why_no_gpu_suites()):
        saved = (Results.read(path).where(suite) for path in sorted(SAVED.glob("*.json")))
        return max(saved, key=lambda found: len(found.rows))
    if reason := why_no_gpu_suites():
        raise Unavailable(f"nothing can be timed here: {reason}. Pass live=False for the saved results.")
    with tempfile.TemporaryDirectory() as folder:
        bench([suite], path := Path(folder, "bench.json"), Console(quiet=True), seed=0, with_compile=False)
        measured = Results.read(path)
    return replace(measured, label=measured.label.replace("saved", "measured here"))
