"""Loads, stores, atomics, `cp.async`, and the instructions that convert and test addresses."""

from workbench.core.dtypes import I32, I64, U32, U64, DType, bits_type
from workbench.emulator.arithmetic import integers
from workbench.emulator.arithmetic.atomics import atomic_update
from workbench.emulator.arithmetic.floats import PREDICATE, comparison
from workbench.emulator.machine.addresses import LOCAL, NUMBER_SHIFT, PARAMETERS, SHARED, base_address
from workbench.emulator.ptx.emitter import SPACES, Emitter, Facts
from workbench.emulator.ptx.instructions.floats import on_each_half, scalar_type
from workbench.emulator.ptx.instructions.integers import signless
from workbench.emulator.ptx.instructions.registry import BITS, FLOATS, INTEGERS, WORDS, instruction
from workbench.emulator.ptx.instructions.synchronisation import emit_arrival
from workbench.emulator.ptx.micro_ops import Slot
from workbench.emulator.ptx.scope import Fixed
from workbench.emulator.ptx.syntax import TYPES, Address, Name, Operand
from workbench.emulator.ptx.vm import memory
from workbench.emulator.ptx.vm import state as s

_ELEMENTS = (*BITS, *INTEGERS, *FLOATS, "b8", "u8", "s8")
_PARAMETER_SPACES = ("param", "param::entry", "param::func")
_CONSTANT_SPACES = {"const", *_PARAMETER_SPACES}
_CACHE_HINTS = (
    *("ca", "cg", "cs", "lu", "cv", "wb", "wt", "nc", "L2::64B", "L2::128B", "L2::256B", "L1::no_allocate"),
    *(f"L{level}::evict_{how}" for level in (1, 2) for how in ("normal", "unchanged", "first", "last")),
)
_WINDOWS = {"shared": SHARED, "shared::cta": SHARED, "shared::cluster": SHARED, "local": LOCAL}
ATOMICS = ("add", "min", "max", "and", "or", "xor", "inc", "dec", "exch", "cas")


def without_cache_policy(op: Emitter, count: int, optional: int = 0) -> list[Operand]:
    """Takes the cache hints, and returns the operands without the one that .L2::cache_hint adds."""
    op.ignore(*_CACHE_HINTS)
    hinted = op.flag("L2::cache_hint")
    op.operands(count + hinted, optional)
    return list(op.instruction.operands[: -1 if hinted else None])


def _elements(op: Emitter, allowed: tuple[str, ...] = _ELEMENTS, most: int = 16) -> tuple[str, int]:
    name, count = op.type(allowed), int((op.optional(("v2", "v4", "v8")) or "v1")[1])
    return (name, count) if count * TYPES[name].itemsize <= most else op.fail(f"an access moves at most {most} bytes")


def _space_of(op: Emitter, address: Operand) -> int:
    """A kernel's parameters have a region of their own, and every other .param is on the stack."""
    if not op.optional(_PARAMETER_SPACES):
        return op.space()
    variable = op.variable(address.base) if isinstance(address, Address) else None
    on_stack = variable in op.frame.offsets or not op.frame.function.is_entry
    return s.IN_LOCAL if on_stack else s.IN_GLOBAL


def _in_parameters(op: Emitter, address: Operand, dtype: DType) -> Slot:
    """A kernel may keep the address of one of its parameters in 32 bits, which hold the parameter's offset."""
    offset = op.value(integers.resize(U32, U64), address) if dtype == U64 else address
    wide = op.value(integers.resize(U64, U32), offset)
    return op.value(integers.arithmetic("add", I64), wide, base_address(PARAMETERS))


def _stated_by_access(op: Emitter) -> Facts:
    """Takes a load's or a store's order and scope, and notes which cache it goes through."""
    facts = op.ordering("volatile" if op.flag("cv") else "weak")
    if op.flag("nc"):
        facts["proxy"] = "non-coherent"
    if op.name != "st" and not _CONSTANT_SPACES.isdisjoint(op.modifiers):
        facts["pipe"] = "constant"
    return facts


@instruction("ld", "ldu", "st")
def access(op: Emitter) -> None:
    is_wide, stores = op.flag("b128"), op.name == "st"
    name, count = ("b64", 2) if is_wide else _elements(op, most=32)
    address = op.operands(2, 1)[0 if stores else 1]
    facts, is_parameter = _stated_by_access(op), any(modifier in _PARAMETER_SPACES for modifier in op.modifiers)
    space, polls = _space_of(op, address), facts["order"] != "weak"
    if polls and space in (s.GENERIC, s.IN_GLOBAL):
        op.builder.features.add("ordered")
    registers = without_cache_policy(op, 2)[1 if stores else 0]
    items = op.halves(registers) if is_wide else op.items(registers, count)
    dtype = TYPES[name]
    variable = op.variable(address.base) if isinstance(address, Address) else None
    if variable in op.frame.passed and op.frame.function.is_entry and not stores:
        if not 0 <= address.offset <= variable.size - count * dtype.itemsize:
            op.fail(f"the access is outside {variable.name}, which has {variable.size} bytes")
        for index, item in enumerate(items):
            offset = op.frame.passed[variable] + address.offset + index * dtype.itemsize
            fixed = Fixed("parameter", offset, dtype.itemsize)
            target = op.target(item, dtype, may_be_wider=True)
            op.apply(integers.arithmetic("mov", signless(name)), target, op.builder.fixed_slot(fixed))
        return
    widths = [held.itemsize for held in map(op.register_type, items) if held is not None]
    register = TYPES[f"u{8 * max([dtype.itemsize, *widths])}"]
    element = dtype if dtype.kind == "i" and dtype.itemsize < register.itemsize and not stores else bits_type(dtype)
    if stores:
        slots = [op.source(item, dtype if register.itemsize == dtype.itemsize else register) for item in items]
    else:
        slots = [op.target(item, register) for item in items]
    size, each = count * dtype.itemsize, min(count, 16 // dtype.itemsize)
    handler = memory.store(element, register, each) if stores else memory.load(element, register, each, polls)
    if size > 16:  # It is checked as a whole, and then made in two halves. The first may overwrite its own address.
        op.locate(address, space, size, write=stores)
        base, displacement = op.wide_address(address)
        base = op.value(integers.arithmetic("mov", I64), base)
        for half, values in enumerate((slots[:each], slots[each:])):
            place = op.locate_at(base, U64, displacement + 16 * half, space, 16, write=stores)
            op.emit(handler, facts | place, values=values)
        return
    if is_parameter and space == s.IN_GLOBAL and (narrow := op.address(address))[1] == U32:
        facts |= op.locate_at(_in_parameters(op, narrow[0], U32), U64, narrow[2], space, size, write=stores)
    else:
        facts |= op.locate(address, space, size, write=stores)
    op.emit(handler, facts, values=slots)


@instruction("atom", "red", "red.async")
def atomic(op: Emitter) -> None:
    if op.name == "atom" and op.flag("b128"):
        return _exchange_wide(op)
    operation, (name, count), space = op.choice(ATOMICS), _elements(op, (*BITS, *WORDS, *FLOATS)), op.space()
    op.ignore("noftz")
    facts = op.ordering("relaxed", "gpu") | {"operation": operation, "dtype": scalar_type(name)}
    if space in (s.GENERIC, s.IN_GLOBAL):
        op.builder.features.add("ordered")
    signals = op.name == "red.async" and bool(op.choice(["mbarrier::complete_tx::bytes"]))
    operands = without_cache_policy(op, 2 + (op.name == "atom") + (operation == "cas") + signals)
    olds = op.items(operands.pop(0), count) if op.name == "atom" else [Name("_")] * count
    barrier = operands.pop() if signals else None
    facts["completion"] = "mbarrier" if signals else "immediate"
    try:
        updates = [atomic_update(operation, scalar_type(name), in_global_memory=where) for where in (False, True)]
    except TypeError as error:
        op.fail(str(error).rstrip("."))
    handler, dtype = memory.atomic(*(on_each_half(update, name) for update in updates)), TYPES[name]
    values = [[op.source(item, dtype) for item in op.items(operand, count)] for operand in operands[1:]]
    if op.name == "atom" and count > 1:  # An early element's result may overwrite a later one's operand.
        values = [[op.value(integers.arithmetic("mov", signless(name)), slot) for slot in slots] for slots in values]
    facts |= op.locate(operands[0], space, count * dtype.itemsize, write=True)
    for index, old in enumerate(olds):
        op.emit(handler, facts, old=op.target(old, dtype), b=values[0][index], c=values[-1][index], element=index)
    if barrier:
        _signal(op, barrier, space, dtype.itemsize)
    return None


def _exchange_wide(op: Emitter) -> None:
    operation, space = op.choice(("exch", "cas")), op.space()
    facts = op.ordering("relaxed", "gpu") | {"operation": operation, "dtype": U64}
    op.builder.features.add("ordered")
    old, address, *operands = without_cache_policy(op, 3 + (operation == "cas"))
    values = [op.source(half, U64) for operand in operands for half in op.halves(operand)]
    low, high = (op.target(half, U64) for half in op.halves(old))
    facts |= op.locate(address, space, 16, write=True)
    op.emit(memory.exchange_wide(), facts, old=low, high=high, b=values[0], values=values, count=len(values), element=0)


@instruction("st.async")
def store_and_signal(op: Emitter) -> None:
    (name, count), space = _elements(op, ("b32", "b64", *WORDS, "f32", "f64")), op.space(["shared::cluster"])
    op.ignore("mbarrier::complete_tx::bytes")
    facts = op.ordering("weak") | {"completion": "mbarrier"}
    (address, values, barrier), bits = op.operands(3), bits_type(TYPES[name])
    slots = [op.source(item, TYPES[name]) for item in op.items(values, count)]
    facts |= op.locate(address, space, count * bits.itemsize, write=True)
    op.emit(memory.store(bits, bits, count), facts, values=slots)
    _signal(op, barrier, space, count * bits.itemsize)


def _signal(op: Emitter, barrier: Operand, space: int, size: int) -> None:
    """Tells an mbarrier that an asynchronous store of `size` bytes is complete."""
    facts = op.locate(barrier, space, 8, write=True) | {"order": "release", "scope": "cluster"}
    emit_arrival(op, facts, size=size, sign=-1)


@instruction("cvta")
def convert_address(op: Emitter) -> None:
    towards_space, space = op.flag("to"), op.choice((*SPACES, *_PARAMETER_SPACES))
    op.type(["u64"])
    in_function = space in _PARAMETER_SPACES and not op.frame.function.is_entry
    if space in _PARAMETER_SPACES and not (in_function or towards_space):
        result, address = op.operands(2)
        return op.apply(integers.arithmetic("mov", I64), result, _in_parameters(op, address, U64))
    origin = (LOCAL if in_function else _WINDOWS.get(space, 0)) << NUMBER_SHIFT
    return op.apply(integers.arithmetic("add", I64), *op.operands(2), -origin if towards_space else origin)


@instruction("isspacep")
def is_in_space(op: Emitter) -> None:
    space = op.choice(("global", "local", "param", "param::entry", *_WINDOWS))
    p, a = op.operands(2)
    region = op.value(integers.shift("shr", U64), a, NUMBER_SHIFT)
    if space == "global":
        past_shared = op.value(integers.arithmetic("sub", I64), region, SHARED)
        return op.apply(comparison("gt", U64), p, past_shared, LOCAL - SHARED)
    inside = op.value(comparison("eq", I64), region, _WINDOWS.get(space, PARAMETERS))
    own: Operand = 1
    if space in ("shared", "shared::cta"):
        rank = op.value(integers.resize(U32, U64), op.value(integers.bit_field("bfe", U64), a, s.RANK_SHIFT, 8))
        own = op.value(comparison("eq", I32), rank, Name("%cluster_ctarank"))
    return op.apply(integers.arithmetic("and", PREDICATE), p, inside, own)


@instruction("mapa")
def map_to_rank(op: Emitter) -> None:
    op.ignore("shared::cluster")
    op.builder.features.add("peers")
    dtype = TYPES[op.type(("u32", "u64"))]
    d, a, rank = op.operands(3)
    op.apply(integers.bit_field("bfi", dtype), d, op.value(integers.resize(dtype, U32), rank), a, s.RANK_SHIFT, 8)


@instruction("getctarank")
def rank_of(op: Emitter) -> None:
    op.ignore("shared::cluster")
    dtype = TYPES[op.type(("u32", "u64"))]
    d, a = op.operands(2)
    op.apply(integers.resize(U32, dtype), d, op.value(integers.bit_field("bfe", dtype), a, s.RANK_SHIFT, 8))


@instruction("cp.async")
def copy_asynchronously(op: Emitter) -> None:
    sizes = (4, 8, 16) if op.choice(("ca", "cg")) == "ca" else (16,)
    op.choice(("shared", "shared::cta"))
    op.choice(["global"])
    to, source, size, *limit = without_cache_policy(op, 3, 1)
    size = op.immediate(size, sizes)
    if limit and op.register_type(limit[0]) == PREDICATE:  # If this predicate is true, the copy reads nothing.
        limit = [op.value(integers.selection(I32), 0, size, limit[0])]
    present, (base, displacement) = op.source(limit[0] if limit else size, U32), op.wide_address(source)
    op.builder.features.add("copies")
    facts = op.locate(to, s.IN_SHARED, size, write=True)
    handler = memory.issue_copy()
    op.emit(handler, facts, base=base, displacement=displacement, size=size, present=present, forgives=False, site=0)


@instruction("cp.async.commit_group", "cp.async.bulk.commit_group")
def commit_copies(op: Emitter) -> None:
    op.operands(0)
    bulk = "bulk" in op.name
    op.emit(memory.commit_copies(), {"pipe": "tma", "completion": "bulk group"} if bulk else None, bulk=bulk)


@instruction("cp.async.wait_group", "cp.async.wait_all")
def wait_for_copies(op: Emitter) -> None:
    operands = op.operands(op.name.endswith("group"))
    op.emit(memory.wait_for_copies(), groups_left=op.immediate(operands[0], range(2**16)) if operands else -1)


@instruction("prefetch", "prefetchu", "applypriority", "discard", "cp.async.bulk.prefetch")
def hint(op: Emitter) -> None:
    op.ignore(*SPACES, *_CACHE_HINTS, "L1", "L2", "param", "tensormap", "tensor", "tile", "L2::cache_hint")
    op.ignore("tile::gather4")
    op.ignore(*(f"{rank}d" for rank in range(1, 6)))


@instruction("createpolicy")
def create_policy(op: Emitter) -> None:
    op.ignore("fractional", "range", "cvt", "global", "L2", *_CACHE_HINTS)
    op.type(["b64"])
    op.apply(integers.arithmetic("mov", I64), op.operands(1, 3)[0], 0)
