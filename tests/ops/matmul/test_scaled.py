"""`wb.Scaled`, `wb.quantise`, and products of quantised operands through the public calls."""

import pickle

import ml_dtypes
import numpy as np
import pytest

import workbench as wb
from workbench.core.dtypes import BF16, F16, F32, F64, FP8
from workbench.testing.assertions import assert_same_bits

E4M3, E5M2 = FP8
M, N, K = 5, 48, 256
BLOCKS = {
    "one scale": (None, None),
    "rows and columns": ((1, K), (K, 1)),
    "blocks": ((1, 128), (128, 128)),
    "short blocks": ((2, 32), (64, 5)),
    "blocks of 20": ((1, 20), (20, 1)),
}


def gaussian(*shape, dtype=F32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def exact(shape, dtype, block):
    """Small integers with scales that are powers of two, so that every order of summation gives the same result."""
    random, block = np.random.default_rng(shape), block or shape[-2:]
    values = random.integers(-7, 8, shape).astype(F32)
    scales = 2 ** random.integers(
        0, 3, (*shape[:-2], *(-(-n // size) for n, size in zip(shape[-2:], block, strict=True)))
    )
    spread = np.kron(scales, np.ones(block))[..., : shape[-2], : shape[-1]]
    return wb.Scaled(values.astype(dtype), scales.astype(F32), block), values * spread


@pytest.mark.parametrize("blocks", BLOCKS)
@pytest.mark.parametrize("types", [(E4M3, E4M3), (E5M2, E4M3), ("int8", "int8")], ids=str)
def test_each_value_counts_times_the_scale_of_its_block(types, blocks):
    (a, left), (b, right) = map(exact, [(70, K), (K, N)], types, BLOCKS[blocks])
    assert_same_bits(wb.matmul(a, b), (left @ right).astype(F32))
    assert_same_bits(wb.matmul(b.T, a.T, out_dtype=BF16), (left @ right).T.astype(BF16))


@pytest.mark.parametrize("target", ["A100", "L40S", "H100"])
@pytest.mark.parametrize("weights", ["int4", "int8", "e4m3", "e5m2"])
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_narrow_weights_against_16_bit_activations_on_each_generation(dtype, weights, target):
    w = wb.quantise(gaussian(301, 19), weights, (64, 1))
    plan = wb.plan_matmul(x := np.eye(301, dtype=dtype)[[0, 63, 64, 129, 300]], w, out_dtype=F32, target=target)
    for backend in ("spec", "ptx"):
        assert_same_bits(plan(x, w, backend=backend, check=True), w.dequantise()[[0, 63, 64, 129, 300]] + 0)


@pytest.mark.parametrize("algorithm", ["scaled_mma", "scaled_wgmma"])
@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize("narrow", [E4M3, E5M2, "int8", "int4"], ids=str)
def test_every_narrow_value_widens_exactly(backend, narrow, dtype, algorithm):
    codes = np.zeros((256, 32), np.uint8)
    codes[np.arange(256), np.arange(256) % 32] = np.arange(256)
    w = wb.Scaled(codes, 1, packed=-1) if narrow == "int4" else wb.Scaled(codes.view(narrow), 1)
    product = wb.matmul(np.ones((1, w.shape[1]), dtype), w.mT, algorithm=algorithm, out_dtype=F32, backend=backend)
    signed = np.arange(256).astype(np.int8)
    with np.errstate(invalid="ignore"):
        expected = (signed >> 4) + (signed << 4 >> 4) if narrow == "int4" else signed.view(narrow).astype(F32)
    np.testing.assert_array_equal(product[0], expected)


def test_the_result_has_the_plain_float_operands_type_and_otherwise_f32():
    x, w = gaussian(M, K), wb.quantise(gaussian(K, N))
    assert [wb.matmul(x.astype(dtype), w).dtype for dtype in (F16, BF16, F32, F64, E4M3)] == [F16, BF16, F32, F64, F32]
    assert wb.matmul(x.astype(E4M3), w.values).dtype == F32


def test_batches_vectors_and_a_bias():
    (w, weights), x = exact((2, 3, K, N), E4M3, (128, 16)), np.arange(K, dtype=F16) % 3
    bias = np.arange(N, dtype=F32)
    assert_same_bits(wb.matmul(x, w, bias=bias, out_dtype=F32), (x @ weights + bias).astype(F32))
    assert_same_bits(wb.matmul(w.mT, x, out_dtype=F32), (x @ weights).astype(F32))


@pytest.mark.parametrize("algorithm", ["auto", "scaled_mma", "scaled_wgmma"])
@pytest.mark.parametrize(("m", "n", "k"), [(0, 8, 64), (8, 0, 64), (8, 8, 0)])
def test_empty_operands(backend, m, n, k, algorithm):
    a, b = wb.quantise(np.ones((m, k), F32), "e4m3", (1, 32)), wb.quantise(np.ones((k, n), F32), "int4", (32, 1))
    assert_same_bits(wb.matmul(a, b, bias=2.0, algorithm=algorithm, backend=backend), np.full((m, n), 2, F32))


@pytest.mark.parametrize("target", ["A100", "H100"])
@pytest.mark.parametrize("types", [(None, "int4"), (None, "e4m3"), ("e4m3", "e4m3"), ("int8", "int8")], ids=str)
def test_batch_invariance(types, target):
    x, w = gaussian(200, 640, dtype=BF16), wb.quantise(gaussian(640, 24), types[1], (128, 1))

    def first_row(m):
        a = wb.quantise(x[:m], types[0], (1, 128)) if types[0] else x[:m]
        return wb.plan_matmul(a, w, batch_invariant=True, out_dtype=F32, target=target)(a, w)[0].tobytes()

    assert len({first_row(m) for m in (1, 16, 200)}) == 1


def test_neither_the_layout_of_the_scales_nor_their_byte_order_changes_the_bits(backend):
    x, w = gaussian(M, K, dtype=F16), wb.quantise(gaussian(K, N), "int4", (32, 1), scale_dtype="f16")
    plan, padded = wb.plan_matmul(x, w), np.pad(w.scales, ((0, 0), (1, 2)))
    layouts = [np.asfortranarray(w.scales), padded[:, 1:-2], w.scales[::-1].copy()[::-1], w.scales.astype(">f2")]
    for scales in layouts:
        assert_same_bits(plan(x, wb.Scaled(w.values, scales, w.block, packed=-2), backend=backend), plan(x, w))


@pytest.mark.parametrize(("dtype", "step"), [("e4m3", 2**-4), ("e5m2", 2**-3), ("int8", 1 / 254), ("int4", 1 / 14)])
@pytest.mark.parametrize("block", [None, (1, 128), (33, 1), (16, 16)])
def test_quantising_loses_at_most_half_a_step(dtype, step, block):
    x = gaussian(2, 37, 131) * 10.0 ** np.arange(2)[:, None, None]
    quantised = wb.quantise(x, dtype, block)
    assert quantised.shape == x.shape
    assert (abs(quantised.dequantise() - x).max((1, 2)) <= 1.001 * step * abs(x).max((1, 2))).all()
    assert_same_bits(pickle.loads(pickle.dumps(quantised)).mT.dequantise(), quantised.dequantise().mT)


def test_small_values_keep_their_precision_under_f16_scales():
    x = gaussian(8, 256) * 1e-4
    assert np.std(wb.quantise(x, "int8", (1, 128), scale_dtype="f16").dequantise() - x) < 0.01 * np.std(x)


def test_cp_async_is_never_given_part_of_a_vector_or_word_at_the_end_of_an_array():
    """compute-sanitizer counts such a copy as a read of all its bytes."""

    def packs(k, n):
        w = wb.Scaled(np.empty((n, k + -k % 16), E4M3)[:, :k], np.empty((n, 3), F16), (1, 128))
        launches = wb.plan_matmul(np.empty((1, k), F16), w.mT, algorithm="scaled_mma").launches
        return any(launch.kernel.startswith("copy") for launch in launches)

    assert (packs(384, 16), packs(381, 16), packs(384, 15)) == (False, True, True)


def test_each_block_gets_a_scale_of_its_own():
    quantised = wb.quantise(np.array([[127, 1, 0, 0, 254]], F32), "int8", (1, 2))
    assert quantised.values.tolist() == [[127, 1, 0, 0, 127]]
    assert quantised.scales.tolist() == [[1, np.finfo(F32).smallest_subnormal, 2]]


@pytest.mark.parametrize("dtype", ["e4m3", "int4"])
@pytest.mark.parametrize("m", [1, 16, 300])
def test_quantised_weights_are_read_in_place(dtype, m):
    weights = wb.quantise(gaussian(512, 1024), dtype, (1, 128), scale_dtype="bf16")
    launches = wb.plan_matmul(np.empty((m, 1024), BF16), weights.mT).launches
    assert not any(launch.kernel.startswith(("copy", "matmul.expansion")) for launch in launches)


VALUES, SCALES = np.zeros((4, 256), E4M3), np.ones((4, 2), F32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: wb.Scaled(VALUES, SCALES.T, (1, 128)), ValueError, r"need scales of shape \(4, 2\), but these have"),
        (lambda: wb.Scaled(VALUES, SCALES), ValueError, r"Pass block=\(rows, columns\)"),
        (lambda: wb.Scaled(VALUES, SCALES, (1, 0)), ValueError, "two positive integers"),
        (lambda: wb.Scaled(VALUES, SCALES[None].repeat(3, 0), (1, 128)), ValueError, "need scales of shape"),
        (lambda: wb.Scaled(VALUES, SCALES.astype(F64), (1, 128)), TypeError, "the scales are float64"),
        (lambda: wb.Scaled(VALUES, SCALES.astype("i4"), (1, 128)), TypeError, "the scales are int32"),
        (lambda: wb.Scaled(VALUES.view("u1"), 1), TypeError, "pass packed=axis"),
        (lambda: wb.Scaled(VALUES, 1, packed=-1), TypeError, "packed values are bytes"),
        (lambda: wb.Scaled(VALUES.view("u1"), 1, packed=-1, extent=7), ValueError, "512 values or one fewer"),
        (lambda: wb.Scaled(VALUES.astype(ml_dtypes.int4), 1, packed=-1), TypeError, "these are int4"),
        (lambda: wb.Scaled(VALUES[0], 1), ValueError, "Scaled takes matrices"),
        (lambda: wb.Scaled([[1]], 1), TypeError, "Use wb.quantise"),
        (lambda: wb.quantise(np.full((2, 2), np.inf)), ValueError, "holds inf, which no float32 scale"),
        (lambda: wb.quantise(np.ones((2, 2)), "int2"), TypeError, "Use one of 'e4m3', 'e5m2', 'int8', 'int4'"),
        (lambda: wb.matmul(wb.Scaled(VALUES, 1), VALUES), ValueError, "256"),
        (lambda: wb.matmul(VALUES.astype(ml_dtypes.int4), VALUES.T), TypeError, r"Pass wb.Scaled\(a, 1\)"),
        (lambda: wb.gemv_ordered(np.ones(4, F16), wb.Scaled(VALUES, 1)), TypeError, "Scaled"),
        (lambda: wb.matmul(VALUES, VALUES.T, bias=wb.Scaled(VALUES[:, :4], 1)), TypeError, "Scaled"),
        (lambda: wb.matmul(VALUES, VALUES.T, out_dtype="i4"), TypeError, "Ask for a float type"),
        (lambda: wb.matmul(np.ones((4, 4), F16), np.ones(4, F32), algorithm="scaled_mma"), wb.InvalidConfig, "auto"),
        (
            lambda: wb.matmul(wb.quantise(np.ones((4, 256)), block=(1, 20)), VALUES.T, algorithm="scaled_mma"),
            wb.InvalidConfig,
            "a multiple of 32 steps of it, but these span 20",
        ),
        (
            lambda: wb.plan_matmul(wb.Scaled(VALUES, SCALES, (1, 128)), VALUES.T)(VALUES, VALUES.T),
            TypeError,
            "this call has no scales",
        ),
    ],
)
def test_bad_input_is_refused_with_its_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_tuner_ranks_scaled_blueprints():
    (x, left), (w, right) = exact((M, K), E4M3, (1, 128)), exact((K, N), E4M3, (128, 128))
    tuning = wb.tune(x, w, seconds=1, progress=False)
    assert {row.blueprint.schedule for row in tuning.table} == {"scaled_mma", "scaled_wgmma"}
    assert not any(row.failure for row in tuning.table)
    assert_same_bits(wb.matmul(x, w, blueprint=tuning.best), (left @ right).astype(F32))


@pytest.mark.parametrize(("m", "n", "k"), [(0, 5, 32), (3, 0, 32), (3, 5, 0)])
@pytest.mark.parametrize("algorithm", ["auto", "scaled_mma", "scaled_wgmma", "direct"])
def test_one_scale_may_stand_for_empty_values(backend, algorithm, m, n, k):
    a, b = (wb.Scaled(np.ones(shape, "int8"), 0.5) for shape in ((m, k), (k, n)))
    assert wb.matmul(a, b, bias=2.0, algorithm=algorithm, backend=backend).tolist() == np.full((m, n), 2.0).tolist()
    assert a.dequantise().shape == (m, k)
