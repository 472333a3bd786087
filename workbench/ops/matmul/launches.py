"""Turns a blueprint and a call's operands into launches."""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from workbench.core.launch import Operand, Schedule
from workbench.core.layouts import Layout
from workbench.ops.matmul.blueprint import Blueprint
from workbench.ops.matmul.matrices import Matrices
from workbench.ops.matmul.parts import schedule_sum, with_scratch_for_parts
from workbench.ops.matmul.problem import Problem
from workbench.ops.matmul.quantised import expanded
from workbench.ops.matmul.schedules import SCHEDULES, kernel_for, validate
from workbench.ops.matmul.sizes import DerivedSizes


@dataclass(frozen=True)
class Matmul:
    """The operation that a blueprint describes."""

    blueprint: Blueprint
    clusters: bool = True  # whether a cluster may add up a split K; the spec backend has no clusters

    operation: ClassVar[str] = "matmul"
    inputs: ClassVar[tuple[str, ...]] = ("a", "b", "bias")
    in_place: ClassVar[bool] = False

    def problem(self, *inputs: Layout) -> Problem:
        """The problem that the blueprint's kernel works on."""
        return self._as_given(*inputs).seen_by(self.blueprint.schedule)

    def _as_given(self, *inputs: Layout) -> Problem:
        name = self.blueprint.out_dtype
        return Problem.of(*inputs, out_dtype=None if name is None else np.dtype(name))

    def result(self, *inputs: Layout) -> Layout:
        return self.problem(*inputs).result

    def for_spec(self) -> Self:
        """The operation that gives the same bits on the spec backend."""
        b = self.blueprint
        return replace(self, blueprint=SCHEDULES[b.schedule].for_spec(b), clusters=self.clusters and b.split_k == 1)

    def schedule(self, schedule: Schedule, *operands: Operand) -> None:
        """Adds the call's launches to `schedule`. The last operand is the output."""
        b, target, (*inputs, out) = self.blueprint, schedule.target, operands
        given = self._as_given(*(operand.layout for operand in inputs))
        problem, matrices = given.seen_by(b.schedule), Matrices.of(given, out)
        validate(sizes := DerivedSizes(b, problem.precision), target)
        if problem is not given:
            matrices = expanded(schedule, matrices, (problem.precision.lhs, problem.precision.rhs), scales=True)
        matrices = matrices.arranged(b)
        kernel, sizes = kernel_for(sizes, matrices, target)
        if b.split_k == 1 or (self.clusters and kernel.sums_in_cluster(sizes, matrices, target)):
            return kernel.launch(schedule, sizes, matrices)
        kernel.launch(schedule, sizes, parts := with_scratch_for_parts(schedule, matrices, problem.precision))
        return schedule_sum(schedule, parts.out, matrices, problem.precision)
