"""A compiled kernel's parameters, and the bytes of its arguments: checked and converted once, for every backend."""

import math
import numbers
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from workbench.core.dtypes import BOOL, F32, FLOATS, FP8, I64, INTEGERS, U64, DType, short_name
from workbench.core.layouts import Layout, round_up
from workbench.core.tensor_maps import DESCRIPTOR, Tiling

# PTX alone does not tell a pointer from an integer ("word"), nor always an integer from a float ("bits").
Kind = Literal["pointer", "integer", "float", "struct", "word", "bits"]


class Type(NamedTuple):
    kind: Kind
    size: int
    alignment: int
    dtype: DType | None = None  # A number's type, if the source gives it.
    element: DType | None = None  # The type of a struct's numbers, if they all have one, as in float4.
    pointee: "Type | None" = None  # None for void, and if there is no source

    def __str__(self) -> str:
        if self.kind == "pointer":
            return "a pointer" if self.pointee is None else f"a pointer to {self.pointee}"
        if self.element is not None:
            return f"a struct of {self.size // self.element.itemsize} {short_name(self.element)}"
        what = {"struct": "a struct", "word": "a pointer or integer", "bits": "a number"}.get(self.kind, "an integer")
        return f"{what} of {self.size} bytes" if self.dtype is None else short_name(self.dtype)


def number_type(dtype: DType) -> Type:
    return Type("integer" if dtype.kind in "iub" else "float", dtype.itemsize, dtype.itemsize, dtype)


def pointer_to(pointee: Type | None) -> Type:
    return Type("pointer", 8, 8, pointee=pointee)


Nesting = tuple["Nesting | None", ...]  # the shape of a tuple: None for each item that is not a tuple itself


class Parameter(NamedTuple):
    name: str
    type: Type
    # A struct's types, depth first, if it has this shape; raises TypeError if it has not. None if there is no source.
    fields: Callable[[Nesting], Sequence[Type]] | None = None


@dataclass(frozen=True, eq=False)
class Buffer:
    """An array that is passed to a kernel. `array` is the runtime's record of it, which `core` does not look into."""

    name: str
    layout: Layout
    array: Any
    undefined: bool = False
    tiling: Tiling | None = None  # if the kernel gets a tensor map of it
    wrapper: Any = None  # Triton's tensor descriptor or reinterpretation, if the array came in one
    is_scratch: bool = False  # It ends with the launch, and so does any pointer that is stored in it.
    checks_gaps: bool = True  # False if the kernel may rightly read between a view's elements


@dataclass
class Bytes:
    """An argument's bytes, less the addresses and tensor maps in it, which depend on the device."""

    name: str
    data: bytearray
    addresses: list[tuple[int, "Buffer | Bytes"]] = field(default_factory=list)  # by offset; Bytes is a table in memory
    tensor_maps: list[tuple[int, Buffer]] = field(default_factory=list)

    def buffers(self) -> Iterator[Buffer]:
        for _, item in (*self.addresses, *self.tensor_maps):
            yield from [item] if isinstance(item, Buffer) else item.buffers()

    def filled(
        self,
        address_of: Callable[[Buffer], int],
        tensor_map: Callable[[Tiling, int], bytes],
        place: Callable[[str, bytes], int],
    ) -> bytes:
        data = self.data.copy()
        for at, item in self.addresses:
            address = (
                address_of(item)
                if isinstance(item, Buffer)
                else place(item.name, item.filled(address_of, tensor_map, place))
            )
            data[at : at + 8] = address.to_bytes(8, "little")
        for at, buffer in self.tensor_maps:
            assert buffer.tiling
            data[at : at + DESCRIPTOR.itemsize] = tensor_map(buffer.tiling, address_of(buffer))
        return bytes(data)


POINTER = pointer_to(None)
TENSOR_MAP = Type("struct", DESCRIPTOR.itemsize, 64)


def require_count(kernel: str, names: Sequence[str], count: int) -> None:
    if count != len(names):
        raise TypeError(f"{kernel}({', '.join(names)}) takes {len(names)} arguments, but was launched with {count}.")


def encode_arguments(kernel: str, parameters: Sequence[Parameter], args: Sequence[Any]) -> list[Bytes]:
    encoded = [Bytes(parameter.name, bytearray(parameter.type.size)) for parameter in parameters]
    for into, parameter, arg in zip(encoded, parameters, args, strict=True):
        try:
            if isinstance(arg, tuple) and parameter.type.kind == "struct":
                types = iter(parameter.fields(_nesting(arg)) if parameter.fields else _own_types(arg))
                end = _put_fields(into, 0, arg, types)
                if not end <= parameter.type.size <= round_up(end, parameter.type.alignment):
                    raise TypeError(f"these fields take {end} bytes")
            else:
                _put(into, 0, parameter.type, arg)
        except TypeError as error:
            raise TypeError(f"parameter {parameter.name} of {kernel} is {parameter.type}, but {error}.") from None
    return encoded


def _nesting(fields: tuple[Any, ...]) -> Nesting:
    return tuple(_nesting(item) if isinstance(item, tuple) else None for item in fields)


def _own_types(fields: tuple[Any, ...]) -> list[Type]:
    """The types of a struct's fields where there is no source. Each value must then carry its own type."""
    types = []
    for item in fields:
        if isinstance(item, tuple):
            inner = _own_types(item)
            types += [Type("struct", 0, max((found.alignment for found in inner), default=1)), *inner]
        elif isinstance(item, np.generic):
            types.append(Type("struct", item.itemsize, item.dtype.alignment))
        elif item is None or isinstance(item, Buffer | list):
            types.append(TENSOR_MAP if isinstance(item, Buffer) and item.tiling else POINTER)
        else:
            raise TypeError(f"PTX does not say what type its field {item!r} has. Use a NumPy scalar, as in np.int32(1)")
    return types


def _put_fields(into: Bytes, at: int, fields: tuple[Any, ...], types: Any) -> int:
    for item in fields:
        declared = next(types)
        at = round_up(at, declared.alignment)
        if isinstance(item, tuple):
            at = max(round_up(_put_fields(into, at, item, types), declared.alignment), at + declared.size)
        else:
            _put(into, at, declared, item)
            at += declared.size
    return at


def _put(into: Bytes, at: int, declared: Type, arg: Any) -> None:
    is_pointer = declared.kind in ("pointer", "word") or declared[:2] == ("bits", 8)
    if isinstance(arg, Buffer) and arg.tiling and declared[:2] == TENSOR_MAP[:2]:
        into.tensor_maps.append((at, arg))
    elif isinstance(arg, Buffer) and arg.tiling and declared.kind == "struct":
        raise TypeError("it was given a tensor map alone. Pass a tuple with an item for each of the struct's fields")
    elif is_pointer and isinstance(arg, Buffer) and not arg.tiling:
        _check_elements(declared.pointee, arg)
        into.addresses.append((at, arg))
    elif is_pointer and isinstance(arg, list) and _points_to_numbers(declared):
        raise TypeError("it was given a list, which stands for an array of pointers. Pass an array")
    elif is_pointer and isinstance(arg, Buffer | list):
        items = arg if isinstance(arg, list) else [arg]
        each = declared.pointee if declared.pointee and declared.pointee.kind == "pointer" else POINTER
        each = TENSOR_MAP if all(isinstance(item, Buffer) and item.tiling for item in items) else each
        into.addresses.append((at, table := Bytes(into.name, bytearray(each.size * len(items)))))
        for position, item in enumerate(items):
            _put(table, each.size * position, each, item)
    elif not (is_pointer and arg is None):
        into.data[at : at + declared.size] = _value_bytes(declared, arg)


def _is_float(dtype: DType | None) -> bool:
    return dtype is not None and dtype in (*FLOATS, *FP8)  # NumPy takes None for f64.


def _points_to_numbers(pointer: Type) -> bool:
    pointee = pointer.pointee
    return pointee is not None and (pointee.dtype is not None or _is_float(pointee.element))


def _check_elements(pointee: Type | None, buffer: Buffer) -> None:
    given = buffer.layout.dtype
    if given.hasobject:
        raise TypeError("its array holds Python objects")
    if pointee is None or _can_be_meant(pointee, given):
        return
    if given.names and pointee.kind == "struct" and given.itemsize != pointee.size:
        cure = f"Its elements have {given.itemsize} bytes: check the fields, and np.dtype(..., align=True)"
    else:
        cure = "Convert it with .astype(), or with .to() in torch"
    raise TypeError(f"its array holds {short_name(given)}. {cure}. If the kernel is to read its bits, pass a .view()")


def _can_be_meant(pointee: Type, given: DType) -> bool:
    """Whether an array may rightly go to this pointer. Bytes and 16-byte integer vectors carry any data."""
    wanted, is_struct = pointee.element if pointee.dtype is None else pointee.dtype, pointee.kind == "struct"
    if wanted in INTEGERS and (wanted.itemsize == 1 or pointee.alignment >= 16):
        return True
    if (
        pointee.kind != "float"
        and given.kind in "iuV"
        and given.type in (np.int8, np.uint8, np.void)
        and not given.names
    ):
        return True
    if pointee.kind == "pointer":
        return _numbers_in(given) <= {I64, U64}
    if is_struct and given.names and max(given.itemsize, pointee.size) % max(min(given.itemsize, pointee.size), 1):
        return False
    if wanted is None:
        widest = max(number.itemsize for number in _numbers_in(given))
        return (
            bool(given.names) or pointee.size == 1 or (given.itemsize <= pointee.size and widest <= pointee.alignment)
        )
    return all(_fits(pointee, wanted, number) for number in _numbers_in(given))


def _fits(pointee: Type, wanted: DType, given: DType) -> bool:
    if wanted in INTEGERS:
        if given in INTEGERS and given.itemsize == wanted.itemsize:
            return True
        takes_halves = wanted.kind == "u" or wanted.itemsize == 2 or pointee.kind == "struct"
        return given != BOOL and given.itemsize <= (2 if takes_halves else 1)
    as_bits = wanted.itemsize < 4 and given in INTEGERS and given.itemsize in (wanted.itemsize, min(pointee.size, 4))
    return bool(given == wanted or as_bits)


def _numbers_in(dtype: DType) -> set[DType]:
    """The types of the scalars that an element is made of."""
    if dtype.names:
        return {number for name in dtype.names for number in _numbers_in(dtype[name].base)}
    return {np.dtype(f"f{dtype.itemsize // 2}")} if dtype.kind == "c" else {dtype}


def _value_bytes(declared: Type, arg: Any) -> bytes:
    kind, size = declared.kind, declared.size
    is_integer = isinstance(arg, numbers.Integral | np.bool_)
    is_float = isinstance(arg, numbers.Real) or (isinstance(arg, np.generic) and arg.dtype in FLOATS)
    if isinstance(arg, np.void) and not arg.dtype.isnative:
        native = np.zeros((), arg.dtype.newbyteorder("="))
        native[()] = arg
        arg = native[()]
    if isinstance(arg, np.generic | bytes | bytearray) and (
        kind == "struct" or (kind == "bits" and np.asarray(arg).nbytes == size)
    ):
        if _is_float(declared.element) and isinstance(arg, np.generic) and not _can_be_meant(declared, arg.dtype):
            raise TypeError(
                f"its value holds {short_name(arg.dtype)}. Pass a tuple, or a .view() if its bits are meant"
            )
        data = arg.tobytes() if isinstance(arg, np.generic) else bytes(arg)
        if len(data) != size:
            raise TypeError(f"its value has {len(data)} bytes. Check the fields' padding: np.dtype(..., align=True)")
        return data
    if is_integer and kind in ("integer", "word", "bits"):
        signed = declared.dtype is None or declared.dtype.kind == "i"
        lowest = -(2 ** (8 * size - 1)) * signed
        highest = 1 if declared.dtype == BOOL else 2 ** (8 * size - (declared.dtype is not None and signed)) - 1
        if not lowest <= int(arg) <= highest:
            raise TypeError(f"{arg} is outside its range, {lowest:,} to {highest:,}")
        return (int(arg) % (1 << 8 * size)).to_bytes(size, "little")
    if (is_integer or is_float) and (kind == "float" or (kind == "bits" and size >= F32.itemsize)):
        if isinstance(arg, int) and abs(arg) > sys.float_info.max:
            arg = math.inf if arg > 0 else -math.inf
        with np.errstate(over="ignore"):
            return bytes(np.array(arg).astype(declared.dtype if kind == "float" else f"f{size}").tobytes())
    given = "a tensor map" if getattr(arg, "tiling", None) else "an array" if isinstance(arg, Buffer) else repr(arg)
    raise TypeError(f"it was given {given}")
