"""Split K: each part is summed from zero into scratch memory, and a second launch adds the parts in a fixed order."""

from dataclasses import replace

from workbench.core.axes import axes_argument, axes_of
from workbench.core.launch import Dim3, Geometry, Operand, Schedule
from workbench.core.layouts import Layout, ceil_div, index_type
from workbench.core.precision import Precision
from workbench.ops.matmul.matrices import Epilogue, Matrices

CHAINS = 32  # one thread adds up to this many parts of an output; more are dealt out to this many threads
_THREADS = 256


def with_scratch_for_parts(schedule: Schedule, matrices: Matrices, types: Precision) -> Matrices:
    """Redirects the output to new scratch memory, with one dense result for each part and no bias."""
    shape = matrices.out.layout.shape
    scratch = schedule.allocate(Layout.dense((matrices.parts, *shape), types.accumulator))
    first = scratch.seen_as(Layout.dense(shape, types.accumulator))
    return replace(matrices, epilogue=Epilogue(None, first), part_stride=first.layout.size)


def schedule_sum(schedule: Schedule, scratch: Operand, matrices: Matrices, types: Precision) -> None:
    """Adds the launch that sums the parts in `scratch`, adds the bias, and stores the output of `matrices`."""
    layouts, parts, count = matrices.layouts[len(matrices.factors) :], matrices.parts, scratch.layout.size
    chains = 1 if parts <= CHAINS else CHAINS
    block = Dim3(_THREADS // chains, chains)
    index = index_type(*layouts, count=parts * count + _THREADS)
    outputs = axes_argument(axes_of(layouts, range(len(scratch.layout.shape))), index)
    schedule.add(
        "matmul.sum.sum_parts",
        Geometry(Dim3(ceil_div(count, block.x)), block),
        *(scratch, *matrices.pointers[len(matrices.factors) :], index.type(parts), index.type(count), outputs),
        Types=replace(types, lhs=types.stage, rhs=types.stage),  # The operands' own types play no part.
        Index=index,
        OUTPUTS=block.x,
        CHAINS=chains,
        RANK=len(outputs["axis"]),
    )
