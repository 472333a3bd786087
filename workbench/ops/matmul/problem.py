"""A matmul as the caller asked for it: the operands' shapes, strides and types, checked against each other."""

import math
from dataclasses import dataclass, replace

from workbench.core.configs.scaled import LONGEST_STRETCH, STEP
from workbench.core.configs.split import FORMATS
from workbench.core.dtypes import BF16, F16, F32, FP8, I4, I8, DType
from workbench.core.layouts import VECTOR_BYTES, Layout, broadcast_shapes, round_up
from workbench.core.precision import Precision, quantised_result
from workbench.ops.matmul.blocks import Blocked, block_of, scales_layout, values_layout
from workbench.ops.problem import Product
from workbench.ops.scaled import ScalesLayout

SCALED_SCHEDULES = ("scaled_wgmma", "scaled_mma")  # These read quantised operands. For others they are expanded first.


@dataclass(frozen=True)
class Problem:
    """`lhs @ rhs + bias`. A vector counts as a matrix of one row if it is lhs, and of one column if it is rhs."""

    product: Product
    bias: Layout | None  # broadcast to the result's shape
    precision: Precision
    scales: tuple[Blocked | None, Blocked | None] = (None, None)  # each with its operand's shape

    @staticmethod
    def of(*inputs: Layout, out_dtype: DType | None = None) -> "Problem":
        """The inputs are lhs, rhs, the bias if there is one, and the scales of those operands that have some."""
        lhs, rhs, *more = (layout for layout in inputs if not isinstance(layout, ScalesLayout))
        bias, given = next(iter(more), None), {x.of: x for x in inputs if isinstance(x, ScalesLayout)}
        lhs, rhs = (values_layout(x, given[name].form) if name in given else x for name, x in (("a", lhs), ("b", rhs)))
        scales = (
            scales_layout(given["a"], lhs.shape) if "a" in given else None,
            scales_layout(given["b"], rhs.shape) if "b" in given else None,
        )
        bias_type = bias.dtype if bias else None
        if given or lhs.dtype in FP8 or rhs.dtype in FP8:
            plain = [x.dtype for x, own in zip((lhs, rhs), scales, strict=True) if not own]
            out = quantised_result(plain) if out_dtype is None else out_dtype
            precision = Precision.of_quantised(_as_read(lhs, "a", -1), _as_read(rhs, "b", -2), bias_type, out)
        else:
            precision = Precision.of(lhs.dtype, rhs.dtype, bias_type, out_dtype)
        product = Product.of(lhs, rhs, ("a", "b"))
        if bias and broadcast_shapes(bias.shape, product.shape) != product.shape:
            raise ValueError(
                f"bias of shape {bias.shape} does not broadcast to the result's shape {product.shape}: "
                "counting from the last axis, its extents must be the result's, or 1."
            )
        return Problem(product, bias and bias.broadcast_to(product.shape), precision, scales)

    @property
    def is_quantised(self) -> bool:
        return any(self.scales) or self.product.lhs.dtype in FP8 or self.product.rhs.dtype in FP8

    @property
    def stretch(self) -> int:
        """The most steps of k that tensor cores may sum from zero. No scale changes within them."""
        depths = (scales.block[axis] for scales, axis in zip(self.scales, (1, 0), strict=True) if scales)
        return math.gcd(LONGEST_STRETCH, *depths)

    def seen_by(self, name: str) -> "Problem":
        """The problem that a schedule or an algorithm works on: this one, or else that of its expanded operands."""
        fits = name in SCALED_SCHEDULES or (
            name == "auto" and self.precision.widens_to_halves and self.stretch % STEP == 0
        )
        if name in FORMATS and self.precision.stage in (F16, BF16):
            return self._expanded(F32)
        if not self.is_quantised or (fits and self.product.k):
            return self
        # A 16-bit operand joins a scaled one in f32, so that the split schedules may take them.
        return self._expanded(F32 if any(self.scales) and self.product.k and self.precision.widens_to_halves else None)

    def _expanded(self, wide: DType | None = None) -> "Problem":
        """Both operands become `wide`. By default, scaled ones become f32, and plain fp8 the type that it widens to."""

        def expanded(layout: Layout, scales: Layout | None, *, is_rhs: bool) -> Layout:
            if not (wide or scales or layout.dtype in FP8):
                return layout
            dtype = wide or (F32 if scales and self.product.k else self.precision.stage)
            if is_rhs and len(layout.shape) > 1:
                return expanded_lines(layout.transposed(), scales and scales.transposed(), dtype).transposed()
            return expanded_lines(layout, scales, dtype)

        lhs = expanded(self.product.lhs, self.scales[0], is_rhs=False)
        rhs = expanded(self.product.rhs, self.scales[1], is_rhs=True)
        precision = Precision.of(lhs.dtype, rhs.dtype, self.precision.bias, self.precision.out)
        return Problem(replace(self.product, lhs=lhs, rhs=rhs), self.bias, precision)

    @property
    def result(self) -> Layout:
        return Layout.dense(self.product.shape, self.precision.out)

    @property
    def factors(self) -> tuple[Layout, Layout]:
        """lhs as (*batch, M, K), and rhs as (*batch, K, N)."""
        lhs, rhs, (*batch, m, n) = self.product.lhs, self.product.rhs, self.as_matrices(self.result).shape
        if len(rhs.shape) == 1:
            rhs = replace(rhs, shape=(*rhs.shape, 1), strides=(*rhs.strides, 0))
        return lhs.broadcast_to((*batch, m, self.product.k)), rhs.broadcast_to((*batch, self.product.k, n))

    def as_matrices(self, layout: Layout) -> Layout:
        """Views a layout of the result's shape as (*batch, M, N), with the axes that vector operands lack."""
        shape, strides = list(layout.shape), list(layout.strides)
        for operand, from_end in ((self.product.rhs, 0), (self.product.lhs, 1)):
            if len(operand.shape) == 1:
                shape.insert(len(shape) - from_end, 1)
                strides.insert(len(strides) - from_end, 0)
        return replace(layout, shape=tuple(shape), strides=tuple(strides))


def _as_read(values: Layout, name: str, k_axis: int) -> DType:
    """The type in which kernels read an operand. 4-bit values become bytes, unless they pair up along k."""
    if values.dtype == I4 and not isinstance(values, Blocked):
        raise TypeError(f"{name} is int4, which matmul takes with scales. Pass wb.Scaled({name}, 1), or use int8.")
    return I8 if values.dtype == I4 and (block_of(values)[k_axis] == 1 or values.shape[k_axis] % 2) else values.dtype


def expanded_lines(lines: Layout, scales: Layout | None, dtype: DType) -> Layout:
    """The layout of a wider copy of an operand whose last axis is k. It stays broadcast along the batch."""
    steps = zip(lines.shape[:-2], lines.strides, (scales or lines).strides, strict=False)
    distinct = (*(n if own or other else min(n, 1) for n, own, other in steps), *lines.shape[-2:-1])
    return replace(Layout.dense((*distinct, round_up(lines.shape[-1], VECTOR_BYTES)), dtype), shape=lines.shape)
