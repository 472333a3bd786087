"""What the figures read out of a matmul's plan."""

from workbench.core.launch import Launch
from workbench.ops.api import Plan
from workbench.ops.matmul.config import Config
from workbench.ops.matmul.launches import Matmul
from workbench.ops.matmul.matrices import Matrices
from workbench.ops.matmul.persistent import PersistentConfig
from workbench.ops.matmul.problem import Problem
from workbench.ops.matmul.scheme import UNSTAGED, Scheme


def problem_of(plan: Plan) -> Problem:
    if not isinstance(plan, Plan) or not isinstance(plan.operation, Matmul):
        raise TypeError("this figure needs a matmul's plan. Pass what wb.plan_matmul gives.")
    return plan.operation.problem(*plan.inputs)


def matrices_of(plan: Plan) -> Matrices:
    """As the kernel sees them: a transposed blueprint's lhs is b."""
    return Matrices.of(problem_of(plan)).arranged(plan.blueprint)


def scheme_of(plan: Plan) -> Scheme | None:
    """None for a plan that has no blocks."""
    problem = problem_of(plan)
    has_blocks = plan.launches and plan.blueprint.schedule not in UNSTAGED
    return Scheme(plan.blueprint, problem.precision) if has_blocks else None


def main_launch(plan: Plan) -> Launch | None:
    """The one that multiplies, among those that pack operands or add up parts."""
    return max(reversed(plan.launches), key=lambda launch: "C" in launch.constants, default=None)


def config_of(plan: Plan) -> Config | PersistentConfig | None:
    """None for a plan whose kernel has no stages."""
    constants = launch.constants.values() if (launch := main_launch(plan)) else ()
    return next((constant for constant in constants if isinstance(constant, Config | PersistentConfig)), None)
