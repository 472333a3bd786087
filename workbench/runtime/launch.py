"""The one path from a kernel and its arguments to a device, for the shipped kernels and for users' alike."""

import contextlib
import contextvars
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from workbench.core.cxx import source_name
from workbench.core.dtypes import NDArray
from workbench.core.launch import Geometry
from workbench.core.signature import Buffer, Bytes
from workbench.emulator.emulation import Emulation
from workbench.gpu.device import Gpu
from workbench.runtime import predecessor
from workbench.runtime.arguments import buffers_in, with_buffers_replaced
from workbench.runtime.backends import device_for, emulator
from workbench.runtime.code import Code
from workbench.runtime.placement import Placement, in_emulator, in_gpu, on_cpu
from workbench.runtime.roles import roles_of
from workbench.runtime.runs import Run

if TYPE_CHECKING:
    from workbench.emulator.machine.memory import Region

_Saved = tuple[NDArray, NDArray, object]  # memory, its old contents, and what keeps it alive
_undo_log = contextvars.ContextVar[list[_Saved] | None]("undo log", default=None)


def launch(
    code: Code,
    geometry: Geometry,
    arguments: Sequence[Bytes],
    where: Gpu | Emulation,
    reachable: Sequence[Buffer] = (),
    allocated: Sequence[tuple[int, "Region"]] = (),
) -> Run:
    """Runs a compiled kernel. The caller has seen to it that the target accepts this geometry.

    reachable: further arrays, which the kernel may reach through their host addresses.
    allocated: memory that the caller has placed on the emulated device itself, as cudaMalloc does.
    """
    buffers = [*dict.fromkeys(buffer for argument in arguments for buffer in argument.buffers()), *reachable]
    roles, device = roles_of(code.pointer_uses, arguments), device_for(where)
    for buffer in roles.written:
        buffer.array.refuse_hidden_copy(buffer.name)
    tables: list[Any] = []  # of pointers and tensor maps, which last until the launch has been issued

    def packed(placement: Placement) -> list[bytes]:
        def upload(name: str, data: bytes) -> int:
            tables.append(table := device.upload(data, placement.stream, name))
            return table.address

        return [argument.filled(placement.addresses.__getitem__, device.tensor_map, upload) for argument in arguments]

    name, module = source_name(code.symbol), code.module.on(device)
    if isinstance(where, Gpu):
        with in_gpu(buffers, roles, where) as placement:
            module.launch(code.symbol, geometry, packed(placement), placement.stream)
        return Run(name, "gpu", geometry.grid, geometry.block)
    program = code.program(where)
    if geometry.dependent and where.watch.overlap.previous is None:
        overlap = where.watch.overlap._replace(previous=predecessor.recall())
        where = where._replace(watch=replace(where.watch, overlap=overlap))
    predecessor.forget()
    variables = emulator().variables(module, publish=roles.stores_pointers, with_published=roles.follows_pointers)
    others = [*(np.frombuffer(argument.data, np.uint8) for argument in arguments), *(x.host for _, x in variables)]
    with in_emulator(buffers, roles, emulator(), others, checked=where.watch.check) as placement:
        values = packed(placement)
        memory = [*allocated, *placement.memory, *variables, *((table.address, table.region) for table in tables)]
        if (log := _undo_log.get()) is not None:
            hosts = [*(region.host for _, region in variables), *(buffer.array.host for buffer in placement.earlier)]
            log += [(host, host.copy(), placement.earlier) for host in hosts if host.flags.writeable]
        seen = module.launch(
            program, geometry, values, memory, where, code.source, lambda: code.registers(where.target)
        )
    predecessor.remember(
        seen.footprint._replace(name=f"the kernel {name}"), buffers, (region for _, region in variables)
    )
    resources = code.resources(geometry, where) if where.watch.count else {}
    return Run(name, "ptx", geometry.grid, geometry.block, code.source.own_file, seen, resources)


def launch_on_spec(
    function: Callable[..., object],
    geometry: Geometry,
    args: Sequence[Any],
    constants: Mapping[str, Any],
    how: Emulation,
) -> Run:
    """Runs a spec kernel. `args` has a Buffer for each array."""
    from workbench.emulator.lanes.launch import Argument, launch_spec

    buffers = list(dict.fromkeys(buffers_in(list(args))))
    predecessor.forget()
    with on_cpu(buffers, checked=how.watch.check) as memory:

        def argument(buffer: Buffer) -> Argument:
            return Argument(memory.region(buffer), buffer.tiling)

        seen = launch_spec(function, geometry, with_buffers_replaced(list(args), argument), constants, how)
    return Run(getattr(function, "__name__", "kernel"), "spec", geometry.grid, geometry.block, file_of(function), seen)


def file_of(function: Callable[..., object]) -> str:
    return str(getattr(getattr(inspect.unwrap(function), "__code__", None), "co_filename", ""))


@contextlib.contextmanager
def undoable() -> Iterator[Callable[[], None]]:
    """Gives a function that undoes what emulated launches have done beyond their own arguments, as to variables."""
    log: list[_Saved] = []

    def undo() -> None:
        while log:
            memory, saved, _ = log.pop()
            memory[...] = saved

    token = _undo_log.set(log)
    try:
        yield undo
    finally:
        _undo_log.reset(token)
