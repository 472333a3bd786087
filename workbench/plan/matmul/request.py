"""What a recipe is asked for: a problem, and the way in which it is to be arranged."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from workbench.plan.dtypes import F32
from workbench.plan.matmul.blueprint import Blueprint
from workbench.plan.matmul.matrices import Matrices
from workbench.plan.matmul.problem import Problem
from workbench.plan.matmul.rules import why_no_tensor_cores
from workbench.plan.matmul.scheme import Scheme
from workbench.plan.precision import Precision
from workbench.plan.targets import Target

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
    split_k: int = 1
    packs: bool = True  # whether an operand may be copied into a layout that is quicker to read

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
        arrangement: dict[str, Any] = {"folded": self.folded, "transposed": self.transposed, "split_k": self.split_k}
        return _PLAIN.replace(**arrangement | fields)

    def scheme(self, blueprint: Blueprint) -> Scheme:
        return Scheme(blueprint, self.types)
