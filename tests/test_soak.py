"""Short forms of `make soak`. They count Python's objects, which is steadier than the size of the process."""

import gc
import os
import subprocess
import sys

from tests import soak
from tests.helpers import ROOT


def test_launches_leave_nothing_behind():
    readings = soak.by_quarter(soak.small_launches(), 400, lambda: len(gc.get_objects()))
    assert readings[3] - readings[1] < 100  # over 200 launches


def test_a_kernel_that_is_dropped_is_freed():
    def ours():
        return sum(str(type(x).__module__).startswith("workbench.") for x in gc.get_objects())

    readings = soak.by_quarter(soak.distinct_kernels(), 12, ours)
    assert readings[3] <= readings[1]


def test_processes_and_threads_share_cold_and_truncated_caches(tmp_path):
    assert soak.share_caches("little_work", tmp_path) >= 4


def test_threads_share_a_new_kernel():
    kernels = soak.kernels_that_add(1)
    soak.in_threads(lambda _: [soak.check(kernel, 1) for kernel in kernels * 10])


def test_native_code_runs_where_no_folder_can_hold_it(tmp_path):
    (blocked := tmp_path / "cache").write_text("a file is in the way, which stops the superuser too")
    environment = os.environ | dict.fromkeys(("WORKBENCH_CACHE_DIR", "NUMBA_CACHE_DIR"), str(blocked))
    command = [sys.executable, "-c", "from tests import soak; soak.little_work(0)"]
    assert subprocess.run(command, cwd=ROOT, env=environment).returncode == 0
