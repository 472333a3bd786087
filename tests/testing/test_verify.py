import math

import pytest

from workbench.ops.gemv import WIDTHS
from workbench.testing import verify
from workbench.testing.values import FLOAT_STYLES


@pytest.fixture
def draw(monkeypatch):
    monkeypatch.setattr(verify, "check_case", lambda case, backends: None)
    return lambda operation: [case for seed in range(4) for case in verify.run_batch(operation, [], 50, seed).passed]


def share(cases, wanted):
    return sum(bool(wanted(case)) for case in cases) / len(cases)


def test_products_are_varied(draw):
    cases = draw("gemv_ordered")
    assert len({case.seed for case in cases}) > 170
    assert len({case.shapes for case in cases}) > 150
    assert {case.chains for case in cases} == set(WIDTHS)
    assert {case.style for case in cases} == set(FLOAT_STYLES)
    assert share(cases, lambda case: case.cancelling and case.x_shape[-1] > 2 * case.chains > 2) > 0.15
    assert share(cases, lambda case: case.x_shape[-1] % 2) > 0.1
    assert share(cases, lambda case: case.x_shape[-1] > 256) > 0.05
    assert share(cases, lambda case: -1 in case.w_view.steps or case.w_view.offset) > 0.1


def test_powers_are_varied(draw):
    cases = draw("powi")
    assert len({case.seed for case in cases}) > 150
    assert len({case.shapes for case in cases}) > 110
    assert share(cases, lambda case: math.prod(case.x_shape) > 256) > 0.15
    assert share(cases, lambda case: case.style == "hardest") > 0.1
    assert share(cases, lambda case: case.out_view == "in place") > 0.1
    assert share(cases, lambda case: case.exponent_shape is None) > 0.1
