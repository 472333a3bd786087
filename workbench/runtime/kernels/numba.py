"""Launching a numba-cuda kernel."""

import inspect
import linecache
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from workbench.compilers import numba
from workbench.core.errors import KernelFault
from workbench.core.launch import Dim3, Geometry
from workbench.emulator.ptx.entry import declared_parameters
from workbench.gpu.device import Gpu
from workbench.runtime.arguments import describe_all, device_of
from workbench.runtime.backends import Device, emulator
from workbench.runtime.code import Code, Module
from workbench.runtime.kernels.compiled import Built, launch_built
from workbench.runtime.launch import file_of
from workbench.runtime.options import Options, target_of
from workbench.runtime.runs import Run


class Numba:
    def __init__(self, function: Any) -> None:
        numba.require_kernel(function)
        self.function, self.name = function, str(function.__name__)
        self._variants: dict[Any, Built] = {}

    def launch(self, geometry: Geometry, args: Sequence[Any], constants: dict[str, Any], options: Options) -> Run:
        names = list(inspect.signature(self.function.py_func).parameters)
        if constants or len(args) != len(names):
            raise TypeError(
                f"{self.name}({', '.join(names)}) takes {len(names)} arguments by position, but was launched with "
                f"{', '.join([str(len(args)), *(f'{name}=' for name in constants)])}."
            )
        described = describe_all(names, args, strided=True)
        where = options.where_to_run(self.name, device_of(described))
        key = tuple(map(numba.type_of, names, described)), target_of(where).capability
        if key not in self._variants:
            library = numba.compile_numba(self.function, *key)
            self._variants[key] = built_from(library, self.function.py_func)
        built = self._variants[key]
        run = launch_built(self.name, built, geometry, [*numba.flattened(tuple(described))], options, where)
        device = where if isinstance(where, Gpu) else emulator()
        if self.function.targetoptions.get("debug") and (raised := raised_in(built.code, device)):
            _, block, thread = raised
            message = f"trap in block {block}, thread {thread}: {self.name} raised an exception, or an assert failed."
            raise KernelFault(message, "trap", (), block, thread)
        return run


def built_from(library: Any, function: Any) -> Built:
    """`library` is what numba-cuda has compiled from the Python `function`."""
    file = file_of(function)
    texts = {Path(file).name: "".join(linecache.getlines(file))}
    code = Code(Module(numba.linked_ptx(library), None, texts), None)
    return Built(code, declared_parameters(code.entry))


class Raised(NamedTuple):
    code: int
    block: Dim3
    thread: Dim3


def raised_in(code: Code, device: Device) -> Raised | None:
    """Under `debug`, a thread that raises leaves a code and its coordinates in the module's variables, and exits."""

    def word(name: str) -> int:
        return int(code.module.read(f"{code.symbol}__{name}__", device).view(np.int32)[0])

    if f"{code.symbol}__errcode__" not in code.module.syntax.variables or not (error := word("errcode")):
        return None
    code.module.write(f"{code.symbol}__errcode__", np.zeros(4, np.uint8), device)
    return Raised(error, *(Dim3(*(word(name + axis) for axis in "xyz")) for name in ("ctaid", "tid")))
