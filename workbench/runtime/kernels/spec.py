"""Launching a spec kernel."""

import inspect
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from workbench.core.dtypes import BOOL, FLOATS, INTEGERS, DType, short_name
from workbench.core.errors import Unavailable
from workbench.core.launch import Geometry
from workbench.core.signature import require_count
from workbench.core.targets import as_target
from workbench.runtime.arguments import describe_all, device_of
from workbench.runtime.backends import choose_backend
from workbench.runtime.launch import file_of, launch_on_spec
from workbench.runtime.options import Options
from workbench.runtime.runs import Run


class Spec:
    def __init__(self, function: Callable[..., object]) -> None:
        if not callable(function) or inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
            raise TypeError(f"a spec kernel is a plain function of (w, *arguments), not {function!r}.")
        self.function = function
        self.name = str(getattr(function, "__name__", "kernel"))
        self._signature = inspect.signature(function)

    def launch(self, geometry: Geometry, args: Sequence[Any], constants: dict[str, Any], options: Options) -> Run:
        geometry.validate(as_target(options.target))
        how, declared = options.emulation(geometry, file_of(self.function)), [*self._signature.parameters.values()]
        try:
            bound = self._signature.bind(None, *args, **constants)
        except TypeError as error:
            if not constants and all(p.kind == p.POSITIONAL_OR_KEYWORD and p.default is p.empty for p in declared):
                require_count(self.name, [p.name for p in declared[1:]], len(args))
            raise TypeError(f"{self.name}{self._signature} was launched with {len(args)} arguments: {error}") from None
        names = [p.name for p in declared if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)][1:]
        names += [f"argument_{number}" for number in range(len(names), len(bound.args) - 1)]
        described = describe_all(names, map(self._as_declared, names, bound.args[1:]))
        if choose_backend(options.backend, device_of(described)) != "spec":
            raise Unavailable(f"{self.name} is a spec kernel, which runs on the CPU alone. Pass backend='spec'.")
        if geometry.cluster or geometry.cooperative or geometry.dependent:
            raise Unavailable(
                "spec kernels have no clusters, nor cooperative or dependent launches. Use a CUDA kernel."
            )
        return launch_on_spec(self.function, geometry, described, bound.kwargs, how)

    def _as_declared(self, name: str, arg: Any) -> Any:
        """A number takes the type that its parameter is annotated with, such as `alpha: f32`."""
        declared = getattr(self._signature.parameters.get(name), "annotation", None)
        if isinstance(declared, str):  # Under `from __future__ import annotations`, it is a name.
            declared = getattr(self.function, "__globals__", {}).get(declared)
        if not (isinstance(declared, type) and issubclass(declared, np.generic)):
            return arg
        dtype: DType = np.dtype(declared)
        fits = (
            isinstance(arg, bool | np.bool_)
            if dtype == BOOL
            else dtype in FLOATS and isinstance(arg, numbers.Real | np.generic)
        )
        if dtype in INTEGERS and isinstance(arg, numbers.Integral):
            fits = np.iinfo(dtype).min <= int(arg) <= np.iinfo(dtype).max
        if not fits:
            raise TypeError(f"parameter {name} of {self.name} is {short_name(dtype)}, which cannot hold {arg!r}.")
        return declared(arg)
