"""A launch's arrays on a device: their addresses, their poison, and what later launches must know of them."""

import collections
import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from workbench.core.dtypes import POISON, NDArray, poison
from workbench.core.layouts import Layout
from workbench.core.signature import Buffer
from workbench.emulator.machine.addresses import FIRST_ALLOCATION, NUMBER_SHIFT, base_address, host_bytes
from workbench.emulator.machine.unwritten import UnwrittenView
from workbench.gpu.device import Gpu
from workbench.gpu.driver import DEFAULT_STREAM
from workbench.runtime.arrays.base import BASE_ALIGNMENT, Array, bytes_spanned
from workbench.runtime.roles import Roles
from workbench.runtime.storages import Home, Storage, homes_on, storage_of
from workbench.runtime.transfers import on_gpu, on_host, overlapping_groups

if TYPE_CHECKING:
    from workbench.emulator.device import EmulatedDevice
    from workbench.emulator.machine.memory import Region

_FEW_HOMES = 32  # Mapping this many takes about as long as a small launch.


class Placement(NamedTuple):
    addresses: dict[Buffer, int]  # of each array's element 0, on the device
    stream: int = DEFAULT_STREAM
    memory: Sequence[tuple[int, "Region"]] = ()  # what the emulated device may reach, at its addresses
    earlier: Sequence[Buffer] = ()  # arrays of earlier launches that are among those


@contextlib.contextmanager
def _poisoned(arrays: dict[Buffer, Array], *, followed: bool) -> Iterator[dict[Buffer, UnwrittenView]]:
    """Poisons each `wb.Out` on the host, and gives the marks of the arrays that have undefined bytes.

    followed: the sanitizer will clear the marks of all that the kernel writes.
    """
    found = {buffer: storage_of(array, create=buffer.undefined) for buffer, array in arrays.items()}
    known = [(x, storage, data) for x, storage in found.items() if storage and (data := arrays[x].callers) is not None]
    for _, storage, data in known:
        storage.unwritten.update(bytes_spanned(data))
    for buffer, storage, data in known:
        if buffer.undefined and (host := arrays[buffer].host) is not None:
            poison(host)
            storage.unwritten.mark(data.ctypes.data, arrays[buffer].layout)
    exact = False
    try:
        yield {
            buffer: UnwrittenView(storage.unwritten, data.ctypes.data - arrays[buffer].address)
            for buffer, storage, data in known
            if storage.unwritten.has_marks(bytes_spanned(data))
        }
        exact = followed
    finally:
        for _, storage, data in known:
            storage.unwritten.update(bytes_spanned(data), exact=exact)
            storage.settle()


class HostMemory:
    """A launch's arrays on the host. It makes the bounded regions through which either CPU backend reaches them."""

    def __init__(self, arrays: dict[Buffer, Array], unwritten: dict[Buffer, UnwrittenView]) -> None:
        self.arrays, self._unwritten = arrays, unwritten
        self.regions: dict[tuple[Buffer, ...], Region] = {}

    def region(self, *buffers: Buffer) -> "Region":
        """The region of one array. Arrays that overlap share one, so that their pointers can be compared."""
        from workbench.emulator.machine.memory import Region

        if buffers not in self.regions:
            members = [self.arrays[buffer] for buffer in buffers]
            first, name = max(members, key=lambda array: array.writable), buffers[0].name
            assert first.host is not None
            if all((array.address, array.layout) == (first.address, first.layout) for array in members):
                region = Region.of_array(
                    name, first.host, first.layout, first.offset, check_gaps=all(x.checks_gaps for x in buffers)
                )
            else:
                start = min(array.byte_span.start for array in members)
                host = host_bytes(start, max(array.byte_span.stop for array in members) - start)
                host.flags.writeable = first.writable
                name, offset = (
                    " and ".join(dict.fromkeys(x.name for x in buffers)),
                    first.offset + start - first.address,
                )
                region = Region.of_array(name, host, Layout.dense(host.shape, host.dtype), offset)
                region.untyped = True
            region.is_out = any(buffer.undefined for buffer in buffers)
            region.unwritten = next((self._unwritten[x] for x in buffers if x in self._unwritten), None)
            self.regions[buffers] = region
        return self.regions[buffers]

    def groups(self, buffers: Sequence[Buffer]) -> list[tuple[Buffer, ...]]:
        if len(buffers) == 1:
            return [(buffers[0],)]
        arrays = [self.arrays[buffer] for buffer in buffers]
        return [tuple(buffers[position] for position in positions) for positions, _ in overlapping_groups(arrays)]


@contextlib.contextmanager
def on_cpu(buffers: Sequence[Buffer], *, checked: bool) -> Iterator[HostMemory]:
    """Brings the arrays to the host. Afterwards those that the kernel has stored to count as written, and no others."""
    written: list[int] = []
    with on_host([buffer.array for buffer in buffers], written) as local:
        arrays = dict(zip(buffers, local, strict=True))
        with _poisoned(arrays, followed=checked) as unwritten:
            memory = HostMemory(arrays, unwritten)
            try:
                yield memory
            finally:
                stored = {buffer for group, region in memory.regions.items() if region.written for buffer in group}
                for position, buffer in enumerate(buffers):
                    if buffer.array.writable and (buffer.undefined or buffer in stored):
                        written.append(position)
                        buffer.array.mark_written()
    for position in written:
        buffers[position].array.refuse_hidden_copy(buffers[position].name)


def _reachable(homes: Mapping[int, Home], memories: Iterable[NDArray]) -> dict[Buffer, Any]:
    """The views that earlier launches have published, each with its allocation.

    If there are many, this takes only those that `memories` point to, directly or through other such views.
    """
    if len(homes) <= _FEW_HOMES:
        return {view: home.allocation for home in list(homes.values()) for view in home.revived()}
    reached, due, seen = dict[Buffer, Any](), list(memories), set[int]()
    while due:
        span = bytes_spanned(due.pop())
        halves = host_bytes(span.start, len(span))[-span.start % 4 :] if span else np.empty(0, np.uint8)
        numbers = halves[: len(halves) & -4].view(np.uint32) >> NUMBER_SHIFT - 32
        for number in set(np.unique(numbers[numbers >= FIRST_ALLOCATION]).tolist()) - seen:
            seen.add(number)
            if home := homes.get(base_address(number)):
                reached |= dict.fromkeys(views := home.revived(), home.allocation)
                due += [view.array.host for view in views]
    return reached


@contextlib.contextmanager
def in_emulator(
    buffers: Sequence[Buffer], roles: Roles, device: "EmulatedDevice", others: Iterable[NDArray], *, checked: bool
) -> Iterator[Placement]:
    """Gives each array an allocation of its own, far from all others, so that no overrun reaches a neighbour.

    The allocation outlasts the launch if the kernel stores the array's address. Views of one array share an allocation
    if the kernel measures the distance between them. An array whose address the caller has passed as a number keeps
    that address instead. `others` is the memory beside the arrays in which the kernel may find pointers.
    """
    is_on_gpu = any(buffer.array.device is not None for buffer in buffers)
    hosts = itertools.chain(others, (buffer.array.host for buffer in buffers))
    earlier = _reachable(homes_on(device), hosts) if roles.follows_pointers and not is_on_gpu else {}
    observed = roles.stored | roles.related | roles.tested
    as_given = observed if is_on_gpu else roles.named_by_host
    with on_cpu([*buffers, *earlier], checked=checked) as memory:
        addresses, shared, mapped = dict[Buffer, int](), dict[int, Any](), []
        members = collections.defaultdict[Any, list[Buffer]](list)  # of each allocation
        for view, allocation in earlier.items():
            members[allocation].append(view)
        for group in memory.groups(buffers):
            region = memory.region(*group)
            region.may_be_written = not roles.may_be_written.isdisjoint(group)
            if roles.follows_pointers or as_given:
                to_given = group[0].array.address - memory.arrays[group[0]].address
                mapped.append((region.address + to_given, region))
            if not as_given.isdisjoint(group):
                addresses |= {buffer: buffer.array.address for buffer in group}
                continue
            allocation = device.reserve() if observed.isdisjoint(group) else _lasting(group, roles, device, shared)
            members[allocation] += group
            shift = allocation.address + region.offset - region.address
            addresses |= {buffer: memory.arrays[buffer].address + shift for buffer in group}
        for allocation, together in members.items():
            regions = (memory.region(*group) for group in memory.groups(together))
            mapped += [(allocation.address + region.offset, region) for region in regions]
        yield Placement(addresses, memory=mapped, earlier=list(earlier))


def _lasting(group: Sequence[Buffer], roles: Roles, device: "EmulatedDevice", shared: dict[int, Any]) -> Any:
    """The allocation for arrays that overlap, and whose address the kernel stores or compares.

    `shared` has this launch's allocations for views that must keep their distance, by the start of their storage.
    """
    array, stored = group[0].array, [buffer for buffer in group if buffer in roles.stored]
    storage = storage_of(array, create=bool(stored)) if array.original is None else None
    allocation = storage and storage.allocation_of(device, array, or_any=not roles.tested.isdisjoint(group))
    allocation = allocation or device.reserve()
    if not roles.related.isdisjoint(group):
        allocation = shared.setdefault(array.address - array.offset, allocation)
    for buffer in stored:
        if buffer.array.original is None and (own := storage_of(buffer.array, create=True)):
            own.publish(device, buffer, allocation)
    return allocation


@contextlib.contextmanager
def in_gpu(buffers: Sequence[Buffer], roles: Roles, gpu: Gpu) -> Iterator[Placement]:
    """Host arrays are copied there and back. One whose address a kernel stores keeps its copy's address."""
    is_on_host = all(buffer.array.device is None for buffer in buffers)
    if roles.follows_pointers and is_on_host:
        buffers = [*buffers, *(view for home in list(homes_on(gpu).values()) for view in home.revived())]
    copies = {id(buffer.array): _lasting_copy(buffer, roles, gpu) for buffer in buffers if is_on_host}
    arrays = {buffer: buffer.array for buffer in buffers}
    written = [position for position, x in enumerate(buffers) if x.array.writable or x in roles.written]
    sent = on_gpu([*arrays.values()], written, gpu, lambda array: copies[id(array)])
    with _poisoned(arrays, followed=False), sent as (local, stream):
        for buffer, array in arrays.items():
            if buffer.undefined and not is_on_host and len(buffer.layout.span) == buffer.layout.size > 0:
                gpu.fill(array.byte_span.start, POISON, len(array.byte_span), stream)
        yield Placement({buffer: array.address for buffer, array in zip(buffers, local, strict=True)}, stream)
        for buffer, array in arrays.items():
            if buffer.undefined or (buffer in roles.written and array.writable and not is_on_host):
                array.mark_written()


def _lasting_copy(buffer: Buffer, roles: Roles, gpu: Gpu) -> tuple[Storage, int] | None:
    """If a host array's storage has or needs a copy on the GPU: the storage, and the shift from it to that copy."""
    array, is_needed = buffer.array, buffer in roles.stored or buffer in roles.related
    if array.original is not None or not (storage := storage_of(array, create=is_needed)):
        return None
    if is_needed and gpu not in storage.gpu_copies:
        storage.gpu_copies[gpu] = gpu.allocate(len(storage.span) + BASE_ALIGNMENT, DEFAULT_STREAM)
    if not (allocation := storage.gpu_copies.get(gpu)):
        return None
    if buffer in roles.stored:
        storage.publish(gpu, buffer, allocation)
    padding = (array.offset - array.address + storage.span.start) % BASE_ALIGNMENT
    return storage, allocation.address + padding - storage.span.start
