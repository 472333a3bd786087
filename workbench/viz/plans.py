"""What the figures read out of a matmul's plan."""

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
    """As the kernel sees them: a transposed blueprint's lhs is b."""
    return Matrices.of(problem_of(plan)).arranged(plan.blueprint)


def sizes_of(plan: Plan) -> DerivedSizes | None:
    """None for a plan that has no stages."""
    problem = problem_of(plan)
    has_stages = plan.launches and "stages" in plan.blueprint.relevant
    return DerivedSizes(plan.blueprint, problem.precision) if has_stages else None


def main_launch(plan: Plan) -> Launch | None:
    """The one that multiplies, among those that pack operands or add up parts."""
    return max(reversed(plan.launches), key=lambda launch: "C" in launch.constants, default=None)


def config_of(plan: Plan) -> LayeredConfig | PersistentConfig | None:
    """None for a plan whose kernel has no stages."""
    constants = launch.constants.values() if (launch := main_launch(plan)) else ()
    return next((constant for constant in constants if isinstance(constant, LayeredConfig | PersistentConfig)), None)
