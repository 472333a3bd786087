import numpy as np
import pytest

import workbench as wb
from pytest_workbench import require
from tests.viz.support import drawn_boxes, operands, words
from workbench import viz
from workbench.core.targets import H100
from workbench.viz.levels import levels_of

BASE = wb.Blueprint(tile_size=(2, 2, 4), partition=(1, 1, 2), global_order_width=2)


def by_element(waves):
    return waves.blocks.repeat(np.diff(waves.edges[0]), 0).repeat(np.diff(waves.edges[1]), 1)


@pytest.mark.parametrize(
    "changes", [{}, {"global_partition": (2, 1, 1), "transposed": True}, {"global_order_width": 4}]
)
@pytest.mark.parametrize(
    ("count", "order"),
    [("from_problem", "swizzle_row"), ("sm", "col_major"), ("flattened", "swizzle_row"), ("flattened", "swizzle_col")],
)
def test_a_plans_waves_are_those_of_its_trace(count, order, changes):
    a, b = operands(72, 88, 16, "f4")
    plan = wb.plan_matmul(a, b, blueprint=BASE.replace(cube_count=count, global_order=order, **changes))
    planned, traced = viz.waves_of(plan, wave=5), viz.waves_of(plan.inspect(a, b)[-1], wave=5)
    assert by_element(planned).tolist() == by_element(traced).tolist()
    assert planned.fetched.tolist() == traced.fetched.tolist()
    boxes = drawn_boxes(viz.cube_order(plan, wave=5))
    assert len(boxes) == 5 * 6  # one for each output tile, however many a block has
    for x, y, width, height, block in np.array(boxes, float).astype(int):
        assert set(by_element(traced)[y : y + height, x : x + width].flat) == {block}


def test_the_blocks_of_a_persistent_cluster_are_those_of_its_trace():
    require("ptx")
    a, b = operands(300, 200, 64, "f2")
    target = wb.Target("small", 90, 4, H100.shared_bytes)
    blueprint = wb.plan_matmul(a, b, algorithm="persistent_wgmma").blueprint
    blueprint = blueprint.replace(
        tile_size=(64, 64, 16), partition=(1, 1, 4), stage=(1, 1), cluster=(2, 1), occupancy=1
    )
    plan = wb.plan_matmul(a, b, blueprint=blueprint.replace(writer="plane", stages=2), target=target)
    assert by_element(viz.waves_of(plan)).tolist() == by_element(viz.waves_of(plan.inspect(a, b, "ptx")[-1])).tolist()


@pytest.mark.parametrize(
    ("changes", "note"),
    [
        ({"cube_count": "from_problem"}, "global_order=swizzle_row is ignored: cube_count='from_problem'"),
        ({"global_order_width": 1}, "so the order is row_major"),
        ({"global_order_width": 3}, "Bands are 3 wide, and the last is narrower"),
        ({"global_order_width": 9}, "One band, 4 wide"),
        ({"global_partition": (2, 3, 1), "transposed": True}, "A block computes 3 x 2 tiles of 16 x 16"),
        ({"split_k": 4}, "blocks take k in 2 parts of up to 64"),
    ],
)
def test_the_figure_says_what_became_of_a_choice(changes, note):
    blueprint = BASE.replace(cube_count="flattened", global_order="swizzle_row").replace(**changes)
    assert note in words(viz.cube_order(wb.plan_matmul(*operands(64, 96, 100, "f4"), blueprint=blueprint)))


def test_a_fallback_is_named_and_drawn_in_place_of_the_blueprint():
    plan = wb.plan_matmul(*operands(1024, 1024, 1024, "f4"), blueprint=wb.Blueprint(schedule="compact"))
    assert "so the direct one runs" in words(viz.tiling(plan))
    assert viz.trace_cube(plan).run.kernel == "direct"


def test_a_batch_fetches_a_shared_operand_once_in_a_wave():
    a, b = np.ones((5, 32, 16), "f4"), np.ones((16, 32), "f4")
    plan = wb.plan_matmul(a, b, blueprint=BASE.replace(global_partition=(1, 1, 2)))
    assert viz.waves_of(plan, wave=6).fetched.tolist() == viz.waves_of(plan.inspect(a, b), wave=6).fetched.tolist()


def test_the_tiling_is_to_scale():
    plan = wb.plan_matmul(*operands(64, 128, 32, "f4"), blueprint=BASE)
    assert list(levels_of(plan).values()) == [(64, 128, 32), (16, 16, 8), (2, 2, 8), (2, 2, 4)]
    ax = viz.tiling(plan, step=2)
    a, step, b, _, out, block = ax.patches[:6]
    sizes = np.array([[patch.get_height(), patch.get_width()] for patch in (a, b, out, block)])
    np.testing.assert_allclose(sizes / sizes[0, 0] * 64, [[64, 32], [32, 128], [64, 128], [16, 16]])
    assert (step.get_x() - a.get_x()) / a.get_width() == pytest.approx(0.5)
    assert "4 x 8 x 4 stages" in words(ax)
    assert "4 x 2 x 1 blocks" in words(viz.tiling({"problem": (100, 64, 8), "block": (32, 32, 8)}))


@pytest.mark.parametrize("figure", [viz.tiling, viz.cube_order, viz.stage])
def test_a_plan_without_stages_says_so(figure):
    assert words(figure(wb.plan_matmul(*operands(8, 8, 8, "f4"), algorithm="naive"))).strip().startswith("This plan")
    with pytest.raises(TypeError, match="needs a matmul's plan"):
        figure(wb.plan_powi([1.0], 2))
