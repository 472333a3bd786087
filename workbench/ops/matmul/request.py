"""What a recipe is asked for: a problem, and the way in which it is to be arranged."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from workbench.core.dtypes import F32
from workbench.core.layouts import ceil_div
from workbench.core.precision import Precision
from workbench.core.targets import Target
from workbench.ops.matmul.blueprint import Blueprint
from workbench.ops.matmul.matrices import PART_MULTIPLE, Matrices, share_of
from workbench.ops.matmul.problem import Problem
from workbench.ops.matmul.rules import why_no_tensor_cores
from workbench.ops.matmul.scheme import Scheme

_Item = TypeVar("_Item")
_PLAIN = Blueprint()


@dataclass(frozen=True)
class Request:
    problem: Problem
    target: Target
    batch_invariant: bool = False
    tf32: bool = False
    thorough: bool = False  # for the tuner, which wants unlikely blueprints too

    folded: bool = False
    transposed: bool = False
    packs: bool = True  # whether an operand may be copied into a layout that is quicker to read
    splits: bool = False  # whether the layered recipes may split K

    split_k: ClassVar[int] = 1

    @functools.cached_property
    def matrices(self) -> Matrices:
        return Matrices.of(self.problem).arranged(self)

    @property
    def types(self) -> Precision:
        return self.problem.precision

    @property
    def on_tensor_cores(self) -> bool:
        """Whether they may take these types."""
        return not why_no_tensor_cores(self.types, tf32=self.tf32)

    @property
    def needs_tensor_cores(self) -> bool:
        """To keep a row's bits. In f64 and integers they agree with fma, so there any kernel will do."""
        return self.batch_invariant and self.on_tensor_cores and self.types.accumulator == F32

    def among(self, likely: Sequence[_Item], unlikely: Sequence[_Item] = ()) -> list[_Item]:
        return [*likely, *unlikely] if self.thorough else [*likely]

    def blueprint(self, **fields: Any) -> Blueprint:
        return _PLAIN.replace(folded=self.folded, transposed=self.transposed, **fields)

    def parts_for(self, cubes: int, loads: Sequence[int]) -> list[int]:
        """The ways to split K that give each SM one of these `loads` of cubes, or that even out a few waves."""
        k, units = self.matrices.k, self.target.multiprocessors
        if self.batch_invariant or k < 4 * PART_MULTIPLE or not cubes:
            return [1]
        wanted = [min(load * units // cubes, k // (2 * PART_MULTIPLE)) for load in loads]
        wanted += (
            parts for parts in (2, 3, 4) if units / 2 < cubes < 3 * max(loads) * units / parts and k >= 512 * parts
        )
        return sorted({1, *(ceil_div(k, share_of(k, parts)) for parts in wanted if parts)})

    def scheme(self, blueprint: Blueprint) -> Scheme:
        return Scheme(blueprint, self.types)
