"""The named algorithms. Of a recipe's blueprints, the cheapest that the target can run is taken."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from workbench.plan.layouts import Layout
from workbench.plan.matmul import recipes
from workbench.plan.matmul.blueprint import Blueprint
from workbench.plan.matmul.launches import Matmul
from workbench.plan.matmul.problem import Problem
from workbench.plan.matmul.recipes import Request
from workbench.plan.matmul.rules import broken_rules, validate, why_no_tensor_cores
from workbench.plan.matmul.scheme import Scheme
from workbench.plan.precision import result_type
from workbench.plan.stages import require_choice
from workbench.plan.targets import Target


def _auto(request: Request) -> Iterator[Blueprint]:
    """Tensor cores where the types allow. Shapes change the order of the sums only for many tiny matrices."""
    problem = request.problem
    if problem.batches >= 1024 and problem.m * problem.n <= 64 and problem.k <= 32 and not request.batch_invariant:
        return recipes.naive(request)
    return (recipes.unit if why_no_tensor_cores(problem.precision, tf32=request.tf32) else recipes.mma)(
        "double", request
    )


ALGORITHMS: dict[str, Callable[[Request], Iterator[Blueprint]]] = {
    "auto": _auto,
    "naive": recipes.naive,
    "simple_vecmat": functools.partial(recipes.vecmat, "simple"),
    "double_vecmat": functools.partial(recipes.vecmat, "double"),
    "simple_unit": functools.partial(recipes.unit, "simple"),
    "double_unit": functools.partial(recipes.unit, "double"),
    "simple_mma": functools.partial(recipes.mma, "simple"),
    "double_mma": functools.partial(recipes.mma, "double"),
    "ordered_mma": functools.partial(recipes.mma, "ordered"),
    "specialized_mma": functools.partial(recipes.mma, "specialized"),
}


def select(
    inputs: Sequence[Layout],
    target: Target,
    algorithm: str = "auto",
    blueprint: Blueprint | None = None,
    out_dtype: Any = None,
    batch_invariant: bool = False,
    tf32: bool = False,
) -> Blueprint:
    """The valid blueprint that a call's options ask for."""
    require_choice("algorithm", algorithm, tuple(ALGORITHMS))
    if not isinstance(blueprint, Blueprint | None):
        raise TypeError(f"blueprint is a {type(blueprint).__name__}. Pass a wb.Blueprint, such as plan.blueprint.")
    if blueprint is None:
        problem = Problem.of(*inputs, out_dtype=None if out_dtype is None else result_type(out_dtype))
        blueprint = _cheapest(algorithm, Request(problem, target, bool(batch_invariant), bool(tf32)))
    elif algorithm != "auto":
        raise TypeError("a blueprint already says which algorithm to use. Pass one or the other.")
    if out_dtype is not None:
        blueprint = blueprint.replace(out_dtype=out_dtype)
    if tf32 and blueprint.tile == "mma":
        blueprint = blueprint.replace(tf32=True)
    validate(Scheme(blueprint, Matmul(blueprint).problem(*inputs).precision), target)
    return blueprint


@functools.lru_cache(1024)
def _cheapest(algorithm: str, request: Request) -> Blueprint:
    schemes = [Scheme(blueprint, request.problem.precision) for blueprint in ALGORITHMS[algorithm](request)]
    for scheme in sorted(schemes, key=lambda scheme: _cost(scheme, request)):
        if not any(broken_rules(scheme, request.target)):
            return scheme.blueprint
    if algorithm == "auto" and not request.batch_invariant:  # the target has next to no shared memory
        return _cheapest("naive", request)
    return schemes[-1].blueprint  # the smallest, whose error says what stands in the way


def _cost(scheme: Scheme, request: Request) -> float:
    """For one step along k on the busiest SM: a block's products, and its loads as so many products each."""
    m, n, _ = scheme.block
    return recipes.waves(scheme, request) * (m * n + (64 if scheme.blueprint.tile == "mma" else 16) * (m + n))
