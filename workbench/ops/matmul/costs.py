"""The cost model: estimates how long a blueprint takes, from the work that its kernel counts and `prices.json`.

`scripts/fit_prices.py` fits the prices to timings from H100s and H200s. All GPUs get the same prices per SM.
"""

import functools
import itertools
import json
from pathlib import Path
from typing import NamedTuple

from workbench.core.layouts import VECTOR_BYTES, Layout
from workbench.core.targets import Target
from workbench.ops.copies import packed_layout
from workbench.ops.matmul.blocks import stored
from workbench.ops.matmul.kernel import MatmulKernel
from workbench.ops.matmul.matrices import Matrices
from workbench.ops.matmul.parts import CHAINS
from workbench.ops.matmul.schedules import SCHEDULES, kernel_for
from workbench.ops.matmul.sizes import DerivedSizes
from workbench.ops.matmul.work import Work

PRICES_FILE = Path(__file__).with_name("prices.json")
CACHED_BYTES = 500_000  # smaller calls tend to find their operands in L2
# Resources work in parallel, so their times combine as a p-norm with this p: a little more than the longest one.
OVERLAP = 6


class Estimate(NamedTuple):
    microseconds: float
    bound: str  # the resource that takes longest
    scratch_bytes: int


def estimate(sizes: DerivedSizes, matrices: Matrices, target: Target) -> Estimate:
    """Prices the work of each resource, and adds the time of "start" to that of the others, which overlap."""
    if not matrices.out.layout.size:
        return Estimate(0, "start", 0)
    kernel, sizes = kernel_for(sizes, matrices, target)
    work, scratch_bytes = work_of(sizes, matrices, target)
    prices = _prices()[kernel.prices]
    times = {name: sum(count * prices.get(item, 0) for item, count in items.items()) for name, items in work.items()}
    bound, start = max(times, key=times.__getitem__), times.pop("start")
    total = start + sum(time**OVERLAP for time in times.values()) ** (1 / OVERLAP)
    return Estimate(total, bound, scratch_bytes)


def work_of(sizes: DerivedSizes, matrices: Matrices, target: Target) -> tuple[Work, int]:
    """Adds memory traffic, packing and split-K launches to the kernel's own work.

    Returns that work, and the most scratch bytes that the call can need, which is when its operands are misaligned.
    """
    b, kernel, sms = sizes.blueprint, SCHEDULES[sizes.blueprint.schedule], target.multiprocessors
    read, out = matrices.read_bytes, matrices.out.layout
    packed = _packed(kernel, sizes, matrices)
    # The parts of K that a second launch must add up, or 0 if there is no such launch.
    parts = matrices.parts * (b.split_k > 1 and not kernel.sums_in_cluster(sizes, matrices, target))
    parts_bytes = parts * out.size * sizes.types.accumulator.itemsize
    work = kernel.work(sizes, matrices, target)
    work["start"] |= {
        # Rises from 0 to 1 as the call's bytes approach CACHED_BYTES.
        "L2 miss": min((read + out.distinct_bytes) / CACHED_BYTES, 1) ** 2,
        "packing launch": bool(packed),
        "byte packed": sum(lines.distinct_bytes for lines in packed) / sms,
        "byte packed across its lines": sum(x.distinct_bytes for x in packed if not x.has_adjacent_last_axis) / sms,
        "summing launch": parts > 0,
        "byte summed": parts_bytes / sms,
        # Outputs that the summing launch stores one by one, because they are not adjacent.
        "sum stored apart": out.size / sms * (parts > 0 and not out.has_adjacent_last_axis),
        # The additions that a thread of the summing launch makes one after another.
        "part in turn": parts if parts <= CHAINS else CHAINS / 2 + parts / CHAINS,
    }
    work["memory"] |= {"byte read": read / sms, "byte written": out.distinct_bytes / sms}
    packed_if_misaligned = _packed(kernel, sizes, matrices.misaligned)
    copies = (packed_layout(lines, VECTOR_BYTES // lines.dtype.itemsize) for lines in packed_if_misaligned)
    return work, parts_bytes + sum(copy.distinct_bytes for copy in copies)


def _packed(kernel: MatmulKernel, sizes: DerivedSizes, matrices: Matrices) -> list[Layout]:
    """The factors that the kernel would pack, viewed by their lines."""
    return [*map(stored, itertools.compress(matrices.lines(sizes.blueprint), kernel.packing(sizes, matrices)))]


@functools.cache
def _prices() -> dict[str, dict[str, float]]:
    """Each kernel's prices in microseconds, with those of the section "all" added."""
    prices = json.loads(PRICES_FILE.read_text("utf-8"))
    return {section: prices["all"] | own for section, own in prices.items()}
