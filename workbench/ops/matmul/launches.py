"""From a blueprint and a call's arrays to launches."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from workbench.core.launch import Operand, Schedule
from workbench.core.layouts import Layout
from workbench.ops.matmul.blueprint import Blueprint
from workbench.ops.matmul.compact import plain_twin, schedule_compact
from workbench.ops.matmul.direct import schedule_direct
from workbench.ops.matmul.layered import schedule_layered
from workbench.ops.matmul.matrices import Matrices
from workbench.ops.matmul.parts import schedule_sum, with_scratch_for_parts
from workbench.ops.matmul.persistent import schedule_persistent
from workbench.ops.matmul.problem import Problem
from workbench.ops.matmul.rules import validate
from workbench.ops.matmul.scheme import Scheme
from workbench.ops.matmul.skinny import meets_in_cluster, schedule_skinny
from workbench.ops.naive import schedule_naive

_KERNELS: dict[str, Callable[[Schedule, Scheme, Matrices], None]] = {
    "persistent": schedule_persistent,
    "skinny": schedule_skinny,
    "compact": schedule_compact,
    "direct": schedule_direct,
}


@dataclass(frozen=True)
class Matmul:
    """The operation that a blueprint describes."""

    blueprint: Blueprint
    clusters: bool = True  # the spec has none

    operation: ClassVar[str] = "matmul"
    inputs: ClassVar[tuple[str, ...]] = ("a", "b", "bias")
    in_place: ClassVar[bool] = False

    def problem(self, *inputs: Layout) -> Problem:
        name = self.blueprint.out_dtype
        return Problem.of(*inputs, out_dtype=None if name is None else np.dtype(name))

    def result(self, *inputs: Layout) -> Layout:
        return self.problem(*inputs).result

    def for_spec(self) -> Self:
        b = self.blueprint
        if b.schedule == "compact":
            return replace(self, blueprint=plain_twin(b))
        if b.schedule == "skinny" and b.split_k > 1:
            return replace(self, clusters=False)
        return self if b.cluster == (1, 1) else replace(self, blueprint=b.replace(cluster=(1, 1)))

    def schedule(self, schedule: Schedule, *operands: Operand) -> None:
        b, out = self.blueprint, operands[-1]
        problem = self.problem(*(operand.layout for operand in operands[:-1]))
        validate(scheme := Scheme(b, problem.precision), schedule.target)
        if b.schedule == "naive":
            lhs, rhs = map(Operand.seen_as, operands, problem.product.per_output())
            bias = operands[2].seen_as(problem.bias) if problem.bias else None
            return schedule_naive(schedule, lhs, rhs, bias, out, problem.precision, b.tile_size[2])
        matrices, multiply = Matrices.of(problem, out).arranged(b), _KERNELS.get(b.schedule, schedule_layered)
        if b.split_k == 1 or (self.clusters and meets_in_cluster(b, matrices, schedule.target)):
            return multiply(schedule, scheme, matrices)
        multiply(schedule, scheme, parts := with_scratch_for_parts(schedule, matrices, problem.precision))
        return schedule_sum(schedule, parts.out, matrices, problem.precision)
