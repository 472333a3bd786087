"""Triton kernels with tensor descriptors, each beside the same with pointers."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import triton
import triton.language as tl

import workbench as wb
from scripts.peers.triton_interpreter import matmul

jit: Callable[[Any], Any] = triton.jit
_N = 512


@jit
def double(x: tl.tensor, y: tl.tensor, N: tl.constexpr, TILE: tl.constexpr) -> None:
    line = tl.arange(0, TILE)
    at = (tl.program_id(0) * TILE + line)[:, None] * N + tl.program_id(1) * TILE + line
    tl.store(y + at, 2 * tl.load(x + at))


@jit
def _described(x: tl.tensor, N: tl.constexpr, TILE: tl.constexpr) -> Any:
    return tl.make_tensor_descriptor(x, [N, N], [N, 1], [TILE, TILE])


@jit
def double_boxes(x: tl.tensor, y: tl.tensor, N: tl.constexpr, TILE: tl.constexpr) -> None:
    corner = [tl.program_id(0) * TILE, tl.program_id(1) * TILE]
    _described(y, N, TILE).store(corner, 2 * _described(x, N, TILE).load(corner))


@jit
def matmul_boxes(a: tl.tensor, b: tl.tensor, c: tl.tensor, N: tl.constexpr, TILE: tl.constexpr) -> None:
    left, right, total = _described(a, N, TILE), _described(b, N, TILE), tl.zeros((TILE, TILE), tl.float32)
    row, column = tl.program_id(0) * TILE, tl.program_id(1) * TILE
    for k in range(0, N, TILE):
        total += tl.dot(left.load([row, k]), right.load([k, column]))
    _described(c, N, TILE).store([row, column], total)


def pairs() -> Iterator[tuple[str, list[Callable[..., object]]]]:
    """A name, and the launches with descriptors and with pointers."""
    x, y, out = np.random.default_rng(0).standard_normal((3, _N, _N), np.float32)
    for name, tile, functions, arrays in (
        ("doubling", 32, (double_boxes, double), (x, out)),
        ("doubling", 64, (double_boxes, double), (x, out)),
        ("f16 matmul", 64, (matmul_boxes, matmul), (x.astype("f2"), y.astype("f2"), out)),
    ):
        launches = (wb.Kernel.from_triton(function).launch for function in functions)
        grid = _N // tile, _N // tile
        yield f"{name} in tiles of {tile}", [functools.partial(x, grid, *arrays, N=_N, TILE=tile) for x in launches]
