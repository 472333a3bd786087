"""The errors that every layer raises."""

import inspect
import itertools
import os
import traceback
import warnings
from pathlib import Path
from typing import Literal

PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"

FaultKind = Literal[
    "out_of_bounds",
    "misaligned",
    "race",
    "uninitialized",
    "divergent_barrier",
    "bad_shuffle",
    "deadlock",
    "trap",
    "budget",
    "tuning",
]


class InvalidConfig(ValueError):
    """A configuration that is valid on no machine."""


class Unavailable(RuntimeError):
    """A valid request that this target or machine cannot serve."""


class CompileError(RuntimeError):
    """The compiler refused a kernel; the message is its log."""


class PassedOver(Exception):
    """A second base of the errors for which Triton's tuner skips a configuration."""


class KernelFault(RuntimeError):
    """A kernel did something that is an error, or undefined, on a GPU."""

    def __init__(
        self,
        message: str,
        kind: FaultKind,
        lines: tuple[int, ...],
        block: tuple[int, int, int],
        thread: tuple[int, int, int],
        places: tuple[tuple[str, int], ...] = (),
    ) -> None:
        super().__init__(message, kind, lines, block, thread, places)  # all of them, so that a fault pickles
        self.kind = kind
        self.lines = lines
        self.block = block
        self.thread = thread
        self.places = places  # The file and the number of every line that the report shows.

    def __str__(self) -> str:
        return str(self.args[0])

    def __repr__(self) -> str:
        return f"KernelFault: {self}"

    def adding(self, sentence: str) -> "KernelFault":
        """The same fault, with more said before its source lines."""
        what, newline, lines = str(self).partition("\n")
        return KernelFault(f"{what} {sentence}{newline}{lines}", *self.args[1:])


class HostFault(RuntimeError):
    """The host code of a CUDA program misused memory, crashed or exited. The message starts with the `kind`."""

    @property
    def kind(self) -> str:
        return str(self).partition(":")[0]


class KernelWarning(UserWarning):
    """A fault that `allow=` lets a kernel go on from, or an argument that Triton's tuner would corrupt."""


class CompileWarning(UserWarning):
    """A warning from the compiler, in its own words."""


def warn(warning: Warning) -> None:
    """Attributes the warning to the nearest caller outside this package, and outside the wrapper of a graph break."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe()))
    own = sum(
        1 for _ in itertools.takewhile(lambda file: file.startswith(PACKAGE) or file.endswith("eval_frame.py"), files)
    )
    warnings.warn(warning, stacklevel=1 + own)
