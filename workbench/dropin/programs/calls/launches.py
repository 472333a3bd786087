"""Launching kernels, and asking about their attributes and occupancy."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace

from cuda.bindings.runtime import cudaFuncAttribute, cudaLaunchAttributeID

from workbench.core.cxx import source_name
from workbench.core.errors import InvalidConfig, Unavailable
from workbench.core.launch import Dim3, Geometry
from workbench.core.signature import Bytes
from workbench.core.targets import MAX_CLUSTER, MAX_STATIC_SHARED, MAX_THREADS
from workbench.dropin.programs.calls.registry import Int, load, serves, store
from workbench.dropin.programs.context import Context, Function
from workbench.dropin.programs.graphs import Action
from workbench.dropin.programs.guards import guards_for
from workbench.dropin.programs.memory import LIBC, Allocation
from workbench.dropin.programs.status import Failure, Status, require
from workbench.dropin.timeline import Stream
from workbench.emulator.emulation import Emulation
from workbench.emulator.ptx.entry import constrained
from workbench.emulator.sanitizer.footprint import Footprint, Overlap
from workbench.runtime.backends import emulator
from workbench.runtime.launch import launch
from workbench.runtime.options import Options

_ATTRIBUTE_BYTES = 72  # of a cudaLaunchAttribute, whose value starts at byte 8
# These steer scheduling and caches, and no result depends on them.
_LAUNCH_HINTS = (
    *("Ignore", "AccessPolicyWindow", "SynchronizationPolicy", "ClusterSchedulingPolicyPreference", "Priority"),
    *("MemSyncDomainMap", "MemSyncDomain", "PreferredSharedMemoryCarveout"),
)
_FUNCTION_HINTS = ("PreferredSharedMemoryCarveout", "ClusterSchedulingPolicyPreference")


def _emulation(context: Context) -> Emulation:
    return Options(target=context.target).emulation(Geometry(Dim3(1), Dim3(1)))


def _static_shared(context: Context, function: Function) -> int:
    return function.code.program(_emulation(context)).shared.static_bytes


def _most_dynamic_shared(context: Context, function: Function) -> int:
    chosen = function.most_dynamic_shared
    return MAX_STATIC_SHARED - _static_shared(context, function) if chosen is None else chosen


def _accepted(context: Context, function: Function, geometry: Geometry) -> Geometry:
    """Checks one rule after another, since a card has a code for each. Adds the cluster that the kernel fixes."""
    code, target, how = function.code, context.target, _emulation(context)
    most_shared, shared = _most_dynamic_shared(context, function), geometry.shared_bytes

    @contextlib.contextmanager
    def failing_with(status: Status) -> Iterator[None]:
        try:
            yield
        except InvalidConfig as error:
            raise Failure(status, f"the launch of {source_name(code.symbol)} fails: {error}") from None

    with failing_with(Status.INVALID_CONFIGURATION):
        Geometry(geometry.grid, geometry.block).validate(target)
    with failing_with(Status.INVALID_VALUE):
        geometry = constrained(geometry, code.entry)
        if shared > most_shared:
            raise InvalidConfig(
                f"it asks for {shared:,} bytes of dynamic shared memory, but may have {most_shared:,}. "
                "Raise cudaFuncAttributeMaxDynamicSharedMemorySize with cudaFuncSetAttribute."
            )
    with failing_with(Status.INVALID_CLUSTER_SIZE):
        replace(geometry, cooperative=False).validate(target)
        if geometry.cluster_shape.size > MAX_CLUSTER and not function.allows_large_clusters:
            raise InvalidConfig(f"over {MAX_CLUSTER} blocks need cudaFuncAttributeNonPortableClusterSizeAllowed.")
    with failing_with(Status.LAUNCH_OUT_OF_RESOURCES):
        code.require_launchable(replace(geometry, cooperative=False), how)
    with failing_with(Status.COOPERATIVE_LAUNCH_TOO_LARGE):
        code.require_launchable(geometry, how)
    return geometry


def _reachable(context: Context, function: Function) -> list[Allocation]:
    mapped = emulator().variables(function.code.module.on(emulator()), publish=False, with_published=True)
    variables = (Allocation("variable", address, region) for address, region in sorted(mapped, key=lambda x: x[0]))
    return [*context.memory.live.values(), *variables]


def _run(
    context: Context, function: Function, geometry: Geometry, values: Sequence[bytes], stream: Stream
) -> Footprint:
    geometry, code = _accepted(context, function, geometry), function.code
    arguments = [Bytes(x.name, bytearray(value)) for x, value in zip(code.entry.parameters, values, strict=True)]
    previous = context.timeline.previous_kernel(stream) if geometry.dependent else None
    LIBC.fflush(None)  # The host's and the kernel's printf have separate buffers.
    try:
        allocated = [*context.memory.for_launch()]
        return context.ledger.launch(
            source_name(code.symbol),
            lambda options: launch(code, geometry, arguments, options.emulation(geometry), allocated=allocated),
            Overlap(context.timeline.beside(stream), previous, context.has_concurrency),
        )
    finally:
        context.memory.after_launch()
        sys.stdout.flush()


def _launching(context: Context, address: int, geometry: Geometry, arguments: int) -> Action:
    """Copies the arguments, since a graph launches long after they are gone."""
    function, timeline = context.function(address), context.timeline
    parameters = function.code.entry.parameters
    pointers = load(arguments, f"{len(parameters)}P") if parameters else ()
    values = tuple(ctypes.string_at(at, x.size) for at, x in zip(pointers, parameters, strict=True))

    def launch_in(stream: Stream) -> None:
        allowed = function.most_dynamic_shared, function.allows_large_clusters
        key = function, allowed, geometry, values, context.has_concurrency
        run = functools.partial(_run, context, function, geometry, values, stream)
        if "vprintf" in function.code.module.ptx:
            footprint = run()
        else:
            running = timeline.beside(stream) + [timeline.previous_kernel(stream)] * geometry.dependent
            footprint = context.replays.launch(key, run, functools.partial(_reachable, context, function), running)
        timeline.add(stream, footprint, guards_for(footprint, context.memory.live.values()), is_kernel=True)

    return launch_in


def _launch(context: Context, address: int, geometry: Geometry, arguments: int, stream: Stream) -> None:
    if context.captures.position(stream):
        _accepted(context, context.function(address), geometry)
    context.issue(stream, _launching(context, address, geometry, arguments))


def kernel_node(context: Context, parameters: int) -> Action:
    """Reads a cudaKernelNodeParams."""
    address, *extents, shared, arguments, extra = load(parameters, "P7IPP")
    if extra:
        raise Unavailable("the emulator does not model a kernel node's `extra`. Pass the arguments in kernelParams.")
    geometry = Geometry(Dim3(*extents[:3]), Dim3(*extents[3:]), shared)
    _accepted(context, context.function(address), geometry)
    return _launching(context, address, geometry, arguments)


@serves("__cudaPushCallConfiguration", needs_device=False)
def push_configuration(context: Context, grid: Dim3, block: Dim3, shared: int, stream: int) -> None:
    context.thread.configurations.append((Geometry(grid, block, shared), stream))


@serves("__cudaPopCallConfiguration", needs_device=False)
def pop_configuration(context: Context, grid_out: int, block_out: int, shared_out: int, stream_out: int) -> None:
    require(context.thread.configurations, Status.MISSING_CONFIGURATION)
    geometry, stream = context.thread.configurations.pop()
    store(grid_out, "3I", *geometry.grid)
    store(block_out, "3I", *geometry.block)
    store(shared_out, "N", geometry.shared_bytes)
    store(stream_out, "P", stream)


@serves("__cudaGetKernel", "cudaGetKernel", needs_device=False)
def get_kernel(context: Context, out: int, address: int) -> None:
    context.function(address)
    store(out, "P", address)


@serves("cudaLaunchKernel", "__cudaLaunchKernel")
def launch_kernel(
    context: Context, address: int, grid: Dim3, block: Dim3, arguments: int, shared: int, stream: Stream
) -> None:
    _launch(context, address, Geometry(grid, block, shared), arguments, stream)


@serves("cudaLaunchCooperativeKernel")
def launch_cooperative(
    context: Context, address: int, grid: Dim3, block: Dim3, arguments: int, shared: int, stream: Stream
) -> None:
    _launch(context, address, Geometry(grid, block, shared, cooperative=True), arguments, stream)


def _configured(context: Context, config: int) -> tuple[Geometry, Stream]:
    """Reads a cudaLaunchConfig_t."""
    *extents, shared, stream, attributes, count = load(config, "6INPPI")
    geometry = Geometry(Dim3(*extents[:3]), Dim3(*extents[3:]), shared)
    for position in range(count):
        number, *value = load(attributes + _ATTRIBUTE_BYTES * position, "i4x3I")
        require(number in [*cudaLaunchAttributeID])
        name = cudaLaunchAttributeID(number).name.removeprefix("cudaLaunchAttribute")
        if name == "ClusterDimension":
            geometry = replace(geometry, cluster=Dim3(*value))
        elif name == "Cooperative":
            geometry = replace(geometry, cooperative=bool(value[0]))
        elif name == "ProgrammaticStreamSerialization":
            geometry = replace(geometry, dependent=bool(value[0]))
        elif name not in _LAUNCH_HINTS:
            raise Unavailable(f"the emulator does not model cudaLaunchAttribute{name}.")
    return geometry, context.stream(stream)


@serves("cudaLaunchKernelExC")
def launch_configured(context: Context, config: int, address: int, arguments: int) -> None:
    geometry, stream = _configured(context, config)
    _launch(context, address, geometry, arguments, stream)


@serves("cudaFuncSetAttribute")
def set_attribute(context: Context, address: int, attribute: Int, value: Int) -> None:
    function, target = context.function(address), context.target
    require(attribute in [*cudaFuncAttribute])
    name = cudaFuncAttribute(attribute).name.removeprefix("cudaFuncAttribute")
    if name == "MaxDynamicSharedMemorySize":
        most = target.shared_bytes - _static_shared(context, function)
        why = f"cudaFuncSetAttribute fails: {target.name} can give this kernel {most:,} bytes, and not {value:,}."
        require(0 <= value <= most, why=why)
        function.most_dynamic_shared = value
    elif name == "NonPortableClusterSizeAllowed":
        function.allows_large_clusters = bool(value)
    elif name not in _FUNCTION_HINTS:
        raise Unavailable(f"the emulator does not model cudaFuncAttribute{name}.")


@serves("cudaFuncSetCacheConfig", "cudaFuncSetSharedMemConfig")
def set_preference(context: Context, address: int) -> None:
    context.function(address)


@serves("cudaFuncGetAttributes")
def get_attributes(context: Context, out: int, address: int) -> None:
    function, target = context.function(address), context.target
    code, directives = function.code, function.code.entry.directives
    registers, shared, local, constant, threads = code.attributes(_emulation(context))
    cluster = Dim3(*directives["reqnctapercluster"]) if "reqnctapercluster" in directives else (0, 0, 0)
    store(
        out,
        "3N13i",
        *(shared, constant, local),
        *(threads, registers, code.module.syntax.capability, target.capability),
        *(0, _most_dynamic_shared(context, function), -1),  # The cache mode and the carveout have their defaults.
        *("explicitcluster" in directives, *cluster, 0, function.allows_large_clusters),
    )


@serves("cudaOccupancyMaxActiveBlocksPerMultiprocessor", "cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags")
def occupancy(context: Context, out: int, address: int, threads: Int, shared: int) -> None:
    function, target = context.function(address), context.target
    require(threads > 0)
    needs = _static_shared(context, function), function.code.registers(target)
    blocks = Geometry(Dim3(1), Dim3(threads), shared).blocks_per_multiprocessor(target, *needs)
    store(out, "i", blocks * (threads <= MAX_THREADS and shared <= _most_dynamic_shared(context, function)))


@serves("cudaOccupancyMaxActiveClusters")
def cluster_occupancy(context: Context, out: int, address: int, config: int) -> None:
    function, target = context.function(address), context.target
    geometry = _accepted(context, function, _configured(context, config)[0])
    store(
        out, "i", geometry.resident_clusters(target, _static_shared(context, function), function.code.registers(target))
    )
