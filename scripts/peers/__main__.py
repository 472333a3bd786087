"""Times the CPU backends beside other ways to run a kernel without a GPU: `python -m scripts.peers`.

The peers are Numba's CUDA simulator, Oclgrind, Triton's interpreter, and the same loops compiled by gcc.
"""

import ctypes
import functools
import importlib.util
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from rich.console import Console

import workbench as wb
from workbench.bench.cpu import TILE, fastest, matrices, one_core, tiled_matmul
from workbench.bench.results import Measurement, print_family
from workbench.core.dtypes import BF16

HERE = Path(__file__).parent
FAMILY = "CPU backends"


def output_of(script: str, *args: object, **environment: str) -> bytes:
    """A simulator is chosen by the environment when its library is imported, so it needs a process of its own."""
    return subprocess.check_output([sys.executable, HERE / script, *map(str, args)], env=os.environ | environment)


def numba_simulator(folder: Path) -> Iterator[Measurement]:
    def simulated(*args: object) -> float:
        return float(output_of("numba_simulator.py", *args, NUMBA_ENABLE_CUDASIM="1"))

    a, b = np.random.default_rng(0).standard_normal((2, 1024, 1024)).astype(BF16)
    ours = fastest(functools.partial(wb.gemv_ordered, a[0], b[:256].T), 9)
    yield Measurement(FAMILY, "spec gemv 256x1024", ours, {"Numba's simulator": simulated("gemv", 256, 1024)})
    scaled = simulated("matmul", 48, 48) * (512 / 48) ** 3
    for algorithm in ("double_unit", "double_mma"):
        ours = fastest(functools.partial(wb.matmul, a[:512, :512], b[:512, :512], algorithm=algorithm), 3)
        yield Measurement(FAMILY, f"spec {algorithm} 512^3", ours, {"Numba's simulator, scaled from 48^3": scaled})


def gcc(folder: Path) -> Iterator[Measurement]:
    library, operands = folder / "tiled_matmul.so", matrices(512)
    flags = ["-O2", "-shared", "-fPIC", *["-mfma"] * (os.uname().machine == "x86_64")]
    subprocess.check_call(["gcc", *flags, HERE / "tiled_matmul.c", "-o", library])
    compiled = fastest(lambda: ctypes.CDLL(str(library)).tiled_matmul(*(matrix.ctypes for matrix in operands), 512))
    yield Measurement(FAMILY, "ptx tiled matmul 512^3", fastest(tiled_matmul(512)), {"gcc": compiled})


def oclgrind(folder: Path) -> Iterator[Measurement]:
    def process(n: int, flags: list[str]) -> float:
        buffers = f"<size={4 * n * n} float fill=1.5>\n" * 3
        script = f"tiled_matmul.cl\ntiled_matmul\n{n} {n} 1\n{TILE} {TILE} 1\n{buffers}<size=4 int> {n}\n"
        (folder / "launch.sim").write_text(script, "ascii")
        command = ["oclgrind-kernel", "--num-threads", "1", *flags, str(folder / "launch.sim")]
        return fastest(functools.partial(subprocess.check_call, command, cwd=HERE), 2)

    for check, flags in ((False, []), (True, ["--data-races"])):
        ours = fastest(functools.partial(tiled_matmul(128), check=check), 25)
        theirs = process(128, flags) - process(TILE, flags)  # a launch of one block stands for its start-up
        yield Measurement(FAMILY, f"ptx tiled matmul 128^3, {check=}", ours, {"Oclgrind": theirs})


def triton_interpreter(folder: Path) -> Iterator[Measurement]:
    from scripts.peers.triton_interpreter import cases

    interpreted = json.loads(output_of("triton_interpreter.py", TRITON_INTERPRET="1"))
    for name, function, grid, arrays, constexprs in cases():
        launch = functools.partial(wb.Kernel.from_triton(function).launch, grid, *arrays, check=False, **constexprs)
        yield Measurement(FAMILY, f"ptx {name}", fastest(launch), {"Triton's interpreter": interpreted[name]})


def descriptors(folder: Path) -> Iterator[Measurement]:
    from scripts.peers.descriptors import pairs

    for (name, launches), check in itertools.product(pairs(), (False, True)):
        ours, pointers = (fastest(functools.partial(launch, check=check), 9) for launch in launches)
        yield Measurement(FAMILY, f"ptx {name} by descriptors, {check=}", ours, {"pointers": pointers})


def main() -> None:
    installed = {
        numba_simulator: True,
        gcc: shutil.which("gcc"),
        oclgrind: shutil.which("oclgrind-kernel"),
        triton_interpreter: all(map(importlib.util.find_spec, ("triton", "torch"))),
        descriptors: importlib.util.find_spec("triton"),
    }
    with one_core(), tempfile.TemporaryDirectory() as folder:
        print_family(Console(), [row for peer, found in installed.items() if found for row in peer(Path(folder))])
    if absent := [peer.__name__ for peer, found in installed.items() if not found]:
        print(f"Not installed, and so left out: {', '.join(absent)}.")


if __name__ == "__main__":
    main()
