"""What the devices remember of a host allocation between launches, for as long as its owner lives.

The record holds the owner weakly, so a launch never keeps an array alive.
"""

import collections
import contextlib
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from workbench.core.dtypes import poison
from workbench.core.layouts import Layout
from workbench.core.signature import Buffer
from workbench.emulator.machine.addresses import host_bytes
from workbench.emulator.machine.unwritten import Unwritten
from workbench.runtime.arrays.base import NUMPY, Array, KeptAlive, Root, bytes_spanned

_by_start = weakref.WeakValueDictionary[int, "Storage"]()
_homes = collections.defaultdict[object, weakref.WeakValueDictionary[int, "Home"]](weakref.WeakValueDictionary)
_remembered: dict[object, "Storage"] = {}  # those that have something to tell a later launch


class Storage:
    def __init__(self, root: Root) -> None:
        self._key = key = object()
        self._owner, self._measure = weakref.ref(root.owner, lambda _: _remembered.pop(key, None)), root.measure
        self.span = root.measure(root.owner)
        self.unwritten = Unwritten(self.span)
        self.gpu_copies: dict[object, Any] = {}  # For each GPU, the allocation that holds a lasting copy.
        self._homes: dict[object, dict[int, Home]] = {}  # by device and address
        self._latest: dict[tuple[object, ...], Any] = {}

    def owner(self) -> Any:
        """None if the memory is gone, which is also so once torch has resized a storage."""
        owner = self._owner()
        if owner is None or self._measure(owner) != self.span:
            _remembered.pop(self._key, None)
            return None
        return owner

    def publish(self, device: object, buffer: Buffer, allocation: Any) -> None:
        """A kernel may have stored this view's address, which lies in `allocation`. Later launches reach it there."""
        array = replace(buffer.array, owner=None, host=None, library=NUMPY)
        homes = self._homes.setdefault(device, {})
        if allocation.address not in homes:
            homes[allocation.address] = _homes[device][allocation.address] = Home(weakref.ref(self), allocation, {})
        view = replace(buffer, array=array, undefined=False, wrapper=None)
        homes[allocation.address].views[array.address, array.layout] = view
        self._latest[device, array.address, array.layout] = self._latest[device,] = allocation
        self.settle()

    def allocation_of(self, device: object, array: Array, *, or_any: bool) -> Any:
        """Where this view was last published; failing that, with `or_any`, where any view was. Else None."""
        return self._latest.get((device, array.address, array.layout)) or (
            self._latest.get((device,)) if or_any else None
        )

    def settle(self) -> None:
        """After a launch, keeps this record only if it has undefined bytes or a home."""
        if self.unwritten or self._homes:
            _remembered[self._key] = self
        else:
            _remembered.pop(self._key, None)


@dataclass(eq=False)
class Home:
    """A lasting range of device addresses, with the views of one storage whose addresses there a kernel has stored."""

    storage: weakref.ref[Storage]
    allocation: Any
    views: dict[tuple[int, Layout], Buffer]  # without their memory

    def revived(self) -> list[Buffer]:
        """The views with their memory, if that is still there."""
        if (storage := self.storage()) is None or (owner := storage.owner()) is None:
            return []
        memory = host_bytes(storage.span.start, len(storage.span)) if storage.span else np.empty(0, np.uint8)

        def with_memory(array: Array) -> Array:
            layout, start = array.layout, (array.address - storage.span.start) * bool(array.layout.size)
            host: Any = np.ndarray(layout.shape, layout.dtype, memory, start, layout.byte_strides)
            host.flags.writeable = array.writable
            return replace(array, owner=KeptAlive(owner, storage), host=host)

        return [replace(view, array=with_memory(view.array)) for view in list(self.views.values())]


def storage_of(array: Array, *, create: bool) -> Storage | None:
    """None for an array on a GPU, and for a copy whose bytes lie otherwise than the caller's."""
    if isinstance(array.owner, KeptAlive):
        known: Storage | None = array.owner.storage
        return known
    data = array.callers
    if data is None or not (create or _by_start) or not (array.original is None or data.flags.c_contiguous):
        return None
    root, span = array.library.root_of(array), bytes_spanned(data)
    if not _covers(whole := root.measure(root.owner), span):  # as_strided can reach past its base.
        root, whole = Root(data, bytes_spanned), span
    if (known := _by_start.get(whole.start)) and _covers(known.span, span) and known.owner() is not None:
        return known
    if create:
        _by_start[whole.start] = known = Storage(root)
        return known
    return None


def homes_on(device: object) -> Mapping[int, Home]:
    """Returns the homes on a device, keyed by their addresses."""
    return _homes[device]


def _covers(whole: range, part: range) -> bool:
    return whole.start <= part.start and part.stop <= whole.stop


def make_undefined(array: Array) -> None:
    """Poisons a new host array, which then counts as unwritten until a kernel or the host writes it."""
    if array.host is not None and array.layout.size and (storage := storage_of(array, create=True)):
        poison(array.host)
        storage.unwritten.mark(array.address, array.layout)
        storage.unwritten.update(array.byte_span, exact=True)
        storage.settle()


@contextlib.contextmanager
def overwriting(to: Array, source: Array | None = None) -> Iterator[None]:
    """Wraps the host's write of a run of bytes. They become defined, unless they copy undefined ones from `source`."""
    undefined, size = np.zeros(0, bool), to.layout.size
    if source and (origin := storage_of(source, create=False)) and origin.unwritten:
        origin.unwritten.update(source.byte_span)
        undefined = origin.unwritten.flags(source.address, size)
    if not (storage := storage_of(to, create=bool(undefined.any()))):
        yield
        return
    storage.unwritten.update(to.byte_span)
    yield
    storage.unwritten.clear(to.address, np.broadcast_to(True, size))
    storage.unwritten.mark_where(to.address, undefined)
    storage.unwritten.update(to.byte_span, exact=True)
    storage.settle()
