"""The debugger's support for spec kernels: stopping at a Python line or a barrier, and reading variables there."""

import functools
from collections import ChainMap
from types import FrameType
from typing import Any

import numpy as np

from workbench.core.dtypes import NDArray
from workbench.emulator.lanes.frames import (
    call_kernel,
    is_kernel_code,
    kernel_frames,
    kernel_lines,
    name_after_variable,
)
from workbench.emulator.lanes.state import FLOW, Flow
from workbench.emulator.lanes.value import Value
from workbench.emulator.sanitizer.watch import Stepper


class _PausedSpec:
    def __init__(self, flow: Flow, block: int, frame: FrameType | None) -> None:
        self._chunk, self._block, self._frames = flow.chunk, block, kernel_frames(frame)
        self.lines, self.active = kernel_lines(frame), self._per_thread(flow.active)

    def _per_thread(self, data: Any) -> NDArray:
        return np.array(self._chunk.spread(data)[self._block].ravel()[: self._chunk.geometry.block.size])

    def tensor_memory(self) -> None:
        return None

    def shared(self) -> dict[str, NDArray]:
        arrays = self._chunk.watcher.arrays if self._chunk.watcher else []
        regions = [region for region, _ in arrays if region.space == "shared"]
        for region in filter(lambda region: region.unnamed, regions):
            name_after_variable(region, self._frames)
        return {region.name: region.copy_of(self._block) for region in regions}

    def values(self, line: int | None) -> dict[str, NDArray]:
        if line is not None:
            raise TypeError("a spec kernel's values have names. Ask for one by its name, or for all with no argument.")
        variables = ChainMap(*(dict(frame.f_locals) for frame in self._frames))
        return {name: found for name, value in variables.items() if (found := self._array(value)) is not None}

    def _array(self, value: Any) -> NDArray | None:
        if isinstance(value, Value):
            return self._per_thread(value.data)
        items = [self._array(item) for item in value] if isinstance(value, list | tuple) else []
        shapes = {getattr(item, "shape", None) for item in items}
        return np.array(items) if len(shapes) == 1 and None not in shapes else None


def offer_stop(flow: Flow, stepper: Stepper, frame: FrameType | None = None) -> None:
    """Pauses if the debugger wants to stop here: at the start of `frame`'s line, or with no frame at a barrier."""
    if stepper.stops_at(kernel_lines(frame)[:1] if frame else (), barrier=frame is None):
        for block in np.flatnonzero(flow.chunk.blocks == stepper.block).tolist():
            if flow.active[block].any():
                stepper.pause(_PausedSpec(flow, block, frame))


def follow_lines(stepper: Stepper, frame: FrameType, event: str, _: object) -> Any:
    """The `sys.settrace` function. It follows the kernel's own code, and not what the emulator calls, such as NumPy."""
    if event == "line" and (flow := FLOW.get(None)):
        offer_stop(flow, stepper, frame)
    elif event == "call":
        caller = frame.f_back
        ours = caller and (caller.f_trace or caller.f_code is call_kernel.__code__)
        return functools.partial(follow_lines, stepper) if ours and is_kernel_code(frame.f_code) else None
    return frame.f_trace
