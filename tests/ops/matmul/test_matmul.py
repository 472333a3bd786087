import itertools
import pickle
import tracemalloc

import numpy as np
import pytest

import workbench as wb
from tests.helpers import DATA, TYPES, from_hex, golden
from workbench.core.dtypes import BF16, F16, F32, F64, FLOATS, INTEGERS
from workbench.testing.assertions import assert_same_bits
from workbench.testing.cases import check_case
from workbench.testing.matmul_case import MatmulCase
from workbench.testing.oracles import ordered_dot
from workbench.testing.values import View

ON_TENSOR_CORES = [name for name in wb.algorithms() if name.endswith("mma") and not name.startswith("scaled")]
ONE_OF_EACH = ["naive", "double_vecmat", "double_unit", "double_mma"]


def small_integers(shape, dtype):
    return np.random.default_rng(len(shape)).integers(-3, 4, shape).astype(dtype)


@pytest.mark.parametrize(
    "case", golden("summation_order")["cases"], ids=lambda c: f"{c['kernel']}-{c['dtype']}-{c['k']}"
)
def test_golden_summation_order(backend, case):
    dtype = TYPES[case["dtype"]]
    a, b = from_hex(case["lhs"], dtype), np.stack([from_hex(column, dtype) for column in case["rhs_columns"]]).T
    for algorithm in [name for name in wb.algorithms() if name.endswith(case["kernel"])]:
        assert_same_bits(wb.matmul(a, b, algorithm=algorithm, backend=backend), from_hex(case["out"], dtype))
    assert_same_bits(wb.matmul(a, b, algorithm=algorithm, out_dtype=F32), from_hex(case["sum_f32"], F32))


@pytest.mark.parametrize("algorithm", ON_TENSOR_CORES)
@pytest.mark.parametrize("variant", ["bf16_f32", "bf16_bf16", "f16_f32", "tf32_f32"])
def test_tensor_cores_give_the_bits_of_cublas(backend, algorithm, variant):
    operand, result = (TYPES.get(name, F32) for name in variant.split("_"))
    with np.load(DATA / "vectors" / "cublas.npz") as recorded:
        a, b, d = (recorded[f"{variant}:{part}"] for part in "abd")
    got = wb.matmul(
        a.view(operand), b.view(operand).T, algorithm=algorithm, out_dtype=result, tf32=True, backend=backend
    )
    assert_same_bits(got, d.view(result))


def test_tf32_rounds_alike_before_hopper():
    bits = np.arange(2**19, dtype=np.uint32)[::-1021, None] << 13 | np.uint32([0, 1, 0xFFF, 0x1000, 0x1001, 0x1FFF])
    a = np.append(bits, np.uint32([0x7F7FFFFF, 0x7F800000, 0x7F800001, 0xFF7FF000])).view(F32)[:, None]
    plan = wb.plan_matmul(a, one := np.ones((1, 1), F32), tf32=True, target="A100")
    assert_same_bits(plan(a, one, backend="ptx"), plan(a, one))


@pytest.mark.parametrize("target", ["A100", "H100"])
def test_f64_has_the_same_bits_on_tensor_cores(backend, target):
    a, b = MatmulCase("float64", "float64", (20, 75), (75, 9)).arrays()
    plan = wb.plan_matmul(a, b, algorithm="double_mma", target=target)
    assert_same_bits(plan(a, b, backend=backend), wb.matmul(a, b, algorithm="simple_unit"))


@pytest.mark.parametrize("algorithm", ["auto", "simple_unit", "double_unit", "direct"])
def test_f32_is_one_chain_of_fma(backend, algorithm):
    a, b = MatmulCase("float32", "float32", (75,), (75, 5)).arrays()
    result = wb.matmul(a, b, algorithm=algorithm, batch_invariant=True, backend=backend)
    assert result.tolist() == [ordered_dot(a, line, 1) for line in b.T]


@pytest.mark.parametrize("algorithm", wb.algorithms())
def test_every_algorithm_on_ragged_edges(backend, algorithm):
    case = MatmulCase("float16", "float16", (2, 35, 203), (203, 27), algorithm, bias_type="float32", bias_shape=(27,))
    check_case(case, sorted({"spec", backend}))


@pytest.mark.parametrize(
    ("dtype", "tf32"), [("bfloat16", False), ("float32", False), ("float32", True), ("int8", False)]
)
def test_the_blueprints_of_large_products(backend, dtype, tf32):
    large = np.broadcast_to(np.zeros(4096, dtype), (4096, 4096))
    blueprint = wb.plan_matmul(large, large, tf32=tf32).blueprint
    check_case(MatmulCase(dtype, dtype, (259, 144), (144, 264), blueprint), sorted({"spec", backend}))


@pytest.mark.parametrize("dtype", [*FLOATS, *INTEGERS], ids=str)
def test_every_type(backend, dtype):
    check_case(MatmulCase(dtype.name, dtype.name, (9, 40), (40, 12), style="special"), sorted({"spec", backend}))


def test_mixed_types_promote_as_in_numpy():
    for first, second in itertools.product([F16, F32, F64, *INTEGERS, np.dtype(bool)], repeat=2):
        a, b = small_integers((2, 3), first), small_integers((3,), second)
        if not first == second == np.bool_:
            assert wb.plan_matmul(a, b).result.dtype == (a @ b).dtype


@pytest.mark.parametrize(
    ("first", "second", "result"),
    [(BF16, F16, F32), (BF16, "i1", BF16), ("u2", BF16, F32), (BF16, "i4", F64), ("i1", "u1", "i2"), ("?", F16, F16)],
)
def test_mixed_types(backend, first, second, result):
    a, b = abs(small_integers((5, 24), int)).astype(first), abs(small_integers((24, 8), int)).astype(second)
    assert_same_bits(wb.matmul(a, b, backend=backend), (a.astype(float) @ b.astype(float)).astype(result))


def test_int8_runs_on_tensor_cores_and_wraps_unless_asked_for_more(backend):
    a, b = np.full((2, 64), -100, np.int8), np.full((64, 3), 101, np.int8)
    square = np.zeros((256, 256), np.int8)
    assert {wb.plan_matmul(square, square.T, out_dtype=name).blueprint.tile for name in (None, "i32")} == {"mma"}
    assert_same_bits(wb.matmul(a, b, backend=backend), a @ b)
    for dtype in (np.int32, np.int64, np.float32):
        assert_same_bits(wb.matmul(a, b, out_dtype=dtype, backend=backend), np.full((2, 3), -646_400, dtype))
    assert {wb.plan_matmul(a, b, out_dtype=name).result.dtype.name for name in ("i32", ">i4", "torch.int32")} == {
        "int32"
    }


@pytest.mark.parametrize(("dtype", "fraction"), [(F16, 10), (BF16, 7), (F32, 23)], ids=str)
def test_an_f64_sum_is_rounded_once(backend, dtype, fraction):
    half = 2.0 ** -(fraction + 1)
    a = np.array([[1, half, 2**-50], [1, half, 0], [np.inf, -np.inf, 0], [1e300, 0, 0]])
    result = wb.matmul(a, np.ones(3), out_dtype=dtype, backend=backend)
    np.testing.assert_array_equal(result.astype(float), [1 + 2 * half, 1, np.nan, np.inf])


@pytest.mark.parametrize("algorithm", ONE_OF_EACH)
def test_the_bias_starts_the_sum(backend, algorithm):
    """Added to the rounded product, it would give 0."""
    a, b = np.array([[2048, 1]], F16), np.ones((2, 2), F16)
    assert wb.matmul(a, b, bias=-2048, algorithm=algorithm, backend=backend).tolist() == [[1, 1]]


@pytest.mark.parametrize("algorithm", ["naive", "double_vecmat"])
def test_the_bias_starts_the_first_chain(backend, algorithm):
    """In any other, it would outlast the two products, which cancel."""
    a, b = np.zeros((1, 256), F16), np.full((256, 2), 2**15, F16, "F")
    a[0, :2] = 2**15, -(2**15)
    assert wb.matmul(a, b, bias=1, algorithm=algorithm, backend=backend).tolist() == [[0, 0]]


@pytest.mark.parametrize("algorithm", [*ONE_OF_EACH, "specialized_mma", "ordered_mma"])
def test_k_of_zero_gives_zeros_or_the_bias(backend, algorithm):
    a, b, out = np.ones((3, 2, 0), F16), np.ones((3, 0, 3), F16), np.full((3, 2, 3), np.nan, F16)
    assert_same_bits(wb.matmul(a, b, out=out, algorithm=algorithm, backend=backend, check=True), np.zeros_like(out))
    assert (wb.matmul(a, b, bias=[1, 2, 3], algorithm=algorithm, backend=backend) == [1, 2, 3]).all()


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        *(((33, 64), (64, 64)), ((1, 256), (256, 512)), ((65537, 1, 4), (65537, 4, 1))),
        *(((5,), (5,)), ((5,), (2, 5, 3)), ((2, 3, 5), (5,)), ((2, 1, 3, 5), (4, 5, 2)), ((1, 1), (1, 1))),
        *(((0, 4), (4, 3)), ((3, 4), (4, 0)), ((0, 3, 4), (4, 2)), ((0,), (0,))),
    ],
    ids=str,
)
def test_shapes_as_in_numpy(backend, a_shape, b_shape):
    a, b = small_integers(a_shape, F32), small_integers(b_shape, F32)
    assert_same_bits(wb.matmul(a, b, backend=backend), a @ b + 0)


def test_70000_batches_outgrow_the_grids_z(backend):
    a, b = small_integers((70_000, 1, 2), F32), small_integers((2, 2), F32)
    plan = wb.plan_matmul(a, b, blueprint=wb.Blueprint(tile_size=(1, 1, 2), stage=(8, 4)))
    assert plan.launches[-1].constants["C"].cube_count == "spread"
    assert_same_bits(plan(a, b, backend=backend), a @ b + 0)


@pytest.mark.parametrize("order", ["swizzle_row", "swizzle_col"])
def test_a_swizzled_order_ends_with_a_ragged_band(backend, order):
    a, b = small_integers((7 * 32, 8), F32), small_integers((8, 5 * 32), F32)
    plan = wb.plan_matmul(a, b, blueprint=wb.Blueprint(cube_count="flattened", global_order=order))
    assert f"in {order} order" in str(plan)
    assert_same_bits(plan(a, b, out=np.full((224, 160), np.nan, F32), backend=backend), a @ b + 0)


@pytest.mark.parametrize("stride", [2**31, 2**32])
def test_rows_that_are_far_apart(backend, tmp_path, stride):
    memory = np.memmap(tmp_path / "sparse", F16, "w+", shape=stride + 512)
    a = np.lib.stride_tricks.as_strided(memory, (2, 512), (2 * stride, 2))
    a[1] = 1
    for algorithm in ("auto", "simple_unit"):
        assert wb.matmul(a, np.ones(512, F16), algorithm=algorithm, backend=backend).tolist() == [0, 512]


def test_lists_and_odd_arrays(backend):
    a = np.arange(12, dtype=F32).reshape(3, 4)
    assert_same_bits(wb.matmul(a[:, ::-1], [1, 0, 0, 0], backend=backend), np.float32([3, 7, 11]))
    assert_same_bits(
        wb.matmul(a.astype(">f4"), np.broadcast_to(F32.type(2), (4, 2)), backend=backend), a @ np.full((4, 2), 2, F32)
    )
    for first, second in (([[1, 2]], [3, 4]), (np.int8([1, 2]), [300, 1]), (np.int8([1, 2]), [0.5, 1])):
        assert_same_bits(wb.matmul(first, second, backend=backend), np.matmul(first, second))


def test_out_may_overlap_any_input(backend):
    for position in range(3):
        arrays = [small_integers((40, 40), F32) + i for i in range(3)]
        (a, b, bias), out = arrays, arrays[position].T
        expected = a @ b + bias
        assert wb.matmul(a, b, bias=bias, out=out, backend=backend) is out
        assert_same_bits(out, expected)


def test_int64_fits_a_target_with_48_kb():
    a = np.random.default_rng(0).integers(-(2**62), 2**62, (512, 512))
    assert_same_bits(wb.plan_matmul(a, a, target=wb.Target("small", 80, 16, 49_152))(a, a), a @ a)


def test_a_row_has_the_same_bits_in_any_batch():
    a, b = MatmulCase("bfloat16", "bfloat16", (257, 2048), (2048, 2048)).arrays()
    rows = {wb.matmul(a[-m:], b, batch_invariant=True)[-1].tobytes() for m in (1, 2, 17, 33, 128, 257)}
    assert len(rows) == 1


@pytest.mark.parametrize("algorithm", ["auto", "naive", "simple_vecmat"])
def test_batch_invariance_covers_strides_and_many_tiny_matrices(algorithm):
    a, b = MatmulCase("float16", "float16", (1024, 2, 32), (32, 8), a_view=View(padding=1)).arrays()

    def is_invariant(**options):
        alone, among = (wb.matmul(x, b, algorithm=algorithm, out_dtype=F32, **options) for x in (a[0, 0], a))
        return alone.tobytes() == among[0, 0].tobytes()

    assert is_invariant(batch_invariant=True)
    assert algorithm == "auto" or is_invariant() == (algorithm == "naive")


@pytest.mark.parametrize("algorithm", ["simple_vecmat", "double_mma"])
def test_an_address_changes_the_accesses_but_not_the_bits(backend, algorithm):
    a, b = MatmulCase("float16", "float16", (3, 264), (264, 8), b_view=View((1, 0))).arrays()
    plan = wb.plan_matmul(a, b, algorithm=algorithm)
    shifted = View(offset=1).of(a), View((1, 0), offset=2).of(b)
    assert wb.plan_matmul(*shifted, algorithm=algorithm).blueprint == plan.blueprint
    assert_same_bits(plan(*shifted, out=View(offset=3).of(np.empty((3, 8), F16)), backend=backend), plan(a, b))


def test_a_plan_shows_what_it_packs():
    a = np.ones((8, 64), F16)
    assert "copy<" in str(wb.plan_matmul(a, a.T.copy(), algorithm="simple_vecmat"))
    assert "copy<" not in str(wb.plan_matmul(a, a.T, algorithm="simple_vecmat"))
    blueprint = wb.plan_matmul(a, a.T, algorithm="double_mma").blueprint
    assert [len(wb.plan_matmul(x, x.T, blueprint=blueprint).launches) for x in (a, a[:, :56], a[:, :57])] == [1, 1, 2]


def test_a_plan_keeps_its_bias_and_its_types():
    a, bias = small_integers((4, 4), F16), np.arange(4.0)
    plan = pickle.loads(pickle.dumps(wb.plan_matmul(a, a, bias=bias, out_dtype="float32")))
    assert_same_bits(plan(a, a), (a @ a + bias).astype(F32))
    assert_same_bits(plan(a, a, bias=2 * bias), wb.matmul(a, a, bias=2 * bias, blueprint=plan.blueprint))
    with pytest.raises(ValueError, match=r"bias is f64\[\], but the plan was made for f64\[4\]"):
        plan(a, a, bias=1.0)
    with pytest.raises(TypeError, match="made without a bias"):
        wb.plan_matmul(a, a)(a, a, bias=bias)


def test_the_spec_needs_no_more_memory_for_more_cubes():
    def peak(rows):
        a, b, out = np.ones((rows, 64), BF16), np.ones((64, 256), BF16), np.empty((rows, 256), BF16)
        tracemalloc.start()
        wb.matmul(a, b, out=out, blueprint=wb.Blueprint(tile="mma", tile_size=(16, 16, 16), stage=(4, 4)))
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(1024) * 1.2 > peak(8192)


SQUARE = np.ones((4, 4), F16)


@pytest.mark.parametrize(
    ("a", "b", "options", "error", "message"),
    [
        (SQUARE, SQUARE[:3], {}, ValueError, "K is 4 in one and 3 in the other"),
        (np.ones((2, 4, 4)), np.ones((3, 4, 4)), {}, ValueError, "on each batch axis"),
        (SQUARE, 2.0, {}, ValueError, "b is a scalar"),
        (SQUARE.astype(complex), SQUARE, {}, TypeError, "a is complex128, but matmul takes"),
        (SQUARE > 0, SQUARE > 0, {}, TypeError, "both bool"),
        (SQUARE, SQUARE, {"algorithm": "fast"}, wb.InvalidConfig, "algorithm='fast' is not known.*'naive'"),
        (SQUARE, SQUARE, {"blueprint": "naive"}, TypeError, "blueprint is a str"),
        (SQUARE, SQUARE, {"blueprint": wb.Blueprint(), "algorithm": "naive"}, TypeError, "one or the other"),
        (SQUARE, SQUARE, {"bias": np.ones(3)}, ValueError, r"bias of shape \(3,\) does not broadcast"),
        (SQUARE, SQUARE, {"bias": np.ones((2, 4, 4))}, ValueError, "does not broadcast"),
        (SQUARE.astype(int), SQUARE.astype(int), {"bias": 0.5}, TypeError, "bias is f64, but the result is i64"),
        (SQUARE, SQUARE, {"out_dtype": int}, TypeError, "out_dtype is i64, but the operands multiply as f16"),
        (SQUARE, SQUARE, {"out_dtype": "nonsense"}, TypeError, "out_dtype='nonsense' is not supported"),
        (SQUARE, SQUARE, {"out": np.ones((4, 4))}, TypeError, "out is f64, but the result is f16"),
        (SQUARE.astype(F32), SQUARE, {"algorithm": "double_mma"}, wb.InvalidConfig, "Pass tf32=True"),
        (
            SQUARE.astype(int),
            SQUARE.astype(int),
            {"algorithm": "ordered_mma"},
            wb.InvalidConfig,
            "Use the register tile",
        ),
    ],
)
def test_bad_arguments(backend, a, b, options, error, message):
    with pytest.raises(error, match=message):
        wb.matmul(a, b, backend=backend, **options)
