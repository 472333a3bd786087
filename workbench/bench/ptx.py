"""The ptx backend through `Kernel.launch`, beside compiled C, Oclgrind and Triton's interpreter."""

import contextlib
import ctypes
import functools
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from workbench.bench.results import Measurement
from workbench.core.dtypes import BF16, NDArray
from workbench.runtime.backends import why_unavailable
from workbench.runtime.kernel import Kernel

_FAMILY = "ptx backend"
_KERNELS = Path(__file__).with_name("kernels")
_TILE = 16


def why_not_timed() -> str | None:
    return why_unavailable("ptx") or (None if hasattr(os, "sched_setaffinity") else "timing on one core needs Linux")


def absent_peers() -> list[str]:
    programs = [name for name in ("gcc", "oclgrind-kernel") if not shutil.which(name)]
    return programs + [name for name in ("triton", "torch") if not importlib.util.find_spec(name)]


def time_ptx() -> Iterator[Measurement]:
    absent = absent_peers()
    with _one_core(), tempfile.TemporaryDirectory() as folder:
        alone = _fastest(tiled_matmul(512))
        if "gcc" not in absent:
            yield Measurement(_FAMILY, "tiled matmul 512^3", alone, {"gcc": _compiled(512, Path(folder))})
        if "oclgrind-kernel" not in absent:
            peers = {"Oclgrind": _oclgrind(128, Path(folder))}
            yield Measurement(_FAMILY, "tiled matmul 128^3", _fastest(tiled_matmul(128), 25), peers)
        yield from _sanitizer(Path(folder), "oclgrind-kernel" not in absent)
        yield _tensor_core()
        if not {"triton", "torch"} & set(absent):
            yield from _triton()
        yield Measurement(_FAMILY, "a one-block launch", _fastest(tiled_matmul(_TILE), 500), {"goal": 200})
    cores = len(os.sched_getaffinity(0))
    yield Measurement(_FAMILY, f"tiled matmul 512^3 on {cores} cores", _fastest(tiled_matmul(512)), {"one core": alone})
    command = [sys.executable, "-c", f"from {__name__} import tiled_matmul; tiled_matmul({_TILE})()"]
    first = _fastest(functools.partial(subprocess.check_call, command), 2)
    yield Measurement(_FAMILY, "a new process's first result", first, {"goal": 3e6})


def _fastest(run: Callable[[], object], repeat: int = 5) -> float:
    return 1e6 * min(timeit.repeat(run, number=1, repeat=repeat))


@contextlib.contextmanager
def _one_core() -> Iterator[None]:
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def _workload(name: str) -> Kernel:
    return Kernel.from_cuda(_KERNELS / "workloads.cu", name)


def _matrices(n: int) -> list[NDArray]:
    return list(np.random.default_rng(0).standard_normal((3, n, n), np.float32))


def tiled_matmul(n: int) -> Callable[..., object]:
    geometry = (n // _TILE, n // _TILE), (_TILE, _TILE)
    return functools.partial(_workload("tiled_matmul").launch, *geometry, *_matrices(n), n, check=False)


def _compiled(n: int, folder: Path) -> float:
    library = folder / "tiled_matmul.so"
    flags = ["-O2", "-shared", "-fPIC", *["-mfma"] * (os.uname().machine == "x86_64")]
    subprocess.check_call(["gcc", *flags, _KERNELS / "tiled_matmul.c", "-o", library])
    matrices = _matrices(n)
    return _fastest(lambda: ctypes.CDLL(str(library)).tiled_matmul(*(matrix.ctypes for matrix in matrices), n))


def _oclgrind(n: int, folder: Path, *flags: str) -> float:
    """Less its start, for which a single block stands."""
    return _oclgrind_process(n, folder, *flags) - _oclgrind_process(_TILE, folder, *flags)


def _oclgrind_process(n: int, folder: Path, *flags: str) -> float:
    buffers = f"<size={4 * n * n} float fill=1.5>\n" * 3
    script = f"tiled_matmul.cl\ntiled_matmul\n{n} {n} 1\n{_TILE} {_TILE} 1\n{buffers}<size=4 int> {n}\n"
    (folder / "launch.sim").write_text(script, "ascii")
    command = ["oclgrind-kernel", "--num-threads", "1", *flags, str(folder / "launch.sim")]
    return _fastest(functools.partial(subprocess.check_call, command, cwd=_KERNELS), 2)


def _sanitizer(folder: Path, oclgrind: bool) -> Iterator[Measurement]:
    launch = tiled_matmul(128)
    peers = {"unchecked": _fastest(launch, 25)}
    checked, counted = (_fastest(functools.partial(launch, check=True, count=count), 25) for count in (False, True))
    if oclgrind:
        peers["Oclgrind --data-races"] = _oclgrind(128, folder, "--data-races")
    yield Measurement(_FAMILY, "tiled matmul 128^3, checked", checked, peers)
    yield Measurement(_FAMILY, "tiled matmul 128^3, checked and counted", counted, peers)


def _tensor_core() -> Measurement:
    count, x, out = 2**27, np.random.default_rng(0).uniform(-1, 1, 1024), np.empty(4096, np.float32)
    fma, mma = _workload("lane_fma"), _workload("warpgroup_mma")
    lanes = _fastest(lambda: fma.launch(1, 128, x.astype(np.float32), out, count // 128, check=False))
    tiles = _fastest(lambda: mma.launch(1, 128, x.astype(BF16).view(np.uint8), out, count // 64**2 // 16, check=False))
    return Measurement(_FAMILY, "2^27 multiply-adds by bf16 wgmma", tiles, {"lanes' f32 fma": lanes})


def _triton() -> Iterator[Measurement]:
    from workbench.bench import triton_cases

    command = [sys.executable, "-m", triton_cases.__name__]
    interpreted = json.loads(subprocess.check_output(command, env=os.environ | {"TRITON_INTERPRET": "1"}))
    for name, function, grid, arrays, constexprs in triton_cases.cases():
        launch = functools.partial(Kernel.from_triton(function).launch, grid, *arrays, check=False, **constexprs)
        yield Measurement(_FAMILY, name, _fastest(launch), {"interpreter": interpreted[name]})
