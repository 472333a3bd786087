import functools
import re
from types import SimpleNamespace

import numpy as np
import pytest
from rich.console import Console

from workbench.core.dtypes import F32, bits_type
from workbench.core.errors import Unavailable
from workbench.core.targets import as_target
from workbench.emulator.kernels import naive
from workbench.ops import api as ops
from workbench.testing import cases, verify
from workbench.testing.cases import GemvCase, PowiCase, check_case
from workbench.testing.matmul_case import MatmulCase
from workbench.testing.values import View


@pytest.mark.parametrize(
    ("case", "ulps", "message"),
    [
        (GemvCase("float32", (64,), (64, 4)), 1, "by exact arithmetic"),
        (GemvCase("bfloat16", (64,), (64, 4), cancelling=False), 2, "outside the error bound"),
        (PowiCase("float64", "int32", (8,), (8,)), 2, "ULP from the exact power"),
        (PowiCase("float32", "int32", (8,), (8,), precise=False), 100, "ULP from the exact power"),
    ],
)
def test_a_case_rejects_a_result_that_is_slightly_off(case, ulps, message):
    _, result = next(case.results("spec"))
    case.judge(result)
    with pytest.raises(AssertionError, match=message):
        case.judge((result.view(bits_type(result.dtype)) + ulps).view(result.dtype))


@pytest.mark.parametrize("victim", ["x", "out"])
def test_a_case_notices_a_stray_write(monkeypatch, victim):
    honest = ops.Plan.__call__

    def scribbling(plan, x, exponent, out, **options):
        result = honest(plan, x, exponent, out, **options)
        {"x": x, "out": out}[victim].base[0] ^= 1
        return result

    monkeypatch.setattr(ops.Plan, "__call__", scribbling)
    with pytest.raises(AssertionError, match="memory outside the output"):
        check_case(PowiCase("float32", "int32", (8,), None, out_view=View(offset=1)), ["spec"])


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_cancelling_data_shows_the_order(dtype):
    x, w = GemvCase(dtype, (256,), (256, 64)).arrays()
    assert (ops.gemv_ordered(x, w, width=4) != ops.gemv_ordered(x, w, width=8)).mean() > 0.5


def test_a_view_lays_out_the_same_values():
    values = np.arange(6, dtype=F32).reshape(2, 3)
    view = View((1, 0), (-1, 2), padding=1, offset=1).of(values)
    assert (view.strides, view.tolist()) == ((-4, 24), values.tolist())


@pytest.mark.parametrize("out_view", [None, View(steps=(-2,))], ids=["new", "strided"])
def test_a_case_names_the_writer_of_a_wrong_element(backend, out_view):
    case = PowiCase("float32", "int32", (8,), (8,), out_view=out_view)
    ((_, result),) = case.results(backend)
    result[5] = 12345
    with pytest.raises(AssertionError, match=r"(?s)at \[5\].*out\[.*\] was last written by block \(0, 0, 0\).*powi\."):
        case.judge(result)


@pytest.fixture
def unrecorded_card(monkeypatch):
    """A GPU whose results are the spec's, but for the last bit."""
    honest = MatmulCase.results

    def results(case, backend):
        for name, result in honest(case, "spec"):
            yield name, (result.view(bits_type(result.dtype)) ^ (backend == "gpu")).view(result.dtype)

    monkeypatch.setattr(MatmulCase, "results", results)
    for module in (cases, verify):
        monkeypatch.setattr(module, "current_gpu", lambda: SimpleNamespace(target=as_target("RTX5090")))


def product(algorithm, dtype="bfloat16", out_type="float32"):
    return MatmulCase(dtype, dtype, (16, 64), (64, 16), algorithm, out_type)


@pytest.mark.usefixtures("unrecorded_card")
def test_another_gpu_owes_the_same_bits_but_from_its_tensor_cores():
    check_case(product("double_mma"), ["spec", "gpu"])
    for case in (product("simple_unit"), product("double_mma", "int8", "int32")):
        with pytest.raises(AssertionError, match="matmul on gpu has"):
            check_case(case, ["spec", "gpu"])
    with pytest.raises(AssertionError, match="outside the error bound"):
        product("double_mma").judge_loosely(np.ones((16, 16), F32))


@pytest.mark.usefixtures("unrecorded_card")
def test_what_needs_hopper_is_left_out_and_verify_says_so(monkeypatch):
    check_case(product("persistent_wgmma"), ["spec", "gpu"])
    with pytest.raises(Unavailable, match="RTX5090 cannot run"):
        check_case(product("persistent_wgmma"), ["gpu"])
    passed = verify.Outcome({*map(product, ["persistent_wgmma", "simple_mma", "double_mma", "naive"])})
    monkeypatch.setattr(verify, "OPERATIONS", {"matmul": None})
    monkeypatch.setattr(verify, "run_batch", lambda *_: passed)
    monkeypatch.setattr(verify, "why_unavailable", lambda backend: None)
    assert verify.verify(4, 0, 1, console := Console(record=True, width=300))
    assert re.search(
        "gpu is RTX5090. On it, 2 matmul cases were held to the error bound alone, and 1 ", console.export_text()
    )


def test_a_case_notices_an_output_that_was_never_written(monkeypatch):
    case = GemvCase("float32", (8,), (8, 4))
    check_case(case, ["spec"])  # which leaves the right result in freed memory
    monkeypatch.setattr(naive, "naive", functools.wraps(naive.naive)(lambda *args, **constants: None))
    with pytest.raises(AssertionError, match=r"(?s)0xcdcdcdcd.*no thread wrote out\[0\]"):
        check_case(case, ["spec"])


@pytest.mark.parametrize("target", ["A100", "L40S", "B200"])
def test_a_card_with_recorded_arithmetic_owes_its_own_bits(target):
    assert product("double_mma").standing_on(as_target(target)) == "same bits"
