"""What bulk copies and tensor (TMA) copies do.

A tensor copy moves a box of a tensor, clipped at the tensor's edges, to or from a swizzled tile in shared memory.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from workbench.core.dtypes import NDArray, bits_type
from workbench.core.tensor_maps import DESCRIPTOR, ELEMENT_TYPES, TF32, swizzled
from workbench.emulator.arithmetic.conversions import as_tf32

PIECE = np.dtype("V16")

Combine = Callable[[NDArray, NDArray], None]  # writes, or reduces, the second array into the first


class Copy(NamedTuple):
    """A copy that has been checked but not yet carried out."""

    carry_out: Callable[[], None]
    size: int
    # For the monitor: the host addresses of the targets and sources of its pieces, and the size of a piece.
    pieces: Callable[[], tuple[NDArray, NDArray, int]]


def plain_copy(target: NDArray, source: NDArray, combine: Combine = np.copyto) -> Copy:
    """A copy between two arrays of bytes."""

    def pieces() -> tuple[NDArray, NDArray, int]:
        offsets = np.arange(0, target.size, PIECE.itemsize)
        return target.ctypes.data + offsets, source.ctypes.data + offsets, PIECE.itemsize

    return Copy(lambda: combine(target, source), target.size, pieces)


@functools.lru_cache(256)
def decoded(descriptor: bytes) -> dict[str, Any]:
    """A tensor map's fields as plain numbers and lists, which are far quicker to read than NumPy's."""
    fields = np.frombuffer(descriptor, DESCRIPTOR)[0]
    plain = {name: fields[name].tolist() for name in DESCRIPTOR.names or ()}
    return plain | {"swizzle": 16 << plain["swizzle_mode"] if 0 < plain["swizzle_mode"] < 4 else 0}


class Box:
    """The part of a tensor that a copy covers.

    `corner` has the innermost axis first, as PTX does, and the attributes have the slowest axis first. `memory(address,
    reach, itemsize)` must return the tensor's bytes from the box's first element to its last.
    """

    def __init__(self, fields: Any, corner: Sequence[int], memory: Callable[[int, int, int], NDArray]) -> None:
        axes, self._fields = len(corner), fields
        box, extents = fields["box_dim"][:axes], fields["global_dim"][:axes]
        self.dtype = ELEMENT_TYPES[fields["elemtype"]]
        size = self.dtype.itemsize
        self.shape, self.size = box[::-1], math.prod(box) * size
        starts = [max(at, 0) for at in corner]
        counts = [
            max(min(at + n, extent) - start, 0)
            for at, n, extent, start in zip(corner, box, extents, starts, strict=True)
        ]
        strides = [size, *fields["global_stride"][: axes - 1]]
        if min(counts):
            address = fields["global_address"] + sum(a * b for a, b in zip(starts, strides, strict=True))
            reach = size + sum((n - 1) * stride for n, stride in zip(counts, strides, strict=True))
            bytes_ = memory(address, reach, size)
            self._elements: NDArray = np.ndarray(counts[::-1], bits_type(self.dtype), bytes_, 0, strides[::-1])
        else:
            self._elements, starts = np.empty(counts[::-1], bits_type(self.dtype)), list(corner)
        self._inside = tuple(
            slice(start - at, start - at + n) for at, start, n in zip(corner, starts, counts, strict=True)
        )[::-1]

    def places(self, address: int) -> tuple[NDArray, int]:
        """For a tile at this shared address, returns the index of each 16-byte piece, and the bytes that they span."""
        row = self.shape[-1] * self.dtype.itemsize
        # The longest swizzle repeats every 1,024 bytes.
        return _places(address % 1024, self.size, row, self._fields["swizzle"])

    def copy(self, tile: NDArray, places: NDArray, *, loads: bool, combine: Combine = np.copyto) -> Copy:
        """The copy between this box and `tile`, which holds the bytes that `places` span."""
        pieces, elements, fields = tile.view(PIECE), self._elements, self._fields

        def load() -> None:
            box = np.empty(self.shape, elements.dtype)
            if elements.size < box.size:
                box.fill(int("7FF7" * (box.itemsize // 2) or "0", 16) if fields["fill_mode"] else 0)
            box[self._inside] = as_tf32(elements) if fields["elemtype"] == TF32 else elements
            pieces[places] = box.reshape(-1).view(PIECE)

        def store() -> None:
            combine(elements, pieces[places].view(elements.dtype).reshape(self.shape)[self._inside])

        def addresses() -> tuple[NDArray, NDArray, int]:
            in_tensor, width = self._addresses()
            in_tile = (pieces.ctypes.data + 16 * places[:, None] + np.arange(0, 16, width)).ravel()
            return (in_tile, in_tensor, width) if loads else (in_tensor, in_tile * (in_tensor != 0), width)

        return Copy(load if loads else store, self.size, addresses)

    def _addresses(self) -> tuple[NDArray, int]:
        """Returns the host address of each piece of the box, or 0 outside the tensor, and the size of a piece."""
        elements, size = self._elements, self.dtype.itemsize
        step = 1 if elements.shape[-1] * size % 16 else 16 // size
        offsets = np.ix_(*(np.arange(n) * stride for n, stride in zip(elements.shape, elements.strides, strict=True)))
        addresses = np.zeros(self.shape, np.int64)
        addresses[self._inside] = sum(offsets, np.int64(elements.ctypes.data))
        return addresses[..., ::step].flatten(), step * size


@functools.lru_cache(256)
def _places(address: int, size: int, row: int, swizzle: int) -> tuple[NDArray, int]:
    line, within = np.divmod(np.arange(0, size, 16), row)
    pitch = swizzle or row  # A short row still takes the swizzle's whole span.
    places = swizzled(address + line * pitch + within, swizzle) - address >> 4
    return places, 16 * int(places.max() + 1)
