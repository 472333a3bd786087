"""Remembers what the latest emulated launch touched, since a dependent launch may start before that one has ended."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from workbench.core.signature import Buffer
from workbench.emulator.sanitizer.footprint import Footprint

if TYPE_CHECKING:
    from workbench.emulator.machine.memory import Region


@dataclass
class _Latest:
    footprint: Footprint
    memory: list[tuple[range, weakref.ref[Any]]]  # with its owners, since other arrays may get the same addresses


_latest = _Latest(Footprint(), [])


def remember(footprint: Footprint, buffers: Iterable[Buffer], variables: Iterable["Region"]) -> None:
    arrays = [buffer.array for buffer in buffers if footprint.pieces and buffer.array.original is None]
    memory = [(x.byte_span, weakref.ref(x.library.root_of(x).owner)) for x in arrays if x.callers is not None]
    memory += [(range(x.address, x.address + x.stop), weakref.ref(x)) for x in variables]
    _latest.footprint, _latest.memory = footprint, memory


def forget() -> None:
    """Says that the host has waited for the device."""
    remember(Footprint(), (), ())


def recall() -> Footprint:
    """The latest launch's footprint in the memory that is still there."""
    spans = [span for span, owner in _latest.memory if owner() is not None]
    pieces = _latest.footprint.pieces
    kept = (x for x in pieces if any(map(x.starts_in, spans)))
    return _latest.footprint._replace(pieces=tuple(kept))
