"""A user's numba-cuda kernel."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.compilers import numba
from workbench.core.errors import KernelFault
from workbench.core.launch import Dim3, Geometry
from workbench.gpu.device import Gpu
from workbench.runtime.backends import Code
from workbench.runtime.kernels.base import Kernel
from workbench.runtime.kernels.compiled import PtxKernel
from workbench.runtime.kernels.launching import buffers_of, describe_all, target_of, texts_of, where_to_run
from workbench.runtime.options import Options
from workbench.runtime.runs import Run


class NumbaKernel(Kernel):
    def __init__(self, function: Any) -> None:
        numba.require_kernel(function)
        self.function, self.name = function, function.__name__
        self._variants: dict[Any, tuple[Code, PtxKernel]] = {}

    def _launch(self, geometry: Geometry, args: Sequence[Any], constants: dict[str, Any], options: Options) -> Run:
        names = list(inspect.signature(self.function.py_func).parameters)
        if constants or len(args) != len(names):
            raise TypeError(
                f"{self.name}({', '.join(names)}) takes {len(names)} arguments by position, but was launched with "
                f"{', '.join([str(len(args)), *(f'{name}=' for name in constants)])}."
            )
        described = describe_all(names, args, strided=True)
        where = where_to_run(self.name, options, buffers_of(described)[1])
        key = tuple(map(numba.type_of, names, described)), target_of(where).capability
        if key not in self._variants:
            code = Code(numba.compile_numba(self.function, *key), None, None, texts_of(self.function.py_func))
            self._variants[key] = code, PtxKernel(code)
        code, kernel = self._variants[key]
        run = kernel._launch(geometry, [*numba.flattened(tuple(described))], {}, options)
        if self.function.targetoptions.get("debug"):
            self._raise_what_it_raised(code, where if isinstance(where, Gpu) else None)
        return replace(run, kernel=self.name)

    def _raise_what_it_raised(self, code: Code, gpu: Gpu | None) -> None:
        """A thread that raises leaves a code and its coordinates in the module's variables, and exits."""

        def word(name: str) -> int:
            return int(code.read_variable(f"{code.entry.name}__{name}__", gpu).view(np.int32)[0])

        if f"{code.entry.name}__errcode__" in code.module.variables and word("errcode"):
            code.write_variable(f"{code.entry.name}__errcode__", np.zeros(4, np.uint8), gpu)
            block, thread = (Dim3(*(word(name + axis) for axis in "xyz")) for name in ("ctaid", "tid"))
            message = f"trap in block {block}, thread {thread}: {self.name} raised an exception, or an assert failed."
            raise KernelFault(message, "trap", (), block, thread)
