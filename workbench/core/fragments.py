"""Tensor-core fragments: which element of a matrix each value of each lane is.

Every layout is a function from arrays (lane, value) to arrays (row, column). Values count elements, not registers:
`per_register` neighbours share one.
"""

import functools
from collections.abc import Callable
from typing import TypeAlias

from workbench.core.dtypes import NDArray

Coordinates: TypeAlias = tuple[NDArray, NDArray]
Fragment: TypeAlias = Callable[[NDArray, NDArray], Coordinates]


@functools.cache
def lhs_fragment(rows: int, per_register: int) -> Fragment:
    """The A operand of `mma` and `wgmma`, with 8 or 16 rows. Registers go down in groups of 8 rows, then along k."""

    def coordinates(lane: NDArray, value: NDArray) -> Coordinates:
        along_k, group = divmod(value // per_register, rows // 8)
        return 8 * group + lane // 4, (4 * along_k + lane % 4) * per_register + value % per_register

    return coordinates


@functools.cache
def rhs_fragment(per_register: int) -> Fragment:
    """The B operand of `mma`, as (k, n). It is the transpose of an A with 8 rows."""
    return transposed(lhs_fragment(8, per_register))


def accumulator_fragment(rows: int) -> Fragment:
    """The C and D operands of `mma`, and of one warp of `wgmma`. Pairs of columns lie as A's pairs along k do."""
    return lhs_fragment(rows, 2)


def transposed(fragment: Fragment) -> Fragment:
    return lambda lane, value: fragment(lane, value)[::-1]


def tiled(fragment: Fragment, values: int, step: tuple[int, int], tiles: int) -> Fragment:
    """`tiles` fragments of `values` each, `step` apart. Values beyond them repeat from the start."""

    def coordinates(lane: NDArray, value: NDArray) -> Coordinates:
        row, column = fragment(lane, value % values)
        tile = value // values % tiles
        return row + step[0] * tile, column + step[1] * tile

    return coordinates


def matrices_fragment(count: int, per_register: int, is_transposed: bool) -> Fragment:
    """The layout of `ldmatrix` and `stmatrix`: one register for each 8-row matrix, with the matrices stacked."""
    one = rhs_fragment(per_register) if is_transposed else lhs_fragment(8, per_register)
    return tiled(one, per_register, (8, 0), count)


def byte_matrices_fragment(shape: str, count: int) -> Fragment:
    """The same for Blackwell's shapes with 8-bit elements. A row is the 16 bytes at one lane's address."""
    if shape == "m16n16":
        return tiled(lambda lane, value: (lane % 4 * 4 + value % 4, lane // 4 + value // 4 * 8), 8, (16, 0), count)
    return tiled(transposed(accumulator_fragment(16)) if shape == "m16n8" else lhs_fragment(8, 4), 4, (8, 0), count)
