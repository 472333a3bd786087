import math
import re

import ml_dtypes
import numpy as np
import pytest

import workbench as wb
from tests.viz.support import transposed, words
from workbench import viz
from workbench.bench.matmul_cases import TimedMatmul
from workbench.bench.results import Measurement, save
from workbench.core.dtypes import FLOATS, bits_type
from workbench.viz import measurements
from workbench.viz.counters import heat_of
from workbench.viz.speed import ranking_of, roofline_of, speeds_of


def test_heat_has_each_lines_counters_and_keeps_the_hottest():
    heat = heat_of(run := transposed())
    conflicts = heat.counts[:, heat.columns.index("conflicts")]
    assert dict(zip(map(int, heat.places), conflicts, strict=True)) == {
        line: counters["shared_load_bank_conflicts"] for line, counters in run.by_line.items()
    }
    assert "w.sync()" in words(viz.heat(run))
    assert "w.sync()" not in words(viz.heat(run, most=2))
    assert "992" in words(viz.heat(run, most=2))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_neighbours_are_one_ulp_apart(dtype):
    expected = np.array([0, ml_dtypes.finfo(dtype).smallest_normal, 1, -3, 1000], dtype)
    for steps in (0, 1, 5):
        assert set(viz.ulp_distance((expected.view(bits_type(dtype)) + steps).view(dtype), expected)) == {steps}


def test_ulps_of_wider_special_and_integer_values():
    actual = np.float32([1, np.nan, np.nan, np.inf, np.inf, -np.inf, -0.0])
    expected = [1 + 2.0**-25, np.nan, 1, 1e300, 1, np.inf, 0]
    assert viz.ulp_distance(actual, expected).tolist() == [0.25, 0, np.inf, 0, np.inf, np.inf, 0]
    assert viz.ulp_distance(np.uint64([2**63 + 1, 0]), np.uint64([2**63, 3])).tolist() == [1, 3]
    with pytest.raises(ValueError, match="shape"):
        viz.ulps(np.ones(3), np.ones(4))


def test_one_wrong_element_among_a_million_shows():
    wrong = (right := np.ones((1000, 1000), "f4")).copy()
    wrong[617, 3] = np.nan
    ax = viz.ulps(wrong, right)
    assert "1 of 1,000,000 differ" in words(ax)
    assert (ax.images[0].get_array()[..., :3].sum(axis=2) == 0).sum() == 1
    assert "0 of 1 differ" in words(viz.ulps(np.float32(1), np.float32(1)))
    assert "empty" in words(viz.ulps(right[:0], right[:0]))


def test_the_axes_of_ulps_have_the_values_that_they_are_given():
    bases, result = np.linspace(0.9, 1.1, 129), np.ones((3, 129), "f4")
    ax = viz.ulps(result, result, columns=("base", bases))
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("base", "row")
    np.testing.assert_allclose([float(x.get_text()) for x in ax.get_xticklabels()], bases[ax.get_xticks()])
    with pytest.raises(ValueError, match="base has 129 values, but that axis of the results has 3"):
        viz.ulps(result, result, rows=("base", bases))


ROWS = (
    Measurement("matmul", str(TimedMatmul(1000, 1000, 1000)), 8, {"cuBLAS": 4, "other": 5}, 2),
    Measurement(
        "matmul", str(TimedMatmul(10, 10, 10, "float32", "NT", "naive", (1000,), (1000,))), 1, {"cuBLAS": 3}, 0.25
    ),
    Measurement("host time", "matmul", 9, {"torch": 12}),
)


@pytest.mark.parametrize(
    ("case", "operations", "size"),
    [
        (TimedMatmul(2, 3, 5, a_batch=(7, 1), b_batch=(11,)), 2 * 77 * 30, 2 * (7 * 10 + 11 * 15 + 77 * 6)),
        (TimedMatmul(2, 3, 5, "tf32", "TN", b_batch=(7,)), 2 * 7 * 30, 4 * (10 + 7 * 15 + 7 * 6)),
        (TimedMatmul(2, 3, 5, "int8"), 2 * 30, 10 + 15 + 4 * 6),
    ],
    ids=str,
)
def test_a_point_counts_each_array_once_in_its_own_type(case, operations, size):
    results = viz.Results((Measurement("matmul", str(case), 8, {"cuBLAS": 4}, 2),), "Some Card")
    ((ours, _),) = roofline_of(results).points
    assert (ours.operations, ours.bytes) == (operations, size)


def test_a_roofline_and_peers_have_the_measurements(tmp_path):
    save(tmp_path / "bench.json", "Some Card", ROWS)
    results = viz.Results.read(tmp_path / "bench.json")
    bandwidth, peaks, ((ours, theirs), _) = roofline_of(results)
    assert (bandwidth, peaks) == (pytest.approx(1.5), {"bfloat16": 500, "float32": 2})
    assert (ours, theirs) == (viz.Point("1000³ bfloat16", 2e9, 6e6, 8), viz.Point("cuBLAS", 2e9, 6e6, 4))
    assert roofline_of(results.where(case="bfloat16")).bandwidth == bandwidth
    ax = viz.roofline(results, [viz.Point("mine", 1e6, 1e5, 2)])
    assert ax.collections[-1].get_offsets().tolist() == [[10, 0.5]]
    assert "Some Card" in words(ax)
    ax.figure.canvas.draw()
    (caption,) = (text for text in ax.texts if "best rates that any kernel reached" in text.get_text())
    assert ax.figure.bbox.contains(*caption.get_window_extent().min)

    np.testing.assert_allclose(speeds_of(results)["other"], [0.8, math.nan, math.nan])
    assert [bar.get_width() for bar in viz.peers(results).containers[0]] == [0.5, 3, 12 / 9]
    assert "no matmul" in words(viz.roofline(results.where("host")))
    assert "no timings" in words(viz.peers(results.where("absent")))


@pytest.mark.parametrize("suite", measurements.SUITES)
def test_every_suite_has_saved_results_that_name_their_card(suite):
    results = viz.results(suite, live=False)
    assert results.rows
    assert results.label.startswith("NVIDIA")
    assert len(roofline_of(results).points) == len(results.rows) * (suite in ("matmul", "scaled"))


def test_no_saved_point_lies_above_its_roof():
    results = viz.results("matmul", live=False)
    bandwidth, peaks, pairs = roofline_of(results)
    for row, pair in zip(results.rows, pairs, strict=True):
        roof = min(peaks[TimedMatmul.parse(row.case).dtype], bandwidth * pair[0].intensity)
        assert max(point.teraflops for point in pair) <= roof * (1 + 1e-9)


def test_a_floor_lies_behind_our_bar_alone_and_is_explained():
    rows = [Measurement("gemv", "bound", 30, {"peer": 5}, 18), Measurement("gemv", "beaten", 10, {"peer": 20}, 12)]
    ax = viz.peers(viz.Results(tuple(rows), "Some Card"))
    (ours, _), _, (floor,) = ax.containers
    assert (floor.get_y(), floor.get_height(), floor.get_width()) == pytest.approx(
        (*ours.get_bbox().bounds[1::2], 5 / 18)
    )
    assert re.search("floor estimates our least time.*left out where we beat it.*peers need not keep", words(ax))


def test_results_are_measured_if_there_is_a_gpu(monkeypatch):
    monkeypatch.setattr(measurements, "why_no_gpu_suites", lambda: None)
    monkeypatch.setattr(measurements, "bench", lambda suites, path, *_, **__: save(path, f"{suites} Card", ROWS))
    results = viz.results.__wrapped__("matmul")
    assert (results.rows, results.label.partition(" on ")[0]) == (ROWS, "['matmul'] Card, measured here")
    monkeypatch.setattr(measurements, "why_no_gpu_suites", lambda: "no driver")
    with pytest.raises(wb.Unavailable, match="no driver"):
        viz.results.__wrapped__("matmul", live=True)


def test_a_sweep_names_what_varies():
    rows = [(wb.Blueprint(tile="mma", stages=stages), time) for stages, time in ((2, 9), (3, math.nan), (4, 7))]
    assert [name for name, _ in ranking_of([*rows, ("cuBLAS", 8)])] == ["stages=4", "cuBLAS", "stages=2"]
    assert [bar.get_width() for bar in viz.sweep(iter(rows)).patches] == [7, 9]
    assert "no finite result" in words(viz.sweep([]))


@pytest.mark.parametrize("shape", [(4096, 4096), (8, 4096)])
def test_the_bars_of_a_tuning_can_be_told_apart(shape):
    tuning = wb.tune(np.empty(shape, "f2"), np.empty((4096, 4096), "f2"), target="A10", progress=False)
    ax = viz.sweep(tuning, names={"the best": tuning.best})
    labels = [label.get_text() for label in ax.get_yticklabels()]
    assert labels[0] == "the best"
    assert "estimated by the cost model and not timed" in ax.get_xlabel()
    assert len(set(labels)) == len(labels) > 5
