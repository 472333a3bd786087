import math
from dataclasses import replace

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import workbench as wb
from workbench.core.dtypes import BF16, F16, F32, I64, U32
from workbench.core.layouts import Layout
from workbench.core.targets import H100, TARGETS
from workbench.ops.gemv import GEMV_TYPES, WIDTHS
from workbench.ops.naive import default_width

SMALL_TARGETS = (wb.Target("one SM", 86, 1, 101_376), wb.Target("48 KB", 80, 16, 49_152))
TILING = wb.GemvTiling(rows=1, columns=1, row_planes=1, column_planes=2, loader_planes=1, depth=64, stages=2)


def plan(x, w, blueprint=None, target=H100):
    return wb.Plan(blueprint or wb.GemvBlueprint.choose(x, w, None, None, None), [x, w], target)


def kernels(plan):
    return [launch.kernel.partition(".")[2] for launch in plan.launches]


def k_major(k, n, dtype=BF16):
    return Layout.dense((k, n), dtype, order=(1, 0))


def random_layout(random, shape, dtype):
    dense = Layout.dense(shape, dtype, random.sample(range(len(shape)), len(shape)))
    strides = tuple(stride * random.choice([1] * 12 + [0, -1, 3, 2**20]) for stride in dense.strides)
    layout = Layout(shape, strides, dtype, random.choice([16, 16, dtype.itemsize]))
    return layout if len(layout.span) < 2**40 else dense


@hypothesis.settings(max_examples=1500)
@hypothesis.given(st.randoms(use_true_random=True))
def test_every_default_plan_is_valid(random):
    extents = [
        random.choice([0, *[1] * 6, *(round(2 ** random.uniform(0, top)) for top in [5, 13, 34] * 5)]) for _ in "bmkn"
    ]
    while math.prod(max(extent, 1) for extent in extents) > 2**36:
        extents[random.randrange(4)] = random.randint(1, 17)
    (batch, m, k, n), dtype, target = extents, random.choice(GEMV_TYPES), random.choice(TARGETS + SMALL_TARGETS)
    x = random_layout(random, (random.choice([1, batch]), m, k), dtype)
    w = random_layout(random, (random.choice([1, batch]), k, n), dtype)
    made = plan(x, w, wb.GemvBlueprint.choose(x, w, random.choice([None, *WIDTHS]), None, None), target)
    assert bool(made.launches) == bool(made.result.size)
    assert sum(scratch.size for scratch in made.schedule.scratch) <= 1.25 * (x.size + w.size)
    assert all(launch.geometry.shared_bytes <= target.shared_bytes for launch in made.launches)


def test_billions_of_tiny_products_fit_the_grid():
    operand = Layout.dense((2**31 + 5, 1, 1), F16)
    assert kernels(plan(operand, operand)) == ["naive"]


@pytest.mark.parametrize(("stride", "index"), [(2**31, U32), (2**32, I64), (-64, I64)])
def test_addresses_are_as_wide_as_needed(stride, index):
    (launch,) = plan(Layout.dense((64,), F16), Layout((64, 2), (1, stride), F16)).launches
    assert launch.constants["Index"] == index


@pytest.mark.parametrize(("k", "width"), [(4096, 8), (44, 4), (38, 2), (37, 1), (1, 1)])
def test_default_width(k, width):
    assert [default_width(dtype, k) for dtype in (BF16, F16, F32)] == [width, width, 1]


@pytest.mark.parametrize("warps", [4, 8, 16])
def test_the_warp_kernel_has_a_lane_per_chain(warps):
    (launch,) = plan(Layout.dense((64,), BF16), k_major(64, 1000), wb.GemvBlueprint(8, "warp", warps)).launches
    assert (launch.geometry.grid, launch.geometry.block) == ((math.ceil(1000 / (4 * warps)), 1, 1), (32, warps, 1))


def test_only_the_staged_kernel_reads_weights_along_n():
    x, w = Layout.dense((512,), BF16), Layout.dense((512, 256), BF16)
    assert kernels(plan(x, w)) == ["gemv_staged"]
    assert kernels(plan(x, w, wb.GemvBlueprint(8, "warp", 4))) == ["copy", "gemv_ordered"]


@pytest.mark.parametrize("m", [1, 2, 7, 16])
def test_up_to_16_rows_share_a_pass_over_the_weights(m):
    (launch,) = plan(Layout.dense((m, 4096), BF16), k_major(4096, 4096)).launches
    assert launch.constants["ROWS"] * launch.constants["ROW_PLANES"] >= m


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rows": 0}, "at least one row"),
        ({"rows": 1.5}, "Use an integer"),
        ({"loader_planes": -1}, "0 or more"),
        ({"stages": 1}, "two stages"),
        ({"columns": 3}, "Use 1, 2 or 4"),
        ({"depth": 96}, "multiple of 64"),
        ({"column_planes": 32}, "1,056 threads"),
        ({"depth": 8192}, "allows 0 to 232,448"),
    ],
)
def test_bad_tilings_are_refused(change, message):
    with pytest.raises(wb.InvalidConfig, match=message):
        plan(Layout.dense((2**15,), BF16), k_major(2**15, 64), wb.GemvBlueprint(8, tiling=replace(TILING, **change)))


def test_numpy_integers_make_the_same_blueprint():
    assert repr(wb.GemvBlueprint(np.uint8(32), "warp", np.int8(16))) == repr(wb.GemvBlueprint(32, "warp", 16))
    assert repr(replace(TILING, depth=np.int8(64))) == repr(TILING)


def test_targets():
    x = np.ones(8, F32)
    assert wb.plan_gemv(x, x).target == H100
    assert wb.plan_gemv(x, x, target="sm_80").target.name == "A100"
    with pytest.raises(wb.InvalidConfig, match="unknown target 'V100'"):
        wb.plan_gemv(x, x, target="V100")
    with pytest.raises(wb.Unavailable, match="sm_80"):
        wb.Target("V100", 70, 80, 98_304)
    with pytest.raises(wb.InvalidConfig, match="must be positive"):
        wb.Target("none", 80, 0, 98_304)
