"""Holding back Ctrl-C and the garbage collector, as while a library is imported."""

import contextlib
import gc
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Delivers Ctrl-C when the block ends.

    numba, Triton and the CUDA bindings register themselves as they are imported. After half an import, every later
    attempt in that process fails.
    """
    if threading.current_thread() is not threading.main_thread() or not callable(signal.getsignal(signal.SIGINT)):
        yield
        return
    pressed: list[int] = []
    handler = signal.signal(signal.SIGINT, lambda number, _: pressed.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pressed:
            signal.raise_signal(signal.SIGINT)


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """Importing or compiling makes many objects that stay in use, and the collector would go over them often."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
