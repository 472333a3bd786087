"""Bulk and tensor (TMA) copies, which run in Python.

Issuing a copy only queues it, so a kernel that omits a wait reads stale data. A copy that signals an mbarrier is
carried out when no warp can run, and one in a bulk group at the wait that covers it. The rest are carried out when the
block ends. Bulk groups are committed and awaited as those of `cp.async` are, in `memory.py`.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from workbench.core.dtypes import I32, U32, U64, DType, NDArray
from workbench.core.tensor_maps import DESCRIPTOR, ELEMENT_TYPES, MAX_BOX
from workbench.emulator.arithmetic.atomics import atomic_update
from workbench.emulator.arithmetic.meaning import held_as
from workbench.emulator.machine.addresses import LOCAL, NUMBER_SHIFT, PARAMETERS, SHARED
from workbench.emulator.machine.boxes import Box, Combine, Copy, decoded, plain_copy
from workbench.emulator.machine.memory import read_modify_write
from workbench.emulator.ptx.emitter import SPACES, Emitter
from workbench.emulator.ptx.instructions.memory import ATOMICS, without_cache_policy
from workbench.emulator.ptx.instructions.registry import WORDS, instruction
from workbench.emulator.ptx.micro_ops import Slot
from workbench.emulator.ptx.stop import StoppedWarp
from workbench.emulator.ptx.syntax import TYPES, Address, Operand
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.vm.effects import Effects
from workbench.emulator.sanitizer.events import state as m

_SIGNALS, _GROUP = "mbarrier::complete_tx::bytes", "bulk_group"
_U16 = TYPES["u16"]
_MISPLACED_MAPS = {
    LOCAL: "this copy's tensor map is in local memory. Pass it as const __grid_constant__, and do not copy it.",
    SHARED: "this copy's tensor map is in shared memory. Copy it to global memory with tensormap.cp_fenceproxy.",
}


class _AddressOperand(NamedTuple):
    slot: Slot
    displacement: int
    space: int

    def value(self, stop: StoppedWarp, lane: int, rank: int | None = None) -> int:
        """The address in one lane. With `rank`, the same shared address in that block of the cluster."""
        address = stop.read(self.slot, U64, lane) + self.displacement
        address %= 2**32 if self.space in (s.IN_SHARED, s.IN_CLUSTER) else 2**64
        return address if rank is None else address % 2**s.RANK_SHIFT | rank << s.RANK_SHIFT

    def memory(
        self, stop: StoppedWarp, lane: int, size: int, alignment: int, *, write: bool, rank: int | None = None
    ) -> NDArray:
        return stop.memory(lane, self.value(stop, lane, rank), size, alignment, self.space, write=write)


def _pointer(op: Emitter, operand: Operand, space: int) -> _AddressOperand:
    return _AddressOperand(*op.wide_address(operand), space)


# Gives the copy that one lane asks for, and its tensor map if the kernel can change that.
# The last argument is a multicast's destination block, or None.
Transfer = Callable[[StoppedWarp, int, int | None], tuple[Copy, NDArray | None]]


def _queue(op: Emitter, transfer: Transfer, effects: Effects, sources: list[Slot], rest: list[Operand]) -> None:
    """Emits the issue of a copy.

    `transfer` reads the registers `sources`; `rest` has the mbarrier and the multicast mask.
    """
    barrier = _pointer(op, rest[0], effects.space) if effects.completion == "mbarrier" else None
    ranks = op.source(rest[1], _U16) if len(rest) > 1 else None

    def issue(stop: StoppedWarp) -> None:
        for lane in stop.lanes:
            chosen = None if ranks is None else stop.read(ranks, _U16, lane)
            for rank in [None] if chosen is None else [rank for rank in range(16) if chosen >> rank & 1]:
                copy, tensor_map = transfer(stop, lane, rank)
                word = barrier.memory(stop, lane, 8, 8, write=True, rank=rank) if barrier else None
                stop.start_bulk_copy(lane, copy, word, tensor_map)

    op.in_python(issue, effects, [*sources, *filter(None, [barrier and barrier.slot, ranks])])


def _modifiers(op: Emitter, count: int) -> tuple[Effects, list[Operand]]:
    """Takes a copy's modifiers, and returns its effects and its operands."""
    to, source = (SPACES[op.choice(("global", "shared::cta", "shared::cluster"))] for _ in range(2))
    signals = op.choice((_SIGNALS, _GROUP)) == _SIGNALS
    if signals == (to == s.IN_GLOBAL) or to == source:
        op.fail("a copy to shared memory signals an mbarrier, and one from there to global memory joins a bulk group")
    reduction = op.choice(ATOMICS[:8]) if "reduce" in op.name else ""
    if reduction:
        op.builder.features.add("ordered")
    operands = without_cache_policy(op, count + signals + (signals and op.flag("multicast::cluster")))
    effects = Effects("python", "tma", reads=True, writes=True, space=to, source_space=source, proxy="async")
    effects = effects._replace(operation=reduction, completion="mbarrier" if signals else "bulk group")
    return effects, operands


def _combine(stop: StoppedWarp, lane: int, reduction: str, dtype: DType) -> Combine:
    if not reduction:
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
def copy(op: Emitter) -> None:
    effects, (to_at, source_at, size_in, *rest) = _modifiers(op, 3)
    op.ignore("noftz")
    dtype = TYPES[op.type(("f16", "bf16", "f32", "f64", "b32", "b64", *WORDS))] if effects.operation else U32
    to, source = _pointer(op, to_at, effects.space), _pointer(op, source_at, effects.source_space)
    size_slot = op.source(size_in, U32)

    def transfer(stop: StoppedWarp, lane: int, rank: int | None) -> tuple[Copy, None]:
        if (size := stop.read(size_slot, U32, lane)) % 16:
            raise stop.fault("misaligned", f"a bulk copy of {size} bytes, which is not a multiple of 16.", lane)
        target = to.memory(stop, lane, size, 16, write=True, rank=rank)
        values = source.memory(stop, lane, size, 16, write=False)
        return plain_copy(target, values, _combine(stop, lane, effects.operation, dtype)), None

    _queue(op, transfer, effects, [to.slot, source.slot, size_slot], rest)


@instruction("cp.async.bulk.tensor", "cp.reduce.async.bulk.tensor")
def copy_box(op: Emitter) -> None:
    if any(modifier.startswith(("im2col", "tile::")) for modifier in op.modifiers):
        op.refuse("tensor copies other than .tile")
    op.ignore("tile")
    axes = int(op.choice([f"{count}d" for count in range(1, 6)])[0])
    effects, (first, second, *rest) = _modifiers(op, 2)
    loads = effects.space != s.IN_GLOBAL
    ends = (first, effects.space), (second, effects.source_space)
    in_shared, (tensor, tensor_space) = ends if loads else reversed(ends)
    shared = _pointer(op, *in_shared)
    if not isinstance(tensor, Address) or len(tensor.coordinates or ()) != axes or tensor_space != s.IN_GLOBAL:
        op.fail(f"a tensor map in global memory with {axes} coordinates is needed")
    descriptor, corner = _pointer(op, tensor, s.GENERIC), [op.source(x, I32) for x in tensor.coordinates or ()]

    def transfer(stop: StoppedWarp, lane: int, rank: int | None) -> tuple[Copy, NDArray | None]:
        if (allocation := descriptor.value(stop, lane) >> NUMBER_SHIFT) in _MISPLACED_MAPS:
            raise stop.fault("trap", _MISPLACED_MAPS[allocation], lane)
        tensor_map = descriptor.memory(stop, lane, DESCRIPTOR.itemsize, 64, write=False)
        fields = decoded(tensor_map.tobytes())
        box = _box(stop, lane, fields, [stop.read(slot, I32, lane) for slot in corner], write=not loads)
        places, size = box.places(shared.value(stop, lane, rank))
        tile = shared.memory(stop, lane, size, 128, write=loads, rank=rank)
        copy = box.copy(tile, places, loads=loads, combine=_combine(stop, lane, effects.operation, box.dtype))
        return copy, None if allocation == PARAMETERS else tensor_map

    _queue(op, transfer, effects, [descriptor.slot, shared.slot, *corner], rest)


def _box(stop: StoppedWarp, lane: int, fields: Any, corner: list[int], *, write: bool) -> Box:
    """Checks a tensor map's fields, and returns the box that starts at `corner`."""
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
    if write and min(corner) < 0:
        what = f"this tensor store's box starts at {corner}, but only a load's may start below 0. Clamp the corner."
        raise stop.fault("out_of_bounds", what, lane)
    if (total := math.prod(box) * size) > 2**18:
        raise stop.fault("out_of_bounds", f"a box of {total:,} bytes does not fit in shared memory.", lane)

    def memory(address: int, reach: int, size: int) -> NDArray:
        return stop.memory(lane, address, reach, 16, s.IN_GLOBAL, write=write, ends_only=size)

    return Box(fields, corner, memory)


@instruction("tensormap.replace")
def replace_field(op: Emitter) -> None:
    op.ignore("tile", "b1024")
    field, dtype = op.choice(DESCRIPTOR.names or ()), TYPES[op.type(("b32", "b64"))]
    address, *axis, value = op.operands(3 if DESCRIPTOR[field].shape else 2)
    index = tuple(op.immediate(x, range(DESCRIPTOR[field].shape[0])) for x in axis)
    descriptor, slot = _pointer(op, address, op.space(("global", "shared::cta"))), op.source(value, dtype)

    def replace(stop: StoppedWarp) -> None:
        for lane in stop.lanes:
            tensor_map = descriptor.memory(stop, lane, DESCRIPTOR.itemsize, 64, write=True)
            fields = tensor_map.copy().view(DESCRIPTOR)
            fields[field][0, *index] = stop.register(slot, dtype)[lane].astype(DESCRIPTOR[field].base)
            stop.write(lane, tensor_map, fields.view(np.uint8))

    op.in_python(replace, Effects("python", "load/store", writes=True, space=descriptor.space), [descriptor.slot, slot])


@instruction("tensormap.cp_fenceproxy")
def publish(op: Emitter) -> None:
    op.ignore("global", "shared::cta", "tensormap::generic")
    to_at, source_at, size = op.operands(3)
    to, source, size = _pointer(op, to_at, s.IN_GLOBAL), _pointer(op, source_at, s.IN_SHARED), op.immediate(size, [128])

    def copy_map(stop: StoppedWarp) -> None:
        lane = stop.lanes[0]
        stop.tell(m.SYNC_LANES, m.ALL_LANES, True)  # The whole warp makes this copy as one.
        stop.write(lane, to.memory(stop, lane, size, 64, write=True), source.memory(stop, lane, size, 64, write=False))
        stop.tell(m.SYNC_LANES, m.ALL_LANES, True)
        stop.tell(m.FENCE, 1 << m.MAPS_RELEASED, m.ALL_LANES)

    op.converge()
    effects = Effects("python", "load/store", reads=True, writes=True, space=to.space, source_space=source.space)
    op.in_python(copy_map, effects._replace(proxy="tensormap", **op.ordering("release")), [to.slot, source.slot])
