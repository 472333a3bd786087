"""Accessors for the parts of a matmul's plan that the figures need."""

from workbench.core.configs.layered import LayeredConfig
from workbench.core.configs.matmul import Size
from workbench.core.configs.persistent import PersistentConfig
from workbench.core.launch import Launch
from workbench.ops.api import Plan
from workbench.ops.matmul.blueprint import Blueprint
from workbench.ops.matmul.launches import Matmul
from workbench.ops.matmul.matrices import Matrices
from workbench.ops.matmul.problem import Problem
from workbench.ops.matmul.schedules import kernel_for
from workbench.ops.matmul.sizes import DerivedSizes


def problem_of(plan: Plan) -> Problem:
    if not isinstance(plan, Plan) or not isinstance(plan.operation, Matmul):
        raise TypeError("this figure needs a matmul's plan. Pass what wb.plan_matmul gives.")
    return plan.operation.problem(*plan.inputs)


def matrices_of(plan: Plan) -> Matrices:
    """The operands as the kernel sees them. With a transposed blueprint, its lhs is b."""
    return Matrices.of(problem_of(plan)).arranged(plan.blueprint)


def as_given(plan: Plan, size: tuple[int, int, int]) -> Size:
    """Turns an (m, n, k) of the kernel into one of the caller's problem."""
    m, n, k = size
    return Size(n, m, k) if plan.blueprint.transposed else Size(m, n, k)


def running_blueprint(plan: Plan) -> Blueprint:
    """The plan's blueprint, or the one that stands in for it because its kernel cannot take these operands."""
    sizes = DerivedSizes(plan.blueprint, problem_of(plan).precision)
    return kernel_for(sizes, matrices_of(plan), plan.target)[1].blueprint


def sizes_of(plan: Plan) -> DerivedSizes | None:
    """The sizes that follow from the blueprint, or None if the plan has no shared-memory stages."""
    blueprint = running_blueprint(plan)
    has_stages = plan.launches and "stages" in blueprint.relevant
    return DerivedSizes(blueprint, problem_of(plan).precision) if has_stages else None


def main_launch(plan: Plan) -> Launch | None:
    """The launch that multiplies, as opposed to those that pack operands or add up the parts of a split K."""
    return max(reversed(plan.launches), key=lambda launch: "C" in launch.constants, default=None)


def config_of(plan: Plan) -> LayeredConfig | PersistentConfig | None:
    """The main launch's compile-time config, or None if its kernel has no shared-memory stages."""
    constants = launch.constants.values() if (launch := main_launch(plan)) else ()
    return next((constant for constant in constants if isinstance(constant, LayeredConfig | PersistentConfig)), None)
