"""Copies between layouts, which pack operands and deliver results."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from workbench.core.configs.elementwise import CopyConfig
from workbench.core.dtypes import bits_type
from workbench.core.launch import Operand, Schedule
from workbench.core.layouts import VECTOR_BYTES, Layout, ceil_div, round_up
from workbench.ops.walk import STRIP_BYTES, Walk, geometry_of


def schedule_copies(schedule: Schedule, *copies: tuple[Operand, Operand]) -> None:
    """One launch for up to two, each from a source to an output."""
    walks, configs, args = [], [], list[Operand | np.generic]()
    for source, out in copies:
        if out.layout.size:
            walks.append(walk := Walk.for_speed([source.layout, out.layout]))
            argument, constants = walk.lowered()
            fields = {name.lower(): value for name, value in constants.items()}
            configs.append(CopyConfig(bits_type(out.layout.dtype), walk.access(0), walk.access(1), **fields))
            args += source, out, argument
    if len(walks) == 1:
        schedule.add("copy.copy", geometry_of(*walks), *args, A=configs[0])
    elif walks:
        (first, second), geometry = configs, geometry_of(*walks)
        split = np.uint32(ceil_div(walks[0].units, geometry.block.size))
        schedule.add("copy.copy_both", geometry, *args, split, A=first, B=second)


def packed(schedule: Schedule, operands: Sequence[Operand], multiples: Sequence[int]) -> list[Operand]:
    """Row-major copies whose rows start at these multiples of elements; for a multiple of 0, the operand itself.

    What was broadcast stays so, except along the last axis.
    """
    results, copies = list(operands), []
    for position, (operand, multiple) in enumerate(zip(operands, multiples, strict=True)):
        if multiple:
            copy = schedule.allocate(packed_layout(operand.layout, multiple))
            distinct = (*copy.layout.shape[:-1], operand.layout.shape[-1])
            copies.append((_shaped(operand, distinct), _shaped(copy, distinct)))
            results[position] = _shaped(copy, operand.layout.shape)
    schedule_copies(schedule, *copies)
    return results


def _shaped(operand: Operand, shape: tuple[int, ...]) -> Operand:
    return operand.seen_as(replace(operand.layout, shape=shape))


def packed_layout(layout: Layout, multiple: int) -> Layout:
    """Rows start at a `multiple` of elements, and are the better aligned the longer they are."""
    length, size = layout.shape[-1], layout.dtype.itemsize
    alignment = STRIP_BYTES if length * size >= 4 * STRIP_BYTES else VECTOR_BYTES
    pitch = round_up(length, alignment // size if length > 2 * VECTOR_BYTES else multiple)
    return Layout.dense((*layout.unbroadcast().shape[:-1], pitch), layout.dtype)
