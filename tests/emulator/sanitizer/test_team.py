"""A checked launch that is spread over host threads gives what it gives on one, and starts again only if it must."""

import functools
import os

import numpy as np
import pytest

import workbench as wb
from workbench.emulator.ptx import executor, worker
from workbench.emulator.sanitizer import observe

BLOCKS, THREADS = 48, 128
TEXT = """
__global__ void scale(int* x, int* y, int from, int to, int value) {
  const int own = blockIdx.x * blockDim.x + threadIdx.x;
  x[own] *= 3;
  y[own] = x[own] + 1;
  if (own == from) value ? x[to] = value : y[own] = x[to];
}
__global__ void decay(float** arrays) {
  for (int i = threadIdx.x; i < 8192; i += blockDim.x) arrays[blockIdx.x][i] *= 0.5f;
}"""


@functools.cache
def kernel(name):
    return wb.Kernel.from_cuda(TEXT, name)


@pytest.fixture
def teams(monkeypatch):
    """Spreads even a short launch over four threads. Gives the team of each attempt."""
    made, make = [], observe.Team
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4), raising=False)
    monkeypatch.setattr(worker, "FUEL", 1000)
    monkeypatch.setattr(executor, "_STEPS_FOR_A_THREAD", 100)
    monkeypatch.setattr(observe, "Team", lambda *args, **keywords: made.append(make(*args, **keywords)) or made[-1])
    return made


def scale(*fault, **options):
    x, y = np.arange(BLOCKS * THREADS, dtype="i4"), np.empty(BLOCKS * THREADS + 1, "i4")
    try:
        return kernel("scale").launch(BLOCKS, THREADS, x, wb.Out(y), *fault, **options), x, y
    except wb.KernelFault as error:
        return str(error), x, y


def test_independent_blocks_run_once_and_define_what_they_write(teams):
    run, x, y = scale(-1, 0, 0)
    assert [len(team.helpers) for team in teams] == [3]
    assert (x.tolist(), y[:-1].tolist()) == ([*range(0, 3 * len(x), 3)], (x + 1).tolist())
    assert run.seen.in_any_order
    kernel("scale").launch(BLOCKS, THREADS, y, x, -1, 0, 0)
    with pytest.raises(wb.KernelFault, match="uninitialized"):
        kernel("scale").launch(1, 1, y[-1:], x, -1, 0, 0)


@pytest.mark.parametrize(
    "fault",
    [(6000, 5, 0), (5, 6000, 0), (6000, 3000, 7), (3000, 6000, 7), (6000, 5900, 7), (6000, 10**5, 7)],
    ids=["reads early", "reads late", "writes early", "writes late", "within one share", "out of bounds"],
)
def test_a_fault_is_reported_as_on_one_thread(teams, monkeypatch, fault):
    report, x, y = scale(*fault)
    assert teams[0].helpers
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: [0])
    alone = scale(*fault)
    assert (report, x.tolist(), y.tolist()) == (alone[0], alone[1].tolist(), alone[2].tolist())
    assert report.startswith(("race", "out_of_bounds"))


def test_arrays_that_are_updated_in_place_need_no_second_start(teams):
    arrays = [np.ones(8192, "f4") for _ in range(6)]
    kernel("decay").launch(len(arrays), THREADS, arrays)
    assert (len(teams), np.unique(arrays).tolist()) == (1, [0.5])


def test_a_grid_past_the_sanitizers_limit_is_refused_before_it_runs():
    with pytest.raises(wb.Unavailable, match=r"follows up to [\d,]+ of these blocks.*blocks="):
        kernel("scale").launch(2**30, 32, x := np.ones(32, "i4"), x, -1, 0, 0)
    assert x.tolist() == [1] * 32
