"""Assertions on a kernel's results: against its spec, a NumPy function, or its other backends."""

from collections.abc import Callable
from typing import Any

import numpy as np

from workbench.core.errors import Unavailable
from workbench.runtime.backends import Backend, why_unavailable
from workbench.runtime.kernels import Kernel
from workbench.testing.assertions import assert_close, assert_same_bits
from workbench.testing.call import Call
from workbench.testing.trials import available_backends


def assert_matches(call: Call, reference: Any, *, ulps: float | None = None, atol: Any = None) -> None:
    """The call's outputs are the reference's: bit for bit for a kernel, and else equal; or as `assert_close`.

    reference: a kernel that takes the same arguments; a call of its own; the output, or a tuple of them; or a function
    from `call.inputs()` to that.
    """
    __tracebackhide__ = True
    if not isinstance(call, Call):
        raise TypeError(f"call is a {type(call).__name__}. Pass testing.Call(kernel, grid, block, *arguments).")
    outputs = call.outputs()
    if isinstance(reference, Kernel | Call):
        expected = _twin(call, reference).outputs()
    else:
        expected = _listed(_evaluated(reference, call.inputs()) if callable(reference) else reference)
    if len(expected) != len(outputs):
        raise TypeError(f"the call has {len(outputs)} outputs, but the reference gave {len(expected)}. Return each.")
    for output, wanted in zip(outputs, expected, strict=True):
        if isinstance(reference, Kernel | Call) and ulps is None and atol is None:
            assert_same_bits(output, wanted)
        else:
            assert_close(output, wanted, ulps=ulps or 0, atol=0 if atol is None else atol)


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
