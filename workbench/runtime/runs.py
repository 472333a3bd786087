"""`Run`: a finished launch, with its counters and its trace."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import NamedTuple, TypeAlias

from workbench.core.dtypes import NDArray
from workbench.core.errors import KernelFault
from workbench.core.launch import Dim3
from workbench.core.targets import WARP_SIZE
from workbench.emulator.machine.faults import SourceLine
from workbench.emulator.sanitizer.watch import Observations
from workbench.runtime.backends import Backend

Counters: TypeAlias = dict[str, float]
LineKey: TypeAlias = int | tuple[str, int]


# The columns of the table: a heading, and the ends of the names of the counters that it adds up.
_COLUMNS: dict[str, str | tuple[str, ...]] = {
    "wavefronts": "_wavefronts",
    "conflicts": "_bank_conflicts",
    "requests": ("global_load_requests", "global_store_requests", "global_atomic_requests"),
    "sectors": "_sectors",
    "global bytes": ("global_load_bytes", "global_store_bytes", "global_atomic_bytes"),
    "multiply-adds": "_multiply_adds",
}
_SOURCE_WIDTH = 60


class Cost(NamedTuple):
    place: str
    counts: Counters
    lane_utilisation: float
    source: str


@dataclass(frozen=True, repr=False)
class Run:
    """A finished launch. The kernel's results are in the arrays that it was given."""

    kernel: str
    backend: Backend
    grid: Dim3
    block: Dim3
    file: str = ""  # the kernel's source file
    seen: Observations = field(default_factory=Observations)
    resources: Mapping[str, float] = field(default_factory=dict)  # registers, spills and occupancy
    config: object = None  # under `autotune`, the configuration that ran
    other_configs: Sequence[object] = ()  # the other configurations that Triton's tuner might choose
    tuning_fault: str = ""  # why Triton's tuner would change this launch's result, if it would

    @functools.cached_property
    def counters(self) -> Counters:
        """The launch's totals, and for a compiled kernel its registers, spills and occupancy."""
        return _added(list(self._lines.values())) | dict(self.resources)

    @functools.cached_property
    def by_line(self) -> dict[LineKey, Counters]:
        """The counters of each line that ran: by its number in the kernel's file, or by (file, number) in another."""
        return {key_of(line, self.file): counters for line, counters in self._lines.items()}

    @property
    def trace(self) -> NDArray:
        """A record for each lane's access, shuffle and barrier, in the order in which they ran."""
        if self.seen.trace is None:
            raise AttributeError("this run has no trace. Launch with trace=True, on a CPU backend.")
        return self.seen.trace

    @property
    def allowed(self) -> Sequence[KernelFault]:
        """The faults that `allow=` turned into warnings."""
        return self.seen.allowed

    @functools.cached_property
    def _lines(self) -> dict[SourceLine, Counters]:
        if self.seen.counters is None:
            raise AttributeError("this run has no counters. Launch with count=True, on a CPU backend.")
        sites: dict[tuple[bool, str, int], list[tuple[SourceLine, Mapping[str, float]]]] = {}
        for (line, *_), counters in self.seen.counters:
            sites.setdefault((line.file != self.file, line.file, line.number), []).append((line, counters))
        return {sites[key][0][0]: _added([counters for _, counters in sites[key]]) for key in sorted(sites)}

    def costs(self) -> list[Cost]:
        """The main counters of each line, and then the totals. Those that are zero throughout are left out."""
        columns = {name: ends for name, ends in _COLUMNS.items() if _sum(self.counters, ends)}

        def cost(place: str, counters: Counters, text: str) -> Cost:
            counts = {"instructions": counters["instructions"]} | {x: _sum(counters, columns[x]) for x in columns}
            return Cost(place, counts, counters["lane_utilisation"], text)

        lines = [cost(place_of(line, self.file), counters, line.source) for line, counters in self._lines.items()]
        return [*lines, cost("total", self.counters, "")]

    def table(self) -> list[list[str]]:
        """The rows of `costs` as text, under a row of headings."""

        def row(cost: Cost) -> list[str]:
            first, *rest = (f"{count:,}" if count else "" for count in cost.counts.values())
            return [cost.place, first, f"{cost.lane_utilisation:.0%}", *rest, cost.source]

        first, *rest = (costs := self.costs())[-1].counts
        return [["line", first, "lanes", *rest, ""], *map(row, costs)]

    def heading(self) -> list[str]:
        """One line about the launch, and one about its registers and occupancy if those are known."""
        lines = [f"{self.kernel} ran on {self.backend}: grid {self.grid}, block {self.block}"]
        if resources := self.resources:
            lines.append(
                f"{resources['registers']} registers, {resources['spill_store_bytes']:,} bytes spilled, "
                f"{resources['shared_bytes']:,} bytes of shared memory, occupancy {resources['occupancy']:.0%}"
            )
        return lines

    def __repr__(self) -> str:
        lines = self.heading()
        if self.seen.counters is not None:
            table = self.table()
            widths = [max(map(len, column)) for column in zip(*table, strict=True)]
            for *cells, text in table:
                text = text if len(text) <= _SOURCE_WIDTH else text[: _SOURCE_WIDTH - 3] + "..."
                lines.append("  ".join([*map(str.rjust, cells, widths), text]).rstrip())
        if self.seen.trace is not None:
            lines.append(f"a trace of {len(self.trace):,} records")
        return "\n".join([*lines, *(f"allowed: {fault}" for fault in self.allowed)])


def key_of(line: SourceLine, own_file: str) -> LineKey:
    return line.number if line.file == own_file else (line.file, line.number)


def place_of(line: SourceLine, own_file: str) -> str:
    return f"{'' if line.file == own_file else PurePath(line.file).name + ':'}{line.number}"


def _sum(counters: Counters, ends: str | tuple[str, ...]) -> float:
    return sum(count for name, count in counters.items() if name.endswith(ends))


def _added(parts: Sequence[Mapping[str, float]]) -> Counters:
    from workbench.emulator.sanitizer.events.state import COUNTERS

    totals = {name: sum(part[name] for part in parts) for name in COUNTERS}
    return totals | {"lane_utilisation": totals["active_lanes"] / (WARP_SIZE * totals["instructions"] or 1)}
