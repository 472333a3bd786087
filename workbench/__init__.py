"""Write GPU kernels, and test them bit for bit against a warp-accurate emulator, with or without a GPU."""

from workbench.arguments import Out, Strided, TensorMap
from workbench.debugger import Debugger
from workbench.kernel import Kernel
from workbench.ops import Plan, gemv_ordered, plan_gemv, plan_powi, powi
from workbench.plan.errors import CompileError, InvalidConfig, KernelFault, KernelWarning, Unavailable
from workbench.plan.gemv import GemvBlueprint
from workbench.plan.gemv_staging import GemvTiling
from workbench.plan.targets import Target
from workbench.runs import Run

__all__ = [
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
    "Strided",
    "Target",
    "TensorMap",
    "Unavailable",
    "gemv_ordered",
    "plan_gemv",
    "plan_powi",
    "powi",
]
