"""`Call`: a launch of a user's kernel, described once for all the assertions."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from workbench.core.dtypes import POISON, NDArray, poison
from workbench.core.signature import Buffer
from workbench.runtime.arguments import buffers_in, describe, with_buffers_replaced
from workbench.runtime.backends import Backend
from workbench.runtime.estimates import Estimate
from workbench.runtime.kernel import Kernel
from workbench.runtime.runs import Run
from workbench.testing.assertions import Output, first_index, mismatch
from workbench.testing.distances import bits_differ
from workbench.testing.trials import Trial, restored


@dataclass(frozen=True)
class InOut:
    """An argument of a `Call` that the kernel reads and writes, or writes in part."""

    array: Any

    def __array__(self, *_: Any, **__: Any) -> NDArray:
        raise TypeError("testing.InOut is for a testing.Call. Give a launch the array itself.")


class Call:
    """A kernel with what its `launch` takes. Its outputs are the arguments in `wb.Out` or `InOut`.

    It can run any number of times, since it leaves its arrays as they were.
    """

    def __init__(self, kernel: Kernel, /, *args: Any, **keywords: Any) -> None:
        if not isinstance(kernel, Kernel):
            raise TypeError(f"a Call takes a wb.Kernel and then the arguments of its launch, not {kernel!r}.")
        self.kernel, self.args, self.keywords = kernel, args, kernel.in_order(keywords)
        self._written: list[Buffer] = []
        self._kept: list[Buffer] = []
        self._read: list[Buffer] = []
        for position, arg in (*enumerate(args, 1), *self.keywords.items()):
            for buffer in buffers_in(describe(f"argument {position}", _plain(arg))):
                if buffer.array.device is not None:
                    raise TypeError(f"{buffer.name} is on a GPU. Pass a host array; backend='gpu' copies it there.")
                buffer.array.library.pin(buffer.array.owner)
                (self._written if buffer.undefined or isinstance(arg, InOut) else self._kept).append(buffer)
                self._read += [] if buffer.undefined else [buffer]

    def replace(self, kernel: Kernel | None = None, /, **keywords: Any) -> "Call":
        """The same arguments, for another kernel or with other keywords."""
        return Call(kernel or self.kernel, *self.args, **self.keywords | keywords)

    def __repr__(self) -> str:
        given = [*map(repr, (self.kernel, *self.args)), *(f"{name}={arg!r}" for name, arg in self.keywords.items())]
        return f"Call({', '.join(given)})"

    def inputs(self) -> list[NDArray]:
        """Copies of the arrays that are not in `wb.Out`."""
        return [array.copy() for array in _arrays(self._read)]

    def run(self, **keywords: Any) -> Run:
        """Launches it for its faults, counters and trace, and puts its arrays back."""
        with restored(_arrays([*self._written, *self._kept])):
            return self._launch(**keywords)

    def estimate(self, **conditions: Any) -> Estimate:
        """Its predicted time. The conditions are `target=` and `warm=`, as for `kernel.estimate`."""
        named = self.keywords | {self.kernel.keyword(name): value for name, value in conditions.items()}
        return self.kernel.estimate(*map(_plain, self.args), **{name: _plain(arg) for name, arg in named.items()})

    def outputs(self) -> list[Output]:
        """Runs it. The kernel must write all of each `wb.Out`, and change no input."""
        __tracebackhide__ = True
        return self.outputs_and_run()[0]

    def outputs_and_run(self) -> tuple[list[Output], Run]:
        __tracebackhide__ = True
        if not self._written:
            raise ValueError(f"this call of {self.kernel.name} has no output. Put one in wb.Out or testing.InOut.")
        runs: list[Run] = []

        def launch() -> Backend:
            runs.append(self._launch())
            return runs[0].backend

        trial = Trial(self.kernel.name, launch, lambda on, trace: [self._launch(backend=on, trace=trace)])
        advice = "\nIf the kernel is meant to change that array, put it in testing.InOut."
        outputs = trial.outputs(_arrays(self._written), _arrays(self._kept), advice)
        self._require_written([out for out, buffer in zip(outputs, self._written, strict=True) if buffer.undefined])
        return outputs, runs[0]

    def _launch(self, change: Callable[[Any], Any] = lambda arg: arg, /, **keywords: Any) -> Run:
        """Launches it with `change` applied to each argument, in the order that the outputs have."""
        args = [change(_plain(arg)) for arg in self.args]
        named = {name: change(_plain(arg)) for name, arg in (self.keywords | keywords).items()}
        return self.kernel.launch(*args, **named)

    def _require_written(self, outputs: list[Output]) -> None:
        """Fails if poison is left. A result may equal the poison by chance, so a second run uses another poison."""
        __tracebackhide__ = True
        suspects = [_is_poison(output, POISON) for output in outputs]
        if not any(suspect.any() for suspect in suspects):
            return
        others: list[NDArray] = []

        def repoisoned(buffer: Buffer) -> Buffer:
            if buffer.undefined:
                poison(buffer.array.host, POISON ^ 0xFF)
                others.append(buffer.array.host)
            return replace(buffer, undefined=False)

        def change(arg: Any) -> Any:
            described = describe("an output", arg)
            return with_buffers_replaced(described, repoisoned) if any(buffers_in(described)) else arg

        with restored(_arrays([*self._written, *self._kept])):
            self._launch(change)
            missed = [
                suspect & _is_poison(other, POISON ^ 0xFF) for suspect, other in zip(suspects, others, strict=True)
            ]
        for output, where in zip(outputs, missed, strict=True):
            if where.any():
                index = first_index(where)
                what = f"{output.label} left {where.sum():,} of {where.size:,} elements of an output unwritten, from "
                raise mismatch(f"{what}{list(index)} on. If it is meant to, use testing.InOut.", index, output)


def _plain(arg: Any) -> Any:
    return arg.array if isinstance(arg, InOut) else arg


def _arrays(buffers: Iterable[Buffer]) -> list[NDArray]:
    return [buffer.array.host if buffer.array.original is None else buffer.array.original for buffer in buffers]


def _is_poison(array: NDArray, byte: int) -> NDArray:
    poison(element := np.empty((), array.dtype), byte)
    return ~bits_differ(np.asarray(array), np.broadcast_to(element, array.shape))
