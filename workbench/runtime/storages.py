"""What the devices remember of a host allocation between launches, for as long as its owner lives.

The record holds the owner weakly, so a launch never keeps an array alive.
"""

import weakref
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.core.layouts import Layout
from workbench.core.signature import Buffer
from workbench.emulator.machine.addresses import host_bytes
from workbench.emulator.machine.unwritten import Unwritten
from workbench.runtime.arrays.base import NUMPY, Array, Root, bytes_spanned

_by_start = weakref.WeakValueDictionary[int, "Storage"]()
_remembered: dict[object, "Storage"] = {}  # those that have something to tell a later launch


class Storage:
    def __init__(self, root: Root) -> None:
        self._key = key = object()
        self._owner, self._measure = weakref.ref(root.owner, lambda _: _remembered.pop(key, None)), root.measure
        self.span = root.measure(root.owner)
        self.unwritten = Unwritten(self.span)
        self.homes: dict[object, Any] = {}  # for each device: the allocation that gives it lasting addresses there
        self._published: dict[object, dict[tuple[int, Layout], Buffer]] = {}  # for each device

    def owner(self) -> Any:
        """None if the memory is gone, which is also so once torch has resized a storage."""
        owner = self._owner()
        if owner is None or self._measure(owner) != self.span:
            _remembered.pop(self._key, None)
            return None
        return owner

    def publish(self, device: object, buffer: Buffer) -> None:
        """A kernel may have stored this view's address, so later launches can reach the view."""
        array = replace(buffer.array, owner=None, host=None, library=NUMPY)
        self._published.setdefault(device, {})[array.address, array.layout] = replace(
            buffer, array=array, undefined=False
        )

    def published(self, device: object) -> list[Buffer]:
        if device not in self._published or (owner := self.owner()) is None:
            return []
        memory = host_bytes(self.span.start, len(self.span)) if self.span else np.empty(0, np.uint8)

        def revived(array: Array) -> Array:
            layout = array.layout
            host: Any = np.ndarray(
                layout.shape,
                layout.dtype,
                memory,
                (array.address - self.span.start) * bool(layout.size),
                layout.byte_strides,
            )
            host.flags.writeable = array.writable
            return replace(array, owner=_Revived(owner, self), host=host)

        return [replace(buffer, array=revived(buffer.array)) for buffer in list(self._published[device].values())]

    def settle(self) -> None:
        """Call it after a launch. A record with nothing to tell is dropped."""
        if self.unwritten or self._published:
            _remembered[self._key] = self
        else:
            _remembered.pop(self._key, None)


class _Revived:
    """The owner of a view that an earlier launch published. It keeps the memory alive for one launch."""

    def __init__(self, owner: Any, storage: Storage) -> None:
        self.owner, self.storage = owner, storage


def storage_of(array: Array, *, create: bool) -> Storage | None:
    """None for an array on a GPU, and for a copy whose bytes lie otherwise than the caller's."""
    if isinstance(array.owner, _Revived):
        return array.owner.storage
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


def published_on(device: object) -> list[Buffer]:
    """The live views whose addresses kernels may have stored on this device."""
    return [buffer for storage in list(_remembered.values()) for buffer in storage.published(device)]


def _covers(whole: range, part: range) -> bool:
    return whole.start <= part.start and part.stop <= whole.stop
