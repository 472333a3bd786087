import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from pytest_workbench import require
from tests.viz.support import drawn_boxes, operands, transposed, words
from workbench import viz
from workbench.viz.memory import sectors_of, wavefronts_of


def total(run, end):
    return sum(count for name, count in run.counters.items() if name.endswith(end))


def assert_agrees_with_the_counters(run):
    wavefronts = wavefronts_of(run.trace).of_groups
    assert wavefronts.sum() == total(run, "_wavefronts") > 0
    assert (wavefronts - 1).sum() == total(run, "_conflicts")
    assert len(set(sectors_of(run.trace).sector)) == total(run, "_sectors") > 0


@wb.Kernel.from_spec
def scatter(w, x, *, SLOTS, WIDTH):
    tile, slot = w.shared(1024, np.int32), sum((w.lane == lane) * slot for lane, slot in enumerate(SLOTS))
    with w.where(w.lane < len(SLOTS)):
        tile.store(WIDTH * slot, x.load(WIDTH * slot, WIDTH))
        tile.load(WIDTH * slot, WIDTH)
        tile.atomic_add(slot, 1)


@settings(max_examples=60)
@given(st.lists(st.integers(0, 200), min_size=1, max_size=32), st.sampled_from([1, 2, 4]), st.booleans())
def test_any_pattern_costs_what_the_counters_say(slots, width, in_pairs):
    slots = np.repeat(slots, 1 + in_pairs)[:32].tolist()
    x = np.zeros(1028, "i4")[4:]  # half a sector in
    assert_agrees_with_the_counters(
        scatter.launch(1, 32, x, SLOTS=slots, WIDTH=width, check=False, count=True, trace=True)
    )


@pytest.mark.parametrize("backend", ["spec", "ptx"])
@pytest.mark.parametrize("swizzle", [0, 128])
def test_a_matmuls_copies_and_matrix_loads_cost_what_the_counters_say(backend, swizzle):
    require(backend)
    a, b = operands(32, 32, 128, "f2")
    blueprint = wb.plan_matmul(a, b, algorithm="double_mma").blueprint.replace(lhs_swizzle=swizzle)
    assert_agrees_with_the_counters(wb.plan_matmul(a, b, blueprint=blueprint).inspect(a, b, backend)[-1])


@pytest.mark.parametrize(("pitch", "cost"), [(32, "32 wavefronts, 31 conflicts"), (33, "1 wavefront, 0 conflicts")])
def test_the_banks_figure_has_the_worst_requests_lanes_in_their_banks(pitch, cost):
    ax = viz.banks(run := transposed(pitch), op="load")
    assert cost in words(ax)
    loads = run.trace[(run.trace.array == "tile") & (run.trace.op == "load") & (run.trace.warp == 0)]
    boxes = drawn_boxes(ax)
    assert {int(lane): x + 0.5 for x, *_, lane in boxes} == dict(zip(loads.lane, loads.index % 32, strict=True))
    assert len({box[:2] for box in boxes}) == 32


def test_the_worst_request_is_found_among_harmless_ones_and_a_broadcast_is_none():
    assert "load from tile" in words(viz.banks(transposed()))
    run = scatter.launch(1, 32, np.zeros(8, "i4"), SLOTS=[3] * 32, WIDTH=1, check=False, trace=True)
    assert [box[-1] for box in drawn_boxes(viz.banks(run, op="load"))] == ["0+"]


def test_the_sectors_figure_has_each_lines_costliest_request():
    @wb.Kernel.from_spec
    def gather(w, x, y):
        for stride in (1, 4, 2):
            value = x[stride * w.lane]
        y[w.lane] = value

    ax = viz.sectors(gather.launch(1, 32, np.zeros(128, "f4"), np.zeros(33, "f4")[1:], trace=True))
    assert "load from x: 16 sectors, 25% used" in words(ax)
    assert "store to y: 5 sectors, 80% used" in words(ax)
