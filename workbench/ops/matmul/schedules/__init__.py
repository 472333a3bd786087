"""The table of matmul schedules. The rest of the planner reaches a kernel only through it."""

from collections.abc import Iterator
from dataclasses import replace

from workbench.core.errors import InvalidConfig
from workbench.core.targets import Target
from workbench.ops.matmul.blueprint import FIELDS_READ, Blueprint
from workbench.ops.matmul.kernel import MatmulKernel
from workbench.ops.matmul.matrices import Matrices
from workbench.ops.matmul.schedules import (
    compact,
    direct,
    layered,
    naive,
    persistent,
    scaled_mma,
    scaled_wgmma,
    skinny,
    split,
)
from workbench.ops.matmul.sizes import DerivedSizes

SCHEDULES: dict[str, MatmulKernel] = {
    "naive": naive.KERNEL,
    **dict.fromkeys(("simple", "double", "ordered", "specialized"), layered.KERNEL),
    "persistent": persistent.KERNEL,
    "skinny": skinny.KERNEL,
    "direct": direct.KERNEL,
    "compact": compact.KERNEL,
    **dict.fromkeys(("split_bf16", "split_f16"), split.KERNEL),
    "scaled_wgmma": scaled_wgmma.KERNEL,
    "scaled_mma": scaled_mma.KERNEL,
}
_READ_BY_ALL = ("schedule", "tile_size", "out_dtype", "transposed", "folded")
_NEVER_IGNORED = ("slices", "cluster", "split_k")  # a schedule that does not read one refuses it

FIELDS_READ.update({name: frozenset((*_READ_BY_ALL, *kernel.fields)) for name, kernel in SCHEDULES.items()})


def kernel_for(sizes: DerivedSizes, matrices: Matrices, target: Target) -> tuple[MatmulKernel, DerivedSizes]:
    """The kernel that really runs for these operands, and its sizes: the blueprint's own, or its fallback."""
    if fallback := SCHEDULES[sizes.blueprint.schedule].fallback(sizes, matrices, target):
        sizes = replace(sizes, blueprint=fallback)
    return SCHEDULES[sizes.blueprint.schedule], sizes


def on_tensor_cores(sizes: DerivedSizes) -> bool:
    return SCHEDULES[sizes.blueprint.schedule].on_tensor_cores(sizes)


def broken_rules(sizes: DerivedSizes, target: Target) -> Iterator[str]:
    """Why a blueprint is invalid; only the first message counts. Shapes and addresses play no part."""
    b = sizes.blueprint
    for name in _NEVER_IGNORED:
        if name not in FIELDS_READ[b.schedule] and getattr(b, name) != (default := getattr(Blueprint, name)):
            owners = ", ".join(schedule for schedule, fields in FIELDS_READ.items() if name in fields)
            yield f"the {b.schedule} schedule has no {name}. Use {name}={default}, or one of these schedules: {owners}."
    yield from SCHEDULES[b.schedule].rules(sizes, target)


def validate(sizes: DerivedSizes, target: Target) -> None:
    if problem := next(broken_rules(sizes, target), None):
        raise InvalidConfig(problem)
