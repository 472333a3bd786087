"""Blackwell's tensor memory: each block has 128 rows (NVIDIA says lanes) of 512 cells of 32 bits."""

from collections.abc import Callable
from typing import Any, NamedTuple

from workbench.core.checks import require_choice
from workbench.core.dtypes import NDArray
from workbench.core.fragments import Coordinates, Fragment

ROWS, COLUMNS = 128, 512
QUARTER = 32  # Warp w reaches only the rows of quarter w % 4.
UNIT = 32  # Columns are allocated in multiples of this.
# The emulator stores it column by column, so that the rows which a warp reaches are adjacent.
COLUMN_BYTES = 4 * ROWS
BYTES = COLUMNS * COLUMN_BYTES


class AccessShape(NamedTuple):
    """A shape of `tcgen05.ld` and `tcgen05.st`.

    A lane's register lies at the sum of two offsets from the address, each of which is a row and a column.
    """

    rows: int
    registers: int  # for `.x1`
    of_lane: Callable[[Any], tuple[Any, Any]]
    of_register: Callable[[Any], tuple[Any, Any]]


ACCESS_SHAPES = {
    "32x32b": AccessShape(32, 1, lambda t: (t, 0 * t), lambda r: (0 * r, r)),
    # The upper 16 lanes also add the instruction's immediate to their column.
    "16x32bx2": AccessShape(16, 1, lambda t: (t % 16, 0 * t), lambda r: (0 * r, r)),
    "16x64b": AccessShape(16, 1, lambda t: (t // 4 + t % 2 * 8, t // 2 % 2), lambda r: (0 * r, 2 * r)),
    "16x128b": AccessShape(16, 2, lambda t: (t // 4, t % 4), lambda r: (r % 2 * 8, r // 2 * 4)),
    "16x256b": AccessShape(16, 4, lambda t: (t // 4, t % 4 * 2), lambda r: (r // 2 % 2 * 8, r % 2 + r // 4 * 8)),
}


def tensor_memory_fragment(shape: str) -> Fragment:
    """The cell that each register of each lane moves in a `tcgen05.ld` or `.st`. An immediate is taken as 16."""
    require_choice("shape", shape, tuple(ACCESS_SHAPES))

    def coordinates(lane: NDArray, register: NDArray) -> Coordinates:
        (row, column), (down, across) = ACCESS_SHAPES[shape].of_lane(lane), ACCESS_SHAPES[shape].of_register(register)
        return row + down, column + across + lane // 16 * 16 * (shape == "16x32bx2")

    return coordinates
