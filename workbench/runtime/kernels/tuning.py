"""What Triton's tuner does to a kernel's arguments, rehearsed on them and then undone.

The tuner runs every configuration on the caller's arrays, and then launches once more for the result. Between runs it
zeroes the arguments in `reset_to_zero` and restores those in `restore_value`, or else calls the user's own hooks.
"""

import contextlib
import io
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from workbench.core.dtypes import NDArray, bits_type
from workbench.core.errors import KernelFault, PassedOver
from workbench.runtime.arguments import buffers_in
from workbench.runtime.arrays.base import Array
from workbench.runtime.transfers import on_host


class Trial(NamedTuple):
    """A launch under one configuration, whose own hook has run."""

    values: dict[str, Any]  # for the tuner's hooks
    issue: Callable[[bool], None]  # Its argument says whether to check.


class Rehearsal:
    """Each trial starts from the caller's values, so that a fault in it is its own. Its changes are then added up."""

    def __init__(self, tuner: Any, arguments: Mapping[str, Any]) -> None:
        """`arguments` have a Buffer for each array, and no launch has touched them yet."""
        self._tuner = tuner
        self._arrays = [(name, x.array) for name, arg in arguments.items() for x in buffers_in(arg) if x.array.writable]
        self._before = self._read()
        self._tuned = [bits.copy() for bits in self._before]
        self._results: list[NDArray] = []

    def perform(self, kernel: str, first: Any, others: Sequence[Any], trial_of: Callable[[Any], Trial]) -> str:
        """Does what the tuner would, once `first` has run alone. Says how that changes the result, if it does.

        The arrays end with the values that they have now. What the trials print is dropped.
        """
        self._results, fault_after = self._read(), ""
        with contextlib.ExitStack() as stack:
            stack.callback(self._write, self._results)
            stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
            for config in (first, *others):
                self._write(self._before)
                try:
                    self._try(trial_of(config), is_first=config is first)
                except PassedOver:
                    continue
                except KernelFault as fault:
                    raise fault.adding(
                        f"This is under the configuration ({config}), which the tuner also runs."
                    ) from None
            self._write(self._tuned)
            self._reset(trial_of(first).values, reset_only=True)
            try:
                trial_of(first).issue(False)
            except KernelFault as fault:
                fault_after = f" The launch after the tuning then faults: {fault}"
            if not (corrupted := self._corrupted(surely=bool(fault_after))):
                return ""
        return (
            f"Triton's tuner would corrupt {' and '.join(corrupted)}: it runs {kernel} many times on "
            "the same arguments, and the launch after that gives another result. Pass autotune "
            f"restore_value={corrupted!r}, or reset_to_zero for a sum that starts from zero.{fault_after}"
        )

    def _try(self, trial: Trial, *, is_first: bool) -> None:
        self._reset(trial.values)
        # The first configuration has been checked, and from the same values it would only give the same results.
        if is_first and not self._tuner.user_defined_pre_hook and all(map(np.array_equal, self._read(), self._before)):
            self._write(self._results)
        else:
            trial.issue(not is_first)
        if self._tuner.user_defined_post_hook:
            self._tuner.post_hook(trial.values, exception=None)
        for (name, _), tuned, before, after in zip(self._arrays, self._tuned, self._before, self._read(), strict=True):
            if name not in self._tuner.restore_value:
                np.copyto(tuned, after, where=after != before)

    def _corrupted(self, *, surely: bool) -> list[str]:
        """The arguments that the trials have changed, if the launch after them has given other results or `surely`."""
        declared = {*self._tuner.reset_to_zero, *self._tuner.restore_value}
        changed, wrong = dict[str, None](), dict[str, None]()
        states = zip(self._arrays, self._before, self._tuned, self._results, self._read(), strict=True)
        for (name, _), before, tuned, result, now in states:
            if name not in declared and (tuned != before).any():
                changed[name] = None
                wrong |= {name: None} if (now != result).any() else {}
        return list(wrong or changed if surely else wrong)

    def _reset(self, values: dict[str, Any], **options: bool) -> None:
        if self._tuner.user_defined_pre_hook:
            return self._tuner.pre_hook(values, **options)  # type: ignore[no-any-return]
        for name, array in self._arrays:
            if name in self._tuner.reset_to_zero:
                _store(array, np.zeros((), bits_type(array.layout.dtype)))
        return None

    def _read(self) -> list[NDArray]:
        return [_load(array) for _, array in self._arrays]

    def _write(self, contents: list[NDArray]) -> None:
        for (_, array), bits in zip(self._arrays, contents, strict=True):
            _store(array, bits)


@contextlib.contextmanager
def unchanged(arrays: Iterable[Array]) -> Iterator[None]:
    """Gives the arrays their present values back at the end."""
    with contextlib.ExitStack() as stack:
        for array in arrays:
            if array.writable:
                stack.callback(_store, array, _load(array))
        yield


def _bits_of(local: Array) -> NDArray:
    assert local.callers is not None
    return local.callers.view(bits_type(local.layout.dtype))


def _load(array: Array) -> NDArray:
    with on_host([array], []) as (local,):
        return _bits_of(local).copy()


def _store(array: Array, bits: NDArray) -> None:
    with on_host([array], [0]) as (local,):
        # An input may lie in read-only memory, which torch does not record.
        np.copyto(now := _bits_of(local), bits, where=now != bits)
