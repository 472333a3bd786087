import json
import re

import numpy as np
import pytest
from IPython.display import display

import workbench as wb
from tests.viz.support import operands, tips, transpose, transposed
from workbench import viz

MARKUP = "<script>&"
KEPT_BY_AN_EXPORT = {"div", "pre", "b", "table", "tr", "td"}


@pytest.fixture
def shown(published):
    def show(thing):
        """The HTML of its outputs, with a word for each picture."""
        before = len(published)
        display(thing)
        outputs = list(published)[before:]
        assert outputs[0]["text/plain"] == repr(thing)
        assert set(re.findall(r"<(\w+)", "".join(x.get("text/html", "") for x in outputs))) <= KEPT_BY_AN_EXPORT
        return "".join(x.get("text/html", "PICTURE" * ("image/png" in x)) for x in outputs)

    return show


def test_objects_show_themselves(shown):
    a, b = operands(64, 64, 64, "f4")
    for thing in (
        wb.TiledLayout((2, 2), (2, 2)),
        wb.StageLayout((8, 8), (1, 2), itemsize=2),
        wb.plan_matmul(a, b, algorithm="simple_unit"),
        viz.hover(transposed(), "tile"),
    ):
        assert "PICTURE" in shown(thing)
    for plan in (wb.plan_gemv(a, b), wb.plan_powi(a, 2), wb.plan_matmul(a[:0], b), wb.plan_matmul(a[:, :0], b[:0])):
        assert plan.operation.operation in shown(plan)
    assert re.search(r"stages</td><td[^>]*><b>3<", shown(wb.Blueprint(stages=3)))
    assert re.search(r"<b>conflicts</b>.*background-color[^>]*>992<", shown(transposed()))
    assert "<table" not in shown(transposed(count=False, trace=False))


def test_a_debugger_shows_where_it_is(shown):
    with transpose.debug(1, 1000, *np.zeros((2, 32, 32), "f4"), PITCH=32) as debugger:
        assert "yet to start" in shown(debugger)
        debugger.to_barrier()
        assert "w.sync()" in shown(debugger)
        assert "PICTURE" in shown(debugger)


def test_source_and_names_are_escaped(shown):
    def kernel(w, x):
        x[w.lane] = len("<script>&")

    kernel.__name__ = MARKUP
    launch = wb.Kernel.from_spec(kernel).launch
    with pytest.raises(wb.KernelFault) as caught:
        launch(1, 32, np.zeros(4, "i4"))
    for thing in (caught.value, launch(1, 32, np.zeros(32, "i4"), count=True), wb.Blueprint(lhs_loader=kernel)):
        assert "&lt;script&gt;&amp;" in (html := shown(thing))
        assert MARKUP not in html


def test_hovering_names_the_traces_thread():
    page = viz.hover(transposed(), "tile", "y", warp=3, op="store")
    assert len(tips(page)) == 64
    assert [3, 5, 1, 1, 101, "tile[3, 5]: warp 3, lane 5"] in page.picture.maps[0]["patches"]
    left, right = (panel["box"] for panel in page.picture.maps)
    assert 0 < left[0] < left[0] + left[2] < 0.5 < right[0] < right[0] + right[2] < 1


def test_every_element_of_a_large_map_has_its_tip_and_names_stay_text():
    @wb.Kernel.from_spec
    def fill(w, x):
        for start in range(0, 8192, 1024):
            x[start + w.position] = 1

    page = viz.hover(fill.launch(1, 1024, np.zeros((64, 128), "f4"), trace=True), "x")
    assert (len(tips(page)), tips(page)[-1]) == (8192, "x[63, 127]: warp 31, lane 31")
    page.picture.maps[0]["patches"][0][-1] = "</script>"
    script = page.outputs()[-1].data["application/javascript"]
    assert "</script>" not in script
    assert json.loads(script.rpartition("(element, ")[2].removesuffix(");")) == page.picture.maps
