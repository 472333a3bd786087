"""The direct schedule, for tiny matrices: its rules, constants and launch."""

from collections.abc import Iterator
from dataclasses import dataclass

from workbench.core.dtypes import DType, short_name
from workbench.core.launch import Dim3, Geometry, Schedule
from workbench.core.layouts import Layout, ceil_div
from workbench.core.targets import PLANE, Target
from workbench.ops.matmul.matrices import Matrices, by_lines, rank_of, widest_vector
from workbench.ops.matmul.scheme import Scheme, Size

UNITS = 128
MAX_PATCH = 64  # elements of an operand or of the output that a unit holds


@dataclass(frozen=True)
class Patch:
    """How a unit reaches its share of one matrix: by vectors that run `down` or `across`."""

    dtype: DType
    down: int
    across: int
    check_rows: bool
    check_columns: bool
    row_stride: int  # if it is small enough to compile in, and else 0
    column_stride: int

    @staticmethod
    def of(layout: Layout, rows: int, columns: int) -> "Patch":
        across = widest_vector(layout, columns)
        down = widest_vector(by_lines(layout, "col_major"), rows) if across == 1 else 1
        ragged = layout.shape[-2] % rows != 0, layout.shape[-1] % columns != 0
        row_stride, column_stride = (stride * (0 < stride <= MAX_PATCH) for stride in layout.strides[-2:])
        return Patch(layout.dtype, down, across, *ragged, row_stride, column_stride)

    def __str__(self) -> str:
        return f"{self.down * self.across} x {short_name(self.dtype)}"


@dataclass(frozen=True)
class DirectConfig:
    index: DType
    accumulator: DType
    bias: DType | None
    rank: int
    units: int
    tile_size: Size
    one_step: bool  # whether K is the tile's
    lhs: Patch
    rhs: Patch
    bias_access: Patch
    out: Patch

    def __str__(self) -> str:
        return (
            f"{'x'.join(map(str, self.tile_size))} for each unit in {short_name(self.accumulator)}; "
            f"lhs {self.lhs}, rhs {self.rhs}, out {self.out}; {short_name(self.index)} index"
        )


def direct_rules(scheme: Scheme, target: Target) -> Iterator[str]:
    m, n, k = size = scheme.blueprint.tile_size
    if max(m * n, m * k, k * n) > MAX_PATCH:
        yield (
            f"in the {scheme.blueprint.schedule} schedule a unit holds up to {MAX_PATCH} elements of each matrix, but "
            f"tile_size is {size}. Use tile_size={(min(m, 8), min(n, 8), min(k, 8))}."
        )


def schedule_direct(schedule: Schedule, scheme: Scheme, matrices: Matrices) -> None:
    """Also what the persistent schedule runs for K = 0, which a tensor map cannot describe."""
    tile = Size(*scheme.blueprint.tile_size) if scheme.blueprint.schedule == "direct" else Size(1, 1, 1)
    (lhs, rhs, bias, out), count = matrices.layouts, matrices.block_counts(tile.m, tile.n).size
    index = matrices.index_type(max(matrices.m, matrices.n, matrices.k, count) + UNITS)
    argument = matrices.tiles(tile.m, tile.n, index)
    config = DirectConfig(
        index=index,
        accumulator=scheme.precision.accumulator,
        bias=scheme.precision.bias,
        rank=rank_of(argument),
        units=UNITS,
        tile_size=tile,
        one_step=matrices.k == tile.k,
        lhs=Patch.of(lhs, tile.m, tile.k),
        rhs=Patch.of(rhs, tile.k, tile.n),
        bias_access=Patch.of(bias, tile.m, tile.n),
        out=Patch.of(out, tile.m, tile.n),
    )
    geometry = Geometry(Dim3(ceil_div(count, UNITS)), Dim3(PLANE, UNITS // PLANE))
    schedule.add("matmul.direct.direct", geometry, *matrices.pointers, argument, C=config)
