"""The matrix instructions: ldmatrix, stmatrix, movmatrix, mma, wmma and wgmma."""

import re
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from workbench.core.dtypes import I32, U32, U64, DType, NDArray, bits_type
from workbench.core.fragments import (
    Fragment,
    accumulator_fragment,
    byte_matrices_fragment,
    lhs_fragment,
    matrices_fragment,
    rhs_fragment,
    tiled,
    transposed,
)
from workbench.emulator.arithmetic import integers
from workbench.emulator.arithmetic.conversions import between_floats
from workbench.emulator.arithmetic.floats import PREDICATE, Modifiers
from workbench.emulator.arithmetic.formats import FORMATS
from workbench.emulator.arithmetic.meaning import Meaning
from workbench.emulator.arithmetic.tensor import ROWS, TensorOp, sparse_core, tensor_core
from workbench.emulator.ptx.emitter import Emitter
from workbench.emulator.ptx.instructions.registry import instruction
from workbench.emulator.ptx.micro_ops import NO_REGISTER
from workbench.emulator.ptx.syntax import TYPES, Group, Operand
from workbench.emulator.ptx.vm import matrices
from workbench.emulator.ptx.vm import state as s
from workbench.emulator.ptx.vm.effects import Action, Effects

_FP8, _INT8 = ("e4m3", "e5m2", "e2m3", "e3m2", "e2m1"), ("s8", "u8")  # Each element has a byte to itself.
_INPUTS = ("f16", "bf16", "tf32", "f64", *_FP8, *_INT8)
_ACCUMULATORS = ("f32", "f16", "s32", "f64")
_MMA_SHAPES = {
    **dict.fromkeys(("f16", "bf16"), ("m16n8k8", "m16n8k16")),
    **dict.fromkeys(_FP8, ("m16n8k16", "m16n8k32")),
    **dict.fromkeys(_INT8, ("m8n8k16", "m16n8k16", "m16n8k32")),
    "tf32": ("m16n8k4", "m16n8k8"),
    "f64": ("m8n8k4", "m16n8k4", "m16n8k8", "m16n8k16"),
}
_WMMA_SHAPES = ("m16n16k16", "m32n8k16", "m8n32k16", "m16n16k8", "m8n8k4", "m8n8k32", "m8n8k128")
PACKED_BITS = {"b4x16_p64": 4, "b6x16_p32": 6}  # Sixteen such elements fill the start of 16 bytes.
_SCALE_COUNTS = {"mxf8f6f4": (1,), "mxf4": (2,), "mxf4nvf4": (2, 4)}
_PER_BYTE = {"s4": 2, "u4": 2, "b1": 8}


class RegisterMatrix(NamedTuple):
    """A matrix spread over a warp's registers."""

    shape: tuple[int, int]
    dtype: DType
    fragment: Fragment
    values: int  # how many elements each lane holds

    @property
    def register(self) -> DType:
        return U64 if self.dtype.itemsize == 8 else U32

    def elements(self, op: Emitter, operand: Operand, *, written: bool) -> tuple[NDArray, NDArray, NDArray]:
        """Returns each element's offset in the registers, its row and its column, as arrays over lanes and values."""
        per_register = self.register.itemsize // self.dtype.itemsize
        find = op.target if written else op.source
        slots = np.array([find(item, self.register) for item in op.items(operand, self.values // per_register)])
        lane, value = np.indices((32, self.values))
        in_register = lane * self.register.itemsize + value % per_register * self.dtype.itemsize
        places = slots[value // per_register] + in_register
        return places, *self.fragment(lane, value)

    def table(self, op: Emitter, operand: Operand, *, written: bool = False) -> NDArray:
        """Returns a matrix with each element's offset in the registers."""
        table = np.empty(self.shape, np.int64)
        distinct = table.size // 32  # Where a fragment repeats its elements, the first copy counts.
        places, rows, columns = (part[:, :distinct] for part in self.elements(op, operand, written=written))
        table[rows, columns] = places
        return table


def _matrix(shape: tuple[int, int], name: str, fragment: Fragment, values: int | None = None) -> RegisterMatrix:
    return RegisterMatrix(shape, bits_type(TYPES[name]), fragment, values or shape[0] * shape[1] // 32)


def _per_register(name: str) -> int:
    return max(4 // TYPES[name].itemsize, 1)


def _shape(op: Emitter, allowed: Collection[str]) -> tuple[int, int, int]:
    m, n, k = map(int, re.findall(r"\d+", op.choice(allowed)))
    return m, n, k


def _step(op: Emitter, a: str, b: str, c: str, depth: int) -> TensorOp:
    family = _FP8 if a in _FP8 else _INT8 if a in _INT8 else (a,)
    accumulators = (
        ("s32",) if a in _INT8 else ("f64",) if a == "f64" else ("f32", "f16") if a in ("f16", *_FP8) else ("f32",)
    )
    if b not in family or c not in accumulators:
        op.fail(f"a tensor core does not multiply .{a} by .{b} into .{c}")
    if a == "f64" and op.optional(("rz", "rm", "rp")):
        op.refuse("a directed rounding in a tensor core")
    op.ignore("rn")
    rule = op.builder.architecture.sum_rule(op.name.partition(".")[0], a)
    return TensorOp(a, b, c, depth, rule, saturate=a in _INT8 and op.flag("satfinite"))


@instruction("ldmatrix", "stmatrix")
def move_matrices(op: Emitter) -> None:
    stores, count = op.name == "stmatrix", int(op.choice(("x1", "x2", "x4"))[1])
    shape = op.choice(("m8n8", "m16n8") if stores else ("m8n8", "m16n16", "m8n16"))
    registers, address = op.operands(2)[:: -1 if stores else 1]
    bits = PACKED_BITS[op.choice(PACKED_BITS)] if op.flag("b8x16") else 0
    if bits and shape != "m8n16":
        op.refuse("a transposing load of packed elements")
    name, is_transposed = "b8" if bits else op.type(["b16" if shape == "m8n8" else "b8"]), op.flag("trans")
    fragment = matrices_fragment(count, 2, is_transposed) if shape == "m8n8" else byte_matrices_fragment(shape, count)
    matrix = _matrix(((16 if shape == "m16n16" else 8) * count, 16 // TYPES[name].itemsize), name, fragment)
    packed = _temporaries(op, count) if bits else registers
    table = matrix.table(op, packed, written=not stores)
    if bits:  # A lane's four elements have bits // 2 bytes, and the rest of the row is padding.
        table = table[:, [*(4 * lane + byte for lane in range(4) for byte in range(bits // 2)), *[0] * (16 - 2 * bits)]]
        table[:, 2 * bits :] = s.SINK
    op.converge()
    (base, dtype, displacement), rows = op.address(address), min(len(table), 32)
    facts = op.locate_at(base, dtype, displacement, op.space(("shared", "shared::cta")), 16, write=stores, lanes=rows)
    op.emit(matrices.move_matrices(matrix.dtype, stores), facts, rows=rows, elements=table)
    for register, word in zip(op.items(registers, count), packed.items, strict=True) if bits else ():
        op.apply(integers.spread(bits), register, word)


@instruction("movmatrix")
def transpose(op: Emitter) -> None:
    for modifier in ("m8n8", "trans", "b16"):
        op.choice([modifier])
    d, a = op.operands(2)
    table = _matrix((8, 8), "b16", accumulator_fragment(8)).table(op, a)
    op.converge()
    op.emit(matrices.permute_halves(), d=op.target(d, U32), sources=table.T)


def _multiply(
    op: Emitter,
    steps: Sequence[TensorOp],
    lhs: NDArray,
    rhs: NDArray,
    c: RegisterMatrix,
    c_at: Operand,
    d_at: Operand,
    depth: int,
    core_of: Callable[[TensorOp], Any] = tensor_core,
) -> None:
    """Emits D = A B + C. The steps take equal shares of k in turn, and `depth` is the k in the instruction's shape."""
    before, after = c.table(op, c_at), c.table(op, d_at, written=True)
    handler = matrices.multiply(bits_type(TYPES.get(steps[0].a, TYPES["u8"])), c.dtype)
    if c.shape[0] < ROWS:
        zeros = op.constant(0, U64)
        lhs, before, after = (
            np.vstack([t, np.full_like(t, x)]) for t, x in ((lhs, zeros), (before, zeros), (after, s.SINK))
        )
    op.converge()
    facts = {"multiply_adds": min(c.shape[0], ROWS) * c.shape[1] * depth // len(steps)}
    share = len(rhs) // len(steps)
    for number, step in enumerate(steps):
        ks = slice(number * share, (number + 1) * share)
        core, sums = core_of(step).address, after if number else before
        for rows in (slice(first, first + ROWS) for first in range(0, len(lhs), ROWS)):
            tables = {"a": lhs[rows, ks].T, "b": rhs[ks].T, "c": sums[rows].T, "d": after[rows].T}
            op.emit(handler, facts, core=core, depth=share, columns=c.shape[1], **tables)


def _temporaries(op: Emitter, count: int) -> Group:
    return Group("{", tuple(op.temporary(U32) for _ in range(count)))


def _as_bytes(op: Emitter, name: str, operand: Operand, count: int, *, inverted: bool = False) -> list[Group]:
    """Widens elements of 4 bits or 1 bit to bytes. Returns a group of registers for each position within a byte."""
    bits, sign_extension = 8 // _PER_BYTE[name], [("xor", 8), ("add", 0x78), ("xor", 0x80)]
    steps = [("xor", 1)] * inverted + [("and", 2**bits - 1)] + sign_extension * (name == "s4")

    def widened(register: Operand, shift: int) -> Operand:
        value = op.value(integers.shift("shr", U32), register, shift)
        for operation, byte in steps:
            op.apply(integers.arithmetic(operation, I32), value, value, byte * 0x01010101)
        return value

    return [Group("{", tuple(widened(x, shift) for x in op.items(operand, count))) for shift in range(0, 8, bits)]


def _multiply_narrow(op: Emitter) -> None:
    """Multiplies elements of 4 bits or 1 bit with the 8-bit arithmetic.

    A xor B is computed as A (not B) + (not A) B.
    """
    a = op.choice(_PER_BYTE)
    b = op.choice(["b1"] if a == "b1" else ("s4", "u4"))
    m, n, k = _shape(op, [f"m{m}n8k{k * _PER_BYTE[a]}" for m, k in ((8, 16), (16, 16), (16, 32))])
    for modifier in ("row", "col", "s32", "s32", *["popc"] * (a == "b1")):
        op.choice([modifier])
    differences = a == "b1" and op.choice(("and", "xor")) == "xor"
    inversions = [(False, True), (True, False)] if differences else [(False, False)]
    k //= _PER_BYTE[a]
    d_at, a_at, b_at, c_at = op.operands(4)
    left, right = _matrix((m, k), "s8", lhs_fragment(m, 4)), _matrix((k, n), "s8", rhs_fragment(4))
    lhs = [left.table(op, x) for flip, _ in inversions for x in _as_bytes(op, a, a_at, m * k // 128, inverted=flip)]
    rhs = [right.table(op, x) for _, flip in inversions for x in _as_bytes(op, b, b_at, k * n // 128, inverted=flip)]
    sums = _matrix((m, n), "s32", accumulator_fragment(m))
    zeros, products = Group("{", (0,) * sums.values), _temporaries(op, sums.values)
    steps = [TensorOp("s8", "s8", "s32", k)] * len(lhs)
    _multiply(op, steps, np.hstack(lhs), np.vstack(rhs), sums, zeros, products, k * _PER_BYTE[a])
    add = integers.arithmetic("add.sat" if op.flag("satfinite") else "add", I32)  # It saturates once, at the end.
    totals = [op.value(add, c, x) for c, x in zip(op.items(c_at, sums.values), products.items, strict=True)]
    for d, total in zip(op.items(d_at, sums.values), totals, strict=True):
        op.apply(integers.arithmetic("mov", I32), d, total)


@instruction("mma")
def mma(op: Emitter) -> None:
    is_sparse = bool(op.optional(("sp", "sp::ordered_metadata")))
    kind = (op.optional([f"kind::{name}" for name in ("f8f6f4", *_SCALE_COUNTS)]) or "").removeprefix("kind::")
    scales, is_fp4 = scale_count(op, kind), kind.startswith("mxf4")
    if is_sparse and (scales or _PER_BYTE.keys() & op.modifiers):
        op.refuse("a sparse mma with scales, or with 4-bit integers")
    if _PER_BYTE.keys() & op.modifiers:
        return _multiply_narrow(op)
    d, a, b, c = (op.type(allowed) for allowed in (_ACCUMULATORS, _INPUTS, _INPUTS, _ACCUMULATORS))
    if d != c or (a == "f16" and "m8n8k4" in op.modifiers):
        op.refuse("Volta's form of mma, or C and D of different types")
    shapes = [f"m16n8k{size // TYPES[a].itemsize}" for size in (32, 64)] if is_sparse else _MMA_SHAPES[a]
    m, n, depth = _shape(op, ["m16n8k64"] if is_fp4 else shapes)
    if (op.choice(("row", "col")), op.choice(("row", "col"))) != ("row", "col"):
        op.fail("the layouts must be .row.col")
    k = depth // 2 if is_fp4 or is_sparse else depth  # A's stored elements, with two fp4 values as one
    d_at, a_at, b_at, c_at, *more = op.operands(4 + 2 * is_sparse + 4 * bool(scales))
    lhs = _matrix((m, k), a, lhs_fragment(m, _per_register(a))).table(op, a_at)
    rhs = _matrix((k << is_sparse, n), b, rhs_fragment(_per_register(b))).table(op, b_at)
    step = _step(op, a, b, c, k)
    if is_fp4:
        step = step._replace(a="fp4", b="fp4", rule=op.builder.architecture.sum_rule("mma", "fp4"))
    if TYPES[a].itemsize == 1 and a not in _INT8 and not step.rule:
        op.fail(f"this target's mma does not take .{a}")
    if scales:
        step = step._replace(scales=scales, scale_type=op.choice(("ue8m0", "ue4m3")[: 1 + (scales == 4)]))
        lhs = np.hstack([lhs, _scales(op, more[0], more[1], scales, rows=16)])
        rhs = np.vstack([rhs, _scales(op, more[2], more[3], scales, rows=8).T])
    if is_sparse:
        lhs = np.hstack([lhs, _metadata(op, TYPES[a].itemsize, k, *more)])
    sums = _matrix((m, n), c, accumulator_fragment(m))
    return _multiply(op, [step], lhs, rhs, sums, c_at, d_at, depth, sparse_core if is_sparse else tensor_core)


def scale_count(op: Emitter, kind: str) -> int:
    """Takes the modifiers of a block-scaled product, and returns how many scales each row has. Without any it is 0."""
    if not (allowed := _SCALE_COUNTS.get(kind)):
        return 0
    op.choice(["block_scale"])
    names = {f"scale_vec::{count}X": count for count in allowed} | {"block32": allowed[0]}
    names |= {"block16": 4} if 4 in allowed else {}
    return names.get(op.optional(names), allowed[0])


def _scales(op: Emitter, register: Operand, selectors: Operand, count: int, rows: int) -> NDArray:
    """The offsets in the registers of the scales of A's 16 rows, or of B's 8 columns."""
    byte, thread = map(op.frame.constant_in, op.items(selectors, 2))
    if not (isinstance(byte, int) and isinstance(thread, int)):
        op.refuse("selectors of scales that are not constants")
    op.immediate(byte, range(0, 4, count)), op.immediate(thread, range(32 // rows))
    line, index = np.indices((rows, count))
    places: NDArray = op.source(register, U32) + 4 * (line % 8 * 4 + line // 8 + thread * rows // 8) + byte + index
    return places


def _metadata(op: Emitter, size: int, stored: int, register: Operand, selector: Operand) -> NDArray:
    """The offsets of the bytes of each row's metadata, padded so that A's table is as deep as B's."""
    count = stored // (2 if size == 4 else 4)
    lanes = count // 2  # of each group of four, which hold the metadata of rows g and g + 8
    row, index = np.indices((ROWS, count))
    lane, byte = (row // 8 + index // 4 * 2, index % 4) if size == 1 else (index // 2, row // 8 * 2 + index % 2)
    lane += row % 8 * 4 + lanes * op.immediate(selector, range(4 // lanes))
    held = np.array([op.value(integers.bit_field("bfe", U32), register, 8 * each, 8) for each in range(4)])
    return np.hstack([held[byte] + 4 * lane, np.full((ROWS, stored - count), op.constant(0, U64))])


def _wmma_matrix(op: Emitter, role: str, m: int, n: int, k: int, name: str) -> RegisterMatrix:
    """PTX leaves wmma's fragment layouts unspecified.

    These are the layouts of the mma instructions that ptxas emits.
    """
    if role in "cd":
        tall = tiled(accumulator_fragment(16), 4, (16, 0), 2)
        return _matrix((m, n), name, tall if m == 32 else transposed(tall) if n == 32 else accumulator_fragment(m))
    if k != {"tf32": 8, "f64": 4}.get(name, 16) or name in _FP8:
        op.fail(f"this shape does not take .{name}")
    lines, other = (m, n) if role == "a" else (n, m)
    rows = 16 if lines > other or (lines == 16 and role == "a") else 8
    fragment = tiled(lhs_fragment(rows, _per_register(name)), rows * k // 32, (rows, 0), lines // rows)
    values = 16 if name == "f16" else None  # An f16 fragment always has 8 registers, and repeats elements to fill them.
    shape, fragment = ((m, k), fragment) if role == "a" else ((k, n), transposed(fragment))
    return _matrix(shape, name, fragment, values)


@instruction("wmma.load", "wmma.store")
def move_fragment(op: Emitter) -> None:
    stores = op.name == "wmma.store"
    role, by_rows = op.choice("d" if stores else "abc"), op.choice(("row", "col")) == "row"
    (m, n, k), (first, second, stride) = _shape(op, _WMMA_SHAPES), op.operands(2, 1)
    if role in "ab" and (narrow := op.optional(_PER_BYTE)):  # Narrow elements are moved as bytes.
        matrix = _wmma_matrix(op, role, m, n, k // _PER_BYTE[narrow], "u8")
        stride = stride and op.value(integers.division("div", I32), stride, _PER_BYTE[narrow])
    else:
        matrix = _wmma_matrix(op, role, m, n, k, op.type(_INPUTS if role in "ab" else _ACCUMULATORS))
    address, registers = (first, second) if stores else (second, first)
    places, rows, columns = matrix.elements(op, registers, written=not stores)
    lines, positions = (rows, columns) if by_rows else (columns, rows)
    length = matrix.shape[by_rows]
    (base, displacement), stride = op.wide_address(address), op.source(length if stride is None else stride, I32)
    space, alignment = op.space(("global", "shared", "shared::cta")), min(length * matrix.dtype.itemsize, 16)
    in_memory = {"base": base, "displacement": displacement, "stride": stride, "space": space, "alignment": alignment}
    tables = {"count": places.size, "elements": places, "lines": lines, "positions": positions}
    op.converge()
    op.emit(matrices.move_fragment(matrix.dtype, stores), {"space": space}, **in_memory, **tables)


@instruction("wmma.mma")
def wmma(op: Emitter) -> None:
    if _PER_BYTE.keys() & op.modifiers:
        return _multiply_narrow(op)
    op.ignore("row", "col")
    m, n, k = _shape(op, _WMMA_SHAPES)
    d = op.type(_ACCUMULATORS)
    a, b = ("f16", "f16") if sum(name in TYPES for name in op.modifiers) == 1 else (op.type(_INPUTS), op.type(_INPUTS))
    c = op.type(("f16", "f32") if a == "f16" and d in ("f16", "f32") else [d])
    summed = d if c == d else "f32"
    lhs, rhs, sums = (_wmma_matrix(op, role, m, n, k, name) for role, name in zip("abc", (a, b, summed), strict=True))
    d_at, a_at, b_at, c_at = op.operands(4)
    if c != summed:
        c_at = Group("{", tuple(_widen_half(op, pair, half) for pair in op.items(c_at, 4) for half in range(2)))
    result = d_at if d == summed else _temporaries(op, 8)
    count = 2 if a == "tf32" else 1  # For tf32, ptxas emits two steps of depth 4.
    steps = [_step(op, a, b, summed, k // count)] * count
    _multiply(op, steps, lhs.table(op, a_at), rhs.table(op, b_at), sums, c_at, result, k)
    if d != summed:
        halves = [op.value(_conversion("f16", "f32"), value) for value in result.items]
        for pair, low, high in zip(op.items(d_at, 4), halves[::2], halves[1::2], strict=True):
            op.apply(integers.concatenation(TYPES["u16"], 2), pair, low, high)
    return None


def _conversion(to: str, source: str) -> Meaning:
    return between_floats(FORMATS[to], FORMATS[source], Modifiers(), finite=False)


def _widen_half(op: Emitter, pair: Operand, half: int) -> Operand:
    return op.value(_conversion("f32", "f16"), op.value(integers.extraction(TYPES["u16"], U32, half), pair))


@instruction("wgmma.mma_async")
def wgmma(op: Emitter) -> None:
    if "b1" in op.modifiers:
        op.refuse("wgmma on single bits")
    d, a, b = op.type(_ACCUMULATORS[:3]), op.type(_INPUTS), op.type(_INPUTS)
    size = TYPES[a].itemsize
    _, n, k = _shape(op, [f"m64n{n}k{32 // size}" for n in range(8, 257, 8)])
    step, described = _step(op, a, b, d, k), not isinstance(op.operands(4, 4)[1], Group)
    d_at, a_at, b_at, scale_d, *options = op.operands(4 if a in _INT8 else 7 + described if size == 2 else 6)
    negated = sum(op.immediate(scale, (1, -1)) < 0 for scale in options[:2]) == 1
    *_, a_transposed, b_transposed = (0, 0, *(op.immediate(flag, (0, 1)) for flag in options[2:]))
    accumulator = _matrix((ROWS, n), d, accumulator_fragment(ROWS))
    sums, lhs = accumulator.table(op, d_at, written=True).T, _matrix((ROWS, k), a, lhs_fragment(ROWS, _per_register(a)))
    operands: dict[str, Any] = {"a": () if described else lhs.table(op, a_at).T, "a_sign": negated << 8 * size - 1}
    operands |= {"a_descriptor": op.source(a_at, U64) if described else NO_REGISTER, "a_k_major": not a_transposed}
    operands |= {"b_descriptor": op.source(b_at, U64), "b_k_major": not b_transposed}
    operands["scale_d"] = op.source(scale_d, PREDICATE)
    op.converge()
    handler = matrices.multiply_described(lhs.dtype, accumulator.dtype)
    op.emit(handler, {"multiply_adds": ROWS * n * k}, core=tensor_core(step).address, columns=n, d=sums, **operands)


@instruction("wgmma.fence", "wgmma.commit_group")
def order_wgmmas(op: Emitter) -> None:
    op.operands(0)
    op.ignore("sync", "aligned")
    action: Action = "fence" if op.name == "wgmma.fence" else "commit"
    op.declare(Effects(action, "tensor", completion="wgmma group", converges=True))


@instruction("wgmma.wait_group")
def wait_for_wgmmas(op: Emitter) -> None:
    groups_left = op.immediate(op.operands(1)[0], range(2**16))
    op.converge()
    op.emit(matrices.wait_for_warpgroup(), groups_left=groups_left)
