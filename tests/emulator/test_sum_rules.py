"""Both CPU backends take their tensor cores' arithmetic from the target's architecture."""

from dataclasses import replace

import numpy as np
import pytest

import workbench as wb
from workbench.core import architectures
from workbench.core.architectures import HOPPER, SumRule

ULP = 2.0**-23  # of f32 at 1
HOPPER_RULE = HOPPER.sum_rule("mma", "f16")


@pytest.fixture
def target_with(monkeypatch):
    def make(rule):
        row = replace(HOPPER, capability=91, sums={"f16": rule})
        monkeypatch.setitem(architectures.ARCHITECTURES, 91, row)
        return wb.Target("made up", 91, 1, 101_376)

    yield make
    architectures.architecture_of.cache_clear()


@pytest.mark.parametrize("backend", ["spec", "ptx"])
@pytest.mark.parametrize(
    ("rule", "ulps"),
    [
        (HOPPER_RULE, [4, 0, 1, 1]),
        (SumRule(block=8, kept_bits=24), [0, 0, 0, 1]),
        (HOPPER_RULE._replace(f32_rounding="rn"), [4, 1, 1, 1]),
    ],
)
def test_the_rule_decides_what_small_products_add_to_one(target_with, backend, rule, ulps):
    small = np.zeros((4, 16))
    small[0] = 0.25  # these need 25 kept bits
    small[1, 0] = 0.75  # this needs rounding to nearest
    small[2, [0, 8]] = 0.5  # these need to be in one block
    small[3, [0, 1]] = 0.5
    a, b = np.zeros((16, 32), "f2"), np.full((32, 8), 2.0**-12, "f2")
    a[:4, 0], a[:4, 16:] = 2.0**12, small * ULP * 2**12  # the first instruction makes the 1
    blueprint = wb.Blueprint(tile="mma", tile_size=(16, 8, 16), partition=(1, 1, 2), stage=(1, 1))
    plan = wb.plan_matmul(a, b, blueprint=blueprint, out_dtype="f4", target=target_with(rule))
    assert ((plan(a, b, backend=backend)[:4, 0] - 1) / ULP).tolist() == ulps


@pytest.mark.parametrize("target", ["A100", "L40S", "B200", "RTX5090"])
@pytest.mark.parametrize("shape", [(70, 40, 96), (1, 72, 200)])
def test_the_default_plan_of_each_card_has_one_result_on_both_backends(target, shape):
    m, n, k = shape
    a, b = (np.random.default_rng(0).standard_normal(size).astype("f2") for size in ((m, k), (k, n)))
    plan = wb.plan_matmul(a, b, out_dtype="f4", target=target)
    result = plan(a, b, backend="spec")
    assert plan(a, b, backend="ptx", check=True).tobytes() == result.tobytes()
    np.testing.assert_allclose(result, a.astype("f8") @ b.astype("f8"), atol=1e-4)
