"""The memory that the monitor watches, as a sorted table of areas, and the names that reports give to places in it."""

import ctypes
import math
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from workbench.core.dtypes import DType, NDArray
from workbench.core.layouts import ceil_div
from workbench.emulator.machine.addresses import host_bytes
from workbench.emulator.machine.memory import Region
from workbench.emulator.machine.unwritten import UnwrittenView
from workbench.emulator.sanitizer.events import state as m
from workbench.emulator.sanitizer.events.dispatch import drop
from workbench.emulator.sanitizer.events.footprints import bitmap_bytes
from workbench.emulator.sanitizer.events.shadow import READS, WRITE
from workbench.emulator.sanitizer.footprint import USES, Footprint, Overlap, Piece, gathered

# An argument is cut into areas of this many bytes, and only those that a kernel touches get shadow memory.
_PIECE = 2**20
_SPACES = {"global": m.GLOBAL, "shared": m.SHARED, "local": m.LOCAL, "tensor": m.SHARED}


def _padding(dtype: DType) -> NDArray:
    """For each byte of an element, whether it is padding between or after a struct's fields."""
    if dtype.subdtype:
        return np.resize(_padding(dtype.base), dtype.itemsize)
    unused = np.full(dtype.itemsize, bool(dtype.names))
    for field, offset, *_ in (dtype.fields or {}).values():
        unused[offset : offset + field.itemsize] &= _padding(field)
    return unused


def _stamped(area: Any, numbers: Sequence[int]) -> NDArray:
    """For each byte of an area, whether it has a stamp in one of these layers of the shadow memory."""
    size, shift, layers = int(area["stop"] - area["start"]), int(area["shift"]), int(area["layers"])
    cells = np.zeros(ceil_div(size, 1 << shift), bool)
    for layer in host_bytes(layers, 8 * (READS + 1)).view(np.int64)[list(numbers)].tolist() if layers else ():
        cells |= host_bytes(layer, 8 * len(cells)).view(np.int64) != 0 if layer else False
    return cells.repeat(1 << shift)[:size]


class Areas:
    """The areas of one launch: their native records, and the arrays (regions) that they cover.

    Each array, or group of overlapping arguments, has a *number*, which all the areas cut from it share.
    """

    def __init__(self, state: Any, address: int) -> None:
        self._state, self._address = state, address
        self.regions: list[list[Region]] = [[]]  # By number. Number 0 stands for no area.
        self._numbers: dict[Hashable, int] = {}
        self._records: list[NDArray] = []
        self._writable: list[NDArray] = []  # the records of the arguments that are not read-only
        self.writable_bytes = 0
        self._tables: list[NDArray] = []  # that the records point to
        self._unwritten: list[tuple[UnwrittenView, NDArray]] = []  # with the records of their areas
        self._sorted: list[tuple[int, int]] = []  # each area's start, and the address of its record
        self._table = np.empty((2, 0), np.int64)

    def add_arguments(self, regions: Iterable[Region], eager_bytes: float, written: Collection[int]) -> None:
        """Adds a launch's global arrays. Those that overlap are joined, then cut into areas of up to `_PIECE` bytes.

        Reads are remembered from the start in arrays of up to `eager_bytes`, in those that the kernel may
        write, and in those whose numbers are in `written`.
        """
        groups: list[list[Region]] = []
        # An array that starts before this address overlaps the last group.
        furthest_end = 0
        for region in sorted((r for r in regions if r.stop > r.start), key=lambda r: r.address + r.start):
            if region.address + region.start >= furthest_end:
                groups.append([])
            groups[-1].append(region)
            furthest_end = max(furthest_end, region.address + region.stop)
        for group in groups:
            first, number = group[0], len(self.regions)
            self.regions.append(group)
            start, stop = first.address + first.start, max(region.address + region.stop for region in group)
            unwritten = next((region.unwritten for region in group if region.unwritten), None)
            writable = any(region.host.flags.writeable for region in group)
            is_expected = number in written or any(region.may_be_written for region in group)
            tracked = bool(unwritten) or (writable and (stop - start <= eager_bytes or is_expected))
            cuts = range(start - (first.offset + first.start) % _PIECE + _PIECE, stop, _PIECE)
            records = self._add(first, number, [start, *cuts], [*cuts, stop], tracked=tracked)
            if writable:
                self._writable.append(records)
                self.writable_bytes += stop - start
            if unwritten:
                marks = unwritten.marks
                records["unwritten"], records["unwritten_count"] = marks.bits.ctypes.data, len(marks.span)
                records["unwritten_start"] = marks.span.start - unwritten.shift
                self._unwritten.append((unwritten, records))
        self.publish()

    def compare_with(self, overlap: Overlap) -> None:
        """Gives the arguments' areas the footprints of the work that may run at the same time as the launch."""
        for field, footprints in (("beside", overlap.beside), ("previous", [*filter(None, [overlap.previous])])):
            for area in (area for records in self._records for area in records) if footprints else ():
                start, stop = int(area["start"]), int(area["stop"])
                if (bitmaps := gathered(footprints, start // 8, bitmap_bytes(start, stop))) is not None:
                    self._tables.append(bitmaps)
                    area[field] = bitmaps.ctypes.data

    def footprint(self) -> Footprint:
        """A copy of what the launch has done to global memory."""
        pieces = []
        for records in self._records:
            for index in records["footprint"].nonzero()[0].tolist():
                start, stop, address = (int(records[name][index]) for name in ("start", "stop", "footprint"))
                bitmaps = np.frombuffer(ctypes.string_at(address, USES * bitmap_bytes(start, stop)), np.uint8)
                pieces.append(Piece(start // 8, bitmaps.reshape(USES, -1)))
        return Footprint(tuple(pieces))

    def add(self, region: Region, marks: int, rank: int = 0) -> None:
        """Adds a shared or local array, whose marks are at the address `marks`. Call `publish` after the last one."""
        if region.stop > region.start:
            identity = region.name, region.space, region.layout, region.offset
            number = self._numbers.setdefault(identity, len(self.regions))
            self.regions[number : number + 1] = [[region]]
            stop = region.address + region.pitch * (region.copies - 1) + region.stop
            records = self._add(region, number, [region.address], [stop], tracked=True)
            records["marks"], records["rank"] = marks, rank

    def _add(self, region: Region, number: int, starts: list[int], stops: list[int], *, tracked: bool) -> NDArray:
        """Makes and returns the records of one area for each start and stop."""
        self._records.append(records := np.zeros(len(starts), m.AREA))
        records["start"], records["stop"], records["tracked"] = starts, stops, tracked
        records["space"], records["number"], records["in_step"] = _SPACES[region.space], number, region.in_step
        # Subtracting `origin` gives an address the alignment that the kernel sees. It also puts the number from bit 48
        # up, so that different arrays never share a sector.
        records["origin"] = (region.address - region.offset) % 256 - (number << 48)
        records["pitch"] = region.pitch or region.stop
        if region.layout.dtype.names:
            self._tables.append(table := np.roll(_padding(region.layout.dtype), region.address))
            records["item_bytes"], records["padding"] = table.size, table.ctypes.data
        first = records.ctypes.data
        addresses = range(first, first + records.nbytes, records.itemsize)
        if len(starts) > 2:
            records["behind"][2:] = addresses[:-2]
        self._sorted += zip(starts, addresses, strict=True)
        return records

    def publish(self) -> None:
        """Hands the table of areas to native code."""
        self._sorted.sort()
        self._table = np.array(self._sorted, np.int64).reshape(-1, 2).T.copy()
        address, count = self._table.ctypes.data, len(self._sorted)
        self._state["starts"], self._state["areas"], self._state["area_count"] = address, address + 8 * count, count

    def forget_all_but_arguments(self) -> None:
        """Removes the shared and local areas, and frees their shadow memory."""
        gone = {records.ctypes.data for records in self._records if records["space"][0] != m.GLOBAL}
        drop(self._address, np.array([*gone], np.int64), False)
        self._records = [records for records in self._records if records.ctypes.data not in gone]
        self._sorted = [entry for entry in self._sorted if entry[1] not in gone]
        self.publish()

    def restore(self) -> set[int]:
        """Undoes the launch's writes, and returns the numbers of the areas that it had written."""
        written = set()
        for start, stop, number, old in np.concatenate(self._records)[["start", "stop", "number", "old"]].tolist():
            if old:
                host_bytes(start, stop - start)[:] = host_bytes(old, stop - start)
                written.add(number)
        return written

    def originals(self) -> list[tuple[int, NDArray]]:
        """The start of each area that can be written, and a copy of what it held before the launch."""
        areas = (area for records in self._writable for area in records[["start", "stop", "old"]].tolist())
        return [(start, host_bytes(old or start, stop - start).copy()) for start, stop, old in areas]

    def _written_beside(self, other: "Areas") -> Iterator[tuple[Any, Any]]:
        """The records of the areas that have been written, each with the same area's in another thread's monitor."""
        for ours, theirs in zip(self._writable, other._writable, strict=True):
            yield from ((ours[index], theirs[index]) for index in ours["old"].nonzero()[0])

    def wrote_unremembered_reads(self, other: "Areas") -> bool:
        return any(theirs["was_read"] for _, theirs in self._written_beside(other))

    def wrote_what_is_used_by(self, other: "Areas") -> bool:
        pairs = (pair for pair in self._written_beside(other) if pair[1]["layers"])
        return any((_stamped(ours, [WRITE]) & _stamped(theirs, [WRITE, READS])).any() for ours, theirs in pairs)

    def clear_written(self) -> None:
        """Tells later launches which of the undefined bytes this one has written."""
        for unwritten, records in self._unwritten:
            for area in records[records["old"] != 0]:
                unwritten.marks.clear(int(area["start"]) + unwritten.shift, _stamped(area, [WRITE]))

    def close(self) -> None:
        """Frees all shadow memory, and the rest of the monitor's heap."""
        drop(self._address, np.array([address for _, address in self._sorted], np.int64), True)
        self._sorted = []

    def number_at(self, address: int) -> int | None:
        """The number of the first array that holds a host address, or None."""
        groups = enumerate(self.regions)
        return next((number for number, group in groups if any(r.holds(np.array([address]))[0] for r in group)), None)

    def holder(self, number: int, place: int) -> tuple[Region, int]:
        """Returns the array at a place in an area, and the place's offset in bytes from its element 0."""
        group = self.regions[number]
        if group[0].space != "global":
            return group[0], place
        region = next((r for r in group if r.holds(np.array([place]))[0]), group[0])
        return region, place - region.address

    def name(self, number: int, place: int) -> str:
        """Names a place for a report, as `x[3, 5]`, `x[17]` or `byte 68 of x`."""
        region, byte = self.holder(number, place)
        if region.space == "tensor":
            return "tensor memory at column {}, row {}".format(*divmod(byte // 4, region.layout.shape[1]))
        if region.untyped:
            return f"byte {byte:,} of {region.name}"
        layout, index = region.layout, byte // region.layout.dtype.itemsize
        if len(layout.shape) > 1 and layout.is_contiguous and index < math.prod(layout.shape):
            return f"{region.name}[{', '.join(map(str, np.unravel_index(index, layout.shape)))}]"
        return f"{region.name}[{index}]"
