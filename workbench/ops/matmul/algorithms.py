"""Chooses a blueprint: the cheapest valid one among the candidates of a named algorithm, or of `auto`."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from workbench.core.checks import require_choice
from workbench.core.layouts import VECTOR_BYTES, Layout
from workbench.core.precision import result_type
from workbench.core.targets import Target
from workbench.ops.matmul.blueprint import Blueprint
from workbench.ops.matmul.costs import Estimate, estimate
from workbench.ops.matmul.kernel import Recipe
from workbench.ops.matmul.launches import Matmul
from workbench.ops.matmul.matrices import Matrices
from workbench.ops.matmul.problem import SCALED_SCHEDULES, Problem
from workbench.ops.matmul.request import Request
from workbench.ops.matmul.schedules import SCHEDULES, broken_rules, validate
from workbench.ops.matmul.sizes import DerivedSizes


def auto(request: Request) -> Iterator[Blueprint]:
    """The candidates of every kernel. With `batch_invariant`, each sums an output as one chain in rising k."""
    request = request.arranged(folded=request.matrices.folded() != request.matrices)
    kernels = (x for name, x in SCHEDULES.items() if (name in SCALED_SCHEDULES) == request.problem.is_quantised)
    for candidates in dict.fromkeys(kernel.candidates for kernel in kernels):
        yield from candidates(request)


ALGORITHMS: dict[str, Recipe] = {"auto": auto}
ALGORITHMS |= {name: recipe for kernel in SCHEDULES.values() for name, recipe in kernel.algorithms.items()}


class Candidate(NamedTuple):
    blueprint: Blueprint
    estimate: Estimate


def select(
    inputs: Sequence[Layout],
    target: Target,
    algorithm: str = "auto",
    blueprint: Blueprint | None = None,
    out_dtype: Any = None,
    batch_invariant: bool = False,
    tf32: bool = False,
) -> Blueprint:
    """The blueprint that a call's options ask for. Raises if the target cannot run it."""
    require_choice("algorithm", algorithm, tuple(ALGORITHMS))
    if not isinstance(blueprint, Blueprint | None):
        raise TypeError(f"blueprint is a {type(blueprint).__name__}. Pass a wb.Blueprint, such as plan.blueprint.")
    if blueprint is None:
        blueprint = _cheapest(
            algorithm, request_for(inputs, target, out_dtype, batch_invariant, tf32).seen_by(algorithm)
        )
    elif algorithm != "auto":
        raise TypeError("a blueprint already says which algorithm to use. Pass one or the other.")
    if out_dtype is not None:
        blueprint = blueprint.replace(out_dtype=out_dtype)
    if tf32 and blueprint.tile in ("mma", "wgmma"):
        blueprint = blueprint.replace(tf32=True)
    validate(DerivedSizes(blueprint, Matmul(blueprint).problem(*inputs).precision), target)
    return blueprint


def request_for(inputs: Sequence[Layout], target: Target, out_dtype: Any, batch_invariant: bool, tf32: bool) -> Request:
    """The request for these inputs. It assumes aligned addresses, so that no choice depends on one."""
    aligned = (replace(layout, alignment=VECTOR_BYTES) for layout in inputs)
    problem = Problem.of(*aligned, out_dtype=None if out_dtype is None else result_type(out_dtype))
    return Request(problem, target, bool(batch_invariant), bool(tf32))


def estimated(blueprint: Blueprint, request: Request) -> Estimate:
    request = request.seen_by(blueprint.schedule)
    return estimate(request.sizes(blueprint), request.matrices.arranged(blueprint), request.target)


def ranked(algorithm: str, request: Request) -> Iterator[Candidate]:
    """An algorithm's valid candidates, the cheapest first."""
    request = request.seen_by(algorithm)
    return (found for found in _priced(algorithm, request) if _is_valid(found, request))


def _is_valid(found: Candidate, request: Request) -> bool:
    return not any(broken_rules(request.sizes(found.blueprint), request.target))


@functools.lru_cache(16)
def _priced(algorithm: str, request: Request) -> list[Candidate]:
    whole, arrangements = request.matrices, dict[tuple[bool, bool, int], Matrices]()

    def candidate(b: Blueprint) -> Candidate:
        if (key := (b.folded, b.transposed, b.split_k)) not in arrangements:
            arrangements[key] = whole.arranged(b)
        return Candidate(b, estimate(request.sizes(b), arrangements[key], request.target))

    # `auto` keeps scratch within twice the call's own bytes, one output of which an overlapping `out=` may need.
    allowance = 2 * whole.read_bytes + whole.out.layout.distinct_bytes if algorithm == "auto" else math.inf
    candidates = map(candidate, dict.fromkeys(ALGORITHMS[algorithm](request)))
    return sorted((x for x in candidates if x.estimate.scratch_bytes <= allowance), key=lambda x: x.estimate)


@functools.lru_cache(1024)
def _cheapest(algorithm: str, request: Request) -> Blueprint:
    if found := next(ranked(algorithm, request), None):
        return found.blueprint
    if algorithm == "auto":  # the target has too little shared memory, or every candidate needs too much scratch
        plain = "double_mma" if request.needs_tensor_cores else "direct"
        return _cheapest("scaled_mma" if request.problem.is_quantised else plain, request)
    return [*ALGORITHMS[algorithm](request)][-1]  # the smallest, whose error says what stands in the way


def explain(blueprint: Blueprint, algorithm: str | None, request: Request) -> str:
    """Why `select` took this blueprint. `algorithm` is None if the caller gave it."""
    own = estimated(blueprint, request)
    cost = f"about {own.microseconds:,.1f} us by the cost model, bound by {own.bound.replace('start', 'launching')}"
    if algorithm is None:
        return f"you gave the blueprint; {cost}"
    request = request.seen_by(algorithm)
    candidates, best = _priced(algorithm, request), {blueprint.schedule: ""}
    for found in candidates:
        if (schedule := found.blueprint.schedule) not in best and _is_valid(found, request):
            best[schedule] = f"; the {schedule} schedule would take {found.estimate.microseconds:,.1f}"
    return f"the cheapest of {max(len(candidates), 1)} that {algorithm!r} offers, at {cost}{''.join(best.values())}"
