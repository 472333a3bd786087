"""Launch records: what a plan hands to a backend."""

import enum
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from workbench.plan.dtypes import DType, short_name
from workbench.plan.errors import InvalidConfig
from workbench.plan.layouts import Layout
from workbench.plan.targets import MAX_BLOCK, MAX_GRID, MAX_THREADS, Target

Constant: TypeAlias = int | DType | enum.Enum


class Dim3(NamedTuple):
    x: int
    y: int = 1
    z: int = 1

    @property
    def size(self) -> int:
        return math.prod(self)

    def unravel(self, flat: Any) -> tuple[Any, Any, Any]:
        """The coordinates of a flat index, or of an array of them; x runs fastest."""
        return flat % self.x, flat // self.x % self.y, flat // (self.x * self.y)

    def __repr__(self) -> str:
        return repr(tuple(self))


def as_dim3(name: str, extents: int | Sequence[int]) -> Dim3:
    try:
        return Dim3(*map(operator.index, np.atleast_1d(np.array(extents, object))))
    except TypeError:
        raise TypeError(f"{name} must be an integer or one to three of them, not {extents!r}.") from None


@dataclass(frozen=True)
class Geometry:
    grid: Dim3
    block: Dim3
    shared_bytes: int = 0

    def validate(self, target: Target) -> None:
        """Refuse what the GPU would refuse."""
        for name, extents, limits in (("grid", self.grid, MAX_GRID), ("block", self.block, MAX_BLOCK)):
            for axis, extent, limit in zip("xyz", extents, limits, strict=True):
                if not 1 <= extent <= limit:
                    raise InvalidConfig(
                        f"{name}.{axis} is {extent:,}, but must be from 1 to {limit:,}. "
                        + ("Skip an empty launch." if extent < 1 else "Spread the work over another axis.")
                    )
        if self.block.size > MAX_THREADS:
            raise InvalidConfig(
                f"block {self.block} has {self.block.size:,} threads, but a block may have {MAX_THREADS:,}. "
                "Use more blocks with fewer threads."
            )
        if not 0 <= self.shared_bytes <= target.shared_bytes:
            raise InvalidConfig(
                f"the launch needs {self.shared_bytes:,} bytes of shared memory, but {target.name} allows "
                f"0 to {target.shared_bytes:,} per block. Use smaller tiles or fewer stages."
            )


class Operand(NamedTuple):
    """One of a call's arrays, as a launch sees it: inputs, then the output, then scratch buffers."""

    slot: int
    layout: Layout

    def seen_as(self, layout: Layout) -> "Operand":
        return Operand(self.slot, layout)


@dataclass(frozen=True)
class Launch:
    """One run of a shipped kernel. `kernel` is "file.function", the same among the spec and the CUDA kernels."""

    kernel: str
    constants: Mapping[str, Constant]
    geometry: Geometry
    args: tuple[Operand | np.generic, ...]

    def __str__(self) -> str:
        constants = ", ".join(f"{name}={constant_text(value)}" for name, value in self.constants.items())
        grid, block, shared = self.geometry.grid, self.geometry.block, self.geometry.shared_bytes
        return f"{self.kernel.rpartition('.')[2]}<{constants}>, grid {grid}, block {block}" + (
            f", {shared:,} bytes of shared memory" if shared else ""
        )


def constant_text(value: Constant) -> str:
    """A compile-time constant as C++ spells it."""
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}::{value.name}"
    return short_name(value) if isinstance(value, np.dtype) else str(value).lower()


@dataclass
class Schedule:
    """The launches of one call, in order, and the scratch buffers that they need."""

    target: Target
    arguments: int  # the call's own operands; scratch buffers take the slots after them
    scratch: list[Layout] = field(default_factory=list)
    launches: list[Launch] = field(default_factory=list)

    def allocate(self, layout: Layout) -> Operand:
        self.scratch.append(layout)
        return Operand(self.arguments + len(self.scratch) - 1, layout)

    def add(self, kernel: str, geometry: Geometry, *args: Operand | np.generic, **constants: Constant) -> None:
        geometry.validate(self.target)
        self.launches.append(Launch(kernel, constants, geometry, args))
