"""Finds races between the host and a stream, by protecting the pinned and managed pages that running work uses."""

import ctypes
import mmap
from collections.abc import Iterable

import numpy as np

from workbench.dropin.programs.memory import LIBC, Allocation
from workbench.dropin.timeline import Guard
from workbench.emulator.sanitizer.footprint import STRONGLY_WRITTEN, WRITTEN, Footprint, Piece, gathered

_PAGE_BYTES = mmap.PAGESIZE // 8  # in a bitmap


def guards_for(footprint: Footprint, allocations: Iterable[Allocation]) -> list[Guard]:
    """Guards the pages of which the work uses every allocated byte, so that no innocent access can fault."""
    guards = []
    for span in (x.span for x in allocations if x.kind in ("pinned", "managed")):
        count = -(-len(span) // mmap.PAGESIZE)
        if (bitmaps := gathered([footprint], span.start // 8, count * _PAGE_BYTES)) is None:
            continue
        if bitmaps[STRONGLY_WRITTEN].any():  # The host may be polling a flag, after which it may read the rest.
            return []
        unallocated = np.zeros(count * _PAGE_BYTES, np.uint8)
        tail = Piece.of_range(span.stop, span.start + count * mmap.PAGESIZE, WRITTEN).bitmaps[WRITTEN]
        unallocated[len(unallocated) - len(tail) :] = tail
        for is_written, used in ((False, np.bitwise_or.reduce(bitmaps)), (True, bitmaps[WRITTEN])):
            whole = ((used | unallocated) == 255).reshape(count, -1).all(axis=1)
            edges = span.start + mmap.PAGESIZE * np.flatnonzero(np.diff(whole, prepend=False, append=False))
            guards += [Guard(range(*run), is_written) for run in edges.reshape(-1, 2).tolist()]
    return guards


def protect(guards: Iterable[Guard]) -> None:
    for guard in sorted(guards, key=lambda guard: guard.is_written):
        _set_protection(guard.pages, 0 if guard.is_written else mmap.PROT_READ)


def release(guards: Iterable[Guard]) -> None:
    for guard in guards:
        _set_protection(guard.pages, mmap.PROT_READ | mmap.PROT_WRITE)


def _set_protection(pages: range, protection: int) -> None:
    LIBC.mprotect(ctypes.c_void_p(pages.start), ctypes.c_size_t(len(pages)), protection)
