"""What is to be multiplied: batches of matrices, with their strides and types."""

import math
from dataclasses import dataclass, replace

from workbench.core.dtypes import DType
from workbench.core.layouts import Layout, Shape, broadcast_shapes
from workbench.core.precision import Precision
from workbench.ops.problem import Product


@dataclass(frozen=True)
class Problem:
    """`lhs @ rhs + bias`. A vector counts as a matrix of one row, or for rhs of one column."""

    product: Product
    bias: Layout | None  # with the result's shape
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
    def m(self) -> int:
        return (1, *self.product.lhs.shape)[-2]

    @property
    def n(self) -> int:
        return self.product.rhs.shape[-1] if len(self.product.rhs.shape) > 1 else 1

    @property
    def k(self) -> int:
        return self.product.k

    @property
    def batch(self) -> Shape:
        return self.product.shape[: max(len(self.product.lhs.shape), len(self.product.rhs.shape), 2) - 2]

    @property
    def batches(self) -> int:
        return math.prod(self.batch)

    @property
    def lhs(self) -> Layout:
        """As (*batch, M, K)."""
        return self.product.lhs.broadcast_to((*self.batch, self.m, self.k))

    @property
    def rhs(self) -> Layout:
        """As (*batch, K, N)."""
        rhs = self.product.rhs
        matrix = rhs if len(rhs.shape) > 1 else replace(rhs, shape=(self.k, 1), strides=(*rhs.strides, 0))
        return matrix.broadcast_to((*self.batch, self.k, self.n))

    def as_matrices(self, layout: Layout) -> Layout:
        """A layout of the result's shape as (*batch, M, N)."""
        strides = list(layout.strides)
        if len(self.product.rhs.shape) == 1:
            strides.append(0)
        if len(self.product.lhs.shape) == 1:
            strides.insert(-1, 0)
        return replace(layout, shape=(*self.batch, self.m, self.n), strides=tuple(strides))
