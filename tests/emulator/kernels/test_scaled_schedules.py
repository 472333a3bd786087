"""The scaled_mma and scaled_wgmma schedules, and the expansion of operands."""

from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from tests.emulator.kernels.samples import sample
from workbench.ops.matmul.schedules.scaled_wgmma import LAYERS
from workbench.testing.assertions import assert_same_bits
from workbench.testing.cases import check_case
from workbench.testing.scaled_case import ScaledCase, Scaling
from workbench.testing.values import View

E4M3, E5M2, ALONG_K, WHOLE = "float8_e4m3fn", "float8_e5m2", View((1, 0)), 4096
MMA = wb.Blueprint(
    schedule="scaled_mma", tile_size=(8, 32, 128), stage=(1, 2), slices=2, stages=2, rhs_layout="col_major"
)
WGMMA = wb.Blueprint(schedule="scaled_wgmma", **LAYERS, tile_size=(64, 48, 32), partition=(2, 1, 4), stage=(1, 1))
WIDENING = WGMMA.replace(tile_size=(64, 32, 16), partition=(2, 1, 8), transposed=True)
EXPANDING = WGMMA.replace(tile_size=(64, 32, 16), partition=(1, 1, 4), stage=(1, 2))
GROUPS = Scaling((128, 1), "bfloat16")
ROWS, COLUMNS = Scaling((1, WHOLE)), Scaling((WHOLE, 1), "float16")


def case(types, m, n, k, recipe, a_scaling, b_scaling, **more):
    options = {"b_view": ALONG_K, "out_type": "float32", "multiprocessors": 2} | more
    return ScaledCase(*types, (m, k), (k, n), recipe, a_scaling=a_scaling, b_scaling=b_scaling, **options)


def four_bits(scaling):
    return scaling._replace(packed=-2)


CORNERS = {
    "mma, 4 bits": case(("bfloat16", "int4"), 13, 88, 800, MMA, None, four_bits(GROUPS), bias_type="float32"),
    "mma, 4 bits in a cluster": case(
        ("float16", "int4"),
        2,
        77,
        1100,
        MMA.replace(tile_size=(2, 16, 256), split_k=2),
        None,
        Scaling((64, 1), "float16", -2, order=(1, 0)),
    ),
    "mma, blocks": case((E4M3, E5M2), 20, 70, 650, MMA, Scaling((1, 128)), Scaling((32, 16))),
    "mma, lines": case(("int8", "int8"), 7, 72, 520, MMA.replace(stages=3), ROWS, COLUMNS),
    "wgmma, blocks": case(
        (E4M3, E4M3), 200, 136, 400, WGMMA.replace(cluster=(1, 2)), Scaling((1, 128), order=(1, 0)), Scaling((128, 128))
    ),
    "wgmma, columns": case((E5M2, E4M3), 130, 100, 530, WGMMA, Scaling((16, 64), "float16"), GROUPS),
    "wgmma, lines": case(("int8", "int8"), 136, 100, 300, WGMMA, ROWS, COLUMNS, bias_type="float16", bias_shape=(100,)),
    "wgmma, 4 bits": case(("bfloat16", "int4"), 40, 264, 530, WIDENING, None, four_bits(GROUPS)),
    "wgmma, 8 bits": case(("float16", E4M3), 40, 140, 530, WIDENING.replace(split_k=2), None, Scaling((32, 3))),
    "wgmma, int8 in a cluster": case(
        ("bfloat16", "int8"),
        40,
        200,
        1000,
        WIDENING.replace(partition=(1, 1, 8), stage=(3, 1), split_k=3),
        None,
        GROUPS,
        multiprocessors=132,
        bias_type="float32",
    ),
    "wgmma, expanded": case(("float16", "int4"), 70, 77, 201, EXPANDING, None, Scaling((64, 1), packed=-1)),
    "expanded with scales": case((E4M3, "int4"), 9, 21, 96, "auto", Scaling((2, 20)), Scaling((1, 3), packed=-2)),
}
SAMPLE = sample("scaled", 30)


def test_the_sample_reaches_both_schedules_and_expansion():
    assert set().union(*(case.layers.get("schedule", ()) for case in SAMPLE)) >= {"scaled_mma", "scaled_wgmma"}
    assert set().union(*(case.layers["with"] for case in SAMPLE)) >= {"split K", "transposed", "expansion", "bias"}


@pytest.mark.parametrize("case", [*CORNERS.values(), *SAMPLE], ids=[*CORNERS, *range(len(SAMPLE))])
def test_the_twins_agree_within_the_error_bound(compiled_backend, case):
    check_case(case, ["spec", compiled_backend])


@pytest.mark.parametrize("name", CORNERS)
def test_the_ptx_keeps_to_the_manuals_letter(name):
    plan, operands = CORNERS[name].plan(), CORNERS[name].arrays()[:2]
    assert_same_bits(plan(*operands, backend="ptx", check="strict"), plan(*operands))


@pytest.mark.parametrize("name", CORNERS)
def test_the_bound_refuses_a_product_with_other_scales(name):
    case = CORNERS[name]
    a, b = case.arrays()[:2]
    result = case.plan()(a, wb.Scaled.of(b.values, b.scales[:, ::-1].copy(), b.form))
    with pytest.raises(AssertionError, match="outside the error bound"):
        case.judge(result)


@pytest.mark.parametrize("blueprint", [MMA, WIDENING], ids=["mma", "wgmma"])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_int8_widens_exactly(compiled_backend, dtype, blueprint):
    weights = np.arange(-128, 128, dtype=np.int8).reshape(8, 32).T
    options = {"blueprint": blueprint, "out_dtype": "float32", "backend": compiled_backend}
    assert_same_bits(wb.matmul(np.eye(32, dtype=dtype), wb.Scaled(weights, 1.0), **options), weights.astype("float32"))


def test_sizes_that_only_share_out_the_work_leave_the_bits():
    first = CORNERS["wgmma, blocks"]
    other = first.recipe.replace(tile_size=(64, 16, 32), stage=(2, 1), stages=3, transposed=True, cluster=(1, 1))
    assert_same_bits(*(next(each.results("spec"))[1] for each in (first, replace(first, recipe=other))))
