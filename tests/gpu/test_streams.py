import pytest

import workbench as wb
from tests.tensors import DEVICE, NEEDS_CUDA, assert_holds, cancelling, to_host, torch

pytestmark = NEEDS_CUDA

UNUSED_TILING = wb.GemvTiling(rows=5, columns=1, row_planes=1, column_planes=1, loader_planes=1, depth=192, stages=4)


@pytest.mark.parametrize("replayed", [True, False])
def test_work_goes_on_the_current_stream(replayed):
    x, ones = (torch.ones(shape, dtype=torch.bfloat16, device=DEVICE) for shape in ((8, 1024), (1024,)))
    wb.gemv_ordered(x, ones)
    torch.cuda.synchronize()
    results = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(100):
            call = wb.gemv_ordered if replayed else wb.plan_gemv(x, ones)
            x.zero_()
            torch.cuda._sleep(2_000_000)
            x.fill_(1)
            results.append(call(x, ones))
    torch.cuda.synchronize()
    assert torch.stack(results).tolist() == [[1024] * 8] * 100


def test_calls_do_not_wait_for_the_gpu():
    x, w = cancelling(1, 256, 256, k_major=False)

    def calls():
        wb.gemv_ordered(x, w)
        wb.plan_gemv(x, w, warps=4)(x, w)  # not a replay, and with scratch
        wb.powi(x, 3)

    calls()  # loading a kernel may wait
    torch.cuda.synchronize()
    torch.cuda._sleep(2_000_000_000)
    calls()
    assert not torch.cuda.current_stream().query()
    torch.cuda.synchronize()


@pytest.mark.parametrize(
    ("options", "warm", "launches"),
    [({}, True, 1), ({"blueprint": wb.GemvBlueprint(8, tiling=UNUSED_TILING)}, False, 1), ({"warps": 4}, True, 2)],
    ids=["replayed", "first ever", "scratch"],
)
def test_capture_in_a_graph(options, warm, launches):
    x, w = cancelling(2, 512, 96, k_major=False)
    plan = wb.plan_gemv(x, w, **options)
    assert len(plan.launches) == launches
    if warm:
        wb.powi(plan(x, w), 3)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        product = plan(x, w)
        cubes = wb.powi(product, 3)
    for seed in (1, 2):
        for operand, values in zip((x, w), cancelling(2, 512, 96, seed=seed), strict=True):
            operand.copy_(values)
        graph.replay()
        expected = wb.gemv_ordered(to_host(x), to_host(w))
        assert_holds(product, expected)
        assert_holds(cubes, wb.powi(expected, 3))
