"""Modules outlast the graphs that use them, and memory the streams that read it."""

import gc

import pytest

import workbench as wb

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu


def adding(step):
    return wb.Kernel.from_cuda(f"__global__ void k(int** rows) {{ rows[blockIdx.x][threadIdx.x] += {step}; }}")


@pytest.mark.parametrize("as_list", [False, True])
def test_a_graph_keeps_its_module(as_list):
    x, graph, kernel, dropped = (
        torch.zeros(2, 32, dtype=torch.int32, device="cuda"),
        torch.cuda.CUDAGraph(),
        adding(1),
        adding(2),
    )
    rows = [*x] if as_list else torch.tensor([row.data_ptr() for row in x], device="cuda")
    kernel.launch(2, 32, rows)
    dropped.launch(2, 32, rows)
    with torch.cuda.graph(graph):
        kernel.launch(2, 32, rows)
        del kernel, dropped
        gc.collect()
    others = [adding(1000 + step) for step in range(6)]
    for other in others:
        other.launch(1, 32, [torch.zeros_like(x)])
    for _ in range(3):
        graph.replay()
    assert set(x.flatten().tolist()) == {6}


class Foreign:
    """An array of a library that we do not know, so that results are our own device arrays."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def test_a_result_is_freed_after_its_consumers_work():
    twos, threes, side = (
        torch.full((2**20,), 2.0, device="cuda"),
        torch.full((2**20,), 3.0, device="cuda"),
        torch.cuda.Stream(),
    )
    with torch.cuda.stream(side):
        torch.ones(2**20, device="cuda").clone()  # Loading a kernel, or taking new memory, would wait for the device.
        torch.cuda._sleep(1)
    result = wb.powi(Foreign(twos), 2)
    with torch.cuda.stream(side):
        consumed = torch.from_dlpack(result)
        torch.cuda._sleep(500_000_000)
        copy = consumed.clone()
    del result, consumed
    later = [wb.powi(Foreign(threes), 2) for _ in range(4)]
    torch.cuda.synchronize()
    assert (copy == 4).all()
    assert (torch.from_dlpack(later[0]) == 9).all()
