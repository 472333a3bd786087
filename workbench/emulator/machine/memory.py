"""Memory as kernels see it: regions with bounds. No host byte is touched before its address has been checked."""

import ctypes
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from workbench.emulator.arithmetic.meaning import Meaning
from workbench.emulator.intrinsics import at
from workbench.emulator.native import inline, native
from workbench.plan.dtypes import POISON, NDArray
from workbench.plan.errors import FaultKind
from workbench.plan.layouts import Layout, round_up

Space = Literal["global", "shared", "local"]


class Argument(NamedTuple):
    """A host array as a kernel's argument."""

    host: NDArray
    layout: Layout
    offset: int  # of element 0 from an aligned address, in bytes
    undefined: bool = False  # its old contents must not be used
    check_gaps: bool = True


def host_bytes(address: int, size: int) -> NDArray:
    """An array over memory that the caller has checked, and keeps alive."""
    return np.ctypeslib.as_array((ctypes.c_ubyte * size).from_address(address))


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
    view: NDArray | None = None  # if it has gaps: see `in_view`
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
        if argument.check_gaps and region.stop - region.start > layout.size * layout.dtype.itemsize:
            distinct = layout.unbroadcast()
            if not distinct.overlaps_itself:  # sliding windows and the like are bounded by their span alone
                axes = [(abs(distinct.byte_strides[axis]), distinct.shape[axis]) for axis in distinct.axis_order]
                region.view = np.array([*(axis for axis in axes if axis[0]), (1, layout.dtype.itemsize), (0, 0)])
        if argument.undefined and check:
            region.unwritten = np.ones(region.stop - region.start, np.uint8)
        return region

    @staticmethod
    def fresh(name: str, space: Space, layout: Layout, copies: int, *, check: bool) -> "Region":
        pitch = round_up(layout.size * layout.dtype.itemsize, 16)
        host = np.full(copies * pitch, POISON, np.uint8)
        return Region(name, space, layout, host, 0, pitch, copies, None, np.ones_like(host) if check else None)

    def locate(
        self, index: NDArray, scale: int, width: int, alignment: int, active: NDArray, *, write: bool
    ) -> NDArray:
        """The host addresses of `width` bytes at `index * scale`, as a flat array; 0 for an inactive lane."""
        addresses = np.empty(active.size, np.int64)
        lane = _locate(addresses, index, scale, width, alignment, active, self._bounds)
        if lane < 0 and self.view is not None:
            lane = _first_in_gap(addresses, self.address + self.start, width, self.view.ctypes.data)
        if lane >= 0:
            raise self.violation(lane, int(index.flat[lane]) * scale, width, alignment)
        if write and not self.host.flags.writeable and active.any():
            raise Violation("out_of_bounds", int(active.argmax()), f"{self.name}, which is a read-only array.")
        return addresses

    def violation(self, lane: int, byte: int, width: int, alignment: int | None = None) -> Violation:
        size, span = self.layout.dtype.itemsize, self.layout.span
        what = f"{self.name}[{byte // size}]" if width == size else f"{width} bytes at {self.name}[{byte // size}]"
        if not self.start <= byte <= self.stop - width:
            extent = f"offsets {span.start:,} to {span.stop - 1:,}" if span else "no elements"
            return Violation("out_of_bounds", lane, f"{what}, but {self.name} ({self.layout}) has {extent}. Guard it.")
        if past := (self.offset + byte) % (alignment := alignment or width):
            cure = "Use narrower accesses, or an aligned array and index."
            return Violation("misaligned", lane, f"{what}, {past} bytes past a multiple of {alignment}. {cure}")
        return Violation("out_of_bounds", lane, f"{what}, which is in a gap of the view {self.layout}. Check strides.")

    def shadow(self, addresses: NDArray) -> NDArray:
        """The same places in `unwritten`."""
        assert self.unwritten is not None
        return np.where(addresses, addresses + (self.unwritten.ctypes.data - self.address - self.start), 0)


@native
def _locate(
    addresses: NDArray, index: NDArray, scale: int, width: int, alignment: int, active: NDArray, bounds: NDArray
) -> int:
    """Returns the first lane that is out of bounds or misaligned, or -1."""
    start, stop, offset, address, pitch, copies = bounds
    index, active, wrong = index.ravel(), active.ravel(), False
    for lane in range(len(active)):  # no early exit, so that it vectorises
        byte = np.int64(index[lane]) * scale
        bad = (byte < start) | (byte > stop - width) | ((offset + byte) & (alignment - 1) != 0)
        wrong |= bad & active[lane]
        addresses[lane] = 0 if not active[lane] else -1 if bad else address + byte
    if wrong:
        return int(np.argmin(addresses))
    lanes = len(active) // copies
    for copy in range(1, copies):
        for lane in range(copy * lanes, (copy + 1) * lanes):
            addresses[lane] += copy * pitch if active[lane] else 0
    return -1


@inline
def in_view(view: int, byte: int, width: int) -> bool:
    """Whether `width` bytes, counted from a view's lowest, all belong to its elements.

    `view` is the address of pairs of a stride in bytes and an extent, slowest first, down to bytes and then zeros.
    """
    axes, end = at(view, np.int64), byte + width
    while byte < end:
        rest, axis = byte, 0
        while axes[axis + 2]:
            rest -= min(rest // axes[axis], axes[axis + 1] - 1) * axes[axis]
            axis += 2
        if rest >= axes[axis + 1]:
            return False
        byte += axes[axis + 1] - rest
    return True


@native
def _first_in_gap(addresses: NDArray, lowest: int, width: int, view: int) -> int:
    for lane in range(len(addresses)):
        if addresses[lane] and not in_view(view, addresses[lane] - lowest, width):
            return lane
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


@native
def copy_pieces(targets: NDArray, sources: NDArray, lengths: NDArray, width: int) -> None:
    """Fills `width` bytes at each target that is not 0: so many from its source, then zeros."""
    for lane in range(len(targets)):
        if targets[lane]:
            for byte in range(width):
                at(targets[lane], np.uint8)[byte] = at(sources[lane], np.uint8)[byte] if byte < lengths[lane] else 0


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
