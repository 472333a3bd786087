"""Launch records, which a plan hands to a backend, and the checks of a launch against a target's limits."""

import enum
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias

import numpy as np

from workbench.core.dtypes import DType, short_name
from workbench.core.errors import InvalidConfig, Unavailable
from workbench.core.layouts import Layout, ceil_div, round_up
from workbench.core.targets import (
    MAX_BLOCK,
    MAX_GRID,
    MAX_STATIC_SHARED,
    MAX_THREADS,
    RESERVED_SHARED,
    SCHEDULERS,
    WARP_SIZE,
    Target,
)
from workbench.core.tensor_maps import Tiling

NULL = np.uint64(0)  # in place of an operand that is absent


class Record(Protocol):
    """A dataclass of compile-time constants. CUDA gets it as a struct, with a member for each field and property."""

    __dataclass_fields__: ClassVar[dict[str, Any]]


Constant: TypeAlias = int | DType | enum.Enum | Record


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
    """The launch configuration: all that CUDA's <<<...>>> and launch attributes say."""

    grid: Dim3
    block: Dim3
    shared_bytes: int = 0
    cluster: Dim3 | None = None  # in blocks; `grid` counts blocks too, not clusters
    cooperative: bool = False
    dependent: bool = False  # programmatic dependent launch: it may start before the previous kernel has ended

    @property
    def cluster_shape(self) -> Dim3:
        return self.cluster or Dim3(1)

    @property
    def clusters(self) -> Dim3:
        return Dim3(*map(operator.floordiv, self.grid, self.cluster_shape))

    def blocks_per_multiprocessor(self, target: Target, static_shared: int = 0, registers: int = 1) -> int:
        """The occupancy: how many of these blocks are resident on one SM."""
        warps, limits = ceil_div(self.block.size, WARP_SIZE), target.architecture
        by_registers = target.most_warps(registers) // warps
        block_shared = round_up(static_shared + self.shared_bytes + RESERVED_SHARED, 128)
        by_shared = (target.shared_bytes + RESERVED_SHARED) // block_shared
        return min(limits.resident_blocks, limits.resident_threads // WARP_SIZE // warps, by_registers, by_shared)

    def resident_clusters(self, target: Target, static_shared: int = 0, registers: int = 1) -> int:
        """How many clusters the whole GPU holds at once. Without clusters, each block counts as one."""
        blocks = self.blocks_per_multiprocessor(target, static_shared, registers)
        return max(blocks * target.multiprocessors // self.cluster_shape.size, 1)

    def validate(self, target: Target, static_shared: int = 0, registers: int = 1) -> None:
        """Raises if the GPU would refuse this launch."""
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
        if self.shared_bytes < 0:
            raise InvalidConfig(f"shared_bytes is {self.shared_bytes:,}, but must be 0 or more.")
        if self.cluster:
            self._validate_cluster(target, self.cluster)
        if static_shared > MAX_STATIC_SHARED:
            raise InvalidConfig(
                f"the kernel declares {static_shared:,} bytes of shared memory, but at most {MAX_STATIC_SHARED:,} "
                "may be static. Use extern __shared__ and shared_bytes=."
            )
        if self.shared_bytes > target.shared_bytes - static_shared:
            raise InvalidConfig(
                f"the launch needs {self.shared_bytes + static_shared:,} bytes of shared memory, but {target.name} "
                f"allows 0 to {target.shared_bytes:,} per block. Use smaller tiles or fewer stages."
            )
        warps = round_up(ceil_div(self.block.size, WARP_SIZE), SCHEDULERS)
        if (needed := warps * WARP_SIZE * round_up(registers, 8)) > (available := target.architecture.registers):
            raise InvalidConfig(
                f"{self.block.size:,} threads of {registers} registers take {needed:,}, "
                f"since registers come in eights and warps in fours, but a block may have {available:,} registers. "
                f"Use fewer threads, or __launch_bounds__({self.block.size})."
            )
        if self.cooperative and self.clusters.size > (most := self.resident_clusters(target, static_shared, registers)):
            cause = f", at {registers} registers a thread" * (most < self.resident_clusters(target, static_shared))
            raise InvalidConfig(
                f"a cooperative launch must be resident at once, but {target.name} holds {most:,} of these "
                f"{self.clusters.size:,} blocks{cause}. Use a smaller grid, and a loop in the kernel."
            )

    def _validate_cluster(self, target: Target, cluster: Dim3) -> None:
        if "clusters" not in target.architecture.features:
            raise Unavailable(f"clusters need sm_90 or later, and {target.name} is sm_{target.capability}.")
        if cluster.size > (largest := target.architecture.largest_cluster) or min(cluster) < 1:
            raise InvalidConfig(f"cluster {cluster} must have 1 to {largest} blocks. Use a smaller one.")
        if any(map(operator.mod, self.grid, cluster)):
            raise InvalidConfig(
                f"grid {self.grid} counts blocks, and must be a multiple of cluster {cluster}. Round it up."
            )


class Operand(NamedTuple):
    """One of a call's arrays, as a launch sees it.

    Slots number the inputs, then the output, then the scratch buffers.
    """

    slot: int
    layout: Layout

    def seen_as(self, layout: Layout) -> "Operand":
        return Operand(self.slot, layout)


class Mapped(NamedTuple):
    """A tensor map (TMA descriptor) of the operand in `slot`."""

    slot: int
    tiling: Tiling


@dataclass(frozen=True)
class Launch:
    """One launch of a shipped kernel. `kernel` is "folder.file.function", which names both twins."""

    kernel: str
    constants: Mapping[str, Constant]
    geometry: Geometry
    args: tuple[Operand | Mapped | np.generic, ...]

    def __str__(self) -> str:
        constants = ", ".join(f"{name}={constant_text(value)}" for name, value in self.constants.items())
        grid, block, shared = self.geometry.grid, self.geometry.block, self.geometry.shared_bytes
        return f"{self.kernel.rpartition('.')[2]}<{constants}>, grid {grid}, block {block}" + (
            f", cluster {self.geometry.cluster}" * bool(self.geometry.cluster)
            + f", {shared:,} bytes of shared memory" * bool(shared)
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

    def add(self, kernel: str, geometry: Geometry, *args: Operand | Mapped | np.generic, **constants: Constant) -> None:
        geometry.validate(self.target)
        self.launches.append(Launch(kernel, constants, geometry, args))
