"""Declarative records of kernel launches, from which a GPU timing and a CPU run are both built."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

import ml_dtypes  # noqa: F401  (This registers bfloat16 with NumPy.)
import numpy as np

import workbench as wb


@dataclass(frozen=True)
class Array:
    """An array argument, filled uniformly at random from [low, high), or with zeros if both are 0."""

    shape: tuple[int, ...]
    dtype: str = "float32"
    low: float = -1
    high: float = 1

    @property
    def nbytes(self):
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def on_host(self, rng):
        if self.low == self.high == 0:
            return np.zeros(self.shape, self.dtype)
        draw = rng.integers if np.dtype(self.dtype).kind in "iu" else rng.uniform
        return draw(self.low, self.high, self.shape).astype(self.dtype)


@dataclass(frozen=True)
class Output(Array):
    """The array that holds a launch's result. It starts as zeros, since some kernels add to it."""

    low: float = 0
    high: float = 0


@dataclass(frozen=True)
class Cuda:
    """A kernel in a CUDA file of this folder, named with its template arguments."""

    file: str
    name: str

    def build(self):
        return wb.Kernel.from_cuda(Path(__file__).with_name(self.file), self.name, compiler="nvrtc")


@dataclass(frozen=True)
class Triton:
    function: Callable

    def build(self):
        return wb.Kernel.from_triton(self.function)


@dataclass(frozen=True)
class Launch:
    """Run it as `launch.kernel.build().launch(*launch.positional(arrays), **launch.keywords)`."""

    kernel: Cuda | Triton
    grid: int | tuple[int, ...]
    block: int | tuple[int, ...] | None  # Triton takes `num_warps` among the keywords instead.
    args: tuple
    keywords: dict = field(default_factory=dict)
    family: str = ""
    problem: str = ""
    version: str = ""

    @property
    def name(self):
        return f"{self.family} | {self.problem} | {self.version}"

    @property
    def arrays(self):
        return [arg for arg in self.args if isinstance(arg, Array)]

    @property
    def nbytes(self):
        return sum(array.nbytes for array in self.arrays)

    def host_arrays(self, seed=0):
        rng = np.random.default_rng(seed)
        return [array.on_host(rng) for array in self.arrays]

    def arguments(self, arrays):
        """Return the kernel's arguments, with `arrays` in the places of their descriptions."""
        remaining = iter(arrays)
        return [next(remaining) if isinstance(arg, Array) else arg for arg in self.args]

    def positional(self, arrays):
        geometry = [self.grid] if self.block is None else [self.grid, self.block]
        return [*geometry, *self.arguments(arrays)]

    def output(self, arrays):
        (found,) = (array for array, spec in zip(arrays, self.arrays, strict=True) if isinstance(spec, Output))
        return found


def cuda_launch(file, name, grid, block, *args, **keywords):
    return Launch(Cuda(file, name), grid, block, args, keywords)


def triton_launch(function, grid, *args, num_warps, num_stages=1, **constants):
    return Launch(Triton(function), grid, None, args, {**constants, "num_warps": num_warps, "num_stages": num_stages})


@dataclass(frozen=True)
class Family:
    """One computation. All versions of a problem take the same arrays and give the same result."""

    describe: Callable[..., Launch]  # It takes a problem's and a version's fields as keywords.
    problems: list[dict]
    small: dict  # The emulator runs this problem whole, and the GPU does not time it.
    versions: list[dict]
    reference: Callable  # It takes the kernel's arguments, with floats as float64, and returns the output.
    tolerance: float  # This is the largest error allowed, relative to the output's largest value.

    @property
    def name(self):
        return self.describe.__name__

    def launches_of(self, problem):
        names = {"family": self.name, "problem": _label(problem)}
        return [replace(self.describe(**problem, **each), **names, version=_label(each)) for each in self.versions]

    @property
    def launches(self):
        return [launch for problem in self.problems for launch in self.launches_of(problem)]


def family(*, problems, versions, reference, tolerance=1e-5):
    """Make a Family of a function that describes a launch. The first of `problems` is the small one."""
    small, *timed = problems
    return lambda describe: Family(describe, timed, small, versions, reference, tolerance)


def table(columns, *rows):
    """Return a dict for each row, with the words of `columns` as its keys."""
    return [dict(zip(columns.split(), row if isinstance(row, tuple) else (row,), strict=True)) for row in rows]


def tiles(size, tile):
    """Count the tiles in `size`, for a kernel that does not handle a partial tile."""
    if size % tile:
        raise ValueError(f"the size {size} is not a multiple of the tile {tile}.")
    return size // tile


def _label(fields):
    return " ".join(f"{name}={value}" for name, value in fields.items())
