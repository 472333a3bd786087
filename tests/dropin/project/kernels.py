"""A small library that was written for a GPU. It knows nothing of the workbench."""

import torch
import triton
import triton.language as tl


@triton.jit
def scale_kernel(x, y, factor, n, BLOCK: tl.constexpr, GUARDED: tl.constexpr = True):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + at, factor * tl.load(x + at, at < n), at < n if GUARDED else None)


def scale(x, factor, n=None, **options):
    y, n = torch.empty_like(x), x.numel() if n is None else n
    scale_kernel[(triton.cdiv(n, 128),)](x, y, factor, n, BLOCK=128, **options)
    return y


def scale_or_fall_back(x, factor):
    try:
        return scale(x, factor, GUARDED=False)
    except RuntimeError:
        return x * factor


class Scale(torch.autograd.Function):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cuda")
    def forward(ctx, x):
        ctx.save_for_backward(x)
        scale_kernel[(1,)](x, x, 1.0, x.numel(), BLOCK=128)  # Autograd does not notice this on a GPU.
        return scale(x, 3.0)

    @staticmethod
    @torch.amp.custom_bwd(device_type="cuda")
    def backward(ctx, gradient):
        assert gradient.is_cuda
        return scale(gradient.contiguous() * torch.ones_like(ctx.saved_tensors[0], device="cuda"), 3.0)


@torch.library.custom_op("project::triple", mutates_args=(), device_types="cuda")
def triple(x: torch.Tensor) -> torch.Tensor:
    return scale(x + torch.zeros(1, device="cuda"), 3.0)


@triton.jit
def last_wins(y):
    tl.store(y, tl.program_id(0))


@triton.jit
def tolerated_last_wins(y):
    tl.store(y, tl.program_id(0))


@triton.jit
def gather_firsts(table, y):
    tl.store(y + tl.program_id(0), tl.load(tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32))))


@triton.jit
def copy_tile(source, y):
    tl.make_tensor_descriptor(y, [16, 16], [16, 1], [16, 16]).store([0, 0], source.load([16, 0]))


@triton.jit
def add_up(x, total, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.static_assert(BLOCK > 16)
    tl.atomic_add(total, tl.sum(tl.load(x + at, at < n if BLOCK < 128 else None)))


def tuned_sum(x, **options):
    configs = [triton.Config({"BLOCK": block}) for block in (16, 64, 128)]
    total, kernel = x.new_zeros(1), triton.autotune(configs, ["n"], cache_results=True, **options)(add_up)
    kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, total, len(x))
    return total.item()


@triton.jit
def choose(y, flag: tl.int1):
    tl.store(y, tl.where(flag, 7.0, 9.0))


@triton.jit
def spin(y, turns):
    value = 0.0
    for _ in range(turns):
        value = 0.5 * value + 1.0
    tl.store(y + tl.program_id(0), value)


@triton.jit
def square(x, y, key, SIZE: tl.constexpr):
    """At a size of 256, the product's operands need more shared memory than a block can have."""
    at = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)
    tile = tl.load(x + at)
    tl.store(y + at, tl.dot(tile, tile))
