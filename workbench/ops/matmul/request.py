"""What a kernel is told when it is asked for candidate blueprints: the problem, the target and the caller's options."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self, TypeVar

from workbench.core.configs.matmul import Size
from workbench.core.dtypes import F32
from workbench.core.layouts import ceil_div
from workbench.core.precision import Precision
from workbench.core.targets import Target
from workbench.ops.matmul.blueprint import Blueprint
from workbench.ops.matmul.matrices import PART_MULTIPLE, Matrices, share_of
from workbench.ops.matmul.problem import Problem
from workbench.ops.matmul.sizes import DerivedSizes

_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Request:
    problem: Problem
    target: Target
    batch_invariant: bool = False
    tf32: bool = False
    thorough: bool = False  # for the tuner, which wants unlikely blueprints too

    base: Blueprint = field(default_factory=Blueprint)  # candidates inherit its `folded` and `transposed`
    packs: bool = True  # whether an operand may be copied into a layout that is faster to read
    splits: bool = False  # whether the layered candidates may split K

    @functools.cached_property
    def matrices(self) -> Matrices:
        return Matrices.of(self.problem).arranged(self.base)

    @property
    def types(self) -> Precision:
        return self.problem.precision

    @property
    def on_tensor_cores(self) -> bool:
        """Whether tensor cores can take these types, and the caller allows it."""
        return self.types.fits_tensor_cores and (self.tf32 or self.types.stage != F32)

    @property
    def needs_tensor_cores(self) -> bool:
        """Whether batch invariance rules out fma kernels. In f64 and integers, both kinds give the same bits."""
        return self.batch_invariant and self.on_tensor_cores and self.types.accumulator == F32

    def among(self, likely: Sequence[_Item], unlikely: Sequence[_Item] = ()) -> list[_Item]:
        """The sizes to try: the likely ones, and for the tuner the unlikely ones too."""
        return [*likely, *unlikely] if self.thorough else [*likely]

    def arranged(self, **fields: object) -> Self:
        """The same request, with fields such as `folded` or `transposed` set for all its candidates."""
        return replace(self, base=self.base.replace(**fields))

    def seen_by(self, name: str) -> Self:
        """The request as a schedule or an algorithm gets it: see `Problem.seen_by`."""
        problem = self.problem.seen_by(name)
        return self if problem is self.problem else replace(self, problem=problem)

    def parts_for(self, blocks: int, blocks_per_sm: Sequence[int]) -> list[int]:
        """The values of `split_k` worth trying for a grid of `blocks` blocks. They always include 1."""
        k, sms = self.matrices.k, self.target.multiprocessors
        if self.batch_invariant or k < 4 * PART_MULTIPLE or not blocks:
            return [1]
        # Splits that give each SM one of the counts in `blocks_per_sm`, but no part less than 2 * PART_MULTIPLE deep.
        wanted = [min(count * sms // blocks, k // (2 * PART_MULTIPLE)) for count in blocks_per_sm]
        # Small splits that even out the waves, if the grid fills over half of the SMs, the split grid takes under three
        # waves, and each part is at least 512 deep.
        wanted += (
            parts for parts in (2, 3, 4) if sms / 2 < blocks < 3 * max(blocks_per_sm) * sms / parts and k >= 512 * parts
        )
        # Parts are rounded up in depth, so fewer may cover K than were wanted.
        return sorted({1, *(ceil_div(k, share_of(k, parts, self.matrices.part_multiple)) for parts in wanted if parts)})

    def stages_in_flight(self, bytes_per_sm: int, tile: Size, parts: int, occupancy: int) -> float:
        """How many stages each block must be loading, for so many bytes to be on their way from memory to each SM.

        More than it takes to keep the memory busy is slower, since loads then arrive out of order, and a warp has to
        wait for the last of its stage.
        """
        sms, tiles = self.target.multiprocessors, self.matrices.tile_counts(tile.m, tile.n).size
        stage_bytes = self.matrices.read_bytes / (tiles * ceil_div(self.matrices.k, tile.k) or 1)
        return bytes_per_sm * sms / (stage_bytes * min(tiles * parts, sms * occupancy) or 1)

    def sizes(self, blueprint: Blueprint) -> DerivedSizes:
        return DerivedSizes(blueprint, self.types)
