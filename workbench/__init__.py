"""Write GPU kernels, and test them bit for bit against a warp-accurate emulator, with or without a GPU."""

import importlib
from typing import TYPE_CHECKING, Any

from workbench.core.errors import (
    CompileError,
    CompileWarning,
    HostFault,
    InvalidConfig,
    KernelFault,
    KernelWarning,
    Unavailable,
)
from workbench.core.fragments import accumulator_fragment, lhs_fragment, rhs_fragment
from workbench.core.stages import StageLayout, TiledLayout
from workbench.core.targets import Target
from workbench.core.tensor_memory import tensor_memory_fragment
from workbench.dropin.install import emulate
from workbench.emulator.timing.card import Card
from workbench.ops.api import Plan, algorithms, gemv_ordered, matmul, plan_gemv, plan_matmul, plan_powi, powi
from workbench.ops.gemv import GemvBlueprint
from workbench.ops.gemv_staging import GemvTiling
from workbench.ops.matmul.blueprint import Blueprint
from workbench.ops.scaled import Scaled, quantise
from workbench.runtime.arguments import Out, Strided, TensorMap
from workbench.runtime.debugger import Debugger
from workbench.runtime.estimates import Estimate
from workbench.runtime.kernel import Kernel
from workbench.runtime.runs import Run

if TYPE_CHECKING:
    from workbench import testing as testing
    from workbench import viz as viz
    from workbench.dropin.programs.library import Library
    from workbench.ops.tuner import tune
    from workbench.viz.kernel_explorer import explore_kernel
    from workbench.viz.matmul_explorer import explore

__all__ = [
    "Blueprint",
    "Card",
    "CompileError",
    "CompileWarning",
    "Debugger",
    "Estimate",
    "GemvBlueprint",
    "GemvTiling",
    "HostFault",
    "InvalidConfig",
    "Kernel",
    "KernelFault",
    "KernelWarning",
    "Library",
    "Out",
    "Plan",
    "Run",
    "Scaled",
    "StageLayout",
    "Strided",
    "Target",
    "TensorMap",
    "TiledLayout",
    "Unavailable",
    "accumulator_fragment",
    "algorithms",
    "emulate",
    "explore",
    "explore_kernel",
    "gemv_ordered",
    "lhs_fragment",
    "matmul",
    "plan_gemv",
    "plan_matmul",
    "plan_powi",
    "powi",
    "quantise",
    "rhs_fragment",
    "tensor_memory_fragment",
    "tune",
]


_LAZY = {
    "tune": "ops.tuner",
    "Library": "dropin.programs.library",
    "explore": "viz.matmul_explorer",
    "explore_kernel": "viz.kernel_explorer",
}


def __getattr__(name: str) -> Any:
    """These load numba, matplotlib, rich or hypothesis, so they wait until they are asked for."""
    if name in _LAZY:
        return getattr(importlib.import_module(f"workbench.{_LAZY[name]}"), name)
    if name in ("testing", "viz"):
        return importlib.import_module(f"workbench.{name}")
    raise AttributeError(f"module 'workbench' has no attribute {name!r}")


def load_ipython_extension(shell: Any) -> None:
    """`%load_ext workbench` adds the `%%cuda` cell magic."""
    importlib.import_module("workbench.viz.magic").register(shell)


def _as_html(thing: object) -> str:
    return str(importlib.import_module("workbench.viz.display").html_of(thing))


def _display(thing: object) -> None:
    importlib.import_module("workbench.viz.display").page_of(thing).show()


# Notebooks draw these through `viz`, which loads when the first one is shown. Text with a picture takes two outputs.
for _tabled in (Blueprint, Estimate, KernelFault, Run):
    _tabled._repr_html_ = _as_html  # type: ignore[union-attr]
for _pictured in (Debugger, Plan, TiledLayout):
    _pictured._ipython_display_ = _display  # type: ignore[union-attr]
