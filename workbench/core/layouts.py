"""`Layout`, which says where an array's elements lie in memory, and the index arithmetic that plans need."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from workbench.core.dtypes import I64, U32, DType, short_name

VECTOR_BYTES = 16

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Layout:
    """An array's shape, strides and type, without its data.

    Strides count elements, and may be negative or zero. `alignment` is that of element 0, in bytes, up to 16.
    """

    shape: Shape
    strides: Shape
    dtype: DType
    alignment: int = VECTOR_BYTES

    def __post_init__(self) -> None:
        # Libraries disagree on the strides of empty arrays and of axes of extent 1, so no plan may depend on them.
        empty = 0 in self.shape
        strides = (0 if n == 1 or empty else s for n, s in zip(self.shape, self.strides, strict=True))
        object.__setattr__(self, "strides", tuple(strides))

    @staticmethod
    def dense(shape: Shape, dtype: DType, order: Sequence[int] | None = None) -> "Layout":
        """A layout without gaps. `order` lists the axes from slowest to fastest; the default is row-major."""
        strides, stride = [0] * len(shape), 1
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis] = stride
            stride *= shape[axis]
        return shared_layout(tuple(shape), tuple(strides), dtype)

    @functools.cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @functools.cached_property
    def span(self) -> range:
        """The offsets from the lowest element to the highest, gaps included."""
        if self.size == 0:
            return range(0)
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        return range(sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + 1)

    @functools.cached_property
    def distinct_bytes(self) -> int:
        return self.unbroadcast().nbytes

    @property
    def byte_strides(self) -> Shape:
        return tuple(stride * self.dtype.itemsize for stride in self.strides)

    @property
    def axis_order(self) -> list[int]:
        """The axes from slowest to fastest."""
        return sorted(range(len(self.shape)), key=lambda axis: -abs(self.strides[axis]))

    @functools.cached_property
    def is_contiguous(self) -> bool:
        return self.strides == Layout.dense(self.shape, self.dtype).strides

    @property
    def has_adjacent_last_axis(self) -> bool:
        return self.strides[-1] == 1 or self.shape[-1] <= 1

    @property
    def line_alignment(self) -> int:
        """The alignment of every row's start, in elements, up to 16 bytes."""
        return math.gcd(self.alignment // self.dtype.itemsize, *self.strides[:-1])

    @property
    def overlaps_itself(self) -> bool:
        """Whether two elements may share an address.

        They cannot if each stride exceeds the reach of all faster axes.
        """
        reach = 0
        for axis in reversed(self.axis_order):
            extent, stride = self.shape[axis], abs(self.strides[axis])
            if extent > 1 and stride <= reach and self.size:
                return True
            reach += (extent - 1) * stride
        return False

    def broadcast_to(self, shape: Shape) -> "Layout":
        return replace(self, shape=shape, strides=(0,) * (len(shape) - len(self.shape)) + self.strides)

    def transposed(self) -> Self:
        """Swaps the last two axes."""
        (*batch, rows, columns), (*steps, down, across) = self.shape, self.strides
        return replace(self, shape=(*batch, columns, rows), strides=(*steps, across, down))

    def unbroadcast(self) -> "Layout":
        """The layout of the distinct elements, in which every axis of stride 0 has extent 1."""
        shape = tuple(n if stride else min(n, 1) for n, stride in zip(self.shape, self.strides, strict=True))
        return replace(self, shape=shape)

    def __str__(self) -> str:
        text = f"{short_name(self.dtype)}[{', '.join(map(str, self.shape))}]"
        return text if self.is_contiguous else f"{text} with strides {self.strides}"


# Equal layouts from here are one object, whose properties are worked out once and not in every launch.
shared_layout = functools.lru_cache(1024)(Layout)


class Scalar(Layout):
    """A number that reaches the kernel by value."""


def alignment_of(address: int) -> int:
    return math.gcd(address, VECTOR_BYTES)


def vector_size(itemsize: int, shape: Shape, strides: Shape, axis: int = -1) -> int:
    """The most elements along `axis` that one access can move, if element 0 is aligned."""
    if not shape or strides[axis] != 1:
        return 1
    others = list(strides)
    del others[axis]
    return math.gcd(VECTOR_BYTES // itemsize, shape[axis], *others)


def index_type(*layouts: Layout, count: int = 0) -> DType:
    """The type for a kernel's indices: u32 if it holds `count` and every offset, none of them negative, else i64."""
    fits = count < 2**32 and all(layout.span.start == 0 and layout.span.stop < 2**32 for layout in layouts)
    return U32 if fits else I64


def broadcast_shapes(first: Shape, second: Shape) -> Shape | None:
    """Broadcasts two shapes by NumPy's rule. Returns None if they are incompatible."""
    rank = max(len(first), len(second))
    pairs = list(zip(*((1,) * (rank - len(shape)) + shape for shape in (first, second)), strict=True))
    if any(a != b and 1 not in (a, b) for a, b in pairs):
        return None
    return tuple(b if a == 1 else a for a, b in pairs)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


def power_of_two_below(limit: float) -> int:
    """The largest power of two that is at most `limit`, but at least 1."""
    return 1 << max(int(limit), 1).bit_length() - 1


def power_of_two_above(least: float) -> int:
    """The smallest power of two that is at least `least`."""
    return 1 << max(math.ceil(least) - 1, 0).bit_length()
