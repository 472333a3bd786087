import ml_dtypes
import numpy as np
import pytest

import workbench as wb
from tests.helpers import TYPES, every_value, from_hex, golden
from workbench.core.dtypes import BF16, F16, F32, F64, FLOATS, I64, INTEGERS, U64
from workbench.testing.assertions import assert_same_bits
from workbench.testing.cases import PowiCase, check_case
from workbench.testing.values import View


def one_nan(array):
    return np.where(np.isnan(array), array.dtype.type(np.nan), array)


@pytest.mark.parametrize("case", golden("powi")["cases"], ids=lambda case: case["dtype"])
def test_golden_bits_of_the_plain_kernel(backend, case):
    dtype, exponents = TYPES[case["dtype"]], case["exponents"]
    x = from_hex("".join(row["base"] for row in case["rows"]), dtype)
    nan = np.array(np.nan, dtype).tobytes()[::-1].hex()
    expected = np.stack([from_hex("".join(row["out"]).replace("nan", nan), dtype) for row in case["rows"]])
    for column, exponent in enumerate(exponents):
        assert_same_bits(one_nan(wb.powi(x, exponent, precise=False, backend=backend)), expected[:, column])
    for integers in (I64, U64):
        fitting = [np.iinfo(integers).min <= exponent <= np.iinfo(integers).max for exponent in exponents]
        tensor = np.array(exponents, object)[fitting].astype(integers)
        assert_same_bits(one_nan(wb.powi(x[:, None], tensor, precise=False, backend=backend)), expected[:, fitting])


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_every_16_bit_power_is_within_an_ulp(backend, dtype):
    """Each base takes every exponent until its powers have left the type's range."""
    info, one = ml_dtypes.finfo(dtype), np.ones((), dtype)
    bases = every_value(dtype)[1 : np.array(np.inf, dtype).view(np.uint16)]
    bases = bases[bases != one]
    logs = np.log2(bases.astype(F64))
    ends = np.sort([(info.minexp - info.nmant - 1) / logs, info.maxexp / logs], axis=0)
    ranges = [np.arange(first - 2, last + 3, dtype=np.int32) for first, last in ends.T.astype(int)]
    x, n = np.repeat(bases, [len(exponents) for exponents in ranges]), np.concatenate(ranges)
    assert len(x) > 400_000
    beyond = 2.0**info.maxexp  # where infinity stands
    exact = np.minimum(x.astype(F64) ** n, beyond)
    got = np.minimum(wb.powi(x, n, backend=backend).astype(F64), beyond)
    ulp = 2.0 ** (np.clip(np.frexp(exact)[1] - 1, info.minexp, info.maxexp - 1) - info.nmant)
    assert (abs(got - exact) / ulp).max() < 1


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("style", "exponents"), [("hardest", "small"), ("ordinary", "medium"), ("bits", "small"), ("special", "extreme")]
)
def test_hard_powers_are_within_an_ulp(backend, dtype, style, exponents):
    check_case(PowiCase(dtype, "int64", (3000,), (3000,), style=style, exponents=exponents), [backend])


def test_a_nan_that_is_never_multiplied_is_canonical_too(backend):
    nans = np.uint32([0x7FC00000, 0xFF800001]).view(F32)
    assert wb.powi(nans, 1, precise=False, backend=backend).view(np.uint32).tolist() == [0x7FFFFFFF] * 2


@pytest.mark.parametrize("exponent_type", INTEGERS, ids=str)
def test_every_exponent_type(backend, exponent_type):
    check_case(PowiCase("float32", exponent_type.name, (67,), (67,), style="special", exponents="extreme"), [backend])


@pytest.mark.parametrize("precise", [True, False])
@pytest.mark.parametrize(
    ("dtype", "x", "exponent", "expected"),
    [
        (F32, [-2, -1, 0, 1, 2], 3, [-8, -1, 0, 1, 8]),
        (F32, -1, 2**24 + 1, -1),
        (BF16, -1, 257, -1),
        (F32, [5, 7, 13], 2, [25, 49, 169]),
        (F64, 19, 2, 361),
        (F64, 2, -1, 0.5),
        (F64, 2, -(2**31), 0),
        (F64, -1, 2**64 - 1, -1),
        (F64, -1, -(2**63), 1),
        (F16, [np.nan, np.inf, 0], np.uint8(0), [1, 1, 1]),
        (F16, [-0.0, -np.inf], np.int16(-3), [-np.inf, -0.0]),
    ],
)
def test_exact_powers(backend, dtype, x, exponent, expected, precise):
    assert_same_bits(wb.powi(np.array(x, dtype), exponent, precise=precise, backend=backend), np.array(expected, dtype))


@pytest.mark.parametrize("precise", [True, False])
@pytest.mark.parametrize(
    ("x_shape", "exponent_shape"),
    [((5, 1), (7,)), ((7,), (2, 3, 1)), ((), (9,)), ((9,), ()), ((), ()), ((0, 3), (1, 3)), ((1,), (0,))],
    ids=str,
)
def test_broadcasting_follows_numpy(backend, x_shape, exponent_shape, precise):
    random = np.random.default_rng(0)
    x, n = random.integers(-4, 5, x_shape).astype(F32), random.integers(0, 6, exponent_shape)
    assert_same_bits(wb.powi(x, n, precise=precise, backend=backend), (x**n).astype(F32))


@pytest.mark.parametrize(
    "out_view", [None, "in place", View((1, 0), (-1, 2), 1, 1)], ids=["new", "in place", "strided"]
)
@pytest.mark.parametrize(
    "view",
    [View(), View((1, 0)), View(padding=3, offset=1), View(steps=(2, -1))],
    ids=["dense", "transposed", "misaligned", "stepped"],
)
def test_views(backend, view, out_view):
    check_case(PowiCase("bfloat16", "int32", (5, 75), (5, 75), x_view=view, out_view=out_view), [backend])


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_in_place(backend, dtype):
    x = np.arange(11).astype(dtype)
    assert wb.powi(x, 2, out=x, backend=backend) is x
    assert_same_bits(x, (np.arange(11) ** 2).astype(dtype))


@pytest.mark.parametrize(
    ("source", "target"),
    [
        (lambda m: m[:-1], lambda m: m[1:]),
        (lambda m: m[1:], lambda m: m[:-1]),
        (lambda m: m, lambda m: m[::-1]),
        (lambda m: m, lambda m: m.T),
        (lambda m: np.broadcast_to(m[0], m.shape), lambda m: m),
    ],
    ids=["ahead", "behind", "reversed", "transposed", "broadcast"],
)
def test_out_may_overlap_the_base(backend, source, target):
    memory = np.arange(2500, dtype=F32).reshape(50, 50)
    expected = memory.copy()
    target(expected)[...] = source(memory) ** 2
    wb.powi(source(memory), 2, out=target(memory), backend=backend)
    assert_same_bits(memory, expected)


def test_out_may_overlap_the_exponents(backend):
    n = np.arange(3000, dtype=np.int32) % 7
    expected = (2**n).astype(F32)
    assert_same_bits(wb.powi(np.float32(2), n, out=n.view(F32)[::-1], backend=backend), expected)


def test_lists_and_numbers(backend):
    assert wb.powi([[2.0], [3.0]], [1, 2], backend=backend).tolist() == [[2, 4], [3, 9]]
    assert wb.powi(2.0, -1, backend=backend) == 0.5
    assert wb.powi([], [], backend=backend).shape == (0,)


def test_a_plan_for_one_scalar_takes_any_other(backend):
    x = np.array([-1, 2], F32)
    plan = wb.plan_powi(x, 2)
    assert [plan(x, n, backend=backend).tolist() for n in (3, -1, 2**40)] == [[-1, 8], [-1, 0.5], [1, np.inf]]


@pytest.mark.parametrize(("dtype", "shape"), [("float16", (19, 67)), ("float32", (2, 9, 33)), ("bfloat16", (8, 34))])
def test_a_thread_goes_down_a_column_of_odd_rows_that_share_their_exponents(compiled_backend, dtype, shape):
    case = PowiCase(dtype, "int32", shape, shape[-1:])
    assert "EXPONENT=Access::BROADCAST" in str(wb.plan_powi(*case.arrays()))
    check_case(case, ["spec", compiled_backend])
