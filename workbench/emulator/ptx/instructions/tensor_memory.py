"""The tcgen05 instructions: tensor memory, and the products that accumulate in it."""

import functools
from typing import Any

import numpy as np

from workbench.core.dtypes import I32, U32, U64
from workbench.core.tensor_memory import ACCESS_SHAPES, COLUMN_BYTES, COLUMNS
from workbench.emulator.arithmetic import integers
from workbench.emulator.arithmetic.floats import PREDICATE, comparison
from workbench.emulator.ptx.emitter import Emitter
from workbench.emulator.ptx.instructions.instruction_descriptors import KINDS, Form, decode_at
from workbench.emulator.ptx.instructions.matrices import PACKED_BITS, scale_count
from workbench.emulator.ptx.instructions.registry import instruction
from workbench.emulator.ptx.instructions.synchronisation import emit_arrival
from workbench.emulator.ptx.instructions.warp import sync_lanes
from workbench.emulator.ptx.micro_ops import NO_REGISTER, Slot
from workbench.emulator.ptx.syntax import TYPES, Address, Group, Operand
from workbench.emulator.ptx.vm import memory, tensor_memory, tensor_products
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.vm.effects import Effects

_GROUPS = ("cta_group::1", "cta_group::2")
# For each form of a copy, the first line that each quarter gets.
_COPIES = {
    ("128x256b", None): (0, 32, 64, 96),
    ("128x128b", None): (0, 32, 64, 96),
    ("64x128b", "warpx2::02_13"): (0, 32, 0, 32),
    ("64x128b", "warpx2::01_23"): (0, 0, 32, 32),
    ("32x128b", "warpx4"): (0, 0, 0, 0),
}


def _blocks(op: Emitter) -> int:
    """Takes the .cta_group, which must be the same throughout a kernel."""
    group, features = op.choice(_GROUPS), op.builder.features
    features |= {"tensor memory", group, *["peers"] * group.endswith("2")}
    if features.issuperset(_GROUPS):
        op.fail("the kernel's tcgen05 instructions must all have the same .cta_group")
    return int(group[-1])


def _cells(op: Emitter, operand: Operand) -> tuple[Slot, int]:
    """An address in tensor memory, as a 32-bit register and a displacement."""
    op.builder.features.add("tensor memory")
    base, dtype, displacement = op.address(operand)
    return base if dtype == U32 else op.value(integers.resize(U32, U64), base), displacement


@instruction("tcgen05.alloc")
def allocate(op: Emitter) -> None:
    (to, count), blocks, address = op.operands(2), _blocks(op), op.temporary(U32)
    op.type(["b32"])
    op.converge()
    op.emit(tensor_memory.allocate(), address=address, count=op.source(count, U32), blocks=blocks)
    sync_lanes(op, op.whole_warp)
    op.emit(memory.store(U32, U32, 1), op.locate(to, op.space(["shared::cta"]), 4, write=True), values=[address])
    sync_lanes(op, op.whole_warp)


@instruction("tcgen05.dealloc")
def free(op: Emitter) -> None:
    (address, count), blocks = (op.source(x, U32) for x in op.operands(2)), _blocks(op)
    op.type(["b32"])
    op.converge()
    op.emit(tensor_memory.free(), address=address, count=count, blocks=blocks)


@instruction("tcgen05.relinquish_alloc_permit")
def relinquish(op: Emitter) -> None:
    op.operands(0), _blocks(op)
    op.converge()
    op.emit(tensor_memory.relinquish())


@instruction("tcgen05.ld", "tcgen05.st")
def move(op: Emitter) -> None:
    stores, name = op.name.endswith("st"), op.choice(ACCESS_SHAPES)
    shape, packs = ACCESS_SHAPES[name], op.flag("unpack::16b" if stores else "pack::16b")
    count = shape.registers * int(op.choice([f"x{2**power}" for power in range(8)])[1:])
    op.type(["b32"])
    operands = op.operands(2 + (name == "16x32bx2"))
    values = operands.pop(-1 if stores else 0)
    (address, displacement), split = _cells(op, operands[0]), sum(op.immediate(x, range(COLUMNS)) for x in operands[1:])
    (lane_row, lane_column), (row, column) = shape.of_lane(np.arange(32)), shape.of_register(np.arange(count))
    columns = int(lane_column.max() + column.max() + 1) << packs
    of_lanes = 4 * lane_row + COLUMN_BYTES * ((lane_column << packs) + split * (np.arange(32) >= 16))
    tables = {"of_lanes": of_lanes, "of_registers": 4 * row + COLUMN_BYTES * (column << packs)}
    extent = {"columns": columns + split, "second": 0} if split <= columns else {"columns": columns, "second": split}
    slots = [(op.source if stores else op.target)(item, U32) for item in op.items(values, count)]
    place = {"address": address, "displacement": displacement, "rows": shape.rows}
    op.converge()
    op.emit(tensor_memory.move_cells(stores), values=slots, count=count, packs=packs, **place, **extent, **tables)


@instruction("tcgen05.wait::ld", "tcgen05.wait::st")
def wait(op: Emitter) -> None:
    op.operands(0)
    op.ignore("sync", "aligned")
    completion: Any = "tcgen05 loads" if op.name.endswith("ld") else "tcgen05 stores"
    op.declare(Effects("wait", "load/store", completion=completion, converges=True))


@instruction("tcgen05.fence::before_thread_sync", "tcgen05.fence::after_thread_sync")
def fence(op: Emitter) -> None:
    """NVIDIA's own kernels leave these out, so barriers order tensor memory without them."""
    op.operands(0)
    op.declare(Effects("other", "tensor"))


@instruction("tcgen05.cp")
def copy(op: Emitter) -> None:
    if "4x256b" in op.modifiers:
        op.refuse("a copy of four rows")
    (to, descriptor), shape = op.operands(2), op.choice([shape for shape, _ in _COPIES])
    first_lines = _COPIES.get((shape, op.optional([each for _, each in _COPIES if each])))
    bits = PACKED_BITS[op.choice(PACKED_BITS)] if op.flag("b8x16") else 8
    (address, displacement), described = _cells(op, to), op.source(descriptor, U64)
    form: dict[str, Any] = {"blocks": _blocks(op), "pieces": 1 + shape.endswith("256b"), "bits": bits}
    form["first_lines"] = first_lines or op.fail(f"the multicast does not go with .{shape}")
    op.emit(tensor_memory.copy_to_cells(), address=address, displacement=displacement, descriptor=described, **form)


@instruction("tcgen05.mma")
def multiply(op: Emitter) -> None:
    if {"sp", "ws", "ashift"} & set(op.modifiers):
        op.refuse("sparse, weight-stationary or shifted products")
    op.ignore(*(f"collector::a::{use}" for use in ("fill", "use", "lastuse", "discard")))
    kind, blocks = op.choice([f"kind::{name}" for name in KINDS]).removeprefix("kind::"), _blocks(op)
    scales = scale_count(op, kind)
    d, a, b, descriptor, *rest = (x for x in op.operands(*((7, 0) if scales else (5, 2))) if x is not None)
    places = {"d": d, "a": a if isinstance(a, Address) else None}
    places |= {name: rest.pop(0) if scales else None for name in ("a_scales", "b_scales")}
    disabled = op.items(rest.pop(0), 4 * blocks) if isinstance(rest[0], Group) and rest[1:] else ()
    halvings = sum(op.immediate(x, range(16)) for x in rest[1:])
    cells = {name: (NO_REGISTER, 0) if x is None else _cells(op, x) for name, x in places.items()}
    form = Form(kind, blocks, scales, places["a"] is None, halvings > 0, op.builder.architecture)

    decoded, descriptor = op.builder.allocate(8), op.source(descriptor, U32)
    decoding = op.emit(tensor_products.decode_if_new(), descriptor=descriptor, decoded=decoded)
    decoding.in_python = functools.partial(decode_at, form, descriptor, decoded)
    op.emit(
        tensor_products.multiply_into_cells(form.element),
        **{name: slot for name, (slot, _) in cells.items()},
        displacements=[displacement for _, displacement in cells.values()],
        a_descriptor=op.source(a, U64) if form.has_a_descriptor else NO_REGISTER,
        b_descriptor=op.source(b, U64),
        accumulates=op.source(rest[0], PREDICATE),
        disabled=[op.source(x, U32) for x in disabled],
        is_masked=bool(disabled),
        decoded=decoded,
        blocks=blocks,
        halvings=halvings,
    )


@instruction("tcgen05.commit")
def commit(op: Emitter) -> None:
    """The thread's products and copies have been carried out already, so this is an arrival at once."""
    op.choice(["mbarrier::arrive::one"]), op.type(["b64"]), _blocks(op)
    space, multicasts = op.space(["shared::cluster"]), op.flag("multicast::cluster")
    address, *ranks = op.operands(1 + multicasts)
    facts = {"order": "release", "scope": "cluster", "completion": "tcgen05 commit"}
    if not multicasts:
        # Triton gives a shared address where the manual asks for a generic one, and only its low 32 bits count.
        return emit_arrival(op, facts | op.locate(address, space or s.IN_CLUSTER, 8, write=True), count=1)
    op.builder.features.add("peers")
    (base, displacement), mask = op.wide_address(address), op.value(integers.resize(U32, TYPES["u16"]), *ranks)
    for rank in range(16):
        with op.only_if(comparison("ne", I32), op.value(integers.arithmetic("and", I32), mask, 1 << rank), 0):
            there = op.value(integers.bit_field("bfi", U64), rank, base, s.RANK_SHIFT, 8)
            emit_arrival(op, facts | op.locate_at(there, U64, displacement, s.IN_CLUSTER, 8, write=True), count=1)
    return None
