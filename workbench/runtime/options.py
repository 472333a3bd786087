"""The keywords of a launch that concern the CPU backends."""

import numbers
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from workbench.core.checks import integer
from workbench.core.errors import InvalidConfig, Unavailable
from workbench.core.launch import Dim3, Geometry
from workbench.core.targets import H100, Target, as_target
from workbench.emulator.emulation import Emulation
from workbench.emulator.sanitizer.footprint import ALONE, Overlap
from workbench.emulator.sanitizer.watch import Check, Supervisor, Watch, Watchpoint, allowed_lines, check_level
from workbench.gpu.device import Gpu, current_gpu, get_gpu
from workbench.runtime.backends import Backend, choose_backend
from workbench.runtime.debugger import Control

Extents = int | Sequence[int]


@dataclass(frozen=True)
class Options:
    backend: Backend | None = None
    check: Check = True
    allow: Mapping[str, int | Iterable[int]] | None = None
    count: bool = False
    trace: bool | Iterable[Extents] = False
    blocks: Iterable[Extents] | None = None
    seed: int = 0
    budget: int | None = None
    target: Target | str = H100
    stepper: Control | None = None
    supervisor: Supervisor | None = None
    learn: Callable[..., None] | None = None  # gets what was issued to a GPU, and its `Run`; see `repeats.py`
    overlap: Overlap = ALONE
    instead: Callable[..., None] | None = None  # gets the code, the geometry and the arguments, and nothing is launched

    def __post_init__(self) -> None:
        integer("seed", self.seed)
        if self.budget is not None and integer("budget", self.budget) < 1:
            raise ValueError(f"budget must be 1 or more, not {self.budget}.")
        object.__setattr__(self, "check", check_level(self.check))
        object.__setattr__(self, "allow", allowed_lines(self.allow))
        if not isinstance(self.trace, Watchpoint):
            object.__setattr__(self, "trace", bool(self.trace) if _is_flag(self.trace) else _named("trace", self.trace))
        object.__setattr__(self, "blocks", None if self.blocks is None else _named("blocks", self.blocks))

    def emulation(self, geometry: Geometry, file: str = "") -> Emulation:
        """Resolves the options for one grid. `file` is the kernel's source file, for the debugger."""
        grid, clusters = geometry.grid, None
        if self.blocks is not None:
            clusters = sorted({_cluster_of(geometry, place) for place in _places("blocks", grid, self.blocks)})
        trace = (
            self.trace
            if isinstance(self.trace, bool | Watchpoint)
            else [_flat(grid, *x) for x in _places("trace", grid, self.trace)]
        )
        if stepper := self.stepper:
            (place,) = _places("in_block", grid, _named("in_block", [stepper.in_block]))
            if clusters is not None and _cluster_of(geometry, place) not in clusters:
                raise InvalidConfig(f"in_block is {stepper.in_block!r}, which blocks= leaves out. Name one that runs.")
            stepper.block, stepper.own_file = _flat(grid, *place), file
        watch = Watch(
            bool(self.check),
            allowed_lines(self.allow),
            bool(self.count),
            trace,
            stepper,
            self.supervisor,
            self.check == "strict",
            self.overlap,
        )
        return Emulation(as_target(self.target), watch, clusters, int(self.seed) % 2**64, self.budget)

    def for_grids(self, grids: Sequence[Dim3]) -> list["Options"]:
        """Options for each of a plan's launches. A block in `blocks` or `trace` must be in at least one grid."""
        for keyword in ("trace", "blocks"):
            if isinstance(blocks := getattr(self, keyword), list):
                _require_in_any(keyword, grids, blocks)
        return [*map(self.within, grids)]

    def where_to_run(self, kernel: str, device: int | None) -> Gpu | Target:
        """For a compiled kernel whose arrays are on `device`: the GPU to run on, or the one to emulate."""
        backend = choose_backend(self.backend, device, "ptx")
        if backend == "spec":
            raise Unavailable(f"{kernel} has no spec. Pass backend='ptx' to run it on the CPU.")
        if backend == "ptx":
            return as_target(self.target)
        if self.blocks is not None:
            raise Unavailable("a GPU runs the whole grid. Leave blocks= out, or pass backend='ptx'.")
        if self.count or self.trace is not False or self.stepper:
            raise Unavailable("counters, traces and stepping come from the emulator. Pass backend='ptx'.")
        return current_gpu() if device is None else get_gpu(device)

    def within(self, grid: Dim3) -> "Options":
        """These options, without the blocks in `blocks` and `trace` that lie outside the grid."""
        named: dict[str, Any] = {key: x for key in ("trace", "blocks") if isinstance(x := getattr(self, key), list)}
        own: Any = {key: [x for x in blocks if _is_in(grid, x)] for key, blocks in named.items()}
        return replace(self, **own) if own else self


def target_of(where: Gpu | Target) -> Target:
    return where.target if isinstance(where, Gpu) else where


def _is_flag(value: Any) -> bool:
    return isinstance(value, bool | np.bool_ | None)


def _named(keyword: str, blocks: Any) -> list[Extents]:
    try:
        return [int(x) if isinstance(x, numbers.Integral) else tuple(map(operator.index, x)) for x in blocks]
    except TypeError:
        raise TypeError(f"{keyword} must be a list of flat indices or of coordinates, not {blocks!r}.") from None


def _is_in(grid: Dim3, which: Extents) -> bool:
    given, extents = ((which,), (grid.size,)) if isinstance(which, int) else (which, grid)
    return 1 <= len(given) <= 3 and all(0 <= at < extent for at, extent in zip(given, extents, strict=False))


def _require_in_any(keyword: str, grids: Sequence[Dim3], blocks: Iterable[Extents]) -> None:
    for which in blocks:
        if grids and not any(_is_in(grid, which) for grid in grids):
            raise InvalidConfig(f"{keyword} names {which!r}, which is not in the grid {' or '.join(map(str, grids))}.")


def _places(keyword: str, grid: Dim3, blocks: Iterable[Extents]) -> list[tuple[int, ...]]:
    _require_in_any(keyword, [grid], blocks)
    return [grid.unravel(which) if isinstance(which, int) else (*which, 0, 0)[:3] for which in blocks]


def _cluster_of(geometry: Geometry, block: Sequence[int]) -> int:
    return _flat(geometry.clusters, *map(operator.floordiv, block, geometry.cluster_shape))


def _flat(extents: Dim3, x: int, y: int, z: int) -> int:
    return (z * extents.y + y) * extents.x + x
