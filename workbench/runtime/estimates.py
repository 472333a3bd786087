"""`Estimate`: a launch's predicted time on a GPU, with what limits it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from workbench.core.dtypes import NDArray
from workbench.emulator.machine.faults import SourceLine
from workbench.runtime.runs import LineKey, key_of, place_of

if TYPE_CHECKING:
    from workbench.emulator.timing.roofline import Roofline

_SHOWN_LINES, _SHOWN_RESOURCES, _SOURCE_WIDTH = 5, 3, 90
FOR_THESE_VALUES = "Values in memory decide addresses or branches, so the time is for the values that were given."
_ERROR = "Of test kernels on an H100 and an H200, half were estimated within 8%, and nine in ten within 23%."


class LineTime(NamedTuple):
    place: str
    microseconds: float
    source: str


@dataclass(frozen=True, repr=False)
class Estimate:
    """A prediction, and no measurement, of a launch's time among others in a CUDA graph."""

    kernel: str
    target: str
    microseconds: float
    bound: str  # the limiting resource
    utilisation: Mapping[str, float]  # the share of the time for which each resource is busy, the busiest first
    roofline: "Roofline"
    dram_bytes: float
    warm: bool  # whether the data was taken to start in L2
    caveats: tuple[str, ...] = ()  # reasons to trust it less
    file: str = ""  # the kernel's source file
    lines: Mapping[SourceLine, float] = field(default_factory=dict)
    spans: NDArray | None = field(default=None, compare=False)  # what the warps of one block do, for `viz.pipeline`
    launches: tuple["Estimate", ...] = ()  # for a plan, the estimate of each launch
    config: object = None  # the configuration of Triton's tuner that it is for

    @property
    def by_line(self) -> dict[LineKey, float]:
        """The microseconds that each line accounts for, the costliest first. The keys are those of `Run.by_line`."""
        return {key_of(line, self.file): self.lines[line] for line in self._ranked()}

    def costliest(self) -> list[LineTime]:
        """The first few of `by_line`, with their text."""
        lines = (line for line in self._ranked()[:_SHOWN_LINES] if self.lines[line] >= 0.01 * self.microseconds)
        return [LineTime(place_of(line, self.file), self.lines[line], line.source) for line in lines]

    def _ranked(self) -> list[SourceLine]:
        return sorted(self.lines, key=lambda line: -self.lines[line])

    @property
    def summary(self) -> str:
        return f"an estimated {time_text(self.microseconds)} on {self.target}, bound by {self.bound}"

    def heading(self) -> list[str]:
        busiest = (f"{name} {share:.0%}" for name, share in list(self.utilisation.items())[:_SHOWN_RESOURCES])
        parts = (f"{part.kernel} {time_text(part.microseconds)}" for part in self.launches)
        return [
            f"{self.kernel}{f' ({self.config})' * bool(self.config)}: {self.summary}",
            *[f"launches: {', '.join(parts)}"] * (len(self.launches) > 1),
            f"busy: {', '.join(busiest) or 'nothing'}; a plain roofline gives {time_text(self.roofline.microseconds)}",
        ]

    def conditions(self) -> list[str]:
        return [*self.caveats, f"Data starts in {'L2 if it fits' if self.warm else 'DRAM'}. {_ERROR}"]

    def __repr__(self) -> str:
        lines = [(f"line {place}", time_text(time), source[:_SOURCE_WIDTH]) for place, time, source in self.costliest()]
        width = max((len(place) for place, *_ in lines), default=0)
        rows = (f"  {place:{width}} {time:>9}  {source}" for place, time, source in lines)
        return "\n".join([*self.heading(), *rows, *self.conditions()])


def time_text(microseconds: float) -> str:
    return f"{microseconds:,.0f} µs" if microseconds >= 100 else f"{microseconds:.3g} µs"


def in_sequence(name: str, target: str, launches: Sequence[Estimate], *, warm: bool) -> Estimate:
    """The estimate of launches that run one after another. Its bound and its spans are those of the longest."""
    from workbench.emulator.timing.roofline import Roofline

    if not launches:
        return Estimate(name, target, 0.0, "nothing", {}, Roofline(0, 0, 0, "f32", 0, 0), 0, warm)
    longest, total = max(launches, key=lambda x: x.microseconds), sum(x.microseconds for x in launches)
    utilisation, lines = dict[str, float](), dict[SourceLine, float]()
    for each in launches:
        for resource, share in each.utilisation.items():
            utilisation[resource] = utilisation.get(resource, 0) + share * each.microseconds / total
        for line, time in each.lines.items():
            lines[line._replace(function=name)] = lines.get(line._replace(function=name), 0) + time
    time, size = sum(x.roofline.microseconds for x in launches), sum(x.roofline.bytes for x in launches)
    operations = sum(x.roofline.operations for x in launches if x.roofline.pipe == longest.roofline.pipe)
    return Estimate(
        name,
        target,
        total,
        longest.bound,
        dict(sorted(utilisation.items(), key=lambda item: -item[1])),
        longest.roofline._replace(microseconds=time, operations=operations, bytes=size),
        sum(x.dram_bytes for x in launches),
        warm,
        tuple(dict.fromkeys(caveat for x in launches for caveat in x.caveats)),
        longest.file,
        lines,
        longest.spans,
        tuple(launches),
    )
