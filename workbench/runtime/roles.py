"""What a kernel does with each array of one launch: the analysis of its PTX, applied to the arguments."""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from workbench.core.dtypes import I64, U64
from workbench.core.signature import Buffer, Bytes
from workbench.core.tensor_maps import DESCRIPTOR
from workbench.emulator.ptx.pointers import COMPUTED, ON_CHIP, VARIABLES, PointerUses, loaded_through

Buffers = frozenset[Buffer]


class Roles(NamedTuple):
    written: Buffers = frozenset()  # The kernel surely has a store to each, though perhaps under a guard.
    may_be_written: Buffers = frozenset()  # The address of a store may derive from each.
    stored: Buffers = frozenset()  # Their addresses may outlast the launch.
    related: Buffers = frozenset()  # Their addresses are compared or subtracted among themselves.
    tested: Buffers = frozenset()  # Their addresses are compared with values from memory, or with integer parameters.
    named_by_host: Buffers = frozenset()  # those of `tested` whose host addresses are among the arguments
    stores_pointers: bool = False
    follows_pointers: bool = False  # It may reach memory that is not among its arguments.


class _Pointer(NamedTuple):
    """An address among the arguments, or a table of them, with the mask of the values that derive from it."""

    mask: int
    buffers: Buffers


def roles_of(uses: PointerUses, arguments: Sequence[Bytes]) -> Roles:
    if not uses.origins and not uses.accessed:
        return Roles()
    pointers = [
        pointer for position, argument in enumerate(arguments) for pointer in _pointers(uses, position, argument)
    ]
    known = functools.reduce(operator.or_, (pointer.mask for pointer in pointers), VARIABLES | ON_CHIP)

    @functools.cache
    def among(mask: int) -> frozenset[_Pointer]:
        return frozenset(pointer for pointer in pointers if pointer.mask & mask)

    # Distinct addresses suffice to compare the arguments as they were passed. Any arithmetic needs true distances.
    measured = [(a, b) for a, b in uses.compared if (a | b) & COMPUTED] + [*uses.added]
    related = [x for a, b in measured if among(a) and among(b) and among(a) != among(b) for x in among(a | b)]
    pairs = [pair for a, b in uses.compared for pair in ((a, b), (b, a))]
    tested = _buffers(x for a, b in pairs if b & ~(known | COMPUTED) and not among(b) for x in among(a))
    lasting = [value for to, value in uses.stored if not (among(to) and all(x.is_scratch for x in _buffers(among(to))))]
    stored = functools.reduce(operator.or_, lasting, 0) & ~COMPUTED
    return Roles(
        written=_buffers(x for mask in uses.written if len(among(mask)) == 1 for x in among(mask)),
        may_be_written=_buffers(among(functools.reduce(operator.or_, uses.written, 0))),
        stored=_buffers(among(stored)),
        related=_buffers(related),
        tested=tested,
        named_by_host=_named_by_host(tested, arguments) if tested else frozenset(),
        stores_pointers=bool(stored),
        follows_pointers=any(mask & loaded_through(mask) or not mask & known for mask in uses.accessed),
    )


def _buffers(pointers: Iterable[_Pointer]) -> Buffers:
    return frozenset().union(*(pointer.buffers for pointer in set(pointers)))


def _pointers(uses: PointerUses, position: int, argument: Bytes) -> Iterable[_Pointer]:
    origins = [(origin.loaded, bit) for origin, bit in uses.origins if origin.parameter == position]
    whole = sum(bit for loaded, bit in origins if loaded is None)

    def loads_of(at: int, size: int) -> int:
        direct = sum(bit for loaded, bit in origins if loaded and loaded.start < at + size and at < loaded.stop)
        return direct | loaded_through(whole)

    for at, buffer in argument.tensor_maps:
        yield _Pointer(loads_of(at, DESCRIPTOR.itemsize) | whole, frozenset([buffer]))
    for at, item in argument.addresses:
        if isinstance(item, Buffer):
            yield _Pointer(loads_of(at, 8), frozenset([item]))
        else:
            yield _Pointer(
                loaded_through(loads_of(at, 8)) | loads_of(at, 8) * bool(item.tensor_maps), frozenset(item.buffers())
            )


def _named_by_host(buffers: Buffers, arguments: Sequence[Bytes]) -> Buffers:
    """Those that an integer argument or a table of `data_ptr()` points into."""
    tables = [np.frombuffer(argument.data, U64, len(argument.data) // 8) for argument in arguments]
    hosts = [buffer.array.host for argument in arguments for buffer in argument.buffers()]
    tables += [host for host in hosts if host is not None and host.dtype in (I64, U64)]
    spans = {buffer: buffer.array.byte_span for buffer in buffers}
    return frozenset(
        x for x, span in spans.items() if any(((t >= span.start) & (t <= span.stop)).any() for t in tables)
    )
