"""Memory as kernels see it: regions with bounds. No host byte is touched before its address has been checked."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from workbench.core.dtypes import POISON, NDArray
from workbench.core.errors import FaultKind
from workbench.core.layouts import Layout, round_up
from workbench.emulator.arithmetic.meaning import Meaning
from workbench.emulator.intrinsics import at
from workbench.emulator.machine.unwritten import UnwrittenView
from workbench.emulator.native import inline, native

Space = Literal["global", "shared", "local", "tensor"]
STRAY = -1  # stands for an address that is out of bounds or misaligned


class Violation(NamedTuple):
    """An access that the GPU would not allow."""

    kind: FaultKind
    lane: int  # counted over all resident threads
    reason: str


@dataclass
class Region:
    """One argument, or one shared or local array. Those have a copy for each block or thread, `pitch` bytes apart."""

    name: str
    space: Space
    layout: Layout
    host: NDArray
    offset: int = 0
    pitch: int = 0
    copies: int = 1
    view: NDArray | None = None  # its strides, if it has gaps between its elements: see `in_view`
    unwritten: UnwrittenView | None = None  # for an argument that has undefined bytes
    is_out: bool = False  # It is a `wb.Out` of this launch, so all of it starts undefined.
    may_be_written: bool = False  # a guess from the PTX, which saves the sanitizer from starting again
    written: bool = False  # A kernel has stored to it.
    untyped: bool = False  # Its layout is in bytes, since the type of its elements is not known.
    unnamed: bool = False  # Its name is a stand-in.
    in_step: bool = False  # The lanes of one warp are taken not to race in it.

    def __post_init__(self) -> None:
        self.address = self.host.ctypes.data
        span, size = self.layout.span, self.layout.dtype.itemsize
        self.start, self.stop = span.start * size, span.stop * size
        self._bounds = np.array([self.start, self.stop, self.offset, self.address, self.pitch, self.copies])

    @staticmethod
    def of_array(name: str, host: NDArray, layout: Layout, offset: int = 0, *, check_gaps: bool = True) -> "Region":
        """The region of an argument. `offset` is the distance in bytes from an aligned address to its element 0."""
        region = Region(name, "global", layout, host, offset)
        if check_gaps and region.stop - region.start > layout.size * layout.dtype.itemsize:
            distinct = layout.unbroadcast()
            if not distinct.overlaps_itself:  # Sliding windows and the like are bounded only by their span.
                axes = [(abs(distinct.byte_strides[axis]), distinct.shape[axis]) for axis in distinct.axis_order]
                region.view = np.array([*(axis for axis in axes if axis[0]), (1, layout.dtype.itemsize), (0, 0)])
        return region

    @staticmethod
    def of_bytes(name: str, data: bytes | bytearray) -> "Region":
        host = np.frombuffer(data, np.uint8)
        return Region(name, "global", Layout.dense(host.shape, host.dtype), host)

    @staticmethod
    def fresh(name: str, space: Space, layout: Layout, copies: int) -> "Region":
        pitch = round_up(layout.size * layout.dtype.itemsize, 16)
        host = np.full(copies * pitch, POISON, np.uint8)
        return Region(name, space, layout, host, 0, pitch, copies)

    def locate(
        self, index: NDArray, scale: int, width: int, alignment: int, active: NDArray, *, write: bool
    ) -> tuple[NDArray, Violation | None]:
        """Checks each lane's access of `width` bytes at `index * scale`.

        Returns the flat host addresses, with 0 for an inactive lane and STRAY for a faulty one, and the first
        violation.
        """
        addresses = np.empty(active.size, np.int64)
        wrong = _locate(addresses, index, scale, width, alignment, active, self._bounds)
        if self.view is not None:
            wrong |= _mark_gaps(addresses, self.address + self.start, width, self.view.ctypes.data)
        if wrong:
            lanes = addresses == STRAY
            skewed = lanes & ((index.ravel().astype(np.int64) * scale + self.offset) % alignment != 0)
            lane = int((skewed if skewed.any() else lanes).argmax())
            return addresses, self.violation(lane, int(index.flat[lane]) * scale, width, alignment)
        if write and not self.host.flags.writeable and active.any():
            return addresses, Violation(
                "out_of_bounds", int(active.argmax()), f"{self.name}, which is a read-only array."
            )
        if write and not self.written:
            self.written = bool(active.any())
        return addresses, None

    def violation(self, lane: int, byte: int, width: int, alignment: int | None = None) -> Violation:
        size, span = self.layout.dtype.itemsize, self.layout.span
        what = f"{self.name}[{byte // size}]" if width == size else f"{width} bytes at {self.name}[{byte // size}]"
        if not self.start <= byte <= self.stop - width:
            extent = f"offsets {span.start:,} to {span.stop - 1:,}" if span else "no elements"
            cure = self._wrapped_offset(byte, width) or "Guard it."
            return Violation("out_of_bounds", lane, f"{what}, but {self.name} ({self.layout}) has {extent}. {cure}")
        if past := (self.offset + byte) % (alignment := alignment or width):
            cure = "Use narrower accesses, or an aligned array and index."
            return Violation("misaligned", lane, f"{what}, {past} bytes past a multiple of {alignment}. {cure}")
        return Violation("out_of_bounds", lane, f"{what}, which is in a gap of the view {self.layout}. Check strides.")

    def _wrapped_offset(self, byte: int, width: int) -> str | None:
        """Returns a hint if the offset, in elements, vectors or bytes, looks like the overflow of a 32-bit integer."""
        offsets = [(byte // scale, scale) for scale in (self.layout.dtype.itemsize, width, 1) if byte % scale == 0]
        signed = [(offset, scale) for offset, scale in offsets if -(2**31) <= offset < 0]
        inside = [offset for offset, scale in signed if (offset + 2**32) * scale < self.stop]
        if overflowed := inside or [offset for offset, _ in signed if offset <= -(2**28)]:
            return (
                f"A 32-bit offset may have wrapped: {overflowed[0] + 2**32:,} overflows an int to {overflowed[0]:,}. "
                "Widen the index to 64 bits before you multiply or add."
            )
        for offset, scale in offsets:
            if -(2**24) <= offset - 2**32 < 0 and byte >= self.stop + 2**12 * scale:
                return (
                    f"A 32-bit offset may have wrapped: {offset - 2**32:,} is {offset:,} as an unsigned integer, which "
                    "threadIdx and blockIdx are. Guard the index, or make it signed."
                )
        return None

    def copy_of(self, number: int) -> NDArray:
        """The contents that a shared array has in one block."""
        start = number * self.pitch
        return self.host[start : start + self.stop].view(self.layout.dtype).reshape(self.layout.shape).copy()

    def holds(self, addresses: NDArray) -> NDArray:
        """Whether each of these host bytes belongs to an element."""
        inside = addresses * ((addresses >= self.address + self.start) & (addresses < self.address + self.stop))
        if self.view is not None:
            _mark_gaps(inside, self.address + self.start, 1, self.view.ctypes.data)
        holds: NDArray = inside > 0
        return holds


@dataclass(eq=False)
class AddressRange:
    """A range of device addresses, which is not given to anything else while this object lives."""

    address: int
    region: Region | None = None  # Its own memory. If it has none, a launch maps host arrays into the range.


@native
def _locate(
    addresses: NDArray, index: NDArray, scale: int, width: int, alignment: int, active: NDArray, bounds: NDArray
) -> bool:
    """Fills `addresses`, and returns whether any of them is STRAY."""
    start, stop, offset, address, pitch, copies = bounds
    index, active, wrong = index.ravel(), active.ravel(), False
    for lane in range(len(active)):  # There is no early exit, so that the loop is vectorised.
        byte = np.int64(index[lane]) * scale
        bad = (byte < start) | (byte > stop - width) | ((offset + byte) & (alignment - 1) != 0)
        wrong |= bad & active[lane]
        addresses[lane] = 0 if not active[lane] else STRAY if bad else address + byte
    lanes = len(active) // copies
    for copy in range(1, copies):
        for lane in range(copy * lanes, (copy + 1) * lanes):
            addresses[lane] += copy * pitch if addresses[lane] > 0 else 0
    return wrong


@inline
def in_view(view: int, byte: int, width: int) -> bool:
    """Whether `width` bytes, at an offset from a strided view's lowest byte, all belong to its elements.

    `view` is the address of pairs of a stride in bytes and an extent. The slowest axis comes first, the bytes of an
    element come next to last, and a pair of zeros ends the list.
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
def _mark_gaps(addresses: NDArray, lowest: int, width: int, view: int) -> bool:
    """Replaces each address that falls in a gap of the view with STRAY, and returns whether there were any."""
    found = False
    for lane in range(len(addresses)):
        if addresses[lane] > 0 and not in_view(view, addresses[lane] - lowest, width):
            addresses[lane], found = STRAY, True
    return found


@native
def gather(addresses: NDArray, values: NDArray) -> None:
    """Row i of `values` gets element i of each lane's vector; lanes without an address get 0."""
    for element in range(len(values)):
        for lane in range(len(addresses)):
            if addresses[lane] > 0:
                values[element, lane] = at(addresses[lane], values)[element]
            else:  # In a conditional expression, numba would unify u64 with 0 as f64.
                values[element, lane] = 0


@native
def scatter(addresses: NDArray, values: NDArray) -> None:
    for lane in range(len(addresses)):
        if addresses[lane]:
            for element in range(len(values)):
                at(addresses[lane], values)[element] = values[element, lane]


@native
def copy_pieces(targets: NDArray, sources: NDArray, lengths: NDArray, width: int) -> None:
    """Fills `width` bytes at each target that is not 0, with `lengths` bytes from its source and then zeros."""
    for lane in range(len(targets)):
        length = lengths[lane] if sources[lane] > 0 else 0
        for byte in range(width if targets[lane] else 0):
            at(targets[lane], np.uint8)[byte] = at(sources[lane], np.uint8)[byte] if byte < length else 0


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
