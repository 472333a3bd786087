"""Memory that stands in for a launch's arrays while some of its blocks are recorded, so that those never change.

Each array starts blank: as zeros, in pages that cost nothing until they are touched. It gets the caller's values only
if they turn out to decide an address or a branch.
"""

from collections.abc import Sequence

from workbench.core.layouts import Layout
from workbench.core.signature import Buffer
from workbench.emulator.machine.addresses import host_bytes
from workbench.emulator.machine.memory import Region
from workbench.runtime.arrays.base import BASE_ALIGNMENT
from workbench.runtime.arrays.blank import blank_bytes
from workbench.runtime.backends import emulator
from workbench.runtime.transfers import on_host


class StandIn:
    """One allocation, for some arrays that overlap. `span` has the caller's addresses of them all."""

    def __init__(self, buffers: Sequence[Buffer], span: range) -> None:
        self._buffers, self._span = buffers, span
        self._allocation, first = emulator().reserve(), buffers[0].array
        self.start = self._allocation.address + (first.offset + span.start - first.address) % BASE_ALIGNMENT
        self.lacks_values = not all(buffer.undefined or buffer.is_scratch for buffer in buffers)
        self._host = blank_bytes(len(span))

    def address_of(self, buffer: Buffer) -> int:
        return int(self.start + buffer.array.address - self._span.start)

    def fetch_values(self, *, is_written: bool) -> None:
        """Host memory that the kernel only reads is used where it lies, as a read-only region. Other is copied."""
        with on_host([buffer.array for buffer in self._buffers], []) as self._local:
            given = host_bytes(min(array.byte_span.start for array in self._local), len(self._span))
        self._host, self.lacks_values = given.copy() if is_written else given, False
        self._host.flags.writeable = is_written

    def mapped(self) -> list[tuple[int, Region]]:
        """Its region, which also lies at the caller's addresses, since those may be in a table of pointers."""
        name, dtype = " and ".join(dict.fromkeys(x.name for x in self._buffers)), self._buffers[0].layout.dtype
        host = self._host if len(self._host) % dtype.itemsize else self._host.view(dtype)
        region = Region.of_array(name, host, Layout.dense(host.shape, host.dtype), self.start % BASE_ALIGNMENT)
        return [(self.start, region), (self._span.start, region)]
