"""Times GPU work by replaying CUDA graphs, which leaves out the host's cost. The tuner and the benchmarks both use it.

A graph's calls rotate over several sets of inputs, so that no call finds its operands in L2.
"""

import contextlib
from collections.abc import Callable, Sequence

from workbench.gpu.device import Gpu
from workbench.gpu.driver import checked

ROTATION_BYTES = 256 * 2**20  # several times any L2 cache
_MOST_SETS = 128
_REPLAY_MICROSECONDS = 500  # a graph lasts at least about this long, which hides the cost of starting it


def input_sets(bytes_per_set: int) -> int:
    """How many sets of inputs to rotate over."""
    return min(max(ROTATION_BYTES // bytes_per_set + 1, 2), _MOST_SETS)


def calls_per_graph(sets: int, estimate: float) -> int:
    """How many calls to put in a graph, if one takes about `estimate` microseconds."""
    return sets * max(1, round(_REPLAY_MICROSECONDS / (sets * estimate)))


def replay_times(gpu: Gpu, stream: int, replays: Sequence[Callable[[], object]], rounds: int) -> list[list[float]]:
    """The microseconds of each replay in each round, after one round to warm up. A replay launches on `stream`.

    The replays alternate, since a card's speed drifts as it warms.
    """
    with gpu.entered() as cu, contextlib.ExitStack() as cleanup:

        def mark() -> object:
            cleanup.callback(cu.cuEventDestroy, event := checked(cu.cuEventCreate(0)))
            checked(cu.cuEventRecord(event, stream))
            return event

        marks: list[list[tuple[object, object]]] = [[] for _ in replays]
        for _ in range(rounds + 1):
            for own, replay in zip(marks, replays, strict=True):
                start = mark()
                replay()
                own.append((start, mark()))
        gpu.wait_for(stream)
        return [[1000 * float(checked(cu.cuEventElapsedTime(*pair))) for pair in own[1:]] for own in marks]


def replay_microseconds(gpu: Gpu, enqueue: Callable[[int], None], rounds: int) -> float:
    """Captures what `enqueue(stream)` launches, and gives its least time, since other threads may delay a replay."""
    with gpu.entered() as cu, contextlib.ExitStack() as cleanup:
        stream = checked(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        cleanup.callback(cu.cuStreamDestroy, stream)
        checked(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))
        try:
            enqueue(int(stream))
        finally:
            captured = cu.cuStreamEndCapture(stream)
        cleanup.callback(cu.cuGraphDestroy, graph := checked(captured))
        cleanup.callback(cu.cuGraphExecDestroy, runnable := checked(cu.cuGraphInstantiate(graph, 0)))
        (times,) = replay_times(gpu, int(stream), [lambda: checked(cu.cuGraphLaunch(runnable, stream))], rounds)
        return min(times)
