"""Where each torch tensor pretends to be. All lie in host memory, and a mark on the storage says where it counts as."""

import bisect
import contextvars
import functools
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor

from workbench.core.dtypes import NDArray
from workbench.runtime.arrays import as_array
from workbench.runtime.storages import make_undefined

Place = Literal["host", "pinned", "device"]

CUDA = torch.device("cuda", 0)
_MARK = "_workbench_place"
# Autograd makes gradients where no mode sees it. They are wherever the backward pass started.
_unmarked = contextvars.ContextVar[Place]("the place of a storage that has no mark", default="host")
_dispatched = contextvars.ContextVar[Place | None]("the place of the call that is in the dispatcher", default=None)
_exposed = weakref.WeakValueDictionary[int, Any]()  # the storages whose addresses Python has read, by their starts


def _storage(tensor: Any) -> Any:
    """The storage that carries the tensor's mark; None on the meta device, and for what a tracer has faked."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    if not tensor.is_cpu or isinstance(tensor, FakeTensor):
        return None
    if tensor.layout == torch.strided:
        return tensor.untyped_storage()
    return tensor  # A sparse or jagged tensor has no storage of its own.


def place_of(tensor: Any, default: Place | None = None) -> Place | None:
    """The first look at a storage settles its place. Call it with torch functions disabled."""
    if (storage := _storage(tensor)) is None:
        return None
    place: Place = vars(storage).setdefault(_MARK, default or _dispatched.get() or _unmarked.get())
    return place


def mark(storage: Any, place: Place) -> Any:
    setattr(storage, _MARK, place)
    return storage


def marked_place(storage: Any) -> Place | None:
    return getattr(storage, _MARK, None)


class _Setting:
    """Gives a context variable a value for a while. It is on the path of every operation, so it is no generator."""

    def __init__(self, variable: contextvars.ContextVar[Any], value: Place | None) -> None:
        self._variable, self._value = variable, value

    def __enter__(self) -> None:
        self._token = self._variable.set(self._value)

    def __exit__(self, *_: object) -> None:
        self._variable.reset(self._token)


unmarked_on = functools.partial(_Setting, _unmarked)
dispatching_on = functools.partial(_Setting, _dispatched)
dispatched_place = _dispatched.get


def go_on_at(place: Place) -> None:
    """Moves the rest of a backward pass, until the `with` statements around it end."""
    _unmarked.set(place)
    _dispatched.set(place)


def tensors_in(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, tuple | list) and value and not isinstance(value[0], float):
            yield from tensors_in(value)


def placed(result: Any, place: Place) -> Any:
    """Settles the place of the new tensors in a result."""
    for tensor in tensors_in([result]):
        place_of(tensor, place)
    return result


def resettle(results: Iterable[Any], places: Iterable[Place], inputs: Iterable[Any]) -> None:
    """Gives each result its place, whatever a look has settled, unless it shares an input's memory."""
    given = {id(storage): storage for storage in map(_storage, tensors_in(inputs))}
    for result, place in zip(results, places, strict=True):
        for storage in map(_storage, tensors_in([result])):
            if storage is not None and id(storage) not in given:
                mark(storage, place)


def is_on_device(values: Iterable[Any]) -> bool:
    with torch._C.DisableTorchFunction():
        return "device" in map(place_of, tensors_in(values))


def following_its_inputs(graph: Callable[..., Any]) -> Callable[..., Any]:
    """No mode sees into a compiled graph or TorchScript, so its results are placed where its inputs are."""

    @functools.wraps(graph)
    def run(*args: Any, **keywords: Any) -> Any:
        place: Place = "device" if is_on_device([*args, *keywords.values()]) else "host"
        with unmarked_on(place):
            result = graph(*args, **keywords)
        with torch._C.DisableTorchFunction():
            return placed(result, place)

    return run


def undefine(tensor: Any) -> None:
    """Makes a new tensor's memory undefined until it is written."""
    if type(tensor) is torch.Tensor and tensor.is_cpu and torch._C._has_storage(tensor) and tensor.numel():
        make_undefined(as_array(_bytes_of(tensor.untyped_storage()), "a tensor"))


def _bytes_of(storage: Any) -> Any:
    return torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)


def expose(tensor: Any) -> None:
    """Python has read this tensor's address, and may hand it to a kernel as a number."""
    if place_of(tensor) in ("device", "pinned") and tensor.layout == torch.strided:
        _exposed[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()


def pointed_to(numbers: NDArray) -> list[Any]:
    """The exposed storages that these addresses lie in, each as a tensor of bytes."""
    storages = sorted(_exposed.items(), key=lambda item: item[0])
    addresses = np.unique(numbers[numbers >= storages[0][0]]).tolist() if storages else []
    return [
        _bytes_of(storage)
        for start, storage in storages
        if bisect.bisect_left(addresses, start) < bisect.bisect_left(addresses, start + storage.nbytes())
    ]


def sharing(interface: dict[str, Any], owner: Any) -> Any:
    """A tensor on the device, over the memory that another library's `__cuda_array_interface__` describes."""
    memory = types.SimpleNamespace(__array_interface__=interface, owner=owner)
    return placed(torch.from_numpy(np.asarray(memory)), "device")
