"""Elementwise and strided access, gathers and transposes."""

import functools

import numpy as np
import triton
import triton.language as tl

from tests.timings.launches import Array, Output, cuda_launch, family, table, tiles, triton_launch

cuda = functools.partial(cuda_launch, "access.cu")


@family(
    problems=table("n", 8192, 2**14, 2**19, 3 * 2**19, 2**25),
    versions=table(
        "width threads max_blocks",
        *[(1, 32, None), (1, 256, None), (4, 256, None), (1, 128, 132), (2, 1024, 264), (4, 256, 32)],
    ),
    reference=lambda x, y, out, a, n: a * x + y,
)
def saxpy(n, width, threads, max_blocks):
    grid = min(tiles(n, width * threads), max_blocks or n)
    return cuda(f"saxpy<{width}>", grid, threads, Array((n,)), Array((n,)), Output((n,)), 1.5, n)


@triton.jit
def swiglu_kernel(gate, up, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    g = tl.load(gate + at, at < n).to(tl.float32)
    tl.store(out + at, g * tl.sigmoid(g) * tl.load(up + at, at < n), at < n)


@family(
    problems=table("n", 20_000, 50_000, 1_000_000, 3_000_000, 50_000_000),
    versions=table("BLOCK num_warps", (64, 1), (256, 8), (1024, 4), (4096, 8), (8192, 2), (16384, 16)),
    reference=lambda gate, up, *_: gate / (1 + np.exp(-gate)) * up,
    tolerance=1e-2,
)
def swiglu(n, **version):
    x = Array((n,), "bfloat16", -4, 4)
    return triton_launch(swiglu_kernel, triton.cdiv(n, version["BLOCK"]), x, x, Output((n,), "bfloat16"), n, **version)


@family(
    problems=table("log_n", 13, 15, 19, 21, 25),
    versions=table("stride log_window", (1, 10), (2, 30), (4, 12), (8, 30), (32, 10), (32, 20)),
    reference=lambda x, *_: x,
    tolerance=0,
)
def strided_copy(log_n, stride, log_window):
    n = 2**log_n
    return cuda(f"strided_copy<{stride}>", tiles(n, 256), 256, Array((n,)), Output((n,)), min(log_window, log_n))


@family(
    problems=table("n values", (8192, 1000), (2**15, 2**12), (2**22, 2**12), (2**20, 2**20), (2**23, 2**26)),
    versions=table(
        "items threads max_blocks",
        *[(1, 32, None), (1, 256, None), (4, 256, None), (1, 128, 132), (8, 128, 132), (8, 1024, 32)],
    ),
    reference=lambda values, indices, *_: values[indices],
    tolerance=0,
)
def gather(n, values, items, threads, max_blocks):
    args = Array((values,)), Array((n,), "int32", 0, values), Output((n,)), n
    return cuda(f"gather<{items}>", min(tiles(n, items * threads), max_blocks or n), threads, *args)


@triton.jit
def embedding_kernel(weights, tokens, out, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    source = weights + tl.load(tokens + rows)[:, None] * width
    for left in range(0, width, COLUMNS):
        columns = left + tl.arange(0, COLUMNS)[None, :]
        tl.store(out + rows[:, None] * width + columns, tl.load(source + columns, columns < width), columns < width)


@family(
    problems=table(
        "n vocabulary width",
        (128, 50, 96),
        (256, 512, 256),
        (4096, 2048, 768),
        (2**18, 2**20, 64),
        (2**14, 32000, 4096),
    ),
    versions=table(
        "ROWS COLUMNS num_warps", (1, 64, 1), (1, 1024, 4), (8, 256, 4), (32, 64, 4), (64, 8, 2), (64, 128, 8)
    ),
    reference=lambda weights, tokens, *_: weights[tokens],
    tolerance=0,
)
def embedding(n, vocabulary, width, **version):
    args = Array((vocabulary, width), "float16"), Array((n,), "int32", 0, vocabulary), Output((n, width), "float16")
    return triton_launch(embedding_kernel, tiles(n, version["ROWS"]), *args, width, **version)


@family(
    problems=table("rows entries", (256, 20), (1024, 16), (4096, 256), (2**17, 8), (2**19, 48)),
    versions=table("lanes threads", (1, 256), (2, 64), (4, 256), (8, 128), (32, 32), (32, 512)),
    reference=lambda values, columns, x, *_: (values * x[columns]).sum(1),
)
def spmv(rows, entries, lanes, threads):
    args = Array((rows, entries)), Array((rows, entries), "int32", 0, rows), Array((rows,)), Output((rows,)), entries
    return cuda(f"spmv<{lanes}>", tiles(rows * lanes, threads), threads, *args)


@family(
    problems=table("rows columns", (64, 96), (128, 128), (1024, 512), (1536, 1536), (8192, 4096)),
    versions=table("pitch warps", (0, 8), (0, 32), (32, 8), (33, 1), (33, 8), (33, 32)),
    reference=lambda x, *_: x.T,
    tolerance=0,
)
def transpose(rows, columns, pitch, warps):
    args = Array((rows, columns)), Output((columns, rows)), rows, columns
    return cuda(f"transpose<{pitch}, {warps}>", (tiles(columns, 32), tiles(rows, 32)), (32, warps), *args)


@triton.jit
def transpose_kernel(x, out, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    tl.store(out + column * rows + row, tl.load(x + row * columns + column))


@family(
    problems=table("rows columns", (128, 256), (256, 256), (1024, 768), (512, 8192), (6144, 8192)),
    versions=table(
        "ROWS COLUMNS num_warps", (2, 256, 4), (128, 4, 4), (16, 16, 1), (32, 32, 8), (64, 64, 4), (128, 128, 4)
    ),
    reference=lambda x, *_: x.T,
    tolerance=0,
)
def half_transpose(rows, columns, **version):
    grid = tiles(rows, version["ROWS"]), tiles(columns, version["COLUMNS"])
    args = Array((rows, columns), "float16"), Output((columns, rows), "float16"), rows, columns
    return triton_launch(transpose_kernel, grid, *args, **version)


FAMILIES = [saxpy, swiglu, strided_copy, gather, embedding, spmv, transpose, half_transpose]
