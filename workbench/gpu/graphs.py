"""Timing launches by the replay of a graph, which leaves out the host's cost."""

import contextlib
from collections.abc import Callable
from itertools import pairwise

from workbench.gpu.device import Gpu
from workbench.gpu.driver import checked


def replay_microseconds(gpu: Gpu, enqueue: Callable[[int], None], replays: int) -> float:
    """The least time of what `enqueue(stream)` launches: another thread may hold this one up between replays."""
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
        marks = [checked(cu.cuEventCreate(0)) for _ in range(replays + 1)]
        for mark in marks:
            cleanup.callback(cu.cuEventDestroy, mark)
            checked(cu.cuGraphLaunch(runnable, stream))
            checked(cu.cuEventRecord(mark, stream))
        gpu.wait_for(int(stream))
        return 1000 * min(float(checked(cu.cuEventElapsedTime(*pair))) for pair in pairwise(marks))
