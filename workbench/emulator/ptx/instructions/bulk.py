"""Bulk and tensor (TMA) copies, and the instructions that edit and publish tensor maps."""

import contextlib
from typing import Any

from workbench.core.dtypes import I32, I64, U32, U64, DType, bits_type
from workbench.core.tensor_maps import DESCRIPTOR, ELEMENT_TYPES
from workbench.emulator.arithmetic import integers
from workbench.emulator.arithmetic.atomics import atomic_update
from workbench.emulator.ptx.emitter import SPACES, Emitter, Facts
from workbench.emulator.ptx.instructions.memory import ATOMICS, without_cache_policy
from workbench.emulator.ptx.instructions.registry import WORDS, instruction
from workbench.emulator.ptx.instructions.warp import sync_lanes
from workbench.emulator.ptx.micro_ops import NO_REGISTER, Slot
from workbench.emulator.ptx.syntax import TYPES, Address, Name, Operand
from workbench.emulator.ptx.vm import bulk, memory
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.vm.effects import Effects

_SIGNALS, _GROUP = "mbarrier::complete_tx::bytes", "bulk_group"


def _modifiers(op: Emitter, count: int) -> tuple[Facts, list[Operand]]:
    """Takes a copy's modifiers, and returns what they say and its operands."""
    to, source = (SPACES[op.choice(("global", "shared::cta", "shared::cluster"))] for _ in range(2))
    signals = op.choice((_SIGNALS, _GROUP)) == _SIGNALS
    if signals == (to == s.IN_GLOBAL) or to == source:
        op.fail("a copy to shared memory signals an mbarrier, and one from there to global memory joins a bulk group")
    reduction = op.choice(ATOMICS[:8]) if "reduce" in op.name else ""
    op.builder.features |= {"bulk", "ordered"} if reduction else {"bulk"}
    operands = without_cache_policy(op, count + signals + (signals and op.flag("multicast::cluster")))
    completion = "mbarrier" if signals else "bulk group"
    return {"space": to, "source_space": source, "operation": reduction, "completion": completion}, operands


def _reducer(operation: str, dtype: DType) -> list[int]:
    """The two words of a reducer's address, which are 0 if the GPU has no such reduction."""
    address = 0
    with contextlib.suppress(TypeError):
        address = bulk.reducer(atomic_update(operation, dtype, in_global_memory=False)).address
    return [address, address >> 32]


def _issue(
    op: Emitter, facts: Facts, operands: list[Operand], types: list[DType], corner: list[Slot], size: Slot, **more: int
) -> None:
    """`operands` has the destination and the source, and then perhaps the mbarrier and a multicast's mask."""
    loads, (to, source, *rest) = facts["space"] != s.IN_GLOBAL, operands
    ends = [(to, facts["space"]), (source, facts["source_space"])][:: 1 if loads else -1]
    named: dict[str, Any] = {"mbarrier": NO_REGISTER, "mbarrier_offset": 0, "paired": 0, "row": 0} | more
    for name, (operand, space) in zip(("tile", "far"), ends, strict=True):
        (named[name], named[f"{name}_offset"]), named[f"{name}_space"] = op.wide_address(operand), space
    if rest:
        named["mbarrier"], named["mbarrier_offset"] = op.wide_address(rest[0])
    named |= {"ranks": op.source(rest[1], TYPES["u16"]) if len(rest) > 1 else NO_REGISTER, "size": size}
    reducers = [word for dtype in types if facts["operation"] for word in _reducer(facts["operation"], dtype)]
    named |= {"loads": loads, "axes": len(corner), "corner": corner, "reduces": bool(reducers), "reducers": reducers}
    op.emit(bulk.issue_bulk(), facts, site=0, ender=bulk.ender().address, watcher=0, **named)


@instruction("cp.async.bulk", "cp.reduce.async.bulk")
def copy(op: Emitter) -> None:
    facts, operands = _modifiers(op, 3)
    op.ignore("noftz")
    dtype = TYPES[op.type(("f16", "bf16", "f32", "f64", "b32", "b64", *WORDS))] if facts["operation"] else U32
    size = op.source(operands.pop(2), U32)
    _issue(op, facts, operands, [dtype], [], size)


@instruction("cp.async.bulk.tensor", "cp.reduce.async.bulk.tensor")
def copy_box(op: Emitter) -> None:
    if any(modifier.startswith("im2col") for modifier in op.modifiers):
        op.refuse("im2col copies")
    op.ignore("tile", "cta_group::1")
    by_rows, paired = bool(op.optional(("tile::gather4", "tile::scatter4"))), op.flag("cta_group::2")
    axes = int(op.choice([f"{count}d" for count in range(1, 6)])[0])
    facts, operands = _modifiers(op, 2)
    tensor = operands[facts["space"] != s.IN_GLOBAL]
    in_global = s.IN_GLOBAL in (facts["space"], facts["source_space"])
    if not isinstance(tensor, Address) or len(tensor.coordinates or ()) != axes + 3 * by_rows or not in_global:
        op.fail(f"a tensor map in global memory with {axes + 3 * by_rows} coordinates is needed")
    column, *rest = (op.source(x, I32) for x in tensor.coordinates or ())
    for row, corner in enumerate([[column, each] for each in rest] if by_rows else [[column, *rest]]):
        _issue(op, facts, operands, [*ELEMENT_TYPES], corner, NO_REGISTER, paired=paired, row=row)


@instruction("cp.async.bulk.wait_group")
def wait_for_bulk(op: Emitter) -> None:
    """Only the sanitizer can tell a wait for the sources from a full one."""
    left, sources_only = op.immediate(op.operands(1)[0], range(2**16)), op.flag("read")
    stage = s.STORED if sources_only and op.builder.watched else s.ENDED
    facts = {"completion": "bulk group read"} if sources_only else None
    op.emit(bulk.wait_for_bulk(), facts, groups_left=left, stage=stage, watcher=0)


@instruction("tensormap.replace")
def replace_field(op: Emitter) -> None:
    op.ignore("tile", "b1024")
    name, dtype = op.choice(DESCRIPTOR.names or ()), TYPES[op.type(("b32", "b64"))]
    field, offset, *_ = (DESCRIPTOR.fields or {})[name]
    address, *axis, value = op.operands(3 if field.shape else 2)
    if name == "global_stride" and axis == [4]:  # Five axes have only four strides.
        return
    offset += sum(op.immediate(x, range(field.shape[0])) for x in axis) * field.base.itemsize
    bits, (base, pointer, displacement) = bits_type(field.base), op.address(address)
    slot = op.value(integers.resize(bits, bits_type(dtype)), value)
    space = op.space(("global", "shared::cta"))
    facts = op.locate_at(base, pointer, displacement + offset, space, bits.itemsize, write=True)
    op.emit(memory.store(bits, bits, 1), facts, values=[slot])


@instruction("tensormap.cp_fenceproxy")
def publish(op: Emitter) -> None:
    """The whole warp copies the map as one, with a word in each lane."""
    op.ignore("global", "shared::cta", "tensormap::generic", "sync", "aligned")
    to, source, size = op.operands(3)
    op.immediate(size, [DESCRIPTOR.itemsize])
    sync_lanes(op, op.whole_warp)
    offset = op.value(integers.shift("shl", U64), op.value(integers.resize(U64, U32), Name("%laneid")), 2)
    word = op.temporary(U32)
    for operand, space, handler in (
        (source, s.IN_SHARED, memory.load(U32, U32, 1, False)),
        (to, s.IN_GLOBAL, memory.store(U32, U32, 1)),
    ):
        base, displacement = op.wide_address(operand)
        own = op.value(integers.arithmetic("add", I64), base, offset)
        op.emit(handler, op.locate_at(own, U64, displacement, space, 4, write=handler.effects.writes), values=[word])
    sync_lanes(op, op.whole_warp)
    op.declare(Effects("fence", "load/store", proxy="tensormap", **op.ordering("release")))
