"""Maps a grid of thread blocks, or cubes, to output tiles: the shape of the grid, and the order of the tiles."""

import math
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from workbench.core.errors import InvalidConfig
from workbench.core.launch import Dim3
from workbench.core.layouts import ceil_div, round_up
from workbench.core.targets import MAX_GRID

CubeCount = Literal["from_problem", "flattened", "sm", "spread"]
GlobalOrder = Literal["row_major", "col_major", "swizzle_row", "swizzle_col"]
# The idle blocks that the "sm" strategy allows: none, any number, or this fraction of the SMs.
SmUsage: TypeAlias = Literal["exact", "full"] | tuple[int, int]


@dataclass(frozen=True)
class CubeOrder:
    """The order in which blocks take one matrix's output tiles. A swizzle zigzags through bands of `width` tiles."""

    name: GlobalOrder = "row_major"
    width: int = 1
    ragged: bool = False  # whether the last band is narrower

    def fitted(self, counts: Dim3) -> "CubeOrder":
        """This order for these counts of tiles. A band is no wider than the matrix, and one of width 1 is no zigzag."""
        by_rows = self.name in ("row_major", "swizzle_row")
        count = counts[not by_rows]
        if self.name.startswith("swizzle") and (width := min(self.width, count)) > 1:
            return CubeOrder(self.name, width, count % width != 0)
        return CubeOrder("row_major" if by_rows else "col_major")

    def tile(self, index: Any, x_count: Any, y_count: Any) -> tuple[Any, Any, Any]:
        """The (x, y, z) of the output tile at a flat block index. Takes integers, arrays or a spec kernel's values."""
        z, index = index // (x_count * y_count), index % (x_count * y_count)
        if self.name == "row_major":
            return index // y_count, index % y_count, z
        if self.name == "col_major":
            return index % x_count, index // x_count, z
        if self.name == "swizzle_row":
            return *self._snake(index, y_count, x_count)[::-1], z
        return *self._snake(index, x_count, y_count), z

    def _snake(self, index: Any, length: Any, count: Any) -> tuple[Any, Any]:
        """The position along the bands, which are `length` tiles long, and across all `count` tiles."""
        band, within = index // (length * self.width), index % (length * self.width)
        width = self.width - (band == count // self.width) * (self.width - count % self.width)
        step, place = within // width, within % width
        return _turned(step, length, band % 2), band * self.width + _turned(place, width, step % 2)


def _turned(position: Any, length: Any, backwards: Any) -> Any:
    return position + backwards * (length - 1 - 2 * position)


def plan_grid(
    counts: Dim3,
    strategy: CubeCount,
    *,
    multiprocessors: int,
    sm_usage: SmUsage = "exact",
    cubes_first: bool = True,
    limits: tuple[int, int, int] = MAX_GRID,
) -> tuple[CubeCount, Dim3]:
    """The strategy that is really used, and its grid.

    A grid that would exceed the limits becomes "spread". A grid may have surplus blocks, which exit at once.
    """
    total = counts.size
    if strategy == "from_problem" and all(count <= limit for count, limit in zip(counts, limits, strict=True)):
        return strategy, counts
    if strategy == "flattened" and total < limits[0]:
        return strategy, Dim3(total)
    if strategy == "sm":
        used = _multiprocessors_used(total, multiprocessors, sm_usage)
        grid = Dim3(*(ceil_div(total, used), used)[:: 1 if cubes_first else -1])
        if grid.x < limits[0] and grid.y < limits[1]:
            return strategy, grid
    return "spread", _spread(total, limits)


def _multiprocessors_used(total: int, multiprocessors: int, usage: SmUsage) -> int:
    slack = ceil_div(multiprocessors * usage[0], usage[1]) if isinstance(usage, tuple) else 0
    divisors = (d for d in range(1, multiprocessors + 1) if multiprocessors % d == 0)
    return max(d for d in divisors if usage == "full" or round_up(total, d) - total <= slack)


def _spread(total: int, limits: tuple[int, int, int]) -> Dim3:
    ys, zs = ([limit >> shift for shift in range(limit.bit_length())] for limit in limits[1:])
    grids = [Dim3(x, y, z) for z in zs for y in ys if (x := ceil_div(total, y * z)) <= limits[0]]
    if not grids:
        raise InvalidConfig(f"{total:,} blocks exceed a grid's {math.prod(limits):,}. Use a larger global_partition.")
    return min(grids, key=lambda grid: grid.size)
