"""Triton's code for Blackwell settles the layouts of tensor memory: real products are exact on small integers."""

import ml_dtypes
import numpy as np
import pytest

import workbench as wb

triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def product(a, b, c, M: tl.constexpr, N: tl.constexpr, A_BY_K: tl.constexpr, AGAIN: tl.constexpr):
    m, n, k = tl.arange(0, M)[:, None], tl.arange(0, N), tl.arange(0, 64)
    right = tl.load(b + k[:, None] * N + n)
    total = tl.dot(tl.load(a + (m * 64 + k if A_BY_K else k * M + m)), right)
    if AGAIN:  # This one's A is in tensor memory.
        total = tl.dot(total.to(right.dtype), right)
    tl.store(c + m * N + n, total)


@pytest.mark.parametrize(
    ("dtype", "m", "n", "a_by_k", "again"),
    [
        ("f2", 128, 128, True, False),
        ("f2", 64, 32, False, False),
        ("f2", 128, 64, True, True),
        ("f4", 128, 64, True, False),
        (ml_dtypes.float8_e4m3fn, 128, 128, False, False),
    ],
)
def test_a_product(dtype, m, n, a_by_k, again):
    random, c = np.random.default_rng(0), np.zeros((m, n), "f4")
    a, b = random.integers(-2, 3, (m, 64)), random.integers(-2, 3, (64, n))
    operands = (a if a_by_k else a.T).astype(dtype, order="C"), b.astype(dtype)
    run = wb.Kernel.from_triton(product).launch(1, *operands, wb.Out(c), m, n, a_by_k, again, target="B200", count=True)
    np.testing.assert_array_equal(c, a @ b @ b if again else a @ b)
    assert run.counters["tensor_core_multiply_adds"] == m * n * 64 * (1 + again)
    assert run.counters["tensor_memory_load_bytes"]


@triton.jit
def scaled_product(a, b, a_scales, b_scales, c, FORMAT: tl.constexpr, BYTES: tl.constexpr, SCALES: tl.constexpr):
    line, k, s = tl.arange(0, 128)[:, None], tl.arange(0, BYTES), tl.arange(0, SCALES)
    left, right = tl.load(a + line * BYTES + k), tl.load(b + line * BYTES + k).T
    total = tl.dot_scaled(
        left, tl.load(a_scales + line * SCALES + s), FORMAT, right, tl.load(b_scales + line * SCALES + s), FORMAT
    )
    tl.store(c + line * 128 + line.T, total)


@pytest.mark.parametrize("target", ["B200", "RTX5090"])
@pytest.mark.parametrize(("name", "block"), [("e4m3", 32), ("e2m1", 32), ("e2m1", 16)])
def test_a_scaled_product(target, name, block):
    random, c = np.random.default_rng(0), np.zeros((128, 128), "f4")
    values, powers = random.integers(-3, 4, (2, 128, 128)), random.integers(-2, 3, (2, 128, 128 // block))
    bits = values.astype(ml_dtypes.float8_e4m3fn if name == "e4m3" else ml_dtypes.float4_e2m1fn)
    stored = bits if name == "e4m3" else bits.view("u1")[..., ::2] | bits.view("u1")[..., 1::2] << 4
    scales = (powers + 127).astype("u1") if block == 32 else (2.0**powers).astype(ml_dtypes.float8_e4m3fn)
    kernel = wb.Kernel.from_triton(scaled_product)
    kernel.launch(1, *stored, *scales, wb.Out(c), name, stored.shape[2], 128 // block, target=target)
    a, b = values * 2.0 ** powers.repeat(block, axis=2)
    np.testing.assert_array_equal(c, a @ b.T)
