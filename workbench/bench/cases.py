"""The benchmark cases of the GEMV and powi: fixed tables, and seeded random shapes that nothing was tuned on."""

import math
import random
from typing import Literal, NamedTuple

ExponentKind = Literal["tensor", "int64 tensor", "row", "column"]


class TimedGemv(NamedTuple):
    n: int
    k: int
    layout: Literal["NK", "KN"] = "NK"  # how the weights are stored; NK is contiguous in k
    dtype: str = "bfloat16"
    m: int = 1

    def __str__(self) -> str:
        return f"{self.dtype} {self.n}x{self.k} {self.layout}" + (f" M={self.m}" if self.m > 1 else "")


class TimedPowi(NamedTuple):
    dtype: str
    exponent: ExponentKind | int  # tensors hold -16 to 16
    view: Literal["dense", "transposed", "sliced"] = "dense"
    shape: tuple[int, int] = (4096, 4096)

    def __str__(self) -> str:
        view = "" if self.view == "dense" else f" {self.view}"
        return f"{self.dtype} {self.shape[0]}x{self.shape[1]}{view} ^ {self.exponent}"


DECODE_SHAPES = [
    *((1024, 1024), (896, 4864), (4096, 4096), (14336, 4096), (4096, 14336), (28672, 8192)),
    *((128256, 4096), (151936, 896), (50257, 768), (64, 65536), (4097, 4095), (4096, 1001)),
]
_EXPONENTS: list[ExponentKind | int] = ["tensor", "int64 tensor", "row", "column", 2, 3, 7, -5, 100]


def gemv_families(seed: int) -> dict[str, list[TimedGemv]]:
    draw = random.Random(seed)

    def drawn() -> TimedGemv:
        n, k = drawn_extent(draw, 256, 40_000), drawn_extent(draw, 256, 12_000)
        return TimedGemv(n, k, draw.choice(["NK", "NK", "KN"]), draw.choice(["bfloat16", "float16", "float32"]))

    return {
        "gemv, weights contiguous in k": [TimedGemv(n, k) for n, k in DECODE_SHAPES],
        "gemv, weights contiguous in n": [TimedGemv(n, k, "KN") for n, k in DECODE_SHAPES],
        "gemv, several rows": [
            *(TimedGemv(n, 4096, m=m) for n in (4096, 14336) for m in (2, 4, 8, 16)),
            *(TimedGemv(50257, 768, m=16), TimedGemv(4097, 4095, m=16)),
            *(TimedGemv(4096, 4096, "KN", "float32", m) for m in (4, 16)),
        ],
        "gemv, drawn shapes": [drawn() for _ in range(24)],
    }


def powi_families(seed: int) -> dict[str, list[TimedPowi]]:
    draw = random.Random(seed)

    def drawn() -> TimedPowi:
        return TimedPowi(
            draw.choice(["bfloat16", "float16", "float32", "float64"]),
            draw.choice([*_EXPONENTS[:4], draw.randint(-16, 16), draw.randint(-16, 16)]),
            draw.choice(["dense", "dense", "transposed", "sliced"]),
            (drawn_extent(draw, 100, 8000), drawn_extent(draw, 100, 8000)),
        )

    return {
        "powi": [
            *(TimedPowi(dtype, exponent) for dtype in ("float32", "bfloat16") for exponent in _EXPONENTS),
            *(TimedPowi(dtype, "tensor", "transposed") for dtype in ("float32", "bfloat16")),
            *(
                TimedPowi("float64", exponent)
                for exponent in _EXPONENTS
                if exponent not in ("int64 tensor", "column", 2, 3)
            ),
        ],
        "powi, drawn shapes": [drawn() for _ in range(16)],
    }


def drawn_extent(draw: random.Random, lowest: int, highest: int) -> int:
    """Draws a log-uniform extent, and rounds half of the draws to a multiple of 64."""
    multiple = draw.choice([64, 64, 8, 1])
    return round(math.exp(draw.uniform(math.log(lowest), math.log(highest))) / multiple) * multiple
