"""Runs a kernel under test, so that its arrays are restored afterwards and a wrong element can be traced to a line."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from workbench.core.dtypes import NDArray
from workbench.core.errors import KernelFault, KernelWarning, Unavailable
from workbench.emulator.sanitizer.watch import Watchpoint
from workbench.runtime.backends import BACKENDS, Backend, why_unavailable
from workbench.runtime.runs import Run
from workbench.testing.assertions import Index, Output, assert_same_bits


def available_backends() -> list[Backend]:
    return [backend for backend in BACKENDS if not why_unavailable(backend)]


@contextlib.contextmanager
def restored(arrays: Sequence[NDArray]) -> Iterator[None]:
    saved = [(array, array.copy()) for array in arrays if array.flags.writeable]
    try:
        yield
    finally:
        for array, copy in saved:
            array[...] = copy


@dataclass(frozen=True)
class Trial:
    name: str
    launch: Callable[[], Backend]  # runs the kernel, and returns the backend that it used
    replay: Callable[[Backend, Watchpoint], Sequence[Run]]  # repeats the launches with a watchpoint

    def outputs(self, written: Sequence[NDArray], kept: Sequence[NDArray], advice: str = "") -> list[Output]:
        """Launches, and returns copies of `written`.

        Asserts that nothing else changed in `kept`, which may overlap them.
        """
        __tracebackhide__ = True
        arrays, before = [*written, *kept], [array.copy() for array in kept]
        with restored(kept):
            with restored(written):
                backend = self.launch()
                outputs = [self._output(backend, arrays, array) for array in written]
            after = [self._output(backend, arrays, array) for array in kept]
        for now, then in zip(after, before, strict=True):
            try:
                assert_same_bits(now, then, (f"memory outside the output after {now.label}", "before it"))
            except AssertionError as error:
                raise AssertionError(f"{error}{advice}") from None
        return outputs

    def _output(self, backend: Backend, arrays: Sequence[NDArray], array: NDArray) -> Output:
        output = array.copy().view(Output)
        output.label = f"{self.name} on {backend}"
        output.origin = functools.partial(self._origin, "ptx" if backend == "gpu" else backend, arrays, array)
        return output

    def _origin(self, backend: Backend, arrays: Sequence[NDArray], array: NDArray, index: Index) -> str:
        address = array.ctypes.data + int(np.dot(index, array.strides))
        try:
            with restored(arrays), warnings.catch_warnings(action="ignore", category=KernelWarning):
                runs = self.replay(backend, Watchpoint(address))
        except (KernelFault, Unavailable) as error:  # the emulator may stop where a GPU ran on
            return f"On {backend}, the same launch gives: {error}"
        told = [run.seen.last_write for run in sorted(runs, key=lambda run: len(run.trace)) if run.seen.last_write]
        return f"On {backend}, {told[-1]}" if told else ""
