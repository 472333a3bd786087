import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from tests.helpers import golden, snake_case
from workbench.core.stages import LOADERS
from workbench.core.tensor_maps import SWIZZLES

LOADS = golden("loaders")


@pytest.mark.parametrize("case", golden("tiled_layout")["cases"])
def test_golden_tiled_layout(case):
    layout = wb.TiledLayout(
        case["tile"], case["tiles"], snake_case(case["layout"]), ident=case["ident"].lower(), buffers=case["num_stages"]
    )
    assert layout.shape() == (tuple(case["shape"][0]), case["shape"][1])
    points = np.array(case["points"]).T
    np.testing.assert_array_equal(layout.to_source(*points[:3]), points[3:])


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ((2, 0, 0), "tile_row is 2"),
        ((0, -1, 0), "tile_column is -1"),
        ((1, 2, np.arange(33)), "position is 32.* to 31"),
    ],
)
def test_a_position_outside_a_layout_is_refused(place, message):
    with pytest.raises(ValueError, match=message):
        wb.TiledLayout((4, 8), (2, 3)).to_source(*place)


@pytest.mark.parametrize("case", LOADS["cases"], ids=lambda case: case["loader"])
def test_golden_loaders(case):
    loader, vector, units = case["loader"].split("_")[1], case["vector"], 32 * case["planes"]
    stage = wb.StageLayout(
        case["tile"],
        case["tiles"],
        snake_case(case["layout"]),
        itemsize=case["elem_bytes"],
        order=snake_case(case["tiling_order"]),
        swizzle=0 if case["swizzle"] == "None" else int(case["swizzle"][1:]),
        planes=case["planes"],
    )
    stage = stage.strided() if loader == "strided" else stage
    slots = stage.elements // vector
    unit, task = np.indices((units, -(-slots // units)))
    slot = LOADERS[loader](unit, task, units, slots)
    row, column = stage.source(slot * vector)
    down, across = (0, stage.columns) if case["ident"] == "Lhs" else (stage.rows, 0)
    loads = [
        unit,
        task,
        row + case["buffer"] * down,
        column + case["buffer"] * across,
        stage.offset(row, column) // vector,
    ]
    assert np.stack(loads, axis=-1)[slot < slots].tolist() == case["loads"]


@pytest.mark.parametrize("case", LOADS["swizzle_16B"], ids=lambda case: case["mode"])
def test_golden_swizzles(case):
    stage = wb.StageLayout((8, 9), (1, 1), itemsize=16, swizzle=int(case["mode"][1:]))
    assert stage.swizzled(np.arange(72)).tolist() == case["chunks"]


def backwards(row, column, rows, columns):
    return np.flip(row * columns + column)


@st.composite
def stages(draw):
    counts, planes = st.integers(1, 6), draw(st.integers(1, 3))
    stage = wb.StageLayout(
        (draw(counts), draw(counts)),
        (planes * draw(counts), draw(counts)),
        draw(st.sampled_from(["row_major", "col_major"])),
        itemsize=draw(st.sampled_from([1, 2, 4, 8])),
        order=draw(st.sampled_from(["row_major", "col_major", "ordered", "tma", backwards])),
        swizzle=draw(st.sampled_from(SWIZZLES)),
        planes=planes,
    )
    return stage.strided() if draw(st.booleans()) else stage


@given(stages())
def test_each_element_has_its_own_place_in_the_buffer(stage):
    row, column = np.indices((stage.rows, stage.columns))
    offsets = stage.offset(row, column)
    assert len(np.unique(offsets)) == stage.elements
    assert 0 <= offsets.min() <= offsets.max() < stage.bytes // stage.itemsize
    np.testing.assert_array_equal(stage.source(stage.swizzled(offsets)), (row, column))


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize(("units", "slots"), [(32, 32), (64, 256), (96, 576)])
def test_each_slot_is_loaded_once(loader, units, slots):
    assert sorted(LOADERS[loader](*np.indices((units, slots // units)), units, slots).flat) == list(range(slots))


def test_the_ordered_order_keeps_a_planes_rows_together():
    stage = wb.StageLayout((1, 1), (4, 3), itemsize=4, order="ordered", planes=2)
    assert stage.tile_number(*np.indices((4, 3))).tolist() == [[0, 2, 4], [1, 3, 5], [6, 8, 10], [7, 9, 11]]


@pytest.mark.parametrize(("line", "swizzle"), [(32, 32), (64, 64), (128, 128)])
def test_a_swizzle_spreads_eight_lines_over_all_banks(line, swizzle):
    stage = wb.StageLayout((8, line // 2), (1, 1), itemsize=2, swizzle=swizzle)
    for column in range(0, stage.columns, 8):
        assert sorted(stage.offset(np.arange(8), column) * 2 % 128) == list(range(0, 128, 16))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tile": (0, 4)}, "two positive integers"),
        ({"tile": (4.5, 4)}, "two positive integers"),
        ({"tiles": 2}, "two positive integers"),
        ({"buffers": -1}, "buffers=-1 is not valid"),
        ({"itemsize": 0}, "itemsize=0 is not valid"),
        ({"order": "ordered", "planes": 0}, "planes=0 is not valid"),
        ({"layout": "RowMajor"}, "'row_major', 'col_major'"),
        ({"swizzle": 16}, "0, 32, 64, 128"),
        ({"order": "ordered", "planes": 4}, "4 warps cannot share 2 rows"),
        ({"order": lambda row, column, *_: row + column}, "gives none of 2 x 2 tiles the number 3"),
    ],
)
def test_bad_layouts(options, message):
    with pytest.raises(wb.InvalidConfig, match=message):
        wb.StageLayout(**{"tile": (4, 4), "tiles": (2, 2), "itemsize": 2} | options)
