"""Runs a spec kernel over a grid, one chunk of blocks at a time."""

import array
import functools
import math
import random
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from workbench.core.errors import Unavailable
from workbench.core.launch import Geometry
from workbench.core.layouts import round_up
from workbench.core.targets import WARP_SIZE
from workbench.core.tensor_maps import Tiling
from workbench.emulator.emulation import REVERSED, Emulation
from workbench.emulator.lanes.boxes import BoundTensorMap
from workbench.emulator.lanes.frames import call_kernel
from workbench.emulator.lanes.pointers import Pointer
from workbench.emulator.lanes.promotion import lane_type
from workbench.emulator.lanes.state import FLOW, Chunk, Flow
from workbench.emulator.lanes.stepping import follow_lines
from workbench.emulator.lanes.value import Value
from workbench.emulator.lanes.warp import Warp
from workbench.emulator.lanes.watcher import Sites, Watcher
from workbench.emulator.machine.memory import Region
from workbench.emulator.sanitizer.agents import Agents
from workbench.emulator.sanitizer.cures import SPEC
from workbench.emulator.sanitizer.monitor import Monitor
from workbench.emulator.sanitizer.observe import observe
from workbench.emulator.sanitizer.watch import Observations

CHUNK_LANES = 2**14  # enough to hide Python's cost per operation, few enough for values to stay in cache
CHUNK_BLOCKS = 256  # bounds the shared memory that is resident
# Arguments up to this size get shadow memory at once. A larger one may restart the launch when it is first written,
# which repeats the kernel's Python side effects, such as printing.
_EAGER_BYTES = 2**21


class Argument(NamedTuple):
    """An array as a spec kernel's argument."""

    region: Region
    tiling: Tiling | None = None  # if the kernel gets a tensor map of it


def launch_spec(
    function: Callable[..., object],
    geometry: Geometry,
    args: Sequence[Any],
    constants: Mapping[str, Any],
    how: Emulation,
) -> Observations:
    _require_subnormals()
    target, watch, blocks, seed = how.target, how.watch, how.clusters, how.seed  # `blocks` is None if all are to run
    regions: list[Region] = []
    bound = [_bind(arg, regions) for arg in args]
    count = geometry.grid.size if blocks is None else len(blocks)
    size = min(CHUNK_LANES // round_up(geometry.block.size, WARP_SIZE), CHUNK_BLOCKS)
    sites = Sites()
    order = array.array("q") if seed or blocks is not None else None  # the blocks, in the order that they ran

    def run(monitor: Monitor | None) -> None:
        watcher = Watcher(monitor, sites, min(size, count)) if monitor else None
        for start, chosen in zip(range(0, count, size), _in_chunks(count, size, seed), strict=True):
            resident = np.asarray(chosen if blocks is None else [blocks[x] for x in chosen], np.int64)
            positions = range(start, start + len(resident))
            if watcher and order is not None:
                order[start : positions.stop] = array.array("q", resident.tobytes())
            chunk = Chunk(geometry, resident, target, watcher)
            if watcher:
                watcher.begin(positions, resident)
            token = FLOW.set(Flow(chunk, chunk.live))
            try:
                with np.errstate(all="ignore"):
                    call_kernel(function, Warp(chunk), *(make() for make in bound), **constants)
            finally:
                FLOW.reset(token)
            if watcher:
                watcher.end(positions)

    if not watch:
        run(None)
        return Observations()
    if watch.stepper:  # the debugger runs the launch in its own thread, so the trace function ends with it
        sys.settrace(functools.partial(follow_lines, watch.stepper))
    agents = Agents(geometry, count, order)
    return observe(lambda team: run(team.leader), watch, agents, regions, sites.lines.__getitem__, SPEC, _EAGER_BYTES)


def _in_chunks(count: int, size: int, seed: int) -> Iterator[Sequence[int]]:
    """Splits the grid into chunks, in the order that `seed` gives.

    A random order is a walk with a random stride, since a permutation of a large grid would not fit in memory.
    """
    if seed in (0, REVERSED) or not count:
        order = range(count)[:: -1 if seed else 1]
        yield from (order[start : start + size] for start in range(0, count, size))
        return
    generator = random.Random(int(seed))
    first, stride = generator.randrange(count), generator.randrange(count)
    while math.gcd(stride, count) != 1:
        stride += 1
    for start in range(0, count, size):
        resident = [(first + turn * stride) % count for turn in range(start, min(start + size, count))]
        generator.shuffle(resident)
        yield resident


def _bind(arg: Any, regions: list[Region]) -> Callable[[], Any]:
    """Returns a factory for the argument. Each chunk needs a fresh one, since a kernel may assign to its parameters."""
    if isinstance(arg, Argument):
        regions.append(region := arg.region)
        bound = BoundTensorMap(region, arg.tiling) if arg.tiling else Pointer(region)
        return lambda: bound
    if isinstance(arg, np.void) and arg.dtype.names:
        fields = {field: _bind(arg[field], regions) for field in arg.dtype.names}
        return lambda: SimpleNamespace(**{field: make() for field, make in fields.items()})
    if isinstance(arg, np.generic):
        lane_type(arg.dtype)
        return lambda: Value(arg)
    if isinstance(arg, tuple | list | np.ndarray):
        items = [_bind(item, regions) for item in arg]
        container = getattr(arg, "_make", tuple if isinstance(arg, tuple) else list)
        return lambda: container(make() for make in items)
    return lambda: arg


def _require_subnormals(tiny: float = 5e-324) -> None:
    if tiny + tiny == 0:
        raise Unavailable(
            "this thread's CPU flushes subnormals to zero, so results would not be a GPU's. The usual causes are "
            "torch.set_flush_denormal(True) and a library built with -ffast-math."
        )
