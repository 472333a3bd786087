import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays
from hypothesis.strategies import integers

import workbench as wb
from tests.viz.support import drawn_boxes, operands, transposed, words
from workbench import viz
from workbench.viz.ownership import NOBODY, Owners, holders_of, offsets_of, owners_in


def painted(shape, rectangles):
    grid = np.full(shape, NOBODY)
    for top, left, height, width, owner in rectangles:
        assert (grid[top : top + height, left : left + width] == NOBODY).all()
        grid[top : top + height, left : left + width] = owner
    return grid


@given(arrays(int, array_shapes(min_dims=2, max_dims=2, max_side=9), elements=integers(NOBODY, 2)))
def test_patches_cover_each_owned_cell_once(grid):
    assert (painted(grid.shape, zip(*Owners(grid, "").patches(), strict=True)) == grid).all()


def test_owners_are_the_traces_threads_and_the_figure_numbers_their_lanes():
    run = transposed(33)
    loads = run.trace[(run.trace.array == "tile") & (run.trace.op == "load")]
    owners = owners_in(run, "tile", op="load").threads
    assert owners.shape == (32, 32)
    assert (owners[np.divmod(loads.index, 33)] == loads.thread).all()
    assert (owners_in(run, "tile").threads == owners.T).all()  # the stores come first

    boxes = drawn_boxes(viz.lanes(run, "tile", op="load"))
    rectangles = [(int(y + 0.5), int(x + 0.5), int(h), int(w), int(label)) for x, y, w, h, label in boxes]
    assert (painted((32, 32), rectangles) == owners % 32).all()


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T, lambda x: x[::-1, 1::2], lambda x: x[2:, ::-1]])
def test_a_view_is_drawn_by_its_own_indices(view):
    @wb.Kernel.from_spec
    def visit(w, x):
        x[w.lane // 4 * x.strides[0] + w.lane % 4 * x.strides[1]] = 1

    run = visit.launch(1, 32, wb.Strided(view(np.zeros((12, 12), "f4"))), trace=True)
    assert (owners_in(run, "x").threads == np.arange(32).reshape(8, 4)).all()


def test_a_block_is_cropped_to_what_it_touches_and_vectors_have_one_owner():
    @wb.Kernel.from_spec
    def read(w, x):
        x.load(4 * w.position, 4)

    run = read.launch(3, 32, np.zeros(384, "f4"), trace=True)
    owners = owners_in(run, "x", block=2)
    assert owners.corner == (8, 0)
    assert (owners.threads.ravel() == np.arange(128) // 4).all()
    assert owners_in(run, "x", columns=64).threads.shape == (2, 64)


def test_a_fragment_has_its_functions_lanes():
    fragment, (lane, value) = wb.lhs_fragment(16, 2), np.indices((32, 8))
    assert (holders_of(fragment, 8).threads[fragment(lane, value)] == lane).all()
    assert len(drawn_boxes(viz.fragment(fragment, 8))) == 128


def test_a_layout_shows_its_offsets_or_banks():
    tiled = wb.TiledLayout((2, 4), (3, 2), "col_major")
    assert offsets_of(tiled)[tiled.to_source(2, 1, 5)] == 5
    stage = wb.StageLayout((8, 64), (1, 1), itemsize=2, swizzle=128)
    assert [int(box[-1]) for box in drawn_boxes(viz.layout(stage, show="bank"))[::64]] == list(range(0, 32, 4))
    assert viz.layout(wb.StageLayout((128, 128), (1, 1), itemsize=2)).images
    assert "too many" in words(viz.layout(wb.TiledLayout((10**5, 10**5), (1, 1))))


@pytest.mark.parametrize("step", [0, 3])
@pytest.mark.parametrize("algorithm", ["simple_unit", "double_vecmat", "double_mma", "ordered_mma", "specialized_mma"])
def test_a_stages_owners_are_those_that_load_from_global_memory(algorithm, step):
    a, b = operands(64, 64, 2048, "f2")
    b = np.asfortranarray(b) if "vecmat" in algorithm else b
    cube = viz.trace_cube(wb.plan_matmul(a, b, algorithm=algorithm))
    for side, name in (("lhs", "a"), ("rhs", "b")):
        source, stage = cube.owners(side, step)
        (top, left), (rows, columns) = source.corner, source.threads.shape
        assert (source.threads == owners_in(cube.run, name).threads[top : top + rows, left : left + columns]).all()
        assert sorted(stage.threads[stage.threads != NOBODY]) == sorted(source.threads.flat)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("schedule", ["simple", "direct"])
def test_a_plans_map_has_the_callers_names_and_a_full_runs_threads(schedule, transposed):
    a, b = operands(40, 600, 200, "f4")
    major = "col_major" if transposed else "row_major"  # so that nothing is packed
    blueprint = wb.Blueprint(schedule=schedule, transposed=transposed, lhs_layout=major, rhs_layout=major)
    plan = wb.plan_matmul(a, b, blueprint=blueprint)
    (full,) = plan.inspect(a, b, blocks=[0])
    for side, name in zip(("lhs", "rhs"), "ba" if transposed else "ab", strict=True):
        source = viz.trace_cube(plan).owners(side, 1)[0]
        (top, left), (rows, columns) = source.corner, source.threads.shape
        assert source.name == name
        assert (source.threads == owners_in(full, name).threads[top : top + rows, left : left + columns]).all()
    if schedule == "simple":
        assert "problem 40 x 600 x 200" in words(viz.tiling(plan))


def test_a_lanes_colour_is_on_the_scale():
    ax = viz.lanes(transposed(), "tile", warp=3)
    (scale,) = ax.child_axes
    assert (scale.get_xlabel(), scale.get_yticklabels()[0].get_text()) == ("lane", "warp 3")
    assert {*map(tuple, ax.collections[0].get_facecolors())} == {*map(tuple, scale.images[0].get_array()[0])}


def test_the_traced_block_keeps_a_ragged_problems_edge_and_alignment():
    whole = wb.plan_matmul(*operands(1001, 999, 1003, "f2"), algorithm="simple_unit")
    cube = viz.trace_cube(whole)
    assert cube.steps < 8
    cut, config = (plan.launches[-1].constants["C"] for plan in (cube.plan, whole))
    assert (cut.lhs, cut.rhs, cut.out) == (config.lhs, config.rhs, config.out)
    depth = config.block_tile.k
    assert cube.owners("lhs", cube.steps - 1)[0].threads.shape[1] == 1003 % depth
    with pytest.raises(ValueError, match="has the steps 0 to"):
        viz.loading(whole, step=cube.steps)


def test_a_close_up_keeps_a_corner():
    plan = wb.plan_matmul(*operands(2048, 2048, 256, "f2"), algorithm="double_mma")
    whole, corner = (drawn_boxes(viz.stage(plan, close_up=close_up)) for close_up in (False, True))
    assert set(corner) < set(whole)
    assert len(corner) == 16 * 8


def test_a_plan_without_stages_still_shows_who_loads():
    a, b = operands(64, 64, 64, "f4")
    plan = wb.plan_matmul(a, b.T, algorithm="naive")
    assert drawn_boxes(viz.loading(plan, "rhs")) == drawn_boxes(viz.lanes(viz.trace_cube(plan).run, "b")) != []


@pytest.mark.parametrize("algorithm", ["scaled_mma", "scaled_wgmma", "double_unit"])
@pytest.mark.parametrize("types", [(None, "int4"), ("int4", "int4"), ("int8", "int8"), ("e4m3", "e5m2")], ids=str)
def test_a_scaled_plan_is_drawn_or_its_axes_say_why_not(types, algorithm):
    x, w = np.ones((70, 512), "f2"), wb.quantise(np.ones((200, 512)), types[1], (1, 128))
    plan = wb.plan_matmul(wb.quantise(x, types[0], (1, 128)) if types[0] else x, w.T, algorithm=algorithm)
    assert ("scales are left out" in viz.trace_cube(plan).run.scope) == (algorithm != "double_unit")
    drawn = ["no stage that can be drawn" not in words(viz.stage(plan, side)) for side in ("lhs", "rhs")]
    assert drawn == [
        algorithm != "scaled_mma" and (algorithm, types[1]) != ("scaled_wgmma", "int4"),
        algorithm != "scaled_mma",
    ]
