"""The arguments of a user's kernel: the wrappers that say more about an array, and the checks on each array."""

import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from workbench.core.signature import Buffer
from workbench.core.tensor_maps import Tiling
from workbench.runtime.arrays import as_array
from workbench.runtime.arrays.base import common_device
from workbench.runtime.transfers import overlapping_groups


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
    """Puts a Buffer in place of each array in the argument. `strided` means that the kernel gets the strides too."""
    if isinstance(arg, int | float | np.generic | type | Buffer | None):
        return arg
    if isinstance(arg, tuple | list):
        return same_kind(arg, [describe(f"{name}[{position}]", item, strided) for position, item in enumerate(arg)])
    wrappers: dict[type, Any] = {}
    while isinstance(arg, Out | Strided | TensorMap):
        wrappers[type(arg)], arg = arg, arg.array
    triton_wrapper, arg = (arg, arg.base) if is_tritons(arg) else (None, arg)
    strided |= hasattr(triton_wrapper, "block_shape")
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
    if Out in wrappers:
        array.refuse_hidden_copy(name)
    tiling = Tiling(array.layout, boxes.box, boxes.swizzle or 0) if boxes else None
    return Buffer(name, array.layout, array, Out in wrappers, tiling, triton_wrapper, checks_gaps=not tiling)


def is_tritons(arg: Any) -> bool:
    """Whether it is a host-side tensor descriptor, or what `triton.reinterpret` gives."""
    return hasattr(arg, "base") and any(kind.__module__.startswith("triton.") for kind in type(arg).__mro__)


def describe_all(names: Iterable[str], args: Iterable[Any], *, strided: bool = False) -> list[Any]:
    """Describes a launch's arguments. Arrays that overlap keep doing so, even if they had to be copied."""
    described = [describe(name, arg, strided) for name, arg in zip(names, args, strict=False)]
    buffers, moved = list(buffers_in(described)), dict[Buffer, Buffer]()
    if all(buffer.array.original is None for buffer in buffers):
        return described
    arrays = [buffer.array for buffer in buffers]
    as_given = [x if x.original is None else replace(x, address=x.original.ctypes.data) for x in arrays]
    for positions, span in overlapping_groups(as_given):
        if len(positions) > 1 and any(arrays[position].original is not None for position in positions):
            moved |= _in_one_copy([buffers[position] for position in positions], span)
    return [with_buffers_replaced(arg, lambda buffer: moved.get(buffer, buffer)) for arg in described]


def device_of(described: Sequence[Any]) -> int | None:
    """The GPU that all the arrays among these arguments are on; None for the host."""
    buffers = list(buffers_in(list(described)))
    device = common_device([buffer.array for buffer in buffers], [buffer.name for buffer in buffers])
    _refuse_poisoning_inputs(buffers)
    return device


def unwrapped(arg: Any) -> Any:
    """The argument without our wrappers, as the caller's own callbacks expect it."""
    if isinstance(arg, Buffer):
        return arg.array.owner if arg.wrapper is None else arg.wrapper
    if isinstance(arg, tuple):
        return same_kind(arg, [*map(unwrapped, arg)])
    return unwrapped(arg.array) if isinstance(arg, Out | Strided) else arg


def _in_one_copy(buffers: Sequence[Buffer], span: range) -> dict[Buffer, Buffer]:
    """Moves overlapping arrays, which were each copied apart, into one copy. `span` covers the originals."""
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
        return same_kind(arg, [with_buffers_replaced(item, change) for item in arg])
    return change(arg) if isinstance(arg, Buffer) else arg


def _refuse_poisoning_inputs(buffers: Sequence[Buffer]) -> None:
    if not any(buffer.undefined for buffer in buffers):
        return
    for positions, _ in overlapping_groups([buffer.array for buffer in buffers]):
        group = [buffers[position] for position in sorted(positions)]
        for out, other in itertools.product([x for x in group if x.undefined], [x for x in group if not x.undefined]):
            a, b = out.array, other.array
            shared = range(max(a.byte_span.start, b.byte_span.start), min(a.byte_span.stop, b.byte_span.stop))
            if shared and (a.host is None or np.shares_memory(a.host, b.host)):
                raise ValueError(
                    f"{out.name} overlaps {other.name}, which wb.Out would poison. Pass it without wb.Out."
                )


def same_kind(container: Any, items: list[Any]) -> Any:
    """A list, tuple or named tuple like `container`."""
    return getattr(container, "_make", type(container))(items)
