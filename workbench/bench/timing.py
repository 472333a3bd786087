"""Times calls on torch tensors: on the GPU through `gpu/graphs.py`, and on the host."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from workbench.gpu.device import current_gpu
from workbench.gpu.driver import DEFAULT_STREAM
from workbench.gpu.graphs import calls_per_graph, replay_times

_capture_stream = functools.cache(torch.cuda.Stream)


def capture(call: Callable[[int], Any], sets: int, estimate: float) -> tuple[Any, int]:
    """A graph of calls that rotate over the input sets and their outputs, and the number of calls in it.

    torch has to do the capture, so that its allocator keeps the outputs' memory for the graph.
    """
    count = calls_per_graph(sets, estimate)
    graph, outputs, stream = torch.cuda.CUDAGraph(), [None] * sets, _capture_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        call(0)  # compiles, and lets libraries set themselves up for this stream
        graph.capture_begin()
        try:
            for number in range(count):
                outputs[number % sets] = None
                outputs[number % sets] = call(number % sets)
        finally:
            graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)
    return graph, count


def device_times(
    calls: Mapping[str, Callable[[int], Any]], sets: int, estimate: float, replays: int = 9
) -> dict[str, float]:
    """The median microseconds per call of each contender. `estimate` is a rough guess of that time."""
    torch.cuda.empty_cache()  # torch keeps the memory of earlier graphs, and cannot free it during a capture.
    graphs, counts = zip(*(capture(call, sets, estimate) for call in calls.values()), strict=True)
    stream = torch.cuda.current_stream().cuda_stream or DEFAULT_STREAM
    times = replay_times(current_gpu(), stream, [graph.replay for graph in graphs], replays)
    return {name: statistics.median(own) / count for name, own, count in zip(calls, times, counts, strict=True)}


def host_times(calls: Mapping[str, Callable[[], Any]], rounds: int = 15, count: int = 300) -> dict[str, float]:
    """Median microseconds that the calling thread spends on a call. A round is too short to fill the launch queue."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name, call in calls.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(count):
                call()
            times[name].append(1e6 * (time.perf_counter() - start) / count)
    return {name: statistics.median(samples[1:]) for name, samples in times.items()}
