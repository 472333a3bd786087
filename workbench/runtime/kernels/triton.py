"""A user's Triton kernel."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np

from workbench.compilers import triton
from workbench.core.errors import InvalidConfig
from workbench.core.launch import Dim3, Geometry, as_dim3
from workbench.core.layouts import Layout
from workbench.core.signature import POINTER, Buffer, Parameter
from workbench.core.targets import PLANE, Target
from workbench.gpu.device import Gpu
from workbench.runtime.arguments import buffers_in, unwrapped
from workbench.runtime.arrays import NUMPY
from workbench.runtime.backends import Code
from workbench.runtime.kernels.base import Kernel
from workbench.runtime.kernels.compiled import PtxKernel
from workbench.runtime.kernels.launching import buffers_of, describe_all, target_of, texts_of, where_to_run
from workbench.runtime.options import Options
from workbench.runtime.runs import Run


class _Variant(NamedTuple):
    compiled: triton.Compiled
    kernel: PtxKernel


class _Call(NamedTuple):
    """A launch under one configuration."""

    variant: _Variant
    values: dict[str, Any]  # of all parameters, as the caller gave them
    passed: list[Any]
    where: Gpu | Target
    choice: triton.Choice


class TritonKernel(Kernel):
    _SCRATCH = tuple(Parameter(name, POINTER) for name in ("global scratch", "profile scratch"))

    def __init__(self, function: Any) -> None:
        self._wrappers, self.function = triton.wrappers_and_kernel(function)
        self.name = self.function.__name__
        self.configs = [config for wrapper in self._wrappers for config in getattr(wrapper, "configs", ())]
        self._variants: dict[Any, _Variant] = {}

    def launch(self, grid: Any, *args: Any, **keywords: Any) -> Run:
        """Takes the constexprs, Triton's options such as num_warps, and the keywords of a CUDA kernel's launch.

        A keyword that names one of the kernel's parameters is that parameter. `grid` may be a function of them all.
        Nothing is timed: `autotune` gives its first configuration that is not pruned and fits, or `config`, which is
        one of `configs`.
        """
        names = self.function.arg_names
        own = {name: keywords.pop(name) for name in list(keywords) if name not in (*names, *triton.OPTIONS)}
        config = own.pop("config", None) if self.configs else None
        if not (config is None or hasattr(config, "all_kwargs")):
            raise TypeError(f"config must be a triton.Config, such as one of the kernel's configs, not {config!r}.")
        if unknown := own.keys() - {field.name for field in fields(Options)}:
            raise TypeError(
                f"{min(unknown)} is no parameter of {self.name}({', '.join(names)}), no keyword of "
                f"launch, and none of Triton's options {', '.join(triton.OPTIONS)}."
            )
        options, given = Options(**own), self._bound(self.function.signature.bind_partial, args, keywords)
        described = dict(zip(given, describe_all(given, given.values()), strict=True))
        positional = dict(zip(names, map(unwrapped, args), strict=False))
        asked = triton.Choice({name: unwrapped(value) for name, value in keywords.items()})
        choices = triton.choices(self._wrappers, positional, asked, config)
        return self._run(grid, self._first_that_fits(choices, positional, described, options), options)

    def in_order(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        return {name: keywords[name] for name in self.function.arg_names if name in keywords} | dict(keywords)

    def _bound(self, bind: Callable[..., Any], args: Iterable[Any], keywords: dict[str, Any]) -> dict[str, Any]:
        names = self.function.arg_names
        keywords = {name: x for name, x in keywords.items() if name in names or name not in triton.OPTIONS}
        try:
            bound = bind(*args, **keywords)
        except TypeError as error:
            raise TypeError(f"{self.name}({', '.join(names)}) cannot be launched so: {error}") from None
        bound.apply_defaults()
        return dict(bound.arguments)

    def _first_that_fits(
        self, choices: Iterable[triton.Choice], positional: dict[str, Any], described: dict[str, Any], options: Options
    ) -> _Call:
        """Triton's tuner passes over the same. If none fits, the error is the last one's."""
        buffers = {name: x for name, x in described.items() if any(buffers_in(x))}
        where = where_to_run(self.name, options, buffers_of(list(buffers.values()))[1])
        target = target_of(where)
        last: _Call | Exception = InvalidConfig(f"pruning leaves {self.name} no configuration. Pass config=.")
        for choice in choices:
            values = self._bound(self.function.signature.bind, positional.values(), choice.keywords)
            arguments = triton.specialise(self.function, values | buffers)
            passed = [buffers.get(x.name, values[x.name]) for x in arguments if x.type != "constexpr"]
            tuning = {name: x for name, x in choice.keywords.items() if name not in values}
            try:
                last = _Call(self._variant(arguments, tuning, target), values, passed, where, choice)
            except triton.StaticAssertion as error:
                last = error
            else:
                if last.variant.compiled.shared_bytes <= target.shared_bytes:
                    break
        if isinstance(last, Exception):
            raise last
        return last

    def _run(self, grid: Any, call: _Call, options: Options) -> Run:
        for hook in call.choice.hooks:
            hook()
        (compiled, kernel), extents = call.variant, as_dim3("grid", grid(call.values) if callable(grid) else grid)
        cluster = Dim3(compiled.cluster) if compiled.cluster > 1 else None
        geometry = Geometry(
            extents._replace(x=extents.x * compiled.cluster),
            Dim3(PLANE * compiled.warps),
            compiled.shared_bytes,
            cluster,
            bool(call.choice.keywords.get("launch_cooperative_grid")),
        )
        if min(extents) == 0:  # Triton launches nothing
            return Run(self.name, "gpu" if isinstance(call.where, Gpu) else "ptx", geometry.grid, geometry.block)
        scratch = None
        if compiled.scratch_bytes:
            buffers, device = buffers_of(call.passed)
            library = buffers[0].array.library if device is not None else NUMPY
            scratch = library.empty(
                Layout.dense((geometry.grid.size * compiled.scratch_bytes,), np.dtype(np.uint8)), device
            )
        return kernel._launch(
            geometry, [*call.passed, scratch and Buffer("global scratch", scratch.layout, scratch), None], {}, options
        )

    def _variant(self, arguments: Sequence[triton.Argument], tuning: dict[str, Any], target: Target) -> _Variant:
        tuning = {name: x.item() if isinstance(x, np.generic) else x for name, x in tuning.items()}
        key = (arguments, *sorted(tuning.items()), target.capability)
        if key not in self._variants:
            compiled = triton.compile_triton(self.function, arguments, tuning, target.capability)
            parameters = [argument.parameter for argument in arguments if argument.type != "constexpr"]
            code = Code(compiled.ptx, compiled.entry, None, texts_of(self.function.fn))
            self._variants[key] = _Variant(compiled, PtxKernel(code, [*parameters, *self._SCRATCH]))
        return self._variants[key]
