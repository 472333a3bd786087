import pickle

import numpy as np
import pytest

import workbench as wb
from tests.helpers import TYPES, from_hex, golden
from workbench.core.dtypes import BF16, F16, F32
from workbench.ops.gemv import GEMV_TYPES, WIDTHS
from workbench.testing.assertions import assert_same_bits
from workbench.testing.cases import GemvCase, check_case
from workbench.testing.oracles import ordered_dot
from workbench.testing.values import View

GOLDEN = [case for case in golden("summation_order")["cases"] if case["kernel"] == "naive"]


def cancelling(dtype, x_shape, w_shape):
    return GemvCase(dtype.name, x_shape, w_shape).arrays()


@pytest.mark.parametrize("options", [{"algorithm": "naive"}, {"warps": 4}, {"warps": 8}, {"warps": 16}, {}], ids=str)
@pytest.mark.parametrize("case", GOLDEN, ids=lambda case: f"{case['dtype']}-{case['k']}")
def test_golden_summation_order(backend, case, options):
    dtype = TYPES[case["dtype"]]
    x, w = from_hex(case["lhs"], dtype), np.stack([from_hex(column, dtype) for column in case["rhs_columns"]]).T
    assert_same_bits(wb.gemv_ordered(x, w, backend=backend, **options), from_hex(case["out"], dtype))


@pytest.mark.parametrize("dtype", GEMV_TYPES, ids=str)
@pytest.mark.parametrize("width", WIDTHS)
def test_every_width_sums_in_its_order(backend, dtype, width):
    x, w = cancelling(dtype, (75,), (75, 5))
    exact = [float(ordered_dot(x, column, width)) for column in w.T]
    assert wb.gemv_ordered(x, w, width=width, backend=backend).astype(float).tolist() == exact


@pytest.mark.parametrize("style", ["special", "tiny", "bits"])
def test_unusual_values(backend, style):
    check_case(GemvCase("bfloat16", (3, 24), (24, 20), style=style, cancelling=False), ["spec", backend])


@pytest.mark.parametrize(
    ("x_shape", "w_shape"),
    [
        ((6,), (6,)),
        ((6,), (2, 6, 3)),
        ((2, 3, 6), (6,)),
        ((2, 1, 3, 6), (4, 6, 5)),
        ((1,), (1, 1)),
        ((0, 6), (6, 3)),
        ((2, 6), (6, 0)),
        ((0,), (0,)),
    ],
    ids=str,
)
def test_shapes_follow_numpy(backend, x_shape, w_shape):
    x, w = (np.random.default_rng(0).integers(-9, 9, shape).astype(F32) for shape in (x_shape, w_shape))
    np.testing.assert_array_equal(wb.gemv_ordered(x, w, backend=backend), x @ w, strict=True)


@pytest.mark.parametrize(
    ("x_shape", "w_shape"), [((33, 64), (64, 64)), ((1, 256), (256, 512)), ((65537, 1, 4), (65537, 4, 1))], ids=str
)
def test_ones(backend, x_shape, w_shape):
    x, w = np.ones(x_shape, F32), np.ones(w_shape, F32)
    assert_same_bits(wb.gemv_ordered(x, w, backend=backend), x @ w)


def test_the_warp_kernel_leaves_its_spare_row_of_blocks_idle(backend):
    x, w = np.ones((65537, 1, 1), F32), np.ones((65537, 1, 1), F32)
    assert_same_bits(wb.gemv_ordered(x, w, warps=4, backend=backend), x)


@pytest.mark.parametrize("w_view", [View(), View((1, 0)), View(offset=1)], ids=["KN", "NK", "misaligned"])
def test_a_lane_with_several_rows_and_columns(compiled_backend, w_view):
    tiling = wb.GemvTiling(rows=2, columns=2, row_planes=2, column_planes=2, loader_planes=1, depth=32, stages=2)
    x, w = GemvCase("float16", (5, 104), (104, 72), w_view=w_view).arrays()
    plan = wb.plan_gemv(x, w, blueprint=wb.GemvBlueprint(4, tiling=tiling))
    assert_same_bits(plan(x, w, backend=compiled_backend, check=True), plan(x, w))


def test_an_empty_sum_overwrites_the_output(backend):
    out = np.full((3, 2, 3), np.nan, F32)
    assert wb.gemv_ordered(np.ones((3, 2, 0), F32), np.ones((3, 0, 3), F32), out=out, backend=backend) is out
    assert_same_bits(out, np.zeros((3, 2, 3), F32))


def test_a_reversed_view_times_a_list(backend):
    x = np.arange(12, dtype=F32).reshape(3, 4)[:, ::-1]
    assert wb.gemv_ordered(x, [1, 0, 0, 0], backend=backend).tolist() == [3, 7, 11]


def test_lists_take_the_other_operands_type():
    assert_same_bits(wb.gemv_ordered([[1, 2]], np.ones((2, 1), BF16)), np.array([[3]], BF16))
    assert_same_bits(wb.gemv_ordered([1, 2], [3.0, 4.0]), np.array(11, F32))


def test_a_row_stride_of_2_to_the_31(backend):
    try:
        memory = np.zeros(2**31 + 512, F16)  # pages that are never touched are never allocated
    except MemoryError:
        pytest.skip("this system does not lend 4 GB of address space")
    memory[2**31 :] = 1
    rows = np.lib.stride_tricks.as_strided(memory, (2, 512), (2**31 * F16.itemsize, F16.itemsize))
    assert wb.gemv_ordered(rows, np.ones(512, F16), backend=backend).tolist() == [0, 512]
    assert wb.powi(rows, 3, backend=backend).sum(axis=1).tolist() == [0, 512]


def test_a_row_has_the_bits_that_it_has_alone(backend):
    x, w = cancelling(BF16, (257, 128), (128, 12))
    alone = wb.gemv_ordered(x[-1], w, backend=backend)
    assert alone.any()
    for m in (2, 17, 33, 128, 257):
        assert_same_bits(wb.gemv_ordered(x[-m:], w, backend=backend)[-1], alone)
    assert_same_bits(wb.gemv_ordered(x[-6:].reshape(2, 3, -1), np.stack([w, w]), backend=backend)[-1, -1], alone)


@pytest.mark.parametrize(
    "view",
    [View((1, 0)), View(padding=3), View(offset=1), View(steps=(2, 1)), View(steps=(-1, -1)), View(steps=(0, 1))],
    ids=["transposed", "padded", "misaligned", "sliced", "reversed", "broadcast"],
)
def test_views_have_the_bits_of_their_copies(backend, view):
    case = GemvCase("bfloat16", (3, 40), (40, 9), x_view=view, w_view=view, out_view=View((1, 0), (2, -1), 1, 1))
    expected = wb.gemv_ordered(*map(np.ascontiguousarray, case.arrays()))
    for _, result in case.results(backend):
        assert_same_bits(result, expected)


@pytest.mark.parametrize("place", [np.s_[:64], np.s_[63:127], np.s_[64:128], np.s_[:-65:-1]], ids=str)
def test_out_may_overlap_an_input(backend, place):
    memory = cancelling(F32, (1,), (1, 65 * 64))[1][0]
    x, w = memory[:64], memory[64:].reshape(64, 64).T
    expected = memory.copy()
    expected[place] = wb.gemv_ordered(x, w)
    wb.gemv_ordered(x, w, out=memory[place], backend=backend)
    assert_same_bits(memory, expected)


def test_a_plan_takes_other_strides_and_survives_pickling(backend):
    x, w = cancelling(F16, (2, 48), (48, 7))
    plan = pickle.loads(pickle.dumps(wb.plan_gemv(x, w, width=np.int64(16))))
    assert "f16[48, 7]" in repr(plan)
    assert "gemv_staged" in repr(plan)
    assert_same_bits(plan(x[::-1], np.asfortranarray(w), backend=backend), wb.gemv_ordered(x, w, width=16)[::-1])
