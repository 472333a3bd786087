"""Seeded cases, and digests of what a GPU makes of them. To record them: `python -m tests.digests [path]`."""

import hashlib
import json
import sys
from pathlib import Path

import numpy as np

from tests.helpers import DATA
from workbench.core.dtypes import FLOATS, INTEGERS
from workbench.gpu.device import current_gpu
from workbench.ops.api import algorithms
from workbench.ops.gemv import GEMV_TYPES, WARPS, WIDTHS
from workbench.ops.matmul.blueprint import Blueprint
from workbench.ops.scaled import flattened
from workbench.runtime.backends import why_unavailable
from workbench.testing.cases import GemvCase, PowiCase, check_case
from workbench.testing.distances import comparable_bits
from workbench.testing.matmul_case import MatmulCase
from workbench.testing.scaled_case import ScaledCase, Scaling
from workbench.testing.values import EXPONENT_STYLES, FLOAT_STYLES, Random, View

RECORD = DATA / "gpu_digests.json"


def cycled(choices, number):
    return choices[number % len(choices)]


def pick(random, choices):
    return choices[random.randint(0, len(choices), dtype=np.int64)]


def pick_view(random, rank, *, writable=False):
    order = tuple(map(int, random.permutation(rank)))
    steps = tuple(pick(random, [1, 1, 1, 2, -1, 1 if writable else 0]) for _ in range(rank))
    return pick(random, [View(order), View(order, steps, pick(random, [0, 1, 8]), pick(random, [0, 1, 3, 4]))])


def gemv_case(number):
    random = Random(number)
    k, n = pick(random, [7, 38, 44, 64, 129, 256, 520]), pick(random, [3, 8, 17, 40])
    x_shape = (*pick(random, [(), (1,), (2,), (5,), (17,), (2, 3)]), k)
    return GemvCase(
        cycled(GEMV_TYPES, number).name,
        x_shape,
        (k, n),
        seed=number,
        style=cycled(FLOAT_STYLES, number),
        cancelling=pick(random, [True, True, False]),
        width=cycled([None, *WIDTHS], number),
        warps=pick(random, WARPS),
        x_view=pick_view(random, len(x_shape)),
        w_view=pick_view(random, 2),
        out_view=pick(random, [None, pick_view(random, len(x_shape), writable=True)]),
    )


def powi_case(number):
    random = Random(number)
    rows, columns = pick(random, [3, 8, 13]), pick(random, [16, 37, 72])
    shape, style = (rows, columns), cycled([*FLOAT_STYLES, "hardest"], number // len(FLOATS))
    exponent_shape = shape if style == "hardest" else pick(random, [shape, shape, None, (columns,), (rows, 1)])
    out_view = pick(random, [None, "in place", pick_view(random, 2, writable=True)])
    return PowiCase(
        cycled(FLOATS, number).name,
        pick(random, INTEGERS).name,
        shape,
        exponent_shape,
        seed=number,
        style=style,
        exponents=pick(random, EXPONENT_STYLES),
        precise=number < 48,
        x_view=pick_view(random, 2, writable=out_view == "in place"),
        exponent_view=pick_view(random, len(exponent_shape or ())),
        out_view=out_view,
    )


def matmul_case(number):
    layered, tuned = algorithms()[:9], algorithms()[9:13]
    random, algorithm = Random(number), cycled(layered if number < 27 else tuned, number)
    dtype = pick(random, ["bfloat16", "float16", "float32", "float64"][: 3 if algorithm.endswith("wgmma") else 4])
    m, n, k = pick(random, [1, 7, 40]), pick(random, [3, 24, 50]), pick(random, [38, 64, 200, 264])
    if algorithm == "compact":  # the cost model's choice of tile would decide the bits
        by_planes = {"tile": "mma", "tile_size": (16, 8, 16), "stage": (4, 1)} if number > 36 else {}
        algorithm = Blueprint(schedule="compact", **by_planes)
    return MatmulCase(
        dtype,
        dtype,
        (m, k),
        (k, n),
        algorithm,
        out_type=pick(random, [None, "float64" if dtype == "float64" else "float32"]),
        bias_type=pick(random, [None, dtype]),
        bias_shape=(n,),
        tf32=True,
        seed=number,
        style=cycled(FLOAT_STYLES, number),
        a_view=pick_view(random, 2),
        b_view=pick_view(random, 2),
    )


def auto_case(number):
    """`auto`'s bits follow the cost model. When a release changes its choices, record these again."""
    dtype, a_shape, b_shape = AUTO_PROBLEMS[number]
    return MatmulCase(
        dtype, dtype, a_shape, b_shape, tf32=number == 0, seed=number, b_view=View((1, 0)) if number == 1 else View()
    )


def split_case(number):
    random = Random(number)
    m, n, k = pick(random, [7, 40, 130]), pick(random, [3, 24, 50]), pick(random, [38, 64, 200, 264])
    return MatmulCase(
        "float32",
        "float32",
        (m, k),
        (k, n),
        "split_bf16" if number < len(FLOAT_STYLES) else "split_f16",
        bias_type=pick(random, [None, "float32"]),
        bias_shape=(n,),
        seed=number,
        style=cycled(FLOAT_STYLES, number),
        a_view=pick_view(random, 2),
        b_view=pick_view(random, 2),
    )


def scaled_case(number):
    random, (a_type, b_type) = Random(number), cycled(SCALED_TYPES, number)
    m, n, k = pick(random, [3, 16, 70]), pick(random, [24, 50, 136]), pick(random, [200, 384, 520])
    depth, lines = pick(random, [32, 128, k]), pick(random, [1, 1, 128])
    by_mma = Blueprint(schedule="scaled_mma", tile_size=(8, 16, 128), stage=(1, 2), slices=2, rhs_layout="col_major")
    return ScaledCase(
        a_type,
        b_type,
        (m, k),
        (k, n),
        by_mma if number % 2 else "scaled_wgmma",
        out_type=pick(random, ["float32", "bfloat16"]),
        bias_type=pick(random, [None, "float32"]),
        bias_shape=(n,),
        seed=number,
        style=pick(random, ["ordinary", *FLOAT_STYLES]),
        a_view=pick_view(random, 2),
        b_view=pick_view(random, 2),
        a_scaling=None if a_type.endswith("16") else Scaling((1, depth)),
        b_scaling=Scaling((depth, lines), pick(random, ["float32", "bfloat16"]), -2 if b_type == "int4" else None),
    )


SCALED_TYPES = [
    *(("float8_e4m3fn", "float8_e4m3fn"), ("float8_e5m2", "float8_e4m3fn"), ("int8", "int8"), ("bfloat16", "int4")),
    *(("float16", "int4"), ("bfloat16", "int8"), ("float16", "float8_e5m2")),
]
AUTO_PROBLEMS = [
    ("float32", (72, 264), (264, 136)),
    ("bfloat16", (4, 2048), (2048, 200)),
    ("float16", (200, 520), (520, 136)),
    ("bfloat16", (16, 8192), (8192, 16)),
    ("float16", (129, 67), (67, 75)),
    ("float32", (2, 1030), (1030, 96)),
    ("float32", (70, 600), (600, 90)),
    ("float64", (40, 300), (300, 50)),
    ("bfloat16", (2048, 17, 9), (2048, 9, 33)),
    ("float32", (500, 4, 4), (500, 4, 4)),
    ("float32", (520, 456), (456, 512)),
]
CASES = {f"gemv-{n}": gemv_case(n) for n in range(84)} | {f"powi-{n}": powi_case(n) for n in range(72)}
CASES |= {f"matmul-{n}": matmul_case(n) for n in range(45)}
CASES |= {f"auto-{n}": auto_case(n) for n in range(len(AUTO_PROBLEMS))}
CASES |= {f"split-{n}": split_case(n) for n in range(2 * len(FLOAT_STYLES))}
CASES |= {f"scaled-{n}": scaled_case(n) for n in range(4 * len(SCALED_TYPES))}


def digest(*arrays):
    hashed = hashlib.sha256()
    for array in flattened(*arrays) if arrays[1:] else arrays:
        if isinstance(array, int):
            hashed.update(str(array).encode())
        else:
            hashed.update(f"{array.dtype.name}{array.shape}".encode() + comparable_bits(array).tobytes())
    return hashed.hexdigest()[:16]


def digests_on_gpu(case):
    check_case(case, ["gpu"])
    _, result = next(case.results("gpu"))
    return {"inputs": digest(*case.arrays()), "result": digest(result)}


if __name__ == "__main__":
    if reason := why_unavailable("gpu"):
        sys.exit(f"Digests are recorded on a GPU, but {reason}.")
    path = Path(sys.argv[1]) if sys.argv[1:] else RECORD
    record = {"card": current_gpu().target.name, "cases": {name: digests_on_gpu(case) for name, case in CASES.items()}}
    path.write_text(json.dumps(record, indent=1) + "\n", "utf-8")
    print(f"Recorded {len(CASES)} cases on {record['card']} in {path}.")
