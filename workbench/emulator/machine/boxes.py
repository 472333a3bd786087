"""What bulk copies and tensor (TMA) copies do.

A tensor copy moves a *box* of a tensor, clipped at the tensor's edges, to or from a swizzled *tile* in shared memory.
A plain bulk copy is a box of one row. Both move 16-byte *pieces*.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import float32 as f32
from numpy import uint8 as u8
from numpy import uint32 as u32

from workbench.core.dtypes import NDArray
from workbench.core.tensor_maps import DESCRIPTOR, ELEMENT_TYPES, FP4, MAX_BOX, PADDED_FP4, TF32, swizzled
from workbench.emulator.arithmetic.conversions import between_floats
from workbench.emulator.arithmetic.floats import PLAIN
from workbench.emulator.arithmetic.formats import FORMATS
from workbench.emulator.intrinsics import address_of, at, call, record
from workbench.emulator.native import fields, i64, inline, native, outlined

MAX_AXES, MAX_BOX_BYTES = 5, 2**18
# The records of its axes follow a box, innermost first.
BOX = fields(
    *("axes", "elemtype", "itemsize", "size"),
    *("row", "pitch", "swizzle"),  # the bytes of a row; of a row in the tile; and of the swizzle's span, or 0
    "atom_bits",  # log2 of the bytes that the swizzle moves as one
    "packed",  # the bytes in the tensor of each 16 in the tile
    "fill",  # the 16 bits that a load repeats outside the tensor
    *("tensor", "reach"),  # the address of its first element inside the tensor, and the bytes from there to its last
    *("tile", "phase", "span"),  # the tile's host address, its shared address modulo 1,024, and the bytes that it spans
    "loads",  # whether the tile is the destination
)
# Of the box's `extent` elements along an axis, `count` lie inside the tensor, from the one at `first` on.
AXIS = fields("corner", "extent", "first", "count", "stride")
_AXIS_BYTES, _AXES_AT = AXIS.itemsize, BOX.itemsize
BOX_BYTES = BOX.itemsize + MAX_AXES * AXIS.itemsize

# What may be wrong with a box.
NO_MAP, UNMODELLED, MISALIGNED, NEGATIVE_CORNER, TOO_LARGE = range(1, 6)

_STRIDES, _EXTENTS, _BOX, _STEPS = (
    dict(DESCRIPTOR.fields or ())[name][1] for name in ("global_stride", "global_dim", "box_dim", "element_stride")
)
_ITEMSIZES = tuple(dtype.itemsize for dtype in ELEMENT_TYPES)
_NAN = 0x7FF7
_swizzled, _to_tf32 = inline(swizzled), between_floats(FORMATS["tf32"], FORMATS["f32"], PLAIN).function


@inline
def axis_of(box: Any, number: int) -> Any:
    return record(address_of(box) + _AXES_AT + number * _AXIS_BYTES, AXIS)


@inline
def make_plain(box: Any, size: int) -> None:
    box.axes, box.elemtype, box.itemsize, box.swizzle, box.atom_bits, box.packed = 1, 0, 1, 0, 4, 16
    box.size = box.row = box.pitch = box.reach = axis_of(box, 0).count = size
    axis_of(box, 0).first = 0


@inline
def _in_tensor(box: Any, byte: int) -> Any:
    """Converts an offset along a row of the tile to one along a row of the tensor."""
    return byte * box.packed >> 4


@inline
def clip(box: Any, tensor_map: int) -> Any:
    """Fills in a box that has its `axes`, their corners and `loads`. Returns what is wrong with it, or 0."""
    said = record(tensor_map, DESCRIPTOR)
    if said.rank != box.axes - 1 or said.elemtype >= len(_ITEMSIZES):
        return NO_MAP
    box.elemtype, box.tensor = said.elemtype, said.global_address
    box.itemsize = box.size = box.reach = _ITEMSIZES[said.elemtype]
    box.packed = 16 if said.elemtype < PADDED_FP4 else 8 if said.elemtype == PADDED_FP4 else 12
    skips = is_negative = is_empty = False
    is_split = said.elemtype >= FP4 and axis_of(box, 0).corner % (32 if said.elemtype == FP4 else 16) != 0
    for number in range(box.axes):
        axis, extent = axis_of(box, number), i64(at(tensor_map + _EXTENTS, u32)[number])
        axis.extent = at(tensor_map + _BOX, u32)[number]
        axis.stride = at(tensor_map + _STRIDES, i64)[number - 1] if number else box.itemsize
        if not 0 < axis.extent <= MAX_BOX or axis.stride >> 40:
            return NO_MAP
        if said.elemtype == FP4 and not number:  # Two elements count as one byte.
            axis.corner, axis.extent, extent = axis.corner // 2, (axis.extent + 1) // 2, extent // 2
        start = max(axis.corner, 0)
        axis.first, axis.count = start - axis.corner, max(min(axis.corner + axis.extent, extent) - start, 0)
        box.size *= axis.extent
        box.tensor += start * axis.stride if number else _in_tensor(box, start * box.itemsize)
        box.reach += (
            (axis.count - 1) * axis.stride if number else _in_tensor(box, axis.count * box.itemsize) - box.itemsize
        )
        skips |= at(tensor_map + _STEPS, u32)[number] > 1
        is_negative, is_empty = is_negative | (axis.corner < 0), is_empty | (axis.count == 0)
    box.row, box.swizzle = (
        axis_of(box, 0).extent * box.itemsize,
        16 << said.swizzle_mode if 0 < said.swizzle_mode < 4 else 0,
    )
    box.pitch = box.swizzle or box.row  # A short row still takes the swizzle's whole span.
    box.fill, box.reach = _NAN if said.fill_mode and box.itemsize > 1 else 0, 0 if is_empty else box.reach
    box.atom_bits = 4 + (said.swizzle_atomicity + 1) // 2 if box.swizzle == 128 else 4
    is_unusual = said.swizzle_atomicity == 2 or said.swizzle_mode > 3 or (box.packed < 16 and not box.loads)
    if said.interleave_layout or skips or box.row > box.pitch or is_unusual:
        return UNMODELLED
    if is_split or axis_of(box, 0).corner * box.itemsize % 16 or box.row % 16:
        return MISALIGNED
    return NEGATIVE_CORNER if is_negative and not box.loads else TOO_LARGE if box.size > MAX_BOX_BYTES else 0


@inline
def _in_tile(box: Any, row: int, byte: int) -> Any:
    return _swizzled(box.phase + row * box.pitch + byte, box.swizzle, box.atom_bits) - box.phase


@inline
def place(box: Any, shared_address: int) -> None:
    """Works out the span of a tile at this address. The longest swizzle repeats every 1,024 bytes."""
    box.phase, box.span = shared_address & 1023, 0
    for offset in range(max(box.size - 128, 0), box.size, 16):
        box.span = max(box.span, _in_tile(box, offset // box.row, offset % box.row) + 16)


@inline
def _row_in_tensor(box: Any, row: int) -> Any:
    """Returns where a row of the box starts in the tensor, and the range of its bytes that are inside."""
    inner = axis_of(box, 0)
    first = inner.first * box.itemsize
    address, is_inside = box.tensor - _in_tensor(box, first), box.reach != 0
    for number in range(1, box.axes):
        axis = axis_of(box, number)
        row, index = divmod(row, axis.extent) if number + 1 < box.axes else (0, row)
        address += (index - axis.first) * axis.stride
        is_inside &= 0 <= index - axis.first < axis.count
    return address, first, first + (inner.count * box.itemsize if is_inside else 0)


@outlined
def _round_to_tf32(piece: int) -> None:
    for element in range(4):
        at(piece, u32)[element] = _to_tf32(at(piece, f32)[element])


@outlined
def carry_out(box: Any, reducer: int) -> None:
    """`reducer` is 0, or a callback that takes a target, a source and a size, and reduces one into the other."""
    for row in range(box.size // box.row if box.size else 0):
        start, first, stop = _row_in_tensor(box, row)
        for byte in range(0, box.row, 16):
            tile, inside = (
                box.tile + _in_tile(box, row, byte),
                min(stop - byte, box.packed) if first <= byte < stop else 0,
            )
            to, source = (tile, start + _in_tensor(box, byte)) if box.loads else (start + byte, tile)
            if reducer:
                call(reducer, (to, source, inside))
            elif inside == 16:
                at(to, i64)[0], at(to, i64)[1] = at(source, i64)[0], at(source, i64)[1]
            else:
                for offset in range(16 if box.loads else inside):
                    at(to, u8)[offset] = at(source, u8)[offset] if offset < inside else box.fill >> 8 * (offset & 1)
            if box.elemtype == TF32 and box.loads and inside:
                _round_to_tf32(to)


@inline
def piece_width(box: Any) -> Any:
    """The size of the pieces that the monitor is told of. They are single elements if the tensor's edge cuts one."""
    return box.itemsize if axis_of(box, 0).count * box.itemsize % 16 else 16


@inline
def has_whole_rows(box: Any) -> Any:
    """Whether the box lies inside the tensor, and each row fills the same stretch of the tile as without a swizzle."""
    is_whole = box.packed == 16 and box.row == box.pitch and (not box.swizzle or box.phase % box.swizzle == 0)
    for number in range(max(box.axes, 1)):
        axis = axis_of(box, number)
        is_whole &= axis.count * box.itemsize == box.row if number == 0 else axis.count == axis.extent
    return is_whole


@inline
def list_rows(box: Any, first: int, count: int, in_tensor: Any) -> None:
    """Gives the host addresses at which `count` rows start in the tensor."""
    for row in range(count):
        in_tensor[row] = _row_in_tensor(box, first + row)[0]


@outlined
def list_pieces(box: Any, first: int, count: int, targets: Any, sources: Any) -> None:
    """Gives the host addresses of `count` pieces, with 0 for what is outside the tensor."""
    width = piece_width(box)
    (row, byte), piece = divmod(first * width, box.row), 0
    in_tile, in_tensor = (targets, sources) if box.loads else (sources, targets)
    tile, phase, swizzle, loads = box.tile, box.phase, box.swizzle, box.loads
    while piece < count:
        (start, inside, stop), line = _row_in_tensor(box, row), phase + row * box.pitch
        for offset in range(byte, min(box.row, byte + (count - piece) * width), width):
            is_inside = inside <= offset < stop
            in_tensor[piece] = start + _in_tensor(box, offset) if is_inside else 0
            in_tile[piece] = (
                tile - phase + _swizzled(line + offset, swizzle, box.atom_bits) if loads or is_inside else 0
            )
            piece += 1
        row, byte = row + 1, 0


# The rest is for spec kernels, which only load.


@native
def _describe(address: int, tensor_map: int, corner: NDArray, size: int, shared_address: int) -> int:
    box = record(address, BOX)
    box.axes, box.loads = len(corner), 1
    for number in range(len(corner)):
        axis_of(box, number).corner = corner[number]
    if tensor_map:
        clip(box, tensor_map)
    else:
        make_plain(box, size)
    place(box, shared_address)
    return int(piece_width(box))


@native
def _carry_out(address: int) -> None:
    carry_out(record(address, BOX), i64(0))


@native
def _list_pieces(address: int, ends: NDArray) -> None:
    targets, sources = at(i64(ends[0].ctypes.data), i64), at(i64(ends[1].ctypes.data), i64)
    list_pieces(record(address, BOX), i64(0), ends.shape[1], targets, sources)


class Load:
    """A bulk copy to shared memory. Check the `span` bytes of its destination before it is carried out."""

    def __init__(self, target: int, shared_address: int, tensor_map: int, corner: Sequence[int], size: int = 0) -> None:
        """`tensor_map` points to a map of a tensor at a host address. `corner` has the innermost axis first."""
        self._bytes = np.zeros(BOX_BYTES, np.uint8)
        self._address, self._box = self._bytes.ctypes.data, self._bytes[:_AXES_AT].view(BOX)[0]
        self._width = _describe(self._address, tensor_map, np.array(corner, np.int64), size, shared_address)
        self._box["tile"], self.size, self.span = target, int(self._box["size"]), int(self._box["span"])

    @staticmethod
    def of_bytes(target: int, source: int, size: int) -> "Load":
        load = Load(target, 0, 0, (), size)
        load._box["tensor"] = source
        return load

    def carry_out(self) -> None:
        _carry_out(self._address)

    def pieces(self) -> tuple[NDArray, NDArray, int]:
        """For the monitor: the host addresses of the targets and sources of its pieces, and the size of a piece."""
        _list_pieces(self._address, ends := np.empty((2, self.size // self._width), np.int64))
        return ends[0], ends[1], self._width
