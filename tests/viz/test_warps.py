from collections import Counter

import numpy as np
import pytest

import workbench as wb
from pytest_workbench import require
from tests.viz.support import operands, words
from workbench import viz
from workbench.viz.warps import INACTIVE, Span, sources_of, timeline_of


def test_shuffles_have_the_traces_sources():
    @wb.Kernel.from_spec
    def exchange(w):
        w.shuffle_xor(w.lane, 4)
        with w.where(w.lane < 8):
            w.shuffle(w.lane, w.plane)

    run = exchange.launch(2, 64, trace=True)
    assert sources_of(run, warp=1).tolist() == [[lane ^ 4 for lane in range(32)], [1] * 8 + [INACTIVE] * 24]
    every, bold = viz.shuffles(run, lane=5).collections[:2]
    assert len(every.get_segments()) == 32 + 7
    assert [segment[:, 0].tolist() for segment in bold.get_segments()] == [[1, 5], [0, 5]]
    assert "the first 1 of 2 shuffles" in words(viz.shuffles(run, most=1))


UNEVEN = """
__global__ void uneven(volatile float* x) {
  if (threadIdx.x < 32) for (int i = 0; i < 3; ++i) x[64 + 32 * i + threadIdx.x] = 1;
  __syncthreads();
  x[threadIdx.x];
}"""


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_a_warp_waits_for_the_last_to_arrive_in_whatever_order_they_ran(seed):
    require("ptx")
    run = wb.Kernel.from_cuda(UNEVEN).launch(1, 64, np.zeros(160, "f4"), trace=True, seed=seed)
    spans, barriers = timeline_of(run)
    assert spans == [
        *(Span(0, "global store", 0, 3), Span(0, "global load", 3, 4)),
        *(Span(1, "wait", 0, 3), Span(1, "global load", 3, 4)),
    ]
    assert sorted(barriers) == [(0, 3), (1, 3)]


def test_a_consumer_waits_for_an_mbarrier():
    @wb.Kernel.from_spec
    def hand_over(w, x):
        full = w.mbarrier(32)
        w.sync()

        def produce(w):
            x[w.lane] = 1
            x[32 + w.lane] = 1
            full.arrive()

        def consume(w):
            full.wait(0)
            x[w.lane]

        w.roles(consume, produce, by=w.plane)

    spans = timeline_of(hand_over.launch(1, 64, np.zeros(64, "f4"), trace=True)).spans
    assert spans[:2] == [Span(0, "wait", 0, 2), Span(0, "global load", 2, 3)]


def test_every_request_of_a_specialized_matmul_is_on_its_warps_line():
    run = viz.trace_cube(wb.plan_matmul(*operands(256, 256, 512, "f2"), algorithm="specialized_mma")).run
    accesses = run.trace[run.trace.space != ""]
    spans, busy = timeline_of(run).spans, Counter()
    for span in spans:
        busy[span.warp] += (span.stop - span.start) * (span.activity != "wait")
    assert busy == Counter(warp for warp, _ in set(zip(accesses.warp.tolist(), accesses.step.tolist(), strict=True)))
    copying, computing = ({span.warp for span in spans if word in span.activity} for word in ("copy", "compute"))
    assert max(copying) < min(computing)
    assert len(viz.pipeline(run).collections[0].get_paths()) == len(spans)


def test_a_figure_of_a_cut_trace_says_so():
    run = viz.trace_cube(wb.plan_matmul(*operands(1, 2, 8192, "f2"), algorithm="simple_vecmat")).run
    for figure in (viz.pipeline, viz.shuffles, viz.heat, viz.banks, viz.sectors):
        assert "k is cut to 1,024 of 8,192" in words(figure(run))
