"""The sizes that follow from a blueprint and the types: the block's tile, its warps, and its shared memory."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Literal

from workbench.core.configs.layered import Side
from workbench.core.configs.matmul import LINE_BYTES, WARPGROUP, Size
from workbench.core.configs.scaled import bits_of
from workbench.core.dtypes import NARROW
from workbench.core.layouts import VECTOR_BYTES, ceil_div, round_up
from workbench.core.precision import Precision
from workbench.core.stages import StageLayout
from workbench.core.targets import WARP_SIZE
from workbench.ops.matmul.blueprint import Blueprint, Writer


@dataclass(frozen=True)
class DerivedSizes:
    blueprint: Blueprint
    types: Precision  # as the caller passed them

    @functools.cached_property
    def precision(self) -> Precision:
        """The types as the multiplying kernel sees them. The parts of a split K have no bias, and are not rounded."""
        types = self.types
        if self.blueprint.transposed:
            types = replace(types, lhs=types.rhs, rhs=types.lhs)
        return replace(types, bias=None, out=types.accumulator) if self.blueprint.split_k > 1 else types

    @functools.cached_property
    def block_tile(self) -> Size:
        """The (m, n, k) elements that a thread block multiplies in one step along k."""
        b = self.blueprint
        return Size(*map(math.prod, zip(b.tile_size, b.partition, (*b.stage, 1), strict=True)))

    @property
    def tile_threads(self) -> int:
        """How many threads compute one tile, and so one partition."""
        tile = self.blueprint.tile
        if isinstance(tile, str):
            return {"register": 1, "wgmma": WARPGROUP}.get(tile, WARP_SIZE)
        return getattr(tile, "units", 0)

    @property
    def compute_threads(self) -> int:
        return math.prod(self.blueprint.stage) * self.tile_threads

    @property
    def compute_warps(self) -> int:
        return ceil_div(self.compute_threads, WARP_SIZE)

    @property
    def load_warps(self) -> int:
        """How many warps only load.

        The specialized schedule's default is the count nearest to `compute_warps` that can share the loads equally.
        """
        if self.blueprint.tile == "wgmma":
            return 4 if self.blueprint.schedule == "scaled_wgmma" else 1  # Only a warpgroup can give up registers.
        if self.blueprint.schedule != "specialized" or self.blueprint.load_planes:
            return self.blueprint.load_planes or 0
        shares = math.gcd(*(_most_equal_shares(self._side(name, warps=1)) for name in ("lhs", "rhs")))
        divisors = (count for count in range(WARP_SIZE, 0, -1) if shares % count == 0)
        return min(divisors, key=lambda count: abs(count - self.compute_warps))

    @property
    def loading_warps(self) -> int:
        """How many warps load, whether or not they compute too."""
        return self.load_warps or self.compute_warps

    @property
    def warps(self) -> int:
        return self.load_warps + self.compute_warps

    @property
    def stages(self) -> int:
        """How many buffers the operands have in shared memory."""
        return self.blueprint.stages or (1 if self.blueprint.schedule == "simple" else 2)

    @property
    def writer(self) -> Writer:
        suited: dict[int, Writer] = {1: "unit", WARPGROUP: "tma"}
        return self.blueprint.writer or suited.get(self.tile_threads, "plane")

    @property
    def widens_lhs(self) -> bool:
        """Whether lhs stays narrow in its stages, and warps widen it for wgmma."""
        types = self.precision
        return self.blueprint.schedule == "scaled_wgmma" and types.lhs in NARROW and types.stage.itemsize == 2

    @functools.cached_property
    def sides(self) -> tuple[Side, Side]:
        return self._side("lhs", self.loading_warps), self._side("rhs", self.loading_warps)

    def _side(self, name: Literal["lhs", "rhs"], warps: int) -> Side:
        """Gathers the blueprint's fields for one operand, and lays out its stage for `warps` loading warps."""
        layout, loader, order, swizzle, vector, asynchronous = (
            getattr(self.blueprint, f"{name}_{field}")
            for field in ("layout", "loader", "order", "swizzle", "vector", "async")
        )
        (tile_m, tile_n, tile_k), (m, n, k) = self.blueprint.tile_size, self.block_tile
        tile, extent = ((tile_m, tile_k), (m, k)) if name == "lhs" else ((tile_k, tile_n), (k, n))
        itemsize = self.precision.stage.itemsize
        if loader == "tma":  # a tile is one TMA box, whose lines are as wide as the swizzle
            run = LINE_BYTES // itemsize
            if name == "lhs" and self.widens_lhs:  # Its stage counts bytes.
                run = swizzle = k * bits_of(self.precision.lhs) // 8
                extent, itemsize = (m, run), 1
            tile, order = (extent[0], run) if layout == "row_major" else (run, extent[1]), "tma"
        stage = StageLayout(
            tile,
            (ceil_div(extent[0], tile[0]), ceil_div(extent[1], tile[1])),
            layout,
            ident=name,
            buffers=1 if (self.blueprint.schedule, name) == ("ordered", "lhs") else self.stages,
            itemsize=itemsize,
            order="ordered" if loader == "ordered" else order,
            swizzle=swizzle,
            planes=warps,
        )
        stage = stage.strided() if loader == "strided" else stage
        widest = math.gcd(VECTOR_BYTES // stage.itemsize, stage.run)
        return Side(name, getattr(self.precision, name), loader, asynchronous, vector or widest, stage)

    @property
    def scratch(self) -> StageLayout:
        """The layout of the plane writer's buffer. Each warp has one, which reuses the stages' shared memory."""
        size, swizzle = self.precision.out.itemsize, self.blueprint.out_swizzle
        return StageLayout(self.blueprint.tile_size[:2], (1, 1), ident="out", itemsize=size, swizzle=swizzle)

    @property
    def rhs_start(self) -> int:
        """The offset of rhs's buffers in shared memory. They follow lhs's, aligned to the swizzle's period."""
        lhs, rhs = (side.stage for side in self.sides)
        return round_up(lhs.buffers * lhs.bytes, rhs.period)

    @property
    def stage_bytes(self) -> int:
        """The shared memory of all buffers of both operands."""
        rhs = self.sides[1].stage
        return self.rhs_start + rhs.buffers * rhs.bytes

    @property
    def shared_bytes(self) -> int:
        return max(self.stage_bytes, self.compute_warps * self.scratch.bytes if self.writer == "plane" else 0)


def _most_equal_shares(side: Side) -> int:
    """The most warps among which a loader can share its work equally."""
    rounds = ceil_div(side.slots, WARP_SIZE)
    return math.gcd(rounds, math.prod(side.stage.tiles)) if side.loader in ("tilewise", "ordered") else rounds
