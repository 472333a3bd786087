"""Benchmark results: how they are judged by the speed rule, printed and saved."""

import datetime
import importlib.metadata
import json
import math
import platform
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from rich.console import Console
from rich.table import Table

FORMAT = 1
_MOST_COLUMNS = 3  # with more peers than this, a table lists them in one column
_PACKAGES = ("warp-workbench", "numpy", "numba", "torch", "triton", "cuda-bindings", "nvidia-cuda-nvrtc")


@dataclass(frozen=True)
class Measurement:
    """One case's times, in microseconds per call. `product` is this package's."""

    family: str
    case: str
    product: float
    peers: dict[str, float]
    floor: float | None = None
    references: dict[str, float] = field(
        default_factory=dict
    )  # times that are shown for comparison, but not judged against

    @property
    def ratio(self) -> float:
        """How many times faster than the best peer; NaN if there is none."""
        return min(self.peers.values(), default=math.nan) / self.product

    @property
    def meets_speed_rule(self) -> bool:
        """Whether it is twice as fast as the best peer, or no slower and within 10% of the hardware floor."""
        return self.ratio >= 2 or (self.floor is not None and self.ratio >= 1 and self.product <= 1.1 * self.floor)


def _time(microseconds: float | None) -> str:
    return "" if microseconds is None else f"{microseconds:,.1f}"


def print_family(console: Console, rows: Sequence[Measurement]) -> None:
    others = list(dict.fromkeys(name for row in rows for name in (*row.peers, *row.references)))
    columns = others if len(others) <= _MOST_COLUMNS else []
    table = Table("case", title=f"{rows[0].family} (microseconds)", box=None)
    for header in ("product", *(columns or ["beside it"]), "floor", "ratio", "rule"):
        table.add_column(header, justify="right")
    for row in rows:
        beside = row.peers | row.references
        cells = [_time(beside.get(name)) for name in columns]
        listed = "\n".join(f"{name} {_time(time)}" for name, time in beside.items())
        verdict = "" if row.floor is None else "met" if row.meets_speed_rule else "missed"
        table.add_row(
            row.case,
            _time(row.product),
            *(cells or [listed]),
            _time(row.floor),
            f"{row.ratio:,.2f}" if row.peers else "",
            verdict,
        )
    console.print(table)
    for name in others:
        ratios = [time / row.product for row in rows if (time := (row.peers | row.references).get(name))]
        mean = statistics.geometric_mean(ratios)
        console.print(f"  against {name}: {mean:,.2f}x (geometric mean), {min(ratios):,.2f}x at worst", highlight=False)


def save(path: Path, card: str | None, rows: Sequence[Measurement]) -> None:
    installed = {package.name.lower(): package.version for package in importlib.metadata.distributions()}
    record = {
        "format": FORMAT,
        "date": datetime.date.today().isoformat(),
        "card": card,
        "host": platform.machine(),
        "versions": {"python": platform.python_version()} | {name: installed.get(name) for name in _PACKAGES},
        "measurements": [asdict(row) for row in rows],
    }
    path.write_text(json.dumps(record, indent=1) + "\n", "utf-8")


def load(path: Path) -> list[Measurement]:
    record = json.loads(path.read_text("utf-8"))
    if not isinstance(record, dict) or "format" not in record:
        raise ValueError(f"{path} does not hold results of `workbench bench`.")
    if record["format"] != FORMAT:
        raise ValueError(f"{path} has format {record['format']}, but this version reads format {FORMAT}. Upgrade it.")
    return [Measurement(**row) for row in record["measurements"]]
