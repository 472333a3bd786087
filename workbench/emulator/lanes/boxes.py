"""TMA for spec kernels: loading a box of a tensor into shared memory."""

import math
from collections.abc import Sequence

import numpy as np

from workbench.core.dtypes import I32
from workbench.core.layouts import VECTOR_BYTES
from workbench.core.tensor_maps import Tiling
from workbench.emulator.lanes.mbarriers import MBarrier
from workbench.emulator.lanes.pointers import Index, Pointer
from workbench.emulator.lanes.state import current_flow
from workbench.emulator.lanes.value import Operand, as_value
from workbench.emulator.machine.boxes import Load
from workbench.emulator.machine.memory import Region
from workbench.emulator.sanitizer.events import state as m


class BoundTensorMap:
    """What a spec kernel receives for a `wb.TensorMap` argument."""

    def __init__(self, region: Region, tiling: Tiling) -> None:
        self._descriptor = np.frombuffer(tiling.descriptor(region.address), np.uint8)
        self._box, self._itemsize = tiling.box, tiling.layout.dtype.itemsize

    def load_box(self, shared: Pointer, index: Index, corner: Sequence[Operand], barrier: MBarrier) -> None:
        """Each active lane starts a copy of one box to `shared[index]`, which signals `barrier`.

        `corner` lists the slowest axis first. Elements outside the tensor become zeros.
        """
        if len(corner) != (axes := len(self._box)):
            raise ValueError(f"the tensor map has {axes} axes, but the corner has {len(corner)}.")
        flow, coordinates = current_flow(), [as_value(at, I32) for at in reversed(corner)]
        for coordinate in coordinates:
            flow.require_defined(coordinate.undefined, m.TO_ADDRESS)
        lanes = np.flatnonzero(flow.active)
        corners = [*zip(*(flow.chunk.spread(at.data).take(lanes).tolist() for at in coordinates), strict=True)]
        for lane, at in zip(lanes.tolist(), corners, strict=True):
            if at[0] * self._itemsize % VECTOR_BYTES:
                raise flow.chunk.fault("misaligned", f"a box starts at {at[::-1]}, not a multiple of 16 bytes.", lane)
        copies: dict[int, Load] = {}
        if corners:
            targets, offsets = shared.tiles(flow, index, checked := math.prod(self._box) * self._itemsize)
            for lane, at in zip(lanes.tolist(), corners, strict=True):
                copies[lane] = load = Load(int(targets[lane]), int(offsets[lane]), self._descriptor.ctypes.data, at)
                if load.span > checked:  # A swizzle spreads short rows out, and how far depends on the offset.
                    shared.tiles(flow, index, checked := load.span)
        barrier.start_copies(flow, copies)
