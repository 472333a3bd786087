"""The operations as torch custom ops, `torch.ops.warp_workbench`, with their shapes, gradients and autocast.

A call comes this way only when torch must see it. A plain eager call goes straight to its kernel.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.core.dtypes import BF16, FP8, DType
from workbench.core.layouts import Layout
from workbench.core.precision import quantised_result, result_type
from workbench.core.targets import H100
from workbench.emulator.sanitizer.watch import Check, check_level
from workbench.ops import eager
from workbench.ops.gemv import GemvBlueprint
from workbench.ops.matmul.algorithms import select
from workbench.ops.matmul.blueprint import Blueprint
from workbench.ops.matmul.launches import Matmul
from workbench.ops.operands import INPUTS
from workbench.ops.replays import Replays
from workbench.ops.scaled import Form, Scaled, flattened
from workbench.runtime.arrays import as_array
from workbench.runtime.arrays.torch import is_transformed, numpy_type, refuse_lost_gradient

_OPERANDS = {"matmul": ("a", "b", "bias"), "gemv_ordered": ("x", "w"), "powi": ("x", "exponent")}
_FIELDS = tuple(field.name for field in dataclasses.fields(Blueprint))
_replays = Replays()
_blueprint_from = functools.lru_cache(256)(Blueprint.from_json)


def _run(
    operation: Any, a: Any, b: Any, more: tuple[Any, ...], options: tuple[Any, ...], check: bool, strict: bool
) -> Any:
    """An op's result must have the strides that its fake gives. Autocast has been applied already."""
    return _replays.call(options, a, b, None, more, operation, "strict" if strict else check).contiguous()


@torch.library.custom_op("warp_workbench::matmul", mutates_args=())
def matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    algorithm: str = "auto",
    blueprint: str | None = None,
    out_dtype: str | None = None,
    batch_invariant: bool = False,
    tf32: bool = False,
    backend: str | None = None,
    check: bool = False,
    strict: bool = False,
) -> Tensor:
    """Runs `wb.matmul` as a torch op, which takes the blueprint as JSON."""
    options = algorithm, blueprint and _blueprint_from(blueprint), out_dtype, batch_invariant, tf32, backend
    return _run(eager.matmul, a, b, () if bias is None else (bias,), options, check, strict)


@torch.library.custom_op("warp_workbench::scaled_matmul", mutates_args=())
def scaled_matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    a_scales: Tensor | None,
    b_scales: Tensor | None,
    forms: Sequence[int],
    algorithm: str,
    blueprint: str | None,
    out_dtype: str | None,
    batch_invariant: bool,
    tf32: bool,
    backend: str | None,
    check: bool,
    strict: bool,
) -> Tensor:
    """Runs `wb.matmul` on fp8 or `Scaled` operands, as `_taken_apart` gives them."""
    options = algorithm, blueprint and _blueprint_from(blueprint), out_dtype, batch_invariant, tf32, backend
    lhs, rhs = _put_together(a, b, a_scales, b_scales, forms)
    return _run(eager.matmul, lhs, rhs, () if bias is None else (bias,), options, check, strict)


def _taken_apart(a: Any, b: Any, bias: Tensor | None) -> tuple[Any, ...]:
    """An op takes only tensors and numbers, so each operand's `Form` becomes five integers."""
    forms = [x.form if isinstance(x, Scaled) else Form((0, 0), (0, 0), None) for x in (a, b)]
    numbers = [number for form in forms for number in (*form.block, *form.extents, form.packed or 0)]
    return *flattened(a, b)[:2], bias, *(x.scales if isinstance(x, Scaled) else None for x in (a, b)), numbers


def _put_together(a: Tensor, b: Tensor, a_scales: Any, b_scales: Any, forms: Sequence[int]) -> list[Any]:
    def operand(values: Tensor, scales: Any, own: Sequence[int]) -> Any:
        form = Form((own[0], own[1]), (own[2], own[3]), own[4] or None)
        return values if scales is None else Scaled.of(values, scales, form)

    return [operand(a, a_scales, forms[:5]), operand(b, b_scales, forms[5:])]


def _is_quantised(operand: Any) -> bool:
    return isinstance(operand, Scaled) or operand.dtype in (torch.float8_e4m3fn, torch.float8_e5m2)


@torch.library.custom_op("warp_workbench::gemv_ordered", mutates_args=())
def gemv_ordered(
    x: Tensor,
    w: Tensor,
    width: int | None = None,
    warps: int | None = None,
    algorithm: str | None = None,
    backend: str | None = None,
    check: bool = False,
    strict: bool = False,
) -> Tensor:
    return _run(eager.gemv_ordered, x, w, (), (width, warps, algorithm, backend), check, strict)


@torch.library.custom_op("warp_workbench::powi", mutates_args=())
def powi(
    x: Tensor,
    exponents: Tensor | None,
    exponent: int = 0,
    precise: bool = True,
    backend: str | None = None,
    check: bool = False,
    strict: bool = False,
) -> Tensor:
    """Runs `wb.powi` as a torch op. It uses the scalar `exponent` if `exponents` is None."""
    return _run(
        eager.powi, x, exponent if exponents is None else exponents, (), ("powi", precise, backend), check, strict
    )


# Shapes and types.


def _product_like(a: Tensor, shapes: Sequence[Any], dtype: Any) -> Tensor:
    return a.new_empty(torch.matmul(*(a.new_empty(shape, dtype=torch.float32) for shape in shapes)).shape, dtype=dtype)


@functools.cache
def _product_type(types: tuple[DType, ...], blueprint: str | None, out_dtype: str | None) -> DType:
    layouts = [Layout.dense((1, 1), dtype) for dtype in types]
    chosen = select(layouts, H100, "auto", _blueprint_from(blueprint) if blueprint else None, out_dtype, False, False)
    return Matmul(chosen).result(*layouts).dtype


@matmul.register_fake
def _(
    a: Tensor,
    b: Tensor,
    bias: Any = None,
    algorithm: Any = None,
    blueprint: Any = None,
    out_dtype: Any = None,
    *_: Any,
    **__: Any,
) -> Tensor:
    types = tuple(numpy_type(operand, "an operand") for operand in (a, b, bias) if operand is not None)
    return _product_like(a, (a.shape, b.shape), getattr(torch, _product_type(types, blueprint, out_dtype).name))


@scaled_matmul.register_fake
def _(a: Tensor, b: Tensor, bias: Any, a_scales: Any, b_scales: Any, forms: Sequence[int], *options: Any) -> Tensor:
    _, blueprint, out_dtype, *_ = options
    sides = (a, a_scales, forms[2:4]), (b, b_scales, forms[7:9])
    shapes = [x.shape if scales is None else (*x.shape[:-2], *extents) for x, scales, extents in sides]
    plain = [numpy_type(x, "an operand") for x, scales, _ in sides if scales is None]
    name = out_dtype or (blueprint and _blueprint_from(blueprint).out_dtype) or quantised_result(plain).name
    return _product_like(a, shapes, getattr(torch, name))


@gemv_ordered.register_fake
def _(x: Tensor, w: Tensor, *_: Any, **__: Any) -> Tensor:
    return _product_like(x, (x.shape, w.shape), x.dtype)


@powi.register_fake
def _(x: Tensor, exponents: Tensor | None, *_: Any, **__: Any) -> Tensor:
    return x.new_empty(x.shape if exponents is None else torch.broadcast_shapes(x.shape, exponents.shape))


# Gradients.


def _save_product(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    a, b, bias = inputs[:3]
    ctx.save_for_backward(a, b)
    ctx.bias = (bias.shape, bias.dtype) if isinstance(bias, Tensor) else None
    ctx.options = inputs[-4] is True, *inputs[-3:]  # tf32, which only matmul has, then backend, check and strict


def _save_scaled_product(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    _save_product(ctx, inputs, output)
    ctx.save_for_backward(*inputs[:2], *inputs[3:5])
    ctx.forms = inputs[5]


def _product_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    a, b, *scales = ctx.saved_tensors
    a, b = _put_together(a, b, scales[0], scales[1], ctx.forms) if scales else (a, b)
    needed, gradients = ctx.needs_input_grad, list[Tensor | None]([None] * len(ctx.needs_input_grad))
    rows, columns = a if len(a.shape) > 1 else a[None], b if len(b.shape) > 1 else b[:, None]
    full = gradient if len(b.shape) > 1 else gradient.unsqueeze(-1)
    full = full if len(a.shape) > 1 else full.unsqueeze(-2)
    if needed[0]:
        gradients[0] = _summed_product(full, columns.mT, rows, ctx.options).reshape(a.shape)
    if needed[1]:
        # The batch joins the sum, so that no matrix is made for each of its members.
        if columns.dim() == 2 and isinstance(rows, Tensor):
            rows, full = rows.flatten(0, -2), full.flatten(0, -2)
        gradients[1] = _summed_product(rows.mT, full, columns, ctx.options).reshape(b.shape)
    if ctx.bias and needed[2]:
        gradients[2] = (
            gradient.to(torch.promote_types(gradient.dtype, ctx.bias[1])).sum_to_size(ctx.bias[0]).to(ctx.bias[1])
        )
    return tuple(gradients)


def _summed_product(a: Any, b: Any, like: Tensor, options: Sequence[Any]) -> Tensor:
    """`a @ b`, summed over the axes along which `like` was broadcast, and rounded once to its type."""
    if _is_quantised(a) or _is_quantised(b):
        out_dtype = "float64" if like.dtype == torch.float64 else "float32"
        product = _scaled_matmul(*_taken_apart(a, b, None), "auto", None, out_dtype, False, *options)
    else:
        common = torch.promote_types(a.dtype, b.dtype)
        is_summed = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]) != like.shape[:-2]
        is_wider = common.itemsize < 4 and (is_summed or common != like.dtype)
        product = _matmul(a.to(common), b.to(common), None, "auto", None, "f32" if is_wider else None, False, *options)
    return product.sum_to_size(like.shape).to(like.dtype)


def _save_power(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:2])
    ctx.exponent, ctx.options = inputs[2], inputs[3:]


def _power_gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    """n * x ** (n - 1), in at least f32. Where n is 0 the exponent stays 0, so that x = 0 gives no NaN."""
    x, exponents = ctx.saved_tensors
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    if exponents is None:
        slope = _powi(wide, None, ctx.exponent - 1 if ctx.exponent else 0, *ctx.options) * float(ctx.exponent)
    else:
        signed = exponents.view(torch.int64) if exponents.dtype == torch.uint64 else exponents.long()
        lower = (signed - (signed != 0).long()).view(torch.uint64 if exponents.dtype == torch.uint64 else torch.int64)
        slope = _powi(wide, lower, 0, *ctx.options) * exponents.to(wide.dtype)
    return (gradient * slope).sum_to_size(x.shape).to(x.dtype), *[None] * (len(ctx.needs_input_grad) - 1)


def _differentiable(op: Any, save: Any, gradients: Any) -> Callable[..., Tensor]:
    """Registers an op's gradients. `torch.func` cannot use those of a custom op, so it gets a Function of them."""
    op.register_autograd(gradients, setup_context=save)

    class Transformable(torch.autograd.Function):  # type: ignore[misc]
        generate_vmap_rule = True
        forward, setup_context, backward = map(staticmethod, (lambda *args: op(*args), save, gradients))

    return lambda *args: Transformable.apply(*args) if is_transformed() else op(*args)


_matmul = _differentiable(matmul, _save_product, _product_gradients)
_scaled_matmul = _differentiable(scaled_matmul, _save_scaled_product, _product_gradients)
_gemv_ordered = _differentiable(gemv_ordered, _save_product, _product_gradients)
_powi = _differentiable(powi, _save_power, _power_gradients)


# From the public calls to the ops.


def are_tensors(name: str, operands: Sequence[Any]) -> bool:
    """Whether `call` takes these operands as they are. powi's exponent may also be an integer that torch can hold."""
    if name == "powi" and isinstance(operands[1], int) and not isinstance(operands[1], bool):
        return isinstance(operands[0], Tensor) and -(2**63) < operands[1] < 2**63
    return all(isinstance(x, Tensor) for x in (flattened(*operands) if name == "matmul" else operands))


def stand_in(operand: Any) -> Any:
    """An array with a tensor's shape and type, for the checks that need no values."""
    if isinstance(operand, Scaled):
        return Scaled.of(stand_in(operand.values), stand_in(operand.scales), operand.form)
    if not isinstance(operand, Tensor):
        return operand
    return np.broadcast_to(np.zeros((), numpy_type(operand, "an operand")), tuple(map(int, operand.shape)))


def as_tensors(name: str, given: Sequence[Any]) -> Sequence[Any]:
    """With lists and other libraries' arrays as tensors, of the types that an eager call gives them."""
    if are_tensors(name, given):
        return given
    device = next((x.device for x in flattened(*given) if isinstance(x, Tensor)), None)

    def tensor(operand: Any, array: Any) -> Any:
        if isinstance(operand, Scaled):
            own = (tensor(x, as_array(stand_in(x), "a Scaled operand")) for x in (operand.values, operand.scales))
            return Scaled.of(next(own), next(own), operand.form)
        if isinstance(operand, Tensor):
            return operand
        values = np.array(array.layout.dtype.type(operand) if array.host is None else array.host)
        known = values.astype(np.float32) if values.dtype in (BF16, *FP8) else values
        return torch.tensor(known, device=device).to(getattr(torch, values.dtype.name))

    return [*map(tensor, given, INPUTS[name](*map(stand_in, given)))]


def call(name: str, operands: Sequence[Any], out: Any, options: Any, check: Check, *, casts: bool = True) -> Any:
    """`options` are those of the eager call. With `casts`, autocast applies as it does to torch's own operation."""
    for role, operand in (*zip(_OPERANDS[name], operands, strict=False), ("out", out)):
        if isinstance(operand, Tensor):
            refuse_lost_gradient(operand, role, backward=out is not None)
        elif isinstance(operand, Scaled):
            for part, tensor in (("values", operand.values), ("scales", operand.scales)):
                if tensor.requires_grad and torch.is_grad_enabled():
                    raise ValueError(f"{role}.{part} carries a gradient, but matmul gives a Scaled none. Detach it.")
    device = flattened(*operands)[0].device.type
    if casts and out is None and device != "meta" and torch.is_autocast_enabled(device):
        if name != "powi":
            operands = [_cast(operand, torch.get_autocast_dtype(device)) for operand in operands]
        elif device == "cuda":
            operands = _cast(operands[0], torch.float32), operands[1]
    a, b, *more = operands
    level = bool(check), check_level(check) == "strict"
    if name == "matmul":
        algorithm, blueprint, out_dtype, batch_invariant, tf32, backend = options
        choices = algorithm, _json_of(blueprint), _as_name(out_dtype), bool(batch_invariant), bool(tf32), backend
        factors = a, b, more[0] if more else None
        if _is_quantised(a) or _is_quantised(b):
            result = _scaled_matmul(*_taken_apart(*factors), *choices, *level)
        else:
            result = _matmul(*factors, *choices, *level)
    elif name == "gemv_ordered":
        result = _gemv_ordered(a, b, *options, *level)
    else:
        exponents, exponent = (b, 0) if isinstance(b, Tensor) else (None, b)
        result = _powi(a, exponents, exponent, bool(options[1]), options[2], *level)
    return result if out is None else _into(out, result)


def call_planned(blueprint: Any, operands: Sequence[Any], out: Any, backend: Any, check: Check) -> Any:
    """A plan fixes its types, so autocast leaves it alone."""
    options: tuple[Any, ...]
    if isinstance(blueprint, Blueprint):
        name, options = "matmul", ("auto", blueprint, None, False, False, backend)
    elif isinstance(blueprint, GemvBlueprint):
        name, options = "gemv_ordered", (blueprint.width, blueprint.warps, blueprint.algorithm, backend)
    else:
        name, options = "powi", ("powi", blueprint.precise, backend)
    return call(name, as_tensors(name, operands), out, options, check, casts=False)


def _cast(operand: Any, dtype: Any) -> Any:
    is_eligible = not _is_quantised(operand) and operand.is_floating_point() and operand.dtype != torch.float64
    return operand.to(dtype) if is_eligible else operand


def _json_of(blueprint: Any) -> str | None:
    """torch.compile guards on the fields that this reads, so another blueprint gets another graph."""
    if not isinstance(blueprint, Blueprint | None):
        raise TypeError(f"blueprint is a {type(blueprint).__name__}. Pass a wb.Blueprint, such as plan.blueprint.")
    return None if blueprint is None else _as_json(*[getattr(blueprint, name) for name in _FIELDS])


@torch.compiler.assume_constant_result
def _as_json(*values: Any) -> str:
    return Blueprint(**dict(zip(_FIELDS, values, strict=True))).to_json()


@torch.compiler.assume_constant_result
def _as_name(dtype: Any) -> str | None:
    return None if dtype is None else result_type(dtype).name


def _into(out: Any, result: Tensor) -> Any:
    if not isinstance(out, Tensor) or out.dtype != result.dtype:
        raise TypeError(f"out must be a tensor of {result.dtype}, as the result is.")
    if out.shape != result.shape:
        raise ValueError(f"out has shape {tuple(out.shape)}, but the result has shape {tuple(result.shape)}.")
    return out.copy_(result)
