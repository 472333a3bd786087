"""Running the shipped kernels. Their launches were planned, so their arguments need no checks."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from workbench.compilers.binary import Source
from workbench.compilers.nvrtc import compile_kernel
from workbench.compilers.shipped import KERNELS, shipped_source
from workbench.core.configs.layered import LayeredConfig
from workbench.core.errors import KernelFault
from workbench.core.launch import Launch, Mapped, Operand, Schedule
from workbench.core.layouts import Layout, Scalar
from workbench.core.signature import Buffer, Bytes
from workbench.core.tensor_maps import DESCRIPTOR
from workbench.emulator.emulation import Emulation
from workbench.emulator.ptx.pointers import PointerUses
from workbench.emulator.timing.card import Card
from workbench.gpu.device import Gpu
from workbench.gpu.driver import DEFAULT_STREAM
from workbench.gpu.launcher import Launcher
from workbench.runtime.arrays.base import NUMPY, Array
from workbench.runtime.arrays.blank import blank_array
from workbench.runtime.code import Code, Module
from workbench.runtime.estimates import Estimate
from workbench.runtime.launch import launch, launch_on_spec
from workbench.runtime.options import Options
from workbench.runtime.runs import Run


class _Shipped(Code):
    """It keeps no pointers, so a GPU can run it without parsing its PTX."""

    pointer_uses = PointerUses()

    @property
    def symbol(self) -> str:
        return str(self._name)


def _compiled(source: Source, arch: str) -> Code:
    binary = compile_kernel(source, arch)
    return _Shipped(Module(binary.ptx, binary, {source.file: source.text, **dict(source.headers)}), binary.entry)


_for_emulator = functools.lru_cache(256)(_compiled)
_for_gpu = functools.cache(_compiled)  # A graph may capture a replay without our seeing it, so these stay loaded.


def run_schedule(schedule: Schedule, arrays: Sequence[Array], names: Sequence[str], where: Gpu | Options) -> list[Run]:
    """`names` are those of the arrays, of which the last is the output. They are where the backend can reach them."""
    operands = [*arrays, *(_scratch(layout, arrays[-1], where) for layout in schedule.scratch)]
    names = _with_scratch(names, schedule)
    # The staged GEMV's CUDA reads whole 16-byte pieces, which may begin in a view's gaps.
    checks_gaps = isinstance(where, Options) and where.backend == "spec" and bool(where.check)
    buffers = [Buffer(name, x.layout, x, checks_gaps=checks_gaps) for name, x in zip(names, operands, strict=True)]
    if isinstance(where, Gpu):
        return [_run_compiled(each, buffers, where) for each in schedule.launches]
    run = _run_on_spec if where.backend == "spec" else _run_compiled
    options = where.for_grids([each.geometry.grid for each in schedule.launches])
    return [
        run(each, buffers, own.emulation(each.geometry)._replace(target=schedule.target))
        for each, own in zip(schedule.launches, options, strict=True)
    ]


def estimate_schedule(
    schedule: Schedule, arrays: Sequence[Array], names: Sequence[str], card: Card, *, warm: bool, blank: bool
) -> list[Estimate]:
    """As `run_schedule`, but predicts each launch's time. A later launch finds its data in L2 if that fits.

    blank: the arrays hold only zeros, which need not be copied.
    """
    from workbench.runtime.estimator import estimate_launch

    operands = [*arrays, *map(blank_array, schedule.scratch)]
    named = enumerate(zip(_with_scratch(names, schedule), operands, strict=True))
    buffers = [Buffer(name, x.layout, x, undefined=blank or slot >= len(arrays) - 1) for slot, (name, x) in named]
    where, estimates = Options(check=False, target=card.target), list[Estimate]()
    for each in schedule.launches:
        code, arguments = _bound(each, buffers, where.emulation(each.geometry))
        estimates.append(estimate_launch(code, each.geometry, arguments, card, warm=warm or bool(estimates)))
    return estimates


def _with_scratch(names: Sequence[str], schedule: Schedule) -> list[str]:
    return [*names, *(f"scratch {number + 1}" for number in range(len(schedule.scratch)))]


def prepare(gpu: Gpu, launches: Sequence[Launch], slots: int, folder: Path = KERNELS) -> Launcher:
    codes = [_for_gpu(shipped_source(each.kernel, each.constants, folder), gpu.target.arch) for each in launches]
    return Launcher(gpu, launches, [code.module.on(gpu).function(code.symbol) for code in codes], slots)


def _scratch(layout: Layout, out: Array, where: Gpu | Options) -> Array:
    if isinstance(where, Gpu) and out.library is NUMPY:  # The copy of a host array has no allocator to borrow.
        memory = where.allocate(layout.nbytes, DEFAULT_STREAM)
        return Array(layout, memory.address, NUMPY, memory, where.index, offset=memory.address)
    return (NUMPY if out.device is None else out.library).empty(layout, out.device)


def _resolved(arg: Operand | Mapped | np.generic, buffers: Sequence[Buffer]) -> Any:
    """A Buffer for an array, and a NumPy scalar for anything else."""
    if not isinstance(arg, Operand | Mapped):
        return arg
    buffer = buffers[arg.slot]
    if isinstance(buffer.layout, Scalar):
        return buffer.layout.dtype.type(buffer.array.owner)
    return replace(buffer, tiling=arg.tiling) if isinstance(arg, Mapped) else buffer


def _run_on_spec(planned: Launch, buffers: Sequence[Buffer], how: Emulation) -> Run:
    from workbench.emulator.kernels import shipped_kernel

    args = [_resolved(arg, buffers) for arg in planned.args]
    try:
        return launch_on_spec(shipped_kernel(planned.kernel), planned.geometry, args, planned.constants, how)
    except KernelFault as fault:
        if isinstance(config := planned.constants.get("C"), LayeredConfig) and (parts := config.own_parts()):
            raise fault.adding(" ".join(parts)).with_traceback(fault.__traceback__) from None
        raise


def _run_compiled(planned: Launch, buffers: Sequence[Buffer], where: Gpu | Emulation) -> Run:
    code, arguments = _bound(planned, buffers, where)
    return launch(code, planned.geometry, arguments, where)


def _bound(planned: Launch, buffers: Sequence[Buffer], where: Gpu | Emulation) -> tuple[Code, list[Bytes]]:
    def encoded(arg: Any) -> Bytes:
        if not isinstance(arg, Buffer):
            return Bytes("a value", bytearray(arg.tobytes()))
        if arg.tiling:
            return Bytes(arg.name, bytearray(DESCRIPTOR.itemsize), tensor_maps=[(0, arg)])
        return Bytes(arg.name, bytearray(8), [(0, arg)])

    cache = _for_gpu if isinstance(where, Gpu) else _for_emulator
    code = cache(shipped_source(planned.kernel, planned.constants), where.target.arch)
    if not isinstance(where, Gpu):
        code.require_launchable(planned.geometry, where)
    return code, [encoded(_resolved(arg, buffers)) for arg in planned.args]
