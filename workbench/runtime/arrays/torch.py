"""torch's tensors. This module is imported only once torch has been, and holds all that we use of its private names."""

import functools
import operator
import types
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from workbench.core.dtypes import DType, NDArray, integer_type
from workbench.core.errors import Unavailable
from workbench.core.layouts import VECTOR_BYTES, Layout
from workbench.runtime.arrays.base import GLANCES, Array, Library, usual_strides

_PLAIN = (torch.Tensor, torch.nn.Parameter)
_PROXY = torch._C._TorchDispatchModeKey.PROXY


def _is_traced() -> bool:
    """Whether `jit.trace`, `make_fx` or `export` is recording. Inside a custom op, none of them is."""
    # jit.trace records an autograd.Function whole. Its forward is where forward-mode gradients are off.
    by_jit = torch.jit.is_tracing() and (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    before_dispatch = torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)
    return bool(by_jit or before_dispatch or torch._C._get_dispatch_mode(_PROXY))


def _is_on_gpu(tensor: Any) -> bool:
    """Under `wb.emulate`, `is_cuda` is also true of tensors in host memory."""
    return bool(torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.CUDA))


def _is_intercepted(tensor: Any) -> bool:
    """Whether torch must see an operation on this tensor: for autograd, autocast, a tracer, a mode or a subclass."""
    return bool(
        (tensor.requires_grad and torch.is_grad_enabled())
        or torch._C._is_any_autocast_enabled()
        or torch._C._len_torch_dispatch_stack()
        or _is_traced()
        or tensor.is_meta
        or tensor.is_cuda != _is_on_gpu(tensor)
        or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
        or torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
    )


def refuse_lost_gradient(tensor: Any, name: str, *, backward: bool = True) -> None:
    is_tracked = backward and tensor.requires_grad and torch.is_grad_enabled()
    if is_tracked or forward_ad.unpack_dual(tensor).tangent is not None:
        raise ValueError(
            f"{name} carries a gradient, which would be lost: autograd does not see a launch, a call with out=, or "
            f"forward mode. Pass {name}.detach(), or call under torch.no_grad()."
        )


def numpy_type(tensor: Any, name: str) -> DType:
    try:
        return np.dtype(str(tensor.dtype).removeprefix("torch."))
    except TypeError:
        raise TypeError(f"{name} has the element type {tensor.dtype}, which is not supported.") from None


def _as_numpy(tensor: Any, dtype: DType) -> NDArray:
    """`Tensor.numpy` takes no bf16 or fp8, and would forbid resizing the tensor from then on."""
    if not tensor.numel():
        return np.empty(tensor.shape, dtype)
    strides = tuple(stride * dtype.itemsize for stride in tensor.stride())
    interface = {
        "shape": tuple(tensor.shape),
        "strides": strides,
        "typestr": f"|V{dtype.itemsize}",
        "data": (tensor.data_ptr(), False),
    }
    storage = tensor.untyped_storage()
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, untyped_storage=lambda: storage)).view(dtype)


def is_transformed() -> bool:
    """Whether a transform of `torch.func` is active."""
    return bool(torch._C._are_functorch_transforms_active())


def _glance(tensor: Any) -> Hashable:
    unusual = _is_intercepted(tensor) or forward_ad._current_level >= 0 or tensor.is_neg()
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.get_device(), unusual


GLANCES.update(dict.fromkeys(_PLAIN, _glance))


def _guard(*tensors: Any) -> Callable[..., bool]:
    """torch.compile's test that other tensors have the types, devices, dispatch keys, sizes and strides of these."""
    sizes, strides = [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors]
    guards = torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides)
    return guards.check  # type: ignore[no-any-return]


class Torch(Library):
    def __init__(self) -> None:
        self.mark_written = torch.autograd.graph.increment_version  # type: ignore[method-assign]
        self.address_of = torch.Tensor.data_ptr  # type: ignore[method-assign]
        # torch.cuda.current_stream takes longer than a launch. Triton uses this one too.
        if hasattr(torch._C, "_cuda_getCurrentRawStream"):
            self.current_stream = torch._C._cuda_getCurrentRawStream  # type: ignore[method-assign]

    def describe(self, array: Any, name: str) -> Array:
        if array.layout != torch.strided or array.is_nested or not (array.is_cpu or array.is_cuda):
            raise TypeError(f"{name} is not a dense CPU or CUDA tensor: it is {array.layout} on {array.device}.")
        if _is_traced():
            raise Unavailable(
                f"{name} is being traced, and the graph would leave this launch out and return uninitialised memory. "
                "Use torch.compile, or wrap the launch in torch.library.custom_op."
            )
        refuse_lost_gradient(array, name)
        if array.is_neg() or array.is_conj():  # The sign is applied lazily, so the memory holds other values.
            return replace(self.describe(array.resolve_neg().resolve_conj(), name), writable=False)
        dtype = numpy_type(array, name)
        if array.numel() and not array.data_ptr():
            raise TypeError(f"{name} has no memory: it wraps other tensors, or was freed. Pass a plain tensor.")
        if _is_on_gpu(array):
            strides = tuple(stride * dtype.itemsize for stride in array.stride())
            return self._on_device(array, array.data_ptr(), array.get_device(), tuple(array.shape), strides, dtype)
        return self._on_host(_as_numpy(array, dtype), array)

    def pin(self, array: Any) -> None:
        torch.empty(0, dtype=torch.uint8).set_(array.untyped_storage()).numpy()  # This forbids resizing it.

    def is_intercepted(self, array: Any) -> bool:
        return _is_intercepted(array)

    def may_copy(self, array: Any) -> bool:
        return False

    def allocator(self, layout: Layout, device: int | None) -> Callable[[], Any]:
        like = torch.empty(0, dtype=getattr(torch, layout.dtype.name), device="cpu" if device is None else device)
        shape, strides, dtype = layout.shape, usual_strides(layout), like.dtype
        anywhere = functools.partial(like.new_empty_strided, shape, strides)
        if device is None:
            return anywhere
        # torch.compile's own allocator takes half the time, but it can allocate only on the current device.
        here, current = torch._C._dynamo.guards._empty_strided_cuda, torch._C._cuda_getDevice
        return lambda: here(shape, strides, dtype) if current() == device else anywhere()

    def address_reader(self, array: Any) -> Callable[[Any], int | None]:
        free = [[None] * array.dim()]
        alike = torch._C._dynamo.guards.TensorGuards(array, dynamic_dims_sizes=free, dynamic_dims_strides=free).check
        tracked, grad_enabled, modes = array.requires_grad, torch.is_grad_enabled, torch._C._len_torch_dispatch_stack
        offset = array.data_ptr() % VECTOR_BYTES

        def address_of(other: Any) -> int | None:
            if (tracked and grad_enabled()) or forward_ad._current_level >= 0 or modes() or not alike(other):
                return None
            address: int = other.data_ptr()
            return address if address and address % VECTOR_BYTES == offset and other.is_contiguous() else None

        return address_of

    def recogniser(self, a: Any, b: Any, out: Any, more: tuple[Any, ...]) -> Callable[..., bool]:
        tensors = [operand for operand in (a, b, out, *more) if isinstance(operand, torch.Tensor)]
        alike = _guard(*tensors)
        if len({*map(id, tensors)}) < len(tensors):  # One guard refuses the same tensor twice.
            guards = [*map(_guard, tensors)]
            alike = lambda *given: all(map(operator.call, guards, given))  # noqa: E731
        tracked, grad_enabled = any(t.requires_grad for t in tensors), torch.is_grad_enabled
        modes = torch._C._len_torch_dispatch_stack  # The guard does not see these, and make_fx is one.
        scalar = integer_type(b) if type(b) is int else None
        no_out, count = out is None, len(more)

        def recognise(a: Any, b: Any, out: Any, more: tuple[Any, ...]) -> Any:
            if (out is None) != no_out or len(more) != count:
                return False
            if (tracked and grad_enabled()) or forward_ad._current_level >= 0 or modes():
                return False
            if scalar is not None:
                return type(b) is int and integer_type(b) is scalar and (alike(a) if no_out else alike(a, out))
            if count:
                return alike(a, b, *more) if no_out else alike(a, b, out, *more)
            return alike(a, b) if no_out else alike(a, b, out)

        return recognise
