"""LLVM operations that numba lacks. Those that take raw addresses are the emulator's only unchecked code."""

import itertools
from collections.abc import Callable
from typing import Any

from workbench.emulator.numba_internals import cgutils, intrinsic, ir, types

_I1, _I32, _I64 = map(ir.IntType, (1, 32, 64))


def _intrinsic(definition: Callable[..., Any]) -> Any:
    """The definition gets the arguments' numba types. It returns a signature, and a function that emits the IR."""
    return intrinsic(definition)


def _of_one_type(instruction: str, *constants: Any) -> Any:
    """An LLVM instruction with one operand, whose result has the same type."""
    return intrinsic(
        lambda _, value: (
            value(value),
            lambda context, builder, signature, values: getattr(builder, instruction)(*values, *constants),
        )
    )


count_ones, reverse_bits = _of_one_type("ctpop"), _of_one_type("bitreverse")
count_leading_zeros, count_trailing_zeros = _of_one_type("ctlz", _I1(0)), _of_one_type("cttz", _I1(0))


@_intrinsic
def fused_multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c with one rounding, whether or not the processor has fma."""
    return a(a, a, a), lambda context, builder, signature, values: builder.fma(*values)


@_intrinsic
def reinterpret(_: Any, value: Any, to: Any) -> Any:
    """The same bits as a value of the type `to`, which must have the same size."""
    target = to.instance_type
    if target.bitwidth != value.bitwidth:
        return None
    return target(value, to), lambda context, builder, signature, values: builder.bitcast(
        values[0], context.get_value_type(target)
    )


def _cast_address(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.inttoptr(values[0], context.get_value_type(signature.return_type))


@_intrinsic
def at(_: Any, address: Any, like: Any) -> Any:
    """A pointer to host memory, of the type `like` or of the elements of the array `like`. Nothing checks it."""
    pointer = types.CPointer(like.dtype if isinstance(like, types.Array) else like.instance_type)
    return pointer(types.int64, like), _cast_address


@_intrinsic
def multiply_high(_: Any, a: Any, b: Any) -> Any:
    """The upper half of the double-width product."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        wide, extend = ir.IntType(2 * a.bitwidth), builder.sext if a.signed else builder.zext
        product = builder.mul(*(extend(value, wide) for value in values))
        return builder.trunc(builder.lshr(product, wide(a.bitwidth)), values[0].type)

    return a(a, a), generate


@_intrinsic
def set_rounding(_: Any, mode: Any) -> Any:
    """Sets the rounding mode, numbered as C's FLT_ROUNDS.

    LLVM moves arithmetic across this call unless that is `pinned`.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        function = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(ir.VoidType(), [_I32]), "llvm.set.rounding"
        )
        builder.call(function, [builder.trunc(values[0], _I32)])

    return types.void(types.int64), generate


@_intrinsic
def pinned(_: Any, value: Any) -> Any:
    """Returns an f64 unchanged. LLVM must have computed it by this point, and knows nothing about it afterwards."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = builder.asm(ir.FunctionType(_I64, [_I64]), "", "=r,0", [builder.bitcast(values[0], _I64)], True)
        return builder.bitcast(bits, values[0].type)

    return types.float64(types.float64), generate


@_intrinsic
def hidden(_: Any, count: Any) -> Any:
    """Hides a loop's literal count from LLVM, which would unroll the loop to scalar code and not vectorise it."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        literal = _I64(count.literal_value)
        one = builder.asm(ir.FunctionType(_I64, [_I64]), "", "=r,0", [_I64(1)], False)
        return builder.mul(builder.and_(one, _I64(0xFFFF)), literal)

    return (types.int64(count), generate) if isinstance(count, types.IntegerLiteral) else None


@_intrinsic
def scratch(_: Any, count: Any, element: Any) -> Any:
    """A pointer to `count` elements on the stack, not initialised."""
    pointer = types.CPointer(element.instance_type)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        with builder.goto_entry_block():
            space = builder.alloca(ir.ArrayType(context.get_data_type(pointer.dtype), count.literal_value))
            space.align = 64
        return builder.bitcast(space, context.get_value_type(pointer))

    return (pointer(count, element), generate) if isinstance(count, types.IntegerLiteral) else None


def _call_libc(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


@_intrinsic
def allocate(_: Any, size: Any) -> Any:
    """Allocates `size` zeroed bytes. Returns their address, or 0 if there is no memory."""
    return types.int64(types.int64), lambda context, builder, signature, values: builder.ptrtoint(
        _call_libc(builder, "calloc", cgutils.voidptr_t, values[0], _I64(1)), _I64
    )


@_intrinsic
def free(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        _call_libc(builder, "free", ir.VoidType(), builder.inttoptr(values[0], cgutils.voidptr_t))

    return types.void(types.int64), generate


@_intrinsic
def address_of(_: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda context, builder, signature, values: builder.ptrtoint(values[0], _I64)


@_intrinsic
def record(_: Any, address: Any, dtype: Any) -> Any:
    """The structured value at an address. Assigning to its fields writes there."""
    return dtype.dtype(types.int64, dtype), _cast_address


@_intrinsic
def table(_: Any, record: Any, offset: Any) -> Any:
    """A pointer to the 32-bit integers that start `offset` bytes into a record. Micro-ops keep their lists there."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        start = builder.gep(builder.bitcast(values[0], cgutils.voidptr_t), [values[1]])
        return builder.bitcast(start, _I32.as_pointer())

    return types.CPointer(types.int32)(record, types.int64), generate


@_intrinsic
def call(_: Any, address: Any, arguments: Any) -> Any:
    """Calls a `Callback` with a tuple of integers."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        function = builder.inttoptr(values[0], ir.FunctionType(_I64, [_I64] * len(arguments)).as_pointer())
        return builder.call(function, cgutils.unpack_tuple(builder, values[1]))

    return types.int64(types.int64, types.UniTuple(types.int64, len(arguments))), generate


def _as_lanes(context: Any, builder: Any, value: Any, pointer: Any) -> Any:
    return builder.bitcast(value, ir.VectorType(context.get_data_type(pointer.dtype), 32).as_pointer())


@_intrinsic
def blend(_: Any, target: Any, source: Any, mask: Any) -> Any:
    """Copies those of 32 elements whose bits are set in `mask`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        to, new = (_as_lanes(context, builder, value, target) for value in values[:2])
        bits = builder.trunc(values[2], _I32)
        with builder.if_else(builder.icmp_signed("==", bits, _I32(-1)), likely=True) as (all_lanes, some_lanes):
            with all_lanes:
                builder.store(builder.load(new, align=1), to, align=1)
            with some_lanes:
                chosen = builder.bitcast(bits, ir.VectorType(_I1, 32))
                builder.store(
                    builder.select(chosen, builder.load(new, align=1), builder.load(to, align=1)), to, align=1
                )

    return types.void(target, source, types.int64), generate


@_intrinsic
def ballot(_: Any, lanes: Any) -> Any:
    """Returns a mask with a bit for each of 32 integers that is not zero."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = builder.load(_as_lanes(context, builder, values[0], lanes), align=1)
        return builder.zext(builder.bitcast(builder.icmp_unsigned("!=", vector, vector.type(None)), _I32), _I64)

    return types.int64(lanes), generate


@_intrinsic
def look_up(_: Any, target: Any, table: Any, addresses: Any, furthest: Any) -> Any:
    """Loads a word for each of 32 lanes from a table of 32 words, which starts at lane 0's address.

    It does so only if every address is aligned and at most `furthest` bytes past lane 0's, and returns whether it did.
    The IR is written so that LLVM turns it into vector permutes.
    """

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        half = ir.VectorType(_I32, 16)

        def parts(pointer: Any) -> list[Any]:
            return [builder.gep(builder.bitcast(pointer, half.as_pointer()), [_I32(i)]) for i in range(2)]

        def everywhere(value: Any) -> Any:
            return builder.shuffle_vector(builder.insert_element(half(None), value, _I32(0)), half(None), half(None))

        first, limit = (everywhere(builder.trunc(value, _I32)) for value in (builder.load(values[2]), values[3]))
        lanes = builder.load(_as_lanes(context, builder, values[2], addresses), align=1)
        lanes = builder.trunc(lanes, ir.VectorType(_I32, 32))
        halves = (builder.shuffle_vector(lanes, lanes, half(list(range(start, start + 16)))) for start in (0, 16))
        steps = [builder.sub(part, first) for part in halves]
        # Rotating makes a misaligned step a huge one.
        indices = [
            builder.or_(builder.lshr(step, half([2] * 16)), builder.shl(step, half([30] * 16))) for step in steps
        ]
        beyond = [builder.icmp_unsigned(">", index, builder.lshr(limit, half([2] * 16))) for index in indices]
        near = builder.icmp_unsigned("==", builder.bitcast(builder.or_(*beyond), ir.IntType(16)), ir.IntType(16)(0))
        with builder.if_then(near, likely=True):
            tables = [builder.load(part, align=1) for part in parts(values[1])]
            for result, index in zip(parts(values[0]), indices, strict=True):
                within, found = builder.and_(index, half([15] * 16)), [half(None), half(None)]
                for lane, (which, part) in itertools.product(map(_I32, range(16)), enumerate(tables)):
                    word = builder.extract_element(part, builder.extract_element(within, lane))
                    found[which] = builder.insert_element(found[which], word, lane)
                builder.store(builder.select(builder.icmp_unsigned("==", index, within), *found), result, align=1)
        return near

    return types.boolean(target, table, addresses, types.int64), generate
