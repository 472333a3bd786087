"""Integer arithmetic, logic, shifts and bit fields."""

from collections.abc import Sequence

from workbench.core.dtypes import I32, I64, U32, U64, DType, bits_type
from workbench.emulator.arithmetic import integers as meanings
from workbench.emulator.arithmetic.floats import ORDERS, PREDICATE, comparison
from workbench.emulator.arithmetic.meaning import paired
from workbench.emulator.ptx.emitter import Emitter
from workbench.emulator.ptx.instructions.registry import BITS, INTEGERS, SIGNED, WORDS, instruction
from workbench.emulator.ptx.syntax import TYPES, Group, Name, Operand

_PAIRS = ("s16x2", "u16x2")
_32_BITS = ("u32", "s32")


def signless(name: str) -> DType:
    """The one type for all integers of this size, so that operations which ignore the sign share a handler."""
    return PREDICATE if name == "pred" else TYPES[f"s{8 * TYPES[name].itemsize}"]


@instruction("add", "sub", "addc", "subc")
def add(op: Emitter) -> None:
    name = op.type(INTEGERS + _PAIRS)
    if name in _PAIRS and op.name == "add":
        op.compute(paired(meanings.arithmetic("add", TYPES["u16"])))
    elif op.name.endswith("c") or "cc" in op.modifiers:
        _carry(op, op.name[:3], TYPES[name], *op.operands(3))
    else:
        op.compute(meanings.arithmetic(op.name + ".sat" * (name == "s32" and op.flag("sat")), signless(name)))


def _carry(op: Emitter, operation: str, dtype: DType, d: Operand, a: Operand, b: Operand) -> None:
    """Adds or subtracts with the carry flag.

    A subtraction is a + ~b + 1, so it sets the flag when nothing was borrowed.
    """
    flag, subtracts = op.builder.own_slot("carry", PREDICATE), operation == "sub"
    result, carry_out = meanings.with_carry(bits_type(dtype))
    carry_in = flag if op.name.endswith("c") else int(subtracts)
    if subtracts:
        b = op.value(meanings.arithmetic("not", signless(f"u{8 * dtype.itemsize}")), b)
    total = op.value(result, a, b, carry_in)
    if op.flag("cc"):
        op.apply(carry_out, flag, a, b, carry_in)
    op.apply(meanings.arithmetic("mov", signless(f"u{8 * dtype.itemsize}")), d, total)


@instruction("mul", "mad", "madc", "mul24", "mad24")
def multiply(op: Emitter) -> None:
    narrow, adds = op.name.endswith("24"), op.name.startswith("mad")
    part = op.choice(("lo", "hi") if narrow or op.name == "madc" else ("lo", "hi", "wide"))
    name = op.type(_32_BITS if narrow else ("u32", "s32", "u16", "s16") if part == "wide" else INTEGERS)
    if part == "wide":
        return op.compute(meanings.wide_product(TYPES[name], add=adds))
    low = part == "lo" and not narrow
    product = meanings.arithmetic(f"mul{'24' * narrow}.{part}", signless(name) if low else TYPES[name])
    carries = op.name == "madc" or "cc" in op.modifiers
    if not adds or (low and not carries):
        return op.compute(meanings.arithmetic("mad.lo", signless(name)) if adds else product)
    d, a, b, c = op.operands(4)
    if carries:
        return _carry(op, "add", TYPES[name], d, op.value(product, a, b), c)
    addition = meanings.arithmetic("add" + ".sat" * (name == "s32" and op.flag("sat")), signless(name))
    return op.apply(addition, d, op.value(product, a, b), c)


@instruction("div", "rem")
def divide(op: Emitter) -> None:
    op.compute(meanings.division(op.name, TYPES[op.type(INTEGERS)]))


@instruction("abs", "neg", "sad")
def magnitude(op: Emitter) -> None:
    op.compute(meanings.arithmetic(op.name, TYPES[op.type(INTEGERS if op.name == "sad" else SIGNED)]))


@instruction("min", "max")
def extreme(op: Emitter) -> None:
    name = op.type(INTEGERS + _PAIRS)
    scalar = meanings.arithmetic(op.name + ".relu" * op.flag("relu"), TYPES[name.removesuffix("x2")])
    op.compute(paired(scalar) if name in _PAIRS else scalar)


@instruction("and", "or", "xor", "not", "cnot", "brev")
def logic(op: Emitter) -> None:
    name = op.type(BITS[::2] if op.name == "brev" else (*BITS, "pred"))
    op.compute(meanings.arithmetic("cnot" if (op.name, name) == ("not", "pred") else op.name, signless(name)))


@instruction("lop3")
def look_up(op: Emitter) -> None:
    op.type(["b32"])
    combine = op.optional(("and", "or"))
    result, a, b, c, table, *rest = op.operands(6 if combine else 5)
    d, p = op.pair(result)
    bits = op.value(meanings.LOOK_UP, a, b, c, op.immediate(table, range(256)))
    op.apply(meanings.arithmetic("mov", I32), d, bits)
    if combine:
        nonzero = op.value(comparison("ne", I32), bits, 0)
        op.apply(meanings.arithmetic(combine, PREDICATE), p, nonzero, *rest)


@instruction("shl", "shr")
def shift(op: Emitter) -> None:
    name = op.type(BITS + INTEGERS)
    op.compute(meanings.shift(op.name, TYPES[name]))


@instruction("shf")
def funnel_shift(op: Emitter) -> None:
    op.type(["b32"])
    op.compute(meanings.funnel_shift(left=op.choice("lr") == "l", wrap=_wraps(op)))


def _wraps(op: Emitter) -> bool:
    return bool(op.choice(("wrap", "clamp")) == "wrap")


@instruction("popc", "clz", "bfind")
def count_bits(op: Emitter) -> None:
    name = op.name + ".shiftamt" * (op.name == "bfind" and op.flag("shiftamt"))
    op.compute(meanings.bit_count(name, TYPES[op.type(WORDS if op.name == "bfind" else BITS[::2])]))


@instruction("bfe", "bfi")
def bit_field(op: Emitter) -> None:
    op.compute(meanings.bit_field(op.name, TYPES[op.type(WORDS if op.name == "bfe" else BITS[::2])]))


@instruction("bmsk")
def bit_mask(op: Emitter) -> None:
    op.type(["b32"])
    op.compute(meanings.bit_mask(wrap=_wraps(op)))


@instruction("szext")
def extend(op: Emitter) -> None:
    op.compute(meanings.extension(TYPES[op.type(_32_BITS)], wrap=_wraps(op)))


@instruction("fns")
def nth_set_bit(op: Emitter) -> None:
    op.type(["b32"])
    op.compute(meanings.NTH_SET_BIT)


@instruction("prmt")
def permute(op: Emitter) -> None:
    op.type(["b32"])
    op.compute(meanings.permutation(op.optional(meanings.PERMUTATION_MODES)))


@instruction("dp4a", "dp2a")
def dot(op: Emitter) -> None:
    first = 2 * (op.name == "dp2a" and op.choice(("lo", "hi")) == "hi")
    a_signed, b_signed = (op.type(_32_BITS) == "s32" for _ in range(2))
    op.compute(meanings.packed_dot(int(op.name[2]), first, a_signed=a_signed, b_signed=b_signed))


def _video_operands(op: Emitter, count: int) -> list[Operand]:
    operands = op.operands(count)
    if any(isinstance(operand, Name) and "." in operand.text for operand in operands):
        op.refuse("selectors on the operands of a video instruction")
    return operands


@instruction("vadd", "vsub", "vabsdiff", "vmin", "vmax")
def scalar_video(op: Emitter) -> None:
    """The operands are extended by their own types, so that the result is exact until it is saturated or cut."""
    d_type, a_type, b_type = (TYPES[op.type(_32_BITS)] for _ in range(3))
    adds = op.flag("add")
    d, a, b, *c = _video_operands(op, 4 if adds or op.optional(("min", "max")) else 3)
    if c and not adds:
        op.refuse("a video instruction's secondary .min or .max")
    a, b = op.value(meanings.resize(I64, a_type), a), op.value(meanings.resize(I64, b_type), b)
    exact = op.value(meanings.arithmetic("sub" if op.name == "vabsdiff" else op.name[1:], I64), a, b)
    if op.name == "vabsdiff":
        exact = op.value(meanings.arithmetic("abs", I64), exact)
    narrow = op.value(meanings.resize(d_type, I64, saturate=op.flag("sat")), exact)
    op.apply(meanings.arithmetic("add", I32), d, narrow, c[0] if adds else 0)


@instruction(*(f"{name}{count}" for name in (*meanings.VIDEO_OPERATIONS, "vset") for count in (2, 4)))
def video(op: Emitter) -> None:
    name, count = op.name[:-1], int(op.name[-1])
    _video_operands(op, 4)
    signs = tuple(op.type(_32_BITS) == "s32" for _ in range(2 if name == "vset" else 3))
    mode = op.optional(("add", "sat")) or "wrap"
    if name == "vset":
        order = op.choice(("eq", "ne", "lt", "le", "gt", "ge"))
        op.compute(meanings.video(f"vset.{order}", ORDERS[order], count, (False, *signs), mode))
    else:
        op.compute(meanings.video(name, meanings.VIDEO_OPERATIONS[name], count, signs, mode))


@instruction("mov")
def move(op: Emitter) -> None:
    if op.flag("b128"):
        return _move_wide(op)
    name = op.type((*BITS, *INTEGERS, "f32", "f64", "pred", "f16", "bf16", "f16x2", "bf16x2", "b8", "u8", "s8"))
    (d, a), whole = op.operands(2), bits_type(TYPES[name])
    parts = [side.items for side in (d, a) if isinstance(side, Group) and len(side.items) > 1]
    if not parts:
        constant = op.constant(int(bool(a)), PREDICATE) if name == "pred" and isinstance(a, int) else None
        return op.apply(meanings.arithmetic("mov", signless(name)), d, constant or op.source(a, TYPES[name]))
    count = len(parts[0])
    if count not in (2, 4) or count > whole.itemsize:
        op.fail(f"{8 * whole.itemsize} bits do not make {count} parts")
    part = TYPES[f"u{8 * whole.itemsize // count}"]
    if not isinstance(d, Group):
        return op.apply(meanings.concatenation(part, count), d, *parts[0])
    for index, item in enumerate(parts[0]):
        op.apply(meanings.extraction(part, whole, index), item, a)
    return None


def _move_wide(op: Emitter) -> None:
    def parts(side: Operand) -> Sequence[Operand]:
        is_split = isinstance(side, Group) and len(side.items) in (2, 4)
        return side.items if isinstance(side, Group) and is_split else op.halves(side)

    results, sources = map(parts, op.operands(2))
    if len(sources) == 4:
        sources = [op.value(meanings.concatenation(U32, 2), *sources[first : first + 2]) for first in (0, 2)]
    for index, result in enumerate(results):
        if len(results) == 4:
            op.apply(meanings.extraction(U32, U64, index % 2), result, sources[index // 2])
        else:
            op.apply(meanings.arithmetic("mov", I64), result, sources[index])
