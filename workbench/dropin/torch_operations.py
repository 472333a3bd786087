"""What torch's operations do on a GPU and not on the CPU: other types, other backends and wider sums."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel


def _in_wider_type(function: Any, wide: torch.dtype, args: Any, keywords: dict[str, Any]) -> Any:
    narrow = args[0].dtype

    def widened(value: Any) -> Any:
        return value.to(wide) if isinstance(value, Tensor) and value.dtype == narrow else value

    return function(*map(widened, args), **{name: widened(value) for name, value in keywords.items()})


def _summed_in_f32(function: Any, *args: Any, **keywords: Any) -> Any:
    """For 16-bit floats, the CPU's kernel rounds a sum that a GPU's keeps in f32. That can cost several percent."""
    if not args or args[0].itemsize != 2:
        return function(*args, **keywords)
    result = _in_wider_type(function, torch.float32, args, keywords)
    return result if torch.is_autocast_enabled("cuda") or keywords.get("dtype") else result.to(args[0].dtype)


def _counted(function: Any, *args: Any, **keywords: Any) -> Any:
    """The CPU's histogram takes no integers."""
    if not args or args[0].is_floating_point():
        return function(*args, **keywords)
    out, counts = keywords.pop("out", None), _in_wider_type(function, torch.float64, args, keywords)
    return counts.to(args[0].dtype) if out is None else out.resize_(counts.shape).copy_(counts)


def _multiplied(function: Any, *args: Any, out_dtype: torch.dtype | None = None, **keywords: Any) -> Any:
    if args and isinstance(args[-1], torch.dtype):
        args, out_dtype = args[:-1], args[-1]
    return function(*(x.to(out_dtype) if out_dtype else x for x in args), **keywords)


def _softmax(function: Any, values: Tensor, dim: int, half_to_float: bool) -> Any:
    return function(values.float() if half_to_float else values, dim, False)


def _attention(function: Any, *args: Any, **keywords: Any) -> Any:
    """A test may have chosen a backend that the CPU lacks."""
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
        return function(*args, **keywords)


# Each is called with the function that it stands in for, and that function's arguments.
ON_DEVICE: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((functional.cross_entropy, functional.log_softmax), _summed_in_f32),
    **dict.fromkeys((torch.histc, Tensor.histc), _counted),
    **dict.fromkeys((torch.mm, torch.bmm, torch.addmm, torch.baddbmm), _multiplied),
    **dict.fromkeys((torch._softmax, torch._log_softmax), _softmax),
    functional.scaled_dot_product_attention: _attention,
}

# Under autocast a GPU runs these in f32, as ATen's autocast_mode.h lists, and the CPU leaves most of them narrow.
_AUTOCAST_TO_F32 = {
    *("acos", "asin", "cosh", "sinh", "tan", "erfinv", "exp", "expm1", "log", "log10", "log2", "log1p"),
    *("reciprocal", "rsqrt", "pow", "__pow__", "__rpow__", "__rdiv__", "__rtruediv__", "softplus", "interpolate"),
    *("layer_norm", "rms_norm", "group_norm", "norm", "normalize", "renorm", "linalg_vector_norm", "linalg_norm"),
    *("sum", "prod", "cumsum", "cumprod", "logsumexp", "softmax", "softmin", "log_softmax"),
    *("cosine_similarity", "dist", "pdist"),
}


def autocast(function: Any, args: Sequence[Any], keywords: dict[str, Any]) -> Sequence[Any]:
    """The arguments of an operation on the device, once autocast has widened them."""
    if getattr(function, "__name__", "") not in _AUTOCAST_TO_F32 or not torch.is_autocast_enabled("cuda"):
        return args
    if keywords.get("out") is not None:
        return args
    keywords.update({name: _in_f32(value) for name, value in keywords.items()})
    return [*map(_in_f32, args)]


def _in_f32(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.dtype in (torch.half, torch.bfloat16) else value
