"""Assertions on a kernel's results: against its spec, a NumPy function, or its other backends."""

import contextlib
import io
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from workbench.core.errors import KernelFault, PassedOver, Unavailable
from workbench.runtime.backends import Backend, why_unavailable
from workbench.runtime.kernel import Kernel
from workbench.runtime.launch import undoable
from workbench.runtime.runs import Run
from workbench.testing.assertions import Output, assert_close, assert_same_bits
from workbench.testing.call import Call
from workbench.testing.trials import available_backends


def assert_matches(call: Call, reference: Any, *, ulps: float | None = None, atol: Any = None) -> None:
    """The call's outputs are the reference's: bit for bit for a kernel, and else equal; or as `assert_close`.

    reference: a kernel that takes the same arguments; a call of its own; the output, or a tuple of them; or a function
    from `call.inputs()` to that.

    On a CPU backend this must also hold with the blocks and warps in reverse order, unless the call has a `seed`; and
    under each configuration of an autotuned Triton kernel, unless it has a `config`.
    """
    __tracebackhide__ = True
    if not isinstance(call, Call):
        raise TypeError(f"call is a {type(call).__name__}. Pass testing.Call(kernel, grid, block, *arguments).")
    with undoable() as undo:
        outputs, run = call.outputs_and_run()
    if isinstance(reference, Kernel | Call):
        expected = _twin(call, reference).outputs()
    else:
        expected = _listed(_evaluated(reference, call.inputs()) if callable(reference) else reference)
    if len(expected) != len(outputs):
        raise TypeError(f"the call has {len(outputs)} outputs, but the reference gave {len(expected)}. Return each.")

    def compare(outputs: list[Output]) -> None:
        __tracebackhide__ = True
        for output, wanted in zip(outputs, expected, strict=True):
            if isinstance(reference, Kernel | Call) and ulps is None and atol is None:
                assert_same_bits(output, wanted)
            else:
                assert_close(output, wanted, ulps=ulps or 0, atol=0 if atol is None else atol)

    compare(outputs)
    if run.tuning_fault:
        raise AssertionError(run.tuning_fault)
    for keywords, explanation in _other_ways(call, run):
        undo()
        try:
            with contextlib.redirect_stdout(io.StringIO()), contextlib.suppress(PassedOver):
                spelled = {call.kernel.keyword(name): x for name, x in (keywords | {"check": False}).items()}
                compare(call.replace(**spelled).outputs())
        except AssertionError as error:
            raise AssertionError(f"{explanation}\n{error}") from None
        except KernelFault as fault:
            raise fault.adding(explanation) from None


def _other_ways(call: Call, run: Run) -> Iterator[tuple[dict[str, Any], str]]:
    """The keywords of each other way in which a GPU might run the call, with what to say if that one fails."""
    for config in run.other_configs:
        yield {"config": config}, f"This is under the configuration ({config}), which the tuner may choose."
    if run.backend != "gpu" and not run.seen.in_any_order and call.kernel.keyword("seed") not in call.keywords:
        yield (
            {"seed": -1},
            "This is with blocks and warps in reverse order (seed=-1); in index order the result is right. A GPU may "
            "take any order. If only the rounding of float atomics differs, pass ulps= or atol=.",
        )


def assert_backends_agree(subject: Call | Callable[[Backend], Any], *, spec: Kernel | Call | None = None) -> None:
    """The same bits on every backend that this machine has: of a compiled kernel's call and its `spec`, if it has one,
    or of a function that takes a backend's name and returns arrays.
    """
    __tracebackhide__ = True
    results: dict[Backend, list[Any]] = {}
    if isinstance(subject, Call):
        if spec is not None:
            results["spec"] = _twin(subject, spec).outputs()
        results["ptx"] = subject.replace(backend="ptx").outputs()
        if not why_unavailable("gpu"):
            results["gpu"] = subject.replace(backend="gpu").outputs()
    elif spec is None:
        results = {backend: _listed(subject(backend)) for backend in available_backends()}
    else:
        raise TypeError("spec= goes with a testing.Call. A function is called with 'spec' as with the other backends.")
    (first, expected), *others = results.items()
    if not expected:
        raise TypeError("the function returned nothing to compare. Return an array, or a tuple of them.")
    if not others:
        raise Unavailable(
            f"there is nothing to compare {first} with: {why_unavailable('gpu')}. "
            "Pass spec=, or put @pytest.mark.gpu on the test."
        )
    for backend, outputs in others:
        for output, wanted in zip(outputs, expected, strict=True):
            assert_same_bits(output, wanted, (backend, first))


def _evaluated(function: Callable[..., Any], inputs: list[Any]) -> Any:
    __tracebackhide__ = True
    try:
        with np.errstate(all="ignore"):
            return function(*inputs)
    except TypeError as error:
        error.add_note(f"The reference gets the call's {len(inputs)} arrays that are not in wb.Out, and nothing else.")
        raise


def _twin(call: Call, other: Kernel | Call) -> Call:
    return other if isinstance(other, Call) else call.replace(other, backend=None)


def _listed(arrays: Any) -> list[Any]:
    return [] if arrays is None else list(arrays) if isinstance(arrays, tuple) else [arrays]
