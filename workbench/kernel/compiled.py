"""A kernel that is PTX, as given or as compiled from CUDA C++."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from workbench.backends import Code, launch_on_gpu, launch_on_ptx
from workbench.emulator.machine.watch import Watch
from workbench.emulator.ptx.entry import constrained, declared_parameters
from workbench.gpu.frontend import CudaSource
from workbench.gpu.runtime import Gpu
from workbench.kernel.base import Kernel
from workbench.kernel.launching import buffers_of, describe_all, run_on_gpu, run_on_host, where_to_run
from workbench.options import Options
from workbench.plan.launch import Geometry
from workbench.plan.signature import Parameter, encode_arguments, source_name
from workbench.plan.targets import H100, Target
from workbench.runs import Run


class PtxKernel(Kernel):
    def __init__(self, code: Code, parameters: Sequence[Parameter] | None = None) -> None:
        self._code, self.parameters = code, declared_parameters(code.entry) if parameters is None else parameters
        self.name = source_name(code.entry.name)

    @property
    def ptx(self) -> str:
        return self._code.ptx

    def _code_for(self, target: Target) -> Code:
        return self._code

    def _launch(self, geometry: Geometry, args: Sequence[Any], constants: dict[str, Any], options: Options) -> Run:
        if constants:
            raise TypeError(f"launch has no keyword {next(iter(constants))}; {self.name}'s arguments go by position.")
        names = [parameter.name for parameter in self.parameters]
        described = describe_all(names, args)
        arguments = encode_arguments(self.name, self.parameters, [*described, *args[len(names) :]])
        buffers, device = buffers_of(described)
        where = where_to_run(self.name, options, device)
        code = self._code_for(where.target if isinstance(where, Gpu) else where)
        geometry = constrained(geometry, code.entry)
        if isinstance(where, Gpu):
            code.require_launchable(geometry, where, Watch())
            run_on_gpu(
                buffers, where, lambda arrays, stream: launch_on_gpu(code, geometry, arguments, arrays, where, stream)
            )
            return Run(self.name, "gpu", geometry.grid, geometry.block)
        geometry.validate(where)
        how = options.emulation(geometry, code.source.own_file)
        code.require_launchable(geometry, where, how.watch)
        run = run_on_host(buffers, lambda arrays: launch_on_ptx(code, geometry, arguments, arrays, how))
        return replace(run, kernel=self.name)


class CudaKernel(PtxKernel):
    compiler = "nvrtc"

    def __init__(self, source: CudaSource) -> None:
        self._source, self._codes = source, dict[str, Code]()
        super().__init__(self._code_for(H100), self.parameters)
        self.name = source.name

    def _code_for(self, target: Target) -> Code:
        if target.arch not in self._codes:
            binary, self.parameters = self._source.compile(target.arch)
            self._codes[target.arch] = Code(binary.ptx, binary.entry, binary, {self._source.file: self._source.text})
        return self._codes[target.arch]
