"""A launch's arrays on a device: their addresses, their poison, and what later launches must know of them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from workbench.core.dtypes import POISON, poison
from workbench.core.layouts import Layout
from workbench.core.signature import Buffer
from workbench.emulator.machine.addresses import host_bytes
from workbench.emulator.machine.unwritten import UnwrittenView
from workbench.gpu.device import Gpu
from workbench.gpu.driver import DEFAULT_STREAM, Allocation
from workbench.runtime.arrays.base import BASE_ALIGNMENT, Array, bytes_spanned
from workbench.runtime.roles import Roles
from workbench.runtime.storages import Storage, published_on, storage_of
from workbench.runtime.transfers import on_gpu, on_host, overlapping_groups

if TYPE_CHECKING:
    from workbench.emulator.device import EmulatedDevice
    from workbench.emulator.machine.memory import Region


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


def _homes(
    buffers: Sequence[Buffer], roles: Roles, device: object, reserve: Callable[[int], object]
) -> dict[Buffer, Storage]:
    """The storages of the arrays whose addresses must last, or must agree with those of other views."""
    homes = {}
    for buffer in buffers:
        needs_home = buffer in roles.stored or buffer in roles.related
        if buffer.array.original is None and (storage := storage_of(buffer.array, create=needs_home)):
            if needs_home and device not in storage.homes:
                storage.homes[device] = reserve(len(storage.span) + BASE_ALIGNMENT)
            if buffer in roles.stored:
                storage.publish(device, buffer)
                storage.settle()
            homes[buffer] = storage
    return {buffer: storage for buffer, storage in homes.items() if device in storage.homes}


def _to_home(storage: Storage, device: object, array: Array) -> int:
    """What to add to a host address to get its lasting address on the device, with the same alignment."""
    padding = (array.offset - array.address + storage.span.start) % BASE_ALIGNMENT
    return int(storage.homes[device].address) + padding - storage.span.start


@contextlib.contextmanager
def in_emulator(
    buffers: Sequence[Buffer], roles: Roles, device: "EmulatedDevice", *, checked: bool
) -> Iterator[Placement]:
    """Gives each array one of three kinds of address on the emulated device.

    Most get an address for this launch alone, far from all others, so that no overrun reaches a neighbour. An array
    whose address the kernel stores or compares gets its storage's lasting address, its *home*. One whose address the
    caller has passed as a number keeps that address.
    """
    is_on_gpu = any(buffer.array.device is not None for buffer in buffers)
    earlier = published_on(device) if roles.follows_pointers and not is_on_gpu else []
    homes = _homes([*buffers, *earlier], roles, device, lambda _: device.reserve())
    observed = roles.stored | roles.related | roles.tested
    as_given = observed if is_on_gpu else roles.named_by_host  # These keep the addresses that the caller knows.
    with on_cpu([*buffers, *earlier], checked=checked) as memory:
        addresses, mapped, at_home = dict[Buffer, int](), [], list(earlier)
        for group in memory.groups(buffers):
            region, housed = memory.region(*group), [x for x in group if x in homes and x in observed]
            if not as_given.isdisjoint(group):
                addresses |= {buffer: buffer.array.address for buffer in group}
                continue
            if housed:
                shift = _to_home(homes[housed[0]], device, housed[0].array)
                at_home += group
            else:
                shift = device.reserve().address + region.offset % BASE_ALIGNMENT - region.address
                mapped.append((region.address + shift, region))
            addresses |= {buffer: memory.arrays[buffer].address + shift for buffer in group}
        for group in memory.groups(at_home):
            region = memory.region(*group)
            shifts = {_to_home(homes[buffer], device, buffer.array) for buffer in group if buffer in homes}
            mapped += [(region.address + shift, region) for shift in shifts]
        if roles.follows_pointers or as_given:
            for group in memory.groups([*buffers, *earlier]):
                region = memory.region(*group)
                mapped.append((region.address + group[0].array.address - memory.arrays[group[0]].address, region))
        yield Placement(addresses, memory=mapped, earlier=earlier)


@contextlib.contextmanager
def in_gpu(buffers: Sequence[Buffer], roles: Roles, gpu: Gpu) -> Iterator[Placement]:
    """Host arrays are copied there and back. One whose address a kernel stores keeps its copy's address."""
    is_on_host = all(buffer.array.device is None for buffer in buffers)
    buffers = [*buffers, *(published_on(gpu) if roles.follows_pointers and is_on_host else ())]
    homes = _homes(buffers, roles, gpu, lambda size: gpu.allocate(size, DEFAULT_STREAM))
    storages = {id(buffer.array): storage for buffer, storage in homes.items()}

    def home_of(array: Array) -> tuple[Allocation, int] | None:
        return (storage.homes[gpu], _to_home(storage, gpu, array)) if (storage := storages.get(id(array))) else None

    arrays = {buffer: buffer.array for buffer in buffers}
    written = [position for position, x in enumerate(buffers) if x.array.writable or x in roles.written]
    with _poisoned(arrays, followed=False), on_gpu([*arrays.values()], written, gpu, home_of) as (local, stream):
        for buffer, array in arrays.items():
            if buffer.undefined and not is_on_host and len(buffer.layout.span) == buffer.layout.size > 0:
                gpu.fill(array.byte_span.start, POISON, len(array.byte_span), stream)
        yield Placement({buffer: array.address for buffer, array in zip(buffers, local, strict=True)}, stream)
        for buffer, array in arrays.items():
            if buffer.undefined or (buffer in roles.written and array.writable and not is_on_host):
                array.mark_written()
