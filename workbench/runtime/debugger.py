"""Stepping through one block of a launch. The launch runs in a thread of its own, which waits while it is stopped."""

import operator
import queue
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np

from workbench.core.dtypes import NDArray
from workbench.core.tracebacks import hiding_frames
from workbench.emulator.sanitizer.watch import Lines, Paused
from workbench.runtime.runs import Run

Goal = Callable[[Lines, bool], bool]


class _Abandoned(BaseException):
    """Ends the launch of a debugger that was closed."""


class _NoStop(ValueError):
    """A move that cannot succeed. The launch stays where it is."""


class Control:
    """The launch's side of a debugger."""

    def __init__(self, in_block: Any) -> None:
        self.in_block, self.block, self.own_file = in_block, 0, ""
        self.goal: Goal | None = None  # None once it is abandoned
        self.wanted = ""  # The line that the goal looks for, for an error's message.
        self.events: queue.SimpleQueue[Paused | Run | BaseException] = queue.SimpleQueue()
        self.resume = threading.Semaphore(0)

    def stops_at(self, lines: Lines, barrier: bool) -> bool:
        if (goal := self.goal) is None:
            raise _Abandoned
        return goal(lines, barrier)

    def ask_again(self) -> bool:
        if not self.wanted:
            return False
        self.pause(_NoStop(f"{self.wanted} has no code: the compiler may have removed or merged it. Try another."))
        return True

    def pause(self, paused: Paused | _NoStop) -> None:
        self.events.put(paused)
        self.resume.acquire()
        self.stops_at((), False)

    def serve(self, launch: Callable[["Control"], Run]) -> None:
        try:
            self.events.put(launch(self))
        except BaseException as error:
            self.events.put(error)

    def abandon(self) -> None:
        self.goal = None
        self.resume.release()


class Debugger:
    """What `Kernel.debug` gives. It starts before the first line. A move returns False if the launch ends first."""

    def __init__(self, launch: Callable[[Control], Run], in_block: Any) -> None:
        self._control = Control(in_block)
        self._thread = threading.Thread(target=self._control.serve, args=[launch], daemon=True)
        self._abandon = weakref.finalize(self, self._control.abandon)
        self._paused: Paused | None = None
        self._run: Run | None = None

    @hiding_frames
    def to_line(self, line: int, file: str | None = None) -> bool:
        """Runs until the block is about to start this line of the kernel's file, or of one that ends in `file`."""
        line, control = operator.index(line), self._control
        return self._go(
            lambda lines, _: any(x.number == line and x.file.endswith(file or control.own_file) for x in lines),
            f"line {line} of {file or 'the kernel'}",
        )

    @hiding_frames
    def to_barrier(self) -> bool:
        """Runs until the block has come to a barrier."""
        return self._go(lambda _, barrier: barrier)

    @hiding_frames
    def step(self) -> bool:
        """Runs until the block is about to start any line."""
        return self._go(lambda lines, _: bool(lines))

    @hiding_frames
    def finish(self) -> Run:
        while self._go(lambda *_: False):
            pass
        assert self._run
        return self._run

    def close(self) -> None:
        """Abandons the launch. Its arrays keep what it has written so far."""
        self._abandon()
        self._paused = None
        if self._thread.ident:
            self._thread.join()

    def _go(self, goal: Goal, wanted: str = "") -> bool:
        if self._run:
            return False
        if not self._abandon.alive:
            raise RuntimeError("this launch has ended in an error, or was closed. Call debug again.")
        self._control.goal, self._control.wanted = goal, wanted
        if self._thread.ident:
            self._control.resume.release()
        else:
            self._thread.start()
        try:
            event = self._control.events.get()
            if isinstance(event, BaseException):
                raise event
        except _NoStop as error:
            raise ValueError(*error.args) from None
        except BaseException:
            self.close()
            raise
        if isinstance(event, Run):
            self._run, self._paused = event, None
            return False
        self._paused = event
        return True

    @property
    def line(self) -> int:
        return self._stopped.lines[0].number

    @property
    def file(self) -> str:
        """The file that `line` counts in. It is "PTX" for an instruction that has no source line."""
        return self._stopped.lines[0].file

    @property
    def active(self) -> NDArray:
        """For each thread of the block: whether it has stopped here."""
        return self._stopped.active

    def tensor_memory(self, dtype: Any = np.float32) -> NDArray:
        """A copy of the block's 128 rows of 512 cells, as `dtype`. A narrower type gives more columns."""
        if (cells := self._stopped.tensor_memory()) is None:
            raise ValueError("this kernel has no tcgen05 instructions, and so no tensor memory.")
        typed: NDArray = np.ascontiguousarray(cells).view(dtype)
        return typed

    def shared(self, name: str, dtype: Any = None) -> NDArray:
        """A copy of a shared array. With `dtype`, its bytes as a flat array of that type."""
        array = _pick(self._stopped.shared(), name, "shared array")
        return array if dtype is None else array.ravel().view(np.uint8).view(dtype)

    def value(self, name: str) -> NDArray:
        """A spec kernel's variable or a PTX register, in each thread of the block."""
        return _pick(self.values(), name, "value")

    def values(self, line: int | None = None) -> Mapping[str, NDArray]:
        """All variables or registers by name. With `line`, the registers that it writes, ending with its result."""
        return self._stopped.values(line)

    @property
    def _stopped(self) -> Paused:
        if self._paused is None:
            raise RuntimeError(
                "the launch is not stopped. Call to_line, to_barrier or step, and see that it gives True."
            )
        return self._paused

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        if self._paused is None:
            return f"<a launch that {'has ended' if self._run or not self._abandon.alive else 'has yet to start'}>"
        heading = f"block {self._control.in_block} has stopped, with {self.active.sum()} of {self.active.size} threads"
        if self.file == "PTX":
            heading += f", at line {self.line} of the PTX: this instruction has no source line"
        return "\n".join([heading, *map(str, self._paused.lines)])


def _pick(arrays: Mapping[str, NDArray], name: str, what: str) -> NDArray:
    if name not in arrays:
        raise KeyError(f"there is no {what} {name!r}. There are: {', '.join(list(arrays)[:40]) or 'none'}.")
    return arrays[name]
