"""Which bytes of a host allocation are still undefined between launches.

A `wb.Out` is poisoned and marked as unwritten, and the sanitizer clears the marks of what a kernel writes. Writes by
the host, by a GPU and by an unchecked launch cannot be watched. They show as a changed checksum, after which a mark
stays only where the poison is beyond doubt.
"""

import threading
import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from workbench.core.dtypes import POISON, NDArray
from workbench.core.layouts import Layout, ceil_div
from workbench.emulator.machine.addresses import host_bytes

_PAGE_BYTES = 2**16
_POISONED_WORD = POISON * 0x01010101


class Unwritten:
    """The marks of one allocation. Its methods take host addresses within `span`, which the caller keeps alive."""

    def __init__(self, span: range) -> None:
        self.span = span
        self.bits = np.zeros(ceil_div(len(span), _PAGE_BYTES) * _PAGE_BYTES // 8, np.uint8)  # one for each byte
        # For each page that has marks. It is None until the launch that marked it ends.
        self._checksums: dict[int, int | None] = {}
        self._holds_bytes = False
        self._lock = threading.Lock()

    def __bool__(self) -> bool:
        return bool(self._checksums)

    def has_marks(self, span: range) -> bool:
        return any(self._marked_pages(span))

    def mark(self, address: int, layout: Layout) -> None:
        """Marks the elements of an array whose element 0 is at `address`."""
        size = layout.dtype.itemsize
        start, count = address + layout.span.start * size, len(layout.span) * size
        elements = np.broadcast_to(True, count)
        if count != layout.nbytes:
            elements = np.zeros(count, bool)
            np.ndarray((*layout.shape, size), bool, elements, address - start, (*layout.byte_strides, 1))[...] = True
        with self._lock:
            self._holds_bytes = size == 1
            for done in range(0, count, 16 * _PAGE_BYTES):
                bits, marks = self._aligned(start + done, elements[done : done + 16 * _PAGE_BYTES])
                bits |= marks
            self._checksums.update(dict.fromkeys(self._pages(range(start, start + count))))

    def clear(self, address: int, written: NDArray) -> None:
        """Clears the marks of written bytes. `written` has a flag for each byte from `address` on."""
        skipped = max(self.span.start - address, 0)
        with self._lock:
            bits, marks = self._aligned(address + skipped, written[skipped : max(self.span.stop - address, 0)])
            bits &= ~marks

    def flags(self, address: int, size: int) -> NDArray:
        """Whether each byte from `address` on is marked."""
        first, shift = divmod(address - self.span.start, 8)
        return np.unpackbits(self.bits[first:], count=shift + size, bitorder="little")[shift:].view(bool)

    def mark_where(self, address: int, flags: NDArray) -> None:
        """Marks the bytes into which undefined ones were copied. `flags` has one for each byte from `address` on."""
        with self._lock:
            bits, marks = self._aligned(address, flags)
            bits |= marks
            self._checksums.update(dict.fromkeys(self._pages(range(address, address + len(flags)))))

    def update(self, span: range, *, exact: bool = False) -> None:
        """Takes account of all writes since the last update. Pass `exact` if `clear` has been told of every one."""
        with self._lock:
            for page, bits, data in self._marked_pages(span):
                if bits.any() and not exact and zlib.crc32(data.data) != self._checksums[page]:
                    bits &= self._surely_poison(bits, data)
                self._checksums[page] = zlib.crc32(data.data) if bits.any() else None
                if self._checksums[page] is None:
                    del self._checksums[page]

    def _surely_poison(self, bits: NDArray, data: NDArray) -> NDArray:
        """Finds the bytes of a page that must still be poison.

        Real data often has the poison's value in one byte, or in a run of 8-bit elements, but not in a whole word.
        """
        poisoned = np.zeros(_PAGE_BYTES, bool)
        words = data[: len(data) & -4].view(np.uint32) == _POISONED_WORD
        was_filled = words.all() and not np.unpackbits(bits, count=len(data), bitorder="little").all()
        if not (self._holds_bytes or was_filled):
            poisoned[: 4 * len(words)] = words.repeat(4)
        return np.packbits(poisoned, bitorder="little")

    def _aligned(self, address: int, flags: NDArray) -> tuple[NDArray, NDArray]:
        """Returns the part of `bits` that the flags fall in, and the flags packed as bits in the same positions."""
        first, shift = divmod(address - self.span.start, 8)
        packed = np.packbits(np.concatenate([np.zeros(shift, bool), flags]), bitorder="little")
        bits = self.bits[first : first + len(packed)]
        return bits, packed[: len(bits)]

    def _pages(self, span: range) -> range:
        start, stop = span.start - self.span.start, span.stop - self.span.start
        return range(start // _PAGE_BYTES, ceil_div(stop, _PAGE_BYTES)) if span else range(0)

    def _marked_pages(self, span: range) -> Iterator[tuple[int, NDArray, NDArray]]:
        for page in filter(self._checksums.__contains__, self._pages(span)):
            addresses = self.span[page * _PAGE_BYTES :][:_PAGE_BYTES]
            yield (
                page,
                self.bits[page * _PAGE_BYTES // 8 :][: _PAGE_BYTES // 8],
                host_bytes(addresses.start, len(addresses)),
            )


class UnwrittenView(NamedTuple):
    """The marks as one launch sees them. The launch may run on a copy of the caller's array."""

    marks: Unwritten
    shift: int  # from an address in the launch to the same byte in the caller's array
