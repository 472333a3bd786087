"""The copies that bring arrays to where a launch runs, and the stream order that it must keep."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.core.dtypes import NUMBERS, NDArray
from workbench.core.layouts import Layout, Scalar, alignment_of
from workbench.gpu.device import Gpu, get_gpu
from workbench.gpu.driver import DEFAULT_STREAM
from workbench.runtime.arrays.base import BASE_ALIGNMENT, NUMPY, Array

# For a host array that has a lasting copy on the GPU: its owner, and what to add to a host address to get there.
LastingCopy = Callable[[Array], tuple[object, int] | None]


@contextlib.contextmanager
def on_gpu(
    arrays: Sequence[Array], written: Sequence[int], gpu: Gpu, copy_of: LastingCopy = lambda _: None
) -> Iterator[tuple[list[Array], int]]:
    """The arrays on `gpu`, and the stream to work on: the last array's. Afterwards those `written` are copied back."""
    if all(array.device is None for array in arrays):
        copies = _mirror(arrays, gpu, copy_of)
        yield copies, DEFAULT_STREAM
        gpu.wait_for(DEFAULT_STREAM)
        for position in written:
            _copy_back(copies[position], arrays[position])
        return
    stream = arrays[-1].library.current_stream(gpu.index)
    resident = [array for array in arrays if array.device is not None]
    others = {array.library.current_stream(gpu.index) for array in resident} - {stream}
    for other in others:  # Operands from two libraries have two current streams.
        gpu.order(other, stream)
    yield list(arrays), stream
    for other in others:
        gpu.order(stream, other)
    for array in resident:
        array.library.keep_until_done(array, stream)


def _copy_back(copy: Array, array: Array) -> None:
    """Fetches a host array's copy from the GPU. An array that has not changed does not count as written."""
    now = _mirror([copy], None)[0].host
    if array.host is None or now is None or now.tobytes() == array.host.tobytes():
        return
    if not array.writable:
        raise ValueError("the kernel has written to the GPU's copy of a read-only array. Pass a writable one.")
    array.refuse_hidden_copy("an output")
    array.host[...] = now
    array.mark_written()


@contextlib.contextmanager
def on_host(arrays: Sequence[Array], written: Sequence[int]) -> Iterator[list[Array]]:
    """The arrays on the host. Afterwards, those at the positions `written` are copied back."""
    if all(array.device is None for array in arrays):
        yield list(arrays)
        return
    copies = _mirror(arrays, None)
    yield copies
    for position in written:
        if (device := arrays[position].device) is not None and (span := arrays[position].byte_span):
            stream = arrays[position].library.current_stream(device)
            get_gpu(device).copy(span.start, copies[position].byte_span.start, len(span), stream)


def adopted(array: Array, by: Array) -> Array:
    """Converts a host array to the library and the device of the array `by`."""
    if by.device is None or array.layout.dtype not in NUMBERS:
        return replace(array, library=by.library, device=by.device)  # The operation refuses a wrong type later.
    return _copied(np.asarray(array.host), by, range(len(array.layout.shape)))


def beside(values: NDArray, like: Array, *, transposed: bool = False) -> Any:
    """A copy of `values` in the library and on the device of `like`. If `transposed`, its columns are contiguous."""
    order = [*range(values.ndim)]
    return like.library.deliver(_copied(values, like, [*order[:-2], *order[:-3:-1]] if transposed else order))


def _copied(values: NDArray, like: Array, order: Sequence[int]) -> Array:
    copy = like.library.empty(Layout.dense(values.shape, values.dtype, order), like.device)
    if copy.host is not None:
        copy.host[...] = values
    elif values.size and (device := like.device) is not None:
        dense = np.ascontiguousarray(values.transpose(order))
        get_gpu(device).copy(copy.address, dense.ctypes.data, dense.nbytes, like.library.current_stream(device))
    return copy


def without_gaps(array: Array) -> Array:
    """A dense copy of a thin slice of a huge array, so that its gaps need not go to the GPU. Else the array itself."""
    sparse = array.host is not None and len(array.layout.span) > 4 * array.layout.size + 2**16
    if not sparse:
        return array
    copy = NUMPY.describe(np.array(array.host), "a copy")
    return replace(copy, layout=replace(array.layout, strides=copy.layout.strides, alignment=copy.layout.alignment))


def _mirror(arrays: Sequence[Array], gpu: Gpu | None, copy_of: LastingCopy = lambda _: None) -> list[Array]:
    """Copies on `gpu`, or on the host, that keep the arrays' strides, their alignment, and their overlaps."""
    copies = list(arrays)
    for positions, span in overlapping_groups(arrays):
        first = arrays[positions[0]]
        padding = (first.offset + span.start - first.address) % BASE_ALIGNMENT
        memory: object
        if gpu is None:
            memory = np.empty(padding + len(span), np.uint8)
            base = memory.ctypes.data
        elif lasting := [*filter(None, (copy_of(arrays[position]) for position in positions))]:
            memory, base = lasting[0][0], lasting[0][1] + span.start - padding
        else:
            memory = gpu.allocate(padding + len(span), DEFAULT_STREAM)
            base = memory.address
        for position in positions:
            array = arrays[position]
            offset = padding + array.address - span.start
            layout, host = replace(array.layout, alignment=alignment_of(offset)), None
            if isinstance(memory, np.ndarray):
                host = np.ndarray(layout.shape, layout.dtype, memory, offset, layout.byte_strides)
            device = None if gpu is None else gpu.index
            copies[position] = Array(layout, base + offset, NUMPY, memory, device, host, offset, array.writable)
        if span:
            via = gpu or get_gpu(first.device)
            via.copy(base + padding, span.start, len(span), first.library.current_stream(via.index))
    return copies


def overlapping_groups(arrays: Sequence[Array]) -> list[tuple[list[int], range]]:
    """The positions of arrays whose bytes overlap, with the addresses that they cover together."""
    spans = {at: array.byte_span for at, array in enumerate(arrays) if not isinstance(array.layout, Scalar)}
    groups: list[tuple[list[int], range]] = []
    for position, span in sorted(spans.items(), key=lambda item: item[1].start):
        if groups and span.start < groups[-1][1].stop:
            positions, covered = groups.pop()
            groups.append(([*positions, position], range(covered.start, max(covered.stop, span.stop))))
        else:
            groups.append(([position], span))
    return groups
