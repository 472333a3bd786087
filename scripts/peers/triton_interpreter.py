"""Triton kernels to time on the ptx backend. Run as a script with TRITON_INTERPRET=1, it times the interpreter."""

import json
import timeit
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import triton
import triton.language as tl

jit: Callable[[Any], Any] = triton.jit


@jit
def add(x: tl.tensor, y: tl.tensor, out: tl.tensor, BLOCK: tl.constexpr) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at) + tl.load(y + at))


@jit
def softmax(x: tl.tensor, out: tl.tensor, N: tl.constexpr) -> None:
    at = tl.program_id(0) * N + tl.arange(0, N)
    row = tl.load(x + at)
    powers = tl.exp(row - tl.max(row, 0))
    tl.store(out + at, powers / tl.sum(powers, 0))


@jit
def matmul(a: tl.tensor, b: tl.tensor, c: tl.tensor, N: tl.constexpr, TILE: tl.constexpr) -> None:
    line = tl.arange(0, TILE)
    rows, columns = (tl.program_id(0) * TILE + line)[:, None], (tl.program_id(1) * TILE + line)[None, :]
    total = tl.zeros((TILE, TILE), tl.float32)
    for k in range(0, N, TILE):
        total += tl.dot(tl.load(a + rows * N + k + line[None, :]), tl.load(b + (k + line[:, None]) * N + columns))
    tl.store(c + rows * N + columns, total)


def cases() -> Iterator[tuple[str, Any, tuple[int, ...], list[Any], dict[str, Any]]]:
    """A name, a kernel, its grid, its arrays and its constexprs."""
    x, y, out = np.random.default_rng(0).standard_normal((3, 512, 512), np.float32)
    yield "Triton add of 512x512", add, (256,), [x, y, out], {"BLOCK": 1024}
    yield "Triton softmax of 512x512", softmax, (512,), [x, out], {"N": 512}
    yield "Triton f16 matmul 512^3", matmul, (8, 8), [x.astype("f2"), y.astype("f2"), out], {"N": 512, "TILE": 64}


def _interpreted(kernel: Any, grid: tuple[int, ...], arrays: list[Any], constexprs: dict[str, Any]) -> float:
    import torch

    tensors = [torch.from_numpy(array) for array in arrays]
    return 1e6 * min(timeit.repeat(lambda: kernel[grid](*tensors, **constexprs), number=1, repeat=3))


if __name__ == "__main__":
    print(json.dumps({name: _interpreted(*launch) for name, *launch in cases()}))  # type: ignore[arg-type]
