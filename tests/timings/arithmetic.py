"""Kernels that are bound by f32, f64, integer or special-function arithmetic."""

import functools
import math

import numpy as np

from tests.timings.launches import Array, Output, cuda_launch, family, table, tiles

cuda = functools.partial(cuda_launch, "arithmetic.cu")
MINSTD_MODULUS = 2**31 - 1


def potentials(bodies, *_):
    squared = ((bodies[:, None, :3] - bodies[:, :3]) ** 2).sum(-1)
    return (bodies[:, 3] / np.sqrt(squared + 0.01)).sum(1)


@family(
    problems=table("n", 512, 512, 4096, 16384, 49152),
    versions=table(
        "threads items shared fast",
        *[(32, 1, 0, 0), (256, 1, 1, 0), (128, 1, 0, 1), (128, 1, 1, 1), (512, 1, 1, 1), (64, 4, 1, 1)],
    ),
    reference=potentials,
    tolerance=1e-4,
)
def potential(n, threads, items, shared, fast):
    name = f"potential<{threads}, {items}, {shared}, {fast}>"
    return cuda(name, tiles(n, threads * items), threads, Array((n, 4), low=0), Output((n,)), n)


def call_prices(spots, strikes, years, out):
    normal = np.vectorize(lambda x: math.erfc(-x / math.sqrt(2)) / 2)
    deviation = 0.3 * np.sqrt(years)
    d = (np.log(spots / strikes) + 0.02 * years) / deviation + deviation / 2
    return spots * normal(d) - strikes * np.exp(-0.02 * years) * normal(d - deviation)


@family(
    problems=table("n", 4096, 2**13, 2**18, 2**20, 2**24),
    versions=table(
        "real threads items",
        *[("float", 32, 1), ("float", 256, 1), ("float", 128, 32)],
        *[("double", 256, 1), ("double", 1024, 2), ("double", 32, 16)],
    ),
    reference=call_prices,
)
def black_scholes(n, real, threads, items):
    prices = Array((n,), low=10, high=50)
    args = prices, prices, Array((n,), low=0.25, high=5), Output((n,))
    return cuda(f"black_scholes<{real}, {items}>", tiles(n, threads * items), threads, *args)


@family(
    problems=table("n terms", (8192, 10), (2**13, 32), (2**15, 4096), (2**20, 256), (2**24, 48)),
    versions=table("chains threads", (1, 32), (1, 256), (2, 1024), (4, 128), (16, 32), (16, 256)),
    reference=lambda x, coefficients, *_: np.polyval(coefficients, x),
    tolerance=1e-12,
)
def polynomial(n, terms, chains, threads):
    args = Array((n,), "float64"), Array((terms,), "float64"), Output((n,), "float64"), terms
    return cuda(f"polynomial<{chains}>", tiles(n, chains * threads), threads, *args)


def escape_steps(out, size, limit):
    axis = 3 * np.arange(size) / size
    points = axis - 2 + 1j * (axis[:, None] - 1.5)
    z, steps = np.zeros_like(points), np.zeros_like(out)
    for _ in range(limit):
        inside = z.real**2 + z.imag**2 <= 4
        z[inside] = z[inside] ** 2 + points[inside]
        steps += inside
    return steps


@family(
    problems=table("size limit", (128, 20), (128, 32), (512, 1024), (2048, 16), (4096, 256)),
    versions=table("across down rows", (8, 4, 1), (16, 16, 1), (128, 1, 1), (32, 32, 1), (32, 4, 16), (4, 2, 4)),
    reference=escape_steps,
    tolerance=0,
)
def mandelbrot(size, limit, across, down, rows):
    grid = tiles(size, across), tiles(size, down * rows)
    return cuda(f"mandelbrot<{rows}>", grid, (across, down), Output((size, size), "int32"), size, limit)


@family(
    problems=table("n steps", (2048, 9), (2**13, 16), (2**14, 2048), (2**20, 128), (2**25, 8)),
    versions=table(
        "remainder chains threads",
        *[("DIVIDE", 1, 256), ("DIVIDE", 4, 128), ("CONSTANT", 1, 64)],
        *[("CONSTANT", 4, 256), ("FOLD", 1, 256), ("FOLD", 8, 128)],
    ),
    reference=lambda seeds, out, steps, modulus: seeds.astype(np.int64) * pow(48271, steps, modulus) % modulus,
    tolerance=0,
)
def lehmer(n, steps, remainder, chains, threads):
    args = Array((n,), "int32", 1, MINSTD_MODULUS), Output((n,), "int32"), steps, MINSTD_MODULUS
    return cuda(f"lehmer<{remainder}, {chains}>", tiles(n, chains * threads), threads, *args)


FAMILIES = [potential, black_scholes, polynomial, mandelbrot, lehmer]
