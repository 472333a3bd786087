"""The bytes of global memory that a launch or a copy has used. Importing this loads no native code."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from workbench.core.dtypes import NDArray

# The uses of a byte. A late read follows griddepcontrol.launch_dependents, and a strong write is atomic or volatile.
READ, READ_LATE, WRITTEN, STRONGLY_WRITTEN, USES = range(5)


class Piece(NamedTuple):
    """A row of `bitmaps` for each use, with a bit for each byte from the host address `8 * first` on."""

    first: int
    bitmaps: NDArray

    @staticmethod
    def of_range(start: int, stop: int, use: int) -> "Piece":
        bitmaps = np.zeros((USES, (stop + 7) // 8 - start // 8), np.uint8)
        bitmaps[use] = 255
        bitmaps[use, :1] &= 255 << start % 8 & 255
        bitmaps[use, -1:] &= 255 >> -stop % 8
        return Piece(start // 8, bitmaps)

    @staticmethod
    def of_view(start: int, shape: Sequence[int], strides: Sequence[int], size: int, use: int) -> "Piece":
        """For a strided array of elements of `size` bytes, which is not empty."""
        start += sum((count - 1) * min(stride, 0) for count, stride in zip(shape, strides, strict=True))
        counts, steps = list[int](), list[int]()  # of the axes that leave gaps
        for step, count in sorted(zip(map(abs, strides), shape, strict=True)):
            if step <= size:
                size += step * (count - 1)
            elif count > 1:
                counts, steps = [*counts, count], [*steps, step]
        stop = start + size + sum((count - 1) * step for count, step in zip(counts, steps, strict=True))
        piece = Piece.of_range(start, stop, use)
        if counts:
            used = np.zeros(8 * piece.bitmaps.shape[1], bool)
            np.ndarray((*counts, size), bool, used, start % 8, (*steps, 1))[...] = True
            piece.bitmaps[use] = np.packbits(used, bitorder="little")
        return piece

    def starts_in(self, span: range) -> bool:
        return span.start // 8 <= self.first and 8 * self.first < span.stop

    @property
    def stop(self) -> int:
        return self.first + int(self.bitmaps.shape[1])

    def overlaps(self, others: Iterable["Piece"]) -> Iterator[tuple[NDArray, NDArray]]:
        """For each of `others` that shares addresses with this one, yields views of both over those addresses."""
        for other in others:
            if (first := max(self.first, other.first)) < (stop := min(self.stop, other.stop)):
                ours, theirs = (x.bitmaps[:, first - x.first : stop - x.first] for x in (self, other))
                yield ours, theirs


class Footprint(NamedTuple):
    """`name` says what work it was, and `cure` how to order later work after it."""

    pieces: tuple[Piece, ...] = ()
    name: str = ""
    cure: str = ""

    def repeats(self, other: "Footprint") -> bool:
        """Whether both are of the same work, and use the same bytes in the same ways."""
        if (self.name, len(self.pieces)) != (other.name, len(other.pieces)):
            return False
        pairs = zip(self.pieces, other.pieces, strict=True)
        return all(
            ours.first == theirs.first and np.array_equal(ours.bitmaps, theirs.bitmaps) for ours, theirs in pairs
        )

    def meets(self, piece: Piece, uses: slice) -> bool:
        """Whether it has made one of these uses of a byte that the piece has."""
        shared = piece.overlaps(self.pieces)
        return any((np.bitwise_or.reduce(ours) & theirs[uses]).any() for ours, theirs in shared)

    def clash(self, other: "Footprint") -> tuple[int, str] | None:
        """The address of a byte that both use and at least one writes, and whether the other "reads" or "writes" it."""
        for piece, rival in itertools.product(self.pieces, other.pieces):
            for ours, theirs in piece.overlaps([rival]):
                for verb, mine, its in (("writes", ours, theirs[WRITTEN:]), ("reads", ours[WRITTEN:], theirs)):
                    both = np.bitwise_or.reduce(mine) & np.bitwise_or.reduce(its)
                    if both.any():
                        byte = int(np.argmax(both != 0))
                        bit = int(np.unpackbits(both[byte : byte + 1], bitorder="little").argmax())
                        return 8 * (max(piece.first, rival.first) + byte) + bit, verb
        return None


class Overlap(NamedTuple):
    """The work that may run at the same time as a launch."""

    beside: Sequence[Footprint] = ()  # in other streams
    previous: Footprint | None = None  # the launch before a dependent one, until it waits for that
    keeps_reads: bool = False  # whether later work may too, so that the launch's own footprint must have all its reads


ALONE = Overlap()


def gathered(footprints: Iterable[Footprint], first: int, size: int) -> NDArray | None:
    """Joins the footprints into bitmaps of `size` bytes from `first` on. Returns None if they have nothing there."""
    pieces = [
        piece for each in footprints for piece in each.pieces if first < piece.stop and piece.first < first + size
    ]
    if not pieces:
        return None
    joined = Piece(first, np.zeros((USES, size), np.uint8))
    for ours, theirs in joined.overlaps(pieces):
        np.bitwise_or(ours, theirs, out=ours)
    return joined.bitmaps
