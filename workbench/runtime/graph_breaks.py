"""Keeping torch.compile out of our Python, which works on addresses that it cannot trace."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def outside_graphs(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Under torch.compile, a call of the function is a graph break."""
    disabled: list[Callable[Arguments, Result]] = []

    @functools.wraps(function)
    def call(*args: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        __tracebackhide__ = True
        if "torch._dynamo" not in sys.modules:  # Nothing is being compiled.
            return function(*args, **keywords)
        if not disabled:
            disabled.append(sys.modules["torch"].compiler.disable(function))
        return disabled[0](*args, **keywords)

    return call


def is_compiling() -> bool:
    """Whether torch.compile is tracing the caller. Without it this takes one look-up."""
    return "torch._dynamo" in sys.modules and bool(sys.modules["torch"].compiler.is_dynamo_compiling())
