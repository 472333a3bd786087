"""The torch function mode under which `device="cuda"` works. torch's own operations run on the CPU."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.utils._device
from torch import Tensor
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from workbench.dropin import dynamo, torch_streams
from workbench.dropin.residence import (
    CUDA,
    Place,
    dispatching_on,
    expose,
    go_on_at,
    place_of,
    placed,
    resettle,
    sharing,
    tensors_in,
    undefine,
)
from workbench.dropin.streams import STREAMS
from workbench.dropin.torch_operations import ON_DEVICE, autocast

_EMPTY = {torch.empty, torch.empty_like, torch.empty_strided, torch.empty_permuted, Tensor.new_empty}
_EMPTY.add(Tensor.new_empty_strided)
_COPIES = {Tensor.to, Tensor.cuda, Tensor.copy_}
_MAY_SHARE = {torch.as_tensor, torch.asarray}
# A GPU refuses a host tensor in far more operations, but a few take one on purpose. These never do.
_ON_ONE_DEVICE = {
    *("add", "sub", "mul", "div", "true_divide", "truediv", "pow", "maximum", "minimum", "where"),
    *("eq", "ne", "lt", "le", "gt", "ge", "equal", "allclose", "isclose"),
    *("matmul", "mm", "bmm", "addmm", "baddbmm", "linear", "einsum", "conv1d", "conv2d"),
    *("cat", "concat", "stack", "gather", "scatter", "scatter_add", "embedding"),
    *("layer_norm", "rms_norm", "cross_entropy", "scaled_dot_product_attention"),
}


def place_named(device: Any) -> Place | None:
    """None for a device that is neither the host nor a GPU, such as meta."""
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cuda" and device.index:
        raise RuntimeError(f"CUDA error: invalid device ordinal. {device} was asked for, and one GPU is emulated.")
    places: dict[str, Place] = {"cuda": "device", "cpu": "host"}
    return places.get(device.type)


def _moved(tensor: Tensor, place: Place, **options: Any) -> Any:
    """What `Tensor.to` gives, which is a copy if the tensor crosses between the host and the device."""
    crosses = (place_of(tensor) == "device") != (place == "device")
    moved = placed(tensor.to("cpu", **options | ({"copy": True} if crosses else {})), place)
    if crosses and place != "device" and moved.grad_fn:
        moved.grad_fn.register_hook(_back_to_device)
    return moved


def _back_to_device(gradients: Sequence[Tensor | None], _: Any) -> tuple[Tensor | None, ...]:
    """The backward pass has reached a copy to the host, so it goes on with the device's gradients."""
    go_on_at("device")
    with torch._C.DisableTorchFunction():
        return tuple(x if x is None else placed(x.clone(), "device") for x in gradients)


def _gradient(tensor: Tensor) -> Tensor | None:
    if (gradient := tensor.grad) is not None and (place := place_of(tensor)):
        resettle([gradient], ["device" if place == "device" else "host"], [])
    return gradient


def _to(tensor: Tensor, *args: Any, copy: bool = False, **keywords: Any) -> Any:
    if len(flags := [x for x in args if isinstance(x, bool)]) == 2:
        args, copy = args[:-1], flags[1]
    device, dtype, non_blocking, memory_format = _parse_to(*args, **keywords)
    place = place_of(tensor) if device is None else place_named(device)
    if place is None:
        return tensor.to(*args, copy=copy, **keywords)
    if non_blocking and place == "host" and place_of(tensor) == "device":
        place = "pinned"
    return _moved(tensor, place, dtype=dtype, copy=copy, memory_format=memory_format or torch.preserve_format)


def _parse_to(*args: Any, **keywords: Any) -> Any:
    like = next(tensors_in([*args, *keywords.values()]), None)
    if like is not None:
        return _device(like), like.dtype, False, keywords.get("memory_format")
    if args and type(args[0]) is int:
        args = (torch.device("cuda", args[0]), *args[1:])
    return torch._C._nn._parse_to(*args, **keywords)


def _cuda(tensor: Tensor, device: Any = None, non_blocking: bool = False, **options: Any) -> Any:
    return _moved(tensor, place_named(CUDA if device is None else device) or "device", **options)


def _type(tensor: Tensor, dtype: Any = None, *args: Any, **keywords: Any) -> Any:
    """A type such as `torch.cuda.FloatTensor`, or its name, also says where the tensor lies."""
    if dtype is None:
        return tensor.type().replace("torch.", "torch.cuda.", place_of(tensor) == "device")
    if isinstance(dtype, torch.dtype):
        return _to(tensor, dtype)
    name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
    converted = placed(tensor.type(name.replace(".cuda", "")), place_of(tensor) or "host")
    return _moved(converted, "device" if ".cuda." in name else "host")


def _printed(tensor: Tensor, **options: Any) -> str:
    with EmulatedCuda():
        return str(torch._tensor_str._str(tensor, **options))


def _device(tensor: Tensor) -> Any:
    return CUDA if place_of(tensor) == "device" else tensor.device


def _on_host_only(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(tensor: Tensor, *args: Any, **keywords: Any) -> Any:
        if place_of(tensor) != "device":
            return function(tensor, *args, **keywords)
        if keywords.get("force"):
            return function(tensor.clone(), *args, **keywords)
        raise TypeError(
            "can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() to copy it to host memory first."
        )

    return call


def _array_interface(tensor: Tensor) -> dict[str, Any]:
    """`__cuda_array_interface__`, through which numba-cuda takes a tensor."""
    if place_of(tensor) != "device":
        raise AttributeError("Can't get __cuda_array_interface__ on non-CUDA tensor type.")
    if tensor.requires_grad:
        raise RuntimeError("Can't get __cuda_array_interface__ on Variable that requires grad. Use var.detach().")
    expose(tensor)
    return dict(tensor.numpy().__array_interface__, version=2)


def _data_ptr(tensor: Tensor) -> int:
    expose(tensor)
    return int(tensor.data_ptr())


_SPECIAL: dict[Any, Callable[..., Any]] = {
    Tensor.device.__get__: _device,
    Tensor.is_cuda.__get__: lambda tensor: place_of(tensor) == "device",
    Tensor.is_cpu.__get__: lambda tensor: place_of(tensor) in ("host", "pinned"),
    Tensor.get_device: lambda tensor: 0 if place_of(tensor) == "device" else -1,
    Tensor.grad.__get__: _gradient,
    Tensor.data_ptr: _data_ptr,
    Tensor.__cuda_array_interface__.__get__: _array_interface,
    Tensor.to: _to,
    torch._C._nn._parse_to: _parse_to,
    Tensor.type_as: lambda tensor, other: _to(tensor, other),
    Tensor.type: _type,
    Tensor.__repr__: _printed,
    Tensor.cuda: _cuda,
    Tensor.cpu: lambda tensor, **options: _moved(tensor, "host", **options),
    Tensor.pin_memory: lambda tensor: tensor if place_of(tensor) == "pinned" else placed(tensor.clone(), "pinned"),
    Tensor.is_pinned: lambda tensor: place_of(tensor) == "pinned",
    Tensor.record_stream: lambda tensor, stream: None,
    Tensor.numpy: _on_host_only(Tensor.numpy),
    Tensor.__array__: _on_host_only(Tensor.__array__),
    torch.device: torch.device,
}


def _require_one_device(function: Any, inputs: Sequence[Tensor], places: Sequence[Place | None]) -> None:
    name = getattr(function, "__name__", "")
    name = name[2:-2] if name.startswith("__") else name.rstrip("_")
    if (name in _ON_ONE_DEVICE or (name[:1] in "ir" and name[1:] in _ON_ONE_DEVICE)) and any(
        place in ("host", "pinned") and tensor.dim() and tensor.numel()
        for tensor, place in zip(inputs, places, strict=True)
    ):
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu!"
        )


def _requested_place(function: Any, keywords: dict[str, Any]) -> Place | None:
    """Where a factory is to make its tensor. This rewrites `keywords` for the CPU."""
    device = keywords.get("device")
    if device is None and function in torch.utils._device._device_constructors():
        device = torch.utils._device.CURRENT_DEVICE
    place = None if device is None else place_named(device)
    if place:
        keywords["device"] = "cpu"
    return "pinned" if keywords.pop("pin_memory", False) else place


class EmulatedCuda(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, function: Any, _: Any, args: Sequence[Any] = (), keywords: Any = None) -> Any:
        __tracebackhide__ = True
        keywords = dict(keywords or {})
        if torch.compiler.is_dynamo_compiling():
            return dynamo.traced(function, args, keywords)
        result = self._carry_out(function, args, keywords)
        with torch._C.DisableTorchFunction():
            if function in _COPIES and torch_streams.is_asynchronous(args, keywords):
                STREAMS.is_followed |= "pinned" in map(place_of, tensors_in([args, result]))
            if STREAMS.is_followed and STREAMS.ledger.settings.check and not torch.jit.is_tracing():
                torch_streams.note(function, args, keywords, result)
        return result

    def _carry_out(self, function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Any:
        __tracebackhide__ = True
        if special := _SPECIAL.get(function):
            with dispatching_on(None):
                return special(*args, **keywords)
        requested = _requested_place(function, keywords)
        inputs = [*tensors_in(args), *tensors_in(keywords.values())]
        with torch._C.DisableTorchFunction():
            places = [*map(place_of, inputs)]
            if "device" in places and len(set(places)) > 1:
                _require_one_device(function, inputs, places)
        if function is torch.tensor and args and not isinstance(args[0], Tensor):
            places = []  # It reads the numbers out of a list of tensors.
        place = requested or ("device" if "device" in places else "host" if places else None)
        if function in _MAY_SHARE and args and not inputs and hasattr(args[0], "__cuda_array_interface__"):
            args, places = (sharing(args[0].__cuda_array_interface__, args[0]), *args[1:]), ["device"]
            place = requested or "device"
        stand_in = None
        if place == "device":
            stand_in, args = ON_DEVICE.get(function), autocast(function, args, keywords)
        with dispatching_on(place):
            result = stand_in(function, *args, **keywords) if stand_in else function(*args, **keywords)
        with torch._C.DisableTorchFunction():
            if function in _MAY_SHARE and requested and (requested == "device") != ("device" in places):
                result = result.clone()
            if function in _EMPTY and place == "device" and "out" not in keywords and not torch.jit.is_tracing():
                undefine(result)
            return placed(result, place or "host")


def in_mode() -> Any:
    """A mode is off in a new thread, and in any Python that runs beneath a call which the mode has passed on."""
    is_on = any(isinstance(mode, EmulatedCuda) for mode in _get_current_function_mode_stack())
    return contextlib.nullcontext() if is_on else EmulatedCuda()
