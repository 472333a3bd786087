"""Figures of which thread loads each element of a matmul's operands, and where it lands in shared memory.

They come from a trace of the plan's first block, on a problem that is cut down to a few steps along k.
"""

import functools
import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from matplotlib.axes import Axes

from workbench.core.checks import require_choice
from workbench.core.configs.layered import InputConfig
from workbench.core.configs.persistent import Boxes
from workbench.core.configs.split import FORMATS, SplitConfig
from workbench.core.dtypes import NDArray
from workbench.core.layouts import Layout, ceil_div
from workbench.core.targets import BANK_BYTES, BANKS, SECTOR_BYTES, Target
from workbench.ops.api import Plan
from workbench.ops.matmul.blueprint import Blueprint
from workbench.runtime.runs import Run
from workbench.viz import traces
from workbench.viz.ownership import NOBODY, Owners, draw_owners, offsets_of, owners_in
from workbench.viz.plans import config_of, main_launch, matrices_of, sizes_of

SIDES = ("lhs", "rhs")
_LEAST_STEPS = 4


@dataclass(frozen=True)
class TracedBlock:
    plan: Plan  # of the cut-down problem
    run: Run  # of its first block

    @property
    def steps(self) -> int:
        config = config_of(self.plan)
        return ceil_div(matrices_of(self.plan).k, config.block_tile.k) if config else 0

    def owners(self, side: str = "lhs", step: int = 0) -> tuple[Owners, Owners]:
        """Maps the thread that loads each element in one step: over the operand, and over its shared-memory buffer."""
        require_choice("side", side, SIDES)
        name = "ab"[SIDES.index(side)]
        config = config_of(self.plan)
        if not config or not self.steps or isinstance(config, SplitConfig):  # its stages hold pieces, not elements
            nothing = Owners.nobody("This plan has no stage that can be drawn.")
            read = name in dict(self.run.seen.arrays) and not config  # False if the kernel reads a packed copy instead
            return owners_in(self.run, name, op="load") if read else nothing, nothing
        if step not in range(self.steps):
            raise ValueError(f"step is {step!r}, but the traced block has the steps 0 to {self.steps - 1}.")
        operand: InputConfig | Boxes = getattr(config, side)
        stage, matrices = operand.stage, matrices_of(self.plan)
        k = step * config.block_tile.k
        writers, offsets = self._writers(operand, step), offsets_of(stage)
        names, (top, left) = (("m", "k"), (0, k)) if side == "lhs" else (("k", "n"), (k, 0))
        rows, columns = (getattr(matrices, axis) for axis in names)
        line = BANKS * BANK_BYTES // stage.itemsize

        def landing(row: int, column: int) -> str:
            byte = offsets[row - top, column - left] * stage.itemsize
            return f"lands at byte {byte} of the buffer, in bank {byte // BANK_BYTES % BANKS}"

        origins = offsets.argsort(axis=None)

        def origin(row: int, column: int) -> str:
            down, across = divmod(int(origins[min(row * line + column, origins.size - 1)]), stage.columns)
            return f"comes from {name}[{top + down}, {left + across}]"

        source = writers[offsets][: rows - top, : columns - left]
        padded = np.pad(writers, (0, -len(writers) % line), constant_values=NOBODY).reshape(-1, line)
        where = f"where it lands: buffer {step % stage.buffers} of {stage.buffers}"
        return (
            Owners(source, f"{name}, step {step}: the lane that loads it", name, (top, left), names, landing),
            Owners(padded, where, "stage", (0, 0), ("row of 32 banks", "element"), origin),
        )

    def _writers(self, operand: InputConfig | Boxes, step: int) -> NDArray:
        """The thread that stores each element of the buffer that this step fills."""
        stage = operand.stage
        turn, buffer = divmod(step, stage.buffers)
        stores = traces.records(self.run, op="store")
        stores = stores[stores["space"] == "shared"]
        record, offsets = traces.elements(stores, stage.itemsize)
        offsets = offsets - (operand.start + buffer * stage.bytes) // stage.itemsize
        inside = (offsets >= 0) & (offsets < stage.elements)
        record, offsets = record[inside], offsets[inside]
        now = traces.turns(offsets) == turn  # the stores of this use of the buffer
        writers = np.full(stage.bytes // stage.itemsize, NOBODY)
        writers[offsets[now]] = stores["thread"][record[now]]
        return writers


def trace_cube(plan: Plan) -> TracedBlock:
    """Traces the plan's first block in the emulator, for a few steps along k. The problem's size adds no time."""
    matrices = matrices_of(plan)
    if not matrices.out.layout.size:
        raise ValueError("this plan's result is empty, so it runs no block.")
    sizes = sizes_of(plan)
    m, n, k = sizes.block_tile if sizes else (SECTOR_BYTES,) * 3
    steps = max(sizes.stages + 1 if sizes else 0, _LEAST_STEPS)
    m, n, k = _cut(matrices.m, m, 1), _cut(matrices.n, n, 1), _cut(matrices.k, k, steps)
    if plan.blueprint.schedule in FORMATS and sizes:  # every block will run, so leave one that multiplies
        m, n = min(m, sizes.block_tile.m), min(n, sizes.block_tile.n)
    alone = plan.blueprint.replace(transposed=False, split_k=1, cluster=(1, 1))
    return _traced(alone, plan.target, _like(matrices.lhs.layout, m, k), _like(matrices.rhs.layout, k, n))


def _cut(extent: int, size: int, count: int) -> int:
    """Cuts an extent down to about `count` tiles of `size`.

    It keeps the remainders that decide alignment and bounds checks.
    """
    least = (count - 1) * size + 1 if count > 1 else size
    return min(extent, least + (extent - least) % math.lcm(size, SECTOR_BYTES))


def _like(operand: Layout, rows: int, columns: int) -> Layout:
    transposed = operand.strides[-2] == 1 != operand.strides[-1] and operand.shape[-1] > 1
    return Layout.dense((rows, columns), operand.dtype, (1, 0) if transposed else None)


def order_of(layout: Layout) -> Literal["C", "F"]:
    return "C" if layout.is_contiguous else "F"


@functools.lru_cache(4)
def _traced(blueprint: Blueprint, target: Target, *layouts: Layout) -> TracedBlock:
    a, b = (np.zeros(layout.shape, layout.dtype, order_of(layout)) for layout in layouts)
    plan = Plan(blueprint, layouts, target)
    blocks = None if blueprint.schedule in FORMATS else [0]  # pieces that were left out would be repaired as NaNs
    runs = zip(plan.launches, plan.inspect(a, b, trace=[0], blocks=blocks), strict=True)
    return TracedBlock(plan, next(run for launch, run in runs if launch is main_launch(plan)))


def loading(plan: Plan, side: str = "lhs", *, step: int = 0, close_up: bool = False, ax: Axes | None = None) -> Axes:
    """Draws the lane that loads each element of "lhs" or "rhs", in one step of a matmul's first block."""
    return draw_owners(trace_cube(plan).owners(side, step)[0], ax, close_up=close_up)


def stage(plan: Plan, side: str = "lhs", *, step: int = 0, close_up: bool = False, ax: Axes | None = None) -> Axes:
    """Draws where the elements of `loading` land in shared memory, as rows of 32 banks."""
    return draw_owners(trace_cube(plan).owners(side, step)[1], ax, close_up=close_up)
