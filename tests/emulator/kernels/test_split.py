"""The split schedules, which multiply f32 on 16-bit tensor cores."""

from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from tests.emulator.kernels.samples import sample
from workbench.core.configs.split import FORMATS
from workbench.core.dtypes import F32
from workbench.testing.assertions import assert_same_bits, assert_within_bound
from workbench.testing.cases import check_case
from workbench.testing.matmul_case import MatmulCase
from workbench.testing.oracles import outside_bound, split_f16_least, split_roundings
from workbench.testing.values import View

SAMPLE = sample("split", 14)
LARGEST, SMALLEST = np.finfo(F32).max, np.finfo(F32).smallest_subnormal


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, F32)


def any_finite(*shape):
    """Random bits, and so every exponent. A quarter of the rows have only subnormals and the least normal values."""
    bits = np.random.default_rng(0).integers(0, 2**32, shape, np.uint32)
    bits[::4] &= 0x81FFFFFF
    bits[1::4] &= 0xBFFFFFFF  # these stay small enough for the tensor cores
    return np.nan_to_num(bits.view(F32), nan=LARGEST)


def test_the_sample_reaches_both_schedules():
    assert {case.recipe.schedule for case in SAMPLE} == set(FORMATS)
    assert set().union(*(case.layers["with"] for case in SAMPLE)) >= {"transposed", "cluster", "bias", "out_dtype"}


@pytest.mark.parametrize("case", SAMPLE, ids=range(len(SAMPLE)))
def test_the_twins_agree_within_the_error_bound(compiled_backend, case):
    check_case(case, ["spec", compiled_backend])


@pytest.mark.parametrize("algorithm", FORMATS)
def test_the_blueprint_of_a_large_product(backend, algorithm):
    large = np.broadcast_to(np.zeros(4096, F32), (4096, 4096))
    blueprint = wb.plan_matmul(large, large, algorithm=algorithm).blueprint
    case = MatmulCase("float32", "float32", (2, 140, 264), (264, 136), blueprint, multiprocessors=2, style="wide")
    check_case(case, sorted({"spec", backend}))


@pytest.mark.parametrize("algorithm", FORMATS)
def test_the_bits_do_not_depend_on_the_tiles_or_the_strides(algorithm):
    case = MatmulCase("float32", "float32", (70, 100), (100, 50), algorithm, style="special")
    other = case.plan().blueprint.replace(tile_size=(64, 48, 16), stage=(2, 1), stages=3, cluster=(1, 1))
    turned = replace(case, recipe=other, a_view=View((1, 0), (-1, 2)), b_view=View((1, 0)))
    ((_, first),), ((_, second),) = case.results("spec"), turned.results("spec")
    assert_same_bits(first, second)


def test_split_bf16_keeps_every_finite_value_through_the_identity(backend):
    a, identity = any_finite(40, 72), np.eye(72, dtype=F32)
    a[2, :4] = LARGEST, -LARGEST, SMALLEST, -SMALLEST
    assert_same_bits(wb.matmul(a, identity, algorithm="split_bf16", backend=backend), a)
    assert_same_bits(wb.matmul(identity, a.T, algorithm="split_bf16", backend=backend), a.T)


@pytest.mark.parametrize("algorithm", FORMATS)
def test_special_values_get_the_fma_kernels_bits_and_leave_the_other_outputs_alone(backend, algorithm):
    a, b = normal(20, 70), normal(70, 40, seed=1)
    plain = wb.matmul(a, b, algorithm=algorithm, backend=backend)
    a[3, 5], a[9, 69], b[2, 17], b[5, 0] = np.inf, np.nan, -np.inf, 0
    b[:, 30], a[12] = np.sign(b[:, 30]) * LARGEST, 0
    a[12, 0] = 0.75
    by_fma = wb.matmul(a, b, algorithm="simple_unit")
    result = wb.matmul(a, b, algorithm=algorithm, backend=backend)
    special, untouched = np.zeros_like(plain, bool), np.ones_like(plain, bool)
    special[[3, 9]] = special[:, 17] = special[12, 30] = True
    untouched[[3, 9, 12]] = untouched[:, [0, 17, 30]] = False
    assert_same_bits(result[untouched], plain[untouched])
    assert_same_bits(result[special & ~np.isfinite(by_fma)], by_fma[special & ~np.isfinite(by_fma)])
    assert result[12, 30] == pytest.approx(0.75 * float(b[0, 30]), rel=2**-21)


@pytest.mark.parametrize("algorithm", FORMATS)
@pytest.mark.parametrize("k", [1, 17, 64, 300])
@pytest.mark.parametrize("exponents", [(0, 0), (-140, 30), (-70, -70), (-135, 100), (35, 35)], ids=str)
def test_the_stated_bound_holds_where_truncation_adds_up(algorithm, k, exponents):
    """All values are positive, and in half of the rows and columns one is far larger than the others."""
    a, b = abs(normal(16, k)), abs(normal(k, 32, seed=1))
    a[::2, 1:] *= 2.0**-12
    b[1:, ::2] *= 2.0**-13
    a, b = map(np.ldexp, (a, b), exponents)
    least = split_f16_least(a, b) if algorithm == "split_f16" else 0
    assert_within_bound(wb.matmul(a, b, algorithm=algorithm), a, b, split_roundings(algorithm, k), least=least)


def test_split_f16_loses_what_is_far_below_its_stretchs_largest():
    a, b = np.full((1, 128), 2.0**-50, F32), np.eye(128, dtype=F32)
    a[0, 0] = 1
    result = wb.matmul(a, b, algorithm="split_f16")
    assert result[0].tolist() == [1] + [0] * 63 + [2.0**-50] * 64
    assert outside_bound(result, a, b, 128).sum() == 63
    assert_within_bound(result, a, b, split_roundings("split_f16", 128), least=split_f16_least(a, b))


@pytest.mark.parametrize("algorithm", FORMATS)
def test_a_deep_product_is_closer_than_the_fma_kernels(algorithm):
    a, b = normal(16, 2048), normal(2048, 16, seed=1)
    exact = a.astype(float) @ b
    own, by_fma = (np.linalg.norm(wb.matmul(a, b, algorithm=name) - exact) for name in (algorithm, "direct"))
    assert own < by_fma / 2


@pytest.mark.parametrize("algorithm", FORMATS)
@pytest.mark.parametrize(
    ("a_shape", "b_shape"), [((3, 0), (0, 5)), ((0, 4), (4, 5)), ((9,), (9,)), ((2, 1, 3, 1), (4, 1, 2))]
)
def test_the_least_extents(backend, algorithm, a_shape, b_shape):
    check_case(
        MatmulCase("float32", "float32", a_shape, b_shape, algorithm, bias_type="float16"), sorted({"spec", backend})
    )


def test_a_broadcast_matrix_is_split_once():
    plan = wb.plan_matmul(np.zeros((5, 10, 70), F32), np.zeros((70, 20), F32), algorithm="split_bf16")
    assert [layout.shape for layout in plan.schedule.scratch] == [(5, 10, 384), (1, 20, 384)]


@pytest.mark.parametrize("algorithm", FORMATS)
def test_other_cards_are_refused(algorithm):
    with pytest.raises(wb.InvalidConfig, match=f"{algorithm} needs sm_90, but A100 is sm_80. Use 'auto'."):
        wb.plan_matmul(normal(8, 8), normal(8, 8), algorithm=algorithm, target="A100")
