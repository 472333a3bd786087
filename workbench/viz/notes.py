"""Sentences on where a matmul's plan departs from what its blueprint seems to say: what it ignores or replaces."""

from collections.abc import Iterator, Mapping

from workbench.core.checks import name_of
from workbench.core.configs.layered import LayeredConfig
from workbench.core.configs.persistent import PersistentConfig
from workbench.ops.api import Plan
from workbench.ops.matmul.blueprint import Blueprint
from workbench.ops.matmul.matrices import Matrices
from workbench.ops.matmul.schedules import SCHEDULES
from workbench.ops.matmul.sizes import DerivedSizes
from workbench.viz.plans import config_of, matrices_of, problem_of, running_blueprint, sizes_of


def operand_name(plan: Plan, side: str) -> str:
    """Which of the caller's operands the kernel takes as "lhs" or "rhs"."""
    return "ab"[(side == "rhs") != plan.blueprint.transposed]


def idle_fields(b: Blueprint) -> dict[str, str]:
    """The fields that have no effect on this blueprint's kernel, each with the reason."""
    read = b.relevant
    idle = {name: f"the {b.schedule} schedule does not read it" for name in vars(b) if name not in read}
    rules = [
        (("sm_usage", "cubes_first"), b.cube_count != "sm", "cube_count is not 'sm'"),
        (("global_partition_order",), min(b.global_partition[:2]) == 1, "a block's tiles lie in one line"),
        (("global_order_width",), not b.global_order.startswith("swizzle"), "the order has no bands"),
        (
            ("global_order", "global_order_width"),
            "cube_count" in read and b.cube_count == "from_problem",
            "cube_count='from_problem' takes the tile from blockIdx. Use cube_count='flattened'",
        ),
        (("load_planes",), b.schedule != "specialized", "every warp computes"),
        (("out_swizzle",), b.writer == "unit" or b.tile == "register", "threads store from their registers"),
        (("lhs_order",), b.lhs_loader in ("strided", "ordered"), "the loader has an order of its own"),
        (("rhs_order",), b.rhs_loader == "strided", "the loader has an order of its own"),
        (("tf32",), b.tile not in ("mma", "wgmma"), "the tile does not use tensor cores"),
    ]
    return {name: reason for names, holds, reason in rules if holds for name in names} | idle


def on_idle_fields(blueprint: Blueprint, dropped: Mapping[str, object] | None = None) -> Iterator[str]:
    """Names the fields that are set and ignored. `dropped` has those that were set, and left out of the blueprint."""
    changes = {**blueprint.changes, **(dropped or {})}
    for name, reason in idle_fields(blueprint).items():
        if name in changes:
            yield f"{name}={name_of(changes[name])} is ignored: {reason}."


def on_problem(plan: Plan) -> Iterator[str]:
    asked, running, matrices = plan.blueprint, running_blueprint(plan), matrices_of(plan)
    if running.schedule != asked.schedule:
        yield f"The {asked.schedule} schedule cannot take these operands, so the {running.schedule} one runs."
    if asked.transposed:
        yield "The kernel computes the transpose, so a blueprint's lhs is b, and its m counts the columns of b."
    if (folded := Matrices.of(problem_of(plan)).batches // max(matrices.batches, 1)) > 1:
        yield f"{folded:,} matrices of the batch are folded into one."
    if matrices.batches > 1:
        yield f"This is one of {matrices.batches:,} matrices."
    if asked.split_k > 1:
        parts = f"{matrices.parts} parts of up to {matrices.share:,}" if matrices.parts > 1 else "one part"
        yield f"With split_k={asked.split_k}, blocks take k in {parts}."


def on_order(plan: Plan) -> Iterator[str]:
    asked, config = plan.blueprint, config_of(plan)
    if isinstance(config, LayeredConfig) and config.cube_count != asked.cube_count:
        yield f"A {asked.cube_count} grid would exceed CUDA's limits, so it is {config.cube_count}."
    if not config or (isinstance(config, LayeredConfig) and config.cube_count == "from_problem"):
        yield from (note for note in on_idle_fields(asked) if note.startswith("global_order"))
    elif config.global_order.name != asked.global_order:
        yield f"Bands would be one block wide, so the order is {config.global_order.name}."
    elif (order := config.global_order).ragged:
        yield f"Bands are {order.width} wide, and the last is narrower."
    elif 1 < order.width < asked.global_order_width:
        yield f"One band, {order.width} wide, covers the whole output."


def on_loading(plan: Plan, side: str) -> Iterator[str]:
    blueprint, name = running_blueprint(plan), operand_name(plan, side)
    sizes = DerivedSizes(blueprint, problem_of(plan).precision)
    if SCHEDULES[blueprint.schedule].packing(sizes, matrices_of(plan))[side == "rhs"]:
        yield f"An earlier launch copies {name} into a layout that the kernel can read."
    if isinstance(config := config_of(plan), LayeredConfig) and (own := getattr(config, side)).access < own.vector:
        yield f"{name} is not aligned for vectors of {own.vector}, so a lane loads {own.access} at a time."


def on_everything(plan: Plan) -> list[str]:
    notes = [*on_problem(plan), *on_loading(plan, "lhs"), *on_loading(plan, "rhs"), *on_order(plan)]
    config, sizes = config_of(plan), sizes_of(plan)
    if isinstance(config, PersistentConfig) and sizes and sizes.writer == "tma" and not config.by_tma:
        notes.append("The output's rows are not aligned for TMA, so warps store it.")
    return list(dict.fromkeys(notes))
