"""The constants of the direct matmul kernel."""

from dataclasses import dataclass

from workbench.core.configs.matmul import MatmulConfig, Size
from workbench.core.dtypes import DType, short_name


@dataclass(frozen=True)
class Patch:
    """How a thread loads or stores its share of one matrix: in vectors of `down` rows or of `across` columns."""

    dtype: DType
    down: int
    across: int
    check_rows: bool
    check_columns: bool
    row_stride: int  # the stride if it is small enough to compile in; 0 if the kernel reads it at run time
    column_stride: int

    def __str__(self) -> str:
        return f"{self.down * self.across} x {short_name(self.dtype)}"


@dataclass(frozen=True)
class DirectConfig(MatmulConfig):
    units: int
    tile_size: Size
    one_step: bool  # whether one tile covers all of K
    lhs: Patch
    rhs: Patch
    bias_access: Patch
    out: Patch

    def __str__(self) -> str:
        return (
            f"{'x'.join(map(str, self.tile_size))} for each thread in {short_name(self.accumulator)}; "
            f"lhs {self.lhs}, rhs {self.rhs}, out {self.out}; {short_name(self.index)} index"
        )
