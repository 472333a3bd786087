"""Accessors for the parts of a matmul's plan that the figures need."""

from workbench.core.configs.layered import LayeredConfig
from workbench.core.configs.persistent import PersistentConfig
from workbench.core.launch import Launch
from workbench.ops.api import Plan
from workbench.ops.matmul.launches import Matmul
from workbench.ops.matmul.matrices import Matrices
from workbench.ops.matmul.problem import Problem
from workbench.ops.matmul.sizes import DerivedSizes


def problem_of(plan: Plan) -> Problem:
    if not isinstance(plan, Plan) or not isinstance(plan.operation, Matmul):
        raise TypeError("this figure needs a matmul's plan. Pass what wb.plan_matmul gives.")
    return plan.operation.problem(*plan.inputs)


def matrices_of(plan: Plan) -> Matrices:
    """The operands as the kernel sees them. With a transposed blueprint, its lhs is b."""
    return Matrices.of(problem_of(plan)).arranged(plan.blueprint)


def sizes_of(plan: Plan) -> DerivedSizes | None:
    """The sizes that follow from the blueprint, or None if the plan has no shared-memory stages."""
    problem = problem_of(plan)
    has_stages = plan.launches and "stages" in plan.blueprint.relevant
    return DerivedSizes(plan.blueprint, problem.precision) if has_stages else None


def main_launch(plan: Plan) -> Launch | None:
    """The launch that multiplies, as opposed to those that pack operands or add up the parts of a split K."""
    return max(reversed(plan.launches), key=lambda launch: "C" in launch.constants, default=None)


def config_of(plan: Plan) -> LayeredConfig | PersistentConfig | None:
    """The main launch's compile-time config, or None if its kernel has no shared-memory stages."""
    constants = launch.constants.values() if (launch := main_launch(plan)) else ()
    return next((constant for constant in constants if isinstance(constant, LayeredConfig | PersistentConfig)), None)
