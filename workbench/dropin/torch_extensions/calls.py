"""A call of an extension: the tensors that its kernels may reach, and where those that it makes count as being."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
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


class _Call(TorchDispatchMode):  # type: ignore[misc]
    """A dispatch mode sees the operations that C++ calls, as a function mode does not."""

    def __init__(self, args: Sequence[Any]) -> None:
        super().__init__()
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
            returned = {x.untyped_storage() for x in tensors_in([result]) if x.layout == torch.strided}
            self._kept.update({storage: x for storage, x in call.made.items() if storage not in returned})
            return placed(result, "device" if call.tensors else "host")

    def result(self, name: str, words: Sequence[int]) -> int:
        if name == "__cudaIsOnDevice":
            with seeing_host_memory():
                return marked_place(torch.UntypedStorage._new_with_weak_ptr(words[0])) == "device"
        if not name.startswith(("cudaMem", "cublas", "curand", "cuTensorMap", "cudaPointer")) and "Launch" not in name:
            return super().result(name, words)
        if not self._call:
            raise Unavailable(
                f"an extension called {name} while Python was not calling it, as in a C++ autograd function's "
                "backward. The emulator cannot see those tensors. Write that function's class in Python."
            )
        with _outside_torch(), self.context.memory.lending(self._buffers(self._call), written=()):
            return super().result(name, words)

    def _buffers(self, call: _Call) -> list[Buffer]:
        made = [(name, torch.empty(0, dtype=dtype).set_(x)) for x, (name, dtype) in (self._kept | call.made).items()]
        return [describe(name, tensor, strided=True) for name, tensor in [*call.tensors.items(), *made]]


@contextlib.contextmanager
def _outside_torch() -> Iterator[None]:
    with seeing_host_memory(), torch._C._DisableTorchDispatch():
        yield
