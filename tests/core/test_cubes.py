from typing import get_args

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from tests.helpers import golden, snake_case
from workbench.core.cubes import CubeCount, CubeOrder, GlobalOrder, plan_grid
from workbench.core.dtypes import F16, F32, F64
from workbench.core.launch import Dim3
from workbench.core.layouts import Layout
from workbench.core.targets import H100
from workbench.ops.matmul.algorithms import select


def as_order(name, width):
    return CubeOrder(snake_case(name), width or 1)


def as_recorded(fitted, recorded, counts):
    """Where bands do not divide the tiles, the records have the plain order, and we keep the bands."""
    if fitted != recorded:
        by_rows = fitted.name == "swizzle_row"
        assert fitted.ragged or fitted.width == counts[not by_rows]
        assert recorded == CubeOrder("row_major" if by_rows else "col_major")
    return recorded


def assert_maps_as_recorded(case, plan, grid, order):
    counts = Dim3(*case["counts"])
    assert (plan, grid) == (snake_case(case["plan"]), tuple(case["grid"]))
    order = as_recorded(order, as_order(*case["order"]), counts)
    assert (grid.size > counts.size) == case["extra_cubes"]
    for (x, y, z), expected in case["map"]:
        flat = (z * grid.y + y) * grid.x + x
        block = (x, y, z) if plan == "from_problem" else order.tile(flat, counts.x, counts.y)
        assert (list(block) if flat < counts.size else None) == expected


@pytest.mark.parametrize("case", golden("global_order")["cases"])
def test_golden_global_order(case):
    counts = Dim3(*case["counts"])
    order = as_recorded(as_order(*case["requested_order"]).fitted(counts), as_order(*case["order"]), counts)
    assert np.transpose(order.tile(np.arange(counts.size), counts.x, counts.y)[:2]).tolist() == case["visit"]


@pytest.mark.parametrize("case", golden("cube_count")["cases"])
def test_golden_cube_count(case):
    counts, usage = Dim3(*case["counts"]), case.get("sm_usage", "Exact")
    plan, grid = plan_grid(
        counts,
        snake_case(case["strategy"]),
        multiprocessors=case.get("num_sms"),
        sm_usage=tuple(usage) if isinstance(usage, list) else usage.lower(),
        cubes_first=case.get("cubes_first"),
        limits=case["max_grid"],
    )
    assert_maps_as_recorded(case, plan, grid, as_order(*case["requested_order"]).fitted(counts))


@pytest.mark.parametrize("schedule", ["simple", "double"])
@pytest.mark.parametrize("case", golden("vecmat_selection")["cases"])
def test_golden_vecmat_selection(case, schedule):
    batch, m, n, k, pitch = (case[name] for name in ("batch", "m", "n", "k", "rhs_column_stride"))
    dtype = {2: F16, 4: F32, 8: F64}[case["elem_bytes"]]
    inputs = Layout.dense((batch, m, k), dtype), Layout((batch, k, n), (n * pitch, 1, pitch), dtype)
    target = wb.Target("golden", 90, case["num_sms"] or 1, H100.shared_bytes)
    blueprint = select(inputs, target, f"{schedule}_vecmat")
    if not case["num_sms"]:  # a target always has that number
        blueprint = blueprint.replace(cube_count="from_problem")
    (launch,) = wb.Plan(blueprint, inputs, target).launches
    config = launch.constants["C"]

    assert (list(config.tile_size), launch.geometry.block) == (case["tile"], (32, 1, 1))
    assert [config.lhs.access, config.rhs.access, config.out.access] == case["vectors"]
    assert (config.rhs.access == config.rhs.vector) == case["valid"]  # what was refused is read in narrower pieces
    assert_maps_as_recorded(case, config.cube_count, launch.geometry.grid, config.global_order)
    # An odd number of steps was padded with one that reads checked zeros. Here that step is left out.
    padded = schedule == "double" and k // config.block_tile.k % 2 == 1
    assert (config.check_k or padded) == case[f"check_k_{schedule}"]


@given(
    st.builds(Dim3, st.integers(1, 12), st.integers(1, 12), st.integers(1, 3)),
    st.sampled_from(get_args(CubeCount)),
    st.builds(CubeOrder, st.sampled_from(get_args(GlobalOrder)), st.integers(1, 4)),
    st.sampled_from(["exact", "full", (1, 4)]),
)
def test_each_block_has_one_cube(counts, strategy, order, usage):
    _, grid = plan_grid(counts, strategy, multiprocessors=12, sm_usage=usage, limits=(40, 9, 3))
    assert grid.size >= counts.size
    assert all(np.less_equal(grid, (40, 9, 3)))
    blocks = np.transpose(order.fitted(counts).tile(np.arange(counts.size), counts.x, counts.y))
    assert sorted(map(tuple, blocks)) == list(np.ndindex(counts))


def test_the_last_band_is_ragged():
    x, y, _ = CubeOrder("swizzle_row", 3).fitted(Dim3(5, 2)).tile(np.arange(10), 5, 2)
    assert np.argsort(2 * x + y).reshape(5, 2).tolist() == [[0, 5], [1, 4], [2, 3], [9, 6], [8, 7]]


def test_too_many_cubes():
    with pytest.raises(wb.InvalidConfig, match="126 blocks exceed a grid's 125"):
        plan_grid(Dim3(126), "flattened", multiprocessors=1, limits=(5, 5, 5))
