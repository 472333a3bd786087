"""The three ways to run a launch. Here alone do the emulator and the GPU's side meet."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, get_args

import numpy as np

from workbench.arrays import NUMPY, Array
from workbench.emulator.ptx.entry import constrained, find_entry
from workbench.emulator.ptx.parser import parse
from workbench.gpu.compiler import Binary, Source, assemble, compile_kernel, require_nvrtc, shipped_source
from workbench.gpu.runtime import Allocation, Function, Gpu, Launcher, why_no_gpu
from workbench.plan.errors import InvalidConfig, Unavailable
from workbench.plan.launch import Geometry, Operand, Schedule
from workbench.plan.layouts import Layout, Scalar, round_up
from workbench.plan.signature import Buffer, Bytes, source_name
from workbench.plan.targets import PLANE, REGISTERS, Target
from workbench.plan.tensor_maps import Tiling
from workbench.transfers import overlapping_groups

if TYPE_CHECKING:  # the emulator's native side takes a second to import
    from workbench.emulator.ptx.lowering import Program

Backend = Literal["spec", "ptx", "gpu"]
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


@dataclass(frozen=True)
class Emulation:
    """The options of a launch on a CPU backend."""

    target: Target
    check: bool
    clusters: Sequence[int] | None = None  # flat indices of those to run
    seed: int = 0
    budget: int | None = None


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
        self._functions: dict[Gpu, Function] = {}
        self._registers = self.binary.registers if self.binary else 0

    @functools.cached_property
    def program(self) -> "Program":
        from workbench.emulator.ptx.lowering import lower
        from workbench.emulator.ptx.variables import LoadedModule

        return lower(LoadedModule(self.module), self.entry.name)

    def function(self, gpu: Gpu) -> Function:
        if gpu not in self._functions:
            binary = (
                self.binary
                if self.binary and self.binary.cubin
                else assemble(self.ptx, self.entry.name, gpu.target.arch)
            )
            self._functions[gpu] = Function(gpu, binary)
        return self._functions[gpu]

    def checked(self, geometry: Geometry, where: Target | Gpu) -> Geometry:
        """The geometry that runs, if a GPU would take it."""
        geometry = constrained(geometry, self.entry)
        if isinstance(where, Gpu):
            geometry.validate(where.target, self.function(where).static_shared)
        else:
            geometry.validate(where, self.program.static_shared)
            if self.module.capability > where.capability:
                raise InvalidConfig(
                    f"{source_name(self.entry.name)} was compiled for sm_{self.module.capability}, which {where.name} "
                    f"cannot run. Compile it for {where.arch}, or pass another target=."
                )
        if (needed := round_up(self._registers, 8) * round_up(geometry.block.size, PLANE)) > REGISTERS:
            raise InvalidConfig(
                f"{geometry.block.size} threads of {source_name(self.entry.name)} need {needed:,} registers, but a "
                f"block may have {REGISTERS:,}. Use fewer threads, or __launch_bounds__({geometry.block.size})."
            )
        return geometry


def launch_on_ptx(
    code: Code,
    geometry: Geometry,
    arguments: Sequence[Bytes],
    arrays: Mapping[Buffer, Array],
    how: Emulation,
    *,
    gaps: bool = True,
) -> None:
    from workbench.emulator.machine.memory import Argument, Region, host_bytes
    from workbench.emulator.ptx.executor import AddressSpace, Launch, pack_parameters

    space, buffers, addresses = AddressSpace(code.program), list(arrays), dict[Buffer, int]()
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
        argument = Argument(host, layout, first.offset + start - first.address, False, gaps and not buffer.tiling)
        origin = space.add(Region.of_argument(name, argument, check=False)) - start
        addresses |= {member: origin + array.address for member, array in members.items()}
    values = [argument.filled(addresses.__getitem__, Tiling.descriptor, space.add_bytes) for argument in arguments]
    parameters, texts = pack_parameters(code.entry, values), {"PTX": code.ptx, **code.texts}
    Launch(code.program, geometry, space, parameters, texts=texts, **vars(how)).run()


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


def run_on_spec(schedule: Schedule, arrays: Sequence[Array], *, check: bool) -> None:
    from workbench.emulator.kernels import shipped_kernel
    from workbench.emulator.lanes.launch import launch_spec
    from workbench.emulator.machine.memory import Argument

    operands = _with_scratch(schedule, arrays)

    def argument(operand: Operand) -> Any:
        array = operands[operand.slot]
        if isinstance(array.layout, Scalar):
            return array.layout.dtype.type(array.owner)
        assert array.host is not None
        return Argument(array.host, array.layout, array.offset, check_gaps=check)

    for launch in schedule.launches:
        args = [argument(arg) if isinstance(arg, Operand) else arg for arg in launch.args]
        function = shipped_kernel(launch.kernel)
        launch_spec(function, launch.geometry, args, launch.constants, target=schedule.target, check=check)


def run_on_ptx(schedule: Schedule, arrays: Sequence[Array], *, check: bool) -> None:
    """The staged GEMV reads whole 16-byte pieces, which may begin in a view's gaps: it is bounded by the span."""
    operands = _with_scratch(schedule, arrays)
    for launch in schedule.launches:
        code, arguments, used = (
            _shipped_code(shipped_source(launch.kernel, launch.constants), schedule.target.arch),
            [],
            {},
        )
        for position, arg in enumerate(launch.args):
            name = f"argument {position + 1}"
            if not isinstance(arg, Operand):
                arguments.append(Bytes(name, bytearray(arg.tobytes())))
            elif isinstance((array := operands[arg.slot]).layout, Scalar):
                arguments.append(Bytes(name, bytearray(array.layout.dtype.type(array.owner).tobytes())))
            else:
                used[buffer := Buffer(name, array.layout, array)] = array
                arguments.append(Bytes(name, bytearray(8), [(0, buffer)]))
        launch_on_ptx(code, launch.geometry, arguments, used, Emulation(schedule.target, check), gaps=False)


@functools.lru_cache(256)
def _shipped_code(source: Source, arch: str) -> Code:
    binary = compile_kernel(source, arch)
    return Code(binary.ptx, binary.entry, binary, {source.file: source.text, **dict(source.headers)})


def _with_scratch(schedule: Schedule, arrays: Sequence[Array]) -> list[Array]:
    return [*arrays, *(NUMPY.empty(layout, None) for layout in schedule.scratch)]


def run_on_gpu(schedule: Schedule, launcher: Launcher, arrays: Sequence[Array], stream: int) -> None:
    lead = arrays[-1]
    if lead.library is NUMPY:  # a copy of a host array: there is no allocator to borrow
        sizes = [layout.size * layout.dtype.itemsize for layout in schedule.scratch]
        scratch: list[Any] = [Allocation(launcher.gpu, size, stream) for size in sizes]
    else:
        scratch = [lead.library.empty(layout, lead.device) for layout in schedule.scratch]
    launcher.point_at(*(operand.address for operand in (*arrays, *scratch)))
    launcher.launch(stream)
