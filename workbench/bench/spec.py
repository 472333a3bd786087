"""The spec backend beside Numba's CUDA simulator, and how its time and memory grow."""

import functools
import os
import subprocess
import sys
import timeit
import tracemalloc
from collections.abc import Iterator

import numpy as np

from workbench.bench.results import Measurement
from workbench.ops import gemv_ordered
from workbench.plan.dtypes import BF16

_COMPARED = (256, 1024)
_SHAPES = (_COMPARED, (4096, 4096), (40960, 4096))


def time_spec() -> Iterator[Measurement]:
    """The simulator runs the first shape; its time for the others is scaled by the work."""
    command = [sys.executable, "-m", "workbench.bench.simulator", *map(str, _COMPARED)]
    simulated = float(subprocess.check_output(command, env=os.environ | {"NUMBA_ENABLE_CUDASIM": "1"}))
    random = np.random.default_rng(0)
    for n, k in _SHAPES:
        x, stored = random.standard_normal(k).astype(BF16), random.standard_normal(n * k, np.float32).astype(BF16)
        for layout, w in (("NK", stored.reshape(n, k).T), ("KN", stored.reshape(k, n))):
            run = functools.partial(gemv_ordered, x, w)
            seconds = min(timeit.repeat(run, number=1, repeat=9 if (n, k) == _COMPARED else 2))
            tracemalloc.start()
            run()
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            case = f"bf16 {n}x{k} {layout}: {w.nbytes / 1e6:,.1f} MB of weights, {peak / 1e6:,.1f} MB more at peak"
            peer = "simulator" if (n, k) == _COMPARED else "simulator, scaled"
            yield Measurement(
                "spec backend", case, 1e6 * seconds, {peer: simulated * n * k / np.prod(_COMPARED).item()}
            )
