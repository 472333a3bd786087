"""Timing on the GPU by graph replay, and on the host."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from workbench.bench.rotation import calls_per_graph

_capture_stream = functools.cache(torch.cuda.Stream)


def capture(call: Callable[[int], Any], sets: int, estimate: float) -> tuple[Any, int]:
    """A graph of calls over the input sets in turn, and their number. Outputs rotate too."""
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
    """Median microseconds per call. The contenders alternate, since a card's speed drifts as it warms."""
    graphs = {name: capture(call, sets, estimate) for name, call in calls.items()}
    marks: dict[str, list[tuple[Any, Any]]] = {name: [] for name in calls}
    for _ in range(replays + 1):
        for name, (graph, _) in graphs.items():
            start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            graph.replay()
            stop.record()
            marks[name].append((start, stop))
    torch.cuda.synchronize()
    return {
        name: 1000 * statistics.median(start.elapsed_time(stop) for start, stop in marks[name][1:]) / count
        for name, (_, count) in graphs.items()
    }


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
