"""The spec backend beside Numba's CUDA simulator, and how its time and memory grow."""

import functools
import os
import subprocess
import sys
import timeit
import tracemalloc
from collections.abc import Callable, Iterator

import numpy as np

from workbench.bench.results import Measurement
from workbench.core.dtypes import BF16
from workbench.ops.api import algorithms, gemv_ordered, matmul

_COMPARED = (256, 1024)
_SHAPES = (_COMPARED, (4096, 4096), (40960, 4096))
_SIMULATED_SIZE, _SIZE = 48, 512  # of a square product


def _simulated(kernel: str, n: int, k: int) -> float:
    command = [sys.executable, "-m", "workbench.bench.simulator", kernel, str(n), str(k)]
    return float(subprocess.check_output(command, env=os.environ | {"NUMBA_ENABLE_CUDASIM": "1"}))


def _time_and_peak(run: Callable[[], object], repeat: int) -> tuple[float, int]:
    seconds = min(timeit.repeat(run, number=1, repeat=repeat))
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return seconds, peak


def time_spec() -> Iterator[Measurement]:
    """The simulator runs the first shape; its time for the others is scaled by the work."""
    simulated = _simulated("gemv", *_COMPARED)
    random = np.random.default_rng(0)
    for n, k in _SHAPES:
        x, stored = random.standard_normal(k).astype(BF16), random.standard_normal(n * k, np.float32).astype(BF16)
        for layout, w in (("NK", stored.reshape(n, k).T), ("KN", stored.reshape(k, n))):
            seconds, peak = _time_and_peak(functools.partial(gemv_ordered, x, w), 9 if (n, k) == _COMPARED else 2)
            case = f"bf16 {n}x{k} {layout}: {w.nbytes / 1e6:,.1f} MB of weights, {peak / 1e6:,.1f} MB more at peak"
            peer = "simulator" if (n, k) == _COMPARED else "simulator, scaled"
            yield Measurement(
                "spec backend", case, 1e6 * seconds, {peer: simulated * n * k / np.prod(_COMPARED).item()}
            )


def time_spec_matmul() -> Iterator[Measurement]:
    """The simulator runs a smaller product, and its time is scaled by the multiply-adds."""
    each = _simulated("matmul", _SIMULATED_SIZE, _SIMULATED_SIZE) / _SIMULATED_SIZE**3
    a, b = np.random.default_rng(0).standard_normal((2, _SIZE, _SIZE)).astype(BF16)
    for algorithm in algorithms():
        rows = a[:1] if algorithm.endswith("vecmat") else a
        seconds, peak = _time_and_peak(functools.partial(matmul, rows, b, algorithm=algorithm), 3)
        case = f"{algorithm} bf16 {len(rows)}x{_SIZE}x{_SIZE}: {peak / 1e6:,.1f} MB at peak"
        yield Measurement("spec backend, matmul", case, 1e6 * seconds, {"simulator, scaled": each * rows.size * _SIZE})
