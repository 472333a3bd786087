"""The memory that one launch can reach: regions of the host, at their device addresses."""

import bisect
from collections.abc import Iterable

import numpy as np

from workbench.emulator.machine.addresses import FIRST_ALLOCATION, NUMBER_LIMIT, NUMBER_SHIFT, SHARED
from workbench.emulator.machine.memory import Region
from workbench.emulator.ptx.vm import state as s

MappedRegion = tuple[int, Region]  # the device address of a region's element 0, and the region
_NEAR_BYTES = 2**12  # A host address this close to an array is taken for an overrun of it.


class AddressSpace:
    def __init__(self, mapped: Iterable[MappedRegion]) -> None:
        """Regions must not overlap on the device, but one may lie at several addresses."""
        self._mapped = sorted(mapped, key=lambda item: (item[0] + item[1].start, item[0] + item[1].stop))
        self._starts = [address + region.start for address, region in self._mapped]
        self.regions = list({id(region): region for _, region in self._mapped}.values())
        records = []
        for address, region in self._mapped:
            bounds, to_host = (address + region.start, address + region.stop), region.address - address
            gaps = 0 if region.view is None else region.view.ctypes.data
            records.append((*bounds, to_host, not region.host.flags.writeable, gaps, False))
        empty = (0,) * len(s.REGION.names or ())
        self.table = np.array([empty, *records, empty], s.REGION)

    def note_writes(self) -> None:
        """Passes on to the regions which of them native code has written."""
        for (_, region), written in zip(self._mapped, self.table["written"][1:].tolist(), strict=False):
            region.written |= bool(written)

    def nearest(self, address: int) -> MappedRegion | None:
        """The region that an access at this address was probably meant for."""

        def distance(item: MappedRegion) -> int:
            return max(item[0] + item[1].start - address, address - item[0] - item[1].stop + 1, 0)

        after, number = bisect.bisect(self._starts, address), address >> NUMBER_SHIFT
        around = [item for item in self._mapped[max(after - 1, 0) : after + 1] if item[0] >> NUMBER_SHIFT == number]
        return min((x for x in around if number >= SHARED or distance(x) < _NEAR_BYTES), key=distance, default=None)


def describe_unmapped(address: int) -> str:
    if abs(address) < 2**22:
        return "a null pointer"
    if FIRST_ALLOCATION <= address >> NUMBER_SHIFT < NUMBER_LIMIT and address >> 38 & 3 == 1:
        return "no argument or variable. If an earlier launch stored this pointer, its array is gone: keep it alive"
    if 2**40 <= address < 2**48:
        return "no argument or variable. If it is the host's address of an array, pass that array to the launch too"
    return "no argument or variable"
