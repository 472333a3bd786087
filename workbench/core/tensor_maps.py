"""Tensor maps (TMA descriptors): the hardware's rules for them, and the emulator's own 128-byte encoding."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.core.dtypes import BF16, F16, F32, F64, I32, I64, U32, U64, DType, bits_type
from workbench.core.errors import InvalidConfig
from workbench.core.layouts import VECTOR_BYTES, Layout, Shape

SWIZZLES = (0, 32, 64, 128)  # bytes
MAX_BOX = 256

# The fields' names and the types' numbers are those of PTX's tensormap.replace. Axes run innermost first.
_U8, _U16 = np.dtype(np.uint8), np.dtype(np.uint16)
ELEMENT_TYPES: tuple[DType, ...] = (_U8, _U16, U32, I32, U64, I64, F16, F32, F32, F64, BF16, F32, F32, _U8, _U8, _U8)
TF32 = 11  # f32 that a load rounds to nearest even at 10 bits of fraction
# Elements of 4 bits; and of 4 or 6 bits, of which a load puts each 16 at the start of 16 bytes.
FP4, PADDED_FP4, PADDED_FP6 = 13, 14, 15
NARROW_BITS = {FP4: 4, PADDED_FP4: 4, PADDED_FP6: 6}
DESCRIPTOR: DType = np.dtype(
    [
        ("global_address", "u8"),
        # CUTLASS's host code clears bit 85 to work around a fault of the driver. The rank never has that bit set.
        *((name, "u4") for name in ("rank", "elemtype", "interleave_layout", "swizzle_mode", "swizzle_atomicity")),
        ("fill_mode", "u4"),
        ("global_stride", "u8", 4),
        ("global_dim", "u4", 5),
        ("box_dim", "u4", 5),
        ("element_stride", "u4", 5),
        ("unused", "u4"),
    ]
)


def swizzled(address: Any, span: int, atom_bits: int = 4) -> Any:
    """Applies a swizzle of `span` bytes, or none if 0, to a shared-memory address. Applying it twice undoes it.

    It moves 2**atom_bits bytes as one.
    """
    return address ^ (address >> 7 & max((span >> atom_bits) - 1, 0)) << atom_bits


@dataclass(frozen=True)
class Tiling:
    """What a tensor map describes: an array, and the box that one copy moves. Both list the slowest axis first."""

    layout: Layout
    box: Shape
    swizzle: int
    tf32: bool = False
    pads_with_nan: bool = False  # in place of zeros, where a box reaches past the array
    narrow: int = 0  # one of NARROW_BITS' types. The layout and the box then count bytes, each in its own memory.
    atom_bytes: int = 16  # what the swizzle moves as one

    def __post_init__(self) -> None:
        layout, box = self.layout, self.box
        row = box[-1] * layout.dtype.itemsize if box else 0
        rules = {
            "one to five axes, and a box with as many": 1 <= len(layout.shape) == len(box) <= 5,
            "elements of 1, 2, 4 or 8 bytes": layout.dtype.itemsize in (1, 2, 4, 8),
            "extents from 1 to 2**32": all(1 <= extent <= 2**32 for extent in layout.shape),
            "a contiguous last axis": layout.strides[-1:] == (1,) or layout.shape[-1:] == (1,),
            "other strides that are multiples of 16 bytes and not negative; pad the rows": all(
                stride >= 0 and stride % VECTOR_BYTES == 0 for stride in layout.byte_strides[:-1]
            ),
            "a start that is aligned to 16 bytes": layout.alignment == VECTOR_BYTES,
            f"a box with extents from 1 to {MAX_BOX}": all(1 <= extent <= MAX_BOX for extent in box),
            f"a box whose rows are a multiple of 16 bytes, not {row}": row % VECTOR_BYTES == 0,
            "a swizzle of None, 32, 64 or 128 bytes": self.swizzle in SWIZZLES,
            f"a box whose rows fit in the swizzle, and they have {row} bytes": not self.swizzle or row <= self.swizzle,
        }
        for rule, holds in rules.items():
            if not holds:
                raise InvalidConfig(f"a tensor map of {layout} with box {box} and swizzle {self.swizzle} needs {rule}.")

    @property
    def element_type(self) -> DType:
        return self.layout.dtype if self.layout.dtype in ELEMENT_TYPES else bits_type(self.layout.dtype)

    def in_elements(self) -> tuple[Shape, Shape]:
        """The extents of the array and of the box as the hardware counts them, with the fastest axis first."""
        (extent, *extents), (row, *rows) = self.layout.shape[::-1], self.box[::-1]
        return (extent * 8 // NARROW_BITS.get(self.narrow, 8), *extents), (row << (self.narrow == FP4), *rows)

    def descriptor(self, address: int) -> bytes:
        fields, rank = np.zeros((), DESCRIPTOR), len(self.box)
        fields["global_address"], fields["rank"] = address, rank - 1
        fields["elemtype"] = self.narrow or (TF32 if self.tf32 else ELEMENT_TYPES.index(self.element_type))
        fields["swizzle_atomicity"] = self.atom_bytes // 16 - 1
        fields["swizzle_mode"], fields["fill_mode"] = SWIZZLES.index(self.swizzle), self.pads_with_nan
        fields["global_dim"][:rank], fields["box_dim"][:rank] = self.in_elements()
        fields["global_stride"][: rank - 1] = self.layout.byte_strides[-2::-1]
        return fields.tobytes()
