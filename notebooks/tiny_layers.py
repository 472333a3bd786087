"""A small library of torch layers in Triton. It has a race, which a-race-in-triton.ipynb finds."""

import torch
import triton
import triton.language as tl


@triton.jit
def bias_gradient(gradient, out, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    tile = tl.load(gradient + row * columns + column, (row < rows) & (column < columns), other=0)
    so_far = tl.load(out + column, column < columns, other=0)
    tl.store(out + column, so_far + tl.sum(tile, axis=0), column < columns)


class AddBias(torch.autograd.Function):
    @staticmethod
    def forward(context, x, bias):
        return x + bias

    @staticmethod
    def backward(context, gradient):
        rows, columns = gradient.shape
        out = torch.zeros(columns, device=gradient.device)
        grid = triton.cdiv(rows, 32), triton.cdiv(columns, 128)
        bias_gradient[grid](gradient.contiguous(), out, rows, columns, ROWS=32, COLUMNS=128)
        return gradient, out


add_bias = AddBias.apply
