"""The memory that a program has allocated: its bounds, which of its bytes are undefined, and who made and freed it."""

import bisect
import contextlib
import ctypes
import functools
import hashlib
import mmap
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from workbench.core.dtypes import POISON, NDArray
from workbench.core.layouts import Layout
from workbench.core.signature import Buffer
from workbench.dropin.programs.images import Stack
from workbench.dropin.programs.status import Misuse, Status, require
from workbench.emulator.machine.addresses import FIRST_ALLOCATION, NUMBER_SHIFT, host_bytes
from workbench.emulator.machine.memory import Region
from workbench.emulator.machine.unwritten import Unwritten, UnwrittenView
from workbench.runtime.backends import emulator
from workbench.runtime.placement import on_cpu

LIBC = ctypes.CDLL(None)
CAPACITY = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE // 2  # The device's memory is half of the host's.
Kind = Literal["device", "managed", "pinned", "registered", "variable", "argument"]


class Contents(NamedTuple):
    """A copy of what an allocation holds."""

    data: NDArray
    marks: NDArray | None
    digest: bytes


@dataclass(eq=False)
class Allocation:
    kind: Kind
    address: int  # of the region's element 0, as the program sees it
    region: Region
    made: Stack = ()
    freed: Stack | None = None
    owner: object = None  # This keeps the addresses from being given to anything else.
    name: str = field(init=False)
    span: range = field(init=False)
    _digest: bytes | None = None

    def __post_init__(self) -> None:
        self.name, self.span = (
            self.region.name,
            range(self.address + self.region.start, self.address + self.region.stop),
        )

    @property
    def is_on_host(self) -> bool:
        """Whether host code can reach it, and so write to it unseen."""
        return self.address == self.region.address

    @property
    def surroundings(self) -> range:
        """The addresses at which the program can mean nothing else. Registered memory may have close neighbours."""
        if (number := self.address >> NUMBER_SHIFT) >= FIRST_ALLOCATION:
            return range(number << NUMBER_SHIFT, number + 1 << NUMBER_SHIFT)
        return range(self.span.start, self.span.stop + {"registered": 0, "argument": 1}.get(self.kind, mmap.PAGESIZE))

    def digest(self) -> bytes:
        """Stands for its contents and for which of them are undefined."""
        if self._digest is None or self.is_on_host or self.kind == "variable":
            region = self.region
            found = hashlib.sha256(host_bytes(region.address + region.start, len(self.span)).data)
            found.update(region.unwritten.marks.bits.data if region.unwritten else b"")
            self._digest = found.digest()
        return self._digest

    def contents(self) -> Contents:
        unwritten = self.region.unwritten
        return Contents(self.region.host.copy(), unwritten.marks.bits.copy() if unwritten else None, self.digest())

    def restore(self, contents: Contents) -> None:
        """Gives device memory what it has held before."""
        self.region.host[:], self._digest = contents.data, contents.digest
        if contents.marks is None:
            self.region.unwritten = None
        else:
            _marks_of(self.region).bits[:] = contents.marks

    def note_write(self) -> None:
        self._digest = None
        # The sanitizer is quicker about memory that has no marks at all.
        if self.kind == "device" and self.region.unwritten and not self.region.unwritten.marks.bits.any():
            self.region.unwritten = None


class Piece(NamedTuple):
    """Bytes that have been checked for a call to read or write."""

    data: NDArray
    allocation: Allocation | None  # None for the host's ordinary memory

    def undefined(self) -> NDArray | None:
        """A flag for each byte; None if all are defined."""
        if not (self.allocation and (unwritten := self.allocation.region.unwritten)):
            return None
        if self.allocation.is_on_host:
            unwritten.marks.update(unwritten.marks.span)
        return unwritten.marks.flags(self.data.ctypes.data + unwritten.shift, len(self.data))

    def note_write(self, written: NDArray, undefined: NDArray | None = None) -> None:
        """Both arrays have a flag for each byte: whether it was written, and whether with an undefined value."""
        if not self.allocation:
            return
        region, address = self.allocation.region, self.data.ctypes.data
        if region.unwritten:
            region.unwritten.marks.clear(address + region.unwritten.shift, written)
        if undefined is not None and self.allocation.kind == "device":
            _marks_of(region).mark_where(address, undefined)
        self.allocation.note_write()


def _marks_of(region: Region) -> Unwritten:
    span = range(region.address, region.address + region.stop)
    region.unwritten = region.unwritten or UnwrittenView(Unwritten(span), 0)
    return region.unwritten.marks


class Memory:
    def __init__(self) -> None:
        self.live: dict[int, Allocation] = {}  # by their first addresses
        self.named: dict[str, Allocation] = {}  # all that the program has made, freed or not
        self._known: list[Allocation] = []  # in order of address, with the freed ones whose addresses are not reused

    @property
    def available(self) -> int:
        return CAPACITY - sum(len(x.span) for x in self.live.values() if x.kind in ("device", "managed"))

    def allocate(self, kind: Kind, size: int, stack: Stack) -> int:
        """Device memory has an address that the host cannot use. The other kinds have one address for both."""
        require(size <= self.available, Status.MEMORY_ALLOCATION)
        if not size:
            return 0
        if kind != "device":
            # The spare page keeps an overrun from reaching the next allocation.
            pages = mmap.mmap(-1, size + mmap.PAGESIZE, mmap.MAP_PRIVATE)
            return self.adopt(kind, np.frombuffer(pages, np.uint8, size), stack, pages)
        region, addresses = self._region(np.full(size, POISON, np.uint8)), emulator().reserve()
        _marks_of(region).mark(region.address, region.layout)
        return self.add(Allocation(kind, addresses.address, region, stack, owner=addresses))

    def adopt(self, kind: Kind, data: NDArray, stack: Stack, owner: object = None) -> int:
        """Lets the device reach some of the host's memory."""
        return self.add(Allocation(kind, data.ctypes.data, self._region(data), stack, owner=owner))

    def _region(self, data: NDArray) -> Region:
        name = f"allocation{len(self.named) + 1}"
        return Region(name, "global", Layout.dense(data.shape, data.dtype), data, untyped=True)

    def add(self, allocation: Allocation) -> int:
        self.live[allocation.span.start] = allocation
        if allocation.made:
            self.named[allocation.name] = allocation
        bisect.insort(self._known, allocation, key=_start)
        return allocation.address

    def remove(self, allocation: Allocation) -> None:
        """Forgets memory that belongs to someone else, who may reuse it."""
        del self.live[allocation.span.start]
        self._known.remove(allocation)

    @contextlib.contextmanager
    def lending(self, buffers: Sequence[Buffer], written: Sequence[Buffer]) -> Iterator[Callable[[Buffer], int]]:
        """Lets the device reach arrays where they lie. Host code may write to those `written` without our seeing it."""
        with on_cpu(buffers, checked=False) as host, contextlib.ExitStack() as lent:
            for group in host.groups([buffer for buffer in buffers if buffer.layout.size]):
                region = host.region(*group)
                region.written = any(buffer in written for buffer in group)
                self.add(allocation := Allocation("argument", region.address, region))
                lent.callback(self.remove, allocation)
            yield lambda buffer: host.arrays[buffer].address

    def free(self, allocation: Allocation, stack: Stack) -> None:
        """Its addresses are never used again, so that any later use is noticed. On the host, that use crashes."""
        del self.live[allocation.span.start]
        if isinstance(pages := allocation.owner, mmap.mmap):
            pages.madvise(mmap.MADV_DONTNEED)
            LIBC.mprotect(ctypes.c_void_p(allocation.address), ctypes.c_size_t(len(pages)), 0)
            allocation.owner = allocation.region
        allocation.freed, allocation.region = stack, _no_memory()

    def find(self, address: int) -> Allocation | None:
        """The allocation, freed or not, that an address lies in or was surely meant for."""
        after = bisect.bisect(self._known, address, key=_start)
        return next((x for x in self._known[max(after - 1, 0) : after + 1][::-1] if address in x.surroundings), None)

    def piece(self, address: int, size: int, *, write: bool, on_device: bool = False) -> Piece:
        verb = f"{'writes' if write else 'reads'} {size:,} bytes"
        if not (allocation := self.find(address)):
            if on_device:
                raise Misuse("out_of_bounds", f"was given {address:#x}, which is on the host. Use the device's memory.")
            require(address)
            if not _is_mapped(address, size):
                raise Misuse("out_of_bounds", f"{verb} at {address:#x}, where the program has no such memory.")
            return Piece(host_bytes(address, size), None)
        name, span, region = allocation.name, allocation.span, allocation.region
        if allocation.freed is not None:
            raise Misuse("use_after_free", f"{verb} of {name}, which has been freed.")
        if not span.start <= address <= span.stop - size:
            what = f"{verb} at byte {address - span.start:,} of {name}, which has {len(span):,}."
            raise Misuse("out_of_bounds", f"{what} Check the size and the offset.")
        if write and allocation.kind == "argument" and not region.host.flags.writeable:
            raise Misuse("out_of_bounds", f"{verb} of {name}, which is a read-only array.")
        return Piece(host_bytes(address - allocation.address + region.address, size), allocation)

    def for_launch(self) -> Iterator[tuple[int, Region]]:
        """All that a kernel may reach. Call `after_launch` when it has run."""
        for allocation in self.live.values():
            if allocation.is_on_host and (unwritten := allocation.region.unwritten):
                unwritten.marks.update(unwritten.marks.span)
            yield allocation.address, allocation.region

    def after_launch(self) -> None:
        for allocation in self.live.values():
            if allocation.is_on_host and (unwritten := allocation.region.unwritten):
                unwritten.marks.update(unwritten.marks.span, exact=True)
            elif allocation.kind == "device" and allocation.region.written:
                allocation.region.written = False
                allocation.note_write()


def _start(allocation: Allocation) -> int:
    return allocation.span.start


@functools.cache
def _no_memory() -> Region:
    return Region.of_bytes("freed memory", b"")


def _is_mapped(address: int, size: int) -> bool:
    """Whether the host has pages at all of these addresses. msync fails where it has not, and does nothing else."""
    start, asynchronous = address - address % mmap.PAGESIZE, 1
    length = address + size - start
    return length < 2**48 and not LIBC.msync(ctypes.c_void_p(start), ctypes.c_size_t(length), asynchronous)
