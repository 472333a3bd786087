"""Problems that only a GPU gets through."""

import itertools

import pytest

import workbench as wb
from tests.helpers import every_value
from tests.tensors import DEVICE, NEEDS_CUDA, assert_holds, cancelling, to_device, torch
from workbench.core.dtypes import BF16, F16, I64, U32

pytestmark = NEEDS_CUDA

LLAMA_3_8B = {
    "q and o": (4096, 4096),
    "k and v": (1024, 4096),
    "gate and up": (14336, 4096),
    "down": (4096, 14336),
    "lm_head": (128256, 4096),
}
TYPES = [torch.bfloat16, torch.float16, torch.float32]
SHAPES = [(1001, 1000), (1024, 2048), (516, 4097), (3078, 300)]
MEDIUM = [
    *zip(range(2, 18), itertools.cycle(SHAPES), itertools.cycle(TYPES)),
    *itertools.product([1], SHAPES[:2], TYPES),
]


@pytest.fixture(params=[(2**31, U32), (2**32, I64)], ids=["2**31", "2**32"])
def huge(request):
    """A count of 16-bit elements to exceed, and the index type that goes with it."""
    if torch.cuda.get_device_properties(0).total_memory < 3 * request.param[0]:
        pytest.skip("the GPU has too little memory")
    yield request.param
    torch.cuda.empty_cache()


def test_a_huge_product(huge):
    count, index = huge
    n = count // 512 + 1
    memory, ones = (torch.ones(size, dtype=torch.float16, device=DEVICE) for size in (n * 512, 512))
    first, last = ((torch.arange(n, device=DEVICE) % period).half() for period in (251, 509))
    for w, all_options in ((memory.view(n, 512).T, [{}, {"warps": 4}]), (memory.view(512, n), [{}])):
        memory.zero_()
        w[0], w[-1] = first, last
        for options in all_options:
            assert [launch.constants["Index"] for launch in wb.plan_gemv(ones, w, **options).launches] == [index]
            assert_holds(wb.gemv_ordered(ones, w, **options), first + last)


def test_a_huge_power(huge):
    count, index = huge
    row = torch.arange(2, 45, device=DEVICE).half()
    x = row.expand(count // len(row) + 1, -1).contiguous()
    assert [launch.constants["Index"] for launch in wb.plan_powi(x, 2).launches] == [index]
    wb.powi(x, 2, out=x)
    assert all((part == row * row).all().item() for part in x.split(2**22))


@pytest.mark.parametrize(("n", "k"), LLAMA_3_8B.values(), ids=list(LLAMA_3_8B))
def test_a_decode_step_runs_the_tuned_kernel(n, k):
    x, w = cancelling(1, k, n)
    linear = torch.nn.Linear(k, n, bias=False, dtype=torch.bfloat16, device=DEVICE)
    with torch.no_grad():
        linear.weight.copy_(w.T)
        assert [launch.kernel for launch in wb.plan_gemv(x, linear.weight.T).launches] == ["gemv_staged.gemv_staged"]
        result = wb.gemv_ordered(x, linear.weight.T)
    assert_holds(result, wb.gemv_ordered(x, w, warps=4))
    assert (result != wb.gemv_ordered(x, w, warps=4, width=4)).sum() > n / 2  # so the data does show the order


@pytest.mark.parametrize("k_major", [True, False], ids=["NK", "KN"])
@pytest.mark.parametrize(("m", "shape", "dtype"), MEDIUM, ids=str)
def test_default_tilings_equal_the_warp_kernel(m, shape, dtype, k_major):
    x, w = cancelling(m, *shape, dtype, k_major=k_major)
    result = wb.gemv_ordered(x, w)
    assert result.any()
    assert_holds(result, wb.gemv_ordered(x, w, warps=4))


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
@pytest.mark.parametrize("exponent", [-1, -2, -3, -7])
def test_every_16_bit_reciprocal_has_the_specs_bits(dtype, exponent):
    bases = every_value(dtype)
    x, expected = to_device(bases), wb.powi(bases, exponent)
    assert_holds(wb.powi(x, exponent), expected)
    assert_holds(wb.powi(x, torch.full(x.shape, exponent, dtype=torch.int32, device=DEVICE)), expected)


@pytest.mark.parametrize(
    "algorithm", ["auto", "naive", "double_vecmat", "double_unit", "skinny", "direct", "persistent_wgmma"]
)
def test_a_huge_matmul(huge, algorithm):
    if algorithm == "persistent_wgmma" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("wgmma needs Hopper")
    count, index = huge
    a = torch.zeros(count // 512 + 1, 512, dtype=torch.float16, device=DEVICE)
    a[-1] = 1
    plan = wb.plan_matmul(a, a[-1], algorithm=algorithm)
    constants = plan.launches[-1].constants
    assert (constants["C"].index if "C" in constants else constants["Index"]) == index
    result = plan(a, a[-1])
    assert (result[-1].item(), result[:-1].any().item()) == (512, False)


@pytest.mark.parametrize("shape", [(63,), (3, 21)], ids=["rows", "matrices"])
def test_huge_compact_matmuls(huge, shape):
    a = torch.zeros(huge[0] // 63 + 1, *shape, dtype=torch.float16, device=DEVICE)
    a[-1] = 1
    b = torch.ones(*a.shape[:-2], shape[-1], 1, dtype=torch.float16, device=DEVICE)
    plan = wb.plan_matmul(a, b, algorithm="compact")
    assert (plan.launches[-1].kernel, plan.launches[-1].constants["C"].index) == ("matmul.compact.compact", huge[1])
    result = plan(a, b)
    assert ((result[-1] == shape[-1]).all().item(), result[:-1].any().item()) == (True, False)


@pytest.mark.parametrize("k_major", [True, False], ids=["NK", "KN"])
@pytest.mark.parametrize(("m", "k", "n"), [(2048, 1024, 4096), (2047, 1001, 2049), (130, 4096, 1000)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_large_matmuls_have_the_specs_bits(dtype, m, k, n, k_major):
    a, b = cancelling(m, k, n, dtype, k_major=k_major)
    for family in ("mma", "unit"):
        first, *others = (name for name in wb.algorithms() if name.endswith(family) and "scaled" not in name)
        result = wb.matmul(a, b, algorithm=first, tf32=True)
        assert_holds(result[-5:, ::97], wb.matmul(a[-5:], b[:, ::97], algorithm=first, tf32=True, backend="spec"))
        for algorithm in others:
            assert_holds(wb.matmul(a, b, algorithm=algorithm, tf32=True), result)


def test_a_tensor_map_may_have_overlapping_or_repeated_rows():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("TMA needs Hopper")
    line, b = torch.randn(4096, device=DEVICE).half(), torch.randn(136, 72, device=DEVICE).half()
    for step in (8, 0):
        plan = wb.plan_matmul(a := line.as_strided((200, 136), (step, 1)), b, algorithm="persistent_wgmma")
        assert len(plan.launches) == 1
        assert_holds(plan(a, b), plan(a.contiguous(), b))


def test_a_huge_result(huge):
    rows = huge[0] // 4096 + 3
    a, b = torch.ones(rows, 16, dtype=torch.float16, device=DEVICE), torch.ones(16, 4096, device=DEVICE).half()
    a[-1] = 2
    result = wb.matmul(a, b)
    assert [(part.min().item(), part.max().item()) for part in (result[:-1], result[-1])] == [(16, 16), (32, 32)]


def test_a_large_matmul_has_the_bits_of_cublas():
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("cuBLAS's order of summation is known for Hopper alone")
    a, b = cancelling(4096, 4096, 4096)
    assert_holds(wb.matmul(a, b), a @ b)
