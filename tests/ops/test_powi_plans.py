import math

import hypothesis
import pytest
from hypothesis import strategies as st

import workbench as wb
from workbench.core.dtypes import BF16, F16, F32, F64, FLOATS, I32, I64, INTEGERS, U32
from workbench.core.layouts import Layout, Scalar
from workbench.core.targets import H100
from workbench.ops.powi import PowiBlueprint

SCALAR = Scalar((), (), I32)
dense = Layout.dense


def launch_of(x, exponent, *, precise):
    (launch,) = wb.Plan(PowiBlueprint(precise), [x, exponent], H100).launches
    return launch


@pytest.mark.parametrize(
    ("x", "exponent", "vector", "planes", "cubes"),
    [
        (dense((4096,), BF16), SCALAR, 8, 8, 2),
        (dense((4096,), F32), SCALAR, 4, 8, 4),
        (dense((4096,), F64), SCALAR, 2, 8, 8),
        (dense((4096,), F16), dense((4096,), I32), 4, 8, 4),
        (dense((4096,), F16), dense((4096,), I64), 2, 8, 8),
        (dense((8, 100), F16), SCALAR, 4, 4, 2),
        (dense((101,), F32), SCALAR, 1, 2, 2),
        (dense((8,), F32), SCALAR, 4, 1, 1),
        (dense((), F32), SCALAR, 1, 1, 1),
        (dense((64, 64), F32), dense((64,), I32), 4, 8, 4),
        (dense((64, 64), F32), dense((64, 1), I32), 1, 8, 16),
        (dense((64, 64), F32, order=(1, 0)), SCALAR, 1, 8, 16),
        (Layout((64, 64), (66, 1), F32), SCALAR, 2, 8, 8),
        (Layout((4096,), (1,), F32, alignment=4), SCALAR, 4, 8, 4),
    ],
    ids=str,
)
def test_vector_size_and_cubes_of_the_plain_kernel(x, exponent, vector, planes, cubes):
    launch = launch_of(x, exponent, precise=False)
    assert (launch.constants["VECTOR"], launch.constants["UNROLL"]) == (vector, 1)
    assert (launch.geometry.block, launch.geometry.grid) == ((32, planes, 1), (cubes, 1, 1))


@pytest.mark.parametrize("precise", [True, False])
@pytest.mark.parametrize(
    ("x", "exponent", "index"),
    [
        (dense((2**32 - 8,), F16), SCALAR, U32),
        (dense((2**32,), F16), SCALAR, I64),
        (Layout((2, 8), (2**32, 1), F16), SCALAR, I64),
        (Layout((2,), (2**31,), F16), SCALAR, U32),
        (dense((2**17, 1), F16), dense((2**16,), I32), I64),
        (Layout((8,), (-1,), F16), SCALAR, I64),
    ],
    ids=str,
)
def test_addresses_are_as_wide_as_needed(x, exponent, index, precise):
    assert launch_of(x, exponent, precise=precise).constants["Index"] == index


@hypothesis.settings(max_examples=600)
@hypothesis.given(st.randoms(use_true_random=True))
def test_every_plan_is_valid_and_covers_the_output(random):
    shape = [round(2 ** random.uniform(0, random.choice([2, 8, 34]))) for _ in range(random.randint(0, 4))]
    while math.prod(shape) > 2**36:
        shape[random.randrange(len(shape))] = random.randint(1, 9)

    def layout(dtype):
        own = tuple(random.choice([extent, extent, 1]) for extent in shape)
        order = random.sample(range(len(own)), len(own))
        strides = tuple(s * random.choice([1, 1, 1, 0, -1, 2**20]) for s in dense(own, dtype, order).strides)
        return Layout(own, strides, dtype, random.choice([16, dtype.itemsize]))

    inputs = [layout(random.choice(FLOATS)), random.choice([SCALAR, layout(random.choice(INTEGERS))])]
    plan = wb.Plan(PowiBlueprint(random.random() < 0.5), inputs, H100)
    (launch,) = plan.launches
    units = launch.geometry.grid.size * launch.geometry.block.size
    assert plan.result.size <= units * launch.constants["VECTOR"] * launch.constants["UNROLL"]
    assert units <= 2 * plan.result.size + 256
