"""How a Python function comes to serve a C function, and how it reads and writes through the program's pointers."""

import ctypes
import functools
import inspect
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NewType, TypeVar

from workbench.core.launch import Dim3
from workbench.dropin.programs.context import Context
from workbench.dropin.programs.status import require
from workbench.dropin.timeline import Stream

# A parameter's annotation says how it is read: `int` is a pointer, a handle or a size_t, and `Int` is C's int or an
# enum. A `Stream` is looked up by its handle, and a `Dim3` takes two words. `Real` is the register of a float or a
# double. `Field` is a word of a struct of over 16 bytes, which is passed on the stack while registers are still free.
Int = NewType("Int", int)
Real = NewType("Real", bytes)
Field = NewType("Field", int)
_FIRST_ON_STACK, _FIRST_REAL = 6, 24  # among the words that a stub passes
_Function = TypeVar("_Function", bound=Callable[..., int | None])


class Call(NamedTuple):
    function: Callable[..., int | None]  # It takes the context first, and returns None for success.
    parameters: Sequence[Any]
    needs_device: bool  # It fails once a kernel has faulted.

    def __call__(self, context: Context, words: Sequence[int]) -> int:
        remaining, apart = iter(words), {Field: iter(words[_FIRST_ON_STACK:]), Real: iter(words[_FIRST_REAL:])}
        return self.function(context, *(_argument(context, x, apart.get(x, remaining)) for x in self.parameters)) or 0


CALLS: dict[str, Call] = {}


def serves(*names: str, needs_device: bool = True) -> Callable[[_Function], _Function]:
    """Registers a function for these names. It may leave out trailing parameters that make no difference."""

    def register(function: _Function) -> _Function:
        parameters = [x.annotation for x in inspect.signature(function).parameters.values()][1:]
        CALLS.update(dict.fromkeys(names, Call(function, parameters, needs_device)))
        return function

    return register


def _argument(context: Context, kind: object, words: Iterator[int]) -> object:
    word = next(words)
    if kind is Dim3:
        return Dim3(word % 2**32, word >> 32, next(words) % 2**32)
    if kind is Real:
        return word.to_bytes(8, "little")
    if kind is Stream:
        return context.stream(word)
    return ctypes.c_int32(word).value if kind is Int else word


def load(address: int, layout: str) -> tuple[Any, ...]:
    """Reads what a pointer points to. `layout` is a format of the struct module."""
    require(address)
    return struct.unpack(layout, ctypes.string_at(address, struct.calcsize(layout)))


def store(address: int, layout: str, *values: object) -> None:
    require(address)
    ctypes.memmove(address, struct.pack(layout, *values), struct.calcsize(layout))


def lasting_text(text: str) -> int:
    """The address of a C string that the program may keep."""
    return ctypes.addressof(_buffer(text))


@functools.cache
def _buffer(text: str) -> ctypes.Array[ctypes.c_char]:
    return ctypes.create_string_buffer(text.encode())
