"""Running a spec kernel over a grid, a bounded chunk of cubes at a time."""

import functools
import inspect
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from workbench.emulator.lanes.pointers import Pointer
from workbench.emulator.lanes.promotion import lane_type
from workbench.emulator.lanes.state import FLOW, Chunk, Flow, call_kernel
from workbench.emulator.lanes.value import Value
from workbench.emulator.lanes.warp import Warp
from workbench.emulator.machine.memory import Argument, Region
from workbench.plan.errors import Unavailable
from workbench.plan.launch import Geometry
from workbench.plan.layouts import round_up
from workbench.plan.targets import PLANE, Target

CHUNK_LANES = 2**14  # enough to hide Python's cost per operation, few enough for values to stay in cache
CHUNK_CUBES = 256  # bounds the shared memory that is resident


def launch_spec(
    function: Callable[..., object],
    geometry: Geometry,
    args: Sequence[Any],
    constants: Mapping[str, Any],
    *,
    target: Target,
    check: bool,
    cubes: Sequence[int] | None = None,
    seed: int = 0,
) -> None:
    """Runs `cubes` (flat indices; by default all). A `seed` other than 0 shuffles their order."""
    _require_subnormals()
    names = parameter_names(function, len(args))
    bound = [_bind(name, arg, check) for name, arg in zip(names, args, strict=True)]
    chosen = range(geometry.grid.size) if cubes is None else cubes
    size = min(CHUNK_LANES // round_up(geometry.block.size, PLANE), CHUNK_CUBES)
    with np.errstate(all="ignore"):
        for resident in _in_chunks(chosen, size, seed):
            chunk = Chunk(geometry, np.asarray(resident, np.int64), target, check=check)
            token = FLOW.set(Flow(chunk, chunk.live))
            try:
                call_kernel(function, Warp(chunk), *(make() for make in bound), **constants)
            finally:
                FLOW.reset(token)


def _in_chunks(cubes: Sequence[int], size: int, seed: int) -> Iterator[Sequence[int]]:
    """A seed walks the cubes with a random stride, since a permutation of a large grid would not fit in memory."""
    count = len(cubes)
    if not seed or not count:
        yield from (cubes[start : start + size] for start in range(0, count, size))
        return
    generator = random.Random(int(seed))
    first, stride = generator.randrange(count), generator.randrange(count)
    while math.gcd(stride, count) != 1:
        stride += 1
    for start in range(0, count, size):
        resident = [cubes[(first + turn * stride) % count] for turn in range(start, min(start + size, count))]
        generator.shuffle(resident)
        yield resident


@functools.lru_cache(256)
def parameter_names(function: Callable[..., object], count: int) -> list[str]:
    """The names of the `count` arguments that follow `w`."""
    parameters = inspect.signature(function).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)][1:]
    return [*names, *(f"argument_{number}" for number in range(len(names), count))][:count]


def _bind(name: str, arg: Any, check: bool) -> Callable[[], Any]:
    """Makes the argument anew for each chunk, since a kernel may assign to its parameters."""
    if isinstance(arg, Argument):
        pointer = Pointer(Region.of_argument(name, arg, check=check))
        return lambda: pointer
    if isinstance(arg, np.void) and arg.dtype.names:
        fields = {field: _bind(f"{name}.{field}", arg[field], check) for field in arg.dtype.names}
        return lambda: SimpleNamespace(**{field: make() for field, make in fields.items()})
    if isinstance(arg, np.generic):
        lane_type(arg.dtype)
        return lambda: Value(arg)
    if isinstance(arg, tuple | list | np.ndarray):
        items = [_bind(f"{name}[{position}]", item, check) for position, item in enumerate(arg)]
        container = getattr(arg, "_make", tuple if isinstance(arg, tuple) else list)
        return lambda: container(make() for make in items)
    return lambda: arg


def _require_subnormals(tiny: float = 5e-324) -> None:
    if tiny + tiny == 0:
        raise Unavailable(
            "this thread's CPU flushes subnormals to zero, so results would not be a GPU's. The usual causes are "
            "torch.set_flush_denormal(True) and a library built with -ffast-math."
        )
