"""Shows that long work is going on: in place in a terminal or a notebook, and now and then in a log."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

QUIET_SECONDS = 2.0  # Work that ends sooner shows nothing.
_LOG_SECONDS = 30.0
log = logging.getLogger("workbench")


class Task:
    """`done` is the share of the work that has ended, if its owner knows. Until then `usual_seconds` is the guess."""

    def __init__(self, what: str, usual_seconds: float | None = None) -> None:
        self.what, self.usual_seconds, self.done, self.start = what, usual_seconds, 0.0, time.monotonic()

    def __str__(self) -> str:
        spent = time.monotonic() - self.start
        if self.done:
            return f"workbench: {self.what}: {self.done:.0%}, about {_duration(spent / self.done - spent)} left"
        usual = f", of usually about {_duration(self.usual_seconds)}" if self.usual_seconds else ""
        return f"workbench: {self.what}: {_duration(spent)}{usual}"


def _duration(seconds: float) -> str:
    unit, name = (1, "s") if seconds < 100 else (60, "min") if seconds < 6000 else (3600, "h")
    return f"{max(seconds / unit, 1):,.0f} {name}"


_showing = threading.Lock()


@contextlib.contextmanager
def shown(task: Task) -> Iterator[Task]:
    """Of tasks within tasks, or in several threads, the one that began first is shown."""
    if not _showing.acquire(blocking=False):
        yield task
        return
    ended = threading.Event()
    painter = threading.Thread(target=_paint, args=(task, ended), daemon=True)
    try:
        painter.start()
        yield task
    finally:
        ended.set()
        _showing.release()
        if painter.is_alive():
            painter.join()


def _paint(task: Task, ended: threading.Event) -> None:
    if ended.wait(max(QUIET_SECONDS - (time.monotonic() - task.start), 0.1)):
        return
    show, interval = _display()
    show(str(task))
    while not ended.wait(interval):
        show(str(task))
    show("")


def _display() -> tuple[Callable[[str], Any], float]:
    """A function that shows a line in place of the last, and the seconds to leave between calls."""
    shell = "IPython" in sys.modules and sys.modules["IPython"].get_ipython()
    if hasattr(shell, "kernel"):
        handle = sys.modules["IPython"].display.display({"text/plain": ""}, raw=True, display_id=True)
        return lambda text: handle.update({"text/plain": text}, raw=True), 0.5
    if sys.stderr and sys.stderr.isatty():
        return lambda text: print(f"\r\x1b[K{text[:79]}", end="", file=sys.stderr, flush=True), 0.5
    return lambda text: log.warning("%s", text) if text else None, _LOG_SECONDS
