"""A call of each operation in full: describe the arrays, choose a blueprint, and run it.

Each function takes what `Replays` passes to it. It gives the result, and a replay if the call can be repeated quickly.
"""

from collections.abc import Sequence
from typing import Any

from workbench.core.targets import Target, as_target, host_target
from workbench.emulator.sanitizer.watch import Check
from workbench.gpu.device import current_gpu, get_gpu
from workbench.ops.calls import run_call
from workbench.ops.gemv import GemvBlueprint
from workbench.ops.matmul.algorithms import select
from workbench.ops.matmul.launches import Matmul
from workbench.ops.operands import as_output, gemv_inputs, matmul_inputs, powi_inputs
from workbench.ops.powi import PowiBlueprint
from workbench.ops.problem import Operation, input_names
from workbench.ops.replays import Replay
from workbench.ops.scaled import flattened
from workbench.runtime.arrays.base import Array, common_device
from workbench.runtime.backends import Backend, choose_backend


def target_for(inputs: Sequence[Array], names: Sequence[str], target: Target | str | None) -> Target:
    device = common_device(inputs, input_names(names, (array.layout for array in inputs)))
    return as_target(target or (host_target() if device is None else get_gpu(device).target))


def matmul(
    a: Any, b: Any, out: Any, more: tuple[Any, ...], options: tuple[Any, ...], check: Check
) -> tuple[Any, Replay | None]:
    *choices, backend = options
    inputs = matmul_inputs(a, b, *more)
    copied = inputs[0].device is None and choose_backend(backend, None) == "gpu"
    target = target_for(inputs, Matmul.inputs, current_gpu().target if copied else None)
    blueprint = select([array.layout for array in inputs], target, *choices)
    return run(Matmul(blueprint), target, (a, b, *more), inputs, out, backend, check)


def gemv_ordered(
    x: Any, w: Any, out: Any, more: tuple[()], options: tuple[Any, ...], check: Check
) -> tuple[Any, Replay | None]:
    width, warps, algorithm, backend = options
    inputs = gemv_inputs(x, w)
    blueprint = GemvBlueprint.choose(inputs[0].layout, inputs[1].layout, width, warps, algorithm)
    return run(blueprint, host_target(), (x, w), inputs, out, backend, check)


def powi(
    x: Any, exponent: Any, out: Any, more: tuple[()], options: tuple[Any, ...], check: Check
) -> tuple[Any, Replay | None]:
    _, precise, backend = options
    return run(
        PowiBlueprint(bool(precise)), host_target(), (x, exponent), powi_inputs(x, exponent), out, backend, check
    )


def run(
    operation: Operation,
    target: Target,
    given: Sequence[Any],
    inputs: Sequence[Array],
    out: Any,
    backend: Backend | None,
    check: Check,
) -> tuple[Any, Replay | None]:
    result, replay = run_call(operation, target, inputs, None if out is None else as_output(out), backend, check)
    as_given = all(array.owner is original for array, original in zip(inputs, flattened(*given), strict=False))
    return result if out is None else out, replay if as_given else None
