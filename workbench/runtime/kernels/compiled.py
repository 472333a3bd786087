"""A kernel that is PTX, as given or as compiled from CUDA C++."""

import difflib
import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from workbench.compilers.cuda import CudaSource
from workbench.core.cxx import source_name
from workbench.core.launch import Geometry
from workbench.core.signature import Parameter, encode_arguments
from workbench.core.targets import H100, Target
from workbench.gpu.device import Gpu
from workbench.runtime.backends import Code, launch_on_gpu, launch_on_ptx
from workbench.runtime.kernels.base import Kernel
from workbench.runtime.kernels.launching import (
    buffers_of,
    describe_all,
    run_on_gpu,
    run_on_host,
    target_of,
    where_to_run,
)
from workbench.runtime.kernels.variables import Variables
from workbench.runtime.options import Options
from workbench.runtime.runs import Run


class PtxKernel(Kernel):
    def __init__(self, code: Code, parameters: Sequence[Parameter] | None = None) -> None:
        self._code, self.parameters = code, code.parameters if parameters is None else parameters
        self.name, self.variables = source_name(code.entry.name), Variables(code)

    @property
    def ptx(self) -> str:
        return self._code.ptx

    def _code_for(self, target: Target) -> Code:
        return self._code

    def _launch(self, geometry: Geometry, args: Sequence[Any], constants: dict[str, Any], options: Options) -> Run:
        if constants:
            name, known = next(iter(constants)), inspect.signature(self.launch).parameters
            guess = "".join(f" Did you mean {x}?" for x in difflib.get_close_matches(name, known, 1))
            raise TypeError(f"launch has no keyword {name}; {self.name}'s arguments go by position.{guess}")
        names = [parameter.name for parameter in self.parameters]
        described = describe_all(names, args)
        arguments = encode_arguments(self.name, self.parameters, [*described, *args[len(names) :]])
        buffers, device = buffers_of(described)
        where = where_to_run(self.name, options, device)
        code = self._code_for(target_of(where))
        geometry = code.constrained(geometry)
        if isinstance(where, Gpu):
            code.require_launchable(geometry, where)
            self.variables.go_to(code, where)
            run_on_gpu(
                buffers, where, lambda arrays, stream: launch_on_gpu(code, geometry, arguments, arrays, where, stream)
            )
            return Run(self.name, "gpu", geometry.grid, geometry.block)
        geometry.validate(where)
        how = options.emulation(geometry, code.source.own_file)
        code.require_launchable(geometry, how)
        self.variables.go_to(code, None)
        run = run_on_host(buffers, lambda arrays: launch_on_ptx(code, geometry, arguments, arrays, how))
        return replace(run, kernel=self.name)


class CudaKernel(PtxKernel):
    def __init__(self, source: CudaSource) -> None:
        binary, parameters = source.compile(H100.arch)
        self._source, self._codes = source, {H100.arch: Code(binary.ptx, binary.entry, binary, source.texts)}
        super().__init__(self._codes[H100.arch], parameters)
        self.name, self.compiler = source.name, source.compiler
        self.variables = Variables(self._code, source.variable)

    def _code_for(self, target: Target) -> Code:
        if target.arch not in self._codes:
            binary, parameters = self._source.compile(target.arch)
            self._codes[target.arch] = Code(binary.ptx, binary.entry, binary, self._source.texts)
            self.parameters = parameters or self.parameters
        return self._codes[target.arch]
