"""The named algorithms. Each is a recipe: it proposes blueprints, and the cheapest that the target can run is taken."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from workbench.plan.dtypes import F32
from workbench.plan.layouts import VECTOR_BYTES, Layout, ceil_div, power_of_two_above
from workbench.plan.matmul.blueprint import Blueprint, ScheduleName
from workbench.plan.matmul.launches import Matmul, aligned_elements, by_lines
from workbench.plan.matmul.problem import Problem
from workbench.plan.matmul.rules import broken_rules, validate, why_no_tensor_cores
from workbench.plan.matmul.scheme import MMA_BYTES, Scheme
from workbench.plan.naive import default_width
from workbench.plan.precision import result_type
from workbench.plan.stages import Major, require_choice
from workbench.plan.targets import PLANE, Target

LINE_BYTES = 128  # of a cache line, of all the banks, and of the widest swizzle
WORTH_PACKING = 256  # uses of each element, from which an aligned copy for cp.async beats narrow loads


class Request(NamedTuple):
    problem: Problem
    batch_invariant: bool
    tf32: bool


class Shape(NamedTuple):
    """One size of a recipe: the outputs of a partition, and the partitions of a stage."""

    m: int
    n: int
    stage: tuple[int, int]


def _naive(request: Request) -> Iterator[Blueprint]:
    problem = request.problem
    yield Blueprint(schedule="naive", tile_size=(1, 1, default_width(problem.precision.stage, problem.k)))


def _vecmat(schedule: ScheduleName, request: Request) -> Iterator[Blueprint]:
    """One plane for a vector of outputs, with the vector size of lhs as the components of each lane."""
    problem = request.problem
    vector = math.gcd(VECTOR_BYTES // problem.precision.stage.itemsize, problem.k)
    if problem.lhs.has_adjacent_last_axis and not request.batch_invariant:  # a single row has no stride
        vector = math.gcd(vector, *problem.lhs.strides[:-1])
    yield Blueprint(
        tile="vecmat",
        tile_size=(1, math.gcd(VECTOR_BYTES // problem.precision.out.itemsize, problem.n), PLANE * vector),
        stage=(1, 1),
        schedule=schedule,
        rhs_layout="col_major",
        rhs_order="col_major",
        lhs_vector=vector,
        rhs_vector=vector,
        cube_count="sm",
        global_order="swizzle_row",
        global_order_width=2,
    )


_UNIT_SHAPES = [
    *(Shape(8, 8, (16, 16)), Shape(8, 4, (16, 16)), Shape(4, 4, (16, 16)), Shape(4, 4, (8, 8))),
    *(Shape(2, 2, (8, 8)), Shape(4, 1, (1, 64)), Shape(1, 1, (1, 32)), Shape(1, 4, (64, 1)), Shape(1, 1, (32, 1))),
    Shape(1, 1, (4, 8)),
]


def _unit(schedule: ScheduleName, request: Request) -> Iterator[Blueprint]:
    problem = request.problem
    size = problem.precision.stage.itemsize
    vector = min(VECTOR_BYTES // size, 4)
    for m, n, stage in _UNIT_SHAPES:
        depth = max(min(power_of_two_above(problem.k), 16 if m * n >= 16 else 32), vector)
        blueprint = Blueprint(
            tile_size=(m, n, vector),
            partition=(1, 1, depth // vector),
            stage=stage,
            schedule=schedule,
            lhs_layout=_layout(problem.lhs, "row_major"),
            rhs_layout=_layout(problem.rhs, "col_major"),
            lhs_loader="strided",
            rhs_loader="strided",
            lhs_swizzle=128,
            rhs_swizzle=128,
            cube_count="flattened",
            global_order="swizzle_row",
        )
        yield _asynchronous(blueprint, problem) if schedule != "simple" else blueprint


_MMA_SHAPES = [
    *(Shape(64, 64, (2, 2)), Shape(32, 64, (2, 2)), Shape(32, 32, (2, 2)), Shape(16, 32, (2, 2))),
    *(Shape(16, 16, (1, 4)), Shape(16, 8, (1, 4)), Shape(16, 8, (4, 1)), Shape(16, 16, (1, 1)), Shape(16, 8, (1, 1))),
]
_ORDERED_SHAPES = [Shape(32, 128, (4, 1)), Shape(32, 64, (4, 1)), Shape(16, 64, (4, 1)), Shape(16, 16, (1, 1))]


def _mma(schedule: ScheduleName, request: Request) -> Iterator[Blueprint]:
    problem = request.problem
    size = problem.precision.stage.itemsize
    k = max(MMA_BYTES // size, 1)
    depth = max(min(power_of_two_above(problem.k), LINE_BYTES // size), k)
    layouts: tuple[Major, Major] = ("row_major", "col_major")
    if size == 2:  # which ldmatrix can transpose
        layouts = (_layout(problem.lhs, "row_major"), _layout(problem.rhs, "col_major"))
    for stages in {"simple": [None], "ordered": [2]}.get(schedule, [3, 2]):
        for m, n, stage in _ORDERED_SHAPES if schedule == "ordered" else _MMA_SHAPES:
            tile_n = min(n, 64)
            blueprint = Blueprint(
                tile="mma",
                tile_size=(m, tile_n, k),
                tf32=request.tf32 and problem.precision.stage == F32,
                partition=(1, n // tile_n, depth // k),
                stage=stage,
                schedule=schedule,
                stages=stages,
                lhs_layout=layouts[0],
                rhs_layout=layouts[1],
                out_swizzle=_swizzle(tile_n * problem.precision.out.itemsize),
                cube_count="flattened",
                global_order="swizzle_row",
                **_without_conflicts(
                    "lhs", size, *((depth, depth) if layouts[0] == "row_major" else (m * stage[0], m))
                ),
                **_without_conflicts(
                    "rhs", size, *((depth, depth) if layouts[1] == "col_major" else (n * stage[1], tile_n))
                ),
            )
            blueprint = _asynchronous(blueprint, problem)
            if schedule == "ordered":
                run = k if layouts[0] == "row_major" else m
                blueprint = blueprint.replace(lhs_loader="ordered", lhs_async=False, lhs_swizzle=_swizzle(run * size))
            yield blueprint


def _without_conflicts(side: str, itemsize: int, stage_run: int, tile_run: int) -> dict[str, Any]:
    """ldmatrix reads 16 bytes of 8 lines. A swizzle spreads them over the banks if a line is no longer than it."""
    strided = stage_run * itemsize <= LINE_BYTES
    swizzle = _swizzle((stage_run if strided else tile_run) * itemsize)
    return {f"{side}_loader": "strided" if strided else "cyclic", f"{side}_swizzle": swizzle}


def _swizzle(line_bytes: int) -> int:
    return min(line_bytes, LINE_BYTES) if line_bytes > VECTOR_BYTES else 0


def _layout(operand: Layout, along_k: Major) -> Major:
    """The layout that needs no packing; along k if neither or both will do."""
    other: Major = "row_major" if along_k == "col_major" else "col_major"
    lies_across = by_lines(operand, other).strides[-1] == 1
    return other if lies_across and not by_lines(operand, along_k).has_adjacent_last_axis else along_k


def _asynchronous(blueprint: Blueprint, problem: Problem) -> Blueprint:
    """With cp.async for each operand that it can read, or that is worth packing. Addresses play no part."""
    changes = {}
    sides = Scheme(blueprint, problem.precision).sides
    for side, operand, uses in zip(sides, (problem.lhs, problem.rhs), (problem.n, problem.m), strict=True):
        lines = by_lines(replace(operand, alignment=VECTOR_BYTES), side.stage.layout)
        aligned = not lines.has_adjacent_last_axis or aligned_elements(lines) % side.vector == 0
        copyable = side.dtype == problem.precision.stage and side.vector * side.dtype.itemsize >= 4
        changes[f"{side.name}_async"] = copyable and (aligned or uses >= WORTH_PACKING)
    return blueprint.replace(**changes)


def _auto(request: Request) -> Iterator[Blueprint]:
    """Tensor cores where the types allow. Shapes change the order of the sums only for many tiny matrices."""
    problem = request.problem
    if problem.batches >= 1024 and problem.m * problem.n <= 64 and problem.k <= 32 and not request.batch_invariant:
        return _naive(request)
    return (_unit if why_no_tensor_cores(problem.precision, tf32=request.tf32) else _mma)("double", request)


ALGORITHMS: dict[str, Callable[[Request], Iterator[Blueprint]]] = {
    "auto": _auto,
    "naive": _naive,
    "simple_vecmat": functools.partial(_vecmat, "simple"),
    "double_vecmat": functools.partial(_vecmat, "double"),
    "simple_unit": functools.partial(_unit, "simple"),
    "double_unit": functools.partial(_unit, "double"),
    "simple_mma": functools.partial(_mma, "simple"),
    "double_mma": functools.partial(_mma, "double"),
    "ordered_mma": functools.partial(_mma, "ordered"),
    "specialized_mma": functools.partial(_mma, "specialized"),
}


def select(
    inputs: Sequence[Layout],
    target: Target,
    algorithm: str,
    blueprint: Blueprint | None,
    out_dtype: Any,
    batch_invariant: bool,
    tf32: bool,
) -> Blueprint:
    """The valid blueprint that a call's options ask for."""
    require_choice("algorithm", algorithm, tuple(ALGORITHMS))
    if not isinstance(blueprint, Blueprint | None):
        raise TypeError(f"blueprint is a {type(blueprint).__name__}. Pass a wb.Blueprint, such as plan.blueprint.")
    if blueprint is None:
        problem = Problem.of(*inputs, out_dtype=None if out_dtype is None else result_type(out_dtype))
        blueprint = _cheapest(algorithm, Request(problem, bool(batch_invariant), bool(tf32)), target)
    elif algorithm != "auto":
        raise TypeError("a blueprint already says which algorithm to use. Pass one or the other.")
    if out_dtype is not None:
        blueprint = blueprint.replace(out_dtype=out_dtype)
    if tf32 and blueprint.tile == "mma":
        blueprint = blueprint.replace(tf32=True)
    validate(Scheme(blueprint, Matmul(blueprint).problem(*inputs).precision), target)
    return blueprint


@functools.lru_cache(1024)
def _cheapest(algorithm: str, request: Request, target: Target) -> Blueprint:
    """If none is valid, the last and smallest, whose error says why."""
    schemes = [Scheme(blueprint, request.problem.precision) for blueprint in ALGORITHMS[algorithm](request)]
    ranked = sorted(schemes, key=lambda scheme: _cost(scheme, request.problem, target))
    return next((scheme for scheme in ranked if not any(broken_rules(scheme, target))), schemes[-1]).blueprint


def _cost(scheme: Scheme, problem: Problem, target: Target) -> float:
    """For one step along k on the busiest SM: a block's products, and its loads as so many products each."""
    m, n, _ = scheme.block
    cubes = ceil_div(problem.m, m) * ceil_div(problem.n, n) * problem.batches
    load = 64 if scheme.blueprint.tile == "mma" else 32
    return ceil_div(cubes, target.multiprocessors) * (m * n + load * (m + n))
