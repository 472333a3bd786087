"""Memory as kernels see it: regions with bounds. No host byte is touched before its address has been checked."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from workbench.emulator.arithmetic.meaning import Meaning
from workbench.emulator.native import at, native
from workbench.plan.dtypes import NDArray
from workbench.plan.errors import FaultKind
from workbench.plan.layouts import Layout, round_up

POISON = 0xCD  # fills memory that nothing has written

Space = Literal["global", "shared", "local"]


class Argument(NamedTuple):
    """A host array as a kernel's argument."""

    host: NDArray
    layout: Layout
    offset: int  # of element 0 from an aligned address, in bytes
    undefined: bool = False  # its old contents must not be used
    check_gaps: bool = True


def poison(array: NDArray) -> None:
    array[...] = np.full(array.itemsize, POISON, np.uint8).view(array.dtype)[0]


class Violation(Exception):
    """An access that the GPU would not allow. `lane` counts through all resident lanes."""

    def __init__(self, kind: FaultKind, lane: int, reason: str) -> None:
        self.kind, self.lane, self.reason = kind, lane, reason


@dataclass
class Region:
    """One argument, or one shared or local array. The latter have a copy for each cube or unit, `pitch` bytes apart."""

    name: str
    space: Space
    layout: Layout
    host: NDArray
    offset: int = 0
    pitch: int = 0
    copies: int = 1
    members: NDArray | None = None  # for each element of the span: False if the view leaves it out
    unwritten: NDArray | None = None  # for each byte: not zero while it is undefined

    def __post_init__(self) -> None:
        self.address = self.host.ctypes.data
        span, size = self.layout.span, self.layout.dtype.itemsize
        self.start, self.stop = span.start * size, span.stop * size
        self._bounds = np.array([self.start, self.stop, self.offset, self.address, self.pitch, self.copies])

    @staticmethod
    def of_argument(name: str, argument: Argument, *, check: bool) -> "Region":
        layout = argument.layout
        region = Region(name, "global", layout, argument.host, argument.offset)
        if argument.check_gaps and (
            layout.unbroadcast().overlaps_itself or layout.unbroadcast().size < len(layout.span)
        ):
            region.members = np.zeros(len(layout.span), bool)  # only the pages that are written take up memory
            np.ndarray(layout.shape, bool, region.members, -layout.span.start, layout.strides)[...] = True
        if argument.undefined and check:
            region.unwritten = np.ones(region.stop - region.start, np.uint8)
        return region

    @staticmethod
    def fresh(name: str, space: Space, layout: Layout, copies: int, *, check: bool) -> "Region":
        pitch = round_up(layout.size * layout.dtype.itemsize, 16)
        host = np.full(copies * pitch, POISON, np.uint8)
        return Region(name, space, layout, host, 0, pitch, copies, None, np.ones_like(host) if check else None)

    def locate(self, index: NDArray, scale: int, width: int, active: NDArray, *, write: bool) -> NDArray:
        """The host addresses of `width` bytes at `index * scale`, as a flat array; 0 for an inactive lane."""
        addresses = np.empty(active.size, np.int64)
        lane = _locate(addresses, index, scale, width, active, self._bounds)
        size = self.layout.dtype.itemsize
        if lane < 0 and self.members is not None:
            active = active.ravel()
            first = np.where(active, addresses - (self.address + self.start), 0) // size
            inside = np.logical_and.reduce([self.members[first + i * active] for i in range(max(width // size, 1))])
            lane = -1 if inside.all() else int(inside.argmin())
        if lane >= 0:
            raise self._violation(lane, int(index.flat[lane]) * scale, width)
        if write and not self.host.flags.writeable and active.any():
            raise Violation("out_of_bounds", int(active.argmax()), f"{self.name}, which is a read-only array.")
        return addresses

    def _violation(self, lane: int, byte: int, width: int) -> Violation:
        size, span = self.layout.dtype.itemsize, self.layout.span
        what = f"{self.name}[{byte // size}]" if width == size else f"{width} bytes at {self.name}[{byte // size}]"
        if not self.start <= byte <= self.stop - width:
            extent = f"offsets {span.start:,} to {span.stop - 1:,}" if span else "no elements"
            return Violation("out_of_bounds", lane, f"{what}, but {self.name} ({self.layout}) has {extent}. Guard it.")
        if past := (self.offset + byte) % width:
            cure = "Use narrower accesses, or an aligned array and index."
            return Violation("misaligned", lane, f"{what}, {past} bytes past a multiple of {width}. {cure}")
        return Violation("out_of_bounds", lane, f"{what}, which is in a gap of the view {self.layout}. Check strides.")

    def shadow(self, addresses: NDArray) -> NDArray:
        """The same places in `unwritten`."""
        assert self.unwritten is not None
        return np.where(addresses, addresses + (self.unwritten.ctypes.data - self.address - self.start), 0)


@native
def _locate(addresses: NDArray, index: NDArray, scale: int, width: int, active: NDArray, bounds: NDArray) -> int:
    """Returns the first lane that is out of bounds or misaligned, or -1."""
    start, stop, offset, address, pitch, copies = bounds
    index, active, wrong = index.ravel(), active.ravel(), False
    for lane in range(len(active)):  # no early exit, so that it vectorises
        byte = np.int64(index[lane]) * scale
        bad = (byte < start) | (byte > stop - width) | ((offset + byte) & (width - 1) != 0)
        wrong |= bad & active[lane]
        addresses[lane] = 0 if not active[lane] else -1 if bad else address + byte
    if wrong:
        return int(np.argmin(addresses))
    lanes = len(active) // copies
    for copy in range(1, copies):
        for lane in range(copy * lanes, (copy + 1) * lanes):
            addresses[lane] += copy * pitch if active[lane] else 0
    return -1


@native
def gather(addresses: NDArray, values: NDArray) -> None:
    """Row i of `values` gets element i of each lane's vector; inactive lanes get 0."""
    for element in range(len(values)):
        for lane in range(len(addresses)):
            if addresses[lane]:
                values[element, lane] = at(addresses[lane], values)[element]
            else:  # not a conditional expression: numba would unify u64 with 0 as f64
                values[element, lane] = 0


@native
def scatter(addresses: NDArray, values: NDArray) -> None:
    for lane in range(len(addresses)):
        if addresses[lane]:
            for element in range(len(values)):
                at(addresses[lane], values)[element] = values[element, lane]


@functools.cache
def read_modify_write(meaning: Meaning) -> Callable[[NDArray, NDArray, NDArray, NDArray], None]:
    """Applies an atomic update lane by lane, and fills `old` with what each lane found."""
    update = meaning.function

    def apply(addresses: NDArray, b: NDArray, c: NDArray, old: NDArray) -> None:
        for lane in range(len(addresses)):
            if addresses[lane]:
                cell = at(addresses[lane], old)
                old[lane] = cell[0]
                cell[0] = update(cell[0], b[lane], c[lane])

    return native(apply, meaning.name)
