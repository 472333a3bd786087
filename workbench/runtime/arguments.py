"""The arguments of a user's kernel: the wrappers that say more about an array, and the checks on each array."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from workbench.core.signature import Buffer
from workbench.core.tensor_maps import Tiling
from workbench.runtime.arrays import as_array


@dataclass(frozen=True)
class Out:
    """An argument whose old contents are undefined: they are overwritten with poison, and using them is a fault."""

    array: Any


@dataclass(frozen=True)
class Strided:
    """A view that is not contiguous, for a kernel that takes strides. Its gaps are out of bounds."""

    array: Any


class TensorMap:
    """A descriptor for tensor copies, passed by value or by pointer as the kernel declares it.

    box: what one copy moves, in the array's order of axes.
    swizzle: None, or the span of the pattern in shared memory: 32, 64 or 128 bytes.
    """

    def __init__(self, array: Any, box: Sequence[int], *, swizzle: int | None = None) -> None:
        self.array, self.box, self.swizzle = array, tuple(map(operator.index, box)), swizzle
        describe("the tensor map's array", self)


def describe(name: str, arg: Any, strided: bool = False) -> Any:
    """The argument with a Buffer in place of each array in it. `strided`: the kernel is given its arrays' strides."""
    if isinstance(arg, int | float | np.generic | type | Buffer | None):
        return arg
    if isinstance(arg, tuple | list):
        return _like(arg, [describe(f"{name}[{position}]", item, strided) for position, item in enumerate(arg)])
    wrappers: dict[type, Any] = {}
    while isinstance(arg, Out | Strided | TensorMap):
        wrappers[type(arg)], arg = arg, arg.array
    if not wrappers and not any(hasattr(arg, hook) for hook in ("__dlpack__", "__cuda_array_interface__", "__array__")):
        return arg
    array, boxes = as_array(arg, name), wrappers.get(TensorMap)
    if not (strided or Strided in wrappers or boxes or array.layout.is_contiguous):
        raise ValueError(
            f"{name} is a view that is not contiguous ({array.layout}), and a kernel gets a bare address. "
            f"Pass a contiguous copy, or wb.Strided({name}) if the kernel takes strides."
        )
    if array.original is not None and not array.original.flags.c_contiguous:
        raise ValueError(
            f"{name} is not contiguous, and is byte-swapped or not aligned to its elements, so no strides describe it "
            f"to a kernel. Pass numpy.ascontiguousarray({name})."
        )
    if Out in wrappers and not array.writable:
        raise ValueError(f"{name} is read-only, so it cannot be a wb.Out.")
    tiling = Tiling(array.layout, boxes.box, boxes.swizzle or 0) if boxes else None
    return Buffer(name, array.layout, array, Out in wrappers, tiling)


def unwrapped(arg: Any) -> Any:
    """The caller's own array, for the caller's own callbacks."""
    return unwrapped(arg.array) if isinstance(arg, Out | Strided) else arg


def in_one_copy(buffers: Sequence[Buffer], span: range) -> dict[Buffer, Buffer]:
    """Replacements for overlapping arrays that were each copied; `span` holds the originals."""
    dtype, first, moved = buffers[0].layout.dtype, buffers[0].array.original, {}
    whole = np.empty(len(span) // dtype.itemsize, dtype)
    for buffer in buffers:
        given = buffer.array.original
        if given is None or given.dtype != first.dtype or (given.ctypes.data - span.start) % dtype.itemsize:
            raise ValueError(
                f"{' and '.join(other.name for other in buffers)} overlap as different elements, and some are "
                "byte-swapped or not aligned, so no kernel can see them as they lie. Pass copies."
            )
        view = whole[(given.ctypes.data - span.start) // dtype.itemsize :][: given.size].reshape(given.shape)
        view[...] = given
        array = replace(as_array(view, buffer.name), original=given, writable=buffer.array.writable)
        moved[buffer] = replace(buffer, layout=array.layout, array=array)
    return moved


def buffers_in(arg: Any) -> Iterator[Buffer]:
    if isinstance(arg, Buffer):
        yield arg
    elif isinstance(arg, tuple | list):
        for item in arg:
            yield from buffers_in(item)


def with_buffers_replaced(arg: Any, change: Callable[[Buffer], Any]) -> Any:
    if isinstance(arg, tuple | list):
        return _like(arg, [with_buffers_replaced(item, change) for item in arg])
    return change(arg) if isinstance(arg, Buffer) else arg


def refuse_poisoning_inputs(buffers: Sequence[Buffer]) -> None:
    for out in (buffer for buffer in buffers if buffer.undefined):
        for other in (buffer for buffer in buffers if not buffer.undefined):
            a, b = out.array, other.array
            shared = range(max(a.byte_span.start, b.byte_span.start), min(a.byte_span.stop, b.byte_span.stop))
            if shared and (a.host is None or np.shares_memory(a.host, b.host)):
                raise ValueError(
                    f"{out.name} overlaps {other.name}, which wb.Out would poison. Pass it without wb.Out."
                )


def _like(container: Any, items: list[Any]) -> Any:
    return getattr(container, "_make", type(container))(items)
