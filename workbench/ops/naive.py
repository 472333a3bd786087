"""The launch of the naive product, which matmul and the GEMV share: one thread per output, and no shared memory."""

import math

from workbench.core.axes import axes_argument, axes_of
from workbench.core.dtypes import F32, DType
from workbench.core.launch import NULL, Dim3, Geometry, Operand, Schedule
from workbench.core.layouts import ceil_div, index_type, vector_size
from workbench.core.precision import Precision
from workbench.core.targets import WARP_SIZE
from workbench.ops.copies import packed

BLOCK = Dim3(WARP_SIZE, 8)


def default_width(dtype: DType, k: int) -> int:
    """The default number of fma chains per output: the vector size of a dense operand, or 1 for f32."""
    return 1 if dtype == F32 else vector_size(dtype.itemsize, (k,), (1,))


def schedule_naive(
    schedule: Schedule, lhs: Operand, rhs: Operand, bias: Operand | None, out: Operand, precision: Precision, width: int
) -> None:
    """`lhs` and `rhs` have the shape (*out, K). One that is not contiguous along k is packed first."""
    lhs, rhs = packed(schedule, (lhs, rhs), [not side.layout.has_adjacent_last_axis for side in (lhs, rhs)])
    layouts = (lhs.layout, rhs.layout, (bias or out).layout, out.layout)
    k, count = lhs.layout.shape[-1], out.layout.size
    index = index_type(*layouts, count=max(k, count) + BLOCK.size)
    outputs = axes_argument(axes_of(layouts, range(len(out.layout.shape))), index)
    schedule.add(
        "naive.naive",
        Geometry(Dim3(ceil_div(count, BLOCK.size)), BLOCK),
        *(lhs, rhs, bias or NULL, out, index.type(k), index.type(count), outputs),
        Types=precision,
        Index=index,
        WIDTH=width,
        ACCESS=math.gcd(width, k, lhs.layout.line_alignment, rhs.layout.line_alignment),
        RANK=len(outputs["axis"]),
    )
