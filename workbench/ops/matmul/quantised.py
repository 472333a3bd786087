"""What the schedules for quantised operands share: expanding an operand, making it readable, and finding its scales.

To expand an operand is to copy it to scratch memory in a wider type. A line is a row of lhs or a column of rhs.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from workbench.core.axes import Axis, axes_argument, axes_of, positions
from workbench.core.configs.scaled import RUN, SLOT_BYTES, STEP, ExpansionConfig, ScaleFormat, ScalesConfig
from workbench.core.dtypes import DType, struct_of
from workbench.core.errors import InvalidConfig
from workbench.core.launch import NULL, Dim3, Geometry, Operand, Schedule
from workbench.core.layouts import VECTOR_BYTES, Layout, ceil_div, index_type, round_up
from workbench.core.precision import Precision
from workbench.ops.copies import packed
from workbench.ops.matmul.blocks import block_of, stored
from workbench.ops.matmul.blueprint import Blueprint
from workbench.ops.matmul.matrices import Matrices, has_whole_vectors
from workbench.ops.matmul.problem import expanded_lines

_THREADS = 256
ALONG_K = {"lhs_layout": "row_major", "rhs_layout": "col_major"}


def type_rules(b: Blueprint, types: Precision) -> Iterator[str]:
    if not types.widens_to_halves:
        yield (
            f"{b.schedule} sums e4m3, e5m2, int8 or 4-bit values in f32, with each other or with f16 or bf16, but "
            f"these are {types}. Use 'auto'."
        )
    if (b.lhs_layout, b.rhs_layout) != tuple(ALONG_K.values()):
        yield f"{b.schedule} reads along k. Use lhs_layout='row_major' and rhs_layout='col_major'; others are packed."


def _by_lines(operands: Sequence[Operand | None]) -> list[Operand | None]:
    """Views the operands of lhs and rhs with k last. Applying it twice gives the originals."""
    lhs, rhs = operands
    return [lhs, rhs and rhs.seen_as(rhs.layout.transposed())]


def scale_formats(matrices: Matrices) -> list[ScaleFormat]:
    return [_format_of(scales) for scales in _by_lines(matrices.scales)]


def _format_of(scales: Operand | None) -> ScaleFormat:
    return ScaleFormat(scales.layout.dtype, *block_of(scales.layout)) if scales else ScaleFormat()


def expanded(schedule: Schedule, matrices: Matrices, types: Sequence[DType], *, scales: bool) -> Matrices:
    """Expands each factor that has another type than in `types`. With `scales`, those are multiplied in."""
    applied = _by_lines(matrices.scales if scales else (None, None))
    factors = [
        _expand(schedule, lines, own, dtype) if lines and (own or lines.layout.dtype != dtype) else lines
        for lines, own, dtype in zip(_by_lines(matrices.factors), applied, types, strict=True)
    ]
    left = (None, None) if scales else matrices.scales
    return replace(matrices, factors=tuple(filter(None, _by_lines(factors))), scales=left)


def _expand(schedule: Schedule, source: Operand, scales: Operand | None, dtype: DType) -> Operand:
    lines, of_scales = source.layout, (scales or source).layout
    copy = expanded_lines(lines, of_scales, dtype)
    *distinct, k = (*copy.unbroadcast().shape[:-1], lines.shape[-1])
    out = schedule.allocate(Layout.dense((*distinct, round_up(k, VECTOR_BYTES)), dtype))
    if lines.size:
        layouts, (packed_lines, packed_depth) = (lines, of_scales, copy), block_of(lines)
        batch = [Axis(n, (*(x.strides[i] for x in layouts), 0, 0)) for i, n in enumerate(distinct[:-1])]
        across, along = Axis(distinct[-1], (0, 0, copy.strides[-2], 1, 0)), Axis(k, (0, 0, 1, 0, 1)).in_steps_of(RUN)
        inner = [across, along] if abs(lines.strides[-1]) <= abs(lines.strides[-2]) else [along, across]
        count = positions([*batch, *inner])
        index = index_type(lines, of_scales, out.layout, count=count + _THREADS)
        axes = axes_argument([*batch, *inner], index)
        fields = [("axes", axes.dtype), ("strides", index, (2, 2)), ("k", index), ("count", index)]
        runs = struct_of(fields, axes, [lines.strides[-2:], of_scales.strides[-2:]], k, count)
        in_memory = stored(lines)
        config = ExpansionConfig(
            **vars(_format_of(scales)),
            source=lines.dtype,
            out=dtype,
            packed_lines=packed_lines,
            packed_depth=packed_depth,
            by_vectors=k % RUN == 0
            and in_memory.strides[-1] == 1
            and has_whole_vectors(in_memory, RUN // packed_depth),
            index=index,
            rank=len(axes["axis"]),
        )
        geometry = Geometry(Dim3(ceil_div(count, _THREADS)), Dim3(_THREADS))
        schedule.add("matmul.expansion.expand", geometry, source, scales or NULL, out, runs, E=config)
    return out.seen_as(copy)


def readable(
    schedule: Schedule, matrices: Matrices, types: Sequence[DType], can_read: Callable[[Layout], bool]
) -> Matrices:
    """Expands the factors to `types`, and packs those that a kernel cannot read. So too for staged 16-bit scales."""
    matrices = expanded(schedule, matrices, types, scales=False)

    def repacked(operands: Sequence[Operand | None], is_fine: Callable[[Layout], bool]) -> list[Operand | None]:
        lines = _by_lines(operands)
        others = {side: x for side, x in enumerate(lines) if x and not is_fine(x.layout)}
        sources = [x.seen_as(stored(x.layout)) for x in others.values()]
        copies = packed(schedule, sources, [VECTOR_BYTES // x.layout.dtype.itemsize for x in sources])
        for (side, x), copy in zip(others.items(), copies, strict=True):
            lines[side] = copy.seen_as(replace(x.layout, strides=copy.layout.strides, alignment=VECTOR_BYTES))
        return _by_lines(lines)

    def can_stage(scales: Layout) -> bool:
        """cp.async copies the aligned word that holds a scale, which must lie within the array."""
        return (
            not block_of(scales)[1]
            or scales.dtype.itemsize == SLOT_BYTES
            or (scales.alignment >= SLOT_BYTES and min(scales.strides) >= 0 and scales.span.stop % 2 == 0)
        )

    factors = repacked(matrices.factors, lambda lines: not lines.size or can_read(stored(lines)))
    return replace(matrices, factors=tuple(filter(None, factors)), scales=tuple(repacked(matrices.scales, can_stage)))


def stretch_of(b: Blueprint, matrices: Matrices, longest: int) -> int:
    """The steps of k that tensor cores sum from zero."""
    depths = [form.depth for form in scale_formats(matrices)]
    if uneven := [depth for depth in depths if depth % STEP]:
        raise InvalidConfig(
            f"{b.schedule} needs blocks that span K or a multiple of {STEP} steps of it, but these span {uneven[0]}. "
            "Use such blocks, or 'auto'."
        )
    return int(np.gcd.reduce([longest, *depths]))


def scales_configs(
    matrices: Matrices,
    stretch: int,
    depth: int,
    cube_lines: Sequence[int],
    plane_lines: Sequence[int],
    start: int,
    stages: int,
) -> list[ScalesConfig]:
    """The constants of both operands' scales, whose `stages` of `depth` steps follow each other from `start` on."""
    configs = []
    for scales, in_cube, in_plane in zip(_by_lines(matrices.scales), cube_lines, plane_lines, strict=True):
        across, along = scales.layout.strides[-2:] if scales else (0, 0)
        config = ScalesConfig(
            **vars(_format_of(scales)),
            k_major=0 < abs(along) < abs(across),
            vector=_vector_of(scales.layout, in_cube) if scales else 1,
            stretch=stretch,
            stretches=depth // stretch,
            cube_lines=in_cube,
            plane_lines=in_plane,
            start=start,
        )
        configs.append(config)
        start += stages * config.bytes
    return configs


def _vector_of(scales: Layout, cube_lines: int) -> int:
    across, vector = stored(scales).transposed(), VECTOR_BYTES // scales.dtype.itemsize
    is_dense = block_of(scales)[0] == 1 and across.has_adjacent_last_axis and has_whole_vectors(across, vector)
    return vector if is_dense and cube_lines % vector == 0 else 1


def scale_arguments(
    matrices: Matrices, per_matrix: int, index: DType
) -> tuple[Operand | np.generic, Operand | np.generic, np.void]:
    """Both pointers, and `ScalePlaces` of gpu/kernels/matmul/scales.cuh, for an index with this many to a matrix."""
    absent = replace(matrices.out.layout, strides=(0,) * len(matrices.out.layout.shape))
    layouts = [x.layout if x else absent for x in _by_lines(matrices.scales)]
    axes = axes_of(layouts, range(len(matrices.batch)))
    batches = axes_argument([*axes, Axis(per_matrix, (0, 0))], index)
    fields = [("batches", batches.dtype), ("strides", index, (2, 2))]
    lhs, rhs = (scales or NULL for scales in matrices.scales)
    return lhs, rhs, struct_of(fields, batches, [layout.strides[-2:] for layout in layouts])
