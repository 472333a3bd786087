"""Estimates in figures, tables and the explorers."""

import functools

import numpy as np
import pytest

import workbench as wb
from pytest_workbench import require
from tests.viz.support import click, transposed, words
from workbench import viz
from workbench.emulator.timing.card import as_card
from workbench.runtime.estimates import time_text

SOURCE = """template <int PAD> __global__ void turn(const float* x, float* y) {
  __shared__ float tile[32][32 + PAD];
  int at = 1024 * blockIdx.x + 32 * threadIdx.y + threadIdx.x;
  tile[threadIdx.y][threadIdx.x] = x[at];  // <i>load</i>
  __syncthreads();
  y[at] = 2 * tile[threadIdx.x][threadIdx.y];
}"""


@pytest.fixture(autouse=True)
def needs_a_compiler():
    require("ptx")


def launch(blocks):
    return blocks, (32, 32), np.zeros(1024 * blocks, "f4"), wb.Out(np.empty(1024 * blocks, "f4"))


@functools.cache
def estimate(pad=0, blocks=4096, target="H100"):
    return wb.Kernel.from_cuda(SOURCE, f"turn<{pad}>").estimate(*launch(blocks), target=target)


def test_the_pipeline_has_a_time_axis_on_which_a_load_takes_its_latency():
    card, one = as_card("H100"), estimate(1, 1)
    ax = viz.pipeline(one)
    assert ax.get_xlabel() == "estimated µs on H100"
    assert card.dram_latency / card.clock / 1000 < ax.get_xlim()[1] < one.microseconds - card.launch
    assert {"waits for global memory", "waits at a barrier"} < {text.get_text() for text in ax.get_legend().texts}
    for warp in range(32):
        own = one.spans[one.spans["warp"] == warp]
        assert own["start"][1:] == pytest.approx(own["stop"][:-1])
    assert viz.pipeline(one, microseconds=(0.1, 0.2)).get_xlim() == (0.1, 0.2)
    with pytest.raises(TypeError, match="microseconds= from an estimate"):
        viz.pipeline(transposed(), microseconds=(0, 1))


def test_a_roofline_places_estimates_under_the_cards_roofs():
    ax = viz.roofline({"plain": estimate(), "padded": estimate(1)})
    (intensity, slower), (_, faster) = ax.collections[0].get_offsets()
    assert (intensity, slower) == pytest.approx((1 / 8, 4096 * 1024 / estimate().microseconds / 1e6))
    assert slower < faster < intensity * as_card("H100").dram_read_bandwidth / 1000
    assert all(text in words(ax) for text in ("estimated for H100", "padded", "peak for f32: 67"))
    with pytest.raises(ValueError, match="H100 and H200"):
        viz.roofline({"a": estimate(), "b": estimate(target="H200")})


def test_a_sweep_of_estimates_says_that_they_are():
    ax = viz.sweep([("plain", estimate()), estimate(1)])
    assert [label.get_text() for label in ax.get_yticklabels()] == ["turn<1>", "plain"]
    assert "estimated for H100 and not timed" in ax.get_xlabel()


def test_an_estimates_table_keeps_source_as_text():
    html = estimate()._repr_html_()
    assert "&lt;i&gt;load" in html
    assert "<i>" not in html
    assert "turn&lt;0&gt;: an estimated" in html


def test_a_kernels_explorer_estimates_each_setting_at_full_size():
    kernel = wb.Kernel.from_cuda(SOURCE, "turn<0>")
    explorer = wb.explore_kernel(kernel, *launch(1), choices={"PAD": [0, 1, 2]}, full_size=launch(4096))
    explorer.set(PAD=1)
    assert explorer.estimate.microseconds == estimate(1).microseconds
    assert explorer.estimate.summary in explorer.page.html
    click(explorer, "Try every setting")
    assert all(f">{time_text(estimate(pad).microseconds)}<" in explorer.page.html for pad in (0, 2))


def test_the_matmuls_explorer_estimates_each_choice_or_says_why_not():
    explorer = wb.explore(2048, 2048, 2048, "bf16", algorithm="double_mma")
    swizzled = explorer.estimate
    assert swizzled.summary in explorer.page.html
    explorer.set(lhs_swizzle=0, rhs_swizzle=0)
    assert explorer.estimate.microseconds > 1.5 * swizzled.microseconds
    explorer.set(target="A100")
    assert explorer.estimate is None
    assert "workbench calibrate" in explorer.page.html
    assert explorer.page.picture
