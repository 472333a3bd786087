import numpy as np
import pytest

import workbench as wb
from pytest_workbench import require
from workbench.testing import Call, InOut, assert_not_slower

SCALE = """template <int STRIDE> __global__ void scale(float* x) {
  x[blockIdx.x * 1024 + threadIdx.x * STRIDE % 1024 + threadIdx.x * STRIDE / 1024] *= 2;
}"""


@pytest.fixture(scope="module")
def calls():
    require("ptx")
    x = InOut(np.empty(2**24, "f4"))
    return [Call(wb.Kernel.from_cuda(SCALE, f"scale<{stride}>"), 2**14, 1024, x) for stride in (1, 32)]


def test_a_slower_version_fails_with_its_line(calls):
    coalesced, strided = calls
    assert_not_slower(coalesced, strided)
    with pytest.raises(AssertionError, match=r"(?s)takes an estimated .* over 5% more.*\*= 2;.*compared with"):
        assert_not_slower(strided, coalesced)


def test_a_number_is_a_limit_under_the_conditions_given(calls):
    time = calls[0].estimate(target="H200").microseconds
    assert_not_slower(calls[0], time, tolerance=0, target="H200")
    assert_not_slower(calls[0], time, tolerance=1)
    with pytest.raises(AssertionError, match="on H100"):
        assert_not_slower(calls[0].estimate(), time)


@pytest.mark.parametrize(
    ("than", "keywords", "words"),
    [
        (float("nan"), {}, "positive number"),
        ("fast", {}, "a str has no time"),
        (1, {"tolerance": float("nan")}, "tolerance is a share"),
        (1, {"card": "H200"}, "no keyword card"),
    ],
)
def test_a_limit_that_means_nothing_is_an_error(calls, than, keywords, words):
    with pytest.raises((TypeError, ValueError), match=words):
        assert_not_slower(calls[0], than, **keywords)
