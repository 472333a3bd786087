"""What the launches of all kinds of kernel share: their arrays, and where they run."""

import linecache
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from workbench.core.dtypes import POISON, poison
from workbench.core.errors import Unavailable
from workbench.core.signature import Buffer
from workbench.core.targets import Target, as_target
from workbench.gpu.device import Gpu, current_gpu, get_gpu
from workbench.runtime.arguments import (
    buffers_in,
    describe,
    in_one_copy,
    refuse_poisoning_inputs,
    with_buffers_replaced,
)
from workbench.runtime.arrays import Array, common_device
from workbench.runtime.backends import choose_backend, file_of
from workbench.runtime.options import Options
from workbench.runtime.runs import Run
from workbench.runtime.transfers import on_gpu, on_host, overlapping_groups


def describe_all(names: Iterable[str], args: Iterable[Any], *, strided: bool = False) -> list[Any]:
    """Arrays that overlap still do, even if they had to be copied."""
    described = [describe(name, arg, strided) for name, arg in zip(names, args, strict=False)]
    buffers, moved = list(buffers_in(described)), dict[Buffer, Buffer]()
    if all(buffer.array.original is None for buffer in buffers):
        return described
    arrays = [buffer.array for buffer in buffers]
    as_given = [x if x.original is None else replace(x, address=x.original.ctypes.data) for x in arrays]
    for positions, span in overlapping_groups(as_given):
        if len(positions) > 1 and any(arrays[position].original is not None for position in positions):
            moved |= in_one_copy([buffers[position] for position in positions], span)
    return [with_buffers_replaced(arg, lambda buffer: moved.get(buffer, buffer)) for arg in described]


def buffers_of(described: Sequence[Any]) -> tuple[list[Buffer], int | None]:
    """Those among the arguments, and the device that they are all on."""
    buffers = list(buffers_in(described))
    device = common_device([buffer.array for buffer in buffers], [buffer.name for buffer in buffers])
    refuse_poisoning_inputs(buffers)
    return buffers, device


def where_to_run(kernel: str, options: Options, device: int | None) -> Gpu | Target:
    """The GPU to run on, or the one to model."""
    backend = choose_backend(options.backend, device, "ptx")
    if backend == "spec":
        raise Unavailable(f"{kernel} has no spec. Pass backend='ptx' to run it on the CPU.")
    if backend == "ptx":
        return as_target(options.target)
    options.refuse_on_gpu()
    return current_gpu() if device is None else get_gpu(device)


def target_of(where: Gpu | Target) -> Target:
    return where.target if isinstance(where, Gpu) else where


def run_on_host(buffers: Sequence[Buffer], run: Callable[[dict[Buffer, Array]], Run]) -> Run:
    written = [position for position, buffer in enumerate(buffers) if buffer.array.writable]
    with on_host([buffer.array for buffer in buffers], written) as arrays:
        for buffer, array in zip(buffers, arrays, strict=True):
            if buffer.undefined and array.host is not None:
                poison(array.host)
        result = run(dict(zip(buffers, arrays, strict=True)))
    for position in written:
        buffers[position].array.mark_written()
    return result


def run_on_gpu(buffers: Sequence[Buffer], gpu: Gpu, run: Callable[[dict[Buffer, Array], int], None]) -> None:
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


def texts_of(function: Callable[..., object]) -> dict[str, str]:
    """Its file, by name alone: a compiler's cache may hold the path that the file had on another day."""
    file = file_of(function)
    return {Path(file).name: "".join(linecache.getlines(file))}
