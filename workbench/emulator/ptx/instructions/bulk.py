"""Bulk and tensor copies, which run in Python.

Issuing one only queues it. A copy that signals an mbarrier happens when no warp can run, and one in a bulk group at
the wait that covers it, so a missing wait reads stale data. What is left happens when the block ends.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from workbench.core.dtypes import I32, U32, U64, DType, NDArray
from workbench.core.tensor_maps import DESCRIPTOR, ELEMENT_TYPES, MAX_BOX
from workbench.emulator.arithmetic.atomics import atomic_update
from workbench.emulator.arithmetic.meaning import held_as
from workbench.emulator.machine.boxes import Box, Combine, Copy, decoded, plain_copy
from workbench.emulator.machine.mbarriers import complete_bytes
from workbench.emulator.machine.memory import read_modify_write
from workbench.emulator.ptx.instructions.memory import ATOMICS, without_cache_policy
from workbench.emulator.ptx.instructions.registry import instruction
from workbench.emulator.ptx.operation import ORDERINGS, SCOPES, SPACES, Operation
from workbench.emulator.ptx.stop import Stop
from workbench.emulator.ptx.syntax import TYPES, Address, Operand
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.sanitizer.events import state as m

_SIGNALS, _GROUP = "mbarrier::complete_tx::bytes", "bulk_group"
_U16 = TYPES["u16"]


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


# What one lane asks for, towards a block of the cluster or its own.
Transfer = Callable[[Stop, int, int | None], Copy]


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
                if barrier:
                    stop.when_idle(finish)
                else:
                    stop.bulk_groups(lane)[-1].append(finish)

    op.in_python(issue)


def _started(stop: Stop, lane: int, copy: Copy, how: int, barrier: NDArray | None) -> Callable[[], None]:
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
    if reduction:
        op.unit.features.add("ordered")
    operands = without_cache_policy(op, count + signals + (signals and op.flag("multicast::cluster")))
    return to, source, signals, reduction, operands


def _combine(stop: Stop, lane: int, reduction: str | None, dtype: DType) -> Combine:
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

    def transfer(stop: Stop, lane: int, rank: int | None) -> Copy:
        if (size := stop.read(size_slot, U32, lane)) % 16:
            raise stop.fault("misaligned", f"a bulk copy of {size} bytes, which is not a multiple of 16.", lane)
        target, values = (
            to.memory(stop, lane, size, 16, write=True, rank=rank),
            source.memory(stop, lane, size, 16, write=False),
        )
        return plain_copy(target, values, _combine(stop, lane, reduction, dtype))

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

    def transfer(stop: Stop, lane: int, rank: int | None) -> Copy:
        fields = decoded(descriptor.memory(stop, lane, DESCRIPTOR.itemsize, 64, write=False).tobytes())
        box = _box(stop, lane, fields, [stop.read(slot, I32, lane) for slot in corner], write=not loads)
        places, size = box.places(shared.value(stop, lane, rank))
        tile = shared.memory(stop, lane, size, 128, write=loads, rank=rank)
        return box.copy(tile, places, loads=loads, combine=_combine(stop, lane, reduction, box.dtype))

    _queue(op, transfer, loads, _how(source_space, reduction), rest)


def _box(stop: Stop, lane: int, fields: Any, corner: list[int], *, write: bool) -> Box:
    axes, known = len(corner), fields["elemtype"] < len(ELEMENT_TYPES)
    box = fields["box_dim"][:axes]
    if fields["rank"] != axes - 1 or not known or not 0 < min(box) <= max(box) <= MAX_BOX:
        raise stop.fault("trap", f"this copy has {axes} coordinates, but no tensor map of that rank.", lane)
    size = ELEMENT_TYPES[fields["elemtype"]].itemsize
    row = box[0] * size
    if fields["interleave_layout"] or max(fields["element_stride"][:axes]) > 1 or row > fields["swizzle"] > 0:
        raise stop.unmodelled("tensor maps that interleave, skip elements, or swizzle rows longer than the span")
    if corner[0] * size % 16 or row % 16:
        raise stop.fault("misaligned", f"a box starts at {corner}, which is not a multiple of 16 bytes.", lane)
    if (total := math.prod(box) * size) > 2**18:
        raise stop.fault("out_of_bounds", f"a box of {total:,} bytes does not fit in shared memory.", lane)

    def memory(address: int, reach: int, size: int) -> NDArray:
        return stop.memory(lane, address, reach, 16, s.IN_GLOBAL, write=write, ends_only=size)

    return Box(fields, corner, memory)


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
