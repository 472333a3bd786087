"""The split schedules, for Hopper: f32 products on 16-bit tensor cores.

One launch splits both operands into pieces, in scratch memory. Each line holds the pieces of its first stretch of k,
then those of the second, and so on. So the persistent schedule's pipeline loads them as ordinary 16-bit matrices.
"""

import functools
import operator
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.core.axes import Axis, axes_argument, axes_of, positions
from workbench.core.configs.matmul import LINE_BYTES, MMA_BYTES
from workbench.core.configs.persistent import ROWS
from workbench.core.configs.split import FORMATS, SPLIT_LINES, Format, SplitConfig, SplittingConfig
from workbench.core.dtypes import BF16, F32, struct_of
from workbench.core.launch import NULL, Dim3, Geometry, Operand, Schedule
from workbench.core.layouts import VECTOR_BYTES, Layout, ceil_div, index_type, round_up
from workbench.core.precision import Precision
from workbench.core.targets import WARP_SIZE, Target
from workbench.ops.matmul.blueprint import Blueprint
from workbench.ops.matmul.kernel import MatmulKernel
from workbench.ops.matmul.matrices import Matrices, by_lines, widest_vector
from workbench.ops.matmul.request import Request
from workbench.ops.matmul.schedules import persistent
from workbench.ops.matmul.schedules.persistent import limits
from workbench.ops.matmul.schedules.persistent.candidates import tile_order
from workbench.ops.matmul.schedules.persistent.launch import pipeline, require_reach
from workbench.ops.matmul.sizes import DerivedSizes
from workbench.ops.matmul.work import Work

LAYERS: dict[str, Any] = limits.LAYERS | {  # the values that these schedules require
    "partition": (1, 1, LINE_BYTES // MMA_BYTES),
    "lhs_layout": "row_major",
    "rhs_layout": "col_major",
}
_SIZES = [(2, 128), (2, 112), (2, 96), (2, 64), (1, 64), (1, 32)]  # warpgroups along m, and the columns of a tile
_CLUSTERS = [(1, 1), (2, 1), (1, 2)]
_MOST_STRETCHES = 4  # in the ring at once
_LEAST_EXTENT = 128  # of M and N, for `auto`. Splitting pays where each element is used many times


def takes_types(types: Precision) -> bool:
    return types.lhs == types.rhs == types.accumulator == F32


def candidates(request: Request) -> Iterator[Blueprint]:
    """`auto` may take split_bf16, which is within the fma kernel's error bound for every input."""
    matrices, form = request.matrices, FORMATS["split_bf16"]
    is_allowed = takes_types(request.types) and not (request.batch_invariant or request.tf32)
    is_large = min(matrices.m, matrices.n) >= _LEAST_EXTENT and matrices.k >= form.stretch
    if is_allowed and is_large and "wgmma" in request.target.architecture.features:
        product = _product_of_pieces(matrices, form)
        if product.read_bytes <= 2 * matrices.read_bytes and limits.reaches(product):  # auto's limit on scratch
            yield from recipe("split_bf16", request)


def recipe(name: str, request: Request) -> Iterator[Blueprint]:
    matrices, pieces = request.matrices, FORMATS[name].pieces
    for down, columns in _SIZES:
        m, tile_size = down * ROWS, (ROWS, columns, MMA_BYTES // 2)
        draft = request.base.replace(schedule=name, **LAYERS, tile_size=tile_size, stage=(down, 1))
        fitting = limits.stages_that_fit(_as_pieces(request.sizes(draft)), request.target)
        stages = max(min(fitting, _MOST_STRETCHES * pieces), pieces)
        for cluster in _CLUSTERS:
            if cluster == (1, 1) or all(map(operator.ge, matrices.tile_counts(m, columns), cluster)):
                order = tile_order(matrices, m * cluster[0], columns * cluster[1])
                yield draft.replace(stages=stages, cluster=cluster, **order)


def rules(sizes: DerivedSizes, target: Target) -> Iterator[str]:
    b, pieces = sizes.blueprint, FORMATS[sizes.blueprint.schedule].pieces
    if not takes_types(sizes.types):
        yield f"{b.schedule} sums two operands of f32 in f32, but these are {sizes.types}. Use 'auto'."
    if "wgmma" not in target.architecture.features:
        yield f"{b.schedule} needs sm_90, but {target.name} is sm_{target.capability}. Use 'auto'."
    if wrong := [f"{name}={value!r}" for name, value in LAYERS.items() if getattr(b, name) != value]:
        yield f"in {b.schedule}, TMA feeds each warpgroup one wgmma tile along k. Use {', '.join(wrong)}."
    if sizes.stages < pieces:
        yield f"{b.schedule} needs a stage for each piece, but stages is {sizes.stages}. Use stages={pieces}."
    yield from persistent.KERNEL.rules(_as_pieces(sizes), target)
    if (needed := b.tile_size[1] + limits.SPARE_REGISTERS) > (most := limits.registers(sizes)):
        yield (
            f"a tile of {b.tile_size} and its stretch's sums need {needed} registers, but a thread of stage {b.stage} "
            f"at occupancy {b.occupancy} has {most}. Use a smaller tile, stage or occupancy."
        )


def _as_pieces(sizes: DerivedSizes) -> DerivedSizes:
    """The sizes as the pipeline sees them."""
    piece = FORMATS[sizes.blueprint.schedule].piece
    return replace(sizes, types=replace(sizes.types, lhs=piece, rhs=piece, stage=piece))


def _distinct_batch(lines: Layout) -> tuple[int, ...]:
    return lines.unbroadcast().shape[:-2]


def _pieces_of(lines: Layout, form: Format) -> Layout:
    """The scratch memory for an operand's pieces. A matrix that is broadcast along the batch is split once."""
    count, k = lines.shape[-2:]
    return Layout.dense((*_distinct_batch(lines), count, form.pieces * round_up(k, form.stretch)), form.piece)


def _scales_of(lines: Layout, form: Format) -> Layout:
    """The scratch memory for an operand's scales: for each stretch, those of all lines."""
    count, k = lines.shape[-2:]
    return Layout.dense((*_distinct_batch(lines), ceil_div(k, form.stretch), round_up(count, SPLIT_LINES)), BF16)


def _with_factors(matrices: Matrices, lhs: Operand, rhs: Operand) -> Matrices:
    """The product of these pieces, which are given by their lines."""
    left, right = (replace(x.layout, shape=(*matrices.batch, *x.layout.shape[-2:])) for x in (lhs, rhs))
    return replace(matrices, factors=(lhs.seen_as(left), rhs.seen_as(by_lines(right, "col_major"))))


def _product_of_pieces(matrices: Matrices, form: Format) -> Matrices:
    """The product that the pipeline would load, for planning."""
    both = matrices.lhs.layout, by_lines(matrices.rhs.layout, "col_major")
    return _with_factors(matrices, *(Operand(0, _pieces_of(lines, form)) for lines in both))


def _stretches(lines: Layout, form: Format) -> tuple[np.void, SplittingConfig, int]:
    """The struct `Stretches` of gpu/kernels/matmul/splitting.cu, its constants, and how many blocks it takes."""
    layouts = lines, pieces, scales = lines, _pieces_of(lines, form), _scales_of(lines, form)
    (count, k), (line_stride, k_stride), pitch = lines.shape[-2:], lines.strides[-2:], pieces.shape[-1]
    batch = [Axis(n, (*(x.strides[i] for x in layouts), 0, 0)) for i, n in enumerate(_distinct_batch(lines))]
    across = Axis(count, (line_stride, pitch, 1, 1, 0)).in_steps_of(SPLIT_LINES)
    steps = (form.stretch * k_stride, form.stretch * form.pieces, scales.shape[-1], 0, form.stretch)
    along = Axis(scales.shape[-2], steps)
    inner = [across, along] if abs(k_stride) <= abs(line_stride) else [along, across]  # blocks follow the memory
    reach = SPLIT_LINES * (abs(line_stride) + abs(k_stride) + pitch)
    index = index_type(*layouts, count=max(reach, count + SPLIT_LINES))
    axes = axes_argument([*batch, *inner], index)
    sizes = {"line_stride": line_stride, "k_stride": k_stride, "pitch": pitch, "lines": count, "k": k}
    argument = struct_of([("axes", axes.dtype), *((name, index) for name in sizes)], axes, *sizes.values())
    return argument, SplittingConfig(form, index, len(axes["axis"]), widest_vector(lines)), positions([*batch, *inner])


def _originals(matrices: Matrices, both: tuple[Layout, Layout], form: Format) -> np.void:
    """The struct `Originals` of gpu/kernels/matmul/split.cu."""
    scales = (by_lines(_scales_of(lines, form), "col_major") for lines in both)
    layouts = [*both, *(replace(x, shape=(*matrices.batch, *x.shape[-2:])) for x in scales)]
    index = index_type(*layouts, count=matrices.batches)
    batches = axes_argument(axes_of(layouts, range(len(matrices.batch))), index)
    fields = [("batches", batches.dtype), ("strides", index, (len(layouts), 2)), ("k", index)]
    return struct_of(fields, batches, [layout.strides[-2:] for layout in layouts], matrices.k)


def launch(schedule: Schedule, sizes: DerivedSizes, matrices: Matrices) -> None:
    b, form = sizes.blueprint, FORMATS[sizes.blueprint.schedule]
    both = matrices.lines(b)
    pieces = [schedule.allocate(_pieces_of(lines, form)) for lines in both]
    scales = [schedule.allocate(_scales_of(lines, form)) if form.scales_lines else NULL for lines in both]
    require_reach(b, product := _with_factors(matrices, *pieces))

    (lhs, lhs_config, lhs_blocks), (rhs, rhs_config, rhs_blocks) = (_stretches(lines, form) for lines in both)
    schedule.add(
        "matmul.splitting.split_operands",
        Geometry(Dim3(lhs_blocks + rhs_blocks), Dim3(WARP_SIZE, 4 * SPLIT_LINES // WARP_SIZE)),
        *(matrices.lhs, pieces[0], scales[0], lhs),
        *(matrices.rhs, pieces[1], scales[1], rhs, np.uint32(lhs_blocks)),
        A=lhs_config,
        B=rhs_config,
    )

    # The kernel looks at every sum, also beyond the output's edges, so all lines of a stage must be defined.
    geometry, arguments, shared = pipeline(_as_pieces(sizes), product, schedule.target, sizes.block_tile[:2])
    originals = _originals(matrices, both, form)
    index, rank = originals["k"].dtype, len(originals["batches"]["axis"])
    config = SplitConfig(**vars(shared), format=form, original_index=index, original_rank=rank)
    schedule.add("matmul.split.split", geometry, *arguments, *matrices.factors, *scales, originals, C=config)


def work(sizes: DerivedSizes, matrices: Matrices, target: Target) -> Work:
    """The pipeline's work on the pieces, where each stage that is loaded is multiplied more than once."""
    form = FORMATS[sizes.blueprint.schedule]
    counted = persistent.KERNEL.work(_as_pieces(sizes), _product_of_pieces(matrices, form), target)
    for resource, item in (("tensor cores", "wgmma"), ("shared memory", "line read")):
        counted[resource][item] *= form.products / form.pieces
    return counted


KERNEL = MatmulKernel(
    fields=(*LAYERS, "stage", "stages", "writer", "cluster", "global_order", "global_order_width", "occupancy"),
    fixed=LAYERS,
    algorithms={name: functools.partial(recipe, name) for name in FORMATS},
    candidates=candidates,
    rules=rules,
    launch=launch,
    work=work,
    prices="persistent",
    packing=lambda sizes, matrices: [VECTOR_BYTES // F32.itemsize] * 2,  # splitting is priced as packing
    fallback=persistent.KERNEL.fallback,
    for_spec=persistent.KERNEL.for_spec,
)
