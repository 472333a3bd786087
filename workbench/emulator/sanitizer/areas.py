"""The memory that the monitor watches, as a sorted table of areas, and the names that reports give to places in it."""

import math
from collections.abc import Collection, Hashable, Iterable
from typing import Any

import numpy as np

from workbench.core.dtypes import DType, NDArray
from workbench.core.layouts import ceil_div
from workbench.emulator.machine.addresses import host_bytes
from workbench.emulator.machine.memory import Region
from workbench.emulator.machine.unwritten import UnwrittenView
from workbench.emulator.sanitizer.events import state as m
from workbench.emulator.sanitizer.events.dispatch import drop
from workbench.emulator.sanitizer.events.races import WRITE

# An argument is cut into areas of this many bytes, and only those that a kernel touches get shadow memory.
_PIECE = 2**20
_SPACES = {"global": m.GLOBAL, "shared": m.SHARED, "local": m.LOCAL}


def _padding(dtype: DType) -> NDArray:
    """For each byte of an element, whether it is padding between or after a struct's fields."""
    if dtype.subdtype:
        return np.resize(_padding(dtype.base), dtype.itemsize)
    unused = np.full(dtype.itemsize, bool(dtype.names))
    for field, offset, *_ in (dtype.fields or {}).values():
        unused[offset : offset + field.itemsize] &= _padding(field)
    return unused


class Areas:
    def __init__(self, state: Any, address: int) -> None:
        self._state, self._address = state, address
        self.regions: list[list[Region]] = [[]]  # By area number. Arguments that overlap share a number.
        self._numbers: dict[Hashable, int] = {}
        self._records: list[NDArray] = []
        self._paddings: list[NDArray] = []
        self._unwritten: list[tuple[UnwrittenView, NDArray]] = []  # with the records of their areas
        self._sorted: list[tuple[int, int]] = []  # each area's start, and the address of its record
        self._table = np.empty((2, 0), np.int64)

    def add_arguments(self, regions: Iterable[Region], eager_bytes: float, written: Collection[int]) -> None:
        """Adds a launch's global arrays. Those that overlap are joined, then cut into areas of up to `_PIECE` bytes.

        Reads are remembered from the start in arrays of up to `eager_bytes`, and in those whose numbers are in
        `written`.
        """
        groups: list[list[Region]] = []
        reached = 0
        for region in sorted((r for r in regions if r.stop > r.start), key=lambda r: r.address + r.start):
            if region.address + region.start >= reached:
                groups.append([])
            groups[-1].append(region)
            reached = max(reached, region.address + region.stop)
        for group in groups:
            first, number = group[0], len(self.regions)
            self.regions.append(group)
            start, stop = first.address + first.start, max(region.address + region.stop for region in group)
            unwritten = next((region.unwritten for region in group if region.unwritten), None)
            writable = any(region.host.flags.writeable for region in group)
            tracked = bool(unwritten) or (writable and (stop - start <= eager_bytes or number in written))
            self._state["keeps_old"] |= writable and not tracked
            cuts = range(start - (first.offset + first.start) % _PIECE + _PIECE, stop, _PIECE)
            records = self._add(first, number, [start, *cuts], [*cuts, stop], tracked=tracked)
            if unwritten:
                marks = unwritten.marks
                records["unwritten"], records["unwritten_count"] = marks.bits.ctypes.data, len(marks.span)
                records["unwritten_start"] = marks.span.start - unwritten.shift
                self._unwritten.append((unwritten, records))
        self.publish()

    def add(self, region: Region, marks: int) -> None:
        """Adds a shared or local array, whose marks are at the address `marks`. Call `publish` after the last one."""
        if region.stop > region.start:
            identity = region.name, region.space, region.layout, region.offset
            number = self._numbers.setdefault(identity, len(self.regions))
            self.regions[number : number + 1] = [[region]]
            stop = region.address + region.pitch * (region.copies - 1) + region.stop
            self._add(region, number, [region.address], [stop], tracked=True)["marks"] = marks

    def _add(self, region: Region, number: int, starts: list[int], stops: list[int], *, tracked: bool) -> NDArray:
        self._records.append(records := np.zeros(len(starts), m.AREA))
        records["start"], records["stop"], records["tracked"] = starts, stops, tracked
        records["space"], records["number"], records["in_step"] = _SPACES[region.space], number, region.in_step
        records["origin"] = (region.address - region.offset) % 256 - (number << 48)
        records["pitch"] = region.pitch or region.stop
        if region.layout.dtype.names:
            self._paddings.append(table := np.roll(_padding(region.layout.dtype), region.address))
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

    def clear_written(self) -> None:
        """Tells later launches which of the undefined bytes this one has written."""
        for unwritten, records in self._unwritten:
            for start, stop, shift, layers in records[["start", "stop", "shift", "layers"]].tolist():
                if layers and (writes := int(host_bytes(layers, 8 * (WRITE + 1)).view(np.int64)[WRITE])):
                    cells = host_bytes(writes, 8 * ceil_div(stop - start, 1 << shift)).view(np.int64)
                    unwritten.marks.clear(start + unwritten.shift, (cells != 0).repeat(1 << shift)[: stop - start])

    def close(self) -> None:
        drop(self._address, np.array([address for _, address in self._sorted], np.int64), True)
        self._sorted = []

    def number_at(self, address: int) -> int | None:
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
        region, byte = self.holder(number, place)
        if region.untyped:
            return f"byte {byte:,} of {region.name}"
        layout, index = region.layout, byte // region.layout.dtype.itemsize
        if len(layout.shape) > 1 and layout.is_contiguous and index < math.prod(layout.shape):
            return f"{region.name}[{', '.join(map(str, np.unravel_index(index, layout.shape)))}]"
        return f"{region.name}[{index}]"
