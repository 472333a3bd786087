"""Plans copies between layouts. They pack operands for a kernel, and move results from scratch memory to `out`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from workbench.core.configs.elementwise import CopyConfig
from workbench.core.dtypes import bits_type
from workbench.core.launch import Operand, Schedule
from workbench.core.layouts import VECTOR_BYTES, Layout, ceil_div, round_up
from workbench.ops.walk import STRIP_BYTES, Walk, geometry_of


def schedule_copies(schedule: Schedule, *copies: tuple[Operand, Operand]) -> None:
    """Adds one launch that makes one or two copies, each given as (source, destination)."""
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
        split = np.uint32(ceil_div(walks[0].threads, geometry.block.size))
        schedule.add("copy.copy_both", geometry, *args, split, A=first, B=second)


def packed(schedule: Schedule, operands: Sequence[Operand], multiples: Sequence[int]) -> list[Operand]:
    """Packs each operand: copies it to row-major scratch memory, with rows that start at its multiple of elements.

    An operand whose multiple is 0 is returned as it is. Broadcast axes stay broadcast, except for the last.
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
    """The layout of a packed copy. Short rows start at a `multiple` of elements, and longer ones at 16 or 128 bytes."""
    length, size = layout.shape[-1], layout.dtype.itemsize
    alignment = STRIP_BYTES if length * size >= 4 * STRIP_BYTES else VECTOR_BYTES
    pitch = round_up(length, alignment // size if length > 2 * VECTOR_BYTES else multiple)
    return Layout.dense((*layout.unbroadcast().shape[:-1], pitch), layout.dtype)
