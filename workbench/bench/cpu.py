"""Times the two CPU backends through the public calls. `scripts/peers` compares them with other simulators."""

import contextlib
import functools
import os
import subprocess
import sys
import tempfile
import timeit
import tracemalloc
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from workbench.bench.results import Measurement
from workbench.core.configs.split import FORMATS
from workbench.core.dtypes import BF16, F32, NDArray, short_name
from workbench.ops.api import algorithms, gemv_ordered, matmul
from workbench.runtime.backends import why_unavailable
from workbench.runtime.kernel import Kernel

TILE = 16  # of the tiled matmul in workloads.cu
_FAMILY = "ptx backend"


def time_spec() -> Iterator[Measurement]:
    random = np.random.default_rng(0)
    for n, k in ((256, 1024), (4096, 4096), (40960, 4096)):
        x, stored = random.standard_normal(k).astype(BF16), random.standard_normal(n * k, np.float32).astype(BF16)
        for layout, w in (("NK", stored.reshape(n, k).T), ("KN", stored.reshape(k, n))):
            case = f"gemv bf16 {n}x{k} {layout}, {w.nbytes / 1e6:,.1f} MB of weights"
            yield _time_and_peak(case, functools.partial(gemv_ordered, x, w), 9 if n == 256 else 2)
    a, b = random.standard_normal((2, 512, 512)).astype(BF16)
    for algorithm in algorithms():
        rows = a[:1] if algorithm.endswith("vecmat") else a
        dtype = F32 if algorithm in FORMATS else BF16
        case = f"matmul {algorithm} {short_name(dtype)} {len(rows)}x512x512"
        yield _time_and_peak(
            case, functools.partial(matmul, rows.astype(dtype), b.astype(dtype), algorithm=algorithm), 3
        )


def _time_and_peak(case: str, run: Callable[[], object], repeat: int) -> Measurement:
    microseconds = fastest(run, repeat)
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return Measurement("spec backend", f"{case}: {peak / 1e6:,.1f} MB more at peak", microseconds, {})


def why_no_ptx_suite() -> str | None:
    return why_unavailable("ptx") or (None if hasattr(os, "sched_setaffinity") else "timing on one core needs Linux")


def time_ptx() -> Iterator[Measurement]:
    with one_core():
        yield Measurement(_FAMILY, "tiled matmul 512^3", alone := fastest(tiled_matmul(512)), {})
        peers = {"unchecked": fastest(launch := tiled_matmul(128), 25)}
        for case, count in (("checked", False), ("checked and counted", True)):
            checked = fastest(functools.partial(launch, check=True, count=count), 25)
            yield Measurement(_FAMILY, f"tiled matmul 128^3, {case}", checked, peers)
        yield from _tensor_cores()
        yield Measurement(_FAMILY, "a one-block launch", fastest(tiled_matmul(TILE), 500), {"goal": 200})
        checked = fastest(functools.partial(tiled_matmul(512), check=True), 3)
    cores = len(os.sched_getaffinity(0))
    yield Measurement(_FAMILY, f"tiled matmul 512^3 on {cores} cores", fastest(tiled_matmul(512)), {"one core": alone})
    spread = fastest(functools.partial(tiled_matmul(512), check=True), 3)
    yield Measurement(_FAMILY, f"the same, checked, on {cores} cores", spread, {"one core": checked})
    script = f"from {__name__} import first_launch; first_launch()"
    with tempfile.TemporaryDirectory() as folder:
        caches = dict.fromkeys(("WORKBENCH_CACHE_DIR", "NUMBA_CACHE_DIR"), folder)
        process = functools.partial(subprocess.check_call, [sys.executable, "-c", script], env=os.environ | caches)
        for state, repeat in (("empty", 1), ("warm", 2)):
            case = f"a new process's first checked launch, with {state} caches"
            yield Measurement(_FAMILY, case, fastest(process, repeat), {"goal": 3e6})


def first_launch() -> None:
    _workload("scale_and_add").launch(4, 256, *np.ones((2, 1000), np.float32), 2.0, 1000)


def fastest(run: Callable[[], object], repeat: int = 5) -> float:
    """The least microseconds of several runs."""
    return 1e6 * min(timeit.repeat(run, number=1, repeat=repeat))


@contextlib.contextmanager
def one_core() -> Iterator[None]:
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def _workload(name: str) -> Kernel:
    return Kernel.from_cuda(Path(__file__).with_name("workloads.cu"), name)


def matrices(n: int) -> list[NDArray]:
    return list(np.random.default_rng(0).standard_normal((3, n, n), np.float32))


def tiled_matmul(n: int) -> Callable[..., object]:
    geometry = (n // TILE, n // TILE), (TILE, TILE)
    return functools.partial(_workload("tiled_matmul").launch, *geometry, *matrices(n), n, check=False)


def _tensor_cores() -> Iterator[Measurement]:
    count, x, out = 2**27, np.random.default_rng(0).uniform(-1, 1, 1024), np.empty(4096, np.float32)
    fma, mma = _workload("lane_fma"), _workload("warpgroup_mma")
    lanes = fastest(lambda: fma.launch(1, 128, x.astype(np.float32), out, count // 128, check=False))
    tiles = fastest(lambda: mma.launch(1, 128, x.astype(BF16).view(np.uint8), out, count // 64**2 // 16, check=False))
    yield Measurement(_FAMILY, "2^27 multiply-adds by bf16 wgmma", tiles, {"lanes' f32 fma": lanes})
    into_cells = functools.partial(_workload("tensor_memory_mma").launch, target="B200", check=False)
    cells = fastest(lambda: into_cells(1, 128, x.astype(BF16).view(np.uint8), count // 128 // 64 // 16))
    yield Measurement(_FAMILY, "the same by tcgen05.mma", cells, {"wgmma": tiles})
