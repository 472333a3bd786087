"""`workbench run a.cu`: builds a program, and runs it in a process of its own, which it may crash or exit."""

import ctypes
import mmap
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from workbench.core.errors import CompileError, Unavailable
from workbench.dropin.programs.bridge import Ending
from workbench.dropin.programs.build import PROGRAM, binutil, build
from workbench.dropin.programs.command import Command
from workbench.dropin.programs.images import Image
from workbench.dropin.settings import Settings

REPORTED, REFUSED = 1, 2  # exit statuses: after a report, and for what cannot be built or run
MOST_GUARDS = 32


class Notes(ctypes.Structure):
    """What the program's process tells this one. It is a file that both map, and so survives any end of the program."""

    _fields_ = (
        ("ending", Ending),
        ("code_start", ctypes.c_uint64),
        ("code_stop", ctypes.c_uint64),
        ("reports", ctypes.c_uint64),
        ("guarded", ctypes.c_uint64 * 2 * MOST_GUARDS),  # the start and the stop of each run of protected pages
    )

    @staticmethod
    def in_folder(folder: Path) -> "Notes":
        with (folder / "notes").open("a+b") as file:
            file.truncate(ctypes.sizeof(Notes))
            return Notes.from_buffer(mmap.mmap(file.fileno(), 0))


def say(message: object) -> None:
    print(f"workbench: {message}", file=sys.stderr, flush=True)


def run_program(arguments: Sequence[str], settings: Settings) -> int:
    """Builds and runs a program, and returns the exit status.

    `arguments` are its sources and nvcc's options, and after `--` the program's own.
    """
    split = arguments.index("--") if "--" in arguments else len(arguments)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        try:
            command = Command.of(arguments[:split], settings.target)
            build(command, folder)
            if "main" not in binutil("nm", "-DP", "--defined-only", folder / PROGRAM).split():
                raise CompileError("the program has no main. To call a file's functions from Python, use wb.Library.")
        except (ValueError, FileNotFoundError, CompileError, Unavailable) as error:
            say(error)
            return REFUSED
        (folder / "settings").write_bytes(pickle.dumps(settings))
        return _run(folder, [str(command.sources[0].with_suffix("")), *arguments[split + 1 :]])


def _run(folder: Path, argv: Sequence[str]) -> int:
    notes = Notes.in_folder(folder)
    # The process must import this copy of the package, and nothing from the folder that the user is in.
    start = f"import sys; sys.path[:] = {sys.path!a}; from {__package__}.process import main; main(*sys.argv[1:])"
    try:
        status = subprocess.run([sys.executable, "-P", "-c", start, folder, *argv]).returncode
    except KeyboardInterrupt:
        status = -signal.SIGINT
    if status >= 0:
        return status or REPORTED * bool(notes.reports)
    image = Image(folder / PROGRAM, range(notes.code_start, notes.code_stop))
    if -status == signal.SIGSEGV and any(start <= notes.ending.address < stop for start, stop in notes.guarded):
        say(
            "race: the host uses pinned or managed memory while a kernel or a copy may still be using it. Wait first, "
            "with cudaStreamSynchronize, cudaEventSynchronize or cudaDeviceSynchronize."
            + image.quoted("", notes.ending.frames[: notes.ending.depth])
        )
        return REPORTED
    say(notes.ending.fault(image) or f"the program was ended by a signal: {signal.strsignal(-status)}.")
    return 128 - status  # as a shell gives it
