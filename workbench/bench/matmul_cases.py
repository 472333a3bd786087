"""The benchmark cases of the matmul: fixed families, and seeded random shapes that nothing was tuned on."""

import itertools
import json
import math
import random
import re
from typing import Any, NamedTuple

import numpy as np

from workbench.bench.cases import DECODE_SHAPES, drawn_extent
from workbench.core.configs.split import FORMATS
from workbench.core.layouts import Shape, ceil_div
from workbench.ops.api import algorithms
from workbench.ops.matmul.problem import SCALED_SCHEDULES
from workbench.ops.scaled import Scaled, flattened

_PRINTED = re.compile(r"(\w+) (\w+) (?:(\d+) of |(\[[\d,]*]) by (\[[\d,]*]) of )?(\d+)x(\d+)x(\d+) ([NT]{2})")


class _Kind(NamedTuple):
    """The kind of an operand. A line is a row of a or a column of b."""

    dtype: str
    block: tuple[int, int] | None = None  # the lines and steps of k that share a scale, where 0 means all
    scale_dtype: str = "float32"

    def blank(self, stored: Shape, layout: str, *, is_b: bool) -> Any:
        """An uninitialised operand. Its scales lie as `wb.quantise` lays them."""
        is_packed = self.dtype == "int4"
        values = np.empty((*stored[:-1], ceil_div(stored[-1], 2)), "u1") if is_packed else np.empty(stored, self.dtype)
        if self.block is None:
            return values.mT if layout == "T" else values
        order = 1 if is_b == (layout == "T") else -1
        block = [size or extent for size, extent in zip(self.block[::order], stored[-2:], strict=True)]
        counts = [*map(ceil_div, stored[-2:], block)]
        scales = np.empty((*stored[:-2], *counts[::-order]), self.scale_dtype).swapaxes(-1, -1 - (order > 0))
        operand = Scaled(values, scales, block, **({"packed": -1, "extent": stored[-1]} if is_packed else {}))
        return operand.mT if layout == "T" else operand


_E4M3 = "float8_e4m3fn"
QUANTISED = {  # the kinds of a and of b. Each product gives bf16.
    "e4m3": (_Kind(_E4M3, (0, 0)),) * 2,
    "e4m3_row": (_Kind(_E4M3, (1, 0)),) * 2,
    "e4m3_block": (_Kind(_E4M3, (1, 128)), _Kind(_E4M3, (128, 128))),
    "int8_row": (_Kind("int8", (1, 0)),) * 2,
    "int8_group": (_Kind("bfloat16"), _Kind("int8", (1, 128), "bfloat16")),
    "int4_group": (_Kind("bfloat16"), _Kind("int4", (1, 128), "bfloat16")),
}


class TimedMatmul(NamedTuple):
    m: int
    n: int
    k: int
    dtype: str = "bfloat16"  # or "tf32", or a key of QUANTISED
    layouts: str = "NN"  # a letter for a and one for b: N is row-major, and T is stored transposed
    algorithm: str = "auto"
    a_batch: Shape = ()
    b_batch: Shape = ()

    @property
    def batches(self) -> int:
        return math.prod(np.broadcast_shapes(self.a_batch, self.b_batch))

    @property
    def stored(self) -> tuple[Shape, Shape]:
        a, b = (-1 if layout == "T" else 1 for layout in self.layouts)
        return (*self.a_batch, *(self.m, self.k)[::a]), (*self.b_batch, *(self.k, self.n)[::b])

    @property
    def options(self) -> dict[str, Any]:
        """The keywords for `matmul`. int8 gives int32, as cuBLAS's product does."""
        out_dtype = "bfloat16" if self.dtype in QUANTISED else "int32" if self.dtype == "int8" else None
        return {"tf32": self.dtype == "tf32", "out_dtype": out_dtype}

    @property
    def operations(self) -> int:
        return 2 * self.batches * self.m * self.n * self.k

    @property
    def least_bytes(self) -> int:
        """The memory traffic if each operand is read once, and the product is written once."""
        read = flattened(*self.blanks())
        written = np.dtype(self.options["out_dtype"] or read[0].dtype).itemsize * self.batches * self.m * self.n
        return int(sum(array.nbytes for array in read) + written)

    def blanks(self) -> list[Any]:
        """Uninitialised a and b to plan with. Their memory is never touched."""
        kinds = QUANTISED.get(self.dtype) or (_Kind("float32" if self.dtype == "tf32" else self.dtype),) * 2
        return [kinds[side].blank(self.stored[side], self.layouts[side], is_b=side == 1) for side in (0, 1)]

    def __str__(self) -> str:
        batch = f"{self.batches} of " * (self.batches > 1)
        if self.a_batch != self.b_batch:
            batch = f"{list(self.a_batch)} by {list(self.b_batch)} of ".replace(", ", ",")
        return f"{self.algorithm} {self.dtype} {batch}{self.m}x{self.n}x{self.k} {self.layouts}"

    @classmethod
    def parse(cls, text: str) -> "TimedMatmul | None":
        """The inverse of `str`; None for text that is not a case."""
        if not (found := _PRINTED.fullmatch(text)):
            return None
        algorithm, dtype, count, a, b, m, n, k, layouts = found.groups()
        a_batch, b_batch = (tuple(json.loads(own or f"[{count or ''}]")) for own in (a, b))
        return cls(int(m), int(n), int(k), dtype, layouts, algorithm, a_batch, b_batch)


def _batch(count: int, m: int, n: int, k: int, dtype: str = "bfloat16", layouts: str = "NN") -> TimedMatmul:
    return TimedMatmul(m, n, k, dtype, layouts, a_batch=(count,), b_batch=(count,))


def _cube(n: int, dtype: str = "bfloat16", layouts: str = "NN") -> TimedMatmul:
    return TimedMatmul(n, n, n, dtype, layouts)


def _decode(dtype: str, shapes: list[tuple[int, int]], rows: tuple[int, ...]) -> list[TimedMatmul]:
    return [TimedMatmul(m, n, k, dtype, layouts) for n, k in shapes for layouts in ("NT", "NN") for m in rows]


_FEW_DECODE_SHAPES = [(1024, 1024), (4096, 4096), (14336, 4096), (4097, 4095)]
_TINY = [
    *((4096, 16, 16, 16), (4096, 32, 32, 32), (4096, 64, 64, 64), (4096, 17, 33, 9), (512, 128, 128, 128)),
    *((65536, n, n, n) for n in (3, 4, 8, 16)),
]
FAMILIES = {
    "decode": [
        *_decode("bfloat16", DECODE_SHAPES, (1, 2, 4, 8, 16)),
        *(case for dtype in ("float16", "float32") for case in _decode(dtype, _FEW_DECODE_SHAPES, (1, 4, 16))),
        *(_batch(256, 1, n, k, layouts=layouts) for n, k in ((4096, 128), (128, 4096)) for layouts in ("NN", "NT")),
        *(_batch(32, 1, 1024, 128, layouts="NT"), _batch(32, 1, 128, 1024), _batch(8, 1, 128, 32768)),
    ],
    "large and aligned": [
        *(_cube(2048), _cube(4096), _cube(8192), _cube(4096, layouts="NT"), _cube(4096, "float16")),
        TimedMatmul(2048, 50304, 768, layouts="NT"),
    ],
    "large and odd": [
        *(_cube(1023), _cube(4095), _cube(4095, layouts="NT"), _cube(4095, "float16"), TimedMatmul(4097, 4097, 1025)),
        *(TimedMatmul(2048, 50257, 768, layouts=layouts) for layouts in ("NN", "NT")),
        *(TimedMatmul(4096, n, n) for n in (4094, 4092)),
    ],
    "small batches": [
        *(_batch(*sizes, dtype) for dtype in ("bfloat16", "float32") for sizes in _TINY),
        *(_batch(4096, 1, 64, 64), _batch(65536, 1, 16, 16)),
    ],
    "broadcast": [
        *(TimedMatmul(256, 256, 256, a_batch=(64,)), TimedMatmul(256, 256, 256, b_batch=(64,))),
        TimedMatmul(128, 128, 128, a_batch=(32, 1), b_batch=(1, 32)),
        TimedMatmul(1, 4096, 128, a_batch=(8, 8, 4), b_batch=(8, 8, 1)),
        TimedMatmul(128, 512, 64, a_batch=(16, 8), b_batch=(16, 1)),
    ],
    "small, tall, flat or deep": [
        *(_cube(512), _cube(1024), TimedMatmul(8192, 8192, 16), TimedMatmul(2**20, 3, 3, "float32")),
        *(TimedMatmul(2**20, n, n) for n in (3, 16, 64)),
        *(TimedMatmul(16, 16, 2**20), TimedMatmul(64, 64, 2**18)),
        *(TimedMatmul(16, 16, 2**20, dtype, "TN") for dtype in ("bfloat16", "float32")),
    ],
    "f32 and tf32": [
        *(_cube(n, dtype) for dtype in ("float32", "tf32") for n in (1024, 4096, 4095)),
        _cube(4096, "tf32", "NT"),
    ],
}
_LARGE_F32 = [
    *(_cube(n, "float32") for n in (2048, 4095, 8192)),
    _cube(4096, "float32", "NT"),
    *(TimedMatmul(3000, 5000, 2500, "float32", "TN"), TimedMatmul(6144, 2304, 7001, "float32", "TT")),
    *(TimedMatmul(2560, 11008, 4096, "float32", "NT"), TimedMatmul(5555, 3333, 2222, "float32")),
]

_FP8_WEIGHTS = [(4096, 4096), (2112, 7168), (24576, 1536), (7168, 16384), (7168, 2048), (14336, 4096)]
_INT4_WEIGHTS = [(4096, 4096), (14336, 4096), (4096, 14336), (28672, 8192)]


def scaled_families(seed: int) -> dict[str, list[TimedMatmul]]:
    """Each family has weights of well-known models, and as many of drawn shapes. All are contiguous in k."""
    draw = random.Random(seed)

    def family(dtypes: list[str], weights: list[tuple[int, int]], rows: list[int]) -> list[TimedMatmul]:
        fixed = [TimedMatmul(m, n, k, dtype, "NT") for dtype in dtypes for n, k in weights for m in rows]
        return [*fixed, *(drawn_scaled_case(draw, case.dtype, min(rows), max(rows)) for case in fixed)]

    by_lines = ["e4m3_row", "e4m3_block"]
    families = {
        "fp8 with row or block scales, M up to 256": family(by_lines, _FP8_WEIGHTS, [16, 64, 256]),
        "fp8 with row or block scales, large": family(by_lines, _FP8_WEIGHTS, [4096]),
        "fp8 with one scale": family(["e4m3"], _FP8_WEIGHTS[:3], [1, 64, 256, 4096]),
        "4-bit weights, M up to 16": family(["int4_group"], _INT4_WEIGHTS, [1, 8, 16]),
        "4-bit weights, more rows": family(["int4_group"], _INT4_WEIGHTS[:2], [64, 256, 2048]),
        "int8 with scales": family(["int8_row", "int8_group"], _INT4_WEIGHTS[:2], [16, 256, 2048]),
    }
    return {f"scaled, {name}": cases for name, cases in families.items()}


def drawn_scaled_case(draw: random.Random, dtype: str, fewest: int, most: int) -> TimedMatmul:
    """A random case with about so many rows. Its extents are multiples that torch's kernels take."""

    def extent(lowest: float, highest: float, multiple: int) -> int:
        return round(math.exp(draw.uniform(math.log(lowest), math.log(highest))) / multiple) * multiple

    m = extent(max(fewest / 4, 1), most, 4 if fewest > 8 else 1)
    return TimedMatmul(m, extent(2048, 24_000, 128), extent(1536, 16_000, 512), dtype, "NT")


def matmul_families(seed: int) -> dict[str, list[TimedMatmul]]:
    def suited(algorithm: str) -> TimedMatmul:
        if algorithm.endswith("vecmat") or algorithm in ("naive", "skinny"):
            return TimedMatmul(1, 4096, 4096, layouts="NT")
        if algorithm in SCALED_SCHEDULES:
            return TimedMatmul(16 if algorithm == "scaled_mma" else 4096, 4096, 4096, "e4m3_block", "NT")
        if algorithm in ("direct", "compact"):
            return _batch(65536, 8, 8, 8)
        return _cube(4096, "float32" if algorithm.endswith("unit") or algorithm in FORMATS else "bfloat16")

    draw = random.Random(seed)
    families = FAMILIES | {
        "f64 and int8": [
            *(_cube(n, dtype, "NT") for dtype in ("float64", "int8") for n in (1024, 4096)),
            *(_cube(2047, "float64"), TimedMatmul(1, 4096, 4096, "float64"), _batch(65536, 4, 4, 4, "float64")),
            *(TimedMatmul(32, 4096, 4096, "int8", "NT"), _cube(2048, "int8")),
        ],
        **{f"f32 by {name}": [case._replace(algorithm=name) for case in _LARGE_F32] for name in FORMATS},
        "drawn shapes": [drawn_case(draw) for _ in range(48)],
        "drawn shapes, in wider types": _in_wider_types(random.Random(seed + 17), 80),
        "drawn shapes, a few hundred rows": _few_hundred_rows(random.Random(seed + 18), 6),
        "every algorithm": [suited(algorithm)._replace(algorithm=algorithm) for algorithm in algorithms()],
    }
    return {f"matmul, {family}": cases for family, cases in families.items()}


def drawn_case(draw: random.Random) -> TimedMatmul:
    """A random case: a general product, one with a few rows, or a batch."""
    dtype = draw.choice(["bfloat16", "bfloat16", "float16", "float32"])
    layouts, kind = draw.choice(["NN", "NT", "NN", "NT", "TN", "TT"]), draw.random()
    if kind < 0.55:
        m, n, k = (drawn_extent(draw, 64, 6000) for _ in range(3))
        return TimedMatmul(m, n, k, dtype, layouts)
    if kind < 0.8:
        n, k = drawn_extent(draw, 256, 30_000), drawn_extent(draw, 256, 12_000)
        return TimedMatmul(round(2 ** draw.uniform(0, 6)), n, k, dtype, "N" + layouts[1])
    m, n, k = (max(round(2 ** draw.uniform(1, 8) / step) * step, 2) for step in draw.choices([1, 8], k=3))
    return _batch(max(round(2 ** draw.uniform(19, 24)) // (m * k + k * n + m * n), 2), m, n, k, dtype, layouts)


def _in_wider_types(draw: random.Random, count: int) -> list[TimedMatmul]:
    general = (case for case in iter(lambda: drawn_case(draw), None) if case.batches == 1 and case.m > 64)
    types = ["tf32", "tf32", "float64", "float32", "bfloat16"]
    return [case._replace(dtype=draw.choice(types)) for case in itertools.islice(general, count)]


def _few_hundred_rows(draw: random.Random, rounds: int) -> list[TimedMatmul]:
    kinds = [("bfloat16", "NN"), ("bfloat16", "NT"), ("tf32", "NN"), ("float32", "NT")] * rounds
    ranges = (130, 640), (2500, 12_000), (2000, 8000)
    extents = ([drawn_extent(draw, *ends) for ends in ranges] for _ in kinds)
    return [TimedMatmul(m, n, k, *kind) for (m, n, k), kind in zip(extents, kinds, strict=True)]
