"""Hypothesis strategies for valid blueprints, and for ragged problems to run them on."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Literal, cast, get_args

import numpy as np
from hypothesis import assume
from hypothesis import strategies as st

from workbench.core.configs.matmul import MMA_BYTES, Size
from workbench.core.configs.persistent import ROWS
from workbench.core.configs.skinny import GROUP, GROUPS
from workbench.core.configs.split import FORMATS
from workbench.core.cubes import CubeCount, GlobalOrder
from workbench.core.dtypes import BF16, F16, F32, F64, FLOATS, INTEGERS, NUMBERS
from workbench.core.layouts import VECTOR_BYTES, Layout, Shape
from workbench.core.precision import Precision, promoted
from workbench.core.stages import Major
from workbench.core.targets import H100, TARGETS, WARP_SIZE
from workbench.core.tensor_maps import SWIZZLES
from workbench.ops.matmul.algorithms import ALGORITHMS, ranked, request_for
from workbench.ops.matmul.blueprint import Blueprint
from workbench.ops.matmul.matrices import PART_MULTIPLE
from workbench.ops.matmul.schedules import broken_rules, skinny, split
from workbench.ops.matmul.schedules.layered.rules import EITHER_LAYOUT
from workbench.ops.matmul.schedules.persistent import limits
from workbench.ops.matmul.sizes import DerivedSizes
from workbench.testing.matmul_case import MatmulCase
from workbench.testing.strategies import operand_shapes, seeds, views, with_own_data
from workbench.testing.values import FLOAT_STYLES, View

MAX_OUTPUTS = 60_000  # per case
MAX_TURNS = 12_000  # serial multiply-adds per thread; the spec backend spends a NumPy call on each
MAX_UNROLLED = 64  # load tasks per thread; hundreds take the compiler many seconds

Kind = Literal["layered", "tuned", "split", "named"]
KINDS: tuple[Kind, ...] = ("layered", "tuned", "layered", "tuned", "named", "split")

Pick = Callable[[Sequence[Any]], Any]
_SMALLEST_TARGET = min(TARGETS, key=lambda target: target.shared_bytes)
_MAJORS = get_args(Major)


def picker(draw: st.DrawFn) -> Pick:
    return lambda choices: draw(st.sampled_from(choices))


@functools.cache
def suits(algorithm: str, types: Precision, *, tf32: bool) -> bool:
    """Whether a named algorithm takes these types on an H100."""
    inputs = [Layout.dense((64, 64), dtype) for dtype in (types.lhs, types.rhs)]
    return any(ranked(algorithm, request_for(inputs, H100, types.out, False, tf32)))


@st.composite
def precisions(draw: st.DrawFn) -> Precision:
    pick = picker(draw)
    lhs = pick([BF16, F16, F32, BF16, F16, F32, F64, np.dtype(np.int8), np.dtype(np.uint8), pick(INTEGERS)])
    rhs = pick([lhs] * 5 + [pick(NUMBERS)])
    stage = promoted(lhs, rhs)
    out = pick([stage] * 3 + [pick(FLOATS if stage in FLOATS else NUMBERS)])
    return Precision.of(lhs, rhs, pick([None, pick(NUMBERS if out in FLOATS else INTEGERS)]), out)


def blueprints(precision: Precision) -> st.SearchStrategy[Blueprint]:
    """Layered blueprints that are valid for these types on every target.

    They are small, so that even a small problem has several output tiles and several steps along k.
    """

    def wanted(blueprint: Blueprint) -> bool:
        sizes = DerivedSizes(blueprint, precision)
        tasks = max(side.slots for side in sizes.sides) / (WARP_SIZE * sizes.loading_warps)
        is_short = max(tasks, 4 * blueprint.partition[2]) <= MAX_UNROLLED
        return is_short and not any(broken_rules(sizes, _SMALLEST_TARGET))

    return _drafts(precision).filter(wanted)


@st.composite
def tuned_blueprints(draw: st.DrawFn, precision: Precision) -> Blueprint:
    """Persistent, skinny, compact and direct blueprints that are valid for these types on an H100."""
    pick = picker(draw)
    drafts = [_direct, _compact, _compact]
    drafts += [_skinny] * 2 * skinny.takes_types(precision)
    drafts += [_persistent] * 3 * limits.takes_types(precision)
    blueprint = pick(drafts)(pick, precision).replace(**arrangement(pick))
    blueprint = blueprint if "split_k" in blueprint.relevant else blueprint.replace(split_k=1)
    assume(not any(broken_rules(DerivedSizes(blueprint, precision), H100)))
    return cast(Blueprint, blueprint)


@st.composite
def split_blueprints(draw: st.DrawFn) -> Blueprint:
    """Blueprints of the split schedules that are valid for f32 on an H100."""
    pick = picker(draw)
    schedule = pick([*FORMATS])
    return Blueprint(
        schedule=schedule,
        **split.LAYERS,
        tile_size=(ROWS, pick([32, 16, 48, 64, 96, 128]), MMA_BYTES // 2),
        stage=pick([(1, 1), (1, 1), (2, 1), (1, 2)]),
        stages=FORMATS[schedule].pieces + pick([0, 1]),
        writer=pick(["tma", "tma", "plane"]),
        cluster=pick([(1, 1), (1, 1), (2, 1), (1, 2)]),
        global_order=pick(get_args(GlobalOrder)),
        global_order_width=2,
    ).replace(**arrangement(pick) | {"split_k": 1})


def arrangement(pick: Pick) -> dict[str, Any]:
    return {
        "transposed": pick([False, False, True]),
        "folded": pick([False, True]),
        "split_k": pick([1, 1, 1, 1, 2, 3, 8, 40]),
    }


def _direct(pick: Pick, precision: Precision) -> Blueprint:
    return Blueprint(schedule="direct", tile_size=(pick([1, 2, 3, 4]), pick([1, 2, 3, 4, 8]), pick([1, 2, 3, 4, 8])))


def _compact(pick: Pick, precision: Precision) -> Blueprint:
    blueprint = _direct(pick, precision).replace(stage=(pick([32, 64, 96]), 1))
    if precision.sums_halves and pick([True, True, False]):
        blueprint = Blueprint(tile="mma", tile_size=(pick([16, 32]), pick([8, 16, 24]), 16), stage=(pick([1, 2, 3]), 1))
    return blueprint.replace(schedule="compact", partition=(pick([1, 2, 5]), 1, 1))


def _skinny(pick: Pick, precision: Precision) -> Blueprint:
    vector, layout = VECTOR_BYTES // precision.stage.itemsize, pick(_MAJORS)
    columns = GROUPS * (vector if layout == "row_major" else pick([1, 2, 3]))
    return Blueprint(
        schedule="skinny",
        tile_size=(pick([1, 2, 3, 8, 11, 16]), columns, GROUP * vector * pick([1, 2])),
        stage=(1, pick([1, 2, 3])),
        slices=pick([1, 2, 3]),
        rhs_layout=layout,
    )


def _persistent(pick: Pick, precision: Precision) -> Blueprint:
    size = precision.stage.itemsize
    lhs_layout, rhs_layout = pick(_MAJORS), pick(_MAJORS if size == 2 else ["col_major"])
    columns = pick([64, 64, *limits.COLUMNS])
    return Blueprint(
        schedule="persistent",
        **limits.LAYERS,
        tile_size=(ROWS, columns, MMA_BYTES // size),
        tf32=precision.stage == F32,
        partition=(pick([1, 2]) if columns <= 128 else 1, 1, 4),
        stage=pick([(1, 1), (1, 1), (2, 1)] + [(1, 2)] * (columns in (64, 128))),
        stages=pick([2, 3]),
        lhs_layout=lhs_layout,
        rhs_layout=rhs_layout,
        writer=pick(["tma", "tma", "plane"]),
        cluster=pick([(1, 1), (1, 1), (2, 1), (1, 2), (2, 2), (4, 1)]),
        global_order=pick(get_args(GlobalOrder)),
        global_order_width=2,
    )


@st.composite
def _drafts(draw: st.DrawFn, precision: Precision) -> Blueprint:
    """Layered blueprints that are valid by construction, except for a few that grow too large."""
    pick = picker(draw)
    size = precision.stage.itemsize
    vectors = [vector for vector in (16, 8, 4, 2, 1) if vector * size <= VECTOR_BYTES]
    tile = pick(["register", "vecmat"] + ["mma", "mma"] * precision.fits_tensor_cores)
    schedule = pick(["simple", "double", "ordered", "specialized"])
    if tile == "register":
        tile_size = (pick([1, 2, 3, 4]), pick([1, 2, 3, 4, 8]), pick([1, 2, 3, 4, 8]))
        stage = pick([(4, 8), (8, 8), (1, 32), (32, 1), (16, 6), (16, 4)])
    else:
        mma_size = (16 * pick([1, 1, 2, 3]), 8 * pick([1, 2, 3, 4]), MMA_BYTES // size * pick([1, 1, 2]))
        tile_size = mma_size if tile == "mma" else (1, pick([1, 2, 3, 4]), WARP_SIZE * pick(vectors))
        stage = pick([(1, 1), (2, 1), (1, 2), (2, 2), (3, 1), (2, 3)])
    transposes = tile == "register" or (tile == "mma" and size in EITHER_LAYOUT)
    partition = (pick([1, 1, 2]), pick([1, 2, 2, 3]), pick([1, 2, 3]))
    blueprint = Blueprint(
        tile=tile,
        tile_size=tile_size,
        tf32=tile == "mma" and precision.stage == F32,
        partition=partition,
        stage=(math.prod(stage), 1) if schedule == "ordered" else stage,
        partition_buffering=pick(["single", "deferred"] + ["double", "double"] * (partition[1] > 1)),
        schedule=schedule,
        stages=None if schedule == "simple" else pick([2, 3, 4]),
        load_planes=pick([None, 1, 2, 3]) if schedule == "specialized" else None,
        lhs_layout=pick(_MAJORS) if transposes else "row_major",
        rhs_layout=pick(_MAJORS) if transposes else "col_major",
        out_swizzle=pick(SWIZZLES),
        writer="unit" if tile == "register" else pick(["plane", "plane", "unit"]),
        global_partition=pick([(1, 1, 1)] * 5 + [(2, 1, 1), (1, 2, 2), (2, 3, 1), (1, 1, 3), (2, 2, 2)]),
        global_partition_order=pick(_MAJORS),
        cube_count=pick(get_args(CubeCount)),
        sm_usage=pick(["exact", "full", (1, 10)]),
        cubes_first=pick([True, False]),
        global_order=pick([*get_args(GlobalOrder), "swizzle_row", "swizzle_col"]),
        global_order_width=pick([2, 2, 2, 3]),
    )
    for name in ("lhs", "rhs"):
        blueprint = _with_loader(pick, blueprint, precision, name)
    blueprint = blueprint.replace(interleaved=blueprint.lhs_loader != "ordered" and pick([False, True]))
    return blueprint.replace(**arrangement(pick)) if pick([False, False, True]) else blueprint


def _with_loader(pick: Pick, blueprint: Blueprint, precision: Precision, name: str) -> Blueprint:
    """Draws a loader that suits the blueprint's sizes.

    A tilewise one may deepen the stage, to give warps equal shares.
    """
    sizes = DerivedSizes(blueprint, precision)
    ordered = (name, blueprint.schedule) == ("lhs", "ordered")
    may_order = name == "lhs" and blueprint.stage[0] % sizes.loading_warps == 0
    loader = "ordered" if ordered else pick(["cyclic", "strided", "tilewise"] + ["ordered"] * may_order)
    fields = {"loader": loader, "order": pick(_MAJORS), "swizzle": pick(SWIZZLES)}
    blueprint = blueprint.replace(**{f"{name}_{field}": value for field, value in fields.items()})
    side = DerivedSizes(blueprint, precision).sides[name == "rhs"]
    vector = max(side.vector // pick([1, 1, 1, 2, 4]), 1)
    if loader in ("tilewise", "ordered"):
        warps, (m, n, k) = sizes.loading_warps, blueprint.partition
        while vector > 1 and side.stage.elements % (vector * warps * WARP_SIZE):
            vector //= 2
        deeper = replace(side, vector=vector).depth_for_equal_shares(warps)
        blueprint = blueprint.replace(partition=(m, n, k * deeper), load_planes=sizes.load_warps or None)
    copyable = side.dtype == precision.stage and vector * side.dtype.itemsize >= 4 and not ordered
    copies = pick([False, True, True] + [True] * 3 * blueprint.lhs_async)  # some paths need both sides asynchronous
    return blueprint.replace(**{f"{name}_vector": vector, f"{name}_async": copyable and copies})


@st.composite
def matmul_cases(draw: st.DrawFn, kinds: Sequence[Kind] = KINDS) -> MatmulCase:
    """A drawn blueprint or a named algorithm, on a problem of a few output tiles and steps, with ragged edges."""
    pick = picker(draw)
    precision = draw(precisions())
    tf32, kind, target = pick([False, True]), pick(kinds), H100
    if kind == "named":
        recipe = pick(["auto", "naive", pick([name for name in ALGORITHMS if suits(name, precision, tf32=tf32)])])
        reach, steps, turns = Size(pick([1, 8, 48]), pick([1, 8, 48]), 64), 3, 64
    elif kind == "split":
        precision = Precision.of(F32, F32, precision.bias, pick([F32, F32, F32, BF16, F16]))
        (m, n, k), (down, across) = (
            DerivedSizes(recipe := draw(split_blueprints()), precision).block_tile,
            recipe.cluster,
        )
        reach, steps, turns = Size(m * down, n * across, k), 3, 1
        target = replace(H100, multiprocessors=pick([1, 2, 132]))
    elif kind == "tuned":
        recipe = draw(tuned_blueprints(precision))
        reach, steps, turns = _reach(DerivedSizes(recipe, precision)), 6, 1
        target = replace(H100, multiprocessors=pick([1, 2, 132]))  # so that a persistent block takes several tiles
    else:
        sizes = DerivedSizes(recipe := draw(blueprints(precision)), precision)
        reach, steps = sizes.block_tile, sizes.stages + 2
        reach = Size(reach.m * recipe.global_partition[0], reach.n * recipe.global_partition[1], reach.k)
        work = reach.m * reach.n * reach.k * recipe.global_partition[2] // sizes.compute_threads
        turns = work * {"register": 1, "vecmat": 12}.get(str(recipe.tile), 0) + reach.k

    def extent(step: int, most: int) -> int:
        whole = step * min(pick([2, 1, 4, 2, 3, 6]), max(most, 1))
        return 0 if draw(st.integers(0, 99)) == 37 else max(whole - pick([0, 1, 3, 8, 16, step // 2]), 1)

    batch: Shape = pick([(), (), (), (2,), (3,), (2, 2), (1, 5)])
    m = extent(reach.m, MAX_OUTPUTS // (math.prod(batch) * reach.m * reach.n))
    n = extent(reach.n, MAX_OUTPUTS // (math.prod(batch) * max(m, 1) * reach.n))
    k = extent(reach.k, min(steps, MAX_TURNS // turns))
    if getattr(recipe, "split_k", 1) > 1 and kind == "tuned":
        k += PART_MULTIPLE * pick([1, recipe.split_k - 1])
    m, n = (n, m) if getattr(recipe, "transposed", False) else (m, n)
    a_shape = pick([(*draw(st.just(batch) | operand_shapes(batch)), m, k)] * 9 + [(k,)])
    b_shape = pick([(*draw(st.just(batch) | operand_shapes(batch)), k, n)] * 9 + [(k,)])
    shape = (*np.broadcast_shapes(a_shape[:-2], b_shape[:-2]), *a_shape[-2:-1], *b_shape[1:][-1:])
    bias_shape = () if precision.bias is None else draw(st.just(shape) | operand_shapes(shape))
    case = MatmulCase(
        precision.lhs.name,
        precision.rhs.name,
        a_shape,
        b_shape,
        recipe,
        out_type=None if precision.out == precision.stage else precision.out.name,
        bias_type=None if precision.bias is None else precision.bias.name,
        bias_shape=bias_shape,
        tf32=tf32,
        multiprocessors=target.multiprocessors,
        seed=draw(seeds),
        style=pick(["ordinary", *FLOAT_STYLES]),
        cancelling=pick([True, False]),
        a_view=draw(matrix_views(len(a_shape), getattr(recipe, "lhs_layout", "row_major"))),
        b_view=draw(matrix_views(len(b_shape), getattr(recipe, "rhs_layout", "col_major"))),
        bias_view=draw(views(len(bias_shape))),
        out_view=draw(st.none() | views(len(shape), writable=True)),
    )
    return with_own_data(case)


def _reach(sizes: DerivedSizes) -> Size:
    """The (m, n, k) that one block, or one cluster, covers in one step."""
    (m, n, k), b = sizes.block_tile, sizes.blueprint
    if "split_k" not in b.relevant:
        return Size(*b.tile_size)
    return Size(m * b.cluster[0], n * b.cluster[1], k * b.slices)


def matrix_views(rank: int, layout: str) -> st.SearchStrategy[View]:
    """Views of an operand, about half of which are already in that layout and need no packing."""
    order = (*range(rank - 2), *list(range(rank))[-2:][:: 1 if layout == "row_major" else -1])
    in_layout = st.builds(
        View, st.just(order), padding=st.sampled_from([0, 0, 1, 8]), offset=st.sampled_from([0, 0, 0, 2])
    )
    return in_layout | views(rank)
