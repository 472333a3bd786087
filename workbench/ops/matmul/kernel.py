"""The interface between the matmul planner and its kernels, and the limits that hold for any thread block."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from workbench.core.launch import Dim3, Geometry, Schedule
from workbench.core.targets import MAX_THREADS, WARP_SIZE, Target
from workbench.ops.matmul.blueprint import Blueprint
from workbench.ops.matmul.matrices import Matrices
from workbench.ops.matmul.request import Request
from workbench.ops.matmul.sizes import DerivedSizes
from workbench.ops.matmul.work import Work

Recipe: TypeAlias = Callable[[Request], Iterable[Blueprint]]
MIN_REGISTERS = 32  # the assembler ignores a lower limit


@dataclass(frozen=True, kw_only=True)
class MatmulKernel:
    """Everything that the planner knows of one kernel. Each module in `schedules/` ends with one of these."""

    # The blueprint's fields that it reads, beside those that every kernel does.
    fields: Iterable[str]
    fixed: Iterable[str] = ()  # those of them for which it takes a single value
    # Its named algorithms, and the blueprints that it offers to `auto`.
    algorithms: Mapping[str, Recipe]
    candidates: Recipe
    # A message for each limit that a blueprint breaks. Only the first is shown, so a rule may assume the earlier ones.
    rules: Callable[[DerivedSizes, Target], Iterable[str]]
    launch: Callable[[Schedule, DerivedSizes, Matrices], None]
    # What it asks of the GPU, and the section of prices.json that prices those items.
    work: Callable[[DerivedSizes, Matrices, Target], Work]
    prices: str
    on_tensor_cores: Callable[[DerivedSizes], bool] = lambda sizes: sizes.blueprint.tile in ("mma", "wgmma")
    # For each factor, 0 to read it in place, or the multiple of elements at which a packed copy's lines start.
    packing: Callable[[DerivedSizes, Matrices], Sequence[int]] = lambda sizes, matrices: (0, 0)
    # Whether it adds up the parts of a split K itself, in a cluster. Otherwise a second launch does.
    sums_in_cluster: Callable[[DerivedSizes, Matrices, Target], bool] = lambda sizes, matrices, target: False
    # For operands that it cannot take: another kernel's blueprint that gives the same bits.
    fallback: Callable[[DerivedSizes, Matrices, Target], Blueprint | None] = lambda sizes, matrices, target: None
    # The blueprint with the same bits that the spec backend runs.
    for_spec: Callable[[Blueprint], Blueprint] = lambda blueprint: blueprint


def block_rules(b: Blueprint, warps: int, target: Target, detail: str, cure: str) -> Iterator[str]:
    """Checks the block's size and occupancy. `detail` and `cure` complete the message for too many threads."""
    if (threads := warps * WARP_SIZE) > MAX_THREADS:
        yield (
            f"stage {b.stage} {detail} makes a block of {threads:,} threads, but it may have {MAX_THREADS:,}. "
            f"Use a smaller stage and {cure}."
        )
    most = Geometry(Dim3(1), Dim3(threads)).blocks_per_multiprocessor(target, registers=MIN_REGISTERS)
    if b.occupancy > most:
        yield (
            f"an SM of {target.name} holds {most} blocks of {threads} threads, not {b.occupancy}. Use occupancy={most}."
        )
