"""What the plans of all operations share: the `Operation` interface, and the shape rules of a matrix product."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, Self

from workbench.core.launch import Operand, Schedule
from workbench.core.layouts import Layout, Shape, broadcast_shapes
from workbench.core.targets import Target
from workbench.ops.copies import schedule_copies
from workbench.ops.scaled import ScalesLayout


class Operation(Protocol):
    """An operation with its choices: a frozen value that fixes the order of its arithmetic, and so its bits."""

    operation: ClassVar[str]
    inputs: ClassVar[tuple[str, ...]]  # their names; a matmul's bias is optional
    in_place: ClassVar[bool]  # may the output be exactly one of the inputs?

    def __hash__(self) -> int: ...

    def result(self, *inputs: Any) -> Layout:
        """The layout of a new output. Raises if the inputs do not fit."""

    def for_spec(self) -> Self:
        """An operation with the same bits, whose kernels all have spec twins."""

    def schedule(self, schedule: Schedule, *operands: Any) -> None:
        """Adds the launches for these inputs and this output. The output is not empty, and is safe to write."""


def input_names(names: Sequence[str], layouts: Iterable[Layout]) -> list[str]:
    """The name of each input of a call. `names` are the operation's own, which scales follow."""
    return [f"{x.of}.scales" if isinstance(x, ScalesLayout) else names[at] for at, x in enumerate(layouts)]


def schedule_call(operation: Operation, target: Target, layouts: Sequence[Layout], *, overlap: bool) -> Schedule:
    """The launches of one call. If the output may `overlap` an input, the result goes through scratch memory."""
    schedule = Schedule(target, len(layouts))
    *inputs, out = (Operand(slot, layout) for slot, layout in enumerate(layouts))
    if out.layout.size:
        result = schedule.allocate(operation.result(*layouts[:-1])) if overlap else out
        operation.schedule(schedule, *inputs, result)
        if overlap:
            schedule_copies(schedule, (result, out))
    return schedule


@dataclass(frozen=True)
class Product:
    """The shapes of `lhs @ rhs`, by the rules of numpy.matmul."""

    lhs: Layout
    rhs: Layout
    shape: Shape  # of the result

    @staticmethod
    def of(lhs: Layout, rhs: Layout, names: Sequence[str]) -> "Product":
        for name, layout in zip(names, (lhs, rhs), strict=True):
            if not layout.shape:
                raise ValueError(f"{name} is a scalar, but a product needs at least one axis. Reshape it to (1,).")
        asked = f"cannot multiply {names[0]} of shape {lhs.shape} by {names[1]} of shape {rhs.shape}"
        k, rhs_k = lhs.shape[-1], rhs.shape[-2:][0]
        if k != rhs_k:
            hint = f"Transpose {names[1]}: its" if rhs.shape[-1] == k else f"{names[1]}'s"
            raise ValueError(f"{asked}: K is {k} in one and {rhs_k} in the other. {hint} shape must be (..., K, N).")
        batch = broadcast_shapes(lhs.shape[:-2], rhs.shape[:-2])
        if batch is None:
            raise ValueError(f"{asked}: on each batch axis the extents must be equal, or one of them 1.")
        columns = rhs.shape[-1:] if len(rhs.shape) > 1 else ()
        return Product(lhs, rhs, (*batch, *lhs.shape[-2:-1], *columns))

    @property
    def k(self) -> int:
        return self.lhs.shape[-1]

    def per_output(self) -> tuple[Layout, Layout]:
        """Views both operands with the shape (*result, K), so that each output is a dot product along the last axis."""
        lhs, rhs = self.lhs, self.rhs
        rows, columns = lhs.strides[-2:-1], rhs.strides[-1:] if len(rhs.shape) > 1 else ()
        shape = (*self.shape, self.k)

        def spread(layout: Layout, *strides: int) -> Layout:
            return Layout(shape, (0,) * (len(shape) - len(strides)) + strides, layout.dtype, layout.alignment)

        return (
            spread(lhs, *lhs.strides[:-2], *rows, *(0,) * len(columns), lhs.strides[-1]),
            spread(rhs, *rhs.strides[:-2], *(0,) * len(rows), *columns, rhs.strides[-2:][0]),
        )
