"""Bulk and tensor copies, which run in Python.

Issuing one only queues it. A copy that signals an mbarrier happens when no warp can run, and one in a bulk group at
the wait that covers it, so a missing wait reads stale data. What is left happens when the block ends.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from workbench.emulator.arithmetic.atomics import atomic_update
from workbench.emulator.arithmetic.meaning import held_as
from workbench.emulator.machine.events import state as m
from workbench.emulator.machine.mbarriers import complete_bytes
from workbench.emulator.machine.memory import read_modify_write
from workbench.emulator.ptx.instructions.memory import ATOMICS, without_cache_policy
from workbench.emulator.ptx.instructions.registry import instruction
from workbench.emulator.ptx.operation import ORDERINGS, SCOPES, SPACES, Operation
from workbench.emulator.ptx.stop import Stop
from workbench.emulator.ptx.syntax import TYPES, Address, Operand
from workbench.emulator.ptx.vm import state as s
from workbench.plan.dtypes import I32, U32, U64, DType, NDArray, bits_type
from workbench.plan.tensor_maps import DESCRIPTOR, ELEMENT_TYPES, MAX_BOX, swizzled

_SIGNALS, _GROUP = "mbarrier::complete_tx::bytes", "bulk_group"
_U16, _PIECE = TYPES["u16"], np.dtype("V16")


class _Pointer(NamedTuple):
    slot: int
    displacement: int
    space: int

    def value(self, stop: Stop, lane: int, rank: int | None = None) -> int:
        """With `rank`, the same place in that block of the cluster."""
        address = stop.read(self.slot, U64, lane) + self.displacement
        address %= 2**32 if self.space in (s.IN_SHARED, s.IN_CLUSTER) else 2**64
        return address if rank is None else address % 2**s.RANK_SHIFT | rank << s.RANK_SHIFT

    def memory(
        self, stop: Stop, lane: int, size: int, alignment: int, *, write: bool, rank: int | None = None
    ) -> NDArray:
        return stop.memory(lane, self.value(stop, lane, rank), size, alignment, self.space, write=write)


def _pointer(op: Operation, operand: Operand, space: int) -> _Pointer:
    return _Pointer(*op.wide_address(operand), space)


class _Copy(NamedTuple):
    carry_out: Callable[[], None]
    size: int
    pieces: Callable[
        [], tuple[NDArray, NDArray, int]
    ]  # the host addresses of their targets and sources, and their size


# What one lane asks for, towards a block of the cluster or its own.
Transfer = Callable[[Stop, int, int | None], _Copy]


def _queue(op: Operation, transfer: Transfer, signals: bool, how: int, rest: list[Operand]) -> None:
    space = s.IN_CLUSTER if "shared::cluster" in op.instruction.opcode else s.IN_SHARED
    barrier = _pointer(op, rest[0], space) if signals else None
    ranks = op.source(rest[1], _U16) if len(rest) > 1 else None

    def issue(stop: Stop) -> None:
        for lane in stop.lanes:
            chosen = None if ranks is None else stop.read(ranks, _U16, lane)
            for rank in [None] if chosen is None else [rank for rank in range(16) if chosen >> rank & 1]:
                copy = transfer(stop, lane, rank)
                word = barrier.memory(stop, lane, 8, 8, write=True, rank=rank) if barrier else None
                finish = _started(stop, lane, copy, how, word)
                stop.when_idle(finish) if barrier else stop.bulk_groups(lane)[-1].append(finish)

    op.in_python(issue)


def _started(stop: Stop, lane: int, copy: _Copy, how: int, barrier: NDArray | None) -> Callable[[], None]:
    """What finishes the copy."""
    pieces = copy.pieces() if stop.watched else None
    if pieces:
        stop.tell_copy(lane, *pieces, how | m.PENDING)
    if pieces and barrier is not None:
        stop.tell_mbarrier(m.ARRIVE, barrier)  # whoever waits for the copy is ordered after what came before it

    def finish() -> None:
        if pieces and barrier is not None:
            stop.tell_mbarrier(m.SIGNAL, barrier)
        if pieces:
            stop.tell_copy(lane, *pieces, how | m.COMPLETES | m.BY_SIGNAL * (barrier is not None))
        copy.carry_out()
        if barrier is not None and not complete_bytes(barrier.ctypes.data, copy.size):
            raise stop.fault(
                "uninitialized", "this copy's mbarrier is not initialised, or counts too many bytes.", lane
            )

    return finish


def _how(source_space: int, reduction: str | None) -> int:
    return m.FROM_SHARED * (source_space != s.IN_GLOBAL) | (m.STRONG | m.ATOMIC) * bool(reduction)


def _modifiers(op: Operation, count: int) -> tuple[int, int, bool, str | None, list[Operand]]:
    """The target's space, the source's, whether it signals, its reduction, and its operands."""
    to, source = (SPACES[op.choice(("global", "shared::cta", "shared::cluster"))] for _ in range(2))
    signals = op.choice((_SIGNALS, _GROUP)) == _SIGNALS
    if signals == (to == s.IN_GLOBAL) or to == source:
        op.fail("a copy to shared memory signals an mbarrier, and one from there to global memory joins a bulk group")
    reduction = op.choice(ATOMICS[:8]) if "reduce" in op.name else None
    return (
        to,
        source,
        signals,
        reduction,
        without_cache_policy(op, count + signals + (signals and op.flag("multicast::cluster"))),
    )


def _combine(stop: Stop, lane: int, reduction: str | None, dtype: DType) -> Callable[[NDArray, NDArray], None]:
    """Writes, or reduces, the second array into the first."""
    if reduction is None:
        return np.copyto
    try:
        update = read_modify_write(atomic_update(reduction, dtype, in_global_memory=False))
    except TypeError as error:
        raise stop.fault("trap", str(error), lane) from None

    def reduce(target: NDArray, values: NDArray) -> None:
        old, operand = (np.array(side).view(held_as(dtype)).ravel() for side in (target, values))
        update(old.ctypes.data + np.arange(len(old)) * dtype.itemsize, operand, operand, np.empty_like(old))
        target[...] = old.view(target.dtype).reshape(target.shape)

    return reduce


@instruction("cp.async.bulk", "cp.reduce.async.bulk")
def copy(op: Operation) -> None:
    to_space, source_space, signals, reduction, (to_at, source_at, size_in, *rest) = _modifiers(op, 3)
    op.ignore("noftz")
    dtype = (
        TYPES[op.type(("f16", "bf16", "f32", "f64", "b32", "b64", "u32", "s32", "u64", "s64"))] if reduction else U32
    )
    to, source, size_slot = (
        _pointer(op, to_at, to_space),
        _pointer(op, source_at, source_space),
        op.source(size_in, U32),
    )
    op.unit.features |= {"ordered"} if reduction else set()

    def transfer(stop: Stop, lane: int, rank: int | None) -> _Copy:
        if (size := stop.read(size_slot, U32, lane)) % 16:
            raise stop.fault("misaligned", f"a bulk copy of {size} bytes, which is not a multiple of 16.", lane)
        target, values = (
            to.memory(stop, lane, size, 16, write=True, rank=rank),
            source.memory(stop, lane, size, 16, write=False),
        )
        combine = _combine(stop, lane, reduction, dtype)

        def pieces() -> tuple[NDArray, NDArray, int]:
            offsets = np.arange(0, size, 16)
            return target.ctypes.data + offsets, values.ctypes.data + offsets, 16

        return _Copy(lambda: combine(target, values), size, pieces)

    _queue(op, transfer, signals, _how(source_space, reduction), rest)


@instruction("cp.async.bulk.tensor", "cp.reduce.async.bulk.tensor")
def copy_box(op: Operation) -> None:
    if any(modifier.startswith(("im2col", "tile::")) for modifier in op.modifiers):
        op.refuse("tensor copies other than .tile")
    op.ignore("tile")
    axes = int(op.choice([f"{count}d" for count in range(1, 6)])[0])
    to_space, source_space, loads, reduction, (first, second, *rest) = _modifiers(op, 2)
    tensor, shared = (second, _pointer(op, first, to_space)) if loads else (first, _pointer(op, second, source_space))
    if (
        not isinstance(tensor, Address)
        or len(tensor.coordinates or ()) != axes
        or s.IN_GLOBAL not in (to_space, source_space)
    ):
        op.fail(f"a tensor map in global memory with {axes} coordinates is needed")
    descriptor, corner = _pointer(op, tensor, s.GENERIC), [op.source(x, I32) for x in tensor.coordinates or ()]
    op.unit.features |= {"ordered"} if reduction else set()

    def transfer(stop: Stop, lane: int, rank: int | None) -> _Copy:
        fields = _decoded(descriptor.memory(stop, lane, DESCRIPTOR.itemsize, 64, write=False).tobytes())
        box = _Box(stop, lane, fields, [stop.read(slot, I32, lane) for slot in corner], write=not loads)
        pieces, places = _pieces(stop, lane, shared, rank, box, write=loads)
        combine = _combine(stop, lane, reduction, box.dtype)

        def load() -> None:
            tile = np.empty(box.shape, box.elements.dtype)
            if box.elements.size < tile.size:
                tile.fill(box.fill)
            tile[box.inside] = box.elements
            pieces[places] = tile.reshape(-1).view(_PIECE)

        def store() -> None:
            combine(box.elements, pieces[places].view(box.elements.dtype).reshape(box.shape)[box.inside])

        def addresses() -> tuple[NDArray, NDArray, int]:
            in_tensor, width = box.addresses()
            in_tile = (pieces.ctypes.data + 16 * places[:, None] + np.arange(0, 16, width)).ravel()
            return (in_tile, in_tensor, width) if loads else (in_tensor, in_tile * (in_tensor != 0), width)

        return _Copy(load if loads else store, box.size, addresses)

    _queue(op, transfer, loads, _how(source_space, reduction), rest)


@functools.lru_cache(256)
def _decoded(descriptor: bytes) -> dict[str, Any]:
    """Plain numbers and lists, which are far quicker to read than NumPy's."""
    fields = np.frombuffer(descriptor, DESCRIPTOR)[0]
    return {name: fields[name].tolist() for name in DESCRIPTOR.names or ()}


class _Box:
    """The part of a tensor that a copy covers, slowest axis first."""

    def __init__(self, stop: Stop, lane: int, fields: Any, corner: list[int], *, write: bool) -> None:
        axes = len(corner)
        box, extents = fields["box_dim"][:axes], fields["global_dim"][:axes]
        self.swizzle = 16 << fields["swizzle_mode"] if 0 < fields["swizzle_mode"] < 4 else 0
        if (
            fields["rank"] != axes - 1
            or fields["elemtype"] >= len(ELEMENT_TYPES)
            or not 0 < min(box) <= max(box) <= MAX_BOX
        ):
            raise stop.fault("trap", f"this copy has {axes} coordinates, but no tensor map of that rank.", lane)
        self.dtype = ELEMENT_TYPES[fields["elemtype"]]
        size = self.dtype.itemsize
        self.row = box[0] * size
        if fields["interleave_layout"] or max(fields["element_stride"][:axes]) > 1 or self.row > self.swizzle > 0:
            raise stop.unmodelled("tensor maps that interleave, skip elements, or swizzle rows longer than the span")
        if corner[0] * size % 16 or self.row % 16:
            raise stop.fault("misaligned", f"a box starts at {corner}, which is not a multiple of 16 bytes.", lane)
        self.shape, self.size = box[::-1], math.prod(box) * size
        self.fill = {2: 0x7FF7, 4: 0x7FF77FF7, 8: 0x7FF77FF77FF77FF7}.get(size, 0) if fields["fill_mode"] else 0
        starts = [max(at, 0) for at in corner]
        counts = [
            max(min(at + n, extent) - start, 0)
            for at, n, extent, start in zip(corner, box, extents, starts, strict=True)
        ]
        self.inside = tuple(
            slice(start - at, start - at + n) for at, start, n in zip(corner, starts, counts, strict=True)
        )[::-1]
        strides = [size, *fields["global_stride"][: axes - 1]]
        address = fields["global_address"] + sum(a * b for a, b in zip(starts, strides, strict=True))
        reach = size + sum((n - 1) * stride for n, stride in zip(counts, strides, strict=True))
        if min(counts):
            memory = stop.memory(lane, address, reach, 16, s.IN_GLOBAL, write=write, ends_only=size)
            self.elements: NDArray = np.ndarray(counts[::-1], bits_type(self.dtype), memory, 0, strides[::-1])
        else:
            self.elements = np.empty(counts[::-1], bits_type(self.dtype))
            self.inside = tuple(slice(0, n) for n in counts[::-1])

    def addresses(self) -> tuple[NDArray, int]:
        """On the host, of each part of the box, or 0 outside the tensor; and the size of a part."""
        elements, size = self.elements, self.dtype.itemsize
        step = 1 if elements.shape[-1] * size % 16 else 16 // size
        offsets = np.ix_(*(np.arange(n) * stride for n, stride in zip(elements.shape, elements.strides, strict=True)))
        addresses = np.zeros(self.shape, np.int64)
        addresses[self.inside] = sum(offsets, np.int64(elements.ctypes.data))
        return addresses[..., ::step].flatten(), step * size


def _pieces(
    stop: Stop, lane: int, shared: _Pointer, rank: int | None, box: _Box, *, write: bool
) -> tuple[NDArray, NDArray]:
    """A tile in shared memory as pieces of 16 bytes, and the place of each piece of the box."""
    address = shared.value(stop, lane, rank)
    if box.size > 2**18:
        raise stop.fault("out_of_bounds", f"a box of {box.size:,} bytes does not fit in shared memory.", lane)
    places, size = _places(address % 1024, box.size, box.row, box.swizzle)  # the longest swizzle repeats there
    return shared.memory(stop, lane, size, 128, write=write, rank=rank).view(_PIECE), places


@functools.lru_cache(256)
def _places(address: int, size: int, row: int, swizzle: int) -> tuple[NDArray, int]:
    """Where each piece goes, and the bytes that they span."""
    line, within = np.divmod(np.arange(0, size, 16), row)
    pitch = swizzle or row  # a short row still takes the whole span
    places = swizzled(address + line * pitch + within, swizzle) - address >> 4
    return places, 16 * int(places.max() + 1)


@instruction("cp.async.bulk.commit_group")
def commit(op: Operation) -> None:
    def close_group(stop: Stop) -> None:
        for lane in stop.lanes:
            stop.bulk_groups(lane).append([])

    op.operands(0)
    op.in_python(close_group)


@instruction("cp.async.bulk.wait_group")
def wait(op: Operation) -> None:
    left = op.immediate(op.operands(1)[0], range(2**16))

    def finish_groups(stop: Stop) -> None:
        for groups in map(stop.bulk_groups, stop.lanes):
            while len(groups) > left + 1:  # the last is still open
                for pending in groups.pop(0):
                    pending()

    op.ignore("read")
    op.in_python(finish_groups)


@instruction("tensormap.replace")
def replace_field(op: Operation) -> None:
    op.ignore("tile", "b1024")
    field, dtype = op.choice(DESCRIPTOR.names or ()), TYPES[op.type(("b32", "b64"))]
    address, *axis, value = op.operands(3 if DESCRIPTOR[field].shape else 2)
    index = tuple(op.immediate(x, range(DESCRIPTOR[field].shape[0])) for x in axis)
    descriptor, slot = _pointer(op, address, op.space(("global", "shared::cta"))), op.source(value, dtype)

    def replace(stop: Stop) -> None:
        for lane in stop.lanes:
            fields = descriptor.memory(stop, lane, DESCRIPTOR.itemsize, 64, write=True).view(DESCRIPTOR)
            fields[field][0, *index] = stop.register(slot, dtype)[lane].astype(DESCRIPTOR[field].base)

    op.in_python(replace)


@instruction("tensormap.cp_fenceproxy")
def publish(op: Operation) -> None:
    op.ignore("global", "shared::cta", "tensormap::generic", *ORDERINGS, *SCOPES)
    to_at, source_at, size = op.operands(3)
    to, source, size = _pointer(op, to_at, s.IN_GLOBAL), _pointer(op, source_at, s.IN_SHARED), op.immediate(size, [128])

    def copy_map(stop: Stop) -> None:
        lane = stop.lanes[0]
        to.memory(stop, lane, size, 64, write=True)[:] = source.memory(stop, lane, size, 64, write=False)

    op.converge()
    op.in_python(copy_map)
