"""The naive schedule: one thread per output, and no shared memory. It is priced like the direct schedule."""

from collections.abc import Iterator
from dataclasses import replace

from workbench.core.launch import Operand, Schedule
from workbench.core.targets import Target
from workbench.ops.matmul.blueprint import Blueprint
from workbench.ops.matmul.matrices import Matrices
from workbench.ops.matmul.request import Request
from workbench.ops.matmul.schedules import direct
from workbench.ops.matmul.sizes import DerivedSizes
from workbench.ops.naive import default_width, schedule_naive
from workbench.ops.problem import Product

MAX_CHAINS = 32  # A chain is one of the partial sums along k that a thread keeps. The tile's k is their number.


def recipe(request: Request) -> Iterator[Blueprint]:
    yield Blueprint(schedule="naive", tile_size=(1, 1, default_width(request.types.stage, request.matrices.k)))


def rules(sizes: DerivedSizes, target: Target) -> Iterator[str]:
    if (size := sizes.blueprint.tile_size)[:2] != (1, 1) or size[2] > MAX_CHAINS:
        yield (
            f"the naive schedule gives a thread one output, as up to {MAX_CHAINS} chains, but tile_size is {size}. "
            f"Use tile_size=(1, 1, {min(size[2], MAX_CHAINS)})."
        )


def launch(schedule: Schedule, sizes: DerivedSizes, matrices: Matrices) -> None:
    product = Product(matrices.lhs.layout, matrices.rhs.layout, matrices.out.layout.shape)
    lhs, rhs = map(Operand.seen_as, matrices.factors, product.per_output())
    schedule_naive(schedule, lhs, rhs, *matrices.epilogue, sizes.precision, width=sizes.blueprint.tile_size[2])


KERNEL = replace(direct.KERNEL, algorithms={"naive": recipe}, candidates=lambda request: (), rules=rules, launch=launch)
