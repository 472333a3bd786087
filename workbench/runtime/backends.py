"""The three ways to run a launch. Here alone do the emulator and the GPU's side meet."""

import functools
import inspect
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, get_args

import numpy as np

from workbench.compilers.assembler import assemble
from workbench.compilers.binary import Binary, Source
from workbench.compilers.nvrtc import compile_kernel, require_nvrtc
from workbench.compilers.shipped import shipped_source
from workbench.core.cxx import source_name
from workbench.core.dtypes import NDArray
from workbench.core.errors import CompileError, InvalidConfig, Unavailable
from workbench.core.launch import Geometry, Launch, Mapped, Operand, Schedule
from workbench.core.layouts import Layout, Scalar, round_up
from workbench.core.signature import Buffer, Bytes, Parameter
from workbench.core.targets import PLANE, REGISTERS, Target
from workbench.core.tensor_maps import DESCRIPTOR, Tiling
from workbench.emulator.ptx.entry import constrained, declared_parameters, find_entry
from workbench.emulator.ptx.parser import parse
from workbench.emulator.ptx.source import Source as SourceText
from workbench.emulator.ptx.variants import Variant
from workbench.emulator.sanitizer.watch import Watch
from workbench.gpu.device import DEFAULT_STREAM, Allocation, Function, Gpu, Launcher, why_no_gpu
from workbench.runtime.arrays import NUMPY, Array
from workbench.runtime.options import Emulation, Options
from workbench.runtime.runs import Backend as Backend
from workbench.runtime.runs import Run
from workbench.runtime.transfers import overlapping_groups

if TYPE_CHECKING:  # the emulator's native side takes a second to import
    from workbench.emulator.ptx.lowering import Program
    from workbench.emulator.ptx.variables import LoadedModule

BACKENDS: tuple[Backend, ...] = get_args(Backend)


def why_unavailable(backend: Backend) -> str | None:
    """Why this machine cannot run the shipped kernels on `backend`, or None if it can."""
    try:
        if backend != "spec":
            require_nvrtc()
    except Unavailable as error:
        return str(error)
    return why_no_gpu() if backend == "gpu" else None


def choose_backend(backend: Backend | None, device: int | None, on_host: Backend = "spec") -> Backend:
    if backend is None:
        return on_host if device is None else "gpu"
    if backend not in BACKENDS:
        raise ValueError(f"unknown backend {backend!r}. Use one of {BACKENDS}, or None to follow the arrays.")
    if backend == "gpu" and (reason := why_no_gpu()):
        raise Unavailable(
            f"backend 'gpu' is unavailable: {reason}. Use backend={on_host!r}, which gives the same bits."
        )
    return backend


@dataclass(eq=False)
class Code:
    """One kernel's PTX, ready for the executor and for GPUs. Its module's variables last as long as it does."""

    ptx: str
    name: str | None
    binary: Binary | None = None  # if NVRTC has assembled it already
    texts: Mapping[str, str] = field(default_factory=dict)  # of its sources, for messages

    def __post_init__(self) -> None:
        self.module = parse(self.ptx)
        self.entry = find_entry(self.module, self.name)
        self.source = SourceText(self.module, self.entry, {"PTX": self.ptx, **self.texts})
        self._programs: dict[Variant | None, Program] = {}
        self._lowering = threading.Lock()
        self._functions: dict[Gpu, Function] = {}
        self._registers = self.binary.registers if self.binary else 0

    @property
    def parameters(self) -> Sequence[Parameter]:
        """As far as the PTX tells their types."""
        return declared_parameters(self.entry)

    def constrained(self, geometry: Geometry) -> Geometry:
        return constrained(geometry, self.entry)

    def program(self, watch: Watch) -> "Program":
        from workbench.emulator.ptx.lowering import lower

        with self._lowering:  # so that threads' programs share one module's variables
            if (variant := Variant.of(watch, triton=self.source.triton)) not in self._programs:
                self._programs[variant] = lower(self._loaded, self.entry.name, variant)
        return self._programs[variant]

    @functools.cached_property
    def _loaded(self) -> "LoadedModule":
        from workbench.emulator.ptx.variables import LoadedModule

        return LoadedModule(self.module)

    def resources(self, geometry: Geometry, target: Target, static_shared: int) -> dict[str, float]:
        """What the assembler makes of it; nothing if this machine's cannot assemble it."""
        try:
            binary = self._assembled(target)
        except (CompileError, Unavailable):
            return {}
        blocks = geometry.blocks_per_multiprocessor(target, static_shared, binary.registers)
        return {
            "registers": binary.registers,
            "spill_store_bytes": binary.spills[0],
            "spill_load_bytes": binary.spills[1],
            "shared_bytes": static_shared + geometry.shared_bytes,
            "blocks_per_multiprocessor": blocks,
            "occupancy": blocks * round_up(geometry.block.size, PLANE) / target.resident_threads,
        }

    def _assembled(self, target: Target) -> Binary:
        return self.binary if self.binary and self.binary.cubin else assemble(self.ptx, self.entry.name, target.arch)

    def function(self, gpu: Gpu) -> Function:
        if gpu not in self._functions:
            self._functions[gpu] = Function(gpu, self._assembled(gpu.target))
        return self._functions[gpu]

    def read_variable(self, symbol: str, gpu: Gpu | None) -> NDArray:
        if not gpu:
            return self._loaded.bytes_of(symbol).copy()
        data = np.empty(self.module.variables[symbol].size, np.uint8)
        gpu.copy(data.ctypes.data, self.function(gpu).variable(symbol), data.size, DEFAULT_STREAM)
        return data

    def write_variable(self, symbol: str, data: NDArray, gpu: Gpu | None) -> None:
        if data.size != self.module.variables[symbol].size:
            raise ValueError(f"{source_name(symbol)} has another size on this target. Give it one size on all.")
        if gpu:
            gpu.copy(self.function(gpu).variable(symbol), data.ctypes.data, data.size, DEFAULT_STREAM)
        else:
            self._loaded.bytes_of(symbol)[:] = data

    def require_launchable(self, geometry: Geometry, where: Emulation | Gpu) -> None:
        target = where.target
        if isinstance(where, Gpu):
            geometry.validate(target, self.function(where).static_shared)
        else:
            geometry.validate(target, self.program(where.watch).static_shared)
            if self.module.capability > target.capability:
                raise InvalidConfig(
                    f"{source_name(self.entry.name)} was compiled for sm_{self.module.capability}, which {target.name} "
                    f"cannot run. Compile it for {target.arch}, or pass another target=."
                )
        if (needed := round_up(self._registers, 8) * round_up(geometry.block.size, PLANE)) > REGISTERS:
            raise InvalidConfig(
                f"{geometry.block.size} threads of {source_name(self.entry.name)} need {needed:,} registers, but a "
                f"block may have {REGISTERS:,}. Use fewer threads, or __launch_bounds__({geometry.block.size})."
            )


def launch_on_ptx(
    code: Code,
    geometry: Geometry,
    arguments: Sequence[Bytes],
    arrays: Mapping[Buffer, Array],
    how: Emulation,
    *,
    gaps: bool = True,
) -> Run:
    from workbench.emulator.machine.memory import Argument, Region, host_bytes
    from workbench.emulator.ptx.executor import AddressSpace, Execution, pack_parameters

    program = code.program(how.watch)
    space, buffers, addresses = AddressSpace(program), list(arrays), dict[Buffer, int]()
    for positions, span in overlapping_groups(list(arrays.values())):
        members = {buffers[position]: arrays[buffers[position]] for position in positions}
        (buffer, first), *others = members.items()
        name, start, host, layout = buffer.name, first.address, first.host, first.layout
        if any((other.address, other.layout) != (start, layout) for _, other in others):
            # One region for them all, so that a kernel can compare and subtract their pointers.
            name, start = " and ".join(member.name for member in members), span.start
            host = host_bytes(start, len(span))
            host.flags.writeable = any(member.writable for member in members.values())
            layout = Layout.dense(host.shape, host.dtype)
        elif not first.writable:
            host = next((other.host for _, other in others if other.writable), host)
        assert host is not None
        offset, undefined = first.offset + start - first.address, all(member.undefined for member in members)
        region = Region.of_argument(name, Argument(host, layout, offset, undefined, gaps and not buffer.tiling))
        region.untyped = layout is not first.layout
        origin = space.add(region) - start
        addresses |= {member: origin + array.address for member, array in members.items()}
    values = [argument.filled(addresses.__getitem__, Tiling.descriptor, space.add_bytes) for argument in arguments]
    seen = Execution(
        program, geometry, space, pack_parameters(code.entry, values), source=code.source, **how._asdict()
    ).run()
    resources = code.resources(geometry, how.target, program.static_shared) if how.watch.count else {}
    return Run(
        source_name(code.entry.name), "ptx", geometry.grid, geometry.block, code.source.own_file, seen, resources
    )


def launch_on_spec(
    function: Callable[..., object],
    geometry: Geometry,
    args: Sequence[Any],
    constants: Mapping[str, Any],
    how: Emulation,
) -> Run:
    from workbench.emulator.lanes.launch import launch_spec

    seen = launch_spec(
        function, geometry, args, constants, target=how.target, watch=how.watch, cubes=how.clusters, seed=how.seed
    )
    return Run(getattr(function, "__name__", "kernel"), "spec", geometry.grid, geometry.block, file_of(function), seen)


def file_of(function: Callable[..., object]) -> str:
    return str(getattr(getattr(inspect.unwrap(function), "__code__", None), "co_filename", ""))


def launch_on_gpu(
    code: Code, geometry: Geometry, arguments: Sequence[Bytes], arrays: Mapping[Buffer, Array], gpu: Gpu, stream: int
) -> None:
    tables = []

    def place(_: str, data: bytes) -> int:
        tables.append(table := Allocation(gpu, len(data), stream))
        gpu.copy(table.address, np.frombuffer(data, np.uint8).ctypes.data, len(data), stream)
        return table.address

    values = [argument.filled(lambda buffer: arrays[buffer].address, gpu.tensor_map, place) for argument in arguments]
    code.function(gpu).launch(geometry, values, stream)


# The shipped kernels. Their launches were planned, so their arguments need no checks.


def run_on_cpu(schedule: Schedule, arrays: Sequence[Array], names: Sequence[str], options: Options) -> list[Run]:
    """`names` are those of the arrays, of which the last is the output."""
    operands = [*arrays, *(NUMPY.empty(layout, None) for layout in schedule.scratch)]
    names = [*names, *(f"scratch {number + 1}" for number in range(len(schedule.scratch)))]
    buffers = [Buffer(name, array.layout, array) for name, array in zip(names, operands, strict=True)]
    run = _run_on_spec if options.backend == "spec" else _run_on_ptx
    each = options.for_grids([launch.geometry.grid for launch in schedule.launches])
    return [
        run(launch, buffers, own.emulation(launch.geometry)._replace(target=schedule.target))
        for launch, own in zip(schedule.launches, each, strict=True)
    ]


def _run_on_spec(launch: Launch, buffers: Sequence[Buffer], how: Emulation) -> Run:
    from workbench.emulator.kernels import shipped_kernel
    from workbench.emulator.machine.memory import Argument

    def bound(arg: Operand | Mapped | np.generic) -> Any:
        if isinstance(arg, np.generic):
            return arg
        array, name = (buffer := buffers[arg.slot]).array, buffer.name
        if isinstance(array.layout, Scalar):
            return array.layout.dtype.type(array.owner)
        tiling = arg.tiling if isinstance(arg, Mapped) else None
        return Argument(array.host, array.layout, array.offset, check_gaps=how.watch.check, name=name, tiling=tiling)

    args = [*map(bound, launch.args)]
    return launch_on_spec(shipped_kernel(launch.kernel), launch.geometry, args, launch.constants, how)


def _run_on_ptx(launch: Launch, buffers: Sequence[Buffer], how: Emulation) -> Run:
    """The staged GEMV reads whole 16-byte pieces, which may begin in a view's gaps: it is bounded by the span."""
    code, arguments, used = _shipped_code(shipped_source(launch.kernel, launch.constants), how.target.arch), [], {}
    for arg in launch.args:
        if isinstance(arg, Mapped):
            buffer = replace(buffers[arg.slot], tiling=arg.tiling)
            used[buffer] = buffer.array
            arguments.append(Bytes(buffer.name, bytearray(DESCRIPTOR.itemsize), tensor_maps=[(0, buffer)]))
        elif not isinstance(arg, Operand):
            arguments.append(Bytes("a value", bytearray(arg.tobytes())))
        elif isinstance((array := (buffer := buffers[arg.slot]).array).layout, Scalar):
            arguments.append(Bytes(buffer.name, bytearray(array.layout.dtype.type(array.owner).tobytes())))
        else:
            used[buffer] = array
            arguments.append(Bytes(buffer.name, bytearray(8), [(0, buffer)]))
    return launch_on_ptx(code, launch.geometry, arguments, used, how, gaps=False)


@functools.lru_cache(256)
def _shipped_code(source: Source, arch: str) -> Code:
    binary = compile_kernel(source, arch)
    return Code(binary.ptx, binary.entry, binary, {source.file: source.text, **dict(source.headers)})


def run_on_gpu(schedule: Schedule, launcher: Launcher, arrays: Sequence[Array], stream: int) -> None:
    lead = arrays[-1]
    if lead.library is NUMPY:  # a copy of a host array: there is no allocator to borrow
        scratch: list[Any] = [Allocation(launcher.gpu, layout.nbytes, stream) for layout in schedule.scratch]
    else:
        scratch = [lead.library.empty(layout, lead.device) for layout in schedule.scratch]
    launcher.point_at(*(operand.address for operand in (*arrays, *scratch)))
    launcher.launch(stream)
