"""Installs the emulated GPU in torch, and covers the ways in that a torch function mode does not see."""

import contextlib
import importlib.util
import threading
import types
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo  # It keeps tables of torch.cuda's own classes, so it must come before they are replaced.
import torch.utils.checkpoint
from torch._C._dynamo.eval_frame import set_code_exec_strategy
from torch._dynamo.types import FrameAction, FrameExecStrategy
from torch._subclasses.fake_tensor import FakeTensorConverter
from torch.overrides import _get_current_function_mode, _pop_mode_temporarily

from workbench.dropin import dynamo, inductor, torch_cuda, torch_dispatcher, torch_extensions, torch_random
from workbench.dropin.ledger import Ledger
from workbench.dropin.residence import (
    CUDA,
    Place,
    dispatching_on,
    following_its_inputs,
    is_on_device,
    mark,
    marked_place,
    resettle,
    unmarked_on,
)
from workbench.dropin.streams import STREAMS
from workbench.dropin.torch_mode import EmulatedCuda, in_mode


def install(ledger: Ledger) -> None:
    # Dynamo needs each module to have functions of its own.
    for module in (torch.cuda, torch.cuda.memory, torch.accelerator):
        for name, replacement in torch_cuda.replacements(ledger.settings.target).items():
            if hasattr(module, name):
                setattr(module, name, replacement)
    torch.accelerator.current_accelerator = lambda check_available=False: torch.device("cuda")
    torch.backends.cuda.is_built = lambda: True
    vars(torch._C).update(torch_cuda.bindings())
    torch.version.cuda = torch.version.cuda or "13.0"
    dynamo.install()
    if importlib.util.find_spec("triton"):
        inductor.install()
    torch_extensions.install(ledger)
    torch.serialization.register_package(0, _saved_location, _restored)
    torch.Generator = torch_random.Generator
    _patch_backward()
    _patch_threads()
    torch_dispatcher.install()
    _patch_autocast()
    _patch_profiling()
    _patch_unseen_calls()
    # Dynamo inlines the mode into a user's function. Between graphs, it must not compile the mode as a function too.
    skipped = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
    set_code_exec_strategy(EmulatedCuda.__torch_function__.__code__, skipped)
    EmulatedCuda().__enter__()


def _patch_backward() -> None:
    run = torch.autograd._engine_run_backward

    def run_backward(outputs: Any, given: Any, keeps: bool, records: bool, inputs: Any, *args: Any, **more: Any) -> Any:
        __tracebackhide__ = True
        STREAMS.order(STREAMS.now())  # The engine orders the streams of the forward pass itself.
        place: Place = "device" if is_on_device([outputs, inputs]) else "host"
        with in_mode(), unmarked_on(place), dispatching_on(place):
            gradients = run(outputs, given, keeps, records, inputs, *args, **more)
        if gradients and all(isinstance(x, torch.Tensor) for x in inputs):
            with torch._C.DisableTorchFunction():
                resettle(gradients, ["device" if is_on_device([x]) else "host" for x in inputs], given)
        return gradients

    torch.autograd._engine_run_backward = run_backward


def _patch_threads() -> None:
    start = threading.Thread.start

    def start_in_mode(thread: threading.Thread) -> None:
        run = thread.run

        def run_in_mode() -> None:
            del thread.run
            with in_mode():
                run()

        thread.run = run_in_mode  # type: ignore[method-assign]
        start(thread)

    threading.Thread.start = start_in_mode  # type: ignore[method-assign, assignment]


def _patch_autocast() -> None:
    """Autocast for CUDA also turns on the CPU's, which is the one that these tensors meet."""
    enter, leave = torch.autocast.__enter__, torch.autocast.__exit__

    def enter_both(context: Any) -> Any:
        if context.device == "cuda":
            twin = torch.autocast("cpu", context.fast_dtype, context._enabled and context.fast_dtype.itemsize == 2)
            vars(context).setdefault("_twins", []).append(enter(twin))
        return enter(context)

    def leave_both(context: Any, *error: object) -> Any:
        leave(context, *error)
        return context.device == "cuda" and leave(context._twins.pop(), *error)

    torch.autocast.__enter__, torch.autocast.__exit__ = enter_both, leave_both


def _patch_profiling() -> None:
    """There is no device to profile, so marks do nothing and a profile has the host's side alone."""
    marks = ("rangePushA", "rangePop", "rangeStartA", "rangeEnd", "markA")
    torch.cuda.nvtx._nvtx = types.SimpleNamespace(**dict.fromkeys(marks, lambda *_: 0))
    torch.cuda.profiler.start = torch.cuda.profiler.stop = lambda: None
    start = torch.autograd.profiler.profile.__init__

    def on_host(profile: Any, *args: Any, **keywords: Any) -> None:
        start(profile, *args, **keywords | {"use_cpu": True, "use_device": None})

    torch.autograd.profiler.profile.__init__ = on_host


def _patch_unseen_calls() -> None:
    for script in (torch._C.ScriptFunction, torch._C.ScriptMethod):
        script.__call__ = following_its_inputs(script.__call__)
    # A fake tensor that claimed to be on a GPU would make autograd ask for one, and abort.
    FakeTensorConverter.from_real_tensor = _out_of_mode(FakeTensorConverter.from_real_tensor)
    # With one device, scattering is a copy to it.
    torch.nn.DataParallel.scatter = lambda _, inputs, keywords, devices: _on_device(([inputs], [keywords]))
    # A checkpoint compares what two runs have saved, of which the mode sees just the second.
    checks = torch.utils.checkpoint._allowed_determinism_checks_to_fns
    checks["default"] = lambda tensor: {"shape": tensor.shape, "dtype": tensor.dtype}


def _out_of_mode(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **keywords: Any) -> Any:
        is_on = isinstance(_get_current_function_mode(), EmulatedCuda)
        with _pop_mode_temporarily() if is_on else contextlib.nullcontext():
            return function(*args, **keywords)

    return call


def _on_device(values: Any) -> Any:
    return torch.utils._pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.cuda(), values)


def _saved_location(storage: Any) -> str | None:
    return str(CUDA) if marked_place(storage) == "device" else None


def _restored(storage: Any, location: str) -> Any:
    return mark(storage, "device") if location.startswith("cuda") else None
