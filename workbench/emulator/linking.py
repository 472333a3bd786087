"""Compiles native functions one at a time, caches their machine code, and links a call when it is first made."""

import ctypes
import functools
import os
import pickle
import traceback
import zlib
from collections.abc import Callable, Sequence
from ctypes import c_int64, c_void_p
from typing import Any

from workbench.core.cache import digest, read_entry, write_entry
from workbench.core.interrupts import uncollected
from workbench.emulator.numba_internals import (
    as_words,
    binding,
    cgutils,
    global_compiler_lock,
    ir,
    load_code,
    machine_code,
    native_entry,
    optimised,
)

_WORD = cgutils.intp_t


class Callback:
    """A loaded C function of 64-bit integers."""

    def __init__(self, name: str, address: int) -> None:
        self.name, self.address = name, address

    def __call__(self, *words: int) -> int:
        return int(_function(self.address, len(words))(*words))


@functools.cache
def _function(address: int, count: int) -> Any:
    return ctypes.CFUNCTYPE(c_int64, *[c_int64] * count)(address)


LOADED: dict[str, Callback] = {}
_requests: set[bytes] = set()  # that have been emitted since a function was last saved


def load(name: str) -> Callback | None:
    """The function of this name, if it has been compiled before."""
    with global_compiler_lock:
        if name not in LOADED and (members := read_entry(native_entry(name), "code")):
            LOADED[name] = Callback(name, load_code(members[0], name))
    return LOADED.get(name)


def compiled(name: str, function: Callable[..., Any], operands: Sequence[Any]) -> Callback:
    """`name` must tell this function, its operands' types and its sources from any other's."""
    with global_compiler_lock:
        if not load(name):
            with uncollected():
                # Each function is loaded at the start of a page, where all would share cache sets and confuse the
                # branch predictor. Padding moves it to an offset that depends on its name.
                padding = f'"patchable-function-prefix"="{zlib.crc32(name.encode()) % 256 * 16}"'
                code = machine_code(optimised(function, operands, name, padding))
            write_entry(native_entry(name), {"code": code, "requests": pickle.dumps(_requests)})
            _requests.clear()
            LOADED[name] = Callback(name, load_code(code, name))
    return LOADED[name]


def call_when_needed(
    context: Any, builder: Any, name: str, function: Callable[..., Any], kinds: Sequence[Any], values: Sequence[Any]
) -> Any:
    """Emits a call through a slot, which the first call has Python fill. Returns the 64-bit result.

    Python does that in a new thread. In the caller's, a Ctrl-C would be raised inside the callback, and lost.
    """
    name, module = f"{name}_{digest([*map(str, kinds)])[:12]}", builder.module
    _requests.add(request := pickle.dumps((name, function, tuple(kinds))))
    if (slot := module.globals.get(f"slot.{name}")) is None:
        slot = cgutils.add_global_variable(module, _WORD, f"slot.{name}")
        slot.linkage, slot.initializer = "linkonce_odr", _WORD(0)

    with cgutils.if_unlikely(builder, cgutils.is_null(builder, builder.load(slot))):
        text = context.insert_const_bytes(module, request, f"request.{name}")
        text, place = (builder.ptrtoint(pointer, _WORD) for pointer in (text, slot))
        _call(builder, "workbench_link", text, _WORD(len(request)), place)
    words = as_words(context, builder, kinds, values)
    return builder.call(builder.inttoptr(builder.load(slot), _of_words(len(words)).as_pointer()), words)


def _of_words(count: int) -> Any:
    return ir.FunctionType(_WORD, [_WORD] * count)


def _call(builder: Any, symbol: str, *words: Any) -> Any:
    return builder.call(cgutils.get_or_insert_function(builder.module, _of_words(len(words)), symbol), words)


def requests_of(name: str) -> set[bytes]:
    """The calls that were first emitted for a compiled function, so that a test can compile them ahead."""
    members = read_entry(native_entry(name), "requests")
    return pickle.loads(members[0]) if members else set()


def fulfil(request: bytes) -> Callback:
    return compiled(*pickle.loads(request))


@ctypes.CFUNCTYPE(None, ctypes.POINTER(c_int64))  # type: ignore[untyped-decorator]
def _fill_slot(words: Any) -> None:
    text, size, slot, done = words[:4]
    try:
        c_int64.from_address(slot).value = fulfil(ctypes.string_at(text, size)).address
    except BaseException:  # The caller is native code, which can neither go on nor raise.
        traceback.print_exc()
        os.abort()
    ctypes.pythonapi.PyThread_release_lock(c_void_p(done))


def _linker() -> Any:
    """The IR of a function that runs `_fill_slot` in a new thread, and waits for it."""
    module = ir.Module()
    function = ir.Function(module, _of_words(3), "workbench_link")
    builder = ir.IRBuilder(function.append_basic_block())
    call = functools.partial(_call, builder)
    done, fill = call("PyThread_allocate_lock"), _WORD(ctypes.cast(_fill_slot, c_void_p).value)
    words = cgutils.alloca_once_value(builder, cgutils.pack_array(builder, [*function.args, done]))
    call("PyThread_acquire_lock", done, _WORD(1))
    call("PyThread_start_new_thread", fill, builder.ptrtoint(words, _WORD))
    call("PyThread_acquire_lock", done, _WORD(1))
    builder.ret(call("PyThread_free_lock", done))
    return binding.parse_assembly(str(module))


binding.add_symbol("workbench_link", load_code(machine_code(_linker()), "workbench_link"))
