"""The process in which a program's `main` runs."""

import contextlib
import ctypes
import itertools
import os
import pickle
import signal
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn

from workbench.core.errors import CompileError, HostFault, KernelFault, Unavailable
from workbench.dropin.ledger import Ledger
from workbench.dropin.programs import bridge, guards
from workbench.dropin.programs.images import Image
from workbench.dropin.programs.memory import LIBC
from workbench.dropin.programs.program import MOST_GUARDS, REFUSED, REPORTED, Notes, say
from workbench.dropin.programs.server import Server
from workbench.dropin.programs.status import Status
from workbench.dropin.settings import Settings
from workbench.dropin.timeline import Guard

_PR_SET_PDEATHSIG = 1
_DESCRIBE_ERRORS = ("cudaGetErrorName", "cudaGetErrorString")


class _ProgramServer(Server):
    def __init__(self, settings: Settings, notes: Notes) -> None:
        super().__init__(Ledger(settings, names_site=False))
        self._notes, self._said = notes, set[str]()
        self._guards: list[Guard] = []
        self._depth = 0  # of calls, which nest if a stream's callback makes one
        self._has_unhandled_assertion = False

    def attach(self, image: Image, encode_tensor_map: int) -> None:
        super().attach(image, encode_tensor_map)
        self._notes.code_start, self._notes.code_stop = image.code.start, image.code.stop

    def result(self, name: str, words: Sequence[int]) -> int:
        """A survey's faults are reported as they are found, since the program may end at any moment."""
        with self._unguarded():
            ledger, result = self.context.ledger, super().result(name, words)
        while ledger.survived:
            self.report(ledger.survived.pop(0))
        # An assertion is the program's own check. Once the program has looked its error up, the verdict is its own too.
        if self._has_unhandled_assertion and name in _DESCRIBE_ERRORS and words[0] % 2**32 == Status.ASSERT:
            self._has_unhandled_assertion = False
            self._notes.reports -= 1
        return result

    @contextlib.contextmanager
    def _unguarded(self) -> Iterator[None]:
        """The pages that running work uses are protected only while the program's own code runs."""
        guards.release(self._guards)
        self._guards, self._depth = [], self._depth + 1
        yield
        self._depth -= 1
        if not self._depth:
            self._guards = list(dict.fromkeys(self.context.timeline.guards()))[:MOST_GUARDS]
            for note, guard in itertools.zip_longest(self._notes.guarded, self._guards):
                note[:] = (guard.pages.start, guard.pages.stop) if guard else (0, 0)
            guards.protect(self._guards)

    def explain(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            LIBC.fflush(None)
            say(message)

    def report(self, fault: KernelFault | HostFault) -> None:
        self._notes.reports += 1
        self._has_unhandled_assertion = self.context.sticky_error == Status.ASSERT
        self.explain(str(fault))

    def stop(self, error: BaseException) -> NoReturn:
        if isinstance(error, KernelFault | HostFault | Unavailable | CompileError):
            self.explain(str(error))
        else:
            self.explain(f"this is our bug, and not the program's:\n{''.join(traceback.format_exception(error))}")
        os._exit(REPORTED if isinstance(error, KernelFault | HostFault) else REFUSED)


def main(folder: str, *argv: str) -> None:
    # The program meets signals as it would without Python, and does not outlive the command that started it.
    for number in (signal.SIGINT, signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    LIBC.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    notes = Notes.in_folder(Path(folder))
    server = _ProgramServer(pickle.loads(Path(folder, "settings").read_bytes()), notes)
    bridge.watch_for_crashes(Path(folder), notes.ending)
    program = bridge.load(Path(folder), server)
    words = [ctypes.create_string_buffer(os.fsencode(word)) for word in argv]
    pointers = (ctypes.c_void_p * (len(words) + 1))(*map(ctypes.addressof, words))
    # C's exit runs the program's destructors while Python can still serve their calls.
    LIBC.exit(program.main(len(words), pointers, ctypes.c_void_p.in_dll(LIBC, "environ")))
