"""Matrix products with fma, mma.sync and wgmma."""

import functools

import triton
import triton.language as tl

from tests.timings.launches import Array, Output, cuda_launch, family, table, tiles, triton_launch

cuda = functools.partial(cuda_launch, "matmuls.cu")


@family(
    problems=table("n k", (128, 256), (256, 256), (2048, 2048), (512, 16384), (14336, 4096)),
    versions=table(
        "lanes width threads", (1, 1, 128), (1, 8, 32), (8, 2, 128), (32, 1, 256), (32, 8, 128), (4, 8, 512)
    ),
    reference=lambda matrix, x, *_: matrix @ x,
    tolerance=1e-4,
)
def gemv(n, k, lanes, width, threads):
    args = Array((n, k), "float16"), Array((k,), "float16"), Output((n,)), k
    return cuda(f"gemv<{lanes}, {width}>", tiles(n * lanes, threads), threads, *args)


@family(
    problems=table("m n k", (128, 256, 64), (128, 128, 128), (1024, 1024, 1024), (8192, 4096, 64), (3072, 3072, 2048)),
    versions=table("tile patch depth", (16, 1, 0), (64, 4, 0), (32, 1, 32), (32, 2, 16), (64, 4, 16), (128, 8, 8)),
    reference=lambda a, b, *_: a @ b,
)
def sgemm(m, n, k, tile, patch, depth):
    args = Array((m, k)), Array((k, n)), Output((m, n)), n, k
    return cuda(f"sgemm<{tile}, {patch}, {depth}>", (tiles(n, tile), tiles(m, tile)), (tile // patch) ** 2, *args)


@triton.jit
def batched_kernel(a, b, c, size, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, PRECISION: tl.constexpr):
    first = tl.program_id(2) * size * size
    rows = tl.program_id(1) * M + tl.arange(0, M)[:, None]
    columns = tl.program_id(0) * N + tl.arange(0, N)[None, :]
    sums = tl.zeros((M, N), tl.float32)
    for start in range(0, size, K):
        steps = start + tl.arange(0, K)
        lhs = tl.load(a + first + rows * size + steps[None, :])
        rhs = tl.load(b + first + steps[:, None] * size + columns)
        sums = tl.dot(lhs, rhs, sums, input_precision=PRECISION)
    tl.store(c + first + rows * size + columns, sums)


@family(
    problems=table("batch size", (2, 64), (4, 64), (16, 256), (4096, 64), (2, 2048)),
    versions=table(
        "M N K PRECISION num_warps num_stages",
        *[(16, 16, 16, "ieee", 2, 1), (32, 32, 32, "ieee", 4, 2), (64, 64, 16, "ieee", 4, 3)],
        *[(32, 32, 32, "tf32", 2, 2), (64, 64, 32, "tf32", 4, 3), (64, 64, 32, "tf32x3", 4, 2)],
    ),
    reference=lambda a, b, *_: a @ b,
    tolerance=3e-3,
)
def batched_matmul(batch, size, **version):
    grid, shape = (tiles(size, version["N"]), tiles(size, version["M"]), batch), (batch, size, size)
    return triton_launch(batched_kernel, grid, Array(shape), Array(shape), Output(shape), size, **version)


@triton.jit
def pointer_kernel(a, b, c, m, n, k, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr):
    across = n // N
    tile_row, tile_column = tl.swizzle2d(tl.program_id(0) // across, tl.program_id(0) % across, m // M, across, GROUP)
    rows = tile_row * M + tl.arange(0, M)[:, None]
    columns = tile_column * N + tl.arange(0, N)[None, :]
    a += rows * k + tl.arange(0, K)[None, :]
    b += tl.arange(0, K)[:, None] * n + columns
    sums = tl.zeros((M, N), tl.float32)
    for _ in range(k // K):
        sums = tl.dot(tl.load(a), tl.load(b), sums)
        a += K
        b += K * n
    tl.store(c + rows * n + columns, sums)


@family(
    problems=table(
        "m n k",
        *[(256, 256, 320), (256, 256, 256), (1536, 1536, 1536), (8192, 8192, 256)],
        *[(128, 8192, 8192), (4096, 4096, 4096), (8192, 8192, 4096)],
    ),
    versions=table(
        "M N K GROUP num_warps num_stages",
        *[(32, 32, 32, 1, 2, 2), (64, 64, 32, 1, 4, 1), (64, 64, 64, 8, 4, 4), (128, 128, 64, 8, 4, 1)],
        *[(128, 128, 64, 8, 4, 2), (128, 128, 64, 1, 8, 4), (128, 128, 32, 8, 4, 5), (128, 256, 64, 8, 8, 3)],
    ),
    reference=lambda a, b, *_: a @ b,
    tolerance=1e-2,
)
def pointer_matmul(m, n, k, **version):
    args = Array((m, k), "bfloat16"), Array((k, n), "bfloat16"), Output((m, n), "bfloat16"), m, n, k
    return triton_launch(pointer_kernel, tiles(m, version["M"]) * tiles(n, version["N"]), *args, **version)


@triton.jit
def descriptor_kernel(a, b, c, m, n, k, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    lhs = tl.make_tensor_descriptor(a, [m, k], [k, 1], [M, K])
    rhs = tl.make_tensor_descriptor(b, [n, k], [k, 1], [N, K])
    result = tl.make_tensor_descriptor(c, [m, n], [n, 1], [M, N])
    across = n // N
    for tile in range(tl.program_id(0), m // M * across, tl.num_programs(0)):
        top, left = tile // across * M, tile % across * N
        sums = tl.zeros((M, N), tl.float32)
        for start in range(0, k, K):
            sums = tl.dot(lhs.load([top, start]), rhs.load([left, start]).T, sums)
        result.store([top, left], sums.to(tl.float16))


@family(
    problems=table(
        "m n k",
        *[(256, 256, 384), (256, 512, 256), (2048, 1024, 1024), (8192, 4096, 512)],
        *[(256, 4096, 14336), (5120, 5120, 4096)],
    ),
    versions=table(
        "M N K max_blocks num_warps num_stages",
        *[(64, 32, 32, None, 4, 2), (64, 64, 128, None, 4, 3), (128, 128, 64, None, 4, 1), (128, 128, 64, None, 4, 3)],
        *[(128, 128, 64, 132, 4, 2), (128, 128, 64, 132, 8, 5), (128, 256, 64, 132, 8, 3), (64, 128, 64, 264, 4, 3)],
    ),
    reference=lambda a, b, *_: a @ b.T,
    tolerance=2e-3,
)
def descriptor_matmul(m, n, k, max_blocks, **version):
    count = tiles(m, version["M"]) * tiles(n, version["N"])
    args = Array((m, k), "float16"), Array((n, k), "float16"), Output((m, n), "float16"), m, n, k
    return triton_launch(descriptor_kernel, min(count, max_blocks or count), *args, **version)


@family(
    problems=table(
        "m n k", (128, 256, 160), (256, 256, 128), (1024, 1024, 2048), (128, 8192, 4096), (4096, 4096, 2048)
    ),
    versions=table(
        "tile stages pitch", (32, 2, 40), (64, 1, 40), (64, 4, 40), (128, 1, 40), (128, 3, 32), (128, 3, 40)
    ),
    reference=lambda a, b, *_: a @ b.T,
    tolerance=1e-4,
)
def mma_matmul(m, n, k, tile, stages, pitch):
    name, grid = f"mma_matmul<{tile}, {stages}, {pitch}>", (tiles(n, tile), tiles(m, tile))
    args = Array((m, k), "float16"), Array((n, k), "float16"), Output((m, n)), n, k
    return cuda(name, grid, 128, *args, shared_bytes=4 * stages * tile * pitch)


@triton.jit
def split_k_kernel(a, b, c, n, k, N: tl.constexpr, K: tl.constexpr):
    rows = tl.arange(0, 16)[:, None]
    columns = tl.program_id(0) * N + tl.arange(0, N)[None, :]
    sums = tl.zeros((16, N), tl.float32)
    for start in range(tl.program_id(1) * K, k, tl.num_programs(1) * K):
        steps = start + tl.arange(0, K)
        weights = tl.load(b + columns * k + steps[:, None]).to(tl.float16)
        sums = tl.dot(tl.load(a + rows * k + steps[None, :]), weights, sums)
    tl.atomic_add(c + rows * n + columns, sums, sem="relaxed")


@family(
    problems=table("n k", (128, 512), (256, 512), (4096, 2048), (1024, 32768), (28672, 8192)),
    versions=table(
        "N K splits num_warps num_stages",
        *[(16, 32, 1, 1, 1), (128, 64, 1, 4, 1), (128, 64, 1, 4, 5)],
        *[(32, 256, 1, 4, 3), (64, 128, 4, 4, 3), (64, 64, 32, 2, 2)],
    ),
    reference=lambda a, b, *_: a @ b.T,
    tolerance=2e-4,
)
def int8_weight_matmul(n, k, splits, **version):
    grid = tiles(n, version["N"]), min(splits, tiles(k, version["K"]))
    args = Array((16, k), "float16"), Array((n, k), "int8", -127, 127), Output((16, n)), n, k
    return triton_launch(split_k_kernel, grid, *args, **version)


FAMILIES = [gemv, sgemm, batched_matmul, pointer_matmul, descriptor_matmul, mma_matmul, int8_weight_matmul]
