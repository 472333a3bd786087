"""How long a blueprint would take: the work of `work/` at the prices of `prices.json`, and a correction.

`scripts/fit_prices.py` fits those to recorded sweeps. Other GPUs are taken to have the same prices for each SM.
"""

import functools
import itertools
import json
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from workbench.core.layouts import VECTOR_BYTES, Layout
from workbench.core.targets import Target
from workbench.ops.copies import packed_layout
from workbench.ops.matmul import compact, corrections, layered, persistent, skinny
from workbench.ops.matmul.matrices import Matrices
from workbench.ops.matmul.parts import CHAINS
from workbench.ops.matmul.scheme import Scheme
from workbench.ops.matmul.work.common import Work
from workbench.ops.matmul.work.layered import layered_work
from workbench.ops.matmul.work.persistent import persistent_work
from workbench.ops.matmul.work.skinny import skinny_work
from workbench.ops.matmul.work.small import compact_work, direct_work

PRICES_FILE = Path(__file__).with_name("prices.json")
CACHED_BYTES = 500_000  # smaller calls tend to find their operands in L2
OVERLAP = 6  # resources add up as a norm of this order: nearly the busiest alone, and more where two are as busy
MODELS = {
    "skinny": skinny_work,
    "persistent": persistent_work,
    "direct": direct_work,
    "compact": compact_work,
    "layered": layered_work,
}
_PACKING = {"layered": layered.packing, "persistent": persistent.packing, "skinny": skinny.packing}


class Estimate(NamedTuple):
    microseconds: float
    bound: str  # the resource that takes longest
    scratch_bytes: int


def model_of(scheme: Scheme) -> str:
    schedule = scheme.blueprint.schedule
    return "direct" if schedule == "naive" else schedule if schedule in MODELS else "layered"


def estimate(scheme: Scheme, matrices: Matrices, target: Target) -> Estimate:
    if not matrices.out.layout.size:
        return Estimate(0, "start", 0)
    if scheme.blueprint.schedule == "compact" and not compact.cube_share(scheme, matrices, target):
        scheme = replace(scheme, blueprint=compact.plain_twin(scheme.blueprint))
    work, scratch_bytes = work_of(scheme, matrices, target)
    prices = _prices()[model := model_of(scheme)]
    costs = {name: {item: count * prices.get(item, 0) for item, count in items.items()} for name, items in work.items()}
    times = {name: sum(items.values()) for name, items in costs.items()}
    bound, start = max(times, key=times.__getitem__), times.pop("start")
    total = start + sum(time**OVERLAP for time in times.values()) ** (1 / OVERLAP)
    shares = {item: cost / total for items in costs.values() for item, cost in items.items()}
    return Estimate(total * corrections.factor(model, shares), bound, scratch_bytes)


def work_of(scheme: Scheme, matrices: Matrices, target: Target) -> tuple[Work, int]:
    """With the memory traffic, and the launches that pack operands or add up parts. Also the most scratch bytes."""
    b, model, units = scheme.blueprint, model_of(scheme), target.multiprocessors
    lhs, rhs, _, out = matrices.layouts
    packed = _packed(scheme, matrices)
    parts = matrices.parts * (b.split_k > 1 and not skinny.meets_in_cluster(b, matrices, target))
    parts_bytes = parts * out.size * scheme.types.accumulator.itemsize
    work = MODELS[model](scheme, matrices, target)
    read = lhs.distinct_bytes + rhs.distinct_bytes
    work["start"] |= {
        "miss": min((read + out.distinct_bytes) / CACHED_BYTES, 1) ** 2,
        "packing launch": bool(packed),
        "byte packed": sum(lines.distinct_bytes for lines in packed) / units,
        "byte transposed": sum(lines.distinct_bytes for lines in packed if not lines.has_adjacent_last_axis) / units,
        "summing launch": parts > 0,
        "byte summed": parts_bytes / units,
        "sum stored apart": out.size / units * (parts > 0 and not out.has_adjacent_last_axis),
        "part in turn": parts if parts <= CHAINS else CHAINS / 2 + parts / CHAINS,
    }
    work["memory"] |= {"byte read": read / units, "byte written": out.distinct_bytes / units}
    copies = (
        packed_layout(lines, VECTOR_BYTES // lines.dtype.itemsize) for lines in _packed(scheme, matrices.misaligned)
    )
    return work, parts_bytes + sum(copy.distinct_bytes for copy in copies)


def _packed(scheme: Scheme, matrices: Matrices) -> list[Layout]:
    packing = _PACKING.get(model_of(scheme))
    return [*itertools.compress(matrices.lines(scheme.blueprint), packing(scheme, matrices))] if packing else []


@functools.cache
def _prices() -> dict[str, dict[str, float]]:
    prices = json.loads(PRICES_FILE.read_text("utf-8"))
    return {model: prices["all"] | prices[model] for model in MODELS}
