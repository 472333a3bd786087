"""What is timed: fixed tables, and seeded draws that no rule was tuned on."""

import math
import random
from typing import Literal, NamedTuple

from workbench.ops import algorithms

ExponentKind = Literal["tensor", "int64 tensor", "row", "column"]


class GemvCase(NamedTuple):
    n: int
    k: int
    layout: Literal["NK", "KN"] = "NK"  # how the weights are stored; NK is contiguous in k
    dtype: str = "bfloat16"
    m: int = 1

    def __str__(self) -> str:
        return f"{self.dtype} {self.n}x{self.k} {self.layout}" + (f" M={self.m}" if self.m > 1 else "")


class MatmulCase(NamedTuple):
    m: int
    n: int
    k: int
    dtype: str = "bfloat16"  # or "tf32"
    layouts: str = "NN"  # of a and b; T is stored transposed
    algorithm: str = "auto"
    batches: int = 1

    def __str__(self) -> str:
        batches = f"{self.batches} of " if self.batches > 1 else ""
        return f"{self.algorithm} {self.dtype} {batches}{self.m}x{self.n}x{self.k} {self.layouts}"


class PowiCase(NamedTuple):
    dtype: str
    exponent: ExponentKind | int  # tensors hold -16 to 16
    view: Literal["dense", "transposed", "sliced"] = "dense"
    shape: tuple[int, int] = (4096, 4096)

    def __str__(self) -> str:
        view = "" if self.view == "dense" else f" {self.view}"
        return f"{self.dtype} {self.shape[0]}x{self.shape[1]}{view} ^ {self.exponent}"


_DECODE_SHAPES = [
    *((1024, 1024), (896, 4864), (4096, 4096), (14336, 4096), (4096, 14336), (28672, 8192)),
    *((128256, 4096), (151936, 896), (50257, 768), (64, 65536), (4097, 4095), (4096, 1001)),
]
_EXPONENTS: list[ExponentKind | int] = ["tensor", "int64 tensor", "row", "column", 2, 3, 7, -5, 100]


def matmul_families(seed: int) -> dict[str, list[MatmulCase]]:
    draw = random.Random(seed)

    def suited(algorithm: str) -> MatmulCase:
        if algorithm.endswith("vecmat") or algorithm == "naive":
            return MatmulCase(1, 4096, 4096, layouts="NT", algorithm=algorithm)
        return MatmulCase(4096, 4096, 4096, "float32" if algorithm.endswith("unit") else "bfloat16", "NN", algorithm)

    def drawn() -> MatmulCase:
        m, n, k = (_extent(draw, 64, 6000) for _ in range(3))
        return MatmulCase(
            m, n, k, draw.choice(["bfloat16", "float16", "float32"]), draw.choice(["NN", "NT", "TN", "TT"])
        )

    return {
        "matmul, every algorithm": [suited(algorithm) for algorithm in algorithms()],
        "matmul, auto": [
            *(MatmulCase(n, n, n, dtype) for dtype in ("bfloat16", "float32") for n in (512, 1024, 2048, 8192)),
            *(MatmulCase(4096, 4096, 4096, dtype, "NT") for dtype in ("float16", "tf32", "int8", "float64")),
            *(MatmulCase(4095, 4095, 4095), MatmulCase(2048, 50257, 768)),
            *(MatmulCase(m, 4096, 4096, layouts="NT") for m in (1, 16, 128)),
            *(MatmulCase(n, n, n, batches=batches) for n, batches in ((4, 65536), (16, 4096), (64, 4096))),
        ],
        "matmul, drawn shapes": [drawn() for _ in range(24)],
    }


def gemv_families(seed: int) -> dict[str, list[GemvCase]]:
    draw = random.Random(seed)

    def drawn() -> GemvCase:
        n, k = _extent(draw, 256, 40_000), _extent(draw, 256, 12_000)
        return GemvCase(n, k, draw.choice(["NK", "NK", "KN"]), draw.choice(["bfloat16", "float16", "float32"]))

    return {
        "gemv, weights contiguous in k": [GemvCase(n, k) for n, k in _DECODE_SHAPES],
        "gemv, weights contiguous in n": [GemvCase(n, k, "KN") for n, k in _DECODE_SHAPES],
        "gemv, several rows": [
            *(GemvCase(n, 4096, m=m) for n in (4096, 14336) for m in (2, 4, 8, 16)),
            *(GemvCase(50257, 768, m=16), GemvCase(4097, 4095, m=16)),
            *(GemvCase(4096, 4096, "KN", "float32", m) for m in (4, 16)),
        ],
        "gemv, drawn shapes": [drawn() for _ in range(24)],
    }


def powi_families(seed: int) -> dict[str, list[PowiCase]]:
    draw = random.Random(seed)

    def drawn() -> PowiCase:
        return PowiCase(
            draw.choice(["bfloat16", "float16", "float32", "float64"]),
            draw.choice([*_EXPONENTS[:4], draw.randint(-16, 16), draw.randint(-16, 16)]),
            draw.choice(["dense", "dense", "transposed", "sliced"]),
            (_extent(draw, 100, 8000), _extent(draw, 100, 8000)),
        )

    return {
        "powi": [
            *(PowiCase(dtype, exponent) for dtype in ("float32", "bfloat16") for exponent in _EXPONENTS),
            *(PowiCase(dtype, "tensor", "transposed") for dtype in ("float32", "bfloat16")),
            *(
                PowiCase("float64", exponent)
                for exponent in _EXPONENTS
                if exponent not in ("int64 tensor", "column", 2, 3)
            ),
        ],
        "powi, drawn shapes": [drawn() for _ in range(16)],
    }


def _extent(draw: random.Random, lowest: int, highest: int) -> int:
    """Log-uniform, and a multiple of 64 as often as not."""
    multiple = draw.choice([64, 64, 8, 1])
    return round(math.exp(draw.uniform(math.log(lowest), math.log(highest))) / multiple) * multiple
