"""A call of an extension: the tensors that its kernels may reach, and where those that it makes count as being."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from workbench.core.errors import Unavailable
from workbench.core.signature import Buffer
from workbench.dropin.ledger import Ledger, seeing_host_memory
from workbench.dropin.programs.bridge import Next
from workbench.dropin.programs.server import CallServer
from workbench.dropin.residence import Place, marked_place, place_of, placed, pointed_to, tensors_in, undefine
from workbench.dropin.torch_mode import place_named
from workbench.runtime.arguments import describe

_SERVED = "workbench"


class _Call(TorchDispatchMode):  # type: ignore[misc]
    """A dispatch mode sees the operations that C++ calls, as a function mode does not."""

    def __init__(self, args: Sequence[Any], saved: Mapping[Any, tuple[str, Any]] = {}) -> None:
        super().__init__()
        self.saved = dict(saved)
        self.missing_gradients = 0  # Before a backward, torch makes zeros for each, on what it takes for the CPU.
        self.tensors = {
            f"argument {number}{f'[{position}]' * isinstance(arg, tuple | list)}": tensor.data
            for number, arg in enumerate(args, 1)
            for position, tensor in enumerate(tensors_in([arg]))
            if place_of(tensor) in ("device", "pinned") and tensor.layout == torch.strided
        }
        addresses = np.array([x for x in args if type(x) is int and 0 <= x < 2**63], np.uint64)
        self.tensors |= {f"the tensor at {x.data_ptr():#x}": x for x in pointed_to(addresses)}
        self.made: dict[Any, tuple[str, Any]] = {}  # For each new storage on the device, a name and an element type.

    def __torch_dispatch__(self, function: Any, _: Any, args: Sequence[Any] = (), keywords: Any = None) -> Any:
        keywords, inputs = dict(keywords or {}), [*tensors_in([*args, *(keywords or {}).values()])]
        place: Place = "device" if "device" in map(place_of, inputs) else "host"
        if (named := keywords.get("device")) and (place := place_named(named) or place) == "device":
            keywords["device"] = torch.device("cpu")
        result, name = function(*args, **keywords), function.overloadpacket.__name__
        if name == "zeros" and self.missing_gradients:
            place, self.missing_gradients = "device", self.missing_gradients - 1
        new = [x for x in tensors_in([result]) if x.layout == torch.strided and not marked_place(x.untyped_storage())]
        for tensor in placed(new, place) if place == "device" else ():
            self.made[tensor.untyped_storage()] = f"the result of {name}", tensor.dtype
            if "empty" in name:
                undefine(tensor)
        return placed(result, place)


class ExtensionServer(CallServer):
    on_error = Next.THROW

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger)
        self._kept = weakref.WeakKeyDictionary[Any, tuple[str, Any]]()  # what earlier calls made and did not return
        self._call: _Call | None = None
        self._calling = threading.RLock()
        self._backward = contextlib.ExitStack()  # It holds what the backward that is running has begun.

    def call(self, function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        with self._calling, seeing_host_memory():
            outer, call = self._call, _Call([*args, *keywords.values()])
            self._call = call
            try:
                with call:
                    result = function(*args, **keywords)
            except Exception:
                self.raise_first_error()
                raise
            finally:
                self._call = outer
            self.raise_first_error()
            for node in filter(_is_new_cpp_node, {x.grad_fn for x in tensors_in([result])}):
                self._serve_backward(node, call)
            returned = {x.untyped_storage() for x in tensors_in([result]) if x.layout == torch.strided}
            self._kept.update({storage: x for storage, x in call.made.items() if storage not in returned})
            return placed(result, "device" if call.tensors else "host")

    def _serve_backward(self, node: Any, forward: _Call) -> None:
        """The engine calls a C++ autograd function's backward itself. That may reach what its forward has saved."""
        given = {x.untyped_storage(): (f"{name} of the forward", x.dtype) for name, x in forward.tensors.items()}
        saved, is_on_device = weakref.WeakKeyDictionary(given | forward.made), bool(given)

        def begin(gradients: Sequence[Any]) -> None:
            self._backward.enter_context(self._calling)
            self._backward.enter_context(seeing_host_memory())
            self._backward.callback(setattr, self, "_call", self._call)
            self._call = _Call([gradients], saved)
            self._call.missing_gradients = is_on_device * sum(x is None for x in gradients)
            # If the backward throws, the engine takes this mode off the stack.
            torch._C._push_on_torch_dispatch_stack(self._call)

        def end(*_: object) -> None:
            torch._C._pop_torch_dispatch_stack(None)
            self.end_backward()

        node.metadata[_SERVED] = True
        node.register_prehook(begin)
        node.register_hook(end)

    def end_backward(self) -> None:
        __tracebackhide__ = True
        self._backward.close()
        self.raise_first_error()

    def result(self, name: str, words: Sequence[int]) -> int:
        if name == "__cudaIsOnDevice":
            with seeing_host_memory():
                return marked_place(torch.UntypedStorage._new_with_weak_ptr(words[0])) == "device"
        if not name.startswith(("cudaMem", "cublas", "curand", "cuTensorMap", "cudaPointer")) and "Launch" not in name:
            return super().result(name, words)
        if not self._call:
            raise Unavailable(
                f"an extension called {name} while Python was not calling it, as in the backward of a C++ autograd "
                "function whose result it did not return. The emulator cannot see those tensors."
            )
        with _outside_torch(), self.context.memory.lending(self._buffers(self._call), written=()):
            return super().result(name, words)

    def _buffers(self, call: _Call) -> list[Buffer]:
        storages = {**self._kept, **call.saved, **call.made}
        made = [(name, torch.empty(0, dtype=dtype).set_(x)) for x, (name, dtype) in storages.items()]
        return [describe(name, tensor, strided=True) for name, tensor in [*call.tensors.items(), *made]]


def _is_new_cpp_node(node: Any) -> bool:
    return node is not None and "CppNode" in node.name() and _SERVED not in node.metadata


@contextlib.contextmanager
def _outside_torch() -> Iterator[None]:
    with seeing_host_memory(), torch._C._DisableTorchDispatch():
        yield
