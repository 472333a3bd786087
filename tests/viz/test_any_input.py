import matplotlib as mpl
import numpy as np
import pytest
from matplotlib.figure import Figure

import workbench as wb
from tests.viz.support import idle, transposed, words
from workbench import viz

OF_A_TRACE = {
    "lanes": lambda run, **options: viz.lanes(run, "x", **options),
    "cube_order": lambda run, **options: viz.cube_order(run, "x", **options),
    **{figure.__name__: figure for figure in (viz.banks, viz.sectors, viz.shuffles, viz.pipeline)},
}
each_figure = pytest.mark.parametrize("figure", OF_A_TRACE.values(), ids=OF_A_TRACE)


@each_figure
def test_an_empty_trace_is_put_into_words(figure):
    ax = Figure().subplots()
    assert figure(idle.launch(1, 32, np.zeros(4, "f4"), trace=True), ax=ax) is ax
    assert "trace" in words(ax)
    assert not ax.axison


@each_figure
def test_what_is_missing_is_named(figure):
    with pytest.raises(ValueError, match="trace=True"):
        figure(transposed(trace=False))
    with pytest.raises(TypeError, match="needs one Run"):
        figure([transposed()] * 2)
    with pytest.raises(TypeError, match="ax is a Figure"):
        figure(transposed(), ax=Figure())


def test_wrong_filters_are_errors():
    run = transposed(count=False)
    with pytest.raises(ValueError, match=r"no array 'z'.* It has: .*tile"):
        viz.banks(run, "z")
    with pytest.raises(ValueError, match="op='read'"):
        viz.sectors(run, op="read")
    with pytest.raises(TypeError, match="block must be an integer"):
        viz.pipeline(run, block=(0, 0))
    with pytest.raises(TypeError, match=r"no keyword plane.* block, warp"):
        viz.lanes(run, "x", plane=0)
    with pytest.raises(ValueError, match="count=True"):
        viz.heat(run)


def test_dollars_are_no_formulas_and_the_users_settings_stay():
    def kernel(w, x):
        x[w.lane] = 1  # $\frac{ $

    kernel.__name__, before = "$^$", dict(mpl.rcParams)
    ax = viz.heat(wb.Kernel.from_spec(kernel).launch(1, 32, np.zeros(32, "f4"), count=True))
    ax.figure.canvas.draw()
    assert "frac" in words(ax)
    viz.sweep([("$^$", 1), ("$_$", 2)]).figure.canvas.draw()
    assert dict(mpl.rcParams) == before
