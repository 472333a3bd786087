"""Fused attention with an online softmax. A block takes M queries of one head, and N keys at a time."""

import numpy as np
import triton
import triton.language as tl

from tests.timings.launches import Array, Output, family, table, tiles, triton_launch


def attend(q, k, v, *_, causal=False):
    weights = np.exp(q @ k.mT / np.sqrt(q.shape[-1]))
    weights = np.tril(weights) if causal else weights
    return weights @ v / weights.sum(-1, keepdims=True)


def launch(kernel, heads, length, width, dtype, version):
    shape = heads, length, width
    args = *[Array(shape, dtype, -2, 2)] * 3, Output(shape, dtype), length, float(np.log2(np.e) / np.sqrt(width))
    return triton_launch(kernel, (tiles(length, version["M"]), heads), *args, D=width, **version)


@triton.jit
def absorb(scores, values, peaks, totals, sums):
    """Add a tile of base-2 scores to the running softmax."""
    new_peaks = tl.maximum(peaks, tl.max(scores, 1))
    weights = tl.exp2(scores - new_peaks[:, None])
    decay = tl.exp2(peaks - new_peaks)
    sums = tl.dot(weights.to(values.dtype), values, sums * decay[:, None])
    return new_peaks, totals * decay + tl.sum(weights, 1), sums


@triton.jit
def attention_kernel(q, k, v, out, length, scale, D: tl.constexpr, M: tl.constexpr, N: tl.constexpr):
    head = tl.program_id(1) * length * D + tl.arange(0, D)[None, :]
    own = head + (tl.program_id(0) * M + tl.arange(0, M))[:, None] * D
    queries = tl.load(q + own)
    peaks = tl.full((M,), -float("inf"), tl.float32)
    totals, sums = tl.zeros((M,), tl.float32), tl.zeros((M, D), tl.float32)
    for start in range(0, length, N):
        at = head + (start + tl.arange(0, N))[:, None] * D
        scores = tl.dot(queries, tl.load(k + at).T) * scale
        peaks, totals, sums = absorb(scores, tl.load(v + at), peaks, totals, sums)
    tl.store(out + own, sums / totals[:, None])


@family(
    problems=table("heads length", (1, 256), (4, 128), (16, 1024), (1024, 256), (2, 8192), (64, 4096)),
    versions=table(
        "M N num_warps num_stages",
        *[(16, 32, 1, 1), (32, 64, 2, 2), (64, 16, 4, 2), (64, 64, 4, 1)],
        *[(64, 64, 4, 3), (128, 64, 8, 3), (128, 128, 4, 2)],
    ),
    reference=attend,
    tolerance=3e-3,
)
def attention(heads, length, **version):
    return launch(attention_kernel, heads, length, 64, "float16", version)


@triton.jit
def causal_kernel(q, k, v, out, length, scale, D: tl.constexpr, M: tl.constexpr, N: tl.constexpr):
    head = tl.program_id(1) * length * D + tl.arange(0, D)[None, :]
    top = tl.program_id(0) * M
    rows = top + tl.arange(0, M)[:, None]
    queries = tl.load(q + head + rows * D)
    peaks = tl.full((M,), -float("inf"), tl.float32)
    totals, sums = tl.zeros((M,), tl.float32), tl.zeros((M, D), tl.float32)
    # Only the tiles on the diagonal need the mask, so they have a loop of their own.
    for diagonal in tl.static_range(2):
        for start in range(top * diagonal, top + M * diagonal, N):
            keys = start + tl.arange(0, N)
            scores = tl.dot(queries, tl.load(k + head + keys[:, None] * D).T) * scale
            if diagonal:
                scores = tl.where(keys[None, :] <= rows, scores, -float("inf"))
            peaks, totals, sums = absorb(scores, tl.load(v + head + keys[:, None] * D), peaks, totals, sums)
    tl.store(out + head + rows * D, sums / totals[:, None])


@family(
    problems=table("heads length", (1, 256), (2, 256), (8, 1024), (256, 512), (2, 8192), (32, 4096)),
    versions=table(
        "M N num_warps num_stages",
        *[(16, 16, 1, 1), (32, 32, 2, 2), (64, 16, 4, 2), (64, 64, 4, 1)],
        *[(64, 64, 4, 3), (128, 64, 8, 3), (128, 128, 8, 2)],
    ),
    reference=lambda *args: attend(*args, causal=True),
    tolerance=1e-2,
)
def causal_attention(heads, length, **version):
    return launch(causal_kernel, heads, length, 128, "bfloat16", version)


FAMILIES = [attention, causal_attention]
