"""Python's side of `glue/bridge.cpp`: loads a user's library, serves its CUDA calls, and calls its functions."""

import atexit
import ctypes
import enum
import signal
import threading
from collections.abc import Sequence
from ctypes import POINTER, c_char, c_char_p, c_int, c_int64, c_uint64
from pathlib import Path
from typing import Any, Protocol

from workbench.core.errors import HostFault, Unavailable
from workbench.dropin.programs.build import BRIDGE, PROGRAM
from workbench.dropin.programs.images import Image, Stack

_WORDS, _FRAMES = 26, 48
_INTEGER_REGISTERS, _FLOAT_REGISTERS, _STACK_WORDS = 6, 8, 64


class Next(enum.IntEnum):
    """What the user's code does after a call: it goes on, is left by a jump, or gets a C++ exception."""

    GO_ON, LEAVE, THROW = range(3)


class Server(Protocol):
    """What serves the CUDA calls of one library."""

    def attach(self, image: Image, encode_tensor_map: int) -> None: ...

    def serve(self, name: str, words: Sequence[int], stack: Stack) -> tuple[int, Next]:
        """Returns the call's result, and what is to follow. It never raises."""


class How(enum.IntEnum):
    RETURNED, STOPPED, EXITED, CRASHED, THREW = range(5)


class Ending(ctypes.Structure):
    """How the user's code ended."""

    _fields_ = (
        ("how", c_int64),
        ("code", c_int64),
        ("text", c_char * 256),
        ("address", c_uint64),
        ("depth", c_int64),
        ("frames", c_uint64 * _FRAMES),
    )

    def fault(self, image: Image) -> HostFault | None:
        text, stack = self.text.decode(errors="replace"), self.frames[: self.depth]
        if self.how == How.EXITED:
            return HostFault(f"exit: the host code called exit({self.code}).{image.quoted('', stack)}")
        if self.how == How.THREW:
            return HostFault(f"exception: the host code threw {text or 'an exception'}.")
        if self.how != How.CRASHED:
            return None
        name = signal.Signals(self.code).name
        what = f"the host code died of {name}."
        if text:
            what = f"{name} inside the stand-in for {text}. Check its host pointers; if they are sound, it is our bug."
        elif self.code == signal.SIGSEGV:
            what += " It may have used a null, freed or device pointer, or run out of stack."
        return HostFault(f"crash: {what}{image.quoted('', stack)}")


class _Bridge:
    def __init__(self, path: Path) -> None:
        self.native, self.lock = ctypes.CDLL(str(path)), threading.Lock()
        self.servers: dict[int, Server] = {}  # by the address of their library
        self.loading: tuple[Path, Server]
        words = POINTER(c_uint64)
        self._callback = ctypes.CFUNCTYPE(c_int, c_uint64, c_char_p, words, words, c_int, words)(self._serve)
        self.native.workbench_connect(self._callback)
        atexit.register(self.native.workbench_connect, None)

    def _serve(self, image: int, name: bytes, words: Any, frames: Any, depth: int, result: Any) -> Next:
        if name:
            result[0], following = self.servers[image].serve(name.decode(), words[:_WORDS], frames[:depth])
            return following
        path, self.servers[image] = self.loading
        self.servers[image].attach(Image(path, range(image, words[0])), words[1])
        return Next.GO_ON


_bridges: list[_Bridge] = []  # A process has one: the loader knows it by its name, and would not load a second.
_connecting = threading.Lock()


def _bridge(folder: Path) -> _Bridge:
    with _connecting:
        if not _bridges:
            _bridges.append(_Bridge(folder / BRIDGE))
    return _bridges[0]


def load(folder: Path, server: Server) -> ctypes.CDLL:
    """Loads what `build` has put in a folder, and so runs its constructors."""
    bridge = _bridge(folder)
    with bridge.lock:
        bridge.loading = folder / PROGRAM, server
        return ctypes.CDLL(str(folder / PROGRAM))


def watch_for_crashes(folder: Path, ending: Ending) -> None:
    """From now on, a crash is recorded in `ending` before it ends the process."""
    _bridge(folder).native.workbench_watch(ctypes.byref(ending))


def call(function: Any, arguments: Sequence[tuple[bool, bytes]]) -> tuple[Ending, bytes, bytes]:
    """Calls a function of a library. Each argument says whether it is a float, and has up to eight bytes.

    Returns how it ended, and the bytes of its result: as an integer, and as a float.
    """
    integers, floats, stack = list[bytes](), list[bytes](), list[bytes]()
    for is_float, data in arguments:
        registers, count = (floats, _FLOAT_REGISTERS) if is_float else (integers, _INTEGER_REGISTERS)
        (registers if len(registers) < count else stack).append(data.ljust(8, b"\0"))
    if len(stack) > _STACK_WORDS:
        raise Unavailable(f"a function with {len(arguments)} parameters cannot be called. Wrap it in one with fewer.")
    parts = (integers, _INTEGER_REGISTERS), (floats, _FLOAT_REGISTERS), (stack, _STACK_WORDS)
    packed = b"".join(b"".join(words).ljust(8 * count, b"\0") for words, count in parts)
    ending, result = Ending(), ctypes.create_string_buffer(16)
    with _bridges[0].lock:
        _bridges[0].native.workbench_call(function, packed, result, ctypes.byref(ending))
    return ending, result.raw[:8], result.raw[8:]
