"""Repeating a user's launch on a GPU at once. Its checks take a hundred microseconds, and the launch takes four.

A launch can be repeated with other numbers, and with other dense arrays of the same types. Each of its values has a
*reader*, which gives what to pack for it, or None if the value calls for the full checks.
"""

import ctypes
import itertools
import operator
import struct
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from workbench.core.dtypes import BOOL, F32, F64
from workbench.core.launch import Geometry
from workbench.core.signature import Buffer, Bytes, Type
from workbench.gpu.device import Gpu
from workbench.runtime.code import Code
from workbench.runtime.roles import roles_of
from workbench.runtime.runs import Run

MAX_KEYS = 4096  # for each kernel and thread
MAX_ALIKE = 16  # repeats under one key

Reader = Callable[[Any], Any]
Repeat = Callable[[Sequence[Any]], Run | None]


class Issued(NamedTuple):
    """A launch that has passed every check."""

    code: Code
    geometry: Geometry
    gpu: Gpu
    types: Sequence[Type]
    arguments: Sequence[Bytes]


class Repeats(threading.local):
    """The launches of one kernel that this thread can repeat. A key must hold the types of the values."""

    def __init__(self) -> None:
        self.known: dict[Hashable, list[Repeat]] = {}

    def run(self, key: Hashable, values: Sequence[Any]) -> Run | None:
        try:
            for repeat in self.known.get(key, ()):
                if run := repeat(values):
                    return run
        except TypeError:  # The key holds a list or an array.
            pass
        return None

    def is_wanted(self, key: Hashable) -> bool:
        """Preparing a repeat costs as much as a launch, so a key's first launch only leaves a note."""
        try:
            is_known = key in self.known
        except TypeError:
            return False
        if not is_known:
            if len(self.known) >= MAX_KEYS:
                self.known.clear()
            self.known[key] = []
        return is_known

    def add(self, key: Hashable, repeat: Repeat | None) -> None:
        self.known[key] = [*filter(None, [repeat]), *self.known[key]][:MAX_ALIKE]


def repeat_of(
    issued: Issued,
    run: Run,
    values: Sequence[Any],
    places: Sequence[int | None],
    is_current: Callable[[], bool] | None = None,
    traits: Callable[[int], Hashable] | None = None,
) -> Repeat | None:
    """None if some value cannot be read quickly.

    places: for each argument, its position among the values, or None if it is always the same. Each other value must
        stay as it is.
    is_current: is asked before each repeat.
    traits: what the compiler has assumed of an integer.
    """
    by_place = dict(zip(places, zip(issued.types, issued.arguments, strict=True), strict=True))
    found = [_field(x, *by_place[at], traits) if at in by_place else _constant(x) for at, x in enumerate(values)]
    fields, buffers = [*filter(None, found)], {at: [*x.buffers()] for at, (_, x) in by_place.items()}
    libraries = {buffer.array.library for each in buffers.values() for buffer in each}
    is_fixed = not any(
        x.addresses or x.tensor_maps for at, x in zip(places, issued.arguments, strict=True) if at is None
    )
    if len(fields) < len(values) or len(libraries) != 1 or not is_fixed:
        return None
    (library,), roles = libraries, roles_of(issued.code.pointer_uses, issued.arguments)
    written = [at for at, each in buffers.items() if at is not None and not roles.written.isdisjoint(each)]
    readers, layout = [reader for reader, _ in fields], struct.Struct("=" + "".join(form for _, form in fields))
    packed, offsets = (
        (ctypes.c_char * layout.size)(),
        [0, *itertools.accumulate(struct.calcsize(f"={x}") for _, x in fields)],
    )
    fixed = [(ctypes.c_char * len(x.data)).from_buffer_copy(x.data) for x in issued.arguments]
    addresses = [
        ctypes.addressof(own) if at is None else ctypes.addressof(packed) + offsets[at]
        for at, own in zip(places, fixed, strict=True)
    ]
    issue = issued.code.module.on(issued.gpu).launcher(issued.code.symbol, issued.geometry, addresses, (packed, fixed))
    pack, call, device = layout.pack_into, operator.call, issued.gpu.index
    current_stream, mark_written = library.current_stream, library.mark_written

    def repeat(values: Sequence[Any]) -> Run | None:
        if is_current and not is_current():
            return None
        try:
            pack(packed, 0, *map(call, readers, values))
        except (struct.error, OverflowError):
            return None
        issue(current_stream(device))
        for at in written:
            mark_written(values[at])
        return run

    return repeat


def _constant(value: Any) -> tuple[Reader, str] | None:
    if not (isinstance(value, int | float | str | np.number | None) or type(value).__name__ == "dtype"):
        return None
    return lambda other: 0 if other is value or (other == value and repr(other) == repr(value)) else None, "B"


def _field(
    value: Any, declared: Type, argument: Bytes, traits: Callable[[int], Hashable] | None
) -> tuple[Reader, str] | None:
    """A value's reader, and its format for the struct module."""
    if argument.tensor_maps or isinstance(value, tuple | list):
        return None
    if argument.addresses:
        ((_, buffer),) = argument.addresses
        is_plain = isinstance(buffer, Buffer) and buffer.array.owner is value and buffer.array.device is not None
        reader = buffer.array.library.address_reader(value) if is_plain and isinstance(buffer, Buffer) else None
        return reader and (reader, "Q")
    if isinstance(value, int | np.integer) and declared.kind in ("integer", "word") and declared.dtype != BOOL:
        form = " bh i   q"[declared.size]
        form = form.upper() if declared.dtype is not None and declared.dtype.kind == "u" else form
        if not traits:
            return operator.index, form
        assumed = traits(int(value))
        return lambda other: other if traits(int(other)) == assumed else None, form
    if type(value) is float and declared.dtype is not None and declared.dtype in (F32, F64):
        return float, "f" if declared.dtype == F32 else "d"
    if isinstance(value, np.floating) and declared.dtype is not None and declared.dtype == value.dtype and not traits:
        return operator.methodcaller("tobytes"), f"{declared.size}s"
    data, constant = bytes(argument.data), _constant(value)
    return constant and (lambda other: None if constant[0](other) is None else data, f"{len(data)}s")
