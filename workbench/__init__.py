"""Write GPU kernels, and test them bit for bit against a warp-accurate emulator, with or without a GPU."""

from workbench.arguments import Out, Strided, TensorMap
from workbench.debugger import Debugger
from workbench.kernel import Kernel
from workbench.ops import Plan, algorithms, gemv_ordered, matmul, plan_gemv, plan_matmul, plan_powi, powi
from workbench.plan.errors import CompileError, InvalidConfig, KernelFault, KernelWarning, Unavailable
from workbench.plan.fragments import accumulator_fragment, lhs_fragment, rhs_fragment
from workbench.plan.gemv import GemvBlueprint
from workbench.plan.gemv_staging import GemvTiling
from workbench.plan.matmul.blueprint import Blueprint
from workbench.plan.stages import StageLayout, TiledLayout
from workbench.plan.targets import Target
from workbench.runs import Run

__all__ = [
    "Blueprint",
    "CompileError",
    "Debugger",
    "GemvBlueprint",
    "GemvTiling",
    "InvalidConfig",
    "Kernel",
    "KernelFault",
    "KernelWarning",
    "Out",
    "Plan",
    "Run",
    "StageLayout",
    "Strided",
    "Target",
    "TensorMap",
    "TiledLayout",
    "Unavailable",
    "accumulator_fragment",
    "algorithms",
    "gemv_ordered",
    "lhs_fragment",
    "matmul",
    "plan_gemv",
    "plan_matmul",
    "plan_powi",
    "powi",
    "rhs_fragment",
]
