import time

import pytest

from workbench.core import progress


def test_long_work_is_shown_with_an_estimate_and_short_work_is_not(monkeypatch, caplog):
    with progress.shown(progress.Task("brief")):
        pass
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    task = progress.Task("emulating k")
    task.start, task.done = task.start - 1200, 0.25
    with progress.shown(task), progress.shown(progress.Task("inner")):
        for _ in range(3000):
            time.sleep(0 if caplog.messages else 0.01)
    assert caplog.messages == ["workbench: emulating k: 25%, about 60 min left"]


def test_an_error_ends_the_display():
    with pytest.raises(KeyboardInterrupt), progress.shown(progress.Task("stopped")):
        raise KeyboardInterrupt
    assert not progress._showing.locked()
