"""The same softmax for torch, written for a GPU. Neither this file nor its test knows of the workbench."""

import torch
import triton
import triton.language as tl


@triton.jit
def softmax_kernel(x, y, n, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * n + columns
    row = tl.load(x + at, columns < n, other=-float("inf"))
    powers = tl.exp(row - tl.max(row))
    tl.store(y + at, powers / tl.sum(powers), columns < n)


def softmax(x):
    rows, n = x.shape
    y = torch.empty(rows, n, device=x.device)
    softmax_kernel[(rows,)](x.contiguous(), y, n, BLOCK=triton.next_power_of_2(n))
    return y
