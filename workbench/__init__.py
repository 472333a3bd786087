"""Write GPU kernels, and test them bit for bit against a warp-accurate emulator, with or without a GPU."""

import importlib
from typing import TYPE_CHECKING, Any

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

if TYPE_CHECKING:
    from workbench import testing as testing
    from workbench import viz as viz
    from workbench.bench.tuner import tune
    from workbench.viz.explorer import explore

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
    "explore",
    "gemv_ordered",
    "lhs_fragment",
    "matmul",
    "plan_gemv",
    "plan_matmul",
    "plan_powi",
    "powi",
    "rhs_fragment",
    "tune",
]


def __getattr__(name: str) -> Any:
    """These load matplotlib, rich or hypothesis, so they wait until they are asked for."""
    if name == "tune":
        return importlib.import_module("workbench.bench.tuner").tune
    if name == "explore":
        return importlib.import_module("workbench.viz.explorer").explore
    if name in ("testing", "viz"):
        return importlib.import_module(f"workbench.{name}")
    raise AttributeError(f"module 'workbench' has no attribute {name!r}")


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext workbench` adds the `%%cuda` cell magic."""
    importlib.import_module("workbench.viz.magic").register(shell)
