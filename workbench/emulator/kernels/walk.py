"""The loads and stores of an elementwise kernel; the twin of gpu/kernels/walk.cuh."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from workbench.core.configs.elementwise import Access
from workbench.core.layouts import VECTOR_BYTES
from workbench.emulator.kernels.axes import offsets
from workbench.emulator.lanes import Global, Value, Warp, minimum, select


class VectorPlace(NamedTuple):
    """Where one vector lies in each operand, and how many of its elements exist."""

    offsets: Sequence[Value]
    present: Value


def locate(w: Warp, walk: Any, cube: Value, turn: int, VECTOR: int, UNROLL: int, RAGGED: bool) -> VectorPlace:
    cube = cube.astype(walk.vectors.dtype)
    index = ((cube * UNROLL + turn) * w.block_dim.y + w.thread_idx.y) * 32 + w.thread_idx.x
    *at, along = offsets(walk.axes, index)
    present = select(index < walk.vectors, VECTOR, 0)
    if RAGGED:
        present = minimum(present, walk.length - minimum(walk.length, along))
    return VectorPlace(at, present)


def load(w: Warp, source: Any, offset: Value, step: Value, present: Value, ACCESS: Access, VECTOR: int) -> list[Value]:
    if ACCESS is Access.SCALAR:
        return [source.copy() for _ in range(VECTOR)]
    values = [w.zeros(source.dtype) for _ in range(VECTOR)]
    if ACCESS is Access.BROADCAST:
        with w.where(present > 0):
            values[0][...] = source[offset]
        return [values[0].copy() for _ in range(VECTOR)]
    whole = present == VECTOR if ACCESS is Access.VECTOR else False
    with w.where(whole) as taken:
        per_access = min(VECTOR, VECTOR_BYTES // source.dtype.itemsize)
        for first in range(0, VECTOR if taken else 0, per_access):
            for i, value in enumerate(source.load(offset + first, per_access), first):
                values[i][...] = value
    with w.otherwise() as taken:
        for i in range(VECTOR if taken else 0):
            with w.where(i < present):
                values[i][...] = source[offset + i * step]
    return values


def store(
    w: Warp, values: Sequence[Value], out: Global, offset: Value, step: Value, present: Value, ACCESS: Access
) -> None:
    whole = present == len(values) if ACCESS is Access.VECTOR else False
    with w.where(whole) as taken:
        if taken:
            out.store(offset, values)
    with w.otherwise() as taken:
        for i, value in enumerate(values if taken else ()):
            with w.where(i < present):
                out[offset + i * step] = value
