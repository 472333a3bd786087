"""A matmul as the caller asked for it: the operands' shapes, strides and types, checked against each other."""

from dataclasses import dataclass, replace

from workbench.core.dtypes import DType
from workbench.core.layouts import Layout, broadcast_shapes
from workbench.core.precision import Precision
from workbench.ops.problem import Product


@dataclass(frozen=True)
class Problem:
    """`lhs @ rhs + bias`. A vector counts as a matrix of one row if it is lhs, and of one column if it is rhs."""

    product: Product
    bias: Layout | None  # broadcast to the result's shape
    precision: Precision

    @staticmethod
    def of(lhs: Layout, rhs: Layout, bias: Layout | None = None, *, out_dtype: DType | None = None) -> "Problem":
        precision = Precision.of(lhs.dtype, rhs.dtype, bias and bias.dtype, out_dtype)
        product = Product.of(lhs, rhs, ("a", "b"))
        if bias and broadcast_shapes(bias.shape, product.shape) != product.shape:
            raise ValueError(
                f"bias of shape {bias.shape} does not broadcast to the result's shape {product.shape}: "
                "counting from the last axis, its extents must be the result's, or 1."
            )
        return Problem(product, bias and bias.broadcast_to(product.shape), precision)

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
