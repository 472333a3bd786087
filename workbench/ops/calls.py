"""One call of a planned operation: check the arrays, place the result, run. Calls on a GPU are kept for replay."""

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from workbench.core.dtypes import short_name
from workbench.core.errors import Unavailable
from workbench.core.launch import Schedule
from workbench.core.layouts import VECTOR_BYTES, Layout, Scalar
from workbench.core.targets import Target
from workbench.gpu.device import current_gpu, get_gpu
from workbench.gpu.launcher import Launcher
from workbench.ops.problem import Operation, schedule_call
from workbench.runtime.arrays import library_of
from workbench.runtime.arrays.base import GLANCES, NUMPY, Array, common_device, scalar_bits
from workbench.runtime.backends import Backend, choose_backend
from workbench.runtime.options import Options
from workbench.runtime.runs import Run
from workbench.runtime.shipped import prepare, run_schedule
from workbench.runtime.transfers import on_gpu, on_host, without_gaps

MAX_KEYS, MAX_ALIKE = 4096, 16  # for each thread; and replays under one key

Replay = Callable[[Any, Any, Any, Any], Any]  # (a, b, out, bias)


def run_call(
    operation: Operation,
    target: Target,
    inputs: Sequence[Array],
    out: Array | None,
    backend: Backend | None,
    check: bool,
) -> tuple[Any, Replay | None]:
    """The result, and how to repeat the call quickly if it ran on the GPU that its arrays were on."""
    result = operation.result(*(array.layout for array in inputs))
    names = [*operation.inputs[: len(inputs)], "out"]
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
            replay = _replay(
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


def _emulate(operation: Operation, target: Target, arrays: Sequence[Array], options: Options) -> list[Run]:
    operation = operation.for_spec() if options.backend == "spec" else operation
    with on_host(arrays, written=[len(arrays) - 1]) as local:
        names = [*operation.inputs[: len(arrays) - 1], "out"]
        return run_schedule(_schedule(operation, target, local), local, names, options)


def _check_out(out: Array, result: Layout) -> None:
    if out.layout.dtype != result.dtype:
        raise TypeError(f"out is {short_name(out.layout.dtype)}, but the result is {short_name(result.dtype)}.")
    if out.layout.shape != result.shape:
        raise ValueError(f"out has shape {out.layout.shape}, but the result has shape {result.shape}.")
    if not out.writable:
        raise ValueError("out is read-only. Pass a writable array, or no out.")
    if out.overlaps_itself:
        raise ValueError("out may overlap itself, as a broadcast view does. Pass a copy, or no out.")


def _clashes(operation: Operation, source: Array, out: Array) -> tuple[range, int | None]:
    """The distances from `source` to `out` at which their bytes overlap, and one among them that is harmless."""
    if isinstance(source.layout, Scalar):
        return range(0), None
    here = out.address - source.address
    theirs, ours = source.byte_span, out.byte_span
    same = source.layout.broadcast_to(out.layout.shape) == out.layout if operation.in_place else False
    return range(here + theirs.start - ours.stop + 1, here + theirs.stop - ours.start), 0 if same else None


def _overlap(operation: Operation, arrays: Sequence[Array]) -> bool:
    *inputs, out = arrays
    clashes = ((out.address - source.address, *_clashes(operation, source, out)) for source in inputs)
    return any(distance in distances and distance != harmless for distance, distances, harmless in clashes)


def _schedule(operation: Operation, target: Target, arrays: Sequence[Array]) -> Schedule:
    layouts = tuple(array.layout for array in arrays)
    return _cached_schedule(operation, target, layouts, overlap=_overlap(operation, arrays))


_cached_schedule = functools.lru_cache(1024)(schedule_call)


def _replay(operation: Operation, schedule: Schedule, launcher: Launcher, arrays: Sequence[Array]) -> Replay:
    """Repeats a call on arrays that look the same. Returns None if their addresses call for other launches."""
    library, device = arrays[-1].library, launcher.gpu.index
    new_out = library.allocator(operation.result(*(array.layout for array in arrays[:-1])), device)
    new_scratch = [library.allocator(layout, device) for layout in schedule.scratch]
    inputs = [*arrays[:-1], arrays[0]][:3]  # without a bias, a stands in
    (a_clashes, a_harmless), (b_clashes, b_harmless), (bias_clashes, _) = (
        _clashes(operation, x, arrays[-1]) for x in inputs
    )
    point_at, launch = launcher.point_at, launcher.launch
    address_of, current_stream, mark_written = library.address_of, library.current_stream, library.mark_written
    b_address_of = scalar_bits if isinstance(arrays[1].layout, Scalar) else address_of
    (a_mask, a_rest), (b_mask, b_rest), (bias_mask, bias_rest), (out_mask, out_rest) = (
        _alignment_test(x.layout) for x in (*inputs, arrays[-1])
    )

    def replay(a: Any, b: Any, out: Any, bias: Any) -> Any:
        a_at, b_at = address_of(a), b_address_of(b)
        if a_at & a_mask != a_rest or b_at & b_mask != b_rest:
            return None
        if bias is not None and address_of(bias) & bias_mask != bias_rest:
            return None
        if out is None:
            to = address_of(out := new_out())
        else:
            to = address_of(out)
            if to & out_mask != out_rest:
                return None
            if a_harmless != to - a_at in a_clashes or b_harmless != to - b_at in b_clashes:
                return None
            if bias is not None and to - address_of(bias) in bias_clashes:
                return None
            mark_written(out)
        if new_scratch or bias is not None:
            scratch = [allocate() for allocate in new_scratch]
            point_at(a_at, b_at, *(() if bias is None else [address_of(bias)]), to, *map(address_of, scratch))
        else:
            point_at(a_at, b_at, to)
        launch(current_stream(device))
        return out

    return replay


def _alignment_test(layout: Layout) -> tuple[int, int]:
    """A mask, and what it leaves of an address with just this alignment."""
    if isinstance(layout, Scalar):
        return 0, 0
    return (2 * layout.alignment - 1) % VECTOR_BYTES, layout.alignment % VECTOR_BYTES


class Replays(threading.local):
    """Calls that can be repeated at once: checking and planning take a hundred microseconds, a launch four."""

    def __init__(self) -> None:
        self._known: dict[Hashable, list[tuple[Callable[..., bool], Replay]]] = {}
        self.latest: tuple[Callable[..., bool], Replay] | None = None  # spares a plan the look-up

    def call(
        self,
        options: Hashable,
        a: Any,
        b: Any,
        out: Any,
        bias: Any,
        in_full: Callable[..., tuple[Any, Replay | None]],
        check: bool,
    ) -> Any:
        """A replay, or else `in_full(a, b, out, bias, options, check)`."""
        try:
            key = options, a.shape, getattr(b, "shape", None)
            known = self._known.get(key, ())
        except (AttributeError, TypeError, RuntimeError):  # an unusual array or option: the full path knows what to say
            return in_full(a, b, out, bias, options, check)[0]
        for entry in known:
            if entry[0](a, b, out, bias) and (result := entry[1](a, b, out, bias)) is not None:
                self.latest = entry
                return result
        result, new = in_full(a, b, out, bias, options, check)
        if new and all(type(operand) in GLANCES for operand in (a, b, out, bias)):
            if len(self._known) >= MAX_KEYS:
                self._known.clear()
            self.latest = library_of(a).recogniser(a, b, out, bias), new
            self._known[key] = [self.latest, *known][:MAX_ALIKE]
        return result
