"""Promotion: tensor cores sum a stretch of k from zero, and the sum is scaled and added to an f32 register.

Tensor cores truncate, so this keeps their error from growing with K. The twin of gpu/kernels/matmul/promotion.cuh.
"""

from typing import NamedTuple

from workbench.emulator.kernels.matmul.scales import ScaleOfLine
from workbench.emulator.lanes import Pointer, Value, Warp, f32, fma, minimum


class UniformScale(NamedTuple):
    """One scale for the whole product."""

    scale: float

    def of_rows(self) -> list[float]:
        return [1.0, 1.0]

    def of_columns(self, group: int) -> list[float]:
        return [self.scale, self.scale]


class LineScales:
    """A scale for each row and each column of a plane's 16 x N outputs.

    A lane holds two columns' scales of every 64, and passes them round. The pointers are to the scales of line 0.
    """

    def __init__(self, w: Warp, lhs: Pointer, row: Value, m: Value, rhs: Pointer, column: Value, n: Value, N: int):
        self.w = w
        self.rows = [lhs[minimum(row + w.lane // 4 + 8 * i, m - 1)] for i in range(2)]
        self.columns = [rhs.load(minimum(column + i + 2 * w.lane, n - 1) // 2 * 2, 2) for i in range(0, N, 64)]

    def of_rows(self) -> list[Value]:
        return [scale.astype(f32) for scale in self.rows]

    def of_columns(self, group: int) -> list[Value]:
        """This unit's two columns in a group of eight."""
        source = group % 8 * 4 + self.w.lane % 4
        return [self.w.shuffle(scale.astype(f32), source) for scale in self.columns[group // 8]]


class BlockScales(NamedTuple):
    """The scales of two quantised operands. The 16 rows start at `first` of the plane's."""

    w: Warp
    rows: ScaleOfLine
    columns: ScaleOfLine
    first: int

    def of_rows(self) -> list[Value | float]:
        return [self.rows(self.first + 8 * i + self.w.lane // 4) for i in range(2)]

    def of_columns(self, group: int) -> list[Value | float]:
        return [self.columns(8 * group + self.w.lane % 4 * 2 + i) for i in range(2)]


def add_scaled(acc: list[Value], scales: UniformScale | LineScales | BlockScales, sums: list[Value]) -> list[Value]:
    """acc + sums * (the row's scale * the column's scale), for a plane's 16 x N outputs.

    `LineScales` multiply the sum one after the other, since their product could leave the range of an f32.
    """
    rows, totals = scales.of_rows(), []
    for group in range(len(acc) // 4):
        columns = scales.of_columns(group)
        for i in range(4 * group, 4 * group + 4):
            total, row, column = sums[i].astype(f32), rows[i // 2 % 2], columns[i % 2]
            in_turn = isinstance(scales, LineScales)
            totals.append(fma(total * row, column, acc[i]) if in_turn else fma(total, row * column, acc[i]))
    return totals
