"""LLVM operations that numba lacks. Those that take raw addresses are the emulator's only unchecked code."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from workbench.emulator.numba_internals import HAS_AVX2, cgutils, intrinsic, ir, types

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


def _call_by_name(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


@_intrinsic
def allocate(_: Any, size: Any) -> Any:
    """Allocates `size` zeroed bytes. Returns their address, or 0 if there is no memory."""
    return types.int64(types.int64), lambda context, builder, signature, values: builder.ptrtoint(
        _call_by_name(builder, "calloc", cgutils.voidptr_t, values[0], _I64(1)), _I64
    )


@_intrinsic
def free(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        _call_by_name(builder, "free", ir.VoidType(), builder.inttoptr(values[0], cgutils.voidptr_t))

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


_EIGHT = ir.VectorType(_I32, 8)


def _eighths(builder: Any, offsets: Any) -> Iterator[tuple[Any, Any]]:
    """For each eight of 32 offsets: the first, and the words from that to each."""
    for number in range(4):
        own = builder.load(builder.gep(builder.bitcast(offsets, _EIGHT.as_pointer()), [_I32(number)]), align=1)
        steps = builder.sub(own, builder.shuffle_vector(own, own, _EIGHT(None)))
        yield builder.extract_element(own, _I32(0)), builder.lshr(steps, _EIGHT([2] * 8))


@_intrinsic
def are_near(_: Any, offsets: Any) -> Any:
    """Whether each of 32 offsets is less than 32 bytes past the first of its eight."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        steps = functools.reduce(builder.or_, [steps for _, steps in _eighths(builder, values[0])])
        return builder.icmp_unsigned("<", _call_by_name(builder, "llvm.vector.reduce.or.v8i32", _I32, steps), _I32(8))

    return types.boolean(offsets), generate


@_intrinsic
def gather_near(_: Any, target: Any, base: Any, offsets: Any) -> Any:
    """Loads the words at 32 offsets that `are_near`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        for number, (first, steps) in enumerate([*_eighths(builder, values[2])]):
            to, source = builder.add(values[0], _I64(32 * number)), builder.add(values[1], builder.zext(first, _I64))
            words, found = builder.load(builder.inttoptr(source, _EIGHT.as_pointer()), align=1), _EIGHT(None)
            if HAS_AVX2:
                found = _call_by_name(builder, "llvm.x86.avx2.permd", _EIGHT, words, steps)
            for lane in map(_I32, range(0 if HAS_AVX2 else 8)):
                word = builder.extract_element(words, builder.extract_element(steps, lane))
                found = builder.insert_element(found, word, lane)
            builder.store(found, builder.inttoptr(to, _EIGHT.as_pointer()), align=1)

    return types.void(types.int64, types.int64, offsets), generate
