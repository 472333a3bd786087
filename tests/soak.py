"""`make soak`: memory over many launches and kernels, and cold or damaged caches. test_soak.py has short forms."""

import contextlib
import gc
import os
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import workbench as wb
from tests.helpers import ROOT

ADD = """__global__ void add_{0}(float* x) {{
  __shared__ float tile[32];
  tile[threadIdx.x] = x[threadIdx.x];
  __syncthreads();
  x[threadIdx.x] = tile[31 - threadIdx.x] + {0};
}}"""
ADD_IN_SPEC = "def add_{0}(w, x):\n    x[w.lane] = w.shuffle(x[w.lane], 31 - w.lane) + np.float32({0})"
LANES = np.arange(32, dtype="f4")
WORKERS = 4
GROWTH = 2**21  # bytes, over the second half of a run


def kernels_that_add(number):
    exec(ADD_IN_SPEC.format(number), names := {"np": np})
    return wb.Kernel.from_cuda(ADD.format(number)), wb.Kernel.from_spec(names[f"add_{number}"])


def check(kernel, number, **options):
    kernel.launch(1, 32, x := LANES.copy(), **options)
    assert x.tolist() == (LANES[::-1] + number).tolist()


def small_launches():
    """One a step, of every kind in turn."""
    kernels = kernels_that_add(1)
    while True:
        for kernel in kernels:
            for options in ({}, {"check": False}, {"count": True, "trace": True}):
                yield check(kernel, 1, **options)
            with contextlib.suppress(wb.KernelFault):
                kernel.launch(1, 32, LANES[:31].copy())
                raise AssertionError("the overrun went unnoticed")
            yield
        for backend in ("spec", "ptx"):
            assert wb.powi(LANES, 2, backend=backend)[31] == 961
            yield


def distinct_kernels():
    """A new CUDA kernel and a new spec kernel a step, launched and dropped."""
    for number in range(sys.maxsize):
        yield [check(kernel, number) for kernel in kernels_that_add(number)]


def by_quarter(steps, count, measure):
    readings = []
    for _ in range(4):
        for _ in range(count // 4):
            next(steps)
        gc.collect()
        readings.append(measure())
    return readings


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def in_threads(work):
    """`work` takes a thread's number. They start together."""
    start = threading.Barrier(WORKERS)
    with ThreadPoolExecutor(WORKERS) as pool:
        list(pool.map(lambda number: (start.wait(), work(number)), range(WORKERS)))


def in_processes(work, folder, count=WORKERS):
    """Each runs the function `work` of this module in threads, with both caches in `folder`."""
    caches = {"WORKBENCH_CACHE_DIR": f"{folder}/compiler", "NUMBA_CACHE_DIR": f"{folder}/numba"}
    command = [sys.executable, "-c", f"from tests import soak; soak.in_threads(soak.{work})"]
    processes = [subprocess.Popen(command, cwd=ROOT, env=os.environ | caches) for _ in range(count)]
    assert [process.wait() for process in processes] == [0] * count


def share_caches(work, folder):
    """Cold, then warm, then truncated. Gives the number of entries."""

    def entries():
        return {path: path.stat() for path in Path(folder).rglob("*.zip")}

    in_processes(work, folder)
    cold = entries()
    assert {path.relative_to(folder).parts[0] for path in cold} == {"compiler", "numba"}
    in_processes(work, folder, 1)
    assert {path: stat.st_ino for path, stat in entries().items()} == {path: x.st_ino for path, x in cold.items()}
    for path, stat in cold.items():
        os.truncate(path, stat.st_size // 2)
    in_processes(work, folder, 1)
    assert entries().keys() == cold.keys()
    assert all(stat.st_size > cold[path].st_size // 2 for path, stat in entries().items())
    return len(cold)


def little_work(thread):
    """Each process and thread starts with another signature of one native function."""
    from workbench.emulator.machine.memory import scatter

    assert f"add_{thread % 2}" in kernels_that_add(thread % 2)[0].ptx
    for dtype in np.roll(["u1", "f8"], thread + os.getpid()):
        scatter(np.array([(cell := np.zeros(1, dtype)).ctypes.data]), np.full((1, 1), 7, dtype))
        assert cell[0] == 7


def whole_work(thread):
    for kernel in kernels_that_add(thread % 2):
        check(kernel, thread % 2)
    for backend in ("spec", "ptx"):
        assert wb.powi(LANES.astype(["f4", "f8"][thread % 2]), 2, backend=backend)[31] == 961


def main():
    with tempfile.TemporaryDirectory() as folder:
        os.environ["WORKBENCH_CACHE_DIR"] = f"{folder}/own"
        for steps, count in ((small_launches, 100_000), (distinct_kernels, 500)):
            readings = by_quarter(steps(), count, resident_bytes)
            print(f"{count:,} {steps.__name__}: MiB by quarter", *(f"{x / 2**20:.1f}" for x in readings), flush=True)
            assert readings[3] - readings[1] < GROWTH
        count = share_caches("whole_work", f"{folder}/shared")
        print(f"{WORKERS} processes of {WORKERS} threads shared {count} entries: cold, warm and truncated")


if __name__ == "__main__":
    main()
