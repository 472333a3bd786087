"""Random accesses by one warp, and what Nsight Compute counts. To record: `python -m tests.access_patterns [path]`."""

import csv
import functools
import json
import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np

import workbench as wb
from tests.helpers import DATA, ROOT

RECORD = DATA / "access_patterns.json"
SOURCE = ROOT / "tests" / "kernels" / "accesses.cu"
BYTES = 8192
METRICS = {
    "shared_load_wavefronts": "l1tex__data_pipe_lsu_wavefronts_mem_shared_op_ld.sum",
    "shared_store_wavefronts": "l1tex__data_pipe_lsu_wavefronts_mem_shared_op_st.sum",
    "shared_load_bank_conflicts": "l1tex__data_bank_conflicts_pipe_lsu_mem_shared_op_ld.sum",
    "shared_store_bank_conflicts": "l1tex__data_bank_conflicts_pipe_lsu_mem_shared_op_st.sum",
    "global_load_requests": "l1tex__t_requests_pipe_lsu_mem_global_op_ld.sum",
    "global_load_sectors": "l1tex__t_sectors_pipe_lsu_mem_global_op_ld.sum",
    "global_store_requests": "l1tex__t_requests_pipe_lsu_mem_global_op_st.sum",
    "global_store_sectors": "l1tex__t_sectors_pipe_lsu_mem_global_op_st.sum",
    "global_atomic_requests": "l1tex__t_requests_pipe_lsu_mem_global_op_atom.sum",
    "global_atomic_sectors": "l1tex__t_sectors_pipe_lsu_mem_global_op_atom.sum",
}
KERNELS = [
    *(
        f"{space}_{op}_{width}"
        for space in ("shared", "global")
        for op in ("load", "store")
        for width in (1, 2, 4, 8, 16)
    ),
    *(f"{op}_{form}_16" for op in ("ldmatrix", "stmatrix") for form in ("x1", "x2", "x4", "transposed")),
    *("copy_4", "copy_8", "copy_16", "global_atomic_4"),
]


def draw(generator):
    """A kernel's name, the active lanes, and each lane's offset. Lanes often share addresses, as in real kernels."""
    name = generator.choice(
        KERNELS + ["shared_load_8", "shared_load_16"] * 8 + ["shared_store_8", "shared_store_16"] * 2
    )
    width, lane = int(name.rpartition("_")[2]), np.arange(32)
    ignored = generator.choice([0, 0, 0, 1, 2, 3, generator.randrange(32)])
    slots = generator.choice([
        lambda: np.array([generator.randrange(generator.choice([4, 32, 512])) for _ in lane]),
        lambda: lane * generator.choice([1, 1, 2, 3, 4, 8, 9, 16, 32, 33]) + generator.randrange(9),
        lambda: lane % (rows := generator.choice([2, 4, 8, 16])) * generator.choice([8, 9, 16, 17]) + lane // rows,
        lambda: np.array(generator.sample(range(32), 32)),
    ])()[lane & ~ignored]  # fmt: skip
    if generator.random() < 0.15:
        slots[generator.randrange(32)] += generator.randrange(1, 17)
    some = generator.getrandbits(32)
    masks = [
        some,
        some & generator.getrandbits(32),
        2 ** generator.randrange(1, 32) - 1,
        0xFF << 8 * (some % 4),
        0x55555555,
    ]
    active = 2**32 - 1 if "matrix" in name or generator.random() < 0.5 else generator.choice(masks) or 1
    return {"kernel": name, "active": active, "offsets": (slots * width % BYTES).tolist()}


@functools.cache
def kernel(name):
    return wb.Kernel.from_cuda(SOURCE, name)


def launch(pattern, **options):
    offsets = np.array(pattern["offsets"], "u4").tobytes()
    return kernel(pattern["kernel"]).launch(1, 32, offsets, pattern["active"], np.zeros(BYTES, "u1"), **options)


def record(path):
    from workbench.gpu.device import current_gpu

    command = ["ncu", "--clock-control=none", "--csv", "--page=raw", "--print-units=base", "--metrics"]
    command += [",".join(METRICS.values()), sys.executable, "-m", __spec__.name, "--launch"]
    output = subprocess.check_output(command, text=True).splitlines()
    _, *rows = csv.DictReader(line for line in output if line.startswith('"'))
    lines = []
    for pattern, row in zip(patterns(), rows, strict=True):
        counts = {name: int(row[metric].replace(",", "")) for name, metric in METRICS.items()}
        lines.append(json.dumps(pattern | {"counters": {name: n for name, n in counts.items() if n}}, separators=",:"))
    version = re.search(r"Version (\S+)", subprocess.check_output(["ncu", "--version"], text=True))[1]
    about = json.dumps(f"Nsight Compute {version} on {current_gpu().target.name}")
    path.write_text(f'{{"recorded": {about}, "patterns": [\n' + ",\n".join(lines) + "\n]}\n", "utf-8")


def patterns():
    generator = random.Random(0)
    return [draw(generator) for _ in range(700)]


if __name__ == "__main__":
    if sys.argv[1:] == ["--launch"]:
        for each in patterns():
            launch(each, backend="gpu")
    else:
        record(Path(sys.argv[1]) if sys.argv[1:] else RECORD)
