"""Launching a kernel that is PTX, as given or as compiled from CUDA C++."""

import difflib
import functools
from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple

import numpy as np

from workbench.compilers.binary import Binary
from workbench.compilers.cuda import CudaSource, for_some_card
from workbench.core.cxx import source_name
from workbench.core.errors import CompileError
from workbench.core.launch import Dim3, Geometry
from workbench.core.signature import POINTER, Buffer, Bytes, Parameter, encode_arguments, require_count
from workbench.core.targets import H100, Target
from workbench.emulator.ptx.entry import constrained, declared_parameters
from workbench.gpu.device import Gpu
from workbench.runtime.arguments import describe, describe_all, device_of
from workbench.runtime.backends import device_for
from workbench.runtime.code import Code, Module
from workbench.runtime.kernels.variables import Variables
from workbench.runtime.launch import launch
from workbench.runtime.options import Options, target_of
from workbench.runtime.repeats import Issued
from workbench.runtime.runs import Run

_KEYWORDS = [field.name for field in (*fields(Geometry), *fields(Options)) if field.name not in ("learn", "instead")]


class Built(NamedTuple):
    """A kernel for one architecture."""

    code: Code
    parameters: Sequence[Parameter]
    defaults: Sequence[Callable[[], Bytes]] = ()  # of its last parameters


def launch_built(
    name: str,
    built: Built,
    geometry: Geometry,
    described: Sequence[Any],
    options: Options,
    where: Gpu | Target,
    variables: Variables | None = None,
    reachable: Sequence[Buffer] = (),
) -> Run:
    """Checks a launch and packs its arguments, then runs it. `described` has a Buffer in place of each array."""
    code, parameters, defaults = built
    if not 0 <= (missing := len(parameters) - len(described)) <= len(defaults):
        require_count(name, [parameter.name for parameter in parameters], len(described))
    arguments = encode_arguments(name, parameters[: len(described)], described)
    arguments += [default() for default in defaults[len(defaults) - missing :]]
    geometry = constrained(geometry, code.entry)
    geometry.validate(target_of(where))
    how = where if isinstance(where, Gpu) else options.emulation(geometry, code.source.own_file)
    code.require_launchable(geometry, how)
    if variables is not None:
        variables.go_to(code.module, device_for(how))
    if options.instead:
        options.instead(code, geometry, arguments)
        return Run(name, "ptx", geometry.grid, geometry.block)
    run = replace(launch(code, geometry, arguments, how, reachable), kernel=name)
    if options.learn and isinstance(where, Gpu):
        options.learn(Issued(code, geometry, where, [parameter.type for parameter in parameters], arguments), run)
    return run


class Compiled:
    """`build` is called once for each architecture that the kernel is launched for."""

    def __init__(self, name: str, build: Callable[[str], Built], variables: Variables) -> None:
        self.name, self.build, self.variables = name, build, variables
        self.first = for_some_card(build)

    def launch(self, geometry: Geometry, args: Sequence[Any], constants: dict[str, Any], options: Options) -> Run:
        if constants:
            name = next(iter(constants))
            guess = "".join(f" Did you mean {x}?" for x in difflib.get_close_matches(name, _KEYWORDS, 1))
            raise TypeError(f"launch has no keyword {name}; {self.name}'s arguments go by position.{guess}")
        names = [parameter.name for parameter in self.first.parameters]
        described = [*describe_all(names, args), *args[len(names) :]]
        where = options.where_to_run(self.name, device_of(described))
        built = self.build(target_of(where).arch)
        return launch_built(self.name, built, geometry, described, options, where, self.variables)


def from_ptx(ptx: str, name: str | None) -> Compiled:
    # Triton requires one size of block, and does not go through NVVM as nvcc, NVRTC and numba-cuda do.
    module = Module(ptx, triton=".reqntid" in ptx and "LLVM NVPTX Back-End" in ptx[:200])
    built = Built(code := Code(module, name), declared_parameters(code.entry))
    return Compiled(source_name(code.symbol), lambda _: built, Variables(module))


def from_cuda(sources: Sequence[CudaSource]) -> list[Compiled]:
    """Kernels of one text, which share its variables."""
    first = sources[0]

    @functools.cache
    def build_all(arch: str) -> list[Built]:
        alone = [source.compile(arch) for source in sources]
        binary = first.together([source.name for source in sources], arch) if sources[1:] else alone[0][0]
        module = Module(binary.ptx, binary, first.texts)
        return [
            _built(source, Code(module, own.entry), own, types)
            for source, (own, types) in zip(sources, alone, strict=True)
        ]

    variables = Variables(for_some_card(build_all)[0].code.module, first.variable)
    return [
        Compiled(source.name, functools.partial(lambda at, arch: build_all(arch)[at], position), variables)
        for position, source in enumerate(sources)
    ]


def _built(source: CudaSource, code: Code, binary: Binary, parameters: Sequence[Parameter] | None) -> Built:
    entry = code.entry
    if parameters is None:
        return Built(code, declared_parameters(entry))
    compilers = source.defaults(binary, len(parameters))
    pairs = zip(parameters[len(parameters) - len(compilers) :], compilers, strict=True)
    return Built(code, parameters, [functools.cache(functools.partial(_default, source.name, *pair)) for pair in pairs])


def _default(kernel: str, parameter: Parameter, compile_storing: Callable[[], Binary]) -> Bytes:
    """Evaluates a default argument, by running a kernel that stores it."""
    cannot = TypeError(
        f"the default argument of {parameter.name} needs the host's code or memory. Pass {kernel} a value."
    )
    try:
        binary = compile_storing()
    except CompileError as error:
        raise cannot from error
    built = Built(Code(Module(binary.ptx, binary), binary.entry), [Parameter("value", POINTER)])
    value = np.zeros(parameter.type.size, np.uint8)
    launch_built(kernel, built, Geometry(Dim3(1), Dim3(1)), [describe("value", value)], Options(check=False), H100)
    if parameter.type.kind == "pointer" and value.any():
        raise cannot
    return Bytes(parameter.name, bytearray(value))
