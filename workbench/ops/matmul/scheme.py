"""What follows from a blueprint and the types: sizes, planes, stages and their place in shared memory."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from workbench.core.dtypes import DType
from workbench.core.layouts import VECTOR_BYTES, ceil_div, round_up
from workbench.core.precision import Precision
from workbench.core.stages import Loader, StageLayout
from workbench.core.targets import PLANE
from workbench.ops.matmul.blueprint import Blueprint, Writer

MMA_BYTES = 32  # along k, in one instruction
LINE_BYTES = 128  # of a cache line, of all the banks, and of the widest swizzle
WARPGROUP = 4 * PLANE
_OWN_TILES = ("skinny", "direct", "naive")  # schedules that ignore `tile`
UNSTAGED = (*_OWN_TILES, "compact")  # and those that take K in no stages


class Size(NamedTuple):
    m: int
    n: int
    k: int


class Side(NamedTuple):
    """A blueprint's choices for one operand."""

    name: Literal["lhs", "rhs"]
    dtype: DType  # in global memory
    loader: str | Loader
    asynchronous: bool
    vector: int
    stage: StageLayout

    @property
    def slots(self) -> int:
        return self.stage.elements // self.vector

    @property
    def k_major(self) -> bool:
        return (self.name == "lhs") == (self.stage.layout == "row_major")

    def depth_for_equal_shares(self, planes: int) -> int:
        """How many times deeper the stage must be, for planes to share its tiles and their lanes its vectors."""
        shared = ((math.prod(self.stage.tiles), planes), (self.slots, PLANE * planes))
        return math.lcm(*(sharers // math.gcd(sharers, count) for count, sharers in shared))


@dataclass(frozen=True)
class Scheme:
    blueprint: Blueprint
    types: Precision  # of the call

    @functools.cached_property
    def precision(self) -> Precision:
        """Of the kernel that multiplies. Parts of K start from zero, and are not rounded."""
        types = self.types
        if self.blueprint.transposed:
            types = replace(types, lhs=types.rhs, rhs=types.lhs)
        return replace(types, bias=None, out=types.accumulator) if self.blueprint.split_k > 1 else types

    @property
    def on_tensor_cores(self) -> bool:
        b = self.blueprint
        if b.schedule in _OWN_TILES:
            return b.schedule == "skinny" and self.types.stage.itemsize == 2
        return b.tile in ("mma", "wgmma")

    @functools.cached_property
    def block(self) -> Size:
        """The elements that a stage covers."""
        b = self.blueprint
        return Size(*map(math.prod, zip(b.tile_size, b.partition, (*b.stage, 1), strict=True)))

    @property
    def tile_units(self) -> int:
        """The units that share a tile, and so a partition."""
        tile = self.blueprint.tile
        if isinstance(tile, str):
            return {"register": 1, "wgmma": WARPGROUP}.get(tile, PLANE)
        return getattr(tile, "units", 0)

    @property
    def compute_units(self) -> int:
        return math.prod(self.blueprint.stage) * self.tile_units

    @property
    def compute_planes(self) -> int:
        return ceil_div(self.compute_units, PLANE)

    @property
    def load_planes(self) -> int:
        """Planes that only load. By default they have equal shares, and are as near as can be to the others' number."""
        if self.blueprint.schedule == "persistent":
            return 1
        if self.blueprint.schedule != "specialized" or self.blueprint.load_planes:
            return self.blueprint.load_planes or 0
        shares = math.gcd(*(_shares(self._side(name, planes=1)) for name in ("lhs", "rhs")))
        divisors = (count for count in range(PLANE, 0, -1) if shares % count == 0)
        return min(divisors, key=lambda count: abs(count - self.compute_planes))

    @property
    def loading_planes(self) -> int:
        return self.load_planes or self.compute_planes

    @property
    def planes(self) -> int:
        return self.load_planes + self.compute_planes

    @property
    def stages(self) -> int:
        return self.blueprint.stages or (1 if self.blueprint.schedule == "simple" else 2)

    @property
    def writer(self) -> Writer:
        suited: dict[int, Writer] = {1: "unit", WARPGROUP: "tma"}
        return self.blueprint.writer or suited.get(self.tile_units, "plane")

    @functools.cached_property
    def sides(self) -> tuple[Side, Side]:
        return self._side("lhs", self.loading_planes), self._side("rhs", self.loading_planes)

    def _side(self, name: Literal["lhs", "rhs"], planes: int) -> Side:
        layout, loader, order, swizzle, vector, asynchronous = (
            getattr(self.blueprint, f"{name}_{field}")
            for field in ("layout", "loader", "order", "swizzle", "vector", "async")
        )
        (tile_m, tile_n, tile_k), (m, n, k) = self.blueprint.tile_size, self.block
        tile, extent = ((tile_m, tile_k), (m, k)) if name == "lhs" else ((tile_k, tile_n), (k, n))
        if loader == "tma":  # boxes whose lines fill the swizzle
            run = LINE_BYTES // self.precision.stage.itemsize
            tile, order = (extent[0], run) if layout == "row_major" else (run, extent[1]), "tma"
        stage = StageLayout(
            tile,
            (ceil_div(extent[0], tile[0]), ceil_div(extent[1], tile[1])),
            layout,
            ident=name,
            buffers=1 if (self.blueprint.schedule, name) == ("ordered", "lhs") else self.stages,
            itemsize=self.precision.stage.itemsize,
            order="ordered" if loader == "ordered" else order,
            swizzle=swizzle,
            planes=planes,
        )
        stage = stage.strided() if loader == "strided" else stage
        widest = math.gcd(VECTOR_BYTES // stage.itemsize, stage.run)
        return Side(name, getattr(self.precision, name), loader, asynchronous, vector or widest, stage)

    @property
    def scratch(self) -> StageLayout:
        """The plane writer's tile. Each plane has one, where the operands were."""
        size, swizzle = self.precision.out.itemsize, self.blueprint.out_swizzle
        return StageLayout(self.blueprint.tile_size[:2], (1, 1), ident="out", itemsize=size, swizzle=swizzle)

    @property
    def rhs_start(self) -> int:
        lhs, rhs = (side.stage for side in self.sides)
        return round_up(lhs.buffers * lhs.bytes, rhs.period)

    @property
    def stage_bytes(self) -> int:
        rhs = self.sides[1].stage
        return self.rhs_start + rhs.buffers * rhs.bytes

    @property
    def shared_bytes(self) -> int:
        return max(self.stage_bytes, self.compute_planes * self.scratch.bytes if self.writer == "plane" else 0)


def _shares(side: Side) -> int:
    """The most planes that a loader keeps equally busy."""
    rounds = ceil_div(side.slots, PLANE)
    return math.gcd(rounds, math.prod(side.stage.tiles)) if side.loader in ("tilewise", "ordered") else rounds
