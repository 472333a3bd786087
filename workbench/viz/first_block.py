"""Figures of which thread loads each element of a matmul's operands, and where it lands in shared memory.

They come from a trace of the plan's first block, on a problem that is cut down to a few steps along k.
"""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes

from workbench.core.checks import require_choice
from workbench.core.configs.layered import InputConfig
from workbench.core.configs.persistent import Boxes, PersistentConfig
from workbench.core.configs.split import FORMATS, SplitConfig
from workbench.core.dtypes import I4, I8, NDArray
from workbench.core.layouts import Layout, ceil_div
from workbench.core.targets import BANK_BYTES, BANKS, SECTOR_BYTES, Target
from workbench.ops.api import Plan, plan_matmul
from workbench.ops.matmul.blueprint import Blueprint
from workbench.ops.matmul.matrices import by_lines
from workbench.ops.matmul.problem import SCALED_SCHEDULES
from workbench.ops.naive import BLOCK
from workbench.ops.scaled import Scaled
from workbench.runtime.backends import Backend
from workbench.runtime.runs import Run
from workbench.viz import notes, traces
from workbench.viz.ownership import NOBODY, Owners, draw_owners, offsets_of, owners_in
from workbench.viz.plans import config_of, main_launch, matrices_of, problem_of, running_blueprint, sizes_of
from workbench.viz.traces import Excerpt

SIDES = ("lhs", "rhs")
_LEAST_STEPS = 4


@dataclass(frozen=True)
class TracedBlock:
    plan: Plan  # of the cut-down problem
    run: Excerpt  # of its first block
    remarks: Mapping[str, tuple[str, ...]]  # on how the whole problem loads each side

    @property
    def steps(self) -> int:
        config = config_of(self.plan)
        return ceil_div(matrices_of(self.plan).k, config.block_tile.k) if config else 0

    def owners(self, side: str = "lhs", step: int = 0) -> tuple[Owners, Owners]:
        """Maps the thread that loads each element in one step: over the operand, and over its shared-memory buffer."""
        require_choice("side", side, SIDES)
        name, config = notes.operand_name(self.plan, side), config_of(self.plan)
        # The stages of a split schedule hold pieces, and those of 4-bit values hold pairs.
        if not config or not self.steps or isinstance(config, SplitConfig) or _holds_pairs(config, side):
            nothing = Owners.nobody(" ".join(["This plan has no stage that can be drawn.", *self.remarks[side]]))
            if config or name not in dict(self.run.seen.arrays):  # the kernel may read a packed copy instead
                return nothing, nothing
            return replace(owners_in(self.run, name, op="load"), remarks=(self.run.scope,)), nothing
        if step not in range(self.steps):
            raise ValueError(f"step is {step!r}, but the traced block has the steps 0 to {self.steps - 1}.")
        operand: InputConfig | Boxes = getattr(config, side)
        stage, k = operand.stage, step * config.block_tile.k
        writers, offsets = self._writers(operand, step), offsets_of(stage)
        offsets = offsets.T if self.plan.blueprint.transposed else offsets
        names, (top, left) = (("m", "k"), (0, k)) if name == "a" else (("k", "n"), (k, 0))
        product = problem_of(self.plan).product
        rows, columns = (product.lhs if name == "a" else product.rhs).shape
        line = BANKS * BANK_BYTES // stage.itemsize

        def landing(row: int, column: int) -> str:
            byte = offsets[row - top, column - left] * stage.itemsize
            return f"lands at byte {byte} of the buffer, in bank {byte // BANK_BYTES % BANKS}"

        origins = offsets.argsort(axis=None)

        def origin(row: int, column: int) -> str:
            down, across = divmod(int(origins[min(row * line + column, origins.size - 1)]), offsets.shape[1])
            return f"comes from {name}[{top + down}, {left + across}]"

        source = writers[offsets][: rows - top, : columns - left]
        padded = np.pad(writers, (0, -len(writers) % line), constant_values=NOBODY).reshape(-1, line)
        where = f"where it lands: buffer {step % stage.buffers} of {stage.buffers}"
        by_tma = isinstance(operand, Boxes)
        remarks = (*["One thread starts TMA's copies of the whole stage."] * by_tma, *self.remarks[side])
        return (
            Owners(source, f"{name}, step {step}: the lane that loads it", name, (top, left), names, landing, remarks),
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


def _holds_pairs(config: object, side: str) -> bool:
    return isinstance(config, PersistentConfig) and getattr(config, side).element == I4


def trace_cube(plan: Plan) -> TracedBlock:
    """Traces the plan's first block in the emulator, for a few steps along k. The problem's size adds no time."""
    matrices, blueprint = matrices_of(plan), running_blueprint(plan)
    if not matrices.out.layout.size:
        raise ValueError("this plan's result is empty, so it runs no block.")
    alone = blueprint.replace(split_k=1, cluster=(1, 1), global_partition=(1, 1, 1))
    cut, run = _traced(alone, plan.target, *cut_inputs(plan, _reach(plan)))
    k = matrices_of(cut).k
    departures = {
        f"k is cut to {k:,} of {matrices.k:,}": k < matrices.k,
        "k is not split": matrices.parts > 1,
        "it has no cluster": blueprint.cluster != (1, 1),
        "it stops after one output tile": blueprint.global_partition != (1, 1, 1),
        "scales are left out": any(problem_of(plan).scales),
        "there is no batch": matrices.batches > 1,
        "outputs do not pass through shared memory": isinstance(config_of(plan), PersistentConfig),
    }
    listed = "; ".join(words for words, holds in departures.items() if holds)
    scope = f"Traced in the first block alone{f', where {listed}' * bool(listed)}."
    return TracedBlock(cut, Excerpt.of(run, scope), {side: (*notes.on_loading(plan, side),) for side in SIDES})


def _reach(plan: Plan) -> tuple[int, int]:
    """The rows and columns within which the first block does what it does in the whole problem."""
    if sizes := sizes_of(plan):
        return sizes.block_tile.m, sizes.block_tile.n
    b = running_blueprint(plan)
    m, n, _ = b.tile_size
    if b.schedule == "skinny":
        return m, n * b.stage[1]
    tiles = math.prod(b.stage) * b.partition[0] if b.schedule == "compact" else BLOCK.size
    return m * tiles, matrices_of(plan).n if b.schedule == "compact" else n * tiles


def cut_inputs(plan: Plan, reach: tuple[int, int]) -> list[Layout]:
    """A small a and b that are laid out as the plan's: about `reach` of the kernel's m and n, and a few steps of k."""
    matrices, b, sizes = matrices_of(plan), running_blueprint(plan), sizes_of(plan)
    m, n = _cut(matrices.m, reach[0], 1), _cut(matrices.n, reach[1], 1)
    if b.schedule in FORMATS:  # every block will run, so leave one that multiplies
        m, n = min(m, reach[0]), min(n, reach[1])
    depth = sizes.block_tile.k if sizes else max(b.tile_size[2] * b.slices, SECTOR_BYTES)
    k = _cut(matrices.k, depth, max(sizes.stages + 1 if sizes else 0, _LEAST_STEPS))
    k = matrices.k if b.schedule == "compact" else k  # it holds all of k at once
    layouts = [_like(matrices.lhs.layout, m, k), _like(matrices.rhs.layout, k, n)]
    return [by_lines(layout, "col_major") for layout in layouts[::-1]] if b.transposed else layouts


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


def _as_scaled(zeros: NDArray, k_axis: int) -> Any:
    """Integers count as quantised values only if they have a scale."""
    if zeros.dtype != I4:
        return Scaled(zeros, 1) if zeros.dtype == I8 else zeros
    pairs = np.zeros_like(zeros.swapaxes(k_axis, 0)[::2], I8).swapaxes(k_axis, 0)
    return Scaled(pairs, 1, packed=k_axis, extent=zeros.shape[k_axis])


@functools.lru_cache(4)
def _traced(blueprint: Blueprint, target: Target, *layouts: Layout) -> tuple[Plan, Run]:
    a, b = (np.zeros(layout.shape, layout.dtype, order_of(layout)) for layout in layouts)
    if blueprint.schedule in SCALED_SCHEDULES:
        a, b = _as_scaled(a, k_axis=-1), _as_scaled(b, k_axis=-2)
    plan = plan_matmul(a, b, blueprint=blueprint, target=target)
    blocks = None if blueprint.schedule in FORMATS else [0]  # pieces that were left out would be repaired as NaNs
    backend: Backend = "ptx" if blueprint.schedule == "compact" else "spec"  # its spec twin is another kernel
    runs = zip(plan.launches, plan.inspect(a, b, backend, trace=[0], blocks=blocks), strict=True)
    return plan, next(run for launch, run in runs if launch is main_launch(plan))


def loading(plan: Plan, side: str = "lhs", *, step: int = 0, close_up: bool = False, ax: Axes | None = None) -> Axes:
    """Draws the lane that loads each element of "lhs" or "rhs", in one step of a matmul's first block.

    The sides are the blueprint's. If it is transposed, its lhs is b, and the figure is of b.
    """
    return draw_owners(trace_cube(plan).owners(side, step)[0], ax, close_up=close_up)


def stage(plan: Plan, side: str = "lhs", *, step: int = 0, close_up: bool = False, ax: Axes | None = None) -> Axes:
    """Draws where the elements of `loading` land in shared memory, as rows of 32 banks."""
    return draw_owners(trace_cube(plan).owners(side, step)[1], ax, close_up=close_up)
