import inspect

import numpy as np
import pytest

import workbench as wb
from workbench.emulator.lanes.state import current_flow
from workbench.emulator.sanitizer.events.state import TO_BRANCH

LANES = np.arange(32)


def launch(function, grid, block, *args, **options):
    return wb.Kernel.from_spec(function).launch(grid, block, *args, **options)


def per_thread(function, *args, grid=1, block=32, **options):
    """What `function(w, *args)` returns in each thread, in the type that it has."""
    results = []

    def kernel(w, *arguments):
        value = w.full(function(w, *arguments))
        position = w.position
        out = results[0] if results else np.zeros(w.grid_dim.size * w.block_dim.size, value.dtype)
        results[:] = [out]
        flow = current_flow()
        flow.require_defined(value.undefined, TO_BRANCH)
        out[position.data[flow.active]] = flow.chunk.spread(value.data)[flow.active]

    launch(kernel, grid, block, *args, **options)
    return results[0]


def fault_of(function, grid, block, *args, **options):
    with pytest.raises(wb.KernelFault) as caught:
        launch(function, grid, block, *args, **options)
    return caught.value


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    (number,) = [number for number, line in enumerate(lines, first) if text in line]
    return number
