"""A user's Triton kernel."""

import linecache
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from workbench.arrays import NUMPY
from workbench.backends import Code, file_of
from workbench.gpu import triton
from workbench.gpu.runtime import Gpu
from workbench.kernel.base import Kernel
from workbench.kernel.compiled import PtxKernel
from workbench.kernel.launching import buffers_of, describe_all, where_to_run
from workbench.options import Options
from workbench.plan.launch import Dim3, Geometry, as_dim3
from workbench.plan.layouts import Layout
from workbench.plan.signature import Buffer, Parameter, Type
from workbench.plan.targets import PLANE, Target
from workbench.runs import Run


class TritonKernel(Kernel):
    _SCRATCH = tuple(Parameter(name, Type("pointer", 8, 8)) for name in ("global scratch", "profile scratch"))

    def __init__(self, function: Any) -> None:
        triton.require_jit_function(function)
        self.function, self.name = function, function.__name__
        self._variants: dict[Any, tuple[triton.Compiled, PtxKernel]] = {}

    def launch(self, grid: Any, *args: Any, **keywords: Any) -> Run:
        """Takes the constexprs, Triton's options such as num_warps, and the keywords of a CUDA kernel's launch.

        A keyword that names one of the kernel's parameters is that parameter. `grid` may be a function of them all.
        """
        own = {name: keywords.pop(name) for name in list(keywords) if name not in self.function.arg_names}
        tuning = {name: own.pop(name) for name in triton.OPTIONS if name in own}
        tuning = {name: x.item() if isinstance(x, np.generic) else x for name, x in tuning.items()}
        if unknown := own.keys() - {field.name for field in fields(Options)}:
            raise TypeError(
                f"{min(unknown)} is no parameter of {self.name}({', '.join(self.function.arg_names)}), no keyword of "
                f"launch, and none of Triton's options {', '.join(triton.OPTIONS)}."
            )
        try:
            options, bound = Options(**own), self.function.signature.bind(*args, **keywords)
        except TypeError as error:
            raise TypeError(
                f"{self.name}({', '.join(self.function.arg_names)}) cannot be launched so: {error}"
            ) from None
        bound.apply_defaults()
        extents = as_dim3("grid", grid(dict(bound.arguments)) if callable(grid) else grid)
        described = dict(zip(bound.arguments, describe_all(bound.arguments, bound.arguments.values()), strict=True))
        buffers, device = buffers_of(list(described.values()))
        where = where_to_run(self.name, options, device)
        arguments = triton.specialise(self.function, described)
        compiled, kernel = self._variant(arguments, tuning, where.target if isinstance(where, Gpu) else where)
        cluster = Dim3(compiled.cluster) if compiled.cluster > 1 else None
        geometry = Geometry(
            extents._replace(x=extents.x * compiled.cluster),
            Dim3(PLANE * compiled.warps),
            compiled.shared_bytes,
            cluster,
            bool(tuning.get("launch_cooperative_grid")),
        )
        if min(extents) == 0:  # Triton launches nothing
            return Run(self.name, "gpu" if isinstance(where, Gpu) else "ptx", geometry.grid, geometry.block)
        scratch = None
        if compiled.scratch_bytes:
            library = buffers[0].array.library if device is not None else NUMPY
            scratch = library.empty(
                Layout.dense((geometry.grid.size * compiled.scratch_bytes,), np.dtype(np.uint8)), device
            )
        passed = [described[argument.name] for argument in arguments if argument.type != "constexpr"]
        return kernel._launch(
            geometry, [*passed, scratch and Buffer("global scratch", scratch.layout, scratch), None], {}, options
        )

    def _texts(self) -> dict[str, str]:
        """Triton's cache may hold the path that the file had on another day."""
        file = file_of(self.function.fn)
        return {Path(file).name: "".join(linecache.getlines(file))}

    def _variant(
        self, arguments: Sequence[triton.Argument], tuning: dict[str, Any], target: Target
    ) -> tuple[triton.Compiled, PtxKernel]:
        key = (arguments, *sorted(tuning.items()), target.capability)
        if key not in self._variants:
            compiled = triton.compile_triton(self.function, arguments, tuning, target.capability)
            parameters = [argument.parameter for argument in arguments if argument.type != "constexpr"]
            self._variants[key] = (
                compiled,
                PtxKernel(Code(compiled.ptx, compiled.entry, None, self._texts()), [*parameters, *self._SCRATCH]),
            )
        return self._variants[key]
