"""Keeping the package's frames out of the tracebacks of errors that are about the user's kernel."""

import functools
import os
import sys
import sysconfig
from collections.abc import Callable
from types import TracebackType
from typing import ParamSpec, TypeVar

from workbench.core.errors import PACKAGE, CompileError, InvalidConfig, KernelFault, Unavailable

SELF_EXPLANATORY = (KernelFault, CompileError, InvalidConfig, Unavailable, KeyboardInterrupt)
_LIBRARIES = (PACKAGE, "<frozen ", *(f"{sysconfig.get_path(name)}{os.sep}" for name in ("stdlib", "purelib")))

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def hide_frames(error: BaseException) -> None:
    """Leaves the user's frames, such as a spec kernel's, in a traceback. A bare `raise` then adds none.

    `python -X dev` keeps them all.
    """
    if not sys.flags.dev_mode:
        error.__traceback__ = _users_frames(error.__traceback__)
        if isinstance(earlier := error.__cause__ or error.__context__, SELF_EXPLANATORY):
            hide_frames(earlier)


def _users_frames(entry: TracebackType | None) -> TracebackType | None:
    while entry and entry.tb_frame.f_code.co_filename.startswith(_LIBRARIES):
        entry = entry.tb_next
    return entry and TracebackType(_users_frames(entry.tb_next), entry.tb_frame, entry.tb_lasti, entry.tb_lineno)


def hiding_frames(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @functools.wraps(function)
    def call(*args: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        try:
            return function(*args, **keywords)
        except SELF_EXPLANATORY as error:
            hide_frames(error)
            raise

    return call
