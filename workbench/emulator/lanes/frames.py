"""Finds the Python line that a running spec kernel has reached, by walking the stack."""

import dis
import functools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import CodeType, FrameType

from workbench.emulator.machine.faults import SourceLine
from workbench.emulator.machine.memory import Region

_HERE = str(Path(__file__).parent)


class AllExited(BaseException):
    """Raised when every lane has exited. It ends the kernel or role, even inside an endless Python loop."""


def call_kernel(function: Callable[..., object], *args: object, **constants: object) -> None:
    """Calls a kernel or a role. This function's frame marks where the kernel's part of the stack begins."""
    try:  # not contextlib.suppress, which the debugger would step into
        function(*args, **constants)
    except AllExited:
        return


def is_kernel_code(code: CodeType) -> bool:
    return not code.co_filename.startswith(_HERE)


def kernel_frames(start: FrameType | None = None) -> list[FrameType]:
    """The stack frames of the kernel and its helpers, innermost first."""
    frames = []
    frame: FrameType | None = start or sys._getframe(1)
    while frame and frame.f_code is not call_kernel.__code__:
        if is_kernel_code(frame.f_code):
            frames.append(frame)
        frame = frame.f_back
    return frames if frame else []


def kernel_lines(start: FrameType | None = None) -> tuple[SourceLine, ...]:
    return tuple(SourceLine(x.f_code.co_filename, x.f_lineno, x.f_code.co_name) for x in kernel_frames(start))


def result_is_used() -> bool:
    """Whether the kernel does anything with the result of the call that it is making."""
    return not any(map(drops_result, kernel_frames()[:1]))


def drops_result(frame: FrameType) -> bool:
    return _is_before_pop(frame.f_code, frame.f_lasti)


@functools.lru_cache(4096)
def _is_before_pop(code: CodeType, offset: int) -> bool:
    return next(later.opname for later in dis.get_instructions(code) if later.offset > offset) == "POP_TOP"


def name_after_variable(region: Region, frames: Sequence[FrameType]) -> None:
    """Names an unnamed array after the outermost Python variable that points into it."""
    variables = ((name, value) for frame in reversed(frames) for name, value in frame.f_locals.items())
    names = (name for name, value in variables if getattr(value, "_region", None) is region)
    region.name, region.unnamed = next(names, region.name), False
