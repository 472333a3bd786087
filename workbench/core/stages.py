"""Where an operand's elements lie in a shared-memory stage, and which thread loads each of them.

Every map here takes integers or NumPy arrays of them. Offsets count elements. In a loader's arguments, as in spec
kernels, a unit is a thread and a plane is a warp.
"""

import functools
from collections.abc import Callable, Collection
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal, NamedTuple, Self, TypeAlias, get_args

import numpy as np

from workbench.core.checks import is_positive, name_of, require_choice, require_positive
from workbench.core.dtypes import NDArray
from workbench.core.errors import InvalidConfig
from workbench.core.layouts import VECTOR_BYTES, round_up
from workbench.core.targets import WARP_SIZE
from workbench.core.tensor_maps import SWIZZLES, swizzled

Major = Literal["row_major", "col_major"]
Ident = Literal["lhs", "rhs", "acc", "out"]
OrderName = Literal["row_major", "col_major", "ordered", "tma"]
TilingOrder: TypeAlias = Callable[[Any, Any, int, int], Any]  # (row, column, rows, columns) of tiles -> its number
Loader: TypeAlias = Callable[[Any, Any, int, int], Any]  # (unit, task, units, slots) -> slot; too large a slot is idle


class Extent(NamedTuple):
    rows: int
    columns: int


@dataclass(frozen=True)
class TiledLayout:
    """A matrix cut into a grid of tiles. Within a tile, elements are numbered in the matrix's own layout."""

    tile: tuple[int, int]  # elements of a tile, as (rows, columns)
    tiles: tuple[int, int]  # tiles of one buffer
    layout: Major = "row_major"
    _: KW_ONLY
    ident: Ident = "lhs"
    buffers: int = 1  # how many lie side by side along k; only lhs and rhs have several

    def __post_init__(self) -> None:
        for name in ("tile", "tiles"):
            extent = getattr(self, name)
            if not isinstance(extent, Collection) or len(extent) != 2 or not all(map(is_positive, extent)):
                raise InvalidConfig(f"{name}={extent!r}, but it counts (rows, columns). Use two positive integers.")
            object.__setattr__(self, name, Extent(*extent))
        require_choice("layout", self.layout, get_args(Major))
        require_choice("ident", self.ident, get_args(Ident))
        require_positive("buffers", self.buffers)

    @property
    def rows(self) -> int:
        return self.tile[0] * self.tiles[0]

    @property
    def columns(self) -> int:
        return self.tile[1] * self.tiles[1]

    @property
    def tile_elements(self) -> int:
        return self.tile[0] * self.tile[1]

    @property
    def run(self) -> int:
        """How many elements of a tile are contiguous in the matrix."""
        return self.tile[self.layout == "row_major"]

    def shape(self) -> tuple[tuple[int, int], int]:
        """The tiles of all buffers, and the elements of one tile."""
        rows, columns = self.tiles
        along_k = {"lhs": (rows, columns * self.buffers), "rhs": (rows * self.buffers, columns)}
        return along_k.get(self.ident, (rows, columns)), self.tile_elements

    def to_source(self, tile_row: Any, tile_column: Any, position: Any) -> tuple[Any, Any]:
        """The (row, column) in the matrix of a position in a tile."""
        tiles, elements = self.shape()
        given = {"tile_row": tile_row, "tile_column": tile_column, "position": position}
        for (name, values), count in zip(given.items(), (*tiles, elements), strict=True):
            if len(outside := np.extract(np.less(values, 0) | np.greater_equal(values, count), values)):
                raise ValueError(f"{name} is {outside[0]}, but in this layout it runs from 0 to {count - 1}.")
        return self._element(tile_row, tile_column, position)

    def _element(self, tile_row: Any, tile_column: Any, position: Any) -> tuple[Any, Any]:
        line, along = position // self.run, position % self.run
        row, column = (line, along) if self.layout == "row_major" else (along, line)
        return tile_row * self.tile[0] + row, tile_column * self.tile[1] + column


@dataclass(frozen=True, kw_only=True)
class StageLayout(TiledLayout):
    """One buffer of a stage in shared memory: whole tiles lie in a tiling order, and are then swizzled."""

    itemsize: int
    order: OrderName | TilingOrder = "row_major"
    swizzle: int = 0  # bytes: 0, 32, 64 or 128
    planes: int = 1  # the warps among which the "ordered" order divides the rows of tiles

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive("itemsize", self.itemsize)
        require_positive("planes", self.planes)
        require_choice("swizzle", self.swizzle, SWIZZLES)
        if self.order == "tma":
            object.__setattr__(self, "order", "col_major" if self.layout == "row_major" else "row_major")
        if callable(self.order):
            _numbering(self.order, self.tiles)
        else:
            require_choice("order", self.order, get_args(OrderName))
        if self.order == "ordered" and self.tiles[0] % self.planes:
            raise InvalidConfig(f"{self.planes} warps cannot share {self.tiles[0]} rows of tiles. Use a divisor.")

    def strided(self) -> Self:
        """The same stage stored as one dense matrix, so that a tile is a strided window of it."""
        return replace(self, tile=(self.rows, self.columns), tiles=(1, 1), order="row_major")

    @property
    def elements(self) -> int:
        return self.rows * self.columns

    @property
    def period(self) -> int:
        """The bytes after which the swizzle repeats. A buffer starts at a multiple of them."""
        return max(8 * self.swizzle, VECTOR_BYTES)

    @property
    def bytes(self) -> int:
        return round_up(self.elements * self.itemsize, self.period)

    @property
    def band(self) -> int:
        """Every named order goes down a band of this many rows of tiles, then across, then to the next band."""
        return {"col_major": self.tiles[0], "ordered": self.tiles[0] // self.planes}.get(str(self.order), 1)

    def tile_number(self, row: Any, column: Any) -> Any:
        if callable(self.order):
            return _numbering(self.order, self.tiles)[0][row, column]
        return (row // self.band * self.tiles[1] + column) * self.band + row % self.band

    def tile_at(self, number: Any) -> tuple[Any, Any]:
        if callable(self.order):
            flat = _numbering(self.order, self.tiles)[1][number]
            return flat // self.tiles[1], flat % self.tiles[1]
        across = number // self.band
        return across // self.tiles[1] * self.band + number % self.band, across % self.tiles[1]

    def source(self, offset: Any) -> tuple[Any, Any]:
        """The (row, column) that belongs at an offset, before the swizzle."""
        return self._element(*self.tile_at(offset // self.tile_elements), offset % self.tile_elements)

    def swizzled(self, offset: Any) -> Any:
        return swizzled(offset * self.itemsize, self.swizzle) // self.itemsize

    def offset(self, row: Any, column: Any) -> Any:
        """The offset in the buffer at which an element is stored, after the swizzle."""
        rows, columns = self.tile
        line, along = (row % rows, column % columns)[:: 1 if self.layout == "row_major" else -1]
        number = self.tile_number(row // rows, column // columns)
        return self.swizzled(number * self.tile_elements + line * self.run + along)


@functools.lru_cache(64)
def _numbering(order: TilingOrder, tiles: tuple[int, int]) -> tuple[NDArray, NDArray]:
    """A user's order as a table, and its inverse."""
    row, column = np.indices(tiles)
    numbers = np.broadcast_to(order(row, column, *tiles), tiles)
    if len(missing := np.setdiff1d(np.arange(numbers.size), numbers)):
        raise InvalidConfig(
            f"the tiling order {name_of(order)} gives none of {tiles[0]} x {tiles[1]} tiles the number {missing[0]}. "
            f"Return each of 0 to {numbers.size - 1} once."
        )
    return numbers.astype(np.int32), numbers.argsort(axis=None).astype(np.int32)


def cyclic(unit: Any, task: Any, units: int, slots: int) -> Any:
    """Neighbouring threads load neighbouring vectors, and all move on together."""
    return unit + task * units


def tilewise(unit: Any, task: Any, units: int, slots: int) -> Any:
    """Each warp fills its own run of whole tiles."""
    return unit // WARP_SIZE * (slots * WARP_SIZE // units) + task * WARP_SIZE + unit % WARP_SIZE


# "strided" is cyclic over a strided stage, and "ordered" is tilewise in the "ordered" order.
LOADERS: dict[str, Loader] = {"cyclic": cyclic, "strided": cyclic, "tilewise": tilewise, "ordered": tilewise}
