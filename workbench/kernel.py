"""`Kernel`: a user's own spec, CUDA, PTX or Triton kernel."""

import inspect
import linecache
import numbers
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np

from workbench.arguments import buffers_in, describe, in_one_copy, refuse_poisoning_inputs, with_buffers_replaced
from workbench.arrays import NUMPY, Array, common_device
from workbench.backends import Backend, Code, choose_backend, file_of, launch_on_gpu, launch_on_ptx, launch_on_spec
from workbench.debugger import Control, Debugger
from workbench.emulator.machine.watch import Watch
from workbench.emulator.ptx.entry import constrained, declared_parameters
from workbench.gpu import triton
from workbench.gpu.frontend import CudaSource
from workbench.gpu.runtime import Gpu, current_gpu, get_gpu
from workbench.options import Extents, Options, integer
from workbench.plan.dtypes import BOOL, FLOATS, INTEGERS, POISON, DType, poison, short_name
from workbench.plan.errors import Unavailable
from workbench.plan.launch import Dim3, Geometry, as_dim3
from workbench.plan.layouts import Layout
from workbench.plan.signature import Buffer, Parameter, Type, encode_arguments, source_name
from workbench.plan.targets import H100, PLANE, Target, as_target
from workbench.runs import Run
from workbench.transfers import on_gpu, on_host, overlapping_groups


class Kernel:
    name: str

    @staticmethod
    def from_spec(function: Callable[..., object]) -> "Kernel":
        """From a function of `(w, *arguments, **constants)`, written with `workbench.emulator.lanes`."""
        return _SpecKernel(function)

    @staticmethod
    def from_cuda(
        source: str | os.PathLike[str], name: str | None = None, *, options: Sequence[str] = (), compiler: str = "auto"
    ) -> "Kernel":
        """From CUDA C++ text, or a Path to it. `name` may have template arguments, as in "gemv<8>"."""
        if compiler not in ("auto", "nvrtc"):
            raise Unavailable(f"compiler={compiler!r} is not supported. Use 'auto' or 'nvrtc'.")
        if not isinstance(name, str | None):
            raise TypeError(f"name must be a kernel's name, not {name!r}. Flags go in options=.")
        text, path = _read(source)
        options = options.split() if isinstance(options, str) else options
        file, folder = (path.name, path.resolve().parent) if path else ("kernel.cu", None)
        return cuda_kernel(CudaSource(text, file, name, options, folder))

    @staticmethod
    def from_ptx(ptx: str | os.PathLike[str], name: str | None = None) -> "Kernel":
        """From PTX text, or a Path to it. `name` is an entry's, mangled or plain."""
        return _PtxKernel(Code(_read(ptx)[0], name))

    @staticmethod
    def from_triton(jit_function: Any) -> "Kernel":
        """From a `@triton.jit` function. It launches as `launch(grid, *args, **constexprs)`."""
        return _TritonKernel(jit_function)

    def launch(
        self,
        grid: Extents,
        block: Extents,
        *args: Any,
        shared_bytes: int = 0,
        cluster: Extents | None = None,
        cooperative: bool = False,
        backend: Backend | None = None,
        check: bool = True,
        allow: Mapping[str, int | Iterable[int]] | None = None,
        count: bool = False,
        trace: bool | Iterable[Extents] = False,
        blocks: Iterable[Extents] | None = None,
        seed: int = 0,
        budget: int | None = None,
        target: Target | str = H100,
        stepper: Control | None = None,
        **constants: Any,
    ) -> Run:
        """Run the kernel, which writes into its array arguments. `grid` counts blocks, with or without clusters.

        These concern the CPU backends, which always check bounds and alignment:
        check: also report races, undefined values, divergent barriers and wrong member masks.
        allow: faults that become warnings, as a kind and its lines: {"race": [12]}.
        count: fill the run's `counters` and `by_line`.
        trace: fill the run's `trace`, for all blocks or for those listed.
        blocks: run these blocks alone, as coordinates or flat indices; with clusters, the clusters that hold them.
        seed: if not 0, shuffles the order of blocks and warps.
        budget: the steps after which a block of PTX counts as endless.
        target: the GPU to model.
        stepper: for `debug` to pass.
        """
        shape = None if cluster is None else as_dim3("cluster", cluster)
        sizes = as_dim3("grid", grid), as_dim3("block", block), integer("shared_bytes", shared_bytes)
        options = Options(backend, check, allow, count, trace, blocks, seed, budget, target, stepper)
        return self._launch(Geometry(*sizes, shape, bool(cooperative)), args, constants, options)

    def debug(self, *args: Any, in_block: Extents = 0, **keywords: Any) -> Debugger:
        """Takes what `launch` takes, and steps through the block `in_block` of that launch, on a CPU backend."""
        return Debugger(lambda control: self.launch(*args, stepper=control, **keywords), in_block)

    def _launch(self, geometry: Geometry, args: Sequence[Any], constants: dict[str, Any], options: Options) -> Run:
        raise TypeError("make a kernel with Kernel.from_spec, from_cuda, from_ptx or from_triton.")

    def __repr__(self) -> str:
        return f"<{type(self).__name__.strip('_').removesuffix('Kernel').lower()} kernel {self.name}>"


class _SpecKernel(Kernel):
    def __init__(self, function: Callable[..., object]) -> None:
        if not callable(function) or inspect.isgeneratorfunction(function) or inspect.iscoroutinefunction(function):
            raise TypeError(f"a spec kernel is a plain function of (w, *arguments), not {function!r}.")
        self.function = function
        self.name = getattr(function, "__name__", "kernel")
        self.__doc__ = function.__doc__
        self._signature = inspect.signature(function)

    def _launch(self, geometry: Geometry, args: Sequence[Any], constants: dict[str, Any], options: Options) -> Run:
        from workbench.emulator.lanes.launch import parameter_names
        from workbench.emulator.machine.memory import Argument

        geometry.validate(as_target(options.target))
        how = options.emulation(geometry, file_of(self.function))
        try:
            bound = self._signature.bind(None, *args, **constants)
        except TypeError as error:
            raise TypeError(f"{self.name}{self._signature} was launched with {len(args)} arguments: {error}") from None
        names = parameter_names(self.function, len(bound.args) - 1)
        described = _describe_all(names, map(self._as_declared, names, bound.args[1:]))
        buffers, device = _buffers(described)
        if choose_backend(options.backend, device) != "spec":
            raise Unavailable(f"{self.name} is a spec kernel, which runs on the CPU alone. Pass backend='spec'.")
        if geometry.cluster or geometry.cooperative or any(buffer.tiling for buffer in buffers):
            raise Unavailable("spec kernels have no clusters, cooperative launches or tensor maps. Use a CUDA kernel.")

        def run(arrays: dict[Buffer, Array]) -> Run:
            def argument(buffer: Buffer) -> Argument:
                array = arrays[buffer]
                assert array.host is not None
                return Argument(array.host, array.layout, array.offset, buffer.undefined)

            values = with_buffers_replaced(described, argument)
            return launch_on_spec(self.function, geometry, values, bound.kwargs, how)

        return _run_on_host(buffers, run)

    def _as_declared(self, name: str, arg: Any) -> Any:
        """A number takes the type that its parameter is annotated with, such as `alpha: f32`."""
        declared = getattr(self._signature.parameters.get(name), "annotation", None)
        if isinstance(declared, str):  # postponed annotations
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


class _PtxKernel(Kernel):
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
        described = _describe_all(names, args)
        arguments = encode_arguments(self.name, self.parameters, [*described, *args[len(names) :]])
        buffers, device = _buffers(described)
        where = _where(self.name, options, device)
        code = self._code_for(where.target if isinstance(where, Gpu) else where)
        geometry = constrained(geometry, code.entry)
        if isinstance(where, Gpu):
            code.require_launchable(geometry, where, Watch())
            _run_on_gpu(
                buffers, where, lambda arrays, stream: launch_on_gpu(code, geometry, arguments, arrays, where, stream)
            )
            return Run(self.name, "gpu", geometry.grid, geometry.block)
        geometry.validate(where)
        how = options.emulation(geometry, code.source.own_file)
        code.require_launchable(geometry, where, how.watch)
        run = _run_on_host(buffers, lambda arrays: launch_on_ptx(code, geometry, arguments, arrays, how))
        return replace(run, kernel=self.name)


class _CudaKernel(_PtxKernel):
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


class _TritonKernel(Kernel):
    _SCRATCH = tuple(Parameter(name, Type("pointer", 8, 8)) for name in ("global scratch", "profile scratch"))

    def __init__(self, function: Any) -> None:
        triton.require_jit_function(function)
        self.function, self.name = function, function.__name__
        self._variants: dict[Any, tuple[triton.Compiled, _PtxKernel]] = {}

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
        described = dict(zip(bound.arguments, _describe_all(bound.arguments, bound.arguments.values()), strict=True))
        buffers, device = _buffers(list(described.values()))
        where = _where(self.name, options, device)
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
    ) -> tuple[triton.Compiled, _PtxKernel]:
        key = (arguments, *sorted(tuning.items()), target.capability)
        if key not in self._variants:
            compiled = triton.compile_triton(self.function, arguments, tuning, target.capability)
            parameters = [argument.parameter for argument in arguments if argument.type != "constexpr"]
            self._variants[key] = (
                compiled,
                _PtxKernel(Code(compiled.ptx, compiled.entry, None, self._texts()), [*parameters, *self._SCRATCH]),
            )
        return self._variants[key]


def cuda_kernel(source: CudaSource) -> Kernel:
    return _CudaKernel(source)


def _read(source: str | bytes | os.PathLike[str]) -> tuple[str, Path | None]:
    path = None
    if isinstance(source, os.PathLike):
        source = (path := Path(source)).read_bytes()
    if isinstance(source, bytes):
        source = source.decode("utf-8", "replace")
    elif not isinstance(source, str):
        raise TypeError(f"a kernel's source is text or a Path, not {type(source).__name__}.")
    elif re.fullmatch(r"[^\n{]*\.(cu|cuh|h|hpp|cpp|ptx)", source):
        raise TypeError(
            f"{source!r} looks like a file's name, but a str is the text itself. Pass pathlib.Path({source!r})."
        )
    text = source.removeprefix("\ufeff").rstrip("\0")  # NVRTC's own PTX ends in a NUL
    if "\0" in text:  # the compilers would stop there
        raise ValueError(
            f"{path or 'the source'} has NUL characters, as UTF-16 and binaries do. Save it as UTF-8 text."
        )
    return re.sub(r"\r\n?", "\n", text), path


def _describe_all(names: Iterable[str], args: Iterable[Any]) -> list[Any]:
    """Arrays that overlap still do, even if they had to be copied."""
    described = list(map(describe, names, args))
    buffers, moved = list(buffers_in(described)), dict[Buffer, Buffer]()
    if all(buffer.array.original is None for buffer in buffers):
        return described
    arrays = [buffer.array for buffer in buffers]
    as_given = [x if x.original is None else replace(x, address=x.original.ctypes.data) for x in arrays]
    for positions, span in overlapping_groups(as_given):
        if len(positions) > 1 and any(arrays[position].original is not None for position in positions):
            moved |= in_one_copy([buffers[position] for position in positions], span)
    return [with_buffers_replaced(arg, lambda buffer: moved.get(buffer, buffer)) for arg in described]


def _buffers(described: Sequence[Any]) -> tuple[list[Buffer], int | None]:
    """Those among the arguments, and the device that they are all on."""
    buffers = list(buffers_in(described))
    device = common_device([buffer.array for buffer in buffers], [buffer.name for buffer in buffers])
    refuse_poisoning_inputs(buffers)
    return buffers, device


def _where(kernel: str, options: Options, device: int | None) -> Gpu | Target:
    """The GPU to run on, or the one to model."""
    backend = choose_backend(options.backend, device, "ptx")
    if backend == "spec":
        raise Unavailable(f"{kernel} has no spec. Pass backend='ptx' to run it on the CPU.")
    if backend == "ptx":
        return as_target(options.target)
    options.refuse_on_gpu()
    return current_gpu() if device is None else get_gpu(device)


def _run_on_host(buffers: Sequence[Buffer], run: Callable[[dict[Buffer, Array]], Run]) -> Run:
    written = [position for position, buffer in enumerate(buffers) if buffer.array.writable]
    with on_host([buffer.array for buffer in buffers], written) as arrays:
        for buffer, array in zip(buffers, arrays, strict=True):
            if buffer.undefined and array.host is not None:
                poison(array.host)
        result = run(dict(zip(buffers, arrays, strict=True)))
    for position in written:
        buffers[position].array.mark_written()
    return result


def _run_on_gpu(buffers: Sequence[Buffer], gpu: Gpu, run: Callable[[dict[Buffer, Array], int], None]) -> None:
    written = [position for position, buffer in enumerate(buffers) if buffer.array.writable]
    for buffer in buffers:
        if buffer.undefined and buffer.array.host is not None:
            poison(buffer.array.host)
    with on_gpu([buffer.array for buffer in buffers], written, gpu) as (arrays, stream):
        for buffer in buffers:
            if buffer.undefined and buffer.array.host is None and len(buffer.layout.span) == buffer.layout.size > 0:
                gpu.fill(buffer.array.byte_span.start, POISON, len(buffer.array.byte_span), stream)
        run(dict(zip(buffers, arrays, strict=True)), stream)
    for position in written:
        buffers[position].array.mark_written()
