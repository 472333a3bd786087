"""`mma` with narrow floats, with scales, and with a sparse A."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from tests.emulator.ptx.test_vectors import as_registers, registers, tensor_kernel
from workbench.core.fragments import accumulator_fragment, lhs_fragment, rhs_fragment

TYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "tf32": np.float32, "s8": np.int8, "u8": np.uint8}
TYPES |= {"e4m3": ml_dtypes.float8_e4m3fn, "e5m2": ml_dtypes.float8_e5m2, "e2m1": ml_dtypes.float4_e2m1fn}
TYPES |= {"e2m3": ml_dtypes.float6_e2m3fn, "e3m2": ml_dtypes.float6_e3m2fn, "f32": np.float32, "s32": np.int32}
TYPES |= {"ue8m0": ml_dtypes.float8_e8m0fnu, "ue4m3": ml_dtypes.float8_e4m3fn}


def mma(opcode, a, b, c, words, rest, target="H100", backend="ptx"):
    """`words` has a row of 32 for each further register. They are named {0}, {1} and so on in the `rest`."""
    per_register = 4 // a.itemsize
    a_data, b_data, c_data = (
        as_registers(x.view(f"u{x.itemsize}"), fragment, 0).view(np.uint32).reshape(-1, 32)
        for x, fragment in (
            (a, lhs_fragment(16, per_register)),
            (b, rhs_fragment(per_register)),
            (c, accumulator_fragment(16)),
        )
    )
    more = rest.format(*(f"%a{len(a_data) + i}" for i in range(len(words))))
    a_in, b_in, c_in = (registers(name, len(x)) for name, x in zip("abc", (a_data, b_data, c_data), strict=True))
    counts = {"a": len(a_data) + len(words), "b": len(b_data), "c": len(c_data)}
    kernel = tensor_kernel(lambda _: f"{opcode} {c_in}, {a_in}, {b_in}, {c_in}{more};", counts, 32, 1, False, target)
    kernel.launch(
        1, 32, np.vstack([a_data, *words], dtype="u4", casting="unsafe"), b_data, c_data, target=target, backend=backend
    )
    places = as_registers(np.arange(128, dtype=f"u{c.itemsize}").reshape(16, 8), accumulator_fragment(16), 0).ravel()
    return c_data.view(c.dtype).ravel()[places.argsort()].reshape(16, 8)


def exponent_of(x, dtype):
    return max(math.frexp(x)[1] - 1, ml_dtypes.finfo(dtype).minexp)


def modelled_sum(terms, kept, floor):
    """MMA-Sim's rule for (value, exponent) pairs: cut each below the largest exponent, add, and round toward zero."""
    unit = Fraction(2) ** (max([floor, *(exponent for _, exponent in terms)]) - kept)
    total = float(sum(math.trunc(Fraction(value) / unit) for value, _ in terms) * unit)
    nearest = np.float32(total)
    return np.nextafter(nearest, np.float32(0)) if abs(float(nearest)) > abs(total) else nearest


@pytest.mark.parametrize(
    ("kind", "a_type", "b_type", "scale_type", "count"),
    [
        ("f8f6f4", "e5m2", "e4m3", "", 0),
        ("f8f6f4", "e2m1", "e3m2", "", 0),
        ("mxf8f6f4", "e4m3", "e2m3", "ue8m0", 1),
        ("mxf4", "e2m1", "e2m1", "ue8m0", 2),
        ("mxf4nvf4", "e2m1", "e2m1", "ue4m3", 4),
    ],
)
def test_narrow_floats_follow_the_published_model(kind, a_type, b_type, scale_type, count):
    random, is_fp4 = np.random.default_rng(count), "mxf4" in kind
    depth, group, scale_dtype = 32 << is_fp4, 16 if is_fp4 else 1, TYPES[scale_type or "ue8m0"]
    a, b = (
        (random.uniform(-6, 6, shape) * 0.5 ** random.integers(0, 4 if "m1" in name else 9, shape)).astype(TYPES[name])
        for shape, name in (((16, depth), a_type), ((8, depth), b_type))
    )
    scales = (2 ** (random.uniform(-8, 8, (24, count or 1)) * bool(count))).astype(scale_dtype)
    c = random.standard_normal((16, 8), np.float32)

    def expected(m, n):
        terms = [(float(c[m, n]), exponent_of(c[m, n], np.float32))]
        for k in range(0, depth, group):
            products = a[m, k : k + group].astype(float) * b[n, k : k + group].astype(float)
            factors = [float(scales[line, k * count // depth]) for line in (m, 16 + n)]
            exponent = sum(exponent_of(x, scale_dtype) for x in factors)
            exponent += 0 if is_fp4 else exponent_of(float(a[m, k]), a.dtype) + exponent_of(float(b[n, k]), b.dtype)
            terms += [(products.sum() * math.prod(factors), exponent)] * bool(products.any())
        return modelled_sum(terms, *((35, -139) if is_fp4 else (25, -133)))

    def stored(x):
        bits = x.view(np.uint8)
        return bits[:, ::2] | bits[:, 1::2] << 4 if is_fp4 else bits << 2 * (x.dtype == TYPES["e2m1"])

    held, byte, line = np.zeros((2, 32, 4), np.uint8), (4 - count) % 4, np.arange(16)
    held[0, line % 8 * 4 + line // 8 + 2, byte : byte + count] = scales[:16, :count].view(np.uint8)
    held[1, line[:8] * 4 + 3, byte : byte + count] = scales[16:, :count].view(np.uint8)
    scaling = f".block_scale.scale_vec::{count}X" * bool(count)
    opcode = f"mma.sync.aligned.m16n8k{depth}.row.col.kind::{kind}{scaling}.f32.{a_type}.{b_type}.f32.{scale_type}"
    rest = f", {{0}}, {{{{{byte}, 1}}}}, {{1}}, {{{{{byte}, 3}}}}" * bool(count)
    got = mma(opcode.rstrip("."), stored(a), stored(b).T, c, held.view("u4")[..., 0], rest, "RTX5090")
    np.testing.assert_array_equal(got, [[expected(m, n) for n in range(8)] for m in range(16)])


SPARSE = [
    (name, result, size // np.dtype(TYPES[name]).itemsize)
    for name, result in (("f16", "f32"), ("f16", "f16"), ("bf16", "f32"), ("tf32", "f32"), ("s8", "s32"))
    for size in (32, 64)
] + [("e4m3", "f32", 64), ("e5m2", "f32", 64)]


def sparse_product(name, result, depth, draw, backend, seed=0):
    """Returns the instruction's D, and A B + C in f64."""
    random, size = np.random.default_rng(seed), np.dtype(TYPES[name]).itemsize
    a, b = (draw(random, shape).astype(TYPES[name]) for shape in ((16, depth // 2), (depth, 8)))
    c = draw(random, (16, 8)).astype(TYPES[result])
    nibbles = random.choice([4, 14] if size == 4 else [4, 8, 9, 12, 13, 14], (16, depth * max(size, 2) // 8))
    chunk, dense = np.arange(nibbles.shape[1]), np.zeros((16, depth))
    if size == 4:
        places = 2 * chunk + (nibbles == 14)
    else:
        places = (4 * chunk[:, None] + np.stack([nibbles & 3, nibbles >> 2], axis=2)).reshape(16, -1)
    np.put_along_axis(dense, places, a.astype(float), axis=1)
    lanes, words = len(chunk) // 4, np.zeros(32, np.int64)
    selector = 4 // lanes - 1
    for (row, at), nibble in np.ndenumerate(nibbles):
        lane, place = (row // 8 + at // 8 * 2, at % 8) if size == 1 else (at // 4, row // 8 * 4 + at % 4)
        words[row % 8 * 4 + selector * lanes + lane] |= nibble << 4 * place
    opcode = f"mma.sp::ordered_metadata.sync.aligned.m16n8k{depth}.row.col.{result}.{name}.{name}.{result}"
    return mma(opcode, a, b, c, [words], f", {{0}}, {selector}", backend=backend), dense @ b.astype(float) + c


@pytest.mark.parametrize(("name", "result", "depth"), SPARSE)
def test_a_sparse_product_is_exact_on_small_integers(compiled_backend, name, result, depth):
    got, exact = sparse_product(
        name, result, depth, lambda random, shape: random.integers(-3, 4, shape), compiled_backend
    )
    np.testing.assert_array_equal(got, exact)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "result", "depth"), SPARSE)
def test_a_sparse_product_has_the_gpus_bits(name, result, depth):
    def draw(random, shape):
        values = random.standard_normal(shape) * 2.0 ** random.integers(-7, 5, shape)
        return np.where(random.random(shape) < 0.003 * (name != "s8"), np.inf, values)

    for seed in range(6):
        with np.errstate(invalid="ignore"):
            ours, theirs = (sparse_product(name, result, depth, draw, backend, seed)[0] for backend in ("ptx", "gpu"))
        np.testing.assert_array_equal(ours.view(f"u{ours.itemsize}"), theirs.view(f"u{ours.itemsize}"))
