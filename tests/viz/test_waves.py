import numpy as np
import pytest

import workbench as wb
from tests.viz.support import drawn_boxes, operands, words
from workbench import viz
from workbench.viz.blocks import levels_of

BASE = wb.Blueprint(tile_size=(2, 2, 4), partition=(1, 1, 2), global_order_width=2)


@pytest.mark.parametrize("turns", [(1, 1, 1), (2, 1, 1)])
@pytest.mark.parametrize(
    ("count", "order"),
    [("from_problem", "swizzle_row"), ("sm", "col_major"), ("flattened", "swizzle_row"), ("flattened", "swizzle_col")],
)
def test_a_plans_waves_are_those_of_its_trace(count, order, turns):
    a, b = operands(60, 88, 16, "f4")
    plan = wb.plan_matmul(a, b, blueprint=BASE.replace(cube_count=count, global_order=order, global_partition=turns))
    planned, traced = viz.waves_of(plan, wave=5), viz.waves_of(plan.inspect(a, b), wave=5)
    assert planned.blocks.tolist() == traced.blocks.tolist()
    assert planned.fetched.tolist() == traced.fetched.tolist()
    numbers = {(y + 0.5, x + 0.5): int(cube) for x, y, _, _, cube in drawn_boxes(viz.cube_order(plan, wave=5))}
    assert numbers == dict(np.ndenumerate(traced.blocks))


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
