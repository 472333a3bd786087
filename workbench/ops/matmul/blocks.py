"""Layouts in which one stored element stands for a block of a matrix: a scale, or a byte with two 4-bit values."""

import functools
from dataclasses import dataclass, replace
from typing import Self

from workbench.core.configs.scaled import stored_type
from workbench.core.dtypes import I4
from workbench.core.layouts import Layout, Shape, ceil_div
from workbench.ops.scaled import Form, ScalesLayout


@dataclass(frozen=True)
class Blocked(Layout):
    """Its shape is that of the whole matrices, and its last two strides go from one block to the next."""

    block: tuple[int, int] = (1, 1)  # 0 for a block that spans its axis

    def transposed(self) -> Self:
        return replace(super().transposed(), block=self.block[::-1])

    @functools.cached_property
    def span(self) -> range:
        return stored(self).span

    @functools.cached_property
    def distinct_bytes(self) -> int:
        return stored(self).distinct_bytes


def block_of(layout: Layout) -> tuple[int, int]:
    return layout.block if isinstance(layout, Blocked) else (1, 1)


def stored(layout: Layout) -> Layout:
    """The layout of the elements in memory."""
    if not isinstance(layout, Blocked):
        return layout
    counts = (ceil_div(n, size) if size else 1 for n, size in zip(layout.shape[-2:], layout.block, strict=True))
    return Layout((*layout.shape[:-2], *counts), layout.strides, stored_type(layout.dtype), layout.alignment)


def values_layout(values: Layout, form: Form) -> Layout:
    """The layout of a scaled operand's values, in which 4-bit values count one by one."""
    if form.packed is None:
        return values
    shape, block = (*values.shape[:-2], *form.extents), (2, 1) if form.packed == -2 else (1, 2)
    return Blocked(shape, values.strides, I4, values.alignment, block)


def scales_layout(scales: ScalesLayout, shape: Shape) -> Blocked:
    """The scale of each element of an operand with this shape."""
    form, strides = scales.form, scales.strides
    if len(strides) < 2:  # The axis that was left out has one block, so its stride is never used.
        strides = (sum(strides),) * 2
    along_k = int(scales.of == "a")
    # A single line keeps a block of 1, so that the batch may be folded into more lines.
    rows, columns = (
        size if count > 1 else int(extent == 1 and axis != along_k)
        for axis, (size, count, extent) in enumerate(zip(form.block, form.counts, form.extents, strict=True))
    )
    steps = (*(0,) * (len(shape) - len(strides)), *strides[:-2], strides[-2] * bool(rows), strides[-1] * bool(columns))
    return Blocked(shape, steps, scales.dtype, scales.alignment, (rows, columns))
