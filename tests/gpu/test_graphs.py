"""The graph timer, against a stand-in for the driver whose clock the replays advance."""

import contextlib
from types import SimpleNamespace
from unittest.mock import Mock

from workbench.gpu import graphs


def test_replays_alternate_and_the_first_round_only_warms_up(monkeypatch):
    milliseconds = []
    cu = SimpleNamespace(
        cuEventCreate=lambda flags: [],
        cuEventRecord=lambda event, stream: event.append(sum(milliseconds)),
        cuEventElapsedTime=lambda start, stop: stop[0] - start[0],
        cuEventDestroy=Mock(),
    )
    monkeypatch.setattr(graphs, "checked", lambda result: result)
    gpu, durations = Mock(entered=lambda: contextlib.nullcontext(cu)), iter([90, 80, 1, 2, 3, 4])
    replays = [lambda: milliseconds.append(next(durations))] * 2
    assert graphs.replay_times(gpu, 7, replays, rounds=2) == [[1000, 3000], [2000, 4000]]
    gpu.wait_for.assert_called_once_with(7)
    assert cu.cuEventDestroy.call_count == 12
