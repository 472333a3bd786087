"""One call of a planned operation: check the arrays, place the result, and run the launches."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from workbench.core.dtypes import short_name
from workbench.core.errors import Unavailable
from workbench.core.launch import Schedule
from workbench.core.layouts import Layout, Scalar
from workbench.core.targets import Target
from workbench.emulator.sanitizer.watch import Check
from workbench.emulator.timing.card import Card
from workbench.gpu.device import current_gpu, get_gpu
from workbench.ops.problem import Operation, input_names, schedule_call
from workbench.ops.replays import Replay, clashes, replay_of
from workbench.runtime.arrays.base import NUMPY, Array, as_scalar, common_device
from workbench.runtime.arrays.blank import blank_array
from workbench.runtime.backends import Backend, choose_backend
from workbench.runtime.estimates import FOR_THESE_VALUES, Estimate, in_sequence
from workbench.runtime.options import Options
from workbench.runtime.runs import Run
from workbench.runtime.shipped import estimate_schedule, prepare, run_schedule
from workbench.runtime.transfers import on_gpu, on_host, without_gaps


def run_call(
    operation: Operation,
    target: Target,
    inputs: Sequence[Array],
    out: Array | None,
    backend: Backend | None,
    check: Check,
) -> tuple[Any, Replay | None]:
    """The result, and how to repeat the call quickly if it ran on the GPU that its arrays were on."""
    result = operation.result(*(array.layout for array in inputs))
    names = _names(operation, inputs)
    device = common_device([*inputs, out] if out else inputs, names)
    if out:
        _check_out(out, result)
    backend = choose_backend(backend, device)
    library = inputs[0].library
    arrays = [*inputs, out or library.empty(result, device)]
    replay = None
    if backend != "gpu":
        _emulate(operation, target, arrays, Options(backend, check))
    else:
        gpu = current_gpu() if device is None else get_gpu(device)
        sent = [*map(without_gaps, arrays)]
        with on_gpu(sent, [len(inputs)], gpu) as (local, _):
            schedule = _schedule(operation, gpu.target, local)
            run_schedule(schedule, local, names, gpu)
        if sent[-1] is not arrays[-1] and (host := arrays[-1].host) is not None:
            host[...] = sent[-1].host
        direct = device is not None and not _overlap(operation, arrays)
        if direct and all(a.library is library or isinstance(a.layout, Scalar) for a in arrays):
            replay = replay_of(
                operation, schedule, prepare(gpu, schedule.launches, len(arrays) + len(schedule.scratch)), arrays
            )
    if out:
        out.mark_written()
    return (None if out else library.deliver(arrays[-1])), replay


def inspect_call(
    operation: Operation, target: Target, inputs: Sequence[Array], out: Array | None, options: Options
) -> list[Run]:
    if options.backend == "gpu":
        raise Unavailable("a plan is inspected in the emulator. Pass backend='spec' or 'ptx'.")
    result = operation.result(*(array.layout for array in inputs))
    _check_out(out := out or NUMPY.empty(result, None), result)
    with on_host(inputs, written=[]) as local:
        runs = _emulate(operation, target, [*local, out], options)
    out.mark_written()
    return runs


def estimate_call(
    operation: Operation, card: Card, planned: Sequence[Layout], given: Sequence[Array] | None, *, warm: bool
) -> Estimate:
    """Without `given` inputs, zeros of the `planned` layouts stand in."""
    inputs = given or [replace(as_scalar(0), layout=x) if isinstance(x, Scalar) else blank_array(x) for x in planned]
    arrays = [*inputs, blank_array(operation.result(*(array.layout for array in inputs)))]
    schedule, names = _schedule(operation, card.target, arrays), _names(operation, inputs)
    launches = estimate_schedule(schedule, arrays, names, card, warm=warm, blank=not given)
    estimate = in_sequence(operation.operation, card.name, launches, warm=warm)
    if given:
        return estimate
    zeros = "A plan holds no values, so every exponent was taken as 0. Pass the operands to estimate."
    caveats = [*(x for x in estimate.caveats if x != FOR_THESE_VALUES), *[zeros] * (operation.operation == "powi")]
    return replace(estimate, caveats=tuple(caveats))


def _emulate(operation: Operation, target: Target, arrays: Sequence[Array], options: Options) -> list[Run]:
    operation = operation.for_spec() if options.backend == "spec" else operation
    with on_host(arrays, written=[len(arrays) - 1]) as local:
        return run_schedule(_schedule(operation, target, local), local, _names(operation, arrays[:-1]), options)


def _names(operation: Operation, inputs: Sequence[Array]) -> list[str]:
    return [*input_names(operation.inputs, (array.layout for array in inputs)), "out"]


def _check_out(out: Array, result: Layout) -> None:
    if out.layout.dtype != result.dtype:
        raise TypeError(f"out is {short_name(out.layout.dtype)}, but the result is {short_name(result.dtype)}.")
    if out.layout.shape != result.shape:
        raise ValueError(f"out has shape {out.layout.shape}, but the result has shape {result.shape}.")
    if not out.writable:
        raise ValueError("out is read-only. Pass a writable array, or no out.")
    if out.overlaps_itself:
        raise ValueError("out may overlap itself, as a broadcast view does. Pass a copy, or no out.")


def _overlap(operation: Operation, arrays: Sequence[Array]) -> bool:
    """Whether writing the output, which is the last array, would change an input that is still needed."""
    *inputs, out = arrays
    return any(clashes(operation, source, out).include(out.address - source.address) for source in inputs)


def _schedule(operation: Operation, target: Target, arrays: Sequence[Array]) -> Schedule:
    layouts = tuple(array.layout for array in arrays)
    return _cached_schedule(operation, target, layouts, overlap=_overlap(operation, arrays))


_cached_schedule = functools.lru_cache(1024)(schedule_call)
