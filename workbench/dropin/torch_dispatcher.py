"""Kernels that Python registers for CUDA with torch's dispatcher.

The dispatcher sees CPU tensors, so an operator's CPU kernel chooses between those for the CPU and for CUDA.
"""

import collections
import functools
import numbers
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from workbench.dropin.residence import CUDA, dispatched_place, dispatching_on, is_on_device, placed, unmarked_on
from workbench.dropin.torch_mode import in_mode

_BUILT_IN = ("aten", "prims", "warp_workbench")
_register = torch.library.Library.impl
_known = weakref.WeakKeyDictionary[Any, dict[str, dict[str, Callable[..., Any]]]]()  # by library, operator and key


def install() -> None:
    torch.library.Library.impl = _impl


def _impl(library: Any, name: Any, function: Callable[..., Any], dispatch_key: str = "", **options: Any) -> None:
    key = dispatch_key or library.dispatch_key or "CompositeImplicitAutograd"
    if library.ns == "aten" and key == "CUDA" and not getattr(function, "__module__", "").startswith("torch."):
        _replace(library, name, function, **options)
    elif library.ns not in _BUILT_IN and (key in ("CPU", "CUDA") or key.startswith("Composite")):
        _add(library, name, function, key, **options)
    else:
        _register(library, name, function, dispatch_key, **options)


def _add(library: Any, name: Any, function: Callable[..., Any], key: str, **options: Any) -> None:
    """Gives a custom operator one more kernel."""
    kernels = _known.setdefault(library, collections.defaultdict(dict))[str(name)]
    is_new, kernels[key] = key.startswith("Composite") or not kernels.keys() & {"CPU", "CUDA"}, function

    def dispatch(*args: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        wanted = "CUDA" if is_on_device([*args, *keywords.values()]) else "CPU"
        if not (kernel := kernels.get(wanted) or next((kernels[x] for x in kernels if x not in ("CPU", "CUDA")), None)):
            raise NotImplementedError(f"Could not run '{name}' with arguments from the '{wanted}' backend.")
        with in_mode():
            return kernel(*args, **keywords)

    if is_new:
        _register(library, name, dispatch, "CPU" if key == "CUDA" else key, **options)


@functools.cache
def _original(operator: str) -> Any:
    """torch's kernel for the CPU; None if it has none. A project may also name an operator that this torch lacks."""
    try:
        return torch.library.get_kernel(operator, "CPU")
    except RuntimeError:
        return None


def _rewrapped(operator: str, args: Sequence[Any]) -> Iterator[Any]:
    """Python gets a number where a call has passed one for a tensor, and torch's kernel needs the tensor back."""
    name, _, overload = operator.partition(".")
    for parameter, arg in zip(torch._C._get_schema(name, overload).arguments, args, strict=False):
        if not (isinstance(parameter.type, torch.TensorType) and isinstance(arg, numbers.Number)):
            yield arg
        elif isinstance(arg, float) and torch.is_tensor(args[0]) and args[0].dim() and args[0].is_floating_point():
            yield torch.tensor(arg, dtype=torch.float64)  # It has no axes, so it does not widen the result.
        else:
            yield torch.tensor(arg, dtype=torch.result_type(args[0], args[1]))


def _replace(library: Any, name: Any, function: Callable[..., Any], with_keyset: bool = False, **options: Any) -> None:
    """Puts a project's kernel in place of one of torch's own, for tensors on the device."""
    operator = f"aten::{name.removeprefix('aten::')}" if isinstance(name, str) else name.name()
    original = _original(operator)

    def dispatch(keys: Any, *args: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        # This package's own work on tensors runs with torch functions disabled.
        if dispatched_place() != "device" or torch._C._is_torch_function_all_disabled():
            if original is None:
                raise NotImplementedError(f"Could not run '{operator}' with arguments from the 'CPU' backend.")
            return original.call_boxed(keys, *_rewrapped(operator, args), **keywords)
        if "device" in keywords:
            keywords["device"] = CUDA
        # An operation in C++ may have made these tensors for itself, where no mode saw it.
        with torch._C.DisableTorchFunction():
            placed([*args, *keywords.values()], "device")
        with in_mode(), unmarked_on("device"), dispatching_on(None):
            return function(*[keys] * with_keyset, *args, **keywords)

    _register(library, name, dispatch, "CPU", with_keyset=True, **options)
